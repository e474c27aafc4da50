"""Conversions from tensors and generators to NumPy, in which data loading computes."""

from typing import Any

import numpy as np

from lamina.core import Generator, Tensor, default_generator
from lamina.core.operands import is_foreign_tensor, view_foreign_tensor
from lamina.data.samples import Array


def view_as_numpy(source: Any) -> Array:
    """The values of a tensor or an array, without a copy. Do not retain or modify the result."""
    if isinstance(source, Tensor):
        return source._read_array()
    return view_foreign_tensor(source) if is_foreign_tensor(source) else np.asarray(source)


def needs_tensor_ops(source: Any) -> bool:
    """Whether a round trip through NumPy would lose the gradient or the device of `source`."""
    return isinstance(source, Tensor) and (source.requires_grad or source.device.type != "cpu")


def make_rng(generator: Generator | None = None) -> np.random.Generator:
    """A new NumPy generator, seeded from `generator` or from the default generator."""
    return (generator or default_generator).numpy()
