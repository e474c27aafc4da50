"""Measures activations, gradients and shift equivariance, layer by layer."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np

from lamina import models
from lamina.analysis.diagnosis import Diagnosis, LayerHealth, Units
from lamina.analysis.hooks import compute_layer_outputs, inspection_scope, run_module
from lamina.analysis.layer_stats import Layer, compute_layer_stats
from lamina.analysis.model_context import (
    ModelContext,
    ModelLike,
    choose_batch_size,
    find_architecture,
    resolve_model,
    resolve_samples,
    to_float_array,
)
from lamina.autograd import grad
from lamina.core import Tensor, enable_grad, no_grad, tensor, wrap_node
from lamina.core.tape import collect_entries
from lamina.data import Preprocessing
from lamina.errors import DataError, SettingsError
from lamina.graph import Array
from lamina.nn import BatchNorm, Module
from lamina.ops.elementwise import RELU, SIGMOID, TANH
from lamina.tasks.classification.logits import as_logits
from lamina.tasks.classification.prediction import log_softmax

_MIN_RELATIVE_STD = 1e-3  # of an output's RMS; below it, rounding error would dominate the shift error


def diagnose(
    model: ModelLike, data: Any = None, labels: Any = None, *, images: int = 128, shifts: Sequence[int] | None = None
) -> Diagnosis:
    """Activation and gradient sizes by layer, dead and saturated units, and the effect of shifting the input.

    `data` is a data set (by default the embedded digits), or a batch that the module takes, with its `labels` if
    known. At most `images` of it are used. A zoo name without published weights means a new, untrained network.
    """
    if images < 2:
        raise SettingsError(f"diagnose needs at least 2 images, not {images}.")
    context, inputs, labels = _prepare_inputs(model, data, labels, images)
    module, width = context.module, inputs.shape[-1] if inputs.ndim > 2 else 0
    shifts = [shift for shift in (1, 2, 4, 8, 32) if shift <= width // 4] if shifts is None else list(shifts)
    if not all(0 < shift < width for shift in shifts):
        raise SettingsError(f"Shifts must be from 1 to {width - 1} pixels, not {shifts}.")
    stats = compute_layer_stats(module, inputs.shape[1:])
    layers = [layer for layer in stats.layers[:-1] if not layer.is_container] or stats.layers
    batches = np.array_split(np.arange(len(inputs)), math.ceil(len(inputs) / choose_batch_size(inputs.shape[1:])))
    accumulator = _LayerAccumulator({layer.name for layer in layers})
    with inspection_scope(module), np.errstate(all="ignore"):
        _use_batch_statistics_if_untrained(module)
        for batch in batches:
            accumulator.add_batch(module, inputs[batch], None if labels is None else labels[batch])
        errors = _compute_shift_errors(module, inputs[batches[0][:8]], layers, shifts)
        same_label = _compute_label_agreement(module, [inputs[batch] for batch in batches], shifts)
    health = tuple(accumulator.compute_health(name, errors[name]) for name in accumulator.activations)
    return Diagnosis(len(inputs), health, tuple(accumulator.compute_units()), same_label)


def _prepare_inputs(model: ModelLike, data: Any, labels: Any, count: int) -> tuple[ModelContext, Array, Array | None]:
    entry = find_architecture(model)
    if entry and not entry.tags:
        data, (channels, *size) = resolve_samples(data), entry.input_shape
        module = models.create(entry.name, num_classes=len(data.classes))
        preprocessing = Preprocessing.for_samples(data, size=tuple(size), channels=channels)
        context = ModelContext(module, preprocessing, data.classes)
    else:
        context = resolve_model(model)
    if context.is_preprocessed(data):
        if labels is not None and np.shape(labels) != (len(data),):
            raise DataError(f"{len(data)} images need as many labels, not shape {np.shape(labels)}.")
        inputs, labels = to_float_array(data)[:count], None if labels is None else np.asarray(labels)[:count]
    elif labels is not None:
        raise SettingsError("A data set has its own labels. Pass labels only with a tensor of inputs.")
    else:
        samples = resolve_samples(data)
        has_known_classes = set(samples.classes) <= set(context.classes)  # if not, the labels are dropped
        samples = samples.with_classes(context.classes) if has_known_classes else samples
        decoded = {}
        for index in np.random.default_rng(0).permutation(len(samples))[:count]:
            with suppress(DataError):
                decoded[index] = context.prepare_input(samples.image(index))
        inputs, labels = np.array(list(decoded.values())), samples.labels[list(decoded)] if has_known_classes else None
    if len(inputs) < 2 or inputs.ndim < 2:
        raise DataError("diagnose needs at least 2 readable images. Pass more, or run `lamina check` on the data.")
    return context, inputs, labels


def _use_batch_statistics_if_untrained(module: Module) -> None:
    """Running statistics that have seen no data would hide what the layer does in training."""
    for layer in module.modules():
        if isinstance(layer, BatchNorm) and layer.running_mean is not None:
            layer.training = not layer.running_mean.numpy().any()


def _compute_loss_gradient(logits: Array, labels: Array | None) -> Array:
    """The gradient of the cross-entropy with respect to `logits`, or a random direction if there are no labels."""
    if labels is None or logits.ndim != 2:
        return np.asarray(np.random.default_rng(0).standard_normal(logits.shape) / math.sqrt(logits[0].size))
    if labels.dtype.kind not in "iu" or not 0 <= labels.min() <= labels.max() < max(logits.shape[1], 2):
        raise DataError(f"Labels must be integers below the model's {logits.shape[1]} classes. Check them.")
    if logits.shape[1] == 1:
        return np.asarray(1 / (1 + np.exp(-logits)) - labels[:, None])
    gradients = np.exp(log_softmax(logits))
    gradients[np.arange(len(labels)), labels] -= 1
    return gradients


class _LayerAccumulator:
    """Accumulates each layer's measurements over batches."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self.activations: dict[str, list[float]] = defaultdict(list)
        self._gradients: dict[str, list[float]] = defaultdict(list)
        self._units: dict[tuple[str, str, bool], list[Array]] = defaultdict(list)

    def add_batch(self, module: Module, inputs: Array, labels: Array | None) -> None:
        with enable_grad():
            logits, outputs = compute_layer_outputs(module, tensor(inputs, requires_grad=True), self._names)
            logits = as_logits(logits)
        activations = list(_find_activations(logits, outputs))
        direction = tensor(_compute_loss_gradient(logits.detach().numpy(), labels).astype(np.float32))
        if logits.requires_grad and (differentiable := {name: x for name, x in outputs.items() if x.requires_grad}):
            gradients = grad(logits, list(differentiable.values()), direction, allow_unused=True)
            for name, gradient in zip(differentiable, gradients, strict=True):
                if gradient is not None:
                    self._gradients[name].append(
                        _compute_mean_square(gradient.numpy()) * gradient.numel() / len(inputs)
                    )
        for name, output in outputs.items():
            self.activations[name].append(_compute_mean_square(output.detach().numpy()))
        for name, kind, is_gate, output in activations:
            values = output.numpy()
            centered = 2 * values - 1 if kind == "sigmoid" else values
            mask = values != 0 if kind == "relu" else np.square(centered) > 0.9
            self._units[name, kind, is_gate].append(mask.mean(tuple(axis for axis in range(values.ndim) if axis != 1)))

    def compute_health(self, name: str, shift_error: dict[int, float]) -> LayerHealth:
        gradient = math.sqrt(np.mean(self._gradients[name])) if name in self._gradients else None
        return LayerHealth(name, math.sqrt(np.mean(self.activations[name])), gradient, shift_error)

    def compute_units(self) -> Iterator[Units]:
        for (name, kind, is_gate), batches in self._units.items():
            fractions = np.atleast_1d(np.mean(batches, 0))
            dead = float(np.mean(fractions == 0)) if kind == "relu" else None
            saturated = None if kind == "relu" else float(fractions.mean())
            yield Units(name, kind, len(fractions), dead, saturated, is_gate)


