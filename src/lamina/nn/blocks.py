"""The building blocks of the classic networks. Attribute names are torchvision's, so its weights load.

ReLUs and residual sums are in place, as in torchvision: a hook that keeps a BatchNorm's output sees them applied.
"""

from functools import partial
from typing import ClassVar

from lamina.core import Tensor, cat, tensor
from lamina.errors import SettingsError, ShapeError
from lamina.nn import functional as F
from lamina.nn.containers import Sequential
from lamina.nn.layers.activations import ReLU
from lamina.nn.layers.base import layer_dataclass, validate_counts
from lamina.nn.layers.convolution import Conv2d
from lamina.nn.layers.normalization import BatchNorm2d
from lamina.nn.layers.pooling import MaxPool2d
from lamina.nn.module import Module
from lamina.nn.parameter import Parameter


def _make_conv(in_channels: int, out_channels: int, size: int, stride: int = 1, groups: int = 1) -> Conv2d:
    """A convolution without a bias, which the adjacent BatchNorm makes redundant."""
    return Conv2d(in_channels, out_channels, size, stride, padding=size // 2, groups=groups, bias=False)


class Residual(Module):
    """`block(x) + x`. With `learn_scale`, `block(x) + scale * x`, where the scalar `scale` starts at one."""

    scale: Parameter | None

    def __init__(self, block: Module, learn_scale: bool = False) -> None:
        self.block = block
        self.register_parameter("scale", Parameter(tensor(1.0)) if learn_scale else None)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.block(input)
        if output.shape != input.shape:
            raise ShapeError(
                f"Residual needs a block that keeps the shape, but {tuple(input.shape)} became {tuple(output.shape)}. "
                'Keep the number of channels, and use padding="same" with a stride of 1.'
            )
        return output + (input if self.scale is None else self.scale * input)


@layer_dataclass
class _PaddedShortcut(Module):
    """A parameter-free shortcut: subsamples by `stride`, and adds zero channels."""

    added_channels: int
    stride: int

    def forward(self, input: Tensor) -> Tensor:
        pad_begin = self.added_channels // 2
        return F.pad(F.avg_pool2d(input, 1, self.stride), (0, 0, 0, 0, pad_begin, self.added_channels - pad_begin))


class _ResidualBlock(Module):
    """The base of blocks whose output has `expansion * channels` channels."""

    expansion: ClassVar[int] = 1
    downsample: Module | None = None


def _apply_shortcut(block: _ResidualBlock, input: Tensor, activated: Tensor | None = None) -> Tensor:
    """The shortcut's output. A pre-activation block projects its `activated` input."""
    if block.downsample is None:
        return input
    projected: Tensor = block.downsample(input if activated is None else activated)
    return projected


def _apply_preactivation(block: PreActBlock | PreActBottleneck, input: Tensor) -> Tensor:
    normalized = block.bn1(input)
    # If `bn1` was replaced by Identity, the in-place ReLU would change the shortcut's input.
    activated: Tensor = block.relu(normalized.clone() if normalized is input else normalized)
    return activated


class BasicBlock(_ResidualBlock):
    """Two 3x3 conv-BatchNorm layers, a shortcut around them, then ReLU (He et al., 2015).

    Where the shape changes, `shortcut="projection"` learns a 1x1 convolution and `"pad"` adds channels of zeros.
    `"none"` omits the shortcut, which gives the paper's plain baseline.
    """

    def __init__(self, in_channels: int, channels: int, stride: int = 1, shortcut: str = "projection") -> None:
        if shortcut not in ("projection", "pad", "none"):
            raise SettingsError(f"shortcut must be 'projection', 'pad' or 'none', not {shortcut!r}.")
        if shortcut == "pad" and channels < in_channels:
            raise SettingsError(f"Padding cannot turn {in_channels} channels into {channels}. Use a projection.")
        self.shortcut = shortcut
        self.conv1, self.bn1 = _make_conv(in_channels, channels, 3, stride), BatchNorm2d(channels)
        self.relu = ReLU(inplace=True)
        self.conv2, self.bn2 = _make_conv(channels, channels, 3), BatchNorm2d(channels)
        changes_shape = stride != 1 or in_channels != channels * self.expansion
        if changes_shape and shortcut == "projection":
            self.downsample = Sequential(_make_conv(in_channels, channels, 1, stride), BatchNorm2d(channels))
        elif changes_shape and shortcut == "pad":
            self.downsample = _PaddedShortcut(channels - in_channels, stride)

    def forward(self, input: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(input)))
        x = self.bn2(self.conv2(x))
        if self.shortcut != "none":
            x += _apply_shortcut(self, input)
        output: Tensor = self.relu(x)
        return output


