"""Exports a predictor to ONNX with its preprocessing and metadata, and verifies the file with ONNX Runtime."""

import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import ModelProto, helper

from lamina.capture.free_sizes import capture_free_sizes
from lamina.capture.graph import Graph, TensorSpec
from lamina.capture.tracer import capture_graph
from lamina.data import Preprocessing
from lamina.data.polarity import invert_line_art, match_background
from lamina.errors import CaptureError, ModelError
from lamina.filesystem import atomic_write
from lamina.graph import Array, Shape
from lamina.nn import Module
from lamina.onnx.exporter import export_graph, import_runtime, open_session
from lamina.onnx.exporter.builder import Builder
from lamina.onnx.exporter.module import describe_outputs
from lamina.ops.quantization import DEQUANTIZE
from lamina.tasks.base import OnnxOutput, Task

import_runtime()  # callers report a missing package when they import this module

_INPUT_NAME = "images"
_TOLERANCE = 1e-3  # relative to the largest output; reordered float32 sums differ by about 1e-5
_INT8_TOLERANCE = 0.1  # a difference in the last bit can change a rounded value, and all that follow from it
_CHECK_BATCH_SIZES = (1, 3)
_IN_GRAPH_FIELDS = ("mean", "std", "background")  # the fields of `Preprocessing` that the graph applies
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda values: values,
    "Softmax": lambda values: np.exp(values - np.logaddexp.reduce(values.astype(np.float64), 1, keepdims=True)),
    "Exp": np.exp,
    "Sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
}
_ARITHMETIC = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "matmul": "MatMul",
    "absolute": "Abs",
    "rint": "Round",
    "minimum": "Min",
    "maximum": "Max",
}
_COMPARISONS = {
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}


def write_onnx(
    path: str | os.PathLike[str],
    module: Module,
    task: Task,
    preprocessing: Preprocessing,
    predict: Callable[[Array], Array],
) -> float:
    """`module` is from `task.wrap_module`. Returns the relative difference from the outputs of `predict`."""
    channels, (height, width) = preprocessing.channels, preprocessing.size
    shapes = [(batch_size, channels, height, width) for batch_size in _CHECK_BATCH_SIZES]
    if preprocessing.fit == "tile":  # the height and width are free if the network allows it
        spec, example = (
            TensorSpec(("batch", channels, "height", "width")),
            {"batch": 2, "height": height, "width": width},
        )
        with suppress(CaptureError, _MismatchError):
            graphs, exceptions = capture_free_sizes(module, [spec], example, "batch")
            # The smallest of the other traced sizes, and those at which the module runs other ops.
            other_shapes = [min((graph.input_specs[0].shape for graph in graphs), key=lambda x: x[2] * x[3])]
            other_shapes += [specs[0].shape for specs in exceptions]
            check_shapes = dict.fromkeys([*shapes, *[(1, *shape[1:]) for shape in other_shapes]])
            return _write_verified(path, graphs, spec, task, preprocessing, predict, list(check_shapes))
    graph = capture_graph(module, (channels, height, width))
    return _write_verified(path, graph, graph.input_specs[0], task, preprocessing, predict, shapes)


class _MismatchError(ModelError):
    """ONNX Runtime's outputs differ from lamina's."""


def _write_verified(
    path: str | os.PathLike[str],
    graphs: Graph | list[Graph],
    spec: TensorSpec,
    task: Task,
    preprocessing: Preprocessing,
    predict: Callable[[Array], Array],
    check_shapes: Sequence[Shape],
) -> float:
    model, graph = _build_model(graphs, spec, task, preprocessing), graphs if isinstance(graphs, Graph) else graphs[0]
    with atomic_write(path) as temp_path:
        temp_path.write_bytes(model.SerializeToString())
        del model
        difference = _measure_difference(
            temp_path, preprocessing, predict, task.describe_export().outputs, check_shapes
        )
        if not difference <= (_INT8_TOLERANCE if DEQUANTIZE in graph.ops else _TOLERANCE):
            cause = f"differ by {difference:.2g} of the largest" if math.isfinite(difference) else "are not all finite"
            raise _MismatchError(
                f"Nothing was exported: the outputs of lamina and of ONNX Runtime {cause}. Check the model for "
                "NaN weights, and for ops such as rounding that amplify small differences."
            )
    return difference


def _build_model(
    graphs: Graph | list[Graph], input_spec: TensorSpec, task: Task, preprocessing: Preprocessing
) -> ModelProto:
    onnx = Builder({_INPUT_NAME: input_spec})
    images: Any = _SymbolicArray(onnx, _INPUT_NAME, preprocessing.size)
    if preprocessing.background:
        images, _ = invert_line_art(images, preprocessing.background)
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (preprocessing.mean, preprocessing.std))
    (result,) = export_graph(onnx, graphs, [((images - mean) / std).name], strip_prefix="module.")
    result_spec = describe_outputs(graphs, {_INPUT_NAME: input_spec}, [result], {})[result]
    spec = task.describe_export()
    if result_spec.dtype != "float32":
        result = onnx.add_cast(result, "float32")
    names = []
    for output in spec.outputs:
        values = _scale_and_clip(_SymbolicArray(onnx, result, preprocessing.size), output)
        attributes: dict[str, Any] = {"axis": 1} if output.activation == "Softmax" else {}
        names.append(onnx(output.activation, values.name, name=output.name, **attributes))
    outputs = dict.fromkeys(names, TensorSpec(result_spec.shape))
    title = "classifier" if task.name == "classification" else task.name
    model = onnx.build_model(title, outputs, _describe_preprocessing(preprocessing))
    resize = {name: value for name, value in preprocessing.to_dict().items() if name not in _IN_GRAPH_FIELDS}
    metadata = {"classes": task.output_names, "preprocessing": resize, **spec.metadata}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()} | {"task": task.name})
    return model


