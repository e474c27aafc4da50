"""The inputs that maximize or minimize a channel or a class: an optimized image, and images of a data set."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from lamina.analysis.activation_maximization import maximize_activation
from lamina.analysis.hooks import compute_layer_output, inspection_scope
from lamina.analysis.layer_stats import Layer, compute_layer_stats
from lamina.analysis.model_context import (
    ModelContext,
    ModelLike,
    choose_batch_size,
    resolve_model,
    resolve_samples,
    to_float_array,
    validate_index,
)
from lamina.analysis.plotting import Drawable, LazyFigure, show_image, to_rgb
from lamina.autograd import grad
from lamina.core import Tensor, enable_grad, no_grad, tensor, wrap_node
from lamina.core.devices import get_module_device
from lamina.core.tape import TapeEntry
from lamina.errors import DataError, ModelError, SettingsError
from lamina.graph import Array, Shape
from lamina.ops.elementwise import RELU
from lamina.ops.movement import RESHAPE


@dataclass(frozen=True, eq=False)
class Example:
    """An input and the response to it, taken before any ReLU that ends the layer."""

    name: str
    response: float
    picture: Array = field(repr=False)
    """uint8 height x width x RGB. A data set's image is cropped to the receptive field of the response."""


@dataclass(frozen=True, eq=False)
class Features(Drawable):
    """What one channel or class responds to."""

    unit: str
    optimized: Example | None
    most: tuple[Example, ...]
    least: tuple[Example, ...]

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON, without the images."""
        examples = {"most": self.most, "least": self.least}
        lists = {key: [{"name": x.name, "response": x.response} for x in examples[key]] for key in examples}
        return {"unit": self.unit, "response": self.optimized.response if self.optimized else None, **lists}

    def _draw_figure(self, figure: LazyFigure) -> None:
        count, left = len(self.most), 2 if self.optimized else 0
        figure.set_size_inches(max(1.8 * (left + count), 4.5), 4.5)
        figure.suptitle(self.unit)
        grid = figure.add_gridspec(2, left + count)
        if self.optimized:
            title = f"{self.optimized.name}: {self.optimized.response:.3g}"
            show_image(figure.add_subplot(grid[:, :2]), self.optimized.picture, title)
        for row, key in enumerate(("most", "least")):
            for column, example in enumerate(getattr(self, key), left):
                show_image(figure.add_subplot(grid[row, column]), example.picture, f"{key}: {example.response:.3g}")


def features(
    model: ModelLike,
    layer: str | None = None,
    channel: int | None = None,
    *,
    label: str | int | None = None,
    least: bool = False,
    data: Any = None,
    count: int = 6,
    steps: int = 256,
    seed: int = 0,
    input_shape: Sequence[int] | None = None,
) -> Features:
    """The input that maximizes, or with `least` minimizes, a `channel` of a `layer`, or the class `label`.

    `layer` defaults to the last spatial feature map. With `data`, it also finds the `count` images with the highest and
    lowest activations; `steps=0` then skips the optimization. A bare module receives pixels from 0 to 1.
    """
    if (channel is None) == (label is None) or (label is not None and layer is not None):
        raise SettingsError("Choose either a channel, with its layer, or a class label.")
    if count < 1 or seed < 0 or steps < (1 if data is None else 0):
        raise SettingsError(f"count and steps must be positive and seed non-negative: {count=}, {steps=}, {seed=}.")
    context = resolve_model(model, keep_device=True)
    if input_shape is None and context.is_preprocessed(data):
        input_shape = data.shape[1:]
    shape = context.resolve_input_shape(input_shape)
    stats = compute_layer_stats(context.module, shape)
    if label is not None:
        index = context.resolve_class(label, stats.layers[-1].output_shape[0])
        if len(context.classes) == 2 and stats.layers[-1].output_shape[0] == 1:
            raise SettingsError("The model has one output for two classes. Use channel 0 of its last layer.")
        unit, title = _Unit(context, stats.layers[-1], index), f"class {context.get_class_name(index)}"
    else:
        selected = stats.select_layer(layer)
        if selected is None or channel is None:
            raise SettingsError("This network has no feature maps. Name a layer that `lamina summary` lists.")
        index = validate_index("channel", channel, selected.output_shape[0])
        unit, title = _Unit(context, selected, index), f"{selected.name}, channel {index}"
    with inspection_scope(context.module), enable_grad():
        extremes = ((), ()) if data is None else unit.find_extremes(data, shape, count)
        return Features(title, unit.optimize_input(shape, least, steps, seed) if steps else None, *extremes)


def _skip_final_relu(output: Tensor) -> Tensor:
    """An inactive ReLU has zero gradient, and maps all negative responses to the same value."""
    entry = output._entry
    while isinstance(entry, TapeEntry) and entry.op is RESHAPE and entry.inputs[0].shape == output.shape:
        entry = entry.parents[0]
    if not isinstance(entry, TapeEntry) or entry.op is not RELU or not isinstance(entry.parents[0], TapeEntry):
        return output
    preactivation = wrap_node(entry.inputs[0])
    preactivation._entry, preactivation._requires_grad = entry.parents[0], True
    return preactivation


@dataclass(frozen=True)
class _Unit:
    context: ModelContext
    layer: Layer
    channel: int

    def _compute_outputs(self, inputs: Tensor) -> Tensor:
        return _skip_final_relu(compute_layer_output(self.context.module, inputs, self.layer.name))

    def _compute_responses(self, batch: Array) -> Array:
        responses = self._compute_outputs(tensor(batch, requires_grad=True))
        with no_grad():
            responses = responses.detach()[:, self.channel]  # releases the tape before anything runs
        return responses.numpy()

    def optimize_input(self, shape: Shape, minimize: bool, steps: int, seed: int) -> Example:
        preprocessing = self.context.preprocessing
        statistics = (preprocessing.mean, preprocessing.std) if preprocessing else (0, 1)
        mean, std = (np.array(x, np.float32).reshape(-1, 1, 1) for x in statistics)
        weights = np.zeros((1, *self.layer.output_shape), np.float32)
        weights[0, self.channel] = -1 if minimize else 1
        direction = tensor(weights, device=get_module_device(self.context.module))

        def normalize_image(image: Array) -> Array:
            return np.asarray((image - mean) / std if preprocessing else image)[None]

        def compute_gradient(image: Array) -> Array:
            inputs = tensor(normalize_image(image), requires_grad=True)
            outputs = self._compute_outputs(inputs)
            gradient = grad(outputs, inputs, direction, allow_unused=True)[0] if outputs.requires_grad else None
            if gradient is None:
                raise ModelError(f"No gradient flows from {self.layer.name} to the image. Remove no_grad and detach.")
            del outputs  # only their gradient is needed
            return np.asarray(gradient.numpy()[0] / std if preprocessing else gradient.numpy()[0])

        image = maximize_activation(compute_gradient, shape, steps, seed)
        responses = self._compute_responses(normalize_image(image))
        response = float(responses.min() if minimize else responses.max())  # of one position, as for the data's images
        return Example("optimized for the minimum" if minimize else "optimized", response, to_rgb(image))

    def find_extremes(self, data: Any, shape: Shape, count: int) -> tuple[tuple[Example, ...], tuple[Example, ...]]:
        most: list[Example] = []
        least: list[Example] = []
        images, size = self._iterate_inputs(data), choose_batch_size(shape)
        while batch := list(islice(images, size)):
            padded = [inputs for _, inputs in batch] + [batch[0][1]] * (size - len(batch))  # one shape, one plan
            for (name, inputs), responses in zip(batch, self._compute_responses(np.stack(padded)), strict=False):
                for best, sign in (most, 1), (least, -1):
                    if len(best) < count or np.max(sign * responses) > sign * best[-1].response:
                        best.append(self._make_example(name, inputs, responses, int(np.argmax(sign * responses))))
                        best[:] = (heapq.nlargest if sign > 0 else heapq.nsmallest)(count, best, lambda x: x.response)
        if not most:
            raise DataError("The data holds no readable image. Run `lamina check` on it.")
        return tuple(most), tuple(least)

    def _iterate_inputs(self, data: Any) -> Iterator[tuple[str, Array]]:
        if self.context.is_preprocessed(data):
            yield from ((f"images[{index}]", inputs) for index, inputs in enumerate(to_float_array(data)))
            return
        samples = resolve_samples(data)
        for index in range(len(samples)):
            with suppress(DataError):
                yield samples.name(index), self.context.prepare_input(samples.image(index))

    def _make_example(self, name: str, inputs: Array, responses: Array, index: int) -> Example:
        position = [0, 0, *map(int, np.unravel_index(index, responses.shape))] if responses.size > 1 else []
        image = self.context.render_input(inputs)
        if position and self.layer.axis_fields:
            axes = zip(self.layer.axis_fields, inputs.shape[1:], strict=True)
            slices: Any = [field.get_input_slice(position[field.axis or 0], length) for field, length in axes]
            image = image[(slice(None), *slices)[-2:]]
        return Example(name, float(responses.flat[index]), image)
