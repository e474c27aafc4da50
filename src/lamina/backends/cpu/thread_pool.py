"""The worker threads, and the call that runs a range of steps on them."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from typing import Any

import numpy as np

from lamina.backends.cpu.compiler.registry import NativeFunction
from lamina.backends.cpu.kernel_cache import get_function_address
from lamina.backends.cpu.kernels import executor
from lamina.backends.cpu.kernels.elementwise import RESERVED_FLOATS
from lamina.backends.storage import Block
from lamina.concurrency import ForkSafeLock
from lamina.cpu_count import get_num_threads

_HUGE_PAGE_BYTES = 1 << 21


@functools.cache
def _get_entry_point(function: NativeFunction[...]) -> Any:
    """ctypes releases the GIL during the call."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(function.parameters))(get_function_address(function))


def _to_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Scratch:
    """The scratch memory of one thread."""

    def __init__(self, float_count: int) -> None:
        # NumPy asks for huge pages from 4 MiB up. On them, scratch needs one TLB entry and fills the cache evenly.
        self.block = Block(4 * (RESERVED_FLOATS + float_count) + 2 * _HUGE_PAGE_BYTES)
        self.address = self.block.address + -self.block.address % _HUGE_PAGE_BYTES + 4 * RESERVED_FLOATS
        self.float_count = float_count


def get_thread_scratch(min_floats: int) -> Scratch:
    """Returns the calling thread's scratch, which only grows."""
    scratch: Scratch | None = getattr(_thread_state, "scratch", None)
    if scratch is None or scratch.float_count < min_floats:
        scratch = _thread_state.scratch = Scratch(min_floats)
    return scratch


class _ThreadPool:
    """Workers that wait for tasks in native code. They sleep on Python's locks, which every platform has."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._scratch: list[Scratch] = []
        self._scratch_floats = -1
        self._block = Block(8 * (executor.WORKER_SLOTS + executor.WORKER_WORDS * thread_count))
        self.address = self._block.address
        control = self._block.memory[self._block.start :][: self._block.nbytes].view(np.int64)
        control[:] = 0
        self._worker_slots = control[executor.WORKER_SLOTS :].reshape(thread_count, executor.WORKER_WORDS)
        if sys.platform == "win32":
            control[executor.YIELD] = _to_address(ctypes.windll.kernel32.SwitchToThread)
        else:
            control[executor.YIELD] = _to_address(ctypes.CDLL(None).sched_yield)
        control[executor.ACQUIRE] = _to_address(ctypes.pythonapi.PyThread_acquire_lock)
        control[executor.RELEASE] = _to_address(ctypes.pythonapi.PyThread_release_lock)
        control[executor.THREAD_COUNT] = thread_count
        allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        for worker in range(1, thread_count):
            self._worker_slots[worker, executor.LOCK] = allocate_lock()
            with contextlib.suppress(RuntimeError):  # thread limit or shutdown: other workers steal its tasks
                threading.Thread(target=self._run_worker, args=(worker,), name=f"lamina-{worker}", daemon=True).start()

    def _run_worker(self, worker: int) -> None:
        _get_entry_point(executor.run_worker)(self.address, worker)

    def reserve_scratch(self, float_count: int) -> None:
        if float_count > self._scratch_floats:
            self._scratch_floats = -1  # stays invalid if an exception interrupts the update
            self._scratch = [Scratch(float_count) for _ in range(1, self.thread_count)]
            self._worker_slots[1:, executor.SCRATCH] = [scratch.address for scratch in self._scratch]
            self._scratch_floats = float_count


_thread_state = threading.local()
_pool: _ThreadPool | None = None
_pool_lock = ForkSafeLock(blocks_fork=False)


def run_steps(commands_address: int, stop: int, scratch_floats: int, is_parallel: bool) -> None:
    """Runs a command buffer from its next step to `stop`, on this thread alone if another caller holds the pool."""
    global _pool
    scratch = get_thread_scratch(scratch_floats)  # held here, since shutdown clears the locals of daemon threads
    thread_count, lock = get_num_threads() if is_parallel else 1, _pool_lock.lock
    try:
        if thread_count == 1 or not lock.acquire(blocking=False):
            _get_entry_point(executor.run_steps)(commands_address, stop, scratch.address, 0)
            return
        if _pool is None or _pool.thread_count != thread_count:
            _get_entry_point(executor.run_worker)  # linked here, so that a failure reaches the caller
            old_pool, _pool = _pool, _ThreadPool(thread_count)
            if old_pool:
                _get_entry_point(executor.stop_workers)(old_pool.address)
        _pool.reserve_scratch(scratch_floats)
        _get_entry_point(executor.run_steps)(commands_address, stop, scratch.address, _pool.address)
    finally:
        # The lock itself is queried, since Ctrl-C can arrive between acquiring it and setting a flag.
        if lock._is_owned():  # type: ignore[attr-defined]
            lock.release()


def _reset_pool() -> None:
    global _pool
    _pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)
