"""Convolution with stride 1 by Winograd's method: 36 multiplications for a 4x4 tile of a 3x3 convolution, not 144.

A task transforms a block of tiles into one plane per transform point, runs one GEMM per plane, and applies the output
transform, all within its cache.
"""

from typing import NamedTuple

from lamina.backends.cpu.compiler.ir_values import Floats, Ints
from lamina.backends.cpu.compiler.registry import inline, kernel, routine
from lamina.backends.cpu.isa import LANES, TILE_COLUMNS
from lamina.backends.cpu.kernels import winograd_fallback
from lamina.backends.cpu.kernels.conv_gemm import WeightGrads, get_weight_block, store_weights
from lamina.backends.cpu.kernels.epilogue import Epilogue, apply_epilogue, prefetch_epilogue
from lamina.backends.cpu.kernels.gemm import MatrixA, MatrixB, MatrixC, gemm, make_packed_b
from lamina.backends.cpu.kernels.input_tiles import InputDescriptor, pack_rows, prefetch_rows
from lamina.backends.cpu.kernels.prefetch import clear_prefetch_queue
from lamina.backends.cpu.kernels.reorder import get_panel_width
from lamina.backends.cpu.kernels.simd import as_ints, call_indirect, ceil_div, to_floats, udivmod
from lamina.backends.cpu.kernels.winograd_fallback import FILTERS_PER_PASS, Filters, convolve_tile_row, exceeds_range


class WinogradTiling(NamedTuple):
    tile_size: int  # of an output tile
    input_size: int  # of an input tile, and of a transformed tile
    rows_per_image: int  # rows of tiles
    tiles_per_row: int
    row_count: int  # rows of tiles in the batch
    partition_count: int
    tiles_per_block: int


class Planes(NamedTuple):
    """Transformed tiles in scratch, as (point, tile, channel), and the pixel rows on the other side of `transform`."""

    transform: int  # the address of a routine from `winograd_transforms`
    pixels_offset: int
    offset: int
    plane_stride: int
    tile_stride: int
    tile_offsets: Ints  # the multiples of `tile_stride`


@inline
def _get_plane(planes: Planes, point: int, scratch: Floats) -> Floats:
    return scratch + (planes.offset + point * planes.plane_stride)


@inline
def _get_first_tile(tiling: WinogradTiling, partition: int) -> int:
    count = tiling.partition_count
    return udivmod(partition * tiling.row_count + count - 1, count)[0] * tiling.tiles_per_row


@routine
def transform_tiles(
    image: InputDescriptor, tiling: WinogradTiling, planes: Planes, span: int, start: int, first: int, count: int,
    channel: int, channel_count: int, scratch: Floats,
) -> None:  # fmt: skip
    """Tiles are `span` pixels wide. Each row is packed once into a ring buffer, from the task's first tile `start`."""
    ring, target, tile = scratch + planes.pixels_offset, scratch + planes.offset, first
    while tile < first + count:
        row, tile_x = udivmod(tile, tiling.tiles_per_row)
        index, tile_y = udivmod(row, tiling.rows_per_image)
        top = tile_y * tiling.tile_size
        slot = udivmod(top, span)[1]
        if tile_x == 0:
            for y in range(0 if tile == start or tile_y == 0 else span - tiling.tile_size, span):
                ring_row = ring + (slot + y if slot + y < span else slot + y - span) * image.row_stride
                pack_rows(image, index * image.padded_height + top + y, 1, channel, channel_count, ring_row, scratch)
        tile_count = min(tiling.tiles_per_row - tile_x, first + count - tile)
        step = tiling.tile_size * image.pixel_stride
        call_indirect(
            planes.transform, ring + tile_x * step, image.row_stride, image.pixel_stride, step, slot,
            target, tiling.input_size * planes.plane_stride, planes.plane_stride, planes.tile_stride,
            tile_count, ceil_div(channel_count, LANES),
        )  # fmt: skip
        target += tile_count * planes.tile_stride
        tile += tile_count


@inline
def _prefetch_tiles(
    image: InputDescriptor, tiling: WinogradTiling, span: int, first: int, stop: int, channel: int, channel_count: int,
    scratch: Floats,
) -> None:  # fmt: skip
    """Enqueues the rows that `transform_tiles` will pack for the tiles from `first` to `stop`."""
    per_row, size = tiling.tiles_per_row, tiling.tile_size
    first, stop = udivmod(first + per_row - 1, per_row)[0], udivmod(stop + per_row - 1, per_row)[0]
    if first < stop:
        index, tile_y = udivmod(first, tiling.rows_per_image)
        last_index, last_y = udivmod(stop - 1, tiling.rows_per_image)
        top = index * image.padded_height + (tile_y * size + span - size if tile_y else 0)
        bottom = last_index * image.padded_height + last_y * size + span
        prefetch_rows(image, top, bottom, channel, channel_count, scratch)


