"""The regression task, its predictor, and a prediction."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from lamina.core import Tensor, tensor
from lamina.data import Batch, DataSet, Preprocessing, Samples
from lamina.data.intensity import Window
from lamina.errors import DataError, SettingsError
from lamina.formatting import format_names, replace_non_finite
from lamina.graph import Array
from lamina.nn import Module
from lamina.nn import functional as F
from lamina.tasks.base import BatchOutput, ExportSpec, Metric, OnnxOutput
from lamina.tasks.embedding import EmbeddingPredictor
from lamina.tasks.predictor import Images
from lamina.tasks.regression import reporting
from lamina.tasks.regression.evaluation import RegressionEvaluation, format_number, round_to_float32
from lamina.tasks.vector import NOT_FINITE_ERROR, VectorTask, stack_outputs, validate_output_names

_HUBER_BETA = 0.1  # in standard deviations; the loss is close to the absolute error, which is the primary metric
_MAX_STRATUM_COUNT, _MIN_STRATUM_SIZE = 10, 10


@dataclass(frozen=True)
class RegressionPrediction:
    """The values for one image, or the reason why it has none."""

    path: str | None
    """None for an image that was not a file."""
    values: dict[str, float] = field(default_factory=dict)
    """By target name, in the units of the training data."""
    error: str | None = None
    inverted: bool = False
    """Whether the image was inverted to match the background of the training images."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields for JSON. It omits `inverted` if false."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        return {"path": self.path, "values": self.values} | ({"inverted": True} if self.inverted else {})

    def to_row(self) -> list[float]:
        """Returns the cells of `Regressor.csv_columns`."""
        return list(self.values.values())

    def format_text(self) -> str:
        """Returns the names and the rounded values."""
        return ", ".join(f"{name} {format_number(value)}" for name, value in self.values.items())


class _OutputMatrix(Module):
    def __init__(self, module: Module) -> None:
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self.module(images)
        return outputs if outputs.ndim == 2 else outputs[:, None]


def _find_bounds(values: Array) -> tuple[float, float]:
    """Values that repeatedly reach 0 and never pass it are counts or amounts. If 1 limits them too, fractions."""
    if values.min() != 0 or np.sum(values == 0) < 2:
        return -math.inf, math.inf
    return 0.0, 1.0 if values.max() == 1 and np.sum(values == 1) > 1 else math.inf


