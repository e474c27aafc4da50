"""`open_data`, which detects the format of a data set, calls its reader, and reports the files that are unused."""

import os
import re
import stat
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lamina.data.file_listing import Directory
from lamina.data.names import find_split_name, normalize_name
from lamina.data.readers.arrays import assemble_arrays, inherit_task, read_arrays, read_npz
from lamina.data.readers.csv_table import TABLE_SUFFIXES, ColumnOptions, NoLabelsError
from lamina.data.readers.directories import LayoutError, MasksError, read_class_directories
from lamina.data.readers.downloads import SOURCES, download_dataset
from lamina.data.readers.idx_cifar import CIFAR_BATCH, IDX_IMAGES, read_cifar_set, read_idx_set
from lamina.data.readers.image_index import ImageIndex
from lamina.data.readers.label_csv import MissingImagesError, NoImagesError
from lamina.data.readers.map_dataset import MapDataset, is_map_dataset, read_map_dataset
from lamina.data.readers.mask_directories import read_mask_directories
from lamina.data.readers.split_columns import NO_SPLIT_COLUMN
from lamina.data.readers.table_sets import (
    TableFile,
    apply_split_tables,
    check_tables_agree,
    find_tables,
    iter_primary_sets,
    read_tables,
    select_tables,
)
from lamina.data.readers.unused_files import UsedFiles
from lamina.data.samples import TASK_NAMES, DataSet, LabeledImages, Samples
from lamina.errors import DataError, SettingsError
from lamina.filesystem import expand_user_path, get_cache_directory
from lamina.formatting import format_names

DataLike = str | os.PathLike[str] | tuple[Any, Any] | MapDataset | Mapping[str, Any] | DataSet | None

DIGITS_DIRECTORY = Path(__file__).parents[1] / "digits"
_FORMATS = "a directory of class directories, a CSV file of labels or pixels, an npz file, or IDX or CIFAR files"


def open_data(
    data: DataLike = None,
    *,
    group_by: str | None = None,
    image_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    split_column: str | None = None,
    task: str | None = None,
    target_names: Sequence[str] = (),
    ignore_index: int | str | None = None,
) -> DataSet:
    """Opens a path, a name such as `mnist`, data in memory, or for None the embedded digits.

    Data in memory is `(images, labels)`, where the images may be paths; a map-style data set of (image, label) pairs
    without normalization or random transforms; or a dictionary of either by split. Image files are decoded later.
    `group_by` is `folder`, a column of the labels CSV, or a regular expression to search for in each file name.
    `image_column`, `label_column` and `split_column` select a table's columns by name, or by number from 1 if it
    has no header. Several label columns are one-hot, tags or numeric targets, and `split_column="none"` uses no split
    column. `task` is inferred by default. `target_names` are the tags or quantities that a model expects: they select
    a table's columns. `ignore_index` is the mask value or class that is neither trained on nor scored.
    """
    if task not in (None, *TASK_NAMES):
        raise SettingsError(f"task cannot be {task!r:.60}. It must be one of {format_names(TASK_NAMES)}.")
    ignored = None if ignore_index is None else str(ignore_index)
    label_columns = (label_column,) if isinstance(label_column, str) else tuple(label_column or ())
    options = ColumnOptions(image_column, label_columns, split_column, group_by, task, tuple(target_names), ignored)
    if isinstance(data, str | os.PathLike):
        try:
            dataset = _open_path(data, options)
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or data}: {error.strerror}. Check the path.") from error
    else:
        _check_no_column_options(options, "the data")
        if data is None:
            dataset = replace(_open_directory(DIGITS_DIRECTORY, options), name="the embedded digits", sources=())
        else:
            dataset = data if isinstance(data, DataSet) else _open_in_memory(data, options)
    if task not in (None, dataset.train.task):
        raise DataError(
            f"{dataset.name} holds {dataset.train.task} data, but the task is {task}. Pass other data, or change "
            "--task or the model."
        )
    if ignored is not None and dataset.train.task != "segmentation":
        raise SettingsError(f"--ignore-index applies only to masks, and {dataset.name} has none. Omit it.")
    if group_by is None:
        return dataset
    grouped: dict[str, Any] = {name: _assign_groups(samples, group_by) for name, samples in dataset.parts.items()}
    return replace(dataset, **grouped)


def _check_no_column_options(options: ColumnOptions, name: object) -> None:
    values = {"image": options.image_column, "label": options.label_columns or None, "split": options.split_column}
    if flags := " and ".join(f"--{role}-column" for role, value in values.items() if value is not None):
        raise SettingsError(f"{flags} cannot apply, since {name} is not read from a table. Omit {flags}.")