class Bottleneck(_ResidualBlock):
    """A 3x3 convolution between two 1x1 convolutions, with a shortcut. It has `4 * channels` output channels.

    The 3x3 convolution has `groups` groups of `channels * base_width / 64` channels each, as in ResNeXt.
    """

    expansion = 4

    def __init__(self, in_channels: int, channels: int, stride: int = 1, groups: int = 1, base_width: int = 64) -> None:
        width, out_channels = channels * base_width // 64 * groups, channels * self.expansion
        self.conv1, self.bn1 = _make_conv(in_channels, width, 1), BatchNorm2d(width)
        self.conv2, self.bn2 = _make_conv(width, width, 3, stride, groups), BatchNorm2d(width)
        self.conv3, self.bn3 = _make_conv(width, out_channels, 1), BatchNorm2d(out_channels)
        self.relu = ReLU(inplace=True)
        if stride != 1 or in_channels != out_channels:
            self.downsample = Sequential(_make_conv(in_channels, out_channels, 1, stride), BatchNorm2d(out_channels))

    def forward(self, input: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(input)))
        x = self.relu(self.bn2(self.conv2(x)))
        x = self.bn3(self.conv3(x))
        x += _apply_shortcut(self, input)
        output: Tensor = self.relu(x)
        return output


class PreActBlock(_ResidualBlock):
    """A `BasicBlock` with BatchNorm and ReLU before each convolution, so it can be the identity (He et al., 2016)."""

    def __init__(self, in_channels: int, channels: int, stride: int = 1) -> None:
        self.bn1, self.conv1 = BatchNorm2d(in_channels), _make_conv(in_channels, channels, 3, stride)
        self.bn2, self.conv2 = BatchNorm2d(channels), _make_conv(channels, channels, 3)
        self.relu = ReLU(inplace=True)
        if stride != 1 or in_channels != channels * self.expansion:
            self.downsample = _make_conv(in_channels, channels, 1, stride)

    def forward(self, input: Tensor) -> Tensor:
        activated = _apply_preactivation(self, input)
        x: Tensor = self.conv2(self.relu(self.bn2(self.conv1(activated))))
        x += _apply_shortcut(self, input, activated)
        return x


class PreActBottleneck(_ResidualBlock):
    """A `Bottleneck` with BatchNorm and ReLU before each convolution. It has `4 * channels` output channels."""

    expansion = 4

    def __init__(self, in_channels: int, channels: int, stride: int = 1) -> None:
        out_channels = channels * self.expansion
        self.bn1, self.conv1 = BatchNorm2d(in_channels), _make_conv(in_channels, channels, 1)
        self.bn2, self.conv2 = BatchNorm2d(channels), _make_conv(channels, channels, 3, stride)
        self.bn3, self.conv3 = BatchNorm2d(channels), _make_conv(channels, out_channels, 1)
        self.relu = ReLU(inplace=True)
        if stride != 1 or in_channels != out_channels:
            self.downsample = _make_conv(in_channels, out_channels, 1, stride)

    def forward(self, input: Tensor) -> Tensor:
        activated = _apply_preactivation(self, input)
        hidden = self.conv2(self.relu(self.bn2(self.conv1(activated))))
        x: Tensor = self.conv3(self.relu(self.bn3(hidden)))
        x += _apply_shortcut(self, input, activated)
        return x


class ConvBlock(Sequential):
    """A convolution that keeps the size (for odd kernels and a stride of 1), BatchNorm, and ReLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, eps: float = 1e-5):
        self.conv = _make_conv(in_channels, out_channels, kernel_size, stride)
        self.bn = BatchNorm2d(out_channels, eps)
        self.relu = ReLU(inplace=True)


class Inception(Module):
    """Four parallel branches, concatenated along the channels (Szegedy et al., 2014).

    They are a 1x1 convolution; a 3x3 and a "5x5" convolution, each after a 1x1 one that reduces the channels; and a
    max pool before a 1x1 convolution. The paper's `wide_kernel` is 5; GoogLeNet uses 3, as in torchvision.
    """

    def __init__(
        self,
        in_channels: int,
        out_1x1: int,
        reduce_3x3: int,
        out_3x3: int,
        reduce_5x5: int,
        out_5x5: int,
        out_pool: int,
        wide_kernel: int = 5,
    ) -> None:
        conv = partial(ConvBlock, eps=1e-3)
        self.branch1 = conv(in_channels, out_1x1, 1)
        self.branch2 = Sequential(conv(in_channels, reduce_3x3, 1), conv(reduce_3x3, out_3x3, 3))
        self.branch3 = Sequential(conv(in_channels, reduce_5x5, 1), conv(reduce_5x5, out_5x5, wide_kernel))
        self.branch4 = Sequential(MaxPool2d(3, stride=1, padding=1), conv(in_channels, out_pool, 1))

    def forward(self, input: Tensor) -> Tensor:
        return cat([self.branch1(input), self.branch2(input), self.branch3(input), self.branch4(input)], 1)


class VGGStage(Sequential):
    """`depth` 3x3 convolutions, each with ReLU, then a 2x2 max pool (Simonyan and Zisserman, 2014)."""

    def __init__(
        self, in_channels: int, out_channels: int, depth: int = 2, batch_norm: bool = False, bias: bool = True
    ) -> None:
        validate_counts(self, depth=depth)
        for index in range(depth):
            self.append(Conv2d(out_channels if index else in_channels, out_channels, 3, padding=1, bias=bias))
            if batch_norm:
                self.append(BatchNorm2d(out_channels))
            self.append(ReLU(inplace=True))
        self.append(MaxPool2d(2))
