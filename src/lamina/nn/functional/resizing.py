"""Padding, interpolation and pixel shuffling."""

import math
from collections.abc import Sequence
from typing import Any

from lamina.core import Tensor, apply, make_filled
from lamina.core.arguments import parse_integers
from lamina.core.operands import permute_tensor, reshape_tensor
from lamina.errors import SettingsError, ShapeError, UnsupportedError
from lamina.nn.functional.arguments import as_images, restore_rank, to_pair
from lamina.nn.functional.pooling import adaptive_avg_pool2d
from lamina.ops.movement import SLICE, SLICE_SCATTER, SliceSpec
from lamina.ops.resampling import EDGE_PAD, INTERPOLATE, PadParams, ResizeParams


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Adds (left, right, top, bottom, ...) elements, from the last axis back. Negative widths crop."""
    widths, shape = parse_integers(pad), input._meta.shape
    dims = len(widths) // 2
    if len(widths) % 2 or dims > len(shape):
        raise ShapeError(f"pad needs two widths per axis, for at most the axes of shape {shape}, but got {widths}.")
    pads = [(0, 0)] * (len(shape) - dims) + list(zip(widths[-2::-2], widths[::-2], strict=True))
    if min(widths, default=0) < 0:
        if mode != "constant":
            raise UnsupportedError(f"pad cannot crop in {mode} mode. Slice the tensor first.")
        slices = [(-min(a, 0), n + min(a, 0) + min(b, 0), 1) for n, (a, b) in zip(shape, pads, strict=True)]
        input = apply(SLICE, input, attrs=SliceSpec(tuple(slices)))
        shape, pads = input._meta.shape, [(max(a, 0), max(b, 0)) for a, b in pads]
    if mode == "constant":
        padded = tuple([a + n + b for n, (a, b) in zip(shape, pads, strict=True)])
        region = SliceSpec(tuple([(a, n, 1) for n, (a, _) in zip(shape, pads, strict=True)]))
        if padded == shape:
            return input.clone()
        return apply(SLICE_SCATTER, make_filled(padded, value or 0, input.dtype), input, attrs=region)
    if value:
        raise SettingsError(f"pad takes a value only in constant mode, not in {mode} mode.")
    if dims not in (1, 2):
        raise UnsupportedError(f"pad in {mode} mode works on the last one or two axes, not on {dims}.")
    pad_begin, pad_end = (to_pair(side, dims, 0) for side in zip(*pads[-dims:], strict=True))
    output = apply(EDGE_PAD, as_images("pad", input, dims), attrs=PadParams(pad_begin, pad_end, mode))
    return restore_rank(output, input, dims)


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes a batch of 1-D or 2-D inputs. The modes are nearest, area, linear, bilinear and bicubic."""
    dims = input.ndim - 2
    if dims not in (1, 2):
        raise ShapeError(f"interpolate expects (batch, channels) and one or two more axes but got {input._meta.shape}.")
    smooth_modes = ("bilinear", "bicubic") if dims == 2 else ("linear",)
    if mode not in ("nearest", "area", *smooth_modes):
        raise UnsupportedError(
            f"interpolate supports nearest, area, {', '.join(smooth_modes)} for {dims}-D data, not {mode!r}."
        )
    if align_corners is not None and mode not in smooth_modes:
        raise SettingsError(f"align_corners applies only in {' or '.join(smooth_modes)} mode. Leave it out.")
    if antialias and (align_corners or mode not in ("bilinear", "bicubic")):
        raise UnsupportedError("antialias needs bilinear or bicubic mode, without align_corners.")
    if (size is None) == (scale_factor is None):
        raise SettingsError("interpolate needs either size or scale_factor, and not both.")
    x, scales = as_images("interpolate", input, dims), None
    if scale_factor is None:
        target = to_pair(size, dims)
    else:
        factors = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * dims
        if len(factors) != dims:
            raise ShapeError(f"interpolate needs one scale factor or {dims} but got {scale_factor}.")
        scales = float(factors[0] if dims == 2 else 1), float(factors[-1])
        target = math.floor(x.size(2) * scales[0]), math.floor(x.size(3) * scales[1])
    if mode == "area":
        return restore_rank(adaptive_avg_pool2d(x, target), input, dims)
    kind = "bilinear" if mode == "linear" else f"{mode}-antialiased" if antialias else mode
    attrs = ResizeParams(target, kind, bool(align_corners), None if recompute_scale_factor else scales)
    return restore_rank(apply(INTERPOLATE, x, attrs=attrs), input, dims)


def upsample(
    input: Tensor,
    size: Any = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """The legacy name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Depth to space: (N, C·r², H, W) becomes (N, C, H·r, W·r), where r is `upscale_factor`."""
    r, (batch, channels, height, width) = upscale_factor, as_images("pixel_shuffle", input, 2).shape
    if r < 1 or channels % r**2:
        raise ShapeError(f"pixel_shuffle needs a multiple of {r}x{r} channels but got shape {input._meta.shape}.")
    blocks = permute_tensor(reshape_tensor(input, (batch, channels // r**2, r, r, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape_tensor(blocks, (*input.shape[:-3], channels // r**2, height * r, width * r))


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    r, (batch, channels, height, width) = downscale_factor, as_images("pixel_unshuffle", input, 2).shape
    if r < 1 or height % r or width % r:
        raise ShapeError(f"pixel_unshuffle needs sides that are multiples of {r} but got shape {input._meta.shape}.")
    planes = permute_tensor(reshape_tensor(input, (batch, channels, height // r, r, width // r, r)), (0, 1, 3, 5, 2, 4))
    return reshape_tensor(planes, (*input.shape[:-3], channels * r**2, height // r, width // r))
