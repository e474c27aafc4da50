"""`lamina train` as a process: real signals, and pretrained weights on real photos."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lamina
from lamina.data import open_data
from lamina.training import run_training

TRASHNET = Path(__file__).parents[3] / "shared" / "data" / "trashnet"


def start_training(*arguments):
    command = [sys.executable, "-c", "from lamina.cli import main; main()", "train", "--json", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_summary(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output)


def read_weights(path):
    return {name: values.numpy().tobytes() for name, values in lamina.load(path)["network"].items()}


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_ctrl_c_and_a_kill_change_no_bit_of_the_model(tmp_path):
    digits = open_data(None).train
    np.savez(data := tmp_path / "digits.npz", x=digits.source[:600], y=digits.labels[:600])
    options = data, "--epochs", 12
    uninterrupted = wait_for_summary(start_training(*options, "--out", tmp_path / "unbroken"))
    assert uninterrupted["accuracy"] > 0.9

    for number in signal.SIGINT, signal.SIGKILL:
        with start_training(*options, "--out", tmp_path / "broken", "--resume") as process:
            assert any(line.startswith("Epoch ") for line in process.stderr)
            process.send_signal(number)
            messages = process.stderr.read()
        assert process.returncode == (130 if number == signal.SIGINT else -signal.SIGKILL)
        assert "Traceback" not in messages
    wait_for_summary(start_training("--out", tmp_path / "broken", "--resume"))
    assert read_weights(tmp_path / "broken/checkpoint.safetensors") == read_weights(
        tmp_path / "unbroken/checkpoint.safetensors"
    )


def list_few_photos():
    def list_split(name, count):
        paths = [path for kind in ("cardboard", "glass") for path in sorted((TRASHNET / name / kind).iterdir())[:count]]
        return paths, [path.parent.name for path in paths]

    return {"train": list_split("train", 24), "val": list_split("val", 16)}


def test_the_default_backbone_learns_a_few_photos_and_continues_from_its_model_file(tmp_path):
    data = list_few_photos()
    result = run_training(data, size=128, out=tmp_path / "first", quiet=True)
    assert result.summary["accuracy"] >= 0.85 and result.summary["settings"]["views"]
    assert lamina.load(result.folder).evaluate(data).loss == pytest.approx(result.evaluation.loss, rel=1e-3, abs=1e-5)
    published, tuned = lamina.models.create("mobilenetv3_large_100", pretrained=True), result.classifier.module
    np.testing.assert_array_equal(tuned.bn1.running_var.numpy(), published.bn1.running_var.numpy())
    assert not np.array_equal(tuned.conv_head.weight.detach().numpy(), published.conv_head.weight.detach().numpy())
    continued = run_training(data, model=result.folder, epochs=2, out=tmp_path / "second", quiet=True)
    assert continued.summary["accuracy"] >= 0.85
    assert continued.summary["settings"]["freeze"] == result.summary["settings"]["freeze"]


def test_a_few_photos_fine_tune_and_the_saved_model_agrees(tmp_path):
    data = list_few_photos()
    result = run_training(data, epochs=3, size=96, start_size=64, out=tmp_path, quiet=True)
    assert result.summary["accuracy"] >= 0.8
    assert lamina.load(tmp_path).evaluate(data).loss == pytest.approx(result.evaluation.loss, rel=1e-3)
    published, tuned = lamina.models.create("resnet18", pretrained=True), result.classifier.module
    np.testing.assert_array_equal(tuned.layer1[1].bn2.running_var.numpy(), published.layer1[1].bn2.running_var.numpy())
    assert not np.array_equal(tuned.layer2[0].bn1.running_var.numpy(), published.layer2[0].bn1.running_var.numpy())
