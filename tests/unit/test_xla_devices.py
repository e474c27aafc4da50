"""Tensors, modules and training on a device. "xla" runs the code that "cuda" runs, on XLA's CPU target."""

import copy
import importlib.util
import pickle
import re

import numpy as np
import pytest
from op_runner import DEVICE, reduce_compile_time

import lamina
import lamina.nn.functional as F
from lamina import nn, optim
from lamina.autograd import NumpyFunction
from lamina.backends import xla
from lamina.capture.tracer import capture_graph
from lamina.core import scheduler
from lamina.errors import UnsupportedError

jax = pytest.importorskip("jax")

IMAGES = np.random.default_rng(0).normal(size=(12, 3, 8, 8)).astype(np.float32)
LABELS = np.arange(12) % 4
fast_compilation = pytest.fixture(autouse=True)(reduce_compile_time)


@pytest.fixture
def programs(monkeypatch):
    """The text of each program that is compiled during the test."""
    texts, compile = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda x, *a: texts.append(x.as_text()) or compile(x, *a))
    scheduler._plans.clear()
    return texts


def make_network(device):
    lamina.manual_seed(0)
    features = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Dropout(0.2), nn.Conv2d(8, 4, 3), nn.Flatten(), nn.Linear(16, 4)).to(device)


def run_step(module, optimizer, device):
    loss = F.cross_entropy(module(lamina.tensor(IMAGES).to(device)), lamina.tensor(LABELS).to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def train_network(device, steps=12):
    module = make_network(device)
    optimizer = optim.AdamW(module.parameters(), lr=0.02)
    schedule, losses = optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * steps), []
    for _ in range(steps):
        losses.append(run_step(module, optimizer, device))
        schedule.step()
    return module, [loss.item() for loss in losses]


def test_training_matches_the_cpu_with_one_cached_program_per_step(programs):
    (expected, expected_losses), (actual, losses) = train_network("cpu"), train_network(DEVICE)
    assert losses == pytest.approx(expected_losses, rel=1e-3) and losses[-1] < 0.6 * losses[0]
    for (name, tensor), reference in zip(actual.state_dict().items(), expected.state_dict().values(), strict=True):
        assert tensor.device == lamina.device(DEVICE), name
        np.testing.assert_allclose(tensor.numpy(), reference.numpy(), atol=1e-3, err_msg=name)
    assert len(programs) == 1  # also for the first step
    # Each parameter, its two moments, and BatchNorm's two statistics are updated in place.
    assert programs[0].count("tf.aliasing_output") == 3 * len(list(actual.parameters())) + 2
    assert not jax.config.jax_enable_x64


def test_a_step_never_waits_for_the_device_and_still_checks_its_labels(monkeypatch):
    from lamina.backends.xla.buffers import DeviceStorage

    monkeypatch.setattr(DeviceStorage, "array", lambda storage: storage.mirror.array())
    logits, labels = lamina.zeros(3, 4, device=DEVICE), lamina.tensor([9, 1, 2, 3, 4]).to(DEVICE)
    loss = F.cross_entropy(logits, labels[1:4])
    with pytest.raises(IndexError, match="label 4"):
        F.cross_entropy(logits, labels[1:4] + 1)
    assert loss._node.value is None


def test_autocast_stores_activations_in_bfloat16_and_weights_in_float32(programs):
    results = []
    for enabled in (False, True):
        module = make_network(DEVICE)
        with lamina.autocast(DEVICE, enabled=enabled):
            loss = F.cross_entropy(module(lamina.tensor(IMAGES, device=DEVICE)), lamina.tensor(LABELS, device=DEVICE))
        loss.backward()
        results.append(np.concatenate([x.grad.numpy().ravel() for x in module.parameters()]))
    exact, rounded = results
    assert rounded.dtype == np.float32 and 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.15
    exact, rounded = (
        [line for line in text.splitlines() if re.search("convolution|dot_general", line)] for text in programs
    )
    assert len(exact) == len(rounded) == 8
    assert all("HIGHEST" in line and "bf16" not in line for line in exact) and all("bf16" in line for line in rounded)


