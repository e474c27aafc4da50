"""`run_version_1` was stopped after two of its five steps. Every later release must be able to finish it."""

import json
import shutil
from pathlib import Path

import numpy as np

import lamina
from lamina import nn
from lamina.training import run_training


def build_network():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 2), nn.Flatten(), nn.Linear(2, 2)
    return nn.Sequential(*layers)


def make_data():
    images, labels = (np.arange(12 * 16) ** 2 % 251).astype(np.uint8).reshape(12, 4, 4), np.arange(12) % 2
    return {"train": (images[:8], labels[:8]), "validation": (images[8:], labels[8:])}


def test_the_run_resumes_to_the_same_result(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("run_version_1"), tmp_path / "run")
    result = run_training(make_data(), model=build_network(), out=directory, resume=True, quiet=True)
    assert result.summary["steps"] == 5
    np.testing.assert_allclose(result.evaluation.losses, [0.42852, 0.52362, 0.4236, 0.76564], rtol=1e-3)


def test_stored_keys_are_those_of_version_1(tmp_path):
    def list_keys(directory):
        """Omits the settings that are newer than the fixture."""
        state = lamina.load(directory / "checkpoint.safetensors")["state"]
        settings = json.loads((directory / "settings.json").read_text("utf-8"))
        return [set(record) - {"device", "precision", "views"} for record in (state, state["tally"], settings)]

    original = Path(__file__).with_name("run_version_1")
    run_training(make_data(), model=build_network(), settings=original, out=tmp_path, quiet=True)
    assert list_keys(tmp_path) == list_keys(original)
    assert list(json.loads((tmp_path / "split.json").read_text("utf-8"))) == ["train", "validation"]
    (row, *_) = lamina.load(tmp_path / "checkpoint.safetensors")["state"]["history"]
    assert " ".join(row) == (
        "epoch steps size lr loss accuracy validation_loss validation_accuracy validation_images "
        "images_per_second seconds"
    )
