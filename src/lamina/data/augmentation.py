"""Random augmentation: `Augmentation` samples parameters, which then transform images and masks alike."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lamina.data import batch_ops
from lamina.data.image_ops import Box, Size, get_image_size, resize_image, sample_crop_box, to_array
from lamina.data.samples import Array
from lamina.errors import SettingsError

_MAX_VALUES = {"shift": 1024, "crop": 1, "rotation": 180, "color": 1, "blur": 1, "cutout": 1, "mixup": 100}
_COLOR_OPS = (batch_ops.adjust_brightness, batch_ops.adjust_contrast, batch_ops.adjust_saturation)


@dataclass(frozen=True)
class Augmentation:
    """The strength of each augmentation; the default is none. `dataclasses.asdict` gives JSON."""

    shift: int = 0
    """The maximum translation, in pixels."""
    crop: float = 1.0
    """The minimum fraction of the area that a random resized crop keeps."""
    flip: bool = False
    vertical_flip: bool = False
    quarter_turns: bool = False
    """Images that are not square get half turns only."""
    rotation: float = 0.0
    """The maximum angle, in degrees."""
    color: float = 0.0
    """The maximum relative change of brightness, contrast and saturation."""
    blur: float = 0.0
    """The fraction of images that are blurred."""
    cutout: float = 0.0
    """The side of a blanked square, as a fraction of the image's side."""
    mixup: float = 0.0
    """The alpha of the beta distribution that blends pairs of images."""
    unflipped_labels: tuple[int, ...] = ()
    """The labels whose images `flip` leaves unchanged."""

    def __post_init__(self) -> None:
        for name, limit in _MAX_VALUES.items():
            kind, noun = (numbers.Integral, "an integer") if name == "shift" else (numbers.Real, "a number")
            if not isinstance(value := getattr(self, name), kind) or not 0 <= float(value) <= limit:
                raise SettingsError(f"The augmentation's {name} must be {noun} from 0 to {limit}, not {value!r}.")

    def sample_params(
        self,
        images: Array | Sequence[Array],
        labels: Array,
        size: Size,
        random: np.random.Generator,
        *,
        stretch: bool,
        flips: Array | None = None,
    ) -> AugmentationParams:
        """Samples parameters for HWC `images`, which must have the output `size` unless `crop` is below 1.

        Crops vary around the aspect ratio of `size`, or with `stretch` around that of each image. Seeded runs depend on
        the order in which this method consumes `random`. `flips` replaces the random choice of images to mirror.
        """
        params, count, (height, width) = AugmentationParams(size), len(images), size
        if self.crop < 1:
            for source in map(get_image_size, images):
                ratio = source[1] / source[0] if stretch else width / height
                params.boxes.append(sample_crop_box(source, (self.crop, 1), (ratio * 3 / 4, ratio * 4 / 3), random))
        if self.flip:
            params.flips[3] = random.random(count) < 0.5 if flips is None else flips.copy()
            if self.unflipped_labels:
                params.flips[3] &= ~np.isin(labels, self.unflipped_labels)
        if self.vertical_flip:
            params.flips[2] = random.random(count) < 0.5
        if self.quarter_turns:
            params.turns = random.integers(4, size=count) if height == width else 2 * random.integers(2, size=count)
        if self.shift:
            params.shifts = random.integers(-self.shift, self.shift + 1, (count, 2))
        if self.rotation:
            params.angles = random.uniform(-self.rotation, self.rotation, count)
        if self.color:
            params.color_factors = random.uniform(1 - self.color, 1 + self.color, (len(_COLOR_OPS), count))
        if self.blur and (is_blurred := random.random(count) < self.blur).any():
            params.blur = is_blurred, random.uniform(0.3, 0.8 + min(height, width, 1024) / 256)
        if side := round(self.cutout * min(size)):
            params.cutout = random.integers(size, size=(count, 2)).T - side // 2, side
        return params

    def sample_mixup_weights(self, count: int, random: np.random.Generator) -> Array:
        """Returns the weight of the other image in each blend: at most 0.5, so an image's own target dominates."""
        weights = random.beta(self.mixup, self.mixup, count).astype(np.float32)
        return np.asarray(np.minimum(weights, 1 - weights))


@dataclass
class AugmentationParams:
    """The sampled parameters of one batch, in the order of application. Arrays have one entry per image."""

    size: Size
    boxes: list[Box] = field(default_factory=list)
    flips: dict[int, Array] = field(default_factory=dict)
    """For an NCHW axis, a mask of the images that are reversed along it."""
    turns: Array | None = None
    shifts: Array | None = None
    angles: Array | None = None
    color_factors: Array | None = None
    blur: tuple[Array, float] | None = None
    """A mask of the blurred images, and sigma."""
    cutout: tuple[Array, int] | None = None
    """The top and left edges of the squares, and their side."""

    def transform_images(self, images: Array | Sequence[Array], max_value: float) -> Array:
        """Returns HWC `images`, with values from 0 to `max_value`, as an augmented NCHW batch. May overwrite them."""
        batch = self._apply_geometry(images, "bilinear")
        if self.color_factors is not None:
            for adjust, factors in zip(_COLOR_OPS, self.color_factors, strict=True):
                batch = adjust(batch, factors, max_value)
        if self.blur:
            (is_blurred, sigma), batch = self.blur, batch.astype(np.float32, copy=False)
            batch[is_blurred] = batch_ops.apply_gaussian_blur(batch[is_blurred], sigma)
        return batch

    def transform_masks(self, masks: Array | Sequence[Array]) -> Array:
        """Returns HW `masks` as an NHW batch with the geometry of `transform_images`. Values are never blended."""
        batch = self._apply_geometry([mask[..., None] for mask in masks], "nearest")
        return batch[:, 0].astype(masks[0].dtype, copy=False)

    def apply_cutout(self, inputs: Array) -> None:
        """Sets a square of each normalized image to 0, the mean color, in place."""
        if self.cutout:
            (tops, lefts), side = self.cutout
            batch_ops.erase_rectangles(inputs, tops, lefts, side, side, 0.0)

    def _apply_geometry(self, images: Array | Sequence[Array], interpolation: str) -> Array:
        if self.boxes:
            pairs = zip(images, self.boxes, strict=True)
            images = [to_array(resize_image(image, self.size, interpolation, box)) for image, box in pairs]
        batch = np.ascontiguousarray(np.asarray(images).transpose(0, 3, 1, 2))
        for axis, is_flipped in self.flips.items():
            batch = batch_ops.flip_images(batch, is_flipped, axis)
        if self.turns is not None:
            for turn in set(self.turns.tolist()) - {0}:
                batch[self.turns == turn] = np.rot90(batch[self.turns == turn], turn, axes=(2, 3))
        if self.shifts is not None:
            batch = batch_ops.shift_images(batch, self.shifts)
        if self.angles is not None:
            matrices = batch_ops.make_rotation_matrices(self.angles)
            batch = batch_ops.warp_affine(batch, matrices, bilinear=interpolation == "bilinear")
        return batch


def apply_mixup(images: Array, targets: Array, weights: Array) -> Array:
    """Blends each image with the previous one, in place, and returns the dense `targets` blended likewise."""
    difference = np.roll(images, 1, axis=0)
    difference -= images
    difference *= weights[:, None, None, None]
    images += difference
    return np.asarray((targets.T * (1 - weights) + np.roll(targets, 1, axis=0).T * weights).T, np.float32)
