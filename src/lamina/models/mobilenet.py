"""MobileNetV3 (Howard et al., 2019), MobileNetV4 (Qin et al., 2024) and EfficientNet (Tan and Le, 2019 and 2021)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import lamina.nn as nn
from lamina.core import Tensor
from lamina.models.base import LayerPaths, Network, get_variant, get_weighted_layers
from lamina.models.inverted_residual import (
    Block,
    SqueezeExcite,
    Style,
    Unit,
    make_conv_block,
    make_fused_inverted_residual,
    make_inverted_residual,
    make_universal_inverted_residual,
    round_channels,
)

_RELU, _HARDSWISH, _SILU = (Style(partial(layer, inplace=True)) for layer in (nn.ReLU, nn.Hardswish, nn.SiLU))


class _BlockNetwork(Network):
    """A strided stem, `blocks` in groups, and a head. The children run in the order of their registration."""

    blocks: nn.Sequential
    _lamina_paths = LayerPaths("conv_stem", "classifier")

    def __init__(
        self, stem: dict[str, nn.Module], groups: Sequence[Sequence[Block]], head: dict[str, nn.Module]
    ) -> None:
        layers = stem | {"blocks": nn.Sequential(*[nn.Sequential(*group) for group in groups])} | head
        for name, layer in layers.items():
            self.add_module(name, layer)
        self._lamina_layer_names = tuple(layers)
        for layer in get_weighted_layers(self):
            if isinstance(layer, nn.Conv2d):  # Fan-out within one group, so that depthwise filters are not tiny.
                fan_out = layer.out_channels // layer.groups * math.prod(layer.kernel_size)
                nn.init.normal_(layer.weight, std=math.sqrt(2 / fan_out))
            else:
                nn.init.uniform_(layer.weight, -(layer.out_features**-0.5), layer.out_features**-0.5)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def get_stage_paths(self) -> tuple[str, ...]:
        paths = ["act1", *[f"blocks.{index}" for index in range(len(self.blocks))]]
        is_strided = [
            any(isinstance(layer, nn.Conv2d) and max(layer.stride) > 1 for layer in group.modules())
            for group in self.blocks
        ]
        return tuple(path for path, is_last in zip(paths, [*is_strided, True], strict=True) if is_last)

    def logits(self, images: Tensor) -> Any:
        x = images
        for name in self._lamina_layer_names:
            x = getattr(self, name)(x)
        return x


def _make_stem(style: Style, in_channels: int, out_channels: int) -> dict[str, nn.Module]:
    return style.make_layers(in_channels, Unit("conv_stem", "bn1", out_channels, 3, 2))


def _make_classifier(in_features: int, num_classes: int) -> dict[str, nn.Module]:
    return {"flatten": nn.Flatten(), "dropout": nn.Dropout(0.0), "classifier": nn.Linear(in_features, num_classes)}


# For each group: output channels, kernel size, stride, whether it is gated, style, and each block's hidden channels.
_V3_VARIANTS = {
    "small": (
        1024,
        [
            (16, 3, 2, True, _RELU, [16]),
            (24, 3, 2, False, _RELU, [72, 88]),
            (40, 5, 2, True, _HARDSWISH, [96, 240, 240]),
            (48, 5, 1, True, _HARDSWISH, [120, 144]),
            (96, 5, 2, True, _HARDSWISH, [288, 576, 576]),
        ],
    ),
    "large": (
        1280,
        [
            (16, 3, 1, False, _RELU, [16]),
            (24, 3, 2, False, _RELU, [64, 72]),
            (40, 5, 2, True, _RELU, [72, 120, 120]),
            (80, 3, 2, False, _HARDSWISH, [240, 200, 184, 184]),
            (112, 3, 1, True, _HARDSWISH, [480, 672]),
            (160, 5, 2, True, _HARDSWISH, [672, 960, 960]),
        ],
    ),
}


class MobileNetV3(_BlockNetwork):
    """Inverted residuals with hard activations. `variant` is "small" or "large"."""

    def __init__(self, in_channels: int = 3, num_classes: int = 1000, variant: str = "large") -> None:
        (feature_count, rows), channels, groups = get_variant(_V3_VARIANTS, variant), 16, list[list[Block]]()
        for out_channels, kernel_size, stride, is_gated, style, hidden_sizes in rows:
            groups.append([])
            for hidden in hidden_sizes:
                gate = (
                    SqueezeExcite(hidden, round_channels(hidden / 4), _RELU.activation, nn.Hardsigmoid)
                    if is_gated
                    else None
                )
                groups[-1].append(
                    make_inverted_residual(style, channels, hidden, out_channels, kernel_size, stride, gate)
                )
                channels, stride = out_channels, 1
        groups.append([make_conv_block(_HARDSWISH, channels, 6 * channels)])
        head = {
            "global_pool": nn.AdaptiveAvgPool2d(1),
            "conv_head": nn.Conv2d(6 * channels, feature_count, 1),
            "act2": _HARDSWISH.activation(),
        }
        super().__init__(
            _make_stem(_HARDSWISH, in_channels, 16), groups, head | _make_classifier(feature_count, num_classes)
        )


# The stem's channels, then for each group of universal blocks its output channels and each block's two kernel sizes and
# expansion ratio, as three digits.
_V4_VARIANTS = {
    "small": (32, [(96, "553 032 032 032 032 304"), (128, "336 554 054 053 034 034")]),
    "medium": (
        32,
        [
            (80, "354 332"),
            (160, "356 334 334 354 334 304 002 304"),
            (256, "556 554 354 354 004 304 352 554 004 004 502"),
        ],
    ),
    "large": (
        24,
        [
            (96, "354 334"),
            (192, "354 334 334 334 354 534 534 534 534 534 304"),
            (512, "554 554 554 554 504 534 504 504 534 554 504 504 504"),
        ],
    ),
}


class MobileNetV4(_BlockNetwork):
    """The convolutional MobileNetV4. `variant` is "small", "medium" or "large"."""

    def __init__(self, in_channels: int = 3, num_classes: int = 1000, variant: str = "small") -> None:
        stem_channels, rows = get_variant(_V4_VARIANTS, variant)
        if variant == "small":
            channels = 64
            groups = [
                [make_conv_block(_RELU, 32, hidden, 3, 2), make_conv_block(_RELU, hidden, out_channels)]
                for hidden, out_channels in ((32, 32), (96, channels))
            ]
        else:
            channels = 48
            groups = [[make_fused_inverted_residual(_RELU, stem_channels, 4 * stem_channels, channels, 2)]]
        for out_channels, codes in rows:
            groups.append([])
            for index, code in enumerate(codes.split()):
                start_size, middle_size, ratio = map(int, code)
                sizes, stride = (start_size, middle_size), 1 if index else 2
                groups[-1].append(
                    make_universal_inverted_residual(_RELU, channels, ratio * channels, out_channels, sizes, stride)
                )
                channels = out_channels
        groups.append([make_conv_block(_RELU, channels, 960)])
        head = {"global_pool": nn.AdaptiveAvgPool2d(1), **_RELU.make_layers(960, Unit("conv_head", "norm_head", 1280))}
        super().__init__(
            _make_stem(_RELU, in_channels, stem_channels), groups, head | _make_classifier(1280, num_classes)
        )


# For each group: block count, output channels, expansion ratio, kernel size and stride. Kernel size 0 is a fused block.
_V1_GROUPS = [
    (1, 16, 1, 3, 1),
    (2, 24, 6, 3, 2),
    (2, 40, 6, 5, 2),
    (3, 80, 6, 3, 2),
    (3, 112, 6, 5, 1),
    (4, 192, 6, 5, 2),
    (1, 320, 6, 3, 1),
]
_V2_GROUPS = [
    (1, 16, 1, 0, 1),
    (2, 32, 4, 0, 2),
    (2, 48, 4, 0, 2),
    (3, 96, 4, 3, 2),
    (5, 112, 6, 3, 1),
    (8, 192, 6, 3, 2),
]
# The groups, the style, and the multipliers of width and depth.
_EFFICIENTNET_VARIANTS = {
    "b0": (_V1_GROUPS, _SILU, 1.0, 1.0),
    "b1": (_V1_GROUPS, _SILU, 1.0, 1.1),
    "b2": (_V1_GROUPS, _SILU, 1.1, 1.2),
    "b3": (_V1_GROUPS, _SILU, 1.2, 1.4),
    "v2_b0": (_V2_GROUPS, Style(_SILU.activation, eps=1e-3, pads_like_tensorflow=True), 1.0, 1.0),
}


class EfficientNet(_BlockNetwork):
    """Gated inverted residuals with SiLU. `variant` is "b0" to "b3", or "v2_b0" with TensorFlow's padding."""

    def __init__(self, in_channels: int = 3, num_classes: int = 1000, variant: str = "b0") -> None:
        rows, style, width, depth = get_variant(_EFFICIENTNET_VARIANTS, variant)
        stem_channels, feature_count = round_channels(32 * width), round_channels(1280 * width)
        channels, groups = stem_channels, list[list[Block]]()
        for block_count, base_channels, ratio, kernel_size, stride in rows:
            groups.append([])
            for _ in range(math.ceil(block_count * depth)):
                hidden, out_channels = ratio * channels, round_channels(base_channels * width)
                if kernel_size:
                    gate = SqueezeExcite(hidden, channels // 4, style.activation)
                    block = make_inverted_residual(style, channels, hidden, out_channels, kernel_size, stride, gate)
                elif ratio > 1:
                    block = make_fused_inverted_residual(style, channels, hidden, out_channels, stride)
                else:
                    block = make_conv_block(style, channels, out_channels, 3)
                groups[-1].append(block)
                channels, stride = out_channels, 1
        head = style.make_layers(channels, Unit("conv_head", "bn2", feature_count))
        head |= {"global_pool": nn.AdaptiveAvgPool2d(1), **_make_classifier(feature_count, num_classes)}
        super().__init__(_make_stem(style, in_channels, stem_channels), groups, head)
