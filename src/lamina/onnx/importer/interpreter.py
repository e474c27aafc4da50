"""Runs ONNX nodes on tensors, and evaluates those that depend only on constants and shapes in NumPy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from lamina.capture.graph import TensorSpec
from lamina.core import Tensor, no_grad, scheduler, wrap_node
from lamina.errors import LaminaError, ShapeError, UnsupportedError
from lamina.graph import PLACEHOLDER, SCALAR, Array, Node, topological_sort
from lamina.onnx.importer import elementwise, nn_ops, resize, tensor_ops  # noqa: F401  (they register their rules)
from lamina.onnx.importer.graph import OnnxGraph, OnnxNode
from lamina.onnx.importer.rules import MAX_ELEMENTS, RULES, check_size, to_tensor

type Value = Tensor | Array  # an array is static: it does not depend on the values of the inputs

SHAPE_OP_TYPES = ("Shape", "Size")
_BROADCASTING_OP_TYPES = ("ConstantOfShape", "Expand", "Tile")
_MAX_FOLDED_BYTES, _MAX_FOLDED_MACS = 2**31, 2**30  # in all while loading; in one op
# Invalid attributes reach rules and shape functions, which raise ordinary exceptions.
_RULE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


@contextmanager
def _name_node_in_errors(node: OnnxNode) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{node}: {error}") from None
    except _RULE_ERRORS as error:
        cause = str(error) if isinstance(error, LaminaError) else f"invalid inputs or attributes ({error!r:.200})"
        raise ShapeError(f"{node}: {cause}") from error


def make_placeholder(value: Array | TensorSpec) -> Tensor:
    return wrap_node(TensorSpec(value.shape, np.dtype(value.dtype).name).make_placeholder())


def run_node(
    node: OnnxNode, inputs: Sequence[Value | None], convert: Callable[[Array], Tensor] = to_tensor
) -> tuple[Value, ...]:
    """Returns a value for each of `node.outputs`. `convert` makes a tensor of an array, where the rule needs one."""
    rule = RULES[node.op_type]
    arguments = [
        convert(value) if isinstance(value, np.ndarray) and rule.takes_tensor(index) else value
        for index, value in enumerate(inputs)
    ]
    with _name_node_in_errors(node):
        result = rule.function(node, *arguments)
        results = result[: len(node.outputs)] if isinstance(result, tuple) else (result,)
        if any(node.outputs[len(results) :]):
            raise UnsupportedError(f"its output {node.outputs[-1]!r:.80} is not supported")
        for value in results:
            check_size(tuple(value.shape), MAX_ELEMENTS)
    return results


def evaluate_node(node: OnnxNode, inputs: Sequence[Value | None]) -> tuple[Array, ...]:
    """Computes a static node. Its rule records ops on placeholders, so that sizes are checked before anything runs."""
    arrays: dict[Node, Any] = {}

    def bind_placeholder(array: Array) -> Tensor:
        placeholder = make_placeholder(array)
        arrays[placeholder._node] = array
        return placeholder

    def get_array(source: Node) -> Any:
        if source in arrays:
            return arrays[source]
        return np.asarray(source.value).astype(source.dtype) if source.op is SCALAR else source.value.array()

    with no_grad(), scheduler.capture_scope():
        results = run_node(node, inputs, bind_placeholder)
    with _name_node_in_errors(node), np.errstate(all="ignore"):
        for step in topological_sort([value._node for value in results if isinstance(value, Tensor)]):
            if step.op and step.op is not PLACEHOLDER:
                check_size(step.shape)
                if step.op.count_macs(step) > _MAX_FOLDED_MACS:
                    raise ShapeError(f"a constant needs more than {_MAX_FOLDED_MACS:,} multiply-accumulates")
                arrays[step] = np.asarray(
                    step.op.compute_reference(step.attrs, *map(get_array, step.inputs)), step.dtype
                )
    return tuple(get_array(value._node) if isinstance(value, Tensor) else value for value in results)


def _is_quantized_weight(node: OnnxNode, constants: Mapping[str, Array]) -> bool:
    """These stay int8, so that a back end can multiply integers."""
    if node.op_type != "DequantizeLinear" or node.inputs[0] not in constants:
        return False
    return elementwise.is_symmetric_int8(constants[node.inputs[0]], constants.get((*node.inputs, "")[2]))


def fold_constants(graph: OnnxGraph) -> OnnxGraph:
    """Evaluates the nodes whose inputs are all constants, and bypasses Identity nodes."""
    constants, aliases, nodes, byte_count = dict(graph.constants), dict[str, str](), [], 0
    for node in graph.nodes:
        node = replace(node, inputs=tuple(aliases.get(name, name) for name in node.inputs))
        is_constant = all(name in constants for name in node.inputs if name)
        if node.op_type == "Identity" and is_constant:  # an exporter's deduplication of equal weights
            constants[node.outputs[0]] = constants[node.inputs[0]]
        elif node.op_type == "Identity":
            aliases[node.outputs[0]] = node.inputs[0]
        elif is_constant and not _is_quantized_weight(node, constants):
            results = evaluate_node(node, [constants.get(name) for name in node.inputs])
            constants.update((name, value) for name, value in zip(node.outputs, results, strict=False) if name)
            if (byte_count := byte_count + sum(value.nbytes for value in results)) > _MAX_FOLDED_BYTES:
                raise ValueError(f"its computed constants exceed the limit of {_MAX_FOLDED_BYTES // 2**30} GiB")
        else:
            nodes.append(node)
    outputs = tuple(aliases.get(name, name) for name in graph.outputs)
    return replace(graph, nodes=tuple(nodes), constants=constants, outputs=outputs).remove_unused()


def find_static_nodes(graph: OnnxGraph) -> set[OnnxNode]:
    """The nodes that `evaluate_node` runs. Raises UnsupportedError if a shape depends on the values of the inputs."""
    required: set[str] = set()  # the values that must be arrays
    for node in reversed(graph.nodes):
        if required.isdisjoint(node.outputs):
            required.update(name for i, name in enumerate(node.inputs) if i in RULES[node.op_type].static_inputs)
        elif node.op_type not in SHAPE_OP_TYPES:
            required.update(node.inputs)
        required.discard("")
    static_names, static_nodes = {"", *graph.constants}, set()
    for node in graph.nodes:
        for index in RULES[node.op_type].static_inputs:
            if not static_names.issuperset(node.inputs[index : index + 1]):
                raise UnsupportedError(f"{node}: input {index} must depend only on constants and shapes, not on data")
        # A broadcast stays lazy if it can: its array would be large, and a different constant at each batch size.
        is_lazy = node.op_type in (*_BROADCASTING_OP_TYPES, "DequantizeLinear") and required.isdisjoint(node.outputs)
        if node.op_type in SHAPE_OP_TYPES or (static_names.issuperset(node.inputs) and not is_lazy):
            static_names.update(node.outputs)
            static_nodes.add(node)
    return static_nodes


class DryRun:
    """Records a graph on placeholders, for its shapes and static values. Nothing else is computed."""

    def __init__(self, graph: OnnxGraph, batch_size: int) -> None:
        """Every input must have a known shape, apart from axis 0."""
        self.values: dict[str, Value] = dict(graph.constants)
        self.inputs: list[Node] = []
        for name, shape, dtype in graph.inputs:
            assert shape is not None
            sizes = tuple(batch_size if size is None else size for size in shape)
            with scheduler.capture_scope():
                self.values[name] = placeholder = make_placeholder(TensorSpec(sizes, dtype))
            self.inputs.append(placeholder._node)
        self._static_nodes = find_static_nodes(graph)

    def get_inputs(self, node: OnnxNode) -> list[Value | None]:
        return [self.values[name] if name else None for name in node.inputs]

    def add_node(self, node: OnnxNode, replacement: OnnxNode | None = None) -> None:
        """Records `node`, or its `replacement`."""
        is_static, node = node in self._static_nodes, replacement or node
        with no_grad(), scheduler.capture_scope():
            inputs = self.get_inputs(node)
            results = evaluate_node(node, inputs) if is_static else run_node(node, inputs, make_placeholder)
        self.values.update(zip(node.outputs, results, strict=False))
