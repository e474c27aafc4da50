"""Distributed training, as far as it can be tested without a launcher."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from rank_scenarios import make_band_images

import lamina
from lamina import distributed
from lamina.data import Augmentation, Batches, Preprocessing, open_data
from lamina.distributed import launcher
from lamina.distributed.launcher import get_launched_rank_count
from lamina.distributed.process_group import ProcessGroup
from lamina.errors import LaminaError, SettingsError, UnsupportedError
from lamina.utils.data import DataLoader, DistributedSampler, TensorDataset


def run_python(code, directory):
    return subprocess.run([sys.executable, "-c", code], cwd=directory, capture_output=True, text=True, timeout=180)


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ({"PMI_SIZE": "4"}, 4),
        ({"OMPI_COMM_WORLD_SIZE": "8", "SLURM_STEP_NUM_TASKS": "2"}, 8),
        ({"SLURM_STEP_NUM_TASKS": "3"}, 3),
        ({"SLURM_NTASKS": "3"}, 1),
        ({"PMI_SIZE": ""}, 1),
        ({"PMI_SIZE": "4", "LAMINA_DISTRIBUTED": "0"}, 1),
    ],
)
def test_the_rank_count_comes_from_the_launcher(monkeypatch, environment, ranks):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert get_launched_rank_count() == ranks


def test_a_plain_run_never_loads_mpi(tmp_path):
    code = "import sys, lamina.training; print(lamina.distributed.get_world_size(), 'mpi4py' in sys.modules)"
    assert run_python(code, tmp_path).stdout.split() == ["1", "False"]


@pytest.mark.parametrize(("hidden", "message"), [(True, "pip install mpi4py"), (False, "MPI sees 1")])
def test_ranks_that_cannot_reach_each_other_train_nothing(tmp_path, monkeypatch, hidden, message):
    if not hidden and not find_spec("mpi4py"):
        pytest.skip("needs mpi4py")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    hide = "import sys; sys.modules['mpi4py'] = None;" * hidden
    completed = run_python(f"{hide}from lamina.cli import main; main(['train'])", tmp_path)
    assert completed.returncode == 1
    assert message in completed.stderr
    assert "Traceback" not in completed.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "call",
    [distributed.get_rank, distributed.is_initialized, distributed.init_process_group, lambda: DistributedSampler([0])],
)
def test_torchrun_is_rejected_with_the_remedy(monkeypatch, call):
    monkeypatch.setattr(launcher, "_process_group", None)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(LaminaError, match=r"torchrun.*mpiexec -n 4"):
        call()


@pytest.mark.parametrize(
    "environment",
    [
        {"RANK": "0", "WORLD_SIZE": "1"},
        {"WORLD_SIZE": "4"},
        {"RANK": "1", "WORLD_SIZE": "4", "LAMINA_DISTRIBUTED": "0"},
    ],
)
def test_a_single_or_independent_torchrun_process_is_accepted(monkeypatch, environment):
    monkeypatch.setattr(launcher, "_process_group", None)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert distributed.get_world_size() == 1


def list_local_rows(count, ranks):
    return [
        type("Rank", (ProcessGroup,), {"rank": rank, "size": ranks})().get_local_rows(count) for rank in range(ranks)
    ]


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_shards_cover_a_batch_and_none_has_one_row(ranks):
    for count in range(20):
        assert [row for rows in list_local_rows(count, ranks) for row in rows] == list(range(count))
        assert count == 1 or 1 not in map(len, list_local_rows(count, ranks))


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_rows_of_a_batch_are_those_of_the_whole(monkeypatch, ranks):
    monkeypatch.setattr("lamina.data.batches._VALUES_PER_CHUNK", 3 * 64)
    samples = open_data(make_band_images(30)).train
    augmentation = Augmentation(shift=1, crop=0.5, flip=True, rotation=10, color=0.2, blur=0.5, cutout=0.3, mixup=0.4)
    batches = Batches(samples, Preprocessing.for_samples(samples), 11, shuffle=True, augmentation=augmentation)
    shards = [batches.batch(1, 2, rows=rows) for rows in list_local_rows(11, ranks)]
    for whole, *pieces in zip(batches.batch(1, 2), *shards, strict=True):
        np.testing.assert_array_equal(np.concatenate([piece for piece in pieces if len(piece)]), whole)


def test_the_sampler_partitions_one_permutation():
    def list_shards(**options):
        return [list(DistributedSampler(range(7), 3, rank, **options)) for rank in range(3)]

    assert list_shards(shuffle=False) == [[0, 3, 6], [1, 4, 0], [2, 5, 1]]
    assert list_shards(shuffle=False, drop_last=True) == [[0, 3], [1, 4], [2, 5]]
    assert {index for indices in list_shards() for index in indices} == set(range(7))
    sampler = DistributedSampler(range(20))
    first = list(sampler)
    sampler.set_epoch(1)
    assert first != list(sampler)
    assert sorted(first) == sorted(sampler)


def test_wrong_ranks_and_back_ends_are_refused():
    with pytest.raises(SettingsError, match="rank 0 of 1"):
        distributed.init_process_group(rank=1, world_size=2)
    with pytest.raises(UnsupportedError, match="always uses MPI"):
        distributed.init_process_group("ucc")
    with pytest.raises(SettingsError, match="no rank 2"):
        DistributedSampler(range(7), 2, 2)


def test_a_loader_leaves_samples_on_their_device():
    pytest.importorskip("jax")
    column = lamina.arange(4.0).to("xla")
    for data in TensorDataset(column), [(value,) for value in column]:
        (batch,) = next(iter(DataLoader(data, 2, sampler=[3, 1])))
        assert (batch.device.type, batch.tolist()) == ("xla", [3, 1])


def test_a_sharded_loader_serves_every_epoch_and_never_divides_twice():
    data = TensorDataset(lamina.arange(10))
    batches = distributed.shard(DataLoader(data, 4))
    assert [len(list(batches)), len(list(batches)), len(batches)] == [3, 3, 3]
    with pytest.raises(SettingsError, match="divides the data already"):
        distributed.shard(DataLoader(data, 4, sampler=DistributedSampler(data)))
