"""Reads images and labels from arrays and npz archives."""

import math
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lamina.data.decoding import is_within_value_limit, to_channels_last
from lamina.data.intensity import UNSCALED_UINT8
from lamina.data.limits import MAX_CHANNELS, MAX_VALUE, check_byte_count
from lamina.data.names import find_split_name, normalize_name
from lamina.data.readers.array_targets import read_array_targets
from lamina.data.readers.csv_table import ColumnOptions
from lamina.data.readers.label_values import describe_sentinel, find_sentinel, make_task_error
from lamina.data.readers.mask_directories import MaskPair, assemble_mask_dataset
from lamina.data.samples import Array, DataSet, ImageLike, LabeledImages, assemble_dataset
from lamina.errors import DataError
from lamina.formatting import format_names

_LAYOUT_SAMPLE_VALUES = 1 << 20
_MAX_DIFFERENCE_RATIO = 0.8
_IMAGE_KEY = re.compile(r"(?:^|_|train|val|valid|test)(?:x|images?|imgs?|data|arr_0)(?:$|_|train|val|test)")
_LABEL_KEY = re.compile(r"(?:^|_|train|val|valid|test)(?:y|labels?|targets?|arr_1)(?:$|_|train|val|test)")
_CLASS_KEYS = ("classes", "class_names", "label_names", "target_names")


def read_arrays(
    images: Any, labels: Any, name: str, sources: list[str] | None = None, options: ColumnOptions | None = None
) -> LabeledImages:
    """Validates one split, and converts an image array to NHWC. Appends what it inferred to `sources`."""
    sources = [] if sources is None else sources
    images = convert_images(images, name, sources)
    targets = read_array_targets(labels, name, options or ColumnOptions())
    labels = targets.values if targets else validate_labels(labels, name)
    if len(images) != len(labels):
        raise DataError(f"{name} has {len(images):,} images but {len(labels):,} labels. Pass one label for each.")
    if targets and not (options and options.task):
        sources.append(f"The labels of {name} are {targets.task} targets.")
    elif not targets and (sentinel := find_sentinel(set(map(str, labels.tolist())))):
        sources.append(f"In {name}, {describe_sentinel(sentinel)}.")
    return LabeledImages(images, targets or labels)


def inherit_task(options: ColumnOptions, splits: Mapping[str, LabeledImages]) -> ColumnOptions:
    """Returns the options for a further split, which may be too small to show the task of the training split."""
    targets = splits["train"].targets if "train" in splits else None
    return replace(options, task=targets.task) if targets else options


def assemble_arrays(
    name: str,
    splits: Mapping[str, LabeledImages],
    classes: Sequence[str] | None,
    options: ColumnOptions,
    skipped: Sequence[tuple[str, str]] = (),
    sources: Sequence[str] = (),
) -> DataSet:
    """Like `assemble_dataset`, for the results of `read_arrays`. `classes` may also name the columns of targets."""
    targets = {split: labeled.targets for split, labeled in splits.items() if labeled.targets}
    if not targets:
        return assemble_dataset(name, splits, classes, skipped, sources)
    if [value.task for value in targets.values()] == ["segmentation"] * len(splits):
        pairs = {
            split: list(map(MaskPair, splits[split].images, value.values, strict=True))
            for split, value in targets.items()
        }
        return assemble_mask_dataset(name, pairs, (), options.ignore_index, skipped, sources)
    if classes:
        names = tuple(map(normalize_name, classes))
        if len(set(names)) < len(names) or any(len(value.names) != len(names) for value in targets.values()):
            raise DataError(f"{name} has the names {format_names(names)}. Give one distinct name for each target.")
        splits = {
            **splits,
            **{key: splits[key]._replace(labels=x._replace(names=names)) for key, x in targets.items()},
        }
    dataset = assemble_dataset(name, splits, None, skipped, sources)
    parts: dict[str, Any] = {}
    for split, samples in dataset.parts.items():
        is_unlabeled = np.isnan(samples.targets).all(1)
        skipped = [
            *skipped,
            *((samples.name(i), f"{samples.name(i)} has no label.") for i in np.flatnonzero(is_unlabeled).tolist()),
        ]
        parts[split] = samples.take(~is_unlabeled)
    return replace(dataset, skipped=tuple(skipped), **parts)


