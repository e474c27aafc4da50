"""Map-style and iterable data sets, and the worker information that shards the latter."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from lamina.core import Generator, Tensor, tensor
from lamina.errors import SettingsError, ShapeError
from lamina.utils.numpy_interop import make_rng, needs_tensor_ops, view_as_numpy


class Dataset[T]:
    """Samples by index. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> T:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def __add__(self, other: Any) -> Dataset[T]:
        return ConcatDataset([self, other])

    def _fetch_collated_batch(self, indices: Sequence[Any]) -> Any:
        """The result of `default_collate` on these samples, computed as one batch. None if there is no fast path."""
        return None

    def _uses_getitem_of(self, cls: type[Dataset[Any]]) -> bool:
        """False in a subclass that overrides sample access, which the fast path must not bypass."""
        return type(self).__getitem__ is cls.__getitem__ and not hasattr(self, "__getitems__")


class IterableDataset[T](Dataset[T]):
    """A stream of samples. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")

    def __add__(self, other: Any) -> Dataset[T]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample `i` is row `i` of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if len({len(column) for column in tensors}) != 1:
            shapes = [tuple(column.shape) for column in tensors]
            raise ShapeError(f"TensorDataset needs tensors of one length, but got the shapes {shapes}.")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(column[index] for column in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])

    def _fetch_collated_batch(self, indices: Sequence[Any]) -> Any:
        if not self._uses_getitem_of(TensorDataset):
            return None
        rows = np.asarray(indices)
        return [x[tensor(rows)] if needs_tensor_ops(x) else tensor(view_as_numpy(x)[rows]) for x in self.tensors]


class Subset[T](Dataset[T]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Dataset[T], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> T:
        return self.dataset[self._map_indices(index) if isinstance(index, list) else self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)

    def _map_indices(self, indices: Sequence[Any]) -> list[Any]:
        if isinstance(self.indices, Tensor | np.ndarray):
            return list(view_as_numpy(self.indices)[np.asarray(indices)].tolist())
        return [self.indices[index] for index in indices]

    def _fetch_collated_batch(self, indices: Sequence[Any]) -> Any:
        if self._uses_getitem_of(Subset) and isinstance(self.dataset, Dataset):
            return self.dataset._fetch_collated_batch(self._map_indices(indices))
        return None


class ConcatDataset[T](Dataset[T]):
    """The concatenation of map-style data sets."""

    def __init__(self, datasets: Iterable[Dataset[T]]) -> None:
        self.datasets: list[Any] = list(datasets)
        if not self.datasets or any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise SettingsError("ConcatDataset needs at least one data set with indices. ChainDataset joins streams.")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: Any) -> T:
        index = range(len(self))[index]
        dataset_index = bisect.bisect_right(self.cumulative_sizes, index)
        offset = self.cumulative_sizes[dataset_index - 1] if dataset_index else 0
        sample: T = self.datasets[dataset_index][index - offset]
        return sample


class ChainDataset[T](IterableDataset[T]):
    """The concatenation of iterable data sets."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset[Any]]:
    """Disjoint random subsets of these `lengths`, which are fractions if they sum to 1."""
    total, sizes = len(dataset), list(lengths)
    if math.isclose(sum(sizes), 1):
        sizes = [math.floor(total * fraction) for fraction in sizes]
        for extra in range(total - int(sum(sizes))):
            sizes[extra % len(sizes)] += 1
    if sum(sizes) != total or any(size < 0 or size != int(size) for size in sizes):
        raise SettingsError(
            f"Cannot split {total} samples into {list(lengths)}. "
            "Give lengths that add up to that, or fractions that add up to 1."
        )
    order = make_rng(generator).permutation(total)
    return [Subset(dataset, indices.tolist()) for indices in np.split(order, np.cumsum(sizes[:-1], dtype=int))]


class WorkerInfo(NamedTuple):
    """A worker's index, the number of workers, its random seed, and its copy of the data set."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker_info: WorkerInfo | None = None
_was_read = False


def get_worker_info() -> WorkerInfo | None:
    """In a DataLoader worker, its `id`, `num_workers`, `seed` and `dataset`. In the main process, None."""
    global _was_read
    _was_read = True
    return _worker_info


def set_worker_info(info: WorkerInfo) -> None:
    """Marks this process as a worker."""
    global _worker_info, _was_read
    _worker_info, _was_read = info, False


def was_worker_info_read() -> bool:
    """Whether this worker has called `get_worker_info`, as a sharded data set must."""
    return _was_read
