"""Inverts line art whose polarity is opposite to that of the training set, such as a dark digit for an MNIST model.

Images are gray, from 0 to 1, and their last two axes are height and width. The ONNX exporter traces `invert_line_art`
with a symbolic array, so it uses only ufuncs, `sum` and `max`. Its tests compare integers, whose float32 sums
do not depend on the order of addition.
"""

import functools
from typing import Any, Literal

import numpy as np

from lamina.data.samples import Array

Background = Literal["black", "white"]

_ONE = np.float32(1)
_IMAGE_AXES: dict[str, Any] = {"axis": (-2, -1), "keepdims": True}
# Gray levels from 0 to 255.
_MIN_BACKGROUND = 102  # A photographed white background is gray.
_MAX_BORDER_DEVIATION, _MAX_CORRECTED_DEVIATION = 25, 6
_MIN_CONTRAST = 25
_MAX_PLAIN_BORDER = 12
# Fractions of the contrast: below the first is shadow or grain, and above the second a full stroke.
_NOISE_LEVEL, _STROKE_LEVEL = 0.15, 0.8
_MAX_COVERAGE = 0.4
_MAX_HALFTONE_RATIO = 1.5
_MAX_SOLID_FRACTION = 0.1
_MAX_WINDOW_POSITIONS = 32
_MIN_LINE_ART_FRACTION = 0.9


def detect_background(images: Array) -> Background | None:
    """The plain background of a batch that is nearly all line art, provided that no image has the opposite one."""
    levels = np.rint(images * 255)
    candidates: dict[Background, Array] = {"black": levels, "white": 255 - levels}
    for background, on_black in candidates.items():
        if np.mean(_compute_border_mean(on_black) <= _MAX_PLAIN_BORDER) < _MIN_LINE_ART_FRACTION:
            continue
        is_line_art = _detect_dark_strokes(255 - on_black)[0]
        if is_line_art.mean() >= _MIN_LINE_ART_FRACTION and not _detect_dark_strokes(on_black)[0].any():
            return background
    return None


def match_background(images: Array, background: Background) -> Array:
    """`images`, with line art on the opposite background inverted. The result is `images` itself if there is none."""
    mask, pixel_count = _make_border_mask(*images.shape[-2:])
    border = images.reshape(-1, mask.size) @ mask.ravel() * (255 / pixel_count)
    if (border.max() if background == "black" else 255 - border.min()) < _MIN_BACKGROUND - 1:
        return images
    result, is_inverted = invert_line_art(images, background)
    return np.asarray(result, np.float32) if is_inverted.any() else images


def invert_line_art(images: Any, background: Background) -> tuple[Any, Any]:
    """Returns the images, inverted at full contrast where needed, and a mask of those that were inverted."""
    levels = np.rint(images * 255)
    levels = levels if background == "black" else 255 - levels
    is_inverted, darkness = _detect_dark_strokes(levels)
    is_shadowed, corrected = _correct_illumination(levels)
    is_line_art, corrected_darkness = _detect_dark_strokes(corrected)
    is_corrected = is_shadowed * is_line_art
    is_inverted = np.maximum(is_inverted, is_corrected)
    darkness = is_corrected * corrected_darkness + (_ONE - is_corrected) * darkness
    strokes = np.minimum(np.maximum((darkness - _NOISE_LEVEL) / (_STROKE_LEVEL - _NOISE_LEVEL), 0), 1)
    inverted = np.rint((strokes if background == "black" else 1 - strokes) * 255) / 255
    return is_inverted * inverted + (_ONE - is_inverted) * images, is_inverted


def _correct_illumination(levels: Any) -> tuple[Any, Any]:
    """Returns whether each image may be a shadowed light background, and the images after flat-field correction."""
    peak = levels.max(**_IMAGE_AXES)
    # Exact for a linear gradient in any direction, and for a shadow of any profile along one axis.
    illumination = levels.max(axis=(-1,), keepdims=True) + levels.max(axis=(-2,), keepdims=True) - peak
    corrected = np.rint(levels * peak / np.maximum(illumination, 1))
    before, after = (_compute_border_mean(abs(x - _compute_border_mean(x))) for x in (levels, corrected))
    is_light = _compute_border_mean(levels) > _MIN_BACKGROUND
    is_lit = 3 * (peak - illumination).max(**_IMAGE_AXES) < 2 * peak  # Below a third of the peak is a dark edge.
    return is_light * is_lit * (before > _MAX_PLAIN_BORDER) * (after <= _MAX_CORRECTED_DEVIATION), corrected


