"""Activation functions other than ReLU, sigmoid and tanh."""

import math

from lamina.ops.elementwise import Activation, Elementwise
from lamina.ops.formula import Expr, absolute, erf, exp, expm1, log1p, maximum, minimum, sigmoid, tanh, where

_GELU_CUBIC, _GELU_SCALE = 0.044715, 2 * math.sqrt(2 / math.pi)  # of GELU's tanh form (Hendrycks and Gimpel, 2016)


def compute_softplus(x: Expr) -> Expr:
    """log(1 + exp(x)), without overflow."""
    return maximum(x, 0) + log1p(exp(-absolute(x)))


def _compute_normal_cdf(x: Expr) -> Expr:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def _compute_gelu_gate(x: Expr) -> Expr:
    return sigmoid(_GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))


def differentiate_gated(x: Expr, gate: Expr, inner_derivative: Expr | float) -> Expr:
    """Differentiates `x * gate`, where `gate` is the sigmoid of a term with derivative `inner_derivative`."""
    return gate * (1 + x * (1 - gate) * inner_derivative)


def _differentiate_mish(x: Expr) -> Expr:
    gate = tanh(compute_softplus(x))
    return gate + x * (1 - gate * gate) * sigmoid(x)


def _compute_hardsigmoid(x: Expr) -> Expr:
    return minimum(maximum(x + 3, 0), 6) / 6


LEAKY_RELU = Activation(
    "leaky_relu",
    lambda x, slope: where(x > 0, x, x * slope),
    lambda g, y, x, slope: where(x > 0, g, g * slope),
    lambda g, y, x, slope: where(x > 0, 0, g * x),
)
ELU = Activation(
    "elu",
    lambda x, alpha: where(x > 0, x, alpha * expm1(x)),
    lambda g, y, x, alpha: where(x > 0, g, alpha * exp(x) * g),
    None,
)
HARDTANH = Activation(
    "hardtanh",
    lambda x, low, high: minimum(maximum(x, low), high),
    lambda g, y, x, low, high: where(y <= low, 0, where(y >= high, 0, g)),
    None,
    None,
)
HARDSIGMOID = Elementwise("hardsigmoid", _compute_hardsigmoid, lambda g, y, x: where(absolute(x) < 3, g / 6, 0))
HARDSWISH = Activation(
    "hardswish",
    lambda x: x * _compute_hardsigmoid(x),
    lambda g, y, x: where(x <= -3, 0, where(x < 3, (x / 3 + 0.5) * g, g)),
)
GELU = Activation(
    "gelu",
    lambda x: x * _compute_normal_cdf(x),
    lambda g, y, x: (_compute_normal_cdf(x) + x * exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))) * g,
)
GELU_TANH = Activation(
    "gelu_tanh",
    lambda x: x * _compute_gelu_gate(x),
    lambda g, y, x: differentiate_gated(x, _compute_gelu_gate(x), _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)) * g,
)
SILU = Activation("silu", lambda x: x * sigmoid(x), lambda g, y, x: differentiate_gated(x, sigmoid(x), 1) * g)
MISH = Activation("mish", lambda x: x * tanh(compute_softplus(x)), lambda g, y, x: _differentiate_mish(x) * g)
SOFTPLUS = Elementwise(
    "softplus",
    lambda x, beta, threshold: where(x * beta > threshold, x, compute_softplus(x * beta) / beta),
    lambda g, y, x, beta, threshold: where(x * beta > threshold, g, sigmoid(x * beta) * g),
    None,
    None,
)
LOG_SIGMOID = Elementwise("log_sigmoid", lambda x: -compute_softplus(-x), lambda g, y, x: sigmoid(-x) * g)
SHIFTED_EXP = Elementwise("shifted_exp", lambda x, max_logit: exp(x - max_logit), lambda g, y, *_: y * g, None)
