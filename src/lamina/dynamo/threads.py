"""Keeps lamina's thread pool and PyTorch's OpenMP pool from competing for cores."""

import ctypes
import functools
from typing import Any

import torch

from lamina.cpu_count import count_usable_cores, get_num_threads, set_default_num_threads

_OMP_PAUSE_SOFT = 1
_MIN_PAUSE_CYCLES = 4e6  # per thread: a shorter plan loses less to spinning than the restart of the pool costs


@functools.lru_cache(1)
def _apply_thread_count(torch_thread_count: int) -> None:
    set_default_num_threads(min(torch_thread_count, count_usable_cores()))


def match_thread_count() -> int:
    """Makes PyTorch's thread count lamina's default. Returns the count that lamina will use."""
    _apply_thread_count(torch.get_num_threads())
    return get_num_threads()


@functools.cache
def _find_pause_function() -> Any:
    """The lookup covers the libraries that PyTorch links to. Runtimes older than OpenMP 5.0 lack the function."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def pause_openmp_threads(plan_cycles: float) -> None:
    """Stops the workers that spin for milliseconds after each parallel op of PyTorch. Its next one restarts them."""
    thread_count = get_num_threads()
    if thread_count > 1 and plan_cycles > _MIN_PAUSE_CYCLES * thread_count and (pause := _find_pause_function()):
        pause(_OMP_PAUSE_SOFT)
