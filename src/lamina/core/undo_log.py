"""Rolls back the state changes of a step whose pending graph fails to compile or to run.

An in-place op rebinds a `NodeRef` immediately, although the new value is computed later. If that computation fails,
weights and statistics would refer to values that can never be read.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from lamina.graph import Node

# A `NodeRef`, its previous node (its sequence number after `release_nodes`), and the phase of the step.
type _Binding = tuple[weakref.ref[Any], Any, int]


class UndoLog:
    """The rebindings on one device since its last run.

    Only changes that depend on the step are undone. A pending initialization or weight average is still valid, and is
    computed when it is next read.
    """

    def __init__(self) -> None:
        self._bindings: list[_Binding] = []
        self._step_states: dict[int, tuple[Callable[[], object], ...]] = {}

    def add_binding(self, ref: Any, previous: Node, phase: int) -> None:
        self._bindings.append((weakref.ref(ref), previous, phase))

    def add_step_state(self, node: Node, callbacks: tuple[Callable[[], object], ...]) -> None:
        self._step_states[node.sequence_number] = callbacks + self._step_states.get(node.sequence_number, ())

    def release_nodes(self, nodes: Container[Node]) -> None:
        """Drops the references to `nodes` that would prevent buffer donation."""
        self._bindings = [
            (ref, previous.sequence_number if previous in nodes else previous, phase)
            for ref, previous, phase in self._bindings
            if ref() is not None
        ]

    def roll_back(self, failed_nodes: Sequence[Node], released_nodes: Mapping[int, Node]) -> bool:
        """`failed_nodes` is in topological order. Returns whether anything was undone."""
        step_nodes: set[Node] = set()
        for node in failed_nodes:
            if (
                node.module is not None
                or node.sequence_number in self._step_states
                or not step_nodes.isdisjoint(node.inputs)
            ):
                step_nodes.add(node)
        histories: defaultdict[Any, list[tuple[Node, int]]] = defaultdict(list)
        for weak_ref, previous, phase in self._bindings:
            if (ref := weak_ref()) is not None and ref.meta in step_nodes:
                histories[ref].append((released_nodes[previous] if isinstance(previous, int) else previous, phase))
        for ref, history in histories.items():
            if (restored := _find_restore_point(history, step_nodes)) is not None:
                ref.restore(restored)
        callbacks = [undo for x in reversed(failed_nodes) for undo in self._step_states.get(x.sequence_number, ())]
        for undo in callbacks:
            undo()
        return bool(histories or callbacks)


def _find_restore_point(history: list[tuple[Node, int]], step_nodes: Container[Node]) -> Node | None:
    """The value at the start of the phase that first made the reference depend on the step.

    This undoes both halves of `average.mul_(beta).add_(grad)`.
    """
    while history and history[-1][0] in step_nodes:
        history.pop()
    if not history:
        return None
    node, phase = history.pop()
    while node.value is None and history and history[-1][1] == phase:
        node = history.pop()[0]
    return node
