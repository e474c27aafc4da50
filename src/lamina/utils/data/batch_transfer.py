"""Moves batches and exceptions from a worker to the main process.

With shared memory, the worker writes a batch into one of its slots and sends only the segment sizes, so it never
blocks on the pipe, and the main process copies each tensor once. The slots are anonymous files: they do not count
against the size of /dev/shm, and vanish with their processes.
"""

import ctypes
import io
import mmap
import pickle
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import accumulate, pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from lamina.core import Tensor, tensor
from lamina.errors import GradientError, LaminaError
from lamina.utils.numpy_interop import needs_tensor_ops, view_as_numpy

_MFD_CLOEXEC = 1


class WorkerError(LaminaError, RuntimeError):
    """A DataLoader worker could not start, exited unexpectedly, or exceeded `timeout`."""


class SharedSlot:
    """A growable shared buffer, which a forked worker inherits."""

    def __init__(self) -> None:
        # Portable builds of Python lack os.memfd_create, although the C library has it.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"lamina-batch", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), "memfd_create failed")
        self._file = io.FileIO(descriptor, "r+")
        self._view = memoryview(b"")

    def write_segments(self, segments: list[memoryview]) -> None:
        """Replaces the contents by the concatenation of `segments`."""
        self._file.seek(0)
        for segment in segments:
            while segment:
                segment = segment[self._file.write(segment) :]

    def read_segments(self, sizes: list[int]) -> list[memoryview]:
        """Returns views that are valid until the next write."""
        if sum(sizes) > len(self._view):
            self._view = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
        return [self._view[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]

    def close(self) -> None:
        """Frees the memory, even if other forked processes have inherited the file."""
        self._view = memoryview(b"")
        self._file.truncate(0)
        self._file.close()


def create_slots(count: int) -> list[SharedSlot]:
    """Returns no slots where anonymous files are unavailable. Batches then go through the pipe."""
    with suppress(AttributeError, OSError):
        return [SharedSlot() for _ in range(count)]
    return []


class ResultSender:
    """The worker's end of the channel. At most one unread result may exist for each slot."""

    def __init__(self, connection: Connection, slots: list[SharedSlot]) -> None:
        self._connection, self._slots, self._sent_count = connection, slots, 0
        self._pipe_writer = ThreadPoolExecutor(1)  # so that a full pipe does not stop the prefetching

    def send_result(self, result: Any) -> None:
        """Serializes `result` before returning, so the data set may reuse its buffers."""
        segments = _serialize_result(result)
        if self._slots:
            slot_index = self._sent_count % len(self._slots)
            self._slots[slot_index].write_segments(segments)
            self._connection.send((slot_index, list(map(len, segments))))
            self._sent_count += 1
        else:
            self._pipe_writer.submit(self._connection.send, (None, list(map(bytes, segments))))


def deserialize_result(message: tuple[int | None, list[Any]], slots: list[SharedSlot]) -> Any:
    """Rebuilds the result that a `ResultSender` announced with `message`. It does not alias the slot."""
    slot_index, contents = message
    payload, *buffers = contents if slot_index is None else slots[slot_index].read_segments(contents)
    return pickle.loads(payload, buffers=buffers)


def make_exception_picklable(error: BaseException, include_cause: bool = True) -> Any:
    """Returns an object that unpickles to an exception of the same type, with the same notes and cause."""
    cause = make_exception_picklable(error.__cause__, False) if include_cause and error.__cause__ else None
    try:
        pickled = b"".join(_serialize_result(error, out_of_band=False))
        if str(pickle.loads(pickled)) != str(error):  # its __init__ formats the arguments again
            pickled = b""
    except Exception:
        pickled = b""
    attributes = {}
    for name, value in ({} if pickled else vars(error)).items():
        with suppress(Exception):
            _serialize_result(value)
            attributes[name] = value
    return _DeferredCall(_rebuild_exception, pickled, type(error), str(error), attributes, cause)


def describe_exception(error: BaseException, worker_id: int) -> str:
    """Formats the traceback, which pickling discards."""
    text = "".join(traceback.format_exception(error)).rstrip()
    return f"Raised in DataLoader worker {worker_id}. Original {text}"


class _DeferredCall:
    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _rebuild_exception(
    pickled: bytes, error_type: type[BaseException], message: str, attributes: dict[str, Any], cause: Any
) -> BaseException:
    error: BaseException = pickle.loads(pickled) if pickled else error_type.__new__(error_type)
    if not pickled:
        error.args = (message,)
        vars(error).update(attributes)
    error.__cause__ = cause
    return error


class _ResultPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, out_of_band: bool) -> None:
        # The callback refers to lists and not to the pickler, as a cycle would keep each batch alive.
        tensor_buffers: list[pickle.PickleBuffer] = []
        self.tensor_buffers, self._out_of_band = tensor_buffers, out_of_band
        super().__init__(file, 5, buffer_callback=lambda buffer: not tensor_buffers or buffer is not tensor_buffers[-1])

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.requires_grad and not value.is_leaf:
                raise GradientError(
                    "A batch contains a tensor that was computed with gradients, which cannot cross processes. "
                    "Call .detach() on it, or set num_workers=0."
                )
            is_plain = type(value) is Tensor and all(name.startswith("_") for name in vars(value))
            if self._out_of_band and is_plain and not needs_tensor_ops(value):
                array = np.ascontiguousarray(view_as_numpy(value)).reshape(-1)
                self.tensor_buffers.append(pickle.PickleBuffer(array))
                return _rebuild_tensor, (self.tensor_buffers[-1], array.dtype.str, tuple(value.shape))
        elif isinstance(value, type) and (value.__module__ == "__main__" or _get_global_class(value) is not value):
            return _find_class, (value.__module__, value.__name__, id(value))
        return NotImplemented


def _serialize_result(result: Any, out_of_band: bool = True) -> list[memoryview]:
    """The pickle, followed by the data of each tensor."""
    pickler = _ResultPickler(payload := io.BytesIO(), out_of_band)
    pickler.dump(result)
    return [payload.getbuffer(), *[buffer.raw() for buffer in pickler.tensor_buffers]]


def _rebuild_tensor(buffer: Any, dtype: str, shape: tuple[int, ...]) -> Tensor:
    return tensor(np.frombuffer(buffer, dtype).reshape(shape))


def _get_global_class(cls: type) -> Any:
    names = cls.__qualname__.split(".")
    return reduce(lambda owner, name: getattr(owner, name, None), names, sys.modules.get(cls.__module__))


@lru_cache(256)
def _find_class(module_name: str, class_name: str, address: int) -> type:
    """Finds a class that pickle cannot import, such as a local one. A forked worker knows it by its address."""
    classes, stack = {}, [object]
    while stack:
        for cls in type.__subclasses__(stack.pop()):
            if id(cls) not in classes:
                classes[id(cls)] = cls
                stack.append(cls)
    matches = [cls for cls in classes.values() if cls.__name__ == class_name and cls.__module__ == module_name]
    if not matches:
        raise WorkerError(
            f"A batch contains the class {class_name}, which exists only in the worker. Define it outside the data set."
        )
    return max(reversed(matches), key=lambda cls: (id(cls) == address, _get_global_class(cls) is cls))
