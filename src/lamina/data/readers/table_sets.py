"""Decides which of the tables in a directory belong to its data set, and combines them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lamina.data.file_listing import Directory
from lamina.data.names import find_spelling_conflict, find_split_name, parse_split_name, split_words
from lamina.data.readers.arrays import convert_images
from lamina.data.readers.csv_table import (
    TABLE_SUFFIXES,
    Column,
    ColumnOptions,
    NoLabelsError,
    normalize_key,
    open_table,
)
from lamina.data.readers.image_index import ImageIndex
from lamina.data.readers.label_csv import LabelTable, NoImagesError, TableContents
from lamina.data.readers.label_values import normalize_label
from lamina.data.readers.pixel_csv import PixelColumnTable, PixelStringTable, find_pixel_table
from lamina.data.readers.target_cells import merge_repeated_images
from lamina.data.samples import SPLIT_NAMES, DataSet, LabeledImages, Targets, assemble_dataset
from lamina.errors import DataError
from lamina.formatting import format_names

_PRIMARY_NAMES = ("train", "trainlabels", "labels")
_OUTPUT_WORDS = {
    *("prediction", "predictions", "pred", "preds", "submission"),
    *("result", "results", "out", "output", "log"),
}
_ANNOTATION_DIRECTORY_NAMES = {"annotations", "labels", "meta", "metadata", "csv", "splits"}


class TableFile:
    """A table on disk, which is opened on first use. `split` is the one that its name or directory gives."""

    def __init__(self, path: Path, index: ImageIndex, split: str | None, options: ColumnOptions) -> None:
        self.path, self.index, self.split, self.options = path, index, split, options
        self.is_output = bool(_OUTPUT_WORDS & set(split_words(path.stem)))
        self.unused_reason = "Pass its path as the data to use it."
        self.paths: list[Path] = []
        """The images that it names, once `read_tables` has read it."""

    @cached_property
    def reader(self) -> LabelTable | PixelColumnTable | PixelStringTable:
        """Raises if the table has neither pixels nor the names of images."""
        table = open_table(self.path)
        return find_pixel_table(table, self.options) or LabelTable(table, self.index, self.split, self.options)


def find_tables(directory: Directory, options: ColumnOptions) -> list[TableFile]:
    """The tables in `directory`, in its split directories, and in a subdirectory such as `annotations`."""

    def list_paths(parent: Directory) -> list[Path]:
        return [parent.path / name for name in parent.file_names if name.lower().endswith(TABLE_SUFFIXES)]

    paths = list_paths(directory)
    nested = []
    for child in directory.children:
        if split := parse_split_name(child.name):
            child_index = ImageIndex(child)
            nested += [TableFile(path, child_index, split, options) for path in list_paths(child)]
        elif child.name.lower() in _ANNOTATION_DIRECTORY_NAMES:
            paths += list_paths(child)
    index = ImageIndex(directory)
    return [TableFile(path, index, find_split_name(path.stem), options) for path in paths] + nested


def iter_primary_sets(tables: Sequence[TableFile]) -> Iterator[list[TableFile]]:
    """The tables that outrank class directories by name, each with its validation and test tables."""
    for name in _PRIMARY_NAMES:
        for table in tables:
            if normalize_key(table.path.stem) == name and table.split in ("train", None):
                held_out = [other for other in tables if other.split in ("validation", "test")]
                yield [table, *(t for t in held_out if parse_split_name(t.path.stem) or t.path.name == table.path.name)]


def select_tables(tables: Sequence[TableFile]) -> list[TableFile]:
    """The tables that have pixels or name images: those that are named for splits, if they include `train`."""
    usable, errors = [], []
    for table in [table for table in tables if not table.is_output] or tables:
        try:
            table.reader  # noqa: B018
            usable.append(table)
        except DataError as error:
            # A malformed table of a split must not be skipped.
            if table.split and not isinstance(error, NoLabelsError):
                raise
            table.unused_reason = str(error)
            errors.append(error)
    if not usable:
        raise min(errors, key=lambda error: type(error) is NoImagesError)  # An unrelated table's error comes last.
    named = [table for table in usable if table.split]
    return named if any(table.split == "train" for table in named) else usable


def read_tables(name: str, tables: Sequence[TableFile], data_directory: Path) -> DataSet:
    """Combines one table for each split. `sources` gives paths relative to `data_directory`."""
    if len({table.split or "train" for table in tables}) < len(tables):
        names = format_names(table.path.relative_to(data_directory) for table in tables)
        raise DataError(f"{name} has several tables: {names}. Pass the path of one.")
    contents: dict[TableFile, TableContents] = {}
    # The training table comes first, since a small table of another split may not show its task or its separator.
    first: Targets | None = None
    for table in sorted(tables, key=lambda table: table.split not in ("train", None)):
        try:
            if first:
                table.reader.options = replace(table.options, task=first.task, target_names=first.names)
            contents[table] = table.reader.read_contents()
            first = first or contents[table].annotations.targets
        except NoLabelsError as error:
            # A competition's test table has no labels, and nor has a plain list of the held-out images.
            may_lack_labels = table.split == "test" or (table.split and not all(other.split for other in tables))
            if not may_lack_labels or len(tables) == 1:
                raise
            table.unused_reason = str(error)

    image_lists = [content.images for table, content in contents.items() if table.split]
    held_out = {path for images in image_lists if isinstance(images, list) for path in images}
    subsets: dict[str, LabeledImages] = {}
    skipped: list[tuple[str, str]] = []
    sources: list[str] = []
    for table, (rows, images, annotations, image_description, missing) in contents.items():
        location = table.path.relative_to(data_directory).as_posix()
        sources.append(f"{location}: {image_description}, {annotations.description}.")
        skipped += missing
        if isinstance(images, list):
            table.paths = images
        indices = defaultdict(list)
        for index, (row, label) in enumerate(zip(rows, annotations.labels, strict=True)):
            if label is None:
                path = images[index] if isinstance(images, list) else table.path
                skipped.append((str(path), f"Row {row.line} of {table.path} has no label."))
            # `labels.csv` may list every image, those of `test.csv` too.
            elif table.split or not isinstance(images, list) or images[index] not in held_out:
                indices[annotations.splits[index] if annotations.splits else table.split or "train"].append(index)
        if repeated := subsets.keys() & indices.keys():
            raise DataError(f"{table.path} and another table both have the {repeated.pop()} split. Pass one of them.")
        source = images if isinstance(images, list) else convert_images(images, str(table.path), sources)
        for split, selected in indices.items():
            targets = annotations.targets and annotations.targets.take(selected)
            if targets and targets.task == "multilabel":
                if split != "train" and not (targets.values == 1).any():
                    skipped.append(
                        (str(table.path), f"No {split} row of {table.path} has a tag, so they are unlabeled.")
                    )
                    continue
                if isinstance(images, list):
                    selected, targets = merge_repeated_images(images, selected, targets)
            split_images = source
            if len(selected) < len(source):
                split_images = source[selected] if isinstance(source, np.ndarray) else [source[i] for i in selected]
            groups = [annotations.groups[index] for index in selected] if annotations.groups else None
            labels = [str(annotations.labels[index]) for index in selected]
            subsets[split] = LabeledImages(split_images, targets or labels, groups)
    dataset = assemble_dataset(name, subsets, skipped=skipped, sources=sources)
    if conflict := find_spelling_conflict(dataset.train.target_names or dataset.classes):
        raise DataError(f"The tables of {name} have both the labels {format_names(conflict)}. Use one spelling.")
    for table in contents:
        table.unused_reason = ""
    return dataset


def _iter_label_tables(tables: Sequence[TableFile]) -> Iterator[tuple[TableFile, LabelTable]]:
    """The unused tables that name images."""
    for table in tables:
        if table.unused_reason and not table.is_output:
            try:
                reader = table.reader
            except DataError as error:
                table.unused_reason = str(error)
                continue
            if isinstance(reader, LabelTable):
                yield table, reader


def _matches_classes(column: Column, pairs: Sequence[tuple[str, str]]) -> bool:
    """Whether `column` mostly repeats the class, or is a one-to-one encoding of it. `pairs` are (cell, class name)."""
    counts = Counter((normalize_label(cell), name) for cell, name in pairs)
    if 2 * sum(count for (value, name), count in counts.items() if value == name) > len(pairs):
        return True
    values, names = map(set, zip(*counts, strict=True))
    return column.can_be_label and len(counts) == len(values) == len(names)


def check_tables_agree(dataset: DataSet, tables: Sequence[TableFile]) -> None:
    """Raises if a table labels the images of `dataset` differently from their directories."""
    classes: dict[Any, str] = {}
    for table, reader in _iter_label_tables(tables):
        classes = classes or {
            samples.image(index): samples.classes[label]
            for samples in dataset.parts.values()
            for index, label in enumerate(samples.labels.tolist())
        }
        pairs = [(row, classes[paths[0]]) for row, paths in reader.matches if len(paths) == 1 and paths[0] in classes]
        # The row numbers of an unrelated table match a few numbered files.
        if not pairs or (reader.image_column.is_integer and 2 * len(pairs) <= len(classes)):
            continue
        columns = [c for c in reader.columns if c.values and c.can_be_label and c not in reader.split_columns]
        matches = (_matches_classes(c, [(c.get_cell(row), name) for row, name in pairs]) for c in reader.columns)
        if columns and not any(matches):
            raise DataError(
                f"The classes of {dataset.name} could be its directories {format_names(dataset.classes)}, or come from "
                f"the columns {format_names(columns)} of {table.path}. To use the table, pass its path as the data, or "
                "pass --label-column. To use the directories, move the table out."
            )


def apply_split_tables(dataset: DataSet, tables: Sequence[TableFile], data_directory: Path) -> DataSet:
    """Holds out the images of unsplit data that an otherwise unused table assigns to validation or test."""
    if list(dataset.parts) != ["train"] or isinstance(dataset.train.source, np.ndarray):
        return dataset
    assigned: dict[Any, str] = {}
    applied = []
    sources = list(dataset.sources)
    for table, reader in _iter_label_tables(tables):
        if not (splits := reader.read_splits()):
            continue
        table_splits = dict(zip(reader.resolve_paths(splits), splits, strict=True))
        if table_splits.keys().isdisjoint(list[Any](dataset.train.source)):
            continue
        # The ids of a competition's `test.csv` match `train/1.png` where its own images are absent.
        has_test_ids = table.split == "test" and reader.image_column.is_integer
        if has_test_ids and all(find_split_name(path.parent.name) == "train" for path in table_splits):
            continue
        for path, split in table_splits.items():
            if assigned.setdefault(path, split) != split:
                raise DataError(f"{table.path} and another table put {path} in different splits. Move one table out.")
        sources.append(f"{table.path.relative_to(data_directory).as_posix()}: splits only.")
        applied.append(table)
    if not {"validation", "test"} & {*assigned.values()}:
        return dataset
    for table in applied:
        table.unused_reason = ""
    row_splits = np.array([assigned.get(path, "train") for path in dataset.train.source])
    subsets: dict[str, Any] = {split: dataset.train.take(row_splits == split) for split in SPLIT_NAMES}
    return replace(dataset, sources=tuple(sources), **subsets)
