"""Selects the pretrained backbone, its input size, its depth of tuning and its views, from the data and the time."""

import math

import numpy as np

from lamina import models
from lamina.data import Samples, survey
from lamina.data.decoding import decode_image
from lamina.data.image_ops import to_array
from lamina.models.convnext import ConvNeXtBlock
from lamina.training import recipes
from lamina.training.model_selection import is_small, measure_throughput
from lamina.training.recipes import Backbone
from lamina.training.settings import Settings

_INSPECTED_IMAGE_COUNT = 64
# A block whose speed per multiply-accumulate is typical of the backbones.
_PROBE_CHANNELS, _PROBE_SIDE = 96, 7


def resolve_backbone(requested: Settings, samples: Samples, held_out_count: int) -> Settings:
    """Resolves `model`, `size`, `freeze` and `views`, or returns `requested` if the run is to train end to end."""
    if not (candidates := _list_candidates(requested, samples)):
        return requested
    epochs: float = requested.epochs or recipes.get_tail_epochs(samples)
    if requested.time:
        backbone, epochs = _select_for_time(requested, candidates, epochs, samples, held_out_count)
    else:
        backbone = next((backbone for backbone in candidates if backbone.is_default), candidates[0])
    views = 1 if epochs < 3 else min(max(2, int(epochs / recipes.EPOCHS_PER_VIEW)), recipes.MAX_VIEWS)
    defaults = Settings(model=backbone.model, pretrained=True, size=backbone.size, freeze=backbone.freeze, views=views)
    return requested.with_defaults(defaults)


def _list_candidates(requested: Settings, samples: Samples) -> list[Backbone]:
    """Returns the backbones that agree with `requested`, from the cheapest to the most accurate."""
    stats = survey(samples)
    needs_images = requested.views == 0 or requested.mixup or requested.start_size
    if needs_images or requested.freeze not in (None, "body") or requested.weights or requested.width:
        return []
    if requested.pretrained is False or stats.channels not in (1, 3):
        return []
    if not requested.model and requested.size and is_small((requested.size, requested.size)):
        return []
    backbones: tuple[Backbone, ...]
    if is_small(stats.size):
        is_requested = requested.pretrained or "." in (requested.model or "")
        if not is_requested and not _are_color_photographs(samples):
            return []
        backbones = recipes.SMALL_PHOTO_BACKBONES
    else:
        max_size = math.ceil(min(stats.size) * recipes.MAX_ENLARGEMENT / recipes.SIZE_STEP) * recipes.SIZE_STEP
        backbones = tuple(backbone._replace(size=min(backbone.size, max_size)) for backbone in recipes.PHOTO_BACKBONES)
    if requested.model:
        name = models.describe(requested.model).name if models.is_known(requested.model) else None
        backbones = tuple(backbone for backbone in backbones if backbone.model == name)
    return [backbone._replace(size=requested.size or backbone.size) for backbone in backbones]


def _are_color_photographs(samples: Samples) -> bool:
    """Enlarged glyphs, flat drawings, noise and thumbnails gain nothing from ImageNet's features."""
    stats = survey(samples)
    if stats.channels != 3 or not stats.symmetric or min(stats.size) < recipes.MIN_SMALL_PHOTO_SIDE:
        return False
    indices = np.random.default_rng(0).permutation(len(samples))[:_INSPECTED_IMAGE_COUNT]
    images = (to_array(decode_image(samples.image(index), recipes.SMALL_SIDE)) for index in indices.tolist())
    return 2 * sum(_is_color_photograph(image.astype(np.float64)) for image in images) > len(indices)


def _is_color_photograph(pixels: np.ndarray) -> bool:
    """Whether the channels differ, and neighboring pixels are correlated but mostly unequal."""
    differences = np.diff(pixels, axis=1)
    if not differences.size or not np.ptp(pixels, axis=2).any():
        return False
    return bool(differences.any(axis=2).mean() > 0.5 and np.square(differences).mean() < pixels.var(axis=(0, 1)).mean())


def _select_for_time(
    requested: Settings, candidates: list[Backbone], min_epochs: float, samples: Samples, held_out_count: int
) -> tuple[Backbone, float]:
    """Returns the most accurate backbone that leaves time for `min_epochs`, and the estimated epoch count."""
    probe = ConvNeXtBlock(_PROBE_CHANNELS, has_conv_mlp=True)
    probe_macs = sum(parameter.numel() for parameter in probe.parameters()) * _PROBE_SIDE**2
    throughput = measure_throughput(probe, (_PROBE_CHANNELS, _PROBE_SIDE, _PROBE_SIDE), requested)
    budget = (requested.time or 0) * throughput * probe_macs * recipes.TRAINING_COST * recipes.BACKBONE_EFFICIENCY
    image_count = len(samples)
    if not is_small(survey(samples).size):
        budget -= (image_count + held_out_count) * recipes.MACS_PER_LOADED_PHOTO

    def estimate_epochs(backbone: Backbone) -> float:
        architecture = models.describe(backbone.model)
        macs = architecture.macs * (backbone.size / architecture.input_shape[1]) ** 2
        tail_macs = 0 if requested.freeze == "body" else macs * backbone.tail_fraction
        # Evaluation and the head's initialization each pass their images through the tail once.
        fixed_macs = held_out_count * macs + image_count * tail_macs
        epoch_macs = tail_macs * recipes.TRAINING_COST + (macs - tail_macs) / recipes.EPOCHS_PER_VIEW
        return (budget - fixed_macs) / (image_count * epoch_macs)

    backbone = next((item for item in reversed(candidates) if estimate_epochs(item) >= min_epochs), candidates[0])
    return backbone, min(estimate_epochs(backbone), requested.epochs or math.inf)