def test_tf32_is_used_only_where_it_is_allowed(programs, monkeypatch):
    monkeypatch.setattr(lamina.backends.cuda.matmul, "allow_tf32", False)
    x = lamina.tensor(IMAGES, device=DEVICE)

    def get_tf32_flags():
        (F.conv2d(x, x).flatten(1) @ x.flatten(1)[:, :5]).numpy()
        lines = programs[-1].splitlines()
        return ["HIGHEST" not in line for op in ("convolution", "dot_general") for line in lines if op in line]

    assert get_tf32_flags() == [False, False]
    lamina.set_float32_matmul_precision("high")
    assert get_tf32_flags() == [False, True]
    monkeypatch.setattr(lamina.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(lamina.backends.cudnn, "deterministic", True)
    assert get_tf32_flags() == [True, True]


def test_no_buffer_that_the_user_references_is_donated():
    host = lamina.tensor(np.ones(4096, np.float32))
    x, references = host.to(DEVICE), [host]
    for count in range(6):
        if count % 2:
            references += [x.clone(), x.numpy(), x.cpu()]
        x.add_(1)
        lamina.synchronize()
    assert [set(np.asarray(values).tolist()) for values in (*references, x)] == [
        {n} for n in (1, 2, 2, 2, 4, 4, 4, 6, 6, 6, 7)
    ]


def test_an_upload_is_unaffected_by_changes_to_its_source():
    host = lamina.tensor(np.ones(4096, np.float32))
    first, second = host.to(DEVICE), lamina.tensor(np.ones(4096, np.float32)).to(DEVICE)
    host[:10] = 5
    host.add_(lamina.tensor(np.full(4096, 3, np.float32))).numpy()
    assert first.tolist() == second.tolist() == [1] * 4096


def test_a_failed_step_does_not_block_later_work(monkeypatch):
    x, other = lamina.tensor([1.0, 2, 3, 4, 5, 6, 7], device=DEVICE), lamina.tensor([1.0], device=DEVICE)
    x.sqrt_()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(jax.stages.Lowered, "compile", lambda *_: 1 / 0)
        lamina.synchronize()
    assert (other + 1).item() == 2
    np.testing.assert_allclose(x.numpy(), np.sqrt(np.arange(1, 8)), rtol=1e-6)


def test_ctrl_c_while_compiling_loses_nothing(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    x = lamina.tensor([1.0, 2, 3, 4, 5], device=DEVICE).square_()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jax.stages.Lowered, "compile", raise_interrupt)
        lamina.synchronize()
    assert x.tolist() == [1, 4, 9, 16, 25]


def test_a_loop_over_slices_of_a_leaf_compiles_once(programs):
    data, results = lamina.tensor(IMAGES, device=DEVICE), lamina.tensor(np.zeros(12, np.float32), device=DEVICE)
    for first in range(0, 12, 3):
        results[first : first + 3] = data[first : first + 3].sum((1, 2, 3))
        lamina.synchronize()
    np.testing.assert_allclose(results.numpy(), IMAGES.sum((1, 2, 3)), atol=1e-4)
    assert len(programs) == 1


def test_random_numbers_are_those_of_the_cpu():
    def sample_tensors(device):
        lamina.manual_seed(3)
        tensors = (
            lamina.rand(2, 3, 4, 5, device=device),
            F.dropout(lamina.ones(50, device=device)),
            lamina.randperm(9, device=device),
        )
        return [x.tolist() for x in tensors]

    assert sample_tensors(DEVICE) == sample_tensors("cpu")


def test_wide_types_keep_their_precision():
    large, precise = lamina.full((2,), 2**62 + 1, device=DEVICE), lamina.tensor(np.array([1 + 2**-40]), device=DEVICE)
    assert (large + (precise > 1) + 2**60 + 1).tolist() == [2**62 + 2**60 + 3] * 2
    assert (precise * 2).item() == 2 + 2**-39


def test_tensors_know_and_keep_their_device():
    x = lamina.tensor([1.0, 2], device=DEVICE)
    assert (
        x.to(DEVICE) is x
        and x.to(x.device) is x
        and x.is_cuda == (DEVICE == "cuda")
        and x.cpu().device == lamina.device("cpu")
    )
    assert repr(x) == f"tensor([1., 2.], device='{DEVICE}:0')"
    assert repr(x.device) == f"device(type='{DEVICE}', index=0)"
    tensors = [
        lamina.zeros_like(x),
        lamina.randn_like(x),
        x.new_ones(3),
        lamina.ones(2).to(x),
        lamina.ones(2).type_as(x),
    ]
    tensors += [copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.clone().copy_(lamina.ones(2)), x[lamina.tensor([1])]]
    tensors += [x * lamina.tensor(2.0), x.nonzero(), lamina.normal(x, 1.0), x.sum().fill_(3), lamina.tensor(x)]
    assert [y.device for y in tensors] == [x.device] * len(tensors)
    assert lamina.zeros(2).copy_(x).device == lamina.zeros_like(x, device="cpu").device == lamina.device("cpu")
    lamina.cuda.synchronize(DEVICE)


@pytest.mark.parametrize(
    "other",
    [lambda: lamina.ones(2), lambda: lamina.randn(2), lambda: lamina.tensor([1.0, 2]), lambda: lamina.Tensor(2)],
)
def test_mixed_devices_are_rejected(other):
    with pytest.raises(RuntimeError, match=f"same device, but found at least two devices, {DEVICE}:0 and cpu"):
        other() + lamina.ones(2, device=DEVICE)


def test_an_absent_device_names_its_remedy(monkeypatch):
    with pytest.raises(UnsupportedError, match=f'no "{DEVICE}:99"'):
        lamina.ones(1).to(f"{DEVICE}:99")
    find = xla._find_devices.__wrapped__
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r'pip install "jax\[cuda13\]"'):
        find("cuda")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.setitem(xla._PLATFORMS, "cuda", "absent")
    with pytest.raises(UnsupportedError, match='no "cuda" device here'):
        find("cuda")


