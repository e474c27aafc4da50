"""torchvision as a black box."""

import re

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import lamina
from lamina import models, transforms
from lamina.errors import ShapeError
from lamina.utils.grids import make_grid

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((53, 38))
SOURCE_TYPES = ["RGB", "L", "RGBA", "P", "uint8", "float32", "batch"]
# Each call is deterministic. `T` is the module of transforms.
CALLS = [
    *[f"T.Resize({size})(x)" for size in (20, 64, (17, 70), [30], "30, max_size=35")],
    *[f"T.Resize(25, T.InterpolationMode.{mode})(x)" for mode in ("NEAREST", "NEAREST_EXACT", "BICUBIC")],
    *[f"T.CenterCrop({size})(x)" for size in (20, 21, (41, 30), (60, 58))],
    *[f"T.Pad({options})(x)" for options in (3, (1, 2), (1, 2, 3, 4), (-2, 3), "2, fill=1", "2, fill=(1, 0, 1)")],
    *[f"T.Pad(4, padding_mode={mode!r})(x)" for mode in ("edge", "reflect", "symmetric")],
    *[f"T.{name}(1)(x)" for name in ("RandomHorizontalFlip", "RandomVerticalFlip", "RandomInvert", "RandomGrayscale")],
    *[f"T.functional.rotate(x, {options})" for options in (180, 45, 17, "17, fill=1", "17, center=(3, 9)")],
    *[
        f"T.functional.adjust_{name}(x, {amount})"
        for name in ("brightness", "contrast", "saturation")
        for amount in (0.4, 1.6)
    ],
    "T.functional.adjust_hue(x, 0.2)",
    "T.functional.adjust_hue(x, -0.37)",
    "T.RandomRotation((17, 17), T.InterpolationMode.BILINEAR)(x)",
    "T.RandomRotation((-40, -40), T.InterpolationMode.BILINEAR, fill=1)(x)",
    "T.RandomAffine((0, 0), scale=(0.5, 0.5))(x)",
    "T.functional.rotate(x, 17, T.InterpolationMode.BILINEAR)",
    "T.functional.crop(x, 3, 4, 10, 12)",
    "T.functional.crop(x, -3, 45, 10, 12)",
    "T.functional.crop(x, 50, 60, 10, 12)",
    "T.RandomAffine((10, 10), scale=(1.2, 1.2), shear=(8, 8, -5, -5))(x)",
    "T.RandomResizedCrop(16, (1, 1), (53 / 38, 53 / 38))(x)",
    "T.RandomCrop((42, 57), padding=2)(x)",
    "T.GaussianBlur((3, 7), 1.5)(x)",
    "T.Grayscale()(x)",
    "T.Grayscale(3)(x)",
    "T.ToTensor()(x)",
    "T.PILToTensor()(x)",
    "T.ToPILImage()(x)",
    "T.ConvertImageDtype(library.float32)(x)",
    "T.ConvertImageDtype(library.uint8)(x)",
    "T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))(x)",
    "T.Compose([T.Pad(2), T.Resize(20), T.CenterCrop(16), T.ToTensor()])(x)",
    "T.Compose([T.RandomHorizontalFlip(1), T.Grayscale(), T.ToTensor()])(x)",
]


def run_transform(call, source_type, library, module):
    """The mode or dtype of the result, and its values on a scale from 0 to 255."""
    pixels = np.asarray(IMAGE).transpose(2, 0, 1).copy()
    floats = pixels.astype(np.float32) / 255
    arrays = {"uint8": pixels, "float32": floats, "batch": np.stack([floats, 1 - floats])}
    x = library.tensor(arrays[source_type]) if source_type in arrays else IMAGE.convert(source_type)
    result = eval(call, {"T": module, "x": x, "library": library})
    if isinstance(result, Image.Image):
        return result.mode, np.asarray(result.convert("RGBA"), float)
    values = result.numpy()
    return values.dtype, values * (255.0 if values.dtype.kind == "f" else 1.0)


@pytest.mark.parametrize("source_type", SOURCE_TYPES)
@pytest.mark.parametrize("call", CALLS)
def test_a_transform_agrees_or_is_rejected(call, source_type):
    try:
        expected_type, expected = run_transform(call, source_type, torch, torchvision.transforms)
    except TypeError, ValueError, RuntimeError, OSError, NotImplementedError:
        pytest.skip("torchvision rejects this input")
    if source_type in ("RGBA", "P") and re.search("adjust_|RandomGrayscale|RandomInvert", call):
        with pytest.raises(ShapeError, match="convert"):
            run_transform(call, source_type, lamina, transforms)
        return
    actual_type, actual = run_transform(call, source_type, lamina, transforms)
    assert (actual_type, actual.shape) == (expected_type, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2)


@pytest.mark.parametrize(
    "options", [{}, {"nrow": 2, "padding": 1, "pad_value": 0.5}, {"normalize": True, "scale_each": True}]
)
def test_grids_agree(options):
    images = np.random.default_rng(0).normal(size=(5, 1, 4, 6)).astype(np.float32)
    expected = torchvision.utils.make_grid(torch.tensor(images), **options)
    np.testing.assert_allclose(make_grid(lamina.tensor(images), **options).numpy(), expected, atol=1e-6)


@pytest.mark.parametrize(
    "name", [name for name in models.__all__ if name.islower() and name in torchvision.models.list_models()]
)
def test_a_network_has_torchvisions_keys_and_shapes(name):
    with torch.device("meta"):
        reference = torchvision.models.get_model(
            name, **({"aux_logits": False, "init_weights": False} if name == "googlenet" else {})
        )
    network = getattr(models, name)()
    assert [(key, tuple(x.shape)) for key, x in network.state_dict().items()] == [
        (key, tuple(x.shape)) for key, x in reference.state_dict().items()
    ]


@pytest.mark.parametrize("name", ["alexnet", "googlenet", "resnet50"])
def test_a_network_computes_what_torchvisions_does(name):
    reference = torchvision.models.get_model(
        name, **({"aux_logits": False, "init_weights": False} if name == "googlenet" else {})
    ).eval()
    network = getattr(models, name)().eval()
    network.load_state_dict({key: x.numpy() for key, x in reference.state_dict().items()})
    images = np.random.default_rng(0).normal(size=(1, 3, 97, 111)).astype(np.float32)
    expected = reference(torch.tensor(images)).detach().numpy()
    np.testing.assert_allclose(network(lamina.tensor(images)).numpy(), expected, atol=1e-4 * np.abs(expected).max())


def test_the_weights_transform_equals_torchvisions():
    expected = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms()(IMAGE)
    np.testing.assert_allclose(models.ResNet18_Weights.IMAGENET1K_V1.transforms()(IMAGE).numpy(), expected, atol=0.03)
