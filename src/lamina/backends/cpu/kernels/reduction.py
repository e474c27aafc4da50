"""Sums, maxima and moments. Each partition writes a partial result; `finalize_reduction` adds them in a fixed order."""

from typing import NamedTuple

import numpy as np

from lamina.backends.cpu.compiler.ir_values import Floats, Vector
from lamina.backends.cpu.compiler.registry import inline, kernel
from lamina.backends.cpu.isa import LANES
from lamina.backends.cpu.kernels import epilogue as post_ops
from lamina.backends.cpu.kernels import simd
from lamina.backends.cpu.kernels.elementwise import apply_fused_expr
from lamina.backends.cpu.kernels.epilogue import COUNT, MAX, MOMENTS, PRODUCTS, SHIFT, SUM, Epilogue, apply_epilogue
from lamina.backends.cpu.kernels.prefetch import clear_prefetch_queue
from lamina.backends.cpu.kernels.simd import ceil_div, load, splat, udivmod, vector_max, where

FINALIZE_COLUMNS = 512  # per chunk
_MAX_CANCELED_FRACTION = 0.9


class ReduceColumnsArgs(NamedTuple):
    outer_size: int
    outer_per_task: int
    row_count: int
    rows_per_partition: int
    columns_per_task: int


@kernel
def reduce_columns(task: int, scratch: Floats, args: ReduceColumnsArgs, epilogue: Epilogue) -> None:
    """Reduces (outer, rows, channels) over its rows."""
    outer_size, outer_per_task, row_count, rows_per_partition, columns_per_task = args
    expr, channels, kind, all_partials, statistic_stride, x, means, prefetch_x = epilogue
    rest, block = udivmod(task, ceil_div(channels, columns_per_task))
    rest, partition = udivmod(rest, ceil_div(row_count, rows_per_partition))
    column, start = block * columns_per_task, partition * rows_per_partition
    columns, stop = min(columns_per_task, channels - column), min(row_count, start + rows_per_partition)
    for index in range(rest * outer_per_task, min(outer_size, (rest + 1) * outer_per_task)):
        partials, mean = all_partials + index * simd.round_up_to_lanes(channels), means + index * channels
        local = Epilogue(expr, channels, kind, partials, statistic_stride, x, mean, prefetch_x)
        for row in range(start, stop, post_ops.ROWS_PER_PASS):
            pixel, count = index * row_count + row, min(post_ops.ROWS_PER_PASS, stop - row)
            clear_prefetch_queue(scratch)
            post_ops.prefetch_epilogue(local, pixel + count, count, column, columns, scratch)
            apply_epilogue(local, partition, row == start, pixel, count, column, columns, scratch, columns, scratch)


@inline
def _compute_max(values: Floats, count: int) -> float:
    unrolled = count - count % (2 * LANES)
    even = odd = splat(values[0])
    for offset in range(0, unrolled, 2 * LANES):
        even, odd = vector_max(even, load(values + offset)), vector_max(odd, load(values + (offset + LANES)))
    for offset in range(unrolled, count, LANES):
        even = vector_max(even, where(simd.mask_first_lanes(count - offset), load(values + offset), even))
    return simd.reduce_max(vector_max(even, odd))


@inline
def _compute_sums(a: Floats, a_shift: Vector, b: Floats, b_shift: Vector, count: int) -> tuple[float, float]:
    """Returns sum(a - a_shift) and sum((a - a_shift) * (b - b_shift))."""
    unrolled = count - count % (2 * LANES)
    even = odd = even_products = odd_products = zero = splat(0.0)
    for offset in range(0, unrolled, 2 * LANES):
        value, other = load(a + offset) - a_shift, load(a + (offset + LANES)) - a_shift
        even, odd = even + value, odd + other
        even_products += value * (load(b + offset) - b_shift)
        odd_products += other * (load(b + (offset + LANES)) - b_shift)
    for offset in range(unrolled, count, LANES):
        is_valid, value = simd.mask_first_lanes(count - offset), load(a + offset) - a_shift
        even += where(is_valid, value, zero)
        even_products += where(is_valid, value * (load(b + offset) - b_shift), zero)
    return simd.reduce_sum(even + odd), simd.reduce_sum(even_products + odd_products)


