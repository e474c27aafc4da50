"""Batches for training and evaluation, and the cache of decoded images behind them."""

import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lamina.concurrency import ProgressCallback, map_in_threads
from lamina.data.augmentation import Augmentation, apply_mixup
from lamina.data.image_ops import Size, get_image_size, resize_image, to_array
from lamina.data.intensity import apply_window
from lamina.data.preprocessing import Preprocessing, validate_size
from lamina.data.random_images import RandomImages
from lamina.data.samples import Array, Samples
from lamina.errors import DataError, SettingsError, UnsupportedError
from lamina.filesystem import get_cache_directory

# Each thread builds a chunk of about this many values, which stays in the CPU cache.
_VALUES_PER_CHUNK = 600_000
# Random crops are cut from an image with this many times the input's pixels, so that they keep their detail.
_CROP_OVERSAMPLING = 1.75
# MaskBatches has stream 3.
_ORDER_STREAM, _AUGMENTATION_STREAM, _MIXUP_STREAM, _FLIP_STREAM, _TRANSFORM_STREAM = 0, 1, 2, 4, 16
_MAX_CACHE_BYTES = 1 << 30
_DEFAULT_DISK_GIGABYTES = 64.0


class Batch(NamedTuple):
    """Images that are ready for a network, with their labels."""

    images: Array
    """Normalized float32 NCHW."""
    labels: Array
    """int64."""
    targets: Array
    """The loss's target: rows of `Samples.targets`. Mixup blends them, and class indices as float32 N x classes."""
    indices: Array
    """Indices into the samples."""


