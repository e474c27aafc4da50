"""Import rules for convolution, pooling, matrix products, normalization and softmax."""

import math

from lamina.core import Tensor, apply, make_filled
from lamina.core.arguments import normalize_axis
from lamina.core.operands import expand_tensor, reshape_tensor
from lamina.errors import UnsupportedError
from lamina.graph import Array, Shape, context
from lamina.nn import functional as F
from lamina.nn.functional.arguments import as_images, restore_rank, to_pair
from lamina.nn.functional.convolution import with_same_padding
from lamina.onnx.importer.graph import OnnxNode
from lamina.onnx.importer.rules import check_size, register_rule, to_ints
from lamina.ops.convolution import CONV, CONV_INPUT_GRAD
from lamina.ops.im2col import ConvParams
from lamina.ops.pooling import MAX_POOL, compute_ceil_mode_padding
from lamina.ops.resampling import AVG_POOL, AvgPoolParams


def to_images(x: Tensor) -> Tensor:
    """Gives 1-D data or filters a height of 1."""
    if x.ndim not in (3, 4):
        raise UnsupportedError(f"only 1-D and 2-D data is supported, not shape {tuple(x.shape)}")
    return as_images("an ONNX layer", x, x.ndim - 2)


def _read_window(node: OnnxNode, kernel: Shape, size: Shape) -> ConvParams:
    """`size` is the height and width to which `auto_pad` applies."""
    dims, pads, auto_pad = len(kernel), node.get("pads") or [0] * 4, node.get("auto_pad", "NOTSET")
    strides, dilations = to_pair(node.get("strides", 1), dims), to_pair(node.get("dilations", 1), dims)
    pad_begin, pad_end = to_pair(pads[:dims], dims, 0), to_pair(pads[-dims:], dims, 0)
    params = ConvParams(to_pair(kernel, dims), strides, pad_begin, pad_end, dilations, node.get("group", 1))
    if auto_pad in ("NOTSET", "VALID"):
        return params
    params = with_same_padding(params, size)
    return params if auto_pad == "SAME_UPPER" else params._replace(pad_begin=params.pad_end, pad_end=params.pad_begin)


