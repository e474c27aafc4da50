"""Content hashes that identify images independently of their paths, and the scan that computes them for the audit."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from lamina.concurrency import ProgressCallback, map_in_threads
from lamina.data.decoding import decode_image, get_full_size, report_memory_error
from lamina.data.image_ops import get_image_size, to_array
from lamina.data.near_duplicates import THUMBNAIL_SIDE, make_array_thumbnails, make_thumbnail
from lamina.data.samples import Array, ImageLike, Samples
from lamina.errors import DataError

# JPEG files are decoded at a reduced size of at least this side. Changing it invalidates stored fingerprints.
_MIN_DECODED_SIDE = 48
_UNREADABLE = 0


def _hash_pixels(pixels: Array) -> int:
    """Returns a signed 64-bit hash of the shape and values of a height x width x channels array."""
    digest = hashlib.sha256(b"%d,%d,%d;" % pixels.shape)
    digest.update(np.ascontiguousarray(pixels))
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def _hash_image(image: ImageLike, min_side: int | None) -> int:
    """Returns the hash of the decoded pixels, or `_UNREADABLE` if decoding fails."""
    try:
        with report_memory_error(image):
            return _hash_pixels(to_array(decode_image(image, min_side)))
    except DataError:
        return _UNREADABLE


def compute_fingerprints(samples: Samples, progress: ProgressCallback | None = None) -> Array:
    """Returns an int64 hash of each image's pixels, independent of its path and label; 0 for an unreadable file."""
    if samples.fingerprints is not None:
        return samples.fingerprints
    if isinstance(source := samples.source, np.ndarray):
        return np.array([_hash_pixels(source[row]) for row in samples.rows.tolist()], np.int64)
    hashes = map_in_threads(lambda index: _hash_image(samples.image(index), _MIN_DECODED_SIDE), len(samples), progress)
    return np.fromiter(hashes, np.int64)


def match_fingerprints(samples: Samples, fingerprints: Array, progress: ProgressCallback | None = None) -> Array:
    """Returns a boolean mask of the images whose fingerprint is in `fingerprints`."""
    computed = compute_fingerprints(samples, progress)
    return np.asarray(np.isin(computed, fingerprints) & (computed != _UNREADABLE))


def compute_content_digest(samples: Samples) -> str:
    """Returns a SHA-256 hex digest of the images, their order, labels and targets, independent of paths."""

    def hash_content(index: int) -> bytes:
        image = samples.image(index)
        if not isinstance(image, str | os.PathLike):
            return b"%d;" % _hash_image(image, None)
        try:  # The encoded bytes determine the pixels, and hashing them is faster than a full decode.
            with Path(image).open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise DataError(f"Cannot read {os.fspath(image)}: {error.strerror}. Restore the file.") from error

    digest = hashlib.sha256(ascii(samples.classes).encode() + samples.labels.astype("<i8").tobytes())
    if samples.target_source is not None:
        targets = samples.targets  # The buffer of an object array, as of masks, holds only pointers.
        digest.update(b"".join(mask.digest for mask in targets) if targets.dtype == object else targets.tobytes())
    if isinstance(samples.source, np.ndarray):
        digest.update(compute_fingerprints(samples).astype("<i8").tobytes())
    else:
        digest.update(b"".join(map_in_threads(hash_content, len(samples))))
    return digest.hexdigest()


@dataclass
class ImageScan:
    """One entry per image, over the concatenation of `splits`."""

    splits: Sequence[Samples]
    fingerprints: Array
    pixel_hashes: Array
    """Equal only for images with the same pixels at full size."""
    thumbnails: Array
    sizes: Array
    errors: dict[int, str]
    """The reason why each unusable image is left out, by index."""

    def _locate_image(self, index: int) -> tuple[Samples, int]:
        for samples in self.splits:
            if index < len(samples):
                return samples, index
            index -= len(samples)
        raise IndexError(index)

    def get_image(self, index: int) -> ImageLike:
        return Samples.image(*self._locate_image(index))

    def get_name(self, index: int) -> str:
        return Samples.name(*self._locate_image(index))


def scan_images(splits: Sequence[Samples], progress: ProgressCallback | None) -> ImageScan:
    """Reads every image; JPEG files at a reduced size, unless they may have an exact duplicate."""
    count = sum(map(len, splits))
    thumbnails = np.zeros((count, THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.float32)
    fingerprints = np.full(count, _UNREADABLE, np.int64)
    sizes, channel_counts, is_reduced = np.zeros((count, 2), int), np.zeros(count, int), np.zeros(count, bool)
    scan = ImageScan(splits, fingerprints, np.zeros(count, np.int64), thumbnails, sizes, {})

    def scan_image(start: int, offset: int) -> None:
        source = scan.get_image(index := start + offset)
        try:
            with report_memory_error(source):
                image = decode_image(source, _MIN_DECODED_SIDE)
                pixels, size, thumbnails[index] = to_array(image), get_full_size(image), make_thumbnail(image)
                fingerprints[index], sizes[index], channel_counts[index] = _hash_pixels(pixels), size, pixels.shape[2]
                is_reduced[index] = size != get_image_size(image)
        except DataError as error:
            scan.errors[index] = str(error)

    start = 0
    for samples in splits:
        if isinstance(source := samples.source, np.ndarray):
            span = slice(start, start + len(samples))
            fingerprints[span] = compute_fingerprints(replace(samples, fingerprints=None))
            thumbnails[span] = make_array_thumbnails(source, samples.rows)
            sizes[span], channel_counts[span] = source.shape[1:3], source.shape[3]
        else:
            list(map_in_threads(partial(scan_image, start), len(samples), progress))
        start += len(samples)
    _reject_odd_channel_counts(scan, channel_counts)
    _hash_at_full_size(scan, is_reduced)
    return scan


def _reject_odd_channel_counts(scan: ImageScan, channel_counts: Array) -> None:
    """Gray and RGB convert to each other, but a stack cannot share a model with images of other channel counts."""
    model_counts = np.where(channel_counts == 1, 3, channel_counts)
    for usual_count, _ in Counter(model_counts[model_counts > 0].tolist()).most_common(1):
        for index in np.flatnonzero((model_counts > 0) & (model_counts != usual_count)).tolist():
            scan.errors[index] = (
                f"{scan.get_name(index)} has {channel_counts[index]} channels, unlike most of the images. "
                "Convert or remove it."
            )


def _hash_at_full_size(scan: ImageScan, is_reduced: Array) -> None:
    """A reduced JPEG may differ from another in fine detail only, or equal an image in another format."""
    _, inverse, counts = np.unique(scan.fingerprints, return_inverse=True, return_counts=True)
    # `get_full_size` is exact for only one of the two sides.
    has_equal_side = np.isin(scan.sizes, scan.sizes[~is_reduced]).any(axis=1)
    indices = np.flatnonzero(is_reduced & ((counts[inverse] > 1) | has_equal_side)).tolist()
    scan.pixel_hashes[:] = scan.fingerprints
    hashes = map_in_threads(lambda position: _hash_image(scan.get_image(indices[position]), None), len(indices))
    for index, pixel_hash in zip(indices, hashes, strict=True):
        if pixel_hash != _UNREADABLE:  # An image may fit in memory only at the reduced size.
            scan.pixel_hashes[index] = pixel_hash
