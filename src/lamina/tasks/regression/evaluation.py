"""Regression metrics, in the units of the targets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lamina.formatting import format_table
from lamina.graph import Array
from lamina.tasks.vector import VectorEvaluation


class TargetMetrics(NamedTuple):
    """The metrics of one target. `r2` is NaN if the target is constant."""

    images: int
    mae: float
    rmse: float
    r2: float
    baseline_mae: float


def format_number(value: float | None) -> str:
    """Four significant digits, or all digits of the integer part."""
    if value is None or not math.isfinite(value):
        return "n/a"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def round_to_float32(value: float) -> float:
    """Returns the shortest decimal that identifies `value` as a float32, so that 0.1 is not 0.10000000149."""
    return float(str(np.float32(value)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RegressionEvaluation(VectorEvaluation):
    """The result of `Regressor.evaluate`. With several targets, each metric is the mean of theirs."""

    predicted: Array
    """Images by targets."""
    medians: tuple[float, ...] = ()
    """The baseline's prediction for each target. By default, the medians of the evaluated images."""

    @property
    def residuals(self) -> Array:
        """Images by targets: predicted minus true, or NaN where the true value is unknown."""
        return np.asarray(self.predicted - self.samples.targets)

    @cached_property
    def per_target(self) -> dict[str, TargetMetrics]:
        """The metrics of each target that has a known value."""
        metrics, targets = {}, self.samples.targets.astype(np.float64)
        for index, name in enumerate(self.samples.target_names):
            is_known = ~np.isnan(targets[:, index])
            if len(true := targets[is_known, index]):
                residuals = self.predicted[is_known, index] - true
                squared_error, median = (
                    float(np.square(residuals).mean()),
                    self.medians[index] if self.medians else np.median(true),
                )
                metrics[name] = TargetMetrics(
                    images=len(true),
                    mae=float(np.abs(residuals).mean()),
                    rmse=math.sqrt(squared_error),
                    r2=1 - squared_error / float(true.var()) if np.ptp(true) else math.nan,
                    baseline_mae=float(np.abs(true - median).mean()),
                )
        return metrics

    def _average(self, name: str) -> float:
        return fmean([getattr(metrics, name) for metrics in self.per_target.values()] or [math.nan])

    @property
    def mae(self) -> float:
        """The mean absolute error."""
        return self._average("mae")

    @property
    def rmse(self) -> float:
        """The root of the mean squared error."""
        return self._average("rmse")

    @property
    def r2(self) -> float:
        """The fraction of the variance that the model explains. Constant targets are left out."""
        return fmean([metrics.r2 for metrics in self.per_target.values() if not math.isnan(metrics.r2)] or [math.nan])

    @property
    def baseline_mae(self) -> float:
        """The mean absolute error of always predicting the median."""
        return self._average("baseline_mae")

    def _get_metrics(self) -> dict[str, Any]:
        targets = {name: metrics._asdict() for name, metrics in self.per_target.items()}
        return {name: getattr(self, name) for name in ("mae", "rmse", "r2", "baseline_mae")} | {"targets": targets}

    def _iterate_csv_rows(self) -> Iterator[Sequence[object]]:
        yield [title for name in self.samples.target_names for title in (name, f"predicted_{name}")]
        for row in np.stack([self.samples.targets, self.predicted], 2).reshape(self.images, -1).tolist():
            yield [None if math.isnan(value) else round_to_float32(value) for value in row]

    def format_text(self) -> str:
        """Returns what `lamina eval` prints."""
        rows = [(name, f"{count:,}", *map(format_number, values)) for name, (count, *values) in self.per_target.items()]
        return (
            f"Mean absolute error {format_number(self.mae)} on {self.images:,} images\n"
            f"Median baseline {format_number(self.baseline_mae)}\n\n"
        ) + format_table(("target", "images", "MAE", "RMSE", "R2", "baseline MAE"), rows, numeric=range(1, 6))

    def __repr__(self) -> str:
        return (
            f"<RegressionEvaluation: mean absolute error {format_number(self.mae)} on {self.images:,} images, "
            f"median baseline {format_number(self.baseline_mae)}, R2 {format_number(self.r2)}>"
        )
