"""Sampling at arbitrary coordinates, composed of elementwise ops and one gather, so gradients of any order follow."""

from collections.abc import Sequence

import numpy as np

from lamina.core import Tensor, apply, stack, where
from lamina.core.arguments import parse_integers
from lamina.core.operands import call_in_float32, is_half, tensor_on_same_device
from lamina.core.tensors.indexing import make_index_range
from lamina.errors import SettingsError, ShapeError
from lamina.graph import Array, DType
from lamina.ops.indexing import TAKE
from lamina.ops.matmul import check_dtypes
from lamina.ops.movement import Axis

_MODES, _PADDING_MODES = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
_CUBIC_SLOPE = -0.75  # of Keys's kernel at distance 1, as in `interpolate`


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The (N, H, W, 2) grid that (N, 2, 3) affine matrices give, for an output of `size` (N, C, H, W)."""
    shape = parse_integers((size,))
    if len(shape) != 4 or min(shape[2:]) < 1 or theta.shape != (shape[0], 2, 3):
        raise ShapeError(
            f"affine_grid needs theta of shape (N, 2, 3) and a size (N, C, H, W), "
            f"but got {theta._meta.shape} and {shape}."
        )

    dtype = np.promote_types(theta._require_floating("affine_grid")._meta.dtype, np.float32)
    centers = [_compute_pixel_centers(length, dtype, bool(align_corners)) for length in shape[2:]]
    rows, columns = np.meshgrid(*centers, indexing="ij")
    points = np.stack([columns, rows, np.ones_like(rows)]).reshape(3, -1)
    grid = theta @ tensor_on_same_device(theta, points, theta.dtype)
    return grid.transpose(1, 2).reshape(shape[0], *shape[2:], 2).contiguous()


def _compute_pixel_centers(length: int, dtype: DType, align_corners: bool) -> Array:
    """Rounds as PyTorch does: at the identity, the last bit selects the side from which a pixel is differentiated."""
    if length == 1:
        return np.zeros(1, dtype)
    step, indices = float(dtype.type(2) / dtype.type(length - 1)), np.arange(length)
    centers = np.where(indices < length // 2, step * indices - 1, 1 - step * indices[::-1]).astype(dtype)
    return centers if align_corners else centers * (length - 1) / length


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Samples (N, C, H, W) images at an (N, H', W', 2) grid of (x, y), which spans the image from -1 to 1."""
    if mode not in _MODES or padding_mode not in _PADDING_MODES:
        raise SettingsError(
            f"grid_sample needs a mode in {_MODES} and a padding_mode in {_PADDING_MODES}, "
            f"not {mode!r} and {padding_mode!r}."
        )
    if input.ndim != 4 or grid.ndim != 4 or (len(grid), grid.shape[3]) != (len(input), 2) or 0 in input.shape[2:]:
        raise ShapeError(
            "grid_sample expects non-empty images (N, C, H, W) and a grid (N, H', W', 2) "
            f"but got shapes {input._meta.shape} and {grid._meta.shape}."
        )
    check_dtypes("grid_sample", input._require_floating("grid_sample")._meta, grid._meta)
    if is_half(input):
        return call_in_float32(grid_sample, input, grid, mode, padding_mode, align_corners)
    (count, channels, height, width), options = input.shape, (mode, padding_mode, bool(align_corners))
    columns, column_weights = _compute_taps(grid[..., 0], width, *options)
    rows, row_weights = _compute_taps(grid[..., 1], height, *options)
    # The axes are (row tap, column tap, N, H', W'), then the channel, which is contiguous in the gathered rows.
    image_offsets = make_index_range(rows, count).view(-1, 1, 1) * (height * width)
    indices = (rows * width + image_offsets)[:, None] + columns
    pixels = input.permute(0, 2, 3, 1).reshape(count * height * width, channels)
    values = apply(TAKE, pixels, indices.flatten(), attrs=Axis(0)).view(*indices.shape, channels)
    weights = (row_weights[:, None] * column_weights)[..., None]
    if padding_mode == "zeros":  # A tap outside the image reads pixel 0, which may be NaN.
        values = where(weights.detach().ne(0) | values.detach().isfinite(), values, 0.0)
    return (values * weights).sum((0, 1)).permute(0, 3, 1, 2).contiguous()


def _compute_taps(
    coordinates: Tensor, length: int, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """The valid indices along one axis that each coordinate reads, and their weights, along a new first axis."""
    position = (coordinates + 1) / 2 * (length - 1) if align_corners else ((coordinates + 1) * length - 1) / 2
    if mode != "bicubic":  # which pads each tap instead
        position = _apply_padding(position, length, padding_mode, align_corners)
    base = position.detach().round() if mode == "nearest" else position.detach().floor()
    t = position - base
    if mode == "nearest":
        weights = {0: t.nan_to_num().sign() * 0 + 1}  # so that the grid gets a gradient, of zeros
    elif mode == "bilinear":
        weights = {0: 1 - t, 1: t}
    else:
        weights = {-1: _weigh_outer_tap(1 + t), 0: _weigh_inner_tap(t), 1: _weigh_inner_tap(1 - t)}
        weights[2] = _weigh_outer_tap(2 - t)
    taps = stack([base + offset for offset in weights])
    if mode == "bicubic":
        taps = _apply_padding(taps, length, padding_mode, align_corners)
    is_inside = (taps >= 0) & (taps <= length - 1)
    return where(is_inside, taps, 0.0).long(), where(is_inside, stack(list(weights.values())), 0.0)


def _weigh_inner_tap(distance: Tensor) -> Tensor:
    return ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance * distance + 1


def _weigh_outer_tap(distance: Tensor) -> Tensor:
    return _CUBIC_SLOPE * (distance - 1) * (distance - 2).square()


def _apply_padding(position: Tensor, length: int, padding_mode: str, align_corners: bool) -> Tensor:
    """Maps a position in pixels into the image, unless the padding is zeros."""
    if padding_mode == "zeros":
        return position
    low, span = (0.0, length - 1) if align_corners else (-0.5, length)
    if padding_mode == "reflection" and span:
        distance = position - low
        position = (distance - (distance.detach() / (2 * span)).round() * (2 * span)).abs() + low
    return position.clamp(0, length - 1)
