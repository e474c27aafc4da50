"""Rewrites a large strided convolution on few channels as a small one of stride 1, so that Winograd's method applies.

Each block of stride x stride pixels becomes one pixel with more channels, and the filters are regrouped to match.
A ResNet's 7x7 stem on 3 channels becomes 4x4 on 12, and needs a fifth of the multiplications.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lamina.backends.cpu.passes.decompose import is_native
from lamina.graph import Node, topological_sort
from lamina.graph.rewrite import rewrite_graph
from lamina.ops.convolution import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from lamina.ops.im2col import ConvParams
from lamina.ops.movement import SLICE, SLICE_SCATTER, SliceSpec, expand, permute, reshape

_MAX_IN_CHANNELS, _MIN_OUT_CHANNELS, _MIN_KERNEL_SIZE, _MIN_OUTPUT_SIZE = 4, 16, 5, 16


def _to_blocks(x: Node, stride: int) -> Node:
    batch, channels, rows, columns = *x.shape[:2], x.shape[2] // stride, x.shape[3] // stride
    blocks = permute(reshape(x, (batch, channels, rows, stride, columns, stride)), (0, 2, 4, 3, 5, 1))
    return permute(reshape(blocks, (batch, rows, columns, stride**2 * channels)), (0, 3, 1, 2))


def _from_blocks(x: Node, stride: int) -> Node:
    batch, channels, height, width = x.shape
    blocks = reshape(x, (batch, stride, stride, channels // stride**2, height, width))
    return reshape(permute(blocks, (0, 3, 4, 1, 5, 2)), (batch, channels // stride**2, height * stride, width * stride))


class _Stem(NamedTuple):
    params: ConvParams  # over blocks
    taps: SliceSpec  # the original filters, within filters that are zero-padded to whole blocks


def _match_stem(node: Node) -> _Stem | None:
    if node.op not in (CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD) or node.attrs.stride == (1, 1) or not is_native(node):
        return None
    params: ConvParams = node.attrs
    (kernel, _), (stride, _), (padding, _) = pairs = params.kernel, params.stride, params.pad_begin
    if any(a != b for a, b in pairs) or params.dilation != (1, 1) or params.groups > 1 or kernel < _MIN_KERNEL_SIZE:
        return None
    out_channels, in_channels = (node if node.op is CONV_WEIGHT_GRAD else node.inputs[1]).shape[:2]
    in_size = (node if node.op is CONV_INPUT_GRAD else node.inputs[0]).shape[2:]
    out_size = params.compute_output_size("conv2d", in_size)
    if in_channels > _MAX_IN_CHANNELS or out_channels < _MIN_OUT_CHANNELS or min(out_size) < _MIN_OUTPUT_SIZE:
        return None
    pad_begin = -(-padding // stride)
    offset = pad_begin * stride - padding
    side, (rows, columns) = -(-(offset + kernel) // stride), (in_size[0] // stride, in_size[1] // stride)
    pad_end = out_size[0] + side - 1 - pad_begin - rows, out_size[1] + side - 1 - pad_begin - columns
    if side not in (3, 4) or min(pad_end) < 0 or in_size != (rows * stride, columns * stride):
        return None
    taps = SliceSpec(((0, out_channels, 1), (0, in_channels, 1), (offset, kernel, 1), (offset, kernel, 1)))
    return _Stem(ConvParams((side, side), (1, 1), (pad_begin, pad_begin), pad_end, size=(rows, columns)), taps)


def _rewrite_stem(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    if not (node.op and (stem := _match_stem(node))):
        return None
    stride = node.attrs.stride[0]
    x = inputs[0] if node.op is CONV_INPUT_GRAD else _to_blocks(inputs[0], stride)
    if node.op is CONV_WEIGHT_GRAD:
        return SLICE(_from_blocks(node.op(x, inputs[1], attrs=stem.params), stride), attrs=stem.taps)
    weight, side = inputs[1], stem.params.kernel[0] * stride
    zeros = expand(Node.scalar(0, weight.dtype), (*weight.shape[:2], side, side))
    y = node.op(x, _to_blocks(SLICE_SCATTER(zeros, weight, attrs=stem.taps), stride), attrs=stem.params)
    y.has_constant_weights = node.has_constant_weights
    return _from_blocks(y, stride) if node.op is CONV_INPUT_GRAD else y


def apply_space_to_depth(outputs: Sequence[Node]) -> Sequence[Node]:
    """Rewrites the forward pass and both gradients of each stem. The bias must be decomposed already."""
    nodes = topological_sort(outputs)
    return rewrite_graph(outputs, _rewrite_stem, nodes=nodes) if any(map(_match_stem, nodes)) else outputs
