"""Ops run lazily, but use the state and the modes of the moment when they were recorded."""

import threading

import numpy as np
import pytest

import lamina
from lamina.backends.reference import ReferencePlan
from lamina.core import scheduler
from lamina.errors import UnsupportedError
from lamina.nn import functional as F


@pytest.fixture
def programs():
    """The op names of each program that needs a new plan."""
    observed = []

    def compile_plan(program):
        observed.append([node.op.name for node in program.nodes])
        return ReferencePlan(program)

    with scheduler.use_backend(compile_plan):
        yield observed


def test_running_statistics_are_updated_exactly_once_whenever_they_are_read():
    x, weight = lamina.tensor([[1.0], [3.0]]), lamina.ones(1, requires_grad=True)
    mean, variance = lamina.zeros(1), lamina.ones(1)
    F.batch_norm(x, mean, variance, weight, training=True, momentum=0.5)  # its result is never used
    loss = F.batch_norm(x, mean, variance, weight, training=True, momentum=0.5).square().sum()
    loss.item()
    loss.backward()
    weight.grad.item()
    assert (mean.item(), variance.item()) == (1.5, 1.75)


def test_evaluation_uses_the_statistics_as_they_were_when_it_was_recorded():
    x, mean, variance = lamina.tensor([[1.0], [3.0]]), lamina.zeros(1), lamina.ones(1)
    before = F.batch_norm(x, mean, variance, eps=0)
    F.batch_norm(x, mean, variance, training=True)
    assert before.tolist() == [[1], [3]]


def test_rejected_batch_changes_no_statistics():
    mean, variance = lamina.zeros(3), lamina.ones(3)
    with pytest.raises(ValueError, match="expects 2 channels"):
        F.batch_norm(lamina.randn(4, 3), mean, variance, lamina.ones(2), training=True)
    assert (mean.tolist(), variance.tolist()) == ([0] * 3, [1] * 3)


def test_labels_are_checked_without_running_anything(programs):
    logits = lamina.randn(2, 3, requires_grad=True)
    with pytest.raises(IndexError, match="label 7"):
        F.cross_entropy(logits * 2, lamina.tensor([0, 7]))
    assert not programs and logits.grad is None


def test_changing_scalars_labels_and_batches_needs_no_new_plan(programs):
    data, weight = lamina.tensor(np.ones((12, 4), np.float32)), lamina.tensor([[0.1] * 4] * 3, requires_grad=True)
    for step in range(6):
        logits = F.linear(F.dropout(data[2 * step : 2 * step + 2], 0.1 + step / 10), weight)
        F.cross_entropy(logits, lamina.randint(3, (2,)), label_smoothing=step / 10).backward()
        weight.data.sub_(weight.grad, alpha=0.5 / (step + 1))
        weight.grad = None
        lamina.synchronize()
    assert len(programs) == 1


def test_unreferenced_ops_never_run(programs):
    x = lamina.tensor([1.0, 2.0])
    x.exp().log()
    assert (x + 1).tolist() == [2, 3]
    assert programs == [["add"]]


def test_reading_the_loss_first_does_not_repeat_the_convolution(programs):
    filters = lamina.randn(2, 1, 3, 3, requires_grad=True)
    loss = F.conv2d(lamina.randn(2, 1, 5, 5), filters).relu().square().mean()
    loss.item()
    loss.backward()
    filters.grad.numpy()
    assert [names.count("conv") for names in programs] == [1, 0]


def test_the_pending_graph_is_bounded(programs, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PENDING_NODES", 50)
    total = lamina.zeros(1)
    for _ in range(500):
        total = total + 1
    assert total.item() == 500 and max(map(len, programs)) <= 52


def test_grad_mode_as_context_decorator_and_call():
    @lamina.no_grad
    def get_grad_mode():
        return lamina.is_grad_enabled()

    @lamina.inference_mode()
    def generate_grad_modes():
        yield from (lamina.is_grad_enabled() for _ in range(2))

    @lamina.set_grad_enabled(False)
    def get_nested_grad_modes():
        with lamina.enable_grad():
            inner = lamina.is_grad_enabled()
        return inner, lamina.is_grad_enabled()

    assert (get_grad_mode(), get_nested_grad_modes()) == (False, (True, False))
    assert [(inside, lamina.is_grad_enabled()) for inside in generate_grad_modes()] == [(False, True)] * 2
    with pytest.raises(KeyError), lamina.set_grad_enabled(False):
        assert not (lamina.ones(1, requires_grad=True) * 2).requires_grad
        raise KeyError
    assert lamina.is_grad_enabled()
    with lamina.enable_grad():
        lamina.set_grad_enabled(False)
        assert not lamina.is_grad_enabled()


def test_modes_are_thread_local():
    observed = []

    def record_modes():
        observed.append((lamina.is_grad_enabled(), lamina.is_autocast_enabled()))

    with lamina.no_grad(), lamina.autocast("cpu", dtype=lamina.bfloat16):
        thread = threading.Thread(target=record_modes)
        thread.start()
        thread.join()
        record_modes()
    record_modes()
    assert observed == [(True, False), (False, True), (True, False)]
    with pytest.raises(UnsupportedError, match="bfloat16"):
        lamina.autocast(dtype=lamina.float16)
