"""Image grids."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from lamina.core import Tensor
from lamina.core import tensor as to_tensor
from lamina.data.image_ops import to_pillow
from lamina.errors import ShapeError
from lamina.filesystem import atomic_write
from lamina.utils.numpy_interop import view_as_numpy


def make_grid(
    tensor: Tensor | Sequence[Tensor],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """Tiles an NCHW batch into one CHW image with `nrow` images per row. Grayscale becomes RGB."""
    arrays = view_as_numpy(tensor) if isinstance(tensor, Tensor) else [view_as_numpy(image) for image in tensor]
    images = np.array(arrays, ndmin=4)
    if images.ndim > 4 or not images.size or nrow < 1 or padding < 0:
        raise ShapeError(
            "make_grid needs images of shape (N, C, H, W), an nrow of at least 1 and no negative padding, "
            f"but got shape {images.shape}, nrow={nrow} and padding={padding}."
        )
    if images.shape[1] == 1:
        images = images.repeat(3, axis=1)
    if normalize:
        axes = (1, 2, 3) if scale_each else None
        low, high = value_range or (images.min(axes, keepdims=True), images.max(axes, keepdims=True))
        images = ((images.clip(low, high) - low) / np.maximum(high - low, 1e-5)).astype(np.float32)
    count, channels, height, width = images.shape
    device = getattr(tensor if isinstance(tensor, Tensor) else tensor[0], "device", None)
    if count == 1:
        return to_tensor(images[0], device=device)
    columns, cell_height, cell_width = min(nrow, count), height + padding, width + padding
    shape = (channels, math.ceil(count / columns) * cell_height + padding, columns * cell_width + padding)
    grid = np.full(shape, pad_value, images.dtype)
    for index, image in enumerate(images):
        top, left = index // columns * cell_height + padding, index % columns * cell_width + padding
        grid[:, top : top + height, left : left + width] = image
    return to_tensor(grid, device=device)


def save_image(
    tensor: Tensor | Sequence[Tensor], fp: str | os.PathLike[str] | IO[bytes], format: str | None = None, **grid: Any
) -> None:
    """Writes `make_grid(tensor, **grid)`, whose values run from 0 to 1, as an image file."""
    pixels = np.rint(make_grid(tensor, **grid).numpy().clip(0, 1) * 255).astype(np.uint8)
    image = to_pillow(pixels.transpose(1, 2, 0))
    if isinstance(fp, str | os.PathLike):
        with atomic_write(fp) as temp_path:
            image.save(temp_path, format or Image.registered_extensions().get(Path(fp).suffix.lower()))
    else:
        image.save(fp, format)
