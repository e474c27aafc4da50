"""torchvision's common data sets, with its arguments, attributes and directory layout."""

import operator
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lamina.concurrency import map_in_threads
from lamina.core import tensor
from lamina.data.decoding import decode_image, report_memory_error
from lamina.data.file_listing import list_directory, walk_files
from lamina.data.formats import is_image_file
from lamina.data.image_ops import convert_channels, to_pillow
from lamina.data.intensity import Window, convert_to_uint8, validate_window
from lamina.data.names import normalize_name
from lamina.data.readers import downloads
from lamina.data.readers.idx_cifar import read_cifar, read_idx_pair
from lamina.errors import DataError, SettingsError
from lamina.filesystem import expand_user_path
from lamina.formatting import format_names
from lamina.transforms.base import (
    TENSOR,
    ImageBatch,
    RaggedBatchError,
    flatten_transform,
    get_rng,
    run_steps,
    to_image_batch,
)
from lamina.utils.data import Dataset, default_collate
from lamina.utils.numpy_interop import view_as_numpy

__all__ = ["CIFAR10", "CIFAR100", "MNIST", "FakeData", "FashionMNIST", "ImageFolder", "VisionDataset"]

Root = str | os.PathLike[str]
_Transform = Callable[[Any], Any] | None


class VisionDataset(Dataset[tuple[Any, Any]]):
    """Images and their targets, each passed through its transform."""

    classes: list[str]

    def __init__(self, root: Root, *, transform: _Transform = None, target_transform: _Transform = None) -> None:
        self.root = str(expand_user_path(root))  # a string, as in torchvision
        self.transform, self.target_transform = transform, target_transform

    def _transform_target(self, target: Any) -> Any:
        return target if self.target_transform is None else self.target_transform(target)

    def _transform_sample(self, image: Any, target: Any) -> tuple[Any, Any]:
        return image if self.transform is None else self.transform(image), self._transform_target(target)

    def _set_classes(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self.class_to_idx = {name: index for index, name in enumerate(classes)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(root={self.root!r}, transform={self.transform!r})"


class _InMemoryDataset(VisionDataset):
    """Scripts replace and edit `data` and `targets`, so neither is cached."""

    data: Any
    targets: Any

    def __init__(
        self,
        root: Root,
        train: bool = True,
        transform: _Transform = None,
        target_transform: _Transform = None,
        download: bool = False,
    ) -> None:
        super().__init__(root, transform=transform, target_transform=target_transform)
        self.train = train
        self._read_files(download)

    def _read_files(self, download: bool) -> None:
        """Sets `data`, `targets` and the classes."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.data)

    def _select_targets(self, indices: Sequence[Any]) -> list[Any]:
        if isinstance(self.targets, list):
            return [self.targets[index] for index in indices]
        return list(view_as_numpy(self.targets)[np.asarray(indices)].tolist())

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        index = operator.index(index)
        image = Image.fromarray(view_as_numpy(self.data)[index].copy())
        return self._transform_sample(image, self._select_targets([index])[0])

    def _fetch_collated_batch(self, indices: Sequence[Any]) -> Any:
        steps = flatten_transform(self.transform)
        if not steps or not self._uses_getitem_of(_InMemoryDataset):
            return None
        pixels = view_as_numpy(self.data)[np.asarray(indices)]
        is_gray = pixels.ndim == 3
        images = ImageBatch(pixels[:, None] if is_gray else pixels.transpose(0, 3, 1, 2), "L" if is_gray else "RGB")
        try:
            result = to_image_batch(run_steps(steps, images, get_rng(steps)))
        except RaggedBatchError:
            return None
        if result.source_type != TENSOR:
            return None
        targets = list(map(self._transform_target, self._select_targets(indices)))
        return [tensor(result.pixels), default_collate(targets)]


class MNIST(_InMemoryDataset):
    """Handwritten digits, from the IDX files in `root/MNIST/raw`, `root/mnist` or `root`."""

    _name, _directory_name = "mnist", "MNIST"
    _classes: Sequence[str] = [
        f"{digit} - {word}"
        for digit, word in enumerate(("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"))
    ]

    def _read_files(self, download: bool) -> None:
        data_directory = Path(self.root, self._directory_name, "raw")
        name = f"{'train' if self.train else 't10k'}-images-idx3-ubyte"
        # Both data sets use the same file names, so `root` itself is searched only if its name matches.
        directories = [data_directory, Path(self.root, self._name)]
        if _keep_letters(Path(self.root).resolve().name) == _keep_letters(self._name):
            directories.append(Path(self.root))
        paths = [directory / (name + suffix) for directory in directories for suffix in ("", ".gz")]
        if not any(map(downloads.is_file_present, paths)):
            _download_if_allowed(self._name, data_directory, download)
        images, labels, _ = read_idx_pair(next(filter(downloads.is_file_present, paths)))
        self.data, self.targets = tensor(np.asarray(images)[..., 0]), tensor(np.asarray(labels, np.int64))
        self._set_classes(self._classes)


class FashionMNIST(MNIST):
    """Clothes in MNIST's format, from `root/FashionMNIST/raw` or `root/fashion-mnist`."""

    _name, _directory_name = "fashion-mnist", "FashionMNIST"
    _classes = downloads.SOURCES["fashion-mnist"].classes or ()


class CIFAR10(_InMemoryDataset):
    """Small color photos, from the binary batches in `root/cifar-10-batches-bin`. Pickled batches are never read."""

    _name, _directory_name, _class_count = "cifar10", downloads.CIFAR_DIRECTORY_NAME, 10
    _train_files: Sequence[str] = [f"data_batch_{number}.bin" for number in range(1, 6)]
    _test_file = "test_batch.bin"

    def _read_files(self, download: bool) -> None:
        data_directory = Path(self.root, self._directory_name)
        paths = [data_directory / name for name in (self._train_files if self.train else [self._test_file])]
        if not any(map(downloads.is_file_present, paths)):
            _download_if_allowed(self._name, data_directory, download)
        files = list(filter(downloads.is_file_present, paths))
        if len(files) < len(paths):
            warnings.warn(f"{data_directory} has only {len(files)} of CIFAR-10's 5 training batches.", stacklevel=2)
        (images, labels, _), names = read_cifar(files)
        self.data, self.targets = np.ascontiguousarray(images), np.asarray(labels).tolist()
        self._set_classes(names or [str(label) for label in range(self._class_count)])


class CIFAR100(CIFAR10):
    """Small color photos with their 100 fine labels, from the binary files in `root/cifar-100-binary`."""

    _name, _directory_name, _class_count = "cifar100", "cifar-100-binary", 100
    _train_files, _test_file = ("train.bin",), "test.bin"


class FakeData(VisionDataset):
    """Random Pillow images of `image_size` (C, H, W) and labels. Each depends only on `index + random_offset`."""

    def __init__(
        self,
        size: int = 1000,
        image_size: tuple[int, int, int] = (3, 224, 224),
        num_classes: int = 10,
        transform: _Transform = None,
        target_transform: _Transform = None,
        random_offset: int = 0,
    ) -> None:
        super().__init__("", transform=transform, target_transform=target_transform)
        self.size, self.image_size, self.num_classes, self.random_offset = size, image_size, num_classes, random_offset

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        rng = np.random.default_rng(range(self.size)[index] + self.random_offset)
        channel_count, height, width = self.image_size
        pixels = rng.integers(256, size=(height, width, channel_count), dtype=np.uint8)
        image = Image.fromarray(pixels[..., 0] if channel_count == 1 else pixels)
        return self._transform_sample(image, int(rng.integers(self.num_classes)))


def _keep_letters(name: str) -> str:
    return "".join(filter(str.isalpha, name.lower()))


def _download_if_allowed(name: str, directory: Path, is_allowed: bool) -> None:
    if not is_allowed:
        raise DataError(f"The files of {name} are not in {directory}. Pass download=True, or put them there.")
    downloads.download_dataset(name, directory)


def default_loader(path: Root, window: Window | None = None) -> Image.Image:
    """An upright, opaque RGB Pillow image. A 16-bit or float file of unknown scale needs `window`."""
    name = os.fspath(path)
    with report_memory_error(path):
        return to_pillow(convert_channels(convert_to_uint8(decode_image(path), name, window), 3, name))


class ImageFolder(VisionDataset):
    """The images in `root/class/...`. Classes and files are in torchvision's order, so the indices match.

    `window` is the intensity range of 16-bit and float files: the values that map to black and white.
    """

    window: Window | None = None

    def __init__(
        self,
        root: Root,
        transform: _Transform = None,
        target_transform: _Transform = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        window: Window | None = None,
    ) -> None:
        super().__init__(root, transform=transform, target_transform=target_transform)
        if window is not None and loader is not default_loader:
            raise SettingsError("window applies to the default loader. Leave out either window or loader.")
        self.loader, self.window = loader, None if window is None else validate_window(window)
        directories = sorted(list_directory(Path(self.root))[0], key=lambda directory: normalize_name(directory.name))
        self._set_classes([normalize_name(directory.name) for directory in directories])
        self.samples = [
            (str(path), label)
            for label, directory in enumerate(directories)
            for path in sorted(walk_files(directory, on_error=warnings.warn), key=lambda p: (str(p.parent), p.name))
            if (is_valid_file(str(path)) if is_valid_file else is_image_file(path))
        ]
        self.imgs, self.targets = self.samples, [label for _, label in self.samples]
        if not directories:
            raise DataError(f"{self.root} has no subdirectories. Put each class's images in its own directory.")
        if not allow_empty and (empty := sorted(set(range(len(directories))) - set(self.targets))):
            names = format_names(self.classes[label] for label in empty)
            raise DataError(f"There are no images in {names} in {self.root}. Remove them, or pass allow_empty=True.")

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        path, target = self.samples[index]
        return self._transform_sample(self._load_image(path), target)

    def _load_image(self, path: str) -> Any:
        return default_loader(path, self.window) if self.loader is default_loader else self.loader(path)

    def _fetch_collated_batch(self, indices: Sequence[Any]) -> Any:
        steps = flatten_transform(self.transform)
        if not steps or self.loader is not default_loader or not self._uses_getitem_of(ImageFolder):
            return None
        samples = [self.samples[index] for index in indices]
        seeds = get_rng(steps).integers(2**63, size=len(indices))

        def load_sample(index: int) -> ImageBatch:
            image = self._load_image(samples[index][0])
            return to_image_batch(run_steps(steps, image, np.random.default_rng(seeds[index])))

        images = list(map_in_threads(load_sample, len(samples)))
        if any(image.source_type != TENSOR for image in images):
            return None
        targets = [self._transform_target(target) for _, target in samples]
        return [default_collate([image.pixels[0] for image in images]), default_collate(targets)]
