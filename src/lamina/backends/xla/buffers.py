"""Values in device memory."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from lamina.backends.storage import Storage
from lamina.errors import LaminaError
from lamina.graph import Array, DType, Shape

_MAX_MIRRORED_BYTES = 1 << 23  # a million labels
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def is_mirrored(size: int, dtype: DType) -> bool:
    """Labels, indices and counters keep a host copy, so that validating them does not synchronize the device."""
    return dtype.kind in "ib" and size * dtype.itemsize <= _MAX_MIRRORED_BYTES


class DeviceLayout(NamedTuple):
    shape: Shape
    dtype: DType
    channels_last: bool  # true of every 4-D value that a program computed; most uploads keep the host's order


class _BorrowedStorage:
    """Keeps a storage out of the pool, and prevents its donation, while XLA references its array."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.__array_interface__ = storage.array().__array_interface__


def borrow_host_array(storage: Storage) -> Array:
    """Returns the values for an asynchronous transfer."""
    return np.asarray(_BorrowedStorage(storage), order="C")


class DeviceStorage:
    """A value on a device. Only a run that has the last reference to it may donate its buffer."""

    __slots__ = ("_buffer", "_target", "layout", "mirror")

    def __init__(self, layout: DeviceLayout, target: Any, buffer: Any, mirror: Storage | None = None) -> None:
        self.layout, self._target, self._buffer, self.mirror = layout, target, buffer, mirror

    @staticmethod
    def from_host(values: Storage, target: Any) -> DeviceStorage:
        """Starts an asynchronous transfer, which overlaps the device's queued work."""
        shape, dtype, _ = values.layout
        layout = DeviceLayout(shape, dtype, False)
        if is_mirrored(math.prod(shape), dtype):
            return DeviceStorage(layout, target, None, values)
        return DeviceStorage(layout, target, _upload_storage(values, target))

    @staticmethod
    def from_array(values: Array, target: Any) -> DeviceStorage:
        """Uploads a copy of floating-point `values` in the layout that a program's outputs have."""
        layout = DeviceLayout(values.shape, values.dtype, values.ndim == 4)
        physical = Storage.from_array(values.transpose(TO_CHANNELS_LAST) if layout.channels_last else values)
        return DeviceStorage(layout, target, _upload_storage(physical, target))

    def get_buffer(self) -> Any:
        if self._buffer is None:
            assert self.mirror is not None
            self._buffer = _upload_storage(self.mirror, self._target)
        return self._buffer

    def is_deleted(self) -> bool:
        """Whether an execution has consumed the buffer."""
        return isinstance(self._buffer, jax.Array) and self._buffer.is_deleted()

    def array(self) -> Array:
        """Returns the values on the host, after waiting for the run that computes them."""
        if self.mirror is not None:
            return self.mirror.array()
        values = np.array(self.get_buffer())  # a copy, since on the CPU target a view would alias a donated buffer
        return values.transpose(TO_CHANNELS_FIRST) if self.layout.channels_last else values


class LostStorage(DeviceStorage):
    """A result of a run that failed. `_buffer` is the error message."""

    def get_buffer(self) -> Any:
        raise LaminaError(f"This tensor has no value, since its step failed: {self._buffer}\nLoad or compute it again.")


def _upload_storage(values: Storage, target: Any) -> Any:
    with jax.enable_x64(True):
        return jax.device_put(borrow_host_array(values), target)
