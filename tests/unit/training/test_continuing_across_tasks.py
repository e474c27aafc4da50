"""What a run inherits from a parent of another task, or from a regressor that outputs its targets' units."""

import numpy as np
import pytest

import lamina
from lamina import nn
from lamina.data import Preprocessing
from lamina.errors import SettingsError
from lamina.training import run_training

LEVELS = np.linspace(10, 200, 40)
IMAGES = (LEVELS[:, None, None] + np.random.default_rng(0).uniform(0, 50, (40, 8, 12))).astype(np.uint8)
MASSES = 5000 + IMAGES.mean((1, 2)) / 255 * 100
TAGS = [["bright"] if level > 100 else ["dark", "dim"] for level in LEVELS]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_module(output_count):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, output_count))


def make_preprocessing(fit):
    return Preprocessing(size=(8, 8), channels=1, mean=(0.0,), std=(1.0,), fit=fit)


def continue_training(parent, labels, **options):
    parent.save("parent.safetensors")
    return run_training((IMAGES, labels), model="parent.safetensors", epochs=1, quiet=True, **options)


@pytest.mark.parametrize("labels", [MASSES, TAGS], ids=["regression", "multilabel"])
def test_a_classifiers_center_crop_is_not_inherited_by_another_task(labels):
    parent = lamina.Classifier(make_module(2), ["a", "b"], make_preprocessing("crop"))
    assert continue_training(parent, labels).classifier.preprocessing.fit == "stretch"
    assert continue_training(parent, labels, fit="pad").classifier.preprocessing.fit == "pad"


def test_fit_is_inherited_within_a_task():
    parent = lamina.Regressor(make_module(1), ["target"], make_preprocessing("pad"), mean=[5000], std=[10])
    regressor = continue_training(parent, MASSES).classifier
    assert regressor.preprocessing.fit == "pad" and regressor.task.std[0] == pytest.approx(MASSES.std(), rel=0.2)


def test_a_regressor_that_outputs_units_is_not_standardized_again():
    module = make_module(1)
    module[2].load_state_dict({"weight": np.float32([[100]]), "bias": np.float32([5000])})
    parent = lamina.Regressor(module, ["target"], make_preprocessing("stretch"))
    result = continue_training(parent, MASSES, out="run")
    assert result.evaluation.mae < 1
    assert run_training((IMAGES, MASSES), out="run", resume=True, quiet=True).evaluation.mae == result.evaluation.mae
    assert lamina.train((IMAGES, MASSES), model=parent, epochs=1, quiet=True).evaluate((IMAGES, MASSES)).mae < 1


def test_a_segmenter_cannot_continue_on_labels():
    parent = lamina.Segmenter(nn.Conv2d(1, 2, 1), ["a", "b"], make_preprocessing("tile"))
    with pytest.raises(SettingsError, match="is a segmentation model, so regression data"):
        continue_training(parent, MASSES)


def test_balance_is_refused_where_it_would_have_no_effect():
    with pytest.raises(SettingsError, match="more than one stratum"):
        lamina.train((IMAGES[:15], MASSES[:15]), model=make_module(1), balance=True, quiet=True)
