"""The graph rewriter that every compiler pass uses, and the graph printer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lamina.graph.execution_context import context
from lamina.graph.node import SCALAR, Node, Shape
from lamina.graph.program import topological_sort

# Receives a node and its rewritten inputs. Returns the node's replacement, or None to copy it.
type RewriteRule = Callable[[Node, tuple[Node, ...]], Node | None]


def copy_node(node: Node, inputs: Iterable[Node], attrs: Any = None, shape: Shape | None = None) -> Node:
    """Records the op of `node` on `inputs`, without shape inference. `attrs` and `shape` default to the node's."""
    copy = Node(node.op, tuple(inputs), attrs or node.attrs, shape or node.shape, node.dtype)
    copy.has_constant_weights = node.has_constant_weights
    return copy


def rewrite_graph(
    outputs: Sequence[Node],
    rule: RewriteRule,
    *,
    nodes: Iterable[Node] | None = None,
    replacements: dict[Node, Node] | None = None,
) -> list[Node]:
    """Returns the outputs of a new graph, in which `rule` has replaced each of `nodes` (default: all pending ones).

    The old graph is unchanged. The new one keeps its order, and each node's module. `replacements`, if provided,
    collects the new node of each old one.
    """
    replacements = {} if replacements is None else replacements
    outer_module = context.module
    try:
        for node in topological_sort(outputs) if nodes is None else nodes:
            context.module = node.module
            inputs = tuple([replacements.get(x, x) for x in node.inputs])
            replacements[node] = rule(node, inputs) or copy_node(node, inputs)
    finally:
        context.module = outer_module
    return [replacements.get(node, node) for node in outputs]


def format_graph(outputs: Sequence[Node]) -> str:
    """Lists the leaves and pending nodes behind `outputs`, one per line, with the attributes that are not defaults."""
    names: dict[Node, str] = {}
    lines = []

    def define_node(node: Node, expression: str) -> None:
        names[node] = f"%{len(names)}"
        lines.append(f"{names[node]}: {node.dtype}{list(node.shape)} = {expression}")

    def get_name(node: Node) -> str:
        if node.op is SCALAR:
            return f"{node.value:g}"
        if node not in names:
            define_node(node, getattr(node.value, "label", "leaf"))
        return names[node]

    for node in topological_sort(outputs):
        define_node(node, f"{node.op}({', '.join([*map(get_name, node.inputs), *_format_attrs(node.attrs)])})")
    result_names = ", ".join(map(get_name, outputs))
    return "\n".join([*lines, f"return {result_names}"])


def _format_attrs(attrs: Any) -> list[str]:
    if not hasattr(attrs, "_fields"):
        return [] if attrs is None else [str(attrs)]
    return [f"{key}={x}" for key, x in attrs._asdict().items() if (key, x) not in attrs._field_defaults.items()]
