"""Copies Dynamo's graph for one call's sizes: symbolic values become constants, and tensors get static metadata."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses import FakeTensor

from lamina.graph import Shape

# For each dynamic input: its index, and its number or its sizes followed by its strides.
type Signature = tuple[tuple[int, Any], ...]

_SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ASSERTIONS = (torch._assert, torch._check, torch.ops.aten._assert_scalar.default)
# Dynamo applies these to its example value, which then no longer describes the tensor before the call.
_METADATA_MUTATIONS = {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_", "t_",
                       "transpose_", "unsqueeze_", "_set_data"}  # fmt: skip
_METADATA_KEY = "lamina_metadata"


class TensorMetadata(NamedTuple):
    """What Dynamo promises about a strided CPU tensor."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    storage_id: int  # equal for tensors that share memory


def get_metadata(node: fx.Node) -> tuple[TensorMetadata, ...]:
    """Returns one record for a tensor, one per item for a tuple of tensors, and none for any other value."""
    metadata: tuple[TensorMetadata, ...] = node.meta.get(_METADATA_KEY, ())
    return metadata


def set_metadata(node: fx.Node, *metadata: TensorMetadata) -> None:
    node.meta[_METADATA_KEY] = metadata


def get_storage_ids(*nodes: fx.Node) -> set[int]:
    return {metadata.storage_id for node in nodes for metadata in get_metadata(node)}


def get_example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_tuple(node: fx.Node) -> bool:
    return isinstance(get_example(node), tuple | list)


def get_op_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_plain_tensor(example: Any) -> bool:
    is_strided = type(example) is FakeTensor and example.layout == torch.strided and not example.is_nested
    return bool(is_strided and example.device.type == "cpu")


def _get_sizes_and_strides(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (*tensor.shape, *tensor.stride())


def _is_float_argument(node: fx.Node) -> bool:
    """Dynamo passes a Python float that may vary as a float64 tensor, and reads it with `item`."""
    example = get_example(node)
    is_scalar = _is_plain_tensor(example) and example.dtype == torch.float64 and not example.ndim
    return is_scalar and any(user.target == "item" for user in node.users)


class DynamicInputs:
    """The inputs of a graph that Dynamo's guards allow to vary."""

    def __init__(self, graph: fx.Graph) -> None:
        self._integers, self._tensors = list[int](), list[int]()
        self._floats: dict[int, float | None] = {}  # the value in the first call
        for index, node in enumerate(graph.find_nodes(op="placeholder")):
            if isinstance(example := get_example(node), torch.SymInt):
                self._integers.append(index)
            elif _is_float_argument(node):
                self._floats[index] = None
            elif _is_plain_tensor(example) and not all(type(x) is int for x in _get_sizes_and_strides(example)):
                self._tensors.append(index)

    def compute_signature(self, inputs: Sequence[Any]) -> Signature:
        """A float counts as a constant until it changes, since a new value in each call would need a new plan."""
        floats = {index: inputs[index].item() for index in self._floats}
        self._floats = {index: x for index, x in floats.items() if self._floats.get(index, math.nan) in (None, x)}
        return (
            *self._floats.items(),
            *[(index, inputs[index]) for index in self._integers],
            *[(index, _get_sizes_and_strides(inputs[index])) for index in self._tensors],
        )


class _SymbolTable:
    """Evaluates Dynamo's symbolic integers."""

    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}  # by SymPy expression

    def bind_symbol(self, example: Any, value: int) -> None:
        if isinstance(example, torch.SymInt):
            self._values |= {
                expr: expr.subs(expr, value) for expr in (example.node._expr, example.node.expr) if expr.is_Symbol
            }

    def evaluate_integer(self, example: Any) -> int | None:
        """Returns None for a value that depends on the contents of a tensor, or that is not an integer."""
        if not isinstance(example, torch.SymInt):
            return example if type(example) is int else None
        value = self._evaluate_expression(example.node._expr)
        return None if value is None else int(value)

    def _evaluate_expression(self, expr: Any) -> Any:
        """A layer's size can repeat the previous layer's expression, so SymPy's `subs` would take exponential time."""
        if expr not in self._values:
            if expr.is_Atom:
                return None if expr.is_Symbol else expr
            args = list(map(self._evaluate_expression, expr.args))
            self._values[expr] = None if any(arg is None for arg in args) else expr.func(*args)
        return self._values[expr]

    def evaluate_integers(self, examples: Sequence[Any]) -> tuple[int, ...] | None:
        values = [value for value in map(self.evaluate_integer, examples) if value is not None]
        return tuple(values) if len(values) == len(examples) else None

    def describe_tensor(self, example: Any) -> TensorMetadata | None:
        if not _is_plain_tensor(example) or (values := self.evaluate_integers(_get_sizes_and_strides(example))) is None:
            return None
        rank, storage_id = len(values) // 2, example.untyped_storage()._cdata
        return TensorMetadata(values[:rank], values[rank:], example.dtype, example.requires_grad, storage_id)