def _open_in_memory(data: Any, options: ColumnOptions) -> DataSet:
    splits: dict[str, LabeledImages] = {}
    sources: list[str] = []
    classes: dict[str, None] = {}
    items = (data if isinstance(data, Mapping) else {"train": data}).items()
    for key, value in sorted(items, key=lambda item: find_split_name(str(item[0])) != "train"):
        split = find_split_name(str(key))
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        # `(train_set, test_set)` is not `(images, labels)`.
        is_valid = not any(map(_has_pairs, value)) if is_pair else is_map_dataset(value)
        if split is None or split in splits or not is_valid:
            raise DataError(
                "Pass the data as a path, (images, labels), a map-style data set, or a dictionary of those with the "
                f"keys 'train', 'validation' and 'test', not {type(value).__name__} under {key!r}."
            )
        if is_pair:
            splits[split] = read_arrays(value[0], value[1], f"the {split} data", sources, inherit_task(options, splits))
        else:
            splits[split], class_names = read_map_dataset(
                value, f"the {split} data", sources, inherit_task(options, splits)
            )
            classes |= dict.fromkeys(class_names)
    return assemble_arrays("arrays", splits, list(classes), options, sources=sources)


def _has_pairs(value: Any) -> bool:
    return is_map_dataset(value) and not isinstance(value, list) and len(value) > 0 and isinstance(value[0], tuple)


def _open_path(data: str | os.PathLike[str], options: ColumnOptions) -> DataSet:
    path = expand_user_path(data)
    try:
        mode = path.stat().st_mode  # Path.is_dir would report an inaccessible path as absent.
    except FileNotFoundError, NotADirectoryError, ValueError:
        mode = 0
    if stat.S_ISDIR(mode):
        return _open_directory(path, options)
    if not stat.S_ISREG(mode):
        if data not in SOURCES:
            raise DataError(f"There is no file or directory {path}. Check it, or pass one of {format_names(SOURCES)}.")
        name = str(data)
        _check_no_column_options(options, name)
        files = download_dataset(name, get_cache_directory() / "datasets" / name)
        return _open_binary(name, files) or _open_directory(files[0].parent, options)
    if path.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):
        table = TableFile(path, ImageIndex(Directory(path.parent)), None, options)
        dataset = read_tables(str(path), [table], path.parent)
        # The table's own directory may be a home directory, so only the directories of its images are listed.
        used = UsedFiles(table.paths, f"in no row of {path.name}")
        unused = [entry for parent in used.directories for entry in used.find_unused_images(Directory(parent))]
        return replace(dataset, skipped=(*dataset.skipped, *unused))
    _check_no_column_options(options, path)
    if path.suffix.lower() == ".npz":
        return read_npz(path, options)
    if binary_dataset := _open_binary(str(path), [path]):
        return binary_dataset
    remedy = "Unpack it first" if path.suffix.lower() in (".zip", ".tar", ".tgz", ".gz", ".7z") else f"Pass {_FORMATS}"
    raise DataError(f"{path} is not a data set that lamina reads. {remedy}.")


def _open_binary(name: str, files: list[Path]) -> DataSet | None:
    if idx := [path for path in files if IDX_IMAGES.search(path.name)]:
        return read_idx_set(name, idx, SOURCES[name].classes if name in SOURCES else None)
    if cifar := [path for path in files if CIFAR_BATCH.match(path.name)]:
        return read_cifar_set(name, cifar)
    return None


def _open_directory(path: Path, options: ColumnOptions) -> DataSet:
    root = directory = Directory(path)
    if root.error:
        raise DataError(root.error)
    if options.task == "segmentation" and any(root.iter_images()):
        return _read_masks(root, options)
    tables: dict[Path, TableFile] = {}
    table_error = None
    while True:
        data_files = [directory.path / name for name in directory.file_names if _is_data_file(name)]
        if dataset := _open_binary(str(directory.path), data_files):
            _check_no_column_options(options, path)
            return dataset
        new_tables = [table for table in find_tables(directory, options) if table.path not in tables]
        tables |= {table.path: table for table in new_tables}
        for table_set in iter_primary_sets(new_tables):
            try:
                return _report_unused(read_tables(str(directory.path), table_set, path), root, [*tables.values()])
            except NoLabelsError as error:
                table_set[0].unused_reason = str(error)
                table_error = table_error or error
        if (inner := _find_archive_root(directory)) is None:
            break
        directory = inner
    if dataset := _read_labels(root, directory, [*tables.values()], options, table_error):
        return dataset
    _check_no_column_options(options, path)
    if len(archives := [path for path in data_files if path.suffix.lower() == ".npz"]) == 1:
        return read_npz(archives[0], options)
    if splits := [child.name for child in directory.image_children if find_split_name(child.name)]:
        raise DataError(
            f"{directory.path} has images but no labels: {format_names(splits)} are named like splits, and contain no "
            "class directories. Add those, or a labels CSV. If they are classes, rename them."
        )
    if directory.images or directory.image_children:
        raise DataError(f"{directory.path} has images but no labels. Pass {_FORMATS}.")
    details = [message for _, message in UsedFiles([], "unlabeled").find_unused(root, expects_classes=True)]
    raise DataError(" ".join([f"{directory.path} has no images. Pass {_FORMATS}.", *details[:3]]))


