import numpy as np
import pytest
import torch
from op_cases import CASES, ERROR_CASES
from op_runner import assert_same_results

import lamina
from lamina.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:Using padding", "ignore:size_average")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values_gradients_and_state_match(case):
    actual = case.compute_results(lamina, np.float32)
    assert_same_results(actual, case.compute_results(torch, np.float64))
    types = {name: values.dtype for name, values in case.compute_results(torch, np.float32).items()}
    assert {name: values.dtype for name, values in actual.items()} == types


@pytest.mark.parametrize("case", [m for m in ERROR_CASES if m.error is not UnsupportedError], ids=lambda m: m.message)
def test_torch_rejects_the_same_calls(case):
    with pytest.raises((RuntimeError, ValueError, IndexError)):
        case.function(torch, torch.nn.functional)


@pytest.mark.parametrize(
    "values",
    [
        *(3, 2.5, True, [], [[1, -20], [300, 4]], [1.0, 20.0], [[0.5, -1.25], [10.125, 3.0]], [1e-6, 1.0]),
        *(
            [float("nan"), 1.5],
            np.arange(3, dtype=np.uint8),
            np.linspace(0, 1, 3),
            np.arange(24.0).reshape(2, 3, 4).tolist(),
        ),
    ],
    ids=str,
)
def test_tensors_print_identically(values):
    assert repr(lamina.tensor(values)) == repr(torch.tensor(values)).replace("torch", "lamina")
