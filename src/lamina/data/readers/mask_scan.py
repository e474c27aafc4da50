"""Reads a mask once, for the values that it holds and for how it lies on its image."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lamina.data.decoding import decode_image, describe_source, orient_array, read_orientation
from lamina.data.formats import open_image, raised_pixel_limit
from lamina.data.image_ops import Size, get_image_size, to_array
from lamina.data.mask_decoding import COLOR_FLAG, MaskSource, decode_mask, find_runs
from lamina.data.masks import threshold_keys
from lamina.data.samples import Array, ImageLike
from lamina.errors import DataError

_MAX_KEY_COUNT = 1024
# In a blurred binary mask, gray pixels lie only along edges, and codec noise stays below this amplitude.
_NOISE_AMPLITUDE, _MAX_GRAY_AREA_FRACTION, _EROSION_COUNT = 48, 2e-4, 2
_MIN_EDGE_CONTRAST_RATIO = 1.3


class MaskScan(NamedTuple):
    """The histograms map keys to pixel counts."""

    source: MaskSource
    size: Size
    orientation: int
    content_hash: bytes
    histograms: dict[str, dict[int, int]]
    """For each `MaskEncoding.mode`. Beyond `_MAX_KEY_COUNT` keys, only the most frequent are kept."""
    palette: dict[int, int] | None
    """The color key of each index that is used."""
    is_lossy: bool
    is_nearly_binary: bool


def scan_mask(image: ImageLike, source: MaskSource) -> MaskScan:
    """Raises DataError if the mask is unreadable or does not fit `image`."""
    decoded = decode_mask(source)
    orientation = _find_orientation(image, source, decoded.keys, decoded.has_orientation)
    values, lengths = find_runs(decoded.keys)
    colors = values if decoded.palette is None else decoded.palette[values]
    keys = {"index": values, "color": colors, "threshold": threshold_keys(colors)}
    histograms = {mode: _count_keys(mode_keys, lengths) for mode, mode_keys in keys.items()}
    palette = None if decoded.palette is None else {key: int(decoded.palette[key]) for key in histograms["index"]}
    content_hash = hashlib.sha256(colors.astype("<i4").tobytes() + lengths.astype("<i8").tobytes()).digest()
    height, width = orient_array(decoded.keys, orientation).shape
    is_nearly_binary = _is_nearly_binary(colors, lengths, decoded.keys.shape)
    return MaskScan(
        source, (height, width), orientation, content_hash, histograms, palette, decoded.is_lossy, is_nearly_binary
    )


def _count_keys(keys: Array, lengths: Array) -> dict[int, int]:
    distinct, inverse = np.unique(keys, return_inverse=True)
    counts = np.bincount(inverse, lengths).astype(np.int64)
    kept = np.sort(np.argsort(-counts)[:_MAX_KEY_COUNT])
    return dict(zip(distinct[kept].tolist(), counts[kept].tolist(), strict=True))


def _is_nearly_binary(keys: Array, lengths: Array, shape: tuple[int, ...]) -> bool:
    """Whether the pixels that are neither black nor white form no area, as an extra class would."""
    keys = keys.astype(np.int32)
    channels = np.where(keys >= COLOR_FLAG, [keys >> 16 & 255, keys >> 8 & 255, keys & 255], keys)
    is_white = (channels.min(0) >= 255 - _NOISE_AMPLITUDE) & (channels.max(0) <= 255)
    is_other = (channels.max(0) > _NOISE_AMPLITUDE) & ~is_white
    if not is_other.any():
        return True
    area = np.repeat(is_other, lengths).reshape(shape)
    for _ in range(_EROSION_COUNT):
        area = area[:-2] & area[1:-1] & area[2:]
        area = area[:, :-2] & area[:, 1:-1] & area[:, 2:]
    return bool(np.count_nonzero(area) <= _MAX_GRAY_AREA_FRACTION * area.size)


def _read_geometry(image: ImageLike) -> tuple[Size, int] | None:
    """Returns the upright size and the EXIF orientation, or None for an unreadable image, which the audit reports."""
    if isinstance(image, str | os.PathLike):
        with suppress(Exception), Path(image).open("rb") as stream, raised_pixel_limit:  # the decoder below is general
            header = open_image(stream)
            orientation = read_orientation(header)
            is_transposed = orientation >= 5 and header.format != "TIFF"  # Pillow reports a TIFF's upright size
            return (header.size if is_transposed else header.size[::-1]), orientation
    try:
        return get_image_size(decode_image(image)), 1
    except DataError:
        return None


def _find_orientation(image: ImageLike, source: MaskSource, keys: Array, has_orientation: bool) -> int:
    """Returns the EXIF orientation that lays `keys` on the upright image.

    Some labeling tools show an image upright, and others as it is stored. The size tells which, or else the edges do.
    """
    if (geometry := _read_geometry(image)) is None:
        return 1
    size, image_orientation = geometry
    candidates = {1} if has_orientation else {1, image_orientation}
    masks = {orientation: mask for orientation in candidates if (mask := orient_array(keys, orientation)).shape == size}
    mask_name = "Its mask" if isinstance(source, np.ndarray) else f"The mask {source}"
    if not masks:
        raise DataError(
            f"{mask_name} has {keys.shape[1]}x{len(keys)} pixels, but {describe_source(image)} has "
            f"{size[1]}x{size[0]}. Save the mask at its image's size."
        )
    if len(masks) == 1 or np.array_equal(masks[1], masks[image_orientation]):
        return min(masks)
    pixels = to_array(decode_image(image))
    contrasts = {orientation: _measure_edge_contrast(pixels, mask) for orientation, mask in masks.items()}
    if max(contrasts.values()) <= _MIN_EDGE_CONTRAST_RATIO * min(contrasts.values()):
        raise DataError(
            f"{mask_name} may be drawn on {describe_source(image)} either upright or as stored, since that has the "
            f"EXIF orientation {image_orientation}. Save the image without the tag, turned as its mask is."
        )
    return max(contrasts, key=contrasts.__getitem__)


def _measure_edge_contrast(pixels: Array, mask: Array) -> float:
    """The mean difference between pixels on opposite sides of the mask's edges, a few pixels apart."""
    distance, differences = max(1, min(mask.shape) // 50), []
    for image, keys in (pixels, mask), (pixels.swapaxes(0, 1), mask.T):
        is_edge = keys[distance:] != keys[:-distance]
        differences.append(np.abs(image[distance:][is_edge].astype(np.float32) - image[:-distance][is_edge]).ravel())
    return float(np.concatenate(differences).mean())
