"""Partitions a graph into fusion groups, and decides which values are materialized.

An elementwise node or a reduction joins the group that produces its input, as that kernel's epilogue. One that cannot
is inlined into the prologues of the kernels that read it, if that is cheaper than materializing it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lamina.backends.cpu.compiler.vector_math import EXPENSIVE_FUNCTIONS
from lamina.backends.cpu.passes.decompose import FLOAT32, is_native
from lamina.graph import SCALAR, Node, OpKind, topological_sort
from lamina.ops.elementwise import Elementwise
from lamina.ops.formula import Expr
from lamina.ops.movement import EXPAND
from lamina.ops.normalization import get_batch_norm_axes

_MAX_FUSED_OPS = 16  # keeps fused expressions quick to compile and within the registers
_MAX_DUPLICATED_OPS = 4
_MAX_EXTRA_READS = 4
_MAX_HOISTED_SIZE = 1 << 13  # elements of a group that may be scheduled earlier to enable a fusion
_MAX_HOIST_DEPTH = 8


class FusionSupport(NamedTuple):
    """The fusions that a kernel accepts."""

    prologue_inputs: tuple[int, ...] = ()  # the inputs that it loads through a fused expression
    epilogue: bool = False
    epilogue_reduction: bool = False  # the epilogue can also reduce each channel


type _GetSupport = Callable[[Node], FusionSupport]


@dataclass(eq=False)
class FusionGroup:
    """One pass over memory: an optional kernel op, the elementwise nodes on its output, and an optional reduction."""

    position: float  # in the schedule; fractional after hoisting
    anchor: Node | None
    support: FusionSupport
    fused_nodes: list[Node] = field(default_factory=list)
    reduction: Node | None = None
    dependencies: set[FusionGroup] = field(default_factory=set)
    has_consumer: bool = False  # a later group or a view
    producer: FusionGroup | None = None  # a group that this kernel runs in its prologue

    @property
    def nodes(self) -> list[Node]:
        return [node for node in (self.anchor, *self.fused_nodes, self.reduction) if node is not None]


def is_view(node: Node) -> bool:
    if node.kind is not OpKind.VIEW or not node.size:
        return False
    return node.dtype == FLOAT32 or node.inputs[0].op is not SCALAR


def is_elementwise(node: Node) -> bool:
    return node.kind is OpKind.ELEMENTWISE and is_native(node)


def _is_expensive(expr: Expr) -> bool:
    return expr.function in EXPENSIVE_FUNCTIONS or any(map(_is_expensive, expr.arguments))


class _Grouping:
    def __init__(self, get_support: _GetSupport) -> None:
        self.groups: list[FusionGroup] = []
        self.group_of: dict[Node, FusionGroup] = {}  # the group after which a node's value exists
        self.in_registers: set[Node] = set()  # values that pass through their group's registers
        self._get_support = get_support

    def add_node(self, node: Node) -> None:
        if is_view(node):
            if node.inputs[0] in self.group_of:
                self.group_of[node] = self.group_of[node.inputs[0]]
                self.group_of[node].has_consumer = True
            return
        if is_elementwise(node):
            group = self._find_fusion_target(node, [x for x in node.inputs if x.shape == node.shape])
            group.fused_nodes.append(node)
            self.in_registers.add(node)
        elif node.kind is OpKind.REDUCTION and is_native(node):
            group = self._find_fusion_target(node, [x for x in node.inputs[:1] if x not in node.inputs[1:]])
            group.reduction = node
        else:
            group = self._create_group(node, self._get_support(node))
            if group.support.epilogue:
                self.in_registers.add(node)
        for x in node.inputs:
            if (other := self.group_of.get(x, group)) is not group:
                if node in group.fused_nodes and x.shape == node.shape and self._can_merge(group, other):
                    self._merge_group(group, other)
                else:
                    group.dependencies.add(other)
                    other.has_consumer = True
        self.group_of[node] = group

    @staticmethod
    def _can_merge(group: FusionGroup, other: FusionGroup) -> bool:
        """An elementwise group with no other consumer can be delayed into `group`, as Adam's two moments are."""
        is_movable = not (other.anchor or other.reduction or other.has_consumer)
        return is_movable and len(group.fused_nodes) + len(other.fused_nodes) <= _MAX_FUSED_OPS

    def _merge_group(self, group: FusionGroup, other: FusionGroup) -> None:
        self.group_of.update(dict.fromkeys(other.fused_nodes, group))
        group.fused_nodes[:0], other.fused_nodes = other.fused_nodes, []
        group.dependencies |= other.dependencies

    def _create_group(self, anchor: Node | None, support: FusionSupport) -> FusionGroup:
        self.groups.append(FusionGroup(len(self.groups), anchor, support))
        return self.groups[-1]

    def _find_fusion_target(self, node: Node, streamed: Sequence[Node]) -> FusionGroup:
        """Returns the latest group that produces one of `streamed` if `node` can join it, or else a new group."""
        producers = {x: self.group_of[x] for x in streamed if x in self.in_registers}
        group = max(producers.values(), key=lambda group: group.position, default=None)
        if group and self._has_room(group, node):
            others = [self.group_of[x] for x in node.inputs if x in self.group_of and producers.get(x) is not group]
            if all(self._try_schedule_before(other, group.position) for other in others):
                return group
        return self._create_group(None, FusionSupport(epilogue=True, epilogue_reduction=True))

    @staticmethod
    def _has_room(group: FusionGroup, node: Node) -> bool:
        if node.kind is not OpKind.REDUCTION:
            return len(group.fused_nodes) < _MAX_FUSED_OPS
        if group.reduction or not group.support.epilogue_reduction:
            return False
        return group.anchor is None or node.attrs == get_batch_norm_axes(group.anchor.shape)

    def _try_schedule_before(self, group: FusionGroup, position: float, depth: int = 0) -> bool:
        """Whether `group` precedes `position`, after hoisting small groups such as BatchNorm's scale."""
        if group.position <= position:
            return group.position < position
        is_small = not (group.anchor or group.reduction) and group.fused_nodes[0].size <= _MAX_HOISTED_SIZE
        if depth == _MAX_HOIST_DEPTH or not is_small:
            return False
        if not all(self._try_schedule_before(dependency, position, depth + 1) for dependency in group.dependencies):
            return False
        latest = max((dependency.position for dependency in group.dependencies), default=position - 1)
        earlier = (max(latest, position - 1) + position) / 2
        if latest < earlier < position:
            group.position = earlier
        return group.position < position


