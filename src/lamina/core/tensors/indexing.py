"""Basic and advanced indexing, and the methods that select or write elements by index."""

import math
from collections.abc import Iterator
from operator import index as as_index
from typing import Any, NamedTuple, cast

import numpy as np

from lamina.core import operands
from lamina.core.aliasing import UNFOLD, UnfoldParams, write_in_place
from lamina.core.arguments import BoundsError, normalize_axis
from lamina.core.node_ref import ViewRef
from lamina.core.operands import (
    concat_tensors,
    convert_dtype,
    copy_to_tensor,
    expand_tensor,
    replace_axis,
    reshape_tensor,
    tensor_on_same_device,
)
from lamina.core.tensor_base import FLOAT32, TensorBase, apply, copy_to_device
from lamina.core.tensors.views import normalize_index
from lamina.errors import ShapeError
from lamina.graph import Shape, context
from lamina.ops.elementwise import BOOL
from lamina.ops.indexing import INDEX_ADD, INT64, TAKE
from lamina.ops.movement import RESHAPE, SLICE, Axis, SliceSpec, ToShape

_MAX_EXACT_FLOAT = 2**24  # float32 represents every integer up to it


class _ParsedKey(NamedTuple):
    """An index in the order in which PyTorch applies it: numbers and slices, new axes, then tensors."""

    region: SliceSpec
    shape: Shape  # after the region and the new axes
    axis_indices: dict[int, TensorBase]  # tensor indices, by axis of `shape`


def is_symbolic(x: TensorBase) -> bool:
    """Whether reading this tensor could fail, because a module is being captured."""
    return context.is_capturing and x._node.value is None


def make_index_range[T: TensorBase](indices: T, count: int) -> T:
    """`arange(count)` on the device of `indices`. A graph for any batch size computes it, as `count` may vary."""
    if not (context.has_free_batch_size and is_symbolic(indices)) or count > _MAX_EXACT_FLOAT:
        return tensor_on_same_device(indices, np.arange(count))
    ones = cast("T", operands.make_filled((count,), 1, FLOAT32))  # integer ops on constants would run at once
    return convert_dtype(ones.cumsum(0) - 1, INT64)


def wrap_negative_indices[T: TensorBase](indices: T, size: int) -> T:
    """Counts negative indices from the end of an axis, without reading them."""
    return indices + (indices < 0) * size


def validate_indices[T: TensorBase](indices: T, size: int, allow_negative: bool = False) -> T:
    """Non-negative int64 indices along an axis. Kernels check no bounds, so the values are read and checked here."""
    if indices._meta.dtype.kind not in "iu":
        raise BoundsError(f"Indices must be integers, not {indices._meta.dtype}. Convert them with .long().")
    result = convert_dtype(indices, INT64)
    if is_symbolic(result) or not result.numel():
        return result
    values = result._read_array()
    min_index = int(values.min())
    if min_index < 0 and not allow_negative:
        raise BoundsError(f"Index {min_index} is out of bounds for an axis of size {size}. It must be non-negative.")
    normalize_index(min_index, size), normalize_index(int(values.max()), size)
    return operands.tensor_on_same_device(result, values % size) if min_index < 0 else result


def _normalize_item(item: Any) -> Any:
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, (bool, np.bool_, float, str)):
        raise BoundsError(f"A tensor cannot be indexed by {item!r}. Use integers, slices, or tensors of them.")
    if isinstance(item, np.integer):
        return int(item)
    if not isinstance(item, TensorBase):
        item = copy_to_tensor(item, None if np.size(item) else INT64)
    if item.dtype == np.uint8 and item.ndim:
        raise BoundsError("A uint8 index is a mask in PyTorch but indices in NumPy. Call .bool() or .long().")
    return int(item) if not item.ndim and item.dtype.kind in "iu" and not is_symbolic(item) else item


def _resolve_slice(item: slice, size: int) -> tuple[int, int, int]:
    start, stop, step = item.indices(size)
    count = len(range(start, stop, step))
    return (start, count, step) if count else (0, 0, 1)


