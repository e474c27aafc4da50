"""Depthwise convolution of common sizes, register-blocked, optionally fused with the 1x1 convolution before it.

A task takes one block of channels down the image. The input rows that it needs are in a ring buffer in L1, with zero
padding at both ends, and the microkernel reuses each loaded pixel for all the taps of a kernel row.
"""

from typing import Any, NamedTuple

from lamina.backends.cpu.compiler.elementwise_jit import LOOP_STEP
from lamina.backends.cpu.compiler.ir_values import Floats, Ints, Vector, emit_loop
from lamina.backends.cpu.compiler.registry import NativeFunction, inline, kernel, traced_routine
from lamina.backends.cpu.isa import LANES
from lamina.backends.cpu.kernels import input_tiles, simd
from lamina.backends.cpu.kernels.conv_gemm import ChannelBlocks, count_blocks
from lamina.backends.cpu.kernels.elementwise import apply_fused_expr
from lamina.backends.cpu.kernels.epilogue import Epilogue, apply_epilogue, prefetch_epilogue
from lamina.backends.cpu.kernels.gemm import MatrixA, MatrixB, MatrixC, gemm
from lamina.backends.cpu.kernels.input_tiles import RowTile, RowTiling, get_tile
from lamina.backends.cpu.kernels.prefetch import (
    Spans,
    clear_prefetch_queue,
    enqueue_prefetch,
    get_prefetch_queue,
    issue_prefetches,
    prefetch_operands,
    prefetch_share,
)
from lamina.backends.cpu.kernels.simd import is_null, load, store, to_floats, udivmod

CHANNEL_BLOCK = LOOP_STEP  # the pixel stride of the ring buffer


class RowShape(NamedTuple):
    """Tap t of output x reads column (x * stride + t + phase) / upsampling of the padded row, if that is an integer."""

    kernel_width: int
    stride: int
    upsampling: int  # 2 for the input gradient of stride 2
    phase: int
    block_width: int  # outputs in registers


