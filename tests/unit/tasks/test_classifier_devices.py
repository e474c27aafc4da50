"""A classifier on another device. `xla` runs the GPU's code on the CPU."""

import json

import numpy as np
import pytest
from classifier_cases import CLASSES, make_classifier, make_images
from op_runner import DEVICE
from optional_packages import import_onnxruntime
from PIL import Image

import lamina
from lamina.cli import main

pytest.importorskip("jax")


def predict_probabilities(model):
    return [dict(row.top)["cat"] for row in model.predict(make_images(3), top_k=4)]


@pytest.mark.parametrize("name", ["convolution", "shared"])  # the second has constants that are not buffers
def test_a_loaded_model_moves_and_keeps_its_answers(name, tmp_path):
    original = make_classifier(name)
    original.save(file := tmp_path / "model.safetensors")
    expected, moved = predict_probabilities(original), lamina.load(file, DEVICE)
    assert moved.device.type == DEVICE
    np.testing.assert_allclose(predict_probabilities(moved), expected, atol=1e-5)
    heat = [lamina.explain(model, make_images(1)[0], method="saliency").heat for model in (moved, original)]
    np.testing.assert_allclose(*heat, atol=1e-5)
    moved.save(file)
    for restored in lamina.load(file), moved.to("cpu"):
        assert restored.device.type == "cpu" and predict_probabilities(restored) == expected


@pytest.mark.parametrize("name", ["convolution", "shared"])
def test_a_moved_model_is_exported(name, tmp_path):
    import_onnxruntime()
    make_classifier(name).save(file := tmp_path / "model.safetensors")
    assert lamina.load(file, DEVICE).export(tmp_path / "model.onnx") < 1e-4


def test_commands_take_a_device(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_classifier().save("model.safetensors")
    for name, pixels in zip(CLASSES, make_images(4), strict=True):
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "0.png")

    def run_command(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, capsys.readouterr().out

    for line, key in ("eval . . --json", "loss"), ("predict . cat --json", "probability"):
        cpu, xla = (json.loads(run_command(f"{line} --device {device}")[1])[key] for device in ("cpu", DEVICE))
        assert xla == pytest.approx(cpu, abs=1e-5)
        assert run_command(f"{line} --device abacus") == (2, "")
