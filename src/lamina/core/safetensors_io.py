"""Reads and writes safetensors files, with a JSON record, a format version and a checksum in the metadata."""

import errno
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from lamina.errors import ModelError
from lamina.filesystem import atomic_write
from lamina.graph import Array

_HEADER, _CHECKSUM = "lamina", "sha256"
_MAX_HEADER_BYTES = 100_000_000  # the safetensors reader refuses a larger header
_PICKLE_SIGNATURES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # PyTorch zips its pickles


class FileContents(NamedTuple):
    kind: str | None  # None for a file that another program wrote
    version: int
    arrays: dict[str, Array]
    record: Any


def write_file(path: str | os.PathLike[str], kind: str, version: int, arrays: Mapping[str, Array], record: Any) -> None:
    """Writes the file atomically. `record` is any JSON-serializable value."""
    try:
        with atomic_write(path) as temp_path, temp_path.open("wb") as file:
            write_stream(file, kind, version, arrays, record)
    except OSError as error:
        raise ModelError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check that its directory exists, is writable and has space."
        ) from None


def write_stream(file: IO[bytes], kind: str, version: int, arrays: Mapping[str, Array], record: Any) -> None:
    """`write_file` for an open file, at its current position."""
    stored = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    header = json.dumps({"kind": kind, "version": version, "record": record}, separators=(",", ":"))
    _write_safetensors(file, stored, {_CHECKSUM: _compute_checksum(header, stored), _HEADER: header})


def _write_safetensors(file: IO[bytes], arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Streams contiguous arrays in the safetensors format.

    The library's `save_file` leaves a full-size temporary file if the process is killed, and `save` copies all arrays.
    """
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # keeps every array aligned
    entries: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name in names:
        values = arrays[name]
        dtype = "BOOL" if values.dtype.kind == "b" else f"{values.dtype.kind.upper()}{8 * values.itemsize}"
        entries[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": (offset, offset + values.nbytes)}
        offset += values.nbytes
    encoded = json.dumps(entries, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > _MAX_HEADER_BYTES:
        raise OSError(errno.EFBIG, f"its non-tensor values exceed safetensors' limit of {_MAX_HEADER_BYTES:,} bytes")
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for name in names:
        file.write(arrays[name].reshape(-1).view(np.uint8).data)


def read_file(path: str | os.PathLike[str], max_versions: Mapping[str, int]) -> FileContents:
    """Reads and verifies a file. `max_versions` gives the latest version that the caller understands of each kind."""
    return _parse_contents(path, *_read_safetensors(Path(path)), max_versions)


def read_stream(file: IO[bytes], name: str, max_versions: Mapping[str, int]) -> FileContents:
    """`read_file` for the rest of an open file. `name` is for error messages."""
    data = file.read()
    with _translate_errors(name, data[:4]):
        arrays = safetensors.numpy.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__")
    return _parse_contents(name, metadata or {}, arrays, max_versions)


def _parse_contents(
    path: str | os.PathLike[str], metadata: dict[str, str], arrays: dict[str, Array], max_versions: Mapping[str, int]
) -> FileContents:
    if not {_HEADER, _CHECKSUM} & metadata.keys():
        return FileContents(None, 0, arrays, None)
    if metadata.get(_CHECKSUM) != _compute_checksum(metadata.get(_HEADER, ""), arrays):
        raise make_corruption_error(path, "its checksum does not match")
    try:
        header = json.loads(metadata[_HEADER])
        contents = FileContents(str(header["kind"]), int(header["version"]), arrays, header["record"])
    except ValueError, TypeError, KeyError, OverflowError, RecursionError:
        raise make_corruption_error(path, "its description cannot be read") from None
    if contents.version > max_versions.get(str(contents.kind), contents.version):
        raise ModelError(f"{path} is in format version {contents.version}, newer than this lamina. Upgrade lamina.")
    return contents


def make_corruption_error(path: str | os.PathLike[str], cause: str) -> ModelError:
    return ModelError(f"{path} is damaged: {cause}. Copy or download it again, or save it anew.")


def _read_safetensors(path: Path) -> tuple[dict[str, str], dict[str, Array]]:
    try:
        with path.open("rb") as file:
            signature = file.read(4)
        with _translate_errors(path, signature), safetensors.safe_open(path, "numpy") as stored:  # type: ignore[no-untyped-call, unused-ignore]
            names = stored.keys()
            return stored.metadata() or {}, {name: stored.get_tensor(name) for name in names}
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None


@contextmanager
def _translate_errors(path: str | os.PathLike[str], signature: bytes) -> Iterator[None]:
    try:
        yield
    except TypeError, AttributeError, KeyError:
        raise ModelError(f"{path} holds a type that NumPy lacks, such as bfloat16. Save it as float32.") from None
    except safetensors.SafetensorError, ValueError:
        if signature.startswith(_PICKLE_SIGNATURES):
            raise ModelError(
                f"{path} is a pickle or a zip archive, not a safetensors file. lamina reads a pickle only if it holds "
                "weights that torch.save wrote, since others can run code. If you trust it, open it yourself and "
                "write its tensors with lamina.save or safetensors.torch.save_file."
            ) from None
        raise make_corruption_error(path, "it is cut off, or not a safetensors file") from None


def _compute_checksum(header: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        values = arrays[name]
        digest.update(json.dumps([name, values.dtype.name, values.shape]).encode())
        digest.update(values.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
