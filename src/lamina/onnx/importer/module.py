"""The module that interprets an ONNX graph. Each op on tensors is a child, so hooks and analysis see it as a layer."""

import re
from collections import Counter
from functools import cache
from typing import Any

import numpy as np

from lamina.core import Tensor, tensor
from lamina.core.operands import convert_dtype
from lamina.errors import ShapeError
from lamina.nn import Module, Parameter
from lamina.onnx.importer.graph import InputInfo, OnnxGraph, OnnxNode
from lamina.onnx.importer.interpreter import Value, evaluate_node, find_static_nodes, run_node
from lamina.onnx.importer.rules import RULES, to_tensor

_WEIGHTED_OP_TYPES = re.compile("Conv|ConvTranspose|Gemm|Linear|PRelu|(Batch|Group|Instance|Layer)Normalization")
_WEIGHT_NAMES = {1: "weight", 2: "bias", 3: "running_mean", 4: "running_var"}  # by input index
_QDQ_OP_TYPES = ("QuantizeLinear", "DequantizeLinear")


class OnnxLayer(Module):
    """One node. It owns its weights, and takes its other inputs as arguments."""

    _node: OnnxNode
    _weight_names: dict[int, str]  # by input index

    def forward(self, *arguments: Value | None) -> Any:
        remaining, names = iter(arguments), map(self._weight_names.get, range(len(self._node.inputs)))
        results = run_node(self._node, [getattr(self, name) if name else next(remaining) for name in names])
        return results if len(results) > 1 else results[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_layer, (self._node.op_type,), self.__getstate__()


@cache
def _make_layer_class(op_type: str) -> type[OnnxLayer]:
    """Summaries show the name of a layer's class."""
    return type(op_type, (OnnxLayer,), {})


def _make_layer(op_type: str) -> OnnxLayer:
    return _make_layer_class(op_type)()


class OnnxModule(Module):
    """An imported ONNX model. It takes a tensor for each of `inputs`, and returns a tensor or a tuple of them.

    It computes the same in training and evaluation mode. `metadata` holds the file's `metadata_props`.
    """

    def __init__(self, graph: OnnxGraph, output_names: tuple[str, ...]) -> None:
        self.inputs, self.output_names, self.metadata = graph.inputs, output_names, dict(graph.metadata)
        self.producer = graph.producer
        static_nodes, weights, name_counts = find_static_nodes(graph), dict[str, Tensor](), Counter[str]()
        steps: list[tuple[OnnxNode, str | None, tuple[str, ...]]] = []  # the node, its layer, and the arguments
        for node in graph.nodes:
            if node in static_nodes:
                steps.append((node, None, node.inputs))
                continue
            layer, name = _build_layer(node, graph, weights), self._choose_layer_name(node, name_counts)
            self.add_module(name, layer)
            steps.append((node, name, tuple(x for i, x in enumerate(node.inputs) if i not in layer._weight_names)))
        used_names = {*graph.outputs, *[name for _, _, arguments in steps for name in arguments]}
        self._constants = {name: value for name, value in graph.constants.items() if name in used_names}
        self._steps, self._outputs = tuple(steps), graph.outputs

    def _choose_layer_name(self, node: OnnxNode, counts: Counter[str]) -> str:
        name = stem = re.sub(r"\W+", "_", node.name[-200:]).strip("_") or node.op_type
        while hasattr(self, name):
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        return name

    def forward(self, *inputs: Tensor) -> Any:
        if len(inputs) != len(self.inputs):
            names = [info.name for info in self.inputs]
            raise ShapeError(f"expects the {len(names)} input(s) {names!r:.200} but got {len(inputs)}.")
        values: dict[str, Any] = dict(self._constants)
        values.update((info.name, _validate_input(info, x)) for info, x in zip(self.inputs, inputs, strict=True))
        for node, layer_name, argument_names in self._steps:
            arguments = [values[name] if name else None for name in argument_names]
            results = getattr(self, layer_name)(*arguments) if layer_name else evaluate_node(node, arguments)
            values.update(zip(node.outputs, results if isinstance(results, tuple) else [results], strict=False))
        outputs = tuple(to_tensor(values[name]) for name in self._outputs)
        return outputs if len(outputs) > 1 else outputs[0]


def _build_layer(node: OnnxNode, graph: OnnxGraph, weights: dict[str, Tensor]) -> OnnxLayer:
    """`weights` collects the tensor of each constant, so that layers share it."""
    layer = _make_layer(node.op_type)
    layer._node, layer._weight_names = node, {}
    for index, source in enumerate(node.inputs):
        values = graph.constants.get(source)
        if values is None or not values.ndim or not RULES[node.op_type].takes_tensor(index):
            continue
        name = (_WEIGHTED_OP_TYPES.fullmatch(node.op_type) and _WEIGHT_NAMES.get(index)) or f"input{index}"
        if source not in weights:
            is_trainable = values.dtype.kind == "f" and "running" not in name and node.op_type not in _QDQ_OP_TYPES
            weights[source] = Parameter(tensor(values)) if is_trainable else tensor(values)
        if isinstance(weight := weights[source], Parameter):
            layer.register_parameter(name, weight)
        else:
            layer.register_buffer(name, weight)
        layer._weight_names[index] = name
    return layer


def _validate_input(info: InputInfo, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"An ONNX module takes tensors, not {type(x).__name__}. Use lamina.tensor or lamina.freeze.")
    shape = info.shape
    if shape is not None and (x.ndim != len(shape) or any(n not in (None, x.size(i)) for i, n in enumerate(shape))):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ShapeError(
            f"expects shape ({expected}) for its input {info.name!r:.80} but got {tuple(x.shape)}. "
            "Pass that shape, or export the model again with dynamic axes."
        )
    return convert_dtype(x, np.dtype(info.dtype))
