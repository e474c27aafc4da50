"""Lowers a depth-first region to a nested command buffer, which each task runs on one micro-batch, in scratch."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from lamina.backends.cpu.command_buffer import SEGMENT_CYCLES, CommandBuffer
from lamina.backends.cpu.compiler.ir_values import Ints
from lamina.backends.cpu.isa import CACHE_LINE_FLOATS
from lamina.backends.cpu.kernels.executor import ARENA, MicroBatchArgs, run_micro_batch
from lamina.backends.cpu.kernels.simd import ceil_div
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.lowering.partition import is_balanced
from lamina.backends.cpu.memory_planner import ScratchAllocator, assign_arena_offsets
from lamina.backends.cpu.steps import ArgumentBlock, bind_ints
from lamina.backends.cpu.views import Buffer, View
from lamina.backends.storage import OVERREAD_BYTES
from lamina.cpu_count import get_num_threads
from lamina.graph import Node

_MIN_MICRO_BATCHES_PER_THREAD = 4


def _select_micro_batch_size(node: Node) -> int:
    """Returns the batch size if micro-batches would leave threads idle."""
    batch = node.shape[0]
    sizes = [size for size in node.attrs.get_micro_batch_sizes() if batch % size == 0 and is_balanced(batch // size)]
    return next((size for size in sizes if batch // size >= _MIN_MICRO_BATCHES_PER_THREAD * get_num_threads()), batch)


def _get_byte_stride(view: View, micro_batch_size: int) -> int:
    return micro_batch_size * view.strides[0] * view.dtype.itemsize


def _add_nested_steps(builder: Builder, nested: Builder, external: dict[Buffer, tuple[View, int]]) -> None:
    """`external` maps each buffer outside scratch to its start and its stride in bytes per micro-batch."""
    steps, count, scratch = nested.steps, nested.micro_batch_count, ScratchAllocator()
    uses = [[buffer for buffer in step.iter_buffers() if buffer not in external] for step in steps]
    arena_floats = (assign_arena_offsets(uses, ARENA) + OVERREAD_BYTES) // 4
    slots = {buffer: slot for slot, buffer in enumerate(external, ARENA + 1)}
    commands = CommandBuffer(steps, ARENA + 1 + len(external), slots)
    cycles, (starts, strides) = sum(step.cycles for step in steps), zip(*external.values(), strict=True)
    scratch.reserve(commands.scratch_floats + CACHE_LINE_FLOATS)  # for the nested kernels
    args = MicroBatchArgs(
        cast(Ints, commands), word_count=commands.word_count, step_count=len(steps), buffer_count=len(external),
        buffer_starts=bind_ints(ArgumentBlock(starts)), buffer_strides=bind_ints(np.array(strides, np.int64)),
        arena_offset=scratch.reserve(arena_floats), commands_offset=scratch.reserve(2 * commands.word_count),
    )  # fmt: skip
    per_step = get_num_threads() * max(_MIN_MICRO_BATCHES_PER_THREAD, ceil_div(int(SEGMENT_CYCLES), int(cycles) + 1))
    for first in range(0, count, per_step):
        task_count = min(per_step, count - first)
        builder.call_kernel(run_micro_batch, task_count, task_count * cycles, scratch.size, args, first)


def lower_depth_first_region(builder: Builder, node: Node, lower: Callable[[Builder, Sequence[Node]], None]) -> None:
    batch, views = node.shape[0], [builder.get_view(x) for x in node.inputs]
    size = _select_micro_batch_size(node) if builder.allow_nesting else batch
    leaves, result = node.attrs.copy_for_micro_batch(size)
    if size == batch:
        for leaf, view in zip(leaves, views, strict=True):
            builder.bind_view(leaf, view)
        lower(builder, [result])
        builder.bind_view(node, builder.get_view(result))
        return

    batched: dict[Buffer, tuple[View, int]] = {}
    nested = builder.make_nested(batch // size)
    for leaf, view, (_, is_batched) in zip(leaves, views, node.attrs.entries, strict=True):
        local = view._replace(buffer=Buffer(view.buffer.nbytes), offset=0, shape=leaf.shape) if is_batched else view
        if is_batched:
            batched[local.buffer] = view, _get_byte_stride(view, size)
        nested.bind_view(leaf, local)
    step_count = len(builder.steps)
    lower(nested, [result])
    order = (0, *[axis for axis in nested.get_view(result).order if axis])
    output = builder.allocate(node, order)
    batched[nested.make_dense(nested.get_view(result), order).buffer] = output, _get_byte_stride(output, size)

    shared = {builder.scalars, *[view.buffer for view in views], *[x.result.buffer for x in builder.prepacked.values()]}
    shared.update(*[step.iter_buffers() for step in builder.steps[step_count:]])
    used = dict.fromkeys(buffer for step in nested.steps for buffer in step.iter_buffers() if buffer in shared)
    _add_nested_steps(builder, nested, {buffer: (View(buffer, 0, (), (), node.dtype), 0) for buffer in used} | batched)
