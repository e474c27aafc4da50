"""The measurements of `diagnose`, and the findings derived from them."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lamina.analysis.plotting import DrawableTable, LazyFigure, plot_by_layer
from lamina.formatting import format_table, replace_non_finite

_MAX_SCALE_RATIO = 1000  # the ratio of magnitudes between the first and last layers that hinders training
_MAX_DEAD, _MAX_SATURATED, _MIN_LABEL_AGREEMENT = 0.2, 0.5, 0.9
_MAX_OUTPUT_SHIFT_ERROR = 0.5  # below it, a shift changes only labels that were nearly tied
_MAX_LAYER_ROWS, _MAX_UNIT_ROWS = 20, 8
_GRADIENT_REMEDY = "Use ReLU with He initialization, BatchNorm or shortcuts."


@dataclass(frozen=True)
class LayerHealth:
    """The measurements at one layer's output."""

    name: str
    activation: float
    """The root mean square of its outputs."""
    gradient: float | None
    """The L2 norm of one image's gradient at its output, or None if no gradient reaches it."""
    shift_error: dict[int, float]
    """For each shift, the RMS difference from the shifted output over its standard deviation: 0 is equivariant.

    Only positions whose receptive field lies inside the image count, and the error is NaN if there is none. An output
    without spatial axes is compared unshifted, so 0 is invariant.
    """


@dataclass(frozen=True)
class Units:
    """The channels of one ReLU, sigmoid or tanh."""

    name: str
    kind: str
    count: int
    dead: float | None
    """The fraction of a ReLU's channels that are zero everywhere in every image."""
    saturated: float | None
    """The fraction of a sigmoid's or tanh's outputs whose derivative is below 0.1 of the maximum."""
    is_gate: bool = False
    """Whether it acts on a 1x1 map before later feature maps, as in squeeze-and-excitation.

    Healthy networks have many dead or saturated gate units, so `findings` ignores them.
    """


