"""Evaluates a fused elementwise expression over a range of its elements, and generates uniform random numbers.

Prologues and epilogues are fused expressions that write or read a tile in scratch, so that bias, BatchNorm,
activations and residual sums need no separate pass over memory.
"""

import numpy as np

from lamina.backends.cpu.compiler.elementwise_jit import SEGMENT_FLOATS, SEGMENT_STRIDE
from lamina.backends.cpu.compiler.ir_values import Floats, Ints
from lamina.backends.cpu.compiler.registry import inline, kernel, routine
from lamina.backends.cpu.isa import LANES
from lamina.backends.cpu.kernels.simd import call_indirect, fill_floats, load, store, to_floats, udivmod
from lamina.ops.random import FIRST_MULTIPLIER, GOLDEN_GAMMA, RANDOM_BITS, SECOND_MULTIPLIER

# The argument block of a fused expression. Its elements form rows of COLUMNS; row-broadcast operands are PERIOD long.
CODE, COLUMNS, PERIOD, STRIDED_OFFSET, STRIDED_COUNT, CONTIGUOUS_MASK, HAS_ROW_SCALARS, OPERANDS = range(8)
# The descriptor of a strided operand, which is gathered into scratch one segment at a time.
_BASE, _INNER_ROWS, _OUTER_STRIDE, _ROW_STRIDE, _COLUMN_STRIDE, _DESCRIPTOR_WORDS = range(6)
MAX_STRIDED_OPERANDS = 8
# The prefetch queue and the gathered segments precede the start of each thread's scratch.
PREFETCH_QUEUE_FLOATS = 256
RESERVED_FLOATS = PREFETCH_QUEUE_FLOATS + MAX_STRIDED_OPERANDS * SEGMENT_STRIDE

_GAMMA, _FIRST, _SECOND = np.uint64(GOLDEN_GAMMA), np.uint64(FIRST_MULTIPLIER), np.uint64(SECOND_MULTIPLIER)
_UNIT, _HALF = np.float32(2.0**-RANDOM_BITS), np.float32(0.5)


@inline
def _gather_operand(operand: Ints, columns: int, position: int, count: int, target: Floats) -> None:
    row, column = udivmod(position, columns)
    outer, row = udivmod(row, operand[_INNER_ROWS])
    base, step = to_floats(operand[_BASE]), operand[_COLUMN_STRIDE]
    while count > 0:
        source = base + (outer * operand[_OUTER_STRIDE] + row * operand[_ROW_STRIDE] + column * step)
        length = min(count, columns - column)
        if step:
            for offset in range(0, length, LANES):
                store(target + offset, load(source + offset))
        else:
            fill_floats(target, length, source[0])
        target += length
        count -= length
        column, row = 0, row + 1
        if row == operand[_INNER_ROWS]:
            row, outer = 0, outer + 1


@inline
def _apply_in_segments(expr: Ints, position: int, count: int, tile: Floats, gathered: Floats) -> None:
    """Segments are whole rows where possible, so that an operand with row stride 0 is gathered only once."""
    columns, done = expr[COLUMNS], 0
    segment = SEGMENT_FLOATS - udivmod(SEGMENT_FLOATS, columns)[1] if columns < SEGMENT_FLOATS else SEGMENT_FLOATS
    while done < count:
        first, length = position + done, min(segment, count - done)
        for index in range(expr[STRIDED_COUNT]):
            operand = expr + (expr[STRIDED_OFFSET] + index * _DESCRIPTOR_WORDS)
            if done and columns < SEGMENT_FLOATS and not operand[_ROW_STRIDE]:
                outer = columns * operand[_INNER_ROWS]
                if udivmod(first - segment, outer)[0] == udivmod(first + length - 1, outer)[0]:
                    continue
            _gather_operand(operand, columns, first, length, gathered + index * SEGMENT_STRIDE)
        operands, column = expr + OPERANDS, udivmod(first, columns)[1]
        call_indirect(expr[CODE], operands, first, column, length, expr[PERIOD], tile + done, gathered, 1, 0, 0, 0, 0)
        done += length


@inline
def _apply_by_rows(expr: Ints, position: int, count: int, tile: Floats) -> None:
    """At most three calls: the rest of the first row, the whole rows, and the start of the last."""
    code, columns, period, operands = expr[CODE], expr[COLUMNS], expr[PERIOD], expr + OPERANDS
    row, column = udivmod(position, columns)
    while count > 0:
        length = min(count, columns - column)
        rows = udivmod(count, columns)[0] if length == columns else 1
        call_indirect(code, operands, position, column, length, period, tile, tile, rows, columns, columns, 0, row)
        position, tile, count = position + rows * length, tile + rows * length, count - rows * length
        row, column = row + rows, 0


@routine
def apply_fused_expr(
    expr: Ints, position: int, count: int, rows: int, stride: int, tile: Floats, tile_stride: int, scratch: Floats
) -> None:
    """Evaluates `rows` spans of `count` elements, `stride` apart in the operands and `tile_stride` apart in `tile`."""
    if stride == count and tile_stride == count:
        count, rows = count * rows, 1
    code, columns, period, operands = expr[CODE], expr[COLUMNS], expr[PERIOD], expr + OPERANDS
    gathered = scratch + (PREFETCH_QUEUE_FLOATS - RESERVED_FLOATS)
    if expr[STRIDED_COUNT]:
        for row in range(rows):
            _apply_in_segments(expr, position + row * stride, count, tile + row * tile_stride, gathered)
        return
    if expr[HAS_ROW_SCALARS]:
        for row in range(rows):
            _apply_by_rows(expr, position + row * stride, count, tile + row * tile_stride)
        return
    phase = udivmod(position, columns)[1] if period else 0
    step = udivmod(stride, columns)[1] if period and rows > 1 else 0
    call_indirect(code, operands, position, phase, count, period, tile, gathered, rows, stride, tile_stride, step, 0)


@kernel
def elementwise(task: int, scratch: Floats, expr: Ints, size: int, chunk_size: int) -> None:
    apply_fused_expr(expr, task * chunk_size, min(chunk_size, size - task * chunk_size), 1, 0, scratch, 0, scratch)


@kernel
def uniform(
    task: int, scratch: Floats, key: Ints, target: Floats, size: int, chunk_size: int, pixel_count: int, channels: int
) -> None:
    """Matches the reference in any layout: `target` is NHWC and counters are NCHW. `pixel_count=1` means contiguous."""
    offset, stop = task * chunk_size, min(size, (task + 1) * chunk_size)
    step = np.uint64(pixel_count) * _GAMMA
    while offset < stop:
        row, channel = udivmod(offset, channels)
        image, pixel = udivmod(row, pixel_count)
        state = np.uint64(key[0]) + np.uint64(key[1] + (image * channels + channel) * pixel_count + pixel) * _GAMMA
        count = min(channels - channel, stop - offset)
        for index in range(count):
            bits = (state ^ (state >> np.uint64(30))) * _FIRST
            bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
            target[offset + index] = (np.float32(np.int32(bits >> np.uint64(64 - RANDOM_BITS))) + _HALF) * _UNIT
            state += step
        offset += count
