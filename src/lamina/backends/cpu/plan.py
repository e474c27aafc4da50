"""A program's steps with their memory planned, and one run of them."""

import ctypes
import struct
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from lamina.backends.cpu.command_buffer import BoundCommands, CommandBuffer
from lamina.backends.cpu.kernels.executor import ARENA
from lamina.backends.cpu.lowering import Lowered, lower
from lamina.backends.cpu.memory_planner import assign_arena_offsets
from lamina.backends.cpu.passes.constant_folding import ConstantCache
from lamina.backends.cpu.steps import PrepackedWeight
from lamina.backends.cpu.views import Buffer, View
from lamina.backends.reference import as_array
from lamina.backends.storage import OVERREAD_BYTES, Block, Layout, Storage, count_external_references, pool
from lamina.errors import ModelError
from lamina.graph import Array, Node, Program

# A run's buffer slots: the command buffer, the arena, the scalars, the leaves, the results, the prepacked weights.
_SCALARS, _FIRST_VALUE = ARENA + 1, ARENA + 2
_MIN_DONATED_BYTES = 1 << 15
_BYTES = np.dtype(np.uint8)
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


class _ComputedIndexError(ModelError, IndexError):
    pass


class _Output(NamedTuple):
    value: int  # among the leaves and results
    layout: Layout | None  # None if it is that value itself
    offset: int


class _FallbackStep(NamedTuple):
    function: Callable[..., Array]
    arguments: list[Any]


def _allocate_storage(layout: Layout) -> Storage:
    return Storage(layout, pool.allocate(layout.nbytes))


def _get_byte_layout(buffer: Buffer) -> Layout:
    return Layout((buffer.nbytes,), _BYTES, (1,))


class CpuPlan:
    def __init__(self, program: Program, lowered: Lowered | None = None) -> None:
        lowered = lowered or lower(program)
        steps, leaves = lowered.steps, lowered.leaves
        self.size = len(steps)
        self.constants = array("f", lowered.constants) + array("f", bytes(OVERREAD_BYTES))
        self.scalar_constants, self.integer_slots = set(lowered.constants), lowered.integer_slots
        self.error_slot = lowered.error_slot
        self.scalar_leaves = [index for index, x in enumerate(program.leaves) if x.size == 1 and x.dtype == np.float32]
        lowered.scalars.slot = _SCALARS

        results = self._find_results(lowered)
        self.results = list(results.values())
        for index, buffer in enumerate([*leaves, *results, *[weight.result.buffer for weight in lowered.prepacked]]):
            buffer.slot = _FIRST_VALUE + index
        self.outputs = [self._describe_output(view, results) for view in lowered.outputs]
        self.constant_caches = [ConstantCache(constant, CpuPlan) for constant in lowered.folded]
        self.prepackers = [_Prepacker(weight) for weight in lowered.prepacked]
        uses = [list(step.iter_buffers()) for step in steps]
        self.fallback_steps = {i: _FallbackStep(s.fallback, s.arguments) for i, s in enumerate(steps) if s.fallback}
        # A NumPy fallback can fail, and a run must not once it has overwritten an input.
        self.first_donating_step = max(self.fallback_steps, default=-1) + 1
        self.donors = self._find_donors(lowered, uses)
        self.arena_bytes = assign_arena_offsets(uses, ARENA)
        self.commands = CommandBuffer(steps, _FIRST_VALUE + len(leaves) + len(results) + len(self.prepackers))
        self._bound = self.commands.copy()

    @staticmethod
    def _find_results(lowered: Lowered) -> dict[Buffer, Layout]:
        """The buffers that outlive the run, each with the layout of an output that covers it, if one does."""
        results: dict[Buffer, Layout] = {}
        leaves = set(lowered.leaves)
        for view in lowered.outputs:
            if view.buffer not in leaves and results.get(view.buffer) in (None, _get_byte_layout(view.buffer)):
                covers = not view.offset and view.layout.nbytes == view.buffer.nbytes and view.is_dense(view.order)
                results[view.buffer] = view.layout if covers else _get_byte_layout(view.buffer)
        return results

    @staticmethod
    def _describe_output(view: View, results: dict[Buffer, Layout]) -> _Output:
        is_result = not view.offset and results.get(view.buffer) == view.layout
        layout = None if is_result else view.layout
        return _Output(_get_value_index(view.buffer), layout, view.offset * view.dtype.itemsize)

    def _find_donors(self, lowered: Lowered, uses: list[list[Buffer]]) -> dict[int, list[int]]:
        """For each result, the leaves that may donate their memory: those that no later step reads."""
        last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
        free = set(lowered.leaves) - {view.buffer for view in lowered.outputs}
        donors = {}
        for index, step in islice(enumerate(lowered.steps), self.first_donating_step, None):
            written, read = step.in_place or ([], [])
            reads = Counter(uses[index]) if read else {}
            expiring = [x.buffer for x in read if x.buffer in free and last_use[x.buffer] == index and not x.offset]
            for result in (view.buffer for view in written):
                candidates = [_get_value_index(x) for x in expiring if reads[x] == 1 and x.nbytes == result.nbytes]
                if candidates and result.slot is not None and result.nbytes >= _MIN_DONATED_BYTES:
                    donors[_get_value_index(result)] = candidates
        return donors

    def start(self, leaves: list[Storage], scalars: list[float]) -> CpuRun:
        """The scheduler's runs are serialized and share one arena, unless a signal handler nests them."""
        if _shared_arena.owner() is not None:
            return self.start_private(leaves, scalars)
        run = CpuRun(self, leaves, scalars, self._bound, _shared_arena.reserve_block(self.arena_bytes))
        _shared_arena.owner = weakref.ref(run)
        return run

    def start_private(self, leaves: list[Storage], scalars: list[float]) -> CpuRun:
        """Starts a run with its own arena and its own copy of the command buffer."""
        return CpuRun(self, leaves, scalars, self.commands.copy(), Block(self.arena_bytes))


