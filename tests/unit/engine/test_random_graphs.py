"""Random programs on the guarded CPU back end against the reference. LAMINA_TEST_GRAPHS sets how many."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import hypothesis
import numpy as np
import pytest
from checked_backend import assert_matches_reference
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lamina
from lamina import nn, optim
from lamina.backends.cpu.lowering import depth_first as depth_first_lowering
from lamina.backends.cpu.lowering import loop_fusion
from lamina.backends.cpu.passes import depth_first
from lamina.nn import functional as F

# Everything here is smooth or piecewise linear and keeps values near 1, so that float32 can follow float64.
ACTIONS = {}


def register_action(function):
    ACTIONS[function.__name__] = function
    return function


class Run:
    """The state of one random program. Each action takes an image, and may add parameters or use earlier values."""

    def __init__(self, dtype, seed):
        self.dtype, self.random = dtype, np.random.default_rng(seed)
        self.values, self.parameters, self.modules = [], [], []
        lamina.manual_seed(seed)

    def choose_one(self, *options):
        return options[self.random.integers(len(options))]

    def add_parameter(self, *shape, scale=1.0):
        values = (self.random.normal(size=shape) * scale).astype(np.float32)
        self.parameters.append(
            lamina.tensor(values, dtype=self.dtype, requires_grad=self.choose_one(True, True, False))
        )
        return self.parameters[-1]

    def choose_like(self, x):
        return self.choose_one(*[value for value in self.values if value.shape == x.shape])


@register_action
def apply_conv(run, x):
    kernel, groups = run.choose_one(1, 2, 3, 3, 5), run.choose_one(1, 1, x.shape[1])
    outputs, inputs = run.choose_one(1, 3, 8, 17, 32) if groups == 1 else groups, x.shape[1] // groups
    weight = run.add_parameter(outputs, inputs, kernel, kernel, scale=1 / kernel / inputs**0.5)
    return F.conv2d(
        x, weight, run.choose_one(None, run.add_parameter(outputs)), run.choose_one(1, 1, 2), "same", 1, groups
    )


@register_action
def apply_conv_transpose(run, x):
    weight = run.add_parameter(x.shape[1], run.choose_one(2, 16), 3, 3, scale=0.4 / x.shape[1] ** 0.5)
    return F.conv_transpose2d(x, weight, stride=2 if x.shape[2:].numel() < 50 else 1, padding=1)


@register_action
def apply_batch_norm(run, x):
    layer = nn.BatchNorm2d(x.shape[1], eps=0.1).to(run.dtype).train(run.choose_one(x[:, 0].numel() > 1, False))
    run.modules.append(layer)
    run.parameters += layer.parameters()
    return layer(x)


@register_action
def apply_group_norm(run, x):
    if x.shape[2:].numel() == 1:  # a single value normalizes to zero, and its gradient is rounding error
        return x
    if run.choose_one(True, False):
        return F.layer_norm(x, x.shape[2:], run.add_parameter(*x.shape[2:]), eps=0.1)
    return F.group_norm(x, run.choose_one(1, x.shape[1]), run.add_parameter(x.shape[1]), eps=0.1)


@register_action
def apply_activation(run, x):
    return run.choose_one(F.tanh, F.sigmoid, F.silu, F.gelu, lambda x: F.softmax(x, run.choose_one(0, 1, 3)))(x)


@register_action
def apply_relu(run, x):
    return F.relu(x + run.add_parameter(x.shape[1], 1, 1), inplace=run.choose_one(True, False))


@register_action
def apply_pooling(run, x):
    if run.choose_one(True, False):
        return F.avg_pool2d(x, run.choose_one(2, 3), run.choose_one(1, 2), 1)
    return F.max_pool2d(
        x + run.add_parameter(*x.shape), run.choose_one(2, 3), run.choose_one(1, 2), 1
    )  # the noise breaks ties


@register_action
def resize_image(run, x):
    return F.interpolate(x, (run.choose_one(1, 4, 9), run.choose_one(2, 7)), mode=run.choose_one("nearest", "bilinear"))


@register_action
def combine_values(run, x):
    return run.choose_one(lambda a, b: (a + b) / 2, lambda a, b: a * b.tanh(), lambda a, b: a - b / 2)(
        x, run.choose_like(x)
    )


@register_action
def broadcast_mean(run, x):
    axes = run.choose_one((0,), (1,), (2, 3), (0, 2, 3), (1, 2, 3), (0, 2))
    return x * run.choose_like(x).mean(axes, keepdim=True).sigmoid()


@register_action
def apply_mask(run, x):
    return lamina.where(run.add_parameter(*x.shape[1:]) > 0, x, run.choose_like(x) * 0.5)


@register_action
def apply_dropout(run, x):
    return run.choose_one(F.dropout, F.dropout2d)(x, 0.3, run.choose_one(True, True, False))


@register_action
def concatenate_values(run, x):
    return lamina.cat([x, run.choose_like(x)], run.choose_one(0, 1, 3)) if x.numel() < 5000 else x


@register_action
def apply_view(run, x):
    views = (x.permute(0, 1, 3, 2), x.permute(0, 3, 1, 2), x[:, ::2], x[..., -3:], x.flip(1), F.pad(x, (1, 0, 0, 2)))
    return run.choose_one(*views, x.reshape(len(x), -1, 1, x.shape[3]) if x.shape[1] * x.shape[2] < 100 else x)


@register_action
def apply_linear(run, x):
    return F.linear(x, run.add_parameter(run.choose_one(3, 9), x.shape[3], scale=x.shape[3] ** -0.5))


@register_action
def change_in_place(run, x):
    y = x * 1
    y[:, :1] += run.choose_like(x)[:, -1:]
    return y.mul_(0.7)


@register_action
def read_value(run, x):
    run.choose_one(x, *run.values).detach().numpy()
    return x


@register_action
def release_value(run, x):
    if len(run.values) > 2:
        del run.values[run.random.integers(len(run.values))]
    return x


@register_action
def accumulate_gradients(run, x):
    if x.requires_grad and lamina.is_grad_enabled():
        x.sin().mean().backward(retain_graph=True)
    return x


def run_program(dtype, seed, shape, names):
    run = Run(dtype, seed)
    run.values.append(run.add_parameter(*shape))
    for name in names:
        with lamina.set_grad_enabled(run.choose_one(*[True] * 9, False)):
            run.values.append(ACTIONS[name](run, run.choose_one(*run.values[-3:])))
    results = [run.values[-1], run.choose_one(*run.values)]
    if run.choose_one(True, False):
        run.values.clear()
    loss = sum((result * run.add_parameter(*result.shape)).mean() for result in results)
    if run.choose_one(True, False):
        loss.item()
    if loss.requires_grad:
        loss.backward()
    # Gradients that cancel to zero are compared on the scale of the others.
    grads = [x.grad.flatten() for x in run.parameters if x.grad is not None]
    results = [result.detach().clone() for result in results] + ([lamina.cat(grads)] if grads else [])
    optim.SGD(run.parameters, lr=0.5, momentum=0.9).step()
    return [*results, *run.parameters, *[buffer for module in run.modules for buffer in module.buffers()]]


@contextmanager
def force_micro_batches():
    """These tensors are too small for micro-batches unless the thresholds are lowered."""
    with (
        mock.patch.multiple(loop_fusion, _MIN_MICRO_BATCH_FLOATS=1, _MIN_MICRO_BATCHES=2),
        mock.patch.multiple(depth_first, _MIN_BATCH_FLOATS=0, _MIN_KERNELS=1),
        mock.patch.object(
            depth_first_lowering, "_select_micro_batch_size", lambda node: 2 if node.shape[0] % 2 == 0 else 1
        ),
    ):
        yield


GRAPH_COUNT = int(os.environ.get("LAMINA_TEST_GRAPHS", 150))
GRAPHS_PER_TEST = 500


@pytest.mark.parametrize("first", range(0, GRAPH_COUNT, GRAPHS_PER_TEST))
def test_random_programs_match_the_reference(first):
    @hypothesis.seed(first)
    @settings(
        max_examples=min(GRAPH_COUNT - first, GRAPHS_PER_TEST),
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        seed=st.integers(0, 2**32),
        shape=st.tuples(st.integers(1, 4), st.sampled_from([1, 3, 8, 16, 19]), st.integers(1, 9), st.integers(1, 9)),
        names=st.lists(
            st.sampled_from([*ACTIONS, "apply_conv", "apply_conv", "apply_batch_norm", "combine_values"]),
            min_size=1,
            max_size=10,
        ),
    )
    def check_program(seed, shape, names):
        with force_micro_batches() if seed % 2 else nullcontext():
            assert_matches_reference(lambda dtype: run_program(dtype, seed, shape, names))

    check_program()
