"""Selects the quantizers that save the most size and time within an error budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lamina.quantization.layers import QuantizedLayer

_SIZE_VALUE = 4  # of a fraction of the weights, relative to the same fraction of the multiplications
_GAIN_COST = 0.1  # of multiplying a layer's input, relative to the time that integers save in that layer
_LOG_PRICE_RANGE, _BISECTION_STEPS = (-60.0, 20.0), 40


class Candidate(NamedTuple):
    """One way to quantize a layer, and the squared relative error that it causes at the outputs."""

    quantized: QuantizedLayer
    error: float


def select_quantizers(candidates: Sequence[Sequence[Candidate]], budget: float) -> tuple[list[QuantizedLayer], float]:
    """Returns at most one of each layer's `candidates`, and the sum of their errors, which is within `budget`.

    This knapsack problem is solved by Lagrangian relaxation: bisection finds the highest price of savings, in units
    of error, at which the layers' independent choices fit the budget.
    """
    layers = [options[0].quantized.layer for options in candidates]
    weight_count, mac_count = sum(x.weight.size for x in layers), sum(x.mac_count for x in layers)

    def compute_savings(x: QuantizedLayer) -> float:
        time_saved = (x.input_params is not None) - _GAIN_COST * (x.input_gain is not None)
        return _SIZE_VALUE * x.layer.weight.size / weight_count + time_saved * x.layer.mac_count / mac_count

    def select_at_price(price: float) -> tuple[list[QuantizedLayer], float]:
        def compute_cost(candidate: Candidate) -> float:
            return candidate.error - price * compute_savings(candidate.quantized)

        selected = [best for options in candidates if compute_cost(best := min(options, key=compute_cost)) < 0]
        return [x.quantized for x in selected], sum(x.error for x in selected)

    (low, high), result = _LOG_PRICE_RANGE, select_at_price(0)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if (selection := select_at_price(math.exp(middle)))[1] <= budget:
            low, result = middle, selection
        else:
            high = middle
    return result