@register_rule("Conv")
def _import_conv(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    images, biases = to_images(x), [] if bias is None else [bias]
    params = _read_window(node, weight._meta.shape[2:], images._meta.shape[2:])
    y = apply(CONV, images, to_images(weight), *biases, attrs=params._replace(compute_dtype=context.compute_dtype))
    return restore_rank(y, x, x.ndim - 2)


@register_rule("ConvTranspose")
def _import_conv_transpose(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    images, dims, auto_pad = to_images(x), x.ndim - 2, node.get("auto_pad", "NOTSET")
    params = _read_window(node, weight._meta.shape[2:], images._meta.shape[2:])
    output_padding, pad_begin, pad_end = to_pair(node.get("output_padding", 0), dims, 0), [], []
    for axis, length in enumerate(images.shape[2:]):
        begin, end = params.pad_begin[axis], params.pad_end[axis]
        full_size = (length - 1) * params.stride[axis] + params.get_effective_kernel_size(axis) + output_padding[axis]
        if (requested := node.get("output_shape")) or auto_pad.startswith("SAME"):
            total = full_size - (to_pair(requested[-dims:], dims)[axis] if requested else length * params.stride[axis])
            begin = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            end = total - begin
        pad_begin.append(begin)
        pad_end.append(end - output_padding[axis])
    size = [
        (length - 1) * params.stride[axis] + params.get_effective_kernel_size(axis) - pad_begin[axis] - pad_end[axis]
        for axis, length in enumerate(images.shape[2:])
    ]
    # A negative `pad_end` extends the output. Each full stride of it adds a window, whose input is zero.
    extra_windows = [max(-end, 0) // stride for end, stride in zip(pad_end, params.stride, strict=True)]
    if any(extra_windows):
        images = F.pad(images, (0, extra_windows[1], 0, extra_windows[0]))
    params = params._replace(
        pad_begin=to_pair(pad_begin),
        pad_end=to_pair([max(end, 0) for end in pad_end]),
        size=to_pair(size),
        compute_dtype=context.compute_dtype,
    )
    y = apply(CONV_INPUT_GRAD, images, to_images(weight), attrs=params)
    return restore_rank(y if bias is None else y + reshape_tensor(bias, (len(bias), 1, 1)), x, dims)


@register_rule("MaxPool")
def _import_max_pool(node: OnnxNode, x: Tensor) -> Tensor:
    images = to_images(x if x.is_floating_point() else x.float())
    params = _read_window(node, node.attributes["kernel_shape"], images._meta.shape[2:])
    if node.get("ceil_mode"):
        params = params._replace(pad_end=compute_ceil_mode_padding(params, images._meta.shape[2:]))
    return restore_rank(apply(MAX_POOL, images, attrs=params), x, x.ndim - 2).type_as(x)


@register_rule("AveragePool")
def _import_average_pool(node: OnnxNode, x: Tensor) -> Tensor:
    images, includes_padding = to_images(x), bool(node.get("count_include_pad"))
    window = _read_window(node, node.attributes["kernel_shape"], images._meta.shape[2:])
    if window.dilation != (1, 1):
        raise UnsupportedError("dilations other than 1 are not supported")
    params = AvgPoolParams(
        window.kernel, window.stride, window.pad_begin, bool(node.get("ceil_mode")), includes_padding
    )
    if window.pad_begin == window.pad_end:
        return restore_rank(apply(AVG_POOL, images, attrs=params), x, x.ndim - 2)
    if params.ceil_mode:
        raise UnsupportedError("ceil_mode with asymmetric padding is not supported")
    (top, left), (bottom, right) = window.pad_begin, window.pad_end

    def pool_padded(values: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(values, (left, right, top, bottom)), window.kernel, window.stride)

    means = pool_padded(images)
    if not includes_padding:
        means = means / pool_padded(make_filled((1, 1, *images.shape[2:]), 1, x._meta.dtype))
    return restore_rank(means, x, x.ndim - 2)


@register_rule("GlobalAveragePool")
def _import_global_average_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), True)


@register_rule("GlobalMaxPool")
def _import_global_max_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return x.amax(tuple(range(2, x.ndim)), True)


@register_rule("Linear")
def _import_linear(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


@register_rule("MatMul")
def _import_matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@register_rule("Gemm")
def _import_gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if node.get("transA") and a.ndim > 2:
        raise UnsupportedError(f"transA is supported only for a matrix, not for shape {tuple(a.shape)}")
    a, weight = a.t() if node.get("transA") else a, b if node.get("transB") else b.t()
    alpha, beta = float(node.get("alpha", 1)), float(node.get("beta", 1))
    if alpha == beta == 1 and (c is None or c.shape == weight.shape[:1]):
        return F.linear(a, weight, c)
    product = F.linear(a, weight) * alpha
    return product if c is None else product + c * beta


@register_rule("BatchNormalization")
def _import_batch_norm(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    eps = node.get("epsilon", 1e-5)
    if node.get("training_mode", len(node.outputs) > 1):  # as in weight standardization, which folds to a constant
        return F.batch_norm(x, None, None, weight, bias, True, eps=eps)
    return F.batch_norm(x, mean, var, weight, bias, eps=eps)


@register_rule("InstanceNormalization")
def _import_instance_norm(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x, x.size(1), weight, bias, node.get("epsilon", 1e-5))


@register_rule("GroupNormalization")
def _import_group_norm(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if (repeat_count := x.size(1) // len(weight)) > 1:  # opset 18 has one weight per group
        weight, bias = weight.repeat_interleave(repeat_count), bias.repeat_interleave(repeat_count)
    return F.group_norm(x, node.attributes["num_groups"], weight, bias, node.get("epsilon", 1e-5))


@register_rule("LayerNormalization")
def _import_layer_norm(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    axes, eps = tuple(range(normalize_axis(node.get("axis", -1), x.ndim), x.ndim)), node.get("epsilon", 1e-5)
    shape = x._meta.shape[axes[0] :]
    y = F.layer_norm(x, shape, expand_tensor(weight, shape), None if bias is None else expand_tensor(bias, shape), eps)
    return (y, x.mean(axes, True), (x.var(axes, False, True) + eps).rsqrt()) if any(node.outputs[1:]) else (y,)


@register_rule("GridSample")
def _import_grid_sample(node: OnnxNode, x: Tensor, grid: Tensor) -> Tensor:
    if x.ndim != 4:
        raise UnsupportedError(f"only 2-D data is supported, not shape {tuple(x.shape)}")
    mode = node.get("mode", "bilinear")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)  # opset 20 renamed them
    return F.grid_sample(x, grid, mode, node.get("padding_mode", "zeros"), bool(node.get("align_corners")))


@register_rule("AffineGrid", static=(1,))
def _import_affine_grid(node: OnnxNode, theta: Tensor, size: Array) -> Tensor:
    if len(shape := to_ints(size)) != 4:
        raise UnsupportedError(f"only 2-D data is supported, not size {shape}")
    check_size(shape[2:])
    return F.affine_grid(theta, shape, bool(node.get("align_corners")))


@register_rule("LRN")
def _import_local_response_norm(node: OnnxNode, x: Tensor) -> Tensor:
    size = node.attributes["size"]
    if size > 2 * x.size(1) + 1 or size % 2 == 0:
        raise UnsupportedError(f"size must be odd, and at most twice the channel count plus 1, not {size}")
    return F.local_response_norm(x, size, node.get("alpha", 1e-4), node.get("beta", 0.75), node.get("bias", 1.0))


@register_rule("LpNormalization")
def _import_lp_normalization(node: OnnxNode, x: Tensor) -> Tensor:
    return F.normalize(x, node.get("p", 2), node.get("axis", -1), 1e-37)


@register_rule("Softmax", "LogSoftmax")
def _import_softmax(node: OnnxNode, x: Tensor) -> Tensor:
    function, shape = F.softmax if node.op_type == "Softmax" else F.log_softmax, x._meta.shape
    if node.opset >= 13:
        return function(x, node.get("axis", -1))
    axis = normalize_axis(node.get("axis", 1), x.ndim)  # older opsets merge it with the later axes
    return reshape_tensor(function(reshape_tensor(x, (*shape[:axis], math.prod(shape[axis:]))), axis), shape)
