"""Rules for matrix products, convolutions, reductions, normalization, pooling, im2col and resampling.

XLA maps the products to cuBLAS and to cuDNN's three passes. The windowed ops process each spatial axis separately.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lamina.backends.xla import rules
from lamina.backends.xla.rules import OpCall, Value, register_rule, to_channels_first, to_channels_last
from lamina.graph import Shape
from lamina.ops import normalization as norm
from lamina.ops.convolution import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from lamina.ops.im2col import FOLD, UNFOLD, ConvParams
from lamina.ops.matmul import LINEAR, MATMUL
from lamina.ops.movement import SUM
from lamina.ops.normalization import get_batch_norm_axes
from lamina.ops.pooling import MAX_POOL, MAX_POOL_GRAD
from lamina.ops.quantization import DEQUANTIZE, FAKE_QUANTIZE
from lamina.ops.reduction import MAX
from lamina.ops.resampling import ResampleMatrix, Resampling

_HEIGHT, _WIDTH = 0, 1


def uses_bf16(call: OpCall) -> bool:
    """Whether this is a float32 product that was recorded under `autocast`."""
    return call.dtype == jnp.float32 and call.attrs.compute_dtype == "bfloat16"


def _cast_operands(call: OpCall, allow_tf32: bool, a: Value, b: Value) -> tuple[Value, Value, lax.Precision]:
    if uses_bf16(call):
        return a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), lax.Precision.DEFAULT
    # By default, XLA would round float32 to TF32 on a GPU.
    return a, b, lax.Precision.HIGH if allow_tf32 else lax.Precision.HIGHEST


@register_rule(MATMUL)
def _lower_matmul(call: OpCall, a: Value, b: Value) -> Value:
    if call.dtype.kind != "f":  # cuBLAS has no integer GEMM
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    a, b, precision = _cast_operands(call, call.settings.tf32_products, a, b)
    return jnp.matmul(a, b, precision=precision, preferred_element_type=call.dtype)


@register_rule(LINEAR)
def _lower_linear(call: OpCall, x: Value, weight: Value, bias: Value = None) -> Value:
    y = _lower_matmul(call, x, weight.T)
    return y if bias is None else y + bias[None]


def _emit_conv(call: OpCall, a: Value, b: Value, layouts: Any, strides: Shape, padding: Any, **options: Any) -> Value:
    options["batch_group_count" if call.op is CONV_WEIGHT_GRAD else "feature_group_count"] = call.attrs.groups
    if call.dtype.kind != "f":  # cuDNN has no integer convolution
        a, b = a.astype(jnp.float64), b.astype(jnp.float64)
    a, b, precision = _cast_operands(call, call.settings.tf32_convolutions, a, b)
    result = lax.conv_general_dilated(a, b, strides, padding, dimension_numbers=layouts, precision=precision, **options)
    return result.astype(call.dtype)


@register_rule(CONV, physical=True)
def _lower_conv(call: OpCall, x: Value, weight: Value, bias: Value = None) -> Value:
    params = call.attrs
    padding = list(zip(params.pad_begin, params.pad_end, strict=True))
    y = _emit_conv(call, x, weight, ("NHWC", "OHWI", "NHWC"), params.stride, padding, rhs_dilation=params.dilation)
    return y if bias is None else y + bias[None, None, None]


def _get_extents_and_tails(params: ConvParams, in_size: Shape, out_size: Shape) -> tuple[list[int], list[int]]:
    """Returns the effective kernel size, and the distance from the last window's start to the image's last pixel."""
    tails = [in_size[i] + params.pad_begin[i] - (out_size[i] - 1) * params.stride[i] - 1 for i in (0, 1)]
    return [params.get_effective_kernel_size(i) for i in (0, 1)], tails


@register_rule(CONV_INPUT_GRAD, physical=True)
def _lower_conv_input_grad(call: OpCall, grad: Value, weight: Value) -> Value:
    params = call.attrs
    extents, tails = _get_extents_and_tails(params, params.size, grad.shape[1:3])
    grouped = weight.reshape(params.groups, -1, *weight.shape[1:])
    flipped = lax.rev(jnp.moveaxis(grouped, 0, 3).reshape(*grouped.shape[1:4], -1), (1, 2))
    padding = [(extents[i] - 1 - params.pad_begin[i], tails[i]) for i in (0, 1)]
    dilations = {"lhs_dilation": params.stride, "rhs_dilation": params.dilation}
    return _emit_conv(call, grad, flipped, ("NHWC", "IHWO", "NHWC"), (1, 1), padding, **dilations)


@register_rule(CONV_WEIGHT_GRAD, physical=True)
def _lower_conv_weight_grad(call: OpCall, x: Value, grad: Value) -> Value:
    params = call.attrs
    extents, tails = _get_extents_and_tails(params, x.shape[1:3], grad.shape[1:3])
    padding = [(params.pad_begin[i], extents[i] - 1 - tails[i]) for i in (0, 1)]
    # The reduction is over the batch, so the batch acts as the channel axis.
    return _emit_conv(call, x, grad, ("CHWN", "IHWO", "CHWN"), params.dilation, padding, rhs_dilation=params.stride)


def _stack_rows(call: OpCall, *rows: Value) -> Value:
    return to_channels_last(jnp.stack(list(map(to_channels_first, rows))).reshape(call.shape))


@register_rule(SUM, physical=True)
def _lower_sum(call: OpCall, x: Value) -> Value:
    return x.sum(rules.to_physical_axes(call.attrs.axes, x), keepdims=True)


@register_rule(MAX, physical=True)
def _lower_max(call: OpCall, x: Value) -> Value:
    return x.max(rules.to_physical_axes(call.attrs.axes, x), keepdims=True)


@register_rule(norm.MOMENTS, norm.BATCH_MOMENTS, physical=True)
def _lower_moments(call: OpCall, x: Value) -> Value:
    axes = rules.to_physical_axes((call.attrs or get_batch_norm_axes(x.shape)).axes, x)
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))  # a sum of squares soon overflows float16
    mean = x.mean(axes, keepdims=True)
    if call.is_bf16:
        # One pass over memory. The cancellation error in float32 is below the input's bfloat16 rounding error.
        return _stack_rows(call, mean, jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0))
    return _stack_rows(call, mean, jnp.square(x - mean).mean(axes, keepdims=True))


@register_rule(norm.NORM_BACKWARD_REDUCE, physical=True)
def _lower_norm_backward_reduce(call: OpCall, grad: Value, x: Value, mean: Value) -> Value:
    axes = rules.to_physical_axes(call.attrs.axes, x)
    return _stack_rows(call, grad.sum(axes, keepdims=True), (grad * (x - mean)).sum(axes, keepdims=True))


@register_rule(norm.NORMALIZE, physical=True)
def _lower_normalize(call: OpCall, x: Value, mean: Value, scale: Value, shift: Value) -> Value:
    return (x - mean) * scale + shift


def _to_channel_axis(x: Value, *vectors: Value) -> list[Value]:
    return [to_channels_last(vector.reshape(1, -1, *[1] * (x.ndim - 2))) for vector in vectors]


@register_rule(norm.BATCH_NORM, physical=True)
def _lower_batch_norm(call: OpCall, x: Value, mean: Value, variance: Value, weight: Value, bias: Value) -> Value:
    return _lower_normalize(call, x, *_to_channel_axis(x, mean, weight * lax.rsqrt(variance + call.attrs.eps), bias))


@register_rule(norm.BATCH_NORM_GRAD, physical=True)
def _lower_batch_norm_grad(
    call: OpCall, grad: Value, x: Value, mean: Value, variance: Value, weight: Value, sums: Value
) -> Value:
    factor, variance = call.shape[1] / math.prod(call.shape), variance + call.attrs.eps
    vectors = mean, sums[1] * factor / variance, sums[0] * factor, weight * lax.rsqrt(variance)
    mean, slope, offset, scale = _to_channel_axis(x, *vectors)
    return (grad - ((x - mean) * slope + offset)) * scale


def _pad_axis(x: Value, axis: int, fill: float, begin: int, end: int, interior: int = 0) -> Value:
    widths = [(begin, end, interior) if other == axis else (0, 0, 0) for other in range(x.ndim)]
    return lax.pad(x, np.asarray(fill, x.dtype), widths)


def _gather_taps(x: Value, axis: int, params: ConvParams, side: int, fill: float = 0) -> list[Value]:
    """Returns, for each kernel position along spatial axis `side`, the value that it reads in every window."""
    x = _pad_axis(x, axis, fill, params.pad_begin[side], params.pad_end[side])
    length = x.shape[axis] - params.get_effective_kernel_size(side) + 1
    starts = range(0, params.get_effective_kernel_size(side), params.dilation[side])
    return [lax.slice_in_dim(x, start, start + length, params.stride[side], axis) for start in starts]


def _scatter_taps(taps: Sequence[Value], axis: int, params: ConvParams, side: int, size: int) -> Value:
    """The adjoint of `_gather_taps`."""
    stride = params.stride[side]
    spare = size - (taps[0].shape[axis] - 1) * stride - 1
    starts = [index * params.dilation[side] - params.pad_begin[side] for index in range(len(taps))]
    padded = [
        _pad_axis(tap, axis, 0, start, spare - start, stride - 1) for tap, start in zip(taps, starts, strict=True)
    ]
    return functools.reduce(operator.add, padded)


@register_rule(UNFOLD)
def _lower_unfold(call: OpCall, x: Value) -> Value:
    for side in (_HEIGHT, _WIDTH):
        x = jnp.stack(_gather_taps(x, 2 + 2 * side, call.attrs, side), 2 + side)
    return x


@register_rule(FOLD)
def _lower_fold(call: OpCall, x: Value) -> Value:
    for side in (_WIDTH, _HEIGHT):
        x = _scatter_taps(jnp.unstack(x, axis=2 + side), 2 + 2 * side, call.attrs, side, call.attrs.size[side])
    return x


@register_rule(MAX_POOL, physical=True)
def _lower_max_pool(call: OpCall, x: Value) -> Value:
    params = call.attrs
    kernel, stride, dilation = ((1, *pair, 1) for pair in (params.kernel, params.stride, params.dilation))
    padding = [(0, 0), *zip(params.pad_begin, params.pad_end, strict=True), (0, 0)]
    return lax.reduce_window(x, np.asarray(-np.inf, x.dtype), lax.max, kernel, stride, padding, None, dilation)


def _find_first_max(taps: Sequence[Value]) -> tuple[Value, Value]:
    """Returns the maximum and its first index. Elementwise ops fuse where a reduction would not."""
    maximum, max_index = taps[0], jnp.zeros(taps[0].shape, np.min_scalar_type(len(taps)))
    for index, tap in enumerate(taps[1:], 1):
        maximum, max_index = jnp.maximum(maximum, tap), jnp.where((tap > maximum) | jnp.isnan(tap), index, max_index)
    return maximum, max_index


@register_rule(MAX_POOL_GRAD, physical=True)
def _lower_max_pool_grad(call: OpCall, x: Value, grad: Value) -> Value:
    """A window's first maximum is the first one in the first row that contains a maximum."""
    params = call.attrs
    maximum, column = _find_first_max(_gather_taps(x, 2, params, _WIDTH, -np.inf))
    _, row = _find_first_max(_gather_taps(maximum, 1, params, _HEIGHT, -np.inf))
    for side, max_index in (_HEIGHT, row), (_WIDTH, column):
        routed = [jnp.where(max_index == index, grad, 0) for index in range(params.kernel[side])]
        grad = _scatter_taps(routed, 1 + side, params, side, x.shape[1 + side])
    return grad


