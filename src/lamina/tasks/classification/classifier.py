"""The classification task, and its predictor."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from lamina.core import Tensor
from lamina.data import Batch, DataSet, Preprocessing, Samples
from lamina.data.intensity import Window
from lamina.data.names import normalize_name
from lamina.data.samples import SPLIT_NAMES
from lamina.errors import DataError, SettingsError, ShapeError
from lamina.formatting import format_names
from lamina.graph import Array, Node, Shape
from lamina.nn import Module
from lamina.nn import functional as F
from lamina.tasks.base import BatchOutput, ExportSpec, Metric, OnnxOutput
from lamina.tasks.classification import reporting
from lamina.tasks.classification.evaluation import Evaluation, compute_image_metrics
from lamina.tasks.classification.logits import LogitsAdapter, check_output, is_probability, needs_softmax
from lamina.tasks.classification.prediction import Prediction
from lamina.tasks.embedding import EmbeddingPredictor
from lamina.tasks.predictor import Images, capture_model


@dataclass(frozen=True)
class Classification:
    """The `Task` with exactly one class per image. `output_names` holds the class names."""

    output_names: tuple[str, ...]
    needs_softmax: bool = True
    """Whether the outputs are logits. If not, they are log-probabilities."""
    class_weights: tuple[float, ...] | None = None
    """The factor on the training loss of each class's images."""
    name: ClassVar = "classification"
    default_settings: ClassVar[Mapping[str, Any]] = {}
    primary_metric: ClassVar = Metric("accuracy", is_percentage=True, higher_is_better=True)

    @classmethod
    def for_samples(cls, samples: Samples) -> Self:
        return cls(samples.classes)

    def describe_targets(self) -> str:
        return f"{len(self.output_names):,} classes"

    def stratify_data(self, data: DataSet) -> DataSet:
        """Drops the classes without images. One that has images only outside the training split is an error."""
        classes = [name for name, count in data.train.counts().items() if count]
        if len(classes) < 2:
            detail = f"only of the class {format_names(classes)}" if classes else "of no class"
            raise DataError(f"{data.name} has training images {detail}. A classifier needs two classes or more.")
        if len(classes) == len(data.classes):
            return data
        for split, samples in data.parts.items():
            if untrained := [name for name, count in samples.counts().items() if count and name not in classes]:
                raise DataError(
                    f"The {split} split of {data.name} has classes without training images: {format_names(untrained)}. "
                    "Add training images for them, or correct their names."
                )
        return replace(data, **{split: getattr(data, split).with_classes(classes) for split in SPLIT_NAMES})

    def align_samples(self, samples: Samples) -> Samples:
        if len(self.output_names) < 2:
            raise SettingsError(
                "A classifier with one class name has no accuracy. For a single output, give two names: "
                "Classifier(module, [negative, positive], preprocessing)."
            )
        return samples.with_classes(self.output_names)

    def check_training_module(self, module: Module, input_shape: Shape, outputs: object) -> None:
        count = len(self.output_names)
        if not isinstance(outputs, Tensor) or outputs.shape != (2, count):
            actual = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise ShapeError(
                f"For 2 images of {count} classes the module must return logits of shape (2, {count}), but it "
                f"returned {actual}. End it with a Linear layer of {count} outputs."
            )
        message, values = "The module returns probabilities, but training takes logits.", outputs.numpy()
        if values.min() > 0 and np.allclose(values.sum(axis=1), 1):
            raise SettingsError(f"{message} Remove its final softmax.")
        graph = capture_model(module, input_shape, self)
        if is_probability(graph.instantiate_outputs(2)[0]):
            raise SettingsError(f"{message} Remove its final sigmoid or softmax.")

    def bind_output(self, output: Node, batch_size: int) -> Self:
        check_output(output, batch_size, len(self.output_names))
        return replace(self, needs_softmax=needs_softmax(output, len(self.output_names)))

    def wrap_module(self, module: Module) -> Module:
        return LogitsAdapter(module, len(self.output_names))

    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        if self.class_weights is None:
            return F.cross_entropy(outputs, targets, label_smoothing=label_smoothing)
        # Unlike `weight=`, this mean does not depend on how a batch is sharded, and smoothing favors no class.
        weights = outputs.new_tensor(self.class_weights)
        image_weights = weights[targets] if targets.ndim == 1 else (targets * weights).sum(1)
        losses = F.cross_entropy(outputs, targets, reduction="none", label_smoothing=label_smoothing)
        return (losses * image_weights).mean()

    def make_ridge_targets(self, targets: Array) -> Array:
        return np.asarray(targets[:, None] == np.arange(len(self.output_names)), np.float32)

    def sum_metric(self, outputs: Array, batch: Batch) -> float:
        return int(np.sum(outputs.argmax(1) == batch.labels))

    def compute_image_metrics(self, samples: Samples, output_batches: Iterable[Array]) -> dict[str, Array]:
        return compute_image_metrics(samples, output_batches, self.needs_softmax)

    def make_evaluation(self, samples: Samples, **fields: Any) -> Evaluation:
        return Evaluation(samples, **fields)

    def tune_decoding(self, validation: Evaluation) -> tuple[Self, Evaluation]:
        return self, validation

    def describe_export(self) -> ExportSpec:
        probabilities = OnnxOutput("probabilities", "Softmax" if self.needs_softmax else "Exp")
        return ExportSpec([OnnxOutput("logits"), probabilities])

    def decode_batch(self, batch: BatchOutput, /, top_k: int, threshold: float) -> Iterator[Prediction]:
        if len(self.output_names) == 1:
            threshold = max(threshold, 0.5)  # below it, the image is more probably not of the one class
        decode = partial(Prediction.from_logits, classes=self.output_names, normalize=self.needs_softmax)
        for path, error, logits, inverted in zip(*batch, strict=True):
            if error:
                yield Prediction(path, error=error)
            else:
                yield decode(path, logits, top_k=top_k, threshold=threshold, inverted=inverted)

    def make_predictor(self, module: Module, preprocessing: Preprocessing, fingerprints: Array | None) -> Classifier:
        return Classifier(module, self.output_names, preprocessing, training_fingerprints=fingerprints)

    summarize_evaluation = staticmethod(reporting.summarize_evaluation)
    format_summary = staticmethod(reporting.format_summary)
    make_report_sections = staticmethod(reporting.make_report_sections)


