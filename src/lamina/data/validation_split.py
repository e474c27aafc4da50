"""Makes the seeded validation split from hashes of the images, and restores a saved one."""

import hashlib
import math
import os
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np

from lamina.data.dataset_audit import encode_targets
from lamina.data.fingerprints import compute_fingerprints
from lamina.data.names import find_common_directory
from lamina.data.samples import SPLIT_NAMES, Array, DataSet, Samples
from lamina.errors import DataError, SettingsError

_MAX_DEFAULT_FRACTION = 0.2
# With fewer groups, independent decisions would miss the fraction by too much.
_MIN_INDEPENDENT_GROUP_COUNT = 50


def split(
    data: DataSet, fraction: float | None = None, *, seed: int = 0, keep_in_training: Array | None = None
) -> DataSet:
    """Moves part of `train` to `validation`, unless the data has one. The default fraction suits the data's size.

    Every class keeps a training image, and a group or a set of duplicates stays on one side. `keep_in_training` is a
    mask over `train` of images that must not be validated on, nor their duplicates or groups. The validation split
    stays empty where no image can be held out, or `fraction` is 0.

    A file's side follows from its pixels and `seed`, so it stays when labels or other files change, and each class
    gives about `fraction`. Of images in memory, each class gives exactly `fraction`.
    """
    if fraction is not None and not 0 <= fraction < 1:
        raise SettingsError(f"The validation fraction must be at least 0 and below 1, not {fraction}.")
    train = data.train
    if data.validation or not train or fraction == 0:
        return data
    has_files = isinstance(train.image(0), str | os.PathLike)
    if fraction is None:
        fraction = min(_MAX_DEFAULT_FRACTION, float(np.clip(0.05 * len(train), 1000, 10_000)) / len(train))
        if has_files:  # in steps, since every change of the fraction moves files
            fraction = _MAX_DEFAULT_FRACTION * 2.0 ** round(math.log2(fraction / _MAX_DEFAULT_FRACTION))
    keys, clusters = compute_split_keys(train, seed), get_clusters(train)
    is_pinned = np.zeros(len(train), bool) if keep_in_training is None else keep_in_training
    is_eligible = find_eligible(train, is_pinned)
    if train.groups is None:
        is_held = _hold_out_images(train, is_eligible, fraction, keys, has_files, bool(is_pinned.any()))
    else:
        is_held = _hold_out_groups(train, train.groups, is_pinned, fraction, keys)
    is_evaluated = is_held & is_eligible & ~np.isin(clusters, clusters[~is_held])
    return replace(data, train=train.take(~is_held), validation=train.take(is_evaluated))


def get_clusters(samples: Samples) -> Array:
    return np.arange(len(samples)) if samples.clusters is None else samples.clusters


def compute_split_keys(samples: Samples, seed: int) -> Array:
    """Returns for each image a uniform hash in [0, 1) of `seed` and its group, or else of its cluster's pixels."""
    if samples.groups is None:
        clusters = np.unique(get_clusters(samples), return_inverse=True)[1]
        identities = np.full(len(samples), np.iinfo(np.int64).max)
        np.minimum.at(identities, clusters, compute_fingerprints(samples))
        hashes = identities[clusters].view(np.uint64)
    else:
        hashes = np.array([_hash_value(str(group)) for group in samples.groups], np.uint64)
    # Multiply-shift hashing: each seed selects an odd multiplier.
    return np.asarray((hashes * np.uint64(_hash_value(int(seed)) | 1) >> 11) / 2**53)


def _hash_value(value: str | int) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:8])


def find_eligible(samples: Samples, is_pinned: Array) -> Array:
    """Returns a mask of the images that may be validated on."""
    clusters = get_clusters(samples)
    return ~np.isin(clusters, clusters[is_pinned | _find_ineligible(samples)])


def _find_ineligible(samples: Samples) -> Array:
    """Returns a mask of images with conflicting labels, or with duplicates that are not identified."""
    if samples.repeated is None:
        return np.zeros(len(samples), bool)
    if samples.clusters is None or samples.fingerprints is None:
        return samples.repeated
    _, first_indices, inverse = np.unique(samples.fingerprints, return_index=True, return_inverse=True)
    labels = encode_targets([samples])
    return np.asarray(samples.repeated & (labels != labels[first_indices][inverse]))


