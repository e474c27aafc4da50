"""The segmentation loss: class-weighted cross-entropy plus soft Dice (Milletari et al., 2016)."""

import numpy as np

from lamina.core import Tensor, arange
from lamina.graph import Array

# A class with a fraction f of the batch's pixels has the weight 1 / sqrt(f + offset).
_WEIGHT_OFFSET = 0.003
_DICE_SMOOTHING = 1.0  # in pixels
# Undoing all of the weights' bias would suit pixel accuracy. IoU is highest with some preference for rare classes left.
_BIAS_CORRECTION = 0.5


def compute_logit_offsets(pixel_counts: Array) -> tuple[float, ...]:
    """Returns a value for each class to add to the logits in training only.

    A class weight w raises that class's learned logit by log(w), which inflates the predicted areas of rare classes.
    The offsets absorb that shift, as in logit adjustment (Menon et al., 2021).
    """
    log_weights = -0.5 * np.log(pixel_counts / pixel_counts.sum() + _WEIGHT_OFFSET)
    return tuple((_BIAS_CORRECTION * (log_weights - log_weights.min())).tolist())


def compute_segmentation_loss(logits: Tensor, masks: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """The loss of (N, K, H, W) `logits` against (N, H, W) class indices. Any index of K or more is ignored.

    Dice gives each class of the batch the same weight, however few its pixels. Its gradient vanishes where a class is
    not yet predicted at all, which the weights of the cross-entropy make up for.
    """
    class_count, axes = logits.shape[1], (0, 2, 3)
    indices, classes = masks.float().unsqueeze(1), arange(class_count, device=logits.device).float().view(1, -1, 1, 1)
    is_scored, is_class = (indices < class_count).float(), 1 - (indices - classes).abs().clamp(max=1)
    log_probabilities = logits.float().log_softmax(1)
    probabilities, counts = log_probabilities.exp(), is_class.sum(axes)
    pixel_count = counts.sum().clamp(min=1)

    weights = (counts / pixel_count + _WEIGHT_OFFSET).rsqrt()
    cross_entropy = -((log_probabilities * is_class).sum(axes) * weights).sum() / (counts * weights).sum().clamp(min=1)
    if label_smoothing:
        uniform = -(log_probabilities * is_scored).sum() / (pixel_count * class_count)
        cross_entropy = cross_entropy * (1 - label_smoothing) + uniform * label_smoothing

    overlaps, totals = (probabilities * is_class).sum(axes), (probabilities * is_scored).sum(axes) + counts
    dice, is_present = (2 * overlaps + _DICE_SMOOTHING) / (totals + _DICE_SMOOTHING), counts.clamp(max=1)
    return cross_entropy + ((1 - dice) * is_present).sum() / is_present.sum().clamp(min=1)
