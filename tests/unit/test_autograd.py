import numpy as np
import pytest

import lamina
from lamina.autograd import Function, NumpyFunction, grad, gradcheck
from lamina.errors import GradientError, SettingsError
from lamina.nn import functional as F
from lamina.ops.elementwise import Elementwise


def make_leaf(*values):
    return lamina.tensor(values, dtype=lamina.float32, requires_grad=True)


def make_cube(perturb=lambda gradient: gradient):
    class Cube(NumpyFunction):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x)
            ctx.factor = factor
            return np.power(x, 3).astype(x.dtype) * factor

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return perturb(3 * ctx.factor * x**2 * gradient), None

    return Cube.apply


def test_gradients_accumulate_and_a_graph_is_used_once_unless_retained():
    x = make_leaf(1, 2)
    loss = x.square().sum()
    loss.backward(retain_graph=True)
    loss.backward(lamina.tensor(2.0))
    assert x.grad.tolist() == [6, 12]
    with pytest.raises(GradientError, match="retain_graph"):
        loss.backward()


def test_grad_returns_values_without_accumulating():
    x, unused = make_leaf(1, 2), make_leaf(0)
    hidden = x * 3
    grads = grad(hidden.square().sum(), [hidden, x, unused], allow_unused=True)
    assert (grads[0].tolist(), grads[1].tolist(), grads[2], x.grad) == ([6, 12], [18, 36], None, None)
    with pytest.raises(GradientError, match="allow_unused"):
        grad(x.sum(), unused)


def test_hooks_see_and_change_gradients_until_removed():
    x, observed = make_leaf(1, 2), []
    handle = x.register_hook(lambda g: g.clamp(max=15))
    hidden = x * 2
    hidden.retain_grad()
    hidden.register_hook(lambda g: observed.append(g.tolist()))
    hidden.register_hook(lambda g: g * 5)
    (hidden * lamina.tensor([1.0, 2.0])).sum().backward()
    assert (observed, hidden.grad.tolist(), x.grad.tolist()) == ([[1, 2]], [5, 10], [10, 15])
    handle.remove()
    (x * 100).sum().backward()
    assert x.grad.tolist() == [110, 115]


def test_retained_gradient_follows_an_in_place_op():
    hidden = make_leaf(-1, 2) * 1
    hidden.retain_grad()
    (F.relu(hidden, inplace=True) * 3).sum().backward()
    assert hidden.grad.tolist() == [3, 3]


def test_numpy_function_is_differentiated():
    x = make_leaf(1, 2)
    y = make_cube()(x + 1, 0.5)
    (y * 2).sum().backward()
    assert (y.tolist(), y.dtype, x.grad.tolist()) == ([4, 13.5], lamina.float32, [12, 27])
    with lamina.no_grad():
        assert not make_cube()(x, 1).requires_grad


def test_a_function_of_tensors_with_several_results_runs_backward_once():
    calls = []

    class MultipleResults(Function):
        @staticmethod
        def forward(x, scale):
            return x.clamp(min=0) * scale, x.sin(), x.cos(), x.argmax()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, first, second, third, _):
            x, scale = ctx.saved_tensors
            calls.append(ctx.needs_input_grad)
            masked = first.clone()
            masked[x < 0] = 0
            return masked * scale + second * x.cos() - third * x.sin(), first * x.relu()

    x = make_leaf(-1, 2)
    first, second, _, index = MultipleResults.apply(x, lamina.tensor(3.0))
    (first + second).sum().backward()
    assert calls == [(True, False)] and not index.requires_grad
    assert x.grad.tolist() == pytest.approx([np.cos(1), 3 + np.cos(2)])
    assert gradcheck(MultipleResults.apply, (x, make_leaf(3)))


def test_gradient_of_the_wrong_shape_raises():
    with pytest.raises(GradientError, match=r"Cube.backward gave a gradient of shape \(1,\)"):
        make_cube(lambda gradient: gradient[:1])(make_leaf(1, 2), 1).sum().backward()


@pytest.mark.parametrize(
    "perturb",
    [
        lambda gradient: gradient * 1.01,
        lambda gradient: gradient.T,
        lambda gradient: np.where(np.arange(36).reshape(6, 6) == 7, 0, gradient),
        lambda gradient: gradient * np.nan,
        lambda gradient: None,
    ],
)
def test_gradcheck_detects_an_injected_error_through_softmax(perturb):
    x = lamina.linspace(-1, 1, 36).view(6, 6).requires_grad_()
    assert gradcheck(lambda x: make_cube()(x, 2).softmax(1), x)
    assert not gradcheck(lambda x: make_cube(perturb)(x, 2).softmax(1), x, raise_exception=False)
    with pytest.raises(GradientError, match="input 0"):
        gradcheck(make_cube(perturb), (x, 2))
    assert (x.dtype, x.grad) == (lamina.float32, None)


def test_gradcheck_reaches_a_modules_parameters_and_repeats_its_dropout():
    lamina.manual_seed(0)
    net = lamina.nn.Sequential(lamina.nn.Linear(3, 8), lamina.nn.Dropout(), lamina.nn.Tanh())
    assert gradcheck(lambda x, *_: net(x), (lamina.randn(2, 3), *net.parameters()))


def test_elementwise_op_rejects_python_branches_and_duplicate_names():
    with pytest.raises(TypeError, match="cannot branch"):
        Elementwise("branching", lambda x: max(x, 0))
    with pytest.raises(SettingsError, match="Rename it"):
        Elementwise("tanh", lambda x: x * x)
