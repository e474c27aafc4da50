"""A step that fails leaves weights, statistics, gradients and optimizer state as they were."""

import contextlib

import numpy as np
import pytest

import lamina
from lamina import nn, optim
from lamina.backends.cpu import plan as cpu_plan
from lamina.core import scheduler

IMAGES = np.random.default_rng(0).normal(size=(4, 3, 8, 8)).astype(np.float32)


class MomentumInPlace(optim.Optimizer):
    """An optimizer as users write them: several in-place ops for each tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.velocities = [lamina.zeros_like(x) for x in self.param_groups[0]["params"]]

    @lamina.no_grad()
    def step(self):
        for parameter, velocity in zip(self.param_groups[0]["params"], self.velocities, strict=True):
            velocity.mul_(0.9).add_(parameter.grad)
            parameter.mul_(0.99).sub_(velocity, alpha=0.1)
        lamina.synchronize()


def raise_memory_error(*_, **__):
    raise MemoryError


@contextlib.contextmanager
def inject_failure(stage):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError) as raised:
        if stage == "cpu planning":
            patch.setattr(scheduler, "get_or_compile_plan", raise_memory_error)
        elif stage == "cpu binding":
            patch.setattr(cpu_plan.CpuRun, "_bind", raise_memory_error)
        elif stage == "xla compilation":
            scheduler._plans.clear()
            patch.setattr("jax.stages.Lowered.compile", raise_memory_error)
        else:
            patch.setattr("lamina.backends.xla.plan.XlaPlan.get_or_compile_executable", lambda *_: raise_memory_error)
        yield
    assert "rolled back" in raised.value.__notes__[0]


def train_with_failure(make_optimizer, stage, failing_step):
    """Returns all state after four successful steps. Gradients are cleared last, so a failure skips that."""
    device = stage.split()[0]
    lamina.manual_seed(0)
    layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64, momentum=None), nn.ReLU(True), nn.Flatten(), nn.Linear(2304, 8)
    module = nn.Sequential(*layers).to(device)
    optimizer, average = make_optimizer(module.parameters()), module[4].weight.detach().clone()

    def run_step():
        module(lamina.tensor(IMAGES, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        average.lerp_(module[4].weight.detach(), 0.5)  # still pending during the next step

    for step in range(4):
        if step == failing_step:
            with inject_failure(stage):
                run_step()
        run_step()
    return [tensor.numpy() for tensor in (*module.state_dict().values(), average)]


@pytest.mark.parametrize("failing_step", [0, 3])
@pytest.mark.parametrize("stage", ["cpu planning", "cpu binding", "xla compilation", "xla launch"])
@pytest.mark.parametrize(
    "make_optimizer",
    [optim.AdamW, lambda parameters: optim.SGD(parameters, 0.01, momentum=0.9, dampening=0.5), MomentumInPlace],
    ids=["AdamW", "SGD", "in place"],
)
def test_training_continues_as_if_the_failed_step_had_not_happened(make_optimizer, stage, failing_step):
    if stage.startswith("xla"):
        pytest.importorskip("jax")
    for actual, expected in zip(
        train_with_failure(make_optimizer, stage, failing_step),
        train_with_failure(make_optimizer, stage, None),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_real_allocation_failure_keeps_pending_initialization(device):
    if device == "xla":
        pytest.importorskip("jax")
    first, module = nn.Linear(2, 2).to(device), nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4)).to(device)
    first(lamina.ones(2, device=device))  # an earlier forward pass, whose result is never read
    nn.init.uniform_(module[0].weight, 1, 2)
    optimizer = optim.Adam(module.parameters())
    with pytest.raises(MemoryError, match="smaller batch"):
        loss = (
            module(lamina.rand(1, 1, 1 << 22, 1, device=device) * lamina.rand(1 << 22, device=device)).cumsum(2).sum()
        )
        loss.backward()
        optimizer.step()
    assert module[0].weight.min().item() >= 1 and module[0].weight.grad is None
    assert module[1].running_var.tolist() == [1] * 4 and module[1].num_batches_tracked.item() == 0
    assert not optimizer.state_dict()["state"]


def test_an_unrelated_in_place_change_survives_a_failure():
    values = lamina.tensor([1.0, 2.0])
    values.mul_(3)
    with pytest.raises(MemoryError):
        (lamina.ones(1 << 24, 1) + lamina.ones(1 << 24)).numpy()
    assert values.tolist() == [3, 6]
