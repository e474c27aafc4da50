"""Decomposes ops into the few that have kernels, which exposes their elementwise parts to fusion."""

from collections.abc import Callable, Sequence

import numpy as np

from lamina.backends.cpu.passes.fast_activations import FAST_ACTIVATIONS
from lamina.graph import Node, RuleTable
from lamina.graph.rewrite import copy_node, rewrite_graph
from lamina.ops import normalization as norm
from lamina.ops.arithmetic import MAXIMUM, MINIMUM, WHERE
from lamina.ops.convolution import CONV
from lamina.ops.elementwise import ADD, CAST, Elementwise, cast
from lamina.ops.matmul import LINEAR, MATMUL, transpose_matrices
from lamina.ops.movement import reshape, select_row
from lamina.ops.normalization import get_batch_norm_axes, to_channel_axis

FLOAT32 = np.dtype(np.float32)
_SCALE_AND_SHIFT = Elementwise("scale_and_shift", lambda x, mean, scale, shift: (x - mean) * scale + shift)
_SCALE_AND_SHIFT.weight_index = 2
_SLOPE = Elementwise("batch_norm_slope", lambda total, var, eps, scale, factor: total * factor * scale / (var + eps))
_OFFSET = Elementwise("batch_norm_offset", lambda total, scale, factor: total * factor * scale)
_RULES = RuleTable[Callable[..., Node]]()  # each receives the node, then its rewritten inputs


@_RULES.register(CONV, LINEAR)
def _split_bias(node: Node, x: Node, weight: Node, bias: Node | None = None) -> Node:
    if node.op is LINEAR and not node.has_constant_weights:  # packing would pay only over several runs
        y = MATMUL(x, transpose_matrices(weight), attrs=node.attrs)
    else:
        y = copy_node(node, (x, weight))
    return ADD(y, to_channel_axis(bias, y)) if bias else y


@_RULES.register(norm.NORMALIZE)
def _decompose_normalize(node: Node, *inputs: Node) -> Node:
    y = _SCALE_AND_SHIFT(*inputs)
    y.has_constant_weights = False  # the scale depends on the statistics of the input
    return y


@_RULES.register(norm.BATCH_MOMENTS)
def _decompose_batch_moments(node: Node, x: Node) -> Node:
    return reshape(norm.MOMENTS(x, attrs=get_batch_norm_axes(x.shape)), node.shape)


@_RULES.register(norm.BATCH_NORM)
def _decompose_batch_norm(node: Node, x: Node, mean: Node, variance: Node, weight: Node, bias: Node) -> Node:
    scale = norm.INV_STD(variance, Node.scalar(node.attrs.eps, FLOAT32), weight)
    y = _SCALE_AND_SHIFT(x, *[to_channel_axis(vector, x) for vector in (mean, scale, bias)])
    y.has_constant_weights = node.has_constant_weights and not node.attrs.training
    return y


@_RULES.register(norm.BATCH_NORM_GRAD)
def _decompose_norm_grad(node: Node, grad: Node, x: Node, mean: Node, var: Node, weight: Node, sums: Node) -> Node:
    eps, factor = Node.scalar(node.attrs.eps, FLOAT32), Node.scalar(-x.shape[1] / x.size, FLOAT32)
    total, centered_total = select_row(sums, 0), select_row(sums, 1)
    scale = norm.INV_STD(var, eps, weight)
    vectors = mean, scale, _SLOPE(centered_total, var, eps, scale, factor), _OFFSET(total, scale, factor)
    return norm.NORMALIZE_GRAD(grad, x, *[to_channel_axis(vector, x) for vector in vectors])


@_RULES.register(*FAST_ACTIVATIONS)
def _substitute_activation(node: Node, *inputs: Node) -> Node:
    assert node.op is not None
    return FAST_ACTIVATIONS[node.op](*inputs)


def is_native(node: Node) -> bool:
    """Whether a kernel may compute `node`: it and its inputs must be float32 and not empty."""
    return not [x for x in (node, *node.inputs) if 0 in x.shape or x.dtype != FLOAT32]


def _is_fusible(node: Node) -> bool:
    """Whether float32 arithmetic computes the elementwise `node`, with booleans as zeros and ones."""
    is_logical = isinstance(node.op, Elementwise) and (node.op.boolean or node.op in (MAXIMUM, MINIMUM, WHERE))
    return (node.dtype == FLOAT32 or is_logical) and all(x.dtype in (FLOAT32, bool) for x in (node, *node.inputs))


def decompose_ops(outputs: Sequence[Node]) -> list[Node]:
    """Applies `_RULES`, and computes boolean masks as float32 zeros and ones, so that they fuse."""
    float_masks: dict[Node, Node] = {}

    def decompose_node(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        op = node.op
        if op and op in _RULES and is_native(node):
            return _RULES[op](node, *inputs)
        if op is CAST and node.dtype == FLOAT32:
            return float_masks.get(inputs[0])
        if isinstance(op, Elementwise) and _is_fusible(node):
            operands = tuple([float_masks.get(x) or cast(x, FLOAT32) for x in inputs])
            float_result = Node(op, operands, None, node.shape, FLOAT32)
            result = cast(float_result, node.dtype)
            float_masks[result] = float_result
            return result
        return None

    return rewrite_graph(outputs, decompose_node)