def _find_activations(logits: Tensor, outputs: dict[str, Tensor]) -> Iterator[tuple[str, str, bool, Tensor]]:
    """Yields the name, kind, `Units.is_gate` and output of each ReLU, sigmoid and tanh, functional calls included."""
    ordered = sorted(((x._node.sequence_number, name) for name, x in reversed(outputs.items())), key=itemgetter(0))
    used_names: set[str] = set()
    last_map = max((x._node.sequence_number for x in outputs.values() if math.prod(x.shape[2:]) > 1), default=-1)
    for entry in collect_entries([logits._entry]):
        if entry.op in (RELU, SIGMOID, TANH):
            index = bisect_right(ordered, entry.sequence_number, key=itemgetter(0))
            sequence_number, name = ordered[index - 1] if index else (-1, "the input")
            name = name if sequence_number == entry.sequence_number else f"{entry.op.name} after {name}"
            while name in used_names:
                name += "'"
            used_names.add(name)
            is_gate = set(entry.result.shape[2:]) == {1} and entry.sequence_number < last_map
            yield name, entry.op.name, is_gate, wrap_node(entry.result)


def _compute_mean_square(values: Array) -> float:
    """Summed in float64, without a copy."""
    flat = values.reshape(-1)
    return float(np.einsum("i,i", flat, flat, dtype=np.float64)) / flat.size


