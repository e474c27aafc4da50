"""Each layer has PyTorch's state, outputs and gradients, in training and evaluation mode."""

import inspect

import numpy as np
import pytest
import torch

import lamina

IMAGES, SEQUENCES = (3, 6, 9, 11), (3, 6, 13)
DEFAULT_CONSTRUCTED = (
    "ReLU ReLU6 SiLU Mish SELU Hardsigmoid Hardswish Sigmoid LogSigmoid Tanh GELU Identity Flatten PReLU"
)


def make_case(name, shape, *args, **options):
    return pytest.param(name, shape, args, options, id=f"{name}{args}{options or ''}")


LAYERS = [
    *(make_case(name, IMAGES) for name in DEFAULT_CONSTRUCTED.split()),
    make_case("LeakyReLU", IMAGES, 0.3),
    make_case("ELU", IMAGES, 0.7),
    make_case("Hardtanh", IMAGES, -0.5, 2.0),
    make_case("GELU", IMAGES, "tanh"),
    make_case("Softplus", IMAGES, 2.0, 3.0),
    make_case("Softmax", IMAGES, 1),
    make_case("LogSoftmax", IMAGES, -1),
    make_case("PReLU", IMAGES, 6),
    make_case("Dropout", IMAGES, 0.0),
    make_case("Dropout1d", SEQUENCES, 0.0),
    make_case("Dropout2d", IMAGES, 0.0),
    make_case("Linear", SEQUENCES, 13, 5),
    make_case("Linear", (4, 7), 7, 17, bias=False),
    make_case("Conv2d", IMAGES, 6, 4, (3, 2), (2, 1), (1, 2), (1, 2), 2),
    make_case("Conv2d", IMAGES[1:], 6, 4, 3, padding="valid", bias=False),
    make_case("Conv1d", SEQUENCES, 6, 9, 4, 2, 1, 2, 3),
    *(
        row
        for mode in ("zeros", "reflect", "replicate", "circular")
        for row in (
            make_case("Conv2d", IMAGES, 6, 5, (4, 3), padding="same", dilation=(1, 2), padding_mode=mode),
            make_case("Conv2d", IMAGES, 6, 5, 3, 2, (1, 2), padding_mode=mode),
            make_case("Conv1d", SEQUENCES, 6, 5, 4, padding="same", padding_mode=mode),
        )
    ),
    make_case("ConvTranspose2d", IMAGES, 6, 4, (3, 4), (2, 3), (1, 0), (1, 2), 2, True, (2, 1)),
    make_case("ConvTranspose1d", SEQUENCES, 6, 4, 3, 2, 1, 1),
    make_case("MaxPool2d", IMAGES, 2),
    make_case("MaxPool2d", IMAGES, (3, 2), 2, 1, 1, False, True),
    make_case("MaxPool1d", SEQUENCES, 3, 2, 1, 2, ceil_mode=True),
    make_case("AvgPool2d", IMAGES, 3, 2, 1, True, False),
    make_case("AvgPool1d", SEQUENCES, 4, 3, 1, True, False),
    make_case("AdaptiveAvgPool2d", IMAGES, (4, None)),
    make_case("AdaptiveAvgPool1d", SEQUENCES, 5),
    make_case("AdaptiveMaxPool2d", IMAGES, (3, 1)),
    make_case("AdaptiveMaxPool1d", SEQUENCES, 1),
    make_case("BatchNorm2d", IMAGES, 6, 0.01, 0.3),
    make_case("BatchNorm2d", IMAGES, 6, momentum=None),
    make_case("BatchNorm2d", IMAGES, 6, affine=False),
    make_case("BatchNorm2d", IMAGES, 6, track_running_stats=False),
    make_case("BatchNorm1d", SEQUENCES, 6),
    make_case("BatchNorm1d", (9, 6), 6),
    make_case("InstanceNorm2d", IMAGES, 6),
    make_case("InstanceNorm2d", IMAGES[1:], 6, affine=True),
    make_case("InstanceNorm1d", SEQUENCES, 6, 0.01, 0.3, True, True),
    make_case("LayerNorm", IMAGES, [9, 11], 0.01),
    make_case("LayerNorm", IMAGES, 11, bias=False),
    make_case("GroupNorm", IMAGES, 2, 6, 0.01),
    make_case("LocalResponseNorm", IMAGES, 4, 0.5, 0.6, 2.0),
    make_case("Flatten", IMAGES, 0, 2),
    make_case("Unflatten", IMAGES, 1, (2, 3)),
    make_case("PixelShuffle", (2, 8, 3, 5), 2),
    make_case("PixelUnshuffle", (2, 3, 4, 6), 2),
    make_case("Upsample", IMAGES, scale_factor=2),
    make_case("Upsample", IMAGES, (13, 7), None, "bilinear", False),
    make_case("UpsamplingNearest2d", IMAGES, 12),
    make_case("UpsamplingBilinear2d", IMAGES, scale_factor=2),
    make_case("Unfold", IMAGES, (2, 3), 2, 1, (1, 2)),
    make_case("Fold", (2, 12, 12), (4, 5), 2),
    make_case("ConstantPad1d", SEQUENCES, (1, 2), 3.5),
    make_case("ConstantPad2d", IMAGES, 2, 3.5),
    *(make_case(f"{kind}Pad1d", SEQUENCES, 2) for kind in ("Zero", "Reflection", "Replication", "Circular")),
    *(make_case(f"{kind}Pad2d", IMAGES, (1, 2, 3, 0)) for kind in ("Zero", "Reflection", "Replication", "Circular")),
]


