"""The eight-layer networks that won ImageNet in 2012 and 2013."""

from itertools import pairwise

import lamina.nn as nn
from lamina.models.base import FitTo, SequentialNetwork, initialize_for_relu


class _EightLayers(SequentialNetwork):
    """Five convolutions, then three dense layers."""

    def __init__(self, first_two: list[nn.Module], widths: tuple[int, int, int, int], num_classes: int) -> None:
        self.features = nn.Sequential(*first_two)
        for inputs, outputs in pairwise(widths):
            self.features.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True)])
        self.features.append(nn.MaxPool2d(3, stride=2))
        self.avgpool = FitTo(6)
        self.classifier = nn.Sequential(
            nn.Dropout(),
            nn.Linear(widths[-1] * 6 * 6, 4096),
            nn.ReLU(inplace=True),
            nn.Dropout(),
            nn.Linear(4096, 4096),
            nn.ReLU(inplace=True),
            nn.Linear(4096, num_classes),
        )


class AlexNet(_EightLayers):
    """Krizhevsky's network in its single-device form of 2014, as in torchvision."""

    least_size = 63

    def __init__(self, in_channels: int = 3, num_classes: int = 1000) -> None:
        first_two = [
            nn.Conv2d(in_channels, 64, 11, stride=4, padding=2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, stride=2),
            nn.Conv2d(64, 192, 5, padding=2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, stride=2),
        ]
        super().__init__(first_two, (192, 384, 256, 256), num_classes)


class ZFNet(_EightLayers):
    """AlexNet with a smaller first kernel and stride, which keep more detail (Zeiler and Fergus, 2013)."""

    least_size = 53

    def __init__(self, in_channels: int = 3, num_classes: int = 1000) -> None:
        first_two = []
        for conv in nn.Conv2d(in_channels, 96, 7, stride=2, padding=1), nn.Conv2d(96, 256, 5, stride=2):
            first_two += [
                conv,
                nn.ReLU(inplace=True),
                nn.MaxPool2d(3, stride=2, padding=1),
                nn.LocalResponseNorm(5, k=2.0),
            ]
        super().__init__(first_two, (256, 384, 384, 256), num_classes)
        initialize_for_relu(self, "fan_in")
