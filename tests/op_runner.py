"""How a row of `op_cases` samples its inputs, runs, and is compared."""

import os
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-4
DEVICE = os.environ.get("LAMINA_TEST_DEVICE", "xla")  # of the XLA tests; "cuda" runs them on a GPU


class Input(NamedTuple):
    shape: tuple
    sample: Callable
    requires_grad: bool


def make_normal(*shape, mean=0.0, std=1.0, requires_grad=True):
    return Input(shape, lambda random: random.normal(mean, std, shape).astype(np.float32), requires_grad)


def make_uniform(low, high, *shape, requires_grad=True):
    return Input(shape, lambda random: random.uniform(low, high, shape).astype(np.float32), requires_grad)


def make_positive(*shape, requires_grad=True):
    return make_uniform(0.3, 3, *shape, requires_grad=requires_grad)


def make_integers(low, high, *shape, dtype=np.int64):
    return Input(shape, lambda random: random.integers(low, high, shape).astype(dtype), False)


def make_booleans(*shape):
    return make_integers(0, 2, *shape, dtype=bool)


class Case(NamedTuple):
    name: str
    function: Callable
    inputs: tuple
    is_smooth: bool  # False where finite differences cross a nondifferentiable point, or lose precision to a large mean

    def make_inputs(self, library, dtype, device="cpu"):
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        arrays = [spec.sample(random) for spec in self.inputs]
        return [
            library.tensor(
                x.astype(dtype) if x.dtype.kind == "f" else x, requires_grad=spec.requires_grad, device=device
            )
            for x, spec in zip(arrays, self.inputs, strict=True)
        ]

    def compute_outputs(self, library, *tensors):
        result = self.function(library, library.nn.functional, *tensors)
        return list(result) if isinstance(result, (tuple, list)) else [result]

    def record_results(self, library, dtype, device="cpu"):
        """Returns by name: the outputs, the gradients of a random linear combination of them, and the other inputs."""
        tensors, random = self.make_inputs(library, dtype, device), np.random.default_rng(1)
        outputs = self.compute_outputs(library, *tensors)
        if tracked := [y for y in outputs if y.requires_grad]:
            cotangents = [library.tensor(random.normal(size=tuple(y.shape)).astype(np.float32)).to(y) for y in tracked]
            library.autograd.backward(tracked, cotangents)
        named = {f"output {i}": y for i, y in enumerate(outputs)}
        named |= {f"gradient {i}": x.grad for i, x in enumerate(tensors) if x.grad is not None}
        named |= {f"input {i}": x for i, x in enumerate(tensors) if not x.requires_grad}
        return named

    def compute_results(self, library, dtype):
        return {name: tensor.detach().numpy() for name, tensor in self.record_results(library, dtype).items()}


def assert_same_results(actual, expected, tolerance=TOLERANCE):
    """The error is relative to the largest expected element."""
    assert actual.keys() == expected.keys()
    for name, reference in expected.items():
        assert (actual[name].shape, actual[name].dtype.kind) == (reference.shape, reference.dtype.kind), name
        if reference.dtype.kind == "f":
            largest = np.abs(reference[np.isfinite(reference)]).max(initial=0)
            np.testing.assert_allclose(actual[name], reference, rtol=0, atol=tolerance * largest, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], reference, err_msg=name, strict=True)


def reduce_compile_time(monkeypatch):
    """A fixture's body: lowers the optimization level of XLA's CPU target, which shortens compilation."""
    import jax

    from lamina.backends.xla import plan

    older_emitters = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    if DEVICE == "xla":
        monkeypatch.setattr(plan, "COMPILER_OPTIONS", {"xla_backend_optimization_level": 0, **older_emitters})
