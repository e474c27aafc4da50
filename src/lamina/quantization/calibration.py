"""Measures, on sample inputs, the output error that each way to quantize a layer causes.

A quantizer adds a perturbation `d` to a value. With `g`, the gradient of a random projection of the outputs, the mean
of `(g . d)^2` is the squared error at the outputs, to first order. So one backward pass measures all quantizers.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lamina.autograd import grad
from lamina.capture.graph import Graph, bind_batch_size
from lamina.core import Tensor, apply, enable_grad, no_grad, tensor, wrap_node
from lamina.errors import DataError, UnsupportedError
from lamina.graph import SCALAR, Array
from lamina.ops.movement import RESHAPE, ToShape
from lamina.ops.quantization import FAKE_QUANTIZE
from lamina.quantization.layers import Layer
from lamina.quantization.selection import Candidate
from lamina.quantization.statistics import InputStatistics, Variant, apply_layer

type InputBatch = Sequence[Array]  # one array for each input of the graph

_MAX_STORED_FLOATS = 2**26  # of the float32 outputs, beyond the first batch
_MIN_RELATIVE_VARIANCE = 1e-10  # below it an output counts as constant, and errors are relative to its magnitude


def _run_graph(
    graph: Graph, batch: InputBatch, layers: Sequence[Layer] = (), hook: Callable[[Tensor], Tensor] = lambda x: x
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Returns the float outputs of `graph`, and the inputs and results of `layers`. Those inputs go through `hook`."""
    values: list[Tensor] = list(map(tensor, batch))
    layer_indices, layer_inputs = {layer.node_index for layer in layers}, []
    for index, (op, attrs, inputs) in enumerate(graph.nodes[len(batch) :], len(batch)):
        attrs, operands = bind_batch_size(attrs, len(batch[0])), [values[source] for source in inputs]
        if index in layer_indices:
            operands[0] = hook(operands[0])
            layer_inputs.append(operands[0])
        if op is None:
            values.append(wrap_node(graph.tensors[attrs]._node).cpu())
        else:
            values.append(wrap_node(attrs.to_node()) if op is SCALAR else apply(op, *operands, attrs=attrs))
    outputs = [values[index] for index in graph.call.results if values[index].is_floating_point()]
    return outputs, layer_inputs, [values[layer.node_index] for layer in layers]


def _make_gradient_alias(x: Tensor) -> Tensor:
    """Returns an alias of `x`, whose gradient is that of one reader."""
    return apply(RESHAPE, x, attrs=ToShape(x.shape)) if x.requires_grad else x.detach().requires_grad_()


def _read_outputs(outputs: Sequence[Tensor]) -> list[Array]:
    arrays = list(map(np.array, outputs))
    if not all(np.isfinite(y).all() for y in arrays):
        raise DataError("The module's output on the calibration batches has NaN or infinity. Check their scale.")
    return arrays


def _compute_moments(output: Array) -> Array:
    """Returns the count, the sum and the sum of squares of each channel."""
    values = output.reshape(len(output), output.shape[1], -1) if output.ndim > 1 else output.reshape(-1, 1, 1)
    totals = values.sum((0, 2), float)
    return np.stack([np.full_like(totals, values[:, 0].size), totals, np.square(values, dtype=float).sum((0, 2))])


def _record_products(variant: Variant, x: Tensor, x_grad: Tensor, y_grad: Tensor) -> Iterator[Tensor]:
    """Yields `g . d` for each index of axis 0: of the weight, then of each quantization of the input."""
    axes, gain = tuple(range(1, x.ndim)), variant.quantized.input_gain
    yield (y_grad * apply_layer(variant.quantized.layer, x, *variant.perturbation)).sum(axes)
    for params in variant.input_params:
        scaled, scaled_grad = (x, x_grad) if gain is None else (x * tensor(gain), x_grad * tensor(1 / gain))
        yield (scaled_grad * (apply(FAKE_QUANTIZE, scaled, attrs=params) - scaled)).sum(axes)


