"""The defaults of a segmentation run: the encoder, the tile size, the scale and the recipe."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

import lamina.nn as nn
from lamina import models
from lamina.data import Preprocessing, Samples, survey
from lamina.data.image_ops import Size, resize_image, to_array
from lamina.data.intensity import parse_window
from lamina.data.mask_batches import count_crops
from lamina.data.masks import IGNORE_INDEX, get_encoding
from lamina.data.samples import Array
from lamina.data.tiles import ENCODER_STRIDE
from lamina.errors import SettingsError
from lamina.models.registry import DEFAULT_ENCODER, is_unet
from lamina.tasks.segmentation.evaluation import count_pixels
from lamina.training.layer_roles import is_unet_module, list_weighted_layers
from lamina.training.model_selection import inherit_preprocessing, is_small
from lamina.training.parent import Parent
from lamina.training.recipes import SGD_WEIGHT_DECAY
from lamina.training.settings import COMPACT, USER_MODULE, Settings

_SMALL_IMAGE_ENCODER = "resnet20"  # its first stage has the image's own resolution
_MAX_TILE_SIDE, _TILE_PERCENTILE = 512, 90
# Images are reduced only while their short side keeps this length, and every class of the masks keeps this IoU.
_MIN_REDUCED_SIDE, _MIN_REDUCED_IOU, _MAX_DOWNSCALE = 320, 0.95, 8
_SAMPLE_COUNT, _MAX_SAMPLED_PIXELS = 32, 1 << 27
# A class is on one side if its centroid is in this fraction of at least `_MIN_MASK_COUNT` masks.
_MIN_SAME_SIDE_FRACTION, _MIN_MASK_COUNT, _MIN_CENTROID_OFFSET = 0.9, 6, 0.02

_DEFAULTS = Settings(weight_decay=0.01, label_smoothing=0.0, shift=0, crop=0.6, color=0.2, views=0)
_BATCH_SIZE, _SMALL_BATCH_SIZE, _MIN_STEPS_PER_EPOCH = 8, 4, 8
_STEP_COUNT, _MIN_EPOCHS, _MAX_EPOCHS = 700, 4, 60
_START_SIZE_FRACTION, _MIN_START_SIZE = 0.5, 128
# Peak learning rates by optimizer: of a pretrained encoder, of other trained layers, and of a new U-Net decoder.
_PRETRAINED_LRS = {"muon": 3e-4, "adamw": 3e-4, "sgd": 5e-3}
# By the prefix of the encoder's name: the factor on those rates.
_LR_FACTORS = {"mobilenet": 3, "efficientnet": 3, "tf_efficientnet": 3, "convnext": 0.3}
_SCRATCH_LRS = {"muon": 6e-3, "adamw": 3e-3, "sgd": 0.05}
_DECODER_LRS = {"muon": 1.5e-2, "adamw": 1e-2, "sgd": 0.1}
_TRAINED_STAGE_COUNT = 3
WARMUP = 0.1


def resolve_model(requested: Settings, samples: Samples) -> Settings:
    """Resolves `model` and `pretrained`. The name of a classifier means a U-Net with it as the encoder."""
    if requested.model == COMPACT:
        raise SettingsError("The compact model cannot segment. Use unet, or name an encoder such as resnet20.")
    if requested.weights and (requested.pretrained is False or requested.model == USER_MODULE):
        raise SettingsError("weights applies only to fine-tuning a model by name. Remove it, or name its model.")
    is_requested = bool(requested.pretrained or requested.weights)
    if requested.model == USER_MODULE:
        return replace(requested, pretrained=is_requested)
    has_photos = not is_small(survey(samples).size)
    model = requested.model or (DEFAULT_ENCODER if has_photos or is_requested else _SMALL_IMAGE_ENCODER)
    has_weights = bool(models.describe(get_encoder_name(model)).tags)
    pretrained = is_requested or (has_weights and (has_photos or "." in model))
    return requested.with_defaults(Settings(model=model, pretrained=pretrained))


def get_encoder_name(model: str | None) -> str:
    return DEFAULT_ENCODER if model is None or is_unet(model) else model


def resolve_preprocessing(
    settings: Settings, samples: Samples, module: nn.Module | None, parent: Parent | None
) -> Preprocessing:
    if parent and parent.preprocessing and parent.preprocessing.fit == "tile":
        inherited = inherit_preprocessing(replace(settings, fit=None), parent.preprocessing)
        return replace(inherited, downscale=settings.downscale or inherited.downscale)
    if parent and not module:
        raise SettingsError(
            f"{settings.weights or settings.model} is not a segmentation model, so masks cannot continue its training. "
            "To use its weights in an encoder, save its state_dict, and pass that file as --weights."
        )
    stats, sizes = survey(samples), np.array([mask.size for mask in samples.targets])
    downscale = settings.downscale or _choose_downscale(samples, int(np.median(sizes.min(axis=1))))
    min_side = 1 if module else models.describe(get_encoder_name(settings.model)).least_size
    sides = np.percentile(sizes / downscale, _TILE_PERCENTILE, axis=0).clip(min_side, _MAX_TILE_SIDE)
    size = settings.size or [math.ceil(side / ENCODER_STRIDE) * ENCODER_STRIDE for side in sides]
    fields: dict[str, Any] = {"size": size, "fit": "tile", "downscale": downscale, "channels": stats.channels}
    stem = next(iter(list_weighted_layers(module)), None) if module else None
    if isinstance(stem, nn.Conv2d) and {stem.in_channels, stats.channels} == {1, 3}:
        fields["channels"] = stem.in_channels
    if settings.pretrained and fields["channels"] == 3 and not stats.deep:
        name = DEFAULT_ENCODER if module else get_encoder_name(settings.model)
        if models.describe(name).tags:
            weights = models.pretrained_weights(name)
            fields |= {"mean": weights.mean, "std": weights.std}
    return Preprocessing.for_samples(samples, window=parse_window(settings.window), **fields)


def _read_sample_masks(samples: Samples) -> list[Array]:
    masks = samples.targets[np.random.default_rng(0).permutation(len(samples))[:_SAMPLE_COUNT]]
    areas = np.cumsum([math.prod(mask.size) for mask in masks])
    return [mask.read() for mask in masks[: max(1, np.count_nonzero(areas <= _MAX_SAMPLED_PIXELS))]]


def _choose_downscale(samples: Samples, short_side: int) -> int:
    """The largest factor that loses little of any class: more context fits in a tile, and a step is cheaper."""
    factors = range(min(short_side // _MIN_REDUCED_SIDE, _MAX_DOWNSCALE), 1, -1)
    masks, class_count = _read_sample_masks(samples) if factors else [], len(get_encoding(samples).classes)

    def count_after_reduction(mask: Array, factor: int) -> Array:
        size = len(mask), mask.shape[1]
        reduced = resize_image(mask[..., None], (math.ceil(size[0] / factor), math.ceil(size[1] / factor)), "nearest")
        # The step is coprime to every factor, so the sample is unbiased.
        restored, truth = to_array(resize_image(reduced, size, "nearest")).ravel()[::11], mask.ravel()[::11]
        return count_pixels(np.where(restored == IGNORE_INDEX, truth % IGNORE_INDEX, restored), truth, class_count)

    for factor in factors:
        true, predicted, correct = np.sum([count_after_reduction(mask, factor) for mask in masks], axis=0)
        if (correct >= _MIN_REDUCED_IOU * (true + predicted - correct)).all():
            return factor
    return 1


def _has_left_right_classes(samples: Samples) -> bool:
    """Whether one class keeps to the left and another to the right, as two lungs do. Mirroring would swap them."""
    class_count, offsets = len(get_encoding(samples).classes), []
    for mask in _read_sample_masks(samples):
        small = mask[:: math.ceil(len(mask) / 128), :: math.ceil(mask.shape[1] / 128)]
        positions = np.tile(np.linspace(-0.5, 0.5, small.shape[1]), len(small))
        sums, counts = (np.bincount(small.ravel(), x, IGNORE_INDEX)[:class_count] for x in (positions, None))
        offsets.append(np.where(counts, sums / counts.clip(1), np.nan))
    totals = np.isfinite(offsets).sum(0)
    left, right = ((np.multiply(offsets, sign) > _MIN_CENTROID_OFFSET).sum(0) for sign in (-1, 1))
    return all(
        ((side >= _MIN_SAME_SIDE_FRACTION * totals) & (totals >= _MIN_MASK_COUNT)).any() for side in (left, right)
    )


def build_network(settings: Settings, shape: tuple[int, int, int], class_count: int) -> nn.Module:
    """`settings.weights` are those of the encoder."""
    encoder, pretrained = get_encoder_name(settings.model), settings.weights or bool(settings.pretrained)
    return models.create("unet", encoder=encoder, num_classes=class_count, in_channels=shape[0], pretrained=pretrained)


def resolve_recipe(
    requested: Settings, samples: Samples, preprocessing: Preprocessing, network: nn.Module, *, is_new: bool
) -> Settings:
    """Resolves the length, the optimizer and the augmentation. `is_new` says that `build_network` gave `network`."""
    for name in "fit", "width", "views", "mixup", "invert":
        if value := getattr(requested, name):
            raise SettingsError(f"{name}={value!r} does not apply to segmentation. Leave it out.")
    crop_count = int(count_crops(samples, preprocessing).sum())
    is_small_set = crop_count < _BATCH_SIZE * _MIN_STEPS_PER_EPOCH
    batch_size = requested.batch_size or (_SMALL_BATCH_SIZE if is_small_set else _BATCH_SIZE)
    epochs = min(max(round(_STEP_COUNT / max(1, round(crop_count / batch_size))), _MIN_EPOCHS), _MAX_EPOCHS)
    optimizer, has_decoder = requested.optimizer or "muon", is_unet_module(network)
    lr = (_PRETRAINED_LRS if requested.pretrained else _SCRATCH_LRS)[optimizer]
    if is_new and requested.pretrained:
        encoder = models.describe(get_encoder_name(requested.model)).name
        lr = round(lr * next((factor for name, factor in _LR_FACTORS.items() if encoder.startswith(name)), 1), 12)
    head_lr = _DECODER_LRS[optimizer] if is_new and has_decoder else _SCRATCH_LRS[optimizer]
    defaults = replace(
        _DEFAULTS,
        epochs=None if requested.time else epochs,
        batch_size=batch_size,
        optimizer=optimizer,
        lr=lr,
        head_lr=float(f"{head_lr * (requested.lr or lr) / lr:.12g}"),
        freeze=_select_frozen_layers(network) if is_new and requested.pretrained else "none",
        start_size=_choose_start_size(preprocessing.size) if is_new and not requested.patience else None,
        downscale=preprocessing.downscale,
        flip=requested.flip is None and not _has_left_right_classes(samples),
    )
    if optimizer == "sgd":
        defaults = replace(defaults, weight_decay=SGD_WEIGHT_DECAY)
    if requested.start_size and requested.start_size > min(preprocessing.size):
        raise SettingsError(f"start_size={requested.start_size} exceeds the tile's side, {min(preprocessing.size)}.")
    return requested.with_defaults(defaults)


def _choose_start_size(tile: Size) -> int | None:
    start = max(_MIN_START_SIZE, round(min(tile) * _START_SIZE_FRACTION / ENCODER_STRIDE) * ENCODER_STRIDE)
    return start if start < min(tile) else None


def _select_frozen_layers(network: Any) -> str:
    """The encoder's layers down to stride 4. They hold generic edge filters, and cost the most to train."""
    stem, encoder = network.stem, network.encoder
    if stem.in_channels not in (1, 3) or len(encoder.stage_paths) <= _TRAINED_STAGE_COUNT:
        return "none"
    paths = encoder.layer_paths[: encoder.layer_paths.index(encoder.stage_paths[:-_TRAINED_STAGE_COUNT][-1]) + 1]
    return ",".join(f"encoder.{path}" for path in paths if list(encoder.get_submodule(path).parameters()))
