"""Separable resampling with sparse weights: average pooling, resizing, edge padding, and their gradients."""

from typing import Any, NamedTuple

import numpy as np

from lamina.backends.cpu.compiler.ir_values import Floats, Ints
from lamina.backends.cpu.compiler.registry import inline, kernel
from lamina.backends.cpu.isa import LANES
from lamina.backends.cpu.kernels import input_tiles
from lamina.backends.cpu.kernels.epilogue import Epilogue, apply_epilogue
from lamina.backends.cpu.kernels.input_tiles import RowTile, RowTiling, Window, get_tile, pack_input_tile
from lamina.backends.cpu.kernels.simd import fill_floats, load, splat, store


class SparseWeights(NamedTuple):
    """The resampling matrix of one axis in CSR form: output `i` sums the terms `starts[i]` to `starts[i + 1]`."""

    starts: Ints
    sources: Ints
    weights: Floats
    terms_per_row: int  # 0 if it varies


@inline
def _resample_pixel(
    matrix: SparseWeights, first: int, stop: int, row: Floats, scale: Any, target: Floats, channels: int
) -> None:
    """Specialized for one and two terms, the common cases."""
    if stop - first == 1:
        a, a_weight = row + matrix.sources[first] * channels, splat(matrix.weights[first] * scale)
        for offset in range(0, channels, LANES):
            store(target + offset, load(a + offset) * a_weight)
    elif stop - first == 2:
        a, a_weight = row + matrix.sources[first] * channels, splat(matrix.weights[first] * scale)
        b, b_weight = row + matrix.sources[first + 1] * channels, splat(matrix.weights[first + 1] * scale)
        for offset in range(0, channels, LANES):
            store(target + offset, load(a + offset) * a_weight + load(b + offset) * b_weight)
    else:
        for offset in range(0, channels, LANES):
            total = splat(0.0)
            for term in range(first, stop):
                total += load(row + (matrix.sources[term] * channels + offset)) * splat(matrix.weights[term])
            store(target + offset, total * splat(scale))


@inline
def _resample_row(matrix: SparseWeights, row: Floats, scale: Any, target: Floats, width: int, channels: int) -> None:
    # With one vector per pixel, a branch-free loop is several times as fast.
    if channels <= LANES and matrix.terms_per_row == 1:
        for x in range(width):
            a = load(row + matrix.sources[x] * channels) * splat(matrix.weights[x])
            store(target + x * channels, a * splat(scale))
    elif channels <= LANES and matrix.terms_per_row == 2:
        for x in range(width):
            a = load(row + matrix.sources[2 * x] * channels) * splat(matrix.weights[2 * x])
            b = load(row + matrix.sources[2 * x + 1] * channels) * splat(matrix.weights[2 * x + 1])
            store(target + x * channels, (a + b) * splat(scale))
    else:
        for x in range(width):
            _resample_pixel(matrix, matrix.starts[x], matrix.starts[x + 1], row, scale, target + x * channels, channels)


class ResampleArgs(NamedTuple):
    image: input_tiles.InputDescriptor
    tiling: RowTiling
    rows: SparseWeights
    columns: SparseWeights
    row_sum_offset: int
    result_offset: int
    rows_per_epilogue: int


@kernel
def resample(task: int, scratch: Floats, args: ResampleArgs, epilogue: Epilogue) -> None:
    image, tiling, rows, tile = args.image, args.tiling, args.rows, get_tile(args.tiling, task)
    channels, row_sum, result = image.channels, scratch + args.row_sum_offset, scratch + args.result_offset
    length, (pixel, pixel_count) = image.width * channels, input_tiles.get_pixel_range(tiling, tile)
    pending = done = 0
    for index in range(tile.first_image, tile.first_image + tile.image_count):
        for y in range(tile.first_row, tile.first_row + tile.row_count):
            first, stop = rows.starts[y], rows.starts[y + 1]
            source, scale = row_sum, np.float32(1)
            if first == stop:
                fill_floats(row_sum, length, 0.0)
            for term in range(first, stop):
                input_row = RowTile(index, 1, rows.sources[term], 1)
                row = pack_input_tile(image, Window(1, 1), input_row, 0, channels, 0, scratch)
                if stop - first == 1:
                    source, scale = row, rows.weights[term]
                    break
                weight = splat(rows.weights[term])
                for offset in range(0, length, LANES):
                    product = load(row + offset) * weight
                    store(row_sum + offset, product if term == first else load(row_sum + offset) + product)
            _resample_row(args.columns, source, scale, result + pending * channels, tiling.width, channels)
            pending += tiling.width
            if pending == args.rows_per_epilogue * tiling.width or done + pending == pixel_count:
                apply_epilogue(epilogue, task, done == 0, pixel + done, pending, 0, channels, result, channels, scratch)
                pending, done = 0, done + pending
