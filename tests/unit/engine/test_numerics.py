"""Results that must be exact or local, whichever algorithm the CPU back end selects."""

import numpy as np
import pytest
from checked_backend import CheckedPlan, executed_kernels

import lamina
from lamina.backends.cpu.kernels.winograd_transforms import VARIANTS
from lamina.backends.cpu.lowering import winograd
from lamina.core import scheduler
from lamina.nn import functional as F


@pytest.fixture(params=VARIANTS, ids=lambda variant: f"F({variant.tile_size},{variant.kernel_size})")
def variant(request, monkeypatch):
    monkeypatch.setattr(winograd, "select_variant", lambda *_: request.param)
    return request.param


def convolve_with_reference(function, images, weights, padding):
    """Returns Winograd's float32 result and the float64 reference."""
    executed_kernels.clear()
    with scheduler.use_backend(lambda program: CheckedPlan(program)):  # a new key, so that no cached plan is used
        x, weight = lamina.tensor(images, dtype=lamina.float32), lamina.tensor(weights, dtype=lamina.float32)
        actual = function(x, weight, padding=padding).numpy()
    assert "winograd_forward" in executed_kernels
    return actual, function(x.double(), weight.double(), padding=padding).numpy()


@pytest.mark.parametrize("function", [F.conv2d, F.conv_transpose2d])
@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e6, -1e30])
@pytest.mark.parametrize("channel_counts", [(3, 21), (19, 70)])
def test_an_outlier_affects_only_the_windows_that_contain_it(variant, function, outlier, channel_counts):
    random, (input_count, output_count) = np.random.default_rng(0), channel_counts
    images = random.normal(size=(40, input_count, 11, 14))
    for index in range(len(images)):
        images[index, index % input_count, index % 11, index * 3 % 14] = outlier
    shape = (output_count, input_count) if function is F.conv2d else channel_counts
    weights = random.normal(size=(*shape, variant.kernel_size, variant.kernel_size))
    actual, expected = convolve_with_reference(function, images, weights, padding=1)
    window_norms = function(lamina.tensor(images**2), lamina.tensor(weights * 0 + 1), padding=1).sqrt().numpy()
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert (np.abs(actual[is_finite] - expected[is_finite]) <= 1e-4 * window_norms[is_finite]).all()


@pytest.mark.parametrize("edge", range(4, 10))
def test_a_large_constant_region_does_not_disturb_its_neighbors(variant, edge):
    random = np.random.default_rng(0)
    images = random.normal(size=(2, 8, 16, 16))
    images[0, :, edge:] = images[1, :, :, :edge] = -3e7
    weights = random.uniform(0.5, 1, (8, 8, variant.kernel_size, variant.kernel_size))
    np.testing.assert_allclose(*convolve_with_reference(F.conv2d, images, weights, padding=0), rtol=1e-4, atol=1e-3)


def test_a_window_of_zeros_gives_exactly_zero(variant):
    random = np.random.default_rng(0)
    images = random.normal(size=(2, 16, 24, 24))
    images[:, :, 5:16, 6:19] = 0
    weights = random.normal(size=(16, 16, variant.kernel_size, variant.kernel_size))
    actual, expected = convolve_with_reference(F.conv2d, images, weights, padding=2)
    np.testing.assert_array_equal(actual == 0, expected == 0)


@pytest.mark.parametrize("scale", [1, 1 / 16])
def test_fixed_point_filters_are_exact_on_integers(variant, scale):
    random = np.random.default_rng(0)
    weights = random.integers(-4, 5, (20, 17, variant.kernel_size, variant.kernel_size)) * scale
    np.testing.assert_array_equal(
        *convolve_with_reference(F.conv2d, random.integers(256, size=(2, 17, 13, 9)), weights, 1)
    )


@pytest.mark.parametrize("position", [0, 1, 40, 5000])
@pytest.mark.parametrize("shape", [(8192, 20), (20, 8192), (1, 200_000)])
def test_variance_is_accurate_for_any_outlier_position(shape, position):
    values = np.random.default_rng(0).normal(100, 1, shape).astype(np.float32)
    axis = int(np.argmax(shape))
    np.moveaxis(values, axis, 0)[position] = 1e5
    np.testing.assert_allclose(lamina.tensor(values).var(axis).numpy(), values.var(axis, np.float64, ddof=1), rtol=1e-5)


def test_batch_statistics_are_accurate_with_an_outlier_in_the_first_pixel():
    images = np.random.default_rng(0).normal(size=(8, 4, 64, 7)).astype(np.float32)
    images[0, :, 0, 0] = 1e5
    output = F.conv2d(lamina.tensor(images), lamina.randn(16, 4, 3, 3))
    mean, variance = lamina.zeros(16), lamina.zeros(16)
    F.batch_norm(output, mean, variance, training=True, momentum=1)
    np.testing.assert_allclose(variance.numpy(), output.numpy().var((0, 2, 3), np.float64, ddof=1), rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_variance_of_a_constant_is_zero(axis):
    assert not lamina.tensor(np.full((700, 300), 0.1, np.float32)).var(axis).numpy().any()


@pytest.mark.parametrize("epsilon", [1e-40, 1.5e-45, lamina.tensor([1e-40])], ids=str)
def test_a_denormal_epsilon_keeps_log_finite(epsilon):
    zeros = lamina.tensor(np.zeros(1 << 18, np.float32))  # enough for every thread
    expected = np.log(np.float32(float(epsilon)))
    np.testing.assert_allclose((zeros + epsilon).log().numpy(), expected, rtol=1e-6)
    stored = zeros.clamp(min=epsilon)
    lamina.synchronize()
    np.testing.assert_allclose(stored.log().numpy(), expected, rtol=1e-6)


def test_denormals_are_flushed_without_a_denormal_scalar():
    assert not (lamina.tensor(np.full(1 << 18, 1e-30, np.float32)) * 1e-10).numpy().any()


def test_representable_powers_are_exact():
    exponents = np.arange(-126, 128, dtype=np.float32)
    np.testing.assert_array_equal((2 ** lamina.tensor(exponents)).numpy(), np.ldexp(1.0, exponents.astype(int)))
    assert (10 ** lamina.arange(8.0)).tolist() == [10**n for n in range(8)]
    assert (lamina.tensor([-3.0, 7, 49, 1e4]) ** lamina.tensor([5, 4, 0.5, 0.25])).tolist() == [-243, 2401, 7, 10]


def test_pow_follows_ieee_754():
    special = np.array([0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e10, -1e10, np.inf, -np.inf, np.nan], np.float32)
    with np.errstate(all="ignore"):
        expected = np.power(special[:, None].astype(np.float64), special).astype(np.float32)
    np.testing.assert_allclose((lamina.tensor(special)[:, None] ** lamina.tensor(special)).numpy(), expected, rtol=2e-7)


def test_sine_and_cosine_of_huge_angles():
    angles = (np.logspace(0, 38, 500) * np.resize([1, -1], 500)).astype(np.float32)
    np.testing.assert_allclose(lamina.tensor(angles).sin().numpy(), np.sin(angles, dtype=np.float64), atol=3e-7)
    np.testing.assert_allclose(lamina.tensor(angles).cos().numpy(), np.cos(angles, dtype=np.float64), atol=3e-7)
