"""Classical filters through lamina's convolution."""

import inspect
import io
import math
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lamina.analysis.plotting import Drawable, LazyFigure, show_image, to_rgb
from lamina.core import tensor
from lamina.data import filter_kernels, read_image
from lamina.data.decoding import is_within_value_limit
from lamina.errors import DataError, SettingsError
from lamina.filesystem import atomic_write, prepare_output_path
from lamina.graph import Array
from lamina.nn import functional as F

PADDINGS: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap", "zeros": "constant"}
_BLOCK_WIDTH = 16  # adjacent pixels that are packed into the channels of one
_BAND_PIXELS = 1 << 19  # pixels filtered at a time


def _make_unsharp_kernel(sigma: float = 1.0, amount: float = 1.0, size: int | None = None) -> Array:
    """The image plus `amount` times its difference from a Gaussian blur."""
    kernel = filter_kernels.make_gaussian_kernel(sigma, size) * np.float32(-amount)
    kernel[len(kernel) // 2, len(kernel) // 2] += 1 + amount
    return kernel


KERNELS: dict[str, Callable[..., Array]] = {
    "gaussian": filter_kernels.make_gaussian_kernel,
    "box": filter_kernels.make_box_kernel,
    "motion": filter_kernels.make_motion_kernel,
    "lens": filter_kernels.make_lens_kernel,
    "sobel-x": filter_kernels.make_sobel_x_kernel,
    "sobel-y": filter_kernels.make_sobel_y_kernel,
    "sobel": lambda: np.stack([filter_kernels.make_sobel_x_kernel(), filter_kernels.make_sobel_y_kernel()]),
    "laplacian": filter_kernels.make_laplacian_kernel,
    "sharpen": filter_kernels.make_sharpen_kernel,
    "unsharp": _make_unsharp_kernel,
}


@dataclass(frozen=True, eq=False)
class Filtered(Drawable):
    """An image after a filter. `np.asarray` of it gives `values`."""

    values: Array = field(repr=False)
    """float32 on the scale of the original, neither rounded nor clipped."""
    kernel: Array
    """A stack of two kernels for the Sobel magnitude."""
    original: Array = field(repr=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)

    def _normalize_values(self) -> Array:
        """Scales to the range 0 to 1. A zero-sum kernel's result fills it, with zero at 0.5 if it is signed."""
        if abs(self.kernel.sum()) > 1e-6 * abs(self.kernel).sum():
            return (self.values / self._get_max_value()).clip(0, 1)
        values: Array = self.values / (abs(self.values).max() or 1)
        return values if self.kernel.ndim == 3 else 0.5 + values / 2

    def _get_max_value(self) -> float:
        return np.iinfo(self.original.dtype).max if self.original.dtype.kind == "u" else max(self.original.max(), 1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the filtered image at full size, or its exact values if the name ends in .npy."""
        suffix, encoded = Path(path).suffix.lower(), io.BytesIO()
        file_format = Image.registered_extensions().get(suffix)
        if suffix == ".npy":
            np.save(encoded, self.values)
        elif file_format not in Image.SAVE or np.atleast_3d(self.values).shape[2] not in (1, 3):
            raise SettingsError(f"Cannot write {path}. Use .png, .jpg or .tif for gray or RGB, or .npy for any.")
        else:
            values = np.atleast_3d(self._normalize_values())
            values = values[..., 0] if values.shape[2] == 1 else values
            is_16_bit = self.original.dtype == np.uint16 and values.ndim == 2 and file_format in ("PNG", "TIFF")
            dtype = np.uint16 if is_16_bit else np.uint8
            image = Image.fromarray(np.rint(values * np.iinfo(dtype).max).astype(dtype))
            # LZ77 matching gains little on a photo, and takes most of the command's time.
            image.save(encoded, file_format, compress_type=zlib.Z_RLE)
        with atomic_write(prepare_output_path(path)) as temp_path:
            temp_path.write_bytes(encoded.getbuffer())

    def _draw_figure(self, figure: LazyFigure) -> None:
        figure.set_size_inches(8, 4)
        images = {"original": self.original / self._get_max_value(), "filtered": self._normalize_values()}
        for axes, (title, values) in zip(figure.subplots(1, 2), images.items(), strict=True):
            show_image(axes, to_rgb(np.atleast_3d(values).transpose(2, 0, 1)), title)


def filter_image(image: Any, kernel: Any = "gaussian", *, padding: str = "reflect", **options: float) -> Filtered:
    """Cross-correlates a kernel with each channel of a file or of a height x width (x channels) array.

    `kernel` is a matrix, text such as "1 0 -1; 2 0 -2; 1 0 -1", or a name with its options: gaussian (sigma, size),
    box (size), motion (size, angle), lens (size), sobel-x, sobel-y, sobel (their magnitude), laplacian,
    sharpen (amount), unsharp (sigma, amount, size). `padding` is reflect, replicate, circular, zeros or valid.
    """
    if padding not in (*PADDINGS, "valid"):
        raise SettingsError(f"padding must be one of {', '.join(PADDINGS)} or valid, not {padding!r}.")
    weights = _resolve_kernel(kernel, options)
    pixels = image if isinstance(image, np.ndarray) else read_image(image, channels=None, deep=True)
    if pixels.ndim not in (2, 3) or not pixels.size or not is_within_value_limit(pixels):
        raise DataError(f"An image is height x width (x channels) finite numbers; this one has shape {pixels.shape}.")
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    if padding != "valid":
        margins = [(side // 2, (side - 1) // 2) for side in weights.shape[-2:]]
        planes = np.pad(planes, [(0, 0), *margins], PADDINGS[padding])
    elif planes.shape[1] < weights.shape[-2] or planes.shape[2] < weights.shape[-1]:
        raise SettingsError("The kernel is larger than the image. Use padding, or a smaller kernel.")
    values = _correlate_planes(planes, weights.reshape(-1, *weights.shape[-2:])).transpose(1, 2, 0)
    return Filtered(values if pixels.ndim == 3 else values[..., 0], weights, pixels)


def _resolve_kernel(kernel: Any, options: dict[str, float]) -> Array:
    factory = KERNELS.get(kernel.strip().lower().replace("_", "-")) if isinstance(kernel, str) else None
    known = list(inspect.signature(factory).parameters) if factory else []
    if unknown := [option for option in options if option not in known]:
        raise SettingsError(f"This kernel has no {unknown[0]}. Its options: {', '.join(known) or 'none'}.")
    try:
        if factory:
            weights = factory(**options)
        else:
            weights = np.array(_parse_kernel(kernel) if isinstance(kernel, str) else kernel, np.float32, ndmin=2)
    except SettingsError:
        raise
    except ValueError, TypeError, ArithmeticError:
        weights = np.array(math.nan)
    if not (weights.size and np.isfinite(weights).all() and (factory or weights.ndim == 2)):
        raise SettingsError(
            f"{kernel!r:.60} is not a kernel. Pass equally long rows of finite numbers, as in '1 2 1; 2 4 2; 1 2 1', "
            f"or one of {', '.join(KERNELS)}."
        )
    if max(weights.shape) > filter_kernels.MAX_KERNEL_SIZE:
        raise SettingsError(
            f"A kernel has at most {filter_kernels.MAX_KERNEL_SIZE} rows and columns, not {weights.shape}."
        )
    return weights


def _parse_kernel(text: str) -> list[list[float]]:
    """Rows end at a semicolon, a bracket or a newline. Spaces or commas separate numbers, which may be fractions."""
    rows = re.split(r"[;\]\r\n]", text.replace("\N{MINUS SIGN}", "-").replace("[", " ").lstrip("\ufeff"))
    if any(re.search(r"\d,\d", row) and re.search(r"\d\s+[-+\d]", row) for row in rows):
        raise SettingsError("The commas in this kernel could be decimal marks. Write 0.5 for a half.")
    cells = [[cell.partition("/") for cell in row.replace(",", " ").split()] for row in rows]
    return [[float(above) / float(below if bar else 1) for above, bar, below in row] for row in cells if row]


def _correlate_planes(planes: Array, weights: Array) -> Array:
    """Cross-correlation without padding. Two kernels give the magnitude of their results.

    One channel would leave most SIMD lanes idle, so each block of adjacent pixels is packed into the channels of one
    pixel, and each kernel becomes a band matrix over those channels.
    """
    count, rows, columns = weights.shape
    height, width = planes.shape[1] - rows + 1, planes.shape[2] - columns + 1
    block_count, tap_count = math.ceil(width / _BLOCK_WIDTH), math.ceil((columns - 1) / _BLOCK_WIDTH) + 1
    banded = np.zeros((count, _BLOCK_WIDTH, rows, tap_count * _BLOCK_WIDTH), np.float32)
    for index in range(_BLOCK_WIDTH):
        banded[:, index, :, index : index + columns] = weights
    filters = [
        tensor(matrix.reshape(_BLOCK_WIDTH, rows, tap_count, _BLOCK_WIDTH).transpose(0, 3, 1, 2)) for matrix in banded
    ]
    step = min(max(_BAND_PIXELS // width, rows), height)
    band = np.zeros((step + rows - 1, (block_count + tap_count - 1) * _BLOCK_WIDTH), np.float32)
    result = np.empty((len(planes), height, width), np.float32)
    for plane, filtered in zip(planes, result, strict=True):
        for top in range(0, height, step):
            top = min(top, height - step)  # the last band overlaps, so that all have one shape
            band[:, : plane.shape[1]] = plane[top : top + len(band)]
            x = tensor(band.reshape(1, len(band), -1, _BLOCK_WIDTH)).permute(0, 3, 1, 2)
            y = F.conv2d(x, filters[0])
            if count > 1:
                y = (y.square() + F.conv2d(x, filters[1]).square()).sqrt()
            y = y.permute(0, 2, 3, 1)
            filtered[top : top + step] = y.numpy().reshape(step, -1)[:, :width]
    return result
