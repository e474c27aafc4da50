"""Multi-label classification and regression, from training to the commands."""

import csv
import io
import json
import pickle
import signal
from itertools import compress

import numpy as np
import pytest
from PIL import Image
from rank_scenarios import call_at_batch, copy_weights
from typer.testing import CliRunner

import lamina
from lamina import nn
from lamina.analysis import explain
from lamina.classifier import load_classifier
from lamina.cli.app import build_app
from lamina.data import Preprocessing, open_data
from lamina.errors import DataError, ModelError, SettingsError, ShapeError
from lamina.tasks.multilabel.classifier import MultiLabel, MultiLabelClassifier
from lamina.tasks.multilabel.evaluation import compute_average_precision, fit_thresholds, sigmoid
from lamina.tasks.regression.regressor import Regression, Regressor
from lamina.training import run_training

TAGS = ("<b>red", "=green", "blue")
COLUMNS = {"multilabel": ["tags"], "regression": ["mass", "depth"]}
PREPROCESSING = Preprocessing(size=(8, 8), mean=(0.5,), std=(0.25,))


def make_module(output_count, *last_layers):
    lamina.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, output_count)
    return nn.Sequential(*layers, *last_layers)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Noisy colors. A tag is a bright channel; the mass is 5,000 plus the red level, and the depth is tiny."""
    root, random = tmp_path_factory.mktemp("colors"), np.random.default_rng(0)
    rows = {task: [["file", *columns, "patient", "split"]] for task, columns in COLUMNS.items()}
    for index in range(120):
        is_bright = random.random(3) < 0.4
        color = 50 + 110 * is_bright + random.uniform(0, 40, 3)
        Image.fromarray((color + random.uniform(-30, 30, (8, 8, 3))).astype(np.uint8)).save(root / f"{index}.png")
        rest = index // 6, "train" if index < 96 else "test"
        rows["multilabel"].append([f"{index}.png", "|".join(compress(TAGS, is_bright)), *rest])
        rows["regression"].append([f"{index}.png", 5000 + color[0], color[1] / 1e4 if index % 5 else "NA", *rest])
    for task, lines in rows.items():
        with (root / f"{task}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(lines)
    return root


def train_task(root, task, out, **options):
    defaults = {"model": make_module(3 if task == "multilabel" else 2), "epochs": 12, "lr": 0.03, "quiet": True}
    return run_training(root / f"{task}.csv", out=out, **defaults | options)


@pytest.fixture(scope="module")
def runs(root, tmp_path_factory):
    return {task: train_task(root, task, tmp_path_factory.mktemp(task)) for task in COLUMNS}


def run_command(*arguments):
    return CliRunner().invoke(build_app([]), list(map(str, arguments)), catch_exceptions=False).stdout


def test_multilabel_learns_and_stores_its_thresholds(runs, root):
    result = runs["multilabel"]
    assert result.summary["mean_average_precision"] > 0.99 and result.summary["micro_f1"] > 0.95
    loaded = lamina.load(result.folder)
    assert loaded.thresholds == result.classifier.thresholds != [0.5] * 3
    assert loaded.evaluate(root / "multilabel.csv").micro_f1 == result.evaluation.micro_f1
    assert loaded.predict(np.full((8, 8, 3), (180, 60, 60), np.uint8)).labels == ("<b>red",)
    assert loaded.predict(np.full((8, 8, 3), 60, np.uint8)).labels == ()
    assert len(loaded.predict(root / "0.png", threshold=0).labels) == 3
    report = (result.folder / "report.html").read_text("utf-8")
    assert "&lt;b&gt;red" in report and "<b>red" not in report and "Recall" in report


def test_regression_learns_in_the_units_of_each_target(runs):
    result = runs["regression"]
    mass, depth = result.evaluation.per_target.values()
    assert mass.r2 > 0.95 and depth.r2 > 0.95 and (mass.images, depth.images) == (24, 20)
    values = lamina.load(result.folder).predict(np.full((8, 8, 3), (180, 70, 60), np.uint8)).values
    assert values == {"mass": pytest.approx(5180, abs=15), "depth": pytest.approx(0.007, abs=0.0015)}
    assert (result.folder / "report.html").read_text("utf-8").count('r="2.5"') == 44


def test_default_augmentation_leaves_regression_images_unchanged(runs):
    settings = runs["regression"].summary["settings"]
    assert settings["crop"] == 1 and settings["fit"] == "stretch"
    assert not any(settings[name] for name in ("flip", "vertical_flip", "shift", "rotation", "color", "cutout"))


@pytest.mark.parametrize("task", COLUMNS)
def test_a_grouped_run_resumes_to_the_same_weights(root, task, tmp_path):
    options = {"group_by": "patient", "epochs": 3}
    with call_at_batch(4, lambda: signal.raise_signal(signal.SIGINT), rank=0), pytest.raises(KeyboardInterrupt):
        train_task(root, task, tmp_path / "a", **options)
    actual, expected = (train_task(root, task, tmp_path / name, resume=True, **options) for name in "ab")
    np.testing.assert_equal(copy_weights(actual.classifier.module), copy_weights(expected.classifier.module))
    assert actual.classifier.task == expected.classifier.task
    split = json.loads((actual.folder / "split.json").read_text())
    train, validation = (
        {int(name.rpartition("/")[2][:-4]) // 6 for name in split[key]} for key in ("train", "validation")
    )
    assert validation and train.isdisjoint(validation)


@pytest.mark.parametrize("task", COLUMNS)
def test_a_run_continues_from_a_model_file(runs, root, task, tmp_path):
    result = train_task(root, task, tmp_path, model=runs[task].folder, epochs=1, lr=1e-5)
    assert result.evaluation.loss == pytest.approx(runs[task].evaluation.loss, abs=0.02)


@pytest.mark.parametrize(
    ("task", "metrics", "fields"),
    [
        ("multilabel", {"mean_average_precision", "micro_f1", "macro_f1"}, {"labels", "probabilities"}),
        ("regression", {"mae", "rmse", "r2", "baseline_mae"}, {"values"}),
    ],
)
def test_commands(runs, root, tmp_path, task, metrics, fields):
    model, data, image = runs[task].folder, root / f"{task}.csv", root / "0.png"
    scores = json.loads(run_command("eval", model, data, "--json", "--csv", tmp_path / "scores.csv"))
    assert scores["task"] == task
    assert {name: scores[name] for name in metrics} == pytest.approx(
        {name: runs[task].summary[name] for name in metrics}, 1e-3
    )
    assert "baseline" in run_command("eval", model, data, "--csv", tmp_path / "scores.csv")
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 25
    assert json.loads(run_command("predict", model, image, "--json")).keys() == {"path", *fields}
    (tmp_path / "bad.png").write_bytes(b"not an image")
    good, bad = csv.DictReader(io.StringIO(run_command("predict", model, image, tmp_path / "bad.png", "--csv")))
    assert bad["error"] and not good["error"] and not any(cell.startswith("=") for cell in good.values())
    assert run_command("predict", model, image).startswith(f"{image}: ")
    with pytest.raises(SettingsError, match="--top-k does not apply"):
        run_command("predict", model, image, "--top-k", 2)
    with pytest.raises(ModelError, match=f"is a {task} model"):
        load_classifier(model)


@pytest.mark.parametrize("method", ["gradcam", "saliency", "occlusion"])
def test_explain_agrees_with_predict(runs, root, method):
    tagger, regressor, image = runs["multilabel"].classifier, runs["regression"].classifier, root / "0.png"
    expected = tagger.predict(image).probabilities["blue"]
    assert explain(tagger, image, method=method, label="blue").probability == pytest.approx(expected, abs=1e-4)
    assert explain(regressor, image, method=method).to_dict()["value"] == pytest.approx(
        regressor.predict(image).values["mass"]
    )


def test_targets_are_matched_by_name(runs, root):
    data = root / "regression.csv"
    evaluation = runs["regression"].classifier.evaluate(data, label_column=["depth", "mass"])
    assert evaluation.per_target["mass"].mae == pytest.approx(
        runs["regression"].evaluation.per_target["mass"].mae, 1e-3
    )
    with pytest.raises(DataError, match="tags that the model lacks: 'yellow'"):
        runs["multilabel"].classifier.evaluate(([root / "0.png"], [["blue", "yellow"]]))


def test_a_predictor_survives_pickling(runs, root):
    for predictor in (run.classifier for run in runs.values()):
        assert pickle.loads(pickle.dumps(predictor)).predict(root / "0.png") == predictor.predict(root / "0.png")


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (lambda: make_module(3), ShapeError, r"must return shape \(2, 2\)"),
        (lambda: make_module(2, nn.Sigmoid()), SettingsError, "Remove its final sigmoid"),
        (lambda: make_module(2, nn.ReLU()), SettingsError, "cannot be negative"),
    ],
)
def test_a_module_that_cannot_fit_the_targets_is_refused(root, tmp_path, module, error, message):
    with pytest.raises(error, match=message):
        train_task(root, "regression", tmp_path, model=module())


def test_wrapped_modules_may_end_in_a_sigmoid_or_return_a_vector(root):
    image = root / "0.png"
    expected = MultiLabelClassifier(make_module(3), TAGS, PREPROCESSING).predict(image).probabilities
    actual = MultiLabelClassifier(make_module(3, nn.Sigmoid()), TAGS, PREPROCESSING).predict(image).probabilities
    assert actual == pytest.approx(expected, abs=1e-6)
    output = Regressor(make_module(1), ["age"], PREPROCESSING).predict(image).values["age"]
    regressor = Regressor(make_module(1, nn.Flatten(0)), ["age"], PREPROCESSING, mean=[40], std=[10])
    assert regressor.predict(image).values["age"] == pytest.approx(40 + 10 * output)
    with pytest.raises(SettingsError, match="std needs a positive number"):
        Regressor(make_module(1), ["age"], PREPROCESSING, std=[0])


@pytest.mark.parametrize("task", [MultiLabel(("a", "b")), Regression(("a", "b"), (0.5, 0.5), (2.0, 2.0))])
def test_an_unknown_target_has_no_loss_and_no_gradient(task):
    targets = np.array([[1, np.nan], [0, 1]], np.float32)
    outputs = lamina.tensor([[0.5, 9.0], [2.0, -1.0]], requires_grad=True)
    loss = task.compute_loss(outputs, lamina.tensor(targets), 0)
    loss.backward()
    assert (outputs.grad.numpy() != 0).tolist() == [[True, False], [True, True]]
    samples = open_data((np.zeros((2, 8, 8), np.uint8), targets), task=task.name).train
    assert task.compute_image_metrics(samples, [outputs.detach().numpy()])["losses"].mean() == pytest.approx(
        loss.item()
    )


def test_average_precision_treats_ties_as_one_threshold():
    targets = np.array([1, 0, 1, 0, np.nan])
    assert compute_average_precision(np.array([4.0, 3, 2, 1, 9]), targets) == pytest.approx((1 + 2 / 3) / 2)
    assert compute_average_precision(np.zeros(5), targets) == 0.5
    assert compute_average_precision(np.zeros(5), np.zeros(5)) is None


def test_a_rare_tag_takes_the_shared_threshold():
    targets = np.column_stack([np.arange(40) < 20, np.arange(40) < 20, np.arange(40) < 2]).astype(np.float32)
    logits = np.where(targets == 1, [3.0, -1.0, -4.0], [2.0, -2.0, -5.0])
    first, second, rare = fit_thresholds(logits, targets)
    assert [first, second] == pytest.approx([sigmoid(np.array(pair)).mean() for pair in ([3, 2], [-1, -2])])
    assert rare == pytest.approx(second)


def test_regression_metrics():
    samples = open_data((np.zeros((4, 8, 8), np.uint8), [1, 2, 3, 10]), task="regression").train
    task = Regression(("target",), median=(2.0,))
    evaluation = task.make_evaluation(samples, **task.compute_image_metrics(samples, [np.array([2.0, 2, 3, 7])]))
    assert (evaluation.mae, evaluation.baseline_mae) == (1, 2.5)
    assert (evaluation.rmse, evaluation.r2) == pytest.approx((2.5**0.5, 0.8))
    assert evaluation.find_worst_images(2) == [3, 0]


def test_counts_and_fractions_stay_within_their_bounds(tmp_path):
    columns = [[0, 0, 1, 7], [0, 0, 1, 1], [0, 1, 2, 3], [-1, 0, 0, 0.5]]
    samples = open_data((np.zeros((4, 8, 8), np.uint8), np.transpose(columns)), task="regression").train
    Regression.for_samples(samples).make_predictor(make_module(4), PREPROCESSING, None).save(tmp_path / "model")
    lows, highs = lamina.load(tmp_path / "model").task.restore_units(np.array([[-9.0], [9.0]]))
    assert np.sign(lows).tolist() == [0, 0, -1, -1] and np.sign(highs - 1).tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("predictor_type", [MultiLabelClassifier, Regressor])
def test_embed_gives_the_input_of_the_head(predictor_type):
    module, image = make_module(2), np.full((8, 8, 3), 200, np.uint8)
    expected = module[:3](lamina.tensor(PREPROCESSING(image))[None]).detach().numpy()[0]
    np.testing.assert_allclose(predictor_type(module, ["a", "b"], PREPROCESSING).embed(image), expected, atol=1e-5)
