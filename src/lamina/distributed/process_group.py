"""The collectives of a process group. Every rank must make the same calls in the same order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, cast

from lamina.errors import UnsupportedError
from lamina.graph import Array


class ProcessGroup:
    """A group of one rank, whose collectives do nothing. `MpiProcessGroup` is one of several."""

    rank, size = 0, 1
    local_rank, host_count = 0, 1

    def all_reduce_scalars(self, *scalars: float) -> list[float]:
        """Waits for all ranks, and returns the sums of `scalars`. Raises if another rank has failed."""
        return list(scalars)

    def all_reduce_array(self, values: Array, op: str = "SUM") -> None:
        """Combines a contiguous array with those of the other ranks, in place."""

    def broadcast_array(self, values: Array, source: int = 0) -> None:
        """Fills a contiguous array with that of the source rank."""

    def all_gather[T](self, value: T) -> list[T]:
        """Each rank's value, by rank."""
        return [value]

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all."""
        yield

    def is_reported_by_rank_zero(self, error: BaseException) -> bool:
        """Whether rank 0 has this failure too, so that this rank need not report it."""
        return False

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0, and returns its result on every rank."""
        return cast(T, self.all_gather(None if self.rank else function())[0])

    def get_local_rows(self, count: int, min_row_count: int = 2) -> range:
        """This rank's rows of a batch. Some ranks get none rather than too few for BatchNorm."""
        active_rank_count = max(1, min(self.size, count // min_row_count))
        rows, remainder = divmod(count, active_rank_count)
        first, stop = (min(rank * rows + min(rank, remainder), count) for rank in (self.rank, self.rank + 1))
        return range(first, stop)


class WorkerProcessGroup(ProcessGroup):
    """The group as a DataLoader worker sees it: the rank of its parent process, and no collectives."""

    def __init__(self, rank: int, size: int, local_rank: int) -> None:
        self.rank, self.size, self.local_rank = rank, size, local_rank

    def _reject_collective(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(
            "A DataLoader worker cannot communicate with other ranks. Call the collective in the training loop, "
            "or set num_workers=0."
        )

    all_reduce_scalars = all_reduce_array = broadcast_array = all_gather = _reject_collective
