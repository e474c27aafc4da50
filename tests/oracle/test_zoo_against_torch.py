"""Pretrained networks against forward passes written straight over the published tensors, and against torchvision."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional as F

import lamina
from lamina import models
from lamina.models.weights import PUBLISHED

PHOTOS = Path(__file__).parents[3] / "shared" / "data" / "trashnet" / "val"
# test_zoo_against_timm.py has the other families.
NAMES = [weights.name for weights in PUBLISHED if weights.revision and weights.name.startswith(("resnet", "vgg"))]


def resnet(state, x):
    def unit(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        x = F.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        return F.batch_norm(x, *(state[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")))

    x = F.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    blocks = sorted({key[:8] for key in state if key.startswith("layer")})
    for block in blocks:
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in state else (stride, 1)
        y = x
        for index, step in enumerate(strides, 1):
            y = unit(y if index == 1 else y.relu(), f"{block}.conv{index}", f"{block}.bn{index}", step)
        if f"{block}.downsample.0.weight" in state:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def vgg16(state, x):
    for stage in (0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28):
        for index in stage:
            x = F.conv2d(x, state[f"features.{index}.weight"], state[f"features.{index}.bias"], padding=1).relu()
        x = F.max_pool2d(x, 2)
    for layer in "pre_logits.fc1", "pre_logits.fc2":
        x = F.conv2d(x, state[f"{layer}.weight"], state[f"{layer}.bias"]).relu()
    return F.linear(x.flatten(1), state["head.fc.weight"], state["head.fc.bias"])


def prepared(file, weights):
    photo = Image.open(PHOTOS / file).convert("RGB")
    size = [side * weights.resize // min(photo.size) for side in photo.size]
    left, top = ((side - weights.size) // 2 for side in size)
    photo = photo.resize(size, Image.Resampling[weights.interpolation.upper()])
    pixels = np.asarray(photo)[top : top + weights.size, left : left + weights.size]
    return ((pixels / 255 - weights.mean) / weights.std).transpose(2, 0, 1).astype(np.float32)


@pytest.mark.parametrize("name", NAMES)
def test_pretrained_logits(name):
    weights = models.pretrained_weights(name)
    images = np.stack([prepared(file, weights) for file in ("glass/glass110.jpg", "cardboard/cardboard1.jpg")])
    with lamina.no_grad():
        ours = models.create(name, pretrained=True).eval()(lamina.tensor(images)).numpy()
    theirs = (vgg16 if "vgg" in name else resnet)(load_file(weights.fetch()), torch.tensor(images)).numpy()
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())
    assert "water bottle" in [weights.classes[index] for index in ours[0].argsort()[-5:]]


@pytest.mark.parametrize("name", NAMES)
def test_preprocessing_is_what_the_publisher_states(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 600)
    weights = models.pretrained_weights(name)
    config_path = Path(hf_hub_download(weights.repository, "config.json", revision=weights.revision))
    stated = json.loads(config_path.read_bytes())["pretrained_cfg"]
    assert [3, weights.size, weights.size] == stated["input_size"]
    assert weights.resize == int(weights.size / stated["crop_pct"])
    assert weights.interpolation == stated["interpolation"]
    assert (list(weights.mean), list(weights.std)) == (stated["mean"], stated["std"])


ENUM_NAMES = [name for name in models.__all__ if name.endswith("_Weights")]


@pytest.mark.parametrize("enum_name", ENUM_NAMES)
def test_weights_enums_match_torchvision(enum_name):
    actual_enum, expected_enum = getattr(models, enum_name), getattr(torchvision.models, enum_name)
    assert actual_enum.DEFAULT.name == expected_enum.DEFAULT.name
    pixels = np.random.default_rng(0).integers(0, 256, (301, 410, 3), np.uint8)
    for member in actual_enum:
        assert member.value.endswith({"IMAGENET1K_V1": ".tv_in1k", "IMAGENET1K_V2": ".tv2_in1k"}[member.name])
        assert member.meta["categories"] == expected_enum[member.name].meta["categories"]
        actual, expected = member.transforms(), expected_enum[member.name].transforms()
        for image in Image.fromarray(pixels), Image.fromarray(pixels[:99, :60]):
            np.testing.assert_allclose(actual(image).numpy(), expected(image), atol=1e-5)
        floats = pixels.transpose(2, 0, 1)[None].astype(np.float32) / 255
        np.testing.assert_allclose(actual(lamina.tensor(floats)).numpy(), expected(torch.tensor(floats)), atol=1e-3)
        integers = pixels.transpose(2, 0, 1)
        errors = np.abs(actual(lamina.tensor(integers)).numpy() - expected(torch.tensor(integers)).numpy())
        assert errors.max() < 0.018 and errors.mean() < 1e-4  # A value near a tie may round to the other level.


def make_torchvision_network(name):
    options = {"aux_logits": False, "init_weights": True} if name == "googlenet" else {}
    return getattr(torchvision.models, name)(**options)


@pytest.mark.parametrize("name", ["alexnet", "googlenet", "resnet18", "resnet50", "vgg11_bn"])
def test_initial_weights_have_torchvisions_distributions(name):
    lamina.manual_seed(0)
    torch.manual_seed(0)
    actual_state, expected_state = getattr(models, name)().state_dict(), make_torchvision_network(name).state_dict()
    assert list(actual_state) == list(expected_state)
    for key, expected in expected_state.items():
        actual, expected = (x.numpy().ravel()[:100_000].astype(np.float64) for x in (actual_state[key], expected))
        tolerance = 8 * expected.std() / np.sqrt(expected.size)
        for statistic in np.mean, np.std, lambda values: np.abs(values).mean():
            assert abs(statistic(actual) - statistic(expected)) <= tolerance, key


def record_hooks(library, network, images, backward_hook):
    """Keeps each layer's output without copying it, as Grad-CAM libraries do, and the gradient of that output."""
    outputs, gradients = {}, {}

    def on_forward(path, module, args, output):
        outputs[path] = output.detach()
        if not backward_hook:
            output.register_hook(lambda gradient: gradients.update({path: gradient}))

    for path, module in network.named_modules():
        if isinstance(module, library.nn.BatchNorm2d | library.nn.Conv2d):
            module.register_forward_hook(partial(on_forward, path))
            if backward_hook:
                module.register_backward_hook(lambda _, inputs, grads, path=path: gradients.update({path: grads[0]}))
    network.eval()(library.tensor(images))[0, 3].backward()
    return outputs, gradients


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize(
    ("name", "backward_hook"),
    [("resnet18", False), ("resnet18", True), ("resnet50", False), ("googlenet", False), ("alexnet", True)],
)
def test_hooks_see_what_they_see_in_torchvision(name, backward_hook):
    torch.manual_seed(0)
    reference, network = make_torchvision_network(name), getattr(models, name)()
    network.load_state_dict({key: value.numpy() for key, value in reference.state_dict().items()})
    images = np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)
    results = (
        record_hooks(lamina, network, images, backward_hook),
        record_hooks(torch, reference, images, backward_hook),
    )
    for actual, expected in zip(*results, strict=True):
        assert actual.keys() == expected.keys()
        for path, values in expected.items():
            values = values.double().numpy()
            assert np.linalg.norm(actual[path].numpy() - values) <= 0.02 * np.linalg.norm(values), path
