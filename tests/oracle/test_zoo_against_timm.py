"""The modern networks have timm's keys, outputs, gradients and preprocessing."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import lamina
from lamina import models
from lamina.models.weights import PUBLISHED

FAMILIES = ("mobilenet", "efficientnet", "tf_efficientnet", "convnext", "densenet", "resnext")
NAMES = [name for name in models.names() if name.startswith(FAMILIES)]
PHOTOS = sorted((Path(__file__).parents[3] / "shared/data/trashnet/val").glob("*/*.jpg"))[::260]


def assert_close(actual, expected, tolerance):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual.numpy(), expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", NAMES)
def test_keys_and_shapes(name):
    with torch.device("meta"):
        expected = timm.create_model(name)
    shapes = [(key, tuple(value.shape)) for key, value in models.create(name).state_dict().items()]
    assert shapes == [(key, tuple(value.shape)) for key, value in expected.state_dict().items()]
    assert models.describe(name).input_shape == expected.pretrained_cfg["input_size"]


@pytest.mark.parametrize("name", [name for name in NAMES if not models.describe(name).tags and "convnext" not in name])
def test_outputs_with_random_weights(name):
    expected, actual = timm.create_model(name).train(), models.create(name).train()
    actual.load_state_dict({key: value.numpy() for key, value in expected.state_dict().items()})
    images = torch.randn(4, 3, 65, 75, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), lamina.no_grad():
        assert_close(actual(lamina.tensor(images.numpy())), expected(images), 1e-3)


@pytest.mark.parametrize("weights", [x for x in PUBLISHED if x.architecture in NAMES], ids=lambda x: x.name)
def test_pretrained_logits_and_gradients(weights):
    expected, actual = timm.create_model(weights.name).eval(), models.create(weights.name, pretrained=True).eval()
    expected.load_state_dict(load_file(weights.fetch()))
    config = timm.data.resolve_model_data_config(expected)
    size = config["input_size"][1]
    assert (weights.size, weights.resize, weights.interpolation, weights.mean, weights.std) == (
        size, int(size / config["crop_pct"]), config["interpolation"], config["mean"], config["std"],
    )  # fmt: skip
    photos = torch.stack([timm.data.create_transform(**config)(Image.open(path)) for path in PHOTOS])
    for images in photos, photos[:, :, :97, :131]:
        with torch.no_grad():
            assert_close(lamina.tensor(lamina.freeze(actual)(images.numpy())), expected(images), 1e-4)
    expected(images).square().mean().backward()
    actual(lamina.tensor(images.numpy())).square().mean().backward()
    for ours, theirs in zip(actual.parameters(), expected.parameters(), strict=True):
        assert np.linalg.norm(ours.grad.numpy() - theirs.grad.numpy()) <= 1e-2 * theirs.grad.norm() + 1e-6