@inline
def _get_output_row(tiling: WinogradTiling, height: int, tile: int) -> int:
    """Returns the first pixel row of `tile`, counted over the whole batch."""
    index, tile_y = udivmod(udivmod(tile, tiling.tiles_per_row)[0], tiling.rows_per_image)
    return index * height + tile_y * tiling.tile_size


class WinogradForwardArgs(NamedTuple):
    image: InputDescriptor
    tiling: WinogradTiling
    inputs: Planes
    outputs: Planes
    k_offsets: Ints
    weights: Floats
    weight_plane_stride: int
    prefetch_weights: int
    n_block: int
    height: int  # of the output
    width: int
    pixel_stride: int  # of the output rows in scratch
    row_stride: int
    check: winograd_fallback.RangeCheck
    fallback: winograd_fallback.Fallback


@inline
def _transform_and_check(
    args: WinogradForwardArgs, start: int, first: int, count: int, flags: Ints, scratch: Floats
) -> None:
    """Sets `flags[row]` for each row of tiles that needs the fallback, while its pixels are in the ring buffer."""
    image, tiling, tile = args.image, args.tiling, first
    transform, pixels_offset, offset, plane_stride, tile_stride, tile_offsets = args.inputs
    size, tile_size = tiling.input_size, tiling.tile_size
    while tile < first + count:
        row, tile_x = udivmod(tile, tiling.tiles_per_row)
        tile_count = min(tiling.tiles_per_row - tile_x, first + count - tile)
        planes = Planes(transform, pixels_offset, offset, plane_stride, tile_stride, tile_offsets)
        transform_tiles(image, tiling, planes, size, start, tile, tile_count, 0, image.channels, scratch)
        top = udivmod(row, tiling.rows_per_image)[1] * tile_size
        tiles = winograd_fallback.TileRow(
            scratch + pixels_offset, udivmod(top, size)[1], scratch + offset, plane_stride, tile_stride, tile_size,
            size - tile_size + 1, top, tile_x * tile_size, tile_count,
        )  # fmt: skip
        is_flagged = tile_x > 0 and flags[row] > 0
        flags[row] = is_flagged or exceeds_range(image, tiles, args.check, args.height, args.width, scratch)
        offset += tile_count * tile_stride
        tile += tile_count


@kernel
def winograd_forward(task: int, scratch: Floats, args: WinogradForwardArgs, epilogue: Epilogue) -> None:
    image, tiling, inputs, outputs, fallback = args.image, args.tiling, args.inputs, args.outputs, args.fallback
    height, width, size, tile_size = args.height, args.width, tiling.input_size, tiling.tile_size
    partition, channel = udivmod(task, ceil_div(epilogue.channels, args.n_block))
    channel *= args.n_block
    n, k = min(args.n_block, epilogue.channels - channel), image.channels
    first = start = _get_first_tile(tiling, partition)
    stop, panel_width = _get_first_tile(tiling, partition + 1), get_panel_width(epilogue.channels)
    pixels, step, is_first = scratch + outputs.pixels_offset, tile_size * args.pixel_stride, 1
    flags = as_ints(scratch + args.check.flags_offset) + -udivmod(start, tiling.tiles_per_row)[0]
    uses_winograd = not winograd_fallback.is_fixed_point(fallback.filters)
    while first < stop:
        m = min(tiling.tiles_per_block, stop - first)
        if uses_winograd:
            _transform_and_check(args, start, first, m, flags, scratch)
        clear_prefetch_queue(scratch)
        _prefetch_tiles(image, tiling, size, first + m, min(stop, first + 2 * m), 0, k, scratch)
        first_row, stop_row = _get_output_row(tiling, height, first), _get_output_row(tiling, height, first + m)
        prefetch_epilogue(epilogue, first_row * width, (stop_row - first_row) * width, channel, n, scratch)
        for point in range(size * size if uses_winograd else 0):
            weights = args.weights + (point * args.weight_plane_stride + channel * k)
            a = MatrixA(_get_plane(inputs, point, scratch), inputs.tile_offsets, args.k_offsets)
            b = make_packed_b(weights, k, panel_width, weights + args.weight_plane_stride, args.prefetch_weights, 0)
            gemm(a, b, MatrixC(_get_plane(outputs, point, scratch), outputs.tile_offsets), m, n, k, 0, scratch)
        source, block_stop = scratch + outputs.offset, first + m
        while first < block_stop:
            row, tile_x = udivmod(first, tiling.tiles_per_row)
            tile_count = min(tiling.tiles_per_row - tile_x, block_stop - first)
            uses_fallback = not uses_winograd or flags[row] > 0
            if not uses_fallback:
                call_indirect(
                    outputs.transform, source, size * outputs.plane_stride, outputs.plane_stride, outputs.tile_stride,
                    0, pixels + tile_x * step, args.row_stride, args.pixel_stride, step, tile_count, ceil_div(n, LANES),
                )  # fmt: skip
            source += tile_count * outputs.tile_stride
            first += tile_count
            if tile_x + tile_count == tiling.tiles_per_row:
                index, tile_y = udivmod(row, tiling.rows_per_image)
                top, values, stride, row_stride = tile_y * tile_size, pixels, args.pixel_stride, args.row_stride
                row_count = min(tile_size, height - top)
                if uses_fallback:
                    convolve_tile_row(image, fallback, index, top, row_count, width, channel, n, scratch)
                    values, stride = scratch + fallback.result.offset, fallback.result.row_stride
                    row_stride = width * stride
                for y in range(row_count):
                    pixel, tile = (index * height + top + y) * width, values + y * row_stride
                    apply_epilogue(epilogue, partition, is_first, pixel, width, channel, n, tile, stride, scratch)
                    is_first = 0