def _count_indexed_axes(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return len(item._meta.shape) if isinstance(item, TensorBase) and item._meta.dtype == BOOL else 1


def _parse_key(key: Any, shape: Shape) -> _ParsedKey:
    items = list(map(_normalize_item, key if isinstance(key, tuple) else (key,)))
    ellipsis_rank = len(shape) - sum(map(_count_indexed_axes, items))
    if ellipsis_rank < 0 or sum([item is ... for item in items]) > 1:
        raise BoundsError(f"Too many indices for a tensor of shape {shape}.")
    slices: list[int | tuple[int, int, int]] = []
    sizes: list[int] = []
    axis_indices: dict[int, TensorBase] = {}
    for item in items:
        covered = shape[len(slices) : len(slices) + (ellipsis_rank if item is ... else _count_indexed_axes(item))]
        if item is None:
            sizes.append(1)
        elif type(item) is int:
            slices.append(normalize_index(item, covered[0]))
        elif type(item) is slice:
            slices.append(spec := _resolve_slice(item, covered[0]))
            sizes.append(spec[1])
        else:
            if item is not ...:
                axis_indices.update(enumerate(_resolve_indices(item, covered), len(sizes)))
            slices += [(0, size, 1) for size in covered]
            sizes += covered
    if len(axis_indices) > 1:  # `select_indexed` merges them, so a negative one would select from another row
        axis_indices = {
            axis: wrap_negative_indices(x, sizes[axis]) if is_symbolic(x) else x for axis, x in axis_indices.items()
        }
    return _ParsedKey(SliceSpec(tuple(slices)), (*sizes, *shape[len(slices) :]), axis_indices)


def _resolve_indices(item: TensorBase, sizes: Shape) -> tuple[TensorBase, ...]:
    if item.dtype != BOOL:
        return (validate_indices(item, sizes[0], allow_negative=True),)
    if item.shape != sizes or not sizes:
        raise BoundsError(f"A mask of shape {item._meta.shape} cannot select from axes of shape {sizes}.")
    return tuple(map(copy_to_tensor, item._read_array().nonzero()))


def _make_numpy_index(axis_indices: dict[int, TensorBase], rank: int) -> tuple[Any, ...]:
    return tuple([axis_indices[axis]._read_array() if axis in axis_indices else slice(None) for axis in range(rank)])


def select_indexed[T: TensorBase](x: T, axis_indices: dict[int, TensorBase]) -> T:
    """Merges the indexed axes and takes from the result. Adjacent axes keep their position; others move first."""
    shape, axes = x._meta.shape, list(axis_indices)
    others = [axis for axis in range(len(shape)) if axis not in axis_indices]
    merged_axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    if x._meta.device is not None:  # indices may be on the CPU
        axis_indices = {axis: copy_to_device(indices, x._meta.device) for axis, indices in axis_indices.items()}
    indices = axis_indices[axes[0]]
    for axis in axes[1:]:
        indices = indices * shape[axis] + axis_indices[axis]
    if x._ref.is_shared and not (x._requires_grad and context.grad_enabled) and not context.is_capturing:
        # A snapshot of `x` for each batch would cost as much as the whole data set.
        return cast("T", copy_to_tensor(x._read_array()[_make_numpy_index(axis_indices, len(shape))]))
    before, after = [shape[axis] for axis in others[:merged_axis]], [shape[axis] for axis in others[merged_axis:]]
    merged = operands.permute_tensor(x, others[:merged_axis] + axes + others[merged_axis:])
    merged = reshape_tensor(merged, (*before, math.prod([shape[axis] for axis in axes]), *after))
    taken = apply(TAKE, merged, reshape_tensor(cast("T", indices), (indices.numel(),)), attrs=Axis(merged_axis))
    return reshape_tensor(taken, (*before, *indices.shape, *after))


def _broadcast_value[T: TensorBase](value: T, shape: Shape) -> T:
    """Broadcasts, after dropping leading axes of size 1."""
    value_shape = value._meta.shape
    while len(value_shape) > len(shape) and value_shape[0] == 1:
        value_shape = value_shape[1:]
    try:
        return expand_tensor(reshape_tensor(value, value_shape), shape)
    except ShapeError:
        raise ShapeError(f"Values of shape {value._meta.shape} do not fit a part of shape {shape}.") from None


def _apply_basic_index[T: TensorBase](tensor: T, key: _ParsedKey) -> T:
    is_full_slice = all(spec == (0, size, 1) for spec, size in zip(key.region.slices, tensor._meta.shape, strict=False))
    part = tensor._apply_view(RESHAPE, ToShape(key.shape)) if is_full_slice else tensor._apply_view(SLICE, key.region)
    return part if part._meta.shape == key.shape else part._apply_view(RESHAPE, ToShape(key.shape))


def _is_own_slice(tensor: TensorBase, other: TensorBase, region: SliceSpec) -> bool:
    ref = other._ref
    if not isinstance(ref, ViewRef) or other._view_base is None or other._view_base[0] is not tensor:
        return False
    return ref.base is tensor._ref and ref.op is SLICE and ref.attrs == region


class Indexing[T: TensorBase]:
    def __getitem__(self: T, key: Any) -> T:
        shape = self._ref.meta.shape
        if type(key) is int and shape:
            return self._apply_view(SLICE, SliceSpec((normalize_index(key, shape[0]),)))
        if type(key) is slice and shape and (spec := _resolve_slice(key, shape[0]))[1] < shape[0]:
            return self._apply_view(SLICE, SliceSpec((spec,)))
        parsed = _parse_key(key, shape)
        if not parsed.axis_indices:
            return _apply_basic_index(self, parsed)
        is_identity = parsed.shape == shape and all(x[2] == 1 for x in parsed.region.slices if type(x) is tuple)
        source = convert_dtype(self, self._meta.dtype) if is_identity else _apply_basic_index(self, parsed)
        return select_indexed(source, parsed.axis_indices)

    def __setitem__(self: T, key: Any, value: Any) -> None:
        value = copy_to_device(operands.to_tensor_with_dtype(value, self._meta.dtype), self._meta.device)
        if isinstance(key, TensorBase) and key._meta.dtype == BOOL and key._meta.shape == self.shape and not value.ndim:
            self._assign_value(self.masked_fill(copy_to_device(cast("T", key), self._meta.device), value))
            return
        parsed = _parse_key(key, self._meta.shape)
        if not parsed.axis_indices and _is_own_slice(self, value, parsed.region):
            return  # the second half of `x[i] += y`
        part = _apply_basic_index(self, parsed)
        if parsed.axis_indices:
            part._put_indexed(parsed.axis_indices, value)
        else:
            part._assign_value(_broadcast_value(value, parsed.shape), is_fill=value.numel() == 1)

    def _put_indexed(self: T, axis_indices: dict[int, TensorBase], value: T) -> None:
        """Where an index repeats, the last value is stored."""
        shape, size = self._meta.shape, self.numel()
        index = _make_numpy_index(axis_indices, len(shape))
        is_fill = value.numel() == 1
        value = _broadcast_value(value, np.broadcast_to(False, shape)[index].shape)
        is_tracked = context.grad_enabled and (self._requires_grad or value._requires_grad)
        if is_tracked or not write_in_place(self._ref, index, value._node, is_fill):
            sources = np.arange(size).reshape(shape)
            sources[index] = np.arange(size, size + value.numel()).reshape(value.shape)
            combined = concat_tensors([reshape_tensor(self, (size,)), reshape_tensor(value, (value.numel(),))], 0)
            self._assign_value(select_indexed(combined, {0: copy_to_tensor(sources)}))

    def __iter__(self: T) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def __contains__(self: T, value: Any) -> bool:
        return bool(self.eq(value).any())

    def index_select(self: T, dim: int, index: T) -> T:
        if index.ndim > 1:
            raise ShapeError(f"index_select needs a vector of indices but got shape {index._meta.shape}.")
        indices = reshape_tensor(validate_indices(index, self.size(dim)), (index.numel(),))
        return select_indexed(convert_dtype(self, self._meta.dtype), {normalize_axis(dim, self.ndim): indices})

    def _gather_unchecked(self: T, dim: int, indices: T) -> T:
        """`gather` for indices that are known to be in bounds, and so need not be read."""
        return select_indexed(convert_dtype(self, self._meta.dtype), _make_axis_indices(self, dim, indices))

    def gather(self: T, dim: int, index: T) -> T:
        return reshape_tensor(self._gather_unchecked(dim, validate_indices(index, self.size(dim))), index._meta.shape)

    def take_along_dim(self: T, indices: T, dim: int | None = None) -> T:
        """`gather`, after broadcasting the other axes. Without `dim`, both tensors are flattened."""
        if dim is None:
            return self.flatten().gather(0, indices.flatten())
        if indices.ndim != self.ndim:
            raise ShapeError(f"take_along_dim needs {self.ndim} axes of indices but got shape {indices._meta.shape}.")
        axis = normalize_axis(dim, self.ndim)
        shape = np.broadcast_shapes(*[replace_axis(x._meta.shape, axis, 1) for x in (self, indices)])
        source, indices = (expand_tensor(x, replace_axis(shape, axis, x.size(axis))) for x in (self, indices))
        return source.gather(axis, wrap_negative_indices(indices, self.size(axis)))

    def index_fill(self: T, dim: int, index: T, value: Any) -> T:
        result = self.clone()
        indices = validate_indices(index, self.size(dim), allow_negative=True).flatten()
        values = operands.to_tensor_with_dtype(value, self._meta.dtype)
        result._put_indexed({normalize_axis(dim, self.ndim): indices}, copy_to_device(values, self._meta.device))
        return result

    def scatter(self: T, dim: int, index: T, src: Any = None, *, value: float | None = None) -> T:
        values, result = operands.to_tensor_with_dtype(value if src is None else src, self._meta.dtype), self.clone()
        if values.ndim:
            values = values[tuple(map(slice, index.shape))]
        result._put_indexed(_make_axis_indices(self, dim, validate_indices(index, self.size(dim))), values)
        return result

    def index_add(self: T, dim: int, index: T, source: T, *, alpha: float = 1) -> T:
        values = source if alpha == 1 else source * alpha
        indices = validate_indices(index, self.size(dim))
        return apply(INDEX_ADD, self, indices, values, attrs=Axis(normalize_axis(dim, self.ndim)))

    def scatter_add(self: T, dim: int, index: T, src: T) -> T:
        targets = tensor_on_same_device(self, np.arange(self.numel()).reshape(self.shape)).gather(dim, index).flatten()
        return self.flatten().index_add(0, targets, src[tuple(map(slice, index.shape))].flatten()).view(self.shape)

    def unfold(self: T, dimension: int, size: int, step: int) -> T:
        """A view of each window along one axis, with the window's elements on a new last axis."""
        axis, length = normalize_axis(dimension, self.ndim), self.size(dimension)
        if not 0 < size <= length or step < 1:
            raise ShapeError(f"unfold cannot take windows of {size}, {step} apart, from an axis of size {length}.")
        size, step = as_index(size), min(as_index(step), length)
        return self._apply_view(UNFOLD, UnfoldParams(axis, size, step, (length - size) // step + 1))

    def masked_select(self: T, mask: T) -> T:
        shape = np.broadcast_shapes(self.shape, mask.shape)
        return expand_tensor(self, shape)[expand_tensor(mask, shape)]

    def nonzero(self: T, *, as_tuple: bool = False) -> Any:
        """The indices of the nonzero elements: one row each, or with `as_tuple` one tensor per axis."""
        values = self._read_array()
        if as_tuple:
            return tuple([tensor_on_same_device(self, x) for x in values.nonzero()])
        return tensor_on_same_device(self, np.argwhere(values))

    def diagonal(self: T, offset: int = 0) -> T:
        """A view of a matrix's diagonal."""
        if self.ndim != 2:
            raise ShapeError(f"diagonal expects a matrix but got shape {self._meta.shape}.")
        (rows, columns), offset = self.shape, as_index(offset)
        top, left = max(-offset, 0), max(offset, 0)
        return self.view(-1)[top * columns + left :: columns + 1][: max(min(rows - top, columns - left), 0)]

    def diag(self: T, diagonal: int = 0) -> T:
        """A matrix's diagonal, or the matrix that has this vector on its diagonal."""
        if self.ndim != 1:
            return self.diagonal(diagonal).clone()
        size = len(self) + abs(diagonal)
        matrix = tensor_on_same_device(self, np.zeros((size, size), self._meta.dtype))
        matrix.diagonal(diagonal)._assign_value(self)
        return matrix

    def trace(self: T) -> T:
        return self.diagonal().sum()

    def tril(self: T, diagonal: int = 0) -> T:
        mask = ~np.tri(self.size(-2), self.size(-1), as_index(diagonal), bool)
        return self.masked_fill(tensor_on_same_device(self, mask), 0)

    def triu(self: T, diagonal: int = 0) -> T:
        mask = np.tri(self.size(-2), self.size(-1), as_index(diagonal) - 1, bool)
        return self.masked_fill(tensor_on_same_device(self, mask), 0)


def _make_axis_indices[T: TensorBase](tensor: T, dim: int, indices: T) -> dict[int, TensorBase]:
    """Indices for every axis: `indices` along `dim`, and the identity along the others."""
    indices = reshape_tensor(indices, indices._meta.shape or (1,))
    shape, axis, ones = indices._meta.shape, normalize_axis(dim, tensor.ndim), (1,) * tensor.ndim
    if len(shape) != tensor.ndim or any(n > tensor.size(other) for other, n in enumerate(shape) if other != axis):
        raise ShapeError(f"An index of shape {shape} does not fit shape {tensor._meta.shape} along dim {dim}.")

    def make_identity(other: int, size: int) -> T:
        values = tensor_on_same_device(indices, np.arange(size)) if other else make_index_range(indices, size)
        return reshape_tensor(values, replace_axis(ones, other, size))

    return {other: indices if other == axis else make_identity(other, size) for other, size in enumerate(shape)}
