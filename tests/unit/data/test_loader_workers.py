"""DataLoader with worker processes."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
import zipfile
from collections import namedtuple

import numpy as np
import pytest

import lamina
from lamina.errors import GradientError, SettingsError
from lamina.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info, worker_pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on fork and procfs")


class FunctionDataset:
    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def make_loader(function, length=6, **options):
    """Yields `function(index)` unchanged."""
    defaults = {"batch_size": None, "collate_fn": lambda sample: sample, "num_workers": 2}
    return DataLoader(FunctionDataset(function, length), **defaults | options)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:  # noqa: PTH123
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


def wait_until(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_workers_are_separate_single_threaded_processes():
    samples = list(make_loader(lambda index: (index, get_worker_info().id, lamina.get_num_threads(), os.getpid())))
    assert [sample[:3] for sample in samples] == [(index, index % 2, 1) for index in range(6)]
    pids = {sample[3] for sample in samples}
    assert len(pids - {os.getpid()}) == 2
    assert not any(map(is_running, pids))
    assert get_worker_info() is None


@pytest.mark.parametrize("persistent_workers", [False, True])
@pytest.mark.parametrize("sample_random", [random.random, np.random.rand, lambda: lamina.rand(1).item()])
def test_random_streams_differ_by_worker_and_epoch_and_follow_the_seed(sample_random, persistent_workers):
    def load_two_epochs(seed):
        lamina.manual_seed(seed)
        loader = make_loader(lambda _: sample_random(), 2, persistent_workers=persistent_workers)
        return [*loader, *loader]

    samples = load_two_epochs(1)
    assert samples == load_two_epochs(1)
    assert len({*samples, *load_two_epochs(2)}) == 8


def test_num_workers_changes_neither_the_order_nor_later_random_numbers():
    def run_loaders(num_workers):
        lamina.manual_seed(3)
        loader = make_loader(int, shuffle=True, num_workers=num_workers, worker_init_fn=lamina.manual_seed)
        return list(loader), list(make_loader(int, num_workers=num_workers)), list(loader), lamina.rand(1).item()

    assert run_loaders(0) == run_loaders(2)


@pytest.mark.parametrize("has_shared_memory", [True, False])
def test_batches_arrive_intact_and_do_not_alias_the_transfer_buffer(monkeypatch, has_shared_memory):
    if not has_shared_memory:
        monkeypatch.setattr(worker_pool, "create_slots", lambda _: [])
    assert len(worker_pool.create_slots(1)) == has_shared_memory
    Sample = namedtuple("Sample", "image array scalar empty")

    def make_sample(index):
        image = lamina.tensor(np.arange(index * 60_000, dtype=np.float32).reshape(-1, 3)).T
        return Sample(image, np.full(3, index), lamina.tensor(index > 2), lamina.zeros(0, 2))

    for index, sample in enumerate(list(make_loader(make_sample, prefetch_factor=1))):
        assert type(sample) is Sample and sample.array.flags.writeable
        for actual, expected in zip(sample, make_sample(index), strict=True):
            assert type(actual) is type(expected)
            np.testing.assert_array_equal(np.array(actual), np.array(expected), strict=True)


def test_prefetch_factor_bounds_the_indices_requested():
    sampler = iter(range(100))
    iterator = iter(make_loader(int, 100, sampler=sampler, prefetch_factor=3))
    assert next(iterator) == 0
    assert next(sampler) == 2 * 3 + 1


def test_out_of_order_delivery_passes_a_blocked_worker(tmp_path):
    def load_sample(index):
        wait_until(lambda: index or (tmp_path / "released").exists())
        return index

    iterator = iter(make_loader(load_sample, in_order=False, prefetch_factor=1))
    assert [next(iterator) for _ in range(5)] == [1, 2, 3, 4, 5]
    (tmp_path / "released").touch()
    assert list(iterator) == [0]


def test_persistent_workers_survive_an_early_exit_and_end_with_the_loader():
    loader = make_loader(lambda index: (index, os.getpid()), persistent_workers=True)
    first_epoch = list(loader)
    older_iterator = iter(loader)
    next(older_iterator)
    assert list(loader) == first_epoch
    assert [index for index, _ in older_iterator] == [1, 2, 3, 4, 5]
    del loader, older_iterator
    assert not any(is_running(pid) for _, pid in first_epoch)


def test_only_an_unsharded_iterable_data_set_warns(recwarn):
    class Unsharded(IterableDataset):
        def __iter__(self):
            return iter(range(2))

    class Sharded(IterableDataset):
        def __iter__(self):
            return iter(range(get_worker_info().id, 5, 2))

    assert list(DataLoader(Sharded(), None, num_workers=2)) == [0, 1, 2, 3, 4]
    assert not recwarn
    with pytest.warns(UserWarning, match="duplicated"):
        assert list(DataLoader(Unsharded(), None, num_workers=2)) == [0, 0, 1, 1]


def test_an_open_archive_has_its_own_offset_in_each_worker(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for index in range(6):
            archive.writestr(str(index), str(index) * 20_000)
    with zipfile.ZipFile(tmp_path / "data.zip") as archive:
        offset = os.lseek(archive.fp.fileno(), 0, os.SEEK_CUR)
        assert list(make_loader(lambda index: archive.read(str(index)))) == [b"%d" % n * 20_000 for n in range(6)]
        assert os.lseek(archive.fp.fileno(), 0, os.SEEK_CUR) == offset


def test_an_exception_keeps_its_type_cause_and_traceback_and_iteration_continues():
    class SampleError(Exception):
        def __init__(self, index, reason):
            super().__init__(f"sample {index} is {reason}")
            self.index = index

    def load_sample(index):
        if index == 1:
            raise SampleError(index, "corrupt") from FileNotFoundError(2, "No such file", "a.png")
        return index

    iterator = iter(make_loader(load_sample, 4))
    assert next(iterator) == 0
    with pytest.raises(SampleError, match=r"(?s)^sample 1 is corrupt.*worker 1.*in load_sample") as caught:
        next(iterator)
    assert (caught.value.index, caught.value.__cause__.filename) == (1, "a.png")
    assert list(iterator) == [2, 3]


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (int, {"worker_init_fn": lambda _: 1 / 0}, ZeroDivisionError, "worker 0"),
        (lambda _: next(iter([])), {}, RuntimeError, "raised StopIteration"),
        (lambda _: (n for n in []), {}, TypeError, "pickle"),
        (lambda _: lamina.ones(1, requires_grad=True) * 2, {}, GradientError, "detach"),
        (lambda _: os._exit(3), {}, RuntimeError, "exit code 3"),
        (lambda index: os.kill(os.getpid(), 9) if index else time.sleep(600), {}, RuntimeError, "worker 1.*signal 9"),
        (lambda _: time.sleep(600), {"timeout": 0.05}, RuntimeError, "timed out after 0.05"),
    ],
)
def test_failures_are_reported_and_leave_no_process(monkeypatch, function, options, error, message):
    monkeypatch.setattr(worker_pool, "SHUTDOWN_TIMEOUT_SECONDS", 0.2)
    children = set(multiprocessing.active_children())
    with pytest.raises(error, match=message):
        list(make_loader(function, **options))
    assert set(multiprocessing.active_children()) <= children


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": -1},
        {"prefetch_factor": 0},
        {"multiprocessing_context": "thread"},
        {"num_workers": 0, "timeout": 1},
        {"num_workers": -1},
    ],
)
def test_invalid_worker_options_are_rejected(options):
    with pytest.raises(SettingsError):
        make_loader(int, **options)


def test_a_loader_runs_inside_a_daemon_process():
    assert list(make_loader(lambda index: sum(make_loader(int, index)), 4, num_workers=1)) == [0, 0, 1, 3]


@pytest.mark.parametrize("context", ["spawn", multiprocessing.get_context("forkserver")])
def test_an_explicit_start_method(context):
    loader = DataLoader(TensorDataset(lamina.arange(3)), 2, num_workers=1, multiprocessing_context=context)
    assert [batch.tolist() for (batch,) in loader] == [[0, 1], [2]]


def test_data_on_a_device_is_loaded_by_spawned_workers():
    pytest.importorskip("jax")
    dataset = TensorDataset(lamina.arange(3.0).to("xla"))
    batches = [(batch.device.type, batch.tolist()) for (batch,) in DataLoader(dataset, 2, num_workers=1)]
    assert batches == [("xla", [0, 1]), ("xla", [2])]
    with pytest.raises(RuntimeError, match="forked DataLoader worker cannot use"):
        list(DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork"))


UNGUARDED_SCRIPT = """
import collections, multiprocessing, sys
from lamina.utils.data import DataLoader, worker_pool
worker_pool.DEFAULT_START_METHOD = sys.argv[1]
print("started")
Pair, offset = collections.namedtuple("Pair", "index value"), 10
counter = multiprocessing.get_context("spawn").Value("i")
class Pairs:
    def __len__(self): return 2
    def __getitem__(self, index):
        counter.value += 1
        return Pair(index, index + offset)
samples = list(DataLoader(Pairs(), num_workers=1, collate_fn=lambda batch: batch[0]))
print(samples, type(samples[0]) is Pair, counter.value)
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_script_needs_no_main_guard(tmp_path, start_method):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, "-W", "error", tmp_path / "script.py", start_method]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == (
        "started\n[Pair(index=0, value=10), Pair(index=1, value=11)] True 2\n",
        "",
    )


BLOCKED_SCRIPT = """
import os, time
from lamina.utils.data import DataLoader
def block(batch):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)
list(DataLoader(range(4), num_workers=2, collate_fn=block))
"""


@pytest.mark.parametrize(("send", "signal_number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)])
def test_blocked_workers_end_with_the_main_process(send, signal_number):
    command = [sys.executable, "-c", BLOCKED_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, process_group=0) as process:
        pids = [int(process.stdout.readline()) for _ in range(2)]
        send(process.pid, signal_number)
        _, errors = process.communicate(timeout=60)
    wait_until(lambda: not any(map(is_running, pids)))
    assert errors.count(b"KeyboardInterrupt") == (signal_number == signal.SIGINT)
