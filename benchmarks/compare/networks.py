"""The networks that are benchmarked. Each is written once, for either library."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple


@functools.cache
def _define_containers(library):
    nn = library.nn

    class Residual(nn.Module):
        def __init__(self, body, shortcut):
            super().__init__()
            self.body, self.shortcut, self.relu = body, shortcut, nn.ReLU(inplace=True)

        def forward(self, x):
            return self.relu(self.body(x) + self.shortcut(x))

    class PaddedShortcut(nn.Module):
        def skip_pixels(self, x):
            return x[:, :, ::2, ::2]

        def forward(self, x):
            return nn.functional.pad(self.skip_pixels(x), (0, 0, 0, 0, x.shape[1] // 2, x.shape[1] // 2))

    class Branches(nn.ModuleList):
        def forward(self, x):
            return library.cat([branch(x) for branch in self], 1)

    return Residual, PaddedShortcut, Branches


def _make_unit(nn, inputs, outputs, kernel=3, stride=1, groups=1, relu=True):
    layers = [
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]
    return nn.Sequential(*layers, *[nn.ReLU(inplace=True)] * relu)


def _make_head(nn, channels, classes=10):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


def build_lenet(library):
    nn = library.nn
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.Sigmoid(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.Sigmoid(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.Sigmoid(), nn.Flatten()),
        *(nn.Linear(120, 84), nn.Sigmoid(), nn.Linear(84, 10)),
    )


def _build_stages(library, widths):
    nn = library.nn
    stages = [(_make_unit(nn, a, b), _make_unit(nn, b, b), nn.MaxPool2d(2)) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*stages), *_make_head(nn, widths[-1]))


def _build_resnet(library, depths, width, bottleneck=False):
    nn, (residual, padded_shortcut, _), small = library.nn, _define_containers(library), len(depths) == 3
    layers, channels = (
        [_make_unit(nn, 3, width)] if small else [_make_unit(nn, 3, width, 7, 2), nn.MaxPool2d(3, 2, 1)],
        width,
    )
    for stage, depth in enumerate(depths):
        for index in range(depth):
            inner, stride = width << stage, 2 if stage and not index else 1
            outputs = inner * (4 if bottleneck else 1)
            if bottleneck:
                body = _make_unit(nn, channels, inner, 1), _make_unit(nn, inner, inner, 3, stride)
            else:
                body = (_make_unit(nn, channels, inner, 3, stride),)
            last = _make_unit(nn, inner, outputs, 1 if bottleneck else 3, relu=False)
            if channels == outputs:
                shortcut = nn.Identity()
            else:
                shortcut = padded_shortcut() if small else _make_unit(nn, channels, outputs, 1, stride, relu=False)
            layers.append(residual(nn.Sequential(*body, last), shortcut))
            channels = outputs
    return nn.Sequential(*layers, *_make_head(nn, channels, 10 if small else 1000))


def build_unpadded_5x5(library):
    nn = library.nn
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.BatchNorm2d(64), nn.ReLU(inplace=True)),
        *(nn.Conv2d(64, 96, 3), nn.BatchNorm2d(96), nn.ReLU(inplace=True), *_make_head(nn, 96)),
    )


def build_branches(library):
    nn, joined = library.nn, _define_containers(library)[2]

    def block(inputs, width):
        three = nn.Sequential(_make_unit(nn, inputs, width, 1), _make_unit(nn, width, 2 * width))
        five = nn.Sequential(_make_unit(nn, inputs, width // 2, 1), _make_unit(nn, width // 2, width // 2, 5))
        pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), _make_unit(nn, inputs, width // 2, 1))
        return joined([_make_unit(nn, inputs, width, 1), three, five, pooled])

    return nn.Sequential(
        _make_unit(nn, 3, 48), block(48, 32), nn.MaxPool2d(2), block(128, 48), block(192, 64), *_make_head(nn, 256)
    )


def build_separable(library):
    nn, plan = library.nn, [(32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1), (256, 512, 2)]
    pairs = [(_make_unit(nn, a, a, 3, stride, groups=a), _make_unit(nn, a, b, 1)) for a, b, stride in plan]
    return nn.Sequential(_make_unit(nn, 3, 32, 3, 2), *itertools.chain(*pairs), *_make_head(nn, 512))


def build_without_batch_norm(library):
    nn = library.nn
    stages = [
        (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(True), nn.Conv2d(b, b, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2))
        for a, b in itertools.pairwise((3, 32, 64, 128))
    ]
    return nn.Sequential(*itertools.chain(*stages), nn.Flatten(), nn.Linear(128 * 6 * 6, 10))


def build_large_linear(library):
    nn = library.nn
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(inplace=True), nn.Conv2d(32, 64, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(9216, 1024), nn.ReLU(inplace=True), nn.Linear(1024, 10)),
    )


def build_unet(library, widths=(24, 48, 96, 192)):
    """Its logits are averaged over the image, so that it has the loss of the other networks."""
    nn = library.nn

    def make_pair(inputs, outputs):
        return nn.Sequential(_make_unit(nn, inputs, outputs), _make_unit(nn, outputs, outputs))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList([make_pair(a, b) for a, b in itertools.pairwise((3, *widths))])
            self.up = nn.ModuleList([make_pair(a + b, b) for a, b in itertools.pairwise(widths[::-1])])
            self.head = nn.Sequential(nn.Conv2d(widths[0], 10, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

        def forward(self, x):
            skips = []
            for stage in self.down:
                x = stage(nn.functional.max_pool2d(x, 2) if skips else x)
                skips.append(x)
            for stage, skip in zip(self.up, skips[-2::-1], strict=True):
                x = stage(library.cat([nn.functional.interpolate(x, scale_factor=2.0, mode="bilinear"), skip], 1))
            return self.head(x)

    return UNet()


def _build_with_timm(library, name):
    import timm

    return timm.create_model(name)


class Network(NamedTuple):
    build: Callable
    shape: tuple  # of a batch
    in_zoo: bool = False  # lamina then runs its own `models.create`


CLASSIC_NETWORKS = {
    "lenet": Network(build_lenet, (128, 1, 28, 28), True),
    "vgg-small": Network(functools.partial(_build_stages, widths=(3, 64, 128, 256)), (128, 3, 32, 32), True),
    "resnet20": Network(functools.partial(_build_resnet, depths=(3, 3, 3), width=16), (128, 3, 32, 32), True),
    "resnet18": Network(functools.partial(_build_resnet, depths=(2, 2, 2, 2), width=64), (32, 3, 224, 224), True),
    "resnet50": Network(
        functools.partial(_build_resnet, depths=(3, 4, 6, 3), width=64, bottleneck=True), (16, 3, 224, 224), True
    ),
    "odd-sizes": Network(functools.partial(_build_stages, widths=(3, 24, 40, 72)), (48, 3, 45, 61)),
    "unpadded-5x5": Network(build_unpadded_5x5, (64, 3, 48, 48)),
    "branches": Network(build_branches, (32, 3, 32, 32)),
    "separable": Network(build_separable, (32, 3, 96, 96)),
    "no-batch-norm": Network(build_without_batch_norm, (64, 3, 48, 48)),
    "large-linear": Network(build_large_linear, (64, 1, 28, 28)),
}
MODERN_NETWORKS = {
    name: Network(functools.partial(_build_with_timm, name=name), (16, 3, 224, 224), True)
    for name in ("mobilenetv3_large_100", "efficientnet_b0", "convnext_atto")
} | {"unet": Network(build_unet, (8, 3, 128, 128))}
NETWORKS = CLASSIC_NETWORKS | MODERN_NETWORKS
