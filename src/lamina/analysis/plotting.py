"""Plotting shared by the analysis results. Matplotlib is imported only when a figure is drawn."""

import base64
import html
import io
import math
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lamina.errors import SettingsError
from lamina.filesystem import atomic_write, prepare_output_path
from lamina.formatting import escape_control_characters
from lamina.graph import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type LazyFigure = Figure  # for annotations in modules that must not import Matplotlib
_FORMATS = ("png", "jpg", "jpeg", "svg", "pdf")
_MOSAIC_BACKGROUND = (215, 228, 245)  # tinted, so that white tiles have an outline


class Drawable:
    """A result that can be drawn as a figure."""

    def _draw_figure(self, figure: Figure) -> None:
        raise NotImplementedError

    def figure(self) -> Figure:
        """A Matplotlib figure. It opens no window."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        # A class named $5 or $10 is not math text.
        with rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False, "font.size": 9}):
            figure = Figure(layout="constrained", dpi=110)
            self._draw_figure(figure)
        _add_fallback_fonts(figure)
        return figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the figure as PNG, JPEG, SVG or PDF."""
        file_format = get_figure_format(path)
        with atomic_write(prepare_output_path(path)) as temp_path:
            self.figure().savefig(temp_path, format=file_format)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.figure().savefig(buffer, format="png")
        return buffer.getvalue()


class DrawableTable(Drawable):
    """A result whose `repr` is a table. A notebook shows the table above the figure."""

    def _repr_html_(self) -> str:
        source = "data:image/png;base64," + base64.b64encode(self._repr_png_()).decode()
        return f'<pre>{html.escape(repr(self))}</pre><img src="{source}" alt="Charts by layer" style="max-width:100%">'


def get_figure_format(path: str | os.PathLike[str]) -> str:
    """Returns the figure format for the suffix of `path`."""
    file_format = Path(path).suffix.lower()[1:]
    if file_format not in _FORMATS:
        raise SettingsError(f"Cannot draw to {path}. End the name in one of .{', .'.join(_FORMATS)}.")
    return file_format


def rescale_to_unit(values: Array) -> Array:
    """Min-max normalization to the range 0 to 1."""
    shifted = np.nan_to_num(values.astype(np.float32) - values.min())
    result: Array = shifted / (shifted.max() or 1)
    return result


def to_rgb(planes: Array) -> Array:
    """Converts CHW values from 0 to 1 to uint8 height x width x RGB. Averages channels other than RGB."""
    planes = planes.reshape(len(planes), -1, planes.shape[-1])
    rgb = planes if len(planes) == 3 else planes.mean(0, keepdims=True).repeat(3, 0)
    return np.asarray(np.rint(rgb.clip(0, 1).transpose(1, 2, 0) * 255), np.uint8, order="C")


def show_image(axes: Any, image: Array, title: str = "") -> None:
    """Draws without ticks, and without smoothing if the image is small."""
    axes.imshow(image, interpolation="nearest" if max(image.shape) < 100 else "antialiased")
    axes.set(title=title, xticks=[], yticks=[])


def draw_numbered_tiles(figure: Figure, tiles: Sequence[Array], title: str) -> None:
    """Draws equally sized RGB tiles as one image, in rows, with each tile's index above it."""
    zoom = max(48 // max(tiles[0].shape[:2]), 1)
    height, width = (side * zoom for side in tiles[0].shape[:2])
    column_count = min(math.ceil(math.sqrt(2 * len(tiles) * height / width)), len(tiles))
    column_pitch, row_count = width + max(width // 16, 3), math.ceil(len(tiles) / column_count)
    figure_width = float(np.clip(1.1 * column_count, 6, 12))
    pixels_per_inch = column_count * column_pitch / figure_width
    label_height = math.ceil(0.17 * pixels_per_inch)
    row_pitch = height + label_height
    grid = np.full((row_count * row_pitch, column_count * column_pitch, 3), _MOSAIC_BACKGROUND, np.uint8)
    figure.set_size_inches(figure_width, min(len(grid) / pixels_per_inch, 12) + 0.4)
    axes = figure.subplots()
    for index, tile in enumerate(tiles):
        top, left = index // column_count * row_pitch + label_height, index % column_count * column_pitch
        grid[top : top + height, left : left + width] = tile.repeat(zoom, 0).repeat(zoom, 1)
        if len(tiles) > 1:
            axes.text(left, top - 0.5, str(index), fontsize=7, va="bottom", in_layout=False)
    show_image(axes, grid, title)
    axes.set_axis_off()


def plot_by_layer(axes: Any, names: Sequence[str], values: Sequence[float], title: str, *, log: bool = True) -> None:
    """Plots one value per layer, with as many tick labels as fit."""
    axes.plot([value if value > 0 or not log else math.nan for value in values], marker=".")
    tick_step = math.ceil(len(names) / 24) or 1
    tick_labels = [escape_control_characters(name) for name in names[::tick_step]]
    axes.set_xticks(range(0, len(names), tick_step), tick_labels, rotation=60, ha="right", fontsize=7)
    axes.set_title(title)
    axes.grid(alpha=0.3)
    if log and any(0 < value < math.inf for value in values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:.3g}")
        low, high = axes.get_ylim()
        if high < 100 * low:  # powers of ten alone would give one tick, or none
            axes.yaxis.get_major_locator().set_params(subs=(1, 2, 3, 5, 7))
        axes.yaxis.set_minor_formatter("")


def _add_fallback_fonts(figure: Figure) -> None:
    """Adds installed fonts for glyphs that Matplotlib's font lacks, and escapes characters that no font has."""
    from matplotlib import font_manager
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_text("\n".join(map(escape_control_characters, text.get_text().split("\n"))))
        if text.get_text().isascii():
            continue
        font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        families = {c: _find_font_family(c) for c in text.get_text() if c != "\n" and not font.get_char_index(ord(c))}
        text.set_fontfamily([*text.get_fontfamily(), *filter(None, dict.fromkeys(families.values()))])
        text.set_text("".join(c if families.get(c, True) else ascii(c)[1:-1] for c in text.get_text()))


@cache
def _find_font_family(character: str) -> str | None:
    from matplotlib import font_manager

    for entry in font_manager.fontManager.ttflist:
        if entry.name.replace(" ", "").startswith("LastResort"):  # it has a placeholder glyph for every character
            continue
        try:
            if font_manager.get_font(entry.fname).get_char_index(ord(character)):
                return entry.name
        except OSError, RuntimeError:  # removed since Matplotlib listed it
            continue
    return None
