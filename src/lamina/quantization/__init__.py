"""Post-training quantization: int8 weights with a scale per channel, and uint8 inputs with a scale per tensor."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lamina.capture.graph import BATCH_SIZE, TensorSpec
from lamina.capture.tracer import capture_graph
from lamina.errors import SettingsError, UnsupportedError
from lamina.nn import Module
from lamina.ops.quantization import DEQUANTIZE, FAKE_QUANTIZE
from lamina.quantization.batches import read_samples
from lamina.quantization.calibration import Calibration
from lamina.quantization.graph_editor import build_module
from lamina.quantization.layers import find_layers, fold_batch_norms, insert_quantizers
from lamina.quantization.selection import select_quantizers

MAX_ERROR, MAX_SAMPLES = 0.05, 256
_MAX_BATCH_SIZE, _MAX_BATCH_FLOATS = 32, 2**26  # the second bounds all activations of a batch
# Held out to measure errors, each to about 20%. Too few samples serve for both the ranges and the errors.
_MAX_TEST_SAMPLES, _MIN_SPLIT_SAMPLES = 64, 16
_BUDGET_MARGIN = 0.9


class Quantization(NamedTuple):
    """The result of `quantize_with_report`."""

    module: Module
    error: float
    """Measured on held-out calibration samples, as `max_error` is defined."""
    sample_count: int
    layer_count: int
    """The convolutions and linear layers."""
    int8_weight_count: int
    """The layers with int8 weights."""
    int8_input_count: int
    """Those of them whose input is quantized too."""


def check_limits(max_error: float, max_samples: int) -> None:
    if not max_error > 0 or max_samples < 1:
        raise SettingsError(f"max_error and max_samples must be positive, not {max_error} and {max_samples}.")


def quantize_with_report(
    module: Module, batches: Iterable[Any], *, max_error: float = MAX_ERROR, max_samples: int = MAX_SAMPLES
) -> Quantization:
    """Like `quantize`, but also returns the measured error and the layer counts."""
    if not isinstance(module, Module):
        raise TypeError(f"quantize takes a lamina module, such as a classifier's .module, not {type(module).__name__}.")
    check_limits(max_error, max_samples)
    samples = read_samples(module, batches, max_samples)
    specs = [TensorSpec((BATCH_SIZE, *x.shape[1:]), x.dtype.name) for x in samples]
    graph = capture_graph(module, *specs, single_output=False)
    if DEQUANTIZE in graph.ops or FAKE_QUANTIZE in graph.ops:
        raise UnsupportedError("This model is quantized already. Quantize the float32 model that it came from.")
    graph = fold_batch_norms(graph)
    if not (layers := find_layers(graph)):
        raise UnsupportedError(f"{type(module).__name__} has no float32 convolution or linear layer to quantize.")

    sample_floats = sum(node.size for node in graph.instantiate_nodes(1) if node.op)
    size, sample_count = min(max(1, _MAX_BATCH_FLOATS // sample_floats), _MAX_BATCH_SIZE), len(samples[0])
    order = np.random.default_rng(0).permutation(sample_count)
    test_count = min(sample_count // 2, _MAX_TEST_SAMPLES) if sample_count >= _MIN_SPLIT_SAMPLES else 0
    fit_batches, test_batches = [
        [[x[indices[start : start + size]] for x in samples] for start in range(0, len(indices), size)]
        for indices in (order[test_count:], order[:test_count])
    ]
    del samples
    calibration = Calibration(graph, layers, fit_batches, test_batches or fit_batches)
    candidates, budget = calibration.measure_candidates(), max_error**2
    while True:  # the estimates ignore interactions between quantizers, so the whole is measured too
        selected, estimate = select_quantizers(candidates, budget)
        quantized = insert_quantizers(graph, selected)
        if (error := calibration.measure_error(quantized) if selected else 0.0) <= max_error:
            break
        budget = estimate * _BUDGET_MARGIN * (max_error / error) ** 2 if estimate and math.isfinite(error) else -1
    result = build_module(
        quantized, module, training_error="it is quantized, so train the float32 model that it came from"
    )
    input_count = sum(layer.input_params is not None for layer in selected)
    return Quantization(result, error, sample_count, len(layers), len(selected), input_count)


def quantize(
    module: Module, batches: Iterable[Any], *, max_error: float = MAX_ERROR, max_samples: int = MAX_SAMPLES
) -> Module:
    """Returns an int8 copy of `module` for inference, calibrated on the first `max_samples` samples of `batches`.

    A batch is a tensor, an array, or a tuple that starts with the module's inputs, as a `DataLoader` yields. Layers
    stay float32 as needed to keep the root-mean-square error of the outputs below `max_error` times their standard
    deviation. The result takes inputs of the calibrated size, in batches of any length.
    """
    return quantize_with_report(module, batches, max_error=max_error, max_samples=max_samples).module
