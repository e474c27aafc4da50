"""Recognizes the layers that lamina records as several ops, and exports each as ONNX's own op.

A function gets the context of a layer's last node. It returns None if the nodes before it do not match.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lamina.graph import SCALAR, Node, Op
from lamina.onnx.exporter.builder import Builder, RuleContext
from lamina.ops.activations import SHIFTED_EXP
from lamina.ops.convolution import CONV, CONV_INPUT_GRAD
from lamina.ops.elementwise import ADD, DIV, MUL
from lamina.ops.matmul import LINEAR
from lamina.ops.movement import EXPAND, RESHAPE, SLICE, SUM, Axes, SliceSpec
from lamina.ops.normalization import MOMENTS, NORM_SCALE, NORMALIZE
from lamina.ops.reduction import MAX


def _skip_ops(node: Node, *ops: Op[Any]) -> Node:
    while node.op in ops:
        node = node.inputs[0]
    return node


def _find_moments(statistic: Node, row: int) -> Node | None:
    """The MOMENTS node of which `statistic` is the mean (row 0) or the variance (row 1)."""
    is_row = statistic.op is SLICE and statistic.attrs == SliceSpec((row,)) and statistic.inputs[0].op is MOMENTS
    return statistic.inputs[0] if is_row else None


def _is_scalar(node: Node, value: float) -> bool:
    return node.op is SCALAR and bool(node.value == value)


def find_layer(node: Node) -> tuple[Node | None, Node | None]:
    """The convolution or linear op whose result is `node`, if any, and its bias."""
    if node.op in (CONV, CONV_INPUT_GRAD, LINEAR):
        return node, next(iter(node.inputs[2:]), None)
    if node.op is ADD and node.inputs[0].op is CONV_INPUT_GRAD and node.inputs[1].shape == (node.shape[1], 1, 1):
        return node.inputs[0], node.inputs[1]
    return None, None


def _export_transposed_bias(onnx: Builder, ctx: RuleContext) -> str | None:
    layer, bias = find_layer(ctx.node)
    if layer is None or bias is None or not ctx.has_one_consumer(layer) or (values := ctx.get_array(bias)) is None:
        return None
    return ctx.export_layer(onnx, layer, [ctx.get_name(layer.inputs[1]), onnx.add_constant(values.ravel(), bias.dtype)])


def _export_linear_on_last_axis(onnx: Builder, ctx: RuleContext) -> str | None:
    """Runtimes fuse MatMul with its bias and activation, but not across the reshapes that Gemm needs."""
    layer = ctx.node.inputs[0]
    if layer.op is not LINEAR or layer.inputs[0].op is not RESHAPE or not ctx.has_one_consumer(layer):
        return None
    (rows, weight, *bias), x = layer.inputs, layer.inputs[0].inputs[0]
    if ctx.node.shape != (*x.shape[:-1], layer.shape[1]) or x.shape[-1:] != rows.shape[1:]:
        return None
    if (values := ctx.get_array(weight)) is None:
        return None
    product = onnx("MatMul", ctx.get_name(x), onnx.add_constant(values.T, weight.dtype))
    return onnx("Add", product, ctx.get_name(bias[0])) if bias else product


def _export_mean(onnx: Builder, ctx: RuleContext) -> str | None:
    def is_mean(node: Node) -> bool:
        total = _skip_ops(node.inputs[0], RESHAPE)
        return total.op is SUM and _is_scalar(node.inputs[1], total.inputs[0].size / max(total.size, 1))

    if not all(map(is_mean, ctx.variants)):
        return None
    total = _skip_ops(ctx.node.inputs[0], RESHAPE)
    axes, shape, x = total.attrs.axes, total.inputs[0].shape, ctx.get_name(total.inputs[0])
    keepdims = ctx.node.shape == total.shape
    if not keepdims and ctx.node.shape != tuple(size for axis, size in enumerate(shape) if axis not in axes):
        return None
    if (len(shape), axes) != (4, (2, 3)):
        return onnx.add_reduction("ReduceMean", x, axes, keepdims)
    means = onnx("GlobalAveragePool", x)
    return means if keepdims else onnx("Flatten", means)


def _export_softmax(onnx: Builder, ctx: RuleContext) -> str | None:
    exponentials, total = ctx.node.inputs
    if exponentials.op is not SHIFTED_EXP or total.op is not SUM or len(total.attrs.axes) != 1:
        return None
    (x, maximum), terms = exponentials.inputs, total.inputs[0]
    is_same = (terms.op, terms.inputs) == (SHIFTED_EXP, exponentials.inputs)
    if not is_same or (maximum.op, maximum.inputs, maximum.attrs) != (MAX, (x,), total.attrs):
        return None
    return onnx("Softmax", ctx.get_name(x), axis=total.attrs.axes[0])


def _get_epsilon(inv_std: Node) -> float | None:
    is_match = inv_std.op is NORM_SCALE and inv_std.inputs[1].op is SCALAR and _is_scalar(inv_std.inputs[2], 1)
    return float(inv_std.inputs[1].value) if is_match else None


def _export_layer_norm(onnx: Builder, ctx: RuleContext) -> str | None:
    scaled, bias = ctx.node.inputs
    if onnx.opset < 17 or scaled.op is not MUL or (normalized := scaled.inputs[0]).op is not NORMALIZE:
        return None
    (x, mean, inv_std, shift), weight, axes = normalized.inputs, scaled.inputs[1], normalized.attrs.axes
    moments, eps = _find_moments(mean, 0), _get_epsilon(inv_std)
    if not axes or moments is None or eps is None or not _is_scalar(_skip_ops(shift, EXPAND), 0):
        return None
    is_trailing = (moments.inputs, moments.attrs) == ((x,), Axes(tuple(range(axes[0], len(x.shape)))))
    is_affine = weight.shape == bias.shape == x.shape[axes[0] :]
    if not (is_trailing and is_affine and _find_moments(inv_std.inputs[0], 1) is moments):
        return None
    return onnx("LayerNormalization", *map(ctx.get_name, (x, weight, bias)), axis=axes[0] - len(x.shape), epsilon=eps)


def _export_group_norm(onnx: Builder, ctx: RuleContext) -> str | None:
    """Only `ops.composite.GroupNorm` records a NORMALIZE whose scale is a product."""
    x, mean, scale, shift = ctx.node.inputs
    if scale.op is not MUL or len(x.shape) < 3 or (eps := _get_epsilon(scale.inputs[0])) is None:
        return None
    weight, bias = ctx.get_array(scale.inputs[1]), ctx.get_array(shift.inputs[0] if shift.op is EXPAND else shift)
    moments = _find_moments(_skip_ops(mean, RESHAPE, EXPAND), 0)
    if weight is None or bias is None or moments is None:
        return None
    group_count, add_vector = moments.shape[2], partial(onnx.add_constant, dtype=x.dtype)
    if group_count == x.shape[1]:
        return onnx(
            "InstanceNormalization", ctx.inputs[0], *map(add_vector, (weight.ravel(), bias.ravel())), epsilon=eps
        )
    # Few runtimes have a kernel for GroupNormalization.
    groups = onnx("Reshape", ctx.inputs[0], onnx.add_ints([0, group_count, -1]))
    ones, zeros = add_vector(np.ones(group_count)), add_vector(np.zeros(group_count))
    y = onnx("Reshape", onnx("InstanceNormalization", groups, ones, zeros, epsilon=eps), onnx("Shape", ctx.inputs[0]))
    return onnx("Add", onnx("Mul", y, add_vector(weight)), add_vector(bias.reshape(weight.shape)))


_EXPORTERS: dict[Op[Any] | None, list[Callable[[Builder, RuleContext], str | None]]] = {
    ADD: [_export_transposed_bias, _export_layer_norm],
    DIV: [_export_mean, _export_softmax],
    NORMALIZE: [_export_group_norm],
    RESHAPE: [_export_linear_on_last_axis],
}


def export_composite(onnx: Builder, ctx: RuleContext) -> str | None:
    """Returns the name of the result, if `ctx.node` ends a float32 layer that ONNX has an op for."""
    functions = _EXPORTERS.get(ctx.node.op, []) if ctx.node.dtype == np.float32 else []
    return next(filter(None, (function(onnx, ctx) for function in functions)), None)
