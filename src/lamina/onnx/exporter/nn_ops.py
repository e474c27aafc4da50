"""ONNX export rules for convolution, matmul, pooling, resampling and normalization."""

import math
from typing import Any

import numpy as np

from lamina.graph import Node
from lamina.nn.functional.convolution import with_same_padding
from lamina.onnx.exporter.builder import RULES, Builder, RuleContext
from lamina.onnx.exporter.composites import export_composite, find_layer
from lamina.onnx.exporter.sizes import VaryingSizeError, is_varying, require_constant
from lamina.ops.convolution import CONV, CONV_INPUT_GRAD
from lamina.ops.im2col import FOLD, UNFOLD, ConvParams
from lamina.ops.matmul import LINEAR, MATMUL
from lamina.ops.normalization import BATCH_NORM, NORMALIZE
from lamina.ops.pooling import MAX_POOL, compute_ceil_mode_padding
from lamina.ops.resampling import ADAPTIVE_AVG_POOL, AVG_POOL, EDGE_PAD, INTERPOLATE, Resampling

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_RESIZE_MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}


def _get_window_attributes(params: ConvParams) -> dict[str, Any]:
    return {"strides": params.stride, "dilations": params.dilation, "pads": (*params.pad_begin, *params.pad_end)}


def _get_free_window_attributes(ctx: RuleContext) -> dict[str, Any]:
    """Padding that depends on the input's size is "same" padding, or a max pooling's `ceil_mode`."""
    attributes = _get_window_attributes(ctx.attrs)
    if is_varying(attributes["pads"]):
        sizes = [(node.attrs, node.inputs[0].shape[2:]) for node in ctx.variants]
        if ctx.node.op is MAX_POOL and all(
            x.pad_end == compute_ceil_mode_padding(x._replace(pad_end=x.pad_begin), size) for x, size in sizes
        ):
            return attributes | {"pads": ctx.attrs.pad_begin * 2, "ceil_mode": 1}
        if all(params == with_same_padding(params, size) for params, size in sizes):
            del attributes["pads"]
            attributes["auto_pad"] = "SAME_UPPER"
    return attributes


def _add_zero_padding(onnx: Builder, ctx: RuleContext) -> str:
    widths = onnx.add_ints([0, 0, *ctx.attrs.pad_begin, 0, 0, *ctx.attrs.pad_end])
    return onnx("Pad", ctx.inputs[0], widths, onnx.add_scalar(0, ctx.node.dtype))


@RULES.register(CONV)
def _export_convolution(onnx: Builder, ctx: RuleContext) -> str:
    attributes = _get_free_window_attributes(ctx)
    return onnx("Conv", *ctx.inputs, kernel_shape=ctx.attrs.kernel, group=ctx.attrs.groups, **attributes)


def _compute_output_padding(node: Node) -> tuple[int, ...]:
    params, input_size = node.attrs, node.inputs[0].shape[2:]
    return tuple(
        params.pad_begin[axis] + params.size[axis] + params.pad_end[axis]
        - ((input_size[axis] - 1) * params.stride[axis] + params.get_effective_kernel_size(axis))
        for axis in (0, 1)
    )  # fmt: skip


@RULES.register(CONV_INPUT_GRAD)
def _export_transposed_convolution(onnx: Builder, ctx: RuleContext) -> str:
    params, output_padding = ctx.attrs, ctx.merge(_compute_output_padding)
    attributes = {"kernel_shape": params.kernel, "group": params.groups, "output_padding": output_padding}
    return onnx("ConvTranspose", *ctx.inputs, **attributes, **_get_window_attributes(params))


@RULES.register(LINEAR)
def _export_linear(onnx: Builder, ctx: RuleContext) -> str:
    return onnx("Gemm", *ctx.inputs, transB=1)


@RULES.register(MATMUL)
def _export_matmul(onnx: Builder, ctx: RuleContext) -> str:
    return onnx("MatMul", *ctx.inputs)