@dataclass(frozen=True, repr=False)
class Diagnosis(DrawableTable):
    """Activation and gradient statistics by layer, and the network's sensitivity to shifts."""

    images: int
    layers: tuple[LayerHealth, ...]
    units: tuple[Units, ...]
    same_label: dict[int, float]
    """For each shift to the right, in pixels, the fraction of images that keep their label."""

    @property
    def findings(self) -> list[str]:
        """What is wrong, with remedies. Empty for a healthy network."""
        return [*self._check_magnitudes(), *self._check_units(), *self._check_shifts()]

    @property
    def _feature_units(self) -> list[Units]:
        return [units for units in self.units if not units.is_gate]

    def _check_magnitudes(self) -> Iterator[str]:
        if non_finite := [layer.name for layer in self.layers if not math.isfinite(layer.activation)]:
            yield f"Outputs are infinite or not a number from {non_finite[0]} on. Check the weights and learning rate."
            return
        if len(self.layers) > 1:
            first, last = self.layers[0], self.layers[-2]  # the logits have a different scale
            sizes = f"from {first.activation:.2g} at {first.name} to {last.activation:.2g} at {last.name}"
            if last.activation > first.activation * _MAX_SCALE_RATIO:
                yield f"Activations explode, {sizes}. Use He initialization or BatchNorm."
            elif last.activation < first.activation / _MAX_SCALE_RATIO:
                yield f"Activations fade, {sizes}. Use He initialization or BatchNorm."
        if reached := [(layer.name, layer.gradient) for layer in self.layers if layer.gradient is not None]:
            (start, early), (end, late) = reached[0], reached[-1]
            sizes = f"in the backward pass, from {late:.2g} at {end} to {early:.2g} at {start}"
            if early < late / _MAX_SCALE_RATIO:
                yield f"Gradients vanish {sizes}, so the first layers barely learn. {_GRADIENT_REMEDY}"
            elif not early <= late * _MAX_SCALE_RATIO:
                yield f"Gradients explode {sizes}, so training will be unstable. {_GRADIENT_REMEDY}"

    def _check_units(self) -> Iterator[str]:
        if dead := [(u.dead, u.name) for u in self._feature_units if u.dead and u.dead > _MAX_DEAD]:
            fraction, name = max(dead)
            yield (
                f"Dead ReLU units: {fraction:.0%} of those of {name} never fire on these {self.images} images"
                f"{_format_layer_count(len(dead))}. Lower the learning rate, or use BatchNorm or LeakyReLU."
            )
        saturated = [(u.saturated, u.name) for u in self._feature_units if u.saturated and u.saturated > _MAX_SATURATED]
        if saturated:
            fraction, name = max(saturated)
            yield (
                f"Saturated units: {fraction:.0%} of the outputs of {name} are in its flat region, which passes little "
                f"gradient{_format_layer_count(len(saturated))}. Normalize its input, reduce its weights, or use ReLU."
            )

    def _check_shifts(self) -> Iterator[str]:
        large = [shift for shift, error in self.layers[-1].shift_error.items() if error > _MAX_OUTPUT_SHIFT_ERROR]
        if shift := next((shift for shift in large if self.same_label.get(shift, 1) < _MIN_LABEL_AGREEMENT), None):
            yield (
                f"A shift of {shift} px changes the label of {1 - self.same_label[shift]:.0%} of the images. "
                "Train with larger shifts (--shift), and end the network with a global pool if it has none."
            )

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: a number that is not finite becomes None."""
        fields: dict[str, Any] = replace_non_finite(asdict(self))
        return fields | {"findings": self.findings}

    def __repr__(self) -> str:
        sections = [self._format_layer_table(), self._format_unit_table()]
        verdict = "\n".join(self.findings) or f"No problems found on {self.images} images."
        return "\n\n".join([*filter(None, sections), verdict])

    def _format_layer_table(self) -> str:
        shifts = list(self.layers[0].shift_error)
        layers = _sample_evenly(self.layers, _MAX_LAYER_ROWS)
        rows = [
            [x.name, format(x.activation, ".3g"), _format_cell(x.gradient, ".3g")]
            + [_format_cell(x.shift_error.get(shift), ".2f").replace("nan", "-") for shift in shifts]
            for x in layers
        ]
        if self.same_label:
            rows.append(["same label", "", "", *[_format_cell(self.same_label.get(shift), ".0%") for shift in shifts]])
        header = ["layer", "activation", "gradient", *[f"shift {shift}" for shift in shifts]]
        lines = [format_table(header, rows, numeric=range(1, len(header)))]
        if len(layers) < len(self.layers):
            lines.append(f"{len(layers)} of {len(self.layers)} layers, evenly spaced; --json and .layers have all.")
        if shifts:
            lines.append("shift N: the error away from the border when the image moves N px; 0 is exactly equivariant.")
        if any("-" in row[3:] for row in rows):
            lines.append("-: not measured, since every receptive field reaches the border.")
        return "\n".join(lines)

    def _format_unit_table(self) -> str:
        all_units = self._feature_units
        worst = heapq.nlargest(_MAX_UNIT_ROWS, all_units, key=_get_inactive_fraction)
        rows = [
            [u.name, u.kind, str(u.count), _format_cell(u.dead, ".0%"), _format_cell(u.saturated, ".0%")]
            for u in all_units
            if u in worst
        ]
        table = format_table(("units", "kind", "channels", "dead", "saturated"), rows, numeric=(2, 3, 4))
        note = f"\nThe worst {len(worst)} of {len(all_units)} activations." if len(worst) < len(all_units) else ""
        return table + note if rows else ""

    def _draw_figure(self, figure: LazyFigure) -> None:
        figure.set_size_inches(11, 7.5)
        (forward, backward), (unit_axes, shift_axes) = figure.subplots(2, 2)
        names = [layer.name for layer in self.layers]
        plot_by_layer(forward, names, [layer.activation for layer in self.layers], "Activation size")
        plot_by_layer(backward, names, [layer.gradient or 0 for layer in self.layers], "Gradient size")
        fractions = {units.name: _get_inactive_fraction(units) for units in self._feature_units}
        plot_by_layer(unit_axes, list(fractions), list(fractions.values()), "Fraction dead or saturated", log=False)
        unit_axes.set_ylim(-0.03, 1.03)
        measured = [layer for layer in self.layers if any(map(math.isfinite, layer.shift_error.values()))]
        shifts, title = self.layers[0].shift_error, "Error under a shift, away from the border (0 is equivariant)"
        for shift in shifts:
            errors = [layer.shift_error.get(shift, math.nan) for layer in measured]
            plot_by_layer(shift_axes, [layer.name for layer in measured], errors, title, log=False)
            agreement = f": {self.same_label[shift]:.0%} keep their label" if shift in self.same_label else ""
            shift_axes.lines[-1].set_label(f"{shift} px{agreement}")
        if shifts:
            shift_axes.set_ylim(-0.03, max(shift_axes.get_ylim()[1], 1))  # so that rounding error looks like 0
            figure.legend(loc="outside lower right", ncols=min(len(shifts), 3))
        else:
            shift_axes.set_axis_off()


def _get_inactive_fraction(units: Units) -> float:
    return units.dead or units.saturated or 0


def _sample_evenly[T](items: Sequence[T], max_count: int) -> Sequence[T]:
    """Returns at most `max_count` of `items`, the first and the last included."""
    if len(items) <= max_count:
        return items
    return [items[index * (len(items) - 1) // (max_count - 1)] for index in range(max_count)]


def _format_cell(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _format_layer_count(count: int) -> str:
    return f" (the worst of {count} such layers)" if count > 1 else ""
