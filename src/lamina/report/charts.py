"""The geometry of a line chart, for the template to render as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LEFT, RIGHT, TOP, BOTTOM = 52, 468, 10, 220
_MAX_ACRONYM_LENGTH = 3
Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    """Lines and ticks, in the coordinates of the SVG."""

    title: str
    lines: dict[str, list[Point]]
    x_ticks: list[tuple[float, str]]
    """The coordinate and the label of each tick."""
    y_ticks: list[tuple[float, str]]


def _compute_ticks(low: float, high: float, min_step: float) -> list[float]:
    """At least two round numbers, evenly spaced, that reach from `low` to `high`."""
    raw_step = max((high - low) / 5, min_step)
    power = 10 ** math.floor(math.log10(raw_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= raw_step)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [step * index for index in range(min(first, last - 1), last + 1)]


def make_chart(history: Sequence[Mapping[str, Any]], column: str, is_percentage: bool = False) -> Chart:
    """The training and validation values of one column of metrics.csv, by epoch."""
    scale, unit = (100, "%") if is_percentage else (1, "")
    series = {
        name: points
        for name, key in (("training", column), ("validation", f"validation_{column}"))
        if (points := [(row["epoch"], scale * row[key]) for row in history if row[key] is not None])
    }
    values = [value for points in series.values() for _, value in points]
    levels = _compute_ticks(min(values), max(values), scale / 100)
    if levels[0] < 0:
        levels = [level - levels[0] for level in levels]
    epochs = [epoch for epoch in _compute_ticks(1, len(history), 1) if 1 <= epoch <= len(history)]

    def to_x(epoch: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (epoch - 0.5) / len(history), 1)

    def to_y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    return Chart(
        column.upper() if len(column) <= _MAX_ACRONYM_LENGTH else column.replace("_", " ").capitalize(),
        {name: [(to_x(epoch), to_y(value)) for epoch, value in points] for name, points in series.items()},
        [(to_x(epoch), f"{epoch:g}") for epoch in epochs],
        [(to_y(level), f"{level:g}{unit}") for level in levels],
    )