def _fold_batch_norm(onnx: Builder, ctx: RuleContext) -> str | None:
    """Scales the weights of the layer before it, unless another op reads that layer's result."""
    source, *vectors = ctx.node.inputs
    layer, bias_node = find_layer(source)
    if layer is None or not ctx.has_one_consumer(source) or (layer.op is CONV_INPUT_GRAD and layer.attrs.groups > 1):
        return None
    stored = [ctx.get_array(node) for node in (layer.inputs[1], *vectors, *filter(None, [bias_node]))]
    arrays = [array.astype(np.float64) for array in stored if array is not None]
    if len(arrays) < len(stored):
        return None
    weight, mean, variance, gamma, beta, *bias = arrays
    scale = gamma / np.sqrt(variance + ctx.attrs.eps)
    weight *= scale.reshape(-1, *[1] * (weight.ndim - 1 - (layer.op is CONV_INPUT_GRAD)))
    shift = beta + ((bias[0].ravel() if bias else 0) - mean) * scale
    names = [onnx.add_constant(values, ctx.node.dtype) for values in (weight, shift)]
    return ctx.export_layer(onnx, layer, names)


@RULES.register(BATCH_NORM)
def _export_batch_norm(onnx: Builder, ctx: RuleContext) -> str:
    if onnx.folds_batch_norm and (folded := _fold_batch_norm(onnx, ctx)):
        return folded
    x, mean, variance, weight, bias = ctx.inputs
    return onnx("BatchNormalization", x, weight, bias, mean, variance, epsilon=float(ctx.attrs.eps))


@RULES.register(NORMALIZE)
def _export_normalize(onnx: Builder, ctx: RuleContext) -> str:
    if fused := export_composite(onnx, ctx):
        return fused
    x, mean, scale, shift = ctx.inputs
    return onnx("Add", onnx("Mul", onnx("Sub", x, mean), scale), shift)


@RULES.register(MAX_POOL)
def _export_max_pool(onnx: Builder, ctx: RuleContext) -> str:
    x, params = ctx.inputs[0], ctx.attrs
    if is_varying(params):
        return onnx("MaxPool", x, kernel_shape=params.kernel, **_get_free_window_attributes(ctx))
    # ONNX Runtime rejects padding as wide as the kernel, which dilation allows.
    if any(max(widths) >= size for size, *widths in zip(params.kernel, params.pad_begin, params.pad_end, strict=True)):
        _require_fixed_size(ctx)
        # The -inf border is added as a mask, since a plain Pad would be fused back into the pooling.
        widths = list(zip(params.pad_begin, params.pad_end, strict=True))
        mask = np.pad(np.zeros(ctx.node.inputs[0].shape[2:]), widths, constant_values=-math.inf)
        x = onnx("Add", _add_zero_padding(onnx, ctx), onnx.add_constant(mask, ctx.node.dtype))
        params = params._replace(pad_begin=(0, 0), pad_end=(0, 0))
    return onnx("MaxPool", x, kernel_shape=params.kernel, **_get_window_attributes(params))


@RULES.register(UNFOLD)
def _export_unfold(onnx: Builder, ctx: RuleContext) -> str:
    _require_fixed_size(ctx)
    x, params = _add_zero_padding(onnx, ctx), ctx.attrs
    for axis in 1, 0:
        taps = np.arange(params.kernel[axis])[:, None] * params.dilation[axis]
        indices = taps + np.arange(ctx.node.shape[4 + axis]) * params.stride[axis]
        x = onnx("Gather", x, onnx.add_constant(indices, np.int64), axis=2 + axis)
    return onnx("Transpose", x, perm=(0, 1, 2, 4, 3, 5))


@RULES.register(FOLD)
def _export_fold(onnx: Builder, ctx: RuleContext) -> str:
    _require_fixed_size(ctx)
    params, shape = ctx.attrs, ctx.node.inputs[0].shape
    columns = onnx("Reshape", *ctx.inputs, onnx.add_ints([0, -1, math.prod(shape[4:])]))
    return onnx(
        "Col2Im", columns, onnx.add_ints(params.size), onnx.add_ints(params.kernel), **_get_window_attributes(params)
    )


@RULES.register(AVG_POOL)
def _export_average_pool(onnx: Builder, ctx: RuleContext) -> str:
    kernel, stride, padding, ceil_mode, count_include_pad = ctx.attrs
    if ceil_mode and ((count_include_pad and any(padding)) or not _has_free_size(ctx)):  # runtimes disagree about it
        return _export_resample_matrices(onnx, ctx)
    attributes = {"pads": padding * 2, "count_include_pad": int(count_include_pad and any(padding))}
    attributes["ceil_mode"] = int(ceil_mode)
    return onnx("AveragePool", *ctx.inputs, kernel_shape=kernel, strides=stride, **attributes)


