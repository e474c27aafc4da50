"""Gradients of gradients: puts the ops that gradient rules record on the tape.

Rules work on nodes, so that a first-order backward pass creates no tensors and no entries. Under `create_graph=True`
the same rules run, and `GradientTracer` then creates an entry for each node that they have recorded.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lamina.core import scheduler
from lamina.core.tape import TapeEntry
from lamina.graph import ZERO_GRADIENT, Node, context, replace_nodes
from lamina.ops.elementwise import ADD, get_gradient_rule
from lamina.ops.movement import RESHAPE, make_alias


def make_alias_entry(node: Node, parent: Any) -> TapeEntry:
    """An entry whose result is a new node with the value of `node`, and whose gradient goes to `parent`."""
    alias = make_alias(node)
    return TapeEntry(RESHAPE, (node,), alias.attrs, alias, [parent])


class GradientTracer:
    """Maps the gradient nodes of one backward pass to their tape entries."""

    def __init__(self) -> None:
        self._entries: dict[Node, TapeEntry | None] = {}  # None for a gradient that depends on no tracked tensor

    def get_entry(self, grad: Node) -> TapeEntry | None:
        return self._entries.get(grad)

    def import_node(self, node: Node, parent: Any) -> Node:
        """Returns `node` as a gradient. It is an alias, since a tensor and its `detach()` share one node."""
        entry = None if parent is None else make_alias_entry(node, parent)
        alias = entry.result if entry else make_alias(node)
        self._entries[alias] = entry
        return alias

    def add_nodes(self, a: Node, b: Node) -> Node:
        total = ADD(a, b)
        self._trace_nodes([total], {a: self.get_entry(a), b: self.get_entry(b)})
        return total

    def compute_vjp(self, entry: TapeEntry, grad: Node) -> Sequence[Node | None]:
        parents: dict[Node, Any] = {grad: self.get_entry(grad)}

        def bind_parent(node: Node, parent: Any) -> Node:
            if node in parents and parents[node] is not parent:  # as in `x * x.detach()`
                node = make_alias(node)
            parents[node] = parent
            return node

        # Inputs beyond `entry.parents` are saved values, which are off the tape.
        input_parents = [*entry.parents, *[None] * len(entry.inputs)]
        inputs = list(map(bind_parent, entry.inputs, input_parents, strict=False))
        grads = entry.op.compute_differentiable_vjp(
            replace_nodes(entry, inputs, bind_parent(entry.result, entry)), grad
        )
        pairs = zip(grads, entry.parents, strict=True)
        grads = [None if parent is None else node for node, parent in pairs]
        self._trace_nodes([node for node in grads if node is not None and node is not ZERO_GRADIENT], parents)
        return grads

    def _trace_nodes(self, outputs: Iterable[Node], parents: dict[Node, Any]) -> None:
        """Creates entries for the nodes between `outputs` and the keys of `parents`, which maps each to its parent."""
        new_nodes, stack = set(), list(outputs)
        while stack:
            node = stack.pop()
            if node.value is None and node not in parents and node not in self._entries and node not in new_nodes:
                new_nodes.add(node)
                stack += node.inputs
        new_entries = []
        for node in sorted(new_nodes, key=lambda node: node.sequence_number):
            assert node.op is not None
            node_parents = [parents[x] if x in parents else self.get_entry(x) for x in node.inputs]
            self._entries[node] = None
            if node.dtype.kind == "f" and any(parent is not None for parent in node_parents):
                entry = TapeEntry(get_gradient_rule(node.op), node.inputs, node.attrs, node, node_parents)
                self._entries[node] = entry
                new_entries.append(entry)
        for entry in new_entries:  # last, since it may run the pending graph, which clears the nodes' inputs
            scheduler.register_root(entry)


@contextmanager
def backward_scope(create_graph: bool) -> Iterator[None]:
    """Surrounds one backward pass. A hook or a `Function` may start another inside it."""
    previous = context.gradient_tracer, context.grad_enabled
    context.gradient_tracer = GradientTracer() if create_graph else None
    context.grad_enabled = context.grad_enabled or bool(create_graph)
    try:
        yield
    finally:
        context.gradient_tracer, context.grad_enabled = previous
