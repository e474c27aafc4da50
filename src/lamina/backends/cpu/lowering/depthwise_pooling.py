"""Plans max pooling and depthwise convolution."""

import math

import numpy as np

from lamina.backends.cpu.isa import CACHE_FLOATS, CACHE_LINE_FLOATS, LANES
from lamina.backends.cpu.kernels import depthwise_pooling as kernels
from lamina.backends.cpu.kernels.input_tiles import InputDescriptor, RowTiling, count_tiles
from lamina.backends.cpu.kernels.simd import ceil_div, round_up_to_lanes
from lamina.backends.cpu.lowering import partition, prologue
from lamina.backends.cpu.lowering.builder import Builder, allocate_floats
from lamina.backends.cpu.lowering.col2im import make_scatter_tilings, reserve_scatter_buffer
from lamina.backends.cpu.lowering.conv_gemm import PartialGrads
from lamina.backends.cpu.lowering.epilogue import plan_epilogue
from lamina.backends.cpu.lowering.partition import make_offsets, make_tiling, round_up
from lamina.backends.cpu.memory_planner import ScratchAllocator
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.steps import bind_floats, bind_ints
from lamina.backends.cpu.views import View
from lamina.graph import Array, Node
from lamina.ops.im2col import ConvParams

_TILE_FLOATS = CACHE_FLOATS // 4


