"""Segmentation metrics, from the pixel counts of each image and class."""

import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lamina.data import Samples
from lamina.data.image_ops import Size
from lamina.data.masks import IGNORE_INDEX, get_encoding
from lamina.data.tiles import Block
from lamina.formatting import format_table
from lamina.graph import Array
from lamina.tasks.base import SCORE_COLUMNS
from lamina.tasks.score_csv import write_score_csv

_PREVIEW_SIDE = 320


class ClassMetrics(NamedTuple):
    """The metrics of one class, over the pixels of all images. One whose denominator is zero is None."""

    pixels: int
    iou: float | None
    dice: float | None
    precision: float | None
    recall: float | None


def count_pixels(predicted: Array, truth: Array, class_count: int) -> Array:
    """Returns 3 x classes: the true, the predicted and the correctly predicted pixels among those that are scored."""
    pairs = truth.astype(np.intp).ravel() * class_count + predicted.ravel()
    confusion = np.bincount(pairs, minlength=(IGNORE_INDEX + 1) * class_count).reshape(-1, class_count)[:class_count]
    return np.array([confusion.sum(1), confusion.sum(0), confusion.diagonal()])


def compute_mean_iou(counts: Array) -> Array:
    """The mean over the classes that are true or predicted somewhere in ... x 3 x classes `counts`, or 0."""
    true, predicted, correct = np.moveaxis(counts, -2, 0)
    unions = true + predicted - correct
    return np.asarray((correct / unions.clip(1)).sum(-1) / np.count_nonzero(unions, axis=-1).clip(1))


def compute_preview_step(size: Size) -> int:
    """A preview has every n-th pixel of each axis."""
    return math.ceil(max(size) / _PREVIEW_SIDE)


def compute_image_metrics(samples: Samples, outputs: Iterable[Iterable[Block]]) -> dict[str, Array]:
    """`outputs` has the blocks of each image, or none for an unreadable one."""
    class_count = len(get_encoding(samples).classes)
    counts, loss_sums = np.zeros((len(samples), 3, class_count), np.int64), np.zeros(len(samples))
    previews = np.empty(len(samples), object)
    for index, (mask, blocks) in enumerate(zip(samples.targets, outputs, strict=True)):
        truth, predicted = mask.read(), np.zeros(mask.size, np.uint8)
        for rows, columns, logits in blocks:
            predicted[rows, columns] = logits.argmax(0)
            counts[index] += count_pixels(predicted[rows, columns], truth[rows, columns], class_count)
            loss_sums[index] += _sum_cross_entropy(logits, truth[rows, columns])
        step = compute_preview_step(mask.size)
        previews[index] = zlib.compress(predicted[::step, ::step].tobytes())
    return {"counts": counts, "loss_sums": loss_sums, "previews": previews}


def _sum_cross_entropy(logits: Array, truth: Array) -> float:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(0)
    true_logits = np.take_along_axis(shifted, np.minimum(truth, len(logits) - 1)[None], 0)[0]
    return float((np.log(np.exp(shifted).sum(0)) - true_logits)[truth != IGNORE_INDEX].sum(dtype=np.float64))


