import numpy as np
import pytest
from edge_cases import CALLS, HAS_MEMORY_LIMIT, evaluate_calls, sample_calls

import lamina
from lamina import models, nn
from lamina.errors import SettingsError, ShapeError, UnsupportedError
from lamina.nn import functional as F


def test_no_call_crashes_the_interpreter():
    outcomes = evaluate_calls("lamina", sample_calls(0))
    errors = {call: outcome for call, outcome in outcomes.items() if isinstance(outcome, str)}
    assert {call: error for call, error in errors.items() if error.startswith("Crash")} == {}
    assert len(errors) < 0.7 * len(outcomes)
    assert not HAS_MEMORY_LIMIT or set(CALLS["too large"]) <= errors.keys()


def test_crash_is_reported_and_remaining_calls_run():
    crash, after = evaluate_calls("lamina", ["__import__('os')._exit(3)", "n(2)+1"]).values()
    assert crash.startswith("Crash: status 3")
    assert after == ([3], [])


HALVES = lamina.full((3,), 0.5)


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda: F.binary_cross_entropy(HALVES * 3, HALVES), ShapeError, "inputs from 0 to 1"),
        (lambda: F.binary_cross_entropy(HALVES * lamina.nan, HALVES), ShapeError, "inputs from 0 to 1"),
        (lambda: F.binary_cross_entropy(HALVES, -HALVES), ShapeError, "targets from 0 to 1"),
        (lambda: F.binary_cross_entropy(HALVES, HALVES, HALVES[:, None]), ShapeError, "weight of shape"),
        (lambda: nn.BCEWithLogitsLoss(pos_weight=HALVES[:, None])(HALVES, HALVES), ShapeError, "pos_weight"),
        (lambda: F.triplet_margin_loss(HALVES, HALVES, HALVES, margin=-1), SettingsError, "margin"),
        (lambda: F.cross_entropy(lamina.ones(1, 0), lamina.tensor([-100])), ShapeError, "one class"),
        (lambda: models.ResNet(depth=19), SettingsError, "18, 34"),
    ],
)
def test_invalid_call_raises(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call()


def test_checking_probabilities_does_not_run_a_sigmoid_early():
    probabilities = (lamina.randn(3, 1) * 2).sigmoid().squeeze(1)
    F.binary_cross_entropy(probabilities, HALVES)
    assert probabilities._node.value is None


def test_prelu_keeps_its_slope_on_integers():
    np.testing.assert_array_equal(nn.PReLU()(lamina.tensor([-4, 4])).numpy(), [-1, 4])


def test_data_parallel_rejects_several_gpus(monkeypatch):
    monkeypatch.setattr("lamina.nn.containers.device_count", lambda: 0)
    assert nn.DataParallel(nn.ReLU(), [0, 1])(-HALVES).sum() == 0
    monkeypatch.setattr("lamina.nn.containers.device_count", lambda: 2)
    with pytest.raises(UnsupportedError, match="DistributedDataParallel"):
        nn.DataParallel(nn.ReLU(), [0, 1])
