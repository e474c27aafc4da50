"""Schedules give PyTorch's rates and momenta at every step."""

import numpy as np
import pytest
import torch

import lamina

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about steps without an optimiser step.
STEPS = 24

SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 5, 0.5),
    "multi-step": lambda s, o: s.MultiStepLR(o, [0, 9, 4, 9], 0.3),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "constant": lambda s, o: s.ConstantLR(o, 0.25, 7),
    "linear": lambda s, o: s.LinearLR(o, 0.1, 0.8, 9),
    "linear to zero": lambda s, o: s.LinearLR(o, 1.0, 0.0, 9),
    "polynomial": lambda s, o: s.PolynomialLR(o, 15, 2.0),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 30, 0.001),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 5),
    "longer restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.001),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda t: 1 / (1 + t), lambda t: 0.9**t]),
    "multiplicative": lambda s, o: s.MultiplicativeLR(o, lambda t: 0.9),
    "one cycle": lambda s, o: s.OneCycleLR(o, [0.5, 0.05], STEPS),
    "three phases": lambda s, o: s.OneCycleLR(
        o, 1, epochs=4, steps_per_epoch=6, anneal_strategy="linear", three_phase=True
    ),
    "no rise": lambda s, o: s.OneCycleLR(o, 1, STEPS, pct_start=0.0, cycle_momentum=False, div_factor=3),
    "chained": lambda s, o: s.ChainedScheduler([s.LinearLR(o), s.ExponentialLR(o, 0.9), s.CosineAnnealingLR(o, 40)]),
    "sequential": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, 1, 4), s.ConstantLR(o, 0.5, 3), s.CosineAnnealingLR(o, 20)], [4, 10]
    ),
}


def make(library, name="SGD"):
    groups = [{"params": [library.zeros(1, requires_grad=True)], "lr": lr} for lr in (0.1, 0.02)]
    return getattr(library.optim, name)(groups)


def history(optimizer, schedule, step):
    rows = []
    for index in range(STEPS):
        step(index)
        momenta = [group["betas"][0] if "betas" in group else group["momentum"] for group in optimizer.param_groups]
        rows.append([*(group["lr"] for group in optimizer.param_groups), *schedule.get_last_lr(), *momenta])
    return rows


def assert_same_history(build, step, optimizer_name="SGD"):
    def run(library):
        optimizer = make(library, optimizer_name)
        schedule = build(library.optim.lr_scheduler, optimizer)
        first = [group["lr"] for group in optimizer.param_groups]
        return first, history(optimizer, schedule, lambda index: step(schedule, index))

    for ours, theirs in zip(run(lamina), run(torch), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("optimizer_name", ["SGD", "AdamW"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_rates(name, optimizer_name):
    assert_same_history(SCHEDULES[name], lambda schedule, _: schedule.step(), optimizer_name)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_rate_changed_by_hand(name):
    def step(schedule, index):
        if index == 6:
            schedule.optimizer.param_groups[0]["lr"] = 0.7
        schedule.step()

    assert_same_history(SCHEDULES[name], step)


def test_cosine_past_its_end():
    assert_same_history(lambda s, o: s.CosineAnnealingLR(o, 7, 0.001), lambda schedule, _: schedule.step())


@pytest.mark.parametrize("name", ["step", "cosine", "restarts", "longer restarts"])
def test_stepping_to_a_fractional_epoch(name):
    assert_same_history(SCHEDULES[name], lambda schedule, index: schedule.step(index * 0.75))


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1},
        {"mode": "max", "patience": 2, "factor": 0.5, "cooldown": 2, "threshold": 0.2},
        {"patience": 0, "factor": 0.5, "threshold": 0.1, "threshold_mode": "abs", "min_lr": [0.01, 0.0], "eps": 1e-3},
    ],
)
def test_plateau(options):
    metrics = np.random.default_rng(0).normal(2, 0.5, STEPS)
    assert_same_history(lambda s, o: s.ReduceLROnPlateau(o, **options), lambda plateau, i: plateau.step(metrics[i]))
