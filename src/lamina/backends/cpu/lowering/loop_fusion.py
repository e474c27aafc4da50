"""Fuses consecutive steps that treat samples independently, as in softmax and layer norm, to keep samples in cache.

The first axis is split into micro-batches, and one task runs one micro-batch through every stage.
"""

import math
from collections.abc import Iterable, Iterator

from lamina.backends.cpu.isa import CACHE_FLOATS
from lamina.backends.cpu.kernels.executor import run_fused_loop
from lamina.backends.cpu.kernels.simd import ceil_div
from lamina.backends.cpu.steps import ArgumentBlock, BatchPartition, MicroBatching, Step, StepOrigin
from lamina.backends.cpu.views import Buffer, View
from lamina.graph import Shape

_MIN_MICRO_BATCH_FLOATS, _MICRO_BATCH_FLOATS, _MAX_SAMPLE_FLOATS = 2048, CACHE_FLOATS // 8, 2 * CACHE_FLOATS
_MIN_MICRO_BATCHES = 16  # fewer would leave threads idle
_MAX_STAGES = 32  # all their values are live at once


def partition_batch(shape: Shape) -> BatchPartition | None:
    size = math.prod(shape)
    float_count = max(_MIN_MICRO_BATCH_FLOATS, min(_MICRO_BATCH_FLOATS, size // _MIN_MICRO_BATCHES))
    partition = BatchPartition(shape[0], max(1, float_count * shape[0] // size))
    return partition if ceil_div(*partition) >= _MIN_MICRO_BATCHES and size <= shape[0] * _MAX_SAMPLE_FLOATS else None


def _get_sample_stride(view: View) -> int:
    """Returns the first axis's stride if the samples occupy disjoint ranges of the buffer, else 0."""
    stride, inner = view.strides[0], list(zip(view.shape[1:], view.strides[1:], strict=True))
    if stride <= 0 or any(step < 0 for _, step in inner):
        return 0
    last = view.offset % (view.shape[0] * stride) + sum((size - 1) * step for size, step in inner)
    return stride if last < stride else 0


def describe_micro_batching(partition: BatchPartition, task_count: int, views: Iterable[View]) -> MicroBatching:
    """The first axis of `views` is the batch. Any task may access any element of a buffer that is omitted."""
    strides: dict[Buffer, int] = {}
    for view in views:
        stride = _get_sample_stride(view)
        strides[view.buffer] = stride if strides.get(view.buffer, stride) == stride else 0
    return MicroBatching(partition, task_count, {buffer: stride for buffer, stride in strides.items() if stride})


class _FusedLoop:
    """The stages that run per micro-batch, and the steps that are deferred until all micro-batches have finished."""

    def __init__(self, partition: BatchPartition) -> None:
        self._partition = partition
        self._stages: list[tuple[Step, int]] = []  # with their tasks per micro-batch
        self._deferred: list[Step] = []
        self._written: dict[Buffer, int] = {}  # with their sample stride, or 0
        self._deferred_buffers: set[Buffer] = set()

    def try_add_stage(self, step: Step, batching: MicroBatching, accessed: set[Buffer], written: set[Buffer]) -> bool:
        strides, is_full = batching.sample_strides, len(self._stages) == _MAX_STAGES
        is_aligned = all(strides.get(buffer) == self._written[buffer] for buffer in accessed & self._written.keys())
        if not is_aligned or accessed & self._deferred_buffers or batching.partition != self._partition or is_full:
            return False
        self._stages.append((step, batching.task_count))
        self._written |= {buffer: strides.get(buffer, 0) for buffer in written}
        return True

    def try_defer(self, step: Step, accessed: set[Buffer]) -> bool:
        """Returns False if `step` can run before the loop."""
        if accessed.isdisjoint(self._written) and accessed.isdisjoint(self._deferred_buffers):
            return False
        self._deferred.append(step)
        self._deferred_buffers |= accessed - self._written.keys()
        return True

    def build_steps(self) -> list[Step]:
        steps = [step for step, _ in self._stages]
        if len(steps) > 1:
            stages = [(step.kernel, ArgumentBlock(step.arguments), step.task_count, n) for step, n in self._stages]
            arguments = [ArgumentBlock(word for stage in stages for word in stage), len(stages)]
            cycles, scratch = sum(step.cycles for step in steps), max(step.scratch_floats for step in steps)
            nodes = list(dict.fromkeys(node for step in steps if step.origin for node in step.origin.nodes))
            task_count = ceil_div(*self._partition)
            steps = [Step(run_fused_loop, arguments, task_count, cycles, scratch, origin=StepOrigin(None, nodes))]
        return steps + self._deferred


def fuse_loops(steps: list[Step], inputs: set[Buffer]) -> Iterator[Step]:
    """The first step to access a buffer is taken to write it, unless the buffer is among `inputs`."""
    seen: set[Buffer] = set()
    loop: _FusedLoop | None = None
    for step in steps:
        accessed, batching = set(step.iter_buffers()) - inputs, step.micro_batching
        written = accessed - seen
        seen |= written
        if loop and batching and loop.try_add_stage(step, batching, accessed, written):
            continue
        if loop and (batching or (step.origin and step.origin.anchor)):
            yield from loop.build_steps()
            loop = None
        if batching:
            loop = _FusedLoop(batching.partition)
            loop.try_add_stage(step, batching, accessed, written)
        elif not (loop and loop.try_defer(step, accessed)):
            yield step
    yield from loop.build_steps() if loop else ()
