"""Plans matrix multiplications."""

import math

from lamina.backends.cpu.isa import CACHE_LINE_FLOATS, TILE_COLUMNS
from lamina.backends.cpu.kernels.matmul import MatmulArgs, multiply_matrices
from lamina.backends.cpu.kernels.reorder import Matrix
from lamina.backends.cpu.kernels.simd import ceil_div, round_up_to_lanes
from lamina.backends.cpu.lowering import conv_gemm, partition
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.lowering.epilogue import plan_epilogue
from lamina.backends.cpu.lowering.partition import bind_offsets, count_splits, make_blocks, pad_stride, reserve_matrix
from lamina.backends.cpu.memory_planner import ScratchAllocator
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.steps import bind_floats
from lamina.graph import Node
from lamina.ops.im2col import ConvParams

_M_BLOCK, _N_BLOCK, _K_BLOCK = 384, 128, 256
_MIN_PARTITION_ROWS = 96
_MAX_N_BLOCK, _PACKED_FLOATS, _EPILOGUE_FLOATS = 512, 1 << 15, 1 << 12  # if k is one block


def lower_linear(builder: Builder, group: FusionGroup, node: Node) -> None:
    """With constant weights a linear layer is a 1x1 convolution, which keeps them packed."""
    params = ConvParams((1, 1), compute_dtype=node.attrs.compute_dtype)
    conv_gemm.lower_forward(builder, group, node, params, builder.get_view(node.inputs[1]))


def lower_matmul(builder: Builder, group: FusionGroup, node: Node) -> None:
    a, b = map(builder.get_view, node.inputs)
    batch, (m, k), n = math.prod(node.shape[:-2]), a.shape[-2:], node.shape[-1]
    if a.strides[-1] % 128 == 0 and k > 1 and n > _N_BLOCK:
        a = builder.make_dense(a)  # it is read many times, along a stride that aliases in one cache set
    cycles = batch * (conv_gemm.estimate_gemm_cycles(m, n, k) + k * n / 2)
    k_block = ceil_div(k, ceil_div(k, _K_BLOCK if a.strides[-1] == 1 else _K_BLOCK // 2))
    is_shallow = k_block == k  # then the stores dominate, and long rows stream best
    n_block = make_blocks(1, n, min(_MAX_N_BLOCK, _PACKED_FLOATS // k) if is_shallow else _N_BLOCK).size
    max_rows, block_cycles = m if is_shallow else _M_BLOCK, cycles / batch / ceil_div(n, n_block)
    rows = partition.get_chunk_size(m, max_size=max_rows, min_size=_MIN_PARTITION_ROWS, cycles=block_cycles)
    m_block = min(rows, partition.round_up(_EPILOGUE_FLOATS // n_block, 24)) if is_shallow else rows
    partition_count, scratch = batch * ceil_div(m, rows), ScratchAllocator()
    n_block = make_blocks(1, n, ceil_div(n_block, count_splits(partition_count * ceil_div(n, n_block), cycles))).size
    scratch.reserve(k_block * partition.round_up(n_block, TILE_COLUMNS) + CACHE_LINE_FLOATS)  # the packed block of B
    args = MatmulArgs(
        a=Matrix(bind_floats(a), a.strides[-2], a.strides[-1]), a_batch_stride=a.strides[0],
        b=Matrix(bind_floats(b), b.strides[-2], b.strides[-1]), b_batch_stride=b.strides[0],
        a_row_offsets=bind_offsets((m_block, a.strides[-2])), a_k_offsets=bind_offsets((k_block, a.strides[-1])),
        m=m, k=k, rows_per_partition=rows, m_block=m_block, n_block=n_block, k_block=k_block,
        result=reserve_matrix(scratch, m_block, pad_stride(round_up_to_lanes(n_block)), 2 * CACHE_LINE_FLOATS),
    )  # fmt: skip
    epilogue = plan_epilogue(builder, group, partition_count)
    epilogue.call_kernel(multiply_matrices, partition_count * ceil_div(n, n_block), cycles, scratch.size, args)