def _evaluate_constant(node: fx.Node, values: dict[fx.Node, Any], symbols: _SymbolTable) -> Any:
    """Returns the value of a size query or of arithmetic on constants, else None. `values` has the nodes so far."""
    example = get_example(node)
    if node.op == "call_method" and node.target in ("size", "stride", "numel"):
        return symbols.evaluate_integers(example) if is_tuple(node) else symbols.evaluate_integer(example)
    if node.op != "call_function" or not isinstance(example, (*_SYMBOLIC_TYPES, int, float)):
        return None
    if not node.all_input_nodes or any(isinstance(values[source], fx.Node) for source in node.all_input_nodes):
        return symbols.evaluate_integer(example) if isinstance(example, torch.SymInt) else None
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)


def _has_no_effect(node: fx.Node, values: dict[fx.Node, Any]) -> bool:
    if node.target in _ASSERTIONS:
        return bool(fx.map_arg(node.args[:1], values.__getitem__) == (True,))
    return node.target is torch._C._log_api_usage_once


def specialize_graph(module: fx.GraphModule, signature: Signature) -> fx.Graph:
    """Returns a copy of the module's graph, with the same inputs, that is valid for calls with `signature`."""
    placeholders, symbols, graph = module.graph.find_nodes(op="placeholder"), _SymbolTable(), fx.Graph()
    constants: dict[fx.Node, Any] = {}
    for index, value in signature:
        example = get_example(node := placeholders[index])
        if isinstance(value, float):
            constants |= {user: value for user in node.users if user.target == "item"}
        elif isinstance(value, tuple):
            for symbol, size in zip(_get_sizes_and_strides(example), value, strict=True):
                symbols.bind_symbol(symbol, size)
        else:
            symbols.bind_symbol(example, value)
            constants[node] = value

    values: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        constant = constants[node] if node in constants else _evaluate_constant(node, values, symbols)
        values[node] = constant
        if node.op == "placeholder" or (constant is None and not _has_no_effect(node, values)):
            copy = graph.node_copy(node, values.__getitem__)
            records = [
                symbols.describe_tensor(x) for x in (get_example(node) if is_tuple(node) else [get_example(node)])
            ]
            set_metadata(copy, *filter(None, records if all(records) else ()))
            values[node] = copy if constant is None else constant
    _discard_stale_metadata(graph)
    return graph


def _discard_stale_metadata(graph: fx.Graph) -> None:
    mutations = [node for node in graph.nodes if get_op_name(node) in _METADATA_MUTATIONS]
    if stale_ids := get_storage_ids(*[source for node in mutations for source in node.all_input_nodes]):
        for node in graph.nodes:
            if not stale_ids.isdisjoint(get_storage_ids(node)):
                set_metadata(node)
