"""Random programs of views, NumPy exports and in-place writes, and gradients at ties, against PyTorch."""

import itertools
import random

import numpy as np
import pytest
import torch

import lamina

VIEWS = [
    lambda x: x[1:] if len(x) > 1 else x[:],
    lambda x: x[..., ::2],
    lambda x: x.transpose(0, -1),
    lambda x: x.unsqueeze(0),
    lambda x: x.detach(),
    lambda x: x.unfold(0, 2, 2) if len(x) > 1 else x,
]


def run_random_program(library, seed):
    choose = random.Random(seed).choice
    initial = np.arange(30, dtype=choose(["f4", "i8"])).reshape(6, 5)
    tensors, arrays, results = [library.tensor(initial)], [], []
    for step in range(40):
        x, action = choose(tensors), choose(range(10))
        if action < 2:
            tensors.append(choose(VIEWS)(x))
        elif action == 2:
            arrays.append(x.numpy())
        elif action == 3 and arrays:
            choose(arrays)[0] += step
        elif action == 4 and arrays:
            tensors.append(library.from_numpy(choose(arrays)))
        elif action == 5 and arrays:
            results.append(arrays.pop(0).copy())
        elif action == 6:
            x.add_(step)
        elif action == 7:
            x[choose([0, [0], ...])] = step
        elif action == 8:
            results.append(choose([x.clone, x.neg, x.sum])())
        elif len(tensors) > 1:
            tensors.pop(choose(range(len(tensors))))
    return [values.tolist() for values in (*results, *arrays, *tensors)]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_agree(seed):
    assert run_random_program(lamina, seed) == run_random_program(torch, seed)


def compute_with_gradients(library, function, *arrays):
    inputs = [library.tensor(array, dtype=library.float32, requires_grad=True) for array in arrays]
    result = function(*inputs)
    result.backward(library.arange(1.0, result.numel() + 1).view(result.shape))
    return [result.tolist(), *[(library.zeros_like(x) if x.grad is None else x.grad).tolist() for x in inputs]]


def assert_same_gradients(function, *arrays):
    np.testing.assert_equal(*[compute_with_gradients(library, function, *arrays) for library in (lamina, torch)])


@pytest.mark.parametrize(("axis", "size", "step"), [(0, 2, 2), (1, 2, 3), (-1, 3, 3), (1, 5, 1)])
def test_gradients_flow_through_writes_to_windows(axis, size, step):
    def scale_windows(x, factor):
        y = x * 1
        y.unfold(axis, size, step)[1:].add_(factor)
        return y.unfold(axis, 2, 1)

    assert_same_gradients(scale_windows, np.arange(60).reshape(4, 5, 3), 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, low, high: x.clamp(low, high),
        lambda x, low, high: x.clamp(min=low) + x.clamp_max(high),
        lambda x, low, high: x.clamp(0, 1) + x.clamp(1, 1) + x.clamp_min(1),
    ],
)
def test_clamp_gradients_agree_at_ties(function):
    assert_same_gradients(function, *np.transpose(list(itertools.product([-1, 0, 1, 2, np.nan], [0, 1], [0, 1]))))
