"""The records that every reader produces: labeled images, and the three splits of a data set."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lamina.data.names import make_natural_sort_key, normalize_name
from lamina.errors import DataError
from lamina.formatting import format_names

Array = NDArray[Any]
ImageLike = str | os.PathLike[str] | bytes | Image.Image | Array
SPLIT_NAMES = ("train", "validation", "test")
PLACEHOLDER_CLASS = "image"
TASK_NAMES = ("classification", "multilabel", "regression", "segmentation")


@dataclass(frozen=True, eq=False)
class Samples:
    """Labeled images: selected rows of a list of images, such as files, or of an NHWC array."""

    source: Array | Sequence[ImageLike]
    rows: Array
    labels: Array
    """For each image, its int64 index in `classes`. Splitting and balancing stratify by it, whatever the targets."""
    classes: tuple[str, ...]
    origin: str = "images"
    """The name of an array in messages."""
    groups: Array | None = None
    """For each image, the patient, slide or scene that it belongs to."""
    repeated: Array | None = None
    """For each image, whether the audit found a copy of it. `split` prefers other images for validation."""
    clusters: Array | None = None
    """For each image, an int64 ID that it shares with its exact and near duplicates. Set by `audit`."""
    fingerprints: Array | None = None
    """For each image, the result of `compute_fingerprints`. Set by `audit`, which saves a second decode."""
    target_source: Array | None = None
    """A tag vector, value or mask for each row of `source`. With None, the targets are `labels`."""
    task: str = "classification"
    """The name of the task that the targets are for."""
    target_names: tuple[str, ...] = ()
    """The tags or quantities in the columns of a two-dimensional `target_source`."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def targets(self) -> Array:
        """What a model must predict for each image. `take` selects some without copying the others."""
        return self.labels if self.target_source is None else self.target_source[self.rows]

    def image(self, index: int) -> ImageLike:
        """One image, as `read_image` and `Preprocessing` take it."""
        return self.source[int(self.rows[index])]

    def name(self, index: int) -> str:
        """The image's path, or for an array its row, as in `train[12]`."""
        image = self.image(index)
        return os.fspath(image) if isinstance(image, str | os.PathLike) else f"{self.origin}[{self.rows[index]}]"

    def counts(self) -> dict[str, int]:
        """The number of images in each class."""
        return dict(zip(self.classes, np.bincount(self.labels, minlength=len(self.classes)).tolist(), strict=True))

    def take(self, chosen: Array | slice) -> Self:
        """The images at these indices, or under this mask. No pixels are copied."""
        names = ("rows", "labels", "groups", "repeated", "clusters", "fingerprints")
        columns = {name: getattr(self, name) for name in names}
        return replace(self, **{name: column[chosen] for name, column in columns.items() if column is not None})

    def with_classes(self, classes: Sequence[str]) -> Self:
        """The same images, with labels mapped by name to `classes`, such as a model's."""
        indices = {normalize_name(name): index for index, name in enumerate(classes)}
        # The readers strip the spaces around a class name, which a model's list may still have.
        indices = {name.strip(): index for name, index in indices.items()} | indices
        if unknown := [name for name, count in self.counts().items() if count and name not in indices]:
            raise DataError(
                f"The data has classes that the model lacks: {format_names(unknown)}. The model knows "
                f"{format_names(classes)}. Rename or remove those classes, or train a model that includes them."
            )
        mapping = np.array([indices.get(name, -1) for name in self.classes], np.int64)
        return replace(self, labels=mapping[self.labels], classes=tuple(classes))


@dataclass(frozen=True, eq=False)
class DataSet:
    """Three splits with one list of classes. A split that the data lacks is empty; unsplit data is all `train`."""

    name: str
    train: Samples
    validation: Samples
    test: Samples
    skipped: tuple[tuple[str, str], ...] = ()
    """The files, directories and rows that were left out, each with the reason."""
    sources: tuple[str, ...] = ()
    """Sentences that state which files, columns and directories were used."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The names that the labels of every split index."""
        return self.train.classes

    @property
    def parts(self) -> dict[str, Samples]:
        """The non-empty splits, by name."""
        return {name: samples for name in SPLIT_NAMES if len(samples := getattr(self, name))}

    @property
    def evaluation_split(self) -> Samples:
        """The first non-empty one of `test`, `validation` and `train`."""
        return self.test or self.validation or self.train


