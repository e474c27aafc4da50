"""The multi-label task, its predictor, and a prediction."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from itertools import compress
from typing import Any, ClassVar, Self

import numpy as np

from lamina.core import Tensor
from lamina.data import Batch, DataSet, Preprocessing, Samples
from lamina.data.intensity import Window
from lamina.errors import DataError, SettingsError
from lamina.formatting import format_names, replace_non_finite
from lamina.graph import Array
from lamina.nn import Module
from lamina.nn import functional as F
from lamina.progress import format_duration
from lamina.tasks.base import BatchOutput, ExportSpec, Metric, OnnxOutput, ReportSections
from lamina.tasks.classification.logits import is_probability
from lamina.tasks.embedding import EmbeddingPredictor
from lamina.tasks.multilabel.evaluation import (
    DEFAULT_THRESHOLD,
    TAG_SEPARATOR,
    MultiLabelEvaluation,
    compute_mean_average_precision,
    fit_thresholds,
    sigmoid,
)
from lamina.tasks.predictor import Images
from lamina.tasks.vector import NOT_FINITE_ERROR, VectorTask, stack_outputs, validate_output_names

_MIN_STRATUM_SIZE = 5
_MIN_PROBABILITY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class MultiLabelPrediction:
    """The tags of one image, or the reason why it has none."""

    path: str | None
    """None for an image that was not a file."""
    labels: tuple[str, ...] = ()
    """The tags whose probability reaches their threshold, the most probable first."""
    probabilities: dict[str, float] = field(default_factory=dict)
    """For every tag of the model."""
    error: str | None = None
    inverted: bool = False
    """Whether the image was inverted to match the background of the training images."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields for JSON. It omits `inverted` if false."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        fields = {"path": self.path, "labels": list(self.labels), "probabilities": self.probabilities}
        return fields | ({"inverted": True} if self.inverted else {})

    def to_row(self) -> list[object]:
        """Returns the cells of `MultiLabelClassifier.csv_columns`."""
        return [TAG_SEPARATOR.join(self.labels), *(round(value, 6) for value in self.probabilities.values())]

    def format_text(self) -> str:
        """Returns the tags with their probabilities."""
        return ", ".join(f"{tag} {self.probabilities[tag]:.1%}" for tag in self.labels) or "(no tag)"


def as_tag_logits(outputs: Tensor) -> Tensor:
    """Returns images by tags from a module's unevaluated `outputs`, and inverts a final sigmoid."""
    if is_probability(outputs._node):
        outputs = outputs.clamp(min=_MIN_PROBABILITY).log() - (1 - outputs).clamp(min=_MIN_PROBABILITY).log()
    return outputs if outputs.ndim == 2 else outputs[:, None]


class _TagLogits(Module):
    def __init__(self, module: Module) -> None:
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        return as_tag_logits(self.module(images))


