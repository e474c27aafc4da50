"""ConvNeXt (Liu et al., 2022), with timm's smaller variants and its child names."""

from collections import OrderedDict
from typing import Any

import lamina.nn as nn
from lamina.core import Tensor, full
from lamina.models.base import LayerPaths, Network, get_variant, get_weighted_layers

# The first stage's channels, each stage's block count, and whether the MLP weights are stored as convolutions.
VARIANTS = {
    "atto": (40, (2, 2, 6, 2), True),
    "femto": (48, (2, 2, 6, 2), True),
    "pico": (64, (2, 2, 6, 2), True),
    "nano": (80, (2, 2, 8, 2), True),
    "tiny": (96, (3, 3, 9, 3), False),
    "small": (96, (3, 3, 27, 3), False),
}
_INITIAL_LAYER_SCALE = 1e-6


def _make_sequential(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class ConvNeXtBlock(nn.Module):
    """A 7x7 depthwise convolution, LayerNorm and an MLP on each pixel, scaled by `gamma`, with a shortcut."""

    def __init__(self, channels: int, has_conv_mlp: bool) -> None:
        def make_dense(in_channels: int, out_channels: int) -> nn.Module:
            return nn.Conv2d(in_channels, out_channels, 1) if has_conv_mlp else nn.Linear(in_channels, out_channels)

        self.has_conv_mlp = has_conv_mlp
        self.gamma = nn.Parameter(full((channels,), _INITIAL_LAYER_SCALE))
        self.conv_dw = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm2d(channels) if has_conv_mlp else nn.LayerNorm(channels, 1e-6)
        fc1, fc2 = make_dense(channels, 4 * channels), make_dense(4 * channels, channels)
        self.mlp = _make_sequential(fc1=fc1, act=nn.GELU(), fc2=fc2)
        self.drop_path = nn.StochasticDepth(0.0)

    def forward(self, input: Tensor) -> Any:
        x = self.conv_dw(input)
        if self.has_conv_mlp:
            x = self.mlp(self.norm(x))
        else:
            x = self.mlp(self.norm(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return self.drop_path(x * self.gamma.reshape(1, -1, 1, 1)) + input


class ConvNeXt(Network):
    """`variant` is "atto", "femto", "pico", "nano", "tiny" or "small".

    As in timm, `stem` and `head` are containers here, and the last layer is `head.fc`.
    """

    least_size = 32
    _lamina_paths = LayerPaths("stem.0", "head.fc", tuple(f"stages.{index}" for index in range(4)))

    def __init__(self, in_channels: int = 3, num_classes: int = 1000, variant: str = "tiny") -> None:
        channels, block_counts, has_conv_mlp = get_variant(VARIANTS, variant)
        self.stem = nn.Sequential(nn.Conv2d(in_channels, channels, 4, stride=4), nn.LayerNorm2d(channels))
        self.stages = nn.Sequential()
        for index, block_count in enumerate(block_counts):
            downsample: nn.Module = nn.Identity()
            if index:
                downsample = nn.Sequential(nn.LayerNorm2d(channels), nn.Conv2d(channels, 2 * channels, 2, stride=2))
                channels *= 2
            blocks = nn.Sequential(*[ConvNeXtBlock(channels, has_conv_mlp) for _ in range(block_count)])
            self.stages.append(_make_sequential(downsample=downsample, blocks=blocks))
        self.head = _make_sequential(
            global_pool=nn.AdaptiveAvgPool2d(1),
            norm=nn.LayerNorm2d(channels),
            flatten=nn.Flatten(),
            drop=nn.Dropout(0.0),
            fc=nn.Linear(channels, num_classes),
        )
        for layer in get_weighted_layers(self):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def logits(self, images: Tensor) -> Any:
        return self.head(self.stages(self.stem(images)))
