"""A segmenter's result for one image, and the mask and overlay files that are written for it."""

import colorsys
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from lamina.data.formats import open_image, raised_pixel_limit
from lamina.data.image_ops import resize_image, to_array
from lamina.data.masks import IGNORE_INDEX, MaskClass
from lamina.errors import DataError, SettingsError
from lamina.filesystem import atomic_write, expand_user_path, path_exists
from lamina.graph import Array

_OVERLAY_DIRECTORY = "overlays"
_MAX_OVERLAY_SIDE, _OVERLAY_OPACITY = 4096, 0.5
# Stored in every written file. Only a file with it is ever replaced, so `--out masks/` cannot destroy true masks.
_FILE_COMMENT = b"predicted by lamina"
_HUE_STEP = (math.sqrt(5) - 1) / 2  # the golden ratio keeps any number of consecutive hues apart
_BACKGROUND_NAMES = ("background", "bg", "0")


@dataclass(frozen=True, eq=False)
class MaskPrediction:
    """The class of each pixel of an image, or the reason why it has none."""

    path: str | None
    """None for an image that was not a file."""
    mask: Array | None = field(default=None, repr=False)
    """uint8 height x width indices into the segmenter's `classes`, at the upright image's own size."""
    areas: dict[str, int] = field(default_factory=dict)
    """The pixel count of each class."""
    mask_path: str | None = None
    overlay_path: str | None = None
    error: str | None = None
    inverted = False

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields for JSON. `mask` and `overlay` are the written files, or None."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        return {"path": self.path, "mask": self.mask_path, "overlay": self.overlay_path, "areas": self.areas}

    def to_row(self) -> list[object]:
        """The cells of `Segmenter.csv_columns`."""
        return [self.mask_path, *self.areas.values()]

    def format_text(self) -> str:
        """The classes that occur, the largest first, and the mask file."""
        total, areas = sum(self.areas.values()), sorted(self.areas.items(), key=lambda item: -item[1])
        text = ", ".join(f"{name} {area / total:.1%}" for name, area in areas if area)
        return f"{text} -> {self.mask_path}" if self.mask_path else text


def make_palette(classes: Sequence[MaskClass]) -> Array:
    """Returns uint8 256 x RGB, by class index: the data's own colors, else distinct ones. Ignored pixels are white."""
    palette = np.full((IGNORE_INDEX + 1, 3), 255, np.uint8)
    for index, entry in enumerate(classes):
        generated = colorsys.hsv_to_rgb((0.4 + index * _HUE_STEP) % 1, (0.7, 0.9)[index % 2], (0.8, 1, 0.6)[index % 3])
        is_background = entry.name.strip("_").lower() in _BACKGROUND_NAMES
        palette[index] = entry.color or np.multiply(generated, 0 if is_background else 255)
    return palette


def convert_to_rgb(pixels: Array, max_value: float) -> Array:
    """Returns HWC `pixels` from 0 to `max_value` as uint8 RGB. Channels that are not RGB are averaged."""
    if pixels.shape[2] != 3:
        pixels = pixels.mean(axis=2, keepdims=True, dtype=np.float32).repeat(3, axis=2)
    return pixels if pixels.dtype == np.uint8 else (pixels * np.float32(255 / max_value)).clip(0, 255).astype(np.uint8)


def draw_overlay(pixels: Array, mask: Array, palette: Array) -> Image.Image:
    """Tints RGB `pixels` by `mask`, which is resized to them. Black classes stay clear."""
    indices = to_array(resize_image(mask[..., None], (len(pixels), pixels.shape[1]), "nearest"))[..., 0]
    opacity = (palette.any(axis=1) * round(255 * _OVERLAY_OPACITY)).astype(np.uint8)
    return Image.composite(*map(Image.fromarray, (palette[indices], pixels, opacity[indices])))


class MaskWriter:
    """Writes `STEM.png` and `overlays/STEM.jpg` below one directory."""

    def __init__(self, directory: str | os.PathLike[str], classes: Sequence[MaskClass]) -> None:
        self._directory, self._used_names = expand_user_path(directory), set[str]()
        if path_exists(self._directory) and not self._directory.is_dir():
            raise SettingsError(f"The output directory {self._directory} is a file. Name a directory.")
        self._values, self._palette = np.array([entry.value for entry in classes]), make_palette(classes)

    def is_output(self, path: Path) -> bool:
        """Whether `path` is an earlier result in the output directory, which is not an input even if it is listed."""
        return path.resolve().is_relative_to(self._directory.resolve()) and _is_predicted_file(path)

    def write_files(self, name: PurePath, mask: Array, pixels: Array | None, max_value: float) -> dict[str, str]:
        """Returns the paths by field of `MaskPrediction`. `name` is relative. Without `pixels` there is no overlay."""
        stem, number = str(name.parent / name.stem), 1
        while stem.casefold() in self._used_names:
            number += 1
            stem = f"{name.parent / name.stem}-{number}"
        self._used_names.add(stem.casefold())
        comment = PngImagePlugin.PngInfo()
        comment.add_text("comment", _FILE_COMMENT)
        paths = {"mask_path": self._save_image(self._encode_mask(mask), f"{stem}.png", format="png", pnginfo=comment)}
        if pixels is not None:
            step = math.ceil(max(pixels.shape[:2]) / _MAX_OVERLAY_SIDE)
            overlay = draw_overlay(convert_to_rgb(pixels[::step, ::step], max_value), mask, self._palette)
            options = {"format": "jpeg", "quality": 90, "comment": _FILE_COMMENT}
            paths["overlay_path"] = self._save_image(overlay, f"{_OVERLAY_DIRECTORY}/{stem}.jpg", **options)
        return paths

    def _encode_mask(self, mask: Array) -> Image.Image:
        """The pixels have the training masks' values. A palette makes them visible, unless they need 16 bits."""
        if self._values.max() > 255:
            return Image.fromarray(self._values.astype(np.uint16)[mask])
        image = Image.fromarray(self._values.astype(np.uint8)[mask])
        if self._values.tolist() != [0, 255]:
            palette = np.zeros_like(self._palette)
            palette[self._values] = self._palette[: len(self._values)]
            image.putpalette(palette.tobytes())
        return image

    def _save_image(self, image: Image.Image, name: str, **options: Any) -> str:
        path = self._directory / name
        if path_exists(path) and not _is_predicted_file(path):
            raise SettingsError(f"{path} exists and is not an earlier prediction. Choose another output directory.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temp_path, temp_path.open("wb") as file:
            image.save(file, **options)
        return str(path)


def _is_predicted_file(path: Path) -> bool:
    with suppress(OSError, SyntaxError, ValueError, DataError), path.open("rb") as stream, raised_pixel_limit:
        return open_image(stream).info.get("comment") in (_FILE_COMMENT, _FILE_COMMENT.decode())
    return False
