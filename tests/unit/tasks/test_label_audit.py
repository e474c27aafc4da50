"""`check --labels`, with downscaled pixels in place of a pretrained network's features, and the reports with images."""

import json
import re

import numpy as np
import pytest
from report_cases import NAMES
from training_cases import build_network, make_band_images, write_class_directories

import lamina
from lamina.cli import main
from lamina.data import Preprocessing, audit, open_data, read_image
from lamina.report import write_data_report
from lamina.tasks.classification import label_audit
from lamina.tasks.classification.label_audit import find_suspect_labels, rank_labels

PIXELS, LABELS = make_band_images(90)


@pytest.fixture(autouse=True)
def use_pixels_as_features(monkeypatch):
    def extract_pixels(splits, model, progress, device):
        images = [read_image(samples.image(index), channels=1) for samples in splits for index in range(len(samples))]
        return np.float32(images).reshape(len(images), -1)

    monkeypatch.setattr(label_audit, "extract_features", extract_pixels)


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


def test_wrong_labels_of_every_split_are_listed_and_shown(tmp_path, capsys):
    labels, root = np.where(np.isin(np.arange(90), [3, 66]), 1, LABELS), tmp_path / "data"
    write_class_directories(root / "train", PIXELS[:60], labels[:60])
    write_class_directories(root / "val", PIXELS[60:], labels[60:], start=60)
    write_class_directories(root / "val", PIXELS[:1, :, ::-1], [0], start=100)
    (root / "train/a/empty.png").write_bytes(b"")
    report = tmp_path / "report.html"
    assert run_command("check", root, "--labels", "--json", "--report", report) == 0
    suspects = json.loads(capsys.readouterr().out)["suspect_labels"]
    assert {entry["path"] for entry in suspects} == {str(root / "train/b/3.png"), str(root / "val/b/66.png")}
    assert [(entry["label"], entry["suggested"]) for entry in suspects] == [("b", "a")] * 2
    assert 1 >= suspects[0]["score"] >= suspects[1]["score"] > 0.5
    html = report.read_text("utf-8")
    assert set(re.findall(r'<img src="data:image/png[^>]*alt="(.*?)"', html)) == {
        *("b/3.png", "b/66.png", "a/0.png", "a/100.png")
    }
    assert "Near duplicates, in different splits" in html and str(tmp_path) not in html
    assert run_command("check", root, "--labels") == 0 and "Suspect labels: 2" in capsys.readouterr().out


def test_copies_of_a_mislabeled_image_do_not_vouch_for_each_other():
    rows = np.concatenate([np.arange(90), [0] * 20])
    data = open_data((PIXELS[rows], np.where(rows == 0, 1, LABELS[rows])))
    assert len([suspect for suspect in find_suspect_labels(data, audit(data)) if suspect.suggested == "0"]) == 21


def test_the_only_image_of_a_class_is_no_suspect():
    labels = np.where(np.arange(90) == 0, 3, LABELS)
    assert not len(rank_labels(np.float32(PIXELS).reshape(90, -1), labels, np.arange(90))[0])


def test_names_stay_text_in_the_data_report(tmp_path):
    data = open_data((PIXELS[[*range(90), 0]], [NAMES[label] for label in [*LABELS, 1]]))
    result = audit(data)
    write_data_report(tmp_path / "report.html", data, result, find_suspect_labels(data, result))
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "Identical, with different labels" in html and "{{ 6 * 7 }}" in html
    assert "<script" not in html and "<img src=x" not in html


def test_eval_writes_a_report_and_overwrites_only_html(tmp_path):
    classifier = lamina.Classifier(build_network(), list("abc"), Preprocessing((8, 8), 1))
    classifier.save(model := tmp_path / "model.safetensors")
    root = write_class_directories(tmp_path / "data", PIXELS[:12], LABELS[:12])
    assert run_command("eval", model, root, "--report", model) == 2
    assert run_command("eval", model, root, "--report", tmp_path / "new/report.html") == 0
    html = (tmp_path / "new/report.html").read_text("utf-8")
    assert f"{classifier.evaluate(root).accuracy:.2%}" in html and "Confusion matrix" in html
    assert "Learning curves" not in html and str(tmp_path) not in html
