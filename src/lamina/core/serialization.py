"""Stores nested dictionaries of tensors and plain values, such as state dictionaries and checkpoints."""

import io
import os
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from lamina.core import safetensors_io
from lamina.core.arguments import to_numpy_dtype
from lamina.core.devices import device
from lamina.core.operands import copy_to_tensor
from lamina.core.pytorch_format import is_pytorch_format, read_pytorch_format
from lamina.core.tensor_base import TensorBase
from lamina.core.tensors import Tensor
from lamina.errors import ModelError, UnsupportedError
from lamina.graph import Array

KIND, VERSION = "state", 2  # version 2 adds the tag "state_dict"
MAX_DEPTH = 64
_JSON_TYPES = (str, int, float, type(None))


def save(obj: Any, f: str | os.PathLike[str] | IO[bytes]) -> None:
    """Writes tensors, arrays, numbers and strings, nested in dictionaries, lists and tuples, to one safetensors file.

    Each tensor is named by its keys, so other programs can read a saved `state_dict`. `f` is a path, which is
    replaced atomically, or a binary file object.
    """
    if not isinstance(f, (str, os.PathLike)):
        _validate_file_object(f, "save", "write")
    packer = _Packer()
    record = packer.pack_value(obj, ())
    if isinstance(f, (str, os.PathLike)):
        safetensors_io.write_file(f, KIND, packer.version, packer.arrays, record)
    else:
        safetensors_io.write_stream(f, KIND, packer.version, packer.arrays, record)


def _validate_file_object(file: Any, function_name: str, method_name: str) -> None:
    if not hasattr(file, method_name) or isinstance(file, io.TextIOBase):
        raise UnsupportedError(
            f"{function_name} needs a path or a file object in binary mode, not a {type(file).__name__}."
        )


def resolve_map_location(map_location: Any) -> device:
    """The target device. A dictionary or a function maps the CPU, since every tensor is first read there."""
    if isinstance(map_location, Mapping):
        return device(map_location.get("cpu"))
    if callable(map_location):
        return device(getattr(map_location(Tensor(), "cpu"), "device", None))
    return device(map_location)


def is_pytorch_file(path: str | os.PathLike[str]) -> bool:
    """Whether the file is readable and has a signature of `torch.save`."""
    try:
        with Path(path).open("rb") as file:
            return is_pytorch_format(file)
    except OSError:
        return False


def load_state(source: str | os.PathLike[str] | IO[bytes], map_location: Any = None) -> Any:
    """What `save` or `torch.save` wrote, or the tensors of any other safetensors file by name."""
    if isinstance(source, (str, os.PathLike)):
        name = os.fspath(source)
        if is_pytorch_file(source):
            with Path(source).open("rb") as file:
                return read_pytorch_format(file, name, device(map_location))
        stored = safetensors_io.read_file(source, {KIND: VERSION})
    else:
        _validate_file_object(source, "load", "read")
        name = str(getattr(source, "name", "The file object"))
        stream = source if getattr(source, "seekable", bool)() else io.BytesIO(source.read())
        if is_pytorch_format(stream):
            return read_pytorch_format(stream, name, device(map_location))
        stored = safetensors_io.read_stream(stream, name, {KIND: VERSION})
    if stored.kind not in (KIND, None):
        raise ModelError(f"{name} was not written by lamina.save. Pass its path to lamina.load.")
    return unpack_state(name, stored, map_location)


def unpack_state(path: str | os.PathLike[str], stored: safetensors_io.FileContents, map_location: Any = None) -> Any:
    """Rebuilds the contents of a file of this `KIND`, or of no kind. It empties `stored.arrays`."""
    target = device(map_location)
    record = stored.record if stored.kind else {"dict": [[name, {"tensor": name}] for name in stored.arrays]}
    try:
        return _unpack_value(record, stored.arrays, target, 0)
    except KeyError, TypeError, ValueError, AttributeError:
        raise safetensors_io.make_corruption_error(path, "its description does not fit its tensors") from None


class _Packer:
    """Turns values into JSON. Anything but a plain value becomes `{tag: contents}`."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.version = 1  # the oldest format that can hold what has been packed
        self._snapshots: list[TensorBase] = []  # they keep the memory of `arrays` from being overwritten

    def pack_value(self, value: Any, keys: tuple[Any, ...]) -> Any:
        if len(keys) > MAX_DEPTH:
            raise UnsupportedError(f"save stores at most {MAX_DEPTH} levels. Does a list or dictionary contain itself?")
        if isinstance(value, (np.number, np.bool_)):
            value = value.item()
        if isinstance(value, _JSON_TYPES):
            return value
        if isinstance(value, Tensor):
            self._snapshots.append(snapshot := copy_to_tensor(value))
            return {"tensor": self._add_array(snapshot._read_array(), keys)}
        if isinstance(value, np.ndarray):
            return {"array": self._add_array(value.astype(to_numpy_dtype(value.dtype), copy=False), keys)}
        if isinstance(value, Mapping) and (metadata := getattr(value, "_metadata", None)) is not None:
            self.version = 2  # `_load_from_state_dict` reads each module's version from this attribute
            return {"state_dict": [self.pack_value(dict(value), keys), self.pack_value(metadata, (*keys, "_metadata"))]}
        if isinstance(value, Mapping):
            pairs = [[self.pack_value(k, (*keys, k)), self.pack_value(v, (*keys, k))] for k, v in value.items()]
            return {"dict": pairs}
        if isinstance(value, (list, tuple)):
            items = [self.pack_value(item, (*keys, index)) for index, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        location = f" at {_join_keys(keys)!r}" if keys else ""
        raise UnsupportedError(
            f"save cannot store the {type(value).__name__}{location}, since files hold no code. "
            "Save its .state_dict(), or turn it into numbers, strings, lists and dictionaries."
        )

    def _add_array(self, values: Array, keys: tuple[Any, ...]) -> str:
        name = _join_keys(keys).encode(errors="replace").decode() or "tensor"
        while name in self.arrays or name == "__metadata__":
            name += f"#{len(self.arrays)}"
        self.arrays[name] = values
        return name


def _join_keys(keys: tuple[Any, ...]) -> str:
    return ".".join(map(str, keys))


def _unpack_value(packed: Any, arrays: dict[str, Array], target: device, depth: int) -> Any:
    """Takes each array out of `arrays`, so that a small file cannot ask for many copies of one."""
    if isinstance(packed, _JSON_TYPES):
        return packed
    if depth > MAX_DEPTH:
        raise ValueError("too deep")
    ((tag, contents),) = packed.items()
    unpack_child = partial(_unpack_value, arrays=arrays, target=target, depth=depth + 1)
    if tag in ("tensor", "array"):
        return copy_to_tensor(arrays.pop(contents)).to(target) if tag == "tensor" else arrays.pop(contents)
    if tag == "state_dict":
        entries, metadata = map(unpack_child, contents)
        state = OrderedDict(entries)
        vars(state)["_metadata"] = metadata
        return state
    if tag == "dict":
        return {unpack_child(key): unpack_child(value) for key, value in contents}
    return {"list": list, "tuple": tuple}[tag](map(unpack_child, contents))
