"""Starts, monitors and stops DataLoader worker processes, and iterates over their batches."""

import io
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import time
import types
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

from lamina.concurrency import ForkSafeLock, defer_sigint
from lamina.core.scheduler import synchronize
from lamina.distributed.launcher import make_worker_group
from lamina.utils.data.batch_transfer import WorkerError, create_slots, deserialize_result
from lamina.utils.data.fetcher import Fetcher
from lamina.utils.data.worker import SHUTDOWN_TIMEOUT_SECONDS, Status, WorkerConfig, run_worker

# Forked workers need no pickling and start in milliseconds. macOS's system libraries are not safe after `fork`.
DEFAULT_START_METHOD = "spawn" if sys.platform in ("darwin", "win32") else "fork"
_POLL_INTERVAL_SECONDS = 1.0
_END = object()


class Worker:
    """The main process's handle on one worker process."""

    def __init__(self, context: Any, config: Any, worker_id: int, slot_count: int) -> None:
        is_forked = context.get_start_method() == "fork"
        self.id, self.pending_count = worker_id, 0
        self.slots = create_slots(slot_count) if is_forked else []
        task_reader, self.task_writer = context.Pipe(duplex=False)
        self.result_reader, result_writer = context.Pipe(duplex=False)
        _parent_connections.update([self.task_writer, self.result_reader])
        arguments = config, worker_id, task_reader, result_writer, self.slots, is_forked
        self.process = context.Process(target=run_worker, args=arguments, name=f"DataLoader-{worker_id}", daemon=True)
        with task_reader, result_writer:
            self.process.start()

    def submit_task(self, task: Any) -> None:
        """Queues a task. If the worker has died, the wait for its result reports that."""
        with suppress(BrokenPipeError):
            self.task_writer.send_bytes(pickle.dumps(task))
        self.pending_count += 1

    def receive_result(self) -> tuple[Status, Any]:
        """Reads the reply to the oldest pending task."""
        try:
            message = self.result_reader.recv()
        except EOFError, OSError:
            raise self.make_exit_error() from None
        self.pending_count -= 1
        result: tuple[Status, Any] = deserialize_result(message, self.slots)
        return result

    def make_exit_error(self) -> WorkerError:
        """Describes how the process ended."""
        self.process.join(SHUTDOWN_TIMEOUT_SECONDS)
        code = self.process.exitcode
        cause = f"killed by signal {-code} ({signal.strsignal(-code)})" if code and code < 0 else f"exit code {code}"
        remedy = "Set num_workers=0 to debug the data set in the main process."
        if code == -9:
            remedy = "The usual cause is a lack of memory: reduce num_workers, prefetch_factor or batch_size."
        pid = self.process.pid
        return WorkerError(f"DataLoader worker {self.id} (pid {pid}) exited unexpectedly: {cause}. {remedy}")


class WorkerPool:
    """Worker processes that end on `close`, on garbage collection of the pool, or with the main process."""

    def __init__(self, config: WorkerConfig, prefetch_factor: int, context: Any, start_method: str) -> None:
        """`context` is the user's `multiprocessing_context`. If it is None, `start_method` applies."""
        self.workers: list[Worker] = []
        self.prefetch_factor = prefetch_factor
        self.epoch = 0  # counts the passes, so that an iterator can tell that a newer one has taken the pool
        self._pid = os.getpid()
        self.close = weakref.finalize(self, _stop_workers, self.workers, self._pid)
        synchronize()  # or each worker would repeat the pending computation
        pickles_by_value = context is None and start_method == "spawn"
        context = context or multiprocessing.get_context(start_method)
        try:
            for worker_id in range(config.num_workers):
                with _process_start_scope(hide_main_module=pickles_by_value):
                    payload = _PickledByValue(config) if pickles_by_value else config
                    self.workers.append(Worker(context, payload, worker_id, prefetch_factor))
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        """False after `close`, and in a forked copy of the process that started the workers."""
        return self.close.alive and self._pid == os.getpid()

    def wait_for_result(self, candidates: Sequence[Worker], timeout: float) -> Worker:
        """Returns the first of `candidates` that has a result. A `timeout` of 0 means no limit."""
        deadline = time.monotonic() + (timeout or float("inf"))
        connections = {worker.result_reader: worker for worker in candidates}
        sentinels = [worker.process.sentinel for worker in self.workers]
        while (remaining := deadline - time.monotonic()) > 0:
            # A worker's own children can keep its pipes open after its death, hence the polling.
            ready = wait([*connections, *sentinels], min(remaining, _POLL_INTERVAL_SECONDS))
            for connection, worker in connections.items():
                if connection in ready:
                    return worker
            for worker in self.workers:
                if not worker.process.is_alive():
                    raise worker.make_exit_error()
        raise WorkerError(f"DataLoader timed out after {timeout} seconds. Increase timeout, or set it to 0 for none.")

    def start_epoch(self, timeout: float) -> int:
        """Discards the results that an abandoned iterator left, and returns the number of the new pass."""
        self.epoch += 1
        for worker in self.workers:
            while worker.pending_count:
                self.wait_for_result([worker], timeout).receive_result()
        return self.epoch


