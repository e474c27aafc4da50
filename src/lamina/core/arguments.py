"""Parses the dtype, size and axis arguments of PyTorch's functions."""

import functools
from collections.abc import Callable, Sequence
from operator import index
from typing import Any

import numpy as np

from lamina.errors import ShapeError, UnsupportedError
from lamina.graph import DType, Shape

Dims = int | Sequence[int] | None


class BoundsError(ShapeError, IndexError):
    """An axis or an index that is out of range."""


def to_numpy_dtype(value: Any, default: Any = None) -> DType:
    if isinstance(value, str) and value == "bfloat16":
        raise UnsupportedError("Tensors cannot be stored as bfloat16. Keep float32, and use lamina.autocast().")
    dtype: DType = np.dtype(default if value is None else value)
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"A tensor holds booleans, integers or floats, not {dtype}. Convert the values to numbers.")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def parse_integers(values: Sequence[Any]) -> Shape:
    """Accepts the arguments of both `f(2, 3)` and `f((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], (tuple, list)):
        values = values[0]
    return tuple(map(index, values))


def normalize_axis(dim: int, rank: int) -> int:
    """Makes `dim` non-negative. A scalar is treated as having one axis."""
    count = rank or 1
    if not -count <= dim < count:
        raise BoundsError(f"A tensor of {rank} dimension(s) has no dim {dim}. Use {-count} to {count - 1}.")
    return index(dim) % count


def normalize_axes(dims: Dims, rank: int) -> tuple[int, ...]:
    """The sorted, non-negative axes. None or an empty sequence selects all."""
    if dims is None:
        return tuple(range(rank))
    if type(dims) is int and rank:
        return (normalize_axis(dims, rank),)
    dim_list = parse_integers((dims,))
    axes = sorted({normalize_axis(dim, rank) for dim in dim_list})
    if len(axes) < len(dim_list):
        raise ShapeError(f"dim={dim_list} names an axis twice.")
    return tuple(axes if axes and rank else range(rank))


def accept_numpy_keywords[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Accepts `axis` for `dim` and `keepdims` for `keepdim`, as PyTorch does."""

    @functools.wraps(function)
    def rename_keywords(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if "axis" in kwargs:
            kwargs["dim"] = kwargs.pop("axis")
        if "keepdims" in kwargs:
            kwargs["keepdim"] = kwargs.pop("keepdims")
        return function(*args, **kwargs)

    return rename_keywords
