"""torchvision's spelling of the zoo: `models.resnet18(weights=ResNet18_Weights.DEFAULT)`."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from lamina.core import Tensor, tensor
from lamina.errors import DataError, ModelError, SettingsError
from lamina.models.base import Network
from lamina.models.registry import create, pretrained_weights
from lamina.models.resnet import dilate_stages, zero_residual_branches
from lamina.nn import functional as F

if TYPE_CHECKING:
    from PIL import Image


# The zoo's class names are distinct in any letter case, so two differ from torchvision's.
_TORCHVISION_NAMES = {"Cardigan Welsh corgi": "Cardigan", "tank suit": "maillot tank suit"}


class WeightsEnum(Enum):
    """Published weights under torchvision's names. Each value is a name that `create` takes."""

    @property
    def meta(self) -> dict[str, Any]:
        return {"categories": [_TORCHVISION_NAMES.get(name, name) for name in pretrained_weights(self.value).classes]}

    def transforms(self) -> Callable[[Any], Tensor]:
        """The function that turns a Pillow image, or a tensor of one or more, into the network's input."""
        return self._prepare_image

    def _prepare_image(self, image: Any) -> Tensor:
        weights = pretrained_weights(self.value)
        shape = image.shape[-2:] if isinstance(image, Tensor) else image.size[::-1]
        size = [side * weights.resize // min(shape) for side in shape]
        # torchvision's classic presets are bilinear, even where timm evaluates the same weights with another filter.
        x = (_resize_tensor if isinstance(image, Tensor) else _resize_image)(image, size, "bilinear")
        top, left = (round((side - weights.size) / 2) for side in size)
        x = x[..., top : top + weights.size, left : left + weights.size]
        return (x - x.new_tensor(weights.mean).view(3, 1, 1)) / x.new_tensor(weights.std).view(3, 1, 1)


def _resize_tensor(image: Tensor, size: list[int], interpolation: str) -> Tensor:
    """Returns floats from 0 to 1. Integers are rounded after resizing, as in torchvision."""
    x = image if image.is_floating_point() else image.float()
    x = F.interpolate(x if x.ndim == 4 else x[None], size, mode=interpolation, antialias=True)
    x = x if image.is_floating_point() else x.round() / float(np.iinfo(image.dtype).max)
    return x if image.ndim == 4 else x[0]


def _resize_image(image: Image.Image, size: list[int], interpolation: str) -> Tensor:
    """Returns RGB floats from 0 to 1, with any transparency composited on white."""
    from PIL import Image  # Here, so that building a network does not import Pillow.

    if image.mode.startswith(("I", "F")):
        raise DataError(f"transforms() cannot scale an image of mode {image.mode}. Pass a float tensor from 0 to 1.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    resized = image.convert("RGB").resize((size[1], size[0]), Image.Resampling[interpolation.upper()])
    return tensor(np.asarray(resized).transpose(2, 0, 1)) / 255


class ResNet18_Weights(WeightsEnum):
    """torchvision's first ImageNet weights for ResNet-18."""

    IMAGENET1K_V1 = DEFAULT = "resnet18.tv_in1k"


class ResNet34_Weights(WeightsEnum):
    """torchvision's first ImageNet weights for ResNet-34."""

    IMAGENET1K_V1 = DEFAULT = "resnet34.tv_in1k"


class ResNet50_Weights(WeightsEnum):
    """torchvision's two sets of ImageNet weights for ResNet-50. `DEFAULT` is the second."""

    IMAGENET1K_V1 = "resnet50.tv_in1k"
    IMAGENET1K_V2 = DEFAULT = "resnet50.tv2_in1k"


class VGG16_Weights(WeightsEnum):
    """torchvision's first ImageNet weights for VGG-16."""

    IMAGENET1K_V1 = DEFAULT = "vgg16.tv_in1k"


class DenseNet121_Weights(WeightsEnum):
    """torchvision's ImageNet weights for DenseNet-121."""

    IMAGENET1K_V1 = DEFAULT = "densenet121.tv_in1k"


def _make_builder(name: str, published: type[WeightsEnum] | None = None) -> Callable[..., Network]:
    def build(
        weights: WeightsEnum | str | bool | None = None, *, pretrained: bool = False, num_classes: int | None = None
    ) -> Network:
        """The network, with random weights or with torchvision's own for ImageNet."""
        if weights is True or (pretrained and not weights):
            weights = "IMAGENET1K_V1"  # torchvision's older argument never selects the newer weights.
        if not weights:
            return create(name, num_classes=num_classes)
        if published is None:
            raise ModelError(
                f"{name} has no pretrained weights from torchvision. Use resnet18, resnet34, resnet50, densenet121 or "
                "vgg16, or one of those that `lamina models` lists, through models.create."
            )
        choices = published.__members__
        selected = choices.get(weights.removeprefix(f"{published.__name__}.")) if isinstance(weights, str) else weights
        if not isinstance(selected, published):
            raise SettingsError(f"{name} has no weights {weights!r}. Choose {' or '.join(map(repr, choices))}.")
        return create(selected.value, num_classes=num_classes, pretrained=True)

    build.__name__ = build.__qualname__ = name
    return build


def _make_resnet_builder(name: str, published: type[WeightsEnum] | None = None) -> Callable[..., Network]:
    def build(
        weights: WeightsEnum | str | bool | None = None,
        *,
        pretrained: bool = False,
        num_classes: int | None = None,
        zero_init_residual: bool = False,
        replace_stride_with_dilation: Sequence[bool] | None = None,
    ) -> Network:
        """The network, with random weights or with torchvision's own for ImageNet."""
        network = _make_builder(name, published)(weights, pretrained=pretrained, num_classes=num_classes)
        if zero_init_residual and not (weights or pretrained):
            zero_residual_branches(network)
        if replace_stride_with_dilation is not None:
            dilate_stages(network, replace_stride_with_dilation)
        return network

    build.__name__ = build.__qualname__ = name
    return build


alexnet, googlenet = _make_builder("alexnet"), _make_builder("googlenet")
resnet18 = _make_resnet_builder("resnet18", ResNet18_Weights)
resnet34 = _make_resnet_builder("resnet34", ResNet34_Weights)
resnet50 = _make_resnet_builder("resnet50", ResNet50_Weights)
resnet101, resnet152 = _make_resnet_builder("resnet101"), _make_resnet_builder("resnet152")
resnext50_32x4d, densenet121 = (
    _make_resnet_builder("resnext50_32x4d"),
    _make_builder("densenet121", DenseNet121_Weights),
)
vgg11, vgg11_bn = _make_builder("vgg11"), _make_builder("vgg11_bn")
vgg13, vgg13_bn = _make_builder("vgg13"), _make_builder("vgg13_bn")
vgg16, vgg16_bn = _make_builder("vgg16", VGG16_Weights), _make_builder("vgg16_bn")
vgg19, vgg19_bn = _make_builder("vgg19"), _make_builder("vgg19_bn")
