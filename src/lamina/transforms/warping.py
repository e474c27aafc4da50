"""Affine resampling with torchvision's results, which differ between Pillow images and tensors.

Each 2 x 3 matrix maps an output position (x, y, 1), measured from the center, to its input position.
"""

import numpy as np
from PIL import Image

from lamina.data import batch_ops
from lamina.data.image_ops import to_array
from lamina.data.samples import Array
from lamina.errors import ShapeError
from lamina.transforms.base import ARRAY, TENSOR, ImageBatch


def warp_images(images: ImageBatch, matrices: Array, *, bilinear: bool, fill: Array | None) -> ImageBatch:
    """`fill` has one value, or one for each channel. None is black."""
    channel_count = images.pixels.shape[1]
    if fill is not None and len(fill) not in (1, channel_count):
        raise ShapeError(f"fill has {len(fill)} values for {channel_count} channels. Give one, or one for each.")
    color = np.resize(0 if fill is None else fill, channel_count)
    if images.source_type in (ARRAY, "I;16", "I;16B"):
        return images.with_pixels(batch_ops.warp_affine(images.pixels, matrices, bilinear=bilinear, fill=color))
    if images.source_type != TENSOR:
        return images.with_pixels(_warp_with_pillow(images, matrices, bilinear, color))
    if not bilinear:
        return images.with_pixels(_sample_nearest(images.pixels, matrices, color))
    # A border of zeros blends into the edge. With a fill, the result is blended again by its coverage.
    pixels = images.pixels if fill is None else np.insert(images.pixels, channel_count, 1, axis=1)
    padded = np.pad(pixels, ((0, 0), (0, 0), (1, 1), (1, 1)))
    result = batch_ops.warp_affine(padded, matrices)[..., 1:-1, 1:-1]
    if fill is not None:
        coverage = result[:, -1:]
        result = result[:, :-1] * coverage + (1 - coverage) * color.astype(np.float32)[:, None, None]
    return images.with_pixels(result)


def _warp_with_pillow(images: ImageBatch, matrices: Array, bilinear: bool, color: Array) -> Array:
    size = images.pixels.shape[:1:-1]
    center = np.divide(size, 2)
    coefficients = matrices.copy()
    coefficients[..., 2] += center - matrices[..., :2] @ center
    if not bilinear and len(matrices) > 1 and _is_fixed_point(coefficients, size):
        return _sample_fixed_point(images.pixels, coefficients, color)
    fill_values = color.astype(images.pixels.dtype).tolist()
    fill_color = tuple(fill_values) if len(fill_values) > 1 else fill_values[0]
    mode = "L" if images.source_type == "P" else images.source_type  # Palette indices cannot be interpolated.
    method = Image.Resampling.BILINEAR if bilinear and images.source_type != "P" else Image.Resampling.NEAREST
    results = []
    for pixels, row in zip(images.pixels.transpose(0, 2, 3, 1), coefficients.reshape(-1, 6).tolist(), strict=True):
        image = Image.frombytes(mode, size, pixels.tobytes())
        results.append(to_array(image.transform(size, Image.Transform.AFFINE, row, method, fillcolor=fill_color)))
    return np.array(results).transpose(0, 3, 1, 2)


def _is_fixed_point(coefficients: Array, size: tuple[int, ...]) -> bool:
    """Whether Pillow uses 16.16 fixed-point positions for every matrix: they fit, and none only scales."""
    is_rotated = (coefficients[:, 0, 1] != 0) | (coefficients[:, 1, 0] != 0)
    return bool(is_rotated.all() and (np.abs(coefficients) @ (*size, 1)).max() < 2**15 - 1)


def _sample_fixed_point(pixels: Array, coefficients: Array, color: Array) -> Array:
    """Pillow's nearest-neighbor result for a whole batch, which is faster than a call for each small image."""
    height, width = pixels.shape[2:]
    centered = coefficients.copy()
    centered[..., 2] += coefficients[..., :2].sum(axis=2) / 2
    fixed = np.floor(centered * 65536 + 0.5).astype(np.int32).transpose(1, 2, 0)[..., None, None]
    columns, rows = np.arange(width, dtype=np.int32), np.arange(height, dtype=np.int32)[:, None]
    x, y = ((row[0] * columns + (row[1] * rows + row[2])) >> 16 for row in fixed)
    return _gather_pixels(pixels, x, y, color)


def _sample_nearest(pixels: Array, matrices: Array, color: Array) -> Array:
    """Positions pass through float32 coordinates from -1 to 1, and round half to even, as in `grid_sample`."""
    height, width = pixels.shape[2:]
    size = np.array([[width], [height]], np.float32)
    grid = np.ones((3, height, width), np.float32)
    grid[0], grid[1] = np.arange(width) - (width - 1) / 2, np.arange(height)[:, None] - (height - 1) / 2
    normalized = (matrices.astype(np.float32) / (size / 2)) @ grid.reshape(3, -1)
    positions = np.rint((normalized + 1) * (size / 2) - 0.5).astype(np.int32)
    x, y = positions.transpose(1, 0, 2).reshape(2, -1, height, width)
    return _gather_pixels(pixels, x, y, color)


def _gather_pixels(pixels: Array, x: Array, y: Array, color: Array) -> Array:
    """The pixels at N x height x width int32 positions, and `color` at positions outside the image."""
    count, channel_count, height, width = pixels.shape
    is_inside = (x.view(np.uint32) < width) & (y.view(np.uint32) < height)  # Negative positions wrap to large ones.
    indices = (y * width + x + (np.arange(count) * height * width + 1)[:, None, None]) * is_inside
    planes = pixels.transpose(1, 0, 2, 3).reshape(channel_count, -1)
    table = np.concatenate([color.astype(pixels.dtype)[:, None], planes], axis=1)
    return np.asarray(table.take(indices, axis=1).transpose(1, 0, 2, 3))
