"""The tuned hyperparameters behind `train`'s defaults. `defaults.py` selects those that apply to a run."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lamina.data import Samples, survey
from lamina.training.settings import Settings


@dataclass(frozen=True)
class Recipe:
    """How one kind of network is trained."""

    defaults: Settings
    peak_lrs: dict[str, float]
    """The peak learning rate for each optimizer."""
    min_step_count: int
    """Small data sets get more epochs, up to `MAX_EPOCHS`, to reach this many steps."""
    head_lr_scale: float = 1.0
    """The ratio of the head's learning rate to that of the other layers."""
    warmup: float = 0.1
    """The fraction of the run in which the learning rate rises. It then decays linearly to zero."""
    keeps_statistics: bool = False
    """Whether trainable BatchNorm layers, too, normalize by their pretrained statistics."""
    shift: float = 0.05
    """For small inputs, the maximum random translation as a fraction of the side."""
    long_shift: float = 0.05
    long_defaults: Settings = field(default_factory=Settings)
    """Stronger augmentation against overfitting, for runs of at least `LONG_RUN_EPOCHS` epochs."""


FINE_TUNING = Recipe(
    Settings(optimizer="adamw", epochs=5, batch_size=32, weight_decay=0.01, label_smoothing=0.1),
    peak_lrs={"muon": 3e-4, "adamw": 4e-4, "sgd": 5e-3},
    min_step_count=120,
    head_lr_scale=10,
    warmup=0.2,
)
# At the rates above, ConvNeXt's pretrained features degrade. The head keeps its rate.
FINE_TUNING_WITH_LAYER_NORM = replace(
    FINE_TUNING, peak_lrs={name: lr / 4 for name, lr in FINE_TUNING.peak_lrs.items()}, head_lr_scale=40
)
# For a tail on cached activations, whose head starts from the ridge solution.
TAIL_TUNING = Recipe(
    Settings(optimizer="adamw", batch_size=32, weight_decay=0.01, label_smoothing=0.1),
    peak_lrs={"muon": 1.5e-3, "adamw": 2e-3, "sgd": 0.02},
    min_step_count=30,
    warmup=0.2,
)
# With few images, and with enlarged small photos, the rates above destroy more of the features than they improve.
FEW_IMAGES_TAIL_TUNING = replace(TAIL_TUNING, peak_lrs={name: lr / 2 for name, lr in TAIL_TUNING.peak_lrs.items()})
# Batch statistics of enlarged images differ so much from the pretrained ones that they invalidate the ridge head.
SMALL_PHOTO_TAIL_TUNING = replace(
    TAIL_TUNING, peak_lrs={"muon": 2e-4, "adamw": 2e-4, "sgd": 2e-3}, keeps_statistics=True
)
TAIL_TUNING_WITH_LAYER_NORM = replace(
    TAIL_TUNING, peak_lrs={name: lr / 8 for name, lr in TAIL_TUNING.peak_lrs.items()}, head_lr_scale=4
)
WITH_BATCH_NORM = Recipe(
    Settings(optimizer="muon", epochs=10, batch_size=128, weight_decay=0.05, label_smoothing=0.1),
    peak_lrs={"muon": 6e-3, "adamw": 3e-3, "sgd": 0.1},
    min_step_count=200,
    long_shift=0.085,
    long_defaults=Settings(cutout=0.3),
)
WITHOUT_BATCH_NORM = Recipe(
    Settings(optimizer="muon", epochs=8, batch_size=128, weight_decay=0.02, label_smoothing=0.05),
    peak_lrs={"muon": 1e-2, "adamw": 5e-3, "sgd": 0.05},
    min_step_count=1000,
)
# Past this many parameters, Muon's matrix products can cost as much as the network.
LARGE_PARAMETER_COUNT = 5_000_000
LARGE_WITH_BATCH_NORM = Recipe(
    Settings(optimizer="adamw", epochs=10, batch_size=64, weight_decay=0.05, label_smoothing=0.1),
    peak_lrs={"muon": 2e-3, "adamw": 1e-3, "sgd": 0.05},
    min_step_count=500,
    warmup=0.2,
)
LARGE_WITHOUT_BATCH_NORM = replace(LARGE_WITH_BATCH_NORM, peak_lrs={"muon": 5e-4, "adamw": 2e-4, "sgd": 0.01})
# For the BatchNorm biases of the compact network, which decide how sparse its activations are.
BIAS_LR_SCALE = 4
# SGD adds its decay to the gradient, so it needs far less.
SGD_WEIGHT_DECAY = 5e-4

MAX_EPOCHS = 40
LONG_RUN_EPOCHS, LONG_RUN_STEPS = 12, 2000
# The batch size is halved, down to MIN_BATCH_SIZE, until an epoch has MIN_STEPS_PER_EPOCH steps.
MIN_BATCH_SIZE, MIN_STEPS_PER_EPOCH = 16, 8