def _make_microkernel(shape: RowShape) -> NativeFunction[...]:
    kernel_width, stride, upsampling, phase, block_width = shape
    source_step = block_width * stride // upsampling * CHANNEL_BLOCK

    def run_microkernel(
        ring: Floats, weights: Floats, tap_stride: int, kernel_rows: Ints, kernel_row_count: int, target: Floats,
        target_stride: int, block_count: int, queue: Ints, prefetch_floats: int,
    ) -> None:  # fmt: skip
        """Computes one vector of channels of an output row. `kernel_rows` has (ring offset, weight offset) pairs."""

        def emit_block(block: int, output: Floats) -> list[Floats]:
            def emit_kernel_row(row: int, *accumulators: Vector) -> list[Vector]:
                source, row_weights = ring + (block * source_step + kernel_rows[2 * row]), kernel_rows[2 * row + 1]
                taps = [Vector.load(weights + (row_weights + tap * tap_stride)) for tap in range(kernel_width)]
                totals = list(accumulators)
                for position in range(0, (block_width - 1) * stride + kernel_width + phase, upsampling):
                    pixel = Vector.load(source + position // upsampling * CHANNEL_BLOCK)
                    for x in range(block_width):
                        if 0 <= (tap := position - phase - x * stride) < kernel_width:
                            totals[x] += pixel * taps[tap]
                return totals

            issue_prefetches(queue, prefetch_floats)
            for total in emit_loop(kernel_row_count, emit_kernel_row, *[Vector.splat(0)] * block_width):
                total.store(output)
                output += target_stride
            return [output]

        emit_loop(block_count, emit_block, target)

    return traced_routine(run_microkernel, "depthwise_microkernel_" + "_".join(map(str, shape)))


_ROW_SHAPES = [RowShape(size, stride, 1, 0, width) for size in (3, 5, 7) for stride in (1, 2) for width in (8, 7, 4)]
_ROW_SHAPES += [RowShape(size, 1, 2, phase, 8) for size in (3, 5, 7) for phase in (0, 1)]
MICROKERNELS: dict[RowShape, Any] = {shape: _make_microkernel(shape) for shape in _ROW_SHAPES}


class RingInput(NamedTuple):
    """The input images. Row y of the current channel block is in slot `y % slot_count` at the start of scratch."""

    values: Floats  # null if `prologue` reads them
    prologue: Ints
    height: int
    width: int
    channels: int
    left: int  # the offset of the first pixel in a slot
    slot_count: int
    slot_stride: int


class FusedExpansion(NamedTuple):
    """If `weights` is not null, the ring buffer receives the prologue of `RingInput.values @ weights`."""

    weights: Floats  # one panel per channel block
    k: int
    pixel_offsets: Ints
    k_offsets: Ints
    ring_offsets: Ints  # of the pixels of all slots, twice


class DepthwiseArgs(NamedTuple):
    image: RingInput
    expansion: FusedExpansion
    tiling: RowTiling
    tiles_per_partition: int
    channel_blocks: ChannelBlocks
    rows_per_pass: int  # between two epilogues
    row_table: Ints  # per output row: the start and stop of its input rows, then the microkernel's `kernel_rows`
    row_table_stride: int
    microkernel: int
    block_count: int
    prefetch_floats: int  # per block of the microkernel
    weights: Floats
    next_weights: Ints  # for `prefetch_share`
    tap_stride: int
    result_offset: int


@inline
def _fill_ring(
    args: DepthwiseArgs, image_index: int, start: int, stop: int, channel: int, count: int, scratch: Floats
) -> None:
    (values, prologue, height, width, channels, left, slot_count, slot_stride), expansion = args.image, args.expansion
    pixel, slot = (image_index * height + start) * width, udivmod(start, slot_count)[1]
    if not is_null(expansion.weights) and start < stop:
        k, c = expansion.k, MatrixC(scratch, expansion.ring_offsets + slot * width)
        a = MatrixA(values + pixel * k, expansion.pixel_offsets, expansion.k_offsets)
        b = MatrixB(expansion.weights + channel * k, CHANNEL_BLOCK, 0, to_floats(0), 0)
        gemm(a, b, c, (stop - start) * width, count, k, 0, scratch)
    for _ in range(start, stop):
        target, position = scratch + (slot * slot_stride + left), pixel * channels + channel
        if is_null(values) or not is_null(expansion.weights):
            apply_fused_expr(prologue, position, count, width, channels, target, CHANNEL_BLOCK, scratch)
        else:
            for x in range(width):
                for lane in range(0, CHANNEL_BLOCK, LANES):
                    store(target + (x * CHANNEL_BLOCK + lane), load(values + (position + x * channels + lane)))
        pixel, slot = pixel + width, 0 if slot + 1 == slot_count else slot + 1


@inline
def _prefetch_tile(args: DepthwiseArgs, tile: RowTile, start: int, stop: int, scratch: Floats) -> None:
    """Enqueues the input of channels `start` to `stop`."""
    image, queue, table, stride = args.image, get_prefetch_queue(scratch), args.row_table, args.row_table_stride
    first_row, stop_row = table[tile.first_row * stride], table[(tile.first_row + tile.row_count - 1) * stride + 1]
    pixel = (tile.first_image * image.height + first_row) * image.width
    pixel_count = ((tile.image_count - 1) * image.height + stop_row - first_row) * image.width
    spans, position = Spans(stop - start, pixel_count, image.channels), pixel * image.channels + start
    if not is_null(args.expansion.weights):
        enqueue_prefetch(image.values + pixel * args.expansion.k, Spans(pixel_count * args.expansion.k, 1, 0), queue)
    elif is_null(image.values):
        prefetch_operands(image.prologue, position, spans, queue)
    else:
        enqueue_prefetch(image.values + position, spans, queue)


@inline
def _convolve_rows(
    args: DepthwiseArgs, y: int, row_count: int, channel: int, count: int, stride: int, scratch: Floats
) -> None:
    """In descending lanes, so that the tail overrun of a pixel is overwritten."""
    queue, row_floats = get_prefetch_queue(scratch), args.tiling.width * stride
    for lane in range(simd.round_up_to_lanes(count) - LANES, -1, -LANES):
        for row in range(row_count):
            entry, target = args.row_table + (y + row) * args.row_table_stride, args.result_offset + row * row_floats
            simd.call_indirect(
                args.microkernel, scratch + lane, args.weights + (channel + lane), args.tap_stride, entry + 2,
                entry[1] - entry[0], scratch + (target + lane), stride, args.block_count, queue, args.prefetch_floats,
            )  # fmt: skip


@kernel
def depthwise_forward(task: int, scratch: Floats, args: DepthwiseArgs, epilogue: Epilogue) -> None:
    tiling, blocks, table, table_stride = args.tiling, args.channel_blocks, args.row_table, args.row_table_stride
    partition, block = udivmod(task, count_blocks(blocks))
    channel_start, channel_stop = block * blocks.size, min(blocks.channels, (block + 1) * blocks.size)
    first, result = partition * args.tiles_per_partition, scratch + args.result_offset
    stop = min(input_tiles.count_tiles(tiling), first + args.tiles_per_partition)
    stride = min(CHANNEL_BLOCK, blocks.channels)
    simd.fill_floats(scratch, args.result_offset, 0.0)
    for index in range(first, stop):
        tile = get_tile(tiling, index)
        clear_prefetch_queue(scratch)
        prefetch_share(args.next_weights, task if index == first else -1, scratch)
        if index + 1 < input_tiles.count_tiles(tiling):  # this thread usually runs the next partition too
            pixel, pixel_count = input_tiles.get_pixel_range(tiling, get_tile(tiling, index + 1))
            prefetch_epilogue(epilogue, pixel, pixel_count, channel_start, channel_stop - channel_start, scratch)
            _prefetch_tile(args, get_tile(tiling, index + 1), channel_start, channel_stop, scratch)
        for channel in range(channel_start, channel_stop, CHANNEL_BLOCK):
            count, panel_size = min(CHANNEL_BLOCK, channel_stop - channel), args.expansion.k * CHANNEL_BLOCK
            if index == first and channel + count < blocks.channels:
                next_panel = args.expansion.weights + (channel * args.expansion.k + panel_size)
                enqueue_prefetch(next_panel, Spans(panel_size, 1, 0), get_prefetch_queue(scratch))
            for image in range(tile.first_image, tile.first_image + tile.image_count):
                y, y_stop, filled = tile.first_row, tile.first_row + tile.row_count, 0
                while y < y_stop:
                    row_count = min(args.rows_per_pass, y_stop - y)
                    start, filled = max(filled, table[y * table_stride]), table[(y + row_count - 1) * table_stride + 1]
                    _fill_ring(args, image, start, filled, channel, count, scratch)
                    _convolve_rows(args, y, row_count, channel, count, stride, scratch)
                    is_first = index == first and image == tile.first_image and y == tile.first_row
                    pixel, m = (image * tiling.height + y) * tiling.width, row_count * tiling.width
                    apply_epilogue(epilogue, partition, is_first, pixel, m, channel, count, result, stride, scratch)
                    y += row_count
