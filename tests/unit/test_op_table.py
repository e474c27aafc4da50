import numpy as np
import pytest
from op_cases import CASES, ERROR_CASES
from op_runner import assert_same_results

import lamina
from lamina.autograd import gradcheck
from lamina.backends.cpu.lowering import lower
from lamina.backends.cpu.plan import CpuPlan
from lamina.backends.reference import ReferencePlan
from lamina.core import scheduler


def compile_without_fallbacks(program):
    """Of the ops from float32 to float32, only the one that docs/architecture.md names may run in NumPy."""
    lowered = lower(program)
    for node in (step.origin.anchor for step in lowered.steps if step.fallback and step.origin):
        if node and all(x.dtype == np.float32 and x.size for x in (node, *node.inputs)):
            assert node.op.name == "cumsum", f"{node.op.name} fell back to its reference"
    return CpuPlan(program, lowered)


def has_smooth_gradient(case):
    return case.is_smooth and any(spec.requires_grad for spec in case.inputs)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_float32_on_the_default_back_end_matches_the_float64_reference(case):
    with scheduler.use_backend(ReferencePlan):
        expected = case.compute_results(lamina, np.float64)
    with scheduler.use_backend(compile_without_fallbacks):
        assert_same_results(case.compute_results(lamina, np.float32), expected)


@pytest.mark.parametrize("case", list(filter(has_smooth_gradient, CASES)), ids=lambda case: case.name)
def test_reference_gradients_match_finite_differences(case):
    with scheduler.use_backend(ReferencePlan):
        inputs = case.make_inputs(lamina, np.float64)
        assert gradcheck(lambda *x: case.compute_outputs(lamina, *x), inputs, eps=1e-7, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("case", ERROR_CASES, ids=lambda case: case.message)
def test_an_invalid_call_raises_immediately_with_its_cause(case):
    with pytest.raises(case.error, match=case.message):
        case.function(lamina, lamina.nn.functional)
