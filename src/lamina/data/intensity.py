"""The intensity scale: which pixel values are black and white.

A window is a pair of such values. Without one, an image's type must say what its scale is.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from lamina.data.image_ops import DecodedImage, is_high_bit_depth, to_array
from lamina.data.samples import Array
from lamina.errors import DataError, SettingsError

Window = tuple[float, float]

UNSCALED_UINT8 = np.dtype(np.uint8, metadata={"unscaled": True})
"""Compact storage for numbers that happen to be integers from 0 to 255. Unlike 8-bit pixels, they need a window."""
FULL_RANGE_UINT16 = np.dtype(np.uint16, metadata={"full_range": True})
"""Pixels from a file that declares its bit depth, scaled so that 65535 is white."""

WINDOW_REMEDY = "Give the values of black and white with --window LOW,HIGH, or window=(low, high) in Python"
_MAX_14_BIT = 2**14 - 1
_SATURATION_LEVELS = [2**bit_count - 1 for bit_count in (10, 12, 14, 15, 16)]
# How far outliers may extend a measured window, in multiples of the range of all other pixels.
_OUTLIER_MARGIN = 4
# The extremes of one in this many images of a class may be outliers, provided that the class has the minimum size.
_IMAGES_PER_OUTLIER, _MIN_CLASS_SIZE = 50, 10


def parse_window(text: str | None) -> Window | None:
    """Converts the option `LOW,HIGH` to a window."""
    return None if text is None else validate_window(text.split(","))


def validate_window(window: Sequence[float | str]) -> Window:
    """Returns `window` as two floats, or raises SettingsError."""
    try:
        low, high = map(float, window)
    except TypeError, ValueError, OverflowError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise SettingsError(f"window must be two finite numbers, low then high, such as 0,4095, not {window!r:.60}.")
    return low, high


def is_unscaled(image: DecodedImage) -> bool:
    """Whether `image` has the type `UNSCALED_UINT8`."""
    return isinstance(image, np.ndarray) and image.dtype == np.uint8 and "unscaled" in (image.dtype.metadata or ())


def is_full_scale(window: Window) -> bool:
    """Whether `window` is the whole range of a bit depth, or 0 to 1, so that 8-bit images can be scaled to it."""
    return window[0] == 0 and window[1] in (1, 255, 1023, 4095, 16383, 65535)


def apply_window(image: DecodedImage, window: Window, name: str) -> Array:
    """Scales an image or a batch to float32 from 0 to 1. No-data pixels become 0."""
    if not is_high_bit_depth(image) and not is_unscaled(image):
        if not is_full_scale(window):
            raise DataError(
                f"The scale of {name} is unknown: it has 8 bits per channel, but the intensity window is "
                f"{window[0]:g} to {window[1]:g}. Use the image at its original bit depth. "
                f"{WINDOW_REMEDY}, such as 0,4095, if the 8-bit images span that range."
            )
        window = (0, 255)
    pixels = to_array(image)
    scaled = np.subtract(pixels, window[0], dtype=np.result_type(pixels, np.float32)) / (window[1] - window[0])
    if (mask := getattr(image, "mask", None)) is not None and pixels.dtype.kind != "u":
        scaled[mask] = 0  # The decoder fills unsigned pixels with a value that clips by itself.
    return np.asarray(scaled.clip(0, 1, out=scaled), np.float32)


def check_within_window(image: DecodedImage, window: Window, name: str) -> None:
    """Refuses an image on another scale than `window`, which would clip it to a blank."""
    if not is_high_bit_depth(image) and not is_unscaled(image):
        return
    pixels, span = to_array(image), window[1] - window[0]
    low, high, limit = float(pixels.min()), float(pixels.max()), window[1] + span
    is_below = low < high < window[0] - span
    if is_below or (high > limit and 2 * np.count_nonzero(pixels > np.float64(limit)) > pixels.size):
        raise DataError(
            f"The values of {name} run from {low:g} to {high:g}, mostly far outside the model's intensity window of "
            f"{window[0]:g} to {window[1]:g}. {WINDOW_REMEDY}."
        )


def convert_to_uint8(
    image: DecodedImage, name: str, window: Window | None = None, *, is_file: bool = True
) -> DecodedImage:
    """Scales to 8 bits by `window`, else by the scale of the image's type. Raises DataError if that is unknown."""
    if isinstance(image, Image.Image) or not is_high_bit_depth(image):
        return image
    scaled = apply_window(image, window or _get_type_window(image, name, is_file), name)
    scaled *= 255
    return np.asarray(np.rint(scaled, out=scaled), np.uint8)


