"""Augmentations that sample from one list of ops: RandAugment (Cubuk et al., 2020) and TrivialAugment (2021)."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from lamina.data.image_ops import to_pillow
from lamina.errors import SettingsError, UnsupportedError
from lamina.transforms.base import ImageBatch, Random, Transform, to_image_batch
from lamina.transforms.color import get_intensities
from lamina.transforms.geometry import Fill, InterpolationMode, RandomAffine
from lamina.tv_tensors import Mask

_ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "color": ImageEnhance.Color,
    "contrast": ImageEnhance.Contrast,
    "sharpness": ImageEnhance.Sharpness,
}
_WARPS = ("shear-x", "shear-y", "translate-x", "translate-y", "rotate")
_OPS = ("none", *_WARPS, *_ENHANCERS, "posterize", "solarize", "autocontrast", "equalize")


class _Policy(Transform):
    is_random = True
    # The strengths at the maximum magnitude.
    _max_shear: float
    _max_degrees: float
    _max_enhancement: float
    _max_dropped_bits: int

    def __init__(self, num_magnitude_bins: int, interpolation: InterpolationMode, fill: Fill) -> None:
        if num_magnitude_bins < 2:
            raise SettingsError(f"num_magnitude_bins must be at least 2, not {num_magnitude_bins}.")
        self.num_magnitude_bins, self.interpolation, self.fill = num_magnitude_bins, interpolation, fill

    def specialize_for_input(self, image: Any) -> Transform | None:
        if isinstance(image, Mask):
            raise UnsupportedError(f"{type(self).__name__} does not support masks. Use RandomAffine and ColorJitter.")
        return super().specialize_for_input(image)

    def _sample_magnitudes(self, rng: Random) -> list[int]:
        """One magnitude for each op applied to an image."""
        raise NotImplementedError

    def _get_max_translation(self, side: int) -> float:
        raise NotImplementedError

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        if get_intensities(images, self).dtype != np.uint8 or images.pixels.shape[1] not in (1, 3):
            raise SettingsError(f"{type(self).__name__} takes 8-bit grayscale or RGB images. Put it before ToTensor.")
        results = []
        for pixels in images.pixels:
            image = ImageBatch(pixels[None], images.source_type)
            for magnitude in self._sample_magnitudes(rng):
                op, sign = _OPS[rng.integers(len(_OPS))], 1 if rng.integers(2) else -1
                amount = sign * magnitude / (self.num_magnitude_bins - 1)
                if op in _WARPS:
                    image = self._apply_warp(image, op, amount, rng)
                elif op != "none":
                    pillow_image = to_pillow(np.ascontiguousarray(image.pixels[0].transpose(1, 2, 0)))
                    image = image.with_pixels(to_image_batch(self._apply_color_op(pillow_image, op, amount)).pixels)
            results.append(image.pixels)
        return images.with_pixels(np.concatenate(results))

    def _apply_warp(self, image: ImageBatch, op: str, amount: float, rng: Random) -> ImageBatch:
        is_horizontal = op.endswith("x")
        options: dict[str, Any] = {"degrees": 0}
        distance = 0
        if op == "rotate":
            options["degrees"] = [amount * self._max_degrees] * 2
        elif op.startswith("shear"):
            angle = math.degrees(math.atan(amount * self._max_shear))
            options |= {"shear": [angle, angle, 0, 0] if is_horizontal else [0, 0, angle, angle], "center": (0, 0)}
        else:
            distance = int(amount * self._get_max_translation(image.pixels.shape[3 if is_horizontal else 2]))
        affine = RandomAffine(interpolation=self.interpolation, **options)
        affine.fill = self.fill  # The constructor would turn None into 0.
        return affine.apply_with_translations(image, np.array([[distance, 0] if is_horizontal else [0, distance]]), rng)

    def _apply_color_op(self, image: Image.Image, op: str, amount: float) -> Image.Image:
        if op in _ENHANCERS:
            return _ENHANCERS[op](image).enhance(1 + amount * self._max_enhancement)
        if op == "posterize":
            return ImageOps.posterize(image, 8 - round(abs(amount) * self._max_dropped_bits))
        if op == "solarize":
            return ImageOps.solarize(image, math.ceil(255 * (1 - abs(amount))))
        return ImageOps.autocontrast(image) if op == "autocontrast" else ImageOps.equalize(image)


class RandAugment(_Policy):
    """Applies `num_ops` random ops of one `magnitude` to each image."""

    _max_shear, _max_degrees, _max_enhancement, _max_dropped_bits = 0.3, 30, 0.9, 4

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationMode = InterpolationMode.NEAREST,
        fill: Fill = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)
        if not 0 <= magnitude < num_magnitude_bins:
            raise SettingsError(f"magnitude must be from 0 to {num_magnitude_bins - 1}, not {magnitude}.")
        self.num_ops, self.magnitude = num_ops, magnitude

    def _sample_magnitudes(self, rng: Random) -> list[int]:
        return [self.magnitude] * self.num_ops

    def _get_max_translation(self, side: int) -> float:
        return side * 150 / 331


class TrivialAugmentWide(_Policy):
    """Applies one random op to each image, with a random magnitude from a wide range."""

    _max_shear, _max_degrees, _max_enhancement, _max_dropped_bits = 0.99, 135, 0.99, 6

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationMode = InterpolationMode.NEAREST,
        fill: Fill = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _sample_magnitudes(self, rng: Random) -> list[int]:
        return [int(rng.integers(self.num_magnitude_bins))]

    def _get_max_translation(self, side: int) -> float:
        return 32
