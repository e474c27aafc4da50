"""Activation checkpointing: recomputes a function's intermediate values in the backward pass, to save memory."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

from lamina.core import Tensor
from lamina.core.tape import TapeEntry
from lamina.errors import SettingsError, UnsupportedError
from lamina.graph import Differentiable, GradContext, Node, replace_nodes
from lamina.graph.node import take_sequence_number
from lamina.graph.rewrite import copy_node

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, whose intermediate values are not kept for the backward pass.

    The recorded ops run again, not the Python code. So dropout keeps its mask and BatchNorm's statistics are updated
    once, whatever `use_reentrant` and `preserve_rng_state` are.
    """
    if unsupported := kwargs.keys() & {"context_fn", "determinism_check", "debug", "early_stop"}:
        raise UnsupportedError(f"checkpoint does not support {min(unsupported)}. Leave it out.")
    start = take_sequence_number()
    outputs = function(*args, **kwargs)
    region = _Region(range(start, take_sequence_number()))
    entries = [entry for entry in _collect_new_entries(outputs, start) if region.has_node(entry.result)]
    region.set_boundary([node for entry in entries for node in entry.inputs])
    for entry in entries:
        entry.op = _RecomputedOp(entry.op, region)
    return outputs


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]], segments: int, input: Any, use_reentrant: bool | None = None
) -> Any:
    """Applies `functions` in order, in `segments` parts of which all but the last are checkpointed."""
    steps = list(functions)
    if not 1 <= segments <= len(steps):
        raise SettingsError(f"segments must be from 1 to the number of functions, {len(steps)}, not {segments}.")
    length = len(steps) // segments
    for index in range(segments - 1):
        input = checkpoint(partial(_apply_functions, steps[index * length : (index + 1) * length]), input)
    return _apply_functions(steps[(segments - 1) * length :], input)


def _apply_functions(functions: Sequence[Callable[[Any], Any]], input: Any) -> Any:
    return reduce(lambda value, function: function(value), functions, input)


def _collect_new_entries(outputs: Any, start: int) -> set[TapeEntry]:
    """The unreleased tape entries behind the tensors in `outputs`, from sequence number `start` on."""
    entries, stack = set[TapeEntry](), [outputs]
    while stack:
        item = stack.pop()
        if isinstance(item, tuple | list | dict):
            stack += item.values() if isinstance(item, dict) else item
        elif isinstance(item, Tensor):
            stack.append(item.grad_fn)
        elif isinstance(item, TapeEntry) and item.sequence_number >= start and item.inputs and item not in entries:
            entries.add(item)
            stack += item.parents
    return entries


class _Region:
    """The pending nodes that one call recorded. The backward pass reads copies, so the originals need not be kept."""

    def __init__(self, sequence_numbers: range) -> None:
        self._sequence_numbers = sequence_numbers
        self._copies: dict[Node, Node] = {}
        self.boundary: list[Node] = []  # the pending nodes from which the region is computed

    def has_node(self, node: Node) -> bool:
        return node.value is None and node.sequence_number in self._sequence_numbers

    def _collect_uncopied_nodes(self, outputs: Iterable[Node]) -> list[Node]:
        nodes, stack = set[Node](), list(outputs)
        while stack:
            if self.has_node(node := stack.pop()) and node not in nodes and node not in self._copies:
                nodes.add(node)
                stack += node.inputs
        return sorted(nodes, key=lambda node: node.sequence_number)

    def set_boundary(self, nodes: list[Node]) -> None:
        sources = nodes + [source for node in self._collect_uncopied_nodes(nodes) for source in node.inputs]
        self.boundary = [node for node in dict.fromkeys(sources) if node.value is None and not self.has_node(node)]

    def copy_nodes(self, outputs: Sequence[Node]) -> list[Node]:
        for node in self._collect_uncopied_nodes(outputs):
            copy = self._copies[node] = copy_node(node, [self._copies.get(x, x) for x in node.inputs])
            copy.device, copy.module = node.device, node.module
        return [self._copies.get(node, node) for node in outputs]


class _RecomputedOp(Differentiable):
    def __init__(self, op: Differentiable, region: _Region) -> None:
        self.name, self._op, self._region = op.name, op, region

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return self._region.boundary

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        *inputs, result = self._region.copy_nodes([*ctx.inputs, ctx.result])
        return self._op.compute_vjp(replace_nodes(ctx, inputs, result), grad)

    def compute_differentiable_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return self._op.compute_differentiable_vjp(ctx, grad)
