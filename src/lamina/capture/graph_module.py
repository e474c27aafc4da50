"""Modules that interpret a captured graph, and so replace the classes that it was captured from."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from lamina.capture.graph import Call, Graph, GraphNode, bind_batch_size
from lamina.core import Tensor, apply, sample_uniform, wrap_node
from lamina.core.operands import make_device_agnostic
from lamina.core.tensor_base import FLOAT32
from lamina.errors import ShapeError, UnsupportedError
from lamina.graph import OPS, SCALAR, Shape, context
from lamina.nn import Module
from lamina.nn.members import join_path
from lamina.nn.state_dict import get_persistent_tensors
from lamina.ops.movement import EXPAND, RESHAPE, ToShape
from lamina.ops.random import UNIFORM


class SharedGraph:
    """The graph of one mode, shared by all modules of a loaded network. The modules own the parameters and buffers."""

    root: GraphModule
    training_graph: SharedGraph | None = None  # None if training mode runs the same graph
    training_error: str | None = None  # why training mode cannot be reproduced

    def __init__(self, graph: Graph, shapes: list[Shape]) -> None:
        self.input_specs, self.nodes, self.calls = graph.input_specs, graph.nodes, graph.group_calls()
        self.shapes = shapes  # of each node at batch size 1
        self.constants: dict[str, Any] = graph.constants

    def select_mode(self, training: bool) -> SharedGraph:
        """Returns the graph of this mode. Raises UnsupportedError if the file could not record training mode."""
        if training and self.training_error:
            raise UnsupportedError(
                f"This loaded model cannot train as the original did: {self.training_error}. Load its state_dict into "
                "the original class, or keep it in eval() mode, in which gradients still work."
            )
        return (training and self.training_graph) or self

    def update_class_count(self, head_path: str, old_count: int, new_count: int) -> None:
        """Rewrites the shapes downstream of a resized head."""
        weight_node, nodes, resized = GraphNode(None, join_path(head_path, "weight")), list(self.nodes), set[int]()
        for index, node in enumerate(nodes):
            if node == weight_node or not resized.isdisjoint(node.inputs):
                resized.add(index)
                if node.op in (RESHAPE, EXPAND) and node.attrs.shape[1:2] == (old_count,):
                    batch_size, _, *other_sizes = node.attrs.shape
                    nodes[index] = node._replace(attrs=ToShape((batch_size, new_count, *other_sizes)))
        self.nodes = tuple(nodes)
        tensors = get_persistent_tensors(self.root) | self.constants
        graph = Graph(self.input_specs, self.nodes, self.calls[""][0], tensors)
        self.shapes = [node.shape for node in graph.instantiate_nodes(1)]
        if self.training_graph:
            self.training_graph.update_class_count(head_path, old_count, new_count)

    def __getstate__(self) -> dict[str, Any]:
        """Ops compare by identity, so copies and pickles refer to them by name."""
        return vars(self) | {"nodes": [(op and op.name, attrs, inputs) for op, attrs, inputs in self.nodes]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.nodes = tuple(GraphNode(name and OPS[name], attrs, inputs) for name, attrs, inputs in state["nodes"])


class ModuleBinding(NamedTuple):
    graph: SharedGraph
    path: str


@dataclass
class _Environment:
    """The values of one forward pass, by node index."""

    graph: SharedGraph
    batch_size: int
    values: dict[int, Tensor]


class GraphModule(Module):
    """A module of a loaded network, with the path, class name, state and ops of the original.

    Hooks and gradients work, and a child can be replaced. Training mode computes as the original did, or raises.
    """

    _binding: ModuleBinding

    def forward(self, *inputs: Tensor, caller: tuple[_Environment, Call] | None = None) -> Any:
        """Interprets this module's call. Only a parent `GraphModule` passes `caller`."""
        environment, call = caller or self._start_pass(inputs)
        values = environment.values
        # A pre-hook may have replaced the arguments, for this module only.
        outer_values = {index: values[index] for index in call.arguments}
        values.update(zip(call.arguments, inputs, strict=True))
        for item in call.body:
            if isinstance(item, Call):
                self._call_child(item, environment)
            else:
                values[item] = self._apply_op(item, environment)
        results = [values[index] for index in call.results]
        values.update(outer_values)
        return results[0] if len(results) == 1 else tuple(results)

    def _start_pass(self, inputs: tuple[Tensor, ...]) -> tuple[_Environment, Call]:
        graph, path = self._binding.graph.select_mode(self.training), self._binding.path
        call = next(iter(graph.calls.get(path, ())), None)
        if call is None or not call.arguments:
            raise UnsupportedError(f"{path} was not called on a tensor when the model was saved. Call the whole model.")
        # Sizes are constants of the graph, as when a mean divides by the pixel count.
        shapes = [graph.shapes[index][1:] for index in call.arguments]
        if not all(isinstance(x, Tensor) and x.ndim for x in inputs) or [x.shape[1:] for x in inputs] != shapes:
            expected = " and ".join(f"({', '.join(map(str, ('batch', *shape)))})" for shape in shapes)
            actual = " and ".join(str(tuple(x.shape)) if isinstance(x, Tensor) else type(x).__name__ for x in inputs)
            raise ShapeError(
                f"a loaded model expects the input shape that it was saved with, {expected}, but got {actual}. "
                "Resize the images, or load its state_dict into the original class."
            )
        return _Environment(graph, inputs[0].shape[0], dict(zip(call.arguments, inputs, strict=True))), call

    def _call_child(self, call: Call, environment: _Environment) -> None:
        child = self._get_member(call.module)
        arguments = [self._get_value(index, environment) for index in call.arguments]
        if isinstance(child, GraphModule) and child._binding == (self._binding.graph, call.module):
            results = child(*arguments, caller=child._enter_call(call, environment, arguments))
        else:
            results = child(*arguments)
        environment.values.update(zip(call.results, [results] if len(call.results) == 1 else results, strict=True))

    def _enter_call(self, call: Call, parent: _Environment, arguments: list[Tensor]) -> tuple[_Environment, Call]:
        """Continues the parent's pass, or starts one in the other graph if this module's mode differs."""
        graph = self._binding.graph.select_mode(self.training)
        if graph is parent.graph:
            return parent, call
        calls = graph.calls.get(call.module, [])
        is_matched = [(len(x.arguments), len(x.results)) for x in calls] == [(len(arguments), len(call.results))]
        # Dropout in evaluation mode returns its argument, so the graph does not show which consumers read the result.
        aliases = set(call.results) & set(call.arguments)
        remaining = (node for index, node in enumerate(parent.graph.nodes) if index not in parent.values)
        if not is_matched or (aliases and sum(index in aliases for node in remaining for index in node.inputs) > 1):
            raise UnsupportedError(
                f"{call.module} shares its calls or its input with other layers, so in a loaded model its mode must "
                "be that of its parent. Call train() or eval() on the whole model."
            )
        return replace(parent, graph=graph, values=dict(zip(calls[0].arguments, arguments, strict=True))), calls[0]

    def _apply_op(self, index: int, environment: _Environment) -> Tensor:
        op, attrs, inputs = environment.graph.nodes[index]
        assert op is not None
        attrs = bind_batch_size(attrs, environment.batch_size)
        if op is UNIFORM:
            return sample_uniform(attrs.shape, FLOAT32)
        if hasattr(attrs, "compute_dtype"):
            attrs = attrs._replace(compute_dtype=context.compute_dtype)
        operands: list[Tensor] = [self._get_value(source, environment) for source in inputs]
        return apply(op, *operands, attrs=attrs)

    def _get_value(self, index: int, environment: _Environment) -> Any:
        node = environment.graph.nodes[index]
        if node.op is SCALAR:
            return wrap_node(bind_batch_size(node.attrs, environment.batch_size).to_node())
        if node.op is None:
            constant = environment.graph.constants.get(node.attrs)  # not a buffer, so `to` does not move it
            return self._get_member(node.attrs) if constant is None else make_device_agnostic(constant)
        if index not in environment.values:
            raise UnsupportedError(
                f"{self._binding.path or 'The model'} needs a value that another module computed when the model was "
                "saved. Call the whole model, without replacing that module."
            )
        return environment.values[index]

    def _get_member(self, path: str) -> Any:
        """Resolves `path` on every pass, so that a replaced child or parameter takes effect."""
        graph, own_path = self._binding
        is_descendant = own_path and path.startswith(f"{own_path}.")
        member, relative_path = (self, path[len(own_path) + 1 :]) if is_descendant else (graph.root, path)
        for name in relative_path.split("."):
            member = getattr(member, name)
        return member

    def __reduce__(self) -> tuple[Any, ...]:
        return make_graph_module, (type(self).__name__,), self.__getstate__()


@cache
def _make_subclass(class_name: str) -> type[GraphModule]:
    """`repr`, summaries and error messages all show the name of a module's class."""
    return type(class_name, (GraphModule,), {})


def make_graph_module(class_name: str) -> GraphModule:
    """Returns a module without a binding, children or state."""
    return _make_subclass(class_name)()


def check_trainable(module: Module) -> None:
    """Raises UnsupportedError if `module` contains a loaded network that cannot train as the original did."""
    for layer in module.modules():
        if isinstance(layer, GraphModule):
            layer._binding.graph.select_mode(training=True)
