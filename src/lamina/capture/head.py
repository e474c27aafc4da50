"""Finds a network's first and last layers from its traced graph, and changes its class count."""

import copy
from collections.abc import Sequence

import numpy as np

from lamina.capture.graph_module import GraphModule
from lamina.capture.tracer import trace_module
from lamina.core import tensor
from lamina.errors import ModelError, ShapeError
from lamina.graph import Node, Shape
from lamina.nn import Module, Parameter
from lamina.ops.matmul import Product


def find_weighted_layers(module: Module, input_shape: Shape) -> list[Module]:
    """The layers whose weights feed a convolution or matmul that the output depends on, in execution order."""
    return list(dict.fromkeys(_trace_layers(module, input_shape)[0].values()))


def find_head(module: Module, input_shape: Shape) -> list[Module]:
    """The weighted layers whose results reach the output through no other. Most networks have one."""
    layers, output = _trace_layers(module, input_shape)
    visited, queue = {output}, [output]
    for node in queue:
        if node not in layers:
            sources = [source for source in node.inputs if source not in visited]
            visited.update(sources)
            queue += sources
    return list(dict.fromkeys(layer for node, layer in layers.items() if node in visited))


def _trace_layers(module: Module, input_shape: Shape) -> tuple[dict[Node, Module], Node]:
    """Returns the layer that owns the weight of each convolution or matmul, and the output node."""
    trace = trace_module(module, (2, *input_shape))
    owners = {
        parameter._node: layer
        for layer in module.modules()
        for parameter in layer.parameters(recurse=False)
        if parameter.ndim > 1
    }
    activations, layers = set(trace.inputs), {}
    for node in trace.ops:
        owner = next((owners[source] for source in node.inputs if source in owners), None)
        if activations.isdisjoint(node.inputs):
            if owner is not None:  # a derived weight, such as a transposed or normalized one
                owners[node] = owner
            continue
        activations.add(node)
        if isinstance(node.op, Product) and owner is not None:
            layers[node] = owner
    return layers, trace.output


def resize_head(module: Module, input_shape: Shape, source_rows: Sequence[int | None]) -> None:
    """Resizes the head in place. Each entry of `source_rows` is the index of an old row, or None for zeros."""
    # On a copy first, so that an error leaves `module` unchanged.
    for target in copy.deepcopy(module), module:
        _resize_head(target, input_shape, source_rows)


def _resize_head(module: Module, input_shape: Shape, source_rows: Sequence[int | None]) -> None:
    heads, old_count = find_head(module, input_shape), trace_module(module, (2, *input_shape)).output.shape[1]
    message = (
        f"Cannot change the number of classes of {type(module).__name__}: it does not end in a single linear or "
        "convolutional layer with a row for each class. Build a new network, and load the other weights into it."
    )
    if len(heads) != 1 or any(parameter.shape[:1] != (old_count,) for parameter in heads[0].parameters()):
        raise ModelError(message)
    (head,) = heads
    indices = [old_count if row is None else row for row in source_rows]
    for name, parameter in list(head.named_parameters(recurse=False)):
        values = np.array(parameter.detach().cpu())
        rows = np.concatenate([values, np.zeros_like(values[:1])])[indices]
        head.register_parameter(name, Parameter(tensor(rows, device=parameter.device), parameter.requires_grad))
    for name in vars(head).keys() & {"out_features", "out_channels"}:
        setattr(head, name, len(indices))
    try:
        if isinstance(head, GraphModule):
            head._binding.graph.update_class_count(head._binding.path, old_count, len(indices))
        output_shape = trace_module(module, (2, *input_shape)).output.shape
    except ShapeError as error:
        raise ModelError(message) from error
    if output_shape[:2] != (2, len(indices)):
        raise ModelError(message)
