"""Per-layer shapes, costs and receptive fields, read from a module's captured graph."""

import math
from collections import Counter
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import numpy as np

from lamina.analysis.hooks import ROOT_NAME, make_no_output_error, name_call
from lamina.analysis.receptive_field import ReceptiveField, compute_receptive_fields
from lamina.capture.graph import Call
from lamina.capture.tracer import trace_module
from lamina.errors import CaptureError, SettingsError
from lamina.graph import Array, Shape
from lamina.nn import Module
from lamina.ops.convolution import CONV
from lamina.ops.matmul import LINEAR


@dataclass(frozen=True)
class Layer:
    """One call of a module, for one image. The costs exclude those of its children."""

    name: str
    kind: str
    output_shape: Shape
    parameters: int
    macs: int
    activation_bytes: int
    axis_fields: ReceptiveField = field(repr=False)
    is_container: bool = field(repr=False)  # it only calls its children
    follows_convolution: bool = field(repr=False)
    depth: int = field(repr=False)  # the number of enclosing module calls

    @property
    def receptive_field(self) -> int | None:
        """The extent in input pixels, padding included, that one output depends on, along the longer axis."""
        return max((math.ceil(round(axis_field.size, 6)) for axis_field in self.axis_fields), default=None)

    @property
    def stride(self) -> float | None:
        """The distance in input pixels between adjacent outputs, or None if the output has no spatial axes."""
        stride = max(
            (axis_field.stride for axis_field in self.axis_fields if axis_field.axis is not None), default=None
        )
        return int(stride) if stride and stride == int(stride) else stride

    @property
    def is_map(self) -> bool:
        """Whether the output is a feature map with more than one position."""
        return math.prod(self.output_shape[1:]) > 1

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        keys = ("name", "kind", "output_shape", "parameters", "macs", "activation_bytes", "receptive_field", "stride")
        return {key: getattr(self, key) for key in keys} | {"output_shape": list(self.output_shape)}


class LayerStats:
    """The layers of `module` in the order in which they return. `source` is the input of `trace_module`."""

    def __init__(self, module: Module, source: Shape | Array) -> None:
        graph = trace_module(module, source, record_modules=True, keep_unused=True).to_graph()
        if not graph.call.results:
            raise make_no_output_error(module)
        self._nodes, self._modules = graph.instantiate_nodes(1), dict(module.named_modules())
        ops = [node for node, entry in zip(self._nodes, graph.nodes, strict=True) if entry.inputs]
        self._receptive_fields = compute_receptive_fields(self._nodes[0], ops)
        self._call_counts: Counter[str] = Counter()
        self._counted_parameters: set[int] = set()
        self._has_convolution = False
        self.first_weights = next((node.inputs[1] for node in ops if node.op in (CONV, LINEAR)), None)
        self.layers: list[Layer] = []
        self._add_call(graph.call, 0)

    def _add_call(self, call: Call, depth: int) -> None:
        own_nodes = []
        for item in call.body:
            if isinstance(item, Call):
                self._add_call(item, depth + 1)
            else:
                own_nodes.append(self._nodes[item])
                self._has_convolution |= self._nodes[item].op is CONV
        module, output = self._modules[call.module], self._nodes[call.results[0]]
        # The parameters of a module that is never called count as the root's.
        parameters = [x for x in module.parameters(recurse=not call.module) if id(x) not in self._counted_parameters]
        self._counted_parameters.update(map(id, parameters))
        parameter_count = sum(parameter.numel() for parameter in parameters)
        layer = Layer(
            name=name_call(call.module or ROOT_NAME, self._call_counts),
            kind=type(module).__name__,
            output_shape=output.shape[1:],
            parameters=parameter_count,
            macs=sum(node.op.count_macs(node) for node in own_nodes if node.op and node in self._receptive_fields),
            activation_bytes=output.size * output.dtype.itemsize if output in own_nodes else 0,
            axis_fields=self._receptive_fields.get(output, ()),
            is_container=bool(module._modules) and not own_nodes and not parameter_count,
            follows_convolution=self._has_convolution,
            depth=depth,
        )
        self.layers.append(layer)

    def __getitem__(self, name: str) -> Layer:
        layers = {layer.name: layer for layer in self.layers}
        if name not in layers:
            suggestions = get_close_matches(str(name), layers) or list(layers)[:3]
            raise SettingsError(
                f"There is no layer {name!r}. Try {', '.join(suggestions)}; `lamina summary` lists them all."
            )
        return layers[name]

    def select_layer(self, name: str | None) -> Layer | None:
        """Returns the layer `name`, or for None the last spatial feature map after a convolution, if there is one."""
        if name is not None:
            return self[name]
        maps = [layer for layer in self.layers[:-1] if layer.follows_convolution and layer.is_map]
        rank = len(self._nodes[0].shape) - 1
        return next((layer for layer in reversed(maps) if len(layer.output_shape) == rank), None)


def compute_layer_stats(module: Module, input_shape: Shape) -> LayerStats:
    """A module that branches on tensor values is traced on an image of zeros."""
    try:
        return LayerStats(module, (1, *input_shape))
    except CaptureError:
        return LayerStats(module, np.zeros((1, *input_shape), np.float32))
