"""Elementwise methods, matrix products and operators."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from lamina.core import operands
from lamina.core.operands import OPERAND_TYPES, apply_binary, promote_types, tensor_on_same_device, to_floating
from lamina.core.tensor_base import TensorBase, apply, make_scalar
from lamina.core.tensor_protocol import Operand
from lamina.errors import SettingsError, ShapeError
from lamina.graph import Array, Op, Shape, context
from lamina.ops import arithmetic as ops
from lamina.ops.elementwise import ADD, BOOL, DIV, MUL, RELU, SIGMOID, SUB, TANH
from lamina.ops.matmul import MATMUL, Precision
from lamina.ops.random import ERFINV, REFINED_ERFINV

_POWERS = {2: ops.SQUARE, 0.5: ops.SQRT, -0.5: ops.RSQRT, -1: ops.RECIPROCAL}


def _compute_on_host[T: TensorBase](function: np.ufunc, a: T, b: T) -> T:
    return tensor_on_same_device(b if a.device.type == "cpu" else a, function(a._read_array(), b._read_array()))


def _divide_exactly[T: TensorBase](op: Op[Any], integer_ufunc: np.ufunc, a: Operand[T], b: Operand[T]) -> T:
    """A rounded quotient could be off by one, so floats are divided in float64, and integers immediately in NumPy."""
    dividend, divisor = promote_types((a, b))
    if dividend.dtype.kind == "f":
        return apply(op, dividend.double(), divisor.double()).type_as(dividend)
    if not divisor._read_array().all():
        raise ZeroDivisionError("An integer tensor cannot be divided by zero.")
    return _compute_on_host(integer_ufunc, dividend, divisor)


def where[T: TensorBase](condition: T, input: Operand[T], other: Operand[T]) -> T:
    if condition._meta.dtype != BOOL:
        raise ShapeError(f"A condition or mask must be boolean, not {condition._meta.dtype}. Convert it with .bool().")
    return apply(ops.WHERE, condition, *promote_types((input, other)))


def _flatten_batch[T: TensorBase](x: T, batch: Shape) -> T:
    matrix = x._meta.shape[-2:]
    return operands.reshape_tensor(operands.expand_tensor(x, batch + matrix), (math.prod(batch), *matrix))


def _multiply_with_ranks[T: TensorBase](tensor: T, name: str, other: T, *ranks: int) -> T:
    shapes = tensor._meta.shape, other._meta.shape
    if tuple(map(len, shapes)) != ranks:
        raise ShapeError(f"{name} needs {ranks[0]} and {ranks[1]} dimensions but got shapes {shapes}. Use matmul.")
    return tensor.matmul(other)


# These methods infer `T` from the class of `self`, so `parameter + 1` is typed as a `Tensor`, not as a `Parameter`.
def _make_floating[T: TensorBase](op: Op[Any]) -> Callable[[Arithmetic[T]], T]:
    def apply_op(self: Any) -> Any:
        return apply(op, to_floating(self))

    return apply_op


def _make_rounding[T: TensorBase](op: Op[Any]) -> Callable[[Arithmetic[T]], T]:
    def apply_op(self: Any) -> Any:
        return apply(op, self) if self._meta.dtype.kind == "f" else self.clone()

    return apply_op


def _make_operator[T: TensorBase](
    op: Op[Any], floating: bool = False, is_reflected: bool = False
) -> Callable[[Arithmetic[T], Operand[T]], T]:
    def apply_operator(self: Any, other: Operand[T]) -> T:
        if not isinstance(other, OPERAND_TYPES):
            return NotImplemented  # type: ignore[no-any-return]
        return apply_binary(op, other, self, floating) if is_reflected else apply_binary(op, self, other, floating)

    return apply_operator


def _make_binary[T: TensorBase](op: Op[Any], is_reflected: bool = False) -> Callable[[Arithmetic[T], Operand[T]], T]:
    def apply_op(self: Any, other: Operand[T]) -> T:
        return apply_binary(op, other, self) if is_reflected else apply_binary(op, self, other)

    return apply_op


def _make_bitwise[T: TensorBase](op: Op[Any], integer_ufunc: np.ufunc) -> Callable[[Arithmetic[T], Operand[T]], T]:
    def apply_operator(self: Any, other: Operand[T]) -> T:
        a, b = promote_types((self, other))
        return apply(op, a, b) if a.dtype == BOOL else _compute_on_host(integer_ufunc, a, b)

    return apply_operator


def _add_product[T: TensorBase](input: T, product: T, beta: float, alpha: float) -> T:
    """With `beta` 0, NaN and infinity in `input` are ignored."""
    return ((input if beta else input.masked_fill(input.isfinite().logical_not(), 0)) * beta).add(product, alpha=alpha)


class Arithmetic[T: TensorBase]:
    __add__ = __radd__ = _make_operator(ADD)
    __mul__ = __rmul__ = _make_operator(MUL)
    __sub__, __rsub__ = _make_operator(SUB), _make_operator(SUB, is_reflected=True)
    __truediv__ = _make_operator(DIV, floating=True)
    __rtruediv__ = _make_operator(DIV, floating=True, is_reflected=True)
    __rpow__ = _make_operator(ops.POW, is_reflected=True)
    __lt__, __gt__ = _make_operator(ops.LESS), _make_operator(ops.LESS, is_reflected=True)
    __le__, __ge__ = _make_operator(ops.LESS_EQUAL), _make_operator(ops.LESS_EQUAL, is_reflected=True)
    __eq__ = _make_operator(ops.EQUAL)  # type: ignore[assignment]
    __ne__ = _make_operator(ops.NOT_EQUAL)  # type: ignore[assignment]
    __hash__ = object.__hash__
    bitwise_and = __and__ = __rand__ = _make_bitwise(ops.MINIMUM, np.bitwise_and)
    bitwise_or = __or__ = __ror__ = _make_bitwise(ops.MAXIMUM, np.bitwise_or)
    bitwise_xor = __xor__ = __rxor__ = _make_bitwise(ops.NOT_EQUAL, np.bitwise_xor)

    mul = multiply = _make_binary(MUL)
    maximum, minimum = _make_binary(ops.MAXIMUM), _make_binary(ops.MINIMUM)
    eq, ne = _make_binary(ops.EQUAL), _make_binary(ops.NOT_EQUAL)
    lt, gt = _make_binary(ops.LESS), _make_binary(ops.LESS, is_reflected=True)
    le, ge = _make_binary(ops.LESS_EQUAL), _make_binary(ops.LESS_EQUAL, is_reflected=True)

    sqrt, rsqrt, reciprocal = _make_floating(ops.SQRT), _make_floating(ops.RSQRT), _make_floating(ops.RECIPROCAL)
    exp, expm1 = _make_floating(ops.EXP), _make_floating(ops.EXPM1)
    log, log1p = _make_floating(ops.LOG), _make_floating(ops.LOG1P)
    log2, log10 = _make_floating(ops.LOG2), _make_floating(ops.LOG10)
    sin, cos, erf = _make_floating(ops.SIN), _make_floating(ops.COS), _make_floating(ops.ERF)
    sigmoid, tanh = _make_floating(SIGMOID), _make_floating(TANH)
    floor, ceil, trunc = _make_rounding(ops.FLOOR), _make_rounding(ops.CEIL), _make_rounding(ops.TRUNC)

    def add(self: T, other: Operand[T], *, alpha: float = 1) -> T:
        return apply_binary(ADD, self, other if alpha == 1 else apply_binary(MUL, other, alpha))

    def sub(self: T, other: Operand[T], *, alpha: float = 1) -> T:
        return apply_binary(SUB, self, other if alpha == 1 else apply_binary(MUL, other, alpha))

    def div(self: T, other: Operand[T], *, rounding_mode: str | None = None) -> T:
        if rounding_mode is None:
            return apply_binary(DIV, self, other, floating=True)
        if rounding_mode == "floor":
            return self // other
        if rounding_mode != "trunc":
            raise SettingsError(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}.")
        a, b = promote_types((self, other))
        return (a / b).trunc() if a.dtype.kind == "f" else a.abs() // b.abs() * a.sign() * b.sign()

    subtract, divide, true_divide = sub, div, div

    def floor_divide(self: T, other: Operand[T]) -> T:
        return _divide_exactly(ops.FLOOR_DIVIDE, np.floor_divide, self, other)

    def remainder(self: T, other: Operand[T]) -> T:
        return _divide_exactly(ops.REMAINDER, np.remainder, self, other)

    def fmod(self: T, other: Operand[T]) -> T:
        return _divide_exactly(ops.FMOD, np.fmod, self, other)

    def diff(self: T, n: int = 1, dim: int = -1) -> T:
        if not n:
            return self.clone()
        count = self.size(dim) - 1
        return (self.narrow(dim, 1, count) - self.narrow(dim, 0, count)).diff(n - 1, dim)

    def pow(self: T, exponent: Operand[T]) -> T:
        if isinstance(exponent, (int, float)) and self._meta.dtype.kind == "f" and exponent in _POWERS:
            return apply(_POWERS[exponent], self)
        return apply_binary(ops.POW, self, exponent)

    def neg(self: T) -> T:
        return apply(ops.NEG, self) if self._meta.dtype.kind == "f" else apply_binary(SUB, 0, self)

    def abs(self: T) -> T:
        return apply(ops.ABS, self)

    __floordiv__, __mod__, __pow__, __neg__, __abs__ = floor_divide, remainder, pow, neg, abs

    def __pos__(self: T) -> T:
        return operands.convert_dtype(self, self._meta.dtype)

    def __invert__(self: T) -> T:
        if (dtype := self._meta.dtype).kind == "f":
            raise TypeError("~ needs a boolean or integer tensor. Compare it first, or use .logical_not().")
        return self.logical_not() if dtype == BOOL else apply(SUB, cast("T", make_scalar(-1, dtype)), self)

    def sign(self: T) -> T:
        return apply(ops.SIGN, self)

    def square(self: T) -> T:
        return apply(ops.SQUARE, self)

    def relu(self: T) -> T:
        return apply(RELU, self)

    def round(self: T, *, decimals: int = 0) -> T:
        if decimals:
            return (self * 10.0**decimals).round() / 10.0**decimals
        return apply(ops.ROUND, self) if self._meta.dtype.kind == "f" else self.clone()

    def erfinv(self: T) -> T:
        return apply(REFINED_ERFINV if self._meta.dtype == np.float64 else ERFINV, to_floating(self))

    def tan(self: T) -> T:
        return self.sin() / self.cos()

    def clamp(self: T, min: Operand[T] | None = None, max: Operand[T] | None = None) -> T:
        if isinstance(min, TensorBase) or isinstance(max, TensorBase):  # their gradient differs at the bounds
            if max is None:
                assert min is not None
                return apply_binary(ops.MAXIMUM, self, min)
            if min is None:
                return apply_binary(ops.MINIMUM, self, max)
            return apply(ops.CLAMP, *promote_types((self, min, max)))
        if max is not None:
            return apply_binary(ops.CLAMP_MAX, self if min is None else self.clamp(min), max)
        if min is None:
            raise SettingsError("clamp needs a min, a max or both.")
        return apply_binary(ops.CLAMP_MIN, self, min)

    clip = clamp

    def clamp_min(self: T, min: Operand[T]) -> T:
        return self.clamp(min=min)

    def clamp_max(self: T, max: Operand[T]) -> T:
        return self.clamp(max=max)

    def lerp(self: T, end: Operand[T], weight: Operand[T]) -> T:
        return apply(ops.LERP, *promote_types((self, end, weight), floating=True))

    def addcmul(self: T, tensor1: T, tensor2: T, *, value: float = 1) -> T:
        return self.add(tensor1 * tensor2, alpha=value)

    def addcdiv(self: T, tensor1: T, tensor2: T, *, value: float = 1) -> T:
        return self.add(tensor1 / tensor2, alpha=value)

    def where(self: T, condition: T, other: Operand[T]) -> T:
        return where(condition, self, other)

    def masked_fill(self: T, mask: T, value: Operand[T]) -> T:
        return where(mask, cast("T", operands.to_tensor_with_dtype(value, self._meta.dtype)), self)

    def logical_not(self: T) -> T:
        return self.eq(False)

    def logical_and(self: T, other: T) -> T:
        return self.bool() & other.bool()

    def logical_or(self: T, other: T) -> T:
        return self.bool() | other.bool()

    def logical_xor(self: T, other: T) -> T:
        return self.bool() ^ other.bool()

    def isnan(self: T) -> T:
        return self.ne(self)

    def isinf(self: T) -> T:
        return self.abs().eq(math.inf)

    def isfinite(self: T) -> T:
        return self.abs() < math.inf

    def isclose(self: T, other: T, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> T:
        difference = (to_floating(self) - other).abs()
        close = self.eq(other) | ((difference <= other.abs() * rtol + atol) & difference.isfinite())
        return close | (self.isnan() & other.isnan()) if equal_nan else close

    def nan_to_num(self: T, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> T:
        if self._meta.dtype.kind != "f":
            return self.clone()
        max_value = float(np.finfo(self._meta.dtype).max)
        result = self.masked_fill(self.isnan(), nan)
        result = result.masked_fill(self.eq(math.inf), max_value if posinf is None else posinf)
        return result.masked_fill(self.eq(-math.inf), -max_value if neginf is None else neginf)

    def matmul(self: T, other: T | Array) -> T:
        """`self @ other`, for vectors, matrices and batches that broadcast."""
        if not isinstance(other, TensorBase):
            other = cast("T", operands.copy_to_tensor(other))
        a_shape, b_shape = self._meta.shape, other._meta.shape
        if not a_shape or not b_shape or a_shape[-1] != b_shape[-min(len(b_shape), 2)]:
            raise ShapeError(
                f"matmul cannot multiply shapes {a_shape} and {b_shape}. The inner dimensions must be equal."
            )
        if len(b_shape) == 1:
            return operands.reshape_tensor(self.matmul(operands.reshape_tensor(other, (*b_shape, 1))), a_shape[:-1])
        precision = Precision(context.compute_dtype)
        if len(b_shape) == 2:
            matrix = operands.reshape_tensor(self, (math.prod(a_shape[:-1]), a_shape[-1]))
            product = apply(MATMUL, matrix, other, attrs=precision)
            return operands.reshape_tensor(product, a_shape[:-1] + b_shape[1:])
        try:
            batch = np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
        except ValueError:
            raise ShapeError(f"matmul cannot broadcast the batches of shapes {a_shape} and {b_shape}.") from None
        matrices = self if len(a_shape) > 1 else operands.reshape_tensor(self, (1, *a_shape))
        product = apply(MATMUL, _flatten_batch(matrices, batch), _flatten_batch(other, batch), attrs=precision)
        return operands.reshape_tensor(product, batch + a_shape[-2:-1] + b_shape[-1:])

    __matmul__ = matmul

    def __rmatmul__(self: T, other: Array) -> T:
        return cast("T", operands.copy_to_tensor(other)).matmul(self)

    def dot(self: T, other: T) -> T:
        return _multiply_with_ranks(self, "dot", other, 1, 1)

    def mv(self: T, vec: T) -> T:
        return _multiply_with_ranks(self, "mv", vec, 2, 1)

    def mm(self: T, mat2: T) -> T:
        return _multiply_with_ranks(self, "mm", mat2, 2, 2)

    def bmm(self: T, mat2: T) -> T:
        return _multiply_with_ranks(self, "bmm", mat2, 3, 3)

    def addmm(self: T, mat1: T, mat2: T, *, beta: float = 1, alpha: float = 1) -> T:
        return _add_product(self, mat1.mm(mat2), beta, alpha)

    def baddbmm(self: T, batch1: T, batch2: T, *, beta: float = 1, alpha: float = 1) -> T:
        return _add_product(self, _multiply_with_ranks(batch1, "baddbmm", batch2, 3, 3), beta, alpha)

    def outer(self: T, vec2: T) -> T:
        if self.ndim != 1 or len(vec2._meta.shape) != 1:
            raise ShapeError(f"outer needs two vectors but got shapes {self._meta.shape} and {vec2._meta.shape}.")
        return self.unsqueeze(1) * vec2
