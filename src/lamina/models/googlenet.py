"""A stem that shrinks the image early, nine Inception modules and a global pool (Szegedy et al., 2014)."""

from typing import Any

import lamina.nn as nn
from lamina.core import Tensor
from lamina.models.base import LayerPaths, Network, get_weighted_layers


class GoogLeNet(Network):
    """GoogLeNet as torchvision has it: with BatchNorm, and 3x3 kernels for the paper's 5x5. No auxiliary heads."""

    least_size = 15
    _lamina_paths = LayerPaths("conv1", "fc", ("conv1", "conv3", "inception3b", "inception4e", "inception5b"))

    def __init__(self, in_channels: int = 3, num_classes: int = 1000) -> None:
        self.conv1 = nn.ConvBlock(in_channels, 64, 7, stride=2, eps=1e-3)
        self.maxpool1 = nn.MaxPool2d(3, stride=2, ceil_mode=True)
        self.conv2 = nn.ConvBlock(64, 64, 1, eps=1e-3)
        self.conv3 = nn.ConvBlock(64, 192, 3, eps=1e-3)
        self.maxpool2 = nn.MaxPool2d(3, stride=2, ceil_mode=True)
        self.inception3a = nn.Inception(192, 64, 96, 128, 16, 32, 32, wide_kernel=3)
        self.inception3b = nn.Inception(256, 128, 128, 192, 32, 96, 64, wide_kernel=3)
        self.maxpool3 = nn.MaxPool2d(3, stride=2, ceil_mode=True)
        self.inception4a = nn.Inception(480, 192, 96, 208, 16, 48, 64, wide_kernel=3)
        self.inception4b = nn.Inception(512, 160, 112, 224, 24, 64, 64, wide_kernel=3)
        self.inception4c = nn.Inception(512, 128, 128, 256, 24, 64, 64, wide_kernel=3)
        self.inception4d = nn.Inception(512, 112, 144, 288, 32, 64, 64, wide_kernel=3)
        self.inception4e = nn.Inception(528, 256, 160, 320, 32, 128, 128, wide_kernel=3)
        self.maxpool4 = nn.MaxPool2d(2, ceil_mode=True)
        self.inception5a = nn.Inception(832, 256, 160, 320, 32, 128, 128, wide_kernel=3)
        self.inception5b = nn.Inception(832, 384, 192, 384, 48, 128, 128, wide_kernel=3)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.dropout = nn.Dropout(0.2)
        self.fc = nn.Linear(1024, num_classes)
        # torchvision truncates at 200 standard deviations, which has no effect.
        for layer in get_weighted_layers(self):
            nn.init.normal_(layer.weight, std=0.01)

    def logits(self, images: Tensor) -> Any:
        x = self.maxpool1(self.conv1(images))
        x = self.maxpool2(self.conv3(self.conv2(x)))
        x = self.maxpool3(self.inception3b(self.inception3a(x)))
        for module in self.inception4a, self.inception4b, self.inception4c, self.inception4d, self.inception4e:
            x = module(x)
        x = self.inception5b(self.inception5a(self.maxpool4(x)))
        return self.fc(self.dropout(self.avgpool(x).flatten(1)))