@inline
def _reduce_row(epilogue: Epilogue, partial: Floats, values: Floats, x: Floats, mean: Floats, count: int) -> None:
    zero, stride = splat(0.0), epilogue.statistic_stride
    if epilogue.reduction == MAX:
        partial[0] = _compute_max(values, count)
    elif epilogue.reduction == SUM:
        partial[0] = _compute_sums(values, zero, values, zero, count)[0]
    elif epilogue.reduction == post_ops.NORM_BACKWARD_REDUCE:
        partial[0], partial[PRODUCTS * stride] = _compute_sums(values, zero, x, splat(mean[0]), count)
    else:
        shift = values[0]
        total, products = _compute_sums(values, splat(shift), values, splat(shift), count)
        if total * (total / count) > _MAX_CANCELED_FRACTION * products:  # the first value is an outlier
            shift = float(np.float32(shift + total / count))
            total, products = _compute_sums(values, splat(shift), values, splat(shift), count)
        if count == epilogue.channels:
            partial[0], partial[stride] = _compute_mean_and_variance(shift, total, products, count)
        else:
            partial[0], partial[PRODUCTS * stride] = total, products
            partial[SHIFT * stride], partial[COUNT * stride] = shift, count


@inline
def _compute_mean_and_variance(shift: float, total: float, products: float, count: float) -> tuple[float, float]:
    offset = total / count
    variance = products / count - offset * offset
    return shift + offset, 0.0 if variance < 0 else variance


class ReduceRowsArgs(NamedTuple):
    row_count: int
    rows_per_task: int
    rows_per_pass: int
    partition_size: int


@kernel
def reduce_rows(task: int, scratch: Floats, args: ReduceRowsArgs, epilogue: Epilogue) -> None:
    """Reduces (rows, channels) over its channels. With one partition per row, it writes the final result."""
    (row_count, rows_per_task, rows_per_pass, partition_size), length = args, epilogue.channels
    rest, partition = udivmod(task, ceil_div(length, partition_size))
    count, stop = min(partition_size, length - partition * partition_size), min(row_count, (rest + 1) * rows_per_task)
    partials = epilogue.partials + partition * post_ops.STATISTIC_COUNT * epilogue.statistic_stride
    row = rest * rows_per_task
    while row < stop:
        position, rows = row * length + partition * partition_size, min(rows_per_pass, stop - row)
        apply_fused_expr(epilogue.expr, position, count, rows, length, scratch, count, scratch)
        for index in range(rows):
            x, mean = epilogue.x + (position + index * length), epilogue.mean + (row + index)
            _reduce_row(epilogue, partials + (row + index), scratch + index * count, x, mean, count)
        row += rows


class Partials(NamedTuple):
    """The partial results of a reduction, as (partition, statistic, outer, column)."""

    values: Floats
    reduction: int
    partition_count: int
    partition_stride: int
    statistic_stride: int
    outer_size: int
    column_count: int


@inline
def _finalize_columns(partials: Partials, source: Floats, output: Floats, columns: int, scratch: Floats) -> None:
    kind, stride, totals = partials.reduction, partials.statistic_stride, simd.as_doubles(scratch)
    products, count = totals + FINALIZE_COLUMNS, 0.0
    for column in range(columns):
        totals[column] = source[column] if kind == MAX else 0.0
        products[column] = 0.0
    for partition in range(partials.partition_count):
        partial = source + partition * partials.partition_stride
        if kind == MAX:
            for column in range(columns):
                if partial[column] > totals[column] or np.isnan(partial[column]):
                    totals[column] = partial[column]
        elif kind == MOMENTS:  # each partition is moved to the shift of the first
            rows = np.float64(partial[COUNT * stride])
            count += rows
            for column in range(columns):
                delta = np.float64(partial[SHIFT * stride + column]) - source[SHIFT * stride + column]
                totals[column] += partial[column] + rows * delta
                products[column] += partial[PRODUCTS * stride + column] + delta * (2.0 * partial[column] + rows * delta)
        else:
            for column in range(columns):
                totals[column] += partial[column]
            for column in range(columns if kind == post_ops.NORM_BACKWARD_REDUCE else 0):
                products[column] += partial[PRODUCTS * stride + column]
    for column in range(columns if kind == MOMENTS else 0):
        shift = source[SHIFT * stride + column]
        totals[column], products[column] = _compute_mean_and_variance(shift, totals[column], products[column], count)
    for column in range(columns):
        output[column] = totals[column]
    for column in range(columns if kind >= MOMENTS else 0):
        output[partials.outer_size * partials.column_count + column] = products[column]


@kernel
def finalize_reduction(task: int, scratch: Floats, partials: Partials, chunks_per_task: int, output: Floats) -> None:
    """Combines the partial results in float64, into (1 or 2, outer, column)."""
    columns, chunks_per_row = partials.column_count, ceil_div(partials.column_count, FINALIZE_COLUMNS)
    for chunk in range(task * chunks_per_task, min(partials.outer_size * chunks_per_row, (task + 1) * chunks_per_task)):
        index, column = udivmod(chunk, chunks_per_row)
        column *= FINALIZE_COLUMNS
        source = partials.values + (index * simd.round_up_to_lanes(columns) + column)
        count = min(FINALIZE_COLUMNS, columns - column)
        _finalize_columns(partials, source, output + (index * columns + column), count, scratch)
