"""Batch, instance, group, layer and local response normalization."""

import math
from collections.abc import Sequence

import numpy as np

from lamina.core import Tensor, apply, apply_update, broadcast_tensors, make_filled, make_scalar, wrap_node
from lamina.core.arguments import Dims, parse_integers
from lamina.core.operands import call_in_float32, is_half, unstack_pair
from lamina.core.tensor_base import attach_grad_rule
from lamina.errors import SettingsError, ShapeError
from lamina.graph import Shape
from lamina.nn.functional.resizing import pad
from lamina.ops.composite import GROUP_NORM, LAYER_NORM, GroupNorm, LayerNorm, NormOutputs
from lamina.ops.matmul import check_dtypes
from lamina.ops.normalization import BATCH_MOMENTS, BATCH_NORM, RUNNING_AVERAGE, BatchNormParams


def _update_running_average(running: Tensor | None, observed: Tensor, momentum: float, correction: float = 1.0) -> None:
    if running is not None:
        dtype = observed._ref.meta.dtype
        decay, weight = make_scalar(1.0 - momentum, dtype), make_scalar(momentum * correction, dtype)
        apply_update(running, RUNNING_AVERAGE, running, observed, decay, weight)


def _validate_channels(name: str, input: Tensor, *vectors: Tensor | None) -> None:
    x = input._ref.meta
    if len(x.shape) < 2 or x.dtype.kind != "f":
        raise ShapeError(f"{name} expects floats of shape (batch, channels, ...) but got {x.dtype} {x.shape}.")
    for vector in vectors:
        if vector is not None and (node := vector._ref.meta):
            if node.shape != x.shape[1:2]:
                raise ShapeError(
                    f"{name} expects {node.size} channels but got shape {x.shape}. "
                    "Set its size to the previous layer's output channels."
                )
            if node.dtype != x.dtype:
                raise ShapeError(
                    f"{name} got {x.dtype} input but {node.dtype} parameters. Convert the input with .float()."
                )


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each channel: by batch statistics in training, which update the running statistics used otherwise."""
    _validate_channels("batch_norm", input, running_mean, running_var, weight, bias)
    if is_half(input):
        return call_in_float32(batch_norm, input, running_mean, running_var, weight, bias, training, momentum, eps)
    x = input._ref.meta
    if training:
        count = x.shape[0] * math.prod(x.shape[2:])
        if count < 2:
            raise ShapeError(
                f"batch_norm needs more than one value per channel in training but got shape {x.shape}. "
                "Use a larger batch (drop_last=True avoids a last batch of one), or call .eval()."
            )
        mean, variance = unstack_pair(apply(BATCH_MOMENTS, input.detach()))
        _update_running_average(running_mean, mean, momentum)
        _update_running_average(running_var, variance, momentum, count / (count - 1))
    elif running_mean is None or running_var is None:
        raise SettingsError("batch_norm needs running_mean and running_var unless training=True.")
    else:
        mean, variance = running_mean, running_var
    weight = make_filled(x.shape[1:2], 1.0, x.dtype) if weight is None else weight
    bias = make_filled(x.shape[1:2], 0.0, x.dtype) if bias is None else bias
    return apply(BATCH_NORM, input, mean, variance, weight, bias, attrs=BatchNormParams(float(eps), bool(training)))


def _apply_norm(
    norm: GroupNorm | LayerNorm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    extent: int,
    eps: float,
) -> tuple[Tensor, NormOutputs]:
    """`shape` is the weight's, and `extent` is the group count or the first normalized axis."""
    weight = make_filled(shape, 1.0, x.dtype) if weight is None else weight
    bias = make_filled(shape, 0.0, x.dtype) if bias is None else bias
    attrs = extent, float(eps)
    nodes = norm(x._node, weight._node, bias._node, *attrs)
    return attach_grad_rule(norm, nodes.result, (x, weight, bias), attrs, nodes.mean, nodes.inv_std), nodes


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each channel of each sample by its own statistics."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    _validate_channels("instance_norm", input, running_mean, running_var, weight, bias)
    if is_half(input):
        return call_in_float32(instance_norm, input, running_mean, running_var, weight, bias, True, momentum, eps)
    count = input.shape[2:].numel()
    if count < 2:
        raise ShapeError(f"instance_norm needs more than one pixel but got shape {input._meta.shape}.")
    y, nodes = _apply_norm(GROUP_NORM, input, weight, bias, input._meta.shape[1:2], input.size(1), eps)
    tracked = (running_mean, nodes.mean, 1.0), (running_var, nodes.variance, count / (count - 1))
    for running, observed, correction in tracked:
        if running is not None:
            _update_running_average(running, wrap_node(observed).mean((0, *range(2, input.ndim))), momentum, correction)
    return y


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalizes each group of channels of each sample by its own statistics."""
    _validate_channels("group_norm", input, weight, bias)
    if is_half(input):
        return call_in_float32(group_norm, input, num_groups, weight, bias, eps)
    channels = input.size(1)
    if num_groups < 1 or channels % num_groups:
        raise ShapeError(f"group_norm cannot divide {channels} channels into {num_groups} equal groups.")
    return _apply_norm(GROUP_NORM, input, weight, bias, (channels,), num_groups, eps)[0]


def _validate_last_axes(name: str, input: Tensor, sizes: int | Sequence[int], *parameters: Tensor | None) -> Shape:
    shape = parse_integers((sizes,))
    if len(shape) > input.ndim or input.shape[input.ndim - len(shape) :] != shape:
        raise ShapeError(f"{name} expects a shape that ends in {shape} but got {input._meta.shape}.")
    if any(x is not None and x.shape != shape for x in parameters):
        raise ShapeError(f"{name} needs a weight and a bias of shape {shape}.")
    check_dtypes(name, *[x._meta for x in (input._require_floating(name), *parameters) if x is not None])
    return shape


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes over the last axes, whose sizes are `normalized_shape`."""
    shape = _validate_last_axes("layer_norm", input, normalized_shape, weight, bias)
    if is_half(input):
        return call_in_float32(layer_norm, input, shape, weight, bias, eps)
    return _apply_norm(LAYER_NORM, input, weight, bias, shape, input.ndim - len(shape), eps)[0]


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divides by the root mean square over the last axes. `eps` defaults to the machine epsilon."""
    shape = _validate_last_axes("rms_norm", input, normalized_shape, weight)
    if is_half(input):
        return call_in_float32(rms_norm, input, shape, weight, eps)
    mean_square = input.square().mean(tuple(range(-len(shape), 0)), True)
    result = input * (mean_square + (float(np.finfo(input._meta.dtype).eps) if eps is None else eps)).rsqrt()
    return result if weight is None else result * weight


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divides by `(k + alpha * m) ** beta`, where m is the mean square over `size` neighboring channels."""
    if input.ndim < 3 or size < 1:
        raise ShapeError(
            "local_response_norm needs a size of at least 1 and shape (batch, channels, ...) "
            f"but got {size} and {input._meta.shape}."
        )
    widths = (0, 0) * (input.ndim - 2) + (size // 2, (size - 1) // 2)
    squares = pad(input._require_floating("local_response_norm").square(), widths)
    first, *others = [squares.narrow(1, offset, input.size(1)) for offset in range(size)]
    return input * (sum(others, first) * (alpha / size) + k).pow(-beta)


def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Scales vectors along `dim` to a p-norm of 1."""
    return input / input.norm(p, dim, True).clamp_min(eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`."""
    a, b = broadcast_tensors(x1, x2)
    return (normalize(a, 2, dim, eps) * normalize(b, 2, dim, eps)).sum(dim)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The distance between vectors along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim)
