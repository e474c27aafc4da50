"""Operations on one decoded image: channels, size and transparency."""

import math
from typing import Any

import numpy as np
from PIL import Image

from lamina.data.samples import Array
from lamina.errors import DataError

DecodedImage = Image.Image | Array
"""An 8-bit Pillow image, which resizes without a copy, or a height x width x channels array of any depth."""
Size = tuple[int, int]
"""Height and width."""
Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Fractions of full intensity or opacity.
_NEARLY_FULL = 0.88
_MIN_FRINGE = 0.7  # Resizing blends a white shape's edge with the black under it, which leaves 0.75 on white.


def to_array(image: DecodedImage) -> Array:
    """Height x width x channels, without a copy if it is an array already."""
    return np.atleast_3d(np.asarray(image))


def to_pillow(image: DecodedImage) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


def get_image_size(image: DecodedImage) -> Size:
    return (image.height, image.width) if isinstance(image, Image.Image) else (len(image), image.shape[1])


def get_channel_count(image: DecodedImage) -> int:
    return len(image.getbands()) if isinstance(image, Image.Image) else image.shape[2]


def is_high_bit_depth(image: DecodedImage) -> bool:
    """Whether `image` has more than 8 bits per channel."""
    return isinstance(image, np.ndarray) and image.dtype != np.uint8


def convert_channels(image: DecodedImage, channels: int, name: str) -> DecodedImage:
    """Converts between gray and RGB. Other channels are never dropped or mixed."""
    channel_count = get_channel_count(image)
    if channel_count == channels:
        return image
    if {channel_count, channels} != {1, 3}:
        remedy = " If the fourth is opacity, pass Image.fromarray(pixels)." if channel_count == 4 else ""
        raise DataError(
            f"There are {channel_count} channels in {name}, where {channels} are needed. "
            f"Use images with the model's channels, or train on images like this one.{remedy}"
        )
    if isinstance(image, Image.Image) or not is_high_bit_depth(image):
        return to_pillow(image).convert("L" if channels == 1 else "RGB")
    if channels == 3:
        return image.repeat(3, axis=2)
    gray = (image * LUMA).sum(axis=2, keepdims=True)
    return np.asarray(gray if image.dtype.kind == "f" else np.rint(gray), image.dtype)


def resize_image(
    image: DecodedImage, size: Size, interpolation: str = "bilinear", box: Box | None = None
) -> DecodedImage:
    """Resamples `image`, or `box` within it, with antialiasing."""
    height, width = get_image_size(image)
    if size == (height, width) and box in (None, (0, 0, width, height)):
        return image
    method = Image.Resampling[interpolation.upper()]
    if isinstance(image, Image.Image) or (not is_high_bit_depth(image) and get_channel_count(image) in (1, 3)):
        return to_pillow(image).resize(size[::-1], method, box)
    planes = np.moveaxis(image if image.dtype == np.uint8 else image.astype(np.float32, copy=False), 2, 0)
    return np.stack([np.asarray(Image.fromarray(plane).resize(size[::-1], method, box)) for plane in planes], axis=2)


def cut_tile(pixels: Array, top: int, left: int, size: Size) -> Array:
    """Returns a region of HWC `pixels`. Past the bottom and the right, the edge pixels repeat."""
    tile = pixels[top : top + size[0], left : left + size[1]]
    if tile.shape[:2] == size:
        return tile
    return np.pad(tile, ((0, size[0] - len(tile)), (0, size[1] - tile.shape[1]), (0, 0)), "edge")


def compute_cover_size(source: Size, size: Size) -> Size:
    """Returns the smallest size that covers `size` with the aspect ratio of `source`, rounded down."""
    (height, width), (min_height, min_width) = source, size
    if min_height * width >= min_width * height:
        return min_height, min_height * width // height
    return min_width * height // width, min_width