def _apply_matrix(x: Value, axis: int, matrix: ResampleMatrix, length: int) -> Value:
    """Gathers each output's few sources. A dense product would be slower, and would propagate NaN along `axis`."""
    order = matrix.targets.argsort(kind="stable")
    counts = np.bincount(matrix.targets, minlength=length)
    used = np.arange(counts.max(initial=1)) < counts[:, None]
    sources, weights = np.zeros(used.shape, np.int32), np.zeros(used.shape, x.dtype)
    sources[used], weights[used] = matrix.sources[order], matrix.weights[order]
    if np.array_equal(sources.ravel(), np.arange(x.shape[axis])):  # windows that tile the axis
        gathered = x.reshape(*x.shape[:axis], *used.shape, *x.shape[axis + 1 :])
    else:
        gathered = jnp.take(x, sources, axis, mode="clip")
    shape = (*[1] * axis, *used.shape, *[1] * (x.ndim - axis - 1))
    terms = gathered * weights.reshape(shape)
    return (terms if used.all() else jnp.where(used.reshape(shape), terms, 0)).sum(axis + 1)


@register_rule(Resampling, physical=True)
def _lower_resample(call: OpCall, x: Value) -> Value:
    size = x.shape[1:3]
    for side in (_HEIGHT, _WIDTH):
        x = _apply_matrix(x, 1 + side, call.op.build_resample_matrix(call.attrs, side, size), call.shape[2 + side])
    return x


@register_rule(FAKE_QUANTIZE, physical=True)
def _lower_fake_quantize(call: OpCall, x: Value) -> Value:
    low, high = call.attrs.bounds
    return jnp.fmin(jnp.fmax(jnp.rint(x / call.attrs.scale), low), high) * call.attrs.scale


@register_rule(DEQUANTIZE)
def _lower_dequantize(call: OpCall, levels: Value, scale: Value) -> Value:
    return levels * scale.reshape(-1, *[1] * (levels.ndim - call.attrs.axis - 1))
