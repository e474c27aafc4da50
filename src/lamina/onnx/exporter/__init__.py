"""ONNX export of a captured graph."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx import checker

from lamina.capture.graph import Graph
from lamina.errors import CaptureError, UnsupportedError
from lamina.graph import Node
from lamina.onnx.exporter import elementwise, nn_ops, tensor_ops  # noqa: F401  (they register their rules)
from lamina.onnx.exporter.builder import RULES, Builder, ExportState, RuleContext
from lamina.onnx.exporter.sizes import VaryingSizeError

_BATCH_SIZES = (11, 13, 131)


def instantiate_traces(graphs: Graph | Sequence[Graph]) -> list[list[Node]]:
    """The nodes of a graph with a symbolic batch size at several sizes, or those of each fixed graph."""
    if isinstance(graphs, Graph):
        return [graphs.instantiate_nodes(batch_size) for batch_size in _BATCH_SIZES]
    return [graph.instantiate_nodes(1) for graph in graphs]


def export_graph(
    builder: Builder, graphs: Graph | Sequence[Graph], inputs: Sequence[str], *, strip_prefix: str = ""
) -> list[str]:
    """Adds a graph, applied to the values named `inputs`, to `builder`. Returns the names of its outputs.

    `graphs` is the result of `capture_graph`, or the traces of `capture_free_sizes`. Initializers have the names of the
    graph's tensors, without `strip_prefix`.
    """
    graph, traces = graphs if isinstance(graphs, Graph) else graphs[0], instantiate_traces(graphs)
    nodes = traces[0]
    consumed = [*graph.call.results, *[index for node in graph.nodes for index in node.inputs]]
    state = ExportState(dict(zip(nodes, zip(*traces, strict=True), strict=True)), Counter(nodes[i] for i in consumed))
    for index, ((op, attrs, indices), node) in enumerate(zip(graph.nodes, nodes, strict=True)):
        ctx = RuleContext(node, [state.names[nodes[source]] for source in indices], state)
        if index < len(inputs):
            name = inputs[index]
        elif op is None:
            state.arrays[node] = values = graph.tensors[attrs]._read_array()
            name = builder.add_constant(values, node.dtype, f"state/{attrs.removeprefix(strip_prefix)}")
        elif rule := RULES.find_rule(op):
            try:
                name = rule(builder, ctx)
            except VaryingSizeError as error:
                raise CaptureError(f"Cannot export {op} with free sizes: {error}. Export at a fixed size.") from None
        else:
            raise UnsupportedError(
                f"The model uses {op}, which has no ONNX equivalent. Write it with other operations."
            )
        state.names[node] = name
        builder.record_shape(name, ctx.merge(lambda variant: variant.shape), is_input=index < len(inputs))
    return [state.names[nodes[index]] for index in graph.call.results]


def import_runtime() -> Any:
    """Imports ONNX Runtime without its telemetry, which would report a model's metadata."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def open_session(path: Path) -> Any:
    """Validates an ONNX file, and returns an ONNX Runtime session for it."""
    onnxruntime = import_runtime()
    checker.check_model(path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
