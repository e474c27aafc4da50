"""Sliding windows over independent channels: max pooling, and depthwise convolution of any geometry."""

from typing import Any, NamedTuple

from lamina.backends.cpu.compiler.ir_values import Floats, Ints, Vector, emit_loop
from lamina.backends.cpu.compiler.registry import inline, kernel, traced
from lamina.backends.cpu.isa import LANES
from lamina.backends.cpu.kernels import input_tiles, simd
from lamina.backends.cpu.kernels.epilogue import Epilogue, apply_epilogue, prefetch_epilogue
from lamina.backends.cpu.kernels.input_tiles import NEGATIVE_INFINITY, InputDescriptor, RowTiling, Window, get_tile
from lamina.backends.cpu.kernels.prefetch import get_prefetch_queue, issue_prefetches
from lamina.backends.cpu.kernels.reorder import Matrix, copy_matrix
from lamina.backends.cpu.kernels.simd import is_null, load, splat, store, udivmod, vector_max, where

WINDOW_UNROLL = 4  # a row with fewer windows is read and written as if it had this many
TAP_UNROLL = 9  # tap tables are padded to a multiple of this
_PREFETCH_FLOATS = 4 * WINDOW_UNROLL * LANES


class Taps(NamedTuple):
    """The elements of a window. If the image is read without padding, border windows skip some."""

    offsets: Ints
    kernel_width: int
    row_ranges: Ints  # (start, stop) of the valid kernel rows, for each output row
    column_ranges: Ints  # the same for each output column
    interior_start: int  # the output columns that skip no tap
    interior_stop: int


def _fold_windows(
    source: Floats, step: int, taps: Ints, count: int, target: Floats, stride: int, initial: float, fold: Any
) -> None:
    starts = [source + window * step for window in range(WINDOW_UNROLL)]

    def emit_tap(index: int, *results: Vector) -> list[Vector]:
        return list(fold(index, results, [Vector.load(start + taps[index]) for start in starts]))

    for window, result in enumerate(emit_loop(count, emit_tap, *[Vector.splat(initial)] * WINDOW_UNROLL)):
        result.store(target + window * stride)


@traced
def _convolve_windows(
    source: Floats, step: int, taps: Ints, count: int, target: Floats, stride: int, weights: Floats
) -> None:
    def fold_tap(index: int, results: list[Vector], values: list[Vector]) -> list[Vector]:
        weight = Vector.load(weights + index * stride)
        return [result + value * weight for result, value in zip(results, values, strict=True)]

    _fold_windows(source, step, taps, count, target, stride, 0, fold_tap)


@traced
def _pool_windows(source: Floats, step: int, taps: Ints, count: int, target: Floats, stride: int) -> None:
    def fold_tap(index: int, results: list[Vector], values: list[Vector]) -> list[Vector]:
        return list(map(vector_max, results, values, strict=True))

    _fold_windows(source, step, taps, count, target, stride, NEGATIVE_INFINITY, fold_tap)


@inline
def _compute_border(source: Floats, taps: Taps, y: int, x: int, weights: Floats, length: int, target: Floats) -> None:
    for offset in range(0, length, LANES):
        total = splat(NEGATIVE_INFINITY if is_null(weights) else 0.0)
        for row in range(taps.row_ranges[2 * y], taps.row_ranges[2 * y + 1]):
            first_tap = row * taps.kernel_width
            for tap in range(first_tap + taps.column_ranges[2 * x], first_tap + taps.column_ranges[2 * x + 1]):
                value = load(source + (taps.offsets[tap] + offset))
                if is_null(weights):
                    total = vector_max(total, value)
                else:
                    total += value * load(weights + (tap * length + offset))
        store(target + offset, total)


class SlidingWindowArgs(NamedTuple):
    """An output row is `window_count` windows of `length` floats: pixels, or runs of pixels that fill whole vectors."""

    image: InputDescriptor
    window: Window
    tiling: RowTiling
    tiles_per_partition: int
    taps: Taps
    weights: Floats  # null for max pooling
    window_count: int
    window_step: int  # in the input
    length: int
    result_offset: int