def _stop_workers(workers: list[Worker], owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        return
    with defer_sigint():
        for worker in workers:
            worker.task_writer.close()
            worker.result_reader.close()
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        for worker in workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()
            worker.process.join()
            for slot in worker.slots:
                slot.close()
        workers.clear()


@contextmanager
def _process_start_scope(hide_main_module: bool) -> Iterator[None]:
    """Lifts the restrictions of `multiprocessing` that these workers do not need."""
    with defer_sigint(), _start_lock.lock, warnings.catch_warnings(), ExitStack() as restore:
        # lamina renews its locks and threads after `fork`, and forked workers never call JAX.
        warnings.filterwarnings("ignore", r".*fork\(\)")
        # A daemon may have no children, which could be orphaned. These exit with their parent.
        process = multiprocessing.current_process()
        if process.daemon:
            process.daemon = False
            restore.callback(setattr, process, "daemon", True)
        if hide_main_module:  # a spawned process would run the script again, which needs a `__main__` guard
            restore.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = types.ModuleType("__main__")
        yield


class _PickledByValue:
    """Pickles lambdas and the definitions in `__main__` by value, and unpickles to `value`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        # multiprocessing's reducers transfer shared values and pipes, but only while a process starts.
        reducers = {**cloudpickle.Pickler.dispatch_table, **ForkingPickler(io.BytesIO()).dispatch_table}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            dispatch_table = reducers

        try:
            Pickler(payload := io.BytesIO()).dump(self._value)
        except (TypeError, pickle.PicklingError) as error:
            raise WorkerError(
                f"The data set, collate_fn or worker_init_fn cannot be sent to a worker: {error}. "
                "Open files and connections in worker_init_fn or on first use, or set num_workers=0."
            ) from error
        return pickle.loads, (payload.getvalue(),)


def _close_parent_connections() -> None:
    """A worker sees end of file only if no forked process holds a copy of the parent's end of its pipe."""
    for connection in list(_parent_connections):
        connection.close()


_start_lock = ForkSafeLock(blocks_fork=False)
_parent_connections: weakref.WeakSet[Any] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_parent_connections)


class _Loader(Protocol):
    """The members of `DataLoader` that its iterator uses."""

    num_workers: int
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    persistent_workers: bool
    in_order: bool
    timeout: float
    _persistent_pool: WorkerPool | None
    _needs_device: bool

    def __len__(self) -> int: ...
    def _get_index_sampler(self) -> Iterable[Any]: ...
    def _get_prefetch_factor(self) -> int: ...
    def _sample_base_seed(self) -> int: ...


@dataclass(eq=False)
class _Task:
    worker: Worker
    indices: Any


