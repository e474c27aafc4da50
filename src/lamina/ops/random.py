"""Counter-based random sampling: each element is a hash of a key and of its logical index."""

import math

import numpy as np

from lamina.errors import ShapeError
from lamina.graph import Array, Node, Op, OpKind, Spec
from lamina.ops.elementwise import Elementwise
from lamina.ops.formula import Expr, Term, absolute, equal, erf, evaluate_polynomial, exp, log, sqrt, where
from lamina.ops.movement import ToShape

# SplitMix64's increment and multipliers.
GOLDEN_GAMMA, FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
RANDOM_BITS = 23  # with 0.5 added, a float32 holds each value exactly


class Uniform(Op[ToShape], kind=OpKind.OPAQUE):
    """float32 values strictly between 0 and 1. The input is two int64: a well-mixed key, and the first index."""

    def infer_shape(self, attrs: ToShape, key: Node) -> Spec:
        if key.shape != (2,) or key.dtype != np.int64 or min(attrs.shape, default=0) < 0:
            raise ShapeError(f"rand cannot make shape {attrs.shape} from the key {key}.")
        return attrs.shape, np.dtype(np.float32)

    def compute_reference(self, attrs: ToShape, key: Array) -> Array:
        stream, first = key.astype(np.uint64)
        bits = stream + (first + np.arange(math.prod(attrs.shape), dtype=np.uint64)) * np.uint64(GOLDEN_GAMMA)
        bits = (bits ^ (bits >> 30)) * np.uint64(FIRST_MULTIPLIER)
        bits = (bits ^ (bits >> 27)) * np.uint64(SECOND_MULTIPLIER)
        values: Array = ((bits >> (64 - RANDOM_BITS)) + 0.5) / 2**RANDOM_BITS
        return values.astype(np.float32).reshape(attrs.shape)


UNIFORM = Uniform("uniform")


# The inverse error function as two polynomials, highest power first (M. Giles, "Approximating the erfinv function").
_ERFINV_CENTER = (2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4, -1.25372503e-3,
                  -4.17768164e-3, 0.246640727, 1.50140941)  # fmt: skip
_ERFINV_TAILS = (-2.00214257e-4, 1.00950558e-4, 1.34934322e-3, -3.67342844e-3, 5.73950773e-3, -7.6224613e-3,
                 9.43887047e-3, 1.00167406, 2.83297682)  # fmt: skip


def _compute_erfinv_ratio(w: Expr) -> Expr:
    """erfinv(x) / x, from w = -log(1 - x * x)."""
    return where(w < 5, evaluate_polynomial(_ERFINV_CENTER, w - 2.5), evaluate_polynomial(_ERFINV_TAILS, sqrt(w) - 3))


def _compute_normal_quantile(p: Expr) -> Expr:
    return math.sqrt(2) * (2 * p - 1) * _compute_erfinv_ratio(-log(4 * p * (1 - p)))


def _apply_erfinv_chain_rule(g: Expr, y: Expr, *_: Expr) -> Expr:
    return math.sqrt(math.pi) / 2 * exp(y * y) * g


def _make_erfinv(name: str, newton_step_count: int) -> Elementwise:
    def compute_erfinv(x: Expr) -> Expr:
        y = x * _compute_erfinv_ratio(-log((1 - x) * (1 + x)))
        for _ in range(newton_step_count):
            y -= _apply_erfinv_chain_rule(erf(y) - x, y)
        return where(equal(absolute(x), 1), x * math.inf, y)

    return Elementwise(name, compute_erfinv, _apply_erfinv_chain_rule)


def _apply_dropout_mask(uniform: Expr, p: Expr, value: Term) -> Expr:
    return where(uniform < p, 0.0, value)


# The polynomials have float32's precision. Newton's method refines them for float64.
ERFINV, REFINED_ERFINV = _make_erfinv("erfinv", 0), _make_erfinv("refined_erfinv", 4)
NORMAL = Elementwise("normal", lambda uniform, mean, std: _compute_normal_quantile(uniform) * std + mean)
SCALED_UNIFORM = Elementwise("scaled_uniform", lambda uniform, low, width: uniform * width + low)
BERNOULLI = Elementwise("bernoulli", lambda uniform, p: where(uniform < p, 1.0, 0.0))
DROPOUT = Elementwise(
    "dropout",
    lambda x, uniform, p, scale: x * _apply_dropout_mask(uniform, p, scale),
    lambda g, y, x, uniform, p, scale: g * _apply_dropout_mask(uniform, p, scale),
    None,
    None,
    None,
)
