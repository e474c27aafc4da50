"""Multi-label metrics, and the choice of thresholds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lamina.formatting import format_table
from lamina.graph import Array
from lamina.tasks.vector import VectorEvaluation

DEFAULT_THRESHOLD = 0.5
TAG_SEPARATOR = "|"
# A threshold that is fitted to fewer positive images is mostly noise.
_MIN_POSITIVE_COUNT = 10


class TagMetrics(NamedTuple):
    """The metrics of one tag. One whose denominator is zero is None."""

    images: int
    precision: float | None
    recall: float | None
    f1: float | None
    average_precision: float | None
    threshold: float


def sigmoid(logits: Array) -> Array:
    """Computes in float64, without overflow."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def _count_true_positives(scores: Array, targets: Array) -> tuple[Array, Array, Array]:
    """Returns each distinct score in descending order, with the counts of positives and of images at or above it."""
    is_known = ~np.isnan(targets)
    scores, targets = np.nan_to_num(scores[is_known], nan=-np.inf), targets[is_known]
    order = np.argsort(-scores, kind="stable")
    scores = scores[order]
    last_indices = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))[: len(scores)]
    return scores[last_indices], np.cumsum(targets[order] > 0.5)[last_indices], last_indices + 1


def compute_average_precision(scores: Array, targets: Array) -> float | None:
    """The mean precision at each positive image, without interpolation. None without a positive image."""
    if not (targets > 0.5).any():
        return None
    _, true_positives, image_counts = _count_true_positives(scores, targets)
    return float(np.sum(np.diff(true_positives, prepend=0) * true_positives / image_counts) / true_positives[-1])


def compute_mean_average_precision(scores: Array, targets: Array) -> float:
    """The mean over the columns that have a positive image, or 0 if none has."""
    columns = np.flatnonzero((targets > 0.5).any(0))
    return fmean([compute_average_precision(scores[:, i], targets[:, i]) or 0.0 for i in columns] or [0.0])


def _fit_threshold(probabilities: Array, targets: Array, fallback: float) -> float:
    """Returns the threshold with the highest F1, midway between two scores."""
    if np.sum(targets == 1) < _MIN_POSITIVE_COUNT or not (targets == 0).any():
        return fallback
    scores, true_positives, image_counts = _count_true_positives(probabilities, targets)
    best = int(np.argmax(true_positives / (image_counts + true_positives[-1])))
    return float(np.append(scores.clip(0), 0)[best : best + 2].mean())


def fit_thresholds(logits: Array, targets: Array) -> tuple[float, ...]:
    """Maximizes each tag's F1. The tags with few positive images share the threshold of the best micro F1."""
    probabilities = sigmoid(logits)
    shared = _fit_threshold(probabilities.ravel(), targets.ravel(), DEFAULT_THRESHOLD)
    return tuple(_fit_threshold(*columns, shared) for columns in zip(probabilities.T, targets.T, strict=True))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MultiLabelEvaluation(VectorEvaluation):
    """The result of `MultiLabelClassifier.evaluate`."""

    logits: Array
    """Images by tags."""
    predicted: Array
    """Images by tags: whether the probability reaches the tag's threshold."""
    thresholds: tuple[float, ...]

    @property
    def classes(self) -> tuple[str, ...]:
        """The model's tags."""
        return self.samples.target_names

    @cached_property
    def _counts(self) -> Array:
        """For each tag, the numbers of true positives, of positive images and of predicted ones."""
        targets = self.samples.targets
        is_positive, predicted = targets == 1, self.predicted & ~np.isnan(targets)
        return np.column_stack([(is_positive & predicted).sum(0), is_positive.sum(0), predicted.sum(0)])

    @cached_property
    def per_class(self) -> dict[str, TagMetrics]:
        """The metrics of each tag that occurs or was predicted."""
        targets = self.samples.targets
        return {
            self.classes[index]: TagMetrics(
                images=support,
                precision=correct / predicted if predicted else None,
                recall=correct / support if support else None,
                f1=2 * correct / (support + predicted),
                average_precision=compute_average_precision(self.logits[:, index], targets[:, index]),
                threshold=self.thresholds[index],
            )
            for index, (correct, support, predicted) in enumerate(self._counts.tolist())
            if support or predicted
        }

    @cached_property
    def mean_average_precision(self) -> float:
        """The mean over the tags that occur. It does not depend on the thresholds."""
        return compute_mean_average_precision(self.logits, self.samples.targets)

    @property
    def baseline_mean_average_precision(self) -> float:
        """That of a constant prediction, which is the mean frequency of the tags that occur."""
        return compute_mean_average_precision(np.zeros_like(self.logits), self.samples.targets)

    @property
    def micro_f1(self) -> float:
        """The F1 over all pairs of an image and a tag. NaN if no tag occurs or was predicted."""
        correct, support, predicted = self._counts.sum(0).tolist()
        return float(2 * correct / (support + predicted)) if support + predicted else math.nan

    @property
    def macro_f1(self) -> float:
        """The mean F1 over the tags that occur or were predicted."""
        return fmean([metrics.f1 or 0.0 for metrics in self.per_class.values()] or [math.nan])

    def get_tags(self, index: int) -> tuple[list[str], list[str]]:
        """Returns the true and the predicted tags of one image."""
        (targets,) = self.samples.take(slice(index, index + 1)).targets
        return list(compress(self.classes, targets == 1)), list(compress(self.classes, self.predicted[index]))

    def _get_metrics(self) -> dict[str, Any]:
        names = "mean_average_precision", "baseline_mean_average_precision", "micro_f1", "macro_f1"
        classes = {name: metrics._asdict() for name, metrics in self.per_class.items()}
        return {name: getattr(self, name) for name in names} | {"classes": classes}

    def _iterate_csv_rows(self) -> Iterator[Sequence[object]]:
        yield "labels", "predicted", *(f"probability_{name}" for name in self.classes)
        for index, logits in enumerate(self.logits):
            yield *map(TAG_SEPARATOR.join, self.get_tags(index)), *sigmoid(logits).round(6).tolist()

    def format_text(self) -> str:
        """Returns what `lamina eval` prints."""
        rows = [
            (
                name,
                f"{images:,}",
                *("-" if value is None else f"{value:.2%}" for value in fractions),
                f"{threshold:.3g}",
            )
            for name, (images, *fractions, threshold) in self.per_class.items()
        ]
        header = "tag", "images", "precision", "recall", "F1", "average precision", "threshold"
        return (
            f"Mean average precision {self.mean_average_precision:.2%} on {self.images:,} images\n"
            f"Constant-prediction baseline {self.baseline_mean_average_precision:.2%}\n"
            f"Micro F1 {self.micro_f1:.2%}, macro F1 {self.macro_f1:.2%}\n\n"
        ) + format_table(header, rows, numeric=range(1, len(header)))

    def __repr__(self) -> str:
        return (
            f"<MultiLabelEvaluation: mean average precision {self.mean_average_precision:.2%} on {self.images:,} "
            f"images, micro F1 {self.micro_f1:.2%}, macro F1 {self.macro_f1:.2%}>"
        )