def assert_close(actual, expected):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.detach().numpy(), expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "shape", "args", "options"), LAYERS)
def test_layer(name, shape, args, options):
    rng = np.random.default_rng(0)
    layer, reference = (getattr(library.nn, name)(*args, **options) for library in (lamina, torch))
    assert list(layer.state_dict()) == list(reference.state_dict())
    for key, value in reference.state_dict().items():
        value.copy_(torch.tensor(rng.uniform(0.5 if "var" in key or "num" in key else -2, 3, value.shape)))
    layer.load_state_dict({key: value.numpy() for key, value in reference.state_dict().items()})
    for training in True, True, False:
        values = rng.normal(0.5, 3, shape).astype(np.float32)
        x, torch_x = lamina.tensor(values, requires_grad=True), torch.tensor(values, requires_grad=True)
        y, torch_y = layer.train(training)(x), reference.train(training)(torch_x)
        upstream = rng.normal(size=torch_y.shape).astype(np.float32)
        y.backward(lamina.tensor(upstream))
        torch_y.backward(torch.tensor(upstream))
        assert_close(y, torch_y)
        assert_close(x.grad, torch_x.grad)
    for actual, expected in zip(layer.parameters(), reference.parameters(), strict=True):
        assert_close(actual.grad, expected.grad)
    for actual, expected in zip(layer.buffers(), reference.buffers(), strict=True):
        assert_close(actual, expected)


def test_transposed_convolution_with_output_size():
    layer, reference = (library.nn.ConvTranspose2d(2, 3, 3, stride=(3, 2), padding=1) for library in (lamina, torch))
    layer.load_state_dict({key: value.numpy() for key, value in reference.state_dict().items()})
    x = torch.randn(1, 2, 4, 5)
    for size in (10, 9), (12, 10), (1, 3, 11, 9):
        assert_close(layer(lamina.tensor(x.numpy()), output_size=size), reference(x, output_size=size))


WEIGHTS = np.array([0.5, 2, 1, 3, 0.1], np.float32)
LOSSES = [
    ("MSELoss", "real", {"size_average": False}),
    ("L1Loss", "real", {"reduce": False}),
    ("SmoothL1Loss", "real", {"beta": 0.3}),
    ("HuberLoss", "real", {"delta": 0.3, "reduction": "sum"}),
    ("KLDivLoss", "real", {"reduction": "batchmean"}),
    ("BCELoss", "real", {"weight": WEIGHTS}),
    ("BCEWithLogitsLoss", "real", {"weight": WEIGHTS, "pos_weight": WEIGHTS[::-1].copy(), "reduction": "none"}),
    ("NLLLoss", "classes", {"weight": WEIGHTS, "ignore_index": 2}),
    ("CrossEntropyLoss", "classes", {"weight": WEIGHTS, "ignore_index": 2, "label_smoothing": 0.2}),
    ("CrossEntropyLoss", "real", {"reduction": "sum"}),
]


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize(("name", "kind", "options"), LOSSES)
def test_loss(name, kind, options):
    logits, real = np.random.default_rng(0).uniform(0.05, 0.95, (2, 7, 5)).astype(np.float32)
    target = real if kind == "real" else np.arange(7) % 5
    results = []
    for library in lamina, torch:
        arguments = {
            key: library.tensor(value) if isinstance(value, np.ndarray) else value for key, value in options.items()
        }
        results.append(getattr(library.nn, name)(**arguments)(library.tensor(logits), library.tensor(target)))
    assert_close(*results)


@pytest.mark.parametrize("name", sorted(set(lamina.nn.__all__) & set(torch.nn.modules.__all__)))
def test_positional_arguments_and_defaults(name):
    def get_positional_parameters(library):
        parameters = inspect.signature(getattr(library.nn, name).__init__).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    actual, expected = get_positional_parameters(lamina), get_positional_parameters(torch)
    assert actual == expected[: len(actual)]


INITIALIZERS = [
    ("xavier_uniform_", {"gain": 2}),
    ("xavier_normal_", {}),
    ("kaiming_uniform_", {"a": 0.5}),
    ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ("trunc_normal_", {"mean": 0.5, "std": 2, "a": -1, "b": 5}),
    ("orthogonal_", {"gain": 3}),
    ("dirac_", {"groups": 2}),
]
QUANTILES = [0.02, 0.25, 0.5, 0.75, 0.98]


@pytest.mark.parametrize(("name", "options"), INITIALIZERS)
def test_initialization_has_the_same_distribution(name, options):
    torch.manual_seed(0), lamina.manual_seed(0)
    actual, expected = (
        getattr(lib.nn.init, name)(lib.empty(120, 50, 3, 3), **options).numpy() for lib in (lamina, torch)
    )
    np.testing.assert_allclose(
        np.quantile(actual, QUANTILES), np.quantile(expected, QUANTILES), atol=0.06 * expected.std()
    )
    if name == "dirac_":
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_default_initialization_has_the_same_range(name):
    torch.manual_seed(0), lamina.manual_seed(0)
    actual, expected = (getattr(library.nn, name)(40, 600, 3, groups=2).state_dict() for library in (lamina, torch))
    for key, value in expected.items():
        assert np.abs(actual[key].numpy()).max() == pytest.approx(value.abs().max().item(), rel=0.02)
