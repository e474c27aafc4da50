import json

import numpy as np
import pytest

import lamina
from lamina import nn, optim
from lamina.errors import ModelError, SettingsError
from lamina.optim import lr_scheduler

OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.05, momentum=0.5, nesterov=True, weight_decay=1e-4),
    "Adam": lambda p: optim.Adam(p, 0.2, betas=(0.5, 0.9)),
    "AdamW": lambda p: optim.AdamW(p, 0.2, betas=(0.5, 0.9)),
    "RMSprop": lambda p: optim.RMSprop(p, 0.05),
    "Adagrad": lambda p: optim.Adagrad(p, 0.5),
    "Adadelta": lambda p: optim.Adadelta(p, eps=1e-2),
}
SCHEDULES = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.5, 12),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.WarmupLR(o, 3), lr_scheduler.MultiStepLR(o, [2]), lr_scheduler.CosineAnnealingLR(o, 5)], [3, 8]
    ),
}


def make_point(*values):
    return nn.Parameter(lamina.tensor(values or (0.0, 0.0)))


def run_descent(parameter, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        ((parameter - lamina.tensor([1.0, -2.0])) ** 2).sum().backward()
        optimizer.step()
    return parameter.tolist()


def test_momentum_worked_by_hand():
    x = make_point()
    # Gradients (-2, 4) then (-1.6, 3.2); velocities (-2, 4) then (-2.6, 5.2).
    assert run_descent(x, optim.SGD([x], 0.1, momentum=0.5), 2) == pytest.approx([0.46, -0.92])


def test_adams_first_step_is_the_learning_rate():
    x = make_point()
    assert run_descent(x, optim.Adam([x], 0.1), 1) == pytest.approx([0.1, -0.1])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_finds_a_minimum_and_leaves_unused_parameters_alone(name):
    x, unused = make_point(), make_point(5.0)
    assert run_descent(x, OPTIMIZERS[name]([x, unused]), 60) == pytest.approx([1, -2], abs=0.15)
    assert unused.item() == 5


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resumes_exactly_from_a_snapshot(name):
    x = make_point()
    optimizer = OPTIMIZERS[name]([x])
    y, saved = make_point(*run_descent(x, optimizer, 3)), optimizer.state_dict()
    expected = run_descent(x, optimizer, 3)
    resumed = OPTIMIZERS[name]([y])
    resumed.load_state_dict(saved)
    assert run_descent(y, resumed, 3) == expected


def test_a_state_that_does_not_fit_changes_nothing():
    x = make_point()
    source = optim.Adam([x], 0.5)
    run_descent(x, source, 1)
    for target, message in [
        (optim.Adam([make_point(1.0, 2.0, 3.0)], 0.1), r"shape \(2,\)"),
        (optim.Adam([make_point(), make_point()], 0.1), "sizes"),
        (optim.SGD([make_point()], 0.1), "momentum"),
    ]:
        with pytest.raises(ModelError, match=message):
            target.load_state_dict(source.state_dict())
        assert target.param_groups[0]["lr"] == 0.1 and not target.state


def test_a_closure_runs_with_gradients_on():
    x = make_point(3.0)

    def closure():
        loss = (x * x).sum()
        loss.backward()
        return loss

    with lamina.no_grad():
        assert optim.SGD([x], 0.5).step(closure).item() == 9
    assert x.item() == 0


def test_groups_keep_their_own_options():
    layer, x = nn.Linear(1, 1), make_point()
    optimizer = optim.SGD(layer.named_parameters(), 0.1, momentum=0.9)
    optimizer.add_param_group({"params": x, "lr": 0.5, "name": "late"})
    assert run_descent(x, optimizer, 1) == [1, -2]
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
    assert [group["params"] for group in optimizer.state_dict()["param_groups"]] == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: optim.SGD([]), SettingsError, "no parameters"),
        (lambda x: optim.SGD(x), TypeError, "not one Parameter"),
        (lambda x: optim.SGD(nn.Linear(1, 1)), TypeError, r"model.parameters\(\)"),
        (lambda x: optim.SGD([x, x]), SettingsError, "twice"),
        (lambda x: optim.SGD([x * 2]), SettingsError, "computed"),
        (lambda x: optim.SGD([x], lr=-1), SettingsError, "lr"),
        (lambda x: optim.SGD([{"params": [x], "lr": np.nan}]), SettingsError, "lr"),
        (lambda x: optim.SGD([x], nesterov=True), SettingsError, "momentum"),
        (lambda x: optim.Adam([x], betas=(0.9, 1)), SettingsError, "betas"),
        (lambda x: lr_scheduler.StepLR(optim.SGD([x]), 0), SettingsError, "step_size"),
        (lambda x: lr_scheduler.StepLR(optim.SGD([x]), 2, last_epoch=4), SettingsError, "initial_lr"),
        (lambda x: lr_scheduler.OneCycleLR(optim.SGD([x]), 1), SettingsError, "total_steps"),
        (lambda x: lr_scheduler.OneCycleLR(optim.SGD([x]), [1, 2], 9), SettingsError, "2 values"),
        (lambda x: lr_scheduler.OneCycleLR(optim.Adadelta([x]), 1, 9), SettingsError, "cycle_momentum=False"),
    ],
)
def test_mistakes(make, error, message):
    with pytest.raises(error, match=message):
        make(make_point())


def record_lrs(schedule, steps):
    seen = []
    for _ in range(steps):
        seen.append(schedule.optimizer.param_groups[0]["lr"])
        schedule.step()
    return seen


def test_warm_up():
    assert record_lrs(lr_scheduler.WarmupLR(optim.SGD([make_point()], 2), 4), 6) == pytest.approx(
        [0.5, 1, 1.5, 2, 2, 2]
    )


@pytest.mark.parametrize("steps", [1, 2, 3, 10])
@pytest.mark.parametrize("pct_start", [0.0, 0.1, 0.5, 1.0])
def test_a_very_short_cycle_stays_in_range_and_then_ends(steps, pct_start):
    schedule = lr_scheduler.OneCycleLR(optim.SGD([make_point()]), 1.0, steps, pct_start=pct_start)
    assert all(0 < rate <= 1 for rate in record_lrs(schedule, steps))
    with pytest.raises(SettingsError, match="run out"):
        schedule.step()


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_resumes_from_plain_values(name):
    first, second = (SCHEDULES[name](optim.AdamW([make_point()], 0.1)) for _ in range(2))
    record_lrs(first, 4)
    second.optimizer.load_state_dict(json.loads(json.dumps(first.optimizer.state_dict())))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert record_lrs(second, 7) == record_lrs(first, 7)


def test_a_schedule_resumes_from_last_epoch():
    first = lr_scheduler.CosineAnnealingLR(optim.SGD([make_point()], 0.1), 10)
    record_lrs(first, 4)
    optimizer = optim.SGD([make_point()])
    optimizer.load_state_dict(first.optimizer.state_dict())
    assert record_lrs(lr_scheduler.CosineAnnealingLR(optimizer, 10, last_epoch=3), 5) == pytest.approx(
        record_lrs(first, 5)
    )
