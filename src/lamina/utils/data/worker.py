"""The code that runs in a DataLoader worker process."""

import enum
import gc
import os
import pickle
import queue
import random
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from lamina.backends import xla
from lamina.core import manual_seed
from lamina.cpu_count import set_num_threads
from lamina.distributed.launcher import set_worker_group
from lamina.distributed.process_group import WorkerProcessGroup
from lamina.graph import context
from lamina.utils.data.batch_transfer import ResultSender, SharedSlot, describe_exception, make_exception_picklable
from lamina.utils.data.dataset import WorkerInfo, set_worker_info, was_worker_info_read
from lamina.utils.data.fetcher import Fetcher

SHUTDOWN_TIMEOUT_SECONDS = 2.0  # for a worker to finish its current batch


class WorkerConfig(NamedTuple):
    """The configuration common to all workers of a pool."""

    fetcher: Fetcher
    worker_init_fn: Callable[[int], None] | None
    num_workers: int
    base_seed: int
    process_group: WorkerProcessGroup | None


class Status(enum.Enum):
    """The kind of a worker's reply. Each task gets exactly one reply, in order."""

    BATCH = enum.auto()
    EXHAUSTED = enum.auto()
    ERROR = enum.auto()
    NEEDS_DEVICE = enum.auto()


def run_worker(
    config: WorkerConfig,
    worker_id: int,
    task_connection: Connection,
    result_connection: Connection,
    slots: list[SharedSlot],
    is_forked: bool,
) -> None:
    """Answers tasks until the main process closes `task_connection` or exits."""
    # Ctrl-C reaches the whole process group, and is the main process's to handle. Subprocesses would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if is_forked:
        _isolate_forked_process()
    if config.process_group:
        set_worker_group(config.process_group)
    set_worker_info(WorkerInfo(worker_id, config.num_workers, config.base_seed + worker_id, config.fetcher.dataset))
    _configure_libraries(config.base_seed, worker_id)

    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
    is_stopping = threading.Event()
    threading.Thread(target=_receive_tasks, args=(task_connection, tasks, is_stopping), daemon=True).start()
    sender, handler = ResultSender(result_connection, slots), _TaskHandler(config, worker_id)
    with suppress(BrokenPipeError):  # the main process has stopped reading
        while (task := tasks.get()) and not is_stopping.is_set():
            try:
                sender.send_result(handler.run_task(task))
            except DeviceAccessAfterFork:
                sender.send_result((Status.NEEDS_DEVICE, None))
            except Exception as error:
                details = make_exception_picklable(error), describe_exception(error, worker_id)
                sender.send_result((Status.ERROR, details))


def _configure_libraries(base_seed: int, worker_id: int) -> None:
    """Gives each library its own random stream and one thread, since the workers already run in parallel."""
    seed = base_seed + worker_id
    set_num_threads(1)
    manual_seed(seed)
    random.seed(seed)
    # NumPy and `random` use the same algorithm, so equal seeds could give them equal streams.
    np.random.seed(np.random.SeedSequence([base_seed, worker_id]).generate_state(4))
    if torch := sys.modules.get("torch"):  # the data set may use torchvision's transforms
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(seed)


def _receive_tasks(connection: Connection, tasks: queue.SimpleQueue[Any], is_stopping: threading.Event) -> None:
    """Keeps the pipe from filling. End of file means shutdown or a dead parent, and ends even a blocked worker."""
    with suppress(EOFError, OSError):
        while True:
            tasks.put(connection.recv_bytes())
    is_stopping.set()
    tasks.put(None)
    time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(1)


class _TaskHandler:
    def __init__(self, config: WorkerConfig, worker_id: int) -> None:
        self._config, self._worker_id = config, worker_id
        self._is_initialized = False
        self._init_error: BaseException | None = None
        self._epoch: int | None = None
        self._batches: Iterator[Any] = iter(())

    def run_task(self, task: bytes) -> tuple[Status, Any]:
        self._run_worker_init_fn()
        epoch, indices = pickle.loads(task)
        fetcher = self._config.fetcher
        if not fetcher.is_iterable:
            return Status.BATCH, fetcher.fetch_batch(indices)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, iter(())
            self._batches = fetcher.iterate_batches()
        try:
            return Status.BATCH, next(self._batches)
        except StopIteration:
            self._batches = iter(())  # some iterators restart after their end
            is_sharded = was_worker_info_read() or self._config.worker_init_fn is not None
            return Status.EXHAUSTED, is_sharded

    def _run_worker_init_fn(self) -> None:
        """Runs `worker_init_fn` once. If it failed, every task fails with its exception."""
        if not self._is_initialized and self._config.worker_init_fn is not None:
            self._is_initialized = True
            try:
                self._config.worker_init_fn(self._worker_id)
            except (Exception, DeviceAccessAfterFork) as error:
                self._init_error = error
        if self._init_error is not None:
            raise self._init_error


class DeviceAccessAfterFork(BaseException):
    """A forked worker used a device. It is not an `Exception`, so a data set's error handling does not swallow it."""


def _isolate_forked_process() -> None:
    """Detaches a forked worker from the state that it must not share with its parent."""
    gc.freeze()  # a collection would copy every inherited page, and finalize the parent's objects
    signal.set_wakeup_fd(-1)  # or the parent's event loop would receive this process's signals
    context.shard = None
    _reopen_read_only_files()
    if "jax" in sys.modules:
        _disable_devices()


def _reopen_read_only_files() -> None:
    """Inherited descriptors share one offset, so workers reading an open archive would get each other's bytes."""
    if sys.platform != "linux":
        return
    import fcntl

    for path in list(Path("/proc/self/fd").glob("*")):
        with suppress(OSError):  # the descriptor was that of the listing, or the file can no longer be opened
            descriptor = int(path.name)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                with path.open("rb", buffering=0) as file:
                    file.seek(offset)
                    os.dup2(file.fileno(), descriptor, os.get_inheritable(descriptor))


def _disable_devices() -> None:
    """XLA's threads and CUDA's context do not survive `fork`, so a call into either could hang."""

    def reject_device_access(*arguments: Any) -> NoReturn:
        raise DeviceAccessAfterFork

    entry_points: list[tuple[Any, str]] = [(xla, "open_device")]
    if xla.open_devices:
        from lamina.backends.xla.buffers import DeviceStorage
        from lamina.backends.xla.plan import XlaDevice

        entry_points += [(DeviceStorage, "get_buffer"), (XlaDevice, "store"), (XlaDevice, "prepare")]
    for owner, name in entry_points:
        assert hasattr(owner, name), name
        setattr(owner, name, reject_device_access)
