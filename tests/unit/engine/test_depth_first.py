"""Depth-first regions: inference runs many layers on one micro-batch at a time."""

import numpy as np
import pytest
from checked_backend import assert_matches_reference

import lamina
from lamina import models, nn
from lamina.backends.cpu.lowering import depth_first
from lamina.nn import functional as F


@pytest.fixture(autouse=True)
def two_threads():
    before = lamina.get_num_threads()
    lamina.set_num_threads(2)
    yield
    lamina.set_num_threads(before)


def sample_normal(*shape, dtype=lamina.float32, scale=1.0):
    return lamina.tensor(np.random.default_rng(shape).normal(size=shape).astype(np.float32) * scale, dtype=dtype)


def get_kernel_names(middle, batch=16):
    def compute_outputs(dtype):
        x, weight = sample_normal(batch, 16, 32, 33, dtype=dtype), sample_normal(16, 16, 3, 3, dtype=dtype, scale=0.1)
        with lamina.no_grad():
            return [F.max_pool2d(F.conv2d(middle(F.conv2d(x, weight, padding=1).relu()), weight), 2)]

    return assert_matches_reference(compute_outputs)


PER_SAMPLE = {
    "a residual": lambda y: y + F.avg_pool2d(y, 3, 1, 1),
    "branches": lambda y: lamina.cat([y[:, 8:], F.max_pool2d(y[:, :8], 3, 1, 1)], 1),
    "padding": lambda y: F.pad(y.transpose(2, 3), (1, 0, 0, 2)),
    "a factor for each sample": lambda y: y * sample_normal(16, 1, 1, 1, dtype=y.dtype),
    "a factor for each channel, as many as the samples": lambda y: y * sample_normal(16, 1, 1, dtype=y.dtype),
    "shuffled channels": lambda y: y.reshape(16, 4, 4, 32, 33).transpose(1, 2).reshape(y.shape),
}
CROSS_SAMPLE = {
    "the batch's mean": lambda y: y - y.mean(0),
    "samples as channels": lambda y: y.transpose(0, 1),
    "reversed samples": lambda y: y.flip(0),
    "the first sample for all": lambda y: y * y[:1],
    "samples as filters": lambda y: F.conv2d(y, y[:, :, :1, :1] / 16),
    "batch statistics": lambda y: F.batch_norm(y, None, None, training=True),
}


@pytest.mark.parametrize("name", PER_SAMPLE)
def test_layers_that_treat_samples_independently_run_on_micro_batches(name):
    assert get_kernel_names(PER_SAMPLE[name]) & {
        "run_micro_batch",
        "winograd_forward",
        "depthwise_or_max_pool_forward",
    } == {"run_micro_batch"}


@pytest.mark.parametrize("name", CROSS_SAMPLE)
def test_a_layer_that_mixes_samples_sees_the_whole_batch(name):
    assert "winograd_forward" in get_kernel_names(CROSS_SAMPLE[name])


def test_a_long_batch_takes_several_steps_so_that_ctrl_c_is_handled(monkeypatch):
    monkeypatch.setattr(depth_first, "SEGMENT_CYCLES", 1)
    assert "run_micro_batch" in get_kernel_names(lambda y: y, batch=37)


@pytest.mark.parametrize(("name", "shape"), [("resnet20", (64, 3, 32, 32)), ("resnet18", (8, 3, 96, 96))])
def test_micro_batching_is_bitwise_exact(name, shape):
    net, batch = models.create(name), sample_normal(*shape).numpy()
    micro_batched = lamina.freeze(net)(batch)
    lamina.set_num_threads(5)
    np.testing.assert_array_equal(lamina.freeze(net)(batch), micro_batched)


def test_the_profiler_still_lists_each_layer():
    net = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.MaxPool2d(2))
    with lamina.profile(net) as profile, lamina.no_grad():
        net(sample_normal(16, 3, 32, 32)).numpy()
    assert {"0", "2", "3"} <= {step.layer for step in profile.steps}
