"""Detects tiles for which Winograd's method is inaccurate, and computes their rows by implicit GEMM.

The transforms mix all pixels of a tile. The rounding error of a large pixel, or a NaN, therefore reaches outputs whose
windows do not contain that pixel. A tile is accepted only if its energy (sum of squares) after the input transform is
within a fixed ratio of the energy of each of its windows.
"""

from typing import Any, NamedTuple

import numpy as np

from lamina.backends.cpu.compiler.ir_values import Floats, Int, Ints, Vector, emit_loop
from lamina.backends.cpu.compiler.registry import inline, routine, traced
from lamina.backends.cpu.isa import LANES
from lamina.backends.cpu.kernels.gemm import MatrixA, MatrixB, MatrixC, ScratchMatrix, gemm
from lamina.backends.cpu.kernels.input_tiles import InputDescriptor, pack_rows
from lamina.backends.cpu.kernels.reorder import Matrix, get_panel_width, pack_panel
from lamina.backends.cpu.kernels.simd import load, mask_first_lanes, reduce_sum, splat, to_floats, where

FILTERS_PER_PASS = 16
MAX_ENERGY_RATIO = 2048  # allows 45 times the rounding error of a tile with uniform magnitude
_FIXED_POINT_SCALE, _MAX_FIXED_POINT = 256.0, 65536.0


class Filters(NamedTuple):
    """OIHW weights. If `is_backward`, the roles of O and I are swapped and the kernel is flipped."""

    values: Floats
    kernel_size: int
    input_count: int
    output_count: int
    is_backward: int


class RangeCheck(NamedTuple):
    constant_point: int  # the row of the input transform that responds most to a constant tile
    energy_limit: int  # of the sampled points, as a multiple of one pixel's energy
    pixel_energies_offset: int  # in scratch
    flags_offset: int


class Fallback(NamedTuple):
    """Offset tables and scratch regions for the implicit GEMM of one row of tiles."""

    filters: Filters
    window_offsets: Ints
    patch_offsets: Ints
    input_offset: int
    panel_offset: int
    result: ScratchMatrix


class TileRow(NamedTuple):
    """Adjacent tiles of one row: their input pixels in the ring buffer, and their transformed points."""

    ring: Floats
    ring_start: int
    points: Floats
    plane_stride: int
    tile_stride: int
    tile_size: int
    kernel_size: int
    top: int  # the first output row
    left: int  # the first output column
    tile_count: int


@inline
def pack_filters(filters: Filters, first_input: int, input_count: int, first_output: int, target: Floats) -> None:
    """Writes one panel as (input channel, tap, output channel), without flipping."""
    width, tap_count = get_panel_width(filters.output_count), filters.kernel_size * filters.kernel_size
    output_count = filters.output_count - first_output
    if filters.is_backward:
        for index in range(input_count):
            start = filters.values + ((first_input + index) * filters.output_count + first_output) * tap_count
            pack_panel(Matrix(start, 1, tap_count), target + index * tap_count * width, tap_count, output_count, width)
    else:
        start = filters.values + (first_output * filters.input_count + first_input) * tap_count
        source = Matrix(start, 1, filters.input_count * tap_count)
        pack_panel(source, target, input_count * tap_count, output_count, width)


@inline
def is_fixed_point(filters: Filters) -> bool:
    """True for box, Sobel and binomial filters, whose results users expect to be exact. Others exit at once."""
    for index in range(filters.input_count * filters.output_count * filters.kernel_size * filters.kernel_size):
        scaled = filters.values[index] * _FIXED_POINT_SCALE
        if not abs(scaled) <= _MAX_FIXED_POINT or scaled != np.floor(scaled):
            return False
    return True


def _sum_squares(addresses: list[Floats]) -> Vector:
    first, *others = [Vector.load(address) for address in addresses]
    return sum((value * value for value in others), first * first)


@traced
def _sample_energies(
    points: Floats, size: int, constant_point: int, plane_stride: int, upper: Floats, lower: Floats, left: int,
    right: int, channel_count: int, scale: float,
) -> tuple[float, int]:  # fmt: skip
    """Returns the scaled energy of nine points, and whether each of four probe pixels has at least that energy.

    The four corner points together depend on every pixel. The other five detect constant regions, which can cancel.
    """
    indices = 0, constant_point, size - 1
    sampled = [points + (row * size + column) * plane_stride for row in indices for column in indices]
    groups = [sampled, *[[row + column] for row in (upper, lower) for column in (left, right)]]

    def accumulate_energies(channel: int, *totals: Vector) -> list[Vector]:
        is_valid = mask_first_lanes(channel_count - channel)
        terms = [_sum_squares([address + channel for address in group]) for group in groups]
        return [where(is_valid, total + term, total) for total, term in zip(totals, terms, strict=True)]

    total, *probes = emit_loop(channel_count, accumulate_energies, *[Vector.splat(0)] * len(groups), step=LANES)
    energy = reduce_sum(total * scale)
    # A subtraction, so that an infinite energy fails even against an infinite probe.
    first, *others = [(Vector.splat(energy) - probe <= 0).any() for probe in probes]
    for other in others:
        first &= other
    result: Any = energy, Int.from_mask(first)
    return result  # type: ignore[no-any-return]


