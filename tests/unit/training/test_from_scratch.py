"""The initialization and the learning rates of the compact network."""

import numpy as np
import pytest

import lamina
from lamina import nn
from lamina.models.compact import Compact
from lamina.training.layer_roles import find_layer_roles, get_version_1_layer_roles, make_optimizer
from lamina.training.whitening import whiten_filters


def test_whitened_filters_decorrelate_smooth_images_and_come_in_opposite_pairs():
    images = np.random.default_rng(0).normal(size=(64, 1, 16, 16)).cumsum(2).cumsum(3).astype(np.float32)
    conv = nn.Conv2d(1, 12, 3, bias=False)
    whiten_filters(conv, images, seed=0)
    responses = conv(lamina.tensor(images)).detach().numpy().transpose(1, 0, 2, 3).reshape(12, -1)
    np.testing.assert_allclose(np.corrcoef(responses[:6]), np.eye(6), atol=0.1)
    np.testing.assert_allclose(responses[6:], -responses[:6], atol=1e-3)


@pytest.mark.parametrize(("channels", "side", "filter_count"), [(1, 1, 4), (1, 3, 33), (3, 8, 5)])
def test_blank_images_of_any_size_give_finite_filters(channels, side, filter_count):
    conv = nn.Conv2d(channels, filter_count, 3, bias=False)
    whiten_filters(conv, np.zeros((2, channels, side, side), np.float32), seed=0)
    assert np.isfinite(conv.weight.detach().numpy()).all()


def test_batch_norm_biases_get_a_higher_rate_except_in_version_1_runs():
    network = Compact((1, 8, 8), 2, 4)

    def get_peak_lr(roles, parameter):
        groups = make_optimizer(network, roles, "muon", 1.0, 1.0, 0.1).param_groups
        return next(group["peak_lr"] for group in groups if any(member is parameter for member in group["params"]))

    roles, norm = find_layer_roles(network, (1, 8, 8)), network.features[0].bn
    assert get_peak_lr(roles, norm.bias) > get_peak_lr(roles, norm.weight) == 1
    assert get_peak_lr(get_version_1_layer_roles(network), norm.bias) == 1