@dataclass(frozen=True)
class MultiLabel(VectorTask):
    """The `Task` with any number of tags per image. `output_names` holds the tags."""

    thresholds: tuple[float, ...] = ()
    """The probability from which each tag is predicted. By default, 0.5."""
    name: ClassVar = "multilabel"
    output_noun: ClassVar = "tag"
    primary_metric: ClassVar = Metric("mean_average_precision", is_percentage=True, higher_is_better=True)
    # A crop can remove a tag's object, and a flip can turn `left` into `right`.
    default_settings: ClassVar[Mapping[str, Any]] = {"fit": "stretch", "crop": 0.8, "flip": False, "label_smoothing": 0}

    def __post_init__(self) -> None:
        thresholds = self.thresholds or (DEFAULT_THRESHOLD,) * len(self.output_names)
        if len(thresholds) != len(self.output_names) or not all(0 <= value <= 1 for value in thresholds):
            raise SettingsError(
                f"thresholds needs a probability for each of {self.describe_targets()}, not {thresholds!r:.80}."
            )
        object.__setattr__(self, "thresholds", thresholds)

    @classmethod
    def for_samples(cls, samples: Samples) -> Self:
        return cls(samples.target_names)

    def stratify_data(self, data: DataSet) -> DataSet:
        if data.train and not (data.train.targets == 1).any():
            raise DataError(f"No training image of {data.name} has a tag. Check its label columns.")
        return super().stratify_data(data)

    def assign_strata(self, targets: Array) -> Array:
        """An image's stratum is its rarest tag. Strata that are too small to split are pooled."""
        is_positive = targets == 1
        by_frequency = np.argsort(is_positive.sum(0), kind="stable")
        strata = np.where(is_positive.any(1), by_frequency[is_positive[:, by_frequency].argmax(1)] + 2, 1)
        return np.where(np.bincount(strata)[strata] < _MIN_STRATUM_SIZE, 0, strata)

    def wrap_module(self, module: Module) -> Module:
        return _TagLogits(module)

    def compute_output_losses(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        smoothed = targets * (1 - label_smoothing) + label_smoothing / 2
        return F.binary_cross_entropy_with_logits(outputs, smoothed, reduction="none")

    def make_ridge_targets(self, targets: Array) -> Array:
        return np.asarray(2 * np.where(np.isnan(targets), np.nanmean(targets, 0), targets) - 1, np.float32)

    def sum_metric(self, outputs: Array, batch: Batch) -> float:
        return len(outputs) * compute_mean_average_precision(stack_outputs([outputs]), batch.targets)

    def compute_image_metrics(self, samples: Samples, output_batches: Iterable[Array]) -> dict[str, Array]:
        logits, targets = stack_outputs(output_batches), samples.targets
        with np.errstate(invalid="ignore"):
            losses = np.where(np.isnan(targets), 0, np.logaddexp(0, logits) - logits * targets)
        return {"logits": logits, "losses": losses.mean(1)}

    def make_evaluation(self, samples: Samples, **fields: Any) -> MultiLabelEvaluation:
        predicted = sigmoid(fields["logits"]) >= self.thresholds
        return MultiLabelEvaluation(samples=samples, predicted=predicted, thresholds=self.thresholds, **fields)

    def tune_decoding(self, validation: MultiLabelEvaluation) -> tuple[Self, MultiLabelEvaluation]:
        task = replace(self, thresholds=fit_thresholds(validation.logits, validation.samples.targets))
        return task, task.make_evaluation(validation.samples, logits=validation.logits, losses=validation.losses)

    def describe_export(self) -> ExportSpec:
        return ExportSpec(
            [OnnxOutput("logits"), OnnxOutput("probabilities", "Sigmoid")], {"thresholds": self.thresholds}
        )

    def decode_batch(self, batch: BatchOutput, /, threshold: float | None) -> Iterator[MultiLabelPrediction]:
        thresholds = np.array(self.thresholds if threshold is None else threshold)
        for path, error, logits, inverted in zip(*batch, strict=True):
            if error or np.isnan(logits).any():
                yield MultiLabelPrediction(path, error=error or NOT_FINITE_ERROR)
                continue
            scores = sigmoid(logits)
            probabilities = dict(zip(self.output_names, scores.tolist(), strict=True))
            labels = sorted(compress(self.output_names, scores >= thresholds), key=lambda tag: -probabilities[tag])
            yield MultiLabelPrediction(path, tuple(labels), probabilities, inverted=inverted)

    def make_predictor(
        self, module: Module, preprocessing: Preprocessing, fingerprints: Array | None
    ) -> MultiLabelClassifier:
        return MultiLabelClassifier(
            module, self.output_names, preprocessing, thresholds=self.thresholds, training_fingerprints=fingerprints
        )

    def summarize_evaluation(self, evaluation: MultiLabelEvaluation) -> dict[str, Any]:
        summary: dict[str, Any] = replace_non_finite(evaluation._get_metrics())
        return summary | {"task": self.name, "classes": list(self.output_names)}

    def format_summary(self, summary: Mapping[str, Any]) -> list[str]:
        return [
            f"Mean average precision: {summary['mean_average_precision']:.2%} on {summary['images']:,} "
            f"{summary['scored_on']} images, in {format_duration(summary['seconds'])}",
            f"Micro F1: {summary['micro_f1'] or 0:.2%}. Macro F1: {summary['macro_f1'] or 0:.2%}. "
            f"Baseline (a constant prediction): {summary['baseline_mean_average_precision']:.2%}",
        ]

    def make_report_sections(self, evaluation: MultiLabelEvaluation, batch: Batch) -> ReportSections:
        targets = evaluation.samples.targets
        is_wrong = (evaluation.predicted != (targets == 1)) & ~np.isnan(targets)
        mistakes = [index for index in evaluation.find_worst_images(evaluation.images) if is_wrong[index].any()][:24]
        variables = {
            "tag_metrics": sorted(evaluation.per_class.items(), key=lambda item: item[1].f1 or 0),
            "mistakes": [(index, *evaluation.get_tags(index)) for index in mistakes],
        }
        captions = [", ".join(compress(self.output_names, row > 0.5)) or "(no tag)" for row in batch.targets]
        return ReportSections(
            resources.files(__package__).joinpath("sections.html").read_text("utf-8"), variables, captions
        )


class MultiLabelClassifier(EmbeddingPredictor[MultiLabel, MultiLabelEvaluation]):
    """Tags images with any module that maps a batch of them to one logit per tag.

    `lamina.train` and `lamina.load` return one for multi-label data. `thresholds` has the probability from which each
    tag is predicted: training chooses them on the validation split, and the default is 0.5.
    """

    def __init__(
        self,
        module: Module,
        classes: Sequence[object],
        preprocessing: Preprocessing,
        *,
        thresholds: Sequence[float] = (),
        training_fingerprints: Array | None = None,
    ) -> None:
        self.classes = validate_output_names(classes, "tag")
        self.thresholds = list(MultiLabel(tuple(self.classes), tuple(map(float, thresholds))).thresholds)
        super().__init__(module, preprocessing, training_fingerprints)

    @property
    def task(self) -> MultiLabel:
        """The multi-label task, for the current `classes` and `thresholds`."""
        return MultiLabel(tuple(self.classes), tuple(map(float, self.thresholds)))

    @property
    def csv_columns(self) -> list[str]:
        """The titles of the cells of a prediction's `to_row()`."""
        return ["labels", *(f"probability_{tag}" for tag in self.classes)]

    def predict(
        self, images: Images, *, threshold: float | None = None, invert: bool = True, window: Window | None = None
    ) -> Any:
        """Like `Classifier.predict`, with `MultiLabelPrediction` results. `threshold` replaces that of every tag."""
        return self._collect_predictions(images, self.stream(images, threshold=threshold, invert=invert, window=window))

    def stream(
        self, images: Images, *, threshold: float | None = None, invert: bool = True, window: Window | None = None
    ) -> Iterator[MultiLabelPrediction]:
        """Like `predict`, for any number of images in constant memory."""
        if threshold is not None and not 0 <= threshold <= 1:
            raise SettingsError(f"threshold must be from 0 to 1, not {threshold}.")
        return self._stream_predictions(images, invert, window, threshold=threshold)

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.input_shape))
        return (
            f"<MultiLabelClassifier: {type(self.module).__name__} from {shape} images to {format_names(self.classes)}>"
        )
