"""A regression run's results, for the terminal and report.html."""

import math
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from lamina.data import Batch
from lamina.graph import Array
from lamina.progress import format_duration
from lamina.tasks.base import ReportSections
from lamina.tasks.regression.evaluation import RegressionEvaluation, format_number

PLOT_SIDE = 300
_MAX_POINT_COUNT, _MAX_PLOT_COUNT, _MAX_CAPTION_VALUES = 2000, 12, 4


class ScatterPlot(NamedTuple):
    """Predicted against true values. Both axes have one scale, from 0 to `PLOT_SIDE`."""

    title: str
    points: list[tuple[float, float]]
    ticks: list[tuple[float, str]]
    median: float
    opacity: float


def format_summary(summary: Mapping[str, Any]) -> list[str]:
    return [
        f"Mean absolute error: {format_number(summary['mae'])} on {summary['images']:,} {summary['scored_on']} "
        f"images, in {format_duration(summary['seconds'])}",
        f"RMSE: {format_number(summary['rmse'])}. R2: {format_number(summary['r2'])}. "
        f"Baseline (always predicting the median): {format_number(summary['baseline_mae'])}",
    ]


def _make_scatter_plot(title: str, true: Array, predicted: Array, median: float) -> ScatterPlot:
    pairs = np.column_stack([true, predicted])
    pairs = pairs[np.isfinite(pairs).all(1)]
    low, high = float(pairs.min(initial=median)), float(pairs.max(initial=median))
    margin = (high - low) / 20 or max(abs(low), 1) / 20
    low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 6)
    levels = [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]

    def to_offset(value: float) -> float:
        return round(PLOT_SIDE * (value - low) / (high - low), 1)

    shown = np.random.default_rng(0).permutation(pairs)[:_MAX_POINT_COUNT].tolist()
    ticks = [(to_offset(level), f"{level:.7g}") for level in levels]
    opacity = 0.7 if len(shown) < 200 else 0.3
    return ScatterPlot(title, [(to_offset(x), to_offset(y)) for x, y in shown], ticks, to_offset(median), opacity)


def make_report_sections(evaluation: RegressionEvaluation, batch: Batch) -> ReportSections:
    names, targets, predicted = evaluation.samples.target_names, evaluation.samples.targets, evaluation.predicted
    columns = [index for index, name in enumerate(names) if name in evaluation.per_target]
    medians = {i: evaluation.medians[i] if evaluation.medians else float(np.nanmedian(targets[:, i])) for i in columns}
    # Targets have different units, so an image's worst residual is the largest relative to the baseline's error.
    scales = [evaluation.per_target[names[index]].baseline_mae or 1 for index in columns]
    worst = []
    for row in evaluation.find_worst_images() if columns else ():
        column = columns[int(np.nan_to_num(np.abs(predicted[row] - targets[row])[columns] / scales, nan=-1).argmax())]
        worst.append((row, names[column], float(targets[row, column]), float(predicted[row, column])))
    variables = {
        "plots": [
            _make_scatter_plot(names[i], targets[:, i], predicted[:, i], medians[i]) for i in columns[:_MAX_PLOT_COUNT]
        ],
        "side": PLOT_SIDE,
        "worst": worst,
        "format_number": format_number,
    }
    captions = [", ".join(map(format_number, row[:_MAX_CAPTION_VALUES])) for row in batch.targets.tolist()]
    return ReportSections(
        resources.files(__package__).joinpath("sections.html").read_text("utf-8"), variables, captions
    )
