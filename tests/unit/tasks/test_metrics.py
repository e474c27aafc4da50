import numpy as np
import pytest
from classifier_cases import make_images
from scipy import special, stats

from lamina.classifier import Evaluation
from lamina.data import Samples
from lamina.tasks.classification import evaluation


def evaluate_logits(labels, logits):
    samples = Samples(
        make_images(len(labels)), np.arange(len(labels)), np.array(labels), tuple("abcd"[: logits.shape[1]])
    )
    return Evaluation.from_logits(samples, [logits[:3], logits[3:]])


def test_a_constant_prediction_scores_the_baseline():
    result = evaluate_logits([0] * 15 + [1], np.tile([2.0, 0.0], (16, 1))).to_dict()
    assert result["accuracy"] == result["baseline_accuracy"] == 15 / 16
    assert (result["balanced_accuracy"], result["auc"]) == (0.5, 0.5)
    assert result["macro_f1"] == pytest.approx(15 / 31)


def test_an_absent_class_counts_only_in_macro_f1_and_only_if_predicted():
    result = evaluate_logits([0, 0, 1, 1], np.eye(4)[[0, 2, 1, 1]])
    assert result.balanced_accuracy == 0.75
    assert result.macro_f1 == pytest.approx((2 / 3 + 1 + 0) / 3)


def test_auc_equals_the_mann_whitney_statistic_after_take():
    labels = np.arange(40) % 3
    logits = np.random.default_rng(0).normal(size=(40, 4)) + np.eye(4)[labels]
    scores, selected = special.softmax(logits[5:], 1), labels[5:]
    pairs = [(scores[selected == index, index], scores[selected != index, index]) for index in range(3)]
    expected = np.mean([stats.mannwhitneyu(x, y).statistic / (len(x) * len(y)) for x, y in pairs])
    assert evaluate_logits(labels, logits).take(np.arange(5, 40)).auc == pytest.approx(expected)


def test_auc_is_none_where_it_is_undefined_or_exceeds_the_limit(monkeypatch):
    assert evaluate_logits([1] * 4, np.eye(4)).auc is None
    assert evaluate_logits([0, 1, 2, 3], np.full((4, 4), np.nan)).auc is None
    monkeypatch.setattr(evaluation, "MAX_AUC_SCORES", 15)
    assert evaluate_logits([0, 1, 2, 3], np.eye(4)).auc is None
