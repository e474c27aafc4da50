"""Frees the batch size of a graph that fixes it, if static analysis proves that each sample's result is unchanged."""

import math
from dataclasses import replace

import numpy as np

from lamina.capture.batch_independence import prove_independence
from lamina.core import Tensor
from lamina.errors import LaminaError
from lamina.graph import Array, Shape, topological_sort
from lamina.onnx.importer.graph import OnnxGraph, OnnxNode
from lamina.onnx.importer.interpreter import DryRun, Value
from lamina.onnx.importer.tensor_ops import find_slices

_PROBE_BATCH_SIZES = (13, 17)  # primes, so that no other axis is likely to be a multiple
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}  # their effect shows in the result's shape


def free_batch_axis(graph: OnnxGraph, original: DryRun) -> OnnxGraph:
    """Returns a graph for any size of axis 0, or else `graph`. `original` is its run at the declared shapes."""
    batch_sizes = {info.shape[0] if info.shape else None for info in graph.inputs}
    if len(batch_sizes) != 1 or not (batch_size := batch_sizes.pop()):
        return graph
    probe_size = next(size for size in _PROBE_BATCH_SIZES if size != batch_size)
    inputs = tuple(info._replace(shape=(None, *(info.shape or ())[1:])) for info in graph.inputs)
    probe, nodes, constants = DryRun(replace(graph, inputs=inputs), probe_size), [], dict(graph.constants)
    try:
        for node in graph.nodes:
            replacement, new_constants = _generalize_node(node, original, probe)
            constants |= new_constants
            probe.values |= new_constants
            probe.add_node(node, replacement)
            results = {name: probe.values[name] for name in node.outputs if name}
            if isinstance(results[node.outputs[0]], Tensor):
                if not _is_same_call(replacement, original, probe):
                    return graph
            elif all(np.array_equal(np.asarray(original.values[name]), np.asarray(x)) for name, x in results.items()):
                constants |= {name: np.asarray(value) for name, value in results.items()}  # sizes of the other axes
                continue
            nodes.append(replacement)
        outputs = [probe.values[name] for name in graph.outputs]
        output_nodes = [value._node for value in outputs if isinstance(value, Tensor)]
        has_rows = all(value.shape[:1] == (probe_size,) for value in outputs) and len(output_nodes) == len(outputs)
        if has_rows and prove_independence(probe.inputs, topological_sort(output_nodes), output_nodes):
            return replace(graph, inputs=inputs, nodes=tuple(nodes), constants=constants).remove_unused()
    except LaminaError:  # the graph is invalid at the probe's batch size, or mixes samples
        pass
    return graph


def _generalize_node(node: OnnxNode, original: DryRun, probe: DryRun) -> tuple[OnnxNode, dict[str, Array]]:
    """Removes the batch size from a target shape or from scatter indices. Also returns the new constants."""
    source = probe.values[node.inputs[0]] if node.op_type in ("Reshape", "Resize", "ScatterND") else None
    if not isinstance(source, Tensor):
        return node, {}
    if node.op_type == "ScatterND":
        indices = np.asarray(original.values[node.inputs[1]])
        slices = find_slices(indices) if indices.min(initial=0) >= 0 else None
        if not slices or slices[0] != (0, len(original.values[node.inputs[0]]), 1):
            return node, {}
        return replace(node, op_type="SliceScatter", inputs=node.inputs[::2], attributes={"slices": slices[1:]}), {}
    name, target = f"{node.outputs[0]}\0target", tuple(original.values[node.outputs[0]].shape)
    if node.op_type == "Resize":
        if not any(node.inputs[3:]) or node.get("axes") or node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            return node, {}
        attributes = {**node.attributes, "axes": list(range(2, len(target)))}
        return replace(node, inputs=(node.inputs[0], "", "", name), attributes=attributes), {name: np.array(target[2:])}
    axis = _find_batch_axis(tuple(original.values[node.inputs[0]].shape), source._meta.shape, target)
    sizes = np.array([-1 if index == axis else size for index, size in enumerate(target)], np.int64)
    return replace(node, inputs=(node.inputs[0], name)), {name: sizes}


def _find_batch_axis(shape: Shape, probe_shape: Shape, target: Shape) -> int | None:
    """The axis of `target` that starts where the batch axis of `shape` does."""
    for axis, (size, probe_size) in enumerate(zip(shape, probe_shape, strict=True)):
        if size != probe_size:
            return next((i for i in range(len(target)) if math.prod(target[:i]) == math.prod(shape[:axis])), None)
    return None


def _is_same_call(node: OnnxNode, original: DryRun, probe: DryRun) -> bool:
    """Whether the static inputs of `node` are the same at both batch sizes, and its results differ in one axis."""
    for index, name in enumerate(node.inputs):
        before, after = original.values.get(name), probe.values.get(name)
        is_compared = name and isinstance(before, np.ndarray) and index != _SHAPE_INPUTS.get(node.op_type)
        if is_compared and before is not after and not np.array_equal(np.asarray(before), np.asarray(after)):
            return False
    sizes = original.inputs[0].shape[0], probe.inputs[0].shape[0]
    names = original.values.keys() & set(node.outputs) - {""}  # pattern fusion may have added a transposed weight
    return all(_is_scaled(original.values[name], probe.values[name], *sizes) for name in names)


def _is_scaled(before: Value, after: Value, batch_size: int, probe_size: int) -> bool:
    changes = [(old, new) for old, new in zip(before.shape, after.shape, strict=False) if old != new]
    is_proportional = all(old * probe_size == new * batch_size for old, new in changes)
    return before.ndim == after.ndim and len(changes) <= 1 and is_proportional
