"""The per-layer cost table of a network."""

import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lamina import models
from lamina.analysis.layer_stats import Layer, LayerStats
from lamina.analysis.model_context import ModelLike, find_architecture, resolve_model, validate_input_shape
from lamina.analysis.plotting import DrawableTable, LazyFigure, plot_by_layer
from lamina.core import get_rng_state, scheduler, set_rng_state
from lamina.errors import SettingsError
from lamina.formatting import format_table
from lamina.graph import Shape
from lamina.nn import Module
from lamina.tasks.loading import is_onnx_path

_COSTS = "parameters", "macs", "activation_bytes"


@dataclass(frozen=True, repr=False)
class Summary(DrawableTable):
    """Shapes and costs for one image. `summary["layer4"]` finds any layer, containers included."""

    input_shape: Shape
    layers: tuple[Layer, ...]
    """All but pure containers, in the order in which they return."""
    _stats: LayerStats

    @property
    def parameters(self) -> int:
        """The parameter count. Shared parameters count once."""
        return sum(layer.parameters for layer in self.layers)

    @property
    def macs(self) -> int:
        """Multiply-accumulates of convolutions and matrix products."""
        return sum(layer.macs for layer in self.layers)

    @property
    def activation_bytes(self) -> int:
        """The size of all layer outputs, as if none were fused or reused."""
        return sum(layer.activation_bytes for layer in self.layers)

    def __getitem__(self, name: str) -> Layer:
        return self._stats[name]

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        totals = {total: getattr(self, total) for total in _COSTS}
        return {"input_shape": list(self.input_shape), **totals, "layers": [layer.to_dict() for layer in self.layers]}

    def __repr__(self) -> str:
        def format_costs(item: Layer | Summary) -> list[str]:
            counts = item.parameters, item.macs, round(item.activation_bytes / 1024)
            return [f"{count:,}" if count else "" for count in counts]

        def format_shape(shape: Shape) -> str:
            return "x".join(map(str, shape))

        rows = [["(input)", "", format_shape(self.input_shape), "", "", "", "", ""]]
        for layer in self.layers:
            field_cells = [f"{value:g}" if value else "" for value in (layer.receptive_field, layer.stride)]
            rows.append([layer.name, layer.kind, format_shape(layer.output_shape), *format_costs(layer), *field_cells])
        rows.append(["total", "", "", *format_costs(self), "", ""])
        header = "layer", "kind", "output", "parameters", "MACs", "output KiB", "field", "stride"
        return format_table(header, rows, numeric=range(2, len(header)))

    def _draw_figure(self, figure: LazyFigure) -> None:
        layers = [layer for layer in self.layers if layer.macs] or self.layers
        titles = {
            "parameters": f"Parameters: {self.parameters:,}",
            "macs": f"Multiply-accumulates: {self.macs:,}",
            "activation_bytes": "Bytes of output",
            "receptive_field": "Receptive field, in pixels",
        }
        figure.set_size_inches(10, 6)
        for axes, (attribute, title) in zip(figure.subplots(2, 2, sharex=True).flat, titles.items(), strict=True):
            values = [getattr(layer, attribute) or 0 for layer in layers]
            plot_by_layer(axes, [layer.name for layer in layers], values, title, log=False)


def _merge_nested_layers(layers: Sequence[Layer], depth: int) -> Iterator[Layer]:
    """Adds the costs of the layers below `depth` to their ancestor at `depth`, which follows them in `layers`."""
    subtree: list[Layer] = []
    for layer in layers:
        subtree.append(layer)
        if layer.depth <= depth:
            costs: dict[str, Any] = {cost: sum(getattr(member, cost) for member in subtree) for cost in _COSTS}
            yield replace(layer, is_container=layer.is_container and layer.depth < depth, **costs)
            subtree.clear()


def summary(model: ModelLike, input_shape: Sequence[int] | None = None, *, depth: int | None = None) -> Summary:
    """Each layer's output shape, parameters, multiply-accumulates, memory, receptive field and stride.

    `input_shape` is that of one image, and a bare module needs it. Nothing is downloaded and no arithmetic runs.
    `depth` limits the nesting: 1 lists the model's direct submodules, each with the costs of everything inside it.
    """
    if depth is not None and operator.index(depth) < 1:
        raise SettingsError(f"depth must be at least 1, not {depth}. Omit it to list every layer.")
    if entry := find_architecture(model):
        shape = entry.input_shape if input_shape is None else validate_input_shape(input_shape)
        random_state = get_rng_state()
        with scheduler.capture_scope():  # so that the weights are never initialized
            module: Module = models.create(entry.name, in_channels=shape[0])
        set_rng_state(random_state)
    elif isinstance(model, str | os.PathLike) and is_onnx_path(model):  # it needs no preprocessing or class names
        from lamina.tasks.onnx_import import ImageNetwork

        module = network = ImageNetwork(model)
        shape = network.resolve_input_shape() if input_shape is None else validate_input_shape(input_shape)
    else:
        context = resolve_model(model)
        module, shape = context.module, context.resolve_input_shape(input_shape)
    stats = LayerStats(module, (1, *shape))
    *inner, root = stats.layers if depth is None else _merge_nested_layers(stats.layers, depth)
    layers = [layer for layer in inner if not layer.is_container]
    if root.macs or root.parameters or not layers or root.output_shape != layers[-1].output_shape:
        layers.append(root)
    return Summary(shape, tuple(layers), stats)
