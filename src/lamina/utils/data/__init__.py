"""Data sets, samplers and the loader, with the names and arguments of `torch.utils.data`."""

from typing import TYPE_CHECKING

from lamina.utils.data import dataloader as dataloader
from lamina.utils.data import dataset as dataset
from lamina.utils.data import distributed as distributed
from lamina.utils.data import sampler as sampler
from lamina.utils.data.dataloader import DataLoader as DataLoader
from lamina.utils.data.dataset import ChainDataset as ChainDataset
from lamina.utils.data.dataset import ConcatDataset as ConcatDataset
from lamina.utils.data.dataset import Dataset as Dataset
from lamina.utils.data.dataset import IterableDataset as IterableDataset
from lamina.utils.data.dataset import Subset as Subset
from lamina.utils.data.dataset import TensorDataset as TensorDataset
from lamina.utils.data.dataset import get_worker_info as get_worker_info
from lamina.utils.data.dataset import random_split as random_split
from lamina.utils.data.distributed import DistributedSampler as DistributedSampler
from lamina.utils.data.fetcher import default_collate as default_collate
from lamina.utils.data.fetcher import default_convert as default_convert
from lamina.utils.data.sampler import BatchSampler as BatchSampler
from lamina.utils.data.sampler import RandomSampler as RandomSampler
from lamina.utils.data.sampler import Sampler as Sampler
from lamina.utils.data.sampler import SequentialSampler as SequentialSampler
from lamina.utils.data.sampler import SubsetRandomSampler as SubsetRandomSampler
from lamina.utils.data.sampler import WeightedRandomSampler as WeightedRandomSampler

if not TYPE_CHECKING:  # type checkers read the imports, and cannot evaluate this
    __all__ = [name for name, value in globals().items() if callable(value)]
    __all__ += ["dataloader", "dataset", "distributed", "sampler"]
