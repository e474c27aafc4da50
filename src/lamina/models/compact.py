"""The default network for small images."""

from typing import Any

import lamina.nn as nn
from lamina.core import Tensor
from lamina.models.base import LayerPaths, Network, find_stage_paths


class Compact(Network):
    """Pairs of 3x3 conv-BatchNorm-ReLU layers between max pools, for images of one size.

    Only the cheap first layer sees the image at full size. The last layer reads the whole final map, which learns
    in fewer steps than its average does.
    """

    _lamina_paths = LayerPaths("features", "fc")

    def __init__(self, shape: tuple[int, int, int], num_classes: int, width: int) -> None:
        channels, rows, columns = shape
        self.features = nn.Sequential(nn.ConvBlock(channels, width, 3))
        channels, stages = width, 0
        while stages < 2 or min(rows, columns) >= 4:
            if min(rows, columns) >= 4:
                self.features.append(nn.MaxPool2d(2))
                rows, columns = rows // 2, columns // 2
            if stages < 2 or min(rows, columns) >= 4:
                wider = min(2 * channels, 4 * width)
                self.features.extend([nn.ConvBlock(channels, wider, 3), nn.ConvBlock(wider, wider, 3)])
                channels, stages = wider, stages + 1
        self.fc = nn.Linear(channels * rows * columns, num_classes)

    def get_stage_paths(self) -> tuple[str, ...]:
        return find_stage_paths(self.features)

    def logits(self, images: Tensor) -> Any:
        return self.fc(self.features(images).flatten(1))
