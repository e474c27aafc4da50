"""Stages of 3x3 convolutions, each of which halves the map (Simonyan and Zisserman, 2014)."""

from collections.abc import Sequence

import lamina.nn as nn
from lamina.models.base import (
    FitTo,
    SequentialNetwork,
    StateArrays,
    get_variant,
    get_weighted_layers,
    initialize_for_relu,
)

STAGE_DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
# timm stores VGG's dense layers under other names, and the first two as convolutions.
_TIMM_LAYERS = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}


def _make_features(in_channels: int, widths: Sequence[int], depths: Sequence[int], **options: bool) -> nn.Sequential:
    """The stages' layers in one flat sequence, which is how published weights number them."""
    features = nn.Sequential()
    for inputs, outputs, depth in zip((in_channels, *widths[:-1]), widths, depths, strict=True):
        features.extend(nn.VGGStage(inputs, outputs, depth, **options))
    return features


class VGG(SequentialNetwork):
    """Five stages and three dense layers. `depth` counts the layers with weights: 11, 13, 16 or 19."""

    least_size = 32

    def __init__(self, in_channels: int = 3, num_classes: int = 1000, depth: int = 16, batch_norm: bool = False):
        depths = get_variant(STAGE_DEPTHS, depth, "depth")
        self.features = _make_features(in_channels, (64, 128, 256, 512, 512), depths, batch_norm=batch_norm)
        self.avgpool = FitTo(7)
        self.classifier = nn.Sequential()
        for inputs in 512 * 7 * 7, 4096:
            self.classifier.extend([nn.Linear(inputs, 4096), nn.ReLU(inplace=True), nn.Dropout()])
        self.classifier.append(nn.Linear(4096, num_classes))
        for layer in get_weighted_layers(self):
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
            else:
                nn.init.normal_(layer.weight, std=0.01)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def _lamina_convert_state(self, state: StateArrays) -> StateArrays:
        for source, target in _TIMM_LAYERS.items():
            if f"{source}.weight" in state and f"{source}.bias" in state:
                weight = state.pop(f"{source}.weight")
                state[f"{target}.weight"] = weight.reshape(len(weight), -1)
                state[f"{target}.bias"] = state.pop(f"{source}.bias")
        return state


class SmallVGG(SequentialNetwork):
    """Three stages with BatchNorm, a global pool and one dense layer, for small images."""

    least_size = 8

    def __init__(self, in_channels: int = 3, num_classes: int = 10) -> None:
        self.features = _make_features(in_channels, (64, 128, 256), (2, 2, 2), batch_norm=True, bias=False)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(256, num_classes)
        initialize_for_relu(self)
