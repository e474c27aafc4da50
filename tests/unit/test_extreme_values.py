"""Results at bounds, at the limits of each float type, and the attributes of those types."""

import math
import pickle

import numpy as np
import pytest

import lamina
from lamina.nn import functional as F


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["remainder", "fmod", "floor_divide"])
def test_division_with_remainder_is_exact(name, dtype):
    values = np.array([0, 0.1, 1, 5, 7, 1e30, math.inf], dtype)
    dividends, divisors = np.meshgrid(*[np.concatenate([values, -values])] * 2)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(dividends.astype(float), divisors.astype(float)).astype(dtype)
    actual = getattr(lamina, name)(lamina.tensor(dividends), lamina.tensor(divisors))
    np.testing.assert_array_equal(actual.numpy(), expected)


@pytest.mark.parametrize(("bound_type", "expected"), [(float, [0, 0, 1, 0, 0]), (lamina.tensor, [0, 0.5, 1, 0.5, 0])])
def test_clamp_gradient_at_the_bounds(bound_type, expected):
    x = lamina.tensor([-1, 0, 0.5, 1, 2], requires_grad=True)
    x.clamp(bound_type(0.0), bound_type(1.0)).sum().backward()
    assert x.grad.tolist() == expected


def test_log2_is_exact_on_powers_of_two():
    exponents = np.arange(-126, 128)
    assert lamina.tensor(2.0**exponents, lamina.float32).log2().tolist() == exponents.tolist()


def test_log10_is_exact_on_powers_of_ten():
    exponents = np.arange(-10, 11)
    assert lamina.tensor(10.0**exponents, lamina.float32).log10().tolist() == exponents.tolist()


def test_std_is_accurate_where_squares_overflow_or_underflow():
    scales = np.array([1e-36, 1e-22, 1, 1e22, 1e37])
    x = lamina.tensor(scales[:, None] * [1, -1, 3], lamina.float32)
    np.testing.assert_allclose(x.std(1).numpy(), 2 * scales, rtol=1e-6)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: x.mean(),
        lambda x: x.std(),
        lambda x: (x / 4).var(),
        lambda x: (x / 4).norm(),
        lambda x: (x * 0).logsumexp((0, 1, 2, 3)),
        lambda x: (x * 0).flatten().log_softmax(0)[:4],
        lambda x: F.adaptive_avg_pool2d(x, 1),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.group_norm(x, 1),
        lambda x: F.cross_entropy(x, lamina.zeros(2, 130, 130).long()),
    ],
)
def test_float16_reductions_accumulate_in_float32(reduce):
    x = lamina.tensor(np.random.default_rng(0).integers(0, 256, (2, 2, 130, 130)) * 4, lamina.half)
    actual = reduce(x)
    assert actual.dtype == lamina.half
    np.testing.assert_allclose(actual.numpy(), reduce(x.double()).numpy(), rtol=1e-3, atol=1e-4)


def test_float16_batch_norm_updates_its_running_statistics():
    mean, variance = lamina.zeros(1).half(), lamina.ones(1).half()
    F.batch_norm(lamina.tensor([[1.0], [3.0]]).half(), mean, variance, training=True, momentum=0.5)
    assert (mean.item(), variance.item()) == (1, 1.5)


def test_random_float64_values_are_finer_than_float32():
    assert len(lamina.rand(20_000, dtype=lamina.double, generator=lamina.Generator()).unique()) == 20_000


@pytest.mark.parametrize("name", ["bool", "uint8", "int64", "float16", "float32", "float64"])
def test_dtype_has_the_attributes_of_pytorch_and_works_in_numpy(name):
    dtype = lamina.zeros(1, dtype=name).dtype
    assert dtype is getattr(lamina, name) is pickle.loads(pickle.dumps(dtype))
    assert isinstance(dtype, lamina.dtype)
    assert dtype.is_floating_point is name.startswith("float")
    assert dtype.is_signed is (name not in ("bool", "uint8"))
    assert np.zeros(1, dtype).dtype == dtype == getattr(np, name)
    assert dtype in {np.dtype(name)}
    assert dtype != lamina.bfloat16
