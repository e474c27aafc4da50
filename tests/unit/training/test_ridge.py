"""The closed-form ridge solver, against refitting without each row or group."""

import numpy as np
import pytest

from lamina.optim.ridge import fit_ridge


def predict_by_normal_equations(features, targets, is_fitted, penalty):
    design = np.column_stack([features / features.std(axis=0), np.ones(len(features))])
    regularizer = np.diag([penalty] * features.shape[1] + [0])
    fitted = design[is_fitted]
    return design @ np.linalg.solve(fitted.T @ fitted + regularizer, fitted.T @ targets[is_fitted])


@pytest.mark.parametrize(("feature_count", "group_size"), [(5, 1), (60, 1), (60, 3), (5, 10)])
def test_held_out_predictions_equal_refitting(feature_count, group_size):
    random = np.random.default_rng(0)
    features = random.normal(3, 1, (30, feature_count))
    targets = features[:, :2] + random.normal(0, 0.5, (30, 2))
    groups = np.arange(30) // group_size
    fit = fit_ridge(features, targets, groups if group_size > 1 else None)
    expected = predict_by_normal_equations(features, targets, groups >= 0, fit.penalty)
    np.testing.assert_allclose(features @ fit.weight.T + fit.bias, expected, atol=2e-3)
    for group in set(groups):
        expected = predict_by_normal_equations(features, targets, groups != group, fit.penalty)
        np.testing.assert_allclose(fit.held_out_predictions[groups == group], expected[groups == group], atol=5e-3)


def test_noise_gets_a_larger_penalty_than_signal():
    random = np.random.default_rng(0)
    features = random.normal(size=(200, 20))
    assert fit_ridge(features, random.normal(size=(200, 3))).penalty > 100 * fit_ridge(features, features).penalty


@pytest.mark.parametrize("row_count", [1, 2, 12])
def test_constant_features_predict_the_mean(row_count):
    targets = np.arange(row_count, dtype=np.float32)[:, None]
    fit = fit_ridge(np.ones((row_count, 4), np.float32), targets)
    assert not fit.weight.any()
    np.testing.assert_allclose(fit.bias, targets.mean())
    assert np.isfinite(fit.held_out_predictions).all()
