"""Losses. In those for classification, labels become a coefficient per class, so one sum implements every option."""

import functools
import math
import warnings
from collections.abc import Callable
from operator import index
from typing import Any

import numpy as np

from lamina.core import Tensor, apply, arange, make_scalar, wrap_node
from lamina.core.arguments import BoundsError
from lamina.core.node_ref import make_leaf
from lamina.core.operands import call_in_float32, is_half, promote_types, reshape_tensor
from lamina.core.tensors.indexing import is_symbolic
from lamina.errors import SettingsError, ShapeError
from lamina.graph import Array
from lamina.nn.functional.normalization import pairwise_distance
from lamina.ops import losses as ops
from lamina.ops.activations import SHIFTED_EXP
from lamina.ops.elementwise import SIGMOID
from lamina.ops.movement import RESHAPE, SUM, Axes
from lamina.ops.reduction import MAX


def resolve_reduction(size_average: object, reduce: object, reduction: str) -> str:
    """The legacy flags `size_average` and `reduce` override `reduction` unless both are None."""
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def accept_legacy_reduction[**Arguments](loss: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Accepts `size_average` and `reduce`, which many scripts still pass instead of `reduction`."""

    @functools.wraps(loss)
    def call_loss(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        if "size_average" in kwargs or "reduce" in kwargs:
            flags = kwargs.pop("size_average", None), kwargs.pop("reduce", None)
            kwargs["reduction"] = resolve_reduction(*flags, str(kwargs.get("reduction", "mean")))
        return loss(*args, **kwargs)

    return call_loss


def validate_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise SettingsError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")


def _validate_weight(name: str, weight: Tensor | None, input: Tensor) -> None:
    """A weight that broadcasts the input to a larger shape would count each element several times."""
    if weight is None:
        return
    sizes = zip(weight.shape[::-1], input.shape[::-1], strict=False)
    if weight.ndim > input.ndim or any(size not in (1, input_size) for size, input_size in sizes):
        raise ShapeError(
            f"A {name} of shape {weight._meta.shape} does not fit an input of shape {input._meta.shape}. "
            "Give it the input's shape, or that of its last axes."
        )


def _validate_probabilities(role: str, x: Tensor, remedy: str) -> None:
    node = x._node
    while node.op is RESHAPE:
        node = node.inputs[0]
    # Reading a sigmoid's result would split the training step's plan, and it is always in range.
    if node.op is SIGMOID or is_symbolic(x) or not x.numel():
        return
    values = x._read_array()
    if not 0 <= values.min() <= values.max() <= 1:
        raise ShapeError(
            f"binary_cross_entropy needs {role} from 0 to 1 but got {values.min():g} to {values.max():g}. {remedy}"
        )


def reduce_loss(losses: Tensor, reduction: str, weight: Tensor | None = None) -> Tensor:
    validate_reduction(reduction)
    _validate_weight("weight", weight, losses)
    if weight is not None:
        losses = losses * weight
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _compute_difference(name: str, input: Tensor, target: Tensor) -> Tensor:
    difference = input - target
    if input.shape != target.shape:
        warnings.warn(
            f"{name} broadcasts an input of shape {input._meta.shape} against a target of shape {target._meta.shape}, "
            "which is rarely intended. Give both the same shape.",
            stacklevel=4,
        )
    return difference._require_floating(name)


def _promote_operands(name: str, input: Tensor, target: Tensor) -> list[Tensor]:
    if input.shape != target.shape:
        raise ShapeError(
            f"{name} needs a target of the input's shape, {input._meta.shape}, but got {target._meta.shape}. "
            "Use .squeeze() or .unsqueeze() on one of them."
        )
    return promote_types((input, target), floating=True)


@accept_legacy_reduction
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared difference."""
    return reduce_loss(_compute_difference("mse_loss", input, target).square(), reduction)


@accept_legacy_reduction
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute difference."""
    return reduce_loss(_compute_difference("l1_loss", input, target).abs(), reduction)


def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared difference up to `delta`, and linear beyond."""
    loss = _compute_huber_loss(input, target, reduction, delta)
    return loss.type_as(input) if input.is_floating_point() else loss


def _compute_huber_loss(input: Tensor, target: Tensor, reduction: str, delta: float) -> Tensor:
    if not delta > 0:
        raise SettingsError(f"The loss needs a delta or beta above 0, not {delta}.")
    difference = _compute_difference("huber_loss", input, target)
    return reduce_loss(apply(ops.HUBER, difference, make_scalar(float(delta), difference.dtype)), reduction)


@accept_legacy_reduction
def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`l1_loss`, but quadratic within `beta` of zero."""
    if not beta:
        return l1_loss(input, target, reduction=reduction)
    return _compute_huber_loss(input, target, reduction, beta) / beta


@accept_legacy_reduction
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """Cross-entropy of probabilities, from 0 to 1."""
    p, y = _promote_operands("binary_cross_entropy", input, target)
    _validate_probabilities("inputs", p, "For logits, use binary_cross_entropy_with_logits.")
    _validate_probabilities("targets", y, "Label the two classes 0 and 1, or scale the targets.")
    return reduce_loss(apply(ops.BINARY_CROSS_ENTROPY, p, y), reduction, weight)


@accept_legacy_reduction
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow. `pos_weight` weights the positive examples."""
    x, y = _promote_operands("binary_cross_entropy_with_logits", input, target)
    _validate_weight("pos_weight", pos_weight, x)
    positive_weight = make_scalar(1.0, x.dtype) if pos_weight is None else pos_weight.type_as(x)
    return reduce_loss(apply(ops.LOGISTIC, x, y, positive_weight), reduction, weight)


@accept_legacy_reduction
def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The Kullback-Leibler divergence of log-probabilities from a target. "batchmean" divides the sum by the batch."""
    log_q, p = promote_types((input, target), floating=True)
    terms = p.exp() * (p - log_q) if log_target else apply(ops.RELATIVE_ENTROPY, log_q, p)
    return terms.sum() / input.shape[:1].numel() if reduction == "batchmean" else reduce_loss(terms, reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """max(d(anchor, positive) - d(anchor, negative) + margin, 0). `swap` also considers d(positive, negative)."""
    if not margin > 0:
        raise SettingsError(f"triplet_margin_loss needs a margin above 0, not {margin}.")
    if not anchor.ndim == positive.ndim == negative.ndim:
        shapes = ", ".join(str(x._meta.shape) for x in (anchor, positive, negative))
        raise ShapeError(f"triplet_margin_loss needs three tensors with equally many axes but got shapes {shapes}.")
    negative_distance = pairwise_distance(anchor, negative, p, eps)
    if swap:
        negative_distance = negative_distance.minimum(pairwise_distance(positive, negative, p, eps))
    positive_distance = pairwise_distance(anchor, positive, p, eps)
    return reduce_loss((margin + positive_distance - negative_distance).clamp_min(0), reduction)


def _validate_labels(name: str, labels: Array, class_count: int) -> None:
    if labels.size and not (labels.min() >= 0 and labels.max() < class_count):
        invalid_label = labels.min() if labels.min() < 0 else labels.max()
        raise BoundsError(
            f"{name} got the label {invalid_label} but has {class_count} classes. "
            f"Number the labels from 0 to {class_count - 1}, or give the network one output per class."
        )


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last axis with 1 at each label. `num_classes` defaults to the largest label plus one."""
    if tensor.dtype.kind not in "iu":
        raise ShapeError(f"one_hot needs integer labels but got {tensor.dtype}. Convert them with .long().")
    if index(num_classes) == -1:
        num_classes = int(tensor.max()) + 1
    if not is_symbolic(tensor):
        _validate_labels("one_hot", tensor._read_array(), num_classes)
    return tensor.unsqueeze(-1).eq(arange(num_classes, device=tensor.device)).long()


def _resolve_class_axis(name: str, input: Tensor, target: Tensor, weight: Tensor | None) -> int:
    if not isinstance(input, Tensor) or not isinstance(target, Tensor):
        raise TypeError(f"{name} takes tensors. Wrap other data in lamina.tensor().")
    shape = input._require_floating(name)._ref.meta.shape
    if not shape:
        raise ShapeError(f"{name} expects an input of shape (batch, classes) but got a scalar.")
    axis = int(len(shape) > 1)
    if not shape[axis]:
        raise ShapeError(f"{name} expects at least one class but got shape {shape}.")
    if weight is not None and weight.shape != (shape[axis],):
        raise ShapeError(
            f"{name} needs one weight for each of {shape[axis]} classes but got shape {weight._meta.shape}."
        )
    return axis


def _compute_coefficients(
    name: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> tuple[Tensor, Tensor, bool]:
    """Returns each log-probability's coefficient, their sum over the classes, and whether the mean is defined."""
    validate_reduction(reduction)
    shape, target_meta = input._ref.meta.shape, target._ref.meta
    axis = int(len(shape) > 1)
    class_count, label_shape = shape[axis], shape[:axis] + shape[axis + 1 :]
    if target_meta.dtype.kind not in "iu":
        raise ShapeError(
            f"{name} needs integer labels but got {target_meta.dtype} {target_meta.shape}. Convert them with .long()."
        )
    if target_meta.shape != label_shape:
        raise ShapeError(
            f"{name} got input of shape {shape}, so it needs labels of shape {label_shape}, not {target_meta.shape}. "
            "Give one class index per sample."
        )
    labels = target._read_array().ravel()
    (rows,) = (labels != ignore_index).nonzero()
    kept_labels = labels[rows]
    _validate_labels(name, kept_labels, class_count)

    class_weights: Any = 1.0 if weight is None else weight._read_array().astype(float)
    sample_weights = 1.0 if weight is None else class_weights[kept_labels]
    denominator = 1 if reduction != "mean" else len(kept_labels) if weight is None else float(np.sum(sample_weights))
    scale = 1 / denominator if denominator else 0.0
    # The dense matrix exists only inside the fused loss. Its dtype must represent every class index exactly.
    dtype = np.promote_types(input._meta.dtype, np.float32 if class_count <= 2**24 else np.float64)

    def broadcast_rows(values: Any) -> Tensor:
        padded = np.zeros(len(labels), dtype)  # ignored rows stay zero
        padded[rows] = values
        return wrap_node(make_leaf(padded.reshape(*shape[:axis], 1, *shape[axis + 1 :])))

    def broadcast_classes(values: Any) -> Tensor:
        return wrap_node(make_leaf(np.reshape(values, (-1, *[1] * (len(shape) - axis - 1))), dtype))

    label_weights, spread = sample_weights * ((1 - smoothing) * scale), smoothing / class_count * scale
    smoothed_weights = np.broadcast_to(class_weights if smoothing else 0.0, class_count)
    totals = broadcast_rows(label_weights + spread * smoothed_weights.sum())
    by_class = map(broadcast_classes, (np.arange(class_count), smoothed_weights))
    coefficients = apply(ops.SMOOTHED_ONE_HOT, *by_class, *map(broadcast_rows, (kept_labels, label_weights, spread)))
    return coefficients.type_as(input), totals.type_as(input), bool(denominator)


def _sum_terms(terms: Tensor, axis: int, reduction: str, has_targets: bool) -> Tensor:
    loss = terms.sum(axis if reduction == "none" else None)
    return loss if has_targets else loss + math.nan  # An empty mean is NaN, but its gradient stays zero.


@accept_legacy_reduction
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The negative log-likelihood of the labels, from log-probabilities."""
    axis = _resolve_class_axis("nll_loss", input, target, weight)
    if is_half(input):
        return call_in_float32(nll_loss, input, target, weight, ignore_index=ignore_index, reduction=reduction)
    coefficients, _, has_targets = _compute_coefficients(
        "nll_loss", input, target, weight, ignore_index, reduction, 0.0
    )
    return _sum_terms(apply(ops.NLL, input, coefficients), axis, reduction, has_targets)


@accept_legacy_reduction
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits of shape (batch, classes, ...) against labels, or against probabilities of the same shape."""
    if not 0 <= label_smoothing <= 1:
        raise SettingsError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    axis = _resolve_class_axis("cross_entropy", input, target, weight)
    if is_half(input):
        options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
        return call_in_float32(cross_entropy, input, target, weight, **options)
    if target._ref.meta.shape == input._ref.meta.shape and target.is_floating_point():
        if ignore_index >= 0:
            raise SettingsError("ignore_index needs integer labels. With probabilities, zero the rows to ignore.")
        return reduce_loss(_compute_soft_losses(input, target, weight, axis, label_smoothing), reduction)
    coefficients, totals, has_targets = _compute_coefficients(
        "cross_entropy", input, target, weight, ignore_index, reduction, label_smoothing
    )
    logits, class_axes = input.detach(), Axes((axis,))
    max_logit = apply(MAX, logits, attrs=class_axes)
    exp_sum = apply(SUM, apply(SHIFTED_EXP, logits, max_logit), attrs=class_axes)
    terms = apply(ops.SOFTMAX_CROSS_ENTROPY, input, max_logit, exp_sum, coefficients, totals)
    return _sum_terms(terms, axis, reduction, has_targets)


def _compute_soft_losses(input: Tensor, target: Tensor, weight: Tensor | None, axis: int, smoothing: float) -> Tensor:
    coefficients = target.type_as(input)
    if smoothing:
        coefficients = coefficients * (1 - smoothing) + smoothing / input.size(axis)
    if weight is not None:
        coefficients = coefficients * reshape_tensor(weight.type_as(input), (len(weight), *[1] * (input.ndim - 2)))
    return apply(ops.NLL, input.log_softmax(axis), coefficients).sum(axis)
