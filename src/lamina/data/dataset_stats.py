"""Statistics of a data set, from a fixed sample of its images."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from lamina.concurrency import map_in_threads
from lamina.data.decoding import decode_image, get_full_size
from lamina.data.image_ops import Size, get_channel_count, is_high_bit_depth, resize_image, to_array
from lamina.data.intensity import Window, choose_window, is_unscaled, measure_ranges
from lamina.data.samples import Array, Samples
from lamina.errors import DataError

_THUMBNAIL_SIDE = 16
_VALUES_PER_CHUNK = 1 << 22


@dataclass(frozen=True)
class Survey:
    """Statistics of a set of images, for choosing a model and a recipe."""

    size: Size
    """The median height and width."""
    channels: int
    window: tuple[float, float] | None
    """For images with more than 8 bits per channel, the intensity range of all of them."""
    symmetric: bool
    """Whether the classes are invariant to mirroring. False for digits and letters."""

    @property
    def deep(self) -> bool:
        """Whether some images have more than 8 bits per channel."""
        return self.window is not None


_surveys: WeakKeyDictionary[Samples, Survey] = WeakKeyDictionary()


def survey(samples: Samples) -> Survey:
    """Measures a fixed sample of a few hundred images, and all of them for the window. The result is cached."""
    if samples not in _surveys:
        _surveys[samples] = _compute_survey(samples)
    return _surveys[samples]


def _compute_survey(samples: Samples) -> Survey:
    if not samples:
        raise DataError("There are no images to train on. Give data with a training split.")
    subset = samples.take(_sample_per_class(samples.labels))

    def inspect_image(index: int) -> tuple[Size, int, bool, Array]:
        image = decode_image(subset.image(index), 2 * _THUMBNAIL_SIDE)
        thumbnail = to_array(resize_image(image, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))).mean(axis=2)
        return get_full_size(image), get_channel_count(image), is_high_bit_depth(image), thumbnail

    sizes, channels, high_bit_depths, thumbnails = zip(*map_in_threads(inspect_image, len(subset)), strict=True)
    height, width = np.median(sizes, axis=0).astype(int).tolist()
    window = _measure_window(samples) if any(high_bit_depths) else _find_unscaled_window(samples)
    # Handwriting scores about 0.17 and photos up to 0.04. Classes named by one character are likely to be glyphs.
    tolerance = 0.015 if max(map(len, samples.classes)) == 1 else 0.07
    symmetric = _compute_mirror_sensitivity(np.stack(thumbnails), subset.labels) < tolerance
    return Survey((height, width), max(channels), window, symmetric)


def _sample_per_class(labels: Array) -> Array:
    """Returns the indices of about 300 images, in equal numbers from up to 32 classes."""
    random = np.random.default_rng(0)
    classes = random.permutation(np.unique(labels))[:32]
    return np.concatenate([random.permutation(np.flatnonzero(labels == c))[: 320 // len(classes)] for c in classes])


def _measure_window(samples: Samples) -> Window:
    """Reads every image, since a sample could miss the rare bright feature that a class depends on."""
    source = samples.source
    step = max(1, _VALUES_PER_CHUNK // source[0].size) if isinstance(source, np.ndarray) else 1
    no_range = np.full((1, 4), np.nan)

    def measure_chunk(index: int) -> Array:
        if isinstance(source, np.ndarray):
            return measure_ranges(source[samples.rows[index * step : (index + 1) * step]])
        try:
            image = decode_image(samples.image(index), _THUMBNAIL_SIDE)
        except DataError:  # The audit reports unreadable files.
            return no_range
        return measure_ranges(np.asanyarray(image)[None]) if is_high_bit_depth(image) else no_range

    ranges = np.concatenate(list(map_in_threads(measure_chunk, -(-len(samples) // step))))
    if not (has_range := ~np.isnan(ranges[:, 0])).any():
        raise DataError("Every pixel of the 16-bit or float images is declared as no-data. Check their no-data value.")
    return choose_window(ranges[has_range], samples.labels[has_range])


def _find_unscaled_window(samples: Samples) -> Window | None:
    """Integers up to 255 need a window if some image, given alone as floats, would seem to run from 0 to 1."""
    source = samples.source
    if isinstance(source, np.ndarray) and is_unscaled(source) and (source.max(axis=(1, 2, 3)) == 1).any():
        return 0.0, 255.0
    return None


def _compute_mirror_sensitivity(thumbnails: Array, labels: Array) -> float:
    """Returns the within-class similarity of the images' antisymmetric components: near 0 for photos."""
    asymmetry = (thumbnails - thumbnails[..., ::-1]).reshape(len(labels), -1).astype(np.float64)
    asymmetry /= np.linalg.norm(asymmetry, axis=1, keepdims=True) + 1e-30
    similarity = np.einsum("ik,jk->ij", asymmetry, asymmetry)
    is_same_class = labels[:, None] == labels
    within, between = similarity[is_same_class & ~np.eye(len(labels), dtype=bool)], similarity[~is_same_class]
    if not within.size or not between.size:
        return 1.0
    # Asymmetry common to all classes, such as light from one side, says nothing about the label.
    return float(within.mean() - between.mean())
