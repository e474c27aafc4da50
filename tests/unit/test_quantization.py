"""`lamina.quantize`, on small networks."""

import copy
import itertools

import numpy as np
import pytest
from optional_packages import import_onnxruntime

import lamina
from lamina import nn
from lamina.backends.reference import ReferencePlan
from lamina.core import scheduler
from lamina.errors import DataError, ModelError, SettingsError, ShapeError, UnsupportedError
from lamina.quantization import quantize, quantize_with_report
from lamina.utils.data import DataLoader, TensorDataset


def make_images(count, seed=0):
    random = np.random.default_rng(seed)
    return random.standard_normal((count, 3, 8, 8), np.float32) + random.standard_normal((count, 3, 1, 1), np.float32)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise, self.norm = nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.BatchNorm2d(32)
        self.dense = nn.Linear(32, 32)

    def forward(self, x):
        y = self.norm(self.depthwise(x)).permute(0, 2, 3, 1)
        return x + self.dense(y).permute(0, 3, 1, 2)


@pytest.fixture
def network():
    lamina.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), Block(), nn.Dropout(),
        nn.ConvTranspose2d(32, 32, 2, stride=2), nn.Conv2d(32, 64, 3, stride=2), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 5),
    )  # fmt: skip
    for norm in module[1], module[3].norm:
        for values in norm.weight, norm.bias, norm.running_mean:  # with negative gains
            nn.init.normal_(values)
        nn.init.uniform_(norm.running_var, 0.5, 2)
    return module


def measure_error(original, quantized, images):
    expected, actual = lamina.freeze(original)(images), lamina.freeze(quantized)(images)
    return np.sqrt(np.mean((actual - expected) ** 2) / expected.var(0).mean())


def list_int8_weights(module):
    return [name for name, value in module.state_dict().items() if value.dtype == lamina.int8]


def test_weights_are_int8_batch_norm_is_folded_and_the_original_is_unchanged(network):
    state = copy.deepcopy(network.state_dict())
    result = quantize_with_report(network, [make_images(20), lamina.tensor(make_images(12, 1))])
    assert list_int8_weights(result.module) == [f"{x}.weight" for x in (0, "3.depthwise", "3.dense", 5, 6, 10)]
    assert not any("running" in name for name in result.module.state_dict())
    assert result[2:] == (32, 6, 6, 3)
    assert 0 < measure_error(network, result.module, make_images(32, 2)) < 0.05
    assert network.training and all(lamina.equal(x, state[name]) for name, x in network.state_dict().items())


def test_the_reported_error_predicts_that_on_new_samples(network):
    result = quantize_with_report(network, [make_images(128)])
    assert measure_error(network, result.module, make_images(128, 1)) == pytest.approx(result.error, rel=0.25)


