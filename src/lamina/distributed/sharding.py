"""Gives each rank its rows of a batch."""

import math
import random
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from lamina.core import Tensor, get_rng_state, set_rng_state
from lamina.distributed.launcher import get_process_group
from lamina.distributed.process_group import ProcessGroup
from lamina.errors import SettingsError, ShapeError
from lamina.graph import context

_current_batch = threading.local()


class shard[T]:
    """This rank's rows of each batch: of its tensors, arrays and lists of names, however they are nested.

    Every rank must go through the same batches, or it raises. Shuffling by the global generator of lamina, NumPy or
    `random` does, since all take rank 0's states.
    Random numbers with a row for each sample, such as dropout's, are those that one process would draw.
    """

    def __init__(self, batches: Iterable[T]) -> None:
        if hasattr(getattr(batches, "sampler", None), "num_replicas"):
            raise SettingsError("This loader's DistributedSampler divides the data already. Leave out it or shard.")
        self.batches = batches

    def __len__(self) -> int:
        return len(cast(Sized, self.batches))

    def __iter__(self) -> Iterator[T]:
        process_group = get_process_group()
        if process_group.size == 1:
            yield from self.batches
            return
        _broadcast_random_states(process_group)
        for batch in self.batches:
            columns = get_columns(batch)
            lengths = {len(column) for column in columns}
            if len(lengths) != 1:
                raise ShapeError(
                    f"shard needs batches of tensors or arrays of one length, but found the lengths {sorted(lengths)}. "
                    "For other batches, use DistributedSampler."
                )
            _validate_same_batch(process_group, columns)
            batch_size = lengths.pop()
            rows = process_group.get_local_rows(batch_size)
            outer_size, _current_batch.size = get_global_batch_size(), batch_size
            try:
                with local_rows_scope(rows):
                    yield select_rows(batch, rows)
            finally:
                _current_batch.size = outer_size
        _validate_same_batch(process_group, [])


def _broadcast_random_states(process_group: ProcessGroup) -> None:
    states = process_group.run_on_rank_zero(
        lambda: (np.array(get_rng_state()), np.random.get_state(), random.getstate())
    )
    set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


def _validate_same_batch(process_group: ProcessGroup, columns: list[Any]) -> None:
    """Raises unless one column is equal on all ranks. No columns stand for the end of the data.

    The others may differ by augmentation, rounding or paths. The smallest go first, so the labels usually decide.
    """
    sorted_columns = sorted(columns, key=lambda column: math.prod(getattr(column, "shape", (len(column),))))
    lengths = [len(column) for column in columns]
    for column in sorted_columns or [[]]:
        all_lengths, checksums = zip(*process_group.all_gather((lengths, _compute_checksum(column))), strict=True)
        if all_lengths.count(lengths) != process_group.size:
            break
        if len(set(checksums)) == 1:
            return
    raise SettingsError(
        "shard got different batches on different ranks, so samples would be repeated or lost. Give every rank the "
        "same data and seed the generator that shuffles it identically, or use DistributedSampler."
    )


def _compute_checksum(column: Any) -> int:
    array = column._read_array() if isinstance(column, Tensor) else np.asarray(column)
    return 0 if array.dtype.hasobject else zlib.crc32(array.tobytes())


def get_global_batch_size() -> int | None:
    """The number of rows, over all ranks, of the batch that `shard` is yielding. None outside its loop."""
    return getattr(_current_batch, "size", None)


@contextmanager
def local_rows_scope(rows: range) -> Iterator[None]:
    """Inside, a random draw with as many rows as these is that part of a draw for the whole batch."""
    outside, context.shard = context.shard, (rows.start, len(rows))
    try:
        yield
    finally:
        context.shard = outside


def select_rows[T](batch: T, rows: range) -> T:
    return map_columns(lambda column: column[rows.start : rows.stop], batch)


def get_columns(batch: Any) -> list[Any]:
    columns: list[Any] = []
    map_columns(columns.append, batch)
    return columns


def map_columns[T](function: Callable[[Any], Any], batch: T) -> T:
    """Applies the function to everything in the batch that has a row for each sample."""
    result: Any = batch
    if isinstance(batch, Tensor | np.ndarray):
        result = function(batch) if batch.ndim else batch
    elif isinstance(batch, Mapping):
        result = {key: map_columns(function, value) for key, value in batch.items()}
    elif isinstance(batch, list | tuple) and batch and all(isinstance(item, str | bytes) for item in batch):
        result = function(batch)
    elif isinstance(batch, list | tuple):
        result = getattr(batch, "_make", type(batch))([map_columns(function, item) for item in batch])
    return result  # type: ignore[no-any-return]
