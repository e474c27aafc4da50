"""Conversion between Pillow images and tensors, and between dtypes and scales."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lamina import tv_tensors
from lamina.core import Tensor, no_grad
from lamina.data.samples import Array
from lamina.errors import DataError, SettingsError, ShapeError, UnsupportedError
from lamina.transforms.base import TENSOR, ImageBatch, Random, Transform
from lamina.transforms.samples import get_option_for_type
from lamina.utils.numpy_interop import view_as_numpy


class ToTensor(Transform):
    """A Pillow image or an H x W x C array as a C x H x W tensor. Bytes become float32 from 0 to 1."""

    extra_input_types = (np.ndarray,)

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        if images.source_type == TENSOR:
            raise DataError("ToTensor takes a Pillow image or an array, and this is a tensor already. Leave it out.")
        if images.pixels.dtype != np.uint8:
            return ImageBatch(images.pixels, TENSOR)
        pixels = images.pixels.astype(np.float32, order="C")
        pixels /= 255
        return ImageBatch(pixels, TENSOR)


class PILToTensor(Transform):
    """An image as a C x H x W tensor with the same values."""

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        return ImageBatch(images.pixels, TENSOR)


class ToImage(PILToTensor):
    """As `PILToTensor`. In a sample, each result is a `tv_tensors.Image`, so that later transforms recognize it."""

    extra_input_types = (np.ndarray,)

    def wrap_result(self, result: Any, image: Any) -> Any:
        return tv_tensors.Image(result)


class ToPILImage(Transform):
    """A C x H x W tensor or an H x W x C array as a Pillow image. Floats from 0 to 1 become bytes."""

    def __init__(self, mode: str | None = None) -> None:
        self.mode = mode

    def forward(self, *inputs: Any) -> Any:
        with no_grad():
            return super().forward(*inputs)

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        pixels = images.pixels
        modes = {1: ("L", "F", "I", "I;16"), 2: ("LA",), 3: ("RGB", "HSV", "YCbCr"), 4: ("RGBA", "CMYK")}
        allowed = modes.get(pixels.shape[1], ())
        if not allowed or (self.mode and self.mode not in allowed):
            raise ShapeError(
                f"A Pillow image of mode {self.mode or 'L, LA, RGB or RGBA'} cannot have {pixels.shape[1]} channels."
            )
        if self.mode == "F":
            pixels = pixels.astype(np.float32)
        elif pixels.dtype.kind == "f":
            pixels = (pixels.clip(0, 1) * 255).astype(np.uint8)
        return ImageBatch(pixels, self.mode or allowed[0])


class ToDtype(Transform):
    """Converts the dtype. `scale` maps between the value ranges: 0 to 1 for floats, 0 to the maximum for integers.

    `dtype` applies to images, or is a dictionary such as `{Image: float32, Mask: int64, "others": None}`.
    """

    def __init__(self, dtype: Any, scale: bool = False) -> None:
        self.dtype: Any = dtype if isinstance(dtype, dict) else np.dtype(dtype)
        self.scale = scale

    def specialize_for_input(self, image: Any) -> Transform | None:
        if not isinstance(self.dtype, dict):
            return super().specialize_for_input(image)
        if (dtype := get_option_for_type(self.dtype, image, ...)) is ...:
            raise SettingsError(f"ToDtype has no dtype for {type(image).__name__}. Add it, or 'others': None.")
        return None if dtype is None else ToDtype(dtype, self.scale and not isinstance(image, tv_tensors.Mask))

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        source = images.pixels
        if not self.scale or source.dtype == self.dtype:
            return ImageBatch(source.astype(self.dtype), images.source_type)
        if self.dtype.kind == "f":
            return ImageBatch(np.divide(source, images.max_value, dtype=self.dtype), images.source_type)
        if self.dtype.itemsize > 2:
            raise UnsupportedError(f"Images cannot be scaled to {self.dtype}. Use a float type, uint8 or int16.")
        levels = np.iinfo(self.dtype).max + 1
        factor = levels - 1e-3 if source.dtype.kind == "f" else levels / (images.max_value + 1)
        return ImageBatch((source * factor).astype(self.dtype), images.source_type)


class ConvertImageDtype(ToDtype):
    """Converts the dtype, and scales the values to its range."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype, scale=True)


class Normalize(Transform):
    """Subtracts `mean` from each channel of a float tensor and divides by `std`."""

    def __init__(self, mean: Sequence[float] | float, std: Sequence[float] | float, inplace: bool = False) -> None:
        self.mean, self.std, self.inplace = mean, std, inplace
        if not np.all(view_as_numpy(std)):
            raise SettingsError(f"Normalize cannot divide by {std}. Give a std above 0.")

    def _get_mean_and_std(self, channels: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        mean, std = (view_as_numpy(statistic).astype(dtype).reshape(-1, 1, 1) for statistic in (self.mean, self.std))
        if not {len(mean), len(std)} <= {1, channels}:
            raise ShapeError(
                f"Normalize has {len(mean)} means and {len(std)} deviations, but the image has {channels} channels. "
                "Give one of each, or one for each channel."
            )
        return mean, std

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        if images.source_type != TENSOR or images.pixels.dtype.kind != "f":
            raise DataError("Normalize takes a float tensor. Put transforms.ToTensor() before it.")
        mean, std = self._get_mean_and_std(images.pixels.shape[1], images.pixels.dtype)
        pixels = images.pixels - mean
        pixels /= std
        return ImageBatch(pixels, TENSOR)

    def apply_with_gradient(self, image: Tensor) -> Tensor:
        mean, std = self._get_mean_and_std(image.shape[-3], np.dtype(image.dtype))
        return (image - image.new_tensor(mean)) / image.new_tensor(std)