def infer_square_shape(size: int) -> tuple[int, int, int] | None:
    """Returns the shape of the square grayscale or RGB image that has `size` values."""
    shapes = [(math.isqrt(size // channel_count),) * 2 + (channel_count,) for channel_count in (1, 3)]
    return next((shape for shape in shapes if size and math.prod(shape) == size), None)


def convert_images(images: Any, name: str, sources: list[str]) -> Array | Sequence[ImageLike]:
    """Returns a list of images, or an NHWC array."""
    if isinstance(images, list | tuple) and not _can_stack(images):
        return [Path(image) if isinstance(image, str | os.PathLike) else image for image in images]
    array = np.asarray(images)
    if array.ndim == 1 and array.itemsize and array.dtype.kind in "UO":
        return convert_images(array.tolist(), name, sources)
    if array.ndim == 2 and array.dtype.kind in "buif" and (shape := infer_square_shape(array.shape[1])):
        return _reshape_rows(_convert_dtype(array, name), shape, name, sources)
    if array.ndim not in (3, 4) or array.dtype.kind not in "buif" or 0 in array.shape[1:]:
        raise DataError(
            f"The images of {name} are {array.dtype} of shape {array.shape}. "
            "Pass a numeric array of shape (N, H, W), (N, H, W, C) or (N, C, H, W)."
        )
    array = to_channels_last(array)
    if array.shape[3] > MAX_CHANNELS:
        raise DataError(f"The images of {name} have {array.shape[3]} channels, past the limit of {MAX_CHANNELS}.")
    return _convert_dtype(array, name)


def _reshape_rows(rows: Array, shape: tuple[int, int, int], name: str, sources: list[str]) -> Array:
    """Color rows are planar or interleaved: the wrong order puts unrelated values next to each other."""
    side, _, channel_count = shape
    interleaved = rows.reshape(-1, *shape)
    if channel_count == 1 or side == 1 or not len(rows):
        return interleaved
    layouts = {"interleaved": interleaved, "planar": rows.reshape(-1, 3, side, side).transpose(0, 2, 3, 1)}
    stride = min(rows.size // _LAYOUT_SAMPLE_VALUES + 1, len(rows))
    first, second = (
        np.array([np.abs(np.diff(images[::stride].astype(np.float64), axis=axis)).mean() for axis in (1, 2, 3)])
        for images in layouts.values()
    )
    for layout, differences, alternative in ("interleaved", first, second), ("planar", second, first):
        # One axis is insufficient: a grayscale image is horizontally smoother in the wrong order.
        vertical, horizontal, channel = differences < _MAX_DIFFERENCE_RATIO * alternative
        if vertical and (horizontal or channel):
            sources.append(f"The rows of {name} are {side}x{side} RGB images in {layout} order.")
            return layouts[layout]
    if np.array_equal(interleaved, layouts["planar"]):
        return interleaved
    raise DataError(
        f"The rows of {name} are {side}x{side} color images, but their values do not show whether the channels are "
        f"interleaved (RGBRGB...) or planar (RR...GG...BB...). Pass an array or an npz file of shape "
        f"(N, {side}, {side}, 3) if interleaved, or (N, 3, {side}, {side}) if planar."
    )


def _can_stack(images: Sequence[Any]) -> bool:
    if all(isinstance(image, list) for image in images):
        return True
    return all(hasattr(image, "shape") for image in images) and len({(i.shape, i.dtype) for i in images}) == 1


def _convert_dtype(images: Array, name: str) -> Array:
    """Stores integers from 0 to 255 as uint8, whatever their dtype."""
    if images.dtype == bool:
        return images * np.uint8(255)
    if images.dtype in (np.uint8, np.uint16) or not images.size:
        return images
    if not is_within_value_limit(images):
        row = next(row for row, image in enumerate(images) if not is_within_value_limit(image))
        raise DataError(f"Image {row} of {name} has NaN, infinity or values past {MAX_VALUE:g}. Correct or remove it.")
    low, high = images.min(), images.max()
    if low >= 0 and 1 < high <= 255 and np.array_equal(narrow := images.astype(UNSCALED_UINT8), images):
        return narrow
    return images


def validate_labels(labels: Any, name: str) -> Array:
    """Returns one name or integer per image. Also accepts a column vector and one-hot rows."""
    array = np.asarray(labels)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and array.size and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.ndim > 1 and array.size and array.dtype.kind in "buif":
        task = "segmentation" if array.ndim > 2 else "multilabel" if np.isin(array, (0, 1)).all() else "regression"
        evidence = f"The labels of {name} have shape {array.shape} and are not one-hot"
        raise make_task_error(evidence, task, "Pass one class per image, or pass (images, labels) without a task")
    if array.ndim != 1 or not array.itemsize or array.dtype.kind not in "buifUSO":
        raise DataError(f"The labels of {name} have shape {array.shape}. Pass one name or number for each image.")
    if array.dtype.kind in "iu":
        return array
    if array.dtype.kind == "f":
        is_in_range = np.abs(array) < 2.0**53 if array.itemsize > 2 else np.isfinite(array)
        is_invalid = ~is_in_range | (array != np.rint(array))
    else:
        is_invalid = np.array([label is None or label != label for label in array.tolist()], bool)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        evidence, remedy = f"Label {row} of {name} is {array[row]}", "Labels must be names or integers"
        if array.dtype.kind == "f" and np.isfinite(array[row]):
            raise make_task_error(evidence, "regression", remedy)
        raise DataError(f"{evidence}. {remedy}.")
    if array.dtype.kind == "S":
        return np.strings.decode(array, "utf-8", "replace")
    return array.astype(np.int64 if array.dtype.kind == "f" else str)


def read_npz(path: Path, options: ColumnOptions) -> DataSet:
    """Finds the arrays by their names: `images` and `labels`, `x_train` and `y_train`, and the like."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_byte_count(sum(member.file_size for member in archive.infolist()), path)
        with np.load(path, allow_pickle=False) as file:
            keys = [key for key in file if key not in _CLASS_KEYS]
            mask_keys = [key for key in keys if "mask" in key.lower()]
            target_keys = (
                []
                if options.task == "segmentation" and mask_keys
                else [key for key in keys if _LABEL_KEY.search(key.lower())]
            )
            label_keys = _map_keys_by_split(target_keys or mask_keys, path)
            keys = [key for key in keys if key not in label_keys.values()]
            image_keys = _map_keys_by_split([key for key in keys if _IMAGE_KEY.search(key.lower())], path)
            if not label_keys or not label_keys.keys() <= image_keys.keys():
                raise DataError(
                    f"{path} holds {format_names(file) or 'nothing'}. Name the arrays 'images' and 'labels', "
                    "or 'x_train', 'y_train', 'x_test' and 'y_test'."
                )
            splits: dict[str, LabeledImages] = {}
            sources: list[str] = []
            for split, key in sorted(label_keys.items(), key=lambda item: item[0] != "train"):
                sources.append(f"{path.name}: images from {image_keys[split]!r}, labels from {key!r}.")
                splits[split] = read_arrays(
                    file[image_keys[split]],
                    file[key],
                    f"the {split} split of {path}",
                    sources,
                    inherit_task(options, splits),
                )
            names = [validate_labels(file[key], f"{key!r} in {path}") for key in _CLASS_KEYS if key in file]
            classes = list(map(str, names[0].tolist())) if names else None
    except DataError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own errors.
        raise DataError(f"Cannot read {path}: {error}. Save arrays of numbers or text with numpy.savez.") from error
    reasons = {key: "has no labels" for split, key in image_keys.items() if split not in splits}
    reasons |= {key: "is not used" for key in keys if key not in image_keys.values()}
    skipped = [(str(path), f"The array {key!r} in {path} {reason}.") for key, reason in reasons.items()]
    return assemble_arrays(str(path), splits, classes, options, skipped, sources)


def _map_keys_by_split(keys: list[str], path: Path) -> dict[str, str]:
    affix = re.compile(r"^[xy](?=[tv])|(?<=[nldt])[xy]$")  # `xtrain`, `trainy`
    keys_by_split = {find_split_name(affix.sub("", key.lower())) or "train": key for key in keys}
    if len(keys_by_split) < len(keys):
        raise DataError(f"It is unclear which of {format_names(keys)} in {path} to use. Keep one per split.")
    return keys_by_split
