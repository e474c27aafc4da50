"""A process group of several ranks, over mpi4py. Importing this module initializes MPI.

Every collective starts with a status all-reduce of fixed length. A rank that has failed or is exiting joins that
all-reduce with a flag set, so the others learn of it whichever collective they were about to run.
"""

import atexit
import math
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import NoReturn

import numpy as np
from mpi4py import MPI

from lamina.backends.cpu.kernel_cache import compile_kernels
from lamina.concurrency import defer_sigint
from lamina.cpu_count import count_usable_cores, set_default_num_threads
from lamina.distributed.process_group import ProcessGroup
from lamina.errors import LaminaError, SettingsError
from lamina.formatting import escape_control_characters
from lamina.graph import Array
from lamina.mpi_binding import inspect_binding, widen_affinity

_FAILED, _EXITING, _FIRST_SCALAR, _STATUS_LENGTH = 0, 1, 2, 8
# A failed rank waits this many seconds for the others, and then has the launcher end them.
TIMEOUT_SECONDS = 10.0
# A waiting rank first yields its core, then sleeps for a fraction of the elapsed time between polls.
_SPIN_SECONDS, _POLL_FRACTION, _MAX_POLL_INTERVAL = 0.002, 0.02, 0.005
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


class MpiProcessGroup(ProcessGroup):
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD.Dup()  # so that a script's own messages never mix with ours
        self._host, self._process = MPI.Get_processor_name(), os.getpid()
        self._shared_failure: BaseException | None = None
        self._previous_hook, sys.excepthook = sys.excepthook, self._handle_uncaught_exception
        atexit.register(self._finalize_rank)
        self._divide_host_cores()

    def _divide_host_cores(self) -> None:
        self._release_default_binding()
        cores = _get_affinity()
        placements = self.all_gather((self._host, cores))
        hosts = [host for host, _ in placements]
        self.local_rank, self.host_count = hosts[: self.rank].count(self._host), len(set(hosts))
        competing_rank_count = sum(host == self._host and not cores.isdisjoint(theirs) for host, theirs in placements)
        set_default_num_threads(max(1, count_usable_cores() // competing_rank_count))
        if not self.local_rank:
            with suppress(OSError):  # with no writable cache, each rank compiles its own
                compile_kernels()
        self.all_reduce_scalars()

    def _release_default_binding(self) -> None:
        """Unbinds the ranks of a host where Open MPI's default binding leaves CPUs idle."""
        binding = inspect_binding()
        ranks = self.all_gather((self._host, _get_affinity(), binding and binding.is_requested))
        bound_cpus = {cpu for host, cpus, _ in ranks if host == self._host for cpu in cpus}
        requests = {is_requested for _, _, is_requested in ranks}  # only the launcher's host sees its options
        if binding is None or True in requests or not bound_cpus < binding.available_cpus:
            return
        if _get_affinity() != binding.initial_cpus:  # the program has set its own
            return
        if False in requests:
            widen_affinity(binding.available_cpus)
        elif not self.rank:
            warnings.warn(
                f"Open MPI bound the ranks on {self._host} to {len(bound_cpus)} of {len(binding.available_cpus)} CPUs. "
                "To use all of them, run mpiexec with --bind-to none.",
                stacklevel=1,
            )

    def all_reduce_scalars(self, *scalars: float) -> list[float]:
        with defer_sigint():
            sums = self._sync_status(*scalars)
            if sums[_FAILED]:
                raise self._exchange_failures(None, sums)
        if sums[_EXITING]:
            raise LaminaError(
                "Another rank has ended while this one still needs it. Every rank must take the same number of "
                "steps: split the data with lamina.distributed.shard or DistributedSampler."
            )
        return sums[_FIRST_SCALAR:][: len(scalars)]

    def all_reduce_array(self, values: Array, op: str = "SUM") -> None:
        with self._collective_scope(values):
            _wait_for_request(self._world.Iallreduce(MPI.IN_PLACE, values, getattr(MPI, op)))

    def broadcast_array(self, values: Array, source: int = 0) -> None:
        with self._collective_scope(values):
            _wait_for_request(self._world.Ibcast(values.reshape(-1).view(np.uint8), source))

    def all_gather[T](self, value: T) -> list[T]:
        with defer_sigint():
            self.all_reduce_scalars()
            return self._world.allgather(value)

    @contextmanager
    def _collective_scope(self, values: Array) -> Iterator[None]:
        with defer_sigint():
            size_hash = values.nbytes % 1_000_003  # small enough for exact sums of squares
            total, squares = self.all_reduce_scalars(size_hash, size_hash**2)
            if total**2 != self.size * squares:
                raise LaminaError(
                    "The ranks entered one collective with tensors of different sizes. Every rank must build the same "
                    "model, take the same number of steps, and make the same calls of lamina.distributed."
                )
            yield

    def _sync_status(self, *scalars: float, flag: int | None = None, timeout: float = math.inf) -> list[float]:
        """Sums `scalars` and `flag` over the ranks. After TimeoutError the process group is unusable."""
        message = np.zeros(_STATUS_LENGTH)
        message[_FIRST_SCALAR : _FIRST_SCALAR + len(scalars)] = scalars
        if flag is not None:
            message[flag] = 1
        request, start = self._world.Iallreduce(MPI.IN_PLACE, message), time.perf_counter()
        while not request.Test():
            waited = time.perf_counter() - start
            if waited > timeout:
                raise TimeoutError
            if waited < _SPIN_SECONDS:
                _yield_core()
            else:
                time.sleep(min(waited * _POLL_FRACTION, _MAX_POLL_INTERVAL))
        sums: list[float] = message.tolist()
        return sums

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        try:
            yield
            self.all_reduce_scalars()
        except (Exception, KeyboardInterrupt) as error:
            if error is not self._shared_failure:
                with defer_sigint():
                    # On Ctrl-C, rank 0 saves first.
                    timeout = TIMEOUT_SECONDS if isinstance(error, Exception) else math.inf
                    try:
                        sums = self._sync_status(flag=_FAILED, timeout=timeout)
                    except TimeoutError:
                        for line in str(self._make_remote_error(error)).splitlines():
                            print(escape_control_characters(line), file=sys.stderr)
                        self._abort_all_ranks()
                    self._exchange_failures(error, sums)
            raise

    def is_reported_by_rank_zero(self, error: BaseException) -> bool:
        return self.rank > 0 and error is self._shared_failure

    def _exchange_failures(self, local_error: BaseException | None, sums: list[float]) -> BaseException:
        """Follows a status with `_FAILED` set. Returns `local_error`, else the error of the lowest failed rank."""
        failures = self._world.allgather(local_error and self._make_remote_error(local_error))
        failure = local_error or next(filter(None, failures))
        self._shared_failure = None if sums[_EXITING] else failure  # a rank that is exiting reports nothing
        return failure

    def _make_remote_error(self, error: BaseException) -> BaseException:
        if isinstance(error, KeyboardInterrupt):
            return KeyboardInterrupt()
        expected = isinstance(error, LaminaError | OSError | MemoryError)
        cause = str(error) if expected else "".join(traceback.format_exception(error)).strip()
        kind = SettingsError if isinstance(error, SettingsError) else LaminaError
        return kind(f"Rank {self.rank} on {self._host} failed: {cause or type(error).__name__}")

    def _handle_uncaught_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if not self.is_reported_by_rank_zero(error):
            self._previous_hook(kind, error, trace)
        if error is not self._shared_failure and os.getpid() == self._process:
            self._abort_all_ranks()

    def _abort_all_ranks(self) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.1)  # the launcher drops output that it has not passed on yet
        MPI.COMM_WORLD.Abort(1)

    def _finalize_rank(self) -> None:
        """Reports the exit, since MPI_Finalize would deadlock with ranks that are waiting for this one."""
        if os.getpid() != self._process or MPI.Is_finalized():
            return
        with defer_sigint():
            while (sums := self._sync_status(flag=_EXITING))[_EXITING] < self.size:
                if sums[_FAILED]:
                    self._exchange_failures(None, sums)


def wait_for_ranks() -> None:
    """Returns once every rank has initialized MPI, which MPI_Init itself need not wait for."""
    _wait_for_request(MPI.COMM_WORLD.Ibarrier())


def _get_affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}


def _wait_for_request(request: MPI.Request) -> None:
    """Polls without sleeping: all ranks have arrived, and MPI transfers data only while they poll."""
    while not request.Test():
        _yield_core()