def test_kernels_match_the_reference_at_another_batch_size(network):
    quantized, images = quantize(network, [make_images(32)]), lamina.tensor(make_images(3, 1))
    with scheduler.use_backend(ReferencePlan):
        expected = quantized(images).numpy()
    np.testing.assert_allclose(quantized(images).numpy(), expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("max_error", [1e-2, 3e-3, 1e-9])
def test_a_lower_limit_leaves_layers_in_float32(network, max_error):
    images = make_images(12)  # too few to hold any out, so the limit applies to exactly these
    result = quantize_with_report(network, [images], max_error=max_error)
    assert result.int8_weight_count + result.int8_input_count < 9
    assert measure_error(network, result.module, images) < 1.05 * max_error + 1e-5


def test_an_outlier_channel_is_equalized_with_the_others():
    lamina.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    with lamina.no_grad():
        module[0].bias[0] = 1000
        module[1].weight[:, 0] = 0
    samples = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    result = quantize_with_report(module, [samples])
    assert result.int8_input_count == 3 and measure_error(module, result.module, samples) < 0.05
    assert [name for name in result.module.state_dict() if name.startswith("1.") and "gain" in name] == ["1.input_gain"]


def test_only_the_input_that_amplifies_rounding_stays_float32():
    lamina.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    with lamina.no_grad():  # the first two layers add and cancel a large common term
        module[0].bias += 1000
        module[1].weight -= module[1].weight.mean(1, keepdim=True)
    result = quantize_with_report(module, [samples := lamina.randn(64, 32)])
    assert result.int8_input_count == 2 and measure_error(module, result.module, samples) < 0.05


def test_an_onnx_model_can_be_quantized_and_round_trips_as_qdq(network, tmp_path):
    onnxruntime, images, path = import_onnxruntime(), make_images(32), tmp_path / "model.onnx"
    lamina.onnx.export(network.eval(), (lamina.tensor(images),), path, input_names=["x"])
    float_size, quantized = path.stat().st_size, quantize(lamina.onnx.load(path), [(images, np.zeros(32))])
    assert measure_error(network, quantized, images) < 0.05
    lamina.onnx.export(quantized, (lamina.tensor(images),), path, input_names=["x"])
    assert path.stat().st_size < 0.4 * float_size
    assert measure_error(quantized, lamina.onnx.load(path), images) < 0.01
    expected, (actual,) = lamina.freeze(quantized)(images), onnxruntime.InferenceSession(path).run(None, {"x": images})
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


def test_a_batch_norm_is_not_folded_into_a_result_that_has_another_reader():
    class TwoReaders(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)
            nn.init.constant_(self.norm.weight, 5)

        def forward(self, x):
            y = self.conv(x)
            return self.norm(y) + y + self.conv(x * x)

    module = TwoReaders()
    assert measure_error(module, quantize(module, [make_images(8)]), make_images(8)) < 0.02


def test_a_loader_may_yield_several_inputs_and_labels_and_the_module_several_outputs():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(32, 4, 3)

        def forward(self, signal, offset, gain=2):
            y = self.conv(signal) * gain
            return y, y.mean(2) + offset, y.argmax(1)

    module, signals, offsets = Pair(), lamina.randn(10, 32, 9), lamina.randn(10, 4)
    quantized = quantize(module, DataLoader(TensorDataset(signals, offsets, lamina.arange(10)), batch_size=4))
    for expected, actual in zip(module(signals, offsets)[:2], quantized(signals, offsets), strict=False):
        assert 0 < (actual - expected).abs().max().item() < 0.1


def test_only_max_samples_are_read_from_an_endless_iterable(network):
    assert quantize_with_report(network, itertools.repeat(make_images(3)), max_samples=7).sample_count == 7


def test_the_result_has_input_gradients_but_cannot_train_or_be_quantized_again(network):
    quantized, images = quantize(network, [make_images(32)]), lamina.tensor(make_images(2), requires_grad=True)
    grads = [lamina.autograd.grad(module(images).sum(), images)[0] for module in (network.eval(), quantized)]
    assert (grads[0] - grads[1]).norm() < 0.2 * grads[0].norm()
    with pytest.raises(UnsupportedError, match="quantized already"):
        quantize(quantized, [make_images(2)])
    with pytest.raises(UnsupportedError, match="it is quantized"):
        quantized.train()(images)


@pytest.mark.parametrize(
    ("batches", "options", "error", "message"),
    [
        ([], {}, DataError, "no samples"),
        (make_images(2), {}, TypeError, r"Pass \[batch\]"),
        (["photo.jpg"], {}, TypeError, "not str"),
        ([{"image": make_images(2)}], {}, TypeError, "not dict"),
        ([make_images(2) * np.nan], {}, DataError, "NaN"),
        ([make_images(2), make_images(2)[..., 1:]], {}, ShapeError, "one input size"),
        ([make_images(2)], {"max_error": float("nan")}, SettingsError, "must be positive"),
    ],
)
def test_invalid_arguments_are_rejected_with_their_cause(network, batches, options, error, message):
    with pytest.raises(error, match=message):
        quantize(network, batches, **options)


def test_unsuitable_modules_are_rejected_with_their_cause(network):
    with pytest.raises(UnsupportedError, match="no float32 convolution"):
        quantize(nn.ReLU(), [make_images(2)])
    nn.init.constant_(network[6].weight, float("nan"))
    with pytest.raises(ModelError, match=r"6\.weight has NaN"):
        quantize(network, [make_images(2)])