def _shift_inputs(inputs: Array, shift: int) -> Tensor:
    """Shifts to the right, with edge padding."""
    return tensor(inputs[..., (np.arange(inputs.shape[-1]) - shift).clip(0)])


def _compute_shift_errors(
    module: Module, inputs: Array, layers: Sequence[Layer], shifts: Sequence[int]
) -> dict[str, dict[int, float]]:
    """Returns `LayerHealth.shift_error` by layer name."""
    errors: dict[str, dict[int, float]] = defaultdict(dict)
    names = {layer.name for layer in layers}
    with no_grad():
        original = {name: x.numpy() for name, x in compute_layer_outputs(module, tensor(inputs), names)[1].items()}
        for shift in shifts:
            shifted = compute_layer_outputs(module, _shift_inputs(inputs, shift), names)[1]
            for layer in layers:
                if layer.name in original and layer.name in shifted:
                    outputs = original[layer.name], shifted[layer.name].numpy()
                    errors[layer.name][shift] = _compute_shift_error(*outputs, layer, shift, inputs.shape[-1])
    return errors


def _compute_shift_error(original: Array, shifted: Array, layer: Layer, shift: int, width: int) -> float:
    """Compares only the positions whose receptive field excludes the padding. Returns NaN if there is none."""
    min_std = _MIN_RELATIVE_STD * math.sqrt(_compute_mean_square(original))
    std = max(math.sqrt(_compute_mean_square(original - original.mean(0))), min_std)
    field = layer.axis_fields[-1] if layer.axis_fields else None
    if layer.is_map and (field is None or field.axis is not None):
        if field is None or field.axis is None or field.stride <= 0:
            return math.nan
        step, radius = shift / field.stride, (field.size - 1) / 2
        indices = np.arange(math.ceil(step), original.shape[field.axis])
        lower = indices - math.ceil(step)
        is_interior = field.center + lower * field.stride >= radius
        is_interior &= field.center + indices * field.stride + radius <= width - 1
        if not is_interior.any():
            return math.nan
        # A shift that is not a multiple of the stride falls between two positions of the original.
        lower, weight = lower[is_interior], math.ceil(step) - step
        original = (1 - weight) * original.take(lower, field.axis) + weight * original.take(lower + 1, field.axis)
        shifted = shifted.take(indices[is_interior], field.axis)
    return math.sqrt(_compute_mean_square(shifted - original)) / (std or 1)


def _compute_label_agreement(module: Module, batches: Sequence[Array], shifts: Sequence[int]) -> dict[int, float]:
    """For each shift, the fraction of the images that keep their label."""

    def compute_logits(shift: int) -> Array:
        with no_grad():
            return np.concatenate([run_module(module, _shift_inputs(batch, shift)).numpy() for batch in batches])

    def to_labels(logits: Array) -> Any:
        return logits.argmax(1) if logits.shape[1] > 1 else logits > 0

    original = compute_logits(0)
    shifts = shifts if original.ndim == 2 else ()
    return {shift: float(np.mean(to_labels(compute_logits(shift)) == to_labels(original))) for shift in shifts}
