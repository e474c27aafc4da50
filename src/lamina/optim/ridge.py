"""Ridge regression in closed form, with the penalty that minimizes the leave-one-out error."""

from typing import NamedTuple

import numpy as np

from lamina.graph import Array

# Relative to the mean eigenvalue of the scatter matrix of standardized features, which is the row count.
_RELATIVE_PENALTIES = np.logspace(-3, 2, 11)
_ROWS_PER_CHUNK = 2048
# A feature with less than this fraction of the mean standard deviation is not scaled up fully.
_MIN_RELATIVE_STD = 0.3


class RidgeFit(NamedTuple):
    """The linear model `features @ weight.T + bias`."""

    weight: Array
    bias: Array
    held_out_predictions: Array
    """For each row, the prediction of the model that is fitted without that row, or without its group."""
    penalty: float


def fit_ridge(features: Array, targets: Array, groups: Array | None = None) -> RidgeFit:
    """Fits N x K `targets` to N x D `features`. Time and memory are linear in N.

    `groups` has an ID for each row. Rows with the same ID, such as duplicates, are left out together.
    """
    row_count = len(features)
    mean, std = features.mean(axis=0, dtype=np.float64), features.std(axis=0, dtype=np.float64)
    std = np.maximum(std, _MIN_RELATIVE_STD * std.mean() or 1.0)
    target_mean = targets.mean(axis=0, dtype=np.float64)
    centered = (targets - target_mean).astype(np.float32)
    standardized = np.subtract(features, mean, dtype=np.float32)
    standardized /= std.astype(np.float32)
    eigenvalues, basis = _compute_principal_axes(standardized)
    scores = standardized @ basis
    del standardized
    correlations, penalties = scores.T @ centered, _RELATIVE_PENALTIES * row_count
    inverses = (1 / (eigenvalues + penalties[:, None])).astype(np.float32)
    chunks = np.array_split(scores, row_count // _ROWS_PER_CHUNK + 1)
    leverages = np.concatenate([np.square(chunk) @ inverses.T for chunk in chunks]).T + 1 / row_count
    shared_rows = [] if groups is None else _find_shared_rows(groups)

    def compute_residuals(index: int) -> Array:
        in_sample = centered - scores @ (inverses[index, :, None] * correlations)
        held_out: Array = in_sample / np.maximum(1 - leverages[index], 1e-6)[:, None]
        for rows in shared_rows:
            held_out[rows] = _leave_group_out(scores[rows], inverses[index], in_sample[rows], row_count)
        return held_out

    best = min(range(len(penalties)), key=lambda index: float(np.square(compute_residuals(index)).sum()))
    weight = (basis @ (inverses[best, :, None] * correlations)).T / std
    arrays = weight, target_mean - weight @ mean, targets - compute_residuals(best)
    weight, bias, predictions = (array.astype(np.float32) for array in arrays)
    return RidgeFit(weight, bias, predictions, float(penalties[best]))


def _compute_principal_axes(values: Array) -> tuple[Array, Array]:
    """Returns the eigenvalues and eigenvectors of `values.T @ values`, through the smaller Gram matrix."""
    if len(values) >= values.shape[1]:
        eigenvalues, basis = np.linalg.eigh(values.T @ values)
        return eigenvalues.clip(0), basis
    eigenvalues, vectors = np.linalg.eigh(values @ values.T)
    is_positive = eigenvalues > 1e-6 * eigenvalues[-1]
    return eigenvalues[is_positive], values.T @ (vectors[:, is_positive] / np.sqrt(eigenvalues[is_positive]))


def _find_shared_rows(groups: Array) -> list[Array]:
    """Returns the row indices of each group that has several rows, but not all."""
    _, codes, counts = np.unique(groups, return_inverse=True, return_counts=True)
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])
    return [rows for rows in members if 1 < len(rows) < len(groups)]


def _leave_group_out(scores: Array, inverse: Array, residuals: Array, row_count: int) -> Array:
    """Solves `(I - H) x = residuals`, where H is the group's block of the hat matrix."""
    factor = np.column_stack([scores * np.sqrt(inverse), np.full(len(scores), row_count**-0.5)])
    if len(factor) <= factor.shape[1]:
        return np.linalg.solve(np.eye(len(factor)) - factor @ factor.T, residuals)
    # The Woodbury identity keeps the cost linear in the size of a large group.
    correction = np.linalg.solve(np.eye(factor.shape[1]) - factor.T @ factor, factor.T @ residuals)
    return np.asarray(residuals + factor @ correction)
