"""Assigns the training images to the folds of a cross-validation."""

from dataclasses import replace

import numpy as np

from lamina.data.samples import Array, DataSet, Samples
from lamina.data.validation_split import compute_split_keys, find_eligible, get_clusters
from lamina.errors import DataError


def select_fold(
    data: DataSet, fold_count: int, fold: int | None, *, seed: int = 0, keep_in_training: Array | None = None
) -> DataSet:
    """Returns the training split alone, with fold number `fold`, from 1, moved to `validation`. None returns `data`.

    The rules for groups, duplicates and `keep_in_training` are those of `split`. Raises DataError if a fold is empty.
    """
    train = data.train
    clusters, is_pinned = get_clusters(train), keep_in_training
    is_pinned = np.zeros(len(train), bool) if is_pinned is None else is_pinned
    units = np.unique(clusters if train.groups is None else train.groups, return_inverse=True)[1]
    is_eligible = find_eligible(train, is_pinned)
    is_candidate = is_eligible if train.groups is None else ~np.isin(units, units[is_pinned])
    folds = _assign_folds(train, units, is_candidate, fold_count, seed)
    selected = data
    for index in range(fold_count):
        is_held = folds == index
        # A class needs a training image, so the units that hold all of one are never validated on.
        is_untrained = ~np.isin(train.labels, train.labels[~is_held])
        is_held &= ~np.isin(units, units[is_untrained])
        is_evaluated = is_held & is_eligible & ~np.isin(clusters, clusters[~is_held])
        if not is_evaluated.any():
            raise DataError(
                f"folds={fold_count} leaves fold {index + 1} of {data.name} empty: it has too few "
                f"{'images' if train.groups is None else 'groups'} that can be held out. Use fewer folds."
            )
        if fold == index + 1:
            validation, test = train.take(is_evaluated), data.test.take(slice(0))
            selected = replace(data, train=train.take(~is_held), validation=validation, test=test)
    return selected


def _assign_folds(samples: Samples, units: Array, is_candidate: Array, fold_count: int, seed: int) -> Array:
    """Returns each image's fold index, or -1. From the largest, each unit joins the fold with least of its classes."""
    sizes, totals = np.bincount(units), np.bincount(samples.labels)
    members = np.split(np.argsort(units, kind="stable"), np.cumsum(sizes)[:-1])
    first_indices = np.unique(units, return_index=True)[1]
    class_counts, fold_sizes = np.zeros((fold_count, len(totals)), int), np.zeros(fold_count, int)
    folds = np.full(len(samples), -1)
    for unit in np.lexsort((compute_split_keys(samples, seed)[first_indices], -sizes)).tolist():
        if is_candidate[first_indices[unit]]:
            labels = samples.labels[members[unit]]
            fold = np.lexsort((fold_sizes, (class_counts[:, labels] / totals[labels] ** 2).sum(axis=1)))[0]
            np.add.at(class_counts[fold], labels, 1)
            fold_sizes[fold] += len(labels)
            folds[members[unit]] = fold
    return folds
