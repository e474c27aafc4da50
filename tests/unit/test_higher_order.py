"""`create_graph=True`: second derivatives against finite differences of the first."""

import re

import numpy as np
import pytest
from op_cases import CASES
from op_runner import DEVICE, assert_same_results

import lamina
from lamina import nn
from lamina.autograd import Function, NumpyFunction, grad, gradcheck
from lamina.backends.reference import ReferencePlan
from lamina.core import scheduler
from lamina.errors import GradientError, UnsupportedError

SMOOTH_CASES = [case for case in CASES if case.is_smooth and any(spec.requires_grad for spec in case.inputs)]
# One case for each family of kernels, which bounds the number of plans to compile.
KERNEL_FAMILY = re.compile(r"conv2d|conv_transpose2d|linear|max_pool2d|avg_pool2d|batch_norm|group_norm|layer_norm"
                           r"|interpolate|cross_entropy|gelu|silu|leaky_relu|grid_sample")  # fmt: skip
DISTINCT_CASES = list({m[0]: case for case in SMOOTH_CASES[::-1] if (m := KERNEL_FAMILY.match(case.name))}.values())


def compute_gradients(function, *inputs):
    """The differentiable gradients of a nonlinear function of the outputs, so that each rule's `grad` is tracked."""
    with lamina.enable_grad():
        outputs = function(*inputs)
        outputs = [y for y in (*(outputs if isinstance(outputs, list) else [outputs]), *inputs) if y.requires_grad]
        loss = sum((y * 0.25).sin().sum() for y in outputs)
        return grad(loss, [x for x in inputs if x.requires_grad], create_graph=True, materialize_grads=True)


@pytest.mark.parametrize("case", SMOOTH_CASES, ids=lambda case: case.name)
def test_second_derivatives_match_finite_differences(case):
    def compute_case_gradients(*inputs):
        return compute_gradients(lambda *x: case.compute_outputs(lamina, *x), *inputs)

    with scheduler.use_backend(ReferencePlan):
        assert gradcheck(compute_case_gradients, case.make_inputs(lamina, np.float64), eps=1e-7, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", DISTINCT_CASES, ids=lambda case: case.name)
def test_second_derivatives_on_the_kernels_match_the_reference(case):
    def compute_second_derivatives(dtype):
        inputs = case.make_inputs(lamina, dtype)
        gradients = compute_gradients(lambda *x: case.compute_outputs(lamina, *x), *inputs)
        sum(gradient.square().sum() for gradient in gradients).backward()
        return {index: x.grad.numpy() for index, x in enumerate(inputs) if x.grad is not None}

    with scheduler.use_backend(ReferencePlan):
        expected = compute_second_derivatives(np.float64)
    assert_same_results(compute_second_derivatives(np.float32), expected, tolerance=1e-3)


def test_a_gradient_penalty_crosses_devices():
    pytest.importorskip("jax")

    def compute_penalty_gradients(device):
        lamina.manual_seed(0)
        critic = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.MaxPool2d(2)).to(device)
        x, grid = lamina.randn(2, 1, 5, 5, requires_grad=True), lamina.rand(2, 6, 6, 2).to(device)
        scores = critic(nn.functional.grid_sample(x.to(device), grid))
        grad(scores.sum(), x, create_graph=True)[0].square().sum().backward()
        return {"input": x.grad.numpy(), "weight": critic[0].weight.grad.numpy()}

    assert_same_results(compute_penalty_gradients(DEVICE), compute_penalty_gradients("cpu"), tolerance=1e-3)


def test_derivatives_of_any_order():
    x = lamina.tensor([0.3, 1.2], requires_grad=True)
    y = (2 * x).sin()
    for _ in range(4):
        (y,) = grad(y.sum(), x, create_graph=True)
    np.testing.assert_allclose(y.numpy(), 16 * np.sin([0.6, 2.4]), rtol=1e-5)


def test_a_detached_alias_of_an_input_gets_no_second_gradient():
    x = lamina.tensor([3.0], requires_grad=True)
    (first,) = grad((x * x.detach()).square(), x, create_graph=True)
    assert first.item() == 54 and grad(first, x)[0].item() == 18


def test_a_parameter_behind_a_piecewise_linear_activation_gets_zeros():
    network = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
    x = lamina.randn(5, 3, requires_grad=True)
    grad(network(x).sum(), x, create_graph=True, only_inputs=True)[0].square().sum().backward()
    assert network[0].bias.grad.tolist() == [0] * 4 and network[2].bias.grad is None


def test_backward_accumulates_differentiable_gradients_through_hooks():
    x = lamina.tensor([2.0], requires_grad=True)
    y = x**3
    y.register_hook(lambda gradient: gradient * x)
    y.backward(create_graph=True)
    (x * x).backward(create_graph=True)
    assert x.grad.item() == 28 and grad(x.grad, x)[0].item() == 38


def test_grad_outputs_are_differentiated():
    x, direction = lamina.tensor([2.0], requires_grad=True), lamina.tensor([5.0], requires_grad=True)
    (product,) = grad(x**3, x, direction, create_graph=True)
    assert [gradient.item() for gradient in grad(product, (x, direction))] == [60, 12]


class ScaledExp(Function):
    @staticmethod
    def forward(ctx, x, scale):
        result = (x * scale).exp()
        ctx.save_for_backward(x, scale, result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, scale, result = ctx.saved_tensors
        return gradient * result * scale, gradient * result * x


def test_a_function_is_differentiated_through_its_saved_inputs_and_outputs():
    inputs = lamina.rand(2, 3, requires_grad=True), lamina.rand(3, requires_grad=True)
    assert gradcheck(lambda *x: compute_gradients(ScaledExp.apply, *x), inputs)


def test_rules_outside_the_tape_raise():
    class Identity(NumpyFunction):
        forward = backward = staticmethod(lambda ctx, x: x)

    x, layer = lamina.ones(1, requires_grad=True), nn.Tanh()
    layer.register_backward_hook(lambda *_: None)
    for function in Identity.apply, layer:
        with pytest.raises(UnsupportedError, match="create_graph=True"):
            grad(function(x), x, create_graph=True)
    assert not grad(x * x, x)[0].requires_grad


def test_backward_reaches_only_its_inputs():
    a, b = lamina.tensor([2.0], requires_grad=True), lamina.tensor([3.0], requires_grad=True)
    hidden = a * b
    hidden.square().backward(inputs=[a, hidden])
    assert (a.grad.item(), hidden.grad.item(), b.grad) == (36, 12, None)
    with pytest.raises(GradientError, match="one or more tensors"):
        (a * b).backward(inputs=[])
    with pytest.raises(UnsupportedError, match="only_inputs"):
        grad(a * b, a, only_inputs=False)
