"""Software prefetch: a task queues the memory that it will access next, and its inner loops fetch from the queue.

This overlaps memory latency with arithmetic.
"""

from typing import Any, NamedTuple

from lamina.backends.cpu.compiler.ir_values import Floats, Ints, emit_if, emit_loop, emit_select
from lamina.backends.cpu.compiler.registry import inline, routine, traced
from lamina.backends.cpu.isa import CACHE_LINE_FLOATS, LANES
from lamina.backends.cpu.kernels.elementwise import CONTIGUOUS_MASK, OPERANDS, PREFETCH_QUEUE_FLOATS, RESERVED_FLOATS
from lamina.backends.cpu.kernels.simd import as_ints, get_address, prefetch_line, to_floats

# queue[0] is the number of requests and queue[1] the capacity. The last request is served first. Requests count bytes.
_NEXT, _STOP, _LENGTH, _STRIDE, _ROWS, _REQUEST_WORDS = range(6)
MAX_PREFETCH_REQUESTS = PREFETCH_QUEUE_FLOATS // 2 // _REQUEST_WORDS - 1
_FLOATS_PER_K_STEP = 3 * LANES // 4  # about what memory delivers during one iteration of the microkernel


class Spans(NamedTuple):
    """`row_count` contiguous ranges of `length` floats, `stride` apart."""

    length: int
    row_count: int
    stride: int


@inline
def get_prefetch_queue(scratch: Floats) -> Ints:
    """The executor clears the queue before each task."""
    return as_ints(scratch + -RESERVED_FLOATS)


@inline
def clear_prefetch_queue(scratch: Floats) -> None:
    get_prefetch_queue(scratch)[0] = 0


@routine
def enqueue_prefetch(start: Floats, spans: Spans, queue: Ints) -> None:
    length, rows, stride = spans
    if length == stride:
        length, rows = length * rows, 1
    if queue[0] < queue[1] and length > 0 and rows > 0:
        queue[0] += 1
        request = queue + _REQUEST_WORDS * queue[0]
        request[_NEXT], request[_STOP] = get_address(start), get_address(start + length)
        request[_LENGTH], request[_STRIDE], request[_ROWS] = 4 * length, 4 * stride, rows


@routine
def prefetch_operands(expr: Ints, position: int, spans: Spans, queue: Ints) -> None:
    """Enqueues `spans` of every contiguous input and output of a fused expression."""
    mask, slot = expr[CONTIGUOUS_MASK], OPERANDS
    while mask and queue[1]:
        if mask & 1:
            enqueue_prefetch(to_floats(expr[slot]) + position, spans, queue)
        mask, slot = mask >> 1, slot + 1


@inline
def prefetch_share(values: Ints, task: int, scratch: Floats) -> None:
    """Enqueues one task's part of `values`, which is (address, floats per task). A negative `task` has none."""
    if task >= 0:
        enqueue_prefetch(to_floats(values[0]) + task * values[1], Spans(values[1], 1, 0), get_prefetch_queue(scratch))


@traced
def _dequeue_range(queue: Ints, max_bytes: int) -> tuple[int, int]:
    """Returns the start and stop of the next `max_bytes`, or of the rest of a row. `queue` must not be empty."""
    request = queue + _REQUEST_WORDS * queue[0]
    start, stop = request[_NEXT], request[_STOP]
    request[_NEXT] = start + max_bytes
    with emit_if(stop < start + max_bytes + 1):
        request[_STOP] = stop + request[_STRIDE]
        request[_NEXT] = stop + request[_STRIDE] - request[_LENGTH]
        request[_ROWS] = rows = request[_ROWS] - 1
        queue[0] = queue[0] - emit_select(rows < 1, 1, 0)
    return start, emit_select(stop < start + max_bytes, stop, start + max_bytes)


def dequeue_prefetch(queue: Ints, k: int) -> tuple[Any, Any]:
    """Traced. Returns the first address to prefetch during `k` microkernel iterations, and the bytes per iteration."""
    start, stop = _dequeue_range(queue, k * (4 * _FLOATS_PER_K_STEP))
    return start, (stop - start + k - 1) // k


@traced
def issue_prefetches(queue: Ints, max_floats: int) -> None:
    """For inner loops other than the GEMM microkernel."""
    with emit_if(queue[0] > 0):
        start, stop = _dequeue_range(queue, 4 * max_floats)
        emit_loop(stop - start, lambda offset: prefetch_line(to_floats(start + offset)), step=4 * CACHE_LINE_FLOATS)
