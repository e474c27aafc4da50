"""The table of op cases on the GPU's back end, through XLA's CPU target."""

import re

import numpy as np
import pytest
from op_cases import CASES
from op_runner import DEVICE, assert_same_results, reduce_compile_time

import lamina
from lamina.backends.reference import ReferencePlan
from lamina.core import scheduler
from lamina.errors import UnsupportedError
from lamina.graph import OPS, PLACEHOLDER, SCALAR, Op, OpKind

pytest.importorskip("jax")

CASES_PER_PROGRAM = 25  # cases per program, since compiling takes most of the time
fast_compilation = pytest.fixture(autouse=True)(reduce_compile_time)


class OnDevice:
    """lamina, with the tensors that a case creates on the device."""

    def __getattr__(self, name):
        member = getattr(lamina, name)
        if getattr(member, "__module__", "") == "lamina.core.creation":
            return lambda *arguments, **options: member(*arguments, **options | {"device": DEVICE})
        return member


@pytest.mark.parametrize("first", range(0, len(CASES), CASES_PER_PROGRAM))
def test_float32_on_xla_matches_the_float64_reference(first):
    cases = CASES[first : first + CASES_PER_PROGRAM]
    for case, named in zip(cases, [case.record_results(OnDevice(), np.float32) for case in cases], strict=True):
        assert {tensor.device.type for tensor in named.values()} == {DEVICE}, case.name
        actual = {f"{case.name}: {name}": tensor.numpy() for name, tensor in named.items()}
        with scheduler.use_backend(ReferencePlan):
            expected = {
                f"{case.name}: {name}": values for name, values in case.compute_results(lamina, np.float64).items()
            }
        assert_same_results(actual, expected)


def test_every_op_has_a_lowering():
    from lamina.backends.xla.plan import get_rule

    # The CPU back end has ops of its own, which only its passes create.
    public_ops = {op for op in OPS.values() if re.match(r"lamina\.(?!backends)", type(op).__module__)}
    assert len(public_ops) > 100 and all(map(get_rule, public_ops - {SCALAR, PLACEHOLDER}))


def test_an_op_without_a_lowering_is_rejected_by_name():
    class Twice(Op, kind=OpKind.OPAQUE):
        def infer_shape(self, attrs, x):
            return x.shape, x.dtype

    result = lamina.core.apply(Twice("twice", is_registered=False), lamina.ones(2, device=DEVICE))
    with pytest.raises(UnsupportedError, match="twice runs only on the CPU"):
        result.numpy()
