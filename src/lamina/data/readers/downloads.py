"""Public data sets that are fetched by name and checked against their published checksums."""

import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lamina.errors import DataError
from lamina.filesystem import atomic_write


@dataclass(frozen=True)
class DownloadSource:
    """The mirrors and checksums of a public data set."""

    mirrors: tuple[str, ...]
    checksums: dict[str, str]
    """By the name of each file to download."""
    classes: tuple[str, ...] | None = None
    members: tuple[str, ...] = ()
    """The files to extract, if the download is an archive."""
    archive_directory: str = ""
    """The directory of `members` inside the archive."""


CIFAR_DIRECTORY_NAME = "cifar-10-batches-bin"
SOURCES = {
    "mnist": DownloadSource(
        ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"),
        {
            "train-images-idx3-ubyte.gz": "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "fashion-mnist": DownloadSource(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    "cifar10": DownloadSource(
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-10-binary.tar.gz": "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
        members=("batches.meta.txt", *(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"),
        archive_directory=CIFAR_DIRECTORY_NAME,
    ),
    "cifar100": DownloadSource(
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-100-binary.tar.gz": "md5:03b5dce01913d631647c71ecec9e9cb8"},
        members=("fine_label_names.txt", "train.bin", "test.bin"),
        archive_directory="cifar-100-binary",
    ),
}


def download_dataset(name: str, directory: Path) -> list[Path]:
    """Returns the data set's files in `directory`, after downloading the missing ones. No file is overwritten."""
    source = SOURCES[name]
    paths = [directory / file_name for file_name in source.members or source.checksums]
    if missing_paths := [path for path in paths if not is_file_present(path)]:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            if source.members:
                _download_archive(source, missing_paths)
            else:
                for path in missing_paths:
                    with _download_verified(source, path.name, directory) as file:
                        _store_file(file, path)
        except OSError as error:
            raise DataError(
                f"Cannot store {name} in {directory}: {error}. Check its permissions and free space, or use another."
            ) from error
    return paths


def is_file_present(path: Path) -> bool:
    """Whether a file exists. Unlike `Path.is_file`, it raises if the answer is unknown."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError as error:
        raise DataError(f"Cannot access {path}: {error.strerror}. Check the path and its permissions.") from error


def _download_archive(source: DownloadSource, paths: list[Path]) -> None:
    import tarfile

    (archive_name,) = source.checksums
    paths_by_member = {f"{source.archive_directory}/{path.name}": path for path in paths}
    with _download_verified(source, archive_name, paths[0].parent) as file, tarfile.open(fileobj=file) as archive:
        for member in archive:  # in stored order, since seeking backward restarts the decompression
            if member.name in paths_by_member and (contents := archive.extractfile(member)):
                _store_file(contents, paths_by_member[member.name])


@contextmanager
def _download_verified(source: DownloadSource, file_name: str, directory: Path) -> Iterator[IO[bytes]]:
    """Yields an unnamed temporary file, so that an interrupted or killed download leaves nothing behind."""
    from lamina.data.http_download import DownloadError, download_file  # here, as it imports requests

    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            download_file([mirror + file_name for mirror in source.mirrors], source.checksums[file_name], file)
        except DownloadError as error:
            raise DataError(
                f"Cannot download {file_name}: {error}. Check the connection, or fetch it yourself and put "
                f"{'its files' if source.members else 'it'} in {directory}."
            ) from error
        file.seek(0)
        yield file


def _store_file(contents: IO[bytes], path: Path) -> None:
    with atomic_write(path) as temp_path, temp_path.open("wb") as file:
        shutil.copyfileobj(contents, file)
