"""Scalar expressions. Every elementwise op is one, so a back end needs only the functions listed here."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

type Term = Expr | float


class Expr:
    """`function` of `arguments`. Operands (`"operand"`) and constants (`"constant"`) have a `value` instead."""

    __slots__ = ("arguments", "function", "value")

    def __init__(self, function: str, *arguments: Term, value: Any = None) -> None:
        self.function = function
        self.arguments = tuple(map(as_expr, arguments))
        self.value = value

    def __add__(self, other: Term) -> Expr:
        return Expr("add", self, other)

    def __sub__(self, other: Term) -> Expr:
        return Expr("sub", self, other)

    def __mul__(self, other: Term) -> Expr:
        return Expr("mul", self, other)

    def __truediv__(self, other: Term) -> Expr:
        return Expr("div", self, other)

    def __rsub__(self, other: Term) -> Expr:
        return Expr("sub", other, self)

    def __rtruediv__(self, other: Term) -> Expr:
        return Expr("div", other, self)

    def __neg__(self) -> Expr:
        return Expr("mul", self, -1)

    def __lt__(self, other: Term) -> Expr:
        return Expr("less", self, other)

    def __le__(self, other: Term) -> Expr:
        return Expr("less_equal", self, other)

    def __gt__(self, other: Term) -> Expr:
        return Expr("less", other, self)

    def __ge__(self, other: Term) -> Expr:
        return Expr("less_equal", other, self)

    def __eq__(self, other: Term) -> Expr:  # type: ignore[override]
        return Expr("equal", self, other)

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch in Python. Use where, maximum or minimum from lamina.ops.formula.")

    __hash__ = object.__hash__
    __radd__ = __add__
    __rmul__ = __mul__


def as_expr(term: Term) -> Expr:
    return term if isinstance(term, Expr) else Expr("constant", value=term)


def make_operands(count: int) -> list[Expr]:
    return [Expr("operand", value=index) for index in range(count)]


# The NumPy implementation of each function: first those that operators of `Expr` create.
NUMPY: dict[str, Callable[..., Any]] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
NUMPY |= {"less": np.less, "less_equal": np.less_equal}


def _define_function(name: str, reference: Callable[..., Any] | None = None) -> Callable[..., Expr]:
    NUMPY[name] = reference or getattr(np, name)
    return lambda *arguments: Expr(name, *arguments)


equal = _define_function("equal")
where = _define_function("where")
maximum = _define_function("maximum")  # propagates NaN, as does minimum
minimum = _define_function("minimum")
absolute = _define_function("absolute")
floor = _define_function("floor")
rint = _define_function("rint")
sqrt = _define_function("sqrt")
exp = _define_function("exp")
expm1 = _define_function("expm1")
log = _define_function("log")
log1p = _define_function("log1p")
power = _define_function("power")
fmod = _define_function("fmod")
sin = _define_function("sin")
cos = _define_function("cos")
tanh = _define_function("tanh")
sigmoid = _define_function("sigmoid", lambda x: 1 / (1 + np.exp(-x)))
erf = _define_function("erf", np.vectorize(math.erf, otypes=[np.float64]))


def evaluate[Value](
    expr: Expr,
    values: Sequence[Value],
    call: Callable[[str, list[Value]], Value],
    constant: Callable[[float], Value],
) -> Value:
    """Evaluates `expr` in any domain (arrays, another graph, other expressions), each common subexpression once."""
    return _evaluate_term(expr, values, call, constant, {})


def _evaluate_term[Value](
    term: Expr,
    values: Sequence[Value],
    call: Callable[[str, list[Value]], Value],
    constant: Callable[[float], Value],
    cache: dict[Expr, Value],
) -> Value:
    # Not a closure: a recursive one is a reference cycle, which would keep the caller's tensors alive.
    if term not in cache:
        if term.function == "operand":
            cache[term] = values[term.value]
        elif term.function == "constant":
            cache[term] = constant(term.value)
        else:
            cache[term] = call(
                term.function, [_evaluate_term(x, values, call, constant, cache) for x in term.arguments]
            )
    return cache[term]


def substitute(expr: Expr, values: Sequence[Expr]) -> Expr:
    return evaluate(expr, values, lambda function, arguments: Expr(function, *arguments), as_expr)


def get_operand_indices(expr: Expr) -> list[int]:
    if expr.function == "operand":
        return [expr.value]
    return sorted({index for argument in expr.arguments for index in get_operand_indices(argument)})


def _select_larger(a: Expr, b: Expr) -> Expr:
    """The derivative of `maximum(a, b)` by `a`."""
    return where(equal(a, b), 0.5, where(a > b, 1.0, 0.0))


# Each function's derivative by each argument, from its result and its arguments.
_DERIVATIVES: dict[str, Callable[..., tuple[Term, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "maximum": lambda y, a, b: (_select_larger(a, b), _select_larger(b, a)),
    "minimum": lambda y, a, b: (_select_larger(b, a), _select_larger(a, b)),
    "absolute": lambda y, x: (where(x > 0, 1.0, where(x < 0, -1.0, 0.0)),),
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (y + 1,),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "power": lambda y, a, b: (where(equal(b, 0), 0, b * power(a, b - 1)), where(equal(a, 0), 0, y * log(a))),
    "fmod": lambda y, a, b: (1, -rint((a - y) / b)),
    "sin": lambda y, x: (cos(x),),
    "cos": lambda y, x: (-sin(x),),
    "tanh": lambda y, x: (1 - y * y,),
    "sigmoid": lambda y, x: (y - y * y,),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * exp(-(x * x)),),
}
_PIECEWISE_CONSTANT = ("less", "less_equal", "equal", "floor", "rint")
type _Dual = tuple[Expr, Expr | None]  # a value, and its derivative unless that is zero


def differentiate(expr: Expr, operands: Sequence[Expr], index: int) -> Expr | None:
    """The derivative of `expr` by operand `index`, in terms of `operands`, or None if it is zero everywhere."""

    def apply_chain_rule(function: str, arguments: list[_Dual]) -> _Dual:
        values, tangents = zip(*arguments, strict=True)
        result = Expr(function, *values)
        if function == "where":  # stays a selection, so that NaN in the other branch does not spread
            branches = [0.0 if tangent is None else tangent for tangent in tangents[1:]]
            return result, None if tangents[1] is None and tangents[2] is None else where(values[0], *branches)
        if function in _PIECEWISE_CONSTANT:
            return result, None
        factors = _DERIVATIVES[function](result, *values)
        terms = [tangent * factor for tangent, factor in zip(tangents, factors, strict=True) if tangent is not None]
        return result, sum(terms[1:], terms[0]) if terms else None

    duals: list[_Dual] = [(x, as_expr(1.0) if i == index else None) for i, x in enumerate(operands)]
    return evaluate(expr, duals, apply_chain_rule, lambda value: (as_expr(value), None))[1]


def evaluate_polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    """By Horner's rule. The highest power comes first."""
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients[1:], as_expr(coefficients[0]))
