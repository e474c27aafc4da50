"""Batched matrix multiplication with any strides. Each task packs the block of B that it needs."""

from typing import NamedTuple

from lamina.backends.cpu.compiler.ir_values import Floats, Ints
from lamina.backends.cpu.compiler.registry import inline, kernel
from lamina.backends.cpu.kernels.epilogue import Epilogue, apply_epilogue, prefetch_epilogue
from lamina.backends.cpu.kernels.gemm import MatrixA, MatrixB, ScratchMatrix, gemm, get_matrix_c
from lamina.backends.cpu.kernels.prefetch import Spans, clear_prefetch_queue, enqueue_prefetch, get_prefetch_queue
from lamina.backends.cpu.kernels.reorder import Matrix, get_panel_width, get_submatrix, pack_panel
from lamina.backends.cpu.kernels.simd import ceil_div, to_floats, udivmod


@inline
def _prefetch_block(b: Matrix, k: int, n: int, scratch: Floats) -> None:
    if b.column_stride == 1:
        enqueue_prefetch(b.values, Spans(n, k, b.row_stride), get_prefetch_queue(scratch))
    elif b.row_stride == 1:
        enqueue_prefetch(b.values, Spans(k, n, b.column_stride), get_prefetch_queue(scratch))


class MatmulArgs(NamedTuple):
    a: Matrix
    a_batch_stride: int
    a_row_offsets: Ints
    a_k_offsets: Ints
    b: Matrix
    b_batch_stride: int
    m: int
    k: int
    rows_per_partition: int  # exceeds `m_block` only if `k_block == k`; B is then packed once per partition
    m_block: int
    n_block: int
    k_block: int
    result: ScratchMatrix


@kernel
def multiply_matrices(task: int, scratch: Floats, args: MatmulArgs, epilogue: Epilogue) -> None:
    partition, column = udivmod(task, ceil_div(epilogue.channels, args.n_block))
    batch, start = udivmod(partition, ceil_div(args.m, args.rows_per_partition))
    start, column = start * args.rows_per_partition, column * args.n_block
    stop, n = min(args.m, start + args.rows_per_partition), min(args.n_block, epilogue.channels - column)
    width, c, stride = get_panel_width(n), get_matrix_c(args.result, scratch), args.result.row_stride
    b = Matrix(args.b.values + batch * args.b_batch_stride, args.b.row_stride, args.b.column_stride)
    row = start
    while row < stop:
        m, k_start, pixel = min(args.m_block, stop - row), 0, batch * args.m + row
        while k_start < args.k:
            k = min(args.k_block, args.k - k_start)
            for panel in range(ceil_div(n, width) if row == start else 0):
                source = get_submatrix(b, k_start, column + panel * width)
                pack_panel(source, scratch + panel * width * k, k, n - panel * width, width)
            clear_prefetch_queue(scratch)
            if k_start + k < args.k:
                _prefetch_block(get_submatrix(b, k_start + k, column), min(k, args.k - k_start - k), n, scratch)
            else:
                prefetch_epilogue(epilogue, pixel, m, column, n, scratch)
            a_values = get_submatrix(args.a, row, k_start).values + batch * args.a_batch_stride
            a = MatrixA(a_values, args.a_row_offsets, args.a_k_offsets)
            gemm(a, MatrixB(scratch, width, width * k, to_floats(0), 0), c, m, n, k, k_start, scratch)
            k_start += k
        apply_epilogue(epilogue, partition, row == start, pixel, m, column, n, c.values, stride, scratch)
        row += m
