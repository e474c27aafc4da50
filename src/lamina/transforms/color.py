"""Transforms of pixel values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from lamina.data import batch_ops
from lamina.data.image_ops import to_size_tuple
from lamina.data.samples import Array
from lamina.errors import SettingsError, ShapeError
from lamina.transforms.base import INTENSITY_TYPES, ImageBatch, Random, RandomTransform, Transform, as_range

Amount = float | Sequence[float]


def get_intensities(images: ImageBatch, transform: object) -> Array:
    """The pixels. Raises unless they are intensities, which can be blended and scaled."""
    if images.source_type not in INTENSITY_TYPES:
        raise ShapeError(
            f"{type(transform).__name__} does not support mode {images.source_type}. Use image.convert('RGB') first."
        )
    return images.pixels


def _get_gray_or_rgb(images: ImageBatch, transform: object) -> Array:
    if get_intensities(images, transform).shape[1] not in (1, 3):
        raise ShapeError(
            f"{type(transform).__name__} takes grayscale or RGB images, not {images.pixels.shape[1]} channels. "
            "Put the channels before the height and width, and remove any other channels."
        )
    return images.pixels


def _to_grayscale(images: ImageBatch, transform: object, channel_count: int) -> ImageBatch:
    return images.with_pixels(batch_ops.to_grayscale(_get_gray_or_rgb(images, transform)).repeat(channel_count, axis=1))


def _resolve_factor_range(amount: Amount, name: str) -> tuple[float, float]:
    low, high = as_range(amount, name, 1)
    if low < 0 and np.ndim(amount):
        raise SettingsError(f"A {name} factor cannot be below 0, as in {amount!r}.")
    return max(low, 0), high


def _shift_pillow_hue(pixels: Array, hue_shifts: Array) -> Array:
    """Goes through Pillow's 8-bit HSV, whose rounding is part of torchvision's result for Pillow images."""
    count, _, height, width = pixels.shape
    rows = np.rint(pixels.transpose(0, 2, 3, 1)).astype(np.uint8).reshape(count * height, width, 3)
    hsv = np.array(Image.fromarray(rows).convert("HSV")).reshape(count, height, width, 3)
    hsv[..., 0] += (hue_shifts * 255).astype(np.int32).astype(np.uint8)[:, None, None]
    result = Image.frombytes("HSV", (width, count * height), hsv.tobytes()).convert("RGB")
    return np.asarray(result).reshape(count, height, width, 3).transpose(0, 3, 1, 2)


class ColorJitter(Transform):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order."""

    is_random = True

    def __init__(self, brightness: Amount = 0, contrast: Amount = 0, saturation: Amount = 0, hue: Amount = 0) -> None:
        self.brightness = _resolve_factor_range(brightness, "brightness")
        self.contrast = _resolve_factor_range(contrast, "contrast")
        self.saturation = _resolve_factor_range(saturation, "saturation")
        self.hue = as_range(hue, "hue")
        if max(map(abs, self.hue)) > 0.5:
            raise SettingsError(f"ColorJitter's hue must lie within 0.5 of 0, not {hue}.")

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        ranges = {
            batch_ops.adjust_brightness: self.brightness,
            batch_ops.adjust_contrast: self.contrast,
            batch_ops.adjust_saturation: self.saturation,
        }
        ops: list[tuple[Any, float, float]] = [(op, *bounds) for op, bounds in ranges.items() if bounds != (1, 1)]
        if self.hue != (0, 0):
            shift_hue = _shift_pillow_hue if images.source_type == "RGB" else batch_ops.adjust_hue
            ops.append((lambda pixels, hue_shifts, max_value: shift_hue(pixels, hue_shifts), *self.hue))
        pixels = _get_gray_or_rgb(images, self).astype(np.float32, order="C")
        for op_indices in rng.random((len(ops), len(pixels))).argsort(axis=0):
            for index in np.unique(op_indices):
                (op, low, high), mask = ops[index], op_indices == index
                pixels[mask] = op(pixels[mask], rng.uniform(low, high, mask.sum()), images.max_value)
        return images.with_pixels(pixels)


class Grayscale(Transform):
    """The image's luma, in one channel or three."""

    def __init__(self, num_output_channels: int = 1) -> None:
        if num_output_channels not in (1, 3):
            raise SettingsError(f"Grayscale needs num_output_channels of 1 or 3, not {num_output_channels}.")
        self.num_output_channels = num_output_channels

    def apply_to_pillow(self, image: Image.Image, rng: Random) -> Image.Image:
        return image.convert("L").convert("L" if self.num_output_channels == 1 else "RGB")

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        gray = _to_grayscale(images, self, self.num_output_channels)
        mode = "L" if self.num_output_channels == 1 else "RGB"
        return gray._replace(source_type=mode) if images.source_type in ("L", "RGB") else gray


class RandomGrayscale(RandomTransform):
    """Converts to grayscale with probability `p`, and keeps the channel count."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def apply_to_selected(self, images: ImageBatch, rng: Random) -> ImageBatch:
        return _to_grayscale(images, self, images.pixels.shape[1])


class RandomInvert(RandomTransform):
    """Inverts the image with probability `p`."""

    def apply_to_selected(self, images: ImageBatch, rng: Random) -> ImageBatch:
        return images.with_pixels(images.max_value - get_intensities(images, self))


class GaussianBlur(Transform):
    """Blurs with a kernel of this width and height, and a random `sigma`."""

    is_random = True

    def __init__(self, kernel_size: int | Sequence[int], sigma: Amount = (0.1, 2.0)) -> None:
        self.kernel_size, self.sigma = to_size_tuple(kernel_size), as_range(np.resize(sigma, 2).tolist(), "sigma")

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        pixels = images.pixels if images.source_type == "RGBA" else get_intensities(images, self)
        size = self.kernel_size[::-1]
        blurred = [batch_ops.apply_gaussian_blur(image, rng.uniform(*self.sigma), size) for image in pixels]
        return images.with_pixels(np.array(blurred))


class RandomErasing(RandomTransform):
    """With probability `p`, fills a random rectangle with `value`, or with noise if it is "random"."""

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Amount | str = 0,
        inplace: bool = False,
    ) -> None:
        super().__init__(p)
        if isinstance(value, str) and value != "random":
            raise SettingsError(f"RandomErasing's value is a number, one for each channel, or 'random', not {value!r}.")
        self.scale, self.ratio, self.value = as_range(scale, "scale"), as_range(ratio, "ratio"), value
        self.inplace = inplace

    def apply_to_selected(self, images: ImageBatch, rng: Random) -> ImageBatch:
        pixels, count, (height, width) = images.pixels.copy(), len(images.pixels), images.pixels.shape[2:]
        areas = height * width * rng.uniform(*self.scale, (10, count))
        ratios = np.exp(rng.uniform(np.log(self.ratio[0]), np.log(self.ratio[1]), (10, count)))
        sides = np.rint(np.sqrt([areas * ratios, areas / ratios])).astype(int)
        fits = (sides[0] < height) & (sides[1] < width)
        heights, widths = (sides * fits)[:, fits.argmax(axis=0), np.arange(count)]  # The first attempt that fits.
        is_noise = isinstance(self.value, str)
        value = rng.standard_normal(pixels.shape, np.float32) if is_noise else np.reshape(self.value, (-1, 1, 1))
        tops, lefts = rng.integers(height - heights + 1), rng.integers(width - widths + 1)
        batch_ops.erase_rectangles(pixels, tops, lefts, heights, widths, value)
        return images.with_pixels(pixels)
