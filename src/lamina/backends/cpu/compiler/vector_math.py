"""The scalar functions of `ops.formula` on vectors, accurate to a few ULP."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from llvmlite import ir

from lamina.backends.cpu.compiler.ir_values import I32, Mask, Vector, emit_call, emit_if_else, emit_select, get_builder

_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXPONENT_SHIFT, _EXPONENT_BIAS = 23, 127
# The minimax polynomial of 2^x from -1/2 to 1/2, with a relative error below 1e-7.
_EXP2_COEFFICIENTS = 1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151297, 0.00132647274
_DENORMAL_SHIFT = 149  # a denormal is its bit pattern times 2^-149


def _select(mask: Mask, if_true: Vector | float, if_false: Vector | float) -> Vector:
    result: Vector = emit_select(mask, if_true, if_false)
    return result


def _evaluate_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The constant term comes first."""
    total = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _clamp(x: Vector, low: float, high: float) -> Vector:
    x = _select(x < low, low, x)
    return _select(x > high, high, x)


def _splat_int(x: Vector, value: int) -> Any:
    return ir.VectorType(I32, x.lanes)([value] * x.lanes)


def _make_power_of_two(n: Vector) -> Vector:
    """For integer `n` from -126 to 127. Adding 2^23 leaves the integer in the lowest bits."""
    bits = get_builder().bitcast((n + (2**_EXPONENT_SHIFT + _EXPONENT_BIAS)).llvm, _splat_int(n, 0).type)
    return Vector(get_builder().bitcast(get_builder().shl(bits, _splat_int(n, _EXPONENT_SHIFT)), n.llvm.type))


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(n, q) with e^x = 2^n (1 + q)."""
    n = (x * math.log2(math.e)).call_intrinsic("rint")
    remainder = x - n * _LN2_HIGH - n * _LN2_LOW
    return n, remainder * _evaluate_polynomial(remainder, [1 / math.factorial(k) for k in range(1, 7)])


def _scale_by_power_of_two(x: Vector, n: Vector) -> Vector:
    half = (n * 0.5).call_intrinsic("rint")  # in two factors, so that overflow and underflow come out right
    return x * _make_power_of_two(half) * _make_power_of_two(n - half)


def _emit_exp(x: Vector) -> Vector:
    n, q = _split_exp(_clamp(x, -104, 89))
    return _scale_by_power_of_two(q + 1, n)


def _emit_exp2(x: Vector) -> Vector:
    """For the fast activations: it is 0 below 2^-126.5, and infinite above 2^127.5."""
    x = _clamp(x, -_EXPONENT_BIAS, _EXPONENT_BIAS + 1)
    n = x.call_intrinsic("rint")
    return _evaluate_polynomial(x - n, _EXP2_COEFFICIENTS) * _make_power_of_two(n)


def _emit_bounded_expm1(x: Vector) -> Vector:
    n, q = _split_exp(x)
    scale = _make_power_of_two(n)
    return scale * q + (scale - 1)


def _emit_expm1(x: Vector) -> Vector:
    return _select(x > 80, _emit_exp(x), _emit_bounded_expm1(_clamp(x, -80, 80)))


def _emit_sigmoid(x: Vector) -> Vector:
    n, q = _split_exp(_clamp(x * -1, -87, 88))  # past 88 the quotient is a denormal, which is flushed
    scale = _make_power_of_two(n)
    return 1 / (scale * q + (scale + 1))


def _emit_tanh(x: Vector) -> Vector:
    expm1 = _emit_bounded_expm1(_clamp(x, -10, 10) * 2)
    return expm1 / (expm1 + 2)


def _split_log(x: Vector) -> tuple[Vector, Vector]:
    """(n, m) with x = 2^n m, and m between sqrt(1/2) and sqrt(2). Integer arithmetic, so denormals are not flushed."""
    emit, root_half = get_builder(), 0x3F3504F3
    bits = emit.bitcast(x.llvm, _splat_int(x, 0).type)
    is_denormal = Mask(emit.icmp_unsigned("<", bits, _splat_int(x, 1 << _EXPONENT_SHIFT)))
    bits = emit.bitcast(_select(is_denormal, Vector(emit.sitofp(bits, x.llvm.type)), x).llvm, bits.type)
    exponent = emit.ashr(emit.sub(bits, _splat_int(x, root_half)), _splat_int(x, _EXPONENT_SHIFT))
    mantissa = Vector(emit.bitcast(emit.sub(bits, emit.shl(exponent, _splat_int(x, _EXPONENT_SHIFT))), x.llvm.type))
    return Vector(emit.sitofp(exponent, x.llvm.type)) - _select(is_denormal, _DENORMAL_SHIFT, 0), mantissa


def _emit_log_mantissa(mantissa: Vector, term_count: int) -> Vector:
    s = (mantissa - 1) / (mantissa + 1)
    return s * _evaluate_polynomial(s * s, [2 / (2 * k + 1) for k in range(term_count)])


def _select_log_special_cases(x: Vector, result: Vector) -> Vector:
    """`result` where `x` is positive and finite."""
    emit = get_builder()
    bits = emit.bitcast(x.llvm, _splat_int(x, 0).type)
    is_positive = Mask(emit.icmp_signed(">", bits, _splat_int(x, 0)))
    special = _select(x.equals(math.inf), x, _select(x.equals(0), -math.inf, math.nan))
    return _select(is_positive & (x < math.inf), result, special.to_float64() if result.is_float64 else special)


def _emit_log(x: Vector) -> Vector:
    exponent, mantissa = _split_log(x)
    return _select_log_special_cases(x, exponent * math.log(2) + _emit_log_mantissa(mantissa, 5))


def _emit_log1p(x: Vector) -> Vector:
    """The quotient undoes the rounding of 1 + x."""
    u = x + 1
    return _select(u.equals(1) | u.equals(math.inf), x, _emit_log(u) * (x / (u - 1)))


def _emit_pow(base: Vector, exponent: Vector) -> Vector:
    """In float64, so that a result that float32 can represent, such as 2 ** 15 or 10 ** 3, is exact."""
    magnitude = base.call_intrinsic("fabs")
    n, mantissa = (part.to_float64() for part in _split_log(magnitude))
    log2 = _select_log_special_cases(magnitude, n + _emit_log_mantissa(mantissa, 7) * math.log2(math.e))
    scaled = _clamp(log2 * exponent.to_float64(), -160, 130)
    integer_part = scaled.call_intrinsic("rint")
    fraction = _evaluate_polynomial(scaled - integer_part, [math.log(2) ** k / math.factorial(k) for k in range(10)])
    size = _select(magnitude.equals(1), 1, _scale_by_power_of_two(fraction.to_float32(), integer_part.to_float32()))

    is_integer, half = exponent.call_intrinsic("floor").equals(exponent), exponent * 0.5
    signed = _select(is_integer & (half.call_intrinsic("floor") < half), _copy_sign(size, base), size)
    is_defined = is_integer | (base.coerce(0) <= base) | base.equals(-math.inf)
    return _select(exponent.equals(0), 1, _select(is_defined, signed, math.nan))


def _copy_sign(magnitude: Vector, sign: Vector) -> Vector:
    return Vector(emit_call(f"llvm.copysign.v{sign.lanes}f32", sign.llvm.type, magnitude.llvm, sign.llvm))


def _split_inverse_pi() -> list[float]:
    """1 / pi as a sum of 28-bit terms, whose products with a float32 are exact in float64."""
    bits = int(2**196 / Fraction("3.141592653589793238462643383279502884197169399375105820974944592307816"))
    return [math.ldexp((bits >> shift) % 2**28, shift - 196) for shift in range(168, -1, -28)]


def _emit_sine(x: Vector, turns: float) -> Vector:
    """sin(x + turns * pi). The angle is reduced in float64, and above 2^20 by Payne and Hanek's method."""
    wide = x.to_float64()

    def reduce_exactly() -> list[Vector]:
        terms = [wide * term for term in _split_inverse_pi()]
        first, *others = [term - (term * 0.5).call_intrinsic("rint") * 2 for term in terms]
        return [_select(is_huge, sum(others, first), approximate)]

    is_huge, approximate = x.call_intrinsic("fabs") > 2**20, wide * (1 / math.pi)
    halves = emit_if_else(is_huge.any(), reduce_exactly, lambda: [approximate])[0] + turns
    n = halves.call_intrinsic("rint")
    angle = ((halves - n) * math.pi).to_float32()
    sine = angle * _evaluate_polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    return _select(((n * 0.5).call_intrinsic("rint") * 2).equals(n), sine, sine * -1)