class Calibration:
    """Takes ranges from `fit_batches`, and measures errors on `test_batches`, so that they include unseen outliers.

    Errors are relative to the standard deviation of each output.
    """

    def __init__(
        self,
        graph: Graph,
        layers: Sequence[Layer],
        fit_batches: Sequence[InputBatch],
        test_batches: Sequence[InputBatch],
    ) -> None:
        self._graph, self._layers, self._batches = graph, layers, test_batches
        self._statistics = list(map(InputStatistics, layers))
        for batch in fit_batches:
            self._collect_statistics(batch)
        self._expected: list[list[Array]] = []  # the outputs of the first test batches
        for batch in test_batches:
            with no_grad():
                self._expected.append(_read_outputs(_run_graph(graph, batch)[0]))
            if sum(y.size for outputs in self._expected for y in outputs) >= _MAX_STORED_FLOATS:
                break
        if not self._expected[0]:
            raise UnsupportedError("quantize measures errors on float outputs, but the module has none. Return logits.")
        # A sample's squared deviation from each output's channel means, times the output count.
        self._output_norms, sample_count = [], sum(len(batch[0]) for batch in test_batches[: len(self._expected)])
        for by_batch in zip(*self._expected, strict=True):
            count, total, square_total = np.sum(list(map(_compute_moments, by_batch)), 0)
            deviation, magnitude = np.sum(square_total - total**2 / count), np.sum(square_total)
            norm = deviation if deviation > _MIN_RELATIVE_VARIANCE * magnitude else magnitude or 1
            self._output_norms.append(len(self._expected[0]) * norm / sample_count)

    def _collect_statistics(self, batch: InputBatch) -> None:
        with no_grad():
            outputs, inputs = _run_graph(self._graph, batch, self._layers)[:2]
            reductions = [InputStatistics.reduce_input(x, len(batch[0])) for x in inputs]
        del inputs  # so that the plan need not store them
        _read_outputs(outputs)
        for statistics, reduction in zip(self._statistics, reductions, strict=True):
            statistics.add_batch(*reduction)

    def measure_candidates(self) -> list[list[Candidate]]:
        """Returns the candidates of each layer."""
        variants = [statistics.list_variants() for statistics in self._statistics]
        errors = [[np.zeros(1 + len(variant.input_params)) for variant in row] for row in variants]
        random, sample_count = np.random.default_rng(0), sum(len(batch[0]) for batch in self._batches)
        for batch in self._batches:
            for totals, rows in zip(errors, self._probe_batch(batch, variants, random), strict=True):
                for total, products in zip(totals, rows, strict=True):
                    by_sample = [
                        np.array(x, float).reshape(math.gcd(len(batch[0]), len(x)), -1).sum(1) for x in products
                    ]
                    total += [x @ x for x in by_sample] or math.inf
        return [
            [
                Candidate(variant.quantized._replace(input_params=params), float(weight_error + error) / sample_count)
                for variant, (weight_error, *input_errors) in zip(row, totals, strict=True)
                for params, error in zip([None, *variant.input_params], [0, *input_errors], strict=True)
            ]
            for row, totals in zip(variants, errors, strict=True)
        ]

    def _probe_batch(
        self, batch: InputBatch, variants: Sequence[Sequence[Variant]], random: np.random.Generator
    ) -> list[list[list[Tensor]]]:
        """Returns `_record_products` by layer and variant. A layer without a gradient has none, and stays float32."""
        with enable_grad():
            outputs, inputs, results = _run_graph(self._graph, batch, self._layers, _make_gradient_alias)
            pairs = [(y, norm) for y, norm in zip(outputs, self._output_norms, strict=True) if y.requires_grad]
            seeds = [tensor(random.choice([-1, 1], y.shape) / math.sqrt(norm), dtype=y.dtype) for y, norm in pairs]
            if not seeds:
                raise UnsupportedError("quantize measures errors by gradients, but the module's outputs have none.")
            grads = grad([y for y, _ in pairs], inputs + results, seeds, allow_unused=True)
        with no_grad():
            return [
                [[] if y_grad is None else list(_record_products(variant, x, x_grad, y_grad)) for variant in row]
                for row, x, x_grad, y_grad in zip(variants, inputs, grads, grads[len(inputs) :], strict=False)
            ]

    def measure_error(self, graph: Graph) -> float:
        """Returns the relative root-mean-square difference between the outputs of `graph` and the original's."""
        total, sample_count = 0.0, 0
        for batch, expected in zip(self._batches, self._expected, strict=False):
            with no_grad():
                actual = _run_graph(graph, batch)[0]
            for first, second, norm in zip(expected, actual, self._output_norms, strict=True):
                total += np.square(first - np.array(second), dtype=float).sum() / norm
            sample_count += len(batch[0])
        return math.sqrt(total / sample_count)
