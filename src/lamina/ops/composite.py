"""Softmax and the per-sample normalizations: composites of several ops with one gradient rule.

The ops' own rules give the same gradient in twice the steps, which is what a loaded model file uses.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lamina.graph import Differentiable, GradContext, Node, replace_nodes
from lamina.ops.activations import SHIFTED_EXP
from lamina.ops.elementwise import ADD, DIV, MUL, Elementwise
from lamina.ops.movement import SUM, Axes, expand, reshape, select_row, sum_to
from lamina.ops.normalization import (
    MOMENTS,
    NORM_BACKWARD_REDUCE,
    NORM_OFFSET,
    NORM_SCALE,
    NORM_SLOPE,
    NORMALIZE,
    NORMALIZE_GRAD,
)
from lamina.ops.reduction import MAX

_SOFTMAX_GRAD = Elementwise("softmax_grad", lambda y, total, grad: (grad - total) * y)
_WEIGHT_TERMS = Elementwise("norm_weight_terms", lambda x, mean, inv_std, grad: (x - mean) * inv_std * grad)


class Softmax(Differentiable):
    name = "softmax"

    def __call__(self, x: Node, axes: Axes) -> Node:
        max_logit = MAX(x, attrs=axes)
        # Computing the exponentials twice is cheaper than materializing them.
        return DIV(SHIFTED_EXP(x, max_logit), SUM(SHIFTED_EXP(x, max_logit), attrs=axes))

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [_SOFTMAX_GRAD(ctx.result, SUM(MUL(grad, ctx.result), attrs=ctx.attrs), grad)]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return (ctx.result,)


class NormOutputs(NamedTuple):
    result: Node
    mean: Node
    variance: Node
    inv_std: Node


def _get_trailing_axes(first: int, x: Node) -> Axes:
    return Axes(tuple(range(first, len(x.shape))))


def _compute_moments(x: Node, axes: Axes) -> tuple[Node, Node]:
    moments = MOMENTS(x, attrs=axes)
    return select_row(moments, 0), select_row(moments, 1)


class _Norm(Differentiable):
    """On the tape its inputs are x, the weight and the bias, then `mean` and `inv_std`. `attrs` is (extent, eps)."""

    def __call__(self, x: Node, weight: Node, bias: Node, extent: int, eps: float, /) -> NormOutputs:
        raise NotImplementedError

    def compute_differentiable_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        x, weight, bias, *_ = ctx.inputs
        outputs = self(x, weight, bias, *ctx.attrs)
        return self.compute_vjp(replace_nodes(ctx, (x, weight, bias, outputs.mean, outputs.inv_std)), grad)

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return ctx.inputs


class GroupNorm(_Norm):
    """Sums run over each channel first, so that `x` keeps its layout and the affine transform folds into the scale."""

    name = "group_norm"

    def __call__(self, x: Node, weight: Node, bias: Node, groups: int, eps: float) -> NormOutputs:
        spatial_axes = _get_trailing_axes(2, x)
        mean, variance = _compute_moments(x, spatial_axes)
        stats_shape, grouped_shape = mean.shape, (x.shape[0], groups, x.shape[1] // groups)
        if groups < x.shape[1]:
            # A group's variance is its channels' mean variance plus the variance of their means: no cancellation.
            mean, variance_of_means = _compute_moments(reshape(mean, grouped_shape), Axes((2,)))
            total = SUM(reshape(variance, grouped_shape), attrs=Axes((2,)))
            variance = ADD(DIV(total, Node.scalar(grouped_shape[2], x.dtype)), variance_of_means)
            mean, variance = [reshape(expand(statistic, grouped_shape), stats_shape) for statistic in (mean, variance)]
        inv_std = NORM_SCALE(variance, Node.scalar(eps, x.dtype), Node.scalar(1, x.dtype))
        scale = MUL(inv_std, reshape(weight, stats_shape[1:]))
        shift = expand(reshape(bias, stats_shape[1:]), stats_shape)
        return NormOutputs(NORMALIZE(x, mean, scale, shift, attrs=spatial_axes), mean, variance, inv_std)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        (x, weight, _, mean, inv_std), groups = ctx.inputs, ctx.attrs[0]
        sums = NORM_BACKWARD_REDUCE(grad, x, mean, attrs=_get_trailing_axes(2, x))
        totals, centered_totals = select_row(sums, 0), select_row(sums, 1)
        grouped_shape, weights = (x.shape[0], groups, x.shape[1] // groups), reshape(weight, mean.shape[1:])
        factor = Node.scalar(-groups / max(math.prod(x.shape[1:]), 1), x.dtype)

        def compute_coefficient(op: Elementwise, by_channel: Node) -> Node:
            by_group = sum_to(reshape(MUL(by_channel, weights), grouped_shape), (*grouped_shape[:2], 1))
            return reshape(op(by_group, reshape(inv_std, grouped_shape), factor), mean.shape)

        slope, offset = compute_coefficient(NORM_SLOPE, centered_totals), compute_coefficient(NORM_OFFSET, totals)
        x_grad = NORMALIZE_GRAD(grad, x, mean, MUL(inv_std, weights), slope, offset)
        by_sample = MUL(centered_totals, inv_std), totals
        return [x_grad, *[reshape(SUM(terms, attrs=Axes((0,))), weight.shape) for terms in by_sample]]


class LayerNorm(_Norm):
    name = "layer_norm"

    def __call__(self, x: Node, weight: Node, bias: Node, first_axis: int, eps: float) -> NormOutputs:
        axes = _get_trailing_axes(first_axis, x)
        mean, variance = _compute_moments(x, axes)
        inv_std = NORM_SCALE(variance, Node.scalar(eps, x.dtype), Node.scalar(1, x.dtype))
        normalized = NORMALIZE(x, mean, inv_std, expand(Node.scalar(0, x.dtype), mean.shape), attrs=axes)
        return NormOutputs(ADD(MUL(normalized, weight), bias), mean, variance, inv_std)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        x, weight, bias, mean, inv_std = ctx.inputs
        sums = NORM_BACKWARD_REDUCE(MUL(grad, weight), x, mean, attrs=_get_trailing_axes(ctx.attrs[0], x))
        factor = Node.scalar(-1 / max(math.prod(weight.shape), 1), x.dtype)
        slope, offset = (
            NORM_SLOPE(select_row(sums, 1), inv_std, factor),
            NORM_OFFSET(select_row(sums, 0), inv_std, factor),
        )
        return [
            NORMALIZE_GRAD(MUL(grad, weight), x, mean, inv_std, slope, offset),
            sum_to(_WEIGHT_TERMS(x, mean, inv_std, grad), weight.shape),
            sum_to(grad, bias.shape),
        ]


SOFTMAX, GROUP_NORM, LAYER_NORM = Softmax(), GroupNorm(), LayerNorm()
