"""Tensor methods that are composed of other ops have PyTorch's values and gradients."""

import numpy as np
import pytest
import torch

import lamina

VALUES = np.random.default_rng(0).standard_normal((3, 5), np.float32)
VALUES[1, 2] = 0
CALLS = {
    "cumprod": lambda lib, x: lib.cumprod(x, 1) + x.cumprod(-2),
    "cumprod of one element": lambda lib, x: x[:1].cumprod(0),
    "cumprod of integers": lambda lib, x: (x > -1).cumprod(1) * x,
    "baddbmm": lambda lib, x: lib.baddbmm(x[0], x.T[None], x[None], beta=0.5, alpha=2),
    "addmm ignores NaN if beta is 0": lambda lib, x: lib.addmm(lib.full((3, 3), np.nan), x, x.T, beta=0),
    "addmm_": lambda lib, x: x[:, :3].clone().addmm_(x, x.T, alpha=-2),
    "take_along_dim": lambda lib, x: lib.take_along_dim(x, lib.tensor([[4, 0]]), 1),
    "take_along_dim without dim": lambda lib, x: x.take_along_dim(lib.tensor([[14, 3]])),
    "index_fill": lambda lib, x: x.index_fill(1, lib.tensor([0, -2]), 7),
    "index_fill_": lambda lib, x: x.clone().index_fill_(0, lib.tensor([1]), x[0, 0]),
    "fill_diagonal_": lambda lib, x: (x * 2).fill_diagonal_(-3),
    "randint_like": lambda lib, x: x + lib.randint_like(x, 4, 5) + lib.randint_like(x, 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name):
    results = []
    for library in lamina, torch:
        x = library.tensor(VALUES, requires_grad=True)
        y = CALLS[name](library, x)
        (y + 1).square().sum().backward()
        results.append((y.detach().numpy(), x.grad.numpy()))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, equal_nan=False, strict=True)
