"""Splits work into tasks. Whatever changes the order of a sum depends on shapes alone, never on the thread count."""

import functools
from typing import Any

import numpy as np

from lamina.backends.cpu.compiler.ir_values import Ints
from lamina.backends.cpu.isa import CACHE_LINE_FLOATS, TILE_COLUMNS
from lamina.backends.cpu.kernels.conv_gemm import ChannelBlocks
from lamina.backends.cpu.kernels.gemm import ScratchMatrix
from lamina.backends.cpu.kernels.input_tiles import RowTiling, count_tiles
from lamina.backends.cpu.kernels.simd import ceil_div
from lamina.backends.cpu.memory_planner import ScratchAllocator
from lamina.backends.cpu.steps import bind_ints
from lamina.cpu_count import get_num_threads
from lamina.graph import Array

TARGET_TASK_COUNT = 64
MIN_TASK_CYCLES = 16_000
_MAX_TILES_PER_PARTITION = 16


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def pad_stride(stride: int) -> int:
    """Pads a stride at which rows would alias in the same cache sets."""
    return stride + CACHE_LINE_FLOATS if stride % 128 == 0 else stride


def count_chunks(total: int, *, max_size: int, min_size: int = 1, cycles: float) -> int:
    """Splits `total` units that take `cycles` in all into as many chunks as are useful, preferably an even number."""
    useful = min(TARGET_TASK_COUNT, int(cycles / MIN_TASK_CYCLES), total // max(min_size, 1))
    count = max(ceil_div(total, max(max_size, 1)), useful - useful % 2, 1)
    return min(total, count + count % 2 if count > 1 else 1)


def get_chunk_size(total: int, *, max_size: int, min_size: int = 1, cycles: float) -> int:
    return ceil_div(total, count_chunks(total, max_size=max_size, min_size=min_size, cycles=cycles))


def make_tiling(batch: int, height: int, width: int, *, max_rows: int, min_rows: int = 1, cycles: float) -> RowTiling:
    rows = get_chunk_size(batch * height, max_size=max_rows, min_size=min_rows, cycles=cycles)
    if rows >= height:
        return RowTiling(batch, height, width, rows // height, height)
    return RowTiling(batch, height, width, 1, ceil_div(height, ceil_div(height, rows)))


def count_tile_pixels(tiling: RowTiling) -> int:
    return tiling.images_per_tile * tiling.rows_per_tile * tiling.width


def partition_tiles(tiling: RowTiling) -> tuple[int, int]:
    """Returns the partition count and the tiles per partition: several, so that a task can prefetch its next tile."""
    size = max(1, min(_MAX_TILES_PER_PARTITION, 2 * count_tiles(tiling) // TARGET_TASK_COUNT))
    return ceil_div(count_tiles(tiling), size), size


def is_balanced(task_count: int) -> bool:
    return task_count / round_up(task_count, get_num_threads()) > 0.88


def count_splits(task_count: int, cycles: float) -> int:
    """The channel blocks per task that balance the load of the threads. They do not change the order of any sum."""
    max_splits = max(1, int(cycles / task_count / MIN_TASK_CYCLES))
    return next((splits for splits in range(1, max_splits) if is_balanced(task_count * splits)), max_splits)


def make_blocks(groups: int, channels: int, max_size: int, multiple: int = TILE_COLUMNS) -> ChannelBlocks:
    """Blocks of nearly equal size."""
    count = ceil_div(channels, max(max_size, multiple))
    return ChannelBlocks(groups, channels, min(channels, round_up(ceil_div(channels, count), multiple)))


def split_channels(groups: int, channels: int, count: int, multiple: int = TILE_COLUMNS) -> ChannelBlocks:
    """`count` blocks, or more and smaller ones if rounding up to `multiple` would unbalance them."""
    blocks = make_blocks(groups, channels, ceil_div(channels, count), multiple)
    return blocks if blocks.size * count <= 1.25 * channels else blocks._replace(size=min(channels, multiple))


@functools.lru_cache(256)  # layers repeat their tables
def make_offsets(*axes: tuple[int, int]) -> Array:
    """The offset of every position in a nest of (count, stride) loops, outermost first."""
    table: Any = np.zeros(1, np.int64)
    for count, stride in axes:
        table = np.add.outer(table, np.arange(count, dtype=np.int64) * stride)
    offsets = np.ravel(table)
    offsets.flags.writeable = False
    return offsets


def bind_offsets(*axes: tuple[int, int]) -> Ints:
    return bind_ints(make_offsets(*axes))


def reserve_matrix(scratch: ScratchAllocator, row_count: int, row_stride: int, overrun: int) -> ScratchMatrix:
    offset = scratch.reserve(row_count * row_stride + overrun)
    return ScratchMatrix(offset, bind_offsets((row_count, row_stride)), row_stride)
