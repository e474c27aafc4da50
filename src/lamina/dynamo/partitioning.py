"""Divides a graph into partitions that lamina runs, and ops that PyTorch runs.

A partition is a pure function of its inputs, apart from running statistics. Aliasing and mutation that are visible
outside it are left to PyTorch. So are all random ops, which keep their order.
"""

import operator
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch import fx

from lamina.dynamo.explanation import Fallback
from lamina.dynamo.memory import is_dense
from lamina.dynamo.normalization import make_template, sample_dropout_mask
from lamina.dynamo.op_table import (
    COMPUTE_INTENSIVE_OPS,
    find_mutated_argument,
    find_unsupported_reason,
    find_updated_statistics,
    is_view,
)
from lamina.dynamo.specialization import get_metadata, get_op_name, get_storage_ids, is_tuple

_RANDOM_OPS = {"bernoulli", "normal", "rand", "rand_like", "randn", "randn_like", "sample_dropout_mask", "uniform"}
_HOISTABLE_MODULES = ("torch", "torch._C._nn", "torch.functional", "torch.nn.functional", "_operator")
_GRADIENT_OBSERVERS = ("grad", "register_hook", "retain_grad")
_FRAME_PATTERN = re.compile(r'File "(.*)", line (\d+)')


@dataclass(eq=False)
class Partition:
    nodes: dict[fx.Node, None] = field(default_factory=dict)  # in execution order
    inputs: dict[fx.Node, None] = field(default_factory=dict)
    outputs: list[fx.Node] = field(default_factory=list)  # each owns its memory
    output_views: list[fx.Node] = field(default_factory=list)  # PyTorch derives them from inputs and outputs
    accessed_ids: set[int] = field(default_factory=set)  # of the storages that it reads or writes
    allocated_ids: set[int] = field(default_factory=set)
    owners: set[fx.Node] = field(default_factory=set)  # new tensors, and mutated views, whose bases are no longer used

    def add_node(self, node: fx.Node) -> None:
        self.inputs |= {source: None for source in node.all_input_nodes if source not in self.nodes}
        self.nodes[node] = None
        self.accessed_ids |= get_storage_ids(node, *node.all_input_nodes)
        if target := find_mutated_argument(node):
            self.owners.add(target)
        elif not is_view(node):
            self.owners.add(node)
            self.allocated_ids |= get_storage_ids(node)

    def collect_outputs(self) -> None:
        escaping = {node for node in self.nodes if any(user not in self.nodes for user in node.users)}
        for node in reversed(self.nodes):
            if node in escaping and node not in self.owners:
                escaping.update(node.all_input_nodes)
        self.outputs = [node for node in self.nodes if node in escaping and node in self.owners]
        self.output_views = [node for node in self.nodes if node in escaping and node not in self.owners]


def describe_fallback(node: fx.Node, reason: str) -> Fallback:
    frames = _FRAME_PATTERN.findall(node.meta.get("stack_trace") or "")
    return Fallback(get_op_name(node), reason, ":".join(frames[-1]) if frames else "")


