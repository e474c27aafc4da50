"""The static graph of a forward pass: the tracer's result, and the contents of a model file."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lamina.core import scheduler
from lamina.core.tensor_base import TensorBase
from lamina.graph import PLACEHOLDER, SCALAR, Node, Op


@dataclass(frozen=True)
class SymbolicInt:
    """A size or scalar that is affine in the batch size."""

    coefficient: float
    offset: float


BATCH_SIZE = SymbolicInt(1, 0)


class TensorSpec(NamedTuple):
    """The shape and dtype of a graph input. Any size may be a `SymbolicInt`."""

    shape: tuple[Any, ...]
    dtype: str = "float32"

    def make_placeholder(self) -> Node:
        return Node(PLACEHOLDER, (), None, self.shape, np.dtype(self.dtype))


class Scalar(NamedTuple):
    value: float
    dtype: str

    def to_node(self) -> Node:
        return Node.scalar(self.value, np.dtype(self.dtype))


class GraphNode(NamedTuple):
    """An input, an op on earlier nodes, a scalar (`attrs` is a `Scalar`) or a stored tensor (`attrs` is its name)."""

    op: Op[Any] | None  # None for a stored tensor
    attrs: Any = None
    inputs: tuple[int, ...] = ()

    @property
    def is_constant(self) -> bool:
        return self.op is None or self.op is SCALAR


class Call(NamedTuple):
    """One call of a module. Integers are indices into `Graph.nodes`."""

    module: str  # its path
    arguments: tuple[int, ...]
    results: tuple[int, ...]
    body: tuple[int | Call, ...]  # its ops and nested calls, in execution order


@dataclass(frozen=True, eq=False)
class Graph:
    """A forward pass in topological order. `nodes` starts with a placeholder for each of `input_specs`."""

    input_specs: tuple[TensorSpec, ...]
    nodes: tuple[GraphNode, ...]
    call: Call  # of the root module; its results are the graph's outputs
    tensors: Mapping[str, TensorBase]  # by `state_dict` key; the names of constants start with a dot

    @property
    def constants(self) -> dict[str, TensorBase]:
        """The tensors that are neither parameters nor persistent buffers."""
        return {name: tensor for name, tensor in self.tensors.items() if name.startswith(".")}

    @property
    def ops(self) -> list[Op[Any]]:
        """The op of each node that is neither an input nor a constant."""
        return [node.op for node in self.nodes if node.op and node.op not in (PLACEHOLDER, SCALAR)]

    @property
    def structure(self) -> Hashable:
        """The ops, edges and calls, without attributes or shapes."""
        return tuple((node.op or node.attrs, node.inputs) for node in self.nodes), self.call

    def equals(self, other: Graph) -> bool:
        """Whether both have the same inputs, nodes, calls and constants."""
        return (self.input_specs, self.nodes, self.call) == (other.input_specs, other.nodes, other.call) and all(
            are_nodes_equal(tensor._node, other.tensors[name]._node) for name, tensor in self.constants.items()
        )

    def instantiate_nodes(self, batch_size: int, check: Callable[[Node], None] | None = None) -> list[Node]:
        """Builds a pending node for each of `nodes` through its op's shape rule. Nothing runs."""
        instances: list[Node] = []
        for node in self.nodes:
            if node.op is None:
                instance = self.tensors[node.attrs]._node
            elif node.op is PLACEHOLDER:
                instance = bind_batch_size(self.input_specs[len(instances)], batch_size).make_placeholder()
            elif node.op is SCALAR:
                instance = bind_batch_size(node.attrs, batch_size).to_node()
            else:
                inputs = [instances[index] for index in node.inputs]
                instance = node.op(*inputs, attrs=bind_batch_size(node.attrs, batch_size))
            if check and not node.is_constant:
                check(instance)
            instances.append(instance)
        return instances

    def instantiate_outputs(self, batch_size: int) -> list[Node]:
        instances = self.instantiate_nodes(batch_size)
        return [instances[index] for index in self.call.results]

    def group_calls(self) -> dict[str, list[Call]]:
        """Returns each module's calls in execution order, by its path."""
        calls: dict[str, list[Call]] = defaultdict(list)
        stack = [self.call]
        while stack:
            call = stack.pop()
            calls[call.module].append(call)
            stack += [item for item in reversed(call.body) if isinstance(item, Call)]
        return dict(calls)


def are_nodes_equal(first: Node, second: Node) -> bool:
    """Whether two nodes that do not depend on an input have the same value. Identical nodes are not read."""
    return first is second or np.array_equal(scheduler.read_node(first), scheduler.read_node(second), equal_nan=True)


def bind_batch_size(value: Any, batch_size: int) -> Any:
    """Evaluates each `SymbolicInt` in `value`, a number or nested tuples. Returns `value` itself if it has none."""
    if isinstance(value, tuple):
        fields = [field if type(field) is int else bind_batch_size(field, batch_size) for field in value]
        return value if fields == list(value) else _rebuild_tuple(value, fields)
    return value.coefficient * batch_size + value.offset if isinstance(value, SymbolicInt) else value


def map_fields(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Applies `function` to the corresponding leaves of nested tuples, such as attribute records."""
    if not isinstance(first, tuple) or any(type(other) is not type(first) for other in others):
        return function(first, *others)
    return _rebuild_tuple(first, [map_fields(function, *fields) for fields in zip(first, *others, strict=True)])


def _rebuild_tuple(template: tuple[Any, ...], fields: list[Any]) -> tuple[Any, ...]:
    return type(template)(*fields) if hasattr(template, "_fields") else tuple(fields)
