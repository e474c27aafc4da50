"""Optimisers, step by step and state included."""

import numpy as np
import pytest
import torch

import lamina

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.2, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.2}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.2}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.7, 0.5), "eps": 0.01, "weight_decay": 0.2, "amsgrad": True}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.5, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.01, "momentum": 0.7, "weight_decay": 0.2}),
    ("RMSprop", {"centered": True, "weight_decay": 0.2}),
    ("RMSprop", {"centered": True, "momentum": 0.7}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.7, "rho": 0.6, "eps": 0.01, "weight_decay": 0.3}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.2, "lr_decay": 0.1, "weight_decay": 0.2, "initial_accumulator_value": 0.5}),
]


def make(library, name, options, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = (5, 3, 3, 3), (17,), ()
    parameters = [library.tensor(np.asarray(rng.normal(size=shape), dtype), requires_grad=True) for shape in shapes]
    groups = [{"params": parameters[:2]}, {"params": parameters[2], "lr": 0.03}]
    return parameters, getattr(library.optim, name)(groups, **options)


def advance(parameters, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        # The second parameter sits some steps out, so that its count differs from the others'.
        used = parameters if step % 3 else parameters[::2]
        sum(((p - 0.3 * step).tanh() * p).sum() for p in used).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9


def assert_same(ours, theirs, tolerance):
    for mine, other in zip(ours[0], theirs[0], strict=True):
        np.testing.assert_allclose(mine.detach().numpy(), other.detach().numpy(), rtol=tolerance, atol=tolerance)
        assert ours[1].state[mine].keys() == theirs[1].state[other].keys()
        for name, value in theirs[1].state[other].items():
            scale = tolerance * float(value.abs().max())
            np.testing.assert_allclose(np.asarray(ours[1].state[mine][name]), value, rtol=tolerance, atol=scale)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-11)])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_steps_and_state(name, options, dtype, tolerance):
    ours, theirs = make(lamina, name, options, dtype), make(torch, name, options, dtype)
    for run in ours, theirs:
        advance(*run, range(7))
    assert_same(ours, theirs, tolerance)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_continues_from_pytorchs_state(name, options):
    ours, theirs = make(lamina, name, {}), make(torch, name, options)
    advance(*theirs, range(3))
    saved = theirs[1].state_dict()
    state = {index: {k: v.numpy() for k, v in entries.items()} for index, entries in saved["state"].items()}
    ours[1].load_state_dict({"state": state, "param_groups": saved["param_groups"]})
    for mine, other in zip(ours[0], theirs[0], strict=True):
        mine.data.copy_(lamina.tensor(other.detach().numpy()))
    for run in ours, theirs:
        advance(*run, range(3, 6))
    assert_same(ours, theirs, 2e-5)


@pytest.mark.parametrize(
    "clip",
    [
        lambda utils, p: utils.clip_grad_norm_(p, 0.5),
        lambda utils, p: utils.clip_grad_norm_(p, 500),
        lambda utils, p: utils.clip_grad_norm_(p, 0.5, norm_type=1),
        lambda utils, p: utils.clip_grad_norm_(p, 0.5, norm_type="inf"),
        lambda utils, p: utils.clip_grad_norm_(p[0], 0.5, norm_type=3),
        lambda utils, p: utils.clip_grad_value_(p, 0.5) or 0.0,
    ],
)
def test_clipping_of_accumulated_gradients(clip):
    results = []
    for library in lamina, torch:
        parameters, _ = make(library, "SGD", {})
        for _ in range(2):
            sum((p * p).sum() for p in parameters).backward()
        results.append([float(clip(library.nn.utils, parameters)), *(p.grad.numpy() for p in parameters)])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_training_a_convolutional_network(name):
    def build(nn):
        return nn.Sequential(
            *(nn.Conv2d(3, 10, 3, padding=1, bias=False), nn.BatchNorm2d(10), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(10, 17, 3), nn.Sigmoid(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(17, 4)),
        )

    torch.manual_seed(0)
    networks = {lamina: build(lamina.nn), torch: build(torch.nn)}
    networks[lamina].load_state_dict({key: value.numpy() for key, value in networks[torch].state_dict().items()})
    for library, network in networks.items():
        rng = np.random.default_rng(0)
        optimizer = getattr(library.optim, name)(network.parameters(), weight_decay=0.01)
        schedule = library.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=6)
        for _ in range(6):
            images = library.tensor(rng.normal(1, 2, (6, 3, 9, 11)).astype(np.float32))
            loss = library.nn.CrossEntropyLoss()(network(images), library.tensor(rng.integers(4, size=6)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    for key, value in networks[torch].state_dict().items():
        np.testing.assert_allclose(networks[lamina].state_dict()[key].numpy(), value, rtol=1e-4, atol=1e-5, err_msg=key)
