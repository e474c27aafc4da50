"""Reads the tensors and plain values that `torch.save` wrote, as a zip archive or in the format before PyTorch 1.6."""

import io
import math
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, NamedTuple, cast

import numpy as np

from lamina.core import dtypes
from lamina.core.devices import device
from lamina.core.operands import copy_to_tensor
from lamina.core.safe_pickle import (
    BudgetExceededError,
    Constructor,
    ForbiddenObjectError,
    MemoryBudget,
    SafeUnpickler,
    validate_key,
    validate_pairs,
)
from lamina.core.safetensors_io import make_corruption_error
from lamina.core.tensor_base import TensorBase, make_scalar
from lamina.core.tensor_protocol import Size
from lamina.errors import ModelError
from lamina.graph import Array, Shape

# Loading allocates at most `BASE_BUDGET_BYTES + MAX_EXPANSION * file size`.
BASE_BUDGET_BYTES, MAX_EXPANSION = 1 << 27, 8
_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_SIGNATURE = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # the first pickle holds this integer
_LEGACY_HEADER_PICKLE_COUNT = 3  # the signature, a version, and a description of the machine
_MAX_AXES = 64
_TENSOR_OVERHEAD_BYTES = 1024
_MALFORMED_ERRORS = (ValueError, TypeError, LookupError, OverflowError, EOFError, RuntimeError, zipfile.BadZipFile,
                     zlib.error)  # fmt: skip
_DTYPES_BY_STORAGE: dict[str, Any] = {
    "Float": dtypes.float32,
    "Double": dtypes.float64,
    "Half": dtypes.float16,
    "BFloat16": dtypes.bfloat16,
    "Long": dtypes.int64,
    "Int": dtypes.int32,
    "Short": dtypes.int16,
    "Char": dtypes.int8,
    "Byte": dtypes.uint8,
    "Bool": dtypes.bool_,
}


class _View(NamedTuple):
    """A tensor's position in its storage, in elements."""

    offset: int
    shape: Shape
    strides: Shape


@dataclass(eq=False)
class _Storage:
    dtype: Any
    element_count: int
    # Placeholders that get their values once the storage is read. Equal views are tied weights, and share a value.
    tensors: dict[_View, list[TensorBase]] = field(default_factory=dict)

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint16 if self.dtype is dtypes.bfloat16 else self.dtype)

    @property
    def byte_count(self) -> int:
        return self.element_count * self.stored_dtype.itemsize

    def decode_values(self, data: bytes, byte_order: Any) -> Array:
        if len(data) != self.byte_count:
            raise ValueError("the storage is truncated")
        values = np.frombuffer(data, self.stored_dtype.newbyteorder(byte_order))
        if self.dtype is dtypes.bfloat16:  # the upper half of a float32
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.view(np.uint8) != 0 if self.dtype is dtypes.bool_ else values


class _BoundedReader(NamedTuple):
    """`read(n)` of a file allocates `n` bytes even if fewer remain, and here the file itself supplies `n`."""

    file: IO[bytes]
    file_size: int

    def read(self, byte_count: int) -> bytes:
        return self.file.read(min(byte_count, self.file_size))

    def readline(self) -> bytes:
        return self.file.readline()


def is_pytorch_format(file: IO[bytes]) -> bool:
    """Tests the signature at the current position, which it restores."""
    start = file.tell()
    header = file.read(32)
    file.seek(start)
    return header.startswith(_ZIP_SIGNATURE) or (header.startswith(b"\x80") and _LEGACY_SIGNATURE in header)


