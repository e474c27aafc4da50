"""Ops on indices and masks run in kernels, and agree exactly with the reference."""

import numpy as np
import pytest
from checked_backend import assert_matches_reference

import lamina
from lamina.nn import functional as F

ROWS = [3, -1, 3, 0]
CASES = {
    "argmax": lambda x, axis: [x.argmax(axis), x.argmin(axis), x.argmax()],
    "max": lambda x, axis: [*x.max(axis), *x.min(axis)],
    "topk": lambda x, axis: [*x.topk(3, axis), *x.topk(2, axis, largest=False), *x.topk(1, axis, largest=False)],
    "logic": lambda x, axis: [(x > 0) & (x < 1) | ~(x > -1), lamina.where((x > 0) ^ (x > 1), x, -x)],
    "index": lambda x, axis: [x.index_select(axis, lamina.tensor(ROWS[::2])), x[ROWS], x[x > 0]],
    "accuracy": lambda x, axis: [(x.argmax(axis) == (-x).argmax(axis)).to(x.dtype).mean()],
    "one_hot": lambda x, axis: [F.one_hot(x.argmax(axis), x.shape[axis]).to(x.dtype)],
}


def make_input(shape, dtype, **options):
    """With ties, infinities and NaN. Images are channels-last."""
    values = np.random.default_rng(0).choice([*np.arange(-3, 3, 0.25), np.inf, -np.inf, np.nan], shape)
    if len(shape) < 4:
        return lamina.tensor(values, dtype=dtype, **options)
    return lamina.tensor(values.transpose(0, 2, 3, 1), dtype=dtype, **options).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("shape", "axis"), [((9,), 0), ((300, 70), 1), ((40, 7), 0), ((4, 5, 6, 7), 1), ((4, 5, 6, 7), 3)]
)
@pytest.mark.parametrize("name", CASES)
def test_results_need_no_fallback(name, shape, axis):
    def compute_results(dtype):
        return [x.detach() for x in CASES[name](make_input(shape, dtype) * 2, axis)]

    assert "numpy" not in assert_matches_reference(compute_results, tolerance=1e-7)


@pytest.mark.parametrize("select", [lambda x: x[ROWS], lambda x: x[:, ROWS], lambda x: x.max(1).values])
def test_gradients_need_no_fallback(select):
    def compute_gradient(dtype):
        x = lamina.tensor(np.random.default_rng(0).normal(size=(50, 9)), dtype=dtype, requires_grad=True)
        select(x * 2).square().sum().backward()
        return [x.grad]

    assert "numpy" not in assert_matches_reference(compute_gradient)


def test_a_frozen_module_raises_for_a_computed_index_out_of_bounds():
    class Lookup(lamina.nn.Module):
        def forward(self, x):
            return x.index_select(1, x[0].long())

    frozen = lamina.freeze(Lookup())
    with pytest.raises(IndexError, match="out of bounds"):
        frozen(np.float32([[0, 5, 1]]))
    assert frozen(np.float32([[2, 0, 1]])).tolist() == [[1, 2, 0]]
