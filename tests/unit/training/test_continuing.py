"""Training from a trained model, and finding the head."""

import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from rank_scenarios import call_at_batch, copy_weights

import lamina
from lamina import nn
from lamina.errors import ModelError, SettingsError
from lamina.training import run_training

# The weights stay as they are, to rounding.
NO_LEARNING = {"epochs": 1, "freeze": "body", "lr": 1e-12, "head_lr": 1e-12}


@pytest.fixture(autouse=True)
def use_temp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lamina.training.run.write_report", mock.Mock())


def make_data(class_names, seed=0, images_per_class=10, side=8):
    """Noise with a bright band, whose row the class name sets. Each seed also has its own mean."""
    labels = list(class_names) * images_per_class
    images = np.random.default_rng(seed).integers(0, 60 + 10 * seed, (len(labels), side, side), np.uint8)
    for image, label in zip(images, labels, strict=True):
        row = 2 * "abcd".index(label)
        image[row : row + 2] += 150
    return images, labels


def write_images(root, data, prefix=""):
    for index, (image, label) in enumerate(zip(*data, strict=True)):
        Path(root, label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(root, label, f"{prefix}{index}.png"))
    return root


def train_quietly(data, **options):
    return run_training(data, **{"quiet": True, "flip": False} | options)


def train_parent(data, out="parent", **options):
    return train_quietly(data, out=out, **{"width": 4, "epochs": 2} | options)


def read_split_pixels(result, split):
    names = json.loads((result.folder / "split.json").read_text("utf-8")).get(split, [])
    return {Image.open(name).tobytes() for name in names}


def remove_fingerprints(run):
    """Makes the model file like one from lamina 0.1."""
    classifier = lamina.load(run)
    classifier.training_fingerprints = None
    classifier.save(Path(run, "model.safetensors"))


@pytest.mark.parametrize(
    "make_options",
    [
        lambda: {"model": "parent"},
        lambda: {"model": Path("parent/model.safetensors")},
        lambda: {"weights": "parent/model.safetensors"},
        lambda: {"model": lamina.load("parent")},
        lambda: {"model": lamina.load("parent").module},
    ],
    ids=["run", "file", "weights", "classifier", "module"],
)
def test_preprocessing_and_head_rows_are_kept_by_class_name(make_options):
    parent = train_parent(make_data("bcd")).classifier
    result = train_quietly(make_data("abd", seed=3), **make_options(), **NO_LEARNING)
    child = lamina.load(result.folder)
    assert (child.classes, child.preprocessing) == (["a", "b", "d"], parent.preprocessing)
    inputs = lamina.tensor(make_data("bd", images_per_class=1)[0][:, None] / np.float32(64))
    expected, actual = (classifier.module(inputs).detach().numpy() for classifier in (parent, child))
    assert np.abs(expected).max(axis=0).min() > 1e-2
    np.testing.assert_allclose(actual, np.c_[np.zeros(2), expected[:, [0, 2]]], atol=1e-4)


def test_a_new_class_is_learned_and_the_parent_classifier_is_unchanged():
    parent = train_parent(make_data("ab")).classifier
    expected = copy_weights(parent.module)
    result = train_quietly(make_data("abc", seed=1), model=parent, epochs=30)
    assert result.summary["accuracy"] == 1
    np.testing.assert_equal(copy_weights(parent.module), expected)


def test_a_wrapped_module_keeps_its_preprocessing_unless_its_input_changed():
    parent = train_parent(make_data("ab")).classifier
    images, labels = make_data("abc", seed=3)
    wrapper = nn.Sequential(lamina.load("parent").module, nn.Linear(2, 3))
    assert train_quietly((images, labels), model=wrapper, epochs=1).classifier.preprocessing == parent.preprocessing
    adapter = nn.Sequential(nn.Conv2d(5, 1, 1), lamina.load("parent").module, nn.Linear(2, 3))
    result = train_quietly((np.stack([images] * 5, -1), labels), model=adapter, epochs=1)
    assert result.classifier.preprocessing.channels == 5


def test_no_ancestors_training_image_is_scored_after_files_move():
    data = make_data("ab", images_per_class=20)
    grandparent = train_parent(write_images("first", data))
    trained = read_split_pixels(grandparent, "train")
    parent = train_quietly(write_images("second", make_data("ab", seed=1)), model="parent", epochs=1)
    trained |= read_split_pixels(parent, "train")
    shutil.copy(parent.summary["model"], "only.safetensors")
    for directory in "first", "second", "parent", parent.folder:
        shutil.rmtree(directory)
    write_images("third", data, prefix="renamed")
    write_images("third", make_data("ab", seed=1))
    child = train_quietly("third", model="only.safetensors", epochs=1, seed=7, validation=0.5)
    assert read_split_pixels(child, "train") == trained and read_split_pixels(child, "validation").isdisjoint(trained)

    result = train_quietly({"train": make_data("ab", seed=2), "test": data}, model="only.safetensors", epochs=1)
    assert result.summary["images"] == grandparent.summary["images"]


