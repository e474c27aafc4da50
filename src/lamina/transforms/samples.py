"""Finds the images and masks in a sample: several arguments of a transform, or a tuple, list or dictionary."""

from collections.abc import Callable
from typing import Any

from PIL import Image

from lamina import tv_tensors
from lamina.core import Tensor


def is_sample(value: Any) -> bool:
    return isinstance(value, (tuple, list, dict, tv_tensors.TVTensor))


def map_leaves(function: Callable[[Any], Any], sample: Any) -> Any:
    """A sample of the same structure, with `function` applied to everything that is not a container."""
    if isinstance(sample, dict):
        return {key: map_leaves(function, value) for key, value in sample.items()}
    if isinstance(sample, (tuple, list)):
        items = [map_leaves(function, item) for item in sample]
        return type(sample)(*items) if hasattr(sample, "_fields") else type(sample)(items)
    return function(sample)


def select_images(sample: Any, other_types: tuple[type, ...]) -> list[Any]:
    """The images and masks, and instances of `other_types`.

    As in torchvision, the first plain tensor is the image if there is no other. The rest, such as labels, are not.
    """
    leaves: list[Any] = []
    map_leaves(leaves.append, sample)
    selected = [leaf for leaf in leaves if isinstance(leaf, (Image.Image, tv_tensors.TVTensor, *other_types))]
    if not any(isinstance(leaf, (Image.Image, tv_tensors.Image)) for leaf in leaves):
        selected += [leaf for leaf in leaves if isinstance(leaf, Tensor) and not is_sample(leaf)][:1]
    return selected


def get_option_for_type(option: Any, image: Any, default: Any) -> Any:
    """Resolves an option that may be a dictionary by type, such as `fill={Mask: 255, "others": 0}`."""
    if not isinstance(option, dict):
        return option
    return option.get(Image.Image if isinstance(image, Image.Image) else type(image), option.get("others", default))
