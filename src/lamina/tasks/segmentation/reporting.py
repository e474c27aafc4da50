"""A segmentation run's results, for the terminal, the JSON summary and report.html."""

from collections.abc import Mapping
from contextlib import suppress
from importlib import resources
from typing import Any

import numpy as np

from lamina.data import Batch
from lamina.data.decoding import decode_image
from lamina.data.image_ops import Size, resize_image, to_array
from lamina.data.masks import IGNORE_INDEX, get_encoding
from lamina.data.samples import ImageLike
from lamina.errors import DataError
from lamina.graph import Array
from lamina.progress import format_duration
from lamina.tasks.base import ReportSections
from lamina.tasks.segmentation.evaluation import SegmentationEvaluation, compute_preview_step
from lamina.tasks.segmentation.prediction import convert_to_rgb, make_palette

_MAX_CAPTION_CLASSES = 3
_ERROR_COLOR = (230, 60, 30)


def summarize_evaluation(evaluation: SegmentationEvaluation) -> dict[str, Any]:
    record = evaluation.to_dict()
    return {name: record[name] for name in ("mean_iou", "pixel_accuracy", "baseline_mean_iou", "classes", "per_class")}


def format_summary(summary: Mapping[str, Any]) -> list[str]:
    ious = {name: metrics["iou"] for name, metrics in summary["per_class"].items() if metrics["iou"] is not None}
    weakest = ", ".join(f"{name} {ious[name]:.1%}" for name in sorted(ious, key=ious.__getitem__)[:3])
    return [
        f"Mean IoU: {summary['mean_iou']:.2%} on {summary['images']:,} {summary['scored_on']} images, "
        f"in {format_duration(summary['seconds'])}",
        f"Pixel accuracy: {summary['pixel_accuracy']:.2%}. Lowest IoU: {weakest}",
    ]


def make_report_sections(evaluation: SegmentationEvaluation, batch: Batch) -> ReportSections:
    classes, palette = evaluation.classes, make_palette(get_encoding(evaluation.samples).classes)
    rows = zip(evaluation.per_class.items(), (f"#{color.tobytes().hex()}" for color in palette), strict=False)
    comparisons = {}
    for index in evaluation.find_worst_images():
        with suppress(DataError):  # a file was removed during the run
            comparisons[index] = _draw_comparison(evaluation, index, palette)
    variables = {
        "class_rows": sorted(rows, key=lambda row: (row[0][1].iou is None, row[0][1].iou)),
        "pixel_count": max(1, sum(metrics.pixels for metrics in evaluation.per_class.values())),
        "comparisons": comparisons,
    }
    template = resources.files(__package__).joinpath("sections.html").read_text("utf-8")
    return ReportSections(template, variables, [_describe_mask(mask, classes) for mask in batch.targets])


def _describe_mask(mask: Array, classes: tuple[str, ...]) -> str:
    counts = np.bincount(mask.ravel(), minlength=len(classes))[: len(classes)]
    largest = [index for index in np.argsort(-counts)[:_MAX_CAPTION_CLASSES] if counts[index]]
    return ", ".join(f"{classes[index]} {counts[index] / mask.size:.0%}" for index in largest)


def _draw_comparison(evaluation: SegmentationEvaluation, index: int, palette: Array) -> dict[str, Array]:
    """Returns four RGB images by title."""
    mask, predicted = evaluation.samples.targets[index], evaluation.get_preview(index)
    step = compute_preview_step(mask.size)
    truth = mask.read()[::step, ::step]
    thumbnail = _read_thumbnail(evaluation.samples.image(index), (len(truth), truth.shape[1]))
    errors = (thumbnail.mean(axis=2, keepdims=True) // 64 * 24 + 140).astype(np.uint8).repeat(3, axis=2)
    errors[(truth != predicted) & (truth != IGNORE_INDEX)] = _ERROR_COLOR
    return {"Image": thumbnail, "Truth": palette[truth], "Prediction": palette[predicted], "Errors": errors}


def _read_thumbnail(image: ImageLike, size: Size) -> Array:
    """An image with more than 8 bits is stretched to its own range."""
    pixels = to_array(resize_image(decode_image(image, max(size)), size))
    if pixels.dtype == np.uint8:
        return convert_to_rgb(pixels, 255)
    pixels = pixels.astype(np.float32)
    return convert_to_rgb(pixels - pixels.min(), float(np.ptp(pixels)) or 1)
