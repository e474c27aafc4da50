"""Collects steps, and maps each node to the view that holds its value."""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np

from lamina.backends.cpu.compiler.ir_values import Floats, Ints
from lamina.backends.cpu.compiler.registry import NativeFunction, flatten_tuples
from lamina.backends.cpu.isa import CACHE_FLOATS, CACHE_LINE_FLOATS
from lamina.backends.cpu.kernels import reorder
from lamina.backends.cpu.kernels.elementwise import uniform
from lamina.backends.cpu.kernels.simd import ceil_div
from lamina.backends.cpu.lowering.loop_fusion import describe_micro_batching
from lamina.backends.cpu.lowering.partition import MIN_TASK_CYCLES, get_chunk_size, round_up
from lamina.backends.cpu.passes.decompose import FLOAT32
from lamina.backends.cpu.passes.fusion import is_view
from lamina.backends.cpu.steps import (
    ArgumentBlock,
    BatchPartition,
    PrefetchHint,
    PrepackedWeight,
    Step,
    StepOrigin,
    bind_floats,
    bind_ints,
)
from lamina.backends.cpu.views import CHANNELS_LAST, Buffer, Order, View, merge_axes
from lamina.graph import SCALAR, Node, Program, Shape
from lamina.ops.movement import EXPAND, PERMUTE, RESHAPE

_MIN_CHUNK_FLOATS, _MAX_CHUNK_FLOATS = 32, 4096  # of a copy


