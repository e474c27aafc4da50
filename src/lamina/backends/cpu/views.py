"""The buffers of a plan, and strided views of them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lamina.backends.storage import Layout
from lamina.graph import DType, Shape
from lamina.ops.movement import SliceSpec

Order = tuple[int, ...]  # axes from the slowest in memory to the fastest
CHANNELS_LAST: Order = (0, 2, 3, 1)


@dataclass(eq=False)
class Buffer:
    nbytes: int
    slot: int | None = None  # its index in a run's addresses; None until assigned
    offset: int = 0  # in bytes from that address


class View(NamedTuple):
    buffer: Buffer
    offset: int  # in elements, like the strides
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType

    @staticmethod
    def allocate(shape: Shape, dtype: DType, order: Order | None = None) -> View:
        strides = compute_dense_strides(shape, order or tuple(range(len(shape))))
        return View(Buffer(math.prod(shape) * dtype.itemsize), 0, shape, strides, dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.dtype, self.strides)

    @property
    def order(self) -> Order:
        """Channels-last if the strides allow that reading, since axes of size 1 have no fixed position."""
        if len(self.shape) == 4 and self.is_dense(CHANNELS_LAST):
            return CHANNELS_LAST
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    def is_dense(self, order: Order) -> bool:
        return _is_dense(self.shape, self.strides, order)

    def permute(self, axes: Sequence[int]) -> View:
        return self._replace(shape=tuple([self.shape[a] for a in axes]), strides=tuple([self.strides[a] for a in axes]))

    def expand(self, shape: Shape) -> View:
        strides = _broadcast_strides(self.shape, self.strides, len(shape))
        return View(self.buffer, self.offset, shape, strides, self.dtype)

    def slice(self, spec: SliceSpec) -> View:
        offset, shape, strides = self.offset, [], []
        for item, stride in zip(spec.slices, self.strides, strict=False):
            offset += stride * (item if isinstance(item, int) else item[0])
            if not isinstance(item, int):
                shape.append(item[1])
                strides.append(stride * item[2])
        count = len(spec.slices)
        return View(self.buffer, offset, (*shape, *self.shape[count:]), (*strides, *self.strides[count:]), self.dtype)

    def reshape(self, shape: Shape) -> View | None:
        """Returns None if the reshape needs a copy."""
        runs = [(size, strides[0]) for size, strides in merge_axes(self.shape, [self.strides])]
        strides, remaining, stride = [], 1, 1
        for size in reversed(shape):
            if remaining == 1 and size > 1:
                remaining, stride = runs.pop()
            if remaining % size:
                return None
            strides.append(stride)
            remaining, stride = remaining // size, stride * size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


@functools.lru_cache(4096)
def _is_dense(shape: Shape, strides: tuple[int, ...], order: Order) -> bool:
    expected = compute_dense_strides(shape, order)
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, expected, strict=True))


@functools.lru_cache(4096)
def _broadcast_strides(shape: Shape, strides: tuple[int, ...], rank: int) -> tuple[int, ...]:
    kept = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return (*[0] * (rank - len(shape)), *kept)


@functools.lru_cache(4096)
def compute_dense_strides(shape: Shape, order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def merge_axes(
    shape: Shape, stride_sets: Sequence[Sequence[int]], order: Order | None = None
) -> list[tuple[int, list[int]]]:
    """Coalesces axes that are contiguous in `order` for all `stride_sets`. Returns (size, strides) of each."""
    merged: list[tuple[int, list[int]]] = []
    for axis in order or range(len(shape)):
        size, strides = shape[axis], [strides[axis] for strides in stride_sets]
        if size > 1:
            is_contiguous = merged and merged[-1][1] == [stride * size for stride in strides]
            merged.append((merged.pop()[0] * size if is_contiguous else size, strides))
    return merged