def compute_center_crop_box(source: Size, size: Size, fraction: float = 1.0) -> Box:
    """Returns the box that remains after resizing `source` to cover `size / fraction`, and cropping to `size`."""
    (height, width), (min_height, min_width) = source, (int(side / fraction + 1e-6) for side in size)
    cover_height, cover_width = compute_cover_size(source, (min_height, min_width))
    top, left = round((cover_height - size[0]) / 2), round((cover_width - size[1]) / 2)
    return (
        left * width / cover_width,
        top * height / cover_height,
        (left + size[1]) * width / cover_width,
        (top + size[0]) * height / cover_height,
    )


def sample_crop_box(
    source: Size, area: tuple[float, float], ratio: tuple[float, float], random: np.random.Generator
) -> tuple[int, int, int, int]:
    """Samples a box with an area fraction and aspect ratio in these ranges. Falls back to the largest central one."""
    height, width = source
    for area_sample, ratio_sample, x_sample, y_sample in random.random((10, 4)).tolist():
        pixel_count = height * width * (area[0] + area_sample * (area[1] - area[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** ratio_sample
        box_width, box_height = round(math.sqrt(pixel_count * aspect)), round(math.sqrt(pixel_count / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            left, top = int(x_sample * (width - box_width + 1)), int(y_sample * (height - box_height + 1))
            break
    else:
        box_width, box_height = min(width, math.ceil(height * ratio[1])), min(height, math.ceil(width / ratio[0]))
        left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def to_size_tuple(size: Any) -> tuple[Any, ...]:
    """Converts one number to a square size."""
    sides = (size,) if np.ndim(size) == 0 else tuple(size)
    return sides * 2 if len(sides) == 1 else sides


def composite_image(image: Image.Image) -> Image.Image:
    """Composites an 8-bit image on white, or on black if white would hide all of its content."""
    layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    result = _paste_on_color("white", layer)
    # A thumbnail rules out nearly every image without a pass over its pixels.
    thumbnail = np.asarray(result.resize((16, 16), Image.Resampling.NEAREST))
    if thumbnail.min() >= _MIN_FRINGE * 255 and _is_white_shape(np.asarray(layer), np.asarray(result), 255):
        return _paste_on_color("black", layer)
    return result


def composite_array(pixels: Array, *, premultiplied: bool = False) -> Array:
    """Composites height x width x channels pixels whose last channel is alpha. Floats run from 0 to 1."""
    is_float = pixels.dtype.kind == "f"
    max_value = 1 if is_float else np.iinfo(pixels.dtype).max
    opacity = pixels[..., -1:] / np.float32(max_value)
    on_black = pixels[..., :-1] if premultiplied else pixels[..., :-1] * opacity
    on_white = np.minimum(on_black + max_value * (1 - opacity), np.inf if is_float else max_value)
    result = on_black if _is_white_shape(pixels, on_white, max_value) else on_white
    return np.asarray(result if is_float else np.rint(result), pixels.dtype)


def apply_color_key(pixels: Array, key: object) -> Array:
    """Composites the 16-bit color that a PNG declares transparent. It is masked, so that no window includes it."""
    is_transparent = (pixels == key).all(axis=2, keepdims=True)
    alpha = np.where(is_transparent, np.uint16(0), np.uint16(65535))
    result = composite_array(np.concatenate([pixels, alpha], axis=2))
    return np.ma.MaskedArray(result, is_transparent.repeat(pixels.shape[2], axis=2))


def _paste_on_color(color: str, layer: Image.Image) -> Image.Image:
    result = Image.new("RGB", layer.size, color)
    result.paste(layer, mask=layer)
    return result


def _is_white_shape(pixels: Array, on_white: Array, max_value: float) -> bool:
    if on_white.min() < _MIN_FRINGE * max_value:
        return False
    alpha = pixels[..., -1]
    is_solid = alpha >= _NEARLY_FULL * alpha.max()
    return bool(not is_solid.all() and on_white[is_solid].min() >= _NEARLY_FULL * max_value)
