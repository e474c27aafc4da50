"""Threads, child processes, Ctrl-C and the kernel cache."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lamina
from lamina import models, nn, optim
from lamina.backends.cpu import command_buffer, kernel_cache
from lamina.backends.cpu.plan import CpuPlan
from lamina.core import scheduler

BATCHES = [np.random.default_rng(seed).normal(size=(1 + seed % 3, 3, 32, 32)).astype(np.float32) for seed in range(48)]


@pytest.fixture(scope="module")
def model():
    return models.create("resnet20").eval()


def predict_batch(model, batch):
    with lamina.no_grad():
        return model(lamina.tensor(batch)).numpy()


def test_a_frozen_model_keeps_its_weights_and_never_reuses_a_result():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.Flatten())
    frozen = lamina.freeze(model)
    assert model.training
    expected = [predict_batch(model.eval(), BATCHES[index]) for index in (0, 3)]
    model[0].weight.data.zero_()
    np.testing.assert_array_equal([frozen(BATCHES[0]), frozen(np.asfortranarray(BATCHES[3], np.float64))], expected)
    assert frozen(BATCHES[0][:0]).shape == (0, 7200)
    np.testing.assert_array_equal(lamina.freeze(nn.Identity())(BATCHES[1]), BATCHES[1])


def test_a_frozen_model_may_use_its_input_as_weights():
    class Similarities(nn.Module):
        def forward(self, x):
            return nn.functional.linear(x, x)

    frozen = lamina.freeze(Similarities())
    for rows in BATCHES[0][0]:
        np.testing.assert_allclose(frozen(rows), rows @ rows.T, atol=1e-4)


@pytest.mark.parametrize("frozen", [True, False])
def test_eight_threads_share_one_model(model, frozen):
    predict = lamina.freeze(model) if frozen else lambda batch: predict_batch(model, batch)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(predict, BATCHES))
    for batch, result in zip(BATCHES, results, strict=True):
        np.testing.assert_array_equal(result, predict_batch(model, batch))


def test_grad_mode_belongs_to_its_thread():
    x = lamina.ones(2, requires_grad=True)
    with lamina.no_grad(), ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: (x * 2).requires_grad).result()
        assert not (x * 2).requires_grad


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "method", [name for name in ("fork", "spawn") if name in multiprocessing.get_all_start_methods()]
)
def test_child_processes_get_the_same_answers(model, method):
    frozen = lamina.freeze(model)
    expected = frozen(BATCHES[2])
    with multiprocessing.get_context(method).Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(frozen, (BATCHES[2],)).get(120), expected)


@pytest.mark.parametrize("interrupted_call", [1, 4, 9])
def test_ctrl_c_never_leaves_half_a_weight_update(interrupted_call, monkeypatch):
    monkeypatch.setattr(command_buffer, "SEGMENT_CYCLES", 0)  # control returns to Python after every step
    run_steps, calls = command_buffer.run_steps, []

    def run_then_interrupt(*arguments):
        run_steps(*arguments)
        calls.append(None)
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt

    def train_model(interrupt):
        lamina.manual_seed(0)
        model = nn.Sequential(*[nn.Linear(129, 129) for _ in range(3)])
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in range(2):
            model(lamina.ones(4, 129)).square().mean().backward()
            if step and interrupt:
                monkeypatch.setattr(command_buffer, "run_steps", run_then_interrupt)
                with pytest.raises(KeyboardInterrupt):
                    optimizer.step()
            else:
                optimizer.step()
        return [parameter.tolist() for parameter in model.parameters()]

    assert train_model(interrupt=False) == train_model(interrupt=True)


def test_ctrl_c_while_an_update_is_being_recorded_waits_for_the_last_parameter():
    class Interrupted(optim.SGD):
        def _update_parameter(self, *arguments):
            signal.raise_signal(signal.SIGINT)
            super()._update_parameter(*arguments)

    parameters = [lamina.zeros(1, requires_grad=True) for _ in range(3)]
    sum(parameters).backward()
    with pytest.raises(KeyboardInterrupt):
        Interrupted(parameters, lr=1).step()
    assert [parameter.item() for parameter in parameters] == [-1, -1, -1]


def test_a_signal_handler_may_compute_in_the_middle_of_a_run(model, monkeypatch):
    expected, run_steps = predict_batch(model, BATCHES[0][..., :20]), command_buffer.run_steps

    def run_then_compute(*arguments):
        run_steps(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(command_buffer, "run_steps", run_steps)
            assert (lamina.ones(200, 200) @ lamina.ones(200, 200)).cumsum(0)[-1, 0].item() == 40_000

    monkeypatch.setattr(command_buffer, "SEGMENT_CYCLES", 1e5)
    monkeypatch.setattr(command_buffer, "run_steps", run_then_compute)
    with scheduler.use_backend(CpuPlan):
        np.testing.assert_array_equal(predict_batch(model, BATCHES[0][..., :20]), expected)


def test_the_interpreter_exits_cleanly_while_a_daemon_thread_is_in_a_kernel():
    script = """if True:
        import threading, numpy, lamina
        frozen, images = lamina.freeze(lamina.models.create("resnet20")), numpy.ones((64, 3, 32, 32))
        running = threading.Event()
        def run_forever():
            while True:
                frozen(images), running.set()
        threading.Thread(target=run_forever, daemon=True).start()
        running.wait()
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_kernels_flush_denormals_and_restore_the_callers_float_mode():
    tiny = np.full(100_000, 1e-30, np.float32)
    assert not (lamina.tensor(tiny) * 1e-10).numpy().any()
    assert (tiny * np.float32(1e-10)).all()


SUM_SCRIPT = "import sys, lamina; print((lamina.ones(5) * 2).sum().item(), 'numba' in sys.modules)"


def start_process(cache_directory):
    environment = {**os.environ, "LAMINA_CACHE": str(cache_directory)}
    command = [sys.executable, "-c", SUM_SCRIPT]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_filled_cache_needs_no_compiler(tmp_path):
    kernel_cache.compile_kernels(tmp_path)
    assert start_process(tmp_path).communicate() == ("10.0 False\n", "")


@pytest.mark.slow
def test_one_process_rebuilds_a_damaged_cache_and_an_unwritable_cache_is_tolerated(tmp_path):
    path, unwritable = kernel_cache.compile_kernels(tmp_path), tmp_path / "regular file"
    path.write_bytes(path.read_bytes()[:-1000])
    unwritable.touch()
    processes = [start_process(directory) for directory in (tmp_path, tmp_path, unwritable)]
    outputs, messages = zip(*[process.communicate() for process in processes], strict=True)
    assert outputs == ("10.0 False\n",) * 3
    assert sorted(message.count("compiling") for message in messages[:2]) == [0, 1]  # they share a file lock
    assert "compiling" in messages[2]
    assert start_process(tmp_path).communicate() == ("10.0 False\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "cpu", "machine"),
    [("aarch64-unknown-linux-gnu", "generic", 183), ("x86_64-unknown-linux-gnu", "x86-64-v4", 62)],
)
def test_the_kernels_compile_for_other_machines(triple, cpu, machine, monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx512f" if cpu == "x86-64-v4" else "")
    objects = kernel_cache.build_objects(triple, cpu)
    assert "winograd_forward" in objects
    assert {int.from_bytes(code[18:20], "little") for code in objects.values()} == {machine}  # ELF's e_machine
