"""Finds the image file that a cell of a table names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Set
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from lamina.data.file_listing import Directory
from lamina.data.formats import is_image_file
from lamina.data.limits import MAX_DEPTH
from lamina.data.names import find_split_name, normalize_name, parse_split_name
from lamina.data.readers.directories import is_mask_name

type Components = tuple[str, ...]

# Label Studio prefixes an uploaded file with a UUID or its first 8 digits. Outside `upload/`, digits may be a date.
_EXPORT_AFFIXES = re.compile(
    r"^(.*/upload/(\d+/)?|(?!\d{8}))[0-9a-f]{8}((-[0-9a-f]{4}){3}-[0-9a-f]{12})?-|^.*/local-files/\?d=|\?[\w-]+=.*"
)


def split_path(path: str) -> Components:
    """The case-folded components of a POSIX or Windows path."""
    names = normalize_name(path).casefold().replace("\\", "/").split("/")
    return tuple(name for name in names if name not in ("", "."))


def collect_suffixes(directories: Iterable[Components]) -> set[Components]:
    """Every run of trailing components of these directories."""
    return {names[-length:] for names in set(directories) for length in range(1, min(len(names), MAX_DEPTH) + 1)}


class ImageIndex:
    """The images below `root`, by the trailing components of their paths. The tree is listed only if needed."""

    def __init__(self, root: Directory) -> None:
        self.root = root
        self._indexes: dict[int, dict[Components, list[tuple[Components, Path]]]] = {}

    @cached_property
    def _directories(self) -> dict[Components, list[Directory]]:
        directories = defaultdict(list)
        for directory in self.root.iter_tree():
            directories[split_path(str(directory.path.absolute()))].append(directory)
        return directories

    @cached_property
    def _directory_suffixes(self) -> set[Components]:
        return collect_suffixes(self._directories)

    def _get_matches(self, names: Components, length: int) -> list[tuple[Components, Path]]:
        """The images whose last `length` components equal those of `names`. Every directory may have a `1.png`."""
        if length not in self._indexes:
            index = self._indexes[length] = defaultdict(list)
            for parents, directories in self._directories.items():
                suffix = parents[max(len(parents) - length + 1, 0) :]
                for path in (path for directory in directories for path in directory.images):
                    for name in {path.name, path.stem}:
                        index[(*suffix, normalize_name(name).casefold())].append((parents, path))
        return self._indexes[length].get(names[-length:], [])

    def find_paths(
        self, cell: str, split: str | None = None, column_suffixes: Set[Components] = frozenset()
    ) -> list[Path]:
        """The files that `cell` could name: a path from the root, or else the longest match of trailing components.

        `column_suffixes` is `collect_suffixes` of the directories that the cell's column names.
        """
        paths = self._match_paths(cell, split, column_suffixes)
        if not paths and (original := unquote(_EXPORT_AFFIXES.sub("", cell))) != cell:
            return self._match_paths(original, split, column_suffixes)
        return paths

    def _match_paths(self, cell: str, split: str | None, column_suffixes: Set[Components]) -> list[Path]:
        if not (names := split_path(cell)):
            return []
        # Unlike Path.is_file, this is False for text that cannot be a path.
        if os.path.isfile(path := self.root.path / cell.replace("\\", "/")) and is_image_file(path):  # noqa: PTH113
            return [path]
        length, matches = 1, self._get_matches(names, 1)
        while len(matches) > 1 and length < len(names) and (longer := self._get_matches(names, length + 1)):
            length, matches = length + 1, longer
        if length < len(names) and len(matches) > 1 and names[-length - 1 : -1] in self._directory_suffixes:
            return []  # Its directory exists, so the file is missing.
        paths = [path for parents, path in matches if self._is_same_directory(names[:-1], parents, column_suffixes)]
        if len(paths) > 1:
            paths = [path for path in paths if not is_mask_name(path.parent.name)] or paths
        if len(paths) > 1 and split:
            paths = [
                path for path in paths if split in map(find_split_name, path.relative_to(self.root.path).parts[:-1])
            ] or paths
        return paths

    def _is_same_directory(self, named: Components, local: Components, column_suffixes: Set[Components]) -> bool:
        """Whether `named` is `local` under another prefix, and not a sibling that has files of the same names."""
        for length, (named_name, local_name) in enumerate(zip(reversed(named), reversed(local), strict=False), 1):
            if named_name != local_name:
                is_other_split = len({parse_split_name(named_name), parse_split_name(local_name)} - {None}) > 1
                return not (
                    is_other_split or named[-length:] in self._directory_suffixes or local[-length:] in column_suffixes
                )
        return True
