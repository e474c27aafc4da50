"""Compiles a program to kernel calls: runs the graph passes and fusion, then lowers each fusion group."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from lamina.backends.cpu.lowering import convolution, depthwise_pooling, matmul, movement, pointwise, resampling
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.lowering.depth_first import lower_depth_first_region
from lamina.backends.cpu.lowering.indexing import find_indexing_emitter
from lamina.backends.cpu.lowering.loop_fusion import fuse_loops
from lamina.backends.cpu.lowering.quantized_layers import is_integer_faster, lower_integer_layer
from lamina.backends.cpu.passes import get_passes
from lamina.backends.cpu.passes.constant_folding import FoldedConstant, find_folded_leaves
from lamina.backends.cpu.passes.decompose import is_native
from lamina.backends.cpu.passes.depth_first import DEPTH_FIRST_REGION
from lamina.backends.cpu.passes.fusion import FusionGroup, FusionSupport, fuse_graph, fuse_producers
from lamina.backends.cpu.passes.quantized_layers import INTEGER_CONV, INTEGER_LINEAR
from lamina.backends.cpu.steps import PrepackedWeight, Step, StepOrigin
from lamina.backends.cpu.views import Buffer, View
from lamina.backends.reference import compute_op
from lamina.graph import Node, Program, RuleTable
from lamina.graph.rewrite import format_graph
from lamina.ops.convolution import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from lamina.ops.im2col import FOLD, UNFOLD
from lamina.ops.matmul import LINEAR, MATMUL
from lamina.ops.movement import CONCAT, SLICE_SCATTER
from lamina.ops.pooling import MAX_POOL, MAX_POOL_GRAD
from lamina.ops.random import UNIFORM
from lamina.ops.resampling import Resampling

_FULL_FUSION = FusionSupport((0,), epilogue=True, epilogue_reduction=True)


class _Lowering(NamedTuple):
    emit: Callable[[Builder, FusionGroup, Node], None]
    support: FusionSupport = FusionSupport()


def _lower_to_numpy(builder: Builder, group: FusionGroup, node: Node) -> None:
    """The fallback for dtypes other than float32, empty tensors, and ops without a kernel."""
    assert node.op is not None
    arguments = [builder.allocate(node), *map(builder.get_fallback_argument, node.inputs)]
    builder.add_step(Step(None, arguments, fallback=functools.partial(compute_op, node.op, node.attrs, node.dtype)))


_LOWERINGS = RuleTable[_Lowering]({
    CONV: _Lowering(convolution.lower_forward, _FULL_FUSION),
    CONV_INPUT_GRAD: _Lowering(convolution.lower_backward_data, _FULL_FUSION),
    CONV_WEIGHT_GRAD: _Lowering(convolution.lower_backward_weights, FusionSupport((0, 1))),
    LINEAR: _Lowering(matmul.lower_linear, _FULL_FUSION),
    INTEGER_CONV: _Lowering(lower_integer_layer, _FULL_FUSION),
    INTEGER_LINEAR: _Lowering(lower_integer_layer, _FULL_FUSION),
    MATMUL: _Lowering(matmul.lower_matmul, _FULL_FUSION._replace(prologue_inputs=())),
    MAX_POOL: _Lowering(depthwise_pooling.lower_max_pool, _FULL_FUSION),
    MAX_POOL_GRAD: _Lowering(depthwise_pooling.lower_max_pool_backward, _FULL_FUSION._replace(prologue_inputs=(0, 1))),
    Resampling: _Lowering(resampling.lower_resample, _FULL_FUSION),
    CONCAT: _Lowering(movement.lower_concat),
    SLICE_SCATTER: _Lowering(movement.lower_slice_scatter),
    UNFOLD: _Lowering(movement.lower_unfold),
    FOLD: _Lowering(movement.lower_fold),
})  # fmt: skip


def _select_lowering(node: Node) -> _Lowering:
    if node.op is DEPTH_FIRST_REGION:
        return _Lowering(lambda builder, _, node: lower_depth_first_region(builder, node, _lower_graph))
    if node.op is UNIFORM and node.size:
        return _Lowering(lambda *_: None)  # generated later, in the layout that its first reader requests
    if emit := find_indexing_emitter(node):
        return _Lowering(emit)
    lowering = (node.op and is_native(node) and _LOWERINGS.find_rule(node.op)) or _Lowering(_lower_to_numpy)
    if convolution.splits_channels(node) or (node.op is MATMUL and len(node.shape) > 2):
        return lowering._replace(support=lowering.support._replace(epilogue_reduction=False))
    return lowering


class Lowered(NamedTuple):
    steps: list[Step]
    outputs: list[View]
    leaves: list[Buffer]  # the program's leaves, then those of `folded`
    scalars: Buffer  # the program's scalars, then `constants`, as float32
    constants: list[float]
    integer_slots: dict[int, int]  # as in `Builder`
    error_slot: int | None
    prepacked: list[PrepackedWeight]
    folded: list[FoldedConstant]


def _lower_graph(builder: Builder, outputs: Sequence[Node]) -> None:
    groups, materialized = fuse_graph(outputs, lambda node: _select_lowering(node).support)
    groups = fuse_producers(groups, outputs, materialized, convolution.can_fuse_producer)
    builder.materialized |= materialized
    for group in groups:
        builder.origin = StepOrigin(group.anchor, group.nodes + (group.producer.nodes if group.producer else []))
        if group.anchor is None:
            pointwise.lower_standalone_group(builder, group)
        else:
            builder.batch_partition = None
            _select_lowering(group.anchor).emit(builder, group, group.anchor)


def lower(
    program: Program, inputs: Collection[Node] = (), allow_nesting: bool = True, batch_factor: int = 1
) -> Lowered:
    """`inputs` are leaves whose memory changes between runs, so they are never prepacked or folded.

    Without `allow_nesting` every kernel call covers the whole batch in a separate step, which can be timed.
    """
    outputs = program.outputs
    for run_pass in get_passes(
        program, inputs, functools.partial(is_integer_faster, batch_factor=batch_factor)
    ).values():
        outputs = run_pass(outputs)
    folded, program = find_folded_leaves(outputs), copy.copy(program)
    program.leaves = program.leaves + folded
    builder = Builder(program, inputs, allow_nesting, batch_factor)
    _lower_graph(builder, outputs)
    builder.origin = None
    views = [builder.get_output_view(node) for node in outputs]
    prepacked = list(builder.prepacked.values())
    shared = {builder.scalars, *builder.leaves, *[weight.result.buffer for weight in prepacked]}
    steps = builder.steps
    if any(step.micro_batching for step in steps):
        steps = list(fuse_loops(steps, shared))
    numbers = builder.scalars, builder.constants, builder.integer_slots, builder.error_slot
    return Lowered(steps, views, builder.leaves, *numbers, prepacked, [x.value for x in folded])


def format_passes(program: Program) -> str:
    """Formats `program` as recorded and after each pass, then its kernel calls with their fused ops."""
    outputs = program.outputs
    sections = {"recorded": (previous := format_graph(outputs))}
    for name, run_pass in get_passes(program, (), is_integer_faster).items():
        outputs = run_pass(outputs)
        text = format_graph(outputs)
        sections[f"after {name}"], previous = "unchanged" if text == previous else text, text
    calls = [(x.kernel.name if x.kernel else "numpy", x.origin.nodes if x.origin else []) for x in lower(program).steps]
    sections["after fusion and lowering"] = "\n".join(f"{name} {[x.op for x in nodes]}" for name, nodes in calls)
    return "\n\n".join(f"# {title}\n{text}" for title, text in sections.items())