def test_gradients_cross_devices_and_host_functions():
    class Cube(NumpyFunction):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return 3 * ctx.saved_tensors[0] ** 2 * grad

    x, scale = lamina.tensor([1.0, 2], requires_grad=True), lamina.tensor(2.0, requires_grad=True)
    shift = lamina.zeros(2, device=DEVICE, requires_grad=True)
    cubes = Cube.apply((x * 2).to(DEVICE) + shift)
    ((cubes * scale).cpu() * x).sum().backward()
    assert (x.grad.tolist(), shift.grad.tolist(), scale.grad.item()) == ([64, 512], [24, 192], 136)
    assert [y.device.type for y in (cubes, shift.grad, x.grad, scale.grad)] == [DEVICE, DEVICE, "cpu", "cpu"]


def test_work_on_the_cpu_does_not_flush_a_device_step():
    pending = lamina.ones(2, device=DEVICE) * 2
    total = pending + (lamina.ones(2) * 3).to(DEVICE)
    assert pending._node.value is None and total.tolist() == [5, 5]


@pytest.mark.parametrize(("source", "target"), [("cpu", DEVICE), (DEVICE, "cpu")])
def test_checkpoints_and_optimizer_state_follow_the_parameters(source, target, tmp_path):
    def make_trainer(device):
        lamina.manual_seed(0)
        module = nn.Sequential(nn.Flatten(), nn.Linear(192, 4)).to(device)
        return module, optim.SGD(module.parameters(), lr=0.01, momentum=0.9)

    (module, optimizer), (restored, restored_optimizer) = make_trainer(source), make_trainer(target)
    run_step(module, optimizer, source)
    lamina.save({"model": module.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "state")
    assert lamina.load(tmp_path / "state", map_location=target)["model"]["1.bias"].device.type == target
    saved = lamina.load(tmp_path / "state")
    restored.load_state_dict(saved["model"])
    restored_optimizer.load_state_dict(saved["optimizer"])
    run_step(restored, restored_optimizer, target)
    run_step(module.to(target), optimizer, target)
    np.testing.assert_allclose(restored[1].weight.numpy(), module[1].weight.numpy(), atol=1e-6)
    assert {
        state["momentum_buffer"].device.type for x in (optimizer, restored_optimizer) for state in x.state.values()
    } == {target}


def test_a_module_on_a_device_is_frozen_and_captured_like_one_on_the_cpu():
    on_cpu, on_device = make_network("cpu"), make_network(DEVICE)
    frozen = lamina.freeze(on_device)
    for batch in IMAGES, IMAGES[::-1]:
        np.testing.assert_allclose(frozen(batch), lamina.freeze(on_cpu)(batch), atol=1e-5)
    assert capture_graph(on_device, (3, 8, 8)).equals(capture_graph(on_cpu, (3, 8, 8)))