def _plan_tiling(y: Node, params: ConvParams) -> tuple[RowTiling, float]:
    """Returns the tiling of the output `y`, and the estimated cycles."""
    (batch, channels, height, width), (stride, size) = y.shape, prologue.get_window(params)
    cycles = batch * height * (60 + width * ceil_div(channels, LANES) * (4 + math.prod(params.kernel)))
    min_rows = min(height, max(1, 2 * (size - stride) // stride))
    max_rows = max(min_rows, _TILE_FLOATS // (width * channels * math.prod(params.stride)))
    return make_tiling(batch, height, width, max_rows=max_rows, min_rows=min_rows, cycles=cycles), cycles


def _get_tap_ranges(params: ConvParams, axis: int, size: int, window_count: int) -> Array:
    """For each window along `axis`, the start and stop of the taps that are inside the image."""
    indices = make_offsets((window_count, params.stride[axis]), (params.kernel[axis], params.dilation[axis]))
    indices = indices.reshape(window_count, -1) - params.pad_begin[axis]
    return np.stack([(indices < 0).sum(1), (indices < size).sum(1)], 1).astype(np.int64)


def _plan_in_place(builder: Builder, node: Node, params: ConvParams) -> tuple[InputDescriptor, kernels.Taps] | None:
    """Skips the taps in the padding, so that the input is not packed. None if too few windows are interior."""
    x, kernel_width = node.inputs[0], params.kernel[1]
    rows, columns = [_get_tap_ranges(params, axis, x.shape[2 + axis], node.shape[2 + axis]) for axis in (0, 1)]
    interior = np.flatnonzero(np.diff(columns) == kernel_width)
    if len(interior) < kernels.WINDOW_UNROLL or np.diff(rows).min() < 1 or not prologue.is_in_memory(builder, x):
        return None
    image = prologue.describe_input(builder, x)
    origin = params.pad_begin[0] * image.row_stride + params.pad_begin[1] * image.channels
    offsets = bind_ints(prologue.make_patch_offsets(image, 1, params) - origin)
    start, stop = interior[0], interior[-1] + 1
    return image, kernels.Taps(offsets, kernel_width, bind_ints(rows), bind_ints(columns), start, stop)


def lower_sliding_window(
    builder: Builder, group: FusionGroup, node: Node, params: ConvParams, weight: View | None,
    input_dilation: tuple[int, int] = (1, 1),
) -> None:  # fmt: skip
    """A depthwise convolution with a (channel, 1, row, column) `weight`, or max pooling if it is None."""
    _, channels, height, width = node.shape
    # With stride 1 a row is contiguous, so several pixels together can fill whole vectors.
    is_flat = params.stride[1] == 1 and channels < 2 * LANES
    length = math.lcm(channels, LANES) if is_flat else channels
    count, step = ceil_div(width * channels, length), length if is_flat else params.stride[1] * channels * (width > 1)
    if length == channels and input_dilation == (1, 1) and (in_place := _plan_in_place(builder, node, params)):
        image, taps = in_place
    else:
        image = prologue.describe_input(
            builder, node.inputs[0], params, (height, width), allow_in_place=False, dilation=input_dilation,
            pads_with_lowest=not weight,
        )  # fmt: skip
        rows = bind_ints(np.tile(np.array([0, params.kernel[0]], np.int64), height))
        offsets = bind_ints(prologue.make_patch_offsets(image, 1, params))
        taps = kernels.Taps(offsets, params.kernel[1], rows, bind_ints(None), 0, count)

    def pack_filters(filters: View) -> View:
        packed = allocate_floats(*params.kernel, length // channels, channels)
        strides = *filters.strides[2:], 0, filters.strides[0]
        builder.add_copy(filters._replace(shape=packed.shape, strides=strides), packed)
        return packed

    (tiling, cycles), scratch, weights = _plan_tiling(node, params), ScratchAllocator(), bind_floats(None)
    task_count, tiles_per_partition = partition.partition_tiles(tiling)
    if weight:
        weights = builder.pack_weights(weight, node.has_constant_weights, ("depthwise", length), pack_filters)
    prologue.reserve_input_tile(scratch, image, tiling, params)
    scratch.reserve(kernels.WINDOW_UNROLL * step)  # the unrolled loop reads past a short row
    args = kernels.SlidingWindowArgs(
        image, prologue.get_window(params), tiling, tiles_per_partition, taps, weights, count, step, length,
        result_offset=scratch.reserve((count + kernels.WINDOW_UNROLL) * length + CACHE_LINE_FLOATS),
    )  # fmt: skip
    epilogue = plan_epilogue(builder, group, task_count)
    epilogue.call_kernel(kernels.depthwise_or_max_pool_forward, task_count, cycles, scratch.size, args)


def lower_max_pool(builder: Builder, group: FusionGroup, node: Node) -> None:
    lower_sliding_window(builder, group, node, node.attrs, None)


def lower_max_pool_backward(builder: Builder, group: FusionGroup, node: Node) -> None:
    (x, grad), params, scratch = node.inputs, node.attrs, ScratchAllocator()
    image = prologue.describe_input(builder, x, params, grad.shape[2:], pads_with_lowest=True)
    cycles, window_rows = 3 * _plan_tiling(grad, params)[1], grad.shape[2]
    tiling, windows = make_scatter_tilings(x.shape, params, window_rows, 2 * image.row_stride, cycles)
    inputs = prologue.reserve_backward_inputs(scratch, image, prologue.describe_input(builder, grad), windows, params)
    layout = image.padded_height, image.pixel_stride, image.row_stride
    buffer = reserve_scatter_buffer(scratch, tiling, params, *layout, window_rows)
    taps, step = prologue.make_patch_offsets(image, 1, params), params.stride[1] * image.pixel_stride
    sliding = kernels.SlidingBackwardArgs(inputs, tiling, bind_ints(taps), len(taps), step)
    args, epilogue = kernels.MaxPoolBackwardArgs(sliding, buffer), plan_epilogue(builder, group, count_tiles(tiling))
    epilogue.call_kernel(kernels.max_pool_backward, count_tiles(tiling), cycles, scratch.size, args)


def lower_backward_weights(builder: Builder, node: Node) -> None:
    (x, grad), params, scratch = node.inputs, node.attrs, ScratchAllocator()
    image, (tiling, cycles) = prologue.describe_input(builder, x, params, grad.shape[2:]), _plan_tiling(grad, params)
    inputs = prologue.reserve_backward_inputs(scratch, image, prologue.describe_input(builder, grad), tiling, params)
    tile_count, min_tiles = count_tiles(tiling), ceil_div(256, partition.count_tile_pixels(tiling))
    tiles_per_partition = partition.get_chunk_size(tile_count, max_size=tile_count, min_size=min_tiles, cycles=cycles)
    partials = PartialGrads(builder, node, ceil_div(tile_count, tiles_per_partition))
    taps, step = prologue.make_patch_offsets(image, 1, params), params.stride[1] * image.pixel_stride
    padded_taps = bind_ints(np.resize(taps, round_up(len(taps), kernels.TAP_UNROLL)))
    sums_offset = scratch.reserve((len(taps) + kernels.TAP_UNROLL + 1) * round_up_to_lanes(x.shape[1]))
    builder.call_kernel(
        kernels.depthwise_backward_weights, partials.count, cycles, scratch.size,
        kernels.SlidingBackwardArgs(inputs, tiling, padded_taps, len(taps), step),
        tiles_per_partition=tiles_per_partition, sums_offset=sums_offset, partials=partials.values,
    )  # fmt: skip
    partials.add_finalize_step()
