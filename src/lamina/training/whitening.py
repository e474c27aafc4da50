"""Starts a first convolution as a whitening transform of image patches, which it would otherwise have to learn."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import lamina.nn as nn
from lamina.graph import Array

# Added to the variances of normalized patches, so that pixel noise is not amplified.
_EPSILON = 0.01
_MAX_PATCH_VALUES = 1 << 22


def whiten_filters(conv: nn.Conv2d, images: Array, seed: int) -> None:
    """Sets the filters to random orthogonal directions among the whitened patches of the NCHW `images`.

    Each filter comes with its negative, so the ReLU after it loses nothing.
    """
    filter_count, _, height, width = conv.weight.shape
    if images.shape[2] < height or images.shape[3] < width:
        return
    windows = sliding_window_view(images, (height, width), axis=(2, 3)).transpose(0, 2, 3, 1, 4, 5)
    random, patch_size = np.random.default_rng(seed), math.prod(windows.shape[3:])
    patch_count = min(math.prod(windows.shape[:3]), _MAX_PATCH_VALUES // patch_size)
    positions = tuple(random.integers(side, size=patch_count) for side in windows.shape[:3])
    patches = windows[positions].reshape(patch_count, patch_size).astype(np.float64)
    variances, axes = np.linalg.eigh(patches.T @ patches / patch_count)
    left, _, right = np.linalg.svd(random.normal(size=(math.ceil(filter_count / 2), patch_size)), full_matrices=False)
    filters = left @ right @ (axes / np.sqrt(variances + _EPSILON)) @ axes.T
    filters /= np.linalg.norm(filters, axis=1, keepdims=True)
    weight = np.concatenate([filters, -filters])[:filter_count].reshape(conv.weight.shape)
    conv.load_state_dict({"weight": weight.astype(np.float32)})