@inline
def _get_ring_row(image: InputDescriptor, tiles: TileRow, row: int) -> Floats:
    size, slot = tiles.tile_size + tiles.kernel_size - 1, tiles.ring_start + row
    return tiles.ring + (slot if slot < size else slot - size) * image.row_stride


@inline
def _select_probes(tiles: TileRow, start: int, output_size: int, image_end: int) -> tuple[int, int]:
    """Two positions along one axis of a tile, of which every window contains at least one."""
    first = max(0, min(tiles.kernel_size - 1, image_end - 1 - start))
    return first, max(first, min(tiles.tile_size, output_size - start) - 1)


@routine
def measure_windows(
    image: InputDescriptor, tiles: TileRow, left: int, height: int, width: int, energies: Floats
) -> None:
    """Writes to `energies[0]` the smallest mean pixel energy among the windows of the tile at column `left`."""
    kernel_size, size = tiles.kernel_size, tiles.tile_size + tiles.kernel_size - 1
    for row in range(size):
        for column in range(size):
            pixel, total = _get_ring_row(image, tiles, row) + (left + column) * image.pixel_stride, splat(0.0)
            for channel in range(0, image.channels, LANES):
                values = where(mask_first_lanes(image.channels - channel), load(pixel + channel), splat(0.0))
                total += values * values
            energies[row * size + column] = reduce_sum(total)
    smallest = np.inf
    for row in range(min(tiles.tile_size, height - tiles.top)):
        for column in range(min(tiles.tile_size, width - left)):
            window = 0.0
            for y in range(row, row + kernel_size):
                for x in range(column, column + kernel_size):
                    window += energies[y * size + x]
            smallest = window if window < smallest else smallest
    energies[0] = smallest / (kernel_size * kernel_size)


@inline
def exceeds_range(
    image: InputDescriptor, tiles: TileRow, check: RangeCheck, height: int, width: int, scratch: Floats
) -> bool:
    """Most tiles pass on four probe pixels. Only the others have all their windows measured."""
    size, scale = tiles.tile_size + tiles.kernel_size - 1, 1.0 / check.energy_limit
    first_row, second_row = _select_probes(tiles, tiles.top, height, image.top + image.height)
    upper, lower = _get_ring_row(image, tiles, first_row), _get_ring_row(image, tiles, second_row)
    for index in range(tiles.tile_count):
        left = tiles.left + index * tiles.tile_size
        first, second = _select_probes(tiles, left, width, image.left + image.width)
        energy, is_within_range = _sample_energies(
            tiles.points + index * tiles.tile_stride, size, check.constant_point, tiles.plane_stride, upper, lower,
            (left + first) * image.pixel_stride, (left + second) * image.pixel_stride, image.channels, scale,
        )  # fmt: skip
        if not is_within_range:
            energies = scratch + check.pixel_energies_offset
            measure_windows(image, tiles, left, height, width, energies)
            if not energy - energies[0] <= 0:
                return True
    return False


@routine
def convolve_tile_row(
    image: InputDescriptor, fallback: Fallback, image_index: int, top: int, row_count: int, width: int, channel: int,
    channel_count: int, scratch: Floats,
) -> None:  # fmt: skip
    """Computes `row_count` output rows into scratch. The filters are packed here, since few layers ever need them."""
    filters, inputs, panel = fallback.filters, scratch + fallback.input_offset, scratch + fallback.panel_offset
    tap_count, panel_width = filters.kernel_size * filters.kernel_size, get_panel_width(filters.output_count)
    first_row, b = image_index * image.padded_height + top, MatrixB(panel, panel_width, 0, to_floats(0), 0)
    pack_rows(image, first_row, row_count + filters.kernel_size - 1, 0, image.channels, inputs, scratch)
    for first_output in range(0, channel_count, panel_width):
        c = MatrixC(scratch + (fallback.result.offset + first_output), fallback.result.row_offsets)
        for first_input in range(0, image.channels, FILTERS_PER_PASS):
            input_count = min(FILTERS_PER_PASS, image.channels - first_input)
            pack_filters(filters, first_input, input_count, channel + first_output, panel)
            a = MatrixA(inputs, fallback.window_offsets, fallback.patch_offsets + first_input * tap_count)
            n = min(panel_width, channel_count - first_output)
            gemm(a, b, c, row_count * width, n, input_count * tap_count, first_input, scratch)
