"""Geometric transforms."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from lamina.data import batch_ops
from lamina.data.image_ops import (
    Size,
    compute_cover_size,
    get_image_size,
    resize_image,
    sample_crop_box,
    to_array,
    to_size_tuple,
)
from lamina.data.samples import Array
from lamina.errors import SettingsError, ShapeError, UnsupportedError
from lamina.transforms.base import TENSOR, ImageBatch, Random, RandomTransform, Transform, as_range
from lamina.transforms.warping import warp_images

Fill = float | Sequence[float] | None
_IntBox = tuple[int, int, int, int]


class InterpolationMode(enum.Enum):
    """The interpolation filter for resampling."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


def _resolve_interpolation(interpolation: InterpolationMode | int) -> InterpolationMode:
    """Also accepts Pillow's integer constants."""
    if isinstance(interpolation, int):
        return InterpolationMode[Image.Resampling(interpolation).name]
    return InterpolationMode(interpolation)


class _Resampling(Transform):
    """Crops a box from each image and resizes it."""

    is_geometric = True

    def __init__(self, interpolation: InterpolationMode | int, antialias: bool | None) -> None:
        self.interpolation, self.antialias = _resolve_interpolation(interpolation), antialias

    def select_box_and_size(self, source: Size, rng: Random) -> tuple[_IntBox, Size]:
        raise NotImplementedError

    @property
    def _method(self) -> str:
        return str(self.interpolation.value).removesuffix("-exact")

    def apply_to_pillow(self, image: Image.Image, rng: Random) -> Image.Image:
        box, size = self.select_box_and_size(get_image_size(image), rng)
        result = resize_image(image if box == (0, 0, *image.size) else image.crop(box), size, self._method)
        assert isinstance(result, Image.Image)
        return result

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        results = []
        for pixels in images.pixels:
            (left, top, right, bottom), size = self.select_box_and_size(pixels.shape[1:], rng)
            if not self.is_random and size == pixels.shape[1:]:
                return images
            results.append(self._resize_pixels(pixels[:, top:bottom, left:right], size, images.source_type))
        return images.with_pixels(np.array(results))

    def _resize_pixels(self, pixels: Array, size: Size, source_type: str) -> Array:
        if source_type == TENSOR and self._method == "nearest":  # Unlike Pillow, this rounds down unless it is exact.
            offset = int(self.interpolation is InterpolationMode.NEAREST_EXACT)
            sides = zip(size, pixels.shape[1:], strict=True)
            rows, columns = ((2 * np.arange(new) + offset) * old // (2 * new) for new, old in sides)
            return pixels[:, rows[:, None], columns]
        is_downscaling = size[0] < pixels.shape[1] or size[1] < pixels.shape[2]
        if source_type == TENSOR and not self.antialias and (is_downscaling or self._method == "bicubic"):
            raise UnsupportedError("Tensors are always resized with antialiasing. Pass antialias=True.")
        return to_array(resize_image(pixels.transpose(1, 2, 0), size, self._method)).transpose(2, 0, 1)


class Resize(_Resampling):
    """Resizes to a height and width, or with one number, to that shorter side. `max_size` limits the longer side."""

    def __init__(
        self,
        size: int | Sequence[int],
        interpolation: InterpolationMode | int = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.size, self.max_size = size, max_size
        if max_size is not None and (np.size(size) > 1 or max_size <= _validate_size(size)[0]):
            raise SettingsError("Resize's max_size needs a single number for size, and must be larger than it.")

    def select_box_and_size(self, source: Size, rng: Random) -> tuple[_IntBox, Size]:
        size = _validate_size(self.size)
        if np.size(self.size) == 1:
            size = compute_cover_size(source, size)
            if self.max_size is not None and max(size) > self.max_size:
                size = size[0] * self.max_size // max(size), size[1] * self.max_size // max(size)
        return (0, 0, source[1], source[0]), size


class RandomResizedCrop(_Resampling):
    """A random box with an area fraction in `scale` and an aspect ratio in `ratio`, resized to `size`."""

    is_random = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: InterpolationMode | int = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.size, self.scale, self.ratio = _validate_size(size), as_range(scale, "scale"), as_range(ratio, "ratio")

    def select_box_and_size(self, source: Size, rng: Random) -> tuple[_IntBox, Size]:
        return sample_crop_box(source, self.scale, self.ratio, rng), self.size


def _pad_pixels(pixels: Array, borders: Sequence[int], fill: Fill = 0, mode: str = "constant") -> Array:
    """`borders` is (left, top, right, bottom). A negative border crops."""
    count, channels, height, width = pixels.shape
    size = height + borders[1] + borders[3], width + borders[0] + borders[2]
    left, top, right, bottom = (max(0, -border) for border in borders)
    cropped = pixels[..., top : max(0, height - bottom), left : max(0, width - right)]
    if min(size) < 1 or (mode != "constant" and not cropped.size):
        raise ShapeError(f"Borders of {list(borders)} leave nothing of a {height}x{width} image. Crop less.")
    if cropped.shape[2:] == size:
        return cropped
    left, top, right, bottom = (max(0, border) for border in borders)
    if mode != "constant":
        widths = (0, 0), (0, 0), (top, bottom), (left, right)
        return np.asarray(np.pad(cropped, widths, mode))  # type: ignore[call-overload]
    result = np.empty((count, channels, *size), pixels.dtype)
    result[...] = np.ravel(0 if fill is None else fill)[:, None, None]
    result[..., top : top + cropped.shape[2], left : left + cropped.shape[3]] = cropped
    return result


class Pad(Transform):
    """Adds a border: one width, two (sides, then top and bottom) or four (left, top, right, bottom)."""

    is_geometric = True

    def __init__(self, padding: int | Sequence[int], fill: Fill = 0, padding_mode: str = "constant") -> None:
        if np.size(padding) not in (1, 2, 4) or padding_mode not in ("constant", "edge", "reflect", "symmetric"):
            raise SettingsError("Padding takes 1, 2 or 4 widths, and a mode of constant, edge, reflect or symmetric.")
        self.padding, self.fill, self.padding_mode = padding, fill, padding_mode

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        borders = (np.ravel(self.padding).tolist() * 4)[:4]
        return images.with_pixels(_pad_pixels(images.pixels, borders, self.fill, self.padding_mode))


class CenterCrop(Transform):
    """Crops the center of the image. A smaller image is padded with black."""

    is_geometric = True

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = _validate_size(size)

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        extra_height, extra_width = (new - old for new, old in zip(self.size, images.pixels.shape[2:], strict=True))
        top, left = (extra // 2 if extra > 0 else round(extra / 2) for extra in (extra_height, extra_width))
        return images.with_pixels(_pad_pixels(images.pixels, (left, top, extra_width - left, extra_height - top)))


class RandomCrop(Pad):
    """Crops the padded image at a random position."""

    is_random = True

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__(padding or 0, fill, padding_mode)
        self.size, self.pad_if_needed = _validate_size(size), pad_if_needed

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        pixels = super().apply_to_batch(images, rng).pixels
        shortfall = np.subtract(self.size, pixels.shape[2:]).clip(0)
        if shortfall.any():
            if not self.pad_if_needed:
                raise ShapeError(
                    f"Cannot crop {self.size} from {pixels.shape[2:]}. Resize first, or pass pad_if_needed=True."
                )
            pixels = _pad_pixels(pixels, shortfall[::-1].tolist() * 2, self.fill, self.padding_mode)
        tops, lefts = rng.integers(np.subtract(pixels.shape[2:], self.size) + 1, size=(len(pixels), 2)).T
        return images.with_pixels(batch_ops.crop_images(pixels, tops, lefts, self.size))


class RandomHorizontalFlip(RandomTransform):
    """Mirrors left and right with probability `p`."""

    is_geometric = True

    def apply_to_selected(self, images: ImageBatch, rng: Random) -> ImageBatch:
        return images.with_pixels(images.pixels[..., ::-1])


class RandomVerticalFlip(RandomTransform):
    """Mirrors top and bottom with probability `p`."""

    is_geometric = True

    def apply_to_selected(self, images: ImageBatch, rng: Random) -> ImageBatch:
        return images.with_pixels(images.pixels[..., ::-1, :])


class RandomAffine(Transform):
    """Shears, scales, rotates clockwise and translates about `center`, each by a random amount in its range."""

    is_random = is_geometric = True

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: InterpolationMode | int = InterpolationMode.NEAREST,
        fill: Fill = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees, self.translate = as_range(degrees, "degrees"), translate or (0, 0)
        self.scale = as_range(scale or (1, 1), "scale")
        shears: Any = shear or 0
        shear_x, shear_y = (shears[:2], shears[2:]) if np.size(shears) == 4 else (shears, 0)
        self.shear = (*as_range(shear_x, "shear"), *as_range(shear_y, "shear"))
        self.interpolation, self.center = _resolve_interpolation(interpolation), center
        self.fill: Fill = 0 if fill is None else fill
        if self.interpolation.value not in ("nearest", "bilinear"):
            raise UnsupportedError(f"{type(self).__name__} interpolates by NEAREST or BILINEAR only.")
        if self.scale[0] <= 0 or len(self.translate) != 2 or not 0 <= min(self.translate) <= max(self.translate) <= 1:
            raise SettingsError("scale must be above 0, and translate two fractions of the image from 0 to 1.")

    def _sample_angles(self, count: int, rng: Random) -> Array:
        return rng.uniform(*self.degrees, count)

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        count, (height, width) = len(images.pixels), images.pixels.shape[2:]
        translations = np.rint(rng.uniform(-1, 1, (count, 2)) * self.translate * (width, height))
        return self.apply_with_translations(images, translations, rng)

    def apply_with_translations(self, images: ImageBatch, translations: Array, rng: Random) -> ImageBatch:
        """`apply_to_batch`, with each image's (x, y) translation in pixels."""
        count, (height, width) = len(images.pixels), images.pixels.shape[2:]
        linear = batch_ops.make_rotation_matrices(-self._sample_angles(count, rng))[..., :2]
        linear /= rng.uniform(*self.scale, (count, 1, 1))
        shear_x, shear_y = np.radians(rng.uniform(self.shear[::2], self.shear[1::2], (count, 2))).T[..., None]
        linear[:, 1] += np.tan(shear_y) * linear[:, 0]
        linear[:, 0] += np.tan(shear_x) * linear[:, 1]
        center = np.zeros(2) if self.center is None else np.subtract(self.center, (width / 2, height / 2))
        offsets = center[:, None] - linear @ (center + translations)[..., None]
        matrices = np.concatenate([linear, offsets], axis=2)
        fill = None if self.fill is None else np.ravel(self.fill)
        return warp_images(images, matrices, bilinear=self.interpolation is InterpolationMode.BILINEAR, fill=fill)


class RandomRotation(RandomAffine):
    """Rotates the image counterclockwise by a random angle."""

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: InterpolationMode | int = InterpolationMode.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Fill = 0,
    ) -> None:
        if expand:
            raise UnsupportedError("RandomRotation cannot expand the image. Put transforms.Pad before it.")
        super().__init__(degrees, interpolation=interpolation, fill=fill, center=center)

    def _sample_angles(self, count: int, rng: Random) -> Array:
        return -super()._sample_angles(count, rng)


def _validate_size(size: Any) -> Size:
    sides = to_size_tuple(size)
    if len(sides) != 2 or min(sides) < 1:
        raise SettingsError(f"A size is one or two numbers above 0, not {size!r}.")
    return int(sides[0]), int(sides[1])
