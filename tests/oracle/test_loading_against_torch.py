"""Collation, worker processes and tensor resizing against PyTorch's."""

import sys
from collections import namedtuple

import numpy as np
import pytest
import torch

import lamina
from lamina import transforms
from lamina.utils import data

Pair = namedtuple("Pair", "first second")


def to_builtin(batch):
    if isinstance(batch, torch.Tensor | lamina.Tensor):
        return batch.numpy().dtype, batch.numpy().tolist()
    if isinstance(batch, dict):
        return {key: to_builtin(value) for key, value in batch.items()}
    return (type(batch), [to_builtin(item) for item in batch]) if isinstance(batch, list | tuple) else batch


@pytest.mark.parametrize("batch_size", [None, 2])
def test_collation(batch_size):
    def load_batches(library, loader):
        samples = [
            (library.ones(2) * n, n, n / 2, n > 0, "name", np.float32(n), {"a": np.arange(3), "b": Pair(n, [1.5, 2])})
            for n in range(3)
        ]
        return to_builtin(list(loader(samples, batch_size)))

    assert load_batches(lamina, data.DataLoader) == load_batches(torch, torch.utils.data.DataLoader)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch needs fork for local classes")
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"batch_size": 2, "prefetch_factor": 1},
        {"batch_size": 3, "drop_last": True, "persistent_workers": True},
    ],
)
@pytest.mark.parametrize("is_iterable", [False, True])
def test_worker_assignment_and_batch_order(is_iterable, options):
    def load_two_epochs(module):
        class UnevenShards(module.IterableDataset):
            def __iter__(self):
                worker_id = module.get_worker_info().id
                return iter([(worker_id, index) for index in range([7, 1, 10][worker_id])])

        class WorkerIds(module.Dataset):
            def __len__(self):
                return 17

            def __getitem__(self, index):
                return module.get_worker_info().id, index

        dataset = UnevenShards() if is_iterable else WorkerIds()
        loader = module.DataLoader(dataset, num_workers=3, multiprocessing_context="fork", **options)
        return to_builtin([list(loader), list(loader)])

    assert load_two_epochs(data) == load_two_epochs(torch.utils.data)


@pytest.mark.parametrize("lengths", [[0.8, 0.2], [0.33, 0.33, 0.34], [1.0], [50, 53]])
def test_split_lengths(lengths):
    expected = torch.utils.data.random_split(range(103), lengths)
    assert list(map(len, data.random_split(range(103), lengths))) == list(map(len, expected))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(5, 7), (21, 30)])
def test_resizing_tensors(mode, size):
    images = np.random.default_rng(0).normal(size=(2, 3, 13, 17)).astype(np.float32)
    expected = torch.nn.functional.interpolate(torch.tensor(images), size, mode=mode, antialias=mode[0] == "b")
    actual = transforms.Resize(size, transforms.InterpolationMode(mode))(lamina.tensor(images))
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-4)