@inline
def _compute_row(args: SlidingWindowArgs, row: Floats, y: int, result: Floats, queue: Ints) -> None:
    """From left to right, so that each window overwrites the tail overrun of the previous one."""
    taps, weights, step, length = args.taps, args.weights, args.window_step, args.length
    skipped = taps.row_ranges[2 * y] * taps.kernel_width
    offsets, tap_count = taps.offsets + skipped, taps.row_ranges[2 * y + 1] * taps.kernel_width - skipped
    for x in range(taps.interior_start):
        _compute_border(row + x * step, taps, y, x, weights, length, result + x * length)
    for group in range(taps.interior_start, taps.interior_stop, WINDOW_UNROLL):
        window = max(taps.interior_start, min(group, taps.interior_stop - WINDOW_UNROLL))
        for lane in range(simd.round_up_to_lanes(length) - LANES, -1, -LANES):
            source, target = row + (window * step + lane), result + (window * length + lane)
            issue_prefetches(queue, _PREFETCH_FLOATS)
            if is_null(weights):
                _pool_windows(source, step, offsets, tap_count, target, length)
            else:
                _convolve_windows(source, step, offsets, tap_count, target, length, weights + (skipped * length + lane))
    for x in range(taps.interior_stop, args.window_count):
        _compute_border(row + x * step, taps, y, x, weights, length, result + x * length)


@kernel
def depthwise_or_max_pool_forward(task: int, scratch: Floats, args: SlidingWindowArgs, epilogue: Epilogue) -> None:
    image, window, tiling, first = args.image, args.window, args.tiling, task * args.tiles_per_partition
    stop, width = min(input_tiles.count_tiles(tiling), first + args.tiles_per_partition), tiling.width
    channels, result, queue = image.channels, scratch + args.result_offset, get_prefetch_queue(scratch)
    for index in range(first, stop):
        tile = get_tile(tiling, index)
        packed = input_tiles.pack_input_tile(image, window, tile, 0, channels, 0, scratch)
        pixel, queue[0] = input_tiles.get_pixel_range(tiling, tile)[0], 0
        if index + 1 < stop:
            input_tiles.prefetch_input_tile(image, window, get_tile(tiling, index + 1), 0, channels, scratch)
        for row in range(tile.image_count * tile.row_count):
            image_index, y = udivmod(row, tile.row_count)
            source = packed + (image_index * image.padded_height + y * window.stride) * image.row_stride
            request_count, is_first = queue[0], index == first and row == 0
            prefetch_epilogue(epilogue, pixel, width, 0, channels, scratch)
            _compute_row(args, source, tile.first_row + y, result, queue)
            apply_epilogue(epilogue, task, is_first, pixel, width, 0, channels, result, channels, scratch)
            pixel, queue[0] = pixel + width, min(queue[0], request_count)


@traced
def _accumulate_tap_grads(
    source: Floats, step: int, taps: Ints, grad: Floats, grad_step: int, count: int, sums: Floats, stride: int
) -> None:
    starts = [source + taps[tap] for tap in range(TAP_UNROLL)]

    def emit_window(index: int, *totals: Vector) -> list[Vector]:
        factor, offset = Vector.load(grad + index * grad_step), index * step
        return [total + Vector.load(start + offset) * factor for total, start in zip(totals, starts, strict=True)]

    for tap, total in enumerate(emit_loop(count, emit_window, *[Vector.splat(0)] * TAP_UNROLL)):
        (Vector.load(sums + tap * stride) + total).store(sums + tap * stride)


class SlidingBackwardArgs(NamedTuple):
    inputs: input_tiles.BackwardInputs
    tiling: RowTiling
    tap_offsets: Ints
    tap_count: int
    window_step: int


