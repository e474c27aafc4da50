"""Classification metrics."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist, fmean
from typing import Any, NamedTuple, Self

import numpy as np

from lamina.data import Samples
from lamina.graph import Array
from lamina.tasks.classification.prediction import log_softmax
from lamina.tasks.score_csv import write_score_csv

CSV_COLUMNS = ("path", "label", "predicted", "probability", "correct")
MAX_AUC_SCORES = 2**26  # images x classes; 256 MiB of float32
_COLUMNS = ("predicted", "probability", "losses", "ranks")
_MAX_TEMPERATURE, _BISECTION_STEPS = 20.0, 16
_CALIBRATION_BIN_COUNT = 10


class ClassMetrics(NamedTuple):
    """The metrics of one class. One whose denominator is zero is None."""

    images: int
    precision: float | None
    recall: float | None
    f1: float | None


class Confusion(NamedTuple):
    """The number of images of class `label` that were classified as `predicted`."""

    label: str
    predicted: str
    images: int


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Arrays with one entry per image, and the metrics computed from them."""

    samples: Samples
    """The evaluated images, with labels that index the model's classes."""
    predicted: Array
    """The index of the most probable class."""
    probability: Array
    """The probability of the predicted class."""
    losses: Array
    """The negative logarithm of the true class's probability."""
    ranks: Array
    """The number of classes ranked above the true one."""
    skipped: tuple[tuple[str, str], ...] = ()
    """Files that were left out, each with the reason."""
    excluded: int = 0
    """The number of images excluded because they are also in the training split, or have two labels."""
    log_probabilities: Array | None = None
    """Images by classes, for `auc`. None if that is more than 2**26 values."""
    inverted: int = 0
    """The number of images that were inverted to match the background of the training images."""

    @classmethod
    def from_logits(cls, samples: Samples, batches: Iterable[Array], *, normalize: bool = True) -> Self:
        """Evaluates batches of logits that are in the order of `samples`.

        With `normalize=False` the batches hold log-probabilities, which need not sum to 1 over the classes.
        """
        metrics: dict[str, Any] = compute_image_metrics(samples, batches, normalize)
        return cls(samples, **metrics)

    def take(self, chosen: Array) -> Self:
        """The evaluation of the images that `chosen`, an index array or a mask, selects."""
        columns = {name: getattr(self, name)[chosen] for name in _COLUMNS}
        if self.log_probabilities is not None:
            columns["log_probabilities"] = self.log_probabilities[chosen]
        return replace(self, samples=self.samples.take(chosen), **columns)

    def fit_temperature(self) -> float | None:
        """The divisor of the logits that minimizes the cross-entropy. None without finite `log_probabilities`."""
        scores = self.log_probabilities
        if scores is None or not np.isfinite(scores).all():
            return None
        # Platt's smoothed targets: without them, the optimum for a sample with no errors is a temperature of 0.
        smoothing, true_scores = 1 / (self.images + 2), scores[np.arange(self.images), self.labels]
        other_scores = (scores.sum(1) - true_scores) / max(len(self.classes) - 1, 1)
        target_score = np.mean((1 - smoothing) * true_scores + smoothing * other_scores)
        low, high = 1 / _MAX_TEMPERATURE, _MAX_TEMPERATURE
        for _ in range(_BISECTION_STEPS):  # the loss is convex in 1 / temperature, and this is its derivative's sign
            temperature = math.sqrt(low * high)
            expected_score = np.mean(np.sum(np.exp(log_softmax(scores / temperature)) * scores, 1))
            low, high = (temperature, high) if expected_score > target_score else (low, temperature)
        return round(math.sqrt(low * high), 3)

    def with_temperature(self, temperature: float) -> Self:
        """The evaluation that results from dividing the logits by `temperature`."""
        if self.log_probabilities is None:
            raise ValueError("with_temperature needs log_probabilities, which this evaluation is too large to store.")
        metrics: dict[str, Any] = compute_image_metrics(self.samples, [self.log_probabilities / temperature], True)
        return replace(self, **metrics)

    @property
    def classes(self) -> tuple[str, ...]:
        """The model's class names."""
        return self.samples.classes

    @property
    def labels(self) -> Array:
        """For each image, the index of its true class."""
        return self.samples.labels

    @property
    def images(self) -> int:
        """The number of evaluated images."""
        return len(self.samples)

    @property
    def accuracy(self) -> float:
        """The fraction of images that were classified correctly."""
        return self.top(1)

    @property
    def baseline_accuracy(self) -> float:
        """The accuracy of always predicting the most frequent class of these images."""
        return int(np.bincount(self.labels).max()) / self.images

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall over the classes that occur."""
        return fmean(metrics.recall for metrics in self.per_class.values() if metrics.recall is not None)

    @property
    def macro_f1(self) -> float:
        """The mean F1 over the classes that occur or were predicted."""
        return fmean(metrics.f1 for metrics in self.per_class.values() if metrics.f1 is not None)

    @cached_property
    def auc(self) -> float | None:
        """The area under the ROC curve of each class that occurs against the rest, averaged.

        None if only one class occurs, if an output is NaN, or if `log_probabilities` is None.
        """
        scores, class_indices = self.log_probabilities, np.unique(self.labels)
        if scores is None or len(class_indices) < 2 or np.isnan(scores).any():
            return None
        return fmean(_compute_auc(scores[:, index], self.labels == index) for index in class_indices)

    @property
    def calibration_error(self) -> float:
        """The mean gap between probability and accuracy, over ten probability bins weighted by their image counts."""
        probability = np.nan_to_num(self.probability)
        bins = (probability * _CALIBRATION_BIN_COUNT).astype(int).clip(0, _CALIBRATION_BIN_COUNT - 1)
        gaps = np.bincount(bins, probability - (self.ranks == 0))
        return float(np.abs(gaps).sum() / self.images)

    @property
    def loss(self) -> float:
        """The mean cross-entropy."""
        return float(self.losses.mean())

    def top(self, k: int) -> float:
        """The fraction of images whose class is among the `k` most probable."""
        return float(np.mean(self.ranks < min(k, len(self.classes))))

    def interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Wilson's score interval for the accuracy."""
        accuracy = self.accuracy
        weight = NormalDist().inv_cdf((1 + confidence) / 2) ** 2 / self.images
        center, half_width = accuracy + weight / 2, math.sqrt(weight * (accuracy * (1 - accuracy) + weight / 4))
        return max((center - half_width) / (1 + weight), 0.0), min((center + half_width) / (1 + weight), 1.0)

    @cached_property
    def confusion(self) -> Array:
        """Counts, with a row for each true class and a column for each predicted one."""
        count = len(self.classes)
        return np.bincount(self.labels * count + self.predicted, minlength=count**2).reshape(count, count)

    @cached_property
    def per_class(self) -> dict[str, ClassMetrics]:
        """Precision, recall and F1 of each class that occurs or was predicted."""
        counts = (
            np.bincount(indices, minlength=len(self.classes)).tolist()
            for indices in (self.labels, self.predicted, self.labels[self.ranks == 0])
        )
        return {
            name: ClassMetrics(
                images=support,
                precision=correct / predicted if predicted else None,
                recall=correct / support if support else None,
                f1=2 * correct / (support + predicted),
            )
            for name, support, predicted, correct in zip(self.classes, *counts, strict=True)
            if support or predicted
        }

    def most_confused(self, count: int = 10) -> list[Confusion]:
        """The most frequent misclassifications, in descending order."""
        misclassified = np.stack([self.labels, self.predicted], 1)[self.labels != self.predicted]
        pairs, images = np.unique(misclassified, axis=0, return_counts=True)
        order = np.argsort(-images, kind="stable")[:count]
        return [Confusion(self.classes[pairs[i, 0]], self.classes[pairs[i, 1]], int(images[i])) for i in order]

    def worst_mistakes(self, count: int = 24) -> list[int]:
        """The indices in `samples` of the misclassified images with the highest loss, worst first."""
        misclassified = np.flatnonzero(self.ranks)
        return [int(index) for index in misclassified[np.argsort(-self.losses[misclassified], kind="stable")[:count]]]

    def to_dict(self) -> dict[str, Any]:
        """The metrics, as values for JSON."""
        return {
            "task": "classification",
            "accuracy": self.accuracy,
            "baseline_accuracy": self.baseline_accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "macro_f1": self.macro_f1,
            "auc": self.auc,
            "calibration_error": self.calibration_error,
            "images": self.images,
            "interval": list(self.interval()),
            "top5": self.top(5),
            "loss": self.loss if math.isfinite(self.loss) else None,
            "classes": {name: metrics._asdict() for name, metrics in self.per_class.items()},
            "most_confused": [pair._asdict() for pair in self.most_confused()],
            "skipped": [{"path": path, "error": error} for path, error in self.skipped],
            "excluded": self.excluded,
            "inverted": self.inverted,
        }

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a row for each image: path, label, predicted, probability, correct."""
        write_score_csv(path, self._iterate_csv_rows())

    def _iterate_csv_rows(self) -> Iterator[Sequence[object]]:
        yield CSV_COLUMNS
        for index, (label, predicted) in enumerate(zip(self.labels, self.predicted, strict=True)):
            names = self.samples.name(index), self.classes[label], self.classes[predicted]
            yield *names, f"{self.probability[index]:.6f}", int(self.ranks[index] == 0)

    def __repr__(self) -> str:
        low, high = self.interval()
        return (
            f"<Evaluation: {self.accuracy:.2%} of {self.images:,} images, 95% interval {low:.2%} to {high:.2%}, "
            f"majority-class baseline {self.baseline_accuracy:.2%}, balanced accuracy {self.balanced_accuracy:.2%}>"
        )


def compute_image_metrics(samples: Samples, batches: Iterable[Array], normalize: bool) -> dict[str, Array]:
    """Returns the per-image arrays of an `Evaluation`, by field name."""
    shape = len(samples), len(samples.classes)
    metrics = {"log_probabilities": np.empty(shape, np.float32)} if math.prod(shape) <= MAX_AUC_SCORES else {}
    columns, start = [], 0
    for logits in batches:
        labels = samples.labels[start : start + len(logits), None]
        scores = log_softmax(logits) if normalize else logits.astype(np.float64)
        if metrics:
            metrics["log_probabilities"][start : start + len(logits)] = scores
        start += len(logits)
        true_scores = np.take_along_axis(scores, labels, 1)
        # A tie goes to the lower index, as in argmax, and a NaN is never correct.
        is_below = (scores < true_scores) | ((scores == true_scores) & (np.arange(scores.shape[1]) > labels))
        ranks = scores.shape[1] - is_below.sum(1) - ~np.isnan(true_scores[:, 0])
        columns.append((scores.argmax(1), np.exp(scores.max(1)), -true_scores[:, 0], ranks))
    if start != len(samples) or not start:
        raise ValueError(f"An evaluation needs one row of logits per image, but got {start} for {len(samples)}.")
    return metrics | dict(zip(_COLUMNS, map(np.concatenate, zip(*columns, strict=True)), strict=True))


def _compute_auc(scores: Array, is_positive: Array) -> float:
    """The fraction of (positive, negative) pairs that `scores` orders correctly. A tie counts as half."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    below, below_or_tied = np.searchsorted(negatives, positives, "left"), np.searchsorted(negatives, positives, "right")
    return float((below + below_or_tied).mean() / (2 * len(negatives)))
