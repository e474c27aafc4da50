"""Finds the convolutions and linear layers of a graph, folds BatchNorm into them, and quantizes their operands."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lamina.capture.graph import Graph, GraphNode
from lamina.core import wrap_node
from lamina.errors import ModelError
from lamina.graph import PLACEHOLDER, Array, Node
from lamina.ops.convolution import CONV, CONV_INPUT_GRAD
from lamina.ops.elementwise import MUL
from lamina.ops.matmul import LINEAR
from lamina.ops.movement import Axis
from lamina.ops.normalization import BATCH_NORM
from lamina.ops.quantization import DEQUANTIZE, FAKE_QUANTIZE, QuantizationParams
from lamina.quantization.graph_editor import GraphEditor

_MAX_WEIGHT_LEVEL = 127
_MIN_WEIGHT_SCALE = 1e-30  # for a channel of zeros, since a scale must be positive
# Other layers gain nothing from integer kernels, so rounding their input would only lose accuracy.
_MIN_INPUT_CHANNELS, _MIN_PATCH_SIZE, _CHANNEL_MULTIPLE = 16, 32, 4


class Layer(NamedTuple):
    """A node of a graph whose weight and bias do not depend on the graph's inputs."""

    node_index: int
    node: GraphNode
    weight: Array
    bias: Array | None
    weight_name: str | None  # None if the graph computes the weight, or has it as a constant
    mac_count: int  # per sample

    @property
    def is_transposed(self) -> bool:
        return self.node.op is CONV_INPUT_GRAD

    @property
    def output_axis(self) -> Axis:
        """The weight's axis of output channels."""
        return Axis(int(self.is_transposed))

    @property
    def has_integer_kernel(self) -> bool:
        _, channel_count, *kernel = self.weight.shape
        is_wide = channel_count >= _MIN_INPUT_CHANNELS and channel_count * math.prod(kernel) >= _MIN_PATCH_SIZE
        is_dense = not self.is_transposed and getattr(self.node.attrs, "groups", 1) == 1
        return is_dense and is_wide and channel_count % _CHANNEL_MULTIPLE == 0

    def get_tensor_name(self, suffix: str) -> str | None:
        """The `state_dict` key of the tensor that has `suffix` in place of the weight's."""
        return self.weight_name and self.weight_name.removesuffix("weight") + suffix


class QuantizedLayer(NamedTuple):
    layer: Layer
    levels: Array
    scale: Array  # of each output channel
    input_gain: Array | None = None  # multiplies each input channel. The weight has been divided by it.
    bias_correction: Array | None = None  # cancels the mean effect of the weight's rounding
    input_params: QuantizationParams | None = None  # None if the input stays float32

    def compute_weight_error(self) -> Array:
        weight = DEQUANTIZE.compute_reference(self.layer.output_axis, self.levels, self.scale)
        return np.asarray((weight if self.input_gain is None else weight * self.input_gain) - self.layer.weight)


def _find_static_nodes(graph: Graph) -> dict[int, Node]:
    """Returns the nodes that depend on no input, by index."""
    static: dict[int, Node] = {}
    for index, (node, instance) in enumerate(zip(graph.nodes, graph.instantiate_nodes(1), strict=True)):
        if node.op is not PLACEHOLDER and all(source in static for source in node.inputs):
            static[index] = instance
    return static


def _read_values(node: Node) -> Array:
    return np.array(wrap_node(node).cpu())


def find_layers(graph: Graph) -> list[Layer]:
    static, instances, layers = _find_static_nodes(graph), graph.instantiate_nodes(1), []
    for index, node in enumerate(graph.nodes):
        if node.op not in (CONV, CONV_INPUT_GRAD, LINEAR) or index in static or instances[index].dtype != np.float32:
            continue
        if node.op and all(source in static for source in node.inputs[1:]):
            weight, *bias = [_read_values(static[source]) for source in node.inputs[1:]]
            stored = graph.nodes[node.inputs[1]]
            name = stored.attrs if stored.op is None and stored.attrs not in graph.constants else None
            if not np.isfinite(weight).all():
                raise ModelError(f"The weight {name or 'of a layer'} has NaN or infinity. Train the model again.")
            layers.append(
                Layer(index, node, weight, next(iter(bias), None), name, node.op.count_macs(instances[index]))
            )
    return layers


def fold_batch_norms(graph: Graph) -> Graph:
    """Merges each BatchNorm with fixed statistics into the layer before it, if it is that layer's only reader."""
    editor, static = GraphEditor(graph), _find_static_nodes(graph)
    layers = {layer.node_index: layer for layer in find_layers(graph) if not layer.is_transposed}
    read_counts = Counter([*graph.call.results, *[source for node in graph.nodes for source in node.inputs]])
    for index, (op, attrs, inputs) in enumerate(graph.nodes):
        if op is not BATCH_NORM or inputs[0] not in layers or read_counts[inputs[0]] > 1:
            continue
        if all(source in static for source in inputs[1:]):
            layer = layers[inputs[0]]
            mean, variance, gain, shift = [_read_values(static[source]).astype(np.float64) for source in inputs[1:]]
            factor = gain / np.sqrt(variance + attrs.eps)
            weight = layer.weight * factor.astype(np.float32).reshape(-1, *[1] * (layer.weight.ndim - 1))
            bias = ((0 if layer.bias is None else layer.bias) - mean) * factor + shift
            weight_index = editor.add_tensor(layer.weight_name, weight)
            bias_index = editor.add_tensor(layer.get_tensor_name("bias"), bias.astype(np.float32))
            editor.set_inputs(layer.node_index, layer.node.inputs[0], weight_index, bias_index)
            editor.replace_uses(index, layer.node_index)
    return editor.finish()


def quantize_weight(layer: Layer, input_gain: Array | None = None) -> QuantizedLayer:
    """Symmetric, with one scale per output channel."""
    weight = layer.weight if input_gain is None else layer.weight / input_gain
    magnitude = np.abs(weight).max(tuple(x for x in range(weight.ndim) if x != layer.output_axis.axis), keepdims=True)
    scale = np.maximum(magnitude / _MAX_WEIGHT_LEVEL, _MIN_WEIGHT_SCALE)
    return QuantizedLayer(layer, np.rint(weight / scale).astype(np.int8), scale.reshape(-1), input_gain)


def insert_quantizers(graph: Graph, quantized_layers: Iterable[QuantizedLayer]) -> Graph:
    editor = GraphEditor(graph)
    for layer, levels, scale, input_gain, bias_correction, input_params in quantized_layers:
        index, (x, _, *bias) = layer.node_index, layer.node.inputs
        if input_gain is not None:
            x = editor.insert_op(
                index, MUL, None, x, editor.add_tensor(layer.get_tensor_name("input_gain"), input_gain)
            )
        if input_params:
            x = editor.insert_op(index, FAKE_QUANTIZE, input_params, x)
        if bias_correction is not None:
            values = bias_correction if layer.bias is None else layer.bias + bias_correction
            bias = [editor.add_tensor(layer.get_tensor_name("bias"), values)]
        levels_index = editor.add_tensor(layer.weight_name, levels)
        scale_index = editor.add_tensor(layer.get_tensor_name("weight_scale"), scale)
        weight = editor.insert_op(index, DEQUANTIZE, layer.output_axis, levels_index, scale_index)
        editor.set_inputs(index, x, weight, *bias)
    return editor.finish()