@RULES.register(ADAPTIVE_AVG_POOL)
def _export_adaptive_average_pool(onnx: Builder, ctx: RuleContext) -> str:
    if ctx.attrs.size == (1, 1):
        return onnx("GlobalAveragePool", *ctx.inputs)
    if any(np.remainder(node.inputs[0].shape[2:], node.attrs.size).any() for node in ctx.variants):
        return _export_resample_matrices(onnx, ctx)
    kernel = ctx.merge(lambda node: tuple(np.floor_divide(node.inputs[0].shape[2:], node.attrs.size).tolist()))
    return onnx("AveragePool", *ctx.inputs, kernel_shape=kernel, strides=kernel)


@RULES.register(EDGE_PAD)
def _export_edge_pad(onnx: Builder, ctx: RuleContext) -> str:
    if ctx.attrs.mode == "circular" and onnx.opset < 19:
        return _export_resample_matrices(onnx, ctx)
    widths = onnx.add_ints([0, 0, *ctx.attrs.pad_begin, 0, 0, *ctx.attrs.pad_end])
    return onnx("Pad", *ctx.inputs, widths, mode=_PAD_MODES[ctx.attrs.mode])


def _get_scale_factors(node: Node) -> tuple[float, ...]:
    ratios = tuple(np.divide(node.shape[2:], node.inputs[0].shape[2:]).tolist())
    return ratios if node.attrs.align_corners else node.attrs.scales or ratios


@RULES.register(INTERPOLATE)
def _export_interpolate(onnx: Builder, ctx: RuleContext) -> str:
    mode, factors = ctx.attrs.mode, ctx.merge(_get_scale_factors)
    is_integral = all(isinstance(factor, float) and factor.is_integer() for factor in factors)
    # With other factors, rounding decides which pixel is nearest, and runtimes round differently.
    is_ambiguous = mode == "nearest" and not is_integral and not _has_free_size(ctx)
    if mode not in _RESIZE_MODES or is_ambiguous or ctx.node.dtype != np.float32:
        return _export_resample_matrices(onnx, ctx)
    attributes = {"mode": _RESIZE_MODES[mode], "coordinate_transformation_mode": "half_pixel"}
    if mode == "nearest":
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif ctx.attrs.align_corners:
        attributes["coordinate_transformation_mode"] = "align_corners"
    if is_integral or (ctx.attrs.scales and not ctx.attrs.align_corners):
        target = [onnx.add_constant([1, 1, *map(require_constant, factors)], np.float32)]
    else:
        target = ["", onnx.add_ints(ctx.merge(lambda node: node.shape))]
    return onnx.add_node("Resize", [*ctx.inputs, "", *target], attributes)


def _has_free_size(ctx: RuleContext) -> bool:
    return len({(node.shape[-2:], node.inputs[0].shape[2:]) for node in ctx.variants}) > 1


def _require_fixed_size(ctx: RuleContext) -> None:
    if _has_free_size(ctx):
        raise VaryingSizeError("ONNX has no op that computes it at every height and width")


def _export_resample_matrices(onnx: Builder, ctx: RuleContext) -> str:
    """Uses the op's own matrices, so that the result does not depend on a runtime's conventions."""
    _require_fixed_size(ctx)
    op, x, size = ctx.node.op, ctx.inputs[0], ctx.node.inputs[0].shape[2:]
    assert isinstance(op, Resampling)
    for axis, length in enumerate(ctx.node.shape[2:]):
        targets, sources, weights = op.build_resample_matrix(ctx.attrs, axis, size)
        if np.array_equal(targets, np.arange(length)) and (weights == 1).all():
            x = onnx("Gather", x, onnx.add_constant(sources, np.int64), axis=2 + axis)
            continue
        matrix = np.zeros((length, size[axis]))
        np.add.at(matrix, (targets, sources), weights)
        factor = onnx.add_constant(matrix.T if axis else matrix, ctx.node.dtype)
        x = onnx("MatMul", x, factor) if axis else onnx("MatMul", factor, x)
    return x
