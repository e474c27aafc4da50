"""Whole runs on a device: their results, and counts of what would stall a GPU."""

import json
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import task_scenarios
from op_runner import DEVICE, reduce_compile_time
from training_cases import make_band_images, train_small_network

import lamina
from lamina.core import scheduler
from lamina.data import Batches
from lamina.training.trainer import DivergenceError, Trainer

jax = pytest.importorskip("jax")
fast_compilation = pytest.fixture(autouse=True)(reduce_compile_time)


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("lamina.training.run.write_report", lambda *arguments, **options: None)


@pytest.fixture
def programs(monkeypatch):
    """The text of each program that is compiled during the test."""
    texts, compile = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda x, *a: texts.append(x.as_text()) or compile(x, *a))
    scheduler._plans.clear()
    return texts


def train_on_device(out, **options):
    return train_small_network(make_band_images(), out, **{"device": DEVICE, "batch_size": 8} | options)


def read_losses(directory):
    return [row["loss"] for row in lamina.load(directory / "checkpoint.safetensors")["state"]["history"]]


@pytest.mark.parametrize("case", task_scenarios.CASES)
def test_every_task_matches_the_cpu_with_few_programs(case, tmp_path, programs):
    (tmp_path / "cpu").mkdir()
    actual = task_scenarios.run_case(case, tmp_path, device=DEVICE)
    task_scenarios.assert_same_results(actual, task_scenarios.run_case(case, tmp_path / "cpu"))
    assert read_losses(tmp_path / case) == pytest.approx(read_losses(tmp_path / "cpu" / case), rel=5e-3)
    assert 2 <= len(programs) <= 3


def test_no_step_reads_its_own_results(tmp_path, monkeypatch, programs):
    from lamina.backends.xla.buffers import DeviceStorage

    update_weights, run_step, read_array = Trainer._update_weights, Trainer._run_step, DeviceStorage.array
    read_storages, results, own_read_counts = [], [], []

    def count_own_reads(trainer):
        read_storages.clear()
        run_step(trainer)
        own_read_counts.append(sum(x._node.value in read_storages for x in results[-1]))
        assert len(read_storages) <= 2 or trainer.state.step_count == 1  # the previous step's loss and outputs

    monkeypatch.setattr(DeviceStorage, "array", lambda x: (x.mirror or read_storages.append(x), read_array(x))[1])
    monkeypatch.setattr(Trainer, "_update_weights", lambda *x: results.append(update_weights(*x)) or results[-1])
    monkeypatch.setattr(Trainer, "_run_step", count_own_reads)
    assert own_read_counts == [0] * train_on_device(tmp_path / "run").summary["steps"]
    assert len(programs) == 3  # the step, BatchNorm's statistics, and the evaluation


def test_cached_activations_stay_on_the_device_if_they_fit(tmp_path, monkeypatch):
    from lamina.backends.xla import buffers, plan

    borrow_array, run_step, uploads, step_bytes = buffers.borrow_host_array, Trainer._run_step, [], []

    def count_uploads(trainer):
        uploads.clear()
        run_step(trainer)
        step_bytes.append(sum(uploads))

    for module in buffers, plan:
        monkeypatch.setattr(module, "borrow_host_array", lambda x: uploads.append(x.layout.nbytes) or borrow_array(x))
    monkeypatch.setattr(Trainer, "_run_step", count_uploads)
    options = {"device": DEVICE, "freeze": "conv1,bn1,layer1,layer2,layer3,layer4.0,layer4.1.conv1", "calibrate": False}
    resident = task_scenarios.run_case("cached", tmp_path / "resident", **options)
    assert 0 < max(step_bytes[1:]) < 1000  # indices and labels
    monkeypatch.setattr("lamina.training.activation_cache._MAX_DEVICE_BYTES", 0)
    task_scenarios.assert_same_results(task_scenarios.run_case("cached", tmp_path / "streamed", **options), resident)
    assert step_bytes[-1] > 8000


def test_an_interrupted_run_keeps_the_unread_step(tmp_path):
    build_batch = Batches.batch

    def interrupt_third_step(batches, epoch, step, *arguments):
        if (epoch, step) == (0, 2):
            signal.raise_signal(signal.SIGINT)
        return build_batch(batches, epoch, step, *arguments)

    with mock.patch.object(Batches, "batch", interrupt_third_step), pytest.raises(KeyboardInterrupt):
        train_on_device(tmp_path / "resumed")
    assert lamina.load(tmp_path / "resumed/checkpoint.safetensors")["state"]["steps"] == 3
    train_on_device(tmp_path / "resumed", resume=True)
    train_on_device(tmp_path / "uninterrupted")
    assert read_losses(tmp_path / "resumed") == pytest.approx(read_losses(tmp_path / "uninterrupted"), rel=1e-4)


@pytest.mark.parametrize("step_index", [2, 5])  # the second ends the epoch
def test_divergence_names_its_step_and_saves_nothing(step_index, tmp_path, monkeypatch):
    build_batch = Batches.batch

    def corrupt_batch(batches, epoch, step, *arguments):
        batch = build_batch(batches, epoch, step, *arguments)
        return batch._replace(images=batch.images * np.nan) if step == step_index else batch

    monkeypatch.setattr(Batches, "batch", corrupt_batch)
    with pytest.raises(DivergenceError, match=f"NaN at step {step_index + 1},"):
        train_on_device(tmp_path / "run")
    assert not (tmp_path / "run/checkpoint.safetensors").exists()


def test_tf32_applies_to_the_step_only(tmp_path, programs):
    train_on_device(tmp_path / "run", precision="tf32", epochs=1)
    step, *evaluations = programs
    assert "HIGHEST" not in step and evaluations and all("HIGHEST" in text for text in evaluations)
    assert not lamina.backends.cudnn.allow_tf32


def test_a_second_process_loads_the_compiled_program(tmp_path):
    script = (
        "import json, jax, lamina; events = []\n"
        "jax.monitoring.register_event_listener(lambda name, **_: events.append(name))\n"
        f"total = lamina.tensor([1.0, 2], device='{DEVICE}').square().sum().item()\n"
        "print(json.dumps([total, events.count('/jax/compilation_cache/cache_hits')]))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"LAMINA_CACHE": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for hit_count in 0, 1:
        completed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        assert json.loads(completed.stdout or "[]") == [5, hit_count], completed.stderr
        assert DEVICE == "cuda" or not completed.stderr
    assert list((tmp_path / "xla").glob("*-cache"))
