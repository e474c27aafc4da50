"""Compares a call through `torch.compile(backend="lamina")` with the same call in eager PyTorch."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from lamina.dynamo import explain


def compile_model(model, **options):
    return torch.compile(model, backend="lamina", **options)


def run_step(forward, inputs, parameters=()):
    """Returns the outputs, the inputs afterwards, the next random number, and all gradients, for a fixed seed."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    torch.manual_seed(1)
    outputs = tree_leaves(forward(*inputs))
    random_value, generator = torch.rand(1), torch.Generator().manual_seed(2)
    terms = [(y * torch.randn(y.shape, generator=generator)).sum() for y in outputs if y.requires_grad]
    targets = [x for x in (*inputs, *parameters) if x.requires_grad]
    grads = torch.autograd.grad(sum(terms), targets, allow_unused=True) if terms else ()
    return {"outputs": outputs, "inputs": inputs, "random value": [random_value], "gradients": list(grads)}


def assert_tensors_match(actual, expected, tolerance=1e-4, name="tensors"):
    """Errors are relative to each tensor's norm, or to 1% of the largest norm, since some gradients cancel to zero."""
    norms = [x if x is None else x.detach().double().norm().item() for x in expected]
    min_scale = 0.01 * max([x for x, y in zip(norms, expected, strict=True) if x and y.is_floating_point()], default=0)
    for index, (x, y, norm) in enumerate(zip(actual, expected, norms, strict=True)):
        assert (x is None) == (y is None), f"{name}[{index}]"
        if y is not None:
            assert (x.shape, x.dtype, x.requires_grad) == (y.shape, y.dtype, y.requires_grad), f"{name}[{index}]"
            error = (x.detach().double() - y.detach().double()).norm().item()
            assert error <= tolerance * max(norm, min_scale), f"{name}[{index}]"


def assert_matches_eager(model, *inputs, tolerance=1e-4, gradient_tolerance=None, **options):
    """Checks outputs, mutated inputs, random state, gradients and buffers. Returns the `Explanation` of the call."""
    results = []
    for forward, module in (reference := copy.deepcopy(model), reference), (compile_model(model, **options), model):
        is_module = isinstance(module, torch.nn.Module)
        results.append(run_step(forward, inputs, list(module.parameters()) if is_module else ()))
        results[-1]["buffers"] = list(module.buffers()) if is_module else []
    expected, actual = results
    for name in expected:
        bound = gradient_tolerance if name == "gradients" and gradient_tolerance else tolerance
        assert_tensors_match(actual[name], expected[name], bound, name)
    return None if options else explain(model, *[x.detach().clone().requires_grad_(x.requires_grad) for x in inputs])
