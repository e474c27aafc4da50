"""Replaces the subgraphs into which exporters decompose a layer by that layer, so that it reaches the same kernels."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lamina.graph import Array, Shape
from lamina.onnx.importer.elementwise import is_pytorch_hardsigmoid
from lamina.onnx.importer.graph import OnnxGraph, OnnxNode
from lamina.onnx.importer.rules import to_ints
from lamina.ops.quantization import QuantizationParams

# A pattern is a variable, a number, or a tuple of an op type and the patterns of its first inputs. A variable that
# starts with "#" matches only constants. "Op:name" binds the node itself.
type Pattern = str | float | tuple[Any, ...]
type Match = dict[str, Any]


def _list_products(a: Pattern, b: Pattern, c: Pattern) -> list[Pattern]:
    return [("Mul", ("Mul", a, b), c), ("Mul", ("Mul", a, c), b), ("Mul", ("Mul", b, c), a)]


_ERF_GATES = [("Add", ("Erf", scaled), 1) for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5)))]
_TANH_GATES = [
    ("Add", ("Tanh", ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), math.sqrt(2 / math.pi))), 1)
    for cube in (("Pow", "x", 3), ("Mul", ("Mul", "x", "x"), "x"))
]
_RELU6_GATE = ("Clip", ("Add", "x", 3), 0, 6)
_ACTIVATIONS: list[tuple[str, dict[str, str], list[Pattern]]] = [
    ("SiLU", {}, [("Mul", "x", ("Sigmoid", "x"))]),
    ("Mish", {}, [("Mul", "x", ("Tanh", ("Softplus", "x")))]),
    ("Gelu", {}, [pattern for gate in _ERF_GATES for pattern in _list_products("x", gate, 0.5)]),
    ("Gelu", {"approximate": "tanh"}, [pattern for gate in _TANH_GATES for pattern in _list_products("x", gate, 0.5)]),
    ("HardSwish", {}, [("Mul", "x", ("Div", _RELU6_GATE, 6)), ("Div", ("Mul", "x", _RELU6_GATE), 6)]),
]
_CENTERED = ("Sub", "x", ("ReduceMean:mean", "x"))
_LAYER_NORMS = [
    ("Div", _CENTERED, ("Sqrt", ("Add", ("ReduceMean:variance", square), "#eps")))
    for square in (("Pow", _CENTERED, 2), ("Mul", _CENTERED, _CENTERED))
]
_GROUP_NORM = ("Reshape:restore", ("InstanceNormalization:norm", ("Reshape", "x", "#grouped"), "#ones", "#zeros"), "to")


def _add_affine(pattern: Pattern) -> Pattern:
    return ("Add", ("Mul", pattern, "#weight"), "#bias")


class _Rewriter:
    """Each `fuse_` method returns the replacement of a node, or None. Bypassed nodes stay until they are unused."""

    def __init__(self, graph: OnnxGraph, shapes: Mapping[str, Shape]) -> None:
        self.constants, self.nodes, self._shapes = dict(graph.constants), list[OnnxNode](), shapes
        self._producers: dict[str, OnnxNode] = {}

    def add_node(self, node: OnnxNode) -> None:
        self._producers.update(dict.fromkeys(filter(None, node.outputs), node))
        for fuse in _FUSIONS.get(node.op_type, ()):
            if replacement := fuse(self, node):
                self._producers[node.outputs[0]] = node = replacement
                break
        self.nodes.append(node)

    def _add_constant(self, node: OnnxNode, role: str, values: Array) -> str:
        self.constants[name := f"{node.outputs[0]}\0{role}"] = values
        return name

    def _match(self, pattern: Pattern, name: str, bound: Match) -> Iterator[Match]:
        constant = self.constants.get(name)
        if isinstance(pattern, str):
            if bound.get(pattern, name) == name and (constant is not None or pattern[0] != "#"):
                yield bound | {pattern: name}
        elif not isinstance(pattern, tuple):
            is_number = constant is not None and constant.shape in ((), (1,))
            if is_number and math.isclose(np.asarray(constant).item(), pattern, rel_tol=1e-6):
                yield bound
        elif (node := self._producers.get(name)) and len(node.inputs) >= len(pattern) - 1:
            op_type, _, label = pattern[0].partition(":")
            if node.op_type != op_type or (label and bound.get(label, node) is not node):
                return
            for inputs in [node.inputs, node.inputs[::-1]] if op_type in ("Add", "Mul") else [node.inputs]:
                matches = [bound | {label: node}]
                for operand, source in zip(pattern[1:], inputs, strict=False):
                    matches = [extended for match in matches for extended in self._match(operand, source, match)]
                yield from matches

    def _find_match(self, node: OnnxNode, *patterns: Pattern) -> Match | None:
        return next((match for pattern in patterns for match in self._match(pattern, node.outputs[0], {})), None)

    def fuse_activation(self, node: OnnxNode) -> OnnxNode | None:
        for op_type, attributes, patterns in _ACTIVATIONS:
            if match := self._find_match(node, *patterns):
                return replace(node, op_type=op_type, inputs=(match["x"],), attributes=attributes)
        match = self._find_match(node, ("Mul", "x", ("HardSigmoid:gate", "x")))
        if match and is_pytorch_hardsigmoid(match["gate"]):
            return replace(node, op_type="HardSwish", inputs=(match["x"],))
        return None

    def _reduces_last_axis(self, node: OnnxNode) -> bool:
        axes = self.constants.get(node.inputs[1], ()) if any(node.inputs[1:]) else node.get("axes", ())
        last_axis = len(self._shapes.get(node.inputs[0], ())) - 1
        return bool(node.get("keepdims", 1)) and to_ints(axes) in ((-1,), (last_axis,))

    def fuse_layer_norm(self, node: OnnxNode) -> OnnxNode | None:
        match = self._find_match(node, *map(_add_affine, _LAYER_NORMS))
        if not match or not (self._reduces_last_axis(match["mean"]) and self._reduces_last_axis(match["variance"])):
            return None
        eps, weight, bias = (self.constants[match[key]] for key in ("#eps", "#weight", "#bias"))
        if eps.size != 1 or weight.ndim != 1 or bias.ndim != 1:
            return None
        inputs = match["x"], match["#weight"], match["#bias"]
        return replace(node, op_type="LayerNormalization", inputs=inputs, attributes={"epsilon": eps.item()})

    def fuse_group_norm(self, node: OnnxNode) -> OnnxNode | None:
        if not (match := self._find_match(node, _add_affine(_GROUP_NORM))):
            return None
        grouped, ones, zeros, weight, bias = (
            self.constants[match[key]] for key in ("#grouped", "#ones", "#zeros", "#weight", "#bias")
        )
        x, target = match["x"], self._producers.get(match["to"])
        is_restored = (target and (target.op_type, target.inputs, target.attributes) == ("Shape", (x,), {})) or (
            x in self._shapes and self._shapes[x] == self._shapes[match["restore"].outputs[0]]
        )
        is_plain = to_ints(grouped) == (0, len(ones), -1) and (ones == 1).all() and not zeros.any()
        is_per_channel = weight.shape == bias.shape == (weight.size, 1, 1) and weight.size % len(ones) == 0
        if not (is_restored and is_plain and is_per_channel and len(self._shapes.get(x, range(4))) == 4):
            return None
        inputs = x, self._add_constant(node, "weight", weight.ravel()), self._add_constant(node, "bias", bias.ravel())
        attributes = {**match["norm"].attributes, "num_groups": len(ones)}
        return replace(node, op_type="GroupNormalization", inputs=inputs, attributes=attributes)

    def _transpose_weight(self, node: OnnxNode, name: str) -> str | None:
        """Returns the name of the transpose of a constant matrix, which may be quantized."""
        producer = self._producers.get(name)
        is_quantized = producer is not None and producer.op_type == "DequantizeLinear"
        matrix = self.constants.get(producer.inputs[0] if producer and is_quantized else name)
        if matrix is None or matrix.ndim != 2:
            return None
        transposed = self._add_constant(node, "weight", matrix.T)
        if not (producer and is_quantized):
            return transposed
        attributes = {**producer.attributes, "axis": 1 - producer.get("axis", 1) % 2}
        inputs, outputs = (transposed, *producer.inputs[1:]), (f"{transposed}\0dequantized",)
        self.nodes.append(replace(producer, inputs=inputs, outputs=outputs, attributes=attributes))
        return outputs[0]

    def fuse_matmul(self, node: OnnxNode) -> OnnxNode | None:
        weight = self._transpose_weight(node, node.inputs[1])
        return replace(node, op_type="Linear", inputs=(node.inputs[0], weight)) if weight else None

    def fuse_gemm(self, node: OnnxNode) -> OnnxNode | None:
        if node.get("transB") or not (weight := self._transpose_weight(node, node.inputs[1])):
            return None
        inputs = node.inputs[0], weight, *node.inputs[2:]
        return replace(node, inputs=inputs, attributes={**node.attributes, "transB": 1})

    def fuse_bias(self, node: OnnxNode) -> OnnxNode | None:
        match = self._find_match(node, ("Add", ("Linear:linear", "x", "#weight"), "#bias"))
        if not match or match["linear"].inputs[2:]:
            return None
        if self.constants[match["#bias"]].shape != self.constants[match["#weight"]].shape[:1]:
            return None
        inputs = match["x"], match["#weight"], match["#bias"]
        return replace(node, op_type="Linear", name=match["linear"].name, inputs=inputs)

    def fuse_padding(self, node: OnnxNode) -> OnnxNode | None:
        match = self._find_match(node, ("Conv", ("Pad:pad", "x", "#pads")))
        if not match or node.get("auto_pad", "NOTSET") != "NOTSET":
            return None
        pad, widths = match["pad"], self.constants[match["#pads"]]
        is_zero = not any(pad.inputs[2:3]) or not np.any(self.constants.get(pad.inputs[2], 1))
        if pad.get("mode", "constant") != "constant" or not is_zero or any(pad.inputs[3:]) or widths.size != 8:
            return None
        if (widths := widths.reshape(2, 4))[:, :2].any() or widths.min() < 0:
            return None
        attributes = {**node.attributes, "pads": (widths[:, 2:].ravel() + node.get("pads", 0)).tolist()}
        return replace(node, inputs=(match["x"], *node.inputs[1:]), attributes=attributes)

    def _get_quantization_params(self, node: OnnxNode) -> QuantizationParams | None:
        scale = self.constants.get(node.inputs[1])
        has_default = not any(node.inputs[2:]) and not node.get("output_dtype")
        zero_point = np.zeros((), np.uint8) if has_default else self.constants.get((*node.inputs, "")[2])
        if scale is None or zero_point is None or (scale.size, zero_point.nbytes) != (1, 1):
            return None
        return QuantizationParams(scale.item(), zero_point.item() + 128 * (zero_point.dtype.kind == "i"))

    def fuse_quantization(self, node: OnnxNode) -> OnnxNode | None:
        match = self._find_match(node, ("DequantizeLinear", ("QuantizeLinear:quantize", "x")))
        params = self._get_quantization_params(node)
        if not match or not params or params != self._get_quantization_params(match["quantize"]):
            return None
        return replace(node, op_type="FakeQuantize", inputs=(match["x"],), attributes={"params": params})


_FUSIONS: dict[str, list[Callable[[_Rewriter, OnnxNode], OnnxNode | None]]] = {
    "Add": [_Rewriter.fuse_bias, _Rewriter.fuse_layer_norm, _Rewriter.fuse_group_norm],
    "Conv": [_Rewriter.fuse_padding],
    "DequantizeLinear": [_Rewriter.fuse_quantization],
    "Div": [_Rewriter.fuse_activation],
    "Gemm": [_Rewriter.fuse_gemm],
    "MatMul": [_Rewriter.fuse_matmul],
    "Mul": [_Rewriter.fuse_activation],
}


def fuse_patterns(graph: OnnxGraph, shapes: Mapping[str, Shape]) -> OnnxGraph:
    """`shapes` has the shapes of values at one batch size, if they are known."""
    rewriter = _Rewriter(graph, shapes)
    for node in graph.nodes:
        rewriter.add_node(node)
    return replace(graph, nodes=tuple(rewriter.nodes), constants=rewriter.constants).remove_unused()
