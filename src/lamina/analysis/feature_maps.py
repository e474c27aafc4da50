"""A layer's weights and outputs as arrays: the first filters, feature maps, and a convolution's dense matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lamina.analysis.hooks import compute_layer_output, inspection_scope, run_module
from lamina.analysis.layer_stats import compute_layer_stats
from lamina.analysis.model_context import ModelLike, ensure_on_cpu, resolve_model, validate_input_shape
from lamina.analysis.plotting import Drawable, LazyFigure, draw_numbered_tiles, rescale_to_unit, to_rgb
from lamina.core import no_grad, tensor, wrap_node
from lamina.errors import ModelError, SettingsError
from lamina.graph import Array
from lamina.nn import Module

_MAX_TILES = 512
MAX_MATRIX_ENTRIES = 1 << 26


@dataclass(frozen=True, eq=False)
class Maps(Drawable):
    """One tile per channel, numbered from 0, each normalized separately."""

    title: str
    values: Array = field(repr=False)
    """Filters are count x channels x height x width; activations have the layer's output shape."""
    tiles: Sequence[Array] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON, without the values."""
        return {"title": self.title, "shape": list(self.values.shape)}

    def _draw_figure(self, figure: LazyFigure) -> None:
        suffix = f" (the first {len(self.tiles)})" if 1 < len(self.tiles) < len(self.values) else ""
        draw_numbered_tiles(figure, self.tiles, self.title + suffix)


def first_filters(model: ModelLike, input_shape: Sequence[int] | None = None) -> Maps:
    """The weights of the layer that reads the image, with zero as mid-gray. A dense layer's rows become images."""
    context = resolve_model(model)
    shape = context.resolve_input_shape(input_shape)
    node = compute_layer_stats(context.module, shape).first_weights
    if node is None or (len(node.shape) == 2 and node.shape[1] != math.prod(shape)):
        raise ModelError("No convolution or dense layer reads the image itself, so there are no filters to draw.")
    weights = wrap_node(node).numpy()
    weights = weights.reshape(-1, *shape) if weights.ndim == 2 else weights
    tiles = [to_rgb(0.5 + kernel / (2 * abs(kernel).max() or 1)) for kernel in weights[:_MAX_TILES, : shape[0]]]
    return Maps(f"The {len(weights)} filters of the first layer", weights, tiles)


def activation_maps(model: ModelLike, image: Any, layer: str | None = None) -> Maps:
    """The output of each channel of `layer`, by default the last spatial feature map, for one image."""
    context = resolve_model(model, keep_device=True)
    inputs = context.prepare_input(image)
    selected = compute_layer_stats(context.module, inputs.shape).select_layer(layer)
    if selected is None:
        raise ModelError("This network has no convolutional feature maps. Name a layer that `lamina summary` lists.")
    with inspection_scope(context.module), no_grad():
        maps = compute_layer_output(context.module, tensor(inputs[None]), selected.name).numpy()[0]
    planes = maps[:_MAX_TILES] if selected.is_map else [maps.reshape(1, -1)]
    return Maps(f"The outputs of {selected.name}", maps, [to_rgb(rescale_to_unit(np.asarray(x))[None]) for x in planes])


def dense_matrix(layer: Module, input_shape: Sequence[int]) -> Array:
    """The matrix `m` with `layer(x).flatten() == m @ x.flatten() + bias`, for one input of `input_shape`.

    `layer` is a convolution of any kind, stride, dilation, groups and padding, or any other linear module.
    """
    layer, shape = ensure_on_cpu(layer), validate_input_shape(input_shape)
    size = math.prod(shape)

    def compute_outputs(inputs: Array) -> Array:
        return run_module(layer, tensor(inputs.astype(np.float32).reshape(-1, *shape))).flatten(1).numpy()

    with inspection_scope(layer), no_grad():
        bias = compute_outputs(np.zeros(size))
        if size * bias.size > MAX_MATRIX_ENTRIES:
            raise SettingsError(f"The matrix would be {bias.size:,} x {size:,}. Use a smaller input or fewer channels.")
        impulses = (np.eye(min(256, size - start), size, start) for start in range(0, size, 256))
        matrix: Array = np.concatenate([compute_outputs(batch) - bias for batch in impulses]).T
        probes = np.random.default_rng(0).standard_normal((2, size))
        expected = compute_outputs(probes)
    if not abs(probes @ matrix.T + bias - expected).max() <= 1e-3 * abs(expected).max():
        raise SettingsError(f"This {type(layer).__name__} is not linear, so it has no matrix. Remove its activations.")
    return matrix
