import json

import numpy as np
import pytest
from training_cases import build_network, make_band_images, write_class_directories

import lamina
from lamina import nn
from lamina.cli import main
from lamina.data import Preprocessing
from lamina.errors import DataError

PIXELS, LABELS = make_band_images(5)
PREPROCESSING = Preprocessing((8, 8), 1, mean=(0.5,), std=(0.25,))


def compute_output(module):
    with lamina.no_grad():
        return module.eval()(lamina.tensor(PREPROCESSING.normalize(PIXELS[..., None]))).numpy()


def test_embeddings_are_the_input_of_the_head_also_after_loading_or_a_change(tmp_path):
    classifier = lamina.Classifier(network := build_network(), list("abc"), PREPROCESSING)
    classifier.save(tmp_path / "model.safetensors")
    for model in classifier, lamina.load(tmp_path / "model.safetensors"):
        embeddings = model.embed(PIXELS)
        np.testing.assert_allclose(embeddings, compute_output(network[:-1]), atol=1e-5, strict=True)
        np.testing.assert_array_equal(model.embed(PIXELS[2]), embeddings[2], strict=True)
    nn.init.ones_(network[0].bias)
    np.testing.assert_allclose(classifier.embed(PIXELS), compute_output(network[:-1]), atol=1e-5)


def test_the_input_of_a_convolutional_head_is_pooled():
    layers = nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Conv2d(6, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Softmax(1)
    embeddings = lamina.Classifier(nn.Sequential(*layers), list("abc"), PREPROCESSING).embed(PIXELS)
    np.testing.assert_allclose(embeddings, compute_output(nn.Sequential(*layers[:2])).mean((2, 3)), atol=1e-5)


def test_the_command_skips_a_damaged_file_and_overwrites_only_embeddings(tmp_path, capsys):
    def run_embed(name):
        with pytest.raises(SystemExit) as exit_info:
            main(["embed", str(tmp_path), str(root), "--out", str(tmp_path / name), "--json"])
        return exit_info.value.code

    classifier = lamina.Classifier(build_network(), list("abc"), PREPROCESSING)
    classifier.save(tmp_path / "model.safetensors")
    root = write_class_directories(tmp_path / "images", PIXELS, LABELS)
    (root / "a/1.png").write_bytes(b"")
    assert run_embed("out.npz") == 0
    assert [entry["path"] for entry in json.loads(capsys.readouterr().out)["skipped"]] == [str(root / "a/1.png")]
    with np.load(tmp_path / "out.npz") as stored:
        assert len(stored["paths"]) == 5
        np.testing.assert_array_equal(stored["embeddings"], classifier.embed(stored["paths"].tolist()))
    with pytest.raises(DataError, match=r"1\.png"):
        classifier.embed(root)
    np.savez(tmp_path / "data.npz", images=PIXELS, labels=LABELS)
    assert [run_embed(name) for name in ("out.npz", "data.npz", "model.safetensors")] == [0, 2, 2]
