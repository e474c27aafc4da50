"""Loads and collates batches, in the main process or in a worker."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lamina.core import Tensor, stack, tensor
from lamina.core.operands import is_foreign_tensor
from lamina.errors import DataError, ShapeError
from lamina.utils.data.dataset import Dataset, IterableDataset
from lamina.utils.data.sampler import BatchSampler
from lamina.utils.numpy_interop import needs_tensor_ops, view_as_numpy


@dataclass(frozen=True)
class Fetcher:
    """The part of a `DataLoader` that a worker needs. The sampler stays in the main process."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    batch_size: int | None
    drop_last: bool

    @property
    def is_iterable(self) -> bool:
        """Whether the data set has no indices."""
        return isinstance(self.dataset, IterableDataset)

    def fetch_batch(self, indices: Any) -> Any:
        """Loads a list of indices of a map-style data set, or one index if `is_batched` is false."""
        dataset = self.dataset
        if not self.is_batched:
            return self.collate_fn(dataset[indices])
        has_fast_path = self.collate_fn is default_collate and isinstance(dataset, Dataset)
        if has_fast_path and (batch := dataset._fetch_collated_batch(indices)) is not None:
            return batch
        if hasattr(dataset, "__getitems__"):
            return self.collate_fn(dataset.__getitems__(indices))
        return self.collate_fn([dataset[index] for index in indices])

    def iterate_batches(self) -> Iterator[Any]:
        """Starts one pass over an iterable data set."""
        source: Iterable[Any] = self.dataset
        if self.batch_size is not None:
            source = BatchSampler(source, self.batch_size, self.drop_last)
        return map(self.collate_fn, source)


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks tensors, arrays and numbers along a new first axis, within any dictionaries and sequences."""
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Tensor | np.ndarray) or is_foreign_tensor(first):
        if len(shapes := {tuple(np.shape(sample)) for sample in batch}) > 1:
            raise ShapeError(
                f"A batch needs samples of one shape, but got {sorted(shapes)[:4]}. "
                "Resize them in the transform, or pass a collate_fn."
            )
        if any(map(needs_tensor_ops, batch)):
            return stack(list(batch))
        return tensor(np.array([view_as_numpy(sample) for sample in batch]))
    if isinstance(first, int | float | np.number | np.bool_):
        return tensor(np.array(batch))
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, Sequence):
        if len({len(sample) for sample in batch}) > 1:
            raise ShapeError("A batch needs sequences of one length. Pad them, or pass a collate_fn.")
        return _rebuild_sequence(first, [default_collate(column) for column in zip(*batch, strict=True)])
    raise DataError(
        f"A batch cannot hold {type(first).__name__}. Return tensors, arrays or numbers from the data set; "
        "for images, add transforms.ToTensor()."
    )


def default_convert(data: Any) -> Any:
    """Turns the NumPy values and other libraries' tensors in one sample into tensors."""
    if is_foreign_tensor(data):
        return tensor(data)
    if isinstance(data, np.ndarray | np.generic) and data.dtype.kind in "buif":
        return tensor(np.asarray(data))
    if isinstance(data, Mapping):
        return {key: default_convert(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return _rebuild_sequence(data, [default_convert(value) for value in data])
    return data


def _rebuild_sequence(original: Any, items: list[Any]) -> Any:
    """Preserves a named tuple's type. Other sequences become lists, as in PyTorch."""
    return type(original)(*items) if hasattr(original, "_fields") else items
