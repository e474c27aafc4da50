"""Reads and validates the calibration inputs."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lamina.capture.graph_module import GraphModule
from lamina.core import Tensor
from lamina.errors import DataError, ShapeError
from lamina.graph import Array
from lamina.nn import Module


def _count_inputs(module: Module) -> int:
    if isinstance(module, GraphModule):
        return len(module._binding.graph.input_specs)
    if isinstance(declared := getattr(module, "inputs", None), tuple):  # an imported ONNX model
        return len(declared)
    parameters = inspect.signature(module.forward).parameters.values()
    return max(1, sum(x.kind <= x.POSITIONAL_OR_KEYWORD and x.default is x.empty for x in parameters))


def _to_array(value: Any) -> Array:
    array = np.array(value.detach().cpu() if isinstance(value, Tensor) else value)
    if isinstance(value, Mapping) or array.dtype.kind not in "fiub" or not array.ndim:
        raise TypeError(f"quantize takes batches that are tensors or arrays of numbers, not {type(value).__name__}.")
    array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
    if not np.isfinite(array).all():
        raise DataError("A calibration batch has NaN or infinity. Remove those samples.")
    return array


def read_samples(module: Module, batches: Iterable[Any], max_samples: int) -> list[Array]:
    """Returns the first `max_samples` samples of each input of `module`. Further items of a batch are labels."""
    if hasattr(batches, "shape") or isinstance(batches, str | bytes):
        raise TypeError(
            f"batches must be an iterable of input batches, not {type(batches).__name__}. Pass [batch] for one batch."
        )
    input_count, sample_count, collected = _count_inputs(module), 0, list[list[Array]]()
    for batch in batches:
        arrays = list(map(_to_array, batch[:input_count] if isinstance(batch, tuple | list) else [batch]))
        if len(arrays) < input_count or len(set(map(len, arrays))) > 1:
            raise ShapeError(
                f"The module takes {input_count} input(s), with the samples on axis 0, but a calibration batch has "
                f"shapes {[x.shape for x in arrays]}."
            )
        collected.append([x[: max_samples - sample_count] for x in arrays])
        expected, actual = [[x.shape[1:] for x in inputs] for inputs in (collected[0], arrays)]
        if actual != expected:
            raise ShapeError(
                f"A quantized module has one input size, but the batches have samples of shapes {expected} and "
                f"{actual}. Resize them to the size that you will deploy."
            )
        sample_count += len(arrays[0])
        if sample_count >= max_samples:
            break
    if not sample_count:
        raise DataError("batches has no samples. Pass about a hundred inputs that are typical of the deployed model's.")
    return [np.concatenate(arrays) for arrays in zip(*collected, strict=True)]
