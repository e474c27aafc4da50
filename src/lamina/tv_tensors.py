"""Tensor types that tell transforms what a tensor holds, as in `torchvision.tv_tensors`."""

from typing import Any

import numpy as np
import PIL.Image

from lamina.core import Tensor, as_tensor
from lamina.errors import ShapeError

__all__ = ["Image", "Mask", "TVTensor"]


class TVTensor(Tensor):
    """The base of `Image` and `Mask`. It shares the memory of `data`, and its operations return plain tensors."""

    _min_rank = 2

    def __init__(self, data: Any, *, dtype: Any = None, device: Any = None) -> None:
        if isinstance(data, PIL.Image.Image):
            data = np.atleast_3d(np.array(data)).transpose(2, 0, 1)
        values = as_tensor(data, dtype, device)
        if values.ndim < 2:
            raise ShapeError(f"{type(self).__name__} needs a height and a width but got shape {tuple(values.shape)}.")
        vars(self).update(vars(values[None] if values.ndim < self._min_rank else values.view(values.shape)))


class Image(TVTensor):
    """An image of shape (..., C, H, W)."""

    _min_rank = 3


class Mask(TVTensor):
    """Labels of shape (..., H, W). Only geometric transforms apply to it, with nearest-neighbor interpolation."""
