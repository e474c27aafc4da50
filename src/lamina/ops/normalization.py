"""Means and variances, and the ops that normalize by them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lamina.errors import ShapeError
from lamina.graph import Array, GradContext, Node, Op, OpKind, Shape, Spec
from lamina.ops.elementwise import MUL, Elementwise
from lamina.ops.formula import sqrt
from lamina.ops.matmul import check_dtypes
from lamina.ops.movement import Axes, infer_reduced_shape, reshape, select_row

INV_STD = Elementwise("inv_std", lambda variance, eps, factor: factor / sqrt(variance + eps))
_MOMENTS_GRAD = Elementwise(
    "moments_grad",
    lambda x, mean, mean_grad, variance_grad, factor: (x - mean) * (variance_grad * (2 * factor)) + mean_grad * factor,
)
NORMALIZE_GRAD = Elementwise(
    "normalize_grad", lambda grad, x, mean, scale, slope, offset: grad * scale + ((x - mean) * slope + offset)
)
NORM_SLOPE = Elementwise("norm_slope", lambda total, inv_std, factor: total * factor * inv_std * inv_std * inv_std)
NORM_OFFSET = Elementwise("norm_offset", lambda total, inv_std, factor: total * factor * inv_std)
_NEGATED_PRODUCT = Elementwise("negated_product", lambda a, b: -(a * b))
_CENTERED_AFFINE = Elementwise("centered_affine", lambda x, mean, slope, offset: (x - mean) * slope + offset)


class Moments(Op[Axes], kind=OpKind.REDUCTION):
    """The mean and the biased variance over some axes, stacked along a new first axis."""

    def infer_shape(self, attrs: Axes, x: Node) -> Spec:
        return (2, *infer_reduced_shape("moments", x.shape, attrs.axes)), x.dtype

    def compute_reference(self, attrs: Axes, x: Array) -> Array:
        count = np.prod([x.shape[axis] for axis in attrs.axes])
        mean = x.astype(np.float64).sum(attrs.axes, keepdims=True) / count
        return np.stack([mean, np.square(x - mean).sum(attrs.axes, keepdims=True) / count])

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        x = ctx.inputs[0]
        factor = Node.scalar(ctx.result.size / 2 / max(x.size, 1), x.dtype)
        return [_MOMENTS_GRAD(x, select_row(ctx.result, 0), select_row(grad, 0), select_row(grad, 1), factor)]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return ctx.inputs[0], ctx.result


class NormBackwardReduce(Op[Axes], kind=OpKind.REDUCTION):
    """The sums of `grad` and of `grad * (x - mean)`, stacked: all that a normalization's gradients need."""

    def infer_shape(self, attrs: Axes, grad: Node, x: Node, mean: Node) -> Spec:
        shape = infer_reduced_shape(self.name, x.shape, attrs.axes)
        if (grad.shape, mean.shape) != (x.shape, shape):
            raise ShapeError(f"{self.name} cannot combine shapes {grad.shape}, {x.shape} and {mean.shape}.")
        return (2, *shape), x.dtype

    def compute_reference(self, attrs: Axes, grad: Array, x: Array, mean: Array) -> Array:
        return np.stack([term.astype(np.float64).sum(attrs.axes, keepdims=True) for term in (grad, grad * (x - mean))])

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        output_grad, x, mean = ctx.inputs
        total_grad, centered_grad = select_row(grad, 0), select_row(grad, 1)
        return [
            _CENTERED_AFFINE(x, mean, centered_grad, total_grad),
            MUL(output_grad, centered_grad),
            _NEGATED_PRODUCT(select_row(ctx.result, 0), centered_grad),
        ]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return *ctx.inputs, ctx.result


class Normalize(Op[Axes], kind=OpKind.POINTWISE):
    """`(x - mean) * scale + shift`, where all three are constant along `axes`, which they keep with size 1."""

    def infer_shape(self, attrs: Axes, x: Node, mean: Node, scale: Node, shift: Node) -> Spec:
        check_dtypes("normalize", x, mean, scale, shift)
        shape = infer_reduced_shape("normalize", x.shape, attrs.axes)
        if not mean.shape == scale.shape == shift.shape == shape:
            raise ShapeError(f"normalize needs a mean, scale and shift of shape {shape}.")
        return x.shape, x.dtype

    def compute_reference(self, attrs: Axes, x: Array, mean: Array, scale: Array, shift: Array) -> Array:
        return np.asarray((x - mean) * scale + shift)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        x, mean, scale, _ = ctx.inputs
        sums = NORM_BACKWARD_REDUCE(grad, x, mean, attrs=ctx.attrs)
        return [
            MUL(grad, scale),
            _NEGATED_PRODUCT(select_row(sums, 0), scale),
            select_row(sums, 1),
            select_row(sums, 0),
        ]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return ctx.inputs[:3]


class BatchNormParams(NamedTuple):
    eps: float
    training: bool = False  # the mean and variance are those of `x` itself, so the gradient goes through them


def get_batch_norm_axes(shape: Shape) -> Axes:
    return Axes((0, *range(2, len(shape))))


def to_channel_axis(vector: Node, x: Node) -> Node:
    """Reshapes a per-channel `vector` so that it broadcasts over `x`."""
    return reshape(vector, (1, x.shape[1], *[1] * (len(x.shape) - 2)))