class WorkerIterator(Iterator[Any]):
    """Keeps `prefetch_factor` tasks pending on each worker.

    A worker gets its next task when one of its results is consumed, and replies in order. So with `in_order`, batch `i`
    comes from worker `i % num_workers` and needs no reordering buffer.
    """

    def __init__(self, loader: _Loader, fetcher: Fetcher, base_seed: int) -> None:
        self._loader = loader
        self._config = WorkerConfig(fetcher, loader.worker_init_fn, loader.num_workers, base_seed, make_worker_group())
        self._indices = itertools.repeat(None) if fetcher.is_iterable else iter(loader._get_index_sampler())
        self._pending: deque[_Task] = deque()
        self._has_yielded = False
        self._acquire_pool()

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        while self._pending:
            if not self._pool.is_open or self._pool.epoch != self._epoch:
                self._restart_workers()
            task, status, value = self._receive_result()
            if status is Status.NEEDS_DEVICE:
                self._switch_to_spawn()
                continue
            self._pending.remove(task)
            if status is Status.EXHAUSTED:
                self._retire_worker(task.worker, is_sharded=value)
                continue
            self._has_yielded = True
            self._submit_task(task.worker)
            if status is Status.BATCH:
                return value
            try:
                raise _make_exception(*value)
            finally:
                del value  # a cycle through the traceback would keep the workers alive until a garbage collection
        if self._pool is not self._loader._persistent_pool:
            self._pool.close()
        raise StopIteration

    def _acquire_pool(self) -> None:
        """Takes the loader's persistent workers or starts new ones, and submits the first tasks."""
        loader, pool = self._loader, self._loader._persistent_pool
        if pool is None or not pool.is_open or self._pending:
            context = loader.multiprocessing_context
            context = multiprocessing.get_context(context) if isinstance(context, str) else context
            start_method = "spawn" if loader._needs_device else DEFAULT_START_METHOD
            pool = WorkerPool(self._config, loader._get_prefetch_factor(), context, start_method)
            if loader.persistent_workers and not (loader._persistent_pool and loader._persistent_pool.is_open):
                loader._persistent_pool = pool
        try:
            self._pool, self._epoch = pool, pool.start_epoch(loader.timeout)
            self._indices = itertools.chain([task.indices for task in self._pending], self._indices)
            self._pending.clear()
            for worker in pool.workers * pool.prefetch_factor:
                self._submit_task(worker)
        except BaseException:
            pool.close()
            raise

    def _restart_workers(self) -> None:
        """Continues on new workers after an interruption, or after a newer iterator took the persistent ones."""
        if self._config.fetcher.is_iterable and self._has_yielded:
            raise WorkerError(
                "This iterator lost its workers to an interruption or, with persistent_workers=True, to a newer "
                "iterator, and an IterableDataset cannot resume. Call iter(loader) again."
            )
        if self._has_yielded:  # the same seeds would repeat the augmentations of the first batches
            self._config = self._config._replace(base_seed=self._loader._sample_base_seed())
        self._acquire_pool()

    def _switch_to_spawn(self) -> None:
        self._pool.close()
        if self._loader.multiprocessing_context is not None:
            raise WorkerError(
                "A forked DataLoader worker cannot use a GPU or XLA device. Move batches to the device in the "
                'training loop, or set multiprocessing_context to None or "spawn".'
            )
        self._loader._needs_device = True

    def _submit_task(self, worker: Worker) -> None:
        if (indices := next(self._indices, _END)) is not _END:
            worker.submit_task((self._epoch, indices))
            self._pending.append(_Task(worker, indices))

    def _receive_result(self) -> tuple[_Task, Status, Any]:
        candidates = [self._pending[0]] if self._loader.in_order else self._pending
        try:
            worker = self._pool.wait_for_result([task.worker for task in candidates], self._loader.timeout)
            return next(task for task in candidates if task.worker is worker), *worker.receive_result()
        except BaseException:  # a message may be half read
            self._pool.close()
            raise

    def _retire_worker(self, worker: Worker, is_sharded: bool) -> None:
        """Drops the remaining tasks of a worker whose copy of an iterable data set has ended."""
        self._pending = deque(task for task in self._pending if task.worker is not worker)
        if not is_sharded and worker.id == 1:
            warnings.warn(
                f"Each of the {self._config.num_workers} DataLoader workers iterated over its own copy of "
                f"{type(self._config.fetcher.dataset).__name__}, which never called get_worker_info(). Unless it is "
                "sharded in another way, its samples were duplicated. Shard it by worker, or set num_workers=1.",
                stacklevel=3,
            )


def _make_exception(error: BaseException, worker_traceback: str) -> BaseException:
    if isinstance(error, StopIteration):  # it would end the epoch silently
        error = WorkerError("The data set or collate_fn raised StopIteration while loading a batch.")
    error.add_note(worker_traceback)
    return error