def _get_value_index(buffer: Buffer) -> int:
    assert buffer.slot is not None
    return buffer.slot - _FIRST_VALUE


class _SharedArena:
    def __init__(self) -> None:
        self._block = Block(0)
        self.owner: Callable[[], CpuRun | None] = lambda: None

    def reserve_block(self, nbytes: int) -> Block:
        if nbytes > self._block.nbytes:
            self._block = Block(0)  # freed first, to limit peak memory
            self._block = Block(nbytes)
        return self._block


_shared_arena = _SharedArena()


class _Prepacker:
    """Computes a prepacked weight when the leaf's storage has no cached copy."""

    def __init__(self, weight: PrepackedWeight) -> None:
        self.leaf, self._result = _get_value_index(weight.leaf), _get_value_index(weight.result.buffer)
        self._key, self._layout, self._steps = weight.key, _get_byte_layout(weight.result.buffer), weight.steps
        for step in self._steps:
            step.origin = None
        self._arena_bytes = assign_arena_offsets([list(step.iter_buffers()) for step in self._steps], ARENA)

    def get_or_pack(self, leaf: Storage) -> Storage:
        if leaf.prepacked is None:
            leaf.prepacked = {}
        value: Storage | None = leaf.prepacked.get(self._key)
        if value is None:
            value, arena = _allocate_storage(self._layout), Block(self._arena_bytes)
            addresses = [0] * (self._result + 1)
            addresses[self.leaf], addresses[self._result] = leaf.address, value.address
            commands = CommandBuffer(self._steps, _FIRST_VALUE + len(addresses)).copy()
            commands.bind_addresses([arena.address, 0, *addresses])
            commands.run_until(len(self._steps))
            leaf.prepacked[self._key] = value
        return value


