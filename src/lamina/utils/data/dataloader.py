"""The DataLoader."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from lamina.core import Generator
from lamina.errors import SettingsError
from lamina.utils.data.dataset import IterableDataset
from lamina.utils.data.fetcher import Fetcher, default_collate, default_convert
from lamina.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler
from lamina.utils.numpy_interop import make_rng

if TYPE_CHECKING:
    from lamina.utils.data.worker_pool import WorkerPool

DEFAULT_PREFETCH_FACTOR = 2


class DataLoader[T]:
    """Iterates over batches of `dataset`, which `num_workers` processes load ahead, or the caller if it is 0.

    Each worker has its own copy of the data set and its own random seed. `timeout` is in seconds per batch, and
    `prefetch_factor` in batches per worker. `pin_memory` has no effect.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
    ) -> None:
        is_iterable = isinstance(dataset, IterableDataset)
        _validate_worker_options(num_workers, timeout, prefetch_factor, multiprocessing_context)
        if is_iterable and (shuffle or sampler is not None or batch_sampler is not None):
            raise SettingsError("An IterableDataset sets its own order. Leave out shuffle and the samplers.")
        if shuffle and sampler is not None:
            raise SettingsError("A sampler sets the order. Leave out shuffle.")
        if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
            raise SettingsError(
                "A batch_sampler makes the batches. Leave out batch_size, shuffle, sampler and drop_last."
            )
        if batch_size is None and drop_last:
            raise SettingsError("drop_last needs a batch_size.")
        if sampler is None:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.dataset, self.sampler, self.generator, self.drop_last = dataset, sampler, generator, drop_last
        self.batch_size = batch_size if batch_sampler is None else None
        if self.batch_size is not None:
            batch_sampler = BatchSampler(dataset if is_iterable else sampler, self.batch_size, drop_last)
        self.batch_sampler = batch_sampler
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        if num_workers and prefetch_factor is None:
            prefetch_factor = DEFAULT_PREFETCH_FACTOR
        self.num_workers, self.pin_memory, self.worker_init_fn = num_workers, pin_memory, worker_init_fn
        self.prefetch_factor, self.persistent_workers, self.in_order = prefetch_factor, persistent_workers, in_order
        self.timeout, self.multiprocessing_context = timeout, multiprocessing_context
        self._persistent_pool: WorkerPool | None = None
        self._needs_device = False  # set once a forked worker has tried to use a device

    def __len__(self) -> int:
        return len(self._get_index_sampler())  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        base_seed = self._sample_base_seed()  # even without workers, so `num_workers` changes no later random number
        is_batched = self.batch_sampler is not None
        fetcher = Fetcher(self.dataset, self.collate_fn, is_batched, self.batch_size, self.drop_last)
        if self.num_workers:
            from lamina.utils.data.worker_pool import WorkerIterator  # here, as it imports multiprocessing

            return WorkerIterator(self, fetcher, base_seed)
        return fetcher.iterate_batches() if fetcher.is_iterable else map(fetcher.fetch_batch, self._get_index_sampler())

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts its own workers."""
        return vars(self) | {"_persistent_pool": None}

    def _get_index_sampler(self) -> Iterable[Any]:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _get_prefetch_factor(self) -> int:
        return self.prefetch_factor or DEFAULT_PREFETCH_FACTOR

    def _sample_base_seed(self) -> int:
        """A worker's seed stays below 2**32, so that `np.random.seed(get_worker_info().seed)` is valid."""
        return int(make_rng(self.generator).integers(2**31))


def _validate_worker_options(num_workers: int, timeout: float, prefetch_factor: int | None, context: Any) -> None:
    if num_workers < 0:
        raise SettingsError(f"num_workers cannot be {num_workers}. Give 0 or more.")
    if not timeout >= 0:
        raise SettingsError(f"timeout cannot be {timeout}. Give a number of seconds, or 0 for no limit.")
    if not num_workers and (timeout or context is not None):
        raise SettingsError("timeout and multiprocessing_context apply to worker processes. Set num_workers above 0.")
    if num_workers and prefetch_factor is not None and prefetch_factor < 1:
        raise SettingsError(f"prefetch_factor cannot be {prefetch_factor}. Give 1 or more batches per worker.")
    if context is not None:
        import multiprocessing.context

        start_methods = multiprocessing.get_all_start_methods()
        if context not in start_methods and not isinstance(context, multiprocessing.context.BaseContext):
            raise SettingsError(
                f"multiprocessing_context must be a multiprocessing context or one of {start_methods}, not {context!r}."
            )
