"""Resolves the arguments that the analysis tools share: a model, its inputs and its classes."""

import copy
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from lamina import models
from lamina.analysis.plotting import rescale_to_unit, to_rgb
from lamina.core import Tensor
from lamina.core.devices import get_module_device
from lamina.data import Preprocessing, Samples, open_data
from lamina.data.names import normalize_name
from lamina.errors import DataError, ModelError, SettingsError
from lamina.filesystem import expand_user_path, path_exists
from lamina.graph import Array, Shape
from lamina.nn import Module
from lamina.tasks.loading import load_predictor
from lamina.tasks.predictor import Predictor

ModelLike = Module | Predictor[Any, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class ModelContext:
    """A module, with the preprocessing and the class names if it has them."""

    module: Module
    preprocessing: Preprocessing | None = None
    classes: Sequence[str] = ()
    predictor: Predictor[Any, Any] | None = None

    @property
    def task(self) -> object:
        """The predictor's task, or None for a bare module."""
        return self.predictor and self.predictor.task

    def resolve_input_shape(self, shape: Sequence[int] | None) -> Shape:
        """Returns the shape of one image: `shape` if provided, else that of the preprocessing."""
        if shape is not None:
            return validate_input_shape(shape)
        if self.preprocessing is None:
            raise SettingsError("A bare module has no input shape. Pass input_shape, such as (3, 32, 32).")
        return (self.preprocessing.channels, *self.preprocessing.size)

    def is_preprocessed(self, images: Any) -> bool:
        """Whether `images` needs no preprocessing: a tensor, or a float array for a bare module."""
        is_float_array = isinstance(images, np.ndarray) and images.dtype.kind == "f"
        return isinstance(images, Tensor) or (is_float_array and self.preprocessing is None)

    def prepare_input(self, image: Any) -> Array:
        """Returns the network's input for one image, without the batch axis."""
        if self.is_preprocessed(image):
            values = to_float_array(image)
            if values.ndim not in (2, 3, 4) or (values.ndim == 4 and len(values) != 1):
                raise DataError(f"One image has shape (channels, height, width), not {values.shape}. Pass one.")
            return values[0] if values.ndim == 4 else values
        if self.preprocessing is None:
            raise SettingsError(
                "A bare module has no preprocessing to resize and normalize images. Pass an input tensor, "
                "or wrap it in lamina.Classifier(module, classes, preprocessing)."
            )
        return self.preprocessing(image)

    def render_input(self, inputs: Array) -> Array:
        """One input as uint8 height x width x RGB."""
        return self.preprocessing.to_picture(inputs) if self.preprocessing else to_rgb(rescale_to_unit(inputs))

    def resolve_class(self, label: str | int, class_count: int) -> int:
        """Returns the index of `label`, a class name or an index below `class_count`."""
        if isinstance(label, str):
            names = list(self.classes) or [str(index) for index in range(class_count)]
            if normalize_name(label) not in names:
                suggestions = get_close_matches(label, names, cutoff=0.4) or names[:3]
                raise SettingsError(f"The model has no class {label!r}. Try {', '.join(map(repr, suggestions))}.")
            return names.index(normalize_name(label))
        return validate_index("class", label, class_count)

    def get_class_name(self, index: int) -> str:
        """Falls back to the index if the classes have no names."""
        return self.classes[index] if self.classes else str(index)


def resolve_model(model: ModelLike, keep_device: bool = False) -> ModelContext:
    """Loads the model if it is a path or a name. The module is on the CPU, unless `keep_device`."""
    if isinstance(model, str | os.PathLike):
        model = load_predictor(model)
    if isinstance(model, Predictor):
        module = model.module if keep_device else ensure_on_cpu(model.module)
        return ModelContext(module, model.preprocessing, model.task.output_names, model)
    if not isinstance(model, Module):
        raise ModelError(
            f"A {type(model).__name__} is not a model. Pass a lamina Module, a Classifier, a path or a name."
        )
    return ModelContext(model if keep_device else ensure_on_cpu(model))


def ensure_on_cpu(module: Module) -> Module:
    """Copies a module that is on another device, since the tools read values frequently."""
    return module if get_module_device(module).type == "cpu" else copy.deepcopy(module).to("cpu")


def find_architecture(model: ModelLike) -> models.Architecture | None:
    """The architecture that `model` names, unless it is a path."""
    if not isinstance(model, str) or path_exists(expand_user_path(model)):
        return None
    return models.describe(model) if models.is_known(model) else None


def resolve_samples(data: Any) -> Samples:
    """Returns the split that `lamina eval` evaluates."""
    return data if isinstance(data, Samples) else open_data(data).evaluation_split


def to_float_array(values: Tensor | Array) -> Array:
    return np.asarray(values.detach().numpy() if isinstance(values, Tensor) else values, np.float32)


def validate_input_shape(shape: Sequence[int]) -> Shape:
    if not 1 <= len(shape) <= 3 or not all(hasattr(size, "__index__") and size > 0 for size in shape):
        raise SettingsError(f"input_shape is that of one image, without the batch, such as (3, 32, 32); not {shape}.")
    return tuple(map(int, shape))


def validate_index(kind: str, index: int, count: int) -> int:
    if not 0 <= operator.index(index) < count:
        raise SettingsError(f"There is no {kind} {index}. Choose one from 0 to {count - 1}.")
    return int(index)


def choose_batch_size(input_shape: Shape) -> int:
    """A batch size that bounds the memory of one pass."""
    return int(np.clip(2**18 // np.prod(input_shape[1:], dtype=int), 4, 64))
