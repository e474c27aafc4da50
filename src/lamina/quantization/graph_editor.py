"""Edits a captured graph while keeping its module calls, and builds a module that interprets the result."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from lamina.capture.graph import Call, Graph, GraphNode
from lamina.capture.graph_module import GraphModule, ModuleBinding, SharedGraph, make_graph_module
from lamina.capture.validation import validate_graph
from lamina.core import Tensor, tensor, wrap_node
from lamina.core.tensor_base import TensorBase
from lamina.graph import Array, Op
from lamina.nn import Module, Parameter


class GraphEditor:
    """Integers are node indices. Those of `graph` stay valid until `finish`, and new nodes follow them."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, list(graph.nodes)
        self._new_tensors: dict[int, Tensor] = {}
        self._inserted: dict[int, list[int]] = defaultdict(list)
        self._aliases: dict[int, int] = {}

    def add_tensor(self, name: str | None, values: Array) -> int:
        """Adds a stored tensor. It becomes a constant if `name` is None, or belongs to a tensor that is still used."""
        self._new_tensors[len(self._nodes)] = tensor(values)
        self._nodes.append(GraphNode(None, name))
        return len(self._nodes) - 1

    def insert_op(self, before: int, op: Op[Any], attrs: Any, *inputs: int) -> int:
        """Adds a node to the module call of the node `before`."""
        self._inserted[before].append(len(self._nodes))
        self._nodes.append(GraphNode(op, attrs, inputs))
        return len(self._nodes) - 1

    def set_inputs(self, index: int, *inputs: int) -> None:
        self._nodes[index] = self._nodes[index]._replace(inputs=inputs)

    def replace_uses(self, index: int, replacement: int) -> None:
        self._aliases[index] = replacement

    def _resolve_aliases(self, indices: Iterable[int]) -> list[int]:
        return [self._aliases.get(index, index) for index in indices]

    def _find_live_nodes(self) -> set[int]:
        queue = [*self._graph.call.arguments, *self._resolve_aliases(self._graph.call.results)]
        live = set(queue)
        for index in queue:
            sources = set(self._resolve_aliases(self._nodes[index].inputs)) - live
            live |= sources
            queue += sources
        return live

    def finish(self) -> Graph:
        """Returns the new graph, without unused nodes and without calls that compute nothing."""
        live, tensors = self._find_live_nodes(), dict[str, TensorBase]()
        old_names = {self._nodes[x].attrs for x in live - self._new_tensors.keys() if self._nodes[x].op is None}
        nodes = [self._nodes[index] for index in self._graph.call.arguments]
        new_indices = {index: index for index in self._graph.call.arguments}

        def emit_node(index: int) -> int:
            if index not in new_indices:
                node = self._nodes[index]
                if index in self._new_tensors:
                    name = node.attrs or f".quantized{len(nodes)}"
                    while name in old_names or name in tensors:
                        name = f".{name}"
                    node, tensors[name] = GraphNode(None, name), self._new_tensors[index]
                elif node.op is None:
                    tensors[node.attrs] = self._graph.tensors[node.attrs]
                node = node._replace(inputs=tuple(map(emit_node, self._resolve_aliases(node.inputs))))
                new_indices[index] = len(nodes)
                nodes.append(node)
            return new_indices[index]

        def emit_body(call: Call) -> Iterator[int | Call]:
            for item in call.body:
                if not isinstance(item, Call):
                    yield from (emit_node(index) for index in (*self._inserted[item], item) if index in live)
                elif (child := emit_call(item)).body:
                    yield child

        def emit_call(call: Call) -> Call:
            body = tuple(emit_body(call))
            arguments, results = [
                tuple(new_indices[index] for index in self._resolve_aliases(indices) if index in live)
                for indices in (call.arguments, call.results)
            ]
            return Call(call.module, arguments, results, body)

        call = emit_call(self._graph.call)
        return replace(self._graph, nodes=tuple(nodes), call=call, tensors=tensors)


def build_module(graph: Graph, original: Module, training_error: str) -> GraphModule:
    """Returns a module for inference, with the class names of `original`. Its parameters need no gradient."""
    shared = SharedGraph(graph, validate_graph(graph))
    shared.training_error = training_error
    shared.constants = {name: value.cpu() for name, value in shared.constants.items()}
    class_names = {path: type(layer).__name__ for path, layer in original.named_modules(remove_duplicate=False)}
    modules: dict[str, GraphModule] = {}

    def get_or_add_module(path: str) -> GraphModule:
        if path not in modules:
            modules[path] = make_graph_module(class_names[path])
            modules[path]._binding = ModuleBinding(shared, path)
            if path:
                parent, _, name = path.rpartition(".")
                get_or_add_module(parent).add_module(name, modules[path])
        return modules[path]

    for path in shared.calls:
        get_or_add_module(path)
    for path, value in graph.tensors.items():
        if path not in shared.constants:
            parent, _, name = path.rpartition(".")
            get_or_add_module(parent).register_parameter(name, Parameter(wrap_node(value._node).cpu(), False))
    shared.root = modules[""]
    return shared.root.eval()
