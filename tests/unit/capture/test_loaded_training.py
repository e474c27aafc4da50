"""A loaded module in training mode computes as the original does, or raises."""

import copy
import pickle
import random

import numpy as np
import pytest
from classifier_cases import CLASSES, SHAPE, Function, compute_outputs, make_batch

import lamina
from lamina import models, nn
from lamina.capture.head import find_head, find_weighted_layers, resize_head
from lamina.classifier import Classifier
from lamina.core import safetensors_io
from lamina.data import Preprocessing
from lamina.errors import ModelError, UnsupportedError
from lamina.models.compact import Compact
from lamina.nn import functional as F


class Stochastic(nn.Module):
    """The head is registered first, and the dropout's input has a second consumer."""

    def __init__(self):
        self.head = nn.Linear(4, 4)
        self.conv, self.dropout = nn.Conv2d(3, 4, 3), nn.Dropout2d(0.3)
        self.norm, self.average = nn.BatchNorm2d(4, momentum=0.4), nn.BatchNorm1d(4, momentum=None, affine=False)

    def forward(self, x):
        x = self.norm(self.conv(x))
        branch = self.dropout(x).tanh()
        if self.training:
            branch = branch * (lamina.rand(len(x), 1, 1, 1) < 0.7)
        return self.head(F.dropout(self.average((x + branch).amax((2, 3))), 0.2, self.training))


class Gain(nn.Module):
    def __init__(self, function):
        self.function, self.step_count = function, 0

    def forward(self, x):
        return self.function(self, x) if self.training else x


def count_steps(layer, x):
    layer.step_count += 1
    return x * (1 + (layer.step_count > 1000))


def reload_module(module, directory, *, is_legacy=False, shape=SHAPE):
    path = directory / "model.safetensors"
    Classifier(module, CLASSES, Preprocessing(shape[1:])).save(path)
    if is_legacy:
        stored = safetensors_io.read_file(path, {})
        del stored.record["training"]
        safetensors_io.write_file(path, stored.kind, stored.version, stored.arrays, stored.record)
    return lamina.load(path).module


def train_steps(module, images):
    lamina.manual_seed(1)
    optimizer = lamina.optim.SGD(module.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(module(lamina.tensor(images)), lamina.arange(len(images)) % 4).backward()
        optimizer.step()
    return {name: np.array(value) for name, value in module.state_dict().items()}


def assert_same_training(loaded, original, images):
    actual, expected = train_steps(loaded, images), train_steps(original, images)
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("evaluation_layer", [None, "norm", "dropout"])
def test_statistics_dropout_and_stochastic_depth_match(evaluation_layer, tmp_path):
    original = Stochastic()
    loaded = pickle.loads(pickle.dumps(reload_module(reload_module(original, tmp_path), tmp_path)))
    for module in loaded.train(), original.train():
        if evaluation_layer:
            module.get_submodule(evaluation_layer).eval()
    assert_same_training(loaded, original, make_batch(6))


def test_dropout_can_be_enabled_alone(tmp_path):
    original = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(3 * 11 * 14, 4)).eval()
    loaded, results = reload_module(original, tmp_path), []
    for module in original, loaded:
        module.get_submodule("1").train()
        lamina.manual_seed(0)
        results.append(compute_outputs(module, make_batch(6)))
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_enabling_a_dropout_whose_input_is_shared_raises(tmp_path):
    loaded = reload_module(Stochastic(), tmp_path)
    loaded.dropout.train()
    with pytest.raises(UnsupportedError, match="that of its parent"):
        compute_outputs(loaded, make_batch(2))


def test_saving_changes_neither_the_module_nor_the_random_state(tmp_path):
    module = Stochastic()
    state, rng_state = copy.deepcopy(module.state_dict()), np.array(lamina.get_rng_state())
    loaded = reload_module(module, tmp_path)
    np.testing.assert_array_equal(lamina.get_rng_state(), rng_state)
    for name, value in state.items():
        np.testing.assert_array_equal(module.state_dict()[name], value)
        np.testing.assert_array_equal(loaded.state_dict()[name], value)


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: Function(lambda x: x.detach() + x),
        lambda: nn.InstanceNorm2d(3, track_running_stats=True),
        lambda: Gain(lambda layer, x: x * (1 + (random.random() < 1e-9))),
        lambda: Gain(lambda layer, x: x * (1 + (lamina.rand(1).item() < 1e-9))),
        lambda: Gain(count_steps),
    ],
)
def test_training_that_a_graph_cannot_store_raises(make_layer, tmp_path):
    original = nn.Sequential(nn.Conv2d(3, 3, 1), make_layer(), nn.Flatten(), nn.Linear(3 * 11 * 14, 4)).eval()
    loaded = reload_module(reload_module(original, tmp_path), tmp_path)
    np.testing.assert_array_equal(compute_outputs(loaded, make_batch(2)), compute_outputs(original, make_batch(2)))
    with pytest.raises(UnsupportedError, match="original class"):
        compute_outputs(loaded.train(), make_batch(2))


def test_a_legacy_file_of_a_built_in_network_trains(tmp_path):
    original = Compact(SHAPE, 4, 4)
    assert_same_training(reload_module(original, tmp_path, is_legacy=True).train(), original, make_batch(4))


@pytest.mark.parametrize("name", ["resnet18", "resnet20", "preact-resnet20", "googlenet", "lenet"])
def test_a_legacy_file_of_the_zoo_has_the_original_settings(name, tmp_path):
    original = models.create(name, num_classes=4, in_channels=3)
    loaded = reload_module(original, tmp_path, is_legacy=True, shape=(3, 32, 32))
    assert loaded.train()(lamina.zeros(2, 3, 32, 32)).shape == (2, 4)
    for path, layer in original.named_modules():
        if isinstance(layer, nn.BatchNorm | nn.Dropout):
            assert repr(loaded.get_submodule(path)) == repr(layer)


def test_a_legacy_file_of_an_unknown_class_raises(tmp_path):
    with pytest.raises(UnsupportedError, match="Stochastic"):
        compute_outputs(reload_module(Stochastic(), tmp_path, is_legacy=True).train(), make_batch(2))


def test_the_head_is_the_last_layer_to_run():
    module = Stochastic()
    assert find_weighted_layers(module, SHAPE) == [module.conv, module.head]
    assert find_head(module, SHAPE) == [module.head]


@pytest.mark.parametrize(
    "make_module",
    [Stochastic, lambda: nn.Sequential(nn.Dropout(), nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())],
)
def test_a_resized_head_keeps_the_selected_rows(make_module, tmp_path):
    original = make_module().eval()
    expected = np.pad(compute_outputs(original, make_batch(2))[:, [2, 0, 3]], [(0, 0), (0, 2)])
    for module in reload_module(original, tmp_path), original:
        resize_head(module, SHAPE, [2, 0, 3, None, None])
        np.testing.assert_allclose(compute_outputs(module, make_batch(2)), expected, atol=1e-6)
        assert compute_outputs(module.train(), make_batch(2)).shape == (2, 5)


def test_a_head_that_cannot_be_resized_is_left_unchanged():
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 11 * 14, 4), nn.BatchNorm1d(4))
    with pytest.raises(ModelError, match="number of classes"):
        resize_head(module, SHAPE, [0, None])
    assert module[1].weight.shape[0] == 4