@kernel
def transform_filters(
    task: int, scratch: Floats, transform: int, size: int, filters: Filters, target: Floats, plane_stride: int
) -> None:
    """Transforms one panel of filters to (point, panel, input channel, output channel)."""
    width, kernel_size, k = get_panel_width(filters.output_count), filters.kernel_size, filters.input_count
    tap_count = kernel_size * kernel_size
    source, step = (scratch + (tap_count - 1) * width, -width) if filters.is_backward else (scratch, width)
    for first in range(0, k, FILTERS_PER_PASS):
        count = min(FILTERS_PER_PASS, k - first)
        winograd_fallback.pack_filters(filters, first, count, task * width, scratch)
        call_indirect(
            transform, source, kernel_size * step, step, tap_count * width, 0,
            target + (task * k + first) * width, size * plane_stride, plane_stride, width, count, width // LANES,
        )  # fmt: skip


class WinogradBackwardArgs(NamedTuple):
    image: InputDescriptor
    grad: InputDescriptor
    tiling: WinogradTiling
    inputs: Planes
    outputs: Planes
    sums: Planes
    channel_offsets: Ints


@kernel
def winograd_backward_weights(task: int, scratch: Floats, args: WinogradBackwardArgs, grads: WeightGrads) -> None:
    """The adjoint of the forward pass: products are summed over tiles, and transformed back once."""
    image, grad, tiling, inputs, outputs, sums, channel_offsets = args
    partition, ic, ic_count, oc, oc_count, target = get_weight_block(grads, task)
    first = start = _get_first_tile(tiling, partition)
    stop, size = _get_first_tile(tiling, partition + 1), tiling.input_size
    while first < stop:
        k = min(tiling.tiles_per_block, stop - first)
        transform_tiles(image, tiling, inputs, size, start, first, k, ic, ic_count, scratch)
        transform_tiles(grad, tiling, outputs, tiling.tile_size, start, first, k, oc, oc_count, scratch)
        clear_prefetch_queue(scratch)
        _prefetch_tiles(image, tiling, size, first + k, min(stop, first + 2 * k), ic, ic_count, scratch)
        _prefetch_tiles(grad, tiling, tiling.tile_size, first + k, min(stop, first + 2 * k), oc, oc_count, scratch)
        for point in range(size * size):
            a = MatrixA(_get_plane(inputs, point, scratch), channel_offsets, inputs.tile_offsets)
            b = MatrixB(_get_plane(outputs, point, scratch), outputs.tile_stride, TILE_COLUMNS, to_floats(0), 0)
            c = MatrixC(_get_plane(sums, point, scratch), sums.tile_offsets)
            gemm(a, b, c, ic_count, oc_count, k, first > start, scratch)
        first += k
    filters, stride, kernel_size = scratch + sums.pixels_offset, sums.tile_stride, size - tiling.tile_size + 1
    for channel in range(0, ic_count, FILTERS_PER_PASS):
        count, vectors = min(FILTERS_PER_PASS, ic_count - channel), ceil_div(oc_count, LANES)
        call_indirect(
            sums.transform, scratch + (sums.offset + channel * stride), size * sums.plane_stride, sums.plane_stride,
            stride, 0, filters, kernel_size * stride, stride, grads.tap_count * stride, count, vectors,
        )  # fmt: skip
        store_weights(grads, filters, stride, count, oc_count, target + channel * grads.tap_count)
