"""The GEMM under every convolution and linear layer: a register-blocked microkernel and its driver.

A is addressed indirectly: element (i, p) is `values[row_offsets[i] + k_offsets[p]]`. With the offsets of windows and
of a patch's elements this is an implicit im2col; with the two tables swapped it is the transpose.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from lamina.backends.cpu.compiler import ir_values
from lamina.backends.cpu.compiler.ir_values import I64, Floats, Ints, Vector, emit_if, emit_loop, get_builder, to_llvm
from lamina.backends.cpu.compiler.registry import NativeFunction, inline, kernel, routine, traced, traced_routine
from lamina.backends.cpu.isa import LANES, MAX_TILE_ROWS, TILE_ACCUMULATORS, TILE_COLUMNS, TILE_VECTORS, TILING_ISA
from lamina.backends.cpu.kernels.bfloat16 import accumulate_bf16_dot
from lamina.backends.cpu.kernels.integer import accumulate_integer_dot, convert_accumulator
from lamina.backends.cpu.kernels.prefetch import Spans, dequeue_prefetch, enqueue_prefetch, get_prefetch_queue
from lamina.backends.cpu.kernels.simd import ceil_div, fill_floats, is_null, prefetch_line, to_floats, udivmod

K_BLOCK = 512  # BLIS's KC: keeps one panel of B in the private caches, and integer sums far below 2^31
# What each 32-bit lane of A and B holds. C is always float32.
FLOAT_LANES, BF16_LANES, INTEGER_LANES = range(3)
_MIN_ACCUMULATORS = 8  # fewer cannot hide the FMA latency
PEAK_M, PEAK_K, PEAK_REPEATS = 48, 96, 200  # of `repeat_gemm_in_cache`
PEAK_SCRATCH_FLOATS = (PEAK_K + PEAK_M) * TILE_COLUMNS


class MatrixA(NamedTuple):
    values: Floats
    row_offsets: Ints
    k_offsets: Ints


class MatrixB(NamedTuple):
    """Panels of TILE_COLUMNS columns. Lanes past the last column are read, and produce a tail overrun in C."""

    values: Floats
    k_stride: int
    panel_stride: int
    next_panel: Floats  # if not null, the panels are packed and are prefetched, followed by this one
    lane_type: int  # of both A and B


class MatrixC(NamedTuple):
    """Always in scratch. A row stride that is not a multiple of LANES is valid only without accumulation."""

    values: Floats
    row_offsets: Ints


class ScratchMatrix(NamedTuple):
    """The scratch region that lowering reserves for a `MatrixC`."""

    offset: int
    row_offsets: Ints
    row_stride: int


@inline
def get_matrix_c(region: ScratchMatrix, scratch: Floats) -> MatrixC:
    return MatrixC(scratch + region.offset, region.row_offsets)


@inline
def make_packed_b(values: Floats, k: int, width: int, next_panel: Floats, use_prefetch: int, lane_type: int) -> MatrixB:
    return MatrixB(values, width, width * k, next_panel if use_prefetch else to_floats(0), lane_type)


# The prefix of the microkernel's name, and its multiply-accumulate, by lane type.
_LANE_TYPES: dict[int, tuple[str, Callable[[Vector, Vector, Vector], Vector]]] = {
    FLOAT_LANES: ("", lambda total, x, y: total + x * y),
    **({BF16_LANES: ("bf16_", accumulate_bf16_dot)} if TILING_ISA.has_bf16 else {}),
    INTEGER_LANES: ("int_", accumulate_integer_dot),
}


def _make_microkernel(rows: int, vectors: int, lane_type: int) -> NativeFunction[...]:
    """The microkernel for MR = `rows`, NR = `vectors * LANES`. It computes `tile_count` tiles along m."""
    prefix, multiply_accumulate = _LANE_TYPES[lane_type]

    def run_microkernel(
        a: Floats, a_rows: Ints, k_offsets: Ints, k: int, b: Floats, b_stride: int, c: Floats, c_rows: Ints,
        tile_count: int, accumulate: int, queue: Ints,
    ) -> None:  # fmt: skip
        def emit_tile(index: int) -> None:
            starts = [a + a_rows[index * rows + row] for row in range(rows)]

            def emit_k_loop(use_prefetch: bool) -> list[Vector]:
                prefetch_start, prefetch_step = dequeue_prefetch(queue, k) if use_prefetch else (b.to_address(), 0)

                def emit_k_step(p: int, b_row: Floats, address: int, *accumulators: Vector) -> list[Any]:
                    if use_prefetch:
                        prefetch_line(to_floats(address))
                    offset, b_values = k_offsets[p], [Vector.load(b_row + vector * LANES) for vector in range(vectors)]
                    carried: list[Any] = [b_row + b_stride, address + prefetch_step]
                    for row, start in enumerate(starts):
                        x = Vector.splat(start[offset])
                        for total, y in zip(accumulators[row * vectors :], b_values, strict=False):
                            carried.append(multiply_accumulate(total, x, y))
                    return carried

                return emit_loop(k, emit_k_step, b, prefetch_start, *[Vector.splat(0)] * (rows * vectors))[2:]

            accumulators = ir_values.emit_if_else(queue[0] > 0, lambda: emit_k_loop(True), lambda: emit_k_loop(False))
            if lane_type == INTEGER_LANES:
                accumulators = list(map(convert_accumulator, accumulators))
            for adds_to_c in (True, False):
                with emit_if(accumulate > 0 if adds_to_c else accumulate < 1):
                    for row in range(rows):
                        c_row = c + c_rows[index * rows + row]
                        for vector, total in enumerate(accumulators[row * vectors : (row + 1) * vectors]):
                            target = c_row + vector * LANES
                            (Vector.load(target) + total if adds_to_c else total).store(target)

        emit_loop(tile_count, emit_tile)

    return traced_routine(run_microkernel, f"microkernel_{prefix}{rows}x{vectors}")


@inline
def get_microkernel_rows(vectors: int) -> int:
    if vectors == TILE_VECTORS:
        return TILE_ACCUMULATORS // TILE_VECTORS
    return 7 if vectors == 3 else MAX_TILE_ROWS  # LLVM spills the accumulators of 8 x 3


@inline
def _get_microkernel_id(rows: int, vectors: int, lane_type: int) -> int:
    return (lane_type * TILE_VECTORS + vectors) * MAX_TILE_ROWS + rows


_MICROKERNELS = {
    _get_microkernel_id(rows, vectors, lane_type): _make_microkernel(rows, vectors, lane_type)
    for lane_type in _LANE_TYPES
    for vectors in range(1, TILE_VECTORS + 1)
    for rows in range(1, get_microkernel_rows(vectors) + 1)
}


@traced
def _dispatch_microkernel(microkernel_id: int, *arguments: Any) -> None:
    emit = get_builder()
    exit_block = emit.append_basic_block()
    switch = emit.switch(to_llvm(microkernel_id), exit_block)
    for case_id, microkernel in _MICROKERNELS.items():
        case = emit.append_basic_block()
        switch.add_case(I64(case_id), case)
        emit.position_at_end(case)
        microkernel(*arguments)
        emit.branch(exit_block)
    emit.position_at_end(exit_block)


@inline
def _multiply_panel(a: MatrixA, b: MatrixB, c: MatrixC, m: int, vectors: int, k: int, add: int, queue: Ints) -> None:
    max_rows, row = get_microkernel_rows(vectors), 0
    while row < m:
        remaining, rows = m - row, max_rows
        count = remaining // 8 if rows == 8 else remaining // 7 if rows == 7 else remaining // 6  # constant divisors
        if count == 0:
            rows, count = remaining, 1
        elif 0 < (remaining - count * max_rows) * vectors < _MIN_ACCUMULATORS:  # balance the last two tiles
            rows, count = (max_rows, count - 1) if count > 1 else ((remaining + 1) // 2, 1)
        _dispatch_microkernel(
            _get_microkernel_id(rows, vectors, b.lane_type), a.values, a.row_offsets + row, a.k_offsets, k,
            b.values, b.k_stride, c.values, c.row_offsets + row, count, add, queue,
        )  # fmt: skip
        row += rows * count


@routine
def gemm(a: MatrixA, b: MatrixB, c: MatrixC, m: int, n: int, k: int, accumulate: int, scratch: Floats) -> None:
    """C = A @ B, or C += A @ B if `accumulate`."""
    queue, panel_count, k_block = get_prefetch_queue(scratch), ceil_div(n, TILE_COLUMNS), k
    if k > K_BLOCK:
        block_count = ceil_div(k, K_BLOCK)
        k_block = udivmod(k + block_count - 1, block_count)[0]
    for index in range(panel_count):
        # A last panel with a tail overrun is computed first, so that the others overwrite the overrun.
        panel = index if n % LANES == 0 else index - 1 if index else panel_count - 1
        vectors = min(TILE_VECTORS, ceil_div(n - panel * TILE_COLUMNS, LANES))
        c_panel, k_start = MatrixC(c.values + panel * TILE_COLUMNS, c.row_offsets), 0
        while k_start < k:
            k_count, request_count = min(k_block, k - k_start), queue[0]
            b_values, size = b.values + (panel * b.panel_stride + k_start * b.k_stride), k_count * b.k_stride
            if not is_null(b.next_panel):
                is_last = panel == panel_count - 1 and k_start + k_count == k
                enqueue_prefetch(b.next_panel if is_last else b_values + size, Spans(size, 1, 0), queue)
            a_block = MatrixA(a.values, a.row_offsets, a.k_offsets + k_start)
            b_block = MatrixB(b_values, b.k_stride, b.panel_stride, b.next_panel, b.lane_type)
            _multiply_panel(a_block, b_block, c_panel, m, vectors, k_count, accumulate or k_start, queue)
            queue[0] = min(queue[0], request_count)
            k_start += k_count


@kernel
def repeat_gemm_in_cache(task: int, scratch: Floats, row_offsets: Ints, k_offsets: Ints) -> None:
    """Saturates the FMA units with operands in L1, to measure the peak FLOP/s."""
    fill_floats(scratch, PEAK_SCRATCH_FLOATS, 0.0)
    a, b = MatrixA(scratch, row_offsets, k_offsets), MatrixB(scratch, TILE_COLUMNS, 0, to_floats(0), 0)
    for _ in range(PEAK_REPEATS):
        gemm(a, b, MatrixC(scratch + PEAK_K * TILE_COLUMNS, row_offsets), PEAK_M, TILE_COLUMNS, PEAK_K, 0, scratch)
