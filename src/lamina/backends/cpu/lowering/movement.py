"""Lowers the ops that are copies into regions of a new buffer: concat, slice scatter, im2col and col2im."""

import numpy as np

from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.views import CHANNELS_LAST, Order, View
from lamina.graph import Node, Shape
from lamina.ops.im2col import ConvParams
from lamina.ops.movement import CONCAT, SliceSpec


def _infer_order(views: list[View]) -> Order | None:
    """Keeps images channels-last if any of them is."""
    images = [view for view in views if len(view.shape) == 4 and view.shape[1] > 1 and view.shape[2:] != (1, 1)]
    return CHANNELS_LAST if any(view.strides[1] == 1 for view in images) else None


def lower_concat(builder: Builder, group: FusionGroup, node: Node) -> None:
    inputs = [builder.get_view(x) for x in node.inputs]
    result = builder.allocate(node, _infer_order(inputs))
    for view, spec in zip(inputs, CONCAT.get_slice_specs(node.attrs.axis, node.inputs), strict=True):
        builder.add_copy(view, result.slice(spec))


def lower_slice_scatter(builder: Builder, group: FusionGroup, node: Node) -> None:
    base, patch = map(builder.get_view, node.inputs)
    result = builder.allocate(node, _infer_order([base, patch]) if len(base.shape) == 4 else None)
    builder.add_copy(base, result)
    builder.add_copy(patch, result.slice(node.attrs))


def _allocate_padded(builder: Builder, shape: Shape, params: ConvParams) -> tuple[View, View]:
    """Returns zero-filled padded images, and the view of their interior."""
    zero = builder.get_view(Node.scalar(0, np.dtype(np.float32)))
    size = map(sum, zip(shape[2:], params.pad_begin, params.pad_end, strict=True))
    padded = View.allocate((*shape[:2], *size), zero.dtype)
    builder.add_copy(zero.expand(padded.shape), padded)
    slices = zip((0, 0, *params.pad_begin), shape, (1, 1, 1, 1), strict=True)
    return padded, padded.slice(SliceSpec(tuple(slices)))


def _view_patches(padded: View, shape: Shape, params: ConvParams) -> View:
    image, channel, row, column = padded.strides
    taps = params.dilation[0] * row, params.dilation[1] * column
    windows = params.stride[0] * row, params.stride[1] * column
    return padded._replace(shape=shape, strides=(image, channel, *taps, *windows))


def lower_unfold(builder: Builder, group: FusionGroup, node: Node) -> None:
    padded, interior = _allocate_padded(builder, node.inputs[0].shape, node.attrs)
    builder.add_copy(builder.get_view(node.inputs[0]), interior)
    builder.add_copy(_view_patches(padded, node.shape, node.attrs), builder.allocate(node))


def lower_fold(builder: Builder, group: FusionGroup, node: Node) -> None:
    patches = builder.get_view(node.inputs[0])
    padded, interior = _allocate_padded(builder, node.shape, node.attrs)
    targets = _view_patches(padded, patches.shape, node.attrs)
    for tap in np.ndindex(node.attrs.kernel):
        spec = SliceSpec(((0, node.shape[0], 1), (0, node.shape[1], 1), *tap))
        builder.add_copy(patches.slice(spec), targets.slice(spec), accumulate=True)
    builder.add_copy(interior, builder.allocate(node))
