"""Lists the files and directories that a data set leaves out, each with the reason."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from lamina.data.file_listing import Directory
from lamina.data.formats import is_image_file
from lamina.formatting import format_names

# Documentation, sidecar and operating system files are not data. Tables are reported by their reader.
_IGNORED_SUFFIXES = {
    *("", ".txt", ".md", ".rst", ".json", ".jsonl", ".csv", ".tsv", ".xml", ".yaml", ".yml", ".toml", ".html", ".log"),
    *(".db", ".ini", ".xmp", ".aae", ".py", ".ipynb", ".sh", ".identifier"),
}
_MAX_LISTED_IMAGE_COUNT = 10
type Skipped = tuple[str, str]


class UsedFiles:
    """The images that a data set uses. `reason` says why any other image has no label."""

    def __init__(self, paths: Iterable[Path], reason: str) -> None:
        names: defaultdict[str, set[str]] = defaultdict(set)
        for path in paths:
            parent, name = os.path.split(path)
            names[parent].add(name)
        self.directories = [Path(parent) for parent in names]
        self.reason = reason
        self._names: defaultdict[Path, set[str]] = defaultdict(set)
        for parent, file_names in names.items():
            self._names[Path(parent).resolve()] |= file_names

    def _get_names(self, directory: Directory) -> set[str]:
        return self._names.get(directory.path.resolve(), set())

    def find_unused_images(self, directory: Directory) -> Iterator[Skipped]:
        """The images directly in `directory` that are left out."""
        used_names = self._get_names(directory)
        unused_paths = (directory.path / name for name in directory.file_names if name not in used_names)
        paths = list(filter(is_image_file, unused_paths))
        if len(paths) > _MAX_LISTED_IMAGE_COUNT:
            examples = format_names((path.name for path in paths), 3)
            yield str(directory.path), f"{len(paths):,} images in {directory.path} are {self.reason}: {examples}."
        else:
            yield from ((str(path), f"{path} is {self.reason}.") for path in paths)

    def find_unused(self, directory: Directory, *, expects_classes: bool) -> Iterator[Skipped]:
        """Everything below `directory` that is left out. With `expects_classes`, directories without images too."""
        yield from self.find_unused_images(directory)
        image_names = {path.name for path in directory.images}
        unsupported = []
        for path in (directory.path / name for name in directory.file_names if name not in image_names):
            if path.is_symlink() and not path.exists():
                yield str(path), f"{path} is a link to {path.readlink()}, which is missing or inaccessible."
            elif image_names and path.suffix.lower() not in _IGNORED_SUFFIXES:
                unsupported.append(path.name)
        if unsupported:
            examples = format_names(unsupported, 3)
            yield str(directory.path), f"{directory.path} has files that are not supported images: {examples}."
        for child in directory.children:
            path = child.path
            if child.error:
                yield str(path), child.error
            elif any(map(self._get_names, child.iter_tree())):
                yield from self.find_unused(child, expects_classes=expects_classes)
            else:
                if image_count := sum(1 for _ in child.iter_images()):
                    yield str(path), f"The images in {path} ({image_count:,}) are {self.reason}."
                elif expects_classes:
                    names = [name for inner in child.iter_tree() for name in inner.file_names]
                    problem = f"has no supported image, only {format_names(names, 3)}" if names else "is empty"
                    yield str(path), f"{path} {problem}."
                yield from ((str(inner.path), inner.error) for inner in child.iter_tree() if inner.error)
