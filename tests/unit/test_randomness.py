from statistics import NormalDist

import numpy as np
import pytest

import lamina
from lamina.errors import SettingsError
from lamina.nn import functional as F


def sample_tensors():
    return [
        lamina.rand(5),
        lamina.randn(2, 3),
        lamina.randint(100, (4,)),
        lamina.randperm(9),
        F.dropout(lamina.ones(40)),
    ]


def to_lists(tensors):
    return [x.tolist() for x in tensors]


def test_sample_is_determined_when_it_is_recorded():
    lamina.manual_seed(3)
    late = sample_tensors()
    lamina.manual_seed(3)
    early = to_lists(sample_tensors())
    later = to_lists(sample_tensors())
    assert to_lists(late[::-1])[::-1] == early
    assert all(a != b for a, b in zip(early, later, strict=True))


def test_the_state_can_be_saved_and_restored():
    state, first = lamina.get_rng_state(), to_lists(sample_tensors())
    lamina.set_rng_state(state)
    assert to_lists(sample_tensors()) == first
    with pytest.raises(SettingsError, match="get_rng_state"):
        lamina.set_rng_state(lamina.zeros(3))


def test_explicit_generator_does_not_advance_the_default():
    state = lamina.get_rng_state()
    first, second, other = (lamina.randn(4, generator=lamina.Generator().manual_seed(seed)) for seed in (1, 1, 2))
    assert first.equal(second) and not first.equal(other) and state.equal(lamina.get_rng_state())


def test_normal_values_are_the_quantiles_of_uniform_ones():
    lamina.manual_seed(0)
    uniform = lamina.rand(50_000).numpy()
    lamina.manual_seed(0)
    normal = lamina.empty(50_000).normal_(2, 3).numpy()
    np.testing.assert_allclose(normal, list(map(NormalDist(2, 3).inv_cdf, uniform.tolist())), atol=1e-4)
    assert np.abs(np.sort(uniform) - np.linspace(0, 1, len(uniform))).max() < 0.01


def test_consecutive_samples_and_seeds_are_uncorrelated():
    rows = [lamina.rand(10_000, generator=g) for g in map(lamina.manual_seed, range(3)) for _ in range(3)]
    assert np.abs(np.corrcoef(lamina.stack(rows).numpy()) - np.eye(9)).max() < 0.05


def test_float16_samples_stay_in_range():
    lamina.manual_seed(0)
    assert lamina.randn(50_000, dtype=lamina.half).isfinite().all() and lamina.rand(50_000, dtype=lamina.half).max() < 1


def test_sample_ranges_and_frequencies():
    lamina.manual_seed(0)
    uniform = lamina.empty(9999).uniform_(-2, 5)
    assert -2 <= uniform.min() < -1.99 and 4.99 < uniform.max() <= 5
    assert lamina.randint(-1, 2, (99,)).unique().tolist() == [-1, 0, 1]
    assert lamina.randperm(7).sort().values.tolist() == list(range(7))
    frequencies = lamina.bernoulli(lamina.tensor([0, 0.3, 1]).expand(9999, 3)).mean(0)
    assert frequencies.tolist() == [0, pytest.approx(0.3, abs=0.02), 1]
    noise = lamina.normal(lamina.tensor([1.0, -4.0]).expand(9999, 2), 0.5)
    assert [*noise.mean(0).tolist(), *noise.std(0).tolist()] == pytest.approx([1, -4, 0.5, 0.5], abs=0.02)
    assert sorted(lamina.multinomial(lamina.tensor([0, 2.0, 0, 1]), 2).tolist()) == [1, 3]


@pytest.mark.parametrize("read_first", [False, True])
def test_dropout_keeps_the_mean_and_sends_the_gradient_through_the_same_mask(read_first):
    lamina.manual_seed(0)
    x = lamina.ones(100, 100, requires_grad=True)
    y = F.dropout(x, 0.25)
    if read_first:
        lamina.synchronize()
    y.sum().backward()
    assert x.grad.equal(y) and y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert y.mean().item() == pytest.approx(1, abs=0.03)
    assert not F.dropout(x, 1).any()


def test_dropout2d_drops_whole_channels():
    lamina.manual_seed(0)
    y = F.dropout2d(lamina.ones(4, 9, 3, 5))
    assert y.amax((2, 3)).equal(y.amin((2, 3))) and y.unique().tolist() == [0, 2]
