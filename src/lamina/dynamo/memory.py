"""Shares memory between PyTorch's tensors and lamina's storages."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lamina.backends.storage import OVERREAD_BYTES, Block, Layout, Storage, pool
from lamina.graph import Array, Shape

FLOAT32 = np.dtype(np.float32)
_BYTES = np.dtype(np.uint8)
_PAGE_BYTES = 4096  # the smallest unit of memory protection on any supported platform
_MAX_CHEAP_COPY_BYTES = 1 << 16


def get_axis_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Returns the axes from the slowest in memory to the fastest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def is_dense(shape: Shape, strides: Sequence[int]) -> bool:
    """Whether the elements fill one range of memory, without gaps or overlap."""
    axes = [axis for axis in get_axis_order(strides) if shape[axis] > 1]
    return all(strides[axis] == math.prod(shape[x] for x in axes[index + 1 :]) for index, axis in enumerate(axes))


def select_layout(shape: Shape, strides: tuple[int, ...]) -> Layout:
    """Returns the layout in which plans read a tensor: its own if that is dense."""
    return Layout(shape, FLOAT32, strides) if is_dense(shape, strides) else Layout.contiguous(shape, FLOAT32)


class _BorrowedBlock:
    """PyTorch's memory, with the attributes of a `Block`."""

    __slots__ = ("address", "nbytes", "tensor")
    start = 0

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.address, self.nbytes = tensor, tensor.data_ptr(), tensor.nbytes

    @property
    def memory(self) -> Array:
        return np.frombuffer((ctypes.c_uint8 * self.nbytes).from_address(self.address), _BYTES)


def borrow_tensor(tensor: torch.Tensor, layout: Layout) -> Storage:
    """Returns a storage over the tensor's memory. It has an owner, so no run overwrites it or adds it to the pool."""
    block: Any = _BorrowedBlock(tensor)
    return Storage(layout, block, owner=block)


def _is_overread_safe(block: Block, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the bytes that kernels may read after `block` lie in a page that holds part of a live tensor."""
    last_byte = block.address + block.nbytes - 1
    page_start = (last_byte + OVERREAD_BYTES) // _PAGE_BYTES * _PAGE_BYTES
    if page_start <= last_byte:
        return True
    return block.nbytes > _MAX_CHEAP_COPY_BYTES and any(
        page_start - x.nbytes < x.data_ptr() < page_start + _PAGE_BYTES and is_dense(x.shape, x.stride())
        for x in tensors
    )


def import_tensors(tensors: Sequence[torch.Tensor], layouts: Sequence[Layout]) -> list[Storage]:
    """Returns storages with `layouts`, which are dense. A tensor is copied only if kernels cannot read it in place."""
    storages = []
    for tensor, layout in zip(tensors, layouts, strict=True):
        storage = borrow_tensor(tensor, layout)
        source = storage.block
        # PyTorch can negate lazily, and can represent a zero gradient without memory.
        is_readable = tensor.stride() == layout.strides and source.address and not tensor.is_neg()
        if not (is_readable and _is_overread_safe(source, tensors)):
            storage = Storage(layout, pool.allocate(source.nbytes))
            if is_readable:
                ctypes.memmove(storage.address, source.address, source.nbytes)
            else:
                _wrap_storage(storage, layout).copy_(tensor.detach())
        storages.append(storage)
    return storages


@functools.lru_cache(4096)
def _describe_layout(layout: Layout) -> dict[str, Any]:
    strides = tuple(stride * layout.dtype.itemsize for stride in layout.strides)
    return {"version": 3, "shape": layout.shape, "typestr": layout.dtype.str, "strides": strides}


class _ExportedMemory:
    """Keeps a storage's memory out of the pool for as long as a PyTorch tensor refers to it."""

    __slots__ = ("__array_interface__", "_storage")

    def __init__(self, storage: Storage, layout: Layout) -> None:
        self._storage = storage
        self.__array_interface__ = _describe_layout(layout) | {"data": (storage.address, False)}


def _wrap_storage(storage: Storage, layout: Layout) -> torch.Tensor:
    return torch.from_numpy(np.asarray(_ExportedMemory(storage, layout)))


def export_results(results: Sequence[Storage], layouts: Sequence[Layout], others: Sequence[Storage]) -> list[Any]:
    """Converts flat results to tensors with `layouts`. They share no memory with each other or with `others`."""
    tensors, used_blocks = [], {storage.block for storage in others}
    for result, layout in zip(results, layouts, strict=True):
        if result.block in used_blocks or (result.layout.strides != (1,) and result.layout.shape != (1,)):
            result = Storage.from_array(result.array())
        used_blocks.add(result.block)
        tensors.append(_wrap_storage(result, layout))
    return tensors


def export_bytes(storage: Storage) -> torch.Tensor:
    """Returns the storage's bytes with their padding, so that `borrow_tensor` is safe on them and on any copy."""
    byte_count = storage.block.address + storage.block.nbytes + OVERREAD_BYTES - storage.address
    return _wrap_storage(storage, Layout((byte_count,), _BYTES, (1,)))


def overwrite_tensor(tensor: torch.Tensor, result: Storage) -> None:
    """Stores a computed vector in a dense one. Like PyTorch's BatchNorm, it leaves the version counter unchanged."""
    ctypes.memmove(tensor.data_ptr(), result.address, tensor.nbytes)
