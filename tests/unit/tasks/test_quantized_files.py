"""int8 model files, and `lamina quantize`."""

import json

import numpy as np
import pytest
from optional_packages import import_onnxruntime
from PIL import Image

import lamina
from lamina import nn
from lamina.cli import main
from lamina.data import Preprocessing
from lamina.errors import DataError, ModelError, SettingsError, UnsupportedError
from lamina.tasks.multilabel.classifier import MultiLabelClassifier
from lamina.tasks.quantization import quantize_model
from lamina.tasks.regression.regressor import Regressor
from lamina.tasks.segmentation.segmenter import Segmenter


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for split in "train", "val":
        for channel, name in enumerate(("red", "green")):
            (directory := tmp_path / "photos" / split / name).mkdir(parents=True)
            for index in range(6):
                pixels = random.integers(0, 100, (16, 16, 3), np.uint8)
                pixels[..., channel] += np.uint8(150)
                Image.fromarray(pixels).save(directory / f"{index}.png")
    (tmp_path / "photos/train/red/damaged.png").write_bytes(b"\x89PNG")
    lamina.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 64, 3, stride=2), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 256, 3, stride=2), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 2),
    )  # fmt: skip
    lamina.Classifier(module, ["green", "red"], Preprocessing(size=(16, 16), mean=(0.5,) * 3, std=(0.25,) * 3)).save(
        "model.safetensors"
    )


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["quantize", "model.safetensors", *arguments])
    assert not exit_info.value.code


def test_the_command_reports_the_size_and_the_score_of_the_file_that_it_writes(capsys, tmp_path):
    run_command("photos", "--out", "int8.safetensors", "--json")
    summary, loaded = json.loads(capsys.readouterr().out), lamina.load("int8.safetensors")
    assert summary["bytes_after"] == (tmp_path / "int8.safetensors").stat().st_size < 0.3 * summary["bytes_before"]
    assert (summary["metric"], summary["calibration_images"], summary["scored_images"]) == ("accuracy", 12, 12)
    assert summary["score_before"] == lamina.load("model.safetensors").evaluate("photos").accuracy
    assert summary["score_after"] == loaded.evaluate("photos").accuracy
    assert loaded.module.state_dict()["3.weight"].dtype == lamina.int8
    run_command("photos", "--out", "int8.safetensors", "--max-samples", "5")
    assert "on 5 calibration images\nScore (accuracy)" in capsys.readouterr().out


def test_an_int8_file_predicts_alike_alone_and_in_a_batch_and_can_be_explained_and_saved_again():
    quantize_model("model.safetensors", "photos/val", "int8.safetensors", score=False)
    loaded, path = lamina.load("int8.safetensors"), "photos/val/red/0.png"
    loaded.save("again.safetensors")
    assert loaded.predict(path) == lamina.load("again.safetensors").predict([path, path])[0]
    assert np.isfinite(lamina.explain(loaded, path).heat).all()


@pytest.mark.parametrize("task", ["multilabel", "regression", "segmentation"])
def test_every_task_keeps_its_fields_and_about_its_score(task, tmp_path):
    random, rows = np.random.default_rng(0), ["file,mass" if task == "regression" else "file,tags"]
    for name in "images", "masks":
        (tmp_path / "scenes" / name).mkdir(parents=True)
    for index in range(12):
        pixels = random.integers(0, 100, (16, 16, 3), np.uint8) + random.integers(0, 150, 3, np.uint8)
        Image.fromarray(pixels).save(f"scenes/images/{index}.png")
        Image.fromarray(random.integers(0, 2, (16, 16), np.uint8)).save(f"scenes/masks/{index}.png")
        rows.append(f"scenes/images/{index}.png,{index / 7 if task == 'regression' else ['a', 'b', 'a|b'][index % 3]}")
    (tmp_path / "scenes/classes.txt").write_text("a\nb\n")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    body = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 1 if task == "regression" else 2, 1))
    pooled, options = nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten()), {"mean": (0.5,), "std": (0.25,)}
    if task == "segmentation":
        original = Segmenter(body, ["a", "b"], Preprocessing((16, 16), fit="tile", **options))
    elif task == "regression":
        original = Regressor(pooled, ["mass"], Preprocessing((16, 16), **options), mean=[3], std=[2])
    else:
        original = MultiLabelClassifier(pooled, ["a", "b"], Preprocessing((16, 16), **options), thresholds=[0.3, 0.6])
    original.save("model.safetensors")
    data = "scenes" if task == "segmentation" else "labels.csv"
    summary = quantize_model("model.safetensors", data, "int8.safetensors")
    assert lamina.load("int8.safetensors").task == original.task
    assert summary.int8_weights == 2 and summary.score_after == pytest.approx(summary.score_before, abs=0.02)


def test_an_int8_file_cannot_be_trained():
    quantize_model("model.safetensors", "photos", "int8.safetensors")
    with pytest.raises(UnsupportedError, match="train the float32 model"):
        lamina.train("photos", model="int8.safetensors", epochs=1, quiet=True)


def test_an_int8_file_exports_as_qdq(tmp_path):
    import_onnxruntime()
    quantize_model("model.safetensors", "photos", "int8.safetensors")
    lamina.load("int8.safetensors").export("int8.onnx")
    assert b"DequantizeLinear" in (content := (tmp_path / "int8.onnx").read_bytes())
    assert len(content) < 0.3 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("data", "out", "options", "error", "message"),
    [
        ("photos", "model.safetensors", {}, SettingsError, "not an int8 model"),
        ("photos", "int8.onnx", {}, SettingsError, "lamina export"),
        ("photos", "int8.safetensors", {"max_error": 1e-9}, ModelError, "Raise --max-error"),
        ("photos/train/red/damaged.png", "int8.safetensors", {"score": False}, DataError, "no readable image"),
        ("photos", "int8.safetensors", {"score": False, "label_column": "kind"}, SettingsError, "no columns"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(data, out, options, error, message, tmp_path):
    original = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(error, match=message):
        quantize_model("model.safetensors", data, out, **options)
    assert (tmp_path / "model.safetensors").read_bytes() == original and not list(tmp_path.glob("int8.*"))