class Classifier(EmbeddingPredictor[Classification, Evaluation]):
    """Classifies images with any module that maps a batch of them to one logit per class.

    `lamina.train` and `lamina.load` return one. To wrap weights that were trained elsewhere:

        Classifier(module, ["cat", "dog"], Preprocessing(size=(64, 64), mean=(0.5,), std=(0.25,)))

    The module always runs in evaluation mode, and is not modified. `training_fingerprints` holds an int64 hash of
    each image that the module was trained on, or is None if they are unknown.
    """

    def __init__(
        self,
        module: Module,
        classes: Sequence[object],
        preprocessing: Preprocessing,
        *,
        training_fingerprints: Array | None = None,
    ) -> None:
        if not isinstance(module, Module) or not isinstance(preprocessing, Preprocessing) or isinstance(classes, str):
            raise TypeError("Classifier takes a lamina.nn.Module, a list of class names, and a Preprocessing.")
        self.classes = [normalize_name(name) for name in classes]
        if repeated := [name for name, count in Counter(self.classes).items() if count > 1]:
            raise SettingsError(f"The class names repeat {format_names(repeated)}. Give each class a unique name.")
        super().__init__(module, preprocessing, training_fingerprints)

    @classmethod
    def pretrained(cls, name: str) -> Self:
        """A built-in model with its published weights, their preprocessing and their class names."""
        from lamina import models

        weights = models.pretrained_weights(name)
        fields: dict[str, Any] = {field: getattr(weights, field) for field in ("size", "mean", "std", "interpolation")}
        preprocessing = Preprocessing(**fields, crop_fraction=weights.size / weights.resize)
        return cls(models.create(name, pretrained=True).eval(), weights.classes, preprocessing)

    @property
    def task(self) -> Classification:
        """The classification task, for the current `classes`."""
        return Classification(tuple(self.classes))

    def predict(
        self,
        images: Images,
        *,
        top_k: int = 1,
        threshold: float = 0.0,
        invert: bool = True,
        window: Window | None = None,
    ) -> Any:
        """A `Prediction` for one image, or a list of them for a directory, a batch or a list of images.

        An image is a path, bytes, a Pillow image or an array. Below `threshold` the label is None. One unreadable
        image raises DataError; among several it gets a `Prediction` with an `error`. `invert=False` turns off the
        inversion of line art. `window` gives the values of 16-bit and float images that are black and white.
        """
        stream = self.stream(images, top_k=top_k, threshold=threshold, invert=invert, window=window)
        return self._collect_predictions(images, stream)

    def stream(
        self,
        images: Images,
        *,
        top_k: int = 1,
        threshold: float = 0.0,
        invert: bool = True,
        window: Window | None = None,
    ) -> Iterator[Prediction]:
        """Like `predict`, for any number of images in constant memory."""
        if operator.index(top_k) < 1 or not 0 <= threshold <= 1:
            raise SettingsError(f"top_k must be at least 1 and threshold from 0 to 1, not {top_k} and {threshold}.")
        return self._stream_predictions(images, invert, window, top_k=top_k, threshold=threshold)

    def __reduce__(self) -> tuple[Any, ...]:
        constructor = partial(type(self), training_fingerprints=self.training_fingerprints)
        return constructor, (self.module, self.classes, self.preprocessing)

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.input_shape))
        return f"<Classifier: {type(self.module).__name__} from {shape} images to {format_names(self.classes)}>"
