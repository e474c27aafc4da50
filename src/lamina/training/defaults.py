"""Resolves the settings that the user left open, from statistics of the training images."""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import lamina.nn as nn
from lamina import models
from lamina.core import manual_seed
from lamina.data import Augmentation, Preprocessing, Samples, survey
from lamina.data.flip_safety import find_flip_safe_classes
from lamina.data.image_ops import Size
from lamina.errors import SettingsError
from lamina.tasks.base import Task
from lamina.training import model_selection, recipes, segmentation
from lamina.training.activation_cache import split_network
from lamina.training.backbones import resolve_backbone
from lamina.training.data_setup import infer_task
from lamina.training.layer_roles import unfreeze_layers
from lamina.training.parent import Parent, build_from_parent, inherit_output_scale, match_head_to_task
from lamina.training.recipes import Recipe
from lamina.training.settings import COMPACT, USER_MODULE, Settings

_FIXED_DEFAULTS = Settings(seed=0, precision="fp32", device="cpu", balance=False)


@dataclass(frozen=True)
class ResolvedConfig:
    """The resolution of a `Settings` request. A field is optional only where None disables a feature."""

    task: Task
    network: nn.Module
    trunk: nn.Module | None
    """The frozen layers whose outputs are cached."""
    tail: nn.Module
    """What a step computes: the layers after `trunk`, or without one `network`."""
    preprocessing: Preprocessing
    augmentation: Augmentation
    parent: Parent | None
    warmup: float
    settings: Settings
    """The request that resolves to this configuration again, for settings.json."""
    # The remaining fields mean what those of `Settings` do.
    model: str | None
    pretrained: bool
    weights: str | None
    width: int | None
    epochs: int | None
    time: float | None
    patience: int | None
    seed: int
    batch_size: int
    optimizer: str
    lr: float
    head_lr: float
    weight_decay: float
    label_smoothing: float
    freeze: str
    balance: bool
    device: str
    precision: str
    start_size: int | None
    views: int
    keeps_statistics: bool = False
    """See `Recipe`."""


def resolve_config(
    requested: Settings,
    samples: Samples,
    module: nn.Module | None = None,
    parent: Parent | None = None,
    preprocessing: Preprocessing | None = None,
    held_out_count: int = 0,
) -> ResolvedConfig:
    """Resolves every setting, and builds the network on its device. `preprocessing` is that of a resumed run.

    `held_out_count` is the number of validation and test images, whose evaluation counts against a time limit.
    """
    task, settings = infer_task(samples), requested.with_defaults(_FIXED_DEFAULTS)
    if samples.task == "segmentation":
        return _resolve_segmentation(settings, task, samples, module, parent, preprocessing)
    if settings.downscale:
        raise SettingsError(f"downscale={settings.downscale} applies only to segmentation. Use size instead.")
    if parent and parent.preprocessing and parent.task.name == task.name:
        # The `fit` of another task's model, such as a classifier's center crop, could change the targets.
        settings = settings.with_defaults(Settings(fit=parent.preprocessing.fit))
    settings = settings.with_defaults(Settings(**task.default_settings))
    if parent:
        _check_parent_has_image_outputs(parent, settings, task)
        task, settings = inherit_output_scale(task, parent), _resolve_parent_settings(settings)
    else:
        settings = model_selection.resolve_model(resolve_backbone(settings, samples, held_out_count), samples)
    if settings.views and requested.views is None and _is_augmentation_disabled(settings):
        settings = replace(settings, views=1)  # further views would be copies of the first
    settings = settings.with_defaults(Settings(views=0))
    if not preprocessing and parent and parent.preprocessing:
        preprocessing = model_selection.inherit_preprocessing(settings, parent.preprocessing)
    preprocessing = preprocessing or model_selection.resolve_preprocessing(settings, samples, module)
    shape, output_count = (preprocessing.channels, *preprocessing.size), len(task.output_names)
    suggested_epochs = None
    if settings.model == COMPACT and not parent:
        settings, suggested_epochs = model_selection.resolve_width(settings, len(samples), shape, output_count)
    manual_seed(settings.seed or 0)
    if parent:
        network = build_from_parent(parent, settings, preprocessing).to("cpu")
        match_head_to_task(network, parent, preprocessing, task)
    else:
        network = model_selection.build_network(settings, shape, output_count) if module is None else module.to("cpu")
    is_built_by_name = module is None and not (parent and network is parent.module)
    if not is_built_by_name:
        model_selection.check_user_module(network, shape, task)
    if not is_built_by_name and module is None:
        # As a setting, the layers that the model file marks as frozen are shown and can be overridden.
        settings = settings.with_defaults(Settings(freeze=_get_continued_freeze(network, unfreeze_layers(network))))
    network.to(model_selection.get_rank_device(settings.device))
    recipe = _select_recipe(network, settings, samples)
    if settings.views and not settings.time:
        suggested_epochs = recipes.get_tail_epochs(samples)
    settings, is_long = _resolve_length(settings, recipe, len(samples), suggested_epochs)
    settings = _resolve_optimizer(settings, recipe)
    settings = _resolve_shortcuts(settings, preprocessing, is_built_by_name)
    trunk, tail = _split_for_cache(network, settings) if settings.views else (None, network)
    if settings.views:
        view_defaults = _get_view_augmentation(settings.views, survey(samples).size)
        settings = requested.with_defaults(view_defaults).with_defaults(settings)  # these override the task's defaults
    settings, unflipped_labels = _resolve_flip(settings, samples)
    settings = _resolve_augmentation(settings, recipe, preprocessing, is_long)
    settings = settings.with_defaults(Settings(fit=preprocessing.fit))
    augmentation = Augmentation(flip=True, unflipped_labels=unflipped_labels)
    augmentation = replace(augmentation, **_select_fields(settings.to_dict(), Augmentation))
    values = _select_fields(vars(settings), ResolvedConfig)
    del values["task"]  # the setting is only its name
    values["keeps_statistics"] = recipe.keeps_statistics
    return ResolvedConfig(
        task, network, trunk, tail, preprocessing, augmentation, parent, recipe.warmup, settings, **values
    )


