"""Determines the classes that horizontal flipping cannot map to another class.

If one class is the mirror image of another, every mirror-invariant feature has the same distribution in both, whatever
the subject, its position and the background. A class is therefore flipped only if such features separate it from every
other class. Features that are too weak, or too few images, disable flipping and never enable it.
"""

import numpy as np

from lamina.concurrency import map_in_threads
from lamina.data.decoding import decode_image
from lamina.data.image_ops import resize_image, to_array
from lamina.data.samples import Array, Samples

_THUMBNAIL_SIDE = 32
_FILTER_SIDE, _FILTER_COUNT = 6, 32
_MIN_IMAGES_PER_CLASS, _MAX_IMAGES_PER_CLASS = 4, 256
_IMAGE_BUDGET, _MIN_BUDGET_PER_CLASS = 16_384, 32
_CHUNK_SIZE = 32
_WHITENING_RIDGE = 0.3
_MIN_Z_SCORE = 3.0
# Approximate mirror pairs (b and d in a font) differ in invariant features too, but more in the sign-changing ones.
_MAX_ANTISYMMETRIC_RATIO = 0.5


def find_flip_safe_classes(samples: Samples) -> Array:
    """Returns a boolean mask over `samples.classes`: True where mirrored images are shown to fit no other class."""
    class_indices = _sample_classes(samples)
    selected = samples.take(np.concatenate(class_indices))
    is_safe = np.zeros(len(samples.classes), bool)
    labels = np.unique(selected.labels)
    boundaries = np.searchsorted(selected.labels, labels[1:])
    thumbnails = np.stack(list(map_in_threads(lambda index: _read_thumbnail(selected, index), len(selected))))
    thumbnails /= np.abs(thumbnails).max() or 1
    original, mirrored = _extract_features(thumbnails), _extract_features(thumbnails[:, :, ::-1])
    scale = 2 * np.concatenate([original, mirrored]).std(axis=0) + 1e-6
    symmetric = _ClassMeans((original + mirrored) / scale, boundaries)
    antisymmetric = _ClassMeans((original - mirrored) / scale, boundaries)
    for index, label in enumerate(labels.tolist()):
        distances, errors = symmetric.compute_distances(index)
        chiral_distances, chiral_errors = antisymmetric.compute_distances(index)
        is_distinct = distances > _MIN_Z_SCORE * errors + 1e-6
        is_distinct &= chiral_distances - _MIN_Z_SCORE * chiral_errors < _MAX_ANTISYMMETRIC_RATIO * distances
        is_distinct[index] = len(class_indices[label]) >= _MIN_IMAGES_PER_CLASS
        is_safe[label] = is_distinct.all()
    return is_safe


def _sample_classes(samples: Samples) -> list[Array]:
    """Returns a fixed random subset of the indices of each class, without duplicates: the test assumes independence."""
    indices = np.arange(len(samples))
    if samples.clusters is not None:
        indices = np.unique(np.column_stack([samples.clusters, samples.labels]), axis=0, return_index=True)[1]
    indices = np.random.default_rng(0).permutation(np.sort(indices))
    indices = indices[np.argsort(samples.labels[indices], kind="stable")]
    boundaries = np.searchsorted(samples.labels[indices], np.arange(1, len(samples.classes)))
    limit = np.clip(_IMAGE_BUDGET // len(samples.classes), _MIN_BUDGET_PER_CLASS, _MAX_IMAGES_PER_CLASS)
    return [members[:limit] for members in np.split(indices, boundaries)]


def _read_thumbnail(samples: Samples, index: int) -> Array:
    """Returns float32 height x width x 3. Images that are not RGB are averaged over their channels."""
    image = resize_image(decode_image(samples.image(index), _THUMBNAIL_SIDE), (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    pixels = to_array(image).astype(np.float32)
    return pixels if pixels.shape[2] == 3 else pixels.mean(axis=2, keepdims=True).repeat(3, axis=2)


def _make_filters() -> Array:
    """Returns fixed zero-mean random filters as columns: gray high-frequency and colored low-frequency ones."""
    random, count, side = np.random.default_rng(0), _FILTER_COUNT // 2, _FILTER_SIDE
    high_frequency = random.normal(size=(count, 1, side, side)).repeat(3, axis=1)
    low_frequency = random.normal(size=(count, 1, side // 2, side // 2)) + 0.5 * random.normal(size=(count, 3, 1, 1))
    low_frequency += 0.3 * random.normal(size=low_frequency.shape)
    upscaled = low_frequency.repeat(2, axis=2).repeat(2, axis=3)
    filters = np.concatenate([high_frequency, upscaled]).reshape(_FILTER_COUNT, -1)
    return np.asarray(filters - filters.mean(axis=1, keepdims=True), np.float32).T


def _extract_features(thumbnails: Array) -> Array:
    """Returns the mean color and the pooled outputs of one random convolution with ReLU, one row per image."""
    filters, features = _make_filters(), []
    for start in range(0, len(thumbnails), _CHUNK_SIZE):
        images = thumbnails[start : start + _CHUNK_SIZE]
        windows = np.lib.stride_tricks.sliding_window_view(images, (_FILTER_SIDE, _FILTER_SIDE), axis=(1, 2))
        windows = windows[:, ::2, ::2]
        maps = np.maximum(windows.reshape(*windows.shape[:3], -1) @ filters, 0)
        pooled = [np.sqrt(np.square(maps).mean((1, 2))), np.sqrt(_crop_center(maps).mean((1, 2))), maps.max((1, 2))]
        features.append(np.hstack([*pooled, images.mean((1, 2)), _crop_center(images).mean((1, 2))]))
    return np.concatenate(features, dtype=np.float64)


def _crop_center(images: Array) -> Array:
    margin = round(images.shape[1] / 4)
    return images[:, margin:-margin, margin:-margin]


def _compute_covariance(rows: Array) -> Array:
    """`np.cov` without the BLAS thread pool, whose spinning threads are slow on a busy machine."""
    centered = rows - rows.mean(axis=0)
    return np.asarray(np.einsum("ij,ik->jk", centered, centered) / max(1, len(rows) - 1))


class _ClassMeans:
    """The class means of whitened features, with the sampling error of each mean."""

    def __init__(self, features: Array, boundaries: Array) -> None:
        # Whitening ignores the labels, so it cannot create a difference between identically distributed classes.
        centered = features - features.mean(axis=0)
        variances, axes = np.linalg.eigh(_compute_covariance(centered))
        whitened = np.einsum("ij,jk->ik", centered, axes) / np.sqrt(variances.clip(0) + _WHITENING_RIDGE)
        classes = np.split(whitened, boundaries)
        self._means = np.stack([members.mean(axis=0) for members in classes])
        self._biases, self._errors = np.zeros((2, len(classes)))
        total_covariance = _compute_covariance(whitened)  # For a class of one image, which has no variance.
        for index, members in enumerate(classes):
            covariance = _compute_covariance(members) / len(members) if len(members) > 1 else total_covariance
            self._biases[index], self._errors[index] = np.trace(covariance), np.sqrt(2) * np.linalg.norm(covariance)

    def compute_distances(self, index: int) -> tuple[Array, Array]:
        """Returns unbiased squared distances from class `index` to all classes, and their null standard errors."""
        distances = np.square(self._means - self._means[index]).sum(axis=1)
        return distances - self._biases - self._biases[index], self._errors + self._errors[index]
