"""Lists directories, and finds the images in them."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from lamina.data.formats import is_image_file
from lamina.data.limits import MAX_DEPTH
from lamina.data.names import make_natural_sort_key
from lamina.errors import DataError

# Names that start with a dot are skipped too.
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


class Directory:
    """A directory that is listed once, on first use, in natural order and without operating system files.

    Links are followed, except back to a directory that contains them.
    """

    def __init__(self, path: Path, ancestors: tuple[Path, ...] = ()) -> None:
        if len(ancestors) > MAX_DEPTH:
            raise DataError(f"{path} is nested more than {MAX_DEPTH} levels deep, the limit. Move its images up.")
        self.path, self.name, self._ancestors = path, path.name, ancestors

    @cached_property
    def _entries(self) -> tuple[list[str], list[str], str | None]:
        directory_names: list[str] = []
        file_names: list[str] = []  # a name takes a fraction of a Path's memory
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_NAMES:
                        (directory_names if _is_directory(entry) else file_names).append(entry.name)
        except OSError as error:
            return [], [], f"Cannot list {self.path}: {error.strerror}. Check the path and its permissions."
        return sorted(directory_names, key=make_natural_sort_key), sorted(file_names, key=make_natural_sort_key), None

    @property
    def file_names(self) -> list[str]:
        """The entries that are not directories, broken links included."""
        return self._entries[1]

    @property
    def error(self) -> str | None:
        """Why the directory cannot be listed. It then has no entries."""
        return self._entries[2]

    def iter_children(self) -> Iterator[Directory]:
        """The subdirectories, uncached, so that a traversal holds one branch in memory."""
        ancestors = (*self._ancestors, self.path.resolve())
        for name in self._entries[0]:
            path = self.path / name
            if not (path.is_symlink() and any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors)):
                yield Directory(path, ancestors)

    @cached_property
    def children(self) -> list[Directory]:
        """The subdirectories."""
        return list(self.iter_children())

    @cached_property
    def images(self) -> list[Path]:
        """The image files directly in this directory."""
        return [path for name in self.file_names if is_image_file(path := self.path / name)]

    @cached_property
    def image_children(self) -> list[Directory]:
        """The subdirectories that have an image at any depth."""
        return [child for child in self.children if child.images or child.image_children]

    def iter_tree(self, *, cached: bool = True) -> Iterator[Directory]:
        """This directory and every directory below it."""
        yield self
        for child in self.children if cached else self.iter_children():
            yield from child.iter_tree(cached=cached)

    def iter_images(self) -> Iterator[Path]:
        """The image files at any depth."""
        for directory in self.iter_tree():
            yield from directory.images


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that loops, or whose target is inaccessible, must not hide its siblings.
        return False


def list_directory(path: Path) -> tuple[list[Path], list[Path]]:
    """Returns the subdirectories and the files of `path`, in natural order and without operating system files."""
    directory = Directory(path)
    if directory.error:
        raise DataError(directory.error)
    return [child.path for child in directory.children], [path / name for name in directory.file_names]


def walk_files(root: Path, on_error: Callable[[str], object] | None = None) -> Iterator[Path]:
    """Yields every file below `root`. An unreadable directory raises, unless `on_error` receives the message."""
    for directory in Directory(root).iter_tree(cached=False):
        if directory.error:
            if on_error is None:
                raise DataError(directory.error)
            on_error(directory.error)
        yield from (directory.path / name for name in directory.file_names)


def find_images(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    """Lazily yields each file in `paths`, even a missing one, and the images below each directory, in order.

    An unreadable directory is yielded itself, so that reading it reports the error and the others are processed.
    """
    for path in map(Path, paths):
        if not path.is_dir():
            yield path
            continue
        for directory in Directory(path).iter_tree(cached=False):
            if directory.error:
                yield directory.path
            yield from filter(is_image_file, (directory.path / name for name in directory.file_names))
