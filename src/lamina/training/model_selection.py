"""Selects and builds the network, with its preprocessing and its device."""

import math
import time
from dataclasses import replace
from typing import Any

import lamina.cuda as cuda
import lamina.nn as nn
from lamina import models
from lamina.capture.graph_module import check_trainable
from lamina.capture.head import resize_head
from lamina.core import autocast, devices, no_grad, randn, zeros
from lamina.data import Preprocessing, Samples, survey
from lamina.data.image_ops import Size
from lamina.data.intensity import parse_window
from lamina.distributed.launcher import get_process_group
from lamina.errors import ModelError, SettingsError, ShapeError
from lamina.models.base import get_end_layer
from lamina.models.compact import Compact
from lamina.tasks.base import Task
from lamina.training import recipes
from lamina.training.layer_roles import list_weighted_layers
from lamina.training.settings import COMPACT, USER_MODULE, Settings

type InputShape = tuple[int, int, int]


def is_small(size: Size) -> bool:
    return math.prod(size) <= recipes.SMALL_SIDE**2


def resolve_model(requested: Settings, samples: Samples) -> Settings:
    """Resolves `model` and `pretrained`."""
    has_photos = not is_small(survey(samples).size)
    is_requested = bool(requested.pretrained or requested.weights)
    default_model = recipes.PHOTO_MODEL if (has_photos or is_requested) and not requested.width else COMPACT
    model = requested.model or default_model
    if requested.width and model != COMPACT:
        raise SettingsError(f"width applies only to the compact model, not to model={model!r}. Remove one of the two.")
    if requested.weights and (requested.pretrained is False or model == USER_MODULE):
        raise SettingsError("weights applies only to fine-tuning a model by name. Remove it, or name its model.")
    if is_requested and model == COMPACT:
        raise SettingsError(f"The compact model has no pretrained weights. Choose one such as {recipes.PHOTO_MODEL}.")
    has_weights = model not in (COMPACT, USER_MODULE) and bool(models.describe(model).tags)
    pretrained = is_requested or (has_weights and (has_photos or "." in model))
    return requested.with_defaults(Settings(model=model, pretrained=pretrained))


def resolve_preprocessing(settings: Settings, samples: Samples, module: nn.Module | None) -> Preprocessing:
    stats, model = survey(samples), str(settings.model)
    fields: dict[str, Any] = {"size": _resolve_input_size(settings, stats.size), "fit": settings.fit}
    fields["window"] = parse_window(settings.window)
    if module is not None:
        stem = next(iter(list_weighted_layers(module)), None)
        if isinstance(stem, nn.Conv2d) and {stem.in_channels, stats.channels} == {1, 3}:
            fields["channels"] = stem.in_channels
    elif settings.pretrained and stats.channels == 1:
        fields["channels"] = models.describe(model).input_shape[0]
    from_imagenet = settings.pretrained and (module is not None or models.describe(model).tags)
    if from_imagenet and fields.get("channels", stats.channels) == 3 and not stats.deep:
        weights = models.pretrained_weights(model if module is None else recipes.PHOTO_MODEL)
        fields |= {"mean": weights.mean, "std": weights.std}
    if settings.views and is_small(stats.size):
        fields["interpolation"] = "bicubic"  # bilinear enlargement blurs what little detail there is
    return Preprocessing.for_samples(samples, **fields).with_overrides(invert=settings.invert is not False)


def inherit_preprocessing(settings: Settings, inherited: Preprocessing) -> Preprocessing:
    """Returns a parent model's preprocessing, changed only by the settings that the user requested."""
    size = (settings.size, settings.size) if settings.size else inherited.size
    changes: dict[str, Any] = {"size": size, "fit": settings.fit or inherited.fit}
    window = parse_window(settings.window)
    return replace(inherited, **changes).with_overrides(invert=settings.invert is not False, window=window)