@kernel
def depthwise_backward_weights(
    task: int, scratch: Floats, args: SlidingBackwardArgs, tiles_per_partition: int, sums_offset: int, partials: Floats
) -> None:
    """Each task writes one (channel, tap) partial gradient."""
    (image, window, grad, grad_offset), tiling, taps, tap_count, step = args
    channels, sums, width = image.channels, scratch + sums_offset, tiling.width
    stride, queue = simd.round_up_to_lanes(channels), get_prefetch_queue(scratch)
    simd.fill_floats(sums, (tap_count + TAP_UNROLL) * stride, 0.0)
    stop = min(input_tiles.count_tiles(tiling), (task + 1) * tiles_per_partition)
    for index in range(task * tiles_per_partition, stop):
        tile = get_tile(tiling, index)
        packed = input_tiles.pack_input_tile(image, window, tile, 0, channels, 0, scratch)
        packed_grad = input_tiles.pack_input_tile(grad, Window(1, 1), tile, 0, channels, grad_offset, scratch)
        queue[0] = 0
        if index + 1 < stop:
            input_tiles.prefetch_input_tile(image, window, get_tile(tiling, index + 1), 0, channels, scratch)
            input_tiles.prefetch_input_tile(grad, Window(1, 1), get_tile(tiling, index + 1), 0, channels, scratch)
        for row in range(tile.image_count * tile.row_count):
            image_index, y = udivmod(row, tile.row_count)
            x = packed + (image_index * image.padded_height + y * window.stride) * image.row_stride
            for channel in range(0, channels, LANES):
                for tap in range(0, tap_count, TAP_UNROLL):
                    issue_prefetches(queue, 3 * LANES * width)
                    dy, totals = packed_grad + (row * grad.row_stride + channel), sums + (tap * stride + channel)
                    _accumulate_tap_grads(x + channel, step, taps + tap, dy, grad.pixel_stride, width, totals, stride)
    target = Matrix(partials + task * channels * tap_count, tap_count, 1)
    copy_matrix(Matrix(sums, 1, stride), target, channels, tap_count, 0)


@inline
def _scatter_to_maximum(source: Floats, taps: Ints, tap_count: int, grad: Vector, target: Floats) -> None:
    maximum, zero = load(source), splat(0.0)
    for tap in range(1, tap_count):
        maximum = vector_max(maximum, load(source + taps[tap]))
    if simd.has_nan(maximum):  # As in PyTorch, the last NaN of a window receives its gradient.
        for tap in range(tap_count - 1, -1, -1):
            mask = simd.is_nan(load(source + taps[tap]))
            store(target + taps[tap], load(target + taps[tap]) + where(mask, grad, zero))
            grad = where(mask, zero, grad)
    for tap in range(tap_count):
        mask = simd.is_maximum(load(source + taps[tap]), maximum)
        store(target + taps[tap], load(target + taps[tap]) + where(mask, grad, zero))
        grad = where(mask, zero, grad)


class MaxPoolBackwardArgs(NamedTuple):
    sliding: SlidingBackwardArgs
    buffer: input_tiles.ScatterBuffer


@kernel
def max_pool_backward(task: int, scratch: Floats, args: MaxPoolBackwardArgs, epilogue: Epilogue) -> None:
    """Recomputes each maximum, which is cheaper than storing its index."""
    ((image, window, grad, grad_offset), tiling, taps, tap_count, step), buffer = args
    channels, tile, queue = image.channels, get_tile(tiling, task), get_prefetch_queue(scratch)
    windows, start = input_tiles.clear_scatter_buffer(buffer, tiling, tile, scratch)
    packed = input_tiles.pack_input_tile(image, window, windows, 0, channels, 0, scratch)
    packed_grad = input_tiles.pack_input_tile(grad, Window(1, 1), windows, 0, channels, grad_offset, scratch)
    origin = scratch + (buffer.offset + (windows.first_row * window.stride - start) * buffer.row_stride)
    pixel, pixel_count = input_tiles.get_pixel_range(tiling, tile)
    prefetch_epilogue(epilogue, pixel, pixel_count, 0, channels, scratch)
    for row in range(windows.image_count * windows.row_count):
        image_index, y = udivmod(row, windows.row_count)
        row_offset = (image_index * image.padded_height + y * window.stride) * image.row_stride
        for x in range(grad.width):
            for channel in range(0, channels, LANES):
                dy = load(packed_grad + (row * grad.row_stride + x * grad.pixel_stride + channel))
                offset, is_valid = row_offset + x * step + channel, simd.mask_first_lanes(channels - channel)
                issue_prefetches(queue, _PREFETCH_FLOATS // 2)
                _scatter_to_maximum(packed + offset, taps, tap_count, where(is_valid, dy, 0.0), origin + offset)
    input_tiles.flush_scatter_buffer(buffer, tiling, task, start, epilogue, 0, channels, scratch)
