"""Lowers fusion groups without an anchor: elementwise passes and reductions."""

import itertools
import math

from lamina.backends.cpu.compiler.elementwise_jit import LOOP_STEP
from lamina.backends.cpu.kernels.elementwise import elementwise
from lamina.backends.cpu.kernels.epilogue import ROWS_PER_PASS
from lamina.backends.cpu.kernels.reduction import ReduceColumnsArgs, ReduceRowsArgs, reduce_columns, reduce_rows
from lamina.backends.cpu.kernels.simd import ceil_div
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.lowering.epilogue import EpiloguePlan, make_group_expr
from lamina.backends.cpu.lowering.fused_expr import FusedExpr
from lamina.backends.cpu.lowering.loop_fusion import describe_micro_batching, partition_batch
from lamina.backends.cpu.lowering.partition import get_chunk_size, round_up
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.steps import BatchPartition, Step
from lamina.backends.cpu.views import CHANNELS_LAST, Order
from lamina.graph import Shape

_TASK_FLOATS = 1 << 16
_TILE_FLOATS = 2048  # stays in L1 between the fused expression and the reduction
_MAX_TASK_COLUMNS = 1024
_MIN_PARTITION_ROWS = 16  # of a micro-batch, to amortize its partial result


def lower_standalone_group(builder: Builder, group: FusionGroup) -> None:
    expr = make_group_expr(builder, group)
    if group.reduction is not None:
        _lower_reduction(builder, group, expr, group.reduction.inputs[0].shape, group.reduction.attrs.axes)
        return
    shape, size, order = group.fused_nodes[0].shape, group.fused_nodes[0].size, expr.infer_order()
    cycles, batch = size * expr.cycles_per_element, builder.match_partition(shape, order)
    if batch:
        chunk_size = batch.scale_to_micro_batch(size)
    else:
        chunk_size = round_up(get_chunk_size(size, max_size=_TASK_FLOATS, cycles=cycles), LOOP_STEP)
    operands = expr.bind_operands(order, chunk_size if batch else 0)
    step = builder.call_kernel(elementwise, ceil_div(size, chunk_size), cycles, 0, operands, size, chunk_size)
    step.in_place, step.micro_batching = expr.in_place, batch and describe_micro_batching(batch, 1, expr.views)


def _collapse_axes(shape: Shape, axes: tuple[int, ...], order: Order) -> tuple[int, int, int] | None:
    """Returns the sizes (outer, reduced, inner), or None if the reduced `axes` are not adjacent in `order`."""
    runs = itertools.groupby((axis for axis in order if shape[axis] > 1), key=axes.__contains__)
    sizes = [(is_reduced, math.prod(shape[axis] for axis in run)) for is_reduced, run in runs]
    reduced = [index for index, (is_reduced, _) in enumerate(sizes) if is_reduced]
    if not reduced:
        return 1, 1, math.prod(shape)
    outer, inner = [math.prod(size for _, size in side) for side in (sizes[: reduced[0]], sizes[reduced[0] + 1 :])]
    return (outer, sizes[reduced[0]][1], inner) if len(reduced) == 1 else None


def _lower_reduction(builder: Builder, group: FusionGroup, expr: FusedExpr, shape: Shape, axes: Order) -> None:
    natural = expr.infer_order()
    orders = [natural, *[CHANNELS_LAST] * (len(shape) == 4), tuple(sorted(natural, key=lambda axis: axis not in axes))]
    order, (outer, length, columns) = next((o, sizes) for o in orders if (sizes := _collapse_axes(shape, axes, o)))
    cycles = math.prod(shape) * (expr.cycles_per_element + 0.3)
    if order[:1] == (0,) and 0 not in axes and outer > 1 and not builder.match_partition(shape, order):
        builder.batch_partition = partition_batch(shape)
    batch = builder.match_partition(shape, order)
    epilogue = EpiloguePlan(builder, group, expr, order, length if columns == 1 else columns)
    if columns == 1:
        _reduce_rows(epilogue, outer, length, cycles, batch if outer > 1 else None)
    else:
        _reduce_columns(epilogue, outer, length, columns, cycles, batch if outer > 1 or 0 in axes else None)


def _mark_fusable(step: Step, epilogue: EpiloguePlan, batch: BatchPartition, tasks: int, per_sample: bool) -> None:
    step.micro_batching = batching = describe_micro_batching(batch, tasks, epilogue.views)
    if per_sample and epilogue.partials:
        batching.sample_strides[epilogue.partials.buffer] = epilogue.record.statistic_stride // batch.batch_size


def _reduce_rows(epilogue: EpiloguePlan, rows: int, length: int, cycles: float, batch: BatchPartition | None) -> None:
    size, cycles = min(length, 8 * _TILE_FLOATS), cycles + 40 * rows
    partition_count = ceil_div(length, size)
    if partition_count > 1:
        batch = None
        epilogue.allocate_partials(partition_count, rows)
    max_rows = _TASK_FLOATS // size
    per_task = batch.scale_to_micro_batch(rows) if batch else get_chunk_size(rows, max_size=max_rows, cycles=cycles)
    args = ReduceRowsArgs(rows, per_task, rows_per_pass=ceil_div(_TILE_FLOATS, size), partition_size=size)
    task_count = ceil_div(rows, per_task) * partition_count
    step = epilogue.call_kernel(reduce_rows, task_count, cycles, size + 2 * _TILE_FLOATS, args)
    if batch:
        _mark_fusable(step, epilogue, batch, 1, per_sample=True)


def _reduce_columns(
    epilogue: EpiloguePlan, outer: int, rows: int, columns: int, cycles: float, batch: BatchPartition | None
) -> None:
    """The batch axis is part of `outer`, or of `rows` if `outer` is 1."""
    block, per_sample = min(columns, _MAX_TASK_COLUMNS), outer > 1
    block_count, max_rows = ceil_div(columns, block), max(256, _TASK_FLOATS // block)
    partition_rows = get_chunk_size(rows, max_size=max_rows, min_size=64, cycles=cycles / (outer * block_count))
    outer_per_task = get_chunk_size(outer, max_size=_TASK_FLOATS // (partition_rows * block), cycles=cycles)
    if batch and per_sample:
        outer_per_task = batch.scale_to_micro_batch(outer)
    elif batch and batch.scale_to_micro_batch(rows) >= _MIN_PARTITION_ROWS:
        partition_rows = batch.scale_to_micro_batch(rows)
    else:
        batch = None
    count = ceil_div(rows, partition_rows)
    epilogue.allocate_partials(count, columns, outer)
    args = ReduceColumnsArgs(outer, outer_per_task, rows, partition_rows, block)
    task_count, scratch = ceil_div(outer, outer_per_task) * count * block_count, (ROWS_PER_PASS + 1) * block + LOOP_STEP
    step = epilogue.call_kernel(reduce_columns, task_count, cycles, scratch, args, batch if per_sample else None)
    if batch:
        _mark_fusable(step, epilogue, batch, count * block_count if per_sample else block_count, per_sample)
