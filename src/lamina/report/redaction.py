"""Removes the directories above the data from the text of a report."""

import os
import re
from collections.abc import Callable
from pathlib import PurePath

import numpy as np

from lamina.data import DataSet, Samples
from lamina.data.names import find_common_directory

_PATH_START = r"""(?<![^\s(='"`])"""
_ABSOLUTE_DIRECTORIES = re.compile(rf"{_PATH_START}(?:[A-Za-z]:)?[\\/]+(?:[^\s\\/]+[\\/])+(?=[^\s\\/])")


def make_data_redactor(data: DataSet) -> Callable[[str], str]:
    """`make_redactor` for the images of every split."""
    images = [samples.image(index) for samples in data.parts.values() for index in range(len(samples))]
    rows = np.arange(len(images))
    return make_redactor(Samples(images, rows, np.zeros_like(rows), data.classes), data.name)


def make_redactor(samples: Samples, data_name: str) -> Callable[[str], str]:
    """A function that makes the paths in a text relative to the data, and reduces other absolute paths to a name.

    The directories above the data usually contain the account name. `data_name` is the data's name or path.
    """
    home = os.path.expanduser("~")  # noqa: PTH111  Path.home raises for an account without one
    roots = {*_find_data_roots(samples, PurePath(data_name).name), PurePath(home)}
    if (parent := PurePath(data_name).parent).is_absolute() or os.path.isdir(parent):  # noqa: PTH112  never raises
        roots.add(parent)  # any other `data_name` is not a path, even if it contains a slash
    # Unlike the general pattern, these match directory names that hold spaces.
    prefixes = sorted((f"{root}{os.sep}" for root in roots if root.name), key=len, reverse=True)
    known_directories = re.compile(rf"{_PATH_START}(?:{'|'.join(map(re.escape, prefixes))})(?=[^\s:])")
    return lambda text: _ABSOLUTE_DIRECTORIES.sub("", known_directories.sub("", text))


def _find_data_roots(samples: Samples, data_name: str) -> list[PurePath]:
    """The directory `data_name` above the images, else their common directory and its parent."""
    images = map(samples.image, range(len(samples)))
    common = find_common_directory(image for image in images if isinstance(image, str | os.PathLike))
    named = [path for path in (common, *common.parents) if path.name == data_name]
    return named[:1] or [common, common.parent]