class CpuRun:
    def __init__(
        self, plan: CpuPlan, leaves: list[Storage], scalars: list[float], commands: BoundCommands, arena: Block
    ) -> None:
        self._plan, self._commands, self._arena, self._exact_scalars = plan, commands, arena, scalars
        self._scalars = array("f", scalars) + plan.constants
        for index, slot in plan.integer_slots.items():
            struct.pack_into("q", self._scalars, 4 * slot, as_array(scalars[index], np.dtype(np.int64)).item())
        if plan.constant_caches:
            leaves += [cache.get_or_compute(leaves) for cache in plan.constant_caches]
        self._prepacked = [prepacker.get_or_pack(leaves[prepacker.leaf]) for prepacker in plan.prepackers]
        self.donates = bool(plan.donors)
        if self.donates:
            commands.run_until(0)  # allocates the threads' scratch before any input is overwritten
        self._bound = False
        allocated: list[Any] = [
            None if index in plan.donors else Storage(layout, pool.allocate(layout.nbytes))
            for index, layout in enumerate(plan.results, len(leaves))
        ]
        self._values = leaves  # the caller's list, so that no additional reference prevents donation
        self._values += allocated

    def _bind(self) -> None:
        values, first_result = self._values, len(self._values) - len(self._plan.results)
        for index, donors in self._plan.donors.items():
            if values[index] is None:
                layout = self._plan.results[index - first_result]
                free = [i for i in donors if values[i].owner is None and not count_external_references(values, i)]
                values[index] = values[free[0]].donate(layout) if free else _allocate_storage(layout)
        addresses = [self._arena.address, self._scalars.buffer_info()[0]]
        addresses += [value.address for value in values + self._prepacked]
        self._commands.bind_addresses(addresses, self._has_denormal_scalar())
        self._bound = True

    def _has_denormal_scalar(self) -> bool:
        """Denormals are slow and therefore flushed, unless the program asks for one, as with an epsilon of 1e-40."""
        stored = [ctypes.c_float.from_address(self._values[index].address).value for index in self._plan.scalar_leaves]
        scalars = chain(self._exact_scalars, self._plan.scalar_constants, stored)
        return any(map(_SMALLEST_NORMAL.__gt__, filter(None, map(abs, scalars))))

    def _to_array(self, argument: Any) -> Array:
        """Converts an argument of a fallback step: a View, or the index and dtype of a scalar."""
        if not isinstance(argument, View):
            return as_array(self._exact_scalars[argument[0]], argument[1])
        buffer, offset = argument.buffer, argument.offset * argument.dtype.itemsize
        if buffer.slot == ARENA:
            return argument.layout.view_memory(self._arena.memory, self._arena.start + buffer.offset + offset)
        if buffer.slot == _SCALARS:
            return argument.layout.view_memory(np.frombuffer(self._scalars, np.uint8), offset)
        value: Storage = self._values[_get_value_index(buffer)]
        return value.view(argument.layout, offset).array()

    def run_until(self, stop: int) -> None:
        """Call `get_outputs` first. `stop` must be the next of the command buffer's `stops`, or one step ahead."""
        commands = self._commands
        if commands.next_step < stop:
            fallback = self._plan.fallback_steps.get(stop - 1)
            if fallback is None:
                commands.run_until(stop)
                if (slot := self._plan.error_slot) is not None and self._scalars[slot]:
                    self._scalars[slot] = 0
                    raise _ComputedIndexError("An index that the model computed is out of bounds. Check its input.")
            else:
                result, *inputs = map(self._to_array, fallback.arguments)
                result[...] = fallback.function(inputs)
                commands.next_step = stop

    def get_outputs(self) -> Sequence[Storage]:
        """Returns the storages that the run will fill."""
        if not self._bound:
            self._bind()
        values, outputs = self._values, self._plan.outputs
        return [values[i] if layout is None else values[i].view(layout, offset) for i, layout, offset in outputs]

    def has_overwritten_inputs(self) -> bool:
        return self._bound and self._commands.next_step > self._plan.first_donating_step

    def finish(self) -> Sequence[Storage]:
        results = self.get_outputs()
        for stop in self._plan.commands.stops:
            self.run_until(stop)
        return results

    def rerun(self) -> None:
        """Runs from the start on the same memory, after the caller has overwritten the inputs."""
        self._commands.next_step = 0
        for stop in self._plan.commands.stops:
            self.run_until(stop)


class CpuExecutable:
    """The CPU's `Executable`. Each concurrent call has its own arena, which is bound once and then reused."""

    def __init__(self, program: Program, inputs: Sequence[Node], batch_factor: int = 1) -> None:
        self._plan = CpuPlan(program, lower(program, inputs, batch_factor=batch_factor))
        self._leaves = [leaf.value for leaf in program.leaves]
        self._scalars = [scalar.value for scalar in program.scalars]
        self._inputs = [(index, inputs.index(x)) for index, x in enumerate(program.leaves) if x in inputs]
        self._idle_runs: list[tuple[CpuRun, list[tuple[int, Array]], list[Array], Sequence[Storage]]] = []

    def _bind_run(self) -> tuple[CpuRun, list[tuple[int, Array]], list[Array], Sequence[Storage]]:
        """Returns a run, its input buffers with their argument indices, its output buffers, and their owners."""
        leaves, input_buffers = list(self._leaves), []
        for leaf_index, input_index in self._inputs:
            leaves[leaf_index] = _allocate_storage(leaves[leaf_index].layout)
            input_buffers.append((input_index, leaves[leaf_index].array()))
        inputs = list(leaves)  # a second reference, so that no input is donated
        run = self._plan.start_private(leaves, self._scalars)
        results = run.get_outputs()
        return run, input_buffers, [result.array() for result in results], [*inputs, *results]

    def release_buffers(self) -> None:
        self._idle_runs = []

    def run(self, *inputs: Array) -> list[Array]:
        try:
            bound = self._idle_runs.pop()
        except IndexError:
            bound = self._bind_run()
        run, input_buffers, output_buffers, _ = bound
        for index, buffer in input_buffers:
            buffer[...] = inputs[index]
        run.rerun()
        outputs = [buffer.copy() for buffer in output_buffers]
        self._idle_runs.append(bound)
        return outputs
