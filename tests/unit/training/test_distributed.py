"""Training under a real `mpiexec`. Starting ranks is slow, so each launch runs several of `rank_scenarios`."""

import json
import math
import os
import pickle
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import rank_scenarios
import task_scenarios

import lamina
from lamina.cpu_count import count_usable_cores

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
pytestmark = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")


def launch_ranks(rank_count, directory, *arguments):
    """The timeout only ends a job that hangs."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [MPIEXEC, "-n", str(rank_count), sys.executable, *map(str, arguments)]
    environment["MPIEXEC_TIMEOUT"] = "200"  # for the ranks, which would outlive a launcher that is killed
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=180)


def read_results(directory, name, rank_count):
    return [pickle.loads((directory / f"{name}-{rank}.pickle").read_bytes()) for rank in range(rank_count)]


def assert_close(weights, expected, tolerance=1e-4):
    assert weights.keys() == expected.keys()
    for name, values in weights.items():
        np.testing.assert_allclose(values, expected[name], atol=tolerance, rtol=0, err_msg=name)


@pytest.fixture(scope="module")
def single_process(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("alone")):
        return rank_scenarios.run_training_cases()


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """Two ranks train, fail in several ways, and are killed. Three then train, and resume those runs."""
    two, three = tmp_path_factory.mktemp("two"), tmp_path_factory.mktemp("three")
    killed = launch_ranks(2, two, rank_scenarios.__file__, "training_cases", "failures", "killed")
    assert killed.returncode and (two / "failures-0.pickle").exists(), killed.stderr
    for name in "bug", "ctrl-c", "disk", "killed":
        shutil.copytree(two / name, three / name)
    finished = launch_ranks(3, three, rank_scenarios.__file__, "training_cases", "batch_norm", "resumed")
    assert finished.returncode == 0, finished.stderr
    return {2: two, 3: three}


@pytest.mark.parametrize("rank_count", [2, 3])
def test_ranks_match_one_process_and_each_other(directories, single_process, rank_count):
    first, *others = read_results(directories[rank_count], "training_cases", rank_count)
    for case in "plain", "few images", "early", "cached", "loop", "idioms", "accumulation", "running means":
        assert_close(first[case]["weights"], single_process[case]["weights"])
        for other in others:
            assert_close(other[case]["weights"], first[case]["weights"], tolerance=0)
    for result in first, *others:
        assert result["loop"]["new plans"] == 0
        assert result["early"]["epochs"] == single_process["early"]["epochs"] < 20
        assert result["plain"]["images"] == 17
        np.testing.assert_allclose(result["plain"]["losses"], single_process["plain"]["losses"], atol=1e-4)

    assert [result["worker"] for result in (first, *others)] == [(rank, rank_count) for rank in range(rank_count)]

    sums = {
        "SUM": rank_count * (rank_count + 1) / 2,
        "AVG": (rank_count + 1) / 2,
        "PRODUCT": math.factorial(rank_count),
    }
    sums |= {
        "MIN": 1,
        "MAX": rank_count,
        "last": [[rank_count - 1, 7]],
        "local_ranks": list(range(rank_count)),
        "names": ["rank 0"],
    }
    for result in first, *others:
        assert result["collectives"] == sums | {"threads": max(1, count_usable_cores() // rank_count)}


def test_running_statistics_and_the_clock_are_shared(directories):
    first, *others = read_results(directories[3], "batch_norm", 3)
    for case, result in first.items():
        assert all(np.isfinite(values).all() for values in result["weights"].values())
        for other in others:
            assert_close(other[case]["weights"], result["weights"], tolerance=0)
            assert other[case].get("steps") == result.get("steps")


def test_a_failure_on_one_rank_reaches_all_and_other_ranks_resume(directories, single_process):
    first, second = read_results(directories[2], "failures", 2)
    assert first["bug"].startswith("LaminaError: Rank 1 on ")
    assert first["bug"].endswith(second["bug"])
    for result in first, second:
        assert result["ctrl-c"].startswith("KeyboardInterrupt")
        assert "No space left on device" in result["disk"]
        assert "differ in: seed" in result["options"]
        assert "different images" in result["data"]
        assert "different networks" in result["networks"]
        assert "different batches" in result["order"]
        assert "different batches" in result["length"]
        assert "different sizes" in result["sizes"]
    assert not any((directories[2] / name).exists() for name in ("options", "data"))
    steps = {name: lamina.load(directories[2] / name / "checkpoint.safetensors") for name in ("ctrl-c", "killed")}
    assert {name: saved["state"]["steps"] for name, saved in steps.items()} == {"ctrl-c": 2, "killed": 4}

    for resumed in read_results(directories[3], "resumed", 3)[0].values():
        assert_close(resumed["weights"], single_process["plain"]["weights"])


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("raises", "only here"),
        ("raises_before_joining", "too early"),
        ("exits", "Another rank has ended"),
        ("fails_while_another_is_busy", "by zero"),
    ],
)
def test_a_terminated_rank_causes_no_deadlock(tmp_path, scenario, message):
    completed = launch_ranks(2, tmp_path, rank_scenarios.__file__, scenario)
    assert completed.returncode
    assert message in completed.stderr


def test_a_rank_that_exits_before_joining_ends_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("LAMINA_JOIN_TIMEOUT", "1")
    script = "import os, lamina; os.environ.get('PMI_RANK') == '1' or lamina.distributed.barrier()"
    completed = launch_ranks(2, tmp_path, "-c", script)
    assert completed.returncode and completed.stderr.count("Rank 0 waited 1 s for all 2 ranks") == 1


def test_every_task_cross_validates_and_calibrates_as_in_one_process(tmp_path):
    completed = launch_ranks(2, tmp_path, task_scenarios.__file__)
    assert completed.returncode == 0, completed.stderr
    (tmp_path / "alone").mkdir()
    for case in task_scenarios.CASES:
        expected = task_scenarios.run_case(case, tmp_path / "alone")
        for results in read_results(tmp_path, "tasks", 2):
            if case == "segmentation":  # each rank computes the Dice loss of its own rows
                assert results[case]["loss"] == pytest.approx(expected["loss"], rel=0.05)
            else:
                task_scenarios.assert_same_results(results[case], expected)


@pytest.mark.parametrize("first_rank_options", [["--epoks", "2"], []])
def test_a_usage_error_on_any_rank_prints_once(tmp_path, first_rank_options):
    command = "-m", "lamina", "train"
    second_rank = ":", "-n", 1, sys.executable, *command, "--epoks", 2
    completed = launch_ranks(1, tmp_path, *command, *first_rank_options, *second_rank)
    assert (completed.returncode, completed.stdout, completed.stderr.count("--epoks")) == (2, "", 1), completed.stderr


def test_sigterm_to_the_launcher_saves_a_checkpoint(tmp_path):
    images, labels = rank_scenarios.make_band_images(60)
    np.savez(tmp_path / "bands.npz", x=images, y=labels)
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "lamina", "train", "bands.npz", "--epochs", "100000"]
    environment = os.environ | {"MPIEXEC_TIMEOUT": "200"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as launcher:
        assert any(line.startswith("Epoch 3/") for line in launcher.stderr)
        launcher.terminate()
        messages = launcher.stderr.read()
    assert launcher.returncode and "Traceback" not in messages
    assert messages.count("Its checkpoint is saved") == 1
    last_epoch = max(map(int, re.findall(r"Epoch (\d+)/", messages)), default=3)
    assert len(lamina.load(tmp_path / "runs/bands-1/checkpoint.safetensors")["state"]["history"]) == last_epoch


def test_only_rank_zero_prints_and_writes(tmp_path):
    images, labels = rank_scenarios.make_band_images(60)
    np.savez(tmp_path / "bands.npz", x=images, y=labels)
    command = "-m", "lamina", "train", "bands.npz", "--epochs", 2, "--json"
    completed = launch_ranks(2, tmp_path, *command)
    assert completed.returncode == 0, completed.stderr
    assert json.loads(completed.stdout)["images"] == 12
    assert completed.stderr.count("Epoch 2/2") == completed.stderr.count("Ranks: 2 on 1 machine") == 1
    (directory,) = (tmp_path / "runs").iterdir()
    assert lamina.load(directory).classes == ["0", "1", "2"]

    continued = launch_ranks(2, tmp_path, *command, "--model", directory, "--seed", 5, "--out", "child")
    assert continued.returncode == 0, continued.stderr
    splits = [json.loads((run / "split.json").read_text("utf-8")) for run in (directory, tmp_path / "child")]
    assert splits[0]["validation"] == splits[1]["validation"]

    refused = launch_ranks(2, tmp_path, *command, "--out", directory)
    assert (refused.returncode, refused.stdout, refused.stderr.count("never overwrites")) == (2, "", 1)
