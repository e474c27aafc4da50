import numpy as np
import pytest
import torch
from module_protocol_cases import EXPECTED_RESULTS, PYTORCH_PRIVATE_NAMES

import lamina

LAYERS = {
    **{
        name: lambda nn, name=name: getattr(nn, name)()
        for name in ("ReLU", "LeakyReLU", "ReLU6", "ELU", "GELU", "SiLU", "Hardswish", "Sigmoid", "Tanh")
    },
    "conv": lambda nn: nn.Conv2d(2, 3, 3),
    "conv without bias": lambda nn: nn.Conv2d(2, 3, 3, bias=False, padding=1, padding_mode="reflect"),
    "batch norm": lambda nn: nn.BatchNorm2d(2),
    "batch norm without affine": lambda nn: nn.BatchNorm2d(2, affine=False).eval(),
    "max pool": lambda nn: nn.MaxPool2d(2),
    "average pool": lambda nn: nn.AvgPool2d(2),
    "container": lambda nn: nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(inplace=True)),
}


@pytest.mark.parametrize("program", EXPECTED_RESULTS)
def test_expected_results_are_pytorchs(program):
    assert program(torch) == EXPECTED_RESULTS[program]


def test_private_names_are_pytorchs():
    assert set(dir(torch.nn.Conv2d(1, 1, 1))) >= PYTORCH_PRIVATE_NAMES


def record_legacy_hook(library, layer):
    gradients = []

    def clamp_gradient(module, grad_input, grad_output):
        gradients.extend([*grad_input, *grad_output])
        return (grad_input[0].clamp(min=0), *grad_input[1:])

    layer.register_backward_hook(clamp_gradient)
    x = library.tensor(np.random.default_rng(0).standard_normal((2, 2, 4, 4), np.float32), requires_grad=True)
    (layer(x) - 0.3).pow(3).sum().backward()
    return [None if gradient is None else gradient.numpy() for gradient in (*gradients, x.grad)]


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("name", LAYERS)
def test_legacy_backward_hook(name):
    torch.manual_seed(0)
    layer, reference = LAYERS[name](lamina.nn), LAYERS[name](torch.nn)
    layer.load_state_dict({key: value.numpy() for key, value in reference.state_dict().items()})
    for actual, expected in zip(record_legacy_hook(lamina, layer), record_legacy_hook(torch, reference), strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