@pytest.mark.parametrize("change", ["copied", "moved"])
def test_a_parent_without_fingerprints_is_traced_through_its_split(change, monkeypatch):
    data = make_data("ab", images_per_class=20)
    expected = read_split_pixels(train_parent(write_images("first", data)), "validation")
    remove_fingerprints("parent")
    if change == "copied":
        write_images("elsewhere/second", data, prefix="renamed")
    else:
        shutil.move("first", "elsewhere/second")
    monkeypatch.chdir("elsewhere")
    child = train_quietly("second", model="../parent", epochs=1, seed=7, validation=0.5)
    assert read_split_pixels(child, "validation") == expected


def test_unknown_training_images_are_reported(capsys):
    train_parent(make_data("ab"))
    remove_fingerprints("parent")
    shutil.copy("parent/model.safetensors", "only.safetensors")
    train_quietly(make_data("ab"), model="only.safetensors", epochs=1, quiet=False)
    assert "its training images are unknown" in capsys.readouterr().err


def test_a_continued_run_resumes_without_its_parent():
    train_parent(make_data("bc"))
    data, options = make_data("abc", seed=1), {"model": "parent", "epochs": 3}
    expected = train_quietly(data, **options).classifier
    with call_at_batch(2, lambda: signal.raise_signal(signal.SIGINT), rank=0), pytest.raises(KeyboardInterrupt):
        train_quietly(data, out="child", **options)
    shutil.rmtree("parent")
    actual = train_quietly(data, out="child", resume=True, **options).classifier
    np.testing.assert_equal(copy_weights(actual.module), copy_weights(expected.module))
    np.testing.assert_equal(actual.training_fingerprints, expected.training_fingerprints)


def test_a_freeze_setting_is_not_stored_in_the_model():
    train_parent(make_data("ab"), freeze="body")
    assert all(parameter.requires_grad for parameter in lamina.load("parent").module.parameters())


def test_layers_that_the_file_marks_as_frozen_are_the_default_freeze():
    parent = train_parent(make_data("ab")).classifier
    parent.module.features.requires_grad_(False)
    parent.save("frozen.safetensors")
    first_weight = next(iter(copy_weights(parent.module)))
    for freeze, expected in (None, "features"), ("none", "none"):
        result = train_quietly(make_data("ab", seed=1), model="frozen.safetensors", freeze=freeze, epochs=1)
        assert result.summary["settings"]["freeze"] == expected
        before, after = (copy_weights(module)[first_weight] for module in (parent.module, result.classifier.module))
        assert np.array_equal(before, after) == (freeze is None)


def test_weights_with_a_zoo_name_allow_another_size():
    parent = train_quietly(make_data("bc", side=28), model="lenet-gap", epochs=1, out="parent").classifier
    child = train_quietly(
        make_data("abc", 1, side=28), model="lenet-gap", weights="parent", size=32, **NO_LEARNING
    ).classifier
    assert (child.preprocessing.size, child.preprocessing.mean) == ((32, 32), parent.preprocessing.mean)
    np.testing.assert_allclose(child.module.head.weight.tolist()[1:], parent.module.head.weight.tolist(), atol=1e-7)


@pytest.mark.parametrize(("class_names", "is_kept"), [("ab", True), ("abc", False)])
def test_a_state_dict_keeps_a_head_of_the_right_size(class_names, is_kept):
    lamina.save((source := lamina.models.create("lenet", num_classes=2)).state_dict(), "state.safetensors")
    child = train_quietly(make_data(class_names), model="lenet", weights="state.safetensors", **NO_LEARNING).classifier
    np.testing.assert_allclose(
        child.module.head.weight.tolist(), source.head.weight.tolist() if is_kept else 0, atol=1e-7
    )


def test_settings_that_contradict_the_parent_are_refused():
    train_parent(data := make_data("ab"))
    for options, error_type, message in [
        ({"model": "parent", "size": 16}, SettingsError, "takes 8x8 images"),
        ({"model": "parent", "width": 8}, SettingsError, "width cannot change"),
        ({"model": "parent", "pretrained": False}, SettingsError, "contradicts"),
        ({"model": "parent", "weights": "parent"}, SettingsError, "its own weights"),
        ({"model": "lenet", "weights": "parent"}, ModelError, "Compact that is not lenet"),
        ({"model": "runs/absent-1"}, ModelError, "no model at"),
        ({"model": "parent/checkpoint.safetensors"}, ModelError, "without a network"),
    ]:
        with pytest.raises(error_type, match=message):
            train_quietly(data, **options)
    assert not Path("runs").exists()


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.output = nn.Linear(8, 2)
        self.stem, self.hidden = nn.Conv2d(1, 2, 3), nn.Linear(72, 8)
        self.unused = nn.Linear(8, 2)

    def forward(self, images):
        return self.output(self.hidden(self.stem(images).flatten(1)).tanh())


@pytest.mark.parametrize("options", [{"freeze": "body"}, {"lr": 1e-12, "head_lr": 0.01}], ids=["freeze", "head_lr"])
def test_the_head_is_the_last_layer_of_the_forward_pass(options):
    module = HeadFirst()
    before = {name: values.copy() for name, values in copy_weights(module).items()}
    train_quietly(make_data("ab"), model=module, epochs=1, **options)
    changed = {
        name for name, values in copy_weights(module).items() if not np.allclose(values, before[name], atol=1e-7)
    }
    assert changed == {"output.weight", "output.bias"}
