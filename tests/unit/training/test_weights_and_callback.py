"""Class weights, and the callback after each epoch."""

import csv

import numpy as np
import pytest
from rank_scenarios import copy_weights
from training_cases import make_band_images, train_small_network

import lamina
from lamina.data import open_data
from lamina.errors import SettingsError
from lamina.nn import functional as F
from lamina.tasks.classification.classifier import Classification
from lamina.training import Settings
from lamina.training.class_weights import apply_class_weights

SAMPLES = open_data((np.zeros((8, 2, 2), np.uint8), ["a"] * 6 + ["b, c=d"] * 2)).train


def make_task(**settings):
    return apply_class_weights(Classification(SAMPLES.classes), Settings(**settings), SAMPLES)


@pytest.mark.parametrize("class_weights", ["balanced", {"b, c=d": 3}, "a=0.5, b, c=d=1.5"])
def test_weights_have_a_mean_of_one_over_the_images(class_weights):
    assert make_task(class_weights=class_weights).class_weights == pytest.approx((2 / 3, 2))


@pytest.mark.parametrize("class_weights", ["", "a", "x=1", "a=0", "a=nan", "a=two", "a=1,a=2", "a=1,b", [1, 2]])
def test_invalid_weights_are_refused(class_weights):
    with pytest.raises(SettingsError, match="class_weights"):
        make_task(class_weights=class_weights)


def test_the_loss_of_hard_and_of_one_hot_targets_is_the_weighted_cross_entropy():
    task, logits, labels = make_task(class_weights="balanced"), lamina.randn(8, 2), lamina.tensor(SAMPLES.labels)
    expected = F.cross_entropy(logits, labels, weight=lamina.tensor([1.0, 3.0])).item()
    for targets in labels, F.one_hot(labels, 2).float():
        assert task.compute_loss(logits, targets, 0.0).item() == pytest.approx(expected, rel=1e-5)


def test_a_heavy_class_wins_where_the_images_carry_no_information(tmp_path):
    data = make_band_images(300, brightness=0)
    result = train_small_network(data, tmp_path, class_weights={2: 30})
    assert np.mean(result.evaluation.predicted == 2) > 0.9
    assert Settings.read(tmp_path).class_weights == "2=30"


def test_the_callback_gets_each_row_of_the_metrics_and_does_not_affect_the_run(tmp_path):
    rows = []
    actual = train_small_network(
        make_band_images(), tmp_path / "first", callback=lambda row: rows.append(row) or lamina.manual_seed(5)
    )
    stored = list(csv.DictReader((tmp_path / "first/metrics.csv").read_text().splitlines()))
    assert rows == [pytest.approx({name: float(cell) for name, cell in row.items()}, rel=1e-5) for row in stored]
    expected = train_small_network(make_band_images(), tmp_path / "second")
    np.testing.assert_equal(copy_weights(actual.classifier.module), copy_weights(expected.classifier.module))


def test_an_error_in_the_callback_leaves_a_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train_small_network(make_band_images(), tmp_path, callback=lambda row: 1 / (row["epoch"] - 2))
    rows = []
    train_small_network(make_band_images(), tmp_path, resume=True, callback=rows.append)
    assert [row["epoch"] for row in rows] == [3]
