"""Locking, finding and resuming a run, and what a signal or a failed step leaves behind."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from rank_scenarios import call_at_batch, make_band_images, train_network

import lamina
from lamina.errors import DataError, LaminaError, SettingsError
from lamina.training import run_training
from lamina.training.trainer import Trainer

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and links")


@pytest.fixture(autouse=True)
def use_temp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lamina.training.run.write_report", mock.Mock())


def write_images(root, image_count=24):
    """BMP files, whose size does not depend on their pixels."""
    for index, (image, label) in enumerate(zip(*make_band_images(image_count), strict=True)):
        Path(root, "abc"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(root, "abc"[label], f"{index}.bmp"))
    return root


def train_compact(data, **options):
    return run_training(data, **{"epochs": 3, "width": 4, "quiet": True} | options)


def interrupt_run(data, **options):
    with call_at_batch(2, lambda: signal.raise_signal(signal.SIGINT), rank=0), pytest.raises(KeyboardInterrupt):
        train_compact(data, **options)


def read_saved_steps(directory):
    return lamina.load(Path(directory, "checkpoint.safetensors"))["state"]["steps"]


@contextmanager
def set_signal_handler(number, handler):
    previous_handler = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous_handler)


@posix
@pytest.mark.parametrize("name", ["checkpoint.safetensors", "settings.json"])
@pytest.mark.parametrize("is_dangling", [True, False])
def test_an_unreadable_file_is_not_treated_as_absent(name, is_dangling):
    interrupt_run(write_images("data"), out="runs/data-1")
    path = Path("runs/data-1", name)
    path.unlink()
    path.symlink_to("unmounted/file" if is_dangling else name)
    for options in {"data": "data", "out": "runs/data-1"}, {"data": "data"}, {}:
        with pytest.raises(LaminaError, match=f"Cannot read.*{name}"):
            run_training(resume=True, **options)
    assert path.is_symlink() and list(Path("runs").iterdir()) == [path.parent]


def test_a_run_in_progress_cannot_be_resumed():
    errors = []

    def resume_concurrently():
        with pytest.raises(SettingsError) as raised:
            train_network("run", resume=True)
        errors.append(str(raised.value))

    with call_at_batch(7, resume_concurrently, rank=0):
        steps = train_network("run")["steps"]
    assert len(errors) == 1 and "in use by another process" in errors[0]
    assert train_network("run", resume=True)["steps"] == steps == 12


def test_a_killed_process_releases_the_lock():
    interrupt_run(write_images("data"), out="run")
    script = "import filelock; lock = filelock.FileLock('run/.lamina.lock'); lock.acquire(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(SettingsError, match="in use"):
            run_training(out="run", resume=True)
        process.kill()
    assert run_training(out="run", resume=True).summary["epochs"] == 3


@pytest.mark.parametrize("change", ["pixel", "label", "directory"])
def test_resume_compares_file_contents_and_not_paths(change):
    interrupt_run(write_images("data"), out="run")
    shutil.move("data", "moved")
    if change == "directory":
        assert train_compact("moved", out="run", resume=True).summary["epochs"] == 3
        return
    if change == "pixel":
        pixels = np.array(Image.open("moved/a/0.bmp"))
        pixels[7, 7] ^= 1
        Image.fromarray(pixels).save("moved/a/0.bmp")
    else:
        shutil.move("moved/b/1.bmp", "moved/a/1.bmp")
    with pytest.raises(DataError, match="not those that the run"):
        train_compact("moved", out="run", resume=True)


def test_resume_may_name_the_columns_that_the_run_inferred():
    paths = sorted(Path(write_images("data")).glob("*/*.bmp"))
    Path("labels.csv").write_text("path,label\n" + "".join(f"{path.as_posix()},{path.parent.name}\n" for path in paths))
    interrupt_run("labels.csv", out="run")
    assert run_training(out="run", resume=True, image_column="path", label_column="label").summary["epochs"] == 3


def test_resume_compares_every_row_of_an_array():
    images, labels = make_band_images(2001)
    interrupt_run((images, labels), out="run", validation=0)
    images[1, 7, 7] ^= 1
    with pytest.raises(DataError, match="not those that the run"):
        train_compact((images, labels), out="run", resume=True)


@pytest.mark.parametrize("out", [None, "experiment"])
def test_a_bare_resume_finds_the_interrupted_run(out):
    interrupt_run(write_images("photos"), out=out)
    train_compact("photos", epochs=1)
    with pytest.raises(SettingsError, match="its epochs is 3, not 9"):
        run_training(resume=True, epochs=9)
    result = run_training(resume=True)
    assert (result.folder, result.summary["epochs"]) == (Path(out or "runs/photos-1"), 3)


def test_a_bare_resume_never_guesses():
    with pytest.raises(SettingsError, match="found no run"):
        run_training(resume=True)
    interrupt_run(write_images("first"))
    interrupt_run(write_images("second"))
    with pytest.raises(SettingsError, match=r"several interrupted runs.*first-1.*second-1.*--out"):
        run_training(resume=True)
    assert run_training("first", resume=True).folder == Path("runs/first-1")
    assert run_training(resume=True).folder == Path("runs/second-1")


@posix
@pytest.mark.parametrize("sigint_handler", [signal.default_int_handler, signal.SIG_IGN])
def test_sigterm_saves_the_current_step_and_exits(sigint_handler):
    def send_twice():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)

    with set_signal_handler(signal.SIGINT, sigint_handler):
        with call_at_batch(2, send_twice, rank=0), pytest.raises(SystemExit, match="143"):
            train_network("run", norm=True)
        assert signal.getsignal(signal.SIGINT) == sigint_handler
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and read_saved_steps("run") == 2
    np.testing.assert_equal(
        train_network("run", norm=True, resume=True)["weights"], train_network("unbroken", norm=True)["weights"]
    )


@posix
def test_the_programs_own_sigterm_handler_is_kept():
    handler = mock.Mock()
    with (
        set_signal_handler(signal.SIGTERM, handler),
        call_at_batch(2, lambda: signal.raise_signal(signal.SIGTERM), rank=0),
    ):
        assert train_network("run")["steps"] == 12
    handler.assert_called_once()


@pytest.mark.parametrize("error_type", [MemoryError, RuntimeError])
def test_a_step_that_fails_after_its_forward_pass_saves_the_previous_step(error_type):
    original_backward, step_numbers = lamina.Tensor.backward, iter(range(1, 100))

    def fail_third_backward(loss):
        if next(step_numbers) == 3:
            loss.item()  # executes the updates of the running statistics
            raise error_type
        original_backward(loss)

    with (
        mock.patch.object(lamina.Tensor, "backward", fail_third_backward),
        pytest.raises(error_type, match="--resume continues from its checkpoint of step 2"),
    ):
        train_network("failed", norm=True)
    with call_at_batch(2, lambda: signal.raise_signal(signal.SIGINT), rank=0), pytest.raises(KeyboardInterrupt):
        train_network("interrupted", norm=True)
    actual, expected = (lamina.load(f"{name}/checkpoint.safetensors") for name in ("failed", "interrupted"))
    assert actual["random"].tolist() == expected["random"].tolist()
    for name, values in expected["network"].items():
        assert actual["network"][name].tolist() == values.tolist(), name


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_a_run_whose_update_runs_out_of_memory_resumes_to_the_same_weights(optimizer):
    options = {"norm": True, "optimizer": optimizer}
    original_update = Trainer._update_weights

    def fail_third_update(trainer, batch):
        if trainer.state.step_count != 2:
            return original_update(trainer, batch)
        with mock.patch("lamina.core.scheduler.get_or_compile_plan", side_effect=MemoryError):
            return original_update(trainer, batch)

    with (
        mock.patch.object(Trainer, "_update_weights", fail_third_update),
        pytest.raises(MemoryError, match="of step 2"),
    ):
        train_network("run", **options)
    np.testing.assert_equal(
        train_network("run", resume=True, **options)["weights"], train_network("unbroken", **options)["weights"]
    )


def test_a_failure_after_the_update_keeps_the_previous_checkpoint():
    original_update = Trainer._update_weights

    def fail_after_sixth_update(trainer, batch):
        outputs, loss = original_update(trainer, batch)
        return outputs, (mock.Mock(item=mock.Mock(side_effect=MemoryError)) if trainer.state.step_count == 5 else loss)

    with (
        mock.patch.object(Trainer, "_update_weights", fail_after_sixth_update),
        pytest.raises(MemoryError, match="of step 4"),
    ):
        train_network("run")
    np.testing.assert_equal(train_network("run", resume=True)["weights"], train_network("unbroken")["weights"])


def test_the_result_shows_the_baseline_and_balanced_accuracy():
    images, labels = make_band_images(60)
    test_rows = np.r_[0:48:3, 1, 4, 2, 5]
    result = train_compact({"train": make_band_images(30), "test": (images[test_rows], labels[test_rows])}, out="run")
    recalls = [np.mean(result.evaluation.predicted[labels[test_rows] == label] == label) for label in range(3)]
    assert result.summary["baseline_accuracy"] == 0.8
    assert result.summary["balanced_accuracy"] == pytest.approx(np.mean(recalls))
    assert "majority class): 80.00%" in str(result) and f"Balanced accuracy: {np.mean(recalls):.2%}" in str(result)
