"""Reverse-mode differentiation over nodes."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from lamina.errors import GradientError
from lamina.graph import ZERO_GRADIENT, Differentiable, Node, context
from lamina.ops.elementwise import ADD, RELU, Activation
from lamina.ops.movement import zeros_like
from lamina.ops.normalization import BATCH_NORM

Hook = Callable[[Node], Node]


class TapeEntry:
    """One op on the tape. A parent is the entry that made an input, a leaf tensor, or None if it needs no gradient."""

    __slots__ = (
        "__weakref__",
        "attrs",
        "hooks",
        "inputs",
        "module",
        "needs_input_grad",
        "op",
        "parents",
        "result",
        "sequence_number",
    )

    def __init__(
        self, op: Differentiable, inputs: tuple[Node, ...], attrs: Any, result: Node, parents: list[Any]
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.result = result
        self.parents = parents
        self.needs_input_grad = tuple([parent is not None for parent in parents])
        if op.weight_index and parents[op.weight_index] is not None:
            result.has_constant_weights = False
        self.sequence_number = result.sequence_number
        self.module = context.module
        self.hooks: tuple[Hook, ...] = ()

    def get_live_nodes(self) -> Iterable[Node]:
        """The values to save if the forward pass runs before `backward()` is called."""
        return [x for node in self.op.get_saved_nodes(self) for x in _select_saved_nodes(node)] if self.inputs else ()

    def release_nodes(self) -> None:
        self.inputs = ()
        self.parents = []
        self.attrs = self.module = None
        del self.result

    def __repr__(self) -> str:
        return f"<{self.op.name} backward>"


def _select_saved_nodes(node: Node) -> Iterator[Node]:
    """Replaces cheap nodes by their inputs. BatchNorm saves its input, so its activation is rematerialized."""
    stack = [node]
    while stack:
        node = stack.pop()
        pre_activation = node.inputs[0] if isinstance(node.op, Activation) and node.inputs else node
        if node.op and (node.op.is_rematerialized or pre_activation.op is BATCH_NORM):
            stack.extend(node.inputs)
        elif _count_residual_blocks(node) % 2:  # every other block's output is recomputed from the previous one
            stack.extend(pre_activation.inputs)
        else:
            yield node


def _count_residual_blocks(node: Node) -> int:
    """The number of consecutive training-mode `relu(batch_norm(...) + skip)` blocks that end at `node`."""
    count = 0
    while node.op is RELU and node.inputs and (total := node.inputs[0]).op is ADD and total.inputs:
        skips = [x for x in total.inputs if not (x.op is BATCH_NORM and x.attrs.training)]
        if len(skips) == 2:
            break
        count, node = count + 1, skips[0] if skips else total
    return count


def collect_entries(roots: Iterable[Any]) -> list[TapeEntry]:
    """The entries reachable from `roots`, oldest first."""
    seen = {root for root in roots if type(root) is TapeEntry}
    stack = list(seen)
    while stack:
        for parent in stack.pop().parents:
            if type(parent) is TapeEntry and parent not in seen:
                seen.add(parent)
                stack.append(parent)
    return sorted(seen, key=lambda entry: entry.sequence_number)


def _filter_entries_reaching(targets: Collection[int], entries: list[TapeEntry]) -> list[TapeEntry]:
    reached = set(targets)
    for entry in entries:
        if any(id(parent) in reached for parent in entry.parents):
            reached.add(id(entry))
    return [entry for entry in entries if id(entry) in reached]


def propagate_gradients(
    seeds: Iterable[tuple[Any, Node]], *, retain: bool = False, targets: Collection[Any] | None = None
) -> list[tuple[Any, Node]]:
    """Records the gradients that flow back from `seeds`, pairs of a parent and its gradient.

    Returns such pairs for the leaves reached, or for `targets` if given. With `context.gradient_tracer` set, the
    gradients are on the tape themselves.
    """
    grads: dict[int, tuple[Any, Node]] = {}  # by id, since tensors compare by element
    zeroed: dict[int, Any] = {}  # the parents that `ZERO_GRADIENT` has reached
    tracer = context.gradient_tracer
    add_nodes = tracer.add_nodes if tracer else ADD

    def add_gradient(parent: Any, grad: Node) -> None:
        if grad is ZERO_GRADIENT:
            zeroed[id(parent)] = parent
        else:
            previous = grads.get(id(parent))
            grads[id(parent)] = parent, add_nodes(previous[1], grad) if previous else grad

    for parent, grad in seeds:
        add_gradient(parent, grad)
    entries = collect_entries(parent for parent, _ in grads.values())
    target_ids = {id(target) for target in targets or ()}
    if any(not entry.inputs and id(entry) not in target_ids for entry in entries):
        raise GradientError(
            "backward() has already run through this graph. Pass retain_graph=True the first time, "
            "or .detach() tensors that carry over from one step to the next."
        )
    if targets is not None:
        entries = _filter_entries_reaching(target_ids, entries)
    needed = target_ids.union(map(id, entries))
    previous_module = context.module
    try:
        for entry in reversed(entries):
            if id(entry) not in grads:
                if id(entry) in zeroed:
                    zeroed |= {id(parent): parent for parent in entry.parents if parent is not None}
                continue
            grad = grads.pop(id(entry))[1]
            for hook in entry.hooks:
                grad = hook(grad)
            if id(entry) in target_ids:
                grads[id(entry)] = entry, grad
                if not any(id(parent) in needed for parent in entry.parents):
                    continue
            context.module = entry.module
            input_grads = tracer.compute_vjp(entry, grad) if tracer else entry.op.compute_vjp(entry, grad)
            for parent, input_grad in zip(entry.parents, input_grads, strict=True):
                if parent is not None and input_grad is not None:
                    add_gradient(parent, input_grad)
            if not retain:
                entry.release_nodes()
    finally:
        context.module = previous_module
    for key, parent in zeroed.items():
        if type(parent) is not TapeEntry:
            grads.setdefault(key, (parent, zeros_like(parent._meta)))
        elif key in target_ids and parent.inputs:
            grads.setdefault(key, (parent, zeros_like(parent.result)))
    return [pair for key, pair in grads.items() if targets is None or key in target_ids]