def _scale_and_clip(values: Any, output: OnnxOutput) -> Any:
    values = values * np.array(output.scale) + np.array(output.offset) if output.scale else values
    if output.bounds:
        lows, highs = np.transpose(output.bounds)
        values = np.minimum(np.maximum(values, lows), highs)
    return values


def _describe_preprocessing(preprocessing: Preprocessing) -> str:
    (height, width), window = preprocessing.size, preprocessing.window
    cover = " x ".join(f"{side / preprocessing.crop_fraction:.0f}" for side in preprocessing.size)
    fit = {
        "crop": f"scale it to cover {cover}, rounding down, and crop the central {height} x {width} whole pixels",
        "pad": f"scale it to fit within {height} x {width} and center it on black",
        "stretch": f"stretch it to {height} x {width}",
        "tile": f"cut it into overlapping tiles of {height} x {width}",
    }[preprocessing.fit]
    scaling = f"values {window[0]} to {window[1]} clipped and scaled" if window else "pixels divided"
    color_mode = {1: "grayscale", 3: "RGB"}.get(preprocessing.channels, f"{preprocessing.channels} channels")
    return (
        f"Apply each image's EXIF orientation, convert it to {color_mode}, and {fit} (height x width, "
        f"{preprocessing.interpolation}, as Pillow resizes). Pass float32 batch x channels x height x width, "
        f"{scaling} to lie from 0 to 1. lamina first reduces a JPEG with Pillow's draft, to at least twice the longer "
        "side before cropping. The model subtracts the mean and divides by the standard deviation itself."
    )


def _measure_difference(
    path: Path,
    preprocessing: Preprocessing,
    predict: Callable[[Array], Array],
    outputs: Sequence[OnnxOutput],
    shapes: Sequence[Shape],
) -> float:
    session, rng, differences = open_session(path), np.random.default_rng(0), []
    for shape in shapes:
        # Noise plus a per-channel offset, so that images differ even after global pooling.
        offsets = rng.random((*shape[:2], 1, 1))
        images = ((offsets + rng.random(shape)) / 2).astype(np.float32)
        pixels = match_background(images, preprocessing.background) if preprocessing.background else images
        raw = predict(preprocessing.normalize(pixels.transpose(0, 2, 3, 1) * preprocessing.white))
        for output, actual in zip(outputs, session.run(None, {_INPUT_NAME: images}), strict=True):
            if actual.shape != raw.shape:
                return math.inf
            with np.errstate(invalid="ignore"):
                expected = _ACTIVATIONS[output.activation](_scale_and_clip(raw, output))
                if output.activation == "Identity":
                    raw, magnitude = raw if output.scale else actual, max(np.abs(expected).max(), *output.scale, 1e-30)
                else:  # computed from ONNX Runtime's own logits, so that their tolerance is not applied twice
                    magnitude = 1
                differences.append(np.abs(actual - expected).max() / magnitude)
    return float(np.max(differences))


class _SymbolicArray(NDArrayOperatorsMixin):
    """Records NumPy code as ONNX nodes. Every value is float32, and a comparison gives 0 or 1."""

    def __init__(self, onnx: Builder, name: str, image_size: tuple[int, int]) -> None:
        self.onnx, self.name = onnx, name
        self.shape = image_size  # The traced code reads only the last two sizes, and only of full images.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> _SymbolicArray:
        names = [x.name if isinstance(x, _SymbolicArray) else self.onnx.add_constant(x, np.float32) for x in operands]
        if comparison := _COMPARISONS.get(ufunc.__name__):
            return self._wrap_name(self.onnx.add_cast(self.onnx(comparison, *names), "float32"))
        return self._wrap_name(self.onnx(_ARITHMETIC[ufunc.__name__], *names))

    def sum(self, axis: tuple[int, ...], keepdims: bool) -> _SymbolicArray:
        return self._wrap_name(self.onnx("ReduceSum", self.name, self.onnx.add_ints(axis), keepdims=int(keepdims)))

    def max(self, axis: tuple[int, ...], keepdims: bool) -> _SymbolicArray:
        return self._wrap_name(self.onnx("ReduceMax", self.name, self.onnx.add_ints(axis), keepdims=int(keepdims)))

    def _wrap_name(self, name: str) -> _SymbolicArray:
        return _SymbolicArray(self.onnx, name, self.shape)
