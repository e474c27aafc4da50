"""The output of lowering: calls of kernels or of NumPy, with arguments that have no addresses yet."""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from lamina.backends.cpu.compiler.ir_values import Floats, Ints
from lamina.backends.cpu.compiler.registry import NativeFunction
from lamina.backends.cpu.views import Buffer, View
from lamina.graph import Array, Node


class ArgumentBlock(list[Any]):
    """An argument that is passed as a pointer to these arguments."""


class PrefetchHint(ArgumentBlock):
    """A block whose buffers the step only prefetches, so they do not count as its operands."""


def bind_floats(source: View | Array | None) -> Floats:
    """Types `source` as a pointer in an argument record. The command buffer replaces it with its address."""
    return cast(Floats, source)


def bind_ints(source: View | Array | ArgumentBlock | None) -> Ints:
    """As `bind_floats`, for int64 data."""
    return cast(Ints, source)


class BatchPartition(NamedTuple):
    batch_size: int  # the size of the first axis
    micro_batch_size: int

    def scale_to_micro_batch(self, count: int) -> int:
        """`count` is proportional to the batch size."""
        return count // self.batch_size * self.micro_batch_size


class MicroBatching(NamedTuple):
    """Declares that each `task_count` consecutive tasks access one micro-batch of the buffers in `sample_strides`."""

    partition: BatchPartition
    task_count: int
    sample_strides: dict[Buffer, int]


@dataclass(eq=False)
class StepOrigin:
    """Labels the steps of one fusion group with its nodes."""

    anchor: Node | None
    nodes: list[Node]


@dataclass
class Step:
    """An argument is an int, None, a View, an ArgumentBlock, a constant array, native code or a CommandBuffer."""

    kernel: NativeFunction[...] | None
    arguments: list[Any]
    task_count: int = 1
    cycles: float = 0  # a rough estimate, on one core
    scratch_floats: int = 0
    fallback: Callable[..., Array] | None = None  # computes the first argument from the others, in NumPy
    # Outputs, and the inputs that they may alias because both are accessed in the same order.
    in_place: tuple[list[View], list[View]] | None = None
    micro_batching: MicroBatching | None = None
    origin: StepOrigin | None = field(default=None, repr=False)
    macs: int | None = None  # for the profiler, if fewer than the op's own count

    @functools.cached_property
    def _buffers(self) -> list[Buffer]:
        buffers, stack = [], list(self.arguments)
        while stack:
            if (kind := type(argument := stack.pop())) is View:
                buffers.append(argument.buffer)
            elif kind is ArgumentBlock:
                stack += argument
        return buffers

    def iter_buffers(self) -> Iterator[Buffer]:
        return iter(self._buffers)


class PrepackedWeight(NamedTuple):
    """A value computed from one leaf alone. It is cached with that leaf's storage and shared by all plans."""

    leaf: Buffer
    key: Hashable
    result: View
    steps: list[Step]