def _detect_dark_strokes(levels: Any) -> tuple[Any, Any]:
    """Returns whether each image is dark strokes on a plain light background, and each pixel's relative darkness."""
    height, width = levels.shape[-2:]
    background = _compute_border_mean(levels)
    depth = background - levels
    contrast = depth.max(**_IMAGE_AXES)
    deviation = _compute_border_mean(abs(depth))
    is_plain = (background > _MIN_BACKGROUND) * (deviation <= _MAX_BORDER_DEVIATION)
    is_dark = contrast > np.maximum((0 - depth).max(**_IMAGE_AXES), _MIN_CONTRAST)

    unshaded = _ONE * (depth > 2 * deviation)  # Uneven light, as on the border, is neither stroke nor halftone.
    foreground = unshaded * (2 * depth > contrast)
    area = foreground.sum(**_IMAGE_AXES)
    halftone_area = (unshaded * (4 * depth > contrast)).sum(**_IMAGE_AXES) - area
    is_sparse = (area < _MAX_COVERAGE * height * width) * (halftone_area <= _MAX_HALFTONE_RATIO * area)
    is_line_art = is_plain * is_dark * is_sparse * _is_thin(foreground, area) * (_ONE - _is_framed(foreground, area))
    return is_line_art > 0, depth / np.maximum(contrast, _MIN_CONTRAST)


def _is_thin(foreground: Any, area: Any) -> Any:
    """Whether hardly any square of a quarter of the image's side fits within the foreground."""
    height, width = foreground.shape[-2:]
    side = max(3, min(height, width) // 4)
    (rows, row_stride), (columns, column_stride) = _make_window_matrix(height, side), _make_window_matrix(width, side)
    solid_count = (_ONE * (rows @ foreground @ columns.T >= side * side)).sum(**_IMAGE_AXES)
    return solid_count * (row_stride * column_stride) <= _MAX_SOLID_FRACTION * area


def _is_framed(foreground: Any, area: Any) -> Any:
    """Whether the foreground is a mostly filled rectangle: the background of a light subject within a light frame."""
    row_span, edge_rows = _measure_span(foreground.max(axis=(-1,), keepdims=True), -2, foreground.shape[-2])
    column_span, edge_columns = _measure_span(foreground.max(axis=(-2,), keepdims=True), -1, foreground.shape[-1])
    edge_area = (foreground * (edge_rows + edge_columns)).sum(**_IMAGE_AXES)
    # The corners, which count twice, may be lost to antialiasing.
    is_rectangle = edge_area + 8 >= 0.95 * 2 * (row_span + column_span)
    is_wide = 2 * np.minimum(row_span, column_span) > np.maximum(row_span, column_span)  # A straight 1 is not.
    return is_rectangle * is_wide * (area > 0.6 * row_span * column_span)


def _measure_span(is_occupied: Any, axis: int, length: int) -> tuple[Any, Any]:
    """The distance from the first to the last occupied position along `axis`, and a mask of those two positions."""
    positions = np.arange(1, length + 1, dtype=np.float32).reshape((-1, 1) if axis == -2 else (1, -1))
    last = (is_occupied * positions).max(**_IMAGE_AXES)
    first = length + 1 - (is_occupied * (length + 1 - positions)).max(**_IMAGE_AXES)
    return last - first + 1, _ONE * ((first - positions) * (last - positions) == 0)


def _compute_border_mean(levels: Any) -> Any:
    """The mean of the outermost pixels, rounded to an integer."""
    mask, pixel_count = _make_border_mask(*levels.shape[-2:])
    # The offset keeps the quotient off ties, which a runtime that multiplies by the reciprocal may round otherwise.
    return np.rint(((levels * mask).sum(**_IMAGE_AXES) + 0.25) / pixel_count)


@functools.lru_cache(4)
def _make_border_mask(height: int, width: int) -> tuple[Array, int]:
    mask = np.ones((height, width), np.float32)
    mask[1:-1, 1:-1] = 0
    return mask, int(mask.sum())


@functools.lru_cache(8)
def _make_window_matrix(length: int, side: int) -> tuple[Array, int]:
    """A matrix whose rows sum `side` consecutive positions, and the stride between its rows."""
    stride = -(-length // _MAX_WINDOW_POSITIONS)
    offsets = np.arange(length) - np.arange(0, length, stride)[:, None]
    return ((offsets >= 0) & (offsets < side)).astype(np.float32), stride
