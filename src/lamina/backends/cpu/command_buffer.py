"""Serializes steps into the command buffer that the native executor reads."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lamina.backends.cpu.compiler.elementwise_jit import CompiledExpr
from lamina.backends.cpu.compiler.registry import NativeFunction
from lamina.backends.cpu.compiler.targets import FLUSH_DENORMALS, KEEP_DENORMALS
from lamina.backends.cpu.isa import LANES
from lamina.backends.cpu.kernel_cache import get_function_address
from lamina.backends.cpu.kernels import executor
from lamina.backends.cpu.steps import ArgumentBlock, Step
from lamina.backends.cpu.thread_pool import run_steps
from lamina.backends.cpu.views import Buffer, View

_MIN_PARALLEL_CYCLES = 8_000  # a shorter step finishes before another core can join
# Prefetching only slows a plan that fits in cache. AVX-512 outruns even the last-level cache.
_MIN_PREFETCH_BYTES = (2 if LANES == 16 else 16) << 20
SEGMENT_CYCLES = 5e8  # control returns to Python this often, to handle Ctrl-C


class CommandBuffer:
    """A template, of which each concurrent run binds a copy. `slots` overrides the slots assigned to buffers."""

    def __init__(self, steps: Sequence[Step], slot_count: int, slots: Mapping[Buffer, int] | None = None) -> None:
        self._slot_overrides = slots or {}
        self._words = [0] * (executor.STEPS + executor.STEP_WORDS * len(steps))
        self._relocations: list[int] = []
        self._constants: list[Any] = []
        self.scratch_floats = max((step.scratch_floats for step in steps), default=0)
        self.is_parallel = False
        self.stops: list[int] = []  # the step indices at which control returns to Python
        sizes = {self._locate_buffer(buffer): buffer.nbytes for step in steps for buffer in step.iter_buffers()}
        cycles, uses_prefetch = 0.0, sum(sizes.values()) > _MIN_PREFETCH_BYTES
        for index, step in enumerate(steps):
            cycles += step.cycles
            if step.kernel is None or cycles > SEGMENT_CYCLES:
                self.stops += [index, index + 1] if step.kernel is None else [index + 1]
                cycles = 0
            if step.kernel is not None:
                start = executor.STEPS + executor.STEP_WORDS * index
                is_parallel = step.task_count > 1 and step.cycles > _MIN_PARALLEL_CYCLES
                words = get_function_address(step.kernel), 0, step.task_count, is_parallel, uses_prefetch
                self._words[start : start + executor.STEP_WORDS] = words
                self._write_argument(start + executor.ARGUMENTS, ArgumentBlock(step.arguments))
                self.is_parallel |= is_parallel
        self.stops = sorted({*self.stops, len(steps)} - {0})
        self._slots = slice(len(self._words), len(self._words) + slot_count)
        self._words[executor.BUFFER_SLOTS], self._words[executor.RELOCATIONS] = self._slots.start, self._slots.stop
        self._words[executor.RELOCATION_COUNT] = self._relocation_count = len(self._relocations) // 3
        self._template = array("q", [*self._words, *[0] * slot_count, *self._relocations])
        self.word_count = len(self._template)
        del self._words, self._relocations, self._slot_overrides

    @property
    def address(self) -> int:
        return self._template.buffer_info()[0]

    def _locate_buffer(self, buffer: Buffer) -> tuple[int, int]:
        if buffer in self._slot_overrides:
            return self._slot_overrides[buffer], 0
        assert buffer.slot is not None
        return buffer.slot, buffer.offset

    def _write_argument(self, word_index: int, argument: Any) -> None:
        if isinstance(argument, View):
            slot, offset = self._locate_buffer(argument.buffer)
            self._relocations += word_index, slot, offset + argument.offset * argument.dtype.itemsize
        elif isinstance(argument, ArgumentBlock):
            start = len(self._words)
            self._relocations += word_index, executor.COMMANDS, 8 * start
            self._words += [entry if type(entry) is int else 0 for entry in argument]
            for index, entry in enumerate(argument):
                if type(entry) is not int:
                    self._write_argument(start + index, entry)
        elif isinstance(argument, NativeFunction):
            self._words[word_index] = get_function_address(argument)
        elif isinstance(argument, np.ndarray | CompiledExpr | CommandBuffer):
            self._constants.append(argument)
            self._words[word_index] = argument.ctypes.data if isinstance(argument, np.ndarray) else argument.address
        else:
            self._words[word_index] = int(argument or 0)

    def copy(self) -> BoundCommands:
        return BoundCommands(self, self._template[:])


class BoundCommands:
    def __init__(self, template: CommandBuffer, words: array[int]) -> None:
        self._template, self._words = template, words
        self._address = words.buffer_info()[0]

    def bind_addresses(self, addresses: list[int], keep_denormals: bool = False) -> None:
        """Sets the buffer slots from `executor.ARENA` on, and rewinds to the first step."""
        self._words[self._template._slots] = array("q", [self._address, *addresses])
        self._words[executor.RELOCATION_COUNT] = self._template._relocation_count
        self._words[executor.FLOAT_MODE] = KEEP_DENORMALS if keep_denormals else FLUSH_DENORMALS
        self.next_step = 0

    @property
    def next_step(self) -> int:
        return self._words[executor.NEXT_STEP]

    @next_step.setter
    def next_step(self, index: int) -> None:
        self._words[executor.NEXT_STEP] = index

    def run_until(self, stop: int) -> None:
        run_steps(self._address, stop, self._template.scratch_floats, self._template.is_parallel)