# Images up to this side are small. Unless they are color photographs, they train a compact network from scratch.
SMALL_SIDE, MIN_SMALL_PHOTO_SIDE = 64, 28
# For photos that train end to end.
PHOTO_MODEL = "resnet18"
PHOTO_SIZE, MIN_PHOTO_SIZE = 224, 128
PHOTO_AUGMENTATION = Settings(crop=0.5)
# Progressive resizing. SIZE_STEP is a ResNet's total stride, so that its feature maps have integer sizes.
START_SIZE_FRACTION, SIZE_STEP, FULL_SIZE_PROGRESS = 0.58, 32, 0.85
# The first layers of a pretrained network detect edges and textures, which transfer, and cost the most to train.
FROZEN_LAYERS = {"resnet": "conv1,bn1,layer1", "vgg": "features.0,features.2,features.5,features.7"}


class Backbone(NamedTuple):
    """A pretrained network whose `freeze` layers run once, and whose tail has `tail_fraction` of its cost."""

    model: str
    freeze: str
    tail_fraction: float
    size: int
    is_default: bool = False


def _list_first_layers(stem: str, container: str, count: int) -> str:
    return ",".join([stem, *(f"{container}.{index}" for index in range(count))])


_MOBILENET = "mobilenetv3_large_100", _list_first_layers("conv_stem,bn1", "blocks", 5), 0.30
_EFFICIENTNET = "tf_efficientnetv2_b0", _list_first_layers("conv_stem,bn1", "blocks", 5), 0.27
_SHALLOW_EFFICIENTNET = "tf_efficientnetv2_b0", _list_first_layers(_EFFICIENTNET[1], "blocks.5", 4), 0.14
_CONVNEXT = "convnext_tiny", _list_first_layers("stem", "stages", 3), 0.17
_DEEP_CONVNEXT = "convnext_tiny", _list_first_layers("stem", "stages", 2), 0.66
# By class name, for a run that continues from a model file. Its early layers are as fragile as in the first run.
CONTINUED_FROZEN_LAYERS = {"MobileNetV3": _MOBILENET[1], "EfficientNet": _EFFICIENTNET[1], "ConvNeXt": _CONVNEXT[1]}
# From the cheapest to the most accurate. A time limit selects the last that it allows.
PHOTO_BACKBONES = (
    Backbone(*_MOBILENET, 128),
    Backbone(*_MOBILENET, 160),
    Backbone(*_MOBILENET, 224, is_default=True),
    Backbone(*_EFFICIENTNET, 224),
    Backbone(*_CONVNEXT, 160),
    Backbone(*_CONVNEXT, 224),
    Backbone(*_DEEP_CONVNEXT, 224),
)
SMALL_PHOTO_BACKBONES = (
    Backbone(*_MOBILENET, 96),
    Backbone(*_SHALLOW_EFFICIENTNET, 96),
    Backbone(*_SHALLOW_EFFICIENTNET, 128),
    Backbone(*_SHALLOW_EFFICIENTNET, 160, is_default=True),
    Backbone(*_SHALLOW_EFFICIENTNET, 192),
    Backbone(*_EFFICIENTNET, 192),
    Backbone(*_CONVNEXT, 160),
    Backbone(*_DEEP_CONVNEXT, 160),
)
# Pretrained features expect objects of ImageNet's scale, so photos gain from being enlarged up to this factor.
MAX_ENLARGEMENT = 1.4
EPOCHS_PER_VIEW, MAX_VIEWS = 2, 16
TAIL_IMAGE_BUDGET, MIN_TAIL_EPOCHS, MAX_TAIL_EPOCHS = 20_000, 2, 5
FEW_IMAGES, FEW_IMAGES_EPOCHS = 500, 3
MANY_CLASSES, MANY_CLASSES_FACTOR = 25, 1.4
# The cost of a training step in forward passes, and the share of a time limit that runs at the measured speed.
TRAINING_COST, BACKBONE_EFFICIENCY = 3, 0.8
# Checking, decoding and resizing an image take as long as this many multiply-accumulates.
MACS_PER_LOADED_PHOTO = 2e8


def get_tail_epochs(samples: Samples) -> int:
    """The default number of epochs on cached activations.

    With few images, the ridge head has most of the attainable accuracy. Many classes are usually fine-grained, and
    need the features to move further. Small photos gain more from a larger input than from epochs.
    """
    if len(samples) < FEW_IMAGES:
        return FEW_IMAGES_EPOCHS
    epochs = min(max(round(TAIL_IMAGE_BUDGET / len(samples)), MIN_TAIL_EPOCHS), MAX_TAIL_EPOCHS)
    if math.prod(survey(samples).size) <= SMALL_SIDE**2:
        epochs = math.ceil(epochs / 2)
    return round(epochs * (MANY_CLASSES_FACTOR if len(samples.classes) >= MANY_CLASSES else 1))


class Tier(NamedTuple):
    """The compact network for a training set of up to `max_pixel_count` pixels."""

    max_pixel_count: float
    width: int
    epochs: int


GRAY_TIERS = (Tier(12e6, 16, 3), Tier(math.inf, 32, 5))
COLOR_TIERS = (Tier(16e6, 32, 12), Tier(math.inf, 48, 10))
# Under a time budget: the widest compact network that leaves time for this many epochs.
TIMED_WIDTHS, TIMED_EPOCHS = (16, 32, 48, 64, 96, 128), 16
