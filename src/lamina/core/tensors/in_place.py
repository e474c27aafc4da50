"""Methods that change a tensor. Each computes a new value and rebinds the tensor's reference to it."""

from collections.abc import Callable
from typing import Any, Concatenate, Protocol, cast

import numpy as np

from lamina.core.generator import Generator, default_generator, sample_uniform
from lamina.core.operands import KIND_RANK, convert_dtype, copy_to_tensor, expand_tensor, to_tensor_with_dtype
from lamina.core.tensor_base import FLOAT32, TensorBase, apply, make_scalar
from lamina.core.tensors.arithmetic import Arithmetic
from lamina.core.tensors.indexing import Indexing
from lamina.errors import SettingsError, ShapeError
from lamina.graph import Op
from lamina.ops.random import BERNOULLI, NORMAL, SCALED_UNIFORM

_Methods = Arithmetic[Any]


class _InPlaceMethod[**Arguments](Protocol):
    def __get__[S](self, instance: S, owner: Any) -> Callable[Arguments, S]: ...


def _to_in_place[**Arguments](method: Callable[Concatenate[Any, Arguments], Any]) -> _InPlaceMethod[Arguments]:
    def apply_in_place(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        result, dtype = method(self, *args, **kwargs), self._ref.meta.dtype
        # A narrower type of the same kind is fine. `_assign_value` refuses the rest.
        if result._ref.meta.dtype is not dtype and KIND_RANK[result.dtype.kind] <= KIND_RANK[dtype.kind]:
            result = convert_dtype(result, dtype)
        self._assign_value(result)
        return self

    return apply_in_place


def _become_view[T: TensorBase](tensor: T, view: Callable[[T], T]) -> T:
    """Makes `tensor` a view of its former self, so that aliases of its value keep their shape."""
    base, is_leaf = tensor.detach(), tensor._entry is None
    base._requires_grad = tensor._requires_grad and not is_leaf
    base._entry, base._view_base = tensor._entry, tensor._view_base
    result = view(base)
    tensor._ref, tensor._view_base = result._ref, result._view_base
    if result._entry is not None:
        tensor._entry = result._entry
    return tensor


def _fill_random[T: TensorBase](tensor: T, op: Op[Any], generator: Generator | None, *parameters: float) -> T:
    if tensor._meta.dtype.kind != "f":
        raise ShapeError(f"Random reals cannot fill a tensor of {tensor.dtype}. Use a float type, or lamina.randint.")
    # In float16 a sample could round to 1, whose quantile is infinite.
    dtype = np.promote_types(tensor._meta.dtype, FLOAT32)
    values = sample_uniform(tensor._meta.shape, dtype, generator)
    return tensor.copy_(apply(op, values, *[make_scalar(float(value), dtype) for value in parameters]))


class InPlace[T: TensorBase]:
    add_ = __iadd__ = _to_in_place(_Methods.add)
    sub_ = __isub__ = _to_in_place(_Methods.sub)
    mul_ = __imul__ = _to_in_place(_Methods.mul)
    div_ = __itruediv__ = _to_in_place(_Methods.div)
    pow_ = __ipow__ = _to_in_place(_Methods.pow)
    floor_divide_ = __ifloordiv__ = _to_in_place(_Methods.floor_divide)
    remainder_ = __imod__ = _to_in_place(_Methods.remainder)
    __iand__, __ior__ = _to_in_place(_Methods.bitwise_and), _to_in_place(_Methods.bitwise_or)
    __ixor__ = _to_in_place(_Methods.bitwise_xor)
    addcmul_, addcdiv_ = _to_in_place(_Methods.addcmul), _to_in_place(_Methods.addcdiv)
    lerp_ = _to_in_place(_Methods.lerp)
    clamp_ = clip_ = _to_in_place(_Methods.clamp)
    clamp_min_, clamp_max_ = _to_in_place(_Methods.clamp_min), _to_in_place(_Methods.clamp_max)
    neg_, abs_, sign_ = _to_in_place(_Methods.neg), _to_in_place(_Methods.abs), _to_in_place(_Methods.sign)
    floor_, ceil_ = _to_in_place(_Methods.floor), _to_in_place(_Methods.ceil)
    round_, relu_ = _to_in_place(_Methods.round), _to_in_place(_Methods.relu)
    sqrt_, exp_, log_ = _to_in_place(_Methods.sqrt), _to_in_place(_Methods.exp), _to_in_place(_Methods.log)
    square_, reciprocal_ = _to_in_place(_Methods.square), _to_in_place(_Methods.reciprocal)
    sigmoid_, tanh_ = _to_in_place(_Methods.sigmoid), _to_in_place(_Methods.tanh)
    masked_fill_, scatter_ = _to_in_place(_Methods.masked_fill), _to_in_place(Indexing[Any].scatter)
    index_add_, scatter_add_ = _to_in_place(Indexing[Any].index_add), _to_in_place(Indexing[Any].scatter_add)
    addmm_, index_fill_ = _to_in_place(_Methods.addmm), _to_in_place(Indexing[Any].index_fill)
    erfinv_, nan_to_num_ = _to_in_place(_Methods.erfinv), _to_in_place(_Methods.nan_to_num)

    def copy_[S: TensorBase](self: S, src: Any, non_blocking: bool = False) -> S:
        """Takes the values of `src`, broadcast to this shape and converted to this type."""
        values = to_tensor_with_dtype(src, self._meta.dtype)
        self._assign_value(expand_tensor(values, self._meta.shape), is_fill=values.numel() == 1)
        return self

    def fill_[S: TensorBase](self: S, value: float | TensorBase) -> S:
        return self.copy_(value)

    def fill_diagonal_[S: TensorBase](self: S, fill_value: float) -> S:
        """Fills the main diagonal of a matrix."""
        self.diagonal().copy_(fill_value)
        return self

    def zero_[S: TensorBase](self: S) -> S:
        return self.copy_(0)

    def squeeze_[S: TensorBase](self: S, dim: int | None = None) -> S:
        return _become_view(self, lambda base: base.squeeze(dim=dim))

    def unsqueeze_[S: TensorBase](self: S, dim: int) -> S:
        return _become_view(self, lambda base: base.unsqueeze(dim))

    def uniform_[S: TensorBase](self: S, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None) -> S:
        if not a <= b:
            raise SettingsError(f"uniform_ needs its lower bound first but got {a} and {b}.")
        return _fill_random(self, SCALED_UNIFORM, generator, a, b - a)

    def normal_[S: TensorBase](
        self: S, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
    ) -> S:
        if not std >= 0:
            raise SettingsError(f"normal_ needs a standard deviation of at least 0 but got {std}.")
        return _fill_random(self, NORMAL, generator, mean, std)

    def bernoulli(self: T, *, generator: Generator | None = None) -> T:
        """1 with each element's probability, else 0."""
        probabilities = self._require_floating("bernoulli").detach()
        return apply(BERNOULLI, cast("T", sample_uniform(self._meta.shape, self._meta.dtype, generator)), probabilities)

    def bernoulli_[S: TensorBase](self: S, p: float | TensorBase = 0.5, *, generator: Generator | None = None) -> S:
        if not isinstance(p, TensorBase) and not 0 <= p <= 1:
            raise SettingsError(f"bernoulli_ needs a probability from 0 to 1 but got {p}.")
        probabilities = expand_tensor(to_tensor_with_dtype(p, FLOAT32), self._meta.shape)
        return self.copy_(probabilities.bernoulli(generator=generator))

    def random_[S: TensorBase](self: S, low: int, high: int | None = None, *, generator: Generator | None = None) -> S:
        """Integers from `low` up to but not including `high`; from 0 if only one bound is provided."""
        if (0 if high is None else low) >= (low if high is None else high):
            raise SettingsError(f"There is no integer to sample between {low} and {high or 0}.")
        return self.copy_(copy_to_tensor((generator or default_generator).numpy().integers(low, high, self.shape)))
