import numpy as np
import pytest
from image_files import write_cifar_set, write_file, write_idx_set, write_images

import lamina
from lamina import datasets
from lamina import transforms as T
from lamina.errors import DataError, SettingsError, ShapeError
from lamina.utils import data as D

DETERMINISTIC_TRANSFORM = T.Compose([T.Resize(20), T.CenterCrop(16), T.ToTensor(), T.Normalize((0.5,), (0.25,))])


def make_range_dataset(count=10):
    return D.TensorDataset(lamina.arange(count))


def collect_batches(loader):
    return [batch[0].tolist() for batch in loader]


@pytest.fixture
def root(tmp_path):
    write_idx_set(tmp_path / "MNIST/raw")
    write_cifar_set(tmp_path / "cifar-10-batches-bin")
    write_images(tmp_path / "photos", "10/b.png", "10/a.png", "2/a.png", "2/._a.png", ".ipynb_checkpoints/a.png")
    return tmp_path


def test_batches_and_lengths():
    for drop_last, expected in ((False, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]), (True, [[0, 1, 2, 3], [4, 5, 6, 7]])):
        loader = D.DataLoader(make_range_dataset(), 4, drop_last=drop_last, num_workers=2, pin_memory=True)
        assert collect_batches(loader) == expected and len(loader) == len(expected)
    assert collect_batches(D.DataLoader(make_range_dataset(), batch_sampler=[[3, 1], [2]])) == [[3, 1], [2]]
    assert collect_batches(D.DataLoader(make_range_dataset(2), batch_size=None)) == [0, 1]
    assert list(D.DataLoader([1, 2, 3], 2, collate_fn=sum)) == [3, 3]


def test_shuffling_follows_the_seed_and_changes_each_epoch():
    loader = D.DataLoader(make_range_dataset(), 10, shuffle=True)
    lamina.manual_seed(1)
    first, second = collect_batches(loader), collect_batches(loader)
    lamina.manual_seed(1)
    assert collect_batches(loader) == first != second and sorted(first[0]) == list(range(10))


def test_samplers():
    assert sorted(D.SubsetRandomSampler(lamina.tensor([7, 2, 4]))) == [2, 4, 7]
    assert sorted(D.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    sampler = D.WeightedRandomSampler(lamina.tensor([0.0, 1.0, 3.0]), 2000, generator=lamina.Generator())
    np.testing.assert_allclose(np.bincount(list(sampler)) / 2000, [0, 0.25, 0.75], atol=0.04)


def test_random_split_and_concatenation():
    subsets = D.random_split(make_range_dataset(), [0.75, 0.25], lamina.Generator().manual_seed(0))
    repeated = D.random_split(make_range_dataset(), [8, 2], lamina.Generator().manual_seed(0))
    assert [subset.indices for subset in subsets] == [subset.indices for subset in repeated]
    assert collect_batches(D.DataLoader(subsets[0] + subsets[1], 10)) == [subsets[0].indices + subsets[1].indices]
    assert sorted(subsets[0].indices + subsets[1].indices) == list(range(10))


def test_worker_init_fn_shards_an_iterable_data_set():
    class Counting(D.IterableDataset):
        def __iter__(self):
            return ((number,) for number in range(self.start, 5, self.step))

    def set_shard(worker):
        info = D.get_worker_info()
        info.dataset.start, info.dataset.step = worker, info.num_workers

    assert collect_batches(D.DataLoader(Counting(), 3, num_workers=2, worker_init_fn=set_shard)) == [[0, 2, 4], [1, 3]]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: D.DataLoader(make_range_dataset(), 0), SettingsError),
        (lambda: D.DataLoader(make_range_dataset(), shuffle=True, sampler=[0]), SettingsError),
        (lambda: D.random_split(make_range_dataset(), [3, 3]), SettingsError),
        (lambda: D.TensorDataset(lamina.ones(2), lamina.ones(3)), ShapeError),
        (lambda: D.default_collate([lamina.ones(2), lamina.ones(3)]), ShapeError),
        (lambda: D.default_collate([None]), DataError),
    ],
)
def test_invalid_arguments_raise(call, error):
    with pytest.raises(error):
        call()


@pytest.mark.parametrize("kind", ["MNIST", "CIFAR10", "ImageFolder"])
def test_whole_batches_equal_single_samples(root, kind):
    directory = root / "photos" if kind == "ImageFolder" else root
    dataset = D.Subset(
        getattr(datasets, kind)(directory, transform=DETERMINISTIC_TRANSFORM, target_transform=lambda y: y + 1),
        [2, 0, 1],
    )
    assert dataset._fetch_collated_batch([0, 1]) is not None
    actual, expected = next(iter(D.DataLoader(dataset, 3))), D.default_collate([dataset[i] for i in range(3)])
    for batched, single in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(batched.numpy(), single.numpy(), strict=True)


@pytest.mark.parametrize(
    "transform",
    [
        *(T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.RandomRotation(20), T.ColorJitter(0.5, 0.5)),
        *(T.RandomErasing(), T.Compose([T.RandomApply([T.CenterCrop(9)]), T.Resize(8)])),
    ],
    ids=range(6),
)
def test_each_image_of_a_batch_gets_its_own_random_parameters(root, transform):
    lamina.manual_seed(0)
    dataset = datasets.CIFAR10(root, transform=T.Compose([transform, T.ToTensor()]))
    images, _ = next(iter(D.DataLoader(dataset, 16, sampler=[0] * 16)))
    assert len({image.tobytes() for image in images.numpy()}) > 1


def test_a_subclass_is_not_bypassed(root):
    class Numbered(datasets.MNIST):
        def __getitem__(self, index):
            return index, *super().__getitem__(index)

    assert collect_batches(D.DataLoader(Numbered(root, transform=T.ToTensor()), 30)) == [list(range(30))]


def test_mnist_has_torchvisions_attributes_and_follows_edits(root):
    mnist = datasets.MNIST(root, train=False, transform=T.ToTensor())
    assert mnist.data.shape == (30, 28, 28) and mnist.data.dtype == lamina.uint8 and mnist.classes[3] == "3 - three"
    assert type(mnist[4][1]) is int and datasets.MNIST(root)[0][0].mode == "L"
    keep = mnist.targets == 7
    mnist.data, mnist.targets = mnist.data[keep], mnist.targets[keep]
    mnist.targets[0] = 1
    assert next(iter(D.DataLoader(mnist, 8)))[1].tolist() == [1, 7, 7]
    with pytest.raises(DataError, match="download=True"):
        datasets.FashionMNIST(root)


def test_cifar_has_torchvisions_attributes(root):
    cifar = datasets.CIFAR10(root)
    assert cifar.data.shape == (50, 32, 32, 3) and cifar.targets[:3] == [0, 1, 2] and cifar.class_to_idx["kind0"] == 9
    (root / "cifar-10-batches-bin/data_batch_5.bin").unlink()
    with pytest.warns(UserWarning, match="only 4"):
        datasets.CIFAR10(root)


def test_image_folder_keeps_torchvisions_order(root):
    dataset = datasets.ImageFolder(root / "photos")
    assert dataset.class_to_idx == {"10": 0, "2": 1} and dataset.targets == [0, 0, 1]
    assert dataset.samples[0] == (str(root / "photos/10/a.png"), 0) and dataset[0][0].mode == "RGB"
    write_file(root / "photos/empty/notes.txt", b"")
    with pytest.raises(DataError, match="no images in 'empty'"):
        datasets.ImageFolder(root / "photos")
