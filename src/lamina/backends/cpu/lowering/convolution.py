"""Selects the algorithm for each pass of a convolution."""

import math

from lamina.backends.cpu.isa import LANES
from lamina.backends.cpu.lowering import col2im, conv_gemm, depthwise, depthwise_pooling, prologue, winograd
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.views import View
from lamina.graph import Node
from lamina.ops.convolution import CONV, CONV_INPUT_GRAD
from lamina.ops.im2col import ConvParams
from lamina.ops.movement import SliceSpec

_MAX_IN_PLACE_TAPS = 9


def _as_forward_conv(params: ConvParams) -> ConvParams | None:
    """The convolution of the dilated output gradient that gives the input gradient. None if its padding is negative."""
    top, left = [params.get_effective_kernel_size(axis) - 1 - params.pad_begin[axis] for axis in (0, 1)]
    return params._replace(stride=(1, 1), pad_begin=(top, left)) if min(top, left) >= 0 else None


def _count_pixels(images: Node) -> int:
    return images.size // images.shape[1]


def _is_depthwise(node: Node) -> bool:
    output_count = node.shape[1] if node.op in (CONV, CONV_INPUT_GRAD) else node.shape[0]
    is_per_channel = node.attrs.groups == node.inputs[0].shape[1] == output_count
    return is_per_channel and (node.op is not CONV_INPUT_GRAD or _as_forward_conv(node.attrs) is not None)


def splits_channels(node: Node) -> bool:
    """True if tasks divide the output channels by group, whose size need not be a multiple of LANES."""
    return node.op in (CONV, CONV_INPUT_GRAD) and node.attrs.groups > 1 and not _is_depthwise(node)


def can_fuse_producer(producer: Node, consumer: Node) -> bool:
    """Whether the depthwise kernel of `consumer` can compute the widening 1x1 convolution `producer` itself."""
    if not (producer.op is consumer.op is CONV and _is_depthwise(consumer)):
        return False
    x, params, channels = producer.inputs[0], producer.attrs, producer.shape[1]
    is_pointwise = params.kernel == params.stride == (1, 1) and params.groups == 1 and x.shape[2:] == producer.shape[2:]
    is_cheap = x.shape[1] < channels and not conv_gemm.should_use_bf16(params, x.shape[1], channels)
    return is_pointwise and is_cheap and depthwise.find_geometry(consumer, consumer.attrs) is not None


def _lower_depthwise(
    builder: Builder, group: FusionGroup, node: Node, params: ConvParams, weight: View, upsampling: tuple[int, int]
) -> None:
    # With so few taps, a copy into the ring buffer costs more than the reuse of pixels saves.
    is_light = math.prod(params.kernel) <= _MAX_IN_PLACE_TAPS and upsampling == (1, 1) and not group.producer
    geometry = depthwise.find_geometry(node, params, upsampling)
    if geometry and not (is_light and prologue.is_in_memory(builder, node.inputs[0])):
        depthwise.lower_depthwise(builder, group, node, params, weight, geometry)
    else:
        depthwise_pooling.lower_sliding_window(builder, group, node, params, weight, upsampling)


def lower_forward(builder: Builder, group: FusionGroup, node: Node) -> None:
    x, weight, params, count = node.inputs[0], builder.get_view(node.inputs[1]), node.attrs, builder.batch_factor
    shape = (node.shape[0] * count, *node.shape[1:])
    pixel_count = _count_pixels(node) * count
    if _is_depthwise(node):
        _lower_depthwise(builder, group, node, params, weight, (1, 1))
    elif variant := winograd.select_variant(params, shape, x.shape[1], pixel_count, node.has_constant_weights):
        winograd.lower_forward(builder, group, node, params, weight, variant)
    else:
        conv_gemm.lower_forward(builder, group, node, params, weight)


def lower_backward_data(builder: Builder, group: FusionGroup, node: Node) -> None:
    grad, weight = node.inputs[0], builder.get_view(node.inputs[1])
    params, pixel_count = _as_forward_conv(node.attrs), _count_pixels(grad)
    if params and _is_depthwise(node):
        flip = SliceSpec(((0, weight.shape[0], 1), (0, 1, 1), *[(size - 1, size, -1) for size in params.kernel]))
        _lower_depthwise(builder, group, node, params, weight.slice(flip), node.attrs.stride)
    elif params is None or node.attrs.stride != (1, 1):
        col2im.lower_backward_data(builder, group, node)
    elif variant := winograd.select_variant(params, node.shape, grad.shape[1], pixel_count, node.has_constant_weights):
        winograd.lower_forward(builder, group, node, params, weight, variant, is_backward=True)
    elif weight.shape[1] < LANES or _count_pixels(node) > 1.25 * pixel_count:
        col2im.lower_backward_data(builder, group, node)  # a forward kernel would mostly multiply empty lanes or zeros
    else:
        conv_gemm.lower_forward(builder, group, node, params, weight, is_backward=True)


def lower_backward_weights(builder: Builder, group: FusionGroup, node: Node) -> None:
    (x, grad), pixel_count = node.inputs, _count_pixels(node.inputs[1])
    if _is_depthwise(node):
        depthwise_pooling.lower_backward_weights(builder, node)
    elif variant := winograd.select_variant(node.attrs, grad.shape, x.shape[1], pixel_count, False):
        winograd.lower_backward_weights(builder, node, variant)
    else:
        conv_gemm.lower_backward_weights(builder, node)
