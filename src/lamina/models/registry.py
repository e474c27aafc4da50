"""The networks by name."""

import os
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import partial

from lamina.errors import SettingsError, UnknownModelError
from lamina.filesystem import expand_user_path
from lamina.models import convnext, resnet, vgg
from lamina.models.alexnet import AlexNet, ZFNet
from lamina.models.base import Architecture, Network
from lamina.models.densenet import DenseNet
from lamina.models.googlenet import GoogLeNet
from lamina.models.lenet import MLP, DanNet, LeNet
from lamina.models.mobilenet import EfficientNet, MobileNetV3, MobileNetV4
from lamina.models.unet import UNet
from lamina.models.weight_loading import build_with_weights
from lamina.models.weights import PUBLISHED, Weights

_Dataset = tuple[tuple[int, int, int], int]  # The input shape and class count that a network was designed for.
_MNIST: _Dataset = (1, 28, 28), 10
_CIFAR: _Dataset = (3, 32, 32), 10
_IMAGENET: _Dataset = (3, 224, 224), 1000
UNET, DEFAULT_ENCODER = "unet", "mobilenetv3_large_100"


def _iterate_designs() -> Iterator[tuple[str, Callable[[int, int], Network], _Dataset]]:
    yield "mlp", MLP, _MNIST
    yield "lenet", LeNet, _MNIST
    yield "lenet-gap", partial(LeNet, global_pool=True), _MNIST
    yield "dannet", DanNet, ((1, 29, 29), 10)
    yield "alexnet", AlexNet, _IMAGENET
    yield "zfnet", ZFNet, _IMAGENET
    yield "vgg-small", vgg.SmallVGG, _CIFAR
    for depth in vgg.STAGE_DEPTHS:
        yield f"vgg{depth}", partial(vgg.VGG, depth=depth), _IMAGENET
        yield f"vgg{depth}-bn", partial(vgg.VGG, depth=depth, batch_norm=True), _IMAGENET
    yield "googlenet", GoogLeNet, _IMAGENET
    for depth in resnet.STAGE_DEPTHS:
        yield f"resnet{depth}", partial(resnet.ResNet, depth=depth), _IMAGENET
    yield "resnext50_32x4d", partial(resnet.ResNet, depth=50, groups=32, width_per_group=4), _IMAGENET
    yield "densenet121", DenseNet, _IMAGENET
    for variant in "small", "large":
        yield f"mobilenetv3_{variant}_100", partial(MobileNetV3, variant=variant), _IMAGENET
    for variant, size in ("small", 224), ("medium", 256), ("large", 384):
        yield f"mobilenetv4_conv_{variant}", partial(MobileNetV4, variant=variant), ((3, size, size), 1000)
    for variant, size in ("b0", 224), ("b1", 240), ("b2", 256), ("b3", 288):
        yield f"efficientnet_{variant}", partial(EfficientNet, variant=variant), ((3, size, size), 1000)
    yield "tf_efficientnetv2_b0", partial(EfficientNet, variant="v2_b0"), ((3, 192, 192), 1000)
    for variant in convnext.VARIANTS:
        yield f"convnext_{variant}", partial(convnext.ConvNeXt, variant=variant), _IMAGENET
    for depth in 20, 32, 56, 110:
        yield f"resnet{depth}", partial(resnet.SmallResNet, depth=depth), _CIFAR
    for depth in 20, 56, 110, 164:
        yield f"preact-resnet{depth}", partial(resnet.PreActResNet, depth=depth, bottleneck=depth == 164), _CIFAR
    for depth in 20, 56:
        yield f"plain{depth}", partial(resnet.SmallResNet, depth=depth, shortcut="none"), _CIFAR


_ARCHITECTURES = {
    name: Architecture(
        name, build, *dataset, tuple(weights.tag for weights in PUBLISHED if weights.architecture == name)
    )
    for name, build, dataset in _iterate_designs()
}


def _normalize_name(name: str) -> str:
    """A name without the differences of spelling between papers and libraries: ResNet-18, vgg16_bn."""
    return name.strip().lower().replace("-", "").replace("_", "")


