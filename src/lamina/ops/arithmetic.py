"""Elementwise mathematics, comparisons and selection."""

import math

from lamina.ops import formula as f
from lamina.ops.elementwise import Elementwise
from lamina.ops.formula import Expr, equal, where


def _compute_sign(x: Expr) -> Expr:
    return where(x > 0, 1.0, where(x < 0, -1.0, 0.0))


def _compute_zero_grad(g: Expr, *_: Expr) -> Expr:
    """The gradient of a step function."""
    return g * 0


def _route_grad_if_greater(g: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    """Returns `g` where `a > b`, half of it in a tie, and zero elsewhere."""
    return where(equal(a, b), g * 0.5, where(a < b, 0, g))


def _route_grad_if_less(g: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    return _route_grad_if_greater(g, y, b, a)


def _round_toward_zero(x: Expr) -> Expr:
    return where(x < 0, -f.floor(-x), f.floor(x))


def _compute_remainder(a: Expr, b: Expr) -> Expr:
    """`fmod`, which is exact, adjusted to the sign of the divisor."""
    remainder = f.fmod(a, b)
    return where(_compute_sign(b) * remainder < 0, remainder + b, remainder)


def _divide_floor(a: Expr, b: Expr) -> Expr:
    """Derived from the exact remainder, since `a / b` may round up to an integer."""
    remainder = f.fmod(a, b)
    return where(equal(b, 0), a / b, f.rint((a - remainder) / b) - where(_compute_sign(b) * remainder < 0, 1.0, 0.0))


def _make_logarithm(base: int) -> Elementwise:
    """A logarithm that is exact on powers of `base`."""

    def compute_logarithm(x: Expr) -> Expr:
        estimate = f.log(x) / math.log(base)
        exponent = f.rint(estimate)
        return where(equal(f.power(base, exponent), x), exponent, estimate)

    return Elementwise(f"log{base}", compute_logarithm, lambda g, y, x: g / (x * math.log(base)))


def _halve_at_bound(g: Expr, x: Expr, bound: Expr, are_bounds_distinct: Expr) -> Expr:
    return where(are_bounds_distinct, where(equal(x, bound), g * 0.5, 0), 0)


def _compute_clamp_grad(g: Expr, y: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    at_bound = where(equal(x, low), g * 0.5, where(equal(x, high), g * 0.5, g))
    return where(x < low, 0, where(x > high, 0, where(low < high, at_bound, g)))


NEG = Elementwise("neg", lambda x: -x, lambda g, y, x: -g)
ABS = Elementwise("abs", lambda x: f.absolute(x), lambda g, y, x: g * _compute_sign(x))
SIGN = Elementwise("sign", _compute_sign, _compute_zero_grad)
FLOOR = Elementwise("floor", lambda x: f.floor(x), _compute_zero_grad)
CEIL = Elementwise("ceil", lambda x: -f.floor(-x), _compute_zero_grad)
TRUNC = Elementwise("trunc", _round_toward_zero, _compute_zero_grad)
ROUND = Elementwise("round", lambda x: f.rint(x), _compute_zero_grad)
SQUARE = Elementwise("square", lambda x: x * x, lambda g, y, x: 2 * x * g)
SQRT = Elementwise("sqrt", lambda x: f.sqrt(x), lambda g, y, x: g / (2 * y))
RSQRT = Elementwise("rsqrt", lambda x: 1 / f.sqrt(x), lambda g, y, x: -0.5 * y * y * y * g)
RECIPROCAL = Elementwise("reciprocal", lambda x: 1 / x, lambda g, y, x: -(y * y * g))
EXP = Elementwise("exp", lambda x: f.exp(x), lambda g, y, x: y * g)
EXPM1 = Elementwise("expm1", lambda x: f.expm1(x), lambda g, y, x: (y + 1) * g)
LOG = Elementwise("log", lambda x: f.log(x), lambda g, y, x: g / x)
LOG1P = Elementwise("log1p", lambda x: f.log1p(x), lambda g, y, x: g / (1 + x))
LOG2, LOG10 = _make_logarithm(2), _make_logarithm(10)
SIN = Elementwise("sin", lambda x: f.sin(x), lambda g, y, x: f.cos(x) * g)
COS = Elementwise("cos", lambda x: f.cos(x), lambda g, y, x: -(f.sin(x) * g))
ERF = Elementwise("erf", lambda x: f.erf(x), lambda g, y, x: 2 / math.sqrt(math.pi) * f.exp(-(x * x)) * g)
# A norm's square root. At zero its gradient is zero, not NaN.
SAFE_SQRT = Elementwise("safe_sqrt", lambda x: f.sqrt(x), lambda g, y, x: where(equal(y, 0), 0, g / (2 * y)))
FINITE_OR_ZERO = Elementwise("finite_or_zero", lambda x: where(f.absolute(x) < math.inf, x, 0))
# A power of two that scales a magnitude so that its square neither overflows nor underflows in float32.
SQUARING_SCALE = Elementwise(
    "squaring_scale",
    lambda x: where(
        x > 2.0**35,
        where(x > 2.0**80, 2.0**-100, 2.0**-60),
        where(x < 2.0**-35, where(x < 2.0**-80, 2.0**100, 2.0**60), 1.0),
    ),
)

POW = Elementwise(
    "pow",
    lambda a, b: f.power(a, b),
    lambda g, y, a, b: where(equal(b, 0), 0, b * f.power(a, b - 1) * g),
    lambda g, y, a, b: where(equal(a, 0), 0, y * f.log(a) * g),
)
FLOOR_DIVIDE = Elementwise("floor_divide", _divide_floor, _compute_zero_grad, _compute_zero_grad)
REMAINDER = Elementwise("remainder", _compute_remainder, lambda g, *_: g, lambda g, y, a, b: -(_divide_floor(a, b) * g))
FMOD = Elementwise(
    "fmod", lambda a, b: f.fmod(a, b), lambda g, *_: g, lambda g, y, a, b: -(_round_toward_zero(a / b) * g)
)
MAXIMUM = Elementwise("maximum", lambda a, b: f.maximum(a, b), _route_grad_if_greater, _route_grad_if_less)
MINIMUM = Elementwise("minimum", lambda a, b: f.minimum(a, b), _route_grad_if_less, _route_grad_if_greater)
# For scalar bounds: `x` gets no gradient at a bound.
CLAMP_MIN = Elementwise(
    "clamp_min",
    lambda x, low: f.maximum(x, low),
    lambda g, y, x, low: where(x > low, g, 0),
    lambda g, y, x, low: where(x < low, g, 0),
)
CLAMP_MAX = Elementwise(
    "clamp_max",
    lambda x, high: f.minimum(x, high),
    lambda g, y, x, high: where(x < high, g, 0),
    lambda g, y, x, high: where(x > high, g, 0),
)
# For tensor bounds: the gradient is split between `x` and a bound that it equals, unless `low == high`.
CLAMP = Elementwise(
    "clamp",
    lambda x, low, high: f.minimum(f.maximum(x, low), high),
    _compute_clamp_grad,
    lambda g, y, x, low, high: where(high < low, 0, where(x < low, g, _halve_at_bound(g, x, low, low < high))),
    lambda g, y, x, low, high: where(high < low, g, where(x > high, g, _halve_at_bound(g, x, high, low < high))),
)
LERP = Elementwise(
    "lerp",
    lambda a, b, weight: a + (b - a) * weight,
    lambda g, y, a, b, weight: (1 - weight) * g,
    lambda g, y, a, b, weight: weight * g,
    lambda g, y, a, b, weight: (b - a) * g,
)
WHERE = Elementwise(
    "where",
    lambda condition, a, b: where(condition, a, b),
    None,
    lambda g, y, condition, a, b: where(condition, g, 0),
    lambda g, y, condition, a, b: where(condition, 0, g),
)

LESS = Elementwise("less", lambda a, b: a < b, boolean=True)
LESS_EQUAL = Elementwise("less_equal", lambda a, b: a <= b, boolean=True)
EQUAL = Elementwise("equal", lambda a, b: equal(a, b), boolean=True)
NOT_EQUAL = Elementwise("not_equal", lambda a, b: equal(where(equal(a, b), 1, 0), 0), boolean=True)
