"""Samplers, which set the order of a loader's indices."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import batched
from typing import Any

import numpy as np

from lamina.core import Generator, Tensor
from lamina.errors import SettingsError
from lamina.utils.numpy_interop import make_rng, view_as_numpy


class Sampler[T]:
    """Yields indices. A subclass defines `__iter__`, and usually `__len__`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """A new random order each time. Without replacement, no index repeats until all have been yielded."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        _validate_count("num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        rng, total = make_rng(self.generator), len(self.data_source)
        if self.replacement:
            return map(int, rng.integers(total, size=len(self)))
        permutations = [rng.permutation(total) for _ in range(0, len(self), total)]
        return map(int, np.concatenate(permutations)[: len(self)])

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """These indices, in a new random order each time."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        indices = self.indices.tolist() if isinstance(self.indices, Tensor) else self.indices
        return iter([indices[index] for index in make_rng(self.generator).permutation(len(self)).tolist()])

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Samples each index in proportion to its weight."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        _validate_count("num_samples", num_samples)
        self.weights = np.array(view_as_numpy(weights), np.float64)
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator
        min_count = 1 if replacement else num_samples
        is_valid = self.weights.ndim == 1 and np.isfinite(self.weights).all() and (self.weights >= 0).all()
        if not is_valid or np.count_nonzero(self.weights) < min_count:
            raise SettingsError(f"weights must be 1-D, finite and non-negative, with at least {min_count} above 0.")

    def __iter__(self) -> Iterator[int]:
        probabilities = self.weights / self.weights.sum()
        return map(int, make_rng(self.generator).choice(len(probabilities), len(self), self.replacement, probabilities))

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """Groups the indices of `sampler` into lists of `batch_size`."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        _validate_count("batch_size", batch_size)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        for batch in batched(self.sampler, self.batch_size, strict=False):
            if len(batch) == self.batch_size or not self.drop_last:
                yield list(batch)

    def __len__(self) -> int:
        quotient, remainder = divmod(len(self.sampler), self.batch_size)  # type: ignore[arg-type]
        return quotient + (remainder > 0 and not self.drop_last)


def _validate_count(name: str, count: object) -> None:
    if not isinstance(count, int | np.integer) or count < 1:
        raise SettingsError(f"{name} must be a positive integer, not {count!r}.")