@dataclass(frozen=True)
class Regression(VectorTask):
    """The `Task` with numbers as targets. The module predicts `(target - mean) / std`."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    median: tuple[float, ...] = ()
    """Of the training images, for the baseline. Empty if unknown."""
    bounds: tuple[tuple[float, float], ...] = ()
    """The range to which each prediction is clipped. Empty for none."""
    name: ClassVar = "regression"
    output_noun: ClassVar = "regression target"
    primary_metric: ClassVar = Metric("mae", is_percentage=False, higher_is_better=False)
    # A crop changes a count, a shift a position, a flip an angle, and a color change a concentration.
    default_settings: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(("shift", "rotation", "color", "blur", "cutout", "mixup", "label_smoothing"), 0),
        "fit": "stretch",
        "crop": 1,
        "flip": False,
    }

    def __post_init__(self) -> None:
        count = len(self.output_names)
        object.__setattr__(self, "mean", self.mean or (0.0,) * count)
        object.__setattr__(self, "std", self.std or (1.0,) * count)
        for name, values in ("mean", self.mean), ("std", self.std), ("median", self.median or self.mean):
            if (
                len(values) != count
                or not all(map(math.isfinite, values))
                or (name == "std" and min(values, default=1) <= 0)
            ):
                expected = "positive" if name == "std" else "finite"
                raise SettingsError(
                    f"{name} needs a {expected} number for each of {count} targets, not {values!r:.80}."
                )
        if self.bounds and (len(self.bounds) != count or not all(low < high for low, high in self.bounds)):
            raise SettingsError(
                f"bounds needs a pair (low, high) for each of {count} targets, not {self.bounds!r:.80}."
            )

    @classmethod
    def for_samples(cls, samples: Samples) -> Self:
        columns = [column[~np.isnan(column)] for column in samples.targets.astype(np.float64).T]
        columns = [column if len(column) else np.zeros(1) for column in columns]
        statistics = [(x.mean(), x.std() if np.ptp(x) else 1, np.median(x)) for x in columns]
        mean, std, median = (tuple(map(float, values)) for values in zip(*statistics, strict=True))
        bounds = tuple(map(_find_bounds, columns))
        return cls(samples.target_names, mean, std, median, bounds if np.isfinite(bounds).any() else ())

    def stratify_data(self, data: DataSet) -> DataSet:
        data = super().stratify_data(data)
        if (np.nanmin(data.train.targets, 0) == np.nanmax(data.train.targets, 0)).all():
            raise DataError(
                f"Every training image of {data.name} has the same value of {format_names(self.output_names)}, so "
                "there is nothing to learn. Add other images, or select another column with --label-column."
            )
        return data

    def assign_strata(self, targets: Array) -> Array:
        """An image's stratum is a quantile of the first target. Missing values fall in the last."""
        count = min(_MAX_STRATUM_COUNT, len(targets) // _MIN_STRATUM_SIZE)
        edges = np.nanquantile(targets[:, 0], np.arange(1, count) / count) if count > 1 else np.zeros(0)
        # The sum separates a value that fills a whole quantile from its neighbors on both sides.
        strata = np.searchsorted(edges, targets[:, 0], "left") + np.searchsorted(edges, targets[:, 0], "right")
        sizes = np.bincount(strata)
        return np.where(sizes[strata] < _MIN_STRATUM_SIZE // 2, sizes.argmax(), strata)

    def wrap_module(self, module: Module) -> Module:
        return _OutputMatrix(module)

    def restore_units(self, outputs: Array) -> Array:
        """Converts the module's standardized outputs to float64 values in the units of the targets."""
        values = outputs * np.array(self.std) + np.array(self.mean)
        return np.asarray(np.clip(values, *np.transpose(self.bounds)) if self.bounds else values)

    def compute_output_losses(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        if label_smoothing:
            raise SettingsError("label_smoothing does not apply to regression. Leave it out.")
        mean, std = (tensor(np.array(values, np.float32), device=targets.device) for values in (self.mean, self.std))
        return F.smooth_l1_loss(outputs, (targets - mean) / std, reduction="none", beta=_HUBER_BETA)

    def make_ridge_targets(self, targets: Array) -> Array:
        return np.asarray(np.nan_to_num((targets - np.array(self.mean)) / self.std), np.float32)

    def sum_metric(self, outputs: Array, batch: Batch) -> float:
        errors = np.abs(self.restore_units(stack_outputs([outputs])) - batch.targets)
        counts = (~np.isnan(batch.targets)).sum(0)
        return float(len(outputs) * np.sum(np.nansum(errors, 0) / counts.clip(1)) / max(np.count_nonzero(counts), 1))

    def compute_image_metrics(self, samples: Samples, output_batches: Iterable[Array]) -> dict[str, Array]:
        outputs, targets = stack_outputs(output_batches), samples.targets
        errors = np.where(np.isnan(targets), 0, np.abs(outputs - (targets - np.array(self.mean)) / self.std))
        losses = np.where(errors < _HUBER_BETA, errors**2 / (2 * _HUBER_BETA), errors - _HUBER_BETA / 2)
        return {"predicted": self.restore_units(outputs), "losses": losses.mean(1)}

    def make_evaluation(self, samples: Samples, **fields: Any) -> RegressionEvaluation:
        return RegressionEvaluation(samples=samples, medians=self.median, **fields)

    def tune_decoding(self, validation: RegressionEvaluation) -> tuple[Self, RegressionEvaluation]:
        return self, validation

    def describe_export(self) -> ExportSpec:
        return ExportSpec(
            [OnnxOutput("values", scale=self.std, offset=self.mean, bounds=self.bounds)], {"median": self.median}
        )

    def decode_batch(self, batch: BatchOutput, /) -> Iterator[RegressionPrediction]:
        for path, error, outputs, inverted in zip(*batch, strict=True):
            if error or not np.isfinite(outputs).all():
                yield RegressionPrediction(path, error=error or NOT_FINITE_ERROR)
            else:
                values = map(round_to_float32, self.restore_units(outputs).tolist())
                yield RegressionPrediction(path, dict(zip(self.output_names, values, strict=True)), inverted=inverted)

    def make_predictor(self, module: Module, preprocessing: Preprocessing, fingerprints: Array | None) -> Regressor:
        statistics: dict[str, Any] = {"mean": self.mean, "std": self.std, "median": self.median, "bounds": self.bounds}
        return Regressor(module, self.output_names, preprocessing, **statistics, training_fingerprints=fingerprints)

    def summarize_evaluation(self, evaluation: RegressionEvaluation) -> dict[str, Any]:
        summary: dict[str, Any] = replace_non_finite(evaluation._get_metrics())
        return summary | {"task": self.name, "targets": list(self.output_names)}

    format_summary = staticmethod(reporting.format_summary)
    make_report_sections = staticmethod(reporting.make_report_sections)


class Regressor(EmbeddingPredictor[Regression, RegressionEvaluation]):
    """Predicts numbers with any module that maps a batch of images to one output per name in `targets`.

    `lamina.train` and `lamina.load` return one for regression data. A prediction is `output * std + mean`, by default
    the output itself, clipped to its `(low, high)` in `bounds`. `median` is the baseline's prediction.
    """

    def __init__(
        self,
        module: Module,
        targets: Sequence[object],
        preprocessing: Preprocessing,
        *,
        mean: Sequence[float] = (),
        std: Sequence[float] = (),
        median: Sequence[float] = (),
        bounds: Sequence[tuple[float, float]] = (),
        training_fingerprints: Array | None = None,
    ) -> None:
        mean, std, median = (tuple(map(float, values)) for values in (mean, std, median))
        bounds = tuple((float(low), float(high)) for low, high in bounds)
        self._task = Regression(tuple(validate_output_names(targets, "target")), mean, std, median, bounds)
        super().__init__(module, preprocessing, training_fingerprints)

    @property
    def task(self) -> Regression:
        """The regression task, which has `mean`, `std`, `median` and `bounds`."""
        return self._task

    @property
    def targets(self) -> list[str]:
        """The names of the predicted values."""
        return list(self._task.output_names)

    def predict(self, images: Images, *, invert: bool = True, window: Window | None = None) -> Any:
        """Like `Classifier.predict`, with `RegressionPrediction` results."""
        return self._collect_predictions(images, self.stream(images, invert=invert, window=window))

    def stream(
        self, images: Images, *, invert: bool = True, window: Window | None = None
    ) -> Iterator[RegressionPrediction]:
        """Like `predict`, for any number of images in constant memory."""
        return self._stream_predictions(images, invert, window)

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.input_shape))
        return f"<Regressor: {type(self.module).__name__} from {shape} images to {format_names(self.targets)}>"