def _resolve_segmentation(
    settings: Settings,
    task: Task,
    samples: Samples,
    module: nn.Module | None,
    parent: Parent | None,
    preprocessing: Preprocessing | None,
) -> ResolvedConfig:
    settings = _resolve_parent_settings(settings) if parent else segmentation.resolve_model(settings, samples)
    preprocessing = preprocessing or segmentation.resolve_preprocessing(settings, samples, module, parent)
    shape = (preprocessing.channels, *preprocessing.size)
    manual_seed(settings.seed or 0)
    network = build_from_parent(parent, settings, preprocessing) if parent else module
    if is_new := network is None:
        network = segmentation.build_network(settings, shape, len(task.output_names))
    assert network is not None
    if parent:
        match_head_to_task(network.to("cpu"), parent, preprocessing, task)
    if not is_new:
        model_selection.check_user_module(network.to("cpu"), shape, task)
    network.to(model_selection.get_rank_device(settings.device))
    settings = segmentation.resolve_recipe(settings, samples, preprocessing, network, is_new=is_new)
    settings = settings.with_defaults(Settings(**_select_fields(asdict(Augmentation()), Settings)))
    augmentation = Augmentation(**_select_fields(settings.to_dict(), Augmentation))
    values = _select_fields(vars(settings), ResolvedConfig)
    values |= {"task": task, "network": network, "trunk": None, "tail": network, "preprocessing": preprocessing}
    return ResolvedConfig(
        augmentation=augmentation, parent=parent, warmup=segmentation.WARMUP, settings=settings, **values
    )


def _select_fields(values: dict[str, Any], record_type: Any) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(record_type) if field.name in values}


def _check_parent_has_image_outputs(parent: Parent, settings: Settings, task: Task) -> None:
    """A user's module is exempt, since its head may have been replaced."""
    if parent.task.name == "segmentation" and settings.model != USER_MODULE:
        raise SettingsError(
            f"{settings.weights or settings.model} is a segmentation model, so {task.name} data cannot continue its "
            "training. Give a model of another task, or data with masks."
        )