def read_pytorch_format(file: IO[bytes], name: str, target: device) -> Any:
    """Returns the saved value, with its tensors on `target`. `name` is the file's, for error messages."""
    start, file_size = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(start)
    is_archive = file.read(4) == _ZIP_SIGNATURE
    file.seek(start)
    reader = _Reader(name, target, MemoryBudget(BASE_BUDGET_BYTES + MAX_EXPANSION * file_size))
    try:
        return reader.read_archive(file) if is_archive else reader.read_legacy_file(_BoundedReader(file, file_size))
    except ForbiddenObjectError as error:
        raise ModelError(
            f"{name} is a pickle that needs {error}. lamina runs no code from a file, so it reads only tensors, "
            "numbers, strings and their containers. If you trust the file, open it where PyTorch is installed, with "
            "torch.load(FILE, weights_only=False), and save only the state_dict."
        ) from None
    except BudgetExceededError:
        raise ModelError(
            f"{name} expands to more than {MAX_EXPANSION} times its size, which exceeds the limit. "
            "Save it again without compression, with .contiguous().clone() of each tensor."
        ) from None
    except ModelError:
        raise
    except _MALFORMED_ERRORS:
        raise make_corruption_error(name, "it is cut off, or not a pickle that torch.save wrote") from None


def _validate_sizes(values: Any) -> Shape:
    if len(values) > _MAX_AXES or not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("expected non-negative integers")
    return tuple(values)


def _make_parameter(tensor: Any, requires_grad: Any, *_: Any) -> Any:
    if not isinstance(tensor, TensorBase):
        raise TypeError("expected a tensor")
    tensor._requires_grad = requires_grad is True
    return tensor


def _make_counter(counts: Any = None) -> Counter[Any]:
    return Counter(dict(validate_pairs(dict.items(counts or {}))))


def _encode_bytes(text: Any, encoding: Any) -> bytes:
    """Pickle protocol 2 stores bytes as a call of `_codecs.encode`."""
    if encoding != "latin1":
        raise ForbiddenObjectError("a codec other than latin1")
    return str.encode(text, "latin1")


def _format_device(kind: Any, index: Any = None) -> str:
    """A string, since the device may not exist on this machine."""
    if type(kind) is not str:
        raise TypeError("expected a device type")
    return kind if type(index) is not int else f"{kind}:{index}"


_PLAIN_GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": Constructor(lambda pairs=(): OrderedDict(validate_pairs(pairs))),
    "collections.Counter": Constructor(_make_counter),
    "_codecs.encode": Constructor(_encode_bytes),
    "torch.Size": Constructor(lambda sizes: Size(_validate_sizes(sizes))),
    "torch.device": Constructor(_format_device),
    "torch._utils._rebuild_parameter": Constructor(_make_parameter),
    "torch._utils._rebuild_parameter_with_state": Constructor(_make_parameter),
    **dict.fromkeys(("builtins.set", "__builtin__.set"), Constructor(lambda items=(): set(map(validate_key, items)))),
    **{f"torch.{dtype}": dtype for dtype in _DTYPES_BY_STORAGE.values()},
    **{
        f"{module}.{prefix}Storage": dtype
        for module in ("torch", "torch.cuda")
        for prefix, dtype in _DTYPES_BY_STORAGE.items()
    },
}


