"""Files, tensors, optimizers, model options and transforms that PyTorch programs bring."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

import lamina
from lamina.core.serialization import load_state
from lamina.errors import ModelError


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_of_torch_save_is_read(is_zip, protocol):
    matrix = torch.arange(-6.0, 6).view(3, 4)
    dtypes = torch.float64, torch.float16, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool
    tensors = [
        matrix.t(),
        matrix[1:, ::2],
        matrix[0, 1],
        matrix[:0],
        matrix[0].expand(2, 4),
        torch.nn.Parameter(matrix),
    ]
    tensors += map(matrix.to, dtypes)
    plain = {"epoch": 3, 1: (0.5, None, "é", b"\xff"), "milestones": Counter([3, 3]), "ids": {2}, "size": matrix.shape}
    state = torch.nn.BatchNorm2d(2).state_dict()
    saved = {"tensors": tensors, "plain": plain, "state": state, "bfloat16": matrix.bfloat16(), "dtype": torch.half}
    torch.save(saved, file := io.BytesIO(), pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    file.seek(0)
    loaded = load_state(file)
    for actual, expected in zip(loaded["tensors"], tensors, strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected.detach().numpy(), strict=True)
        assert actual.requires_grad == expected.requires_grad
    assert (loaded["plain"], loaded["dtype"], loaded["bfloat16"].tolist()) == (plain, lamina.half, matrix.tolist())
    assert loaded["state"]._metadata == state._metadata
    lamina.nn.BatchNorm2d(2).load_state_dict(loaded["state"])


@pytest.mark.parametrize("value", [torch.nn.Linear(1, 1), np.float64(1), torch.eye(2).to_sparse(), range(2)], ids=type)
def test_other_objects_are_refused(value):
    torch.save({"value": value}, file := io.BytesIO())
    file.seek(0)
    with pytest.raises(ModelError, match="runs no code"):
        load_state(file)


def test_the_zoo_loads_a_pth_checkpoint(tmp_path):
    original = torchvision.models.resnet18(num_classes=3)
    torch.save({"epoch": 1, "state_dict": original.state_dict(prefix="module.")}, tmp_path / "best.pth")
    network = lamina.models.create("resnet18", pretrained=tmp_path / "best.pth")
    np.testing.assert_array_equal(network.fc.weight.numpy(), original.fc.weight.detach().numpy())


def test_resnet_options_give_torchvisions_layers():
    def describe_layers(library, network):
        return {
            name: (layer.stride, layer.padding, layer.dilation) if hasattr(layer, "stride") else layer.weight[0].item()
            for name, layer in network.named_modules()
            if isinstance(layer, library.nn.Conv2d | library.nn.BatchNorm2d)
        }

    options = {"zero_init_residual": True, "replace_stride_with_dilation": [True, False, True]}
    expected = describe_layers(torch, torchvision.models.resnet50(**options))
    assert describe_layers(lamina, lamina.models.resnet50(**options)) == expected


@pytest.mark.parametrize("worker_count", [0, 1])
def test_a_data_loader_collates_torch_tensors(worker_count):
    samples = [{"image": torch.full((2, 3), i / 2).t(), "label": torch.tensor(i)} for i in range(2)]
    (batch,) = lamina.utils.data.DataLoader(samples, batch_size=2, num_workers=worker_count)
    assert isinstance(batch["image"], lamina.Tensor) and batch["image"].dtype == lamina.float32
    assert (batch["image"][:, 2, 1].tolist(), batch["label"].tolist()) == ([0, 0.5], [0, 1])


def test_torch_tensors_are_copied_or_shared():
    source = torch.zeros(2, requires_grad=True)
    copied, shared = lamina.tensor(source), lamina.as_tensor(source)
    source.data += 1
    assert (copied.tolist(), shared.tolist()) == ([0, 0], [1, 1])
    assert lamina.tensor([torch.tensor(0.5)]).dtype == lamina.float32
    with pytest.raises(TypeError, match=r"\.float\(\)"):
        lamina.tensor(source.bfloat16())


@pytest.mark.parametrize("options", [{"lr": 0.1, "history_size": 3}, {"line_search_fn": "strong_wolfe"},
                                     {"line_search_fn": "strong_wolfe", "lr": 0.01, "max_eval": 4}])  # fmt: skip
def test_lbfgs_evaluates_the_same_points(options):
    def collect_losses(library):
        x, y = (library.tensor(v, dtype=library.float64, requires_grad=True) for v in ([-1.2, 0.7], [1.0, -0.3]))
        losses, state = [], None

        def closure():
            optimizer.zero_grad()
            loss = (100 * (y - x**2) ** 2 + (1 - x) ** 2).sum()
            loss.backward()
            losses.append(loss.item())
            return loss

        for _ in range(3):
            optimizer = library.optim.LBFGS([x, y], max_iter=8, **options)
            if state:
                optimizer.load_state_dict(state)
            optimizer.step(closure)
            state = optimizer.state_dict()
        return losses

    np.testing.assert_allclose(collect_losses(lamina), collect_losses(torch), rtol=1e-6)


@pytest.mark.parametrize(
    "make_steps",
    [
        lambda T, types: [T.Resize((9, 13)), T.RandomHorizontalFlip(1), T.RandomInvert(1), T.CenterCrop(8)],
        lambda T, types: [T.Pad(2, fill={types.Mask: 255, "others": 7}), T.RandomRotation((90, 90))],
        lambda T, types: [T.ToImage(), T.ToDtype({types.Image: types.float32, types.Mask: types.int64}, scale=True)],
    ],
)
def test_an_image_and_its_mask_are_transformed_as_in_torchvision(make_steps):
    rng = np.random.default_rng(0)
    image, labels = Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)), rng.integers(5, size=(12, 12))

    def transform_sample(library, transforms, tv_tensors):
        types = type("Types", (), {**vars(tv_tensors), "float32": library.float32, "int64": library.int64})
        outputs = transforms.Compose(make_steps(transforms, types))(image, tv_tensors.Mask(labels.astype(np.uint8)))
        assert isinstance(outputs[1], tv_tensors.Mask)
        return map(np.asarray, outputs)

    expected = transform_sample(torch, v2, torchvision.tv_tensors)
    for pair in zip(transform_sample(lamina, lamina.transforms, lamina.tv_tensors), expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-6, strict=True)


def test_a_gradient_penalty_reaches_the_same_parameters():
    def compute_gradients(library):
        nn, rng = library.nn, np.random.default_rng(0)
        network = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2, padding=1), nn.Conv2d(3, 1, 2)).double()
        for parameter in network.parameters():
            parameter.data.copy_(library.tensor(rng.normal(size=parameter.shape)))
        x = library.tensor(rng.normal(size=(2, 2, 6, 6)), requires_grad=True)
        library.autograd.grad(network(x).sum(), x, create_graph=True)[0].square().sum().backward()
        return {name: p.grad.numpy() for name, p in network.named_parameters() if p.grad is not None}

    actual, expected = compute_gradients(lamina), compute_gradients(torch)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-9)
