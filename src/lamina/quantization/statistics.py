"""The statistics of a layer's input, and the ways to quantize the layer that follow from them."""

import math
from typing import Any, NamedTuple

import numpy as np

from lamina.core import Tensor, apply, tensor
from lamina.graph import Array
from lamina.ops.quantization import MAX_LEVEL, QuantizationParams
from lamina.quantization.layers import Layer, QuantizedLayer, quantize_weight

_CLIP_FACTORS = (1.0, 0.6)  # of the median sample's largest magnitude
_HEADROOM = 0.5
_MIN_SCALE = 1e-30
# Of the mean over channels. An input channel that is inactive on the samples must keep a usable range.
_MIN_RELATIVE_INPUT, _MIN_RELATIVE_WEIGHT = 0.1, 0.01


class Variant(NamedTuple):
    """One quantization of a layer's weight, and the quantizations of its input that may go with it."""

    quantized: QuantizedLayer
    perturbation: list[Tensor]  # the change of the weight and the bias
    input_params: list[QuantizationParams]


def apply_layer(layer: Layer, x: Tensor, *parameters: Tensor) -> Tensor:
    assert layer.node.op is not None
    return apply(layer.node.op, x, *parameters, attrs=layer.node.attrs)


def _make_params(low: float, high: float) -> QuantizationParams:
    low, high = min(low, 0.0), max(high, 0.0)  # so that padding is exact
    scale = float(np.float32(max((high - low) / MAX_LEVEL, _MIN_SCALE)))
    return QuantizationParams(scale, min(round(-low / scale), MAX_LEVEL))


def _extrapolate_maximum(maxima: Array) -> float:
    """Leaves room for new samples, in proportion to the tail. A hard bound, such as ReLU's, has no tail."""
    return float(maxima.max() + _HEADROOM * (maxima.max() - np.median(maxima)))


def _list_input_params(minima: Array, maxima: Array) -> list[QuantizationParams]:
    """The whole range, and narrower ones that clip outliers. The arguments have a row for each sample."""
    low, high = -_extrapolate_maximum(-minima.min(1)), _extrapolate_maximum(maxima.max(1))
    median = float(np.median(np.maximum(-minima, maxima).max(1)))
    limits = [math.inf, *[factor * median for factor in _CLIP_FACTORS if median]]
    return [_make_params(max(low, -limit), min(high, limit)) for limit in limits]


def _compute_equalizing_gain(input_magnitudes: Array, weight: Array) -> Array:
    """Gives each channel the same magnitude in the input as in the weight, as SmoothQuant does.

    One scale covers all input channels, in the input and in a filter, so an outlier channel coarsens the others.
    """
    filters = np.abs(weight).reshape(*weight.shape[:2], -1).max(2)
    weight_magnitudes = np.sqrt(np.square(filters, dtype=float).mean(0))
    input_magnitudes = np.maximum(input_magnitudes, _MIN_RELATIVE_INPUT * input_magnitudes.mean() or 1)
    weight_magnitudes = np.maximum(weight_magnitudes, _MIN_RELATIVE_WEIGHT * weight_magnitudes.mean() or 1)
    gain = np.sqrt(weight_magnitudes / input_magnitudes)
    return np.asarray(gain / np.median(gain), np.float32)


class InputStatistics:
    def __init__(self, layer: Layer) -> None:
        self._layer, self._minima, self._maxima = layer, list[Array](), list[Array]()
        self._total: Any = 0
        self._row_count = 0

    @staticmethod
    def reduce_input(x: Tensor, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Records the minimum and maximum of each sample and channel, and the mean over axis 0."""
        if x.ndim == 4:
            return x.amin((2, 3)), x.amax((2, 3)), x.mean(0, keepdim=True)
        rows = x.reshape(math.gcd(batch_size, len(x)), -1, x.shape[1])  # a linear layer may have a row per pixel
        return rows.amin(1), rows.amax(1), x.mean(0, keepdim=True)

    def add_batch(self, minima: Tensor, maxima: Tensor, mean: Tensor) -> None:
        self._minima.append(np.array(minima))
        self._maxima.append(np.array(maxima))
        self._total, self._row_count = self._total + np.array(mean) * len(minima), self._row_count + len(minima)

    def list_variants(self) -> list[Variant]:
        if not self._layer.has_integer_kernel:
            return [self._make_variant(None, [])]
        minima, maxima, weight = np.concatenate(self._minima), np.concatenate(self._maxima), self._layer.weight
        gain = _compute_equalizing_gain(np.maximum(-minima, maxima).max(0), weight)
        return [
            self._make_variant(None, _list_input_params(minima, maxima)),
            self._make_variant(
                gain.reshape(-1, *[1] * (weight.ndim - 2)), _list_input_params(minima * gain, maxima * gain)
            ),
        ]

    def _make_variant(self, input_gain: Array | None, input_params: list[QuantizationParams]) -> Variant:
        quantized = quantize_weight(self._layer, input_gain)
        weight_error = tensor(quantized.compute_weight_error())
        if self._layer.is_transposed:  # it has no bias operand
            return Variant(quantized, [weight_error], input_params)
        shift = apply_layer(self._layer, tensor(self._total / self._row_count), weight_error)
        correction = -np.array(shift).reshape(len(weight_error), -1).mean(1)
        return Variant(quantized._replace(bias_correction=correction), [weight_error, tensor(correction)], input_params)
