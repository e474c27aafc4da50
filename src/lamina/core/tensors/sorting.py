"""The largest and smallest elements, and sorting."""

from operator import index
from typing import Any, cast, overload

import numpy as np

from lamina.core.arguments import accept_numpy_keywords, normalize_axes, normalize_axis
from lamina.core.operands import copy_to_tensor, narrow_tensor, reshape_tensor, tensor_on_same_device
from lamina.core.tensor_base import TensorBase, apply
from lamina.core.tensor_protocol import ValuesAndIndices
from lamina.errors import SettingsError
from lamina.graph import context
from lamina.ops.indexing import ARGMAX, ARGSORT, INT64, TOP_K, TopKParams
from lamina.ops.movement import Axis


def _make_result[T: TensorBase](source: T, values: T, indices: T, dim: int, keepdim: bool) -> ValuesAndIndices[T]:
    axes = (normalize_axis(dim, source.ndim),)
    return ValuesAndIndices(source._drop_axes(values, axes, keepdim), source._drop_axes(indices, axes, keepdim))


def _compute_max[T: TensorBase](tensor: T, dim: int, keepdim: bool) -> ValuesAndIndices[T]:
    indices = tensor.argmax(dim, True)
    # In a tie the gradient goes to the one index that is reported.
    is_tracked = tensor._requires_grad and context.grad_enabled and tensor.ndim
    values = tensor._gather_unchecked(dim, indices) if is_tracked else tensor.amax(dim, True)
    return _make_result(tensor, values, indices, dim, keepdim)


class Sorting[T: TensorBase]:
    @accept_numpy_keywords
    def argmax(self: T, dim: int | None = None, keepdim: bool = False) -> T:
        """The first index of the largest element."""
        if dim is None or not self.ndim:
            flat_index = reshape_tensor(self, (self.numel(),)).argmax(0, True)
            return reshape_tensor(flat_index, (1,) * self.ndim if keepdim else ())
        axis = normalize_axis(dim, self.ndim)
        return self._drop_axes(apply(ARGMAX, self, attrs=Axis(axis)), (axis,), keepdim)

    @accept_numpy_keywords
    def argmin(self: T, dim: int | None = None, keepdim: bool = False) -> T:
        return self._negate_exactly().argmax(dim, keepdim)

    @overload
    def max(self: T, dim: T | None = None) -> T: ...
    @overload
    def max(self: T, dim: int, keepdim: bool = False) -> ValuesAndIndices[T]: ...
    @accept_numpy_keywords
    def max(self: T, dim: Any = None, keepdim: bool = False) -> T | ValuesAndIndices[T]:
        """The largest element; with `dim`, the largest along it and their indices; with a tensor, `maximum`."""
        if isinstance(dim, TensorBase):
            return self.maximum(cast("T", dim))
        return self.amax(None, keepdim) if dim is None else _compute_max(self, dim, keepdim)

    @overload
    def min(self: T, dim: T | None = None) -> T: ...
    @overload
    def min(self: T, dim: int, keepdim: bool = False) -> ValuesAndIndices[T]: ...
    @accept_numpy_keywords
    def min(self: T, dim: Any = None, keepdim: bool = False) -> T | ValuesAndIndices[T]:
        """The counterpart of `max`."""
        if isinstance(dim, TensorBase):
            return self.minimum(cast("T", dim))
        if dim is None:
            return self.amin(None, keepdim)
        values, indices = _compute_max(self._negate_exactly(), dim, keepdim)
        return ValuesAndIndices(values._negate_exactly(), indices)

    @accept_numpy_keywords
    def argsort(self: T, dim: int = -1, descending: bool = False, *, stable: bool = True) -> T:
        """Equal values always keep their order."""
        axis = Axis(normalize_axis(dim, self.ndim))
        if not descending:
            return apply(ARGSORT, self, attrs=axis)
        # Sorting the flipped tensor, not the negated one, puts NaN first as PyTorch does.
        return self.size(dim) - 1 - apply(ARGSORT, self.detach().flip(dim), attrs=axis).flip(dim)

    @accept_numpy_keywords
    def sort(self: T, dim: int = -1, descending: bool = False, *, stable: bool = True) -> ValuesAndIndices[T]:
        indices = self.argsort(dim, descending)
        return ValuesAndIndices(self._gather_unchecked(dim, indices), indices)

    @accept_numpy_keywords
    def topk(self: T, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices[T]:
        """The `k` largest along `dim`, always in order."""
        indices = apply(TOP_K, self, attrs=TopKParams(normalize_axis(dim, self.ndim), index(k), bool(largest)))
        return ValuesAndIndices(self._gather_unchecked(dim, indices), indices)

    @accept_numpy_keywords
    def median(self: T, dim: int | None = None, keepdim: bool = False) -> Any:
        """The lower of the two middle elements; with `dim`, their indices too."""
        if dim is None:
            return self.flatten().median(0).values
        axis, order = normalize_axis(dim, self.ndim), self.argsort(dim)
        middle, last = (narrow_tensor(order, axis, i, 1) for i in ((self.size(dim) - 1) // 2, self.size(dim) - 1))
        indices = last.where(self._gather_unchecked(dim, last).isnan(), middle)
        return _make_result(self, self._gather_unchecked(dim, indices), indices, dim, keepdim)

    @accept_numpy_keywords
    def kthvalue(self: T, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices[T]:
        """The `k`th smallest along `dim`, counted from 1."""
        axis = normalize_axis(dim, self.ndim)
        smallest = self.topk(k, dim, largest=False)
        values, indices = (narrow_tensor(x, axis, k - 1, 1) for x in smallest)
        return _make_result(self, values, indices, dim, keepdim)

    @accept_numpy_keywords
    def quantile(self: T, q: Any, dim: int | None = None, keepdim: bool = False) -> T:
        """Interpolates linearly between elements. A sequence `q` gives a new first axis."""
        fractions, axes = np.asarray(q, float), normalize_axes(dim, self.ndim)
        if not ((fractions >= 0) & (fractions <= 1)).all():
            raise SettingsError(f"quantile needs q from 0 to 1 but got {q}.")
        x = self._require_floating("quantile")
        ordered = (x.flatten() if dim is None else x.movedim(dim, 0)).sort(0).values
        ranks = fractions * (len(ordered) - 1)
        below, above = (ordered[copy_to_tensor(rounding(ranks), INT64)] for rounding in (np.floor, np.ceil))
        weights = tensor_on_same_device(x, ranks % 1, x.dtype).view(fractions.shape + (1,) * (ordered.ndim - 1))
        result = below.lerp(above, weights)
        result = result.masked_fill(ordered[-1].isnan(), np.nan)
        keepdim_shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        return reshape_tensor(result, (*fractions.shape, *keepdim_shape)) if keepdim else result

    def unique(self: T, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
        """The distinct values, always in order."""
        values, inverse, counts = np.unique(self._read_array(), return_inverse=True, return_counts=True)
        parts = [values, *[inverse.reshape(self.shape)] * return_inverse, *[counts] * return_counts]
        results = tuple([tensor_on_same_device(self, part) for part in parts])
        return results if len(results) > 1 else results[0]

    def bincount(self: T, weights: T | None = None, minlength: int = 0) -> T:
        counts = np.bincount(self._read_array(), None if weights is None else weights._read_array(), minlength)
        dtype = weights.dtype if weights is not None and weights.dtype.kind == "f" else None
        return tensor_on_same_device(self, counts, dtype)