class Targets(NamedTuple):
    """The targets of a task other than classification."""

    task: str
    names: tuple[str, ...]
    values: Array
    """Images by names, with NaN for an unknown value. For segmentation, the masks."""
    absent_value: float = np.nan
    """The value for a name that only another split has."""

    def take(self, indices: Sequence[int]) -> Self:
        """The targets of the images at `indices`."""
        return self._replace(values=self.values[np.asarray(indices, np.intp)])

    def select(self, names: Sequence[str]) -> Array:
        """Returns `values` with a column for each of `names`, which include `self.names`."""
        if tuple(names) == self.names:
            return self.values
        indices = {name: index for index, name in enumerate(names)}
        values = np.full((len(self.values), len(names)), self.absent_value, np.float32)
        values[:, [indices[name] for name in self.names]] = self.values
        return values


class LabeledImages(NamedTuple):
    """One split as a reader returns it, before the classes of all splits are known."""

    images: Array | Sequence[ImageLike]
    labels: Array | Sequence[str] | Targets
    """Class names or integers, or the targets of another task."""
    groups: Sequence[str] | None = None

    @property
    def targets(self) -> Targets | None:
        """None if `labels` holds classes."""
        return self.labels if isinstance(self.labels, Targets) else None

    def get_class_labels(self) -> Array | Sequence[str]:
        """Returns `labels` or, for another task, one placeholder class for all images."""
        return [PLACEHOLDER_CLASS] * len(self.labels.values) if isinstance(self.labels, Targets) else self.labels


def assemble_dataset(
    name: str,
    splits: Mapping[str, LabeledImages],
    classes: Sequence[str] | None = None,
    skipped: Iterable[tuple[str, str]] = (),
    sources: Iterable[str] = (),
) -> DataSet:
    """Gives `splits` one list of classes: `classes`, which integer labels index, else all labels in natural order."""
    if not any(len(split.images) for split in splits.values()):
        raise DataError(f"{name} holds no labeled images. Check that it is the right file or directory.")
    factors = {split: _factorize_labels(splits[split].get_class_labels(), classes or (), name) for split in splits}
    used_names = {label for names, _ in factors.values() for label in names}
    classes = tuple(map(normalize_name, classes or sorted(used_names, key=make_natural_sort_key)))
    indices = {label: index for index, label in enumerate(classes)}
    if len(indices) < len(classes):
        raise DataError(f"The class names of {name} repeat: {format_names(classes)}. Give each class its own name.")
    samples = {split: Samples((), np.arange(0), np.zeros(0, np.int64), classes, split) for split in SPLIT_NAMES}
    for split, (names, codes) in factors.items():
        images, _, group_names = splits[split]
        labels = np.array([indices[label] for label in names], np.int64)[codes]
        groups = np.array([normalize_name(group) for group in group_names], object) if group_names else None
        samples[split] = Samples(images, np.arange(len(labels)), labels, classes, split, groups)
    samples = _attach_targets(name, samples, {key: split.targets for key, split in splits.items() if len(split.images)})
    return DataSet(name, samples["train"], samples["validation"], samples["test"], tuple(skipped), tuple(sources))


def _attach_targets(
    name: str, samples: dict[str, Samples], targets: Mapping[str, Targets | None]
) -> dict[str, Samples]:
    """Gives every split the same task and the same target columns."""
    tasks = {split: value.task if value else "classification" for split, value in targets.items()}
    if len(set(tasks.values())) > 1:
        details = ", ".join(f"{task} in {split}" for split, task in tasks.items())
        raise DataError(f"The splits of {name} have targets for different tasks: {details}. Select one with --task.")
    present = {split: value for split, value in targets.items() if value}
    if not present:
        return samples
    first = next(iter(present.values()))
    names = tuple(dict.fromkeys(target_name for value in present.values() for target_name in value.names))
    if first.task == "regression" and (
        incomplete := [split for split, value in present.items() if len(value.names) < len(names)]
    ):
        lacking = format_names(sorted(set(names) - set(present[incomplete[0]].names)))
        raise DataError(f"The {incomplete[0]} split of {name} lacks the targets {lacking}. Give every split the same.")
    empty = first.take([])
    return {
        split: replace(part, task=first.task, target_names=names, target_source=present.get(split, empty).select(names))
        for split, part in samples.items()
    }


def _factorize_labels(labels: Array | Sequence[str], classes: Sequence[str], origin: str) -> tuple[list[str], Array]:
    """Returns the class names of the distinct labels, and each label's index among them."""
    if isinstance(labels, np.ndarray):
        unique, codes = np.unique(labels, return_inverse=True)
        values = unique.tolist()
    else:  # A NumPy string array would pad every label to the longest.
        indices: dict[str, int] = {}
        codes = np.array([indices.setdefault(label, len(indices)) for label in labels], np.int64)
        values = list(indices)
    valid_labels = {*classes, *range(len(classes))}
    for label in values:
        if classes and label not in valid_labels:
            raise DataError(
                f"{origin} has the label {label!r} but names only {format_names(classes)}. Name every class."
            )
    return [normalize_name(classes[label] if classes and isinstance(label, int) else label) for label in values], codes
