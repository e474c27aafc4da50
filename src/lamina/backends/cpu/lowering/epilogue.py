"""Plans a kernel's epilogue: a fused expression, then partial reductions, which a second step finalizes."""

from lamina.backends.cpu.compiler.registry import NativeFunction
from lamina.backends.cpu.kernels import epilogue as post_ops
from lamina.backends.cpu.kernels.reduction import FINALIZE_COLUMNS, Partials, finalize_reduction
from lamina.backends.cpu.kernels.simd import ceil_div, round_up_to_lanes
from lamina.backends.cpu.lowering.builder import Builder, allocate_floats
from lamina.backends.cpu.lowering.fused_expr import FusedExpr
from lamina.backends.cpu.lowering.partition import get_chunk_size
from lamina.backends.cpu.lowering.prologue import get_kernel_order
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.steps import BatchPartition, MicroBatching, Step, bind_floats
from lamina.backends.cpu.views import Order, View
from lamina.ops.movement import SUM
from lamina.ops.normalization import MOMENTS, NORM_BACKWARD_REDUCE
from lamina.ops.reduction import MAX

_REDUCTIONS = {
    SUM: post_ops.SUM,
    MAX: post_ops.MAX,
    MOMENTS: post_ops.MOMENTS,
    NORM_BACKWARD_REDUCE: post_ops.NORM_BACKWARD_REDUCE,
}


def add_finalize_step(builder: Builder, partials: Partials, output: View, batch: BatchPartition | None = None) -> Step:
    count = partials.outer_size * ceil_div(partials.column_count, FINALIZE_COLUMNS)
    column_cycles = 2 if partials.reduction >= post_ops.MOMENTS else 0.5
    cycles = (partials.partition_count + 1) * (partials.outer_size * partials.column_count * column_cycles + 20 * count)
    per_task = batch.scale_to_micro_batch(count) if batch else get_chunk_size(count, max_size=count, cycles=cycles)
    task_count, scratch = ceil_div(count, per_task), 4 * FINALIZE_COLUMNS
    return builder.call_kernel(finalize_reduction, task_count, cycles, scratch, partials, per_task, bind_floats(output))


def make_group_expr(builder: Builder, group: FusionGroup) -> FusedExpr:
    reduced = group.reduction.inputs[0] if group.reduction else None
    nodes = [node for node in group.nodes if node is not group.reduction]
    stores, shape = [node for node in nodes if node in builder.materialized], (reduced or nodes[0]).shape
    return FusedExpr(builder, shape, group.fused_nodes, stores, from_tile=group.anchor, to_tile=reduced)


class EpiloguePlan:
    """The epilogue of a kernel that traverses rows of `channels` elements in `order`."""

    def __init__(
        self,
        builder: Builder,
        group: FusionGroup,
        expr: FusedExpr,
        order: Order,
        channels: int,
        has_short_rows: bool = False,
    ) -> None:
        self._builder, self._in_place, reduction = builder, expr.in_place, group.reduction
        kind = _REDUCTIONS[reduction.op] if reduction and reduction.op else post_ops.NO_REDUCTION
        operands = [builder.make_dense(builder.get_view(x), order) for x in (reduction.inputs[1:] if reduction else ())]
        x, mean = operands or (None, None)
        arguments = expr.bind_operands(order, channels, has_short_rows)
        self.views = expr.views + operands
        self.partials = self._output = None
        self._layout: Partials | None = None
        stride = 0
        if reduction:
            extra = len(reduction.shape) - len(order)  # a reduction with two statistics stacks them on a leading axis
            self.partials = self._output = builder.allocate(reduction, (*range(extra), *[a + extra for a in order]))
            stride = self._output.size >> extra
        self.record = post_ops.Epilogue(
            arguments, channels, kind, bind_floats(self.partials), stride, bind_floats(x), bind_floats(mean),
            prefetch_x=x is not None and x not in expr.in_place[1],
        )  # fmt: skip

    def allocate_partials(self, count: int, columns: int, outer_size: int = 1) -> None:
        """Allocates `count` partial results. Without them the kernel reduces directly into the output."""
        if self._output:
            stride = outer_size * round_up_to_lanes(columns)
            self.partials = allocate_floats(count, post_ops.STATISTIC_COUNT, stride)
            values, kind = bind_floats(self.partials), self.record.reduction
            self._layout = Partials(values, kind, count, post_ops.STATISTIC_COUNT * stride, stride, outer_size, columns)
            self.record = self.record._replace(partials=values, statistic_stride=stride)

    def call_kernel[Args](
        self, kernel: NativeFunction[[Args, post_ops.Epilogue]], task_count: int, cycles: float, scratch_floats: int,
        args: Args, batch: BatchPartition | None = None,
    ) -> Step:  # fmt: skip
        """Adds and returns the kernel's step, then finalizes any partial results, per micro-batch of `batch` if set."""
        step = self._builder.call_kernel(kernel, task_count, cycles, scratch_floats, args, self.record)
        step.in_place = self._in_place
        if self._layout and self._output and self.partials:
            final_step = add_finalize_step(self._builder, self._layout, self._output, batch)
            if batch:
                strides = {self.partials.buffer: self._layout.statistic_stride // batch.batch_size}
                strides[self._output.buffer] = self._layout.outer_size * self._layout.column_count // batch.batch_size
                final_step.micro_batching = MicroBatching(batch, 1, strides)
        return step


def plan_epilogue(
    builder: Builder, group: FusionGroup, partition_count: int, has_short_rows: bool = False
) -> EpiloguePlan:
    """For the kernel of the group's anchor. Each partition has a partial reduction of every channel."""
    assert group.anchor is not None
    order = get_kernel_order(group.anchor)
    channels = group.anchor.shape[order[-1]]
    epilogue = EpiloguePlan(builder, group, make_group_expr(builder, group), order, channels, has_short_rows)
    epilogue.allocate_partials(partition_count, channels)
    return epilogue
