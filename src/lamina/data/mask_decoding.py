"""Decodes a mask file to one integer key per pixel, without compositing, scaling or color conversion."""

import os
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

from lamina.data.decoding import apply_orientation, decode_image, make_read_error, read_orientation
from lamina.data.formats import open_image, raised_pixel_limit
from lamina.data.samples import Array
from lamina.data.tiff import is_exact_in_pillow, list_pages
from lamina.errors import DataError

type MaskSource = str | os.PathLike[str] | Array
type Color = tuple[int, int, int]

COLOR_FLAG = 1 << 24
"""A gray level or an index is its own key. The key of any other color is this flag plus 0xRRGGBB."""


class DecodedMask(NamedTuple):
    keys: Array
    """Height x width integers. For a palette image, its indices."""
    palette: Array | None = None
    """The key of each palette index's color."""
    is_lossy: bool = False
    has_orientation: bool = False
    """Whether the file has an EXIF orientation other than 1, which `keys` already includes."""


def pack_colors(colors: Array) -> Array:
    """Returns the keys of uint8 ... x RGB `colors`."""
    red, green, blue = np.moveaxis(colors, -1, 0)
    is_gray = (red == green) & (red == blue)
    if is_gray.all():
        return np.asarray(red)
    keys = red.astype(np.int32) << 8
    keys |= green
    keys <<= 8
    keys |= blue
    keys |= COLOR_FLAG
    np.copyto(keys, red, where=is_gray)
    return np.asarray(keys)


def unpack_color(key: int) -> Color:
    """The inverse of `pack_colors`, for one key."""
    return (key >> 16 & 255, key >> 8 & 255, key & 255) if key >= COLOR_FLAG else (key, key, key)


def format_key(key: int) -> str:
    return f"#{key - COLOR_FLAG:06x}" if key >= COLOR_FLAG else str(key)


def find_runs(keys: Array) -> tuple[Array, Array]:
    """Returns the run-length encoding of `keys` in row-major order, which is small for a mask."""
    flat = keys.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return flat[starts], np.diff(starts, append=len(flat))


def decode_mask(source: MaskSource) -> DecodedMask:
    """Raises DataError if the file is unreadable, or if its pixels are not class indices or colors."""
    try:
        if isinstance(source, np.ndarray):
            return DecodedMask(_convert_to_keys(source))
        with Path(source).open("rb") as stream, raised_pixel_limit:
            return _decode_stream(stream, source)
    except Exception as error:  # Pillow's plugins raise nearly every type on damaged bytes.
        if isinstance(error, DataError) and error.__cause__:
            raise
        raise make_read_error(source, error) from error


def _decode_stream(stream: IO[bytes], path: str | os.PathLike[str]) -> DecodedMask:
    try:
        image = open_image(stream)
    except SyntaxError:  # a TIFF sample format that only `decode_image` reads
        return DecodedMask(_convert_to_keys(np.asarray(decode_image(path))))
    is_wide_png = image.format == "PNG" and image.mode.startswith("RGB") and ";16" in str(image.tile[0].args)
    has_orientation = read_orientation(image) != 1
    is_tiff_array = isinstance(image, TiffImageFile) and (not is_exact_in_pillow(image) or len(list_pages(image)) > 1)
    if is_wide_png or is_tiff_array:
        return DecodedMask(_convert_to_keys(np.asarray(decode_image(path))), has_orientation=has_orientation)
    upright, palette = apply_orientation(image), None
    stream.seek(12)
    is_lossy = image.format in ("JPEG", "MPO", "AVIF", "HEIF") or (image.format == "WEBP" and stream.read(4) == b"VP8 ")
    if upright.mode == "P":
        palette = pack_colors(np.resize(np.array(upright.getpalette() or [0], np.uint8), (256, 3)))
    elif upright.mode in ("RGBA", "LA", "PA"):
        return DecodedMask(_convert_transparent(upright), None, is_lossy, has_orientation)
    elif upright.mode in ("CMYK", "YCbCr"):
        upright = upright.convert("RGB")
    return DecodedMask(_convert_to_keys(np.asarray(upright)), palette, is_lossy, has_orientation)


def _convert_transparent(image: Image.Image) -> Array:
    """Transparent pixels are 0. If the alpha channel alone holds the shape, it is the mask."""
    pixels = np.asarray(image.convert("RGBA"))
    keys, alpha = pack_colors(pixels[..., :3]), pixels[..., 3]
    is_visible = alpha > 0
    if alpha.min() < alpha.max() and (not keys[is_visible].any() or keys.min() == keys.max() == 255):
        return alpha
    return np.asarray(keys * is_visible)


def _convert_to_keys(pixels: Array) -> Array:
    if pixels.dtype == bool:
        pixels = np.where(pixels, np.uint8(255), np.uint8(0))
    if pixels.ndim == 3 and pixels.shape[2] == 3 and pixels.dtype == np.uint8:
        return pack_colors(pixels)
    if pixels.ndim == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., 0]
    if pixels.ndim != 2 or not pixels.size or pixels.dtype.kind not in "uif":
        raise DataError(f"it is {pixels.dtype} of shape {pixels.shape}. Save one class index or RGB color per pixel")
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return pixels
    if not (np.abs(pixels) < 2**16).all() or (pixels != np.rint(pixels)).any():
        raise DataError("its values are not all integers below 65,536. Save one class index per pixel")
    return pixels.astype(np.int32)
