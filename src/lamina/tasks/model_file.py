"""The model file: one container with the weights, the captured graph, the task and the preprocessing."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lamina.capture.change_detection import runs_user_code
from lamina.capture.graph import BATCH_SIZE, Graph, TensorSpec
from lamina.capture.serialization import UnknownOpError, deserialize_module, serialize_module, serialize_training_mode
from lamina.capture.training_mode import TrainingMode, capture_training_mode, is_training_identical
from lamina.capture.validation import MAX_NESTING
from lamina.core import safetensors_io, tensor, wrap_node
from lamina.core.tensor_base import TensorBase
from lamina.data import Preprocessing
from lamina.errors import ModelError
from lamina.graph import Array
from lamina.nn import Module
from lamina.tasks.base import Task
from lamina.tasks.registry import decode_task, encode_task

# Other tasks have a kind of their own, so that a release without them does not read their files as classifiers.
CLASSIFIER_KIND, PREDICTOR_KIND, VERSION = "classifier", "predictor", 1
KINDS = (CLASSIFIER_KIND, PREDICTOR_KIND)
_FINGERPRINTS_KEY = ".training_fingerprints"
# An invalid record reaches shape rules and constructors, which raise ordinary exceptions.
_INVALID_RECORD_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)

Contents = tuple[Module, Task, Preprocessing]


def write_model(
    path: Path,
    module: Module,
    graph: Graph,
    task: Task,
    preprocessing: Preprocessing,
    training_fingerprints: Array | None,
) -> None:
    """`graph` is the capture of `module`."""
    kind = CLASSIFIER_KIND if task.name == "classification" else PREDICTOR_KIND
    task_record = {"task": task.name, "task_fields": encode_task(task)}
    record: dict[str, Any] = {
        **({"classes": list(task.output_names)} if kind == CLASSIFIER_KIND else task_record),
        "preprocessing": preprocessing.to_dict(),
        "network": serialize_module(module, graph),
    }
    mode = capture_training_mode(module, graph)
    tensors = {**(mode.graph.tensors if mode.graph else {}), **graph.tensors}
    record["training"] = serialize_training_mode(mode)
    # The check below trains the loaded module, which must not modify the tensors that are about to be written.
    copies = {name: wrap_node(value._node) for name, value in tensors.items()}
    try:
        loaded, _, _ = _decode_contents(kind, json.loads(json.dumps(record)), copies)
    except _INVALID_RECORD_ERRORS as error:
        raise ModelError(
            f"Nothing was written, since lamina could not load this model again: {_format_cause(error)}. "
            "You can still save its weights with lamina.save(module.state_dict(), path)."
        ) from error
    input_shape = graph.input_specs[0].shape[1:]
    if not mode.error and runs_user_code(module) and not is_training_identical(module, loaded, input_shape):
        error_text = "its training step differs from its graph's, as with detach(), no_grad() or a custom gradient"
        record["training"] = serialize_training_mode(TrainingMode(mode.batch_norms, error=error_text))
        tensors = dict(graph.tensors)
    arrays = {name: value._read_array() for name, value in tensors.items()}
    if training_fingerprints is not None:
        arrays[_FINGERPRINTS_KEY] = np.asarray(training_fingerprints, np.int64).reshape(-1)
    safetensors_io.write_file(path, kind, VERSION, arrays, record)


def read_model(path: Path, stored: safetensors_io.FileContents) -> tuple[Contents, Array | None]:
    """Returns the contents of a file of one of `KINDS`, and its training fingerprints. Empties `stored.arrays`."""
    fingerprints = stored.arrays.pop(_FINGERPRINTS_KEY, None)
    try:
        if fingerprints is not None and (fingerprints.ndim != 1 or fingerprints.dtype != np.int64):
            raise ValueError(f"its {_FINGERPRINTS_KEY} is not an int64 vector")
        tensors = {name: tensor(stored.arrays.pop(name)) for name in list(stored.arrays)}
        return _decode_contents(stored.kind, stored.record, tensors), fingerprints
    except UnknownOpError as error:
        raise ModelError(
            f"Cannot load {path}: {error}. Upgrade lamina, or first define that op if it is yours."
        ) from None
    except _INVALID_RECORD_ERRORS as error:
        raise safetensors_io.make_corruption_error(path, _format_cause(error)) from error


def _decode_contents(kind: str | None, record: Any, tensors: Mapping[str, TensorBase]) -> Contents:
    if kind == CLASSIFIER_KIND:
        task = decode_task("classification", {"classes": record["classes"]})
    else:
        task = decode_task(record["task"], record["task_fields"])
    preprocessing = Preprocessing.from_dict(record["preprocessing"])
    input_specs = (TensorSpec((BATCH_SIZE, preprocessing.channels, *preprocessing.size)),)
    module, graph = deserialize_module(record["network"], record.get("training"), input_specs, tensors)
    if len(graph.call.results) != 1:
        raise ValueError(f"its graph has {len(graph.call.results)} outputs, not 1")
    task.bind_output(graph.instantiate_outputs(1)[0], 1)
    return module, task, preprocessing


def _format_cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"its nesting exceeds the limit of {MAX_NESTING}"
    if isinstance(error, ValueError):
        return str(error).partition("\n")[0][:300].rstrip(".")
    return f"its record is invalid ({error!r:.200})"
