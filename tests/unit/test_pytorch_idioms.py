"""Idioms of scripts written for PyTorch and torchvision."""

import copy

import numpy as np
import pytest
from PIL import Image

import lamina
from lamina import models, nn, optim, transforms
from lamina.errors import ModelError, SettingsError, UnsupportedError
from lamina.nn import functional as F


def test_a_childs_own_state_dict_is_used():
    class Tagged(nn.Linear):
        def state_dict(self, *args, prefix="", **kwargs):
            state = super().state_dict(*args, prefix=prefix, **kwargs)
            state[prefix + "tag"] = lamina.ones(1)
            return state

    assert list(nn.Sequential(Tagged(2, 2)).state_dict()) == ["0.weight", "0.bias", "0.tag"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_mixed_precision_loop_equals_the_float32_step(device):
    weight = nn.Parameter(lamina.ones(2))
    optimizer, scaler = optim.SGD([weight], lr=0.25), lamina.amp.GradScaler(device)
    with lamina.autocast(device), lamina.cuda.amp.autocast():
        loss = lamina.compile(lamina.square, mode="reduce-overhead")(weight).sum()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert weight.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("non_finite", [lamina.inf, lamina.nan])
def test_the_scaler_skips_a_step_with_non_finite_gradients(non_finite):
    weight = nn.Parameter(lamina.ones(2))
    weight.grad = lamina.tensor([1.0, non_finite])
    lamina.amp.GradScaler("cpu").step(optim.SGD([weight], lr=1))
    assert weight.tolist() == [1, 1]


def test_layout_options_do_not_change_values():
    x = lamina.ones_like(lamina.zeros(2, pin_memory=False), memory_format=lamina.preserve_format)
    assert x.clone(memory_format=lamina.contiguous_format).tolist() == [1, 1]


def test_the_default_type_stays_float32():
    lamina.set_default_dtype(lamina.float32)
    with pytest.raises(UnsupportedError, match="always float32"):
        lamina.set_default_dtype(lamina.float64)


@pytest.mark.parametrize("name", ["alexnet", "googlenet", "resnet18", "vgg11_bn"])
def test_torchvisions_builders(name):
    assert getattr(models, name)(weights=None, num_classes=3).head.out_features == 3


@pytest.mark.parametrize(
    ("args", "options", "tag"),
    [
        ((), {"pretrained": True}, "tv_in1k"),
        ((True,), {}, "tv_in1k"),
        ((), {"weights": "IMAGENET1K_V1"}, "tv_in1k"),
        ((), {"weights": models.ResNet50_Weights.DEFAULT}, "tv2_in1k"),
        ((), {"weights": "ResNet50_Weights.IMAGENET1K_V2"}, "tv2_in1k"),
        (("DEFAULT",), {}, "tv2_in1k"),
    ],
)
def test_builders_request_torchvisions_weights(args, options, tag, monkeypatch):
    monkeypatch.setattr(models.torchvision_api, "create", lambda name, **arguments: (name, arguments["pretrained"]))
    assert models.resnet50(*args, **options) == (f"resnet50.{tag}", True)


def test_builders_reject_unavailable_weights():
    for weights in "IMAGENET1K_V3", "ResNet18_Weights.DEFAULT", models.ResNet18_Weights.DEFAULT:
        with pytest.raises(SettingsError, match="IMAGENET1K_V1"):
            models.resnet50(weights=weights)
    with pytest.raises(ModelError, match="no pretrained"):
        models.alexnet(weights="DEFAULT")


def test_the_weights_transform_equals_resize_crop_and_normalize():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 411, 3), np.uint8))
    metadata = models.pretrained_weights("resnet18")
    steps = transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()
    expected = transforms.Normalize(metadata.mean, metadata.std)(transforms.Compose(steps)(image))
    np.testing.assert_allclose(models.ResNet18_Weights.DEFAULT.transforms()(image), expected, atol=1e-5)


def test_functions_agree_with_their_layers():
    x, layer = lamina.randn(2, 3, 5, 4), nn.CoordConv2d(3, 2, 3, padding=1)
    np.testing.assert_allclose(F.coord_conv2d(x, layer.weight, layer.bias, padding=1), layer(x), atol=1e-6)
    np.testing.assert_allclose(F.global_avg_pool2d(x), x.numpy().mean((2, 3)), atol=1e-6)
    np.testing.assert_array_equal(F.global_max_pool2d(x), x.numpy().max((2, 3)))


def test_spectral_norm_reaches_a_gain_of_one_and_survives_a_copy():
    lamina.manual_seed(0)
    layer = copy.deepcopy(nn.utils.spectral_norm(nn.Linear(4, 3, bias=False), n_power_iterations=30))
    assert np.linalg.norm(layer(lamina.eye(4)).numpy(), 2) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("policy", [transforms.RandAugment(), transforms.TrivialAugmentWide()], ids=repr)
@pytest.mark.parametrize("shape", [(12, 10), (12, 10, 3)])
def test_policies_vary_an_image_and_follow_the_seed(policy, shape):
    image = Image.fromarray(np.random.default_rng(0).integers(30, 200, shape, np.uint8))
    runs = []
    for _ in range(2):
        lamina.manual_seed(1)
        runs.append(np.array([policy(image) for _ in range(80)]))
    assert runs[0].shape == (80, *shape)
    assert len(np.unique(runs[0], axis=0)) > 30
    np.testing.assert_array_equal(*runs)
    with pytest.raises(SettingsError, match="before ToTensor"):
        policy(transforms.ToTensor()(image))


def test_a_module_that_keeps_a_computed_tensor_can_be_frozen():
    layer, x = nn.utils.spectral_norm(nn.Linear(4, 3)), lamina.randn(2, 4)
    layer(x).sum().backward()
    np.testing.assert_allclose(lamina.freeze(layer)(x.numpy()), layer.eval()(x), atol=1e-5)


def test_unpooling_can_be_frozen():
    class Sparse(nn.Module):
        def forward(self, x):
            return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)

    frozen = lamina.freeze(Sparse())
    assert frozen(np.float32([[[[1, 4], [3, 2]]]])).tolist() == [[[[0, 4], [0, 0]]]]
    assert frozen(np.float32([[[[1, 2], [5, 2]]]])).tolist() == [[[[0, 0], [5, 0]]]]
