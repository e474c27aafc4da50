"""Operations on NCHW batches, with parameters per image, for augmentation and `lamina.transforms`."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lamina.data.filter_kernels import correlate_2d, make_gaussian_kernel_1d
from lamina.data.image_ops import LUMA, Size
from lamina.data.samples import Array


def flip_images(images: Array, mask: Array, axis: int) -> Array:
    """Reverses `axis` of the images that `mask` selects."""
    result = images.copy()
    result[mask] = np.flip(images[mask], axis)
    return result


def crop_images(images: Array, tops: Array, lefts: Array, size: Size) -> Array:
    windows = sliding_window_view(images, size, axis=(2, 3))
    return np.asarray(windows[np.arange(len(images)), :, tops, lefts])


def shift_images(images: Array, shifts: Array) -> Array:
    """Translates each image down and right by its row of `shifts`, and replicates the edges."""
    (count, channel_count, height, width), pad = images.shape, max(1, int(np.abs(shifts).max()))
    padded = np.empty((count, channel_count, height + 2 * pad, width + 2 * pad), images.dtype)
    middle = padded[:, :, pad:-pad]
    middle[..., pad:-pad] = images
    for column in range(pad):  # Faster than np.pad, which copies very short rows.
        middle[..., column], middle[..., -1 - column] = images[..., 0], images[..., -1]
    padded[:, :, :pad], padded[:, :, -pad:] = middle[:, :, :1], middle[:, :, -1:]
    return crop_images(padded, pad - shifts[:, 0], pad - shifts[:, 1], (height, width))


def make_rotation_matrices(degrees: Array) -> Array:
    """Returns the matrices with which `warp_affine` rotates images counterclockwise."""
    cos, sin, zero = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.zeros(len(degrees))
    return np.stack([cos, -sin, zero, sin, cos, zero], axis=1).reshape(-1, 2, 3)


def warp_affine(images: Array, matrices: Array, *, bilinear: bool = True, fill: Array | None = None) -> Array:
    """Each 2 x 3 matrix maps an output pixel's (x, y, 1), relative to the center, to its source coordinates.

    Coordinates outside the image give `fill`, or without it the nearest edge. Bilinear results are float32.
    """
    count, channel_count, height, width = images.shape
    columns, rows = (np.arange(side, dtype=np.float32) - (side - 1) / 2 for side in (width, height))
    coefficients = matrices.astype(np.float32).transpose(1, 2, 0)[..., None, None]
    x, y = (
        x_scale * columns + (y_scale * rows[:, None] + offset + np.float32((side - 1) / 2))
        for (x_scale, y_scale, offset), side in zip(coefficients, (width, height), strict=True)
    )
    outside = None if fill is None else (x < -0.5) | (x >= width - 0.5) | (y < -0.5) | (y >= height - 0.5)
    x, y = x.clip(0, width - 1, out=x), y.clip(0, height - 1, out=y)
    left, top = (np.floor(x), np.floor(y)) if bilinear else (np.floor(x + 0.5), np.floor(y + 0.5))
    indices = top.astype(np.intp) * width + left.astype(np.intp) + (np.arange(count) * height * width)[:, None, None]
    planes = images.transpose(1, 0, 2, 3).reshape(channel_count, -1)
    result = planes.take(indices, axis=1)
    if bilinear:
        # A neighbor past the edge has weight 0, so it may be any pixel.
        right, below, diagonal = (planes.take(indices + step, axis=1, mode="clip") for step in (1, width, width + 1))
        x -= left
        result = _blend_linearly(_blend_linearly(result, right, x), _blend_linearly(below, diagonal, x), y - top)
    if fill is not None:
        result = np.where(outside, fill.astype(result.dtype).reshape(-1, 1, 1, 1), result)  # type: ignore[arg-type]
    return np.asarray(result.transpose(1, 0, 2, 3))


def _blend_linearly(start: Array, end: Array, weight: Array) -> Array:
    result: Array = np.subtract(end, start, dtype=np.float32)
    result *= weight
    result += start
    return result


def to_grayscale(images: Array) -> Array:
    """Returns the luma of RGB images as one channel, and other images unchanged."""
    if images.shape[1] != 3:
        return images
    return np.asarray(images[:, :1] * LUMA[0] + images[:, 1:2] * LUMA[1] + images[:, 2:] * LUMA[2])


def adjust_brightness(images: Array, factors: Array, max_value: float) -> Array:
    return _scale_around(np.float32(0), images, factors, max_value)


def adjust_contrast(images: Array, factors: Array, max_value: float) -> Array:
    mean = to_grayscale(images).mean(axis=(2, 3), keepdims=True, dtype=np.float32)
    return _scale_around(mean, images, factors, max_value)


def adjust_saturation(images: Array, factors: Array, max_value: float) -> Array:
    return _scale_around(to_grayscale(images), images, factors, max_value) if images.shape[1] == 3 else images


def _scale_around(neutral: Array | np.float32, images: Array, factors: Array, max_value: float) -> Array:
    factors = factors.astype(np.float32).reshape(-1, 1, 1, 1)
    result: Array = images * factors
    result += neutral * (1 - factors)
    return result.clip(0, max_value, out=result)


def adjust_hue(images: Array, turns: Array) -> Array:
    """Rotates the hue by `turns`, in fractions of a full turn, and keeps saturation and value."""
    if images.shape[1] != 3:
        return images
    red, green, blue = planes = images.transpose(1, 0, 2, 3).astype(np.float32)
    value = planes.max(axis=0)
    chroma = value - planes.min(axis=0)
    sector = np.where(
        value == red, green - blue, np.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = sector / np.maximum(chroma, 1e-12) + 6 * turns.astype(np.float32)[:, None, None]
    phases = (hue[:, None] + np.array([5, 3, 1], np.float32)[:, None, None]) % 6
    return np.asarray(value[:, None] - chroma[:, None] * np.minimum(phases, 4 - phases).clip(0, 1))


def apply_gaussian_blur(images: Array, sigma: float, size: tuple[int | None, int | None] = (None, None)) -> Array:
    """`size` is the kernel's height and width; None means three standard deviations to each side."""
    vertical, horizontal = (make_gaussian_kernel_1d(sigma, side) for side in size)
    return correlate_2d(correlate_2d(images, vertical[:, None]), horizontal[None])


def erase_rectangles(
    images: Array, tops: Array, lefts: Array, heights: Array | int, widths: Array | int, value: Array | float
) -> None:
    """Fills a rectangle of each image, in place. It may extend past the edges."""
    rows, columns = np.arange(images.shape[2])[:, None] - tops, np.arange(images.shape[3])[:, None] - lefts
    in_rows, in_columns = ((rows >= 0) & (rows < heights)).T, ((columns >= 0) & (columns < widths)).T
    np.copyto(images, value, casting="unsafe", where=in_rows[:, None, :, None] & in_columns[:, None, None, :])
