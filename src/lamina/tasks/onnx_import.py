"""Makes a predictor from an ONNX file: from its metadata if lamina wrote it, and otherwise from options."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lamina import onnx
from lamina.capture.tracer import flatten_result, trace_module
from lamina.core import Tensor
from lamina.data import Preprocessing
from lamina.data.limits import MAX_CHANNELS
from lamina.errors import ModelError, SettingsError
from lamina.filesystem import expand_user_path
from lamina.graph import Shape
from lamina.nn import Module
from lamina.tasks.classification.classifier import Classifier
from lamina.tasks.predictor import Predictor
from lamina.tasks.registry import decode_onnx_task

_MAX_CLASS_FILE_BYTES = 2**24
_MAX_CLASS_COUNT = 2**20


class ImageNetwork(Module):
    """The first output of an ONNX file, as a function of a batch of NCHW images."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.graph = onnx.load(path)
        shapes = [info.shape for info in self.graph.inputs]
        if len(shapes) != 1 or shapes[0] is None or len(shapes[0]) != 4:
            raise ModelError(
                f"{path} takes inputs of shapes {shapes!s:.200}, not one batch of images. Use lamina.onnx.load."
            )
        first, middle, last = shapes[0][1:]
        self.is_channels_last = last in (1, 3, 4) and (first is None or first > 4)
        self.image_shape = (last, first, middle) if self.is_channels_last else (first, middle, last)
        self.is_native = self.graph.producer == "lamina" and "preprocessing" in self.graph.metadata
        # A classifier that gave probabilities has their logarithms as logits, which must get no softmax.
        last_op_types = [type(layer).__name__ for layer in self.graph.children()][-1:]
        self.has_log_probabilities = self.is_native and len(self.graph.output_names) > 1 and last_op_types == ["Exp"]
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        outputs = flatten_result(self.graph(images.permute(0, 2, 3, 1) if self.is_channels_last else images))
        result: Tensor = outputs[1].clamp(0, 1) if self.has_log_probabilities else outputs[0]
        return result.flatten(1) if result.shape[2:] == (1, 1) else result

    def resolve_input_shape(self, size: Sequence[int] | int | None = None) -> Shape:
        """The channels, height and width of one image. `size` provides the sizes that the file leaves free."""
        channels, *sides = self.image_shape
        if size is None and self.is_native:
            size = self.read_preprocessing().size
        if size is None and None in sides:
            raise SettingsError(
                "The ONNX file leaves the height and width free. Pass --size, or --input-shape for a summary."
            )
        requested = sides if size is None else [size, size] if isinstance(size, int) else size
        if any(side not in (None, value) for side, value in zip(sides, requested, strict=True)):
            raise SettingsError(f"The ONNX file fixes the size at {sides[0]}x{sides[1]}. Leave out --size.")
        if channels is None or channels > MAX_CHANNELS:
            raise ModelError(f"The ONNX file must fix its channel count, at most {MAX_CHANNELS}. Export it again.")
        return channels, *map(int, filter(None, requested))

    def read_preprocessing(self) -> Preprocessing:
        """For a file that lamina wrote, whose graph applies the normalization and the inversion."""
        try:
            return Preprocessing.from_dict(json.loads(self.graph.metadata["preprocessing"]))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"The ONNX file's preprocessing metadata is invalid: {error} Export it again.") from error


def load_onnx_predictor(
    path: str | os.PathLike[str], classes: str | Sequence[str] | None = None, **preprocessing: Any
) -> Predictor[Any, Any]:
    """Returns the predictor of an ONNX file. A file that lamina did not write needs `mean` and `std`.

    `preprocessing` has fields of `Preprocessing`. `classes` is a list, a file of names, or `imagenet`.
    """
    network = ImageNetwork(path)
    if not network.is_native:
        return _make_foreign_predictor(network, path, classes, preprocessing)
    if option_names := [*preprocessing, *(["classes"] if classes is not None else [])]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in option_names)
        raise SettingsError(f"{path} has its own class names and preprocessing. Leave out {flags}.")
    try:
        task = decode_onnx_task(network.graph.metadata)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"The metadata of {path} is invalid: {error!s:.200}. Export the model again.") from error
    predictor: Predictor[Any, Any] = task.make_predictor(network, network.read_preprocessing(), None)
    return predictor


def _make_foreign_predictor(
    network: ImageNetwork, path: str | os.PathLike[str], classes: str | Sequence[str] | None, fields: dict[str, Any]
) -> Predictor[Any, Any]:
    if not {"mean", "std"} <= fields.keys():
        raise SettingsError(
            f"{path} does not say how its input is normalized. For ImageNet's statistics pass --mean 0.485,0.456,0.406 "
            "--std 0.229,0.224,0.225; for pixels from 0 to 1, --mean 0 --std 1. In Python, call "
            "lamina.Classifier(lamina.onnx.load(path), classes, preprocessing)."
        )
    channels, *size = network.resolve_input_shape(fields.get("size"))
    shape = trace_module(network, (2, channels, *size)).output.shape
    class_count = max(shape[1:2], default=1)
    if len(shape) not in (1, 2, 4) or class_count > _MAX_CLASS_COUNT:
        raise ModelError(
            f"For 2 images {path} returns shape {shape}, which is a score neither for each class nor for each class "
            "and pixel. Use lamina.onnx.load, and decode its outputs yourself."
        )
    names = (
        _read_class_names(classes)
        if isinstance(classes, str)
        else classes or list(map(str, range(max(class_count, 2))))
    )
    if len(names) != class_count and (len(names), class_count) != (2, 1):
        raise SettingsError(f"{path} has {class_count:,} outputs, but --classes has {len(names):,} names.")
    fields = fields | {"size": size, "channels": channels}
    if len(shape) < 4:
        return Classifier(network, names, Preprocessing(**fields))
    from lamina.tasks.segmentation.segmenter import Segmenter

    return Segmenter(network, names, Preprocessing(**{"fit": "tile", **fields}))


def _read_class_names(source: str) -> Sequence[str]:
    """`source` is `imagenet`, names between commas, or a file: a JSON list, or a name on each line."""
    path = expand_user_path(source)
    if not os.path.isfile(path):  # noqa: PTH113  (a list of names may be too long for a path)
        if source.lower() == "imagenet":
            from lamina.models import imagenet_classes

            return imagenet_classes()
        if "," in source:
            return [name.strip() for name in source.split(",")]
        raise SettingsError(f"--classes takes a file, names between commas, or imagenet. There is no file {source}.")
    text = _read_text(path)
    if path.suffix.lower() != ".json":
        return [name for line in text.splitlines() if (name := line.strip())]
    try:
        names = json.loads(text)
    except ValueError, RecursionError:
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise SettingsError(f'{path} must hold a JSON list of class names, such as ["cat", "dog"].')
    return names


def _read_text(path: Path) -> str:
    if path.stat().st_size > _MAX_CLASS_FILE_BYTES:
        raise SettingsError(f"{path} exceeds {_MAX_CLASS_FILE_BYTES // 2**20} MiB. Give a file of class names.")
    contents = path.read_bytes()
    try:
        return contents.decode("utf-16" if contents[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is neither UTF-8 nor UTF-16 text. Save it as UTF-8.") from None
