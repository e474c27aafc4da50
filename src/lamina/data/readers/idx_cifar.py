"""Reads IDX files, which is MNIST's format, and CIFAR's binary batches."""

import gzip
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lamina.data.limits import check_byte_count
from lamina.data.names import find_split_name
from lamina.data.readers.arrays import read_arrays
from lamina.data.samples import Array, DataSet, LabeledImages, assemble_dataset
from lamina.errors import DataError
from lamina.formatting import format_names

IDX_IMAGES = re.compile(r"images[-._]idx[34][-._][a-z]+(\.gz)?$", re.IGNORECASE)
CIFAR_BATCH = re.compile(r"^(data_batch_\d+|test_batch|train|test)\.bin$")

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CIFAR_10, _CIFAR_100 = (1, 10, "batches.meta.txt"), (2, 100, "fine_label_names.txt")
_BLOCK_BYTES = 1 << 24
_REMEDY = "Download or copy it again."


def read_idx(path: Path) -> Array:
    """Reads a plain or gzip IDX file. Allocates for the bytes that are read, not for the size in the header."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            magic = stream.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not 1 <= magic[3] <= 4:
                raise DataError(f"{path} does not start like an IDX file. {_REMEDY}")
            if len(dimensions := stream.read(4 * magic[3])) < 4 * magic[3]:
                raise DataError(f"{path} is cut off within its header. {_REMEDY}")
            shape, dtype = np.frombuffer(dimensions, ">u4").tolist(), np.dtype(_IDX_TYPES[magic[2]])
            check_byte_count(math.prod(max(side, 1) for side in shape) * dtype.itemsize, path)
            expected, body = math.prod(shape) * dtype.itemsize, bytearray()
            while block := stream.read(min(_BLOCK_BYTES, expected + 1 - len(body))):
                body += block
    except EOFError as error:
        raise DataError(f"{path} is cut off. {_REMEDY}") from error
    except (OSError, zlib.error, MemoryError) as error:
        raise DataError(f"Cannot read {path}: {str(error) or 'it does not fit in memory'}. {_REMEDY}") from error
    if len(body) < expected:
        raise DataError(f"{path} is cut off after {len(body):,} of the {expected:,} bytes in its header. {_REMEDY}")
    if len(body) > expected:
        raise DataError(f"{path} is longer than the {expected:,} bytes in its header. {_REMEDY}")
    return np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def read_idx_pair(images_path: Path) -> LabeledImages:
    """Reads an IDX image file and the label file with the same prefix."""
    prefix = IDX_IMAGES.sub("", images_path.name)
    pattern = re.compile(re.escape(prefix) + r"labels[-._]idx1[-._][a-z]+(\.gz)?", re.IGNORECASE)
    label_paths = [path for path in images_path.parent.iterdir() if pattern.fullmatch(path.name) and path.is_file()]
    if not label_paths:
        raise DataError(f"{images_path} has no labels. Put {prefix}labels-idx1-ubyte beside it.")
    return read_arrays(read_idx(images_path), read_idx(min(label_paths)), str(images_path))


def read_idx_set(name: str, files: Sequence[Path], classes: Sequence[str] | None = None) -> DataSet:
    """Takes the splits from the file names. A file that exists both plain and as gzip is read once."""
    paths: dict[str, Path] = {}
    for path in sorted(files):
        first = paths.setdefault(find_split_name(path.name) or "train", path)
        if IDX_IMAGES.sub("", first.name) != IDX_IMAGES.sub("", path.name):
            raise DataError(f"{name} has several data sets: {first.name!r}, {path.name!r}. Use a directory for each.")
    splits = {split: read_idx_pair(path) for split, path in paths.items()}
    sources = [f"IDX images: {format_names(path.name for path in paths.values())}."]
    return assemble_dataset(name, splits, classes, sources=sources)


def read_cifar(files: Sequence[Path]) -> tuple[LabeledImages, list[str] | None]:
    """Returns the records of `files` and the class names, if present. For CIFAR-100, these are the fine labels."""
    label_bytes, class_count, names_file = _CIFAR_100 if files[0].name in ("train.bin", "test.bin") else _CIFAR_10
    record_size = label_bytes + 3 * 32 * 32
    check_byte_count(sum(path.stat().st_size for path in files), files[0].parent)
    names_path = files[0].with_name(names_file)
    names = None
    if names_path.is_file():
        names = [name for line in names_path.read_text("utf-8-sig", "replace").splitlines() if (name := line.strip())]
    batches = []
    for path in files:
        content = np.fromfile(path, np.uint8)
        if not len(content) or len(content) % record_size:
            raise DataError(
                f"{path} is cut off in record {len(content) // record_size + 1}, or is not CIFAR. {_REMEDY}"
            )
        batches.append(content.reshape(-1, record_size))
        labels = batches[-1][:, label_bytes - 1]
        if len(invalid := np.flatnonzero(labels >= (len(names) if names else class_count))):
            raise DataError(f"Record {invalid[0] + 1} of {path} has the unknown label {labels[invalid[0]]}. {_REMEDY}")
    records = np.concatenate(batches)
    images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return LabeledImages(images, records[:, label_bytes - 1]), names


def read_cifar_set(name: str, files: Sequence[Path]) -> DataSet:
    """Takes the splits from the file names."""
    splits, classes = {}, None
    for split in ("train", "test"):
        if paths := [path for path in files if (find_split_name(path.name) or "train") == split]:
            splits[split], classes = read_cifar(paths)
    sources = [f"CIFAR batches: {format_names(path.name for path in files)}."]
    return assemble_dataset(name, splits, classes, sources=sources)