def _resolve_parent_settings(requested: Settings) -> Settings:
    """Rejects settings that contradict the parent model, and selects fine-tuning unless it is a module."""
    if requested.width:
        raise SettingsError("width cannot change in a run that continues from a trained model. Leave it out.")
    if requested.model == USER_MODULE and requested.weights:
        raise SettingsError("weights applies to a model name, not to a module or Classifier. Leave it out.")
    if requested.model != USER_MODULE and requested.pretrained is False:
        raise SettingsError(
            "pretrained=False contradicts continuing from a trained model. Leave it out, or name an architecture "
            "with --model, without --weights, to train from scratch."
        )
    return requested.with_defaults(Settings(pretrained=requested.model != USER_MODULE))


def _get_continued_freeze(network: nn.Module, marked: str) -> str:
    """Returns the layers that the model file has `marked` as frozen, or else the trunk of a backbone's family."""
    trunk = recipes.CONTINUED_FROZEN_LAYERS.get(type(network).__name__, "none")
    has_trunk = set(trunk.split(",")) <= dict(network.named_modules()).keys()
    return trunk if marked == "none" and has_trunk else marked


def _split_for_cache(network: nn.Module, settings: Settings) -> tuple[nn.Module, nn.Module]:
    """Returns the trunk and the tail. Raises if `settings` rule out the cache that `views` requests."""
    if conflicts := [name for name in ("mixup", "start_size") if getattr(settings, name)]:
        raise SettingsError(
            f"views={settings.views} fixes each image's pixels in advance, which {conflicts[0]} would change. "
            "Leave out one of the two."
        )
    parts = split_network(network, str(settings.freeze)) if settings.model != USER_MODULE else None
    if parts is None:
        raise SettingsError(
            f"views={settings.views} needs a ResNet, MobileNet, EfficientNet or ConvNeXt, given by name, whose first "
            f"layers are frozen, but got model={settings.model!r} and freeze={settings.freeze!r}. Leave out views, "
            "or change those."
        )
    return parts


def _is_augmentation_disabled(settings: Settings) -> bool:
    values, neutral = vars(settings), _select_fields(asdict(Augmentation()), Settings)
    is_neutral = all(values[name] in (None, value) for name, value in neutral.items())
    return is_neutral and None not in (settings.crop, settings.flip, settings.shift)


def _get_view_augmentation(view_count: int, native_size: Size) -> Settings:
    """A single view is not augmented, since every epoch would see the same distortion. Small images are not cropped."""
    if view_count == 1:
        return Settings(crop=1, shift=0, flip=False)
    return Settings(crop=1, shift=0) if model_selection.is_small(native_size) else Settings()


def _select_recipe(network: nn.Module, settings: Settings, samples: Samples) -> Recipe:
    if settings.pretrained:
        # By name, since the layers of a loaded model keep only the names of their classes.
        has_layer_norm = any(type(layer).__name__.startswith("LayerNorm") for layer in network.modules())
        if settings.views and has_layer_norm:
            return recipes.TAIL_TUNING_WITH_LAYER_NORM
        if settings.views and model_selection.is_small(survey(samples).size):
            return recipes.SMALL_PHOTO_TAIL_TUNING
        if settings.views:
            return recipes.FEW_IMAGES_TAIL_TUNING if len(samples) < recipes.FEW_IMAGES else recipes.TAIL_TUNING
        return recipes.FINE_TUNING_WITH_LAYER_NORM if has_layer_norm else recipes.FINE_TUNING
    has_batch_norm = any(isinstance(layer, nn.BatchNorm) for layer in network.modules())
    if sum(parameter.numel() for parameter in network.parameters()) > recipes.LARGE_PARAMETER_COUNT:
        return recipes.LARGE_WITH_BATCH_NORM if has_batch_norm else recipes.LARGE_WITHOUT_BATCH_NORM
    return recipes.WITH_BATCH_NORM if has_batch_norm else recipes.WITHOUT_BATCH_NORM


