"""Rewrites a convolution or linear layer of quantized operands as an integer GEMM, where that is faster.

The layer reads the float32 input of `fake_quantize` and quantizes it in its prologue. Its epilogue scales the sums.
Any other `fake_quantize` becomes an elementwise op, and constant folding computes any other `dequantize` once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lamina.backends.cpu.isa import INTEGERS_PER_LANE
from lamina.backends.cpu.passes.constant_folding import WeightTransform
from lamina.backends.cpu.passes.decompose import FLOAT32, is_native
from lamina.graph import Array, Node, Op, topological_sort
from lamina.graph.rewrite import rewrite_graph
from lamina.ops.convolution import CONV, Convolution
from lamina.ops.elementwise import MUL, Elementwise
from lamina.ops.formula import Expr, rint, where
from lamina.ops.matmul import LINEAR, Linear
from lamina.ops.normalization import to_channel_axis
from lamina.ops.quantization import DEQUANTIZE, FAKE_QUANTIZE

type CostModel = Callable[[Node], bool]  # whether a layer is faster on integers


class _IntegerConvolution(Convolution):
    def count_macs(self, node: Node) -> int:
        return super().count_macs(node) * INTEGERS_PER_LANE


# Inputs: float32 x, interleaved weights, the inverse scale of x, minus its zero point, and optionally its gain.
# The result is the sum of uint8 levels times int8 weights, as float32.
INTEGER_CONV = _IntegerConvolution("integer_conv", is_registered=False)
INTEGER_LINEAR = Linear("integer_linear", is_registered=False)
_INTEGER_OPS: dict[Op[Any] | None, Op[Any]] = {CONV: INTEGER_CONV, LINEAR: INTEGER_LINEAR}


def _interleave_weights(levels: Array) -> Array:
    """Packs the input channels that `kernels.integer.quantize_pixels` puts in one lane. The result is only bits."""
    parts = levels.reshape(len(levels), INTEGERS_PER_LANE, -1, *levels.shape[2:])
    return np.moveaxis(parts, 1, -1).astype(f"i{4 // INTEGERS_PER_LANE}", order="C").view(np.float32)[..., 0]


def _round_to_levels(x: Expr, inverse_scale: Expr, low: Expr, high: Expr, scale: Expr) -> Expr:
    level = rint(x * inverse_scale)
    level = where(level > low, level, low)
    return where(level < high, level, high) * scale


_INTERLEAVE = WeightTransform(
    "interleave_weights", _interleave_weights, lambda shape: (shape[0], shape[1] // INTEGERS_PER_LANE, *shape[2:])
)
_SUM_FILTERS = WeightTransform("sum_filters", lambda x: x.reshape(len(x), -1).sum(1), lambda shape: shape[:1])
_ROUND_TO_LEVELS = Elementwise("round_to_levels", _round_to_levels)
_REMOVE_ZERO_POINT = Elementwise("remove_zero_point", lambda total, offset: total - offset)
_RESCALE = Elementwise("rescale", lambda total, scale: total * scale)
_REMOVE_ZERO_POINT.weight_index = _RESCALE.weight_index = 1


def _make_scalars(*values: float) -> list[Node]:
    return [Node.scalar(value, FLOAT32) for value in values]


def _has_integer_kernel(node: Node) -> bool:
    if node.op not in _INTEGER_OPS or not is_native(node) or getattr(node.attrs, "groups", 1) > 1:
        return False
    x, weight = node.inputs
    is_quantized = x.op is FAKE_QUANTIZE and weight.op is DEQUANTIZE and weight.attrs.axis == 0
    return is_quantized and x.shape[1] % INTEGERS_PER_LANE == 0


def _split_gain(x: Node) -> tuple[Node, ...]:
    """Separates a per-channel factor from `x`, so that the product is not stored beside a residual input."""
    if x.op is MUL and x.inputs[0].shape == x.shape and x.inputs[1].op is None:
        channel_shape = (x.shape[1], *[1] * (len(x.shape) - 2))
        if x.inputs[1].shape == channel_shape:
            return x.inputs
    return (x,)


def _make_integer_layer(node: Node, x: Node, levels: Node, weight_scale: Node) -> Node:
    assert node.op is not None
    scale, zero_point = node.inputs[0].attrs
    x, *gain = _split_gain(x)
    operands = x, _INTERLEAVE(levels), *_make_scalars(1 / scale, -zero_point), *gain
    y = Node(_INTEGER_OPS[node.op], operands, node.attrs._replace(compute_dtype=None), node.shape, FLOAT32)
    if zero_point:
        y = _REMOVE_ZERO_POINT(y, to_channel_axis(MUL(_SUM_FILTERS(levels), *_make_scalars(zero_point)), y))
    return _RESCALE(y, to_channel_axis(MUL(weight_scale, *_make_scalars(scale)), y))


def rewrite_quantized_layers(is_integer_faster: CostModel, outputs: Sequence[Node]) -> Sequence[Node]:
    """The bias must be decomposed already."""
    nodes = topological_sort(outputs)

    def rewrite_node(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op is FAKE_QUANTIZE and is_native(node):
            scale = node.attrs.scale
            return _ROUND_TO_LEVELS(*inputs, *_make_scalars(1 / scale, *node.attrs.bounds, scale))
        if _has_integer_kernel(node) and is_integer_faster(node):
            return _make_integer_layer(node, inputs[0].inputs[0], *inputs[1].inputs)
        return None

    is_quantized = any(node.op is FAKE_QUANTIZE for node in nodes)
    return rewrite_graph(outputs, rewrite_node, nodes=nodes) if is_quantized else outputs