def _divide(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None


@dataclass(frozen=True, eq=False, repr=False)
class SegmentationEvaluation:
    """Arrays with one row per image, and the metrics computed from them. Ignored pixels count nowhere."""

    samples: Samples
    counts: Array
    """Images x 3 x classes: the true, the predicted and the correctly predicted pixels."""
    loss_sums: Array
    """The cross-entropy, summed over each image's pixels."""
    previews: Array
    """Each predicted mask, subsampled and compressed, for `get_preview`."""
    skipped: tuple[tuple[str, str], ...] = ()
    """Files that were left out, each with the reason."""
    excluded: int = 0
    """The number of images excluded because they are also in the training split."""
    inverted: int = 0
    """Always 0, since a segmenter inverts no image."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The model's class names."""
        return tuple(entry.name for entry in get_encoding(self.samples).classes)

    @cached_property
    def _totals(self) -> Array:
        return np.asarray(self.counts.sum(0))

    @property
    def _pixel_count(self) -> int:
        return max(1, int(self._totals[0].sum()))

    @property
    def mean_iou(self) -> float:
        """The mean of the classes' IoU. A class that is neither true nor predicted anywhere is left out."""
        return float(compute_mean_iou(self._totals))

    @property
    def pixel_accuracy(self) -> float:
        """The fraction of pixels with the right class."""
        return int(self._totals[2].sum()) / self._pixel_count

    @property
    def baseline_mean_iou(self) -> float:
        """The mean IoU of always predicting the class with the most pixels."""
        return int(self._totals[0].max()) / self._pixel_count / max(1, int(np.count_nonzero(self._totals[0])))

    @property
    def loss(self) -> float:
        """The mean cross-entropy of a pixel."""
        return float(self.loss_sums.sum()) / self._pixel_count

    @cached_property
    def image_ious(self) -> Array:
        """Each image's own mean IoU."""
        return compute_mean_iou(self.counts)

    @cached_property
    def per_class(self) -> dict[str, ClassMetrics]:
        """The metrics of each class, by name."""
        return {
            name: ClassMetrics(
                true,
                _divide(correct, true + predicted - correct),
                _divide(2 * correct, true + predicted),
                _divide(correct, predicted),
                _divide(correct, true),
            )
            for name, (true, predicted, correct) in zip(self.classes, self._totals.T.tolist(), strict=True)
        }

    def find_worst_images(self, count: int = 8) -> list[int]:
        """The indices of the images with errors that have the lowest mean IoU."""
        has_errors = self.counts[:, 2].sum(1) < self.counts[:, 0].sum(1)
        order = np.argsort(self.image_ious, kind="stable")
        return [int(index) for index in order[has_errors[order]][:count]]

    def get_preview(self, index: int) -> Array:
        """The predicted class indices of one image, at every n-th pixel, with at most 320 to a side."""
        size = self.samples.targets[index].size
        height = math.ceil(size[0] / compute_preview_step(size))
        return np.frombuffer(zlib.decompress(self.previews[index]), np.uint8).reshape(height, -1)

    def to_dict(self) -> dict[str, Any]:
        """The metrics, ready for JSON."""
        return {
            "task": "segmentation",
            "images": len(self.samples),
            **{name: getattr(self, name) for name in ("mean_iou", "pixel_accuracy", "baseline_mean_iou", "loss")},
            "classes": list(self.classes),
            "per_class": {name: metrics._asdict() for name, metrics in self.per_class.items()},
            "skipped": [{"path": path, "error": error} for path, error in self.skipped],
            "excluded": self.excluded,
        }

    def format_text(self) -> str:
        """The metrics, as `lamina eval` prints them."""
        rows = [
            (name, f"{pixel_count:,}", *("-" if value is None else f"{value:.2%}" for value in fractions))
            for name, (pixel_count, *fractions) in self.per_class.items()
        ]
        return (
            f"Mean IoU {self.mean_iou:.2%} on {len(self.samples):,} images\n"
            f"Largest-class baseline {self.baseline_mean_iou:.2%}\nPixel accuracy {self.pixel_accuracy:.2%}\n\n"
        ) + format_table(("class", "pixels", "IoU", "Dice", "precision", "recall"), rows, numeric=range(1, 6))

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a row for each image, with its IoU for each class that is true or predicted in it."""
        write_score_csv(path, self._iterate_csv_rows())

    def _iterate_csv_rows(self) -> Iterator[Sequence[object]]:
        yield *SCORE_COLUMNS, "mean_iou", *(f"iou_{name}" for name in self.classes)
        for index, (true, predicted, correct) in enumerate(self.counts):
            ious = map(_divide, correct.tolist(), (true + predicted - correct).tolist(), strict=True)
            values = self.loss_sums[index] / max(1, true.sum()), self.image_ious[index], *ious
            yield self.samples.name(index), *("" if value is None else f"{value:.6f}" for value in values)

    def __repr__(self) -> str:
        return f"<SegmentationEvaluation: mean IoU {self.mean_iou:.2%} on {len(self.samples):,} images>"