def _get_type_window(image: Array, name: str, is_file: bool) -> Window:
    values = image.compressed() if hasattr(image, "compressed") else image
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    reason = f"{image.dtype} has no fixed range"
    if image.dtype == np.uint16:
        # Hot pixels and burned-in white labels do not show the bit depth. Multiples of 257 are widened 8-bit values.
        uses_high_bits = np.count_nonzero((values > _MAX_14_BIT) & (values < 65535)) > values.size // 10_000
        if uses_high_bits or "full_range" in (image.dtype.metadata or ()) or not (values % 257).any():
            return 0, 65535
        reason = "it may be a dark 16-bit image, or hold 8 to 14 bits in 16"
    elif image.dtype.kind != "f":
        if low >= 0 and high <= 255:
            return 0, 255
    elif low > -0.01 and high < 1.01:
        return 0, 1
    elif not is_file and low >= 0 and 2 <= high <= 255:  # As `pixels.astype(float)` gives. Files hold measurements.
        return 0, 255
    raise DataError(
        f"The values of {name} run from {low:g} to {high:g} on an unknown scale: {reason}. {WINDOW_REMEDY}."
    )


def measure_ranges(images: Array) -> Array:
    """Returns a row for each NHWC image: its minimum and maximum, then the same without hot, dead or saturated pixels.

    No-data pixels are ignored. An image that has no others gets NaN.
    """
    axes = (1, 2, 3)
    low, high = images.min(axis=axes), images.max(axis=axes)
    if (has_saturation := np.isin(high, _SATURATION_LEVELS)).any():
        # Clipping saturated pixels loses nothing. Where they fill most of an image, they are its background.
        is_saturated = images == high[:, None, None, None]
        has_saturation &= 2 * is_saturated.sum(axis=axes) < images[0].size
        images = images.copy()
        np.copyto(images, low[:, None, None, None], where=is_saturated & has_saturation[:, None, None, None])
    # An extreme that two adjacent pixels reach is no single defect.
    pairs = [pair for pair in ((images[:, 1:], images[:, :-1]), (images[:, :, 1:], images[:, :, :-1])) if pair[0].size]
    lows = [_to_float(np.maximum(*pair).min(axis=axes)) for pair in pairs]
    highs = [_to_float(np.minimum(*pair).max(axis=axes)) for pair in pairs]
    extremes = np.column_stack([_to_float(low), _to_float(high)])
    paired = np.column_stack([np.fmin.reduce(lows), np.fmax.reduce(highs)]) if pairs else extremes
    return np.hstack([extremes, np.where(np.isnan(paired), extremes, paired)])


def _to_float(values: Any) -> Array:
    return np.asarray(values.astype(float).filled(np.nan) if hasattr(values, "mask") else values, float)


def _compute_typical_maximum(values: Array, labels: Array) -> float:
    """Returns the maximum of `values` without the few highest of each class, which are too rare to define it."""
    counts = np.unique(labels, return_counts=True)[1]
    outlier_counts = np.where(counts < _MIN_CLASS_SIZE, 0, -(-counts // _IMAGES_PER_OUTLIER))
    return float(values[np.lexsort((values, labels))][counts.cumsum() - 1 - outlier_counts].max())


def choose_window(ranges: Array, labels: Array) -> Window:
    """Returns the window that covers the rows of `measure_ranges`, except outliers that would flatten all else."""
    low, high = float(ranges[:, 0].min()), float(ranges[:, 1].max())
    paired_low = -_compute_typical_maximum(-ranges[:, 2], labels)
    paired_high = _compute_typical_maximum(ranges[:, 3], labels)
    if (margin := _OUTLIER_MARGIN * (paired_high - paired_low)) > 0:
        low, high = max(low, paired_low - margin), min(high, paired_high + margin)
    # Values that fill most of a standard range keep it, so that an 8-bit copy of an image means the same.
    for max_value in (1.0, 255.0, 65535.0):
        if low >= 0 and high <= max_value and high - low > max_value / 2:
            return 0.0, max_value
    return low, high if high > low else low + max(1, abs(low))