def _resolve_input_size(settings: Settings, native_size: Size) -> Size:
    min_size, default_size = 1, recipes.SMALL_SIDE if settings.model == COMPACT else recipes.PHOTO_SIZE
    if settings.model not in (COMPACT, USER_MODULE):
        architecture = models.describe(str(settings.model))
        min_size, default_size = architecture.least_size, architecture.input_shape[1]
    if settings.size:
        if settings.size < min_size:
            raise SettingsError(f"{settings.model} needs a size of at least {min_size}, not {settings.size}. Raise it.")
        return settings.size, settings.size
    if is_small(native_size) and (not settings.pretrained or settings.model == USER_MODULE):
        scale = max(1, min_size / min(native_size))
        return round(native_size[0] * scale), round(native_size[1] * scale)
    if settings.model == USER_MODULE and max(native_size) <= default_size:
        return native_size
    rounded_size = math.ceil(min(native_size) / recipes.SIZE_STEP) * recipes.SIZE_STEP
    side = max(min_size, min(default_size, max(rounded_size, recipes.MIN_PHOTO_SIZE)))
    return side, side


def resolve_width(
    requested: Settings, image_count: int, shape: InputShape, output_count: int
) -> tuple[Settings, float]:
    """Resolves the compact network's `width`. Also returns the epoch count that suits it or fits the time."""
    tiers = recipes.GRAY_TIERS if shape[0] == 1 else recipes.COLOR_TIERS
    tier = next(tier for tier in tiers if image_count * shape[1] * shape[2] <= tier.max_pixel_count)
    if not requested.time or requested.epochs:
        return requested.with_defaults(Settings(width=tier.width)), tier.epochs
    throughput = measure_throughput(Compact(shape, output_count, tier.width), shape, requested)
    epochs = requested.time * throughput / image_count
    widths = (*recipes.TIMED_WIDTHS, requested.width or 1)
    epochs_by_width = {width: epochs * (tier.width / width) ** 2 for width in widths}
    candidates = [width for width in recipes.TIMED_WIDTHS if epochs_by_width[width] >= recipes.TIMED_EPOCHS]
    width = requested.width or max(candidates, default=min(recipes.TIMED_WIDTHS))
    return replace(requested, width=width), epochs_by_width[width]


def measure_throughput(network: nn.Module, shape: InputShape, settings: Settings) -> float:
    """Returns the training throughput in images per second, summed over the ranks so that all decide alike."""
    device = get_rank_device(settings.device)
    network.to(device)
    images, durations = randn(128, *shape).to(device), []
    for _ in range(4):
        start = time.perf_counter()
        network.zero_grad()
        with autocast(enabled=settings.precision == "bf16"):
            total = network(images).sum()
        total.backward()
        total.item()
        durations.append(time.perf_counter() - start)
    return get_process_group().all_reduce_scalars(len(images) / min(durations))[0]


def build_network(settings: Settings, shape: InputShape, output_count: int) -> nn.Module:
    network: models.Network
    if settings.weights:
        network = models.create(str(settings.model), in_channels=shape[0], pretrained=settings.weights)
        # A state dict has no class names by which to keep some rows.
        if len(get_end_layer(network, "head")[1].weight) != output_count:
            resize_head(network, shape, [None] * output_count)
        return network
    if settings.width:
        network = Compact(shape, output_count, settings.width)
    else:
        name, pretrained = str(settings.model), bool(settings.pretrained)
        try:
            network = models.create(name, num_classes=output_count, in_channels=shape[0], pretrained=pretrained)
        except ModelError as error:
            raise ModelError(f"{error}\nTo train from scratch, with no download, add --no-pretrained.") from error
    if settings.width or settings.pretrained:
        # A randomly initialized head would backpropagate noise into the other layers in the first steps.
        for parameter in get_end_layer(network, "head")[1].parameters():
            nn.init.zeros_(parameter)
    return network


def check_user_module(module: nn.Module, shape: InputShape, task: Task) -> None:
    """Raises before training if the module does not fit the data or could not be saved."""
    check_trainable(module)
    module.eval()
    try:
        with no_grad():
            outputs = module(zeros(2, *shape))
    except ShapeError as error:
        raise ShapeError(
            f"{error}\nThe module received images of shape {shape}. Change the module, or choose another size."
        ) from error
    task.check_training_module(module, shape, outputs)


def get_rank_device(name: str | None) -> devices.device:
    """For "cuda" without an index, the ranks of one machine are assigned to its GPUs round-robin."""
    if name != "cuda":
        return devices.device(name)
    return devices.device("cuda", get_process_group().local_rank % max(1, cuda.device_count()))