class _InlineCost(NamedTuple):
    """The cost of recomputing a node that is not materialized."""

    reads: frozenset[Node]  # the full-size values
    op_count: int
    is_expensive: bool


def _select_materialized(nodes: list[Node], outputs: Sequence[Node], grouping: _Grouping) -> set[Node]:
    readers: dict[Node, set[FusionGroup]] = defaultdict(set)
    materialized = set(outputs)
    for node in nodes:
        if is_view(node):
            materialized.update(node.inputs)
            continue
        group = grouping.group_of[node]
        for index, x in enumerate(node.inputs):
            if node is group.anchor:
                is_fusible = index in group.support.prologue_inputs
            else:
                is_fusible = index == 0 if node is group.reduction else x.shape == node.shape
            if not is_fusible:
                materialized.add(x)
            elif grouping.group_of.get(x) is not group:
                readers[x].add(group)

    inlined: dict[Node, _InlineCost] = {}
    for node in nodes:
        if node in materialized:
            continue
        if node not in grouping.in_registers or (grouping.group_of[node].anchor and readers[node]):
            materialized.add(node)
        elif grouping.group_of[node].anchor is None:
            assert isinstance(node.op, Elementwise)
            full_size = {x for x in node.inputs if x.shape == node.shape and x.op is not EXPAND}
            parts = [inlined.get(x) or _InlineCost(frozenset([x]), 0, False) for x in full_size]
            cost = _InlineCost(
                frozenset().union(*[part.reads for part in parts]),
                1 + sum(part.op_count for part in parts),
                _is_expensive(node.op.expr) or any(part.is_expensive for part in parts),
            )
            if not readers[node] or _should_inline(cost, grouping.group_of[node], len(readers[node])):
                inlined[node] = cost
            else:
                materialized.add(node)
    return materialized


def _should_inline(cost: _InlineCost, group: FusionGroup, reader_count: int) -> bool:
    if reader_count == 1 and group.reduction is None:
        return cost.op_count <= _MAX_FUSED_OPS
    # Materializing costs a write (the traffic of two reads) and one read per reader. In a tie, inlining saves memory.
    extra_reads = (len(cost.reads) - 1) * reader_count
    return not cost.is_expensive and cost.op_count <= _MAX_DUPLICATED_OPS and extra_reads <= _MAX_EXTRA_READS


def fuse_graph(outputs: Sequence[Node], get_support: _GetSupport) -> tuple[list[FusionGroup], set[Node]]:
    """Returns the groups in execution order, and the nodes that are materialized."""
    nodes = topological_sort(outputs)
    grouping = _Grouping(get_support)
    for node in nodes:
        grouping.add_node(node)
    materialized = _select_materialized(nodes, outputs, grouping)
    groups = [group for group in grouping.groups if group.anchor or not materialized.isdisjoint(group.nodes)]
    return sorted(groups, key=lambda group: group.position), materialized


def fuse_producers(
    groups: list[FusionGroup], outputs: Sequence[Node], materialized: set[Node], can_fuse: Callable[[Node, Node], bool]
) -> list[FusionGroup]:
    """Moves a group into the kernel that is the only reader of its only result, if `can_fuse` accepts their anchors."""
    read_counts = Counter([*outputs, *[x for node in topological_sort(outputs) for x in node.inputs]])
    group_of = {node: group for group in groups for node in group.nodes}
    for group in groups:
        x = group.anchor.inputs[0] if group.anchor and group.anchor.inputs else None
        producer = group_of.get(x) if x and read_counts[x] == 1 else None
        if not (group.anchor and producer and producer.anchor) or materialized.intersection(producer.nodes) != {x}:
            continue
        source = producer.anchor.inputs[0]
        is_in_memory = source in materialized or not is_elementwise(source)
        anchors = producer.anchor, group.anchor
        if is_in_memory and not producer.reduction and all(map(is_native, anchors)) and can_fuse(*anchors):
            group.producer = producer
    producers = {group.producer for group in groups}
    return [group for group in groups if group not in producers]
