"""Batches for segmentation: random crops of images with their masks for training, and tiles for evaluation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lamina.concurrency import ProgressCallback, map_in_threads
from lamina.data.batches import ArrayCache, Batch, Batches
from lamina.data.image_ops import Size, cut_tile, resize_image, to_array
from lamina.data.masks import IGNORE_INDEX, count_class_pixels, has_masks
from lamina.data.preprocessing import Preprocessing, validate_size
from lamina.data.samples import Array, Samples
from lamina.data.tiles import ENCODER_STRIDE, iterate_blocks
from lamina.errors import SettingsError

_CROP_STREAM = 3
# The fraction of crops that must contain a pixel of a class, which is chosen with a preference for rare ones.
_CLASS_CROP_PROBABILITY = 0.5
# An evaluation batch of whole images should cost about as much as a training step on crops.
_EVALUATION_BATCH_DIVISOR = 4


def make_batches(samples: Samples, preprocessing: Preprocessing, batch_size: int, **options: Any) -> Batches:
    """Returns the batches that suit the targets of `samples`. The arguments are those of `Batches`."""
    return (MaskBatches if has_masks(samples) else Batches)(samples, preprocessing, batch_size, **options)


def count_crops(samples: Samples, preprocessing: Preprocessing) -> Array:
    """Returns each image's number of crops in an epoch: its area in tiles, and at least 1."""
    areas = np.array([math.prod(preprocessing.compute_reduced_size(mask.size)) for mask in samples.targets])
    return np.asarray(np.rint(areas / math.prod(preprocessing.size)).clip(1), np.int64)


class MaskBatches(Batches):
    """`Batch.targets` is uint8 NHW. Images keep their scale, so a smaller `size` gives smaller crops.

    With `shuffle`, `samples` repeats a large image once for each of its crops. The augmentation's `crop` bounds the
    random zoom: a crop covers from `crop` to `1 / crop` times the area of `size`.
    """

    def __init__(self, samples: Samples, preprocessing: Preprocessing, batch_size: int, **options: Any) -> None:
        if preprocessing.fit != "tile":
            raise SettingsError(f"Images with masks are cut into tiles, so fit={preprocessing.fit!r} cannot apply.")
        self._images, self._masks, self._image_indices = samples, samples.targets, np.arange(len(samples))
        if options.get("shuffle") or options.get("balance"):
            self._image_indices = self._image_indices.repeat(count_crops(samples, preprocessing))
        else:
            batch_size = math.ceil(batch_size / _EVALUATION_BATCH_DIVISOR)
        self._pixel_counts = count_class_pixels(samples)
        self._class_weights = self._pixel_counts.sum(0).clip(1) ** -0.5
        super().__init__(samples.take(self._image_indices), preprocessing, batch_size, **options)
        if self.augmentation.mixup:
            raise SettingsError("mixup cannot blend masks. Leave it out for segmentation.")

    def batch(self, epoch: int, step: int, size: int | Size | None = None, rows: range | None = None) -> Batch:
        """Each row has its own random stream, so `rows` gives the same values as the full batch."""
        size = self.preprocessing.size if size is None else validate_size(size)
        if size != self.preprocessing.size:
            height, width = (max(1, round(side / ENCODER_STRIDE)) * ENCODER_STRIDE for side in size)
            size = height, width
        indices = self._get_indices(epoch, step)
        rows = range(len(indices)) if rows is None else rows
        images = np.empty((len(rows), self.preprocessing.channels, *size), np.float32)
        masks = np.empty((len(rows), *size), np.uint8)
        augmentation, labels = replace(self.augmentation, crop=1), self.samples.labels[indices]

        def build_row(index: int) -> None:
            row, span = rows[index], slice(index, index + 1)
            random = self._make_generator(_CROP_STREAM, epoch, step, row)
            image, mask = self._cut_crop(self._image_indices[indices[row]], size, random)
            params = augmentation.sample_params([image], labels[row : row + 1], size, random, stretch=False)
            self.preprocessing.normalize_into(images[span], params.transform_images([image], self.preprocessing.white))
            params.apply_cutout(images[span])
            masks[span] = params.transform_masks([mask])

        list(map_in_threads(build_row, len(rows)))
        return Batch(images, labels[rows.start : rows.stop], masks, indices[rows.start : rows.stop].copy())

    def iterate_outputs(
        self, predict: Callable[[Array], Array], step: int, size: Size | None, rows: range
    ) -> Iterator[Any]:
        """Yields for each image a lazy iterator of the `Block`s that cover it, whatever `size` is."""
        for index in self._image_indices[self._get_indices(0, step)[rows.start : rows.stop]].tolist():
            pixels, class_count = self._load_pixels(index), len(self._class_weights)
            yield iterate_blocks(predict, self.preprocessing, pixels, self._masks[index].size, class_count)

    def _cut_crop(self, index: int, size: Size, random: np.random.Generator) -> tuple[Array, Array]:
        layers = self._load_layers(index) if self._cache is None else self._cache[index]
        mask, limit = layers[..., -1], self.augmentation.crop**-0.5
        # Zooming out stops at the whole image, so that no crop is mostly padding.
        zoom = min(limit ** random.uniform(-1, 1), max(1, *np.divide(mask.shape, size)))
        window = np.rint(np.multiply(size, zoom)).astype(np.int64).clip(1)
        low, high = np.zeros(2, np.int64), np.maximum(mask.shape - window, 0)
        weights = self._class_weights * (self._pixel_counts[index] > 0)
        if random.random() < _CLASS_CROP_PROBABILITY and weights.any():
            pixels = np.flatnonzero(mask == int(random.choice(len(weights), p=weights / weights.sum())))
            if len(pixels):  # downscaling may have removed the class
                point = np.array(divmod(random.choice(pixels), mask.shape[1]))
                low, high = np.maximum(point - window + 1, low), np.minimum(point, high)
        (top, left), (height, width) = random.integers(low, high + 1).tolist(), window.tolist()
        image = cut_tile(layers[..., :-1], top, left, (height, width))
        padded = np.full((height, width, 1), IGNORE_INDEX, np.uint8)
        padded[: len(mask), : mask.shape[1], 0] = mask[top : top + height, left : left + width]
        return to_array(resize_image(image, size)), to_array(resize_image(padded, size, "nearest"))[..., 0]

    def _load_pixels(self, index: int) -> Array:
        return self.preprocessing.reduce_image(self.preprocessing.picture(self._images.image(index)))

    def _load_layers(self, index: int) -> Array:
        """Returns the reduced image, with its mask as a last channel."""
        pixels, mask = self._load_pixels(index), self._masks[index].read()
        reduced_mask = resize_image(mask[..., None], (len(pixels), pixels.shape[1]), "nearest")
        return np.concatenate([pixels, to_array(reduced_mask)], axis=2)

    def _build_cache(self, progress: ProgressCallback | None) -> ArrayCache | None:
        """Evaluation is not cached, since decoding an image costs far less than segmenting it."""
        if not self.shuffle:
            return None
        preprocessing = self.preprocessing
        area = max(math.prod(preprocessing.compute_reduced_size(mask.size)) for mask in self._masks)
        item_bytes = area * (preprocessing.channels + 1) * (4 if preprocessing.window else 1)
        load_first = partial(map_in_threads, self._load_layers, progress=progress)
        return ArrayCache(self._load_layers, len(self._images), item_bytes, load_first)
