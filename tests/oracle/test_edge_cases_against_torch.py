import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from edge_cases import evaluate_calls, sample_calls

# docs/from-pytorch.md lists these.
OTHER_TYPE = r"(ReLU6|Hardtanh)\(\)\)\([iu]|^u\(3,3\)\.(all|any)|^b\(3,3\)\.square|CrossEntropyLoss\(\)\(p\(3,3\),d"
# PyTorch overflows in hardswish(1e38), and its `pow` rounds an exponent above 2**24 in only one of the two passes.
AT_EXTREMES = r"Hardswish\(\)\)\(n\(|pow\(2\*\*"
TIES = r"^i\(3,3\)\.kthvalue"
# PyTorch's errors for invalid values. It also rejects mixed dtypes and empty axes, whose results are well defined.
INVALID_VALUE_ERRORS = (
    r"index.* out of (range|bounds)|between 0 and 1|the broadcast shape|invalid max index|shape of the mask"
)


@pytest.fixture(scope="module")
def pairs():
    calls = sample_calls(5)
    with ThreadPoolExecutor() as pool:
        actual, expected = pool.map(evaluate_calls, ("lamina", "torch"), (calls, calls))
    return [(call, actual[call], expected[call]) for call in calls]


def is_close(call, actual, expected):
    return len(actual) == len(expected) and all(
        a.shape == b.shape
        and (a.dtype == b.dtype or re.search(OTHER_TYPE, call))
        and np.allclose(a, b, rtol=2e-3, atol=2e-4, equal_nan=True)
        for a, b in zip(actual, expected, strict=True)
    )


def test_results_and_gradients_agree(pairs):
    successful = [pair for pair in pairs if not any(isinstance(outcome, str) for outcome in pair[1:])]
    assert len(successful) > len(pairs) / 4
    different = [
        call
        for call, (values, gradients), (expected_values, expected_gradients) in successful
        if not is_close(call, values + gradients, expected_values + expected_gradients)
    ]
    assert [call for call in different if not re.search(f"{AT_EXTREMES}|{TIES}", call)] == []


def test_out_of_range_values_are_rejected(pairs):
    rejected = [
        (call, actual) for call, actual, expected in pairs if re.search(INVALID_VALUE_ERRORS, str(expected)[:200])
    ]
    assert len(rejected) > 20
    assert [call for call, actual in rejected if not isinstance(actual, str)] == []
