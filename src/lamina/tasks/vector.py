"""What multi-label classification and regression share: a vector of named outputs and targets for each image."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from lamina.core import Tensor, where
from lamina.data import DataSet, Samples
from lamina.data.names import normalize_name
from lamina.data.samples import SPLIT_NAMES, Targets
from lamina.errors import DataError, ModelError, SettingsError, ShapeError
from lamina.formatting import format_names, replace_non_finite
from lamina.graph import Array, Node, Shape
from lamina.nn import Module
from lamina.tasks.base import SCORE_COLUMNS
from lamina.tasks.classification.logits import is_probability
from lamina.tasks.predictor import capture_model
from lamina.tasks.score_csv import write_score_csv

NOT_FINITE_ERROR = "The model's output is not a number. Check its weights, and this image's values."
# With fewer groups, a stratum may lie within one group, which could then never be held out.
_MIN_STRATIFIED_GROUP_COUNT = 50


@dataclass(frozen=True)
class VectorTask(ABC):
    """The part of `Task` that does not depend on the meaning of the outputs. An unknown target is NaN."""

    output_names: tuple[str, ...]
    name: ClassVar[str]
    output_noun: ClassVar[str]

    @abstractmethod
    def assign_strata(self, targets: Array) -> Array:
        """Returns an integer for each image, such that a split by these has similar targets on both sides."""

    @abstractmethod
    def compute_output_losses(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        """Returns the loss of each image and output. `targets` has no NaN."""

    def describe_targets(self) -> str:
        count = len(self.output_names)
        return f"{count:,} {self.output_noun}{'s' * (count != 1)}"

    def stratify_data(self, data: DataSet) -> DataSet:
        train = data.train
        if not train:
            raise DataError(f"{data.name} has no training images. Give data with a training split.")
        if len(unknown := np.flatnonzero(np.isnan(train.targets).all(0))):
            names = format_names(train.target_names[index] for index in unknown)
            raise DataError(f"{data.name} has no training value for {names}. Select the others with --label-column.")
        has_few_groups = train.groups is not None and len(np.unique(train.groups)) < _MIN_STRATIFIED_GROUP_COUNT
        strata = np.zeros(len(train)) if has_few_groups else self.assign_strata(train.targets)
        unique, labels = np.unique(strata, return_inverse=True)
        classes = tuple(f"stratum {index}" for index in range(len(unique)))
        parts: dict[str, Any] = {}
        for split in SPLIT_NAMES:
            samples = getattr(data, split)
            split_labels = labels if split == "train" else np.zeros(len(samples))
            parts[split] = replace(samples, labels=split_labels.astype(np.int64), classes=classes)
        return replace(data, **parts)

    def align_samples(self, samples: Samples) -> Samples:
        if samples.task != self.name or samples.target_source is None:
            raise DataError(
                f"The model's task is {self.name}, but the samples are for {samples.task}. Pass other data."
            )
        if samples.target_names == self.output_names:
            return samples
        if unknown := sorted(set(samples.target_names) - set(self.output_names)):
            raise DataError(
                f"The data has {self.output_noun}s that the model lacks: {format_names(unknown)}. The model knows "
                f"{format_names(self.output_names)}. Rename or remove those, or train a model that includes them."
            )
        values = Targets(self.name, samples.target_names, samples.target_source).select(self.output_names)
        return replace(samples, target_source=values, target_names=self.output_names)

    def _get_output_shapes(self, batch_size: int) -> list[Shape]:
        return [(batch_size, len(self.output_names)), *[(batch_size,)] * (len(self.output_names) == 1)]

    def check_training_module(self: Any, module: Module, input_shape: Shape, outputs: object) -> None:
        count = len(self.output_names)
        if not isinstance(outputs, Tensor) or outputs.shape not in self._get_output_shapes(2):
            actual = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise ShapeError(
                f"For 2 images and {self.describe_targets()} the module must return shape (2, {count}), but it "
                f"returned {actual}. End it with a Linear layer of {count} outputs."
            )
        output = capture_model(module, input_shape, self).instantiate_outputs(2)[0]
        if is_probability(output) or (output.op and output.op.name in ("relu", "softplus")):
            raise SettingsError(
                f"The module's outputs cannot be negative, but {self.name} training takes logits or standardized "
                "values. Remove its final sigmoid, softmax or ReLU."
            )

    def bind_output(self, output: Node, batch_size: int) -> Self:
        shapes = self._get_output_shapes(batch_size)
        if output.shape not in shapes or output.dtype.kind != "f":
            raise ModelError(
                f"For {batch_size} image(s) the module returns {output.dtype} of shape {output.shape}, but "
                f"{self.describe_targets()} need shape {shapes[0]}. Give one name for each output of its last layer."
            )
        return self

    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        is_known, outputs = targets == targets, outputs.reshape(targets.shape)
        losses = self.compute_output_losses(outputs, where(is_known, targets, 0.0), label_smoothing)
        return where(is_known, losses, 0.0).mean()


def validate_output_names(names: Sequence[object], noun: str) -> list[str]:
    """Returns `names` as distinct strings."""
    if isinstance(names, str) or not len(names):
        raise TypeError(f"Pass a list of {noun} names, not {names!r:.60}.")
    normalized = list(map(normalize_name, names))
    if len(set(normalized)) < len(normalized):
        repeated = format_names({name for name in normalized if normalized.count(name) > 1})
        raise SettingsError(f"The {noun} names repeat {repeated}. Give each {noun} a unique name.")
    return normalized


def stack_outputs(output_batches: Iterable[Array]) -> Array:
    """Returns images by outputs, also for a module that returns a vector."""
    return np.concatenate([outputs.reshape(len(outputs), -1) for outputs in output_batches])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class VectorEvaluation(ABC):
    """Arrays with one row per image, and the metrics computed from them. Unknown targets are not scored."""

    samples: Samples
    """The evaluated images, with a column of `targets` for each of the model's outputs."""
    losses: Array
    """The training loss of each image."""
    skipped: tuple[tuple[str, str], ...] = ()
    """Files that were left out, each with the reason."""
    excluded: int = 0
    """The number of images excluded because they are also in the training split, or have conflicting targets."""
    inverted: int = 0
    """The number of images that were inverted to match the background of the training images."""

    @abstractmethod
    def _get_metrics(self) -> dict[str, Any]:
        """Returns the task's entries of `to_dict`."""

    @abstractmethod
    def _iterate_csv_rows(self) -> Iterator[Sequence[object]]:
        """Yields the header, then the task's cells for each image."""

    @property
    def images(self) -> int:
        """The number of evaluated images."""
        return len(self.samples)

    @property
    def loss(self) -> float:
        """The mean of `losses`."""
        return float(self.losses.mean())

    def find_worst_images(self, count: int = 24) -> list[int]:
        """The indices in `samples` of the images with the highest loss, worst first."""
        return [int(index) for index in np.argsort(-self.losses, kind="stable")[:count]]

    def to_dict(self) -> dict[str, Any]:
        """The metrics, as values for JSON. An undefined one is None."""
        return {
            "task": self.samples.task,
            **replace_non_finite(self._get_metrics() | {"loss": self.loss}),
            "images": self.images,
            "skipped": [{"path": path, "error": error} for path, error in self.skipped],
            "excluded": self.excluded,
            "inverted": self.inverted,
        }

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a row for each image: its path, its loss, and its true and predicted targets."""
        prefixes = [SCORE_COLUMNS, *((self.samples.name(i), round(float(x), 6)) for i, x in enumerate(self.losses))]
        rows = zip(prefixes, self._iterate_csv_rows(), strict=True)
        write_score_csv(path, ((*prefix, *cells) for prefix, cells in rows))
