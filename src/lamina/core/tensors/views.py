"""Methods that rearrange a tensor. Those that give views in PyTorch give views here."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import index as as_index
from typing import Any

from lamina.core import operands
from lamina.core.aliasing import make_meta_array
from lamina.core.arguments import BoundsError, accept_numpy_keywords, normalize_axes, normalize_axis, parse_integers
from lamina.core.devices import MemoryFormat
from lamina.core.node_ref import NodeRef
from lamina.core.operands import expand_tensor, make_axis_slice, narrow_tensor, replace_axis, reshape_tensor
from lamina.core.tensor_base import TensorBase, apply
from lamina.errors import ShapeError
from lamina.graph import Shape
from lamina.ops.movement import EXPAND, PERMUTE, RESHAPE, SLICE, Axes, SliceSpec, ToShape


def _infer_size(shape: Shape, source: Shape) -> Shape:
    """Replaces the one -1 in `shape`, so that it has as many elements as `source`."""
    if -1 not in shape:
        return shape
    known_size, total = -math.prod(shape), math.prod(source)
    if shape.count(-1) > 1 or known_size <= 0 or total % known_size:
        raise ShapeError(f"reshape cannot turn shape {source}, which has {total} elements, into {shape}.")
    return replace_axis(shape, shape.index(-1), total // known_size)


def normalize_index(index: int, size: int) -> int:
    """Checks the bounds of an index, and makes it non-negative."""
    if not -size <= index < size:
        raise BoundsError(f"Index {index} is out of bounds for an axis of size {size}.")
    return index % size


class Views[T: TensorBase]:
    def view(self: T, *shape: Any) -> T:
        return self._apply_view(RESHAPE, ToShape(_infer_size(parse_integers(shape), self._ref.meta.shape)))

    def reshape(self: T, *sizes: Any, shape: Sequence[int] | None = None) -> T:
        """A view, or a copy where PyTorch would make one."""
        target = ToShape(_infer_size(parse_integers(sizes if shape is None else (shape,)), self._ref.meta.shape))
        if type(self._ref) is not NodeRef:
            try:
                make_meta_array(self._ref).reshape(target.shape, copy=False)
            except ValueError:
                return apply(RESHAPE, self, attrs=target)
        return self._apply_view(RESHAPE, target)

    def view_as(self: T, other: TensorBase) -> T:
        return self.view(other._meta.shape)

    def reshape_as(self: T, other: TensorBase) -> T:
        return self.reshape(other._meta.shape)

    def is_contiguous(self: T) -> bool:
        try:
            return type(self._ref) is NodeRef or make_meta_array(self._ref).flags.c_contiguous
        except ValueError:
            return False

    def contiguous(self: T, memory_format: MemoryFormat | None = None) -> T:
        return self if self.is_contiguous() else self.clone()

    def flatten(self: T, start_dim: int = 0, end_dim: int = -1) -> T:
        shape = self._ref.meta.shape
        first, last = normalize_axis(start_dim, len(shape)), normalize_axis(end_dim, len(shape))
        if first > last:
            raise ShapeError(f"flatten needs start_dim before end_dim but got {start_dim} and {end_dim}.")
        if first == last and shape:
            return self
        return self.reshape((*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))

    def ravel(self: T) -> T:
        return self.flatten()

    def unflatten(self: T, dim: int, sizes: Sequence[int]) -> T:
        shape, axis = self._meta.shape, normalize_axis(dim, self.ndim)
        return self.view(replace_axis(shape, axis, *_infer_size(parse_integers(sizes), shape[axis : axis + 1])))

    @accept_numpy_keywords
    def squeeze(self: T, *dims: Any, dim: int | Sequence[int] | None = None) -> T:
        axes = normalize_axes(parse_integers(dims) or dim, self.ndim)
        return self.view([size for axis, size in enumerate(self._meta.shape) if size != 1 or axis not in axes])

    @accept_numpy_keywords
    def unsqueeze(self: T, dim: int) -> T:
        shape, axis = self._meta.shape, normalize_axis(dim, self.ndim + 1)
        return self._apply_view(RESHAPE, ToShape((*shape[:axis], 1, *shape[axis:])))

    def permute(self: T, *order: Any, dims: Sequence[int] = ()) -> T:
        axes = tuple([normalize_axis(dim, self.ndim) for dim in parse_integers(order or dims)])
        return self._apply_view(PERMUTE, Axes(axes))

    def transpose(self: T, dim0: int, dim1: int) -> T:
        first, second = normalize_axis(dim0, self.ndim), normalize_axis(dim1, self.ndim)
        return self.permute([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    swapaxes = transpose

    def movedim(self: T, source: int, destination: int) -> T:
        order = list(range(self.ndim))
        order.insert(normalize_axis(destination, self.ndim), order.pop(normalize_axis(source, self.ndim)))
        return self.permute(order)

    def t(self: T) -> T:
        if self.ndim > 2:
            raise ShapeError(f"t() expects a matrix but got shape {self._meta.shape}. Use transpose or permute.")
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self: T) -> T:
        return self.transpose(-2, -1)

    def expand(self: T, *sizes: Any) -> T:
        requested = parse_integers(sizes)
        current = (-1,) * (len(requested) - self.ndim) + self._meta.shape
        shape = tuple([current[axis] if size == -1 else size for axis, size in enumerate(requested)])
        return self._apply_view(EXPAND, ToShape(shape))

    broadcast_to = expand

    def expand_as(self: T, other: TensorBase) -> T:
        return self.expand(other._meta.shape)

    def repeat(self: T, *repeats: Any) -> T:
        counts = parse_integers(repeats)
        if len(counts) < self.ndim:
            raise ShapeError(f"repeat needs a count for each axis of shape {self._meta.shape} but got {counts}.")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self._meta.shape, strict=True))
        unit_view = reshape_tensor(self, tuple([n for _, size in pairs for n in (1, size)]))
        copies = apply(EXPAND, unit_view, attrs=ToShape(tuple([n for pair in pairs for n in pair])))
        return reshape_tensor(copies, tuple(map(math.prod, pairs)))

    def tile(self: T, *dims: Any) -> T:
        counts = parse_integers(dims)
        return self.repeat((1,) * (self.ndim - len(counts)) + counts)

    def repeat_interleave(self: T, repeats: int, dim: int | None = None) -> T:
        if dim is None:
            return self.flatten().repeat_interleave(repeats, 0)
        shape, axis, count = self._meta.shape, normalize_axis(dim, self.ndim), parse_integers((repeats,))[0]
        unit_view = reshape_tensor(self, replace_axis(shape, axis, shape[axis], 1))
        copies = expand_tensor(unit_view, replace_axis(shape, axis, shape[axis], count))
        return reshape_tensor(copies, replace_axis(shape, axis, shape[axis] * count))

    def flip(self: T, *axes: Any, dims: Sequence[int] = ()) -> T:
        flipped = [normalize_axis(dim, self.ndim) for dim in parse_integers(axes or dims)]
        slices = [(max(n - 1, 0), n, -1) if axis in flipped else (0, n, 1) for axis, n in enumerate(self._meta.shape)]
        return apply(SLICE, self, attrs=SliceSpec(tuple(slices)))

    def flipud(self: T) -> T:
        return self.flip(0)

    def fliplr(self: T) -> T:
        return self.flip(1)

    def rot90(self: T, k: int = 1, dims: Sequence[int] = (0, 1)) -> T:
        flipped = self.flip([(), dims[1:], dims, dims[:1]][k % 4])
        return flipped.transpose(*dims) if k % 2 else flipped

    def roll(self: T, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> T:
        if dims is None:
            return reshape_tensor(self.flatten().roll(shifts, 0), self._meta.shape)
        result = self.clone()
        for shift, dim in zip(parse_integers((shifts,)), parse_integers((dims,)), strict=True):
            axis, size = normalize_axis(dim, self.ndim), self.size(dim)
            split_index = -shift % max(size, 1)
            tail = narrow_tensor(result, axis, split_index, size - split_index)
            result = operands.concat_tensors([tail, narrow_tensor(result, axis, 0, split_index)], axis)
        return result

    def narrow(self: T, dim: int, start: int, length: int) -> T:
        start, length = parse_integers((start + self.size(dim) if start < 0 else start, length))
        axis = normalize_axis(dim, self.ndim)
        return self._apply_view(SLICE, make_axis_slice(self._meta.shape, axis, (start, length, 1)))

    def select(self: T, dim: int, index: int) -> T:
        offset = normalize_index(as_index(index), self.size(dim))
        return self._apply_view(SLICE, make_axis_slice(self._meta.shape, normalize_axis(dim, self.ndim), offset))

    def split(self: T, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[T, ...]:
        total, split_size = self.size(dim), split_size_or_sections
        if isinstance(split_size, Sequence):
            sizes = list(split_size)
        else:
            sizes = [min(split_size, total - first) for first in range(0, total or 1, max(split_size, 1))]
        if sum(sizes) != total:
            raise ShapeError(f"split cannot cut an axis of size {total} into parts of {split_size}.")
        return tuple([self.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)])

    def chunk(self: T, chunks: int, dim: int = 0) -> tuple[T, ...]:
        if chunks < 1:
            raise ShapeError(f"chunk needs at least 1 chunk, not {chunks}.")
        return self.split(-(-self.size(dim) // chunks), dim)

    def unbind(self: T, dim: int = 0) -> tuple[T, ...]:
        return tuple([self.select(dim, index) for index in range(self.size(dim))])