def _resolve_length(
    requested: Settings, recipe: Recipe, image_count: int, suggested_epochs: float | None
) -> tuple[Settings, bool]:
    """Resolves `batch_size` and, without a time limit, `epochs`. Also returns whether the run counts as long."""
    batch_size = requested.batch_size or recipe.defaults.batch_size or recipes.MIN_BATCH_SIZE
    if not requested.batch_size:
        while batch_size > recipes.MIN_BATCH_SIZE and image_count < batch_size * recipes.MIN_STEPS_PER_EPOCH:
            batch_size //= 2
    steps_per_epoch = max(1, round(image_count / batch_size))
    if not requested.time and not requested.epochs:
        min_epochs = min(math.ceil(recipe.min_step_count / steps_per_epoch), recipes.MAX_EPOCHS)
        requested = replace(requested, epochs=int(max(suggested_epochs or recipe.defaults.epochs or 1, min_epochs)))
    epochs = requested.epochs or suggested_epochs or math.inf
    is_long = epochs >= recipes.LONG_RUN_EPOCHS and epochs * steps_per_epoch >= recipes.LONG_RUN_STEPS
    return replace(requested, batch_size=batch_size), is_long


def _resolve_optimizer(requested: Settings, recipe: Recipe) -> Settings:
    optimizer = requested.optimizer or str(recipe.defaults.optimizer)
    lr = requested.lr or recipe.peak_lrs[optimizer]
    decay = recipes.SGD_WEIGHT_DECAY if optimizer == "sgd" else recipe.defaults.weight_decay
    head_lr = float(f"{lr * recipe.head_lr_scale:.12g}")
    return requested.with_defaults(replace(recipe.defaults, epochs=None, lr=lr, head_lr=head_lr, weight_decay=decay))


def _resolve_shortcuts(requested: Settings, preprocessing: Preprocessing, is_built_by_name: bool) -> Settings:
    """Resolves `freeze` and `start_size`, which save compute. A user's module gets a default for neither."""
    side, freeze, start, min_size = min(preprocessing.size), "none", None, 1
    is_on_cpu = str(requested.device).startswith("cpu")  # on a device, each input size costs a compilation
    if is_built_by_name and requested.model != COMPACT:
        architecture = models.describe(str(requested.model))
        min_size = architecture.least_size
        if requested.pretrained and architecture.tags and preprocessing.channels == 3:
            freeze = recipes.FROZEN_LAYERS.get(architecture.name.rstrip("0123456789"), freeze)
        if side > recipes.MIN_PHOTO_SIZE and not requested.patience and not requested.views and is_on_cpu:
            step_count = round(side * recipes.START_SIZE_FRACTION / recipes.SIZE_STEP)
            start = max(recipes.MIN_PHOTO_SIZE, step_count * recipes.SIZE_STEP)
    elif is_built_by_name:
        min_size = side
    if requested.start_size and not min_size <= requested.start_size <= side:
        raise SettingsError(
            f"start_size={requested.start_size} is out of range: for {requested.model} it must be from {min_size} to "
            f"the final size, {side}."
        )
    return requested.with_defaults(Settings(freeze=freeze, start_size=start))


def _resolve_flip(settings: Settings, samples: Samples) -> tuple[Settings, tuple[int, ...]]:
    """Sets `flip` if one value suits every class. Otherwise leaves it None, and returns the labels not to flip."""
    if settings.flip is not None or not survey(samples).symmetric:
        return settings.with_defaults(Settings(flip=False)), ()
    is_safe = find_flip_safe_classes(samples).tolist()
    if len(set(is_safe)) == 1:
        return replace(settings, flip=is_safe[0]), ()
    return settings, tuple(label for label, is_flipped in enumerate(is_safe) if not is_flipped)


def _resolve_augmentation(requested: Settings, recipe: Recipe, preprocessing: Preprocessing, is_long: bool) -> Settings:
    recipe_defaults = recipes.PHOTO_AUGMENTATION
    if model_selection.is_small(preprocessing.size):
        shift = round(min(preprocessing.size) * (recipe.long_shift if is_long else recipe.shift))
        recipe_defaults = replace(recipe.long_defaults if is_long else Settings(), shift=shift)
    defaults = _select_fields(asdict(Augmentation()), Settings) | {"flip": None}
    return requested.with_defaults(recipe_defaults).with_defaults(Settings(**defaults))
