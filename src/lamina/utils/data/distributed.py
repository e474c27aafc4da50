"""A sampler that divides a data set among the ranks."""

from collections.abc import Iterator, Sized

import numpy as np

from lamina.distributed import get_rank, get_world_size
from lamina.errors import SettingsError
from lamina.utils.data.sampler import Sampler


class DistributedSampler(Sampler[int]):
    """Yields every `num_replicas`-th index of an order on which all ranks agree.

    To make the shards equal, the first indices are repeated, or with `drop_last` the last ones are dropped.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = get_world_size() if num_replicas is None else num_replicas
        self.rank = get_rank() if rank is None else rank
        if self.rank not in range(self.num_replicas):
            raise SettingsError(f"There is no rank {self.rank} among {self.num_replicas}. Ranks are counted from 0.")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = dataset, shuffle, seed, drop_last, 0

    def set_epoch(self, epoch: int) -> None:
        """Seeds the shuffle. Call it before each epoch, or all epochs have the same order."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        order = np.arange(len(self.dataset))
        if self.shuffle:
            np.random.default_rng((self.seed % 2**64, self.epoch)).shuffle(order)
        return map(int, np.resize(order, len(self) * self.num_replicas)[self.rank :: self.num_replicas])

    def __len__(self) -> int:
        quotient, remainder = divmod(len(self.dataset), self.num_replicas)
        return quotient + (remainder > 0 and not self.drop_last)
