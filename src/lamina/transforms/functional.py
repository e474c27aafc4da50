"""The deterministic transforms, as functions."""

from collections.abc import Sequence
from typing import Any

from lamina.transforms import color, conversion, geometry
from lamina.transforms.base import Transform, to_image_batch
from lamina.transforms.geometry import Fill, InterpolationMode


def to_tensor(pic: Any) -> Any:
    """An image as a tensor from 0 to 1, as `ToTensor` gives it."""
    return conversion.ToTensor()(pic)


def pil_to_tensor(pic: Any) -> Any:
    """An image as a tensor with the same values."""
    return conversion.PILToTensor()(pic)


def to_pil_image(pic: Any, mode: str | None = None) -> Any:
    """A tensor or an array as a Pillow image."""
    return conversion.ToPILImage(mode)(pic)


def normalize(tensor: Any, mean: Sequence[float], std: Sequence[float], inplace: bool = False) -> Any:
    """Subtracts `mean` from each channel and divides by `std`."""
    return conversion.Normalize(mean, std, inplace)(tensor)


def resize(
    img: Any,
    size: int | Sequence[int],
    interpolation: InterpolationMode = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Any:
    """Resizes to a height and width, or with one number, to that shorter side."""
    return geometry.Resize(size, interpolation, max_size, antialias)(img)


def pad(img: Any, padding: int | Sequence[int], fill: Fill = 0, padding_mode: str = "constant") -> Any:
    """Adds a border, as `Pad` does."""
    return geometry.Pad(padding, fill, padding_mode)(img)


def crop(img: Any, top: int, left: int, height: int, width: int) -> Any:
    """A rectangle of the image. Pixels outside the image are black."""
    old_height, old_width = to_image_batch(img).pixels.shape[2:]
    return pad(img, (-left, -top, left + width - old_width, top + height - old_height))


def center_crop(img: Any, output_size: int | Sequence[int]) -> Any:
    """Crops the center of the image."""
    return geometry.CenterCrop(output_size)(img)


def hflip(img: Any) -> Any:
    """Mirrors left and right."""
    return _mark_deterministic(geometry.RandomHorizontalFlip(1))(img)


def vflip(img: Any) -> Any:
    """Mirrors top and bottom."""
    return _mark_deterministic(geometry.RandomVerticalFlip(1))(img)


def rotate(
    img: Any,
    angle: float,
    interpolation: InterpolationMode = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Fill = None,
) -> Any:
    """Rotates the image counterclockwise by `angle` degrees."""
    rotation = geometry.RandomRotation((angle, angle), interpolation, expand, center)
    rotation.fill = fill  # The class takes None as 0. Here None blends a tensor's edge once, not twice.
    return _mark_deterministic(rotation)(img)


def adjust_brightness(img: Any, brightness_factor: float) -> Any:
    """A factor of 0 gives black, and 1 the original image."""
    return _mark_deterministic(color.ColorJitter(brightness=[brightness_factor] * 2))(img)


def adjust_contrast(img: Any, contrast_factor: float) -> Any:
    """A factor of 0 gives uniform gray, and 1 the original image."""
    return _mark_deterministic(color.ColorJitter(contrast=[contrast_factor] * 2))(img)


def adjust_saturation(img: Any, saturation_factor: float) -> Any:
    """A factor of 0 gives grayscale, and 1 the original image."""
    return _mark_deterministic(color.ColorJitter(saturation=[saturation_factor] * 2))(img)


def adjust_hue(img: Any, hue_factor: float) -> Any:
    """Shifts the hue by this fraction of the hue circle, from -0.5 to 0.5."""
    return _mark_deterministic(color.ColorJitter(hue=[hue_factor] * 2))(img)


def rgb_to_grayscale(img: Any, num_output_channels: int = 1) -> Any:
    """The image's luma, in one channel or three."""
    return color.Grayscale(num_output_channels)(img)


def _mark_deterministic(transform: Transform) -> Transform:
    """A random transform with only one outcome does not advance the global random state."""
    transform.is_random = False
    return transform
