"""Deferred SIGINT handling, a lock that survives `fork`, and a bounded thread map."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lamina.cpu_count import get_num_threads


@contextmanager
def defer_sigint(*, only_once: bool = False) -> Iterator[None]:
    """Delivers a SIGINT received inside the block after it. With `only_once`, a second one is delivered at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[Any] = []

    def record_signal(*arguments: Any) -> None:
        if only_once and received:
            handler(*received.pop())
        else:
            received.append(arguments)

    signal.signal(signal.SIGINT, record_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    for arguments in received:
        handler(*arguments)


class ForkSafeLock:
    """A reentrant lock that is released in a forked child.

    With `blocks_fork`, `fork` waits for the lock, so the child never inherits a partial update of the guarded state.
    """

    def __init__(self, blocks_fork: bool = True) -> None:
        self._reset_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_lock)
            if blocks_fork:
                os.register_at_fork(before=lambda: self.lock.acquire(), after_in_parent=lambda: self.lock.release())

    def _reset_lock(self) -> None:
        # Callers use `with guard.lock`, since KeyboardInterrupt could abort an `__exit__` written in Python.
        self.lock = threading.RLock()


ProgressCallback = Callable[[int, int], object]
"""Called with the completed count and the total count."""

_BUFFER_SIZE = 512
_MAX_THREADS = 16  # More would only contend for the GIL.


def map_buffered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int, max_threads: int = _MAX_THREADS
) -> Iterator[Result]:
    """Maps `function` over `items` on a thread pool, in order, at most `buffer_size` results ahead of the consumer."""
    from concurrent.futures import ThreadPoolExecutor  # here, since it imports logging, which slows start-up

    pool = ThreadPoolExecutor(min(get_num_threads(), max_threads), "lamina-data")
    try:
        yield from pool.map(function, items, buffersize=buffer_size)
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_threads[T](
    function: Callable[[int], T], count: int, progress: ProgressCallback | None = None
) -> Iterator[T]:
    """Yields `function(0)` to `function(count - 1)` in order."""
    if count == 1:
        yield function(0)
        return
    for completed_count, result in enumerate(map_buffered(function, range(count), _BUFFER_SIZE), 1):
        yield result
        if progress:
            progress(completed_count, count)
