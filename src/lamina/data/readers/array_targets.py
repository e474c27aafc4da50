"""Reads the targets of multi-label, regression and segmentation data from arrays and lists."""

from numbers import Real
from typing import Any

import numpy as np

from lamina.data.names import normalize_name
from lamina.data.readers.csv_table import ColumnOptions
from lamina.data.readers.label_values import make_ambiguity_error
from lamina.data.readers.numbers import MAX_MAGNITUDE
from lamina.data.readers.target_cells import make_tag_targets
from lamina.data.samples import Array, Targets
from lamina.errors import DataError


def read_array_targets(labels: Any, name: str, options: ColumnOptions) -> Targets | None:
    """Returns None for classes. Without `options.task`, raises unless the labels fit exactly one task."""
    task, is_list = options.task, isinstance(labels, list | tuple)
    if task == "classification" or (is_list and not labels):
        return None
    if task in (None, "multilabel") and is_list and _has_tag_lists(labels, task):
        return make_tag_targets([list(map(normalize_name, tags)) for tags in labels], options.target_names, name)
    if task in (None, "segmentation") and is_list and all(getattr(mask, "ndim", 0) >= 2 for mask in labels):
        return Targets("segmentation", (), np.fromiter(map(_convert_mask, labels), object))
    array = _replace_none(np.asarray(labels))
    if array.dtype.kind not in "buif" or not array.ndim or not array.size:
        if task and array.size:
            raise DataError(f"The labels of {name} are {array.dtype}, but the task {task} needs numbers. Convert them.")
        return None
    task = task or _infer_task(array, name)
    if task == "classification":
        return None
    if (array.ndim > 2) != (task == "segmentation"):
        expected = "a mask" if task == "segmentation" else "one number or one vector"
        raise DataError(f"The labels of {name} have shape {array.shape}. For {task}, pass {expected} for each image.")
    if task == "segmentation":
        return Targets(task, (), np.fromiter(map(_convert_mask, array), object))
    values = array.reshape(len(array), -1).astype(np.float64)
    is_valid = np.isnan(values) | (np.isin(values, (0, 1)) if task == "multilabel" else np.abs(values) <= MAX_MAGNITUDE)
    if not is_valid.all():
        expected = "0 or 1" if task == "multilabel" else f"a number of magnitude up to {MAX_MAGNITUDE:g}"
        row = int(is_valid.all(1).argmin())
        raise DataError(f"Label {row} of {name} has {values[~is_valid][0]:g}. Pass {expected}, or NaN if unknown.")
    count = values.shape[1]
    names = ("target",) if count == 1 else tuple(map(str, range(count)))
    return Targets(
        task, options.target_names if len(options.target_names) == count else names, values.astype(np.float32)
    )


def _convert_mask(mask: Any) -> Array:
    """Drops the leading channel axis that PyTorch's masks often have."""
    array = np.asarray(mask)
    return np.asarray(array[0]) if array.ndim == 3 and len(array) == 1 else array


def _replace_none(array: Array) -> Array:
    """Among numbers, None becomes NaN."""
    is_numeric = array.dtype == object and all(value is None or isinstance(value, Real) for value in array.flat)
    return array.astype(np.float64) if is_numeric else array


def _has_tag_lists(labels: Any, task: str | None) -> bool:
    """Lists of equal length are an array instead, unless they hold names."""
    if not all(isinstance(tags, list | tuple | set | frozenset) for tags in labels):
        return False
    items, lengths = [tag for tags in labels for tag in tags], set(map(len, labels))
    if items and all(isinstance(tag, str) for tag in items):
        return task is not None or lengths != {1}
    is_ragged = len(lengths) > 1 or isinstance(labels[0], set | frozenset)
    return is_ragged and all(isinstance(tag, int | np.integer) for tag in items)


def _infer_task(array: Array, name: str) -> str:
    if array.ndim > 2:
        return "segmentation"
    finite = array[np.isfinite(array)]
    has_fraction = array.dtype.kind == "f" and bool((finite != np.rint(finite)).any())
    if array.size == len(array):
        return "regression" if has_fraction else "classification"
    evidence, sums = f"The labels of {name} have shape {array.shape}", np.nansum(array, axis=1)
    if np.isin(finite, (0, 1)).all():
        if sums.max() > 1 or sums.min() == 1:
            return "multilabel" if sums.max() > 1 else "classification"
        readings = {"multilabel": "images without a tag", "classification": "one-hot rows, after you remove those"}
        raise make_ambiguity_error(f"{evidence}, with at most one 1 in a row and none in some", readings)
    if not has_fraction:
        readings = {"regression": "quantities", "multilabel": "tags, after you convert them to 0/1 columns"}
        raise make_ambiguity_error(f"{evidence} and are integers", readings)
    if finite.min() >= 0 and np.allclose(sums, 1, atol=1e-3):
        readings = {"regression": "fractions", "classification": "soft labels, after you take their argmax"}
        raise make_ambiguity_error(f"{evidence}, and each row sums to 1", readings)
    return "regression"