class Builder:
    def __init__(self, program: Program, inputs: Collection[Node], allow_nesting: bool, batch_factor: int = 1) -> None:
        self.allow_nesting = allow_nesting  # whether a step may hold a command buffer of its own
        self.micro_batch_count = 1  # how many times these steps run
        self.batch_factor = batch_factor  # algorithms, and so rounding, are those of a batch this many times as large
        self.materialized: set[Node] = set()
        self.steps: list[Step] = []
        self.origin: StepOrigin | None = None
        self.batch_partition: BatchPartition | None = None  # for loop fusion, until the next anchor
        self.prepacked: dict[Hashable, PrepackedWeight] = {}
        self.leaves = [Buffer(node.value.layout.nbytes) for node in program.leaves]
        self.scalars = Buffer(0)
        self.constants: list[float] = []
        self._scalar_slots = {node: slot for slot, node in enumerate(program.scalars)}
        self._scalar_count = len(program.scalars)
        self.integer_slots: dict[int, int] = {}  # where each run stores a scalar, by index, as int64
        self.error_slot: int | None = None
        self._views = {
            node: View(buffer, 0, node.shape, node.value.layout.strides, node.dtype)
            for node, buffer in zip(program.leaves, self.leaves, strict=True)
        }
        self._constant_buffers = {view.buffer for node, view in self._views.items() if node not in inputs}
        self._copies: dict[Hashable, View] = {}
        self._parent: Builder | None = None
        self._weight_request: tuple[PrefetchHint, int] | None = None

    def make_nested(self, micro_batch_count: int) -> Builder:
        """Returns a builder of steps that run once per micro-batch. This builder still packs the weights."""
        nested = copy.copy(self)
        nested.batch_factor *= micro_batch_count
        nested.micro_batch_count, nested.steps, nested._copies, nested._parent = micro_batch_count, [], {}, self
        return nested

    def bind_view(self, node: Node, view: View) -> None:
        self._views[node] = view

    def add_step(self, step: Step) -> Step:
        step.origin = self.origin
        self.steps.append(step)
        return step

    def call_kernel[**P](
        self, kernel: NativeFunction[P], task_count: int, cycles: float, scratch_floats: int, /, *args: P.args,
        **kwargs: P.kwargs,
    ) -> Step:  # fmt: skip
        """`args` and `kwargs` are the kernel's parameters after `task` and `scratch`."""
        arguments = *args, *[kwargs[name] for name in list(kernel.parameters)[2 + len(args) :]]
        return self.add_step(Step(kernel, flatten_tuples(arguments, View), task_count, cycles, scratch_floats))

    def match_partition(self, shape: Shape, order: Order) -> BatchPartition | None:
        """Returns the batch partition of the preceding steps, if it also applies to `shape` traversed in `order`."""
        partition = self.batch_partition
        return partition if partition and shape[:1] == (partition.batch_size,) and order[0] == 0 else None

    def allocate(self, node: Node, order: Order | None = None) -> View:
        view = self._views[node] = View.allocate(node.shape, node.dtype, order)
        return view

    def find_view(self, node: Node) -> View | None:
        """Returns None for random samples that have not been generated yet."""
        return self.get_view(node) if node in self._views or node.op is SCALAR or is_view(node) else None

    def get_view(self, node: Node, order: Order | None = None) -> View:
        """Returns the view of a materialized node. `order` applies only to random samples, which are generated here."""
        view_nodes = []
        while node not in self._views and is_view(node):
            view_nodes.append(node)
            node, order = node.inputs[0], None
        if node not in self._views:
            self._views[node] = self._get_scalar(node) if node.op is SCALAR else self._sample_uniform(node, order)
        view = self._views[node]
        for node in reversed(view_nodes):
            view = self._views[node] = self._apply_view_op(view, node)
        return view

    def _apply_view_op(self, view: View, node: Node) -> View:
        if node.op is RESHAPE:
            reshaped = view.reshape(node.shape) or self.make_dense(view).reshape(node.shape)
            assert reshaped is not None
            return reshaped
        if node.op is PERMUTE:
            return view.permute(node.attrs.axes)
        return view.expand(node.shape) if node.op is EXPAND else view.slice(node.attrs)

    def _add_constants(self, *values: float) -> int:
        """Returns the slot of the first."""
        self.constants += values
        return self._scalar_count + len(self.constants) - len(values)

    def _get_scalar(self, node: Node) -> View:
        if node not in self._scalar_slots:
            self._scalar_slots[node] = self._add_constants(node.value)
        return View(self.scalars, self._scalar_slots[node], (), (), FLOAT32)

    def get_error_flag(self) -> View:
        """Returns the float that kernels set to report an index out of bounds."""
        if self.error_slot is None:
            self.error_slot = self._add_constants(0.0)
        return View(self.scalars, self.error_slot, (), (), FLOAT32)

    def get_integer_view(self, node: Node) -> View:
        """As `get_view`, but an int64 scalar is exact. Its view has a float32 offset and no extent."""
        if node.op is not SCALAR:
            return self.get_view(node)
        if (index := self._scalar_slots[node]) not in self.integer_slots:
            self.integer_slots[index] = self._add_constants(0.0, 0.0)
        return View(self.scalars, self.integer_slots[index], (), (), FLOAT32)

    def _sample_uniform(self, node: Node, order: Order | None) -> View:
        key, size = bind_ints(self.make_dense(self.get_view(node.inputs[0]))), node.size
        is_channels_last = order == CHANNELS_LAST and len(node.shape) == 4
        target = View.allocate(node.shape, FLOAT32, CHANNELS_LAST if is_channels_last else None)
        pixels, channels = (math.prod(node.shape[2:]), node.shape[1]) if is_channels_last else (1, size)
        chunk_size = get_chunk_size(size, max_size=1 << 16, cycles=3 * size)
        self.call_kernel(
            uniform, ceil_div(size, chunk_size), 3 * size, 0, key=key,
            target=bind_floats(target), size=size, chunk_size=chunk_size, pixel_count=pixels, channels=channels,
        )  # fmt: skip
        return target

    def get_fallback_argument(self, node: Node) -> Any:
        is_exact_scalar = node.op is SCALAR and node.dtype != FLOAT32
        return (self._scalar_slots[node], node.dtype) if is_exact_scalar else self.get_view(node)

    def get_output_view(self, node: Node) -> View:
        view = self.get_view(node)
        if view.buffer is not self.scalars:
            return view
        output = View.allocate(view.shape, view.dtype)  # the scalars do not outlive the run
        self.add_copy(view, output)
        return output

    def make_dense(self, view: View, order: Order | None = None) -> View:
        """Returns the same values, contiguous in `order` (row-major by default). All consumers share one copy."""
        order = order or tuple(range(len(view.shape)))
        if view.is_dense(order):
            return view
        if (view, order) not in self._copies:
            target = self._copies[view, order] = View.allocate(view.shape, view.dtype, order)
            self.add_copy(view, target, partition=self.match_partition(view.shape, order) if view.strides[0] else None)
        return self._copies[view, order]

    def add_copy(
        self, source: View, target: View, accumulate: bool = False, partition: BatchPartition | None = None
    ) -> None:
        if source.dtype == np.int64 and source.size:
            source, target = _view_as_float_pairs(source), _view_as_float_pairs(target)
        if source.dtype != FLOAT32:
            self.add_step(Step(None, [target, source], fallback=itemgetter(0)))
            return
        order = tuple(axis for axis in target.order if axis or not partition)
        axes = merge_axes(target.shape, [source.strides, target.strides], order) if order else []
        columns, (source_column, target_column) = axes.pop() if axes else (1, [1, 1])
        is_transpose = source_column not in (0, 1)
        # The rows are the axis along which the source is contiguous, else the next one, unless that makes tiny chunks.
        scores = [(size * columns >= _MIN_CHUNK_FLOATS, is_transpose and strides[0] == 1) for size, strides in axes]
        best = max(range(len(axes)), key=lambda axis: (scores[axis], axis), default=None)
        rows, (source_row, target_row) = (1, [0, 0]) if best is None else axes.pop(best)
        if partition:
            axes.insert(0, (partition.batch_size, [source.strides[0], target.strides[0]]))
        chunk_columns = min(columns, 128 if is_transpose and rows > 1 else _MAX_CHUNK_FLOATS)
        chunk_rows = min(rows, max(1, _MAX_CHUNK_FLOATS // chunk_columns))
        count = math.prod(size for size, _ in axes) * ceil_div(rows, chunk_rows) * ceil_div(columns, chunk_columns)
        cycles = target.size * (1 if is_transpose else 0.4) + 50 * count
        chunks_per_task = get_chunk_size(count, max_size=int(count * 8 * MIN_TASK_CYCLES / cycles), cycles=cycles)
        if partition:
            chunks_per_task = partition.scale_to_micro_batch(count)
        args = reorder.CopyArgs(
            source=reorder.Matrix(bind_floats(source), source_row, source_column), rows=rows, columns=columns,
            target=reorder.Matrix(bind_floats(target), target_row, target_column), accumulate=accumulate,
            axes=bind_ints(ArgumentBlock(x for size, strides in reversed(axes) for x in (size, *strides))),
            axis_count=len(axes), chunk_count=count, chunks_per_task=chunks_per_task,
            chunk_rows=chunk_rows, chunk_columns=chunk_columns,
        )  # fmt: skip
        step = self.call_kernel(reorder.copy, ceil_div(count, chunks_per_task), cycles, 0, args)
        step.micro_batching = partition and describe_micro_batching(partition, 1, [source, target])

    def pack_weights(self, weight: View, is_constant: bool, key: Hashable, pack: Callable[[View], View]) -> Floats:
        """Runs `pack` in every run, or if `is_constant` once in the lifetime of the weight's storage."""
        if not is_constant or weight.buffer not in self._constant_buffers:
            with self._redirect_steps((self._parent or self).steps, (self._parent or self)._copies):
                return bind_floats(pack(weight))
        key = key, weight[1:]
        if (weight.buffer, key) not in self.prepacked:
            with self._redirect_steps([], {}):
                self.prepacked[weight.buffer, key] = PrepackedWeight(weight.buffer, key, pack(weight), self.steps)
        packed = self.prepacked[weight.buffer, key].result
        if self._weight_request and self._parent is None:
            (block, task_count), self._weight_request = self._weight_request, None
            block[:] = packed, round_up(ceil_div(min(packed.size, CACHE_FLOATS), task_count), CACHE_LINE_FLOATS)
        return bind_floats(packed)

    def request_next_weights(self, task_count: int) -> Ints:
        """Returns an argument that the next prepacked weight fills in, so that `task_count` tasks can prefetch it."""
        self._weight_request = PrefetchHint([None, 0]), task_count
        return bind_ints(self._weight_request[0])

    @contextmanager
    def _redirect_steps(self, steps: list[Step], copies: dict[Hashable, View]) -> Iterator[None]:
        previous = self.steps, self._copies
        self.steps, self._copies = steps, copies
        yield
        self.steps, self._copies = previous


def _view_as_float_pairs(view: View) -> View:
    """For copies, which move bits unchanged."""
    return View(view.buffer, 2 * view.offset, (*view.shape, 2), (*[2 * stride for stride in view.strides], 1), FLOAT32)


def allocate_floats(*shape: int) -> View:
    return View.allocate(shape, FLOAT32)
