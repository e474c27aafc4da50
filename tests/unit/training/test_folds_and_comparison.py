import json

import numpy as np
import pytest
from rank_scenarios import copy_weights
from training_cases import make_band_images, train_small_network, write_class_directories

import lamina
from lamina.cli import main
from lamina.errors import ModelError, SettingsError
from lamina.tasks.base import Metric
from lamina.training import compare_runs, run_training
from lamina.training.comparison import Comparison, RunRecord

DATA = make_band_images(90, brightness=40)


def read_json(path):
    return json.loads(path.read_text("utf-8"))


@pytest.fixture(scope="module")
def folds_run(tmp_path_factory):
    return train_small_network(DATA, tmp_path_factory.mktemp("folds") / "run", folds=3)


def test_every_image_is_scored_by_the_fold_that_did_not_train_on_it(folds_run):
    evaluation, summary = folds_run.evaluation, folds_run.summary
    assert sorted(evaluation.samples.rows) == list(range(90)) and summary["scored_on"] == "out-of-fold"
    np.testing.assert_array_equal(evaluation.labels, DATA[1][evaluation.samples.rows])
    for fold, part in zip(summary["folds"], np.split(np.arange(90), 3), strict=True):
        samples, classifier = evaluation.samples.take(part), lamina.load(fold["folder"])
        assert not lamina.data.match_fingerprints(samples, classifier.training_fingerprints).any()
        np.testing.assert_array_equal(classifier.evaluate(samples).predicted, evaluation.predicted[part])
    assert summary["accuracy"] == pytest.approx(np.mean([fold["accuracy"] for fold in summary["folds"]]))
    assert "standard deviation" in str(folds_run)
    assert "90 out-of-fold images" in (folds_run.folder / "report.html").read_text("utf-8")


def test_the_final_model_trains_on_all_images_and_is_calibrated_by_the_folds(folds_run, tmp_path):
    expected = train_small_network(DATA, tmp_path, validation=0).classifier.module[-1].weight.detach().numpy()
    actual = lamina.load(folds_run.folder).module.state_dict()["4.weight"].numpy()
    np.testing.assert_allclose(actual * folds_run.summary["temperature"], expected, rtol=1e-5)


def test_an_interrupted_cross_validation_resumes(folds_run, tmp_path):
    def interrupt_second_fold(metrics):
        if metrics.get("fold") == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_small_network(DATA, tmp_path, folds=3, callback=interrupt_second_fold)
    assert not (tmp_path / "result.json").exists()
    resumed = train_small_network(DATA, tmp_path, resume=True)
    np.testing.assert_array_equal(resumed.evaluation.losses, folds_run.evaluation.losses)
    np.testing.assert_equal(*(copy_weights(lamina.load(run.folder).module) for run in (resumed, folds_run)))


def test_folds_of_a_directory_leave_its_test_split_to_the_final_model(tmp_path):
    write_class_directories(tmp_path / "data/train", DATA[0][:60], DATA[1][:60])
    write_class_directories(tmp_path / "data/test", DATA[0][60:], DATA[1][60:])
    summary = run_training(tmp_path / "data", width=4, epochs=1, time=900, folds=2, out=tmp_path / "run").summary
    assert (summary["images"], summary["held_out"]["images"], summary["held_out"]["scored_on"]) == (60, 30, "test")
    assert read_json(tmp_path / "run/settings.json")["time"] == 900


@pytest.mark.parametrize(
    "options", [{"fold": 1}, {"folds": 2, "fold": 3}, {"folds": 2, "patience": 1}, {"folds": 2, "validation": 0.1}]
)
def test_settings_that_contradict_folds_are_refused(options, tmp_path):
    with pytest.raises(SettingsError, match="fold"):
        train_small_network(DATA, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_compare_shows_scores_and_only_the_settings_that_differ(folds_run, tmp_path, capsys):
    runs = [train_small_network(DATA, tmp_path / f"run-{epochs}", epochs=epochs) for epochs in (1, 2)]
    assert read_json(runs[0].folder / "result.json").items() >= runs[0].summary.items()
    with pytest.raises(SystemExit, match="0"):
        main(["compare", "--json", *(str(run.folder) for run in runs)])
    comparison = json.loads(capsys.readouterr().out)
    assert [run["accuracy"] for run in comparison["runs"]] == [run.evaluation.accuracy for run in runs]
    assert comparison["settings"] == {"epochs": [1, 2]} and comparison["same_images"]
    text = str(compare_runs([runs[0].folder, folds_run.folder]))
    assert f"{folds_run.evaluation.accuracy:.2%}" in text and "--folds" in text and "different images" in text


@pytest.mark.parametrize("contents", [None, b"", b"[]", b'{"scores": {}}', b"\xff"])
def test_compare_names_a_missing_or_damaged_result(contents, tmp_path):
    if contents is not None:
        (tmp_path / "result.json").write_bytes(contents)
    with pytest.raises(ModelError, match=r"result\.json"):
        compare_runs([tmp_path])


def test_comparison_wraps_long_settings():
    layers = [f"encoder.blocks.{index}" for index in range(12)]
    records = [
        RunRecord({"accuracy": 0.5}, Metric("accuracy", True, True), "test", 4, "", 1, 1.0, {"freeze": freeze})
        for freeze in (",".join(layers), "none")
    ]
    text = str(Comparison(dict(zip("ab", records, strict=True))))
    assert max(map(len, text.splitlines())) <= 60 and all(layer in text for layer in layers)
