"""Values in host memory, and a pool that avoids the page faults of new allocations in each training step."""

import functools
import math
import sys
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from lamina.graph import Array, DType, Shape

ALIGNMENT = 64
OVERREAD_BYTES = 1024  # kernels may read, never write, this many bytes past the end of any value
_TINY, _SMALL = 1 << 10, 1 << 13  # small allocations are rounded up to one of these sizes
_MAX_SMALL_BYTES = 1 << 24  # idle, per size


class Layout(NamedTuple):
    shape: Shape
    dtype: DType
    strides: tuple[int, ...]  # in elements

    @staticmethod
    @functools.lru_cache(1024)
    def contiguous(shape: Shape, dtype: DType) -> Layout:
        return Layout(shape, dtype, tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))]))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view_memory(self, memory: Array, offset: int) -> Array:
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, offset, strides)


class Block:
    """Aligned memory, followed by `OVERREAD_BYTES` of readable padding."""

    __slots__ = ("address", "memory", "nbytes", "start")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        try:
            self.memory = np.empty(nbytes + ALIGNMENT + OVERREAD_BYTES, np.uint8)
        except MemoryError, ValueError:
            raise MemoryError(
                f"No room for {nbytes / 2**30:,.1f} GiB. Use a smaller batch or smaller images."
            ) from None
        address = self.memory.__array_interface__["data"][0]
        self.start: int = -address % ALIGNMENT
        self.address: int = address + self.start


class _Pool:
    """Idle blocks by size. Their total never exceeds the peak usage, and the least recently used are freed first.

    It has no lock, since `release` runs in destructors. A race can only make the byte counts inaccurate.
    """

    def __init__(self) -> None:
        self._small: dict[int, list[Block]] = {_TINY: [], _SMALL: []}
        self._idle: OrderedDict[int, list[Block]] = OrderedDict()
        self._idle_bytes = self._used_bytes = self._peak_bytes = 0

    def allocate(self, nbytes: int) -> Block:
        if nbytes <= _SMALL:
            nbytes = _SMALL if nbytes > _TINY else _TINY
            try:
                return self._small[nbytes].pop()
            except IndexError:
                return Block(nbytes)
        try:
            block = self._idle[nbytes].pop()
            self._idle_bytes -= nbytes
        except KeyError, IndexError:
            self._trim_idle(self._peak_bytes // 2)
            block = Block(nbytes)
        self._used_bytes += nbytes
        self._peak_bytes = max(self._peak_bytes, self._used_bytes)
        return block

    def release(self, block: Block) -> None:
        if block.nbytes <= _SMALL:
            if len(blocks := self._small[block.nbytes]) < _MAX_SMALL_BYTES // block.nbytes:
                blocks.append(block)
            return
        blocks = self._idle.pop(block.nbytes, [])
        blocks.append(block)
        self._idle[block.nbytes] = blocks
        self._idle_bytes += block.nbytes
        self._used_bytes -= block.nbytes

    def _trim_idle(self, limit: int) -> None:
        while self._idle_bytes > limit or len(self._idle) > 1024:
            try:
                nbytes, blocks = self._idle.popitem(last=False)
            except KeyError:
                self._idle_bytes = 0
                return
            self._idle_bytes -= nbytes * len(blocks)


pool = _Pool()


class Storage:
    """A computed value. Only a run that has the last reference to it may overwrite it."""

    __slots__ = ("__weakref__", "address", "block", "layout", "owner", "prepacked")

    def __init__(self, layout: Layout, block: Block, owner: Storage | None = None, offset: int = 0) -> None:
        self.layout = layout
        self.block = block
        self.address = block.address + offset
        self.owner: Any = owner  # the storage that owns `block`, or None if this one does
        self.prepacked: dict[Any, Any] | None = None  # a back end's cache for this value, such as packed weights

    @staticmethod
    def from_array(values: Array, dtype: DType | None = None) -> Storage:
        """Returns a contiguous copy of `values`."""
        layout = Layout.contiguous(values.shape, values.dtype if dtype is None else dtype)
        storage = Storage(layout, pool.allocate(layout.nbytes))
        np.ndarray(values.shape, layout.dtype, storage.block.memory, storage.block.start)[...] = values
        return storage

    def array(self) -> Array:
        """A view of the memory, which must not outlive this storage."""
        block = self.block
        return self.layout.view_memory(block.memory, block.start + self.address - block.address)

    def wrap_result(self, values: Array, dtype: DType) -> Storage:
        """Stores the result of a NumPy operation on `array()`, without a copy if it is a view of that array."""
        if values.base is not self.block.memory or values.dtype != dtype or not values.size:
            return Storage.from_array(values, dtype)
        layout = Layout(values.shape, dtype, tuple([stride // dtype.itemsize for stride in values.strides]))
        return self.view(layout, values.__array_interface__["data"][0] - self.address)

    def view(self, layout: Layout, offset: int) -> Storage:
        """Returns a view of the same memory that starts `offset` bytes later."""
        return Storage(layout, self.block, self.owner or self, self.address - self.block.address + offset)

    def donate(self, layout: Layout) -> Storage:
        """Transfers the memory to a new storage. The caller must have the last reference to this one."""
        self.owner = recipient = Storage(layout, self.block)
        return recipient

    def __del__(self, release: Any = pool.release, is_exiting: Any = sys.is_finalizing) -> None:
        if self.owner is None and not is_exiting():  # at exit, the names that the pool reads may be gone
            release(self.block)


def count_external_references(items: list[Any], index: int) -> int:
    """Counts the references to `items[index]` outside that list."""
    return sys.getrefcount(items[index]) - _OWN_REFERENCES


_OWN_REFERENCES = 0
_OWN_REFERENCES = count_external_references([object()], 0)