class _Partitioner:
    def __init__(self, graph: fx.Graph) -> None:
        self.stages: list[fx.Node | Partition] = []
        self.fallbacks: list[Fallback] = []
        self._partition = Partition()
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._aliases: dict[int, list[fx.Node]] = defaultdict(list)  # the partitions' nodes so far, by storage
        placeholders = graph.find_nodes(op="placeholder")
        self._input_counts = Counter(
            x.storage_id for node in placeholders for x in get_metadata(node) if x.dtype == torch.float32
        )
        observers = [node for node in graph.nodes if node.op == "output" or get_op_name(node) in _GRADIENT_OBSERVERS]
        self._observed_ids = {
            x.storage_id for node in observers for source in node.all_input_nodes for x in get_metadata(source)
            if x.requires_grad
        }  # fmt: skip

    def add_node(self, node: fx.Node) -> None:
        reason = find_unsupported_reason(node)
        if reason is None and self._reads_observed_tensor(node):
            self.close_partition()
        if reason := reason or self._find_aliasing_conflict(node):
            if not self._can_hoist(node):
                self.close_partition()
            self._add_fallback(node, reason)
            return
        self._partition.add_node(node)
        self._aliases[get_metadata(node)[0].storage_id].append(node)

    def close_partition(self) -> None:
        partition, self._partition = self._partition, Partition()
        partition.collect_outputs()
        if partition.outputs and any(get_op_name(node) in COMPUTE_INTENSIVE_OPS for node in partition.nodes):
            self.stages.append(partition)
            return
        for node in partition.nodes:
            self._add_fallback(node, "Its partition would have no convolution, product, normalization or resampling.")

    def _add_fallback(self, node: fx.Node, reason: str) -> None:
        self.stages.append(node)
        if get_op_name(node).removesuffix("_") in _RANDOM_OPS:
            reason = "Random numbers come from PyTorch's generator."
        is_unpacking = node.target is operator.getitem and any(map(is_tuple, node.all_input_nodes))
        if not (is_unpacking or node.op == "get_attr" or node.target is make_template):
            self.fallbacks.append(describe_fallback(node, reason))

    def _reads_observed_tensor(self, node: fx.Node) -> bool:
        """The caller can hook or differentiate by a returned tensor, so autograd must see its uses."""
        target = find_mutated_argument(node)
        if is_view(node) and not target:
            return False
        sources = [source for source in node.all_input_nodes if source is not target]
        return bool(get_storage_ids(*sources) & self._observed_ids & self._partition.allocated_ids)

    def _find_aliasing_conflict(self, node: fx.Node) -> str | None:
        if any(is_tuple(source) and source not in self._partition.nodes for source in node.all_input_nodes):
            return "An input is a tuple that PyTorch computed."
        if not all(map(self._is_private_statistic, find_updated_statistics(node))):
            return "Other ops use the running statistics that it updates."
        if (target := find_mutated_argument(node)) is None:
            return None
        (metadata,) = get_metadata(target)
        if metadata.storage_id not in self._partition.allocated_ids:
            return "It mutates a tensor that PyTorch owns."
        users = [user for alias in self._aliases[metadata.storage_id] if alias is not target for user in alias.users]
        is_aliased = any(self._positions[user] > self._positions[node] for user in users)
        if is_aliased or not is_dense(metadata.shape, metadata.strides):
            return "It mutates a tensor that shares memory with another."
        return None

    def _is_private_statistic(self, node: fx.Node) -> bool:
        (metadata,) = get_metadata(node)
        return (
            node.op == "placeholder"
            and self._input_counts[metadata.storage_id] == 1
            and is_dense(metadata.shape, metadata.strides)
            and all(node in find_updated_statistics(user) for user in node.users)
        )

    def _can_hoist(self, node: fx.Node) -> bool:
        """Whether `node` can run before the open partition, even if it mutates its arguments."""
        if node.op == "get_attr":
            return True
        has_known_effects = (
            node.op == "call_method"
            or node.target in (make_template, sample_dropout_mask)
            or (node.op == "call_function" and getattr(node.target, "__module__", None) in _HOISTABLE_MODULES)
        )
        if not (has_known_effects and all(map(get_metadata, [node, *node.all_input_nodes]))):
            return False
        # Inputs of the graph may share memory in a later call, since Dynamo has no guard against that.
        storage_ids = get_storage_ids(*node.all_input_nodes)
        return storage_ids.isdisjoint(self._partition.accessed_ids) and storage_ids.isdisjoint(self._input_counts)


def partition_graph(graph: fx.Graph) -> tuple[list[fx.Node | Partition], list[Fallback]]:
    """Returns the partitions and PyTorch's nodes in execution order, and the reasons for those nodes."""
    partitioner = _Partitioner(graph)
    for node in graph.nodes:
        if node.op not in ("placeholder", "output"):
            partitioner.add_node(node)
    partitioner.close_partition()
    return partitioner.stages, partitioner.fallbacks
