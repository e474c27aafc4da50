"""The epilogue (post-ops) of a kernel: a fused expression on each output tile, then a per-channel partial reduction."""

from typing import NamedTuple

from lamina.backends.cpu.compiler.ir_values import Floats, Ints, Vector
from lamina.backends.cpu.compiler.registry import inline, routine
from lamina.backends.cpu.isa import CACHE_LINE_FLOATS, LANES
from lamina.backends.cpu.kernels import prefetch
from lamina.backends.cpu.kernels.elementwise import apply_fused_expr
from lamina.backends.cpu.kernels.simd import load, splat, store, vector_max

NO_REDUCTION, SUM, MAX, MOMENTS, NORM_BACKWARD_REDUCE = range(5)
# The statistics of a partial reduction. Moments use shifted data, with a shift that follows the running mean, so that
# neither a large mean nor an outlier causes cancellation.
TOTAL, PRODUCTS, SHIFT, COUNT, STATISTIC_COUNT = range(5)
ROWS_PER_PASS = 32


class Epilogue(NamedTuple):
    expr: Ints
    channels: int
    reduction: int
    partials: Floats  # (partition, statistic, channel)
    statistic_stride: int
    x: Floats  # with `mean`, the operands of NORM_BACKWARD_REDUCE
    mean: Floats
    prefetch_x: int  # `x` is not among the operands of `expr`


@inline
def _sum_rows(values: Floats, stride: int, rows: int) -> Vector:
    total = splat(0.0)
    for _ in range(rows // 4):
        total += (load(values) + load(values + stride)) + (load(values + 2 * stride) + load(values + 3 * stride))
        values += 4 * stride
    for row in range(rows % 4):
        total += load(values + row * stride)
    return total


@inline
def _estimate_mean(values: Floats, stride: int, rows: int) -> Vector:
    """Exact for a constant column, so that its variance is exactly zero."""
    first = load(values)
    even = odd = splat(0.0)
    for row in range(1, rows - 1, 2):
        even, odd = even + (load(values + row * stride) - first), odd + (load(values + (row + 1) * stride) - first)
    return first + (even + odd) * splat(1.0 / rows)


@inline
def _recenter_moments(partial: Floats, statistic_stride: int, row_count: int, channel_count: int) -> None:
    """Moves the shift to the mean of the `row_count` rows reduced so far."""
    for channel in range(0, channel_count, LANES):
        totals = partial + channel
        products, shifts = totals + PRODUCTS * statistic_stride, totals + SHIFT * statistic_stride
        total, shift = load(totals), load(shifts)
        mean = shift + total * splat(1.0 / row_count)
        delta = mean - shift
        residual = total - delta * splat(float(row_count))
        store(totals, residual)
        store(products, load(products) - delta * (total + residual))
        store(shifts, mean)


@inline
def _reduce_tile(
    epilogue: Epilogue, partial: Floats, is_first: int, tile: Floats, stride: int, x: Floats, mean: Floats, rows: int,
    channel_count: int, queue: Ints,
) -> None:  # fmt: skip
    kind, x_stride, statistic_stride = epilogue.reduction, epilogue.channels, epilogue.statistic_stride
    zero = splat(0.0)
    if kind != NORM_BACKWARD_REDUCE:
        x, x_stride = tile, stride
    previous_count = int(partial[COUNT * statistic_stride]) if kind == MOMENTS and not is_first else 0
    if previous_count and (previous_count + rows) ^ previous_count > previous_count:  # the count passes a power of two
        _recenter_moments(partial, statistic_stride, previous_count, channel_count)
    for channel in range(0, channel_count, LANES):
        totals, a, b = partial + channel, tile + channel, x + channel
        total = zero if is_first else load(totals)
        prefetch.issue_prefetches(queue, 2 * LANES * rows)
        if kind == MAX:
            total = load(a) if is_first else total
            for row in range(rows):
                total = vector_max(total, load(a + row * stride))
            store(totals, total)
            continue
        if kind == SUM:
            store(totals, total + _sum_rows(a, stride, rows))
            continue
        a_shift = b_shift = zero
        if kind == MOMENTS:
            a_shift = b_shift = _estimate_mean(a, stride, rows) if is_first else load(totals + SHIFT * statistic_stride)
            store(totals + SHIFT * statistic_stride, a_shift)
            store(totals + COUNT * statistic_stride, splat(float(previous_count + rows)))
        else:
            b_shift = load(mean + channel)
        even = odd = even_products = odd_products = zero
        for _ in range(rows // 2):
            value, other = load(a) - a_shift, load(a + stride) - a_shift
            even, odd = even + value, odd + other
            even_products += value * (load(b) - b_shift)
            odd_products += other * (load(b + x_stride) - b_shift)
            a, b = a + 2 * stride, b + 2 * x_stride
        if rows % 2:
            even += load(a) - a_shift
            even_products += (load(a) - a_shift) * (load(b) - b_shift)
        store(totals, total + (even + odd))
        products = totals + PRODUCTS * statistic_stride
        store(products, (zero if is_first else load(products)) + (even_products + odd_products))


@inline
def prefetch_epilogue(
    epilogue: Epilogue, pixel: int, pixel_count: int, channel: int, channel_count: int, scratch: Floats
) -> None:
    queue, position = prefetch.get_prefetch_queue(scratch), pixel * epilogue.channels + channel
    spans = prefetch.Spans(channel_count, pixel_count, epilogue.channels)
    if epilogue.prefetch_x:
        prefetch.enqueue_prefetch(epilogue.x + position, spans, queue)
    prefetch.prefetch_operands(epilogue.expr, position, spans, queue)


@routine
def apply_epilogue(
    epilogue: Epilogue, partition: int, is_first_tile: int, pixel: int, pixel_count: int, channel: int,
    channel_count: int, tile: Floats, stride: int, scratch: Floats,
) -> None:  # fmt: skip
    """Finishes a `pixel_count` x `channel_count` tile. If `is_first_tile`, resets the partition's partial reduction."""
    expr, channels, position = epilogue.expr, epilogue.channels, pixel * epilogue.channels + channel
    if epilogue.reduction == NO_REDUCTION:
        apply_fused_expr(expr, position, channel_count, pixel_count, channels, tile, stride, scratch)
        return
    partial = epilogue.partials + (partition * STATISTIC_COUNT * epilogue.statistic_stride + channel)
    # This sets the order of the sums, so it must not depend on `channel_count`, which varies with the thread count.
    row, max_rows = 0, ROWS_PER_PASS * (4 if channels <= 2 * CACHE_LINE_FLOATS else 1)
    while row < pixel_count:
        rows, values, start = min(max_rows, pixel_count - row), tile + row * stride, position + row * channels
        apply_fused_expr(expr, start, channel_count, rows, channels, values, stride, scratch)
        x, mean, queue = epilogue.x + start, epilogue.mean + channel, prefetch.get_prefetch_queue(scratch)
        _reduce_tile(epilogue, partial, is_first_tile and not row, values, stride, x, mean, rows, channel_count, queue)
        row += rows
