"""An image's prediction depends on that image and on the module as it is now, and on nothing else."""

import numpy as np
import pytest
from classifier_cases import CLASSES, SHAPE, Function, compute_outputs, make_batch, make_classifier, make_images

import lamina
from lamina import nn
from lamina.capture.batch_independence import check_sample_independence
from lamina.capture.tracer import trace_module
from lamina.classifier import Classifier
from lamina.data import Preprocessing
from lamina.errors import CaptureError

MIXING_LAYERS = {
    "batch statistics": lambda: nn.BatchNorm2d(3, track_running_stats=False),
    "mean": lambda: Function(lambda x: x - x.mean(0)),
    "global maximum": lambda: Function(lambda x: lamina.where(x.max() > 1e9, x / 255, x)),
    "softmax": lambda: nn.Softmax(0),
    "transposed": lambda: Function(lambda x: x.transpose(0, 2).softmax(2).transpose(0, 2)),
    "cumulative sum": lambda: Function(lambda x: x.cumsum(0)),
    "flip": lambda: Function(lambda x: x + x.flip(0)),
    "first image": lambda: Function(lambda x: x - x[:1]),
    "attention": lambda: Function(lambda x: (x.flatten(1) @ x.flatten(1).T / 400) @ x.flatten(1)),
    "wrong view": lambda: Function(lambda x: x.permute(1, 0, 2, 3).reshape(x.shape)),
}


def make_classifier_from_layer(layer):
    lamina.manual_seed(0)
    module = nn.Sequential(layer, nn.Flatten(), nn.Linear(3 * 11 * 14, len(CLASSES))).eval()
    return Classifier(module, CLASSES, Preprocessing(SHAPE[1:]))


@pytest.mark.parametrize("name", MIXING_LAYERS)
def test_a_module_that_mixes_images_is_rejected(name, tmp_path):
    model = make_classifier_from_layer(MIXING_LAYERS[name]())
    with pytest.raises(CaptureError, match="other"):
        model.predict(make_images(1))
    with pytest.raises(CaptureError, match="other"):
        lamina.freeze(model.module)(make_batch(4))
    with pytest.raises(CaptureError):
        model.save(tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(lamina.cat([x, x.flip(3)]).tanh().chunk(2)),
        lambda x: lamina.stack([image.relu() for image in x]),
        lambda x: (x.transpose(0, 1) * 2).transpose(0, 1),
    ],
)
def test_moving_the_batch_axis_without_mixing_is_accepted(function):
    model, image = make_classifier_from_layer(Function(function)), make_images(1)[0]
    logits = compute_outputs(model.module, model.preprocessing(image)[None])[0]
    assert model.predict(image).probability == pytest.approx(np.exp(logits).max() / np.exp(logits).sum(), rel=1e-4)


def test_freeze_accepts_a_result_that_is_not_per_sample():
    np.testing.assert_allclose(lamina.freeze(Function(lambda x: x.sum(0)))(np.ones((5, 2))), [5, 5])


@pytest.mark.parametrize("name", ["blocks", "norms", "view", "resizing"])
def test_common_layers_are_proved_independent_without_running(name):
    batches = []
    check_sample_independence(trace_module(make_classifier(name).module, (4, *SHAPE)), batches.append)
    assert batches == []


@pytest.mark.parametrize("function", [lambda x: x / len(x), lambda x: x.flip(3) if len(x) == 1 else x])
def test_a_prediction_that_depends_on_the_padding_is_rejected(function):
    with pytest.raises(CaptureError, match="batch sizes 1 and 64"):
        make_classifier_from_layer(Function(function)).predict(make_images(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if len(x) < 8 else x,
        lambda x: x * 2 if len(x) % 2 == 0 else x,
        lambda x: x * 2 if len(x) == 5 else x,
        lambda x: x * 2 if len(x) == 500 else x,
        lambda x: x * (2 if len(x) > 1000 else 3),
    ],
)
def test_a_batch_size_branch_is_not_lost_in_saving(function, tmp_path):
    with pytest.raises(CaptureError, match="batch size"):
        make_classifier_from_layer(Function(function)).save(tmp_path / "model.safetensors")


def test_squeeze_can_be_saved(tmp_path):
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), Function(lambda x: x.squeeze()), nn.Linear(3, 4), nn.Softmax(1))
    model = Classifier(module, CLASSES, Preprocessing(SHAPE[1:]))
    model.save(tmp_path / "model.safetensors")
    assert lamina.load(tmp_path).predict(make_images(1)) == model.predict(make_images(1))


def test_a_changed_attribute_of_a_built_in_layer_takes_effect():
    model = make_classifier_from_layer(nn.Hardtanh())
    model.predict(make_images(1))
    model.module[0].max_val = 0.25
    assert model.predict(make_images(1)) == make_classifier_from_layer(nn.Hardtanh(-1, 0.25)).predict(make_images(1))


def test_changed_state_outside_the_module_takes_effect():
    config = {"gain": 1.0, "mask": np.ones(SHAPE, np.float32)}
    layer = Function(lambda x: x * config["gain"] * lamina.tensor(config["mask"]))
    model = make_classifier_from_layer(layer)
    results = [model.predict(make_images(1))]
    for change in (lambda: config.update(gain=3.0), lambda: config["mask"][0].fill(0)):
        change()
        results.append(model.predict(make_images(1)))
        assert results[-2] != results[-1] == make_classifier_from_layer(layer).predict(make_images(1))


@pytest.mark.parametrize("name", ["blocks", "shared"])
def test_an_unchanged_module_is_not_frozen_again(name):
    model = make_classifier(name)
    lamina.synchronize()
    model.predict(make_images(1))
    executable = model._get_executable()
    model.module.train()
    model.predict(make_images(1))
    assert model._get_executable() is executable


@pytest.mark.parametrize("name", ["blocks", "shared"])
def test_a_write_through_numpy_takes_effect(name):
    model, image = make_classifier(name), make_images(1)[0]
    bias = model.module[2].bias.detach().numpy()
    for index in 1, 3:
        bias[index] = 1000 * index
        assert model.predict(image).label == CLASSES[index]
