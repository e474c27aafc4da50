"""Folds, result.json, `compare` and the reports of `eval` and `check`, for the tasks other than classification."""

import json

import numpy as np
import pytest
from PIL import Image
from training_cases import build_network, make_band_images

import lamina
from lamina import nn
from lamina.cli import main
from lamina.training import compare_runs, run_training

PIXELS, LABELS = make_band_images(24)


def write_data(root, task):
    """Returns the path of the data, and a network for it."""
    (root / "images").mkdir(parents=True)
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).resize((32, 32) if task == "segmentation" else (8, 8)).save(
            root / f"images/{index}.png"
        )
    if task == "segmentation":
        (root / "masks").mkdir()
        for index, pixels in enumerate(PIXELS):
            Image.fromarray(np.uint8(pixels >= 150).repeat(4, 0).repeat(4, 1)).save(root / f"masks/{index}.png")
        return root, nn.Conv2d(1, 2, 1)
    cells = [
        f"{label + 0.5},{label / 3}" if task == "regression" else f"{label % 2},{int(label < 2)}" for label in LABELS
    ]
    rows = [f"images/{index}.png,{text}" for index, text in enumerate(cells)]
    (root / "labels.csv").write_text("\n".join(["path,first,second", *rows]))
    return root / "labels.csv", build_network(2)


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


@pytest.mark.parametrize("task", ["multilabel", "regression", "segmentation"])
def test_folds_pool_and_compare(task, tmp_path, capsys):
    data, network = write_data(tmp_path / "data", task)
    columns = [] if task == "segmentation" else ["first", "second"]
    options = {"task": task, "label_column": columns or None, "model": network, "epochs": 2, "quiet": True}
    result = run_training(data, folds=2, out=(run := tmp_path / "run"), **options)
    metric = result.classifier.task.primary_metric
    assert sorted(result.evaluation.samples.rows) == list(range(24)) and lamina.load(run).task == result.classifier.task
    assert metric.format_value(result.summary[metric.name]) in str(compare_runs([run, run / "fold-1"]))
    assert "out-of-fold" in str(result) and "out-of-fold" in (run / "report.html").read_text("utf-8")

    flags = [text for column in columns for text in ("--label-column", column)]
    assert run_command("check", data, "--task", task, *flags, "--json", "--report", tmp_path / "check.html") == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["task"], len(record["classes"]), record["findings"]) == (task, 2, [])
    assert run_command("check", data, "--task", task, *flags, "--labels") == 1
    assert "one class per image" in capsys.readouterr().err
    assert run_command("eval", run, data, *flags, "--report", tmp_path / "eval.html") == 0
    assert "24 labeled images" in (tmp_path / "eval.html").read_text("utf-8")
    embed_status = run_command("embed", run, tmp_path / "data/images", "--out", tmp_path / "features.npz")
    assert embed_status == (1 if task == "segmentation" else 0)