class BatchMoments(Op[None], kind=OpKind.OPAQUE):
    """Each channel's mean and biased variance, as two rows. `batch_norm` owns the gradient through them."""

    def infer_shape(self, attrs: None, x: Node) -> Spec:
        if len(x.shape) < 2:
            raise ShapeError(f"batch_norm expects shape (batch, channels, ...) but got {x.shape}.")
        return (2, x.shape[1]), x.dtype

    def compute_reference(self, attrs: None, x: Array) -> Array:
        return MOMENTS.compute_reference(get_batch_norm_axes(x.shape), x).reshape(2, x.shape[1])


class BatchNorm(Op[BatchNormParams], kind=OpKind.POINTWISE):
    """Inputs: x, and the per-channel mean, variance, weight and bias."""

    weight_index = 3
    input_counts = (5,)
    is_per_sample = True
    is_rematerialized = True

    def infer_shape(self, attrs: BatchNormParams, x: Node, *vectors: Node) -> Spec:
        check_dtypes("batch_norm", x, *vectors)
        for vector in vectors:
            if len(x.shape) < 2 or vector.shape != x.shape[1:2]:
                raise ShapeError(
                    f"batch_norm expects {vector.size} channels but got shape {x.shape}. "
                    "Set num_features to the previous layer's output channels."
                )
        return x.shape, x.dtype

    def compute_reference(self, attrs: BatchNormParams, x: Array, *vectors: Array) -> Array:
        mean, variance, weight, bias = (v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors)
        return np.asarray((x - mean) / np.sqrt(variance + attrs.eps) * weight + bias)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        x, mean, variance, weight, _ = ctx.inputs
        eps = Node.scalar(ctx.attrs.eps, x.dtype)
        sums = reshape(
            NORM_BACKWARD_REDUCE(grad, x, to_channel_axis(mean, x), attrs=get_batch_norm_axes(x.shape)), (2, x.shape[1])
        )
        if ctx.attrs.training:
            x_grad = BATCH_NORM_GRAD(grad, x, mean, variance, weight, sums, attrs=ctx.attrs)
        else:
            x_grad = MUL(grad, to_channel_axis(INV_STD(variance, eps, weight), x))
        return [x_grad, None, None, INV_STD(variance, eps, select_row(sums, 1)), select_row(sums, 0)]

    def compute_differentiable_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        if not ctx.attrs.training:
            return self.compute_vjp(ctx, grad)
        x, _, _, weight, bias = ctx.inputs
        axes = get_batch_norm_axes(x.shape)
        moments = MOMENTS(x, attrs=axes)
        mean, one = select_row(moments, 0), Node.scalar(1, x.dtype)
        inv_std = NORM_SCALE(select_row(moments, 1), Node.scalar(ctx.attrs.eps, x.dtype), one)
        sums = NORM_BACKWARD_REDUCE(grad, x, mean, attrs=axes)
        total, centered_total, weights = select_row(sums, 0), select_row(sums, 1), to_channel_axis(weight, x)
        factor = MUL(weights, Node.scalar(-x.shape[1] / x.size, x.dtype))
        slope, offset = NORM_SLOPE(centered_total, inv_std, factor), NORM_OFFSET(total, inv_std, factor)
        x_grad = NORMALIZE_GRAD(grad, x, mean, MUL(inv_std, weights), slope, offset)
        return [x_grad, None, None, reshape(MUL(centered_total, inv_std), weight.shape), reshape(total, bias.shape)]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return ctx.inputs[0 if ctx.attrs.training or ctx.needs_input_grad[3] else 1 : 4]


class BatchNormGrad(Op[BatchNormParams], kind=OpKind.OPAQUE):
    """The input gradient in training. Inputs: grad, x, mean, variance, weight, and the NORM_BACKWARD_REDUCE sums."""

    def infer_shape(
        self, attrs: BatchNormParams, grad: Node, x: Node, mean: Node, variance: Node, weight: Node, sums: Node
    ) -> Spec:
        if grad.shape != x.shape or sums.shape != (2, *mean.shape):
            raise ShapeError(f"{self.name} cannot combine shapes {grad.shape}, {x.shape} and {sums.shape}.")
        return BATCH_NORM.infer_shape(attrs, x, mean, variance, weight)

    def compute_reference(self, attrs: BatchNormParams, grad: Array, x: Array, *vectors: Array) -> Array:
        mean, variance, weight, total, centered_total = (
            v.reshape(-1, *[1] * (x.ndim - 2)) for v in (*vectors[:3], *vectors[3])
        )
        count, variance = x.size / x.shape[1], variance + attrs.eps
        statistics_term = (total + (x - mean) * centered_total / variance) / count
        return np.asarray((grad - statistics_term) * weight / np.sqrt(variance))


MOMENTS = Moments("moments")
NORM_BACKWARD_REDUCE = NormBackwardReduce("norm_backward_reduce")
NORMALIZE = Normalize("normalize")
BATCH_MOMENTS = BatchMoments("batch_moments")
BATCH_NORM = BatchNorm("batch_norm")
BATCH_NORM_GRAD = BatchNormGrad("batch_norm_grad")


RUNNING_AVERAGE = Elementwise("running_average", lambda old, new, decay, rate: old * decay + new * rate)
NORM_SCALE = Elementwise(
    "norm_scale",
    lambda variance, eps, weight: weight / sqrt(variance + eps),
    lambda g, y, variance, eps, weight: -0.5 * y / (variance + eps) * g,
    None,
    lambda g, y, variance, eps, weight: g / sqrt(variance + eps),
)
