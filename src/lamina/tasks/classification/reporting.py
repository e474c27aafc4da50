"""A classification run's results, for the terminal, the JSON summary and report.html."""

import math
from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np

from lamina.data import Batch
from lamina.graph import Array
from lamina.progress import format_duration
from lamina.tasks.base import ReportSections
from lamina.tasks.classification.evaluation import Evaluation

# With more classes than this, the confusion matrix is an image instead of a table.
_MAX_TABLE_CLASSES = 26
_MAX_IMAGE_SIZE, _MAX_ROW_LABELS = 1000, 50
_THRESHOLDS = (0.5, 0.7, 0.9, 0.95, 0.99)
_CORRECT_COLOR, _ERROR_COLOR = (31, 111, 179), (200, 60, 30)


def summarize_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    return {
        "accuracy": evaluation.accuracy,
        "balanced_accuracy": evaluation.balanced_accuracy,
        "macro_f1": evaluation.macro_f1,
        "auc": evaluation.auc,
        "baseline_accuracy": evaluation.baseline_accuracy,
        "calibration_error": evaluation.calibration_error,
        "interval": list(evaluation.interval()),
        "classes": list(evaluation.classes),
    }


def format_summary(summary: Mapping[str, Any]) -> list[str]:
    low, high = summary["interval"]
    return [
        f"Accuracy: {summary['accuracy']:.2%} on {summary['images']:,} {summary['scored_on']} images "
        f"(95% interval {low:.2%} to {high:.2%}), in {format_duration(summary['seconds'])}",
        f"Balanced accuracy: {summary['balanced_accuracy']:.2%}. "
        f"Baseline (always predicting the majority class): {summary['baseline_accuracy']:.2%}",
        f"Probabilities are calibrated, with temperature {temperature:g}."
        if (temperature := summary.get("temperature"))
        else "Probabilities are not calibrated.",
    ]


def make_report_sections(evaluation: Evaluation, batch: Batch) -> ReportSections:
    classes, is_table = evaluation.classes, len(evaluation.classes) <= _MAX_TABLE_CLASSES
    labeled_rows = range(0, len(classes), math.ceil(len(classes) / _MAX_ROW_LABELS))
    variables = {
        "matrix": evaluation.confusion.tolist() if is_table else None,
        "matrix_image": None if is_table else _draw_confusion_matrix(evaluation),
        "row_labels": [(classes[row], (row + 0.5) / len(classes)) for row in labeled_rows],
        "class_metrics": sorted(evaluation.per_class.items(), key=lambda item: item[1].f1 or 0),
        "thresholds": [
            (threshold, is_kept.mean(), np.mean(evaluation.ranks[is_kept] == 0))
            for threshold in _THRESHOLDS
            if (is_kept := evaluation.probability >= threshold).any()
        ],
        "mistakes": evaluation.worst_mistakes(),
    }
    template = resources.files(__package__).joinpath("sections.html").read_text("utf-8")
    return ReportSections(template, variables, [classes[label] for label in batch.labels])


def _draw_confusion_matrix(evaluation: Evaluation) -> Array:
    """Returns an RGB image with a pixel per pair of classes. Beyond `_MAX_IMAGE_SIZE`, adjacent classes are binned."""
    class_count = len(evaluation.classes)
    size = min(class_count, _MAX_IMAGE_SIZE)
    rows, columns = evaluation.labels * size // class_count, evaluation.predicted * size // class_count
    cells, counts = np.unique(rows * size + columns, return_counts=True)
    fractions = counts / np.bincount(rows)[cells // size]
    colors = np.where((cells // size == cells % size)[:, None], _CORRECT_COLOR, _ERROR_COLOR)
    pixels = np.full((size * size, 3), 255, np.uint8)
    pixels[cells] = 255 - (255 - colors) * (0.3 + 0.7 * np.sqrt(fractions))[:, None]
    return pixels.reshape(size, size, 3)
