"""Cheaper forms of SiLU, GELU and hard-swish for the kernels. Their absolute error is a few times 1e-7 |x|."""

import math
from typing import Any

from lamina.graph import Op
from lamina.ops.activations import GELU, HARDSWISH, SILU, differentiate_gated
from lamina.ops.elementwise import Elementwise
from lamina.ops.formula import Expr, absolute, evaluate_polynomial, maximum, minimum, where

_LOG2_E = math.log2(math.e)
# Abramowitz and Stegun's 26.2.17, highest power first.
_TAIL_SCALE, _TAIL_COEFFICIENTS = 0.2316419, (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)


def _compute_logistic_denominator(x: Expr) -> Expr:
    return 1 + Expr("exp2", x * -_LOG2_E)


def _compute_gaussian(x: Expr) -> Expr:
    return Expr("exp2", x * x * (-0.5 * _LOG2_E))


def _compute_normal_cdf(x: Expr) -> Expr:
    """Shares its exponential with the density, which the gradient also needs."""
    t = 1 / (absolute(x) * _TAIL_SCALE + 1)
    polynomial = evaluate_polynomial([coefficient * _PEAK_DENSITY for coefficient in _TAIL_COEFFICIENTS], t)
    tail = polynomial * t * _compute_gaussian(x)
    return where(x < 0, tail, 1 - tail)


_FAST_SILU = Elementwise(
    "fast_silu",
    lambda x: x / _compute_logistic_denominator(x),
    lambda g, y, x: differentiate_gated(x, 1 / _compute_logistic_denominator(x), 1) * g,
)
_FAST_GELU = Elementwise(
    "fast_gelu",
    lambda x: x * _compute_normal_cdf(x),
    lambda g, y, x: (x * _PEAK_DENSITY * _compute_gaussian(x) + _compute_normal_cdf(x)) * g,
)
_FAST_HARDSWISH = Elementwise(  # without divisions
    "fast_hardswish",
    lambda x: x * minimum(maximum(x * (1 / 6) + 0.5, 0), 1),
    lambda g, y, x: where(x <= -3, 0, where(x < 3, (x * (1 / 3) + 0.5) * g, g)),
)
_REPLACEMENTS = {SILU: _FAST_SILU, GELU: _FAST_GELU, HARDSWISH: _FAST_HARDSWISH}


def _list_ops(activation: Elementwise) -> list[Any]:
    return [activation, *[partial.op for partial in activation.partials if partial]]


FAST_ACTIVATIONS: dict[Op[Any], Op[Any]] = {
    op: fast_op
    for activation, replacement in _REPLACEMENTS.items()
    for op, fast_op in zip(_list_ops(activation), _list_ops(replacement), strict=True)
}