class _Reader:
    """Unpickles the structure first, then reads one storage at a time, which keeps the peak memory low."""

    def __init__(self, name: str, target: device, budget: MemoryBudget) -> None:
        self._name, self._target, self._budget = name, target, budget
        self._storages: dict[str, _Storage] = {}

    def _make_unpickler(self) -> SafeUnpickler:
        names = "torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"
        allowed_globals = _PLAIN_GLOBALS | dict.fromkeys(names, Constructor(self._declare_tensor))
        return SafeUnpickler(allowed_globals, self._declare_storage, self._budget)

    def read_archive(self, file: IO[bytes]) -> Any:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            directory = names[0].partition("/")[0]
            if f"{directory}/constants.pkl" in names:
                raise ModelError(
                    f"{self._name} is a TorchScript program. Save its weights where PyTorch is installed: "
                    'torch.save(torch.jit.load(FILE).state_dict(), "weights.pth")'
                )
            if f"{directory}/data.pkl" not in names:
                raise ModelError(
                    f"{self._name} is a zip archive that torch.save did not write. Extract the model from it."
                )
            read_member = partial(self._read_member, archive, directory)
            value = self._make_unpickler().load_value(io.BytesIO(read_member("data.pkl")))
            is_big_endian = f"{directory}/byteorder" in names and read_member("byteorder") == b"big"
            for key, storage in self._storages.items():
                self._fill_tensors(storage, storage.decode_values(read_member(f"data/{key}"), "<>"[is_big_endian]))
        return value

    def _read_member(self, archive: zipfile.ZipFile, directory: str, name: str) -> bytes:
        info = archive.getinfo(f"{directory}/{name}")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.header_offset < 0:
            raise ValueError("`zipfile` bounds the output of no other method")
        self._budget.reserve_bytes(info.file_size)
        with archive.open(info) as member:
            return member.read(info.file_size)

    def read_legacy_file(self, file: _BoundedReader) -> Any:
        unpickler = self._make_unpickler()
        for _ in range(_LEGACY_HEADER_PICKLE_COUNT):
            unpickler.load_value(file)
        value = unpickler.load_value(file)
        for key in unpickler.load_value(file):
            storage = self._storages.pop(validate_key(key))
            if int.from_bytes(file.read(8), "little") != storage.element_count:
                raise ValueError("the storage has another size than its reference")
            self._fill_tensors(storage, storage.decode_values(file.read(storage.byte_count), "<"))
        if self._storages:
            raise ValueError("a storage is missing")
        return value

    def _declare_storage(self, reference: Any) -> _Storage:
        kind, dtype, key, _device, element_count, *view = tuple.__iter__(reference)
        if kind != "storage" or type(key) is not str or not any(dtype is x for x in _DTYPES_BY_STORAGE.values()):
            raise ValueError("expected a reference to a storage")
        if view and view[0] is not None:
            raise ForbiddenObjectError("a view of a storage, which only PyTorch 0.3 and earlier wrote")
        storage = self._storages.setdefault(key, _Storage(dtype, _validate_sizes([element_count])[0]))
        if storage.dtype is not dtype and element_count:
            raise ValueError("the storage has two types")
        return storage

    def _declare_tensor(
        self, storage: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any = False, _hooks: Any = None,
        metadata: Any = None,
    ) -> TensorBase:  # fmt: skip
        if type(storage) is not _Storage:
            raise TypeError("expected a storage")
        if metadata:
            raise ForbiddenObjectError("a tensor with a pending negation or conjugation")
        view = _View(_validate_sizes([offset])[0], _validate_sizes(shape), _validate_sizes(strides))
        last_index = view.offset + sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
        if all(view.shape) and last_index >= storage.element_count:
            raise ValueError("the tensor lies outside its storage")
        itemsize = 4 if storage.dtype is dtypes.bfloat16 else storage.stored_dtype.itemsize
        new_bytes = 0 if view in storage.tensors else math.prod(view.shape) * itemsize
        self._budget.reserve_bytes(_TENSOR_OVERHEAD_BYTES + new_bytes)
        tensor = make_scalar(0)
        storage.tensors.setdefault(view, []).append(tensor)
        return cast(TensorBase, _make_parameter(tensor, requires_grad))

    def _fill_tensors(self, storage: _Storage, values: Array) -> None:
        if not storage.tensors:
            raise ForbiddenObjectError("a storage without a tensor")
        for array, tensors in _iterate_views(storage, values):
            source = copy_to_tensor(array).to(self._target)
            for tensor in tensors:
                tensor._share_ref(source, tensor._requires_grad)


def _iterate_views(storage: _Storage, values: Array) -> Iterator[tuple[Array, list[TensorBase]]]:
    """`_declare_tensor` has checked that each view lies inside `values`."""
    for (offset, shape, strides), tensors in storage.tensors.items():
        byte_strides = [step * values.itemsize if size > 1 else 0 for size, step in zip(shape, strides, strict=True)]
        yield np.lib.stride_tricks.as_strided(values[offset:], shape, byte_strides, writeable=False), tensors
