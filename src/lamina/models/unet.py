"""A U-Net (Ronneberger et al., 2015) with any network of the zoo as its encoder, and a light decoder."""

from collections.abc import Iterator, Sequence
from typing import Any

import lamina.nn as nn
from lamina.core import Tensor, no_grad, zeros
from lamina.core.scheduler import capture_scope
from lamina.errors import SettingsError
from lamina.models.base import LayerPaths, Network
from lamina.nn import functional as F

_PROBE_SIDE = 256
# The decoder's channels at each stride. They halve where the pixels quadruple, so each level costs about the same.
_WIDTHS = {1: 16, 2: 32, 4: 48, 8: 96}
_MAX_WIDTH, _MAX_CLASS_WIDTH = 128, 64


class Encoder(nn.Module):
    """The layers of a classifier up to its last feature map, under their own names. Returns the map of each stage."""

    def __init__(self, network: Network) -> None:
        self.stage_paths = network.get_stage_paths()
        if not self.stage_paths:
            raise SettingsError(f"{type(network).__name__} has no feature maps to decode. Use a convolutional encoder.")
        self.layer_paths: list[str] = []
        for path in _iterate_layer_paths(network, "", self.stage_paths):
            self.layer_paths.append(path)
            name = path.partition(".")[0]
            self.add_module(name, network.get_submodule(name))
            if path == self.stage_paths[-1]:
                break

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        x, maps = images, []
        for path in self.layer_paths:
            x = self.get_submodule(path)(x)
            if path in self.stage_paths:
                maps.append(x)
        return tuple(maps)


def _iterate_layer_paths(module: nn.Module, prefix: str, stage_paths: Sequence[str]) -> Iterator[str]:
    """Every family registers its layers in execution order. A container in which a stage ends is expanded."""
    for name, child in module.named_children():
        if any(path.startswith(f"{prefix}{name}.") for path in stage_paths):
            yield from _iterate_layer_paths(child, f"{prefix}{name}.", stage_paths)
        else:
            yield prefix + name


def _resize_map(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shape[2:] == like.shape[2:] else F.interpolate(x, like.shape[2:], mode="bilinear")


class DecoderBlock(nn.Module):
    """Projects a coarse map and a skip connection to `out_channels`, adds them, and applies one 3x3 convolution.

    The sum equals a 1x1 convolution of their concatenation, but projects the coarse map before it is upsampled.
    """

    def __init__(self, in_channels: int, skip_channels: int, out_channels: int) -> None:
        self.coarse = _make_projection(in_channels, out_channels)
        self.skip = _make_projection(skip_channels, out_channels)
        self.blend = nn.ConvBlock(out_channels, out_channels, 3)

    def forward(self, input: Tensor, skip: Tensor) -> Any:
        return self.blend(F.relu(_resize_map(self.coarse(input), skip) + self.skip(skip)))


def _make_projection(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels))


class UNet(Network):
    """Maps (N, C, H, W) images to (N, `num_classes`, H, W) logits. It shares the layers of `encoder`.

    The logits are computed at the encoder's finest stage and upsampled bilinearly. The skip connections align best if
    H and W are multiples of 32.
    """

    _lamina_paths = LayerPaths("encoder", "classifier")

    def __init__(self, encoder: Network, num_classes: int, in_channels: int = 3) -> None:
        self.encoder, self.least_size = Encoder(encoder), encoder.least_size
        with capture_scope(), no_grad():
            shapes = [x.shape for x in self.encoder.eval()(zeros(1, in_channels, _PROBE_SIDE, _PROBE_SIDE))]
        self.encoder.train()
        self.decoder, channels = nn.ModuleList(), shapes[-1][1]
        for _, skip_channels, side, _ in reversed(shapes[:-1]):
            width = _WIDTHS.get(round(_PROBE_SIDE / side), _MAX_WIDTH)
            while width < min(num_classes, _MAX_CLASS_WIDTH):
                width += 16
            self.decoder.append(DecoderBlock(channels, skip_channels, width))
            channels = width
        self.classifier = nn.Conv2d(channels, num_classes, 1)

    def logits(self, images: Tensor) -> Any:
        *skips, x = self.encoder(images)
        for block, skip in zip(self.decoder, reversed(skips), strict=True):
            x = block(x, skip)
        return _resize_map(self.classifier(x), images)
