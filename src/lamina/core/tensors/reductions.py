"""Sums, statistics and softmax."""

import math
from typing import Any, cast

from lamina.core import operands
from lamina.core.arguments import Dims, accept_numpy_keywords, normalize_axes, normalize_axis, to_numpy_dtype
from lamina.core.operands import concat_tensors, convert_dtype, is_half, make_filled, replace_axis, reshape_tensor
from lamina.core.tensor_base import TensorBase, apply, attach_grad_rule
from lamina.errors import ShapeError, UnsupportedError
from lamina.graph import Op
from lamina.ops.activations import SHIFTED_EXP
from lamina.ops.arithmetic import FINITE_OR_ZERO, SAFE_SQRT, SQUARING_SCALE
from lamina.ops.composite import SOFTMAX
from lamina.ops.indexing import INT64
from lamina.ops.movement import SUM, Axes
from lamina.ops.normalization import MOMENTS
from lamina.ops.reduction import CUMSUM, MAX, CumsumParams


def _apply_reduction[T: TensorBase](tensor: T, op: Op[Any], dim: Dims, keepdim: bool) -> T:
    axes = normalize_axes(dim, tensor.ndim)
    return tensor._drop_axes(apply(op, tensor, attrs=Axes(axes)), axes, keepdim) if axes else tensor.clone()


def _count_reduced(tensor: TensorBase, dim: Dims) -> int:
    shape = tensor._meta.shape
    return math.prod([shape[axis] for axis in normalize_axes(dim, len(shape))])


def _to_accumulation_dtype[T: TensorBase](tensor: T, dtype: Any) -> T:
    source = tensor._ref.meta.dtype
    return convert_dtype(tensor, (source if source.kind == "f" else INT64) if dtype is None else to_numpy_dtype(dtype))


def _compute_max_logit[T: TensorBase](tensor: T, dim: Dims) -> T:
    """The shift that keeps `exp` from overflowing. It cancels, so it needs no gradient."""
    return _apply_reduction(tensor.detach(), MAX, dim, True)


