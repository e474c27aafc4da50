"""The results of `explain`, and their figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lamina.analysis.plotting import Drawable, LazyFigure, show_image
from lamina.graph import Array
from lamina.tasks.regression.evaluation import format_number

_COLORMAP = np.array([(0, 0, 40), (110, 20, 130), (235, 70, 30), (255, 240, 90)])


@dataclass(frozen=True, eq=False)
class Explanation(Drawable):
    """Where in an image the evidence for a class lies."""

    method: str
    layer: str | None
    label: str
    probability: float | None
    """None for a regression model."""
    heat: Array = field(repr=False)
    """Height x width, from 0 to 1. All zero if no region supports the class."""
    picture: Array = field(repr=False)
    """The network's input, as uint8 height x width x RGB."""
    value: float | None = None
    """For a regression model, the prediction of the target `label`. `heat` then marks the regions that raise it."""
    runner_up: str | None = None
    """The most probable class or tag other than `label`. None for regression, or if there is no other."""
    runner_up_probability: float | None = None

    def format_output(self) -> str:
        """Returns the probability or the value."""
        return format_number(self.value) if self.probability is None else f"{self.probability:.2%}"

    def format_labels(self) -> list[str]:
        """Returns a line for `label`, and one for the runner-up if there is one."""
        lines = [f"{self.label}: {self.format_output()}"]
        if self.probability is not None and self.runner_up_probability is not None:
            role = "most probable" if self.runner_up_probability > self.probability else "runner-up"
            lines.append(f"{role} {self.runner_up}: {self.runner_up_probability:.2%}")
        return lines

    @property
    def overlay(self) -> Array:
        """The heat map blended over `picture`."""
        stops = np.linspace(0, 1, len(_COLORMAP))
        colors = np.stack([np.interp(self.heat, stops, channel) for channel in _COLORMAP.T], axis=-1)
        return np.asarray(0.45 * self.picture + 0.55 * colors, np.uint8)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON. `peak` is the row and column of the maximum of `heat`."""
        peak = list(divmod(int(self.heat.argmax()), self.heat.shape[1])) if self.heat.any() else None
        outputs = ["probability", "runner_up", "runner_up_probability"] if self.value is None else ["value"]
        names = "method", "layer", "label", *outputs
        return {name: getattr(self, name) for name in names} | {"peak": peak}

    def _draw_figure(self, figure: LazyFigure) -> None:
        _draw_explanations(figure, [self])


class Explanations(Drawable, tuple[Explanation, ...]):
    """A tuple with an `Explanation` for each image, drawn as one figure."""

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        return {"explanations": [explanation.to_dict() for explanation in self]}

    def _draw_figure(self, figure: LazyFigure) -> None:
        _draw_explanations(figure, self)


def _draw_explanations(figure: LazyFigure, explanations: Sequence[Explanation]) -> None:
    """Draws each image beside its heat map, with one color bar."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LinearSegmentedColormap

    pairs_per_row = math.ceil(math.sqrt(len(explanations) / 2))
    row_count, panel_inches = math.ceil(len(explanations) / pairs_per_row), 3.2 if pairs_per_row == 1 else 2.2
    figure.set_size_inches(2 * pairs_per_row * panel_inches + 1, row_count * (panel_inches + 0.45))
    grid = figure.add_gridspec(row_count, 2 * pairs_per_row)
    for index, result in enumerate(explanations):
        show_image(figure.add_subplot(grid[2 * index]), result.picture, "\n".join(result.format_labels()))
        title = result.method + (f" at layer {result.layer}" if result.layer else "") + f"\nfor {result.label}"
        show_image(figure.add_subplot(grid[2 * index + 1]), result.overlay, title)
    colors = ScalarMappable(cmap=LinearSegmentedColormap.from_list("heat", _COLORMAP / 255))
    figure.colorbar(colors, ax=figure.axes, shrink=0.8, label="Evidence, relative to the image's maximum")