_BY_KEY = {_normalize_name(name): architecture for name, architecture in _ARCHITECTURES.items()}
_BY_KEY |= {_normalize_name(weights.name): _ARCHITECTURES[weights.architecture] for weights in PUBLISHED}


def architectures() -> list[Architecture]:
    """Every network of the zoo."""
    return list(_ARCHITECTURES.values())


def names() -> list[str]:
    """The names that `create` takes."""
    return list(_ARCHITECTURES)


def is_known(name: str) -> bool:
    """Whether `name`, with any tag that it has, is in the zoo."""
    return _normalize_name(name) in _BY_KEY


def is_unet(name: str) -> bool:
    """Whether `name` is a spelling of `unet`."""
    return _normalize_name(name) == UNET


def describe(name: str) -> Architecture:
    """The metadata of a network. Nothing is downloaded."""
    if is_known(name):
        return _BY_KEY[_normalize_name(name)]
    if is_unet(name):
        raise UnknownModelError(
            "unet is a segmentation network. Train it on images with masks, or build it with "
            'lamina.models.create("unet", encoder=NAME, num_classes=COUNT).'
        )
    untagged = name.partition(".")[0]
    if is_known(untagged):
        raise _make_no_weights_error(name, describe(untagged))
    close = [
        _BY_KEY[key].name for key in get_close_matches(_normalize_name(untagged), map(_normalize_name, _ARCHITECTURES))
    ]
    remedy = f"Did you mean {' or '.join(close)}?" if close else f"The models are {', '.join(_ARCHITECTURES)}."
    raise UnknownModelError(f"There is no model named {name!r}. {remedy} `lamina models` describes them all.")


def pretrained_weights(name: str) -> Weights:
    """The record of the weights that `create(name, pretrained=True)` loads. Nothing is downloaded."""
    architecture = describe(name)
    for weights in PUBLISHED:
        if _normalize_name(name) in (_normalize_name(weights.name), _normalize_name(weights.architecture)):
            return weights
    raise _make_no_weights_error(name, architecture)


def _make_no_weights_error(name: str, architecture: Architecture) -> UnknownModelError:
    choices = [
        weights.name for weights in PUBLISHED if weights.architecture == architecture.name or not architecture.tags
    ]
    return UnknownModelError(
        f"There are no pretrained weights named {name!r}. Choose from {', '.join(choices)}; "
        f"or train {architecture.name} from scratch."
    )


def create(
    name: str,
    *,
    num_classes: int | None = None,
    in_channels: int | None = None,
    pretrained: bool | str | os.PathLike[str] = False,
    encoder: str | None = None,
) -> Network:
    """A network of the zoo, in training mode. `None` means the architecture's own value.

    `pretrained=True` loads ImageNet weights, which a tag selects among, as in "resnet18.a1_in1k"; a path loads a
    safetensors or .pth file. Another class count then gives a fresh last layer, and other channels adapt the first.

    `unet` needs `num_classes`. Its `encoder` is any other name, by default a MobileNetV3; `pretrained` applies to it.
    """
    for option, count in ("num_classes", num_classes), ("in_channels", in_channels):
        if count is not None and (not hasattr(count, "__index__") or count < 1):
            raise SettingsError(f"{option} must be a positive whole number, not {count!r}.")
    if is_unet(name):
        if num_classes is None:
            raise SettingsError("unet has no class count of its own. Pass num_classes.")
        in_channels = in_channels or describe(encoder or DEFAULT_ENCODER).input_shape[0]
        network = create(encoder or DEFAULT_ENCODER, in_channels=in_channels, pretrained=pretrained)
        return UNet(network, num_classes, in_channels)
    if encoder is not None:
        raise SettingsError(f"encoder applies only to unet, not to {name!r}. Leave it out.")
    architecture = describe(name)
    path = expand_user_path(pretrained) if isinstance(pretrained, str | os.PathLike) else None
    if "." in name and (path or not pretrained):
        raise SettingsError(
            f"{name!r} names published weights. Pass pretrained=True to load them, or use {architecture.name!r}."
        )
    if not path and not pretrained:
        return architecture.build(in_channels or architecture.input_shape[0], num_classes or architecture.num_classes)
    return build_with_weights(architecture, path or pretrained_weights(name).fetch(), in_channels, num_classes)
