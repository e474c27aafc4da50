"""DenseNet (Huang et al., 2016), with the keys that timm and torchvision share."""

from collections import OrderedDict
from typing import Any

import lamina.nn as nn
from lamina.core import Tensor, cat
from lamina.models.base import SequentialNetwork, initialize_for_relu

_LAYER_COUNTS, _GROWTH = (6, 12, 24, 16), 32


def _make_unit(suffix: str, in_channels: int, out_channels: int, kernel_size: int) -> dict[str, nn.Module]:
    return {
        f"norm{suffix}": nn.BatchNorm2d(in_channels),
        f"relu{suffix}": nn.ReLU(inplace=True),
        f"conv{suffix}": nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False),
    }


class DenseBlock(nn.Module):
    """Each layer reads the block's input and the outputs of all earlier layers."""

    def __init__(self, in_channels: int, layer_count: int) -> None:
        for index in range(layer_count):
            bottleneck = _make_unit("1", in_channels + index * _GROWTH, 4 * _GROWTH, 1)
            layers = bottleneck | _make_unit("2", 4 * _GROWTH, _GROWTH, 3)
            self.add_module(f"denselayer{index + 1}", nn.Sequential(OrderedDict(layers)))

    def forward(self, input: Tensor) -> Any:
        features = [input]
        for layer in self.children():
            features.append(layer(cat(features, 1)))
        return cat(features, 1)


class DenseNet(SequentialNetwork):
    """DenseNet-121: four dense blocks, with a transition that halves the channels and the resolution between them."""

    least_size = 29

    def __init__(self, in_channels: int = 3, num_classes: int = 1000) -> None:
        channels = 2 * _GROWTH
        layers = OrderedDict[str, nn.Module](
            conv0=nn.Conv2d(in_channels, channels, 7, stride=2, padding=3, bias=False),
            norm0=nn.BatchNorm2d(channels),
            relu0=nn.ReLU(inplace=True),
            pool0=nn.MaxPool2d(3, stride=2, padding=1),
        )
        for number, layer_count in enumerate(_LAYER_COUNTS, 1):
            layers[f"denseblock{number}"] = DenseBlock(channels, layer_count)
            channels += layer_count * _GROWTH
            if number < len(_LAYER_COUNTS):
                transition = _make_unit("", channels, channels // 2, 1) | {"pool": nn.AvgPool2d(2)}
                layers[f"transition{number}"] = nn.Sequential(OrderedDict(transition))
                channels //= 2
        layers.update(norm5=nn.BatchNorm2d(channels), relu5=nn.ReLU(inplace=True))
        self.features, self.avgpool = nn.Sequential(layers), nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(channels, num_classes)
        initialize_for_relu(self, "fan_in")

    def get_stage_paths(self) -> tuple[str, ...]:
        return tuple(f"features.{name}" for name in ("relu0", "denseblock1", "denseblock2", "denseblock3", "relu5"))
