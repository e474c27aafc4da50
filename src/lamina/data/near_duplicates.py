"""Finds resized, recompressed and mirrored copies: thumbnails propose pairs, and a pixel comparison confirms them."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from lamina.concurrency import map_in_threads
from lamina.data.decoding import decode_image
from lamina.data.image_ops import LUMA, DecodedImage, get_image_size, is_high_bit_depth, resize_image, to_array
from lamina.data.samples import Array, ImageLike
from lamina.errors import DataError

THUMBNAIL_SIDE = 8
_CHUNK_VALUES = 1 << 18
# Candidates: the RMS difference of two thumbnails is below this fraction of their contrast plus their mean.
_CONTRAST_RADIUS, _MEAN_RADIUS = 0.1, 0.01
_MAX_REJECTIONS = 3
_CACHED_IMAGE_COUNT = 64
_TREE_COUNT = 4
_MAX_LEAF_SIZE = 192
_LEAVES_PER_CHUNK = 16
# OpenBLAS uses threads above this many multiplications. They spin, which is ten times slower on a busy machine.
_MAX_PRODUCT_SIZE = 1 << 18
# Ratio test: a pair must be this much closer than the neighbor of this rank. It discards regions in which all vectors
# are similar, and bounds the number of pairs per vector.
_MAX_DISTANCE_RATIO, _REFERENCE_RANK = 0.35, 48
_MIN_SIDE, _MAX_DECODED_SIDE, _MAX_COMPARED_SIDE = 8, 256, 96
# The limit on the RMS error, relative to the contrast, grows with the number of edge pixels: simple shapes such as
# handwritten ones resemble each other closely by chance.
_EDGE_PIXEL_COUNTS, _MAX_RELATIVE_ERRORS = (110, 220), (0.06, 0.12)
# Codec noise in 8-bit levels. A pixel may also differ by a fraction of the range of its neighborhood.
_MAX_RMS_ERROR, _LUMINANCE_NOISE, _CHROMA_NOISE, _DETAIL_NOISE = 4.0, 10.0, 14.0, 1.0
_LOCAL_TOLERANCE, _DETAIL_TOLERANCE = 0.3, 0.7
_MAX_SHARPNESS_GAIN = 0.3


def make_thumbnail(image: DecodedImage) -> Array:
    """Returns the float32 luminance of a decoded image at `THUMBNAIL_SIDE` x `THUMBNAIL_SIDE`."""
    return _to_luminance(to_array(resize_image(image, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))))


def make_array_thumbnails(images: Array, rows: Array) -> Array:
    """`make_thumbnail` for `rows` of an NHWC array, as two matrix products."""
    vertical, horizontal = (_make_resize_matrix(side) for side in images.shape[1:3])
    step = max(1, _CHUNK_VALUES // images[0].size)
    chunks = (_to_luminance(images[rows[start : start + step]]) for start in range(0, len(rows), step))
    return np.concatenate([vertical @ chunk @ horizontal.T for chunk in chunks])


def _make_resize_matrix(side: int) -> Array:
    return to_array(resize_image(np.eye(side, dtype=np.float32)[..., None], (THUMBNAIL_SIDE, side)))[..., 0]


def cluster_near_duplicates(thumbnails: Array, labels: Array, get_image: Callable[[int], ImageLike]) -> Array:
    """Returns for each image the lowest index in its cluster of near duplicates.

    A mirrored copy counts only under the same label: otherwise the orientation may be what defines the classes.
    """
    roots = np.arange(len(thumbnails))
    if len(thumbnails) < 2:
        return roots
    components = _split_components(find_close_pairs(*_make_descriptors(thumbnails)))
    results = map_in_threads(lambda index: _confirm_pairs(components[index], labels, get_image), len(components))
    for confirmed in results:
        roots[list(confirmed)] = list(confirmed.values())
    return roots


def _make_descriptors(thumbnails: Array) -> tuple[Array, Array]:
    """Returns a mirror-invariant vector and a search radius for each thumbnail."""
    scaled = thumbnails / (np.abs(thumbnails).max() or 1)
    left, right = scaled[..., : THUMBNAIL_SIDE // 2], scaled[..., ::-1][..., : THUMBNAIL_SIDE // 2]
    vectors = np.concatenate([np.minimum(left, right), np.maximum(left, right)], axis=2).reshape(len(scaled), -1)
    radii = _CONTRAST_RADIUS * vectors.std(axis=1) + _MEAN_RADIUS * np.abs(vectors.mean(axis=1))
    return vectors, radii * THUMBNAIL_SIDE


class _DisjointSets:
    """Union-find over integers. The root of a set is its lowest member."""

    def __init__(self) -> None:
        self.parents: dict[int, int] = {}

    def find_root(self, member: int) -> int:
        while (parent := self.parents.get(member, member)) != member:
            self.parents[member] = self.parents.get(parent, parent)
            member = parent
        return member

    def merge_sets(self, first: int, second: int) -> None:
        low, high = sorted((self.find_root(first), self.find_root(second)))
        self.parents[high] = low


def _split_components(pairs: Array) -> list[Array]:
    """Groups the pairs by connected component, in their order, so that components can be confirmed in parallel."""
    if not len(pairs):
        return []
    sets = _DisjointSets()
    for first, second in pairs.tolist():
        sets.merge_sets(first, second)
    roots = np.array([sets.find_root(first) for first in pairs[:, 0].tolist()])
    order = np.argsort(roots, kind="stable")
    return np.split(pairs[order], np.flatnonzero(np.diff(roots[order])) + 1)


def _confirm_pairs(pairs: Array, labels: Array, get_image: Callable[[int], ImageLike]) -> dict[int, int]:
    """Maps each confirmed copy to its root. Limiting the rejections per image keeps the comparison count linear."""
    sets, rejections = _DisjointSets(), Counter[int]()
    read_image = lru_cache(_CACHED_IMAGE_COUNT)(lambda index: _read_for_comparison(get_image(index)))
    for first, second in pairs.tolist():
        if max(rejections[first], rejections[second]) >= _MAX_REJECTIONS:
            continue
        if sets.find_root(first) == sets.find_root(second):
            continue
        try:
            is_confirmed = is_copy(read_image(first), read_image(second), allow_mirror=labels[first] == labels[second])
        except DataError:  # The file changed after the scan, or fits in memory only at the scan's reduced size.
            is_confirmed = False
        if is_confirmed:
            sets.merge_sets(first, second)
        else:
            rejections.update((first, second))
    return {member: sets.find_root(member) for member in sets.parents}


def find_close_pairs(vectors: Array, radii: Array) -> Array:
    """Returns the index pairs `(i, j)`, `i < j`, that are within both their `radii` and pass the ratio test.

    The closest pair comes first. The search uses random projection trees: it is deterministic, takes O(n log n) time,
    and is approximate above `_MAX_LEAF_SIZE` vectors.
    """
    random, count = np.random.default_rng(0), len(vectors)
    keys = [np.zeros(0, np.int64)]
    distances = [np.zeros(0, np.float32)]
    for _ in range(_TREE_COUNT if count > _MAX_LEAF_SIZE else 1):
        leaves = _build_leaves(vectors, random)
        for start in range(0, len(leaves), _LEAVES_PER_CHUNK):
            first, second, squared = _search_leaves(vectors, radii, leaves[start : start + _LEAVES_PER_CHUNK])
            keys.append((first * count + second)[first < second])
            distances.append(squared[first < second])
    unique_keys, positions = np.unique(np.concatenate(keys), return_index=True)
    order = np.argsort(np.concatenate(distances)[positions], kind="stable")
    return np.column_stack(np.divmod(unique_keys[order], count))


def _multiply_in_blocks(left: Array, right: Array) -> Array:
    """Returns `left @ right`, computed in products that are too small for the BLAS thread pool."""
    product = np.empty((*left.shape[:-1], right.shape[-1]), left.dtype)
    row_count = max(1, _MAX_PRODUCT_SIZE // max(1, right.shape[-2] * right.shape[-1]))
    for start in range(0, left.shape[-2], row_count):
        np.matmul(left[..., start : start + row_count, :], right, out=product[..., start : start + row_count, :])
    return product


def _build_leaves(vectors: Array, random: np.random.Generator) -> Array:
    """Returns a matrix with the indices of one leaf in each row. A few indices repeat, to equalize the rows."""
    count = len(vectors)
    depth = ((count - 1) // _MAX_LEAF_SIZE).bit_length()
    nodes = np.resize(random.permutation(count), (1, -(-count >> depth) << depth))
    # Differences of data points follow the directions in which the data varies.
    directions = vectors[random.integers(count, size=2 * depth)] - vectors[random.integers(count, size=2 * depth)]
    for projection in _multiply_in_blocks(vectors, (directions[::2] + directions[1::2]).T).T.copy():
        order = np.argpartition(projection[nodes], nodes.shape[1] // 2, axis=1)
        nodes = np.take_along_axis(nodes, order, axis=1).reshape(2 * len(nodes), -1)
    return nodes


def _search_leaves(vectors: Array, radii: Array, leaves: Array) -> tuple[Array, Array, Array]:
    """Returns both indices and the squared distance of each accepted pair within a leaf, in both orders."""
    points = vectors[leaves]
    points -= points.mean(axis=1, keepdims=True)  # Limits cancellation in the expanded square.
    norms = np.square(points).sum(axis=2)
    squared = _multiply_in_blocks(points, np.multiply(points.transpose(0, 2, 1), -2, order="C"))
    squared += norms[:, :, None]
    squared += norms[:, None, :]
    limits = np.square(radii[leaves])
    if leaves.shape[1] > _REFERENCE_RANK:
        reference = np.partition(squared, _REFERENCE_RANK, axis=2)[:, :, _REFERENCE_RANK]
        limits = np.minimum(limits, _MAX_DISTANCE_RATIO**2 * reference)
    leaf, row, column = np.unravel_index(np.flatnonzero(squared < limits[:, :, None]), squared.shape)
    distances = squared[leaf, row, column]
    is_mutual = distances < limits[leaf, column]
    return leaves[leaf, row][is_mutual], leaves[leaf, column][is_mutual], distances[is_mutual]


def _to_luminance(pixels: Array) -> Array:
    """Reduces the last axis to float32 luminance, or to the mean if the channels are not RGB."""
    values = pixels.astype(np.float32, copy=False)
    if (channel_count := values.shape[-1]) == 1:
        return values[..., 0]
    return np.asarray(values @ LUMA if channel_count == 3 else values.mean(axis=-1))


def _read_for_comparison(image: ImageLike) -> DecodedImage:
    """Decodes an image at a size that bounds the memory and time of `is_copy`."""
    decoded = decode_image(image, _MAX_DECODED_SIDE)
    height, width = get_image_size(decoded)
    return resize_image(decoded, (min(height, _MAX_DECODED_SIDE), min(width, _MAX_DECODED_SIDE)), "bicubic")


def is_copy(first: DecodedImage, second: DecodedImage, *, allow_mirror: bool) -> bool:
    """Returns whether `second` is a resized or recompressed copy of `first`, or with `allow_mirror` of its mirror."""
    height, width = map(min, get_image_size(first), get_image_size(second), strict=True)
    if min(height, width) < _MIN_SIDE:
        return False
    # Halving the common size averages out most codec noise and the differences between resampling filters.
    size = min(height // 2, _MAX_COMPARED_SIDE), min(width // 2, _MAX_COMPARED_SIDE)
    resized = (resize_image(image, (height, width), "bicubic") for image in (first, second))
    pixels, other = (to_array(resize_image(image, size)).astype(np.float32) for image in resized)
    if is_high_bit_depth(first) or is_high_bit_depth(second):
        low, high = min(pixels.min(), other.min()), max(pixels.max(), other.max())
        pixels, other = ((values - low) / (high - low or 1) * 255 for values in (pixels, other))
    is_resized = get_image_size(first) != get_image_size(second)
    return _is_match(pixels, other, is_resized) or (allow_mirror and _is_match(pixels, other[:, ::-1], is_resized))


def _is_match(first: Array, second: Array, is_resized: bool) -> bool:
    """The global error rejects other content; the local one a small subject or defect; the detail other noise."""
    luminances = np.stack([_to_luminance(first), _to_luminance(second)])
    if is_resized:
        _equalize_sharpness(luminances)
    error, contrast = _compute_rms(luminances[0] - luminances[1]), luminances.std(axis=(1, 2)).max()
    if error >= min(_MAX_RMS_ERROR, _MAX_RELATIVE_ERRORS[-1] * contrast):
        return False
    local_range = _compute_local_range(luminances)
    is_edge = local_range > contrast / 2
    if error >= np.interp(is_edge.sum(), _EDGE_PIXEL_COUNTS, _MAX_RELATIVE_ERRORS) * contrast:
        return False
    if (np.abs(luminances[0] - luminances[1]) > _LUMINANCE_NOISE + _LOCAL_TOLERANCE * local_range).any():
        return False
    # Away from edges, a copy has the same fine detail or less of it. Independent noise gives 1.4 times its RMS.
    details = (luminances - _filter_neighborhood(luminances, np.add) / 25)[:, ~is_edge]
    if details.size:
        max_detail_error = _DETAIL_NOISE + _DETAIL_TOLERANCE * _compute_rms(details)
        if _compute_rms(details[0] - details[1]) > max_detail_error:
            return False
    if first.shape[2] == second.shape[2] == 1:
        return True
    # JPEG stores chroma at half the resolution, and with larger errors.
    size = first.shape[0] // 2, first.shape[1] // 2
    chromas = [to_array(resize_image(image - _to_luminance(image)[..., None], size)) for image in (first, second)]
    planes = np.stack(np.broadcast_arrays(*chromas)).transpose(0, 3, 1, 2)
    tolerance = _CHROMA_NOISE + _LOCAL_TOLERANCE * _compute_local_range(planes)
    return bool((np.abs(planes[0] - planes[1]) <= tolerance).all())


def _equalize_sharpness(pair: Array) -> None:
    """Removes, in place, the part of the difference that the blur of a resampling filter explains."""
    mean = pair.mean(axis=0)
    halved = resize_image(mean[..., None], (len(mean) // 2, mean.shape[1] // 2))
    detail = mean - to_array(resize_image(halved, get_image_size(mean)))[..., 0]
    gain = np.vdot(pair[0] - pair[1], detail) / (np.vdot(detail, detail) or 1)
    pair[1] += np.clip(gain, -_MAX_SHARPNESS_GAIN, _MAX_SHARPNESS_GAIN) * detail


def _compute_rms(values: Array) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _compute_local_range(pair: Array) -> Array:
    """Returns the range of each pixel's neighborhood in the smoother image, so an edge in only one is an error."""
    return np.asarray((_filter_neighborhood(pair, np.maximum) - _filter_neighborhood(pair, np.minimum)).min(axis=0))


def _filter_neighborhood(planes: Array, operation: np.ufunc) -> Array:
    """Reduces the 5 x 5 neighborhoods in the last two axes, with replicated borders."""
    for _ in range(2):
        indices = (np.arange(planes.shape[-2]) + np.arange(-2, 3)[:, None]).clip(0, planes.shape[-2] - 1)
        planes = operation.reduce(planes[..., indices, :], axis=-3).swapaxes(-1, -2)
    return planes