class Reductions[T: TensorBase]:
    def _drop_axes(self: T, reduced: T, axes: tuple[int, ...], keepdim: bool) -> T:
        if keepdim:
            return reduced
        return reshape_tensor(reduced, tuple([size for axis, size in enumerate(self._meta.shape) if axis not in axes]))

    def _require_floating(self: T, name: str, dtype: Any = None) -> T:
        x = convert_dtype(self, self._meta.dtype if dtype is None else to_numpy_dtype(dtype))
        if x.dtype.kind != "f":
            raise ShapeError(f"{name} needs floating-point values but got {x.dtype}. Convert them with .float().")
        return x

    @accept_numpy_keywords
    def sum(self: T, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> T:
        return _apply_reduction(_to_accumulation_dtype(self, dtype), SUM, dim, keepdim)

    @accept_numpy_keywords
    def mean(self: T, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> T:
        x = self._require_floating("mean", dtype)
        if is_half(x):  # Here and below, float16 would overflow or lose precision before the last op.
            return x.float().mean(dim, keepdim).half()
        return _apply_reduction(x, SUM, dim, keepdim) / _count_reduced(self, dim)

    @accept_numpy_keywords
    def prod(self: T, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> T:
        x, axes, count = _to_accumulation_dtype(self, dtype), normalize_axes(dim, self.ndim), _count_reduced(self, dim)
        if is_half(x):
            return x.float().prod(dim, keepdim).half()
        keepdim_shape = tuple([1 if axis in axes else size for axis, size in enumerate(self._meta.shape)])
        x = operands.permute_tensor(x, [*axes, *[axis for axis in range(x.ndim) if axis not in axes]])
        x = reshape_tensor(x, (count, math.prod(keepdim_shape)))
        # Halving by products needs no division in the gradient, which stays right where an element is zero.
        width = 1 << count.bit_length()
        x = concat_tensors([x, cast("T", make_filled(replace_axis(x._meta.shape, 0, width - count), 1, x.dtype))], 0)
        while width := width // 2:
            x = operands.narrow_tensor(x, 0, 0, width) * operands.narrow_tensor(x, 0, width, width)
        return self._drop_axes(reshape_tensor(x, keepdim_shape), axes, keepdim)

    @accept_numpy_keywords
    def cumprod(self: T, dim: int, *, dtype: Any = None) -> T:
        x, axis, length = _to_accumulation_dtype(self, dtype), normalize_axis(dim, self.ndim), self.size(dim)
        if is_half(x):
            return x.float().cumprod(dim).half()
        # A scan by doubling: as in `prod`, its gradient needs no division.
        for distance in [1 << step for step in range(max(length - 1, 0).bit_length())]:
            earlier, later = (operands.narrow_tensor(x, axis, start, length - distance) for start in (0, distance))
            x = concat_tensors([operands.narrow_tensor(x, axis, 0, distance), earlier * later], axis)
        return x.clone()

    @accept_numpy_keywords
    def cumsum(self: T, dim: int, *, dtype: Any = None) -> T:
        return apply(CUMSUM, _to_accumulation_dtype(self, dtype), attrs=CumsumParams(normalize_axis(dim, self.ndim)))

    @accept_numpy_keywords
    def var(
        self: T, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> T:
        if isinstance(dim, bool):  # var(False)
            return self.var(None, dim)
        if is_half(self):
            return self.float().var(dim, unbiased, keepdim, correction=correction).half()
        axes, count = normalize_axes(dim, self.ndim), _count_reduced(self, dim)
        divisor = count - (unbiased if correction is None else correction)
        variance = operands.unstack_pair(apply(MOMENTS, self._require_floating("var"), attrs=Axes(axes)))[1]
        return self._drop_axes(variance * (count / divisor if divisor > 0 else math.inf), axes, keepdim)

    @accept_numpy_keywords
    def std(
        self: T, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> T:
        if isinstance(dim, bool):  # std(False)
            return self.std(None, dim)
        x = self._require_floating("std")
        if is_half(x):
            return x.float().std(dim, unbiased, keepdim, correction=correction).half()
        if not x.numel():
            return apply(SAFE_SQRT, x.var(dim, unbiased, keepdim, correction=correction))
        scale = apply(SQUARING_SCALE, _apply_reduction(x.detach().abs(), MAX, dim, True))
        deviation = apply(SAFE_SQRT, (x * scale).var(dim, unbiased, True, correction=correction)) / scale
        return self._drop_axes(deviation, normalize_axes(dim, self.ndim), keepdim)

    @accept_numpy_keywords
    def amax(self: T, dim: Dims = None, keepdim: bool = False) -> T:
        return _apply_reduction(self, MAX, dim, keepdim)

    @accept_numpy_keywords
    def amin(self: T, dim: Dims = None, keepdim: bool = False) -> T:
        return self._negate_exactly().amax(dim, keepdim)._negate_exactly()

    def _negate_exactly(self: T) -> T:
        """Reverses the order of values, exactly, in any type."""
        return -self if self._meta.dtype.kind == "f" else ~self

    @accept_numpy_keywords
    def count_nonzero(self: T, dim: Dims = None) -> T:
        return self.bool().sum(dim)

    @accept_numpy_keywords
    def any(self: T, dim: Dims = None, keepdim: bool = False) -> T:
        return self.bool().sum(dim, keepdim) > 0

    @accept_numpy_keywords
    def all(self: T, dim: Dims = None, keepdim: bool = False) -> T:
        return self.logical_not().sum(dim, keepdim).eq(0)

    def equal(self: T, other: T) -> bool:
        """Whether the shapes and all the elements are equal."""
        return self.shape == other.shape and bool(self.eq(other).all())

    def allclose(self: T, other: T, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
        return bool(self.isclose(other, rtol, atol, equal_nan).all())

    @accept_numpy_keywords
    def norm(self: T, p: float | str | None = 2, dim: Dims = None, keepdim: bool = False) -> T:
        """The p-norm of the elements along `dim`, taken as one vector."""
        x = self._require_floating("norm")
        if is_half(x):
            return x.float().norm(p, dim, keepdim).half()
        if p is None or p in (2, "fro"):
            return apply(SAFE_SQRT, x.square().sum(dim, keepdim))
        if isinstance(p, str):
            raise UnsupportedError(f"norm supports a number or 'fro' for p, not {p!r}.")
        if math.isinf(p):
            return x.abs().amax(dim, keepdim) if p > 0 else x.abs().amin(dim, keepdim)
        if p in (0, 1):
            return (x.abs() if p else x.abs().sign()).sum(dim, keepdim)
        return x.abs().pow(p).sum(dim, keepdim).pow(1 / p)

    @accept_numpy_keywords
    def logsumexp(self: T, dim: Dims, keepdim: bool = False) -> T:
        x = self._require_floating("logsumexp")
        if is_half(x):
            return x.float().logsumexp(dim, keepdim).half()
        max_logit = apply(FINITE_OR_ZERO, _compute_max_logit(x, dim))
        total = _apply_reduction(apply(SHIFTED_EXP, x, max_logit), SUM, dim, True).log() + max_logit
        return self._drop_axes(total, normalize_axes(dim, self.ndim), keepdim)

    @accept_numpy_keywords
    def softmax(self: T, dim: int, dtype: Any = None) -> T:
        x = self._require_floating("softmax", dtype)
        if is_half(x):
            return x.float().softmax(dim).half()
        axes = Axes(normalize_axes(dim, x.ndim))
        return attach_grad_rule(SOFTMAX, SOFTMAX(x._node, axes), (x,), axes)

    @accept_numpy_keywords
    def log_softmax(self: T, dim: int, dtype: Any = None) -> T:
        x = self._require_floating("log_softmax", dtype)
        if is_half(x):
            return x.float().log_softmax(dim).half()
        shifted = x - _compute_max_logit(x, dim)
        return shifted - _apply_reduction(shifted.exp(), SUM, dim, True).log()
