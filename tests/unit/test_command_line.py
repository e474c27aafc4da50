import csv
import json
import subprocess
import sys
from collections import OrderedDict

import pytest
from classifier_cases import CLASSES, make_classifier, make_images
from optional_packages import import_onnxruntime
from PIL import Image

from lamina import nn
from lamina.classifier import Classifier
from lamina.cli import main
from lamina.data import open_data
from lamina.data.fingerprints import compute_fingerprints


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder with a model and eight photos, and gives its status, output and messages."""
    monkeypatch.chdir(tmp_path)
    make_classifier().save("run/model.safetensors")
    for index, pixels in enumerate(make_images(8)):
        (folder := tmp_path / "photos" / CLASSES[index % 4]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")

    def command(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return command


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "lamina", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "predict" in done.stdout and "typer" in imported
    assert not imported & {"numpy", "numba", "PIL", "rich", "onnx"}


def test_predict_prints_a_line_a_file_and_goes_on_after_a_damaged_one(run, tmp_path):
    (tmp_path / "photos/cat/broken.png").write_bytes(b"")
    status, out, err = run("predict run photos --json")
    rows = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and "1 of 9" in err
    assert sorted(map(list, rows)) == [["path", "error"]] + [["path", "label", "probability"]] * 8

    table = list(csv.DictReader(run("predict run photos --csv --top-k 2")[1].splitlines()))
    assert [row["label"] for row in table] == [row.get("label", "") for row in rows]
    assert all(row["error"] or row["probability"] >= row["probability_2"] for row in table)
    assert len(run("predict run photos --top-k 2")[1].splitlines()) == 1 + 1 + 8 * 2
    assert run("predict run photos --threshold 1")[1].count("(unsure)") == 8


def test_names_stay_text(run):
    model = make_classifier()
    Classifier(model.module, [f"=\x1b[2J[red]{n}" for n in range(4)], model.preprocessing).save("odd.safetensors")
    out = run("predict odd.safetensors photos")[1]
    assert "\x1b" not in out and r"=\x1b[2J[red]" in out
    rows = csv.DictReader(run("predict odd.safetensors photos --csv")[1].splitlines())
    assert {row["label"][:2] for row in rows} == {"'="}
    assert "\x1b" not in run("eval odd.safetensors photos")[2]


def test_eval_agrees_with_predict(run, tmp_path):
    (tmp_path / "photos/cat/broken.png").write_bytes(b"")
    rows = [json.loads(line) for line in run("predict run photos --json")[1].splitlines()]
    right = sum(row["label"] in row["path"] for row in rows if "label" in row)
    status, out, err = run("eval run photos --json --csv rows.csv")
    result = json.loads(out)
    assert (status, result["accuracy"], result["images"], len(result["skipped"])) == (0, right / 8, 8, 1)
    assert "broken.png" in err and len((tmp_path / "rows.csv").read_text("utf-8").splitlines()) == 9
    assert f"Accuracy {right / 8:.2%} on 8 images" in run("eval run photos")[1]


def test_check_finds_a_copy_under_two_labels(run, tmp_path):
    assert "No problems found" in run("check photos")[1]
    (tmp_path / "photos/dog/copy.png").write_bytes((tmp_path / "photos/cat/0.png").read_bytes())
    result = json.loads(run("check photos --json")[1])
    assert result["classes"] == {"10": 2, "cat": 2, "dog": 3, "émeu": 2} and len(result["duplicates"]) == 1
    assert "more than one label" in run("check photos")[1]


def test_export_writes_a_file(run, tmp_path):
    import_onnxruntime()
    assert run("export run model.onnx")[0] == 0 and (tmp_path / "model.onnx").stat().st_size


def test_models_lists_the_zoo(run):
    assert "61,706" in run("models")[1]
    zoo = {entry["name"]: entry for entry in json.loads(run("models --json")[1])}
    assert zoo["resnet18"]["parameters"] == 11_689_512 and "resnet18.a1_in1k" in zoo["resnet18"]["pretrained"]


def test_train_writes_a_run_that_eval_opens(run):
    status, out, _ = run("train photos --model lenet --epochs 1 --size 28 --no-flip --out trained --json")
    assert status == 0
    assert json.loads(run(f"eval {json.loads(out)['model']} photos --json")[1])["images"] == 8


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("predict runs/nowhere photos", 1, "no model at runs/nowhere"),
        ("predict ~nobody.safetensors photos", 1, "no model at"),
        ("predict resnet19 photos", 2, "resnet18"),
        ("summary nowhere", 2, "none of that name"),
        ("summary compact", 2, "directory of the run"),
        ("train photos --model nowhere", 2, "no model named"),
        ("predict photos photos", 1, "has no model.safetensors"),
        ("predict cut.safetensors photos", 1, "damaged"),
        ("predict run photos missing.png", 1, "Cannot find missing.png"),
        ("predict run run", 1, "no readable image"),
        ("eval run nowhere", 1, "nowhere"),
        ("eval run photos --csv run/model.safetensors/rows.csv", 1, "Cannot use"),
        ("check nowhere", 1, "nowhere"),
        ("predict run photos --csv --json", 2, "either"),
        ("predict run photos --top-k 0", 2, "top-k"),
        ("export run run/model.safetensors", 2, ".onnx"),
        ("train photos --epochs 0", 2, "epochs"),
        ("train photos --time soon", 2, "length of time"),
        ("predict run", 2, "PATH"),
        ("unknown", 2, "unknown"),
    ],
)
def test_a_mistake_gives_a_sentence_and_a_status(run, tmp_path, line, status, message):
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "run/model.safetensors").read_bytes()[:-9])
    code, _, err = run(line)
    assert code == status and message in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("line", "status", "advice"),
    [
        ("predict photos/cat/0.png run", 1, "is an image, not a model"),
        ("predict photos run", 1, "first, then the images"),
        ("predict model.onnx photos", 1, "no graph with outputs"),
        ("predict . photos", 1, "such as run."),
        ("predict stopped photos", 1, "lamina train --out stopped --resume"),
        ("predict run photos --csv labels.csv", 2, "--csv > labels.csv"),
        ("eval run photos --csv photos", 2, "names a directory"),
        ("explain run photos", 1, "it is a directory"),
        ("summary run --out folder.png", 1, "Cannot use folder.png"),
    ],
)
def test_a_path_of_the_wrong_kind_is_refused(run, tmp_path, line, status, advice):
    for folder in "stopped", "folder.png":
        (tmp_path / folder).mkdir()
    (tmp_path / "stopped/settings.json").write_text("{}")
    (tmp_path / "model.onnx").write_bytes(b"\x08\x08\x12\x06lamina")
    code, out, err = run(line)
    assert (code, out) == (status, "") and advice in err


def test_eval_says_when_it_scores_the_training_files(run, tmp_path):
    assert "trained on" not in run("eval run photos")[2]
    status, _, err = run("train photos --model mlp --epochs 1 --validation 0.5 --out new --resume")
    assert status == 0 and "starts afresh" in err
    assert "started without a size" in run("train --out new --resume --size 64")[2]
    for model in "new", "new/model.safetensors":
        assert "trained on 4 of these" in run(f"eval {model} photos")[2]
    (tmp_path / "photos").rename(tmp_path / "others")
    assert "trained on 4 of these" in run("eval new others")[2]


@pytest.mark.parametrize("victim", ["run/model.safetensors", "photos/labels.csv"])
def test_eval_replaces_only_earlier_scores(run, tmp_path, victim):
    (tmp_path / "photos/labels.csv").write_text("file,label\ncat/0.png,cat\n")
    before = (tmp_path / victim).read_bytes()
    status, _, err = run(f"eval run photos --csv {victim}")
    assert status == 2 and "would overwrite" in err and (tmp_path / victim).read_bytes() == before
    assert [run("eval run photos --csv scores.csv")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "line",
    [
        "eval odd.safetensors odd",
        "predict odd.safetensors odd --top-k 2",
        "explain odd.safetensors photos/cat/0.png --out heat.svg",
        "explain odd.safetensors photos/cat/0.png --label unknown",
        "features odd.safetensors --label \x1b[2J0 --steps 0 --data odd",
        "diagnose odd.safetensors odd --images 4 --out \x1b.png",
        "summary odd.safetensors --out summary.png",
        "filter odd/\x1b[2J0/\x1b]0.png",
        "check odd",
        "train odd --epochs 1 --width 4 --out \x1brun",
        "predict \x1bmissing odd",
        "predict odd.safetensors odd --top-k \x1b",
        "predict odd.safetensors odd --\x1b",
        "summary odd.safetensors \x1b",
    ],
    ids=ascii,
)
def test_no_command_prints_a_control_code(run, line, tmp_path, recwarn):
    model, classes = make_classifier(), [f"\x1b[2J{index}" for index in range(4)]
    module = nn.Sequential(OrderedDict({"\x1blayer": model.module}))
    Classifier(module, classes, model.preprocessing).save("odd.safetensors")
    for index, pixels in enumerate(make_images(12)):
        (directory := tmp_path / "odd" / classes[index % 4]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"\x1b]{index}.png")
    (directory / "\x1bbroken.png").write_bytes(b"")
    _, out, err = run(line)
    assert out + err and "\x1b" not in out + err + "".join(str(warning.message) for warning in recwarn)


def test_eval_takes_column_options_and_prints_the_baseline(run, tmp_path):
    paths = sorted(tmp_path.glob("photos/*/*.png"))
    rows = [f"{path.relative_to(tmp_path)},dog,{'cat' if index else 'dog'}" for index, path in enumerate(paths)]
    (tmp_path / "labels.csv").write_text("\n".join(["scan,first,second", *rows]), "utf-8")
    status, out, err = run("eval run labels.csv --image-column scan --label-column second")
    assert status == 0 and "second" in err
    assert "Majority-class baseline 87.50%" in out and "Balanced accuracy" in out


def test_eval_recognizes_training_images_under_any_path(run, tmp_path):
    model = make_classifier()
    model.training_fingerprints = compute_fingerprints(open_data("photos").train.take(slice(3)))
    model.save("elsewhere/renamed.safetensors")
    (tmp_path / "photos").rename(tmp_path / "moved")
    assert "trained on 3 of these images" in run("eval elsewhere/renamed.safetensors moved")[2]