def _read_masks(root: Directory, options: ColumnOptions) -> DataSet:
    _check_no_column_options(options, root.path)
    return read_mask_directories(root, ignore_index=options.ignore_index, is_grouped=options.group_by == "folder")


def _read_labels(
    root: Directory, inner: Directory, tables: list[TableFile], options: ColumnOptions, table_error: DataError | None
) -> DataSet | None:
    """Reads the class directories in `inner`, or else `tables`. `table_error` is from a primary table, if any."""
    dataset = layout_error = None
    if (
        options.image_column is None
        and not options.label_columns
        and not (tables and options.task in ("multilabel", "regression"))
    ):
        try:
            dataset = read_class_directories(inner, root.path, is_grouped=options.group_by == "folder")
        except (LayoutError, MasksError) as error:
            layout_error = error
    if tables and (dataset is None or len(dataset.classes) == 1):
        try:
            return _report_unused(read_tables(str(root.path), select_tables(tables), root.path), root, tables)
        except NoImagesError as error:
            if isinstance(table_error, MissingImagesError) and (dataset or isinstance(layout_error, LayoutError)):
                raise table_error from None
            is_cause = isinstance(error, MissingImagesError) and isinstance(layout_error, LayoutError)
            table_error = error if is_cause else layout_error or table_error or error
        except NoLabelsError as error:
            table_error = layout_error if isinstance(layout_error, MasksError) else table_error or error
    if dataset is None:
        if isinstance(layout_error, MasksError) and options.task is None:
            return _read_masks(root, options)
        if failure := table_error or layout_error:
            raise failure
        return None
    check_tables_agree(dataset, tables)
    dataset = _report_unused(dataset, root, tables)
    if all(table.unused_reason for table in tables) and not (tables and options.split_column == NO_SPLIT_COLUMN):
        _check_no_column_options(options, root.path)
    return dataset


def _report_unused(dataset: DataSet, root: Directory, tables: list[TableFile]) -> DataSet:
    """Applies the splits of the remaining tables, and lists everything below `root` that is left out."""
    used_tables = [table for table in tables if not table.unused_reason]
    if used_tables:
        used = UsedFiles((path for table in used_tables for path in table.paths), "in no row of the tables used")
    else:
        paths = (path for samples in dataset.parts.values() for path in samples.source if isinstance(path, Path))
        used = UsedFiles(paths, "in no class directory")
    dataset = apply_split_tables(dataset, tables, root.path)
    skipped = [*dataset.skipped, *used.find_unused(root, expects_classes=not used_tables)]
    skipped += [(str(t.path), f"{t.path} is not used. {t.unused_reason}") for t in tables if t.unused_reason]
    return replace(dataset, skipped=tuple(skipped))


def _is_data_file(name: str) -> bool:
    return name.lower().endswith((*TABLE_SUFFIXES, ".npz")) or bool(IDX_IMAGES.search(name) or CIFAR_BATCH.match(name))


def _find_archive_root(directory: Directory) -> Directory | None:
    """Returns the only subdirectory with data, as left by extracting an archive, unless it is a class or a split."""
    candidates = directory.image_children or [c for c in directory.children if any(map(_has_data_file, c.iter_tree()))]
    if len(candidates) != 1:
        return None
    (inner,) = candidates
    children = inner.image_children
    if find_split_name(inner.name) and children and not any(find_split_name(child.name) for child in children):
        return None
    return inner if children or _has_data_file(inner) or not inner.images else None


def _has_data_file(directory: Directory) -> bool:
    return any(map(_is_data_file, directory.file_names))


def _assign_groups(samples: Samples, group_by: str) -> Samples:
    """Groups by the directory or the name of each file, unless the reader has assigned groups."""
    if samples.groups is not None:
        return samples
    paths = [image for index in range(len(samples)) if isinstance(image := samples.image(index), Path)]
    if len(paths) < len(samples):
        raise SettingsError("Only image files can be grouped. Split arrays yourself, and pass a validation split.")
    if group_by == "folder":
        return replace(samples, groups=np.array([normalize_name(path.parent.name) for path in paths]))
    try:
        pattern = re.compile(normalize_name(group_by))
    except re.error as error:
        raise SettingsError(f"group_by={group_by!r} is not a regular expression: {error}.") from error
    groups = []
    for path in paths:
        if not (match := pattern.search(normalize_name(path.name))):
            raise DataError(
                f"group_by={group_by!r} is neither a column nor found in the name of {path}. "
                "Pass 'folder', a column of the labels file, or a pattern such as '^(patient\\d+)_'."
            )
        groups.append("/".join(filter(None, match.groups())) or match.group())
    return replace(samples, groups=np.array(groups))
