"""What `autograd.Function` passes to `forward` and `backward`, and what it does with their results."""

import pytest

import lamina
from lamina.autograd import Function
from lamina.errors import GradientError


class Scale(Function):
    @staticmethod
    def forward(ctx, x, counter, factor=2):
        counter.add_(1)
        ctx.save_for_backward(x, counter)
        ctx.factor = factor
        return x * factor, {"input": x, "requires_grad": x.requires_grad}

    @staticmethod
    def backward(ctx, grad, unused):
        x, counter = ctx.saved_tensors
        counter.add_(10)
        return grad * ctx.factor if x.requires_grad else None, unused, None


class DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 7


class Checkpoint(Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        (saved,) = ctx.saved_tensors
        x = saved.detach().requires_grad_(saved.requires_grad)
        with lamina.enable_grad():
            ctx.function(x).backward(grad)
        return None, x.grad


def test_forward_and_backward_receive_the_original_tensors():
    x, counter = lamina.ones(2, requires_grad=True), lamina.zeros(())
    y, observed = Scale.apply(x, counter, factor=3)
    assert observed["input"] is x
    assert observed["requires_grad"]
    y.sum().backward()
    assert (x.grad.tolist(), counter.item()) == ([3, 3], 11)


def test_dirty_input_takes_the_history_of_the_function():
    x = lamina.ones(3, requires_grad=True)
    y = x * 1
    view = y[:2]
    assert DoubleInPlace.apply(view) is view
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([2, 2, 1], [7, 7, 1])


def test_dirty_leaf_raises():
    with pytest.raises(GradientError, match="leaf"):
        DoubleInPlace.apply(lamina.ones(1, requires_grad=True))


def test_recomputation_in_backward_reaches_inputs_and_weights():
    x, weight = lamina.tensor([3.0], requires_grad=True), lamina.tensor([2.0], requires_grad=True)
    hidden = x + 1
    result = Checkpoint.apply(lambda values: values.square() * weight, hidden)
    hidden.zero_()  # the saved value is the earlier one
    result.backward()
    assert (x.grad.item(), weight.grad.item()) == (16, 16)
