"""Residual networks (He et al., 2015 and 2016)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import lamina.nn as nn
from lamina.core import Tensor
from lamina.errors import SettingsError, UnsupportedError
from lamina.models.base import LayerPaths, Network, get_variant, initialize_for_relu

STAGE_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class _Stages(Network):
    layer1: nn.Sequential
    layer2: nn.Sequential
    layer3: nn.Sequential
    _lamina_paths = LayerPaths("conv1", "fc", ("layer1", "layer2", "layer3"))

    def _lamina_add_stages(self, block: Callable[[int, int, int], Any], width: int, depths: Sequence[int]) -> int:
        """Adds layer1, layer2, ...: each halves the map and doubles the channels. Returns the final channel count."""
        channels = width
        for stage, depth in enumerate(depths):
            blocks = nn.Sequential()
            for index in range(depth):
                layer = block(channels, width << stage, 2 if stage and not index else 1)
                channels = (width << stage) * layer.expansion
                blocks.append(layer)
            self.add_module(f"layer{stage + 1}", blocks)
        return channels

    def _lamina_add_head(self, channels: int, num_classes: int) -> None:
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(channels, num_classes)
        initialize_for_relu(self)


def zero_residual_branches(network: nn.Module) -> None:
    """Zeroes each block's last BatchNorm scale, so that the block starts as its shortcut (Goyal et al., 2017)."""
    for block in network.modules():
        if isinstance(block, nn.BasicBlock | nn.Bottleneck):
            nn.init.zeros_(block.get_parameter("bn3.weight" if isinstance(block, nn.Bottleneck) else "bn2.weight"))


def dilate_stages(network: nn.Module, flags: Sequence[bool]) -> None:
    """Replaces the stride of each of layer2, layer3 and layer4 whose flag is set by dilation. No weight changes."""
    if len(flags) != 3:
        raise SettingsError(f"replace_stride_with_dilation needs 3 booleans, for layer2 to layer4, not {flags!r}.")
    dilation = 1
    for stage, is_dilated in enumerate(flags, 2):
        blocks: list[Any] = list(network.get_submodule(f"layer{stage}").children())
        for index, block in enumerate(blocks):
            if dilation > 1:
                block.conv2.dilation = block.conv2.padding = (dilation, dilation)
            if is_dilated and not index:
                if not isinstance(block, nn.Bottleneck):
                    raise UnsupportedError("replace_stride_with_dilation needs a ResNet of depth 50 or more.")
                block.conv2.stride = blocks[0].downsample[0].stride = (1, 1)
                dilation *= 2


def _compute_stage_depths(depth: int, layers_per_block: int) -> list[int]:
    blocks, left_over = divmod(depth - 2, 3 * layers_per_block)
    if left_over or blocks < 1:
        raise SettingsError(f"This network has {3 * layers_per_block}n + 2 layers, so its depth cannot be {depth}.")
    return [blocks] * 3


class ResNet(_Stages):
    """The network for photos, as in torchvision. `depth` is 18, 34, 50, 101 or 152.

    From depth 50 on, `groups` and `width_per_group` make it a ResNeXt (Xie et al., 2016).
    """

    layer4: nn.Sequential
    _lamina_paths = LayerPaths("conv1", "fc", ("relu", "layer1", "layer2", "layer3", "layer4"))

    def __init__(
        self, in_channels: int = 3, num_classes: int = 1000, depth: int = 18, groups: int = 1, width_per_group: int = 64
    ) -> None:
        if depth < 50 and (groups, width_per_group) != (1, 64):
            raise SettingsError(
                f"groups and width_per_group need bottleneck blocks, which depth={depth} does not have."
            )
        self.conv1 = nn.Conv2d(in_channels, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        depths = get_variant(STAGE_DEPTHS, depth, "depth")
        bottleneck = partial(nn.Bottleneck, groups=groups, base_width=width_per_group)
        channels = self._lamina_add_stages(nn.BasicBlock if depth < 50 else bottleneck, 64, depths)
        self._lamina_add_head(channels, num_classes)

    def logits(self, images: Tensor) -> Any:
        x = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


class SmallResNet(_Stages):
    """The network for 32x32 images, of 6n + 2 layers. `shortcut="none"` removes the shortcuts."""

    def __init__(self, in_channels: int = 3, num_classes: int = 10, depth: int = 20, shortcut: str = "pad") -> None:
        self.conv1 = nn.Conv2d(in_channels, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.relu = nn.ReLU(inplace=True)
        channels = self._lamina_add_stages(
            partial(nn.BasicBlock, shortcut=shortcut), 16, _compute_stage_depths(depth, 2)
        )
        self._lamina_add_head(channels, num_classes)

    def logits(self, images: Tensor) -> Any:
        x = self.relu(self.bn1(self.conv1(images)))
        x = self.layer3(self.layer2(self.layer1(x)))
        return self.fc(self.avgpool(x).flatten(1))


class PreActResNet(_Stages):
    """`SmallResNet` with pre-activation blocks: 6n + 2 layers, or 9n + 2 with `bottleneck`."""

    def __init__(self, in_channels: int = 3, num_classes: int = 10, depth: int = 20, bottleneck: bool = False) -> None:
        self.conv1 = nn.Conv2d(in_channels, 16, 3, padding=1, bias=False)
        block, layers = (nn.PreActBottleneck, 3) if bottleneck else (nn.PreActBlock, 2)
        channels = self._lamina_add_stages(block, 16, _compute_stage_depths(depth, layers))
        self.bn = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self._lamina_add_head(channels, num_classes)

    def logits(self, images: Tensor) -> Any:
        x = self.layer3(self.layer2(self.layer1(self.conv1(images))))
        return self.fc(self.avgpool(self.relu(self.bn(x))).flatten(1))
