"""Plans average pooling, resizing and edge padding."""

import numpy as np

from lamina.backends.cpu.isa import CACHE_LINE_FLOATS, LANES
from lamina.backends.cpu.kernels.input_tiles import count_tiles
from lamina.backends.cpu.kernels.resampling import ResampleArgs, SparseWeights, resample
from lamina.backends.cpu.kernels.simd import ceil_div
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.lowering.epilogue import plan_epilogue
from lamina.backends.cpu.lowering.partition import make_tiling
from lamina.backends.cpu.lowering.prologue import describe_input, pad_for_overrun
from lamina.backends.cpu.memory_planner import ScratchAllocator
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.steps import bind_floats, bind_ints
from lamina.graph import Node
from lamina.ops.resampling import ResampleMatrix, Resampling

_EPILOGUE_FLOATS = 2048
_TASK_FLOATS = 1 << 16


def _to_csr(matrix: ResampleMatrix, row_count: int) -> SparseWeights:
    order = np.argsort(matrix.targets, kind="stable")
    starts = np.searchsorted(matrix.targets[order], np.arange(row_count + 1)).astype(np.int64)
    sources, weights = matrix.sources[order].astype(np.int64), matrix.weights[order].astype(np.float32)
    terms_per_row = starts[1] if (np.diff(starts) == starts[1]).all() else 0
    return SparseWeights(bind_ints(starts), bind_ints(sources), bind_floats(weights), terms_per_row)


def lower_resample(builder: Builder, group: FusionGroup, node: Node) -> None:
    assert isinstance(node.op, Resampling)
    x, (batch, channels, height, width), scratch = node.inputs[0], node.shape, ScratchAllocator()
    rows, columns = [node.op.build_resample_matrix(node.attrs, axis, x.shape[2:]) for axis in (0, 1)]
    vectors = ceil_div(channels, LANES)
    cycles = batch * (len(rows.sources) * (40 + x.shape[3] * vectors * 2) + height * len(columns.sources) * vectors * 4)
    tiling = make_tiling(batch, height, width, max_rows=_TASK_FLOATS // (width * channels), cycles=cycles)
    row_floats, rows_per_epilogue = pad_for_overrun(x.shape[3] * channels), ceil_div(_EPILOGUE_FLOATS, width * channels)
    scratch.reserve(row_floats)  # one packed input row
    args = ResampleArgs(
        describe_input(builder, x), tiling, _to_csr(rows, height), _to_csr(columns, width),
        row_sum_offset=scratch.reserve(row_floats), rows_per_epilogue=rows_per_epilogue,
        result_offset=scratch.reserve(rows_per_epilogue * width * channels + CACHE_LINE_FLOATS),
    )  # fmt: skip
    task_count = count_tiles(tiling)
    plan_epilogue(builder, group, task_count).call_kernel(resample, task_count, cycles, scratch.size, args)
