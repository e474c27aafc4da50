"""ONNX import: parsing, constant folding, pattern fusion, and a module that interprets the result."""

from collections import Counter
from pathlib import Path

from onnx import ModelProto

from lamina.capture.validation import MAX_ELEMENTS, MAX_MACS
from lamina.core import Tensor
from lamina.errors import ModelError, UnsupportedError
from lamina.formatting import escape_control_characters
from lamina.graph import topological_sort
from lamina.onnx.importer.batch_axis import free_batch_axis
from lamina.onnx.importer.graph import OnnxGraph
from lamina.onnx.importer.interpreter import DryRun, fold_constants
from lamina.onnx.importer.module import OnnxModule
from lamina.onnx.importer.patterns import fuse_patterns
from lamina.onnx.importer.reader import get_opset, list_op_types, parse_model, read_graph
from lamina.onnx.importer.rules import FUSED_OP_TYPES, RULES

SUPPORTED_OPS = frozenset(RULES.keys() - FUSED_OP_TYPES)
_MAX_LISTED_OPS = 200


def import_file(path: Path) -> OnnxModule:
    """Raises ModelError for an invalid file, and UnsupportedError for a valid one that lamina cannot run."""
    try:
        return import_model(parse_model(path), path.parent)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except UnsupportedError as error:
        raise UnsupportedError(f"Cannot load {path}: {_format_cause(error)}.") from None
    except (ValueError, TypeError, ArithmeticError) as error:
        message = f"Cannot load {path} as ONNX: {_format_cause(error)}. Copy or export the model again."
        raise ModelError(message) from error


def _format_cause(error: Exception) -> str:
    return escape_control_characters(str(error).partition("\n")[0].rstrip("."))


def import_model(model: ModelProto, directory: Path) -> OnnxModule:
    """`directory` holds the external data of `model`."""
    get_opset(model)
    if counts := Counter(op_type for op_type in list_op_types(model.graph) if op_type not in SUPPORTED_OPS):
        listed = [f"{op_type:.80} ({count:,})" for op_type, count in sorted(counts.items())[:_MAX_LISTED_OPS]]
        raise UnsupportedError(
            f"lamina does not support these ops (with their node counts): {', '.join(listed)}. "
            "Export the network without them, and apply them to its result"
        )
    graph = read_graph(model, directory)
    output_names, graph = graph.outputs, fold_constants(graph.remove_unused())
    if not all(info.shape is not None and None not in info.shape[1:] for info in graph.inputs):
        return OnnxModule(fuse_patterns(graph, {}), output_names).eval()  # its first call validates the shapes
    run = _validate_shapes(graph)
    graph = fuse_patterns(graph, {name: tuple(value.shape) for name, value in run.values.items()})
    # Again, since sizes that have become constants, such as those of "same" padding, complete more patterns.
    return OnnxModule(fuse_patterns(free_batch_axis(graph, run), {}), output_names).eval()


def _validate_shapes(graph: OnnxGraph) -> DryRun:
    """Runs the shape rules at the declared shapes, and applies the limits of a model file to the result."""
    run = DryRun(graph, 1)
    for node in graph.nodes:
        run.add_node(node)
    batch_size = max((node.shape[0] for node in run.inputs if len(node.shape) > 1), default=1) or 1
    steps = topological_sort([value._node for value in run.values.values() if isinstance(value, Tensor)])
    if any(step.size > MAX_ELEMENTS * batch_size for step in steps):
        raise ValueError(f"a value exceeds the limit of {MAX_ELEMENTS:,} elements per sample")
    if sum(step.op.count_macs(step) for step in steps if step.op) > MAX_MACS * batch_size:
        raise ValueError(f"it exceeds the limit of {MAX_MACS:,} multiply-accumulates per sample")
    return run