def _emit_erf(x: Vector) -> Vector:
    """Taylor's series near 0, and Abramowitz and Stegun's 7.1.26 beyond."""
    square = _clamp(x * x, 0, 80)
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(5)]
    t = 1 / (x.call_intrinsic("fabs") * 0.3275911 + 1)
    n, q = _split_exp(square * -1)
    tail = t * _evaluate_polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    large = 1 - tail * ((q + 1) * _make_power_of_two(n))
    return _select(square < 0.16, x * _evaluate_polynomial(square, terms), _select(x < 0, large * -1, large))


def _make_extremum(compare: Callable[[Vector, Vector], Mask]) -> Callable[[Vector, Vector], Vector]:
    def select_extremum(a: Vector, b: Vector) -> Vector:
        result = _select(compare(b, a), b, a)  # keeps a NaN in `a`
        return result if isinstance(b.llvm, ir.Constant) else _select(b.is_nan(), b, result)

    return select_extremum


def _as_mask(x: Vector | Mask) -> Mask:
    return x if isinstance(x, Mask) else Mask(get_builder().fcmp_unordered("!=", x.llvm, x.coerce(0).llvm))


def as_vector(value: Vector | Mask) -> Vector:
    return _select(value, 1, 0) if isinstance(value, Mask) else value


_CHEAP_FUNCTIONS: dict[str, Callable[..., Vector | Mask]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Vector.equals,
    "maximum": _make_extremum(operator.gt),
    "minimum": _make_extremum(operator.lt),
    "absolute": lambda x: x.call_intrinsic("fabs"),
    "floor": lambda x: x.call_intrinsic("floor"),
    "rint": lambda x: x.call_intrinsic("rint"),
}
EXPENSIVE_FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "div": operator.truediv,
    "fmod": lambda a, b: Vector(get_builder().frem(a.llvm, b.llvm)),
    "sqrt": lambda x: x.call_intrinsic("sqrt"),
    "exp": _emit_exp,
    "exp2": _emit_exp2,
    "expm1": _emit_expm1,
    "log": _emit_log,
    "log1p": _emit_log1p,
    "power": _emit_pow,
    "sin": lambda x: _emit_sine(x, 0.0),
    "cos": lambda x: _emit_sine(x, 0.5),
    "tanh": _emit_tanh,
    "sigmoid": _emit_sigmoid,
    "erf": _emit_erf,
}


def apply_function(name: str, arguments: Sequence[Vector | Mask]) -> Vector | Mask:
    if name == "where":
        return _select(_as_mask(arguments[0]), as_vector(arguments[1]), as_vector(arguments[2]))
    return (_CHEAP_FUNCTIONS.get(name) or EXPENSIVE_FUNCTIONS[name])(*map(as_vector, arguments))
