"""The targets of segmentation: a `Mask` record for each image, and the encoding that maps its pixels to classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from lamina.data.decoding import describe_source, orient_array
from lamina.data.image_ops import Size
from lamina.data.mask_decoding import Color, MaskSource, decode_mask, find_runs, format_key, pack_colors
from lamina.data.samples import Array, Samples
from lamina.errors import DataError
from lamina.formatting import format_names

IGNORE_INDEX = 255
"""In a decoded mask, a pixel that is neither trained on nor scored. It also bounds the class count."""
BINARY_THRESHOLD = 128


class MaskClass(NamedTuple):
    """A class, and how mask files store it."""

    name: str
    value: int
    """Its pixel value. For color masks, its row in the table."""
    color: Color | None = None


@dataclass(frozen=True, eq=False)
class MaskEncoding:
    """How the mask files of one data set store their classes."""

    classes: tuple[MaskClass, ...]
    ignored: tuple[MaskClass, ...]
    indices: Mapping[int, int]
    """For each key in the files, an index in `classes` or `IGNORE_INDEX`."""
    mode: Literal["index", "color", "threshold"]
    """`color` reads palette images by color, and `threshold` also rounds gray levels to 0 and 255."""
    has_names: bool
    """Whether the names are the user's, and not derived from the values."""


@dataclass(frozen=True, eq=False)
class Mask:
    """One image's mask. `Samples.target_source` holds these in an array of objects."""

    source: MaskSource
    encoding: MaskEncoding
    size: Size
    histogram: Mapping[int, int]
    """The pixel count of each key."""
    content_hash: bytes
    orientation: int = 1
    """The image's EXIF orientation, if the mask was drawn before it was applied."""

    @property
    def digest(self) -> bytes:
        """Identifies the pixels and their classes, independent of the path."""
        return self.content_hash + bytes([self.orientation, *map(self.encoding.indices.__getitem__, self.histogram)])

    def count_pixels(self) -> Array:
        """Returns the pixel count of each class."""
        indices = [self.encoding.indices[key] for key in self.histogram]
        counts = np.bincount(indices, list(self.histogram.values()), IGNORE_INDEX + 1)
        return counts[: len(self.encoding.classes)].astype(np.int64)

    def read(self) -> Array:
        """Returns uint8 height x width class indices, with `IGNORE_INDEX` for ignored pixels."""
        decoded = decode_mask(self.source)
        keys = orient_array(decoded.keys, self.orientation)
        values, lengths = find_runs(keys)
        if decoded.palette is not None and self.encoding.mode != "index":
            values = decoded.palette[values]
        if self.encoding.mode == "threshold":
            values = threshold_keys(values)
        distinct, inverse = np.unique(values, return_inverse=True)
        if keys.shape != self.size or not self.histogram.keys() >= set(distinct.tolist()):
            raise DataError(f"{describe_source(self.source)} has changed since the data was opened. Start again.")
        indices = np.array([self.encoding.indices[key] for key in distinct.tolist()], np.uint8)
        return np.repeat(indices[inverse], lengths).reshape(self.size)


def threshold_keys(keys: Array) -> Array:
    """Rounds nearly gray keys to 0 and 255. The low byte is the gray level, or the blue channel."""
    return np.where((keys & 255) >= BINARY_THRESHOLD, 255, 0)


def has_masks(samples: Samples) -> bool:
    """Whether the targets of `samples` are `Mask` records."""
    return samples.target_source is not None and samples.target_source.dtype == object


def get_encoding(samples: Samples) -> MaskEncoding:
    """Raises DataError unless `samples` has masks."""
    if samples.target_source is None or not has_masks(samples) or not len(samples.target_source):
        raise DataError("Segmentation needs a mask for each image. Pass a directory with images/ beside masks/.")
    encoding: MaskEncoding = samples.target_source[0].encoding
    return encoding


def count_class_pixels(samples: Samples) -> Array:
    """Returns the pixel counts as images x classes, without reading a file."""
    counts = [mask.count_pixels() for mask in samples.targets]
    return np.array(counts, np.int64).reshape(len(samples), len(get_encoding(samples).classes))


def count_class_images(samples: Samples) -> dict[str, int]:
    """Returns for each class the number of masks that contain it."""
    counts = np.count_nonzero(count_class_pixels(samples), axis=0).tolist()
    return {entry.name: count for entry, count in zip(get_encoding(samples).classes, counts, strict=True)}


def align_masks(samples: Samples, classes: Sequence[MaskClass], ignored: Sequence[MaskClass]) -> Samples:
    """Returns `samples` with masks that decode to a model's `classes`: by name or, without a class table, by value."""
    encoding = get_encoding(samples)
    if encoding.classes == tuple(classes):
        return samples
    known = [*((entry, IGNORE_INDEX) for entry in ignored), *((entry, index) for index, entry in enumerate(classes))]
    by_name = {entry.name: index for entry, index in known}
    by_key = {entry.value: index for entry, index in known}
    if encoding.mode == "color":
        by_key |= {int(pack_colors(np.array([entry.color], np.uint8))[0]): i for entry, i in known if entry.color}
    is_binary = len(classes) == len(encoding.classes) == 2 and encoding.classes[0].name == "background"
    used_keys = {key for mask in samples.targets for key in mask.histogram}
    indices, unknown = {}, []
    for key, index in encoding.indices.items():
        name = encoding.classes[index].name if index != IGNORE_INDEX else None
        match = IGNORE_INDEX if name is None else by_name.get(name)
        if not encoding.has_names and name is not None:
            match = index if is_binary else by_key.get(key, match)
        if match is None and key in used_keys:
            unknown.append(name if encoding.has_names else format_key(key))
        indices[key] = IGNORE_INDEX if match is None else match
    if unknown:
        raise DataError(
            f"The masks have classes that the model lacks: {format_names(dict.fromkeys(unknown))}. The model knows "
            f"{format_names(entry.name for entry in classes)}. Rename them in classes.txt, or pass --ignore-index."
        )
    aligned = replace(encoding, classes=tuple(classes), ignored=tuple(ignored), indices=indices, has_names=True)
    masks = [replace(mask, encoding=aligned) for mask in np.asarray(samples.target_source)]
    return replace(samples, target_source=np.array(masks, object))
