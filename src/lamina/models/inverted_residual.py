"""The blocks that MobileNet and EfficientNet are made of. Child names are timm's, so that its weights load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import lamina.nn as nn
from lamina.core import Tensor

type MakeLayer = Callable[[], nn.Module]


def round_channels(count: float) -> int:
    """The nearest multiple of 8, or the next one if that would lose more than a tenth."""
    rounded = max(8, int(count + 4) // 8 * 8)
    return rounded + 8 * (rounded < 0.9 * count)


class Unit(NamedTuple):
    """A convolution, a BatchNorm and an optional activation, by the names that they have in their block."""

    conv_name: str
    norm_name: str
    out_channels: int
    kernel_size: int = 1
    stride: int = 1
    is_depthwise: bool = False
    is_activated: bool = True


@dataclass(frozen=True)
class Style:
    """The choices that all units of a block share."""

    activation: MakeLayer
    eps: float = 1e-5
    pads_like_tensorflow: bool = False

    def make_layers(self, in_channels: int, unit: Unit) -> dict[str, nn.Module]:
        padding = "same" if self.pads_like_tensorflow and unit.stride > 1 else unit.kernel_size // 2
        groups = in_channels if unit.is_depthwise else 1
        conv = nn.Conv2d(in_channels, unit.out_channels, unit.kernel_size, unit.stride, padding, 1, groups, bias=False)
        layers = {unit.conv_name: conv, unit.norm_name: nn.BatchNorm2d(unit.out_channels, self.eps)}
        if unit.is_activated:
            layers["act" + unit.norm_name.removeprefix("bn").removeprefix("norm")] = self.activation()
        return layers


class SqueezeExcite(nn.SqueezeExcitation):
    """`nn.SqueezeExcitation` with timm's keys."""

    _lamina_layer_names = "conv_reduce", "conv_expand"


class Block(nn.Module):
    """Runs its children in order. With `has_shortcut`, it adds the input to their output."""

    def __init__(self, layers: dict[str, nn.Module], has_shortcut: bool) -> None:
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.has_shortcut = has_shortcut
        if has_shortcut:
            self.drop_path = nn.StochasticDepth(0.0)

    def forward(self, input: Tensor) -> Any:
        x = input
        for layer in self.children():
            x = layer(x)
        return x + input if self.has_shortcut else x


def make_conv_block(style: Style, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> Block:
    """One unit with no shortcut."""
    return Block(style.make_layers(in_channels, Unit("conv", "bn1", out_channels, kernel_size, stride)), False)


def make_inverted_residual(
    style: Style,
    in_channels: int,
    hidden_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: int,
    gate: nn.Module | None,
) -> Block:
    """Expand, depthwise, `gate`, project (Sandler et al., 2018). With no added channels, there is no expansion."""
    is_expanded = hidden_channels != in_channels
    layers = style.make_layers(in_channels, Unit("conv_pw", "bn1", hidden_channels)) if is_expanded else {}
    depthwise = Unit("conv_dw", f"bn{1 + is_expanded}", hidden_channels, kernel_size, stride, is_depthwise=True)
    project = Unit("conv_pwl" if is_expanded else "conv_pw", f"bn{2 + is_expanded}", out_channels, is_activated=False)
    layers |= style.make_layers(hidden_channels, depthwise) | ({"se": gate} if gate else {})
    return Block(layers | style.make_layers(hidden_channels, project), stride == 1 and in_channels == out_channels)


def make_fused_inverted_residual(
    style: Style, in_channels: int, hidden_channels: int, out_channels: int, stride: int
) -> Block:
    """One dense 3x3 convolution does the work of the expansion and the depthwise convolution."""
    layers = style.make_layers(in_channels, Unit("conv_exp", "bn1", hidden_channels, 3, stride))
    layers |= style.make_layers(hidden_channels, Unit("conv_pwl", "bn2", out_channels, is_activated=False))
    return Block(layers, stride == 1 and in_channels == out_channels)


def make_universal_inverted_residual(
    style: Style, in_channels: int, hidden_channels: int, out_channels: int, kernel_sizes: tuple[int, int], stride: int
) -> Block:
    """Optional depthwise convolutions before and after the expansion (Qin et al., 2024). Size 0 omits one."""
    start_size, middle_size = kernel_sizes
    units = {
        "dw_start": (in_channels, Unit("conv", "bn", in_channels, start_size, 1, True, is_activated=False)),
        "pw_exp": (in_channels, Unit("conv", "bn", hidden_channels)),
        "dw_mid": (hidden_channels, Unit("conv", "bn", hidden_channels, middle_size, stride, True)),
        "pw_proj": (hidden_channels, Unit("conv", "bn", out_channels, is_activated=False)),
    }
    layers: dict[str, nn.Module] = {
        name: Block(style.make_layers(channels, unit), False)
        for name, (channels, unit) in units.items()
        if unit.kernel_size
    }
    return Block(layers, stride == 1 and in_channels == out_channels)
