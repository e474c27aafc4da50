"""Reads map-style data sets. They are recognized by attribute names, since `lamina.utils` is a higher layer."""

import os
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from lamina.data.decoding import read_image
from lamina.data.image_ops import Size, compute_center_crop_box, resize_image, to_array
from lamina.data.limits import MAX_ARRAY_BYTES
from lamina.data.random_images import RandomImages, preserve_random_states, seed_random_states
from lamina.data.readers.array_targets import read_array_targets
from lamina.data.readers.arrays import read_arrays, validate_labels
from lamina.data.readers.csv_table import ColumnOptions
from lamina.data.readers.dataset_transforms import (
    Normalization,
    Step,
    find_normalization,
    intercept_steps,
    record_random_step,
)
from lamina.data.samples import Array, LabeledImages
from lamina.errors import DataError

_RANDOMNESS_PROBE_COUNT = 32
# How far outside 0 to 1 a float image may lie before it counts as normalized. Random noise needs the wider margin.
_VALUE_MARGIN, _RANDOM_VALUE_MARGIN = 0.01, 0.5


@runtime_checkable
class MapDataset(Protocol):
    """Returns an (image, label) pair for each index."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def is_map_dataset(value: object) -> bool:
    """Arrays, tensors, strings, tuples and mappings have the same two methods, but are not data sets."""
    is_excluded = isinstance(value, str | bytes | tuple | Mapping) or hasattr(value, "__array__")
    return isinstance(value, MapDataset) and not is_excluded


class _Randomness(NamedTuple):
    steps: list[Step]
    """The transforms that use a global generator. Empty if the randomness is elsewhere, as in `__getitem__`."""
    size: Size | None
    """The height and width that all random images share, if any."""


def read_map_dataset(
    dataset: MapDataset, name: str, sources: list[str], options: ColumnOptions
) -> tuple[LabeledImages, list[str]]:
    """Reads every sample once, without `Normalize` and random transforms. `RandomImages` applies the latter.

    Also returns the class names, if `dataset.classes` applies to the labels.
    """
    if not len(dataset):
        return LabeledImages([], []), []
    reader = _SampleReader(dataset, name, find_normalization(dataset))
    images, labels, byte_count = [], [], 0
    with preserve_random_states():
        randomness = _probe_randomness(reader)
        skipped = randomness.steps if randomness else []
        with intercept_steps(dataset, lambda step, x: x if step in skipped else step(x)) if skipped else nullcontext():
            for index in range(len(dataset)):
                image, label = reader.read_sample(index)
                image = _undo_to_tensor(
                    reader.check_range(image, index, _RANDOM_VALUE_MARGIN if randomness else _VALUE_MARGIN)
                )
                images.append(image := _fit_image(image, randomness.size) if randomness else image)
                labels.append(label)
                if label.ndim > 1 and randomness:
                    raise DataError(
                        f"The samples of {name} have masks and random transforms, which cannot be applied to both "
                        "alike. Remove the random ones: lamina's own augmentation moves each mask with its image."
                    )
                if (byte_count := byte_count + getattr(image, "nbytes", 0) + label.nbytes) > MAX_ARRAY_BYTES:
                    raise DataError(
                        f"The images of {name} exceed {MAX_ARRAY_BYTES:,} bytes. Resize them, or pass their paths."
                    )
    has_masks = options.task in (None, "segmentation") and all(label.ndim > 1 for label in labels)
    if not has_masks and len({label.shape for label in labels}) > 1:
        raise DataError(f"The labels of {name} differ in shape. Return one class, vector or mask per image.")
    has_classes = read_array_targets(labels, name, options) is None
    targets: Any = validate_labels(labels, name) if has_classes else labels
    # One scale serves all images, so those that were converted to uint8 cannot stay beside floats.
    if any(map(_is_float, images)):
        images = [image / np.float32(255) if getattr(image, "dtype", None) == np.uint8 else image for image in images]
    names, classes = _get_class_names(dataset, targets) if has_classes else ([], [])
    labeled = read_arrays(images, names or targets, name, sources, options)
    if randomness:
        step_names = ", ".join(getattr(step, "__name__", type(step).__name__) for step in skipped)
        evaluated = f"without {step_names}" if skipped else "as one fixed sample"
        sources.append(f"The images of {name} are random: sampled anew in training, and evaluated {evaluated}.")
        labeled = labeled._replace(images=RandomImages(images, partial(reader.read_random_image, images, labels)))
    return labeled, classes


class _SampleReader(NamedTuple):
    dataset: MapDataset
    name: str
    normalization: Normalization | None

    def read_sample(self, index: int) -> tuple[Any, Array]:
        """Returns a path, or HWC pixels with `Normalize` undone, and the label."""
        dataset, name, normalization = self
        base, base_index, is_builtin = _resolve_index(dataset, index)
        options = [getattr(base, option, None) for option in ("transform", "target_transform", "window")]
        if is_builtin and _is_builtin(getattr(base, "loader", None)) and all(option is None for option in options):
            sample = base.samples[base_index]  # A plain ImageFolder's files are decoded later, as a directory's are.
        else:
            sample = dataset[index]
        if not isinstance(sample, tuple | list) or len(sample) != 2 or isinstance(sample[1], Mapping):
            raise DataError(f"Sample {index} of {name} is {sample!r:.80}. Return a pair of an image and its label.")
        image, label = sample[0], np.array(sample[1])
        if isinstance(image, str | os.PathLike):
            return Path(image), label
        try:
            pixels = read_image(image, channels=None, deep=True)
        except DataError as error:
            raise DataError(f"Sample {index} of {name}: {error}") from error
        if normalization and pixels.dtype.kind == "f":
            pixels = (pixels * normalization.std + normalization.mean).astype(np.float32)
        return pixels, label

    def check_range(self, image: Any, index: int, margin: float) -> Any:
        """Returns `image`, unless it has floats that are neither within `margin` of 0 to 1 nor whole numbers."""
        if _is_float(image):
            low, high = image.min(), image.max()
            if not (low > -margin and high < 1 + margin) and (low < 0 or (image % 1).any()):
                raise DataError(
                    f"Sample {index} of {self.name} has values from {low:g} to {high:g}, so it seems to be normalized "
                    "already. Normalize only with a Normalize step in the data set's `transform`, which lamina stores "
                    "in the model. Pass raw measurements as (images, labels)."
                )
        return image

    def read_random_image(self, references: list[Any], labels: list[Array], index: int) -> Any:
        """Returns a new sample of image `index`, on the scale of `references[index]`."""
        image, label = self.read_sample(index)
        if not np.array_equal(label, labels[index]):
            raise DataError(f"The label of sample {index} of {self.name} differs between two reads. Make it constant.")
        if _is_float(image) and not _is_float(references[index]):
            return np.rint(image * 255).clip(0, 255).astype(np.uint8)
        return image / np.float32(255) if _is_float(references[index]) and image.dtype == np.uint8 else image


def _probe_randomness(reader: _SampleReader) -> _Randomness | None:
    """Reads some samples twice. Returns None if they are deterministic, and leaves the generators in a fixed state."""
    indices = np.linspace(0, len(reader.dataset) - 1, _RANDOMNESS_PROBE_COUNT, dtype=int).tolist()
    steps: list[Step] = []
    sizes, is_random = set(), False
    seed_random_states(0)
    with intercept_steps(reader.dataset, partial(record_random_step, steps)):
        for index in indices:
            first, second = (reader.read_sample(index)[0] for _ in range(2))
            is_random = is_random or not np.array_equal(first, second)
            sizes |= {np.shape(reader.check_range(first, index, _RANDOM_VALUE_MARGIN))[:2], np.shape(second)[:2]}
    return _Randomness(steps, sizes.pop() if len(sizes) == 1 else None) if is_random or steps else None


def _is_float(image: Any) -> bool:
    return isinstance(image, np.ndarray) and image.dtype.kind == "f"


def _undo_to_tensor(image: Any) -> Any:
    if _is_float(image):
        rounded = np.rint(image * 255).clip(0, 255)
        if np.abs(image * 255 - rounded).max() < 1e-3:
            return rounded.astype(np.uint8)
    return image


def _fit_image(image: Any, size: Size | None) -> Any:
    """Replaces a random crop by the central one, which is what `predict` takes."""
    if not size or image.shape[:2] == size:
        return image
    return to_array(resize_image(image, size, "bilinear", compute_center_crop_box(image.shape[:2], size, 1.0)))


def _is_builtin(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("lamina.")


def _resolve_index(dataset: Any, index: int) -> tuple[Any, int, bool]:
    """Unwraps Subset and ConcatDataset. The flag says that no level overrides `__getitem__`."""
    is_builtin = True
    while True:
        is_builtin = is_builtin and _is_builtin(type(dataset).__getitem__)
        if hasattr(dataset, "dataset") and index < len(getattr(dataset, "indices", ())):
            dataset, index = dataset.dataset, int(dataset.indices[index])
            index += len(dataset) if index < 0 else 0
        elif hasattr(dataset, "datasets") and hasattr(dataset, "cumulative_sizes"):
            position = bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[position], index - [0, *dataset.cumulative_sizes][position]
        else:
            return dataset, index, is_builtin


def _get_class_names(dataset: MapDataset, labels: Array) -> tuple[list[str], list[str]]:
    """Returns each label's name and all classes. Both are empty if `classes` is absent or the labels were remapped."""
    if labels.dtype.kind not in "iu":
        return [], []
    bases: dict[int, tuple[list[str], Any]] = {}
    names = []
    for index, label in enumerate(labels.tolist()):
        base, base_index, _ = _resolve_index(dataset, index)
        if id(base) not in bases:
            classes = list(map(str, base.classes)) if isinstance(getattr(base, "classes", None), list | tuple) else []
            is_distinct = len(set(classes)) == len(classes)
            bases[id(base)] = classes if is_distinct else [], np.asarray(getattr(base, "targets", ()))
        classes, targets = bases[id(base)]
        is_remapped = targets.ndim == 1 and base_index < len(targets) and targets[base_index] != label
        if is_remapped or getattr(base, "target_transform", None) is not None or not 0 <= label < len(classes):
            return [], []
        names.append(classes[label])
    return names, [name for classes, _ in bases.values() for name in classes]
