"""Kernels on indices and masks: top-k selection, gather and scatter, int64 arithmetic, and casts.

Arrays are dense (outer, length, inner) blocks. Each kernel names the unit of which a task covers `chunk_size`.
"""

from typing import NamedTuple

import numpy as np

from lamina.backends.cpu.compiler.ir_values import Floats, Ints
from lamina.backends.cpu.compiler.registry import inline, kernel
from lamina.backends.cpu.kernels.simd import as_bytes, as_ints, udivmod

# The operations of `combine_integers`. The last three give booleans.
ADD, SUB, MUL, EQUAL, LESS, LESS_EQUAL = range(6)
# The conversions of `cast_values`.
FLOAT_TO_BOOL, BOOL_TO_FLOAT, BOOL_TO_INT, INT_TO_FLOAT = range(4)


class Chunks(NamedTuple):
    unit_count: int
    chunk_size: int


class AxisSplit(NamedTuple):
    length: int
    inner_size: int


@inline
def _get_range(chunks: Chunks, task: int) -> tuple[int, int]:
    return task * chunks.chunk_size, min(chunks.unit_count, (task + 1) * chunks.chunk_size)


@inline
def _precedes(a: float, b: float, largest: int) -> bool:
    """Strictly, so that ties keep their order. NaN is the largest value."""
    if largest:
        a, b = b, a
    return bool((a < b) | (np.isnan(b) & ~np.isnan(a)))


@kernel
def select_top_k(
    task: int, scratch: Floats, chunks: Chunks, split: AxisSplit, source: Floats, target: Ints, k: int, largest: int
) -> None:
    """A unit is one (outer, inner) position. The best values so far are in scratch, in order."""
    (length, step), (start, stop) = split, _get_range(chunks, task)
    for unit in range(start, stop):
        outer, inner = udivmod(unit, step)
        values, indices = source + (outer * length * step + inner), target + (outer * k * step + inner)
        threshold, best_index = values[0], 0
        if k == 1:  # without branches, which short rows would mispredict
            for index in range(1, length):
                value = values[index * step]
                is_better = _precedes(value, threshold, largest)
                threshold, best_index = value if is_better else threshold, index if is_better else best_index
            indices[0] = best_index
            continue
        for index in range(length):
            value, rank = values[index * step], min(index, k - 1)
            if index < k or _precedes(value, threshold, largest):
                while rank and _precedes(value, scratch[rank - 1], largest):
                    scratch[rank], indices[rank * step] = scratch[rank - 1], indices[(rank - 1) * step]
                    rank -= 1
                scratch[rank], indices[rank * step] = value, index
                threshold = scratch[min(index, k - 1)]


class IndexedRows(NamedTuple):
    split: AxisSplit  # of the indexed array
    indices: Ints
    index_count: int
    source: Floats
    target: Floats
    error_flag: Floats  # set if an index is out of bounds


@inline
def _read_index(args: IndexedRows, position: int) -> int:
    """Indices that a captured graph computes have not been validated."""
    index, length = args.indices[position], args.split.length
    if -length <= index < length:
        return int(index + length if index < 0 else index)
    args.error_flag[0] = 1
    return 0


@kernel
def gather_rows(task: int, scratch: Floats, chunks: Chunks, args: IndexedRows) -> None:
    """A unit is one (outer, index) row of the target."""
    (length, size), (start, stop) = args.split, _get_range(chunks, task)
    outer, position = udivmod(start, args.index_count)
    for unit in range(start, stop):
        source = args.source + (outer * length + _read_index(args, position)) * size
        for offset in range(size):
            args.target[unit * size + offset] = source[offset]
        position += 1
        if position == args.index_count:
            outer, position = outer + 1, 0


@kernel
def scatter_add_rows(task: int, scratch: Floats, chunks: Chunks, args: IndexedRows) -> None:
    """A unit is one outer position, so repeated indices are added in order."""
    (length, size), (start, stop) = args.split, _get_range(chunks, task)
    for outer in range(start, stop):
        for position in range(args.index_count):
            source = args.source + (outer * args.index_count + position) * size
            target = args.target + (outer * length + _read_index(args, position)) * size
            for offset in range(size):
                target[offset] += source[offset]


class IntMatrix(NamedTuple):
    values: Ints
    row_stride: int
    column_stride: int


@kernel
def combine_integers(
    task: int, scratch: Floats, chunks: Chunks, code: int, column_count: int, a: IntMatrix, b: IntMatrix, target: Floats
) -> None:
    """A unit is one element of the target."""
    start, stop = _get_range(chunks, task)
    row, column = udivmod(start, column_count)
    for unit in range(start, stop):
        x = a.values[row * a.row_stride + column * a.column_stride]
        y = b.values[row * b.row_stride + column * b.column_stride]
        if code < EQUAL:
            as_ints(target)[unit] = x + y if code == ADD else x - y if code == SUB else x * y
        else:
            as_bytes(target)[unit] = x == y if code == EQUAL else x < y if code == LESS else x <= y
        column += 1
        if column == column_count:
            row, column = row + 1, 0


@kernel
def cast_values(task: int, scratch: Floats, chunks: Chunks, code: int, source: Floats, target: Floats) -> None:
    """A unit is one element."""
    start, stop = _get_range(chunks, task)
    flags = as_bytes(source)
    if code == FLOAT_TO_BOOL:
        for unit in range(start, stop):
            as_bytes(target)[unit] = source[unit] != 0
    elif code == BOOL_TO_FLOAT:
        for unit in range(start, stop):
            target[unit] = flags[unit] != 0
    elif code == BOOL_TO_INT:
        for unit in range(start, stop):
            as_ints(target)[unit] = flags[unit] != 0
    else:
        for unit in range(start, stop):
            target[unit] = as_ints(source)[unit]