class Batches:
    """Decodes the samples once, then builds any batch as a pure function of seed, epoch and step.

    With `shuffle`, every batch has the same size, at least 2, and there is at least one. Without, each sample occurs
    once, in order, exactly as `preprocessing` returns it, and the last batch may be short. `balance` shuffles so
    that every class occurs equally often. With `alternate_flips`, any two consecutive epochs show both sides of
    every image (Jordan, 2024).
    """

    def __init__(
        self,
        samples: Samples,
        preprocessing: Preprocessing,
        batch_size: int,
        *,
        shuffle: bool = False,
        augmentation: Augmentation | None = None,
        balance: bool = False,
        alternate_flips: bool = False,
        seed: int = 0,
        progress: ProgressCallback | None = None,
    ) -> None:
        if batch_size < 1:
            raise SettingsError(f"The batch size must be at least 1, not {batch_size}.")
        self.samples, self.preprocessing = samples, preprocessing
        self.augmentation = augmentation or Augmentation()
        self.shuffle, self.balance, self.seed = shuffle or balance, balance, seed
        if self.shuffle and not samples:
            raise DataError("There are no images to train on. Give data with a training split.")
        if samples.target_source is not None and samples.target_source.ndim > 2:
            raise UnsupportedError("Batches does not resize masks. Open them with open_data, and use MaskBatches.")
        self.batch_size = max(2, min(batch_size, len(samples))) if self.shuffle else batch_size
        self._cached_order = (-1, np.arange(len(samples)))
        self._is_first_flipped = self._make_generator(_FLIP_STREAM).random(len(samples)) < 0.5
        self._alternate_flips = alternate_flips
        self._is_cropping = self.augmentation.crop < 1
        self._random_images = samples.source if self.shuffle and isinstance(samples.source, RandomImages) else None
        self._cache = None if self._random_images else self._build_cache(progress)

    def __len__(self) -> int:
        steps = len(self.samples) / self.batch_size
        return max(1, round(steps)) if self.shuffle else math.ceil(steps)

    def __iter__(self) -> Iterator[Batch]:
        """The batches of epoch 0."""
        return (self.batch(0, step) for step in range(len(self)))

    def batch(self, epoch: int, step: int, size: int | Size | None = None, rows: range | None = None) -> Batch:
        """`size` overrides the preprocessing's, for progressive resizing.

        With `rows`, only those rows are built, with the same values as in the full batch.
        """
        size = self.preprocessing.size if size is None else validate_size(size)
        indices = self._get_indices(epoch, step)
        rows = range(len(indices)) if rows is None else rows
        build_images = partial(self._build_images, indices, size, epoch, step)
        shard, images = indices[rows.start : rows.stop].copy(), build_images(rows)
        selected = self.samples.take(shard)
        if not (self.augmentation.mixup and rows):
            return Batch(images, selected.labels, selected.targets, shard)
        if len(shard) < len(indices):  # The first row blends with a row of another shard, which is appended.
            previous = (rows.start - 1) % len(indices)
            images = np.concatenate([images, build_images(range(previous, previous + 1))])
            selected = self.samples.take(np.append(shard, indices[previous]))
        random = self._make_generator(_MIXUP_STREAM, epoch, step)
        weights = self.augmentation.sample_mixup_weights(rows.start + len(images), random)[rows.start :]
        targets = selected.targets
        if selected.target_source is None:
            targets = (targets[:, None] == np.arange(len(selected.classes))).astype(np.float32)
        targets = apply_mixup(images, targets, weights)
        return Batch(images[: len(shard)], selected.labels[: len(shard)], targets[: len(shard)], shard)

    def iterate_outputs(
        self, predict: Callable[[Array], Array], step: int, size: Size | None, rows: range
    ) -> Iterator[Any]:
        """Yields what `Task.compute_image_metrics` takes for `rows` of an evaluation step."""
        yield predict(self.batch(0, step, size, rows).images)

    def _get_indices(self, epoch: int, step: int) -> Array:
        if not 0 <= step < len(self):
            raise IndexError(f"There is no step {step} in an epoch of {len(self)}.")
        return self._get_order(epoch)[step * self.batch_size : (step + 1) * self.batch_size]

    def _build_images(self, indices: Array, size: Size, epoch: int, step: int, rows: range) -> Array:
        """Each chunk of the full batch has its own random stream, so every chunk that overlaps `rows` is built."""
        preprocessing = self.preprocessing
        chunk_size = max(1, _VALUES_PER_CHUNK // (preprocessing.channels * math.prod(size)))
        chunks = range(rows.start // chunk_size, math.ceil(rows.stop / chunk_size) if rows else 0)
        positions = slice(chunks.start * chunk_size, chunks.stop * chunk_size)
        indices, sampled = indices[positions], None
        if self._random_images:  # on this thread, since the transforms use global generators
            seeds = self._make_generator(_TRANSFORM_STREAM, epoch, step).integers(2**63, size=self.batch_size)
            selected = self.samples.take(indices)
            source = self._random_images.sample_images(selected.rows.tolist(), seeds[positions].tolist())
            sampled = replace(selected, source=source, rows=np.arange(len(source)))
        inputs = np.empty((len(indices), preprocessing.channels, *size), np.float32)

        def build_chunk(index: int) -> None:
            span = slice(index * chunk_size, (index + 1) * chunk_size)
            images = self._load_images(indices[span], size, sampled and sampled.take(span))
            labels = self.samples.labels[indices[span]]
            random = self._make_generator(_AUGMENTATION_STREAM, epoch, step, chunks[index])
            flips = self._is_first_flipped[indices[span]] ^ bool(epoch % 2) if self._alternate_flips else None
            stretch = preprocessing.fit != "crop"
            params = self.augmentation.sample_params(images, labels, size, random, stretch=stretch, flips=flips)
            preprocessing.normalize_into(inputs[span], params.transform_images(images, preprocessing.white))
            params.apply_cutout(inputs[span])

        list(map_in_threads(build_chunk, len(chunks)))
        return inputs[rows.start % chunk_size :][: len(rows)]

    def _make_generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng((self.seed % 2**64, *key))

    def _get_order(self, epoch: int) -> Array:
        cached_epoch, order = self._cached_order
        if self.shuffle and cached_epoch != epoch:
            labels, count = self.samples.labels, len(self) * self.batch_size
            random = self._make_generator(_ORDER_STREAM, epoch)
            order = random.permutation(len(labels))
            if self.balance:
                by_class = order[np.argsort(labels[order], kind="stable")]
                classes = np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1)
                class_size = math.ceil(count / len(classes))
                order = random.permutation(np.concatenate([np.resize(members, class_size) for members in classes]))
            order = np.resize(order, count)
            self._cached_order = (epoch, order)
        return order

    def _build_cache(self, progress: ProgressCallback | None) -> ArrayCache | None:
        """Returns None for an array whose images need no decoding or resizing."""
        source, preprocessing, count = self.samples.source, self.preprocessing, len(self.samples)
        pixel_count = math.ceil(math.prod(preprocessing.size) * (_CROP_OVERSAMPLING if self._is_cropping else 1))
        if isinstance(source, np.ndarray):
            is_uncropped = preprocessing.fit != "crop" or preprocessing.crop_fraction == 1
            has_input_shape = source.shape[1:] == (*preprocessing.size, preprocessing.channels)
            if is_uncropped and has_input_shape and (preprocessing.window or source.dtype == np.uint8):
                return None
            if 4 * math.prod(source.shape[1:3]) <= pixel_count:
                count = 0  # Upscaling small images on demand costs less than storing them upscaled.
        load = partial(_load_image, self.samples, preprocessing, pixel_count if self._is_cropping else None)
        max_image_bytes = pixel_count * preprocessing.channels * (4 if preprocessing.window else 1)
        return ArrayCache(load, count, max_image_bytes, partial(map_in_threads, load, progress=progress))

    def _load_images(self, indices: Array, size: Size, sampled: Samples | None = None) -> Array | list[Array]:
        """Returns HWC images at `size`, or for random crops at their cached sizes. An array is a copy.

        `sampled` replaces the images at `indices` by the results of a data set's random transforms.
        """
        samples, preprocessing = self.samples, self.preprocessing
        images: Array | list[Array]
        if sampled:
            max_pixels = math.ceil(math.prod(preprocessing.size) * _CROP_OVERSAMPLING) if self._is_cropping else None
            images = [_load_image(sampled, preprocessing, max_pixels, index) for index in range(len(sampled))]
        elif self._cache is not None:
            images = [self._cache[index] for index in indices.tolist()]
        else:
            pixels = np.asanyarray(samples.source)[samples.rows[indices]]
            images = apply_window(pixels, preprocessing.window, samples.origin) if preprocessing.window else pixels
        if self._is_cropping:
            return images
        if preprocessing.background and not self.shuffle:  # Evaluation inverts the same images as `predict`.
            images = preprocessing.with_background(np.asarray(images))
        if size != preprocessing.size:
            return [to_array(resize_image(image, size, preprocessing.interpolation)) for image in images]
        return images


def _load_image(samples: Samples, preprocessing: Preprocessing, max_pixels: int | None, index: int) -> Array:
    """Returns an image at the input size, or for random crops all of it in at most `max_pixels`."""
    image = preprocessing.picture(samples.image(index))
    if max_pixels is None:
        return preprocessing.fitted(image)
    height, width = get_image_size(image) if preprocessing.fit == "crop" else preprocessing.size
    scale = min(math.sqrt(max_pixels / (height * width)), 1 if preprocessing.fit == "crop" else math.inf)
    size = max(1, int(height * scale)), max(1, int(width * scale))
    if preprocessing.fit == "pad":
        return replace(preprocessing, size=size).fitted(image)
    return to_array(resize_image(image, size))


class ArrayCache:
    """Stores the first arrays, which `load_first(count)` yields, in memory and then on disk. `load` gives the others.

    `item_bytes` bounds the size of one array. The file is unnamed, so it cannot go stale or outlive the process.
    """

    def __init__(
        self, load: Callable[[int], Array], count: int, item_bytes: int, load_first: Callable[[int], Iterable[Array]]
    ) -> None:
        self._load = load
        self._memory: list[Array] = []
        self._disk_entries: list[tuple[int, tuple[int, ...], np.dtype]] = []
        self._lock = threading.Lock()
        memory_count = min(count, _MAX_CACHE_BYTES // item_bytes)
        disk_count = min(count - memory_count, self._open_file() // item_bytes) if memory_count < count else 0
        for pixels in load_first(memory_count + disk_count):
            if len(self._memory) < memory_count:
                self._memory.append(pixels)
            elif not self._write_image(pixels):
                break

    def __getitem__(self, index: int) -> Array:
        if index < len(self._memory):
            return self._memory[index]
        if index >= len(self._memory) + len(self._disk_entries):
            return self._load(index)
        offset, shape, dtype = self._disk_entries[index - len(self._memory)]
        with self._lock:
            self._file.seek(offset)
            stored = self._file.read(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(stored, dtype).reshape(shape)

    def _open_file(self) -> int:
        """Returns the file's maximum size in bytes: 0 if the cache directory is not writable."""
        limit = _get_disk_limit()
        with suppress(OSError):
            directory = get_cache_directory()
            directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            return min(limit, shutil.disk_usage(directory).free // 2)
        return 0

    def _write_image(self, pixels: Array) -> bool:
        """Returns False if the disk is full."""
        with suppress(OSError):
            offset = self._file.tell()
            if self._file.write(pixels.tobytes()) == pixels.nbytes:
                self._disk_entries.append((offset, pixels.shape, pixels.dtype))
                return True
        return False


def _get_disk_limit() -> int:
    setting = os.environ.get("LAMINA_IMAGE_CACHE_GB") or _DEFAULT_DISK_GIGABYTES
    try:
        return max(0, int(float(setting) * 1e9))
    except ValueError, OverflowError:
        raise SettingsError(f"LAMINA_IMAGE_CACHE_GB must be a number of gigabytes, not {setting!r}.") from None