def _hold_out_images(
    samples: Samples, is_eligible: Array, fraction: float, keys: Array, is_independent: bool, has_pinned: bool
) -> Array:
    """Takes each class's images without duplicates in the order of `keys`, and then whole clusters.

    With `is_independent`, it takes those with a key below `fraction`, within wide limits for each class. Otherwise
    it takes exactly `fraction` of each class, and clusters only where the other images do not suffice.
    """
    labels = samples.labels
    is_unique = is_eligible if samples.repeated is None else is_eligible & ~samples.repeated
    counts = np.bincount(labels)
    target_counts = np.rint(counts * fraction)
    if is_independent:
        # Pinned images take no part, so the others must make up for them.
        min_counts = target_counts if has_pinned else np.bincount(labels, is_unique) * fraction // 2
        below_counts = np.bincount(labels, is_unique & (keys < fraction))
        target_counts = below_counts.clip(min_counts, np.ceil(2 * fraction * counts))
    target_counts = np.minimum(np.maximum(target_counts, 1), counts - 1)
    order = np.lexsort((keys, ~is_unique, labels))
    ranks = np.empty(len(samples), np.int64)
    ranks[order] = np.arange(len(samples)) - (np.cumsum(counts) - counts)[labels[order]]
    is_held = np.asarray(is_unique & (ranks < target_counts[labels]))
    if is_independent or is_held.sum() < target_counts.clip(0).sum():
        is_candidate = is_eligible & ~is_unique
        is_held |= _select_groups(labels, get_clusters(samples), is_candidate, is_held, fraction, keys, is_independent)
    return is_held


def _hold_out_groups(samples: Samples, groups: Array, is_pinned: Array, fraction: float, keys: Array) -> Array:
    names, group_ids = np.unique(groups, return_inverse=True)
    is_candidate, is_held = ~np.isin(group_ids, group_ids[is_pinned]), np.zeros(len(samples), bool)
    is_independent = len(names) >= _MIN_INDEPENDENT_GROUP_COUNT and not is_pinned.any()
    is_held = _select_groups(samples.labels, group_ids, is_candidate, is_held, fraction, keys, is_independent)
    if not is_held.any() and not is_pinned.any():
        raise DataError(
            f"None of the {len(names)} groups can be held out for validation without leaving a class with no "
            "training images. Group more finely, or give a validation split."
        )
    return is_held


def _select_groups(
    labels: Array,
    group_ids: Array,
    is_candidate: Array,
    is_held: Array,
    fraction: float,
    keys: Array,
    is_independent: bool,
) -> Array:
    """Returns a mask of the candidates to hold out in addition to `is_held`, as whole groups.

    In the order of `keys`, it takes the groups that bring the classes nearer to `fraction` or, with `is_independent`,
    whose key is below it. Then it takes the smallest that give a class its first validation image.
    """
    unique_ids, first_indices, inverse = np.unique(group_ids[is_candidate], return_index=True, return_inverse=True)
    members = np.split(labels[is_candidate][np.argsort(inverse, kind="stable")], np.cumsum(np.bincount(inverse))[:-1])
    contents = [np.unique(member_labels, return_counts=True) for member_labels in members]
    totals, group_keys = np.bincount(labels), keys[is_candidate][first_indices]
    held_counts, is_selected = np.bincount(labels[is_held], minlength=len(totals)), np.zeros(len(unique_ids), bool)
    shuffled = np.argsort(group_keys, kind="stable").tolist()
    for is_filling_gaps, order in ((False, shuffled), (True, sorted(shuffled, key=lambda group: len(members[group])))):
        for group in order:
            classes, counts = contents[group]
            before, after = held_counts[classes] / totals[classes], (held_counts[classes] + counts) / totals[classes]
            if is_filling_gaps:
                is_preferred = before.min() == 0
            elif is_independent:
                is_preferred = group_keys[group] < fraction
            else:
                is_preferred = np.square(after - fraction).sum() < np.square(before - fraction).sum()
            if is_preferred and not is_selected[group] and after.max() < 1:
                is_selected[group] = True
                held_counts[classes] += counts
    return np.isin(group_ids, unique_ids[is_selected])


def restore_split(data: DataSet, saved_names: Mapping[str, Sequence[str]]) -> DataSet:
    """Returns `data` with the images that `saved_names` lists for each split. The data may have moved since."""
    splits: dict[str, Any] = {}
    for name in SPLIT_NAMES:
        sources = [data.validation, data.train] if name == "validation" else [getattr(data, name)]
        selections = (_select_images(samples, saved_names.get(name, ())) for samples in sources)
        splits[name] = next((samples for samples in selections if samples is not None), None)
        if splits[name] is None:
            raise DataError(
                f"The images of {data.name} are not those that the run's split.json lists under {name!r}. "
                "Restore them, or start a new run without --resume."
            )
    return replace(data, **splits)


def _select_images(samples: Samples, saved_names: Sequence[str]) -> Samples | None:
    """Tries each parent directory of the saved paths as the old location of the common directory of `samples`."""
    if not saved_names:
        return samples.take(slice(0))
    names = [samples.name(index) for index in range(len(samples))]
    paths, saved_paths = ([PurePath(name).parts for name in group] for group in (names, saved_names))
    depth = len(find_common_directory(names).parts)
    for saved_depth in range(len(find_common_directory(saved_names).parts) + 1):
        # A table may list one file twice, so a path maps to a queue of indices.
        indices: defaultdict[tuple[str, ...], deque[int]] = defaultdict(deque)
        for index, path in enumerate(paths):
            indices[path[depth:]].append(index)
        with suppress(IndexError):
            return samples.take(np.array([indices[path[saved_depth:]].popleft() for path in saved_paths]))
    return None
