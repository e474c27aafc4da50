"""A table that gives the label of each image file."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from lamina.data.formats import is_image_file
from lamina.data.limits import MAX_COLUMNS
from lamina.data.names import find_affixed_names, find_split_name, parse_split_name, partition_split_affix
from lamina.data.readers.csv_table import (
    ID_KEYS,
    MASK_WORDS,
    Column,
    ColumnOptions,
    NoLabelsError,
    Row,
    Table,
    find_column,
    format_columns,
    make_columns,
)
from lamina.data.readers.image_index import ImageIndex, collect_suffixes, split_path
from lamina.data.readers.label_columns import Annotations, read_annotations
from lamina.data.readers.label_values import make_ambiguity_error
from lamina.data.readers.split_columns import assign_splits, check_no_unused_split, select_split_columns
from lamina.data.samples import Array
from lamina.errors import DataError
from lamina.formatting import format_names

_SAMPLE_ROW_COUNT = 50
_MAX_CONFLICT_FRACTION = 0.05
"""Up to this fraction, images with two labels are labeling errors, which the audit reports."""


class NoImagesError(NoLabelsError):
    """A table that names no image, such as a training log or a list of class names."""


class MissingImagesError(NoImagesError):
    """A table that has a column of image names, none of which matches a file."""


class TableContents(NamedTuple):
    """The image and annotations of each row, a description of the images' columns, and the skipped rows."""

    rows: Sequence[Row]
    images: Array | list[Path]
    annotations: Annotations
    image_description: str
    skipped: Sequence[tuple[str, str]] = ()


class LabelTable:
    """A table with a column of image files. `split` is that of the whole table, if its name or directory gives one."""

    def __init__(self, table: Table, index: ImageIndex, split: str | None, options: ColumnOptions) -> None:
        self.table, self.index, self.split, self.options = table, index, split, options
        for line, cells in table.preview:
            if len(cells) > MAX_COLUMNS:
                raise table.make_error(line, f"has more than {MAX_COLUMNS} columns, the limit", "Remove unused ones")
        self.header, first_line = self._find_header()
        self.all_rows = [row for row in table.iter_rows() if row.line >= first_line and row.cells != self.header]
        if not self.all_rows:
            raise NoImagesError(f"{table.path} has only a header. Add a row for each image.")
        table.check_widths(self.all_rows, len(self.header) or len(self.all_rows[0].cells))
        self.all_columns = make_columns(self.header, self.all_rows)
        self.image_column = self._select_image_column()

    def _find_header(self) -> tuple[list[str], int]:
        """Returns the header, if any, and the first line of data. Lines above the header are ignored."""
        preview = self.table.preview
        rows = [row for row in preview if sum(map(bool, row.cells)) > 1] or preview
        if rows[0].line == 0:  # the keys of a JSON Lines file
            return rows[0].cells, 1
        header_indices = []
        for index, (line, cells) in enumerate(rows):
            columns = make_columns(cells, [])
            # A data row may have such words too: `image_001.png,y`.
            has_image = any(
                column.key in ID_KEYS or (column.has_image_name and not any(map(str.isdigit, str(column))))
                for column in columns
                if not self._is_file_name(str(column))
            )
            has_label = any(column.has_label_name for column in columns)
            if (has_image or has_label) and not any(map(self._is_file_name, cells)):
                starts_with_image = index == 0 and len(cells) == len(rows[-1].cells) and columns[0].has_image_name
                if has_image and (has_label or starts_with_image):
                    return cells, line + 1
                header_indices.append(index)
        first = next((index for index, row in enumerate(rows) if any(map(self.index.find_paths, row.cells))), 1)
        # Rows whose image is missing may lie between the header and the first image.
        line, cells = rows[max((index for index in header_indices if index < first), default=0)]
        is_numeric_header = cells[0].lower() == "id"  # `id,0,1,2` beside `0.png`
        if (first == 0 and not is_numeric_header) or any(map(self._is_file_name, cells)):
            return [], line
        return cells, line + 1

    def _is_file_name(self, cell: str) -> bool:
        return "." in cell and is_image_file(self.table.path.parent / PureWindowsPath(cell).name)

    def _select_image_column(self) -> Column:
        table, options = self.table, self.options
        sample = self.all_rows[:: len(self.all_rows) // _SAMPLE_ROW_COUNT + 1]
        if options.image_column is not None:
            columns = [table.get_column(self.all_columns, options.image_column, "--image-column")]
        else:
            reserved = [find_column(self.all_columns, name) for name in options.label_columns]
            columns = [c for c in self.all_columns if c.values and c not in reserved and not c.has_label_name]
            columns = [column for column in columns if not column.words & MASK_WORDS]
        cells = {column: [column.get_cell(row) for row in sample] for column in columns}
        file_columns = [column for column in columns if any(map(self._is_file_name, cells[column]))]
        # Matching file names exclude the other columns, which would require listing the directory.
        if any(self.index.find_paths(cell) for column in file_columns for cell in cells[column]):
            columns = file_columns
        matches = {column: [tuple(self.index.find_paths(cell)) for cell in cells[column]] for column in columns}
        match_counts = {column: len(set(matches[column]) - {()}) for column in columns}
        # A row number, a class index or a coordinate matches `1.png` by accident.
        named_columns = file_columns + [column for column in columns if column.has_image_name]
        if not any(match_counts.values()):
            root, (line, first_cells) = self.index.root, self.all_rows[0]
            problem = f"names no image in or below {root.path}, nor do the others: {format_names(first_cells)}"
            if example := next(root.iter_images(), None):
                problem += f". The images have paths such as {example.relative_to(root.path).as_posix()!r}"
            has_ids = {"id", "label"} <= {column.key for column in self.all_columns}
            error_type = MissingImagesError if named_columns or has_ids else NoImagesError
            raise error_type(table.make_error(line, problem, "Correct the names, or put the table beside the images"))
        if options.image_column is not None:
            return columns[0]

        def is_accidental(column: Column) -> bool:
            if not column.is_integer:
                return False
            if column.has_image_name:
                return bool(file_columns)
            return bool(named_columns) or column.has_metadata_name or column.name == ""

        candidates = [column for column in columns if match_counts[column] and not is_accidental(column)]
        max_count = max((match_counts[column] for column in candidates), default=0)
        for is_preferred in (
            lambda column: column.has_image_name,
            lambda column: 2 * match_counts[column] > max_count,
            lambda column: not column.is_integer,
        ):
            candidates = list(filter(is_preferred, candidates)) or candidates
        # `file_name` may be ambiguous where `path` is not.
        candidates.sort(key=lambda column: (-match_counts[column], sum(map(len, matches[column]))))
        if candidates and all(
            not first or not second or set(first) <= set(second)
            for column in candidates[1:]
            for first, second in zip(matches[candidates[0]], matches[column], strict=True)
        ):
            return candidates[0]
        matching = [column for column in columns if match_counts[column]]
        unmatched = [column for column in dict.fromkeys(named_columns) if not match_counts[column]]
        raise DataError(
            f"It is unclear which column of {table.path} names the images: files match the "
            f"{format_columns(candidates or matching)}, which may be by accident"
            + (f", and none match the {format_columns(unmatched)}" if unmatched else "")
            + ". Select one with --image-column."
        )

    @cached_property
    def matches(self) -> list[tuple[Row, list[Path]]]:
        """Each row, with the files that it could name."""
        suffixes = collect_suffixes(split_path(cell)[:-1] for cell in self.image_column.values)
        find_paths = partial(self.index.find_paths, split=self.split, column_suffixes=suffixes)
        return [(row, find_paths(self.image_column.get_cell(row))) for row in self.all_rows]

    @cached_property
    def rows(self) -> list[Row]:
        """The rows that name an image. A row of totals must not count as a value of its columns."""
        return [row for row, paths in self.matches if paths]

    @cached_property
    def columns(self) -> list[Column]:
        """The columns of `rows`, without the image column."""
        columns = self.all_columns if len(self.rows) == len(self.all_rows) else make_columns(self.header, self.rows)
        return [column for column in columns if column.index != self.image_column.index]

    @cached_property
    def split_columns(self) -> list[Column]:
        """The split columns of a table that is not read for its labels."""
        columns = [column for column in self.columns if not column.has_label_name]
        if (name := self.options.split_column) is not None and not find_column(columns, name):
            return []
        split_columns = select_split_columns(self.table, columns, self.rows, self.options)
        check_no_unused_split(self.table, columns, split_columns, self.options)
        return split_columns

    def read_splits(self) -> list[str] | None:
        """The split of each row, from `split_columns` or the table's name."""
        if self.split_columns:
            return assign_splits(self.table, self.split_columns, self.rows)
        return [self.split] * len(self.rows) if self.split else None

    def resolve_paths(self, splits: Sequence[str] | None) -> list[Path]:
        """The image of each row. Its split decides between `train/1.png` and `test/1.png`."""
        resolved = []
        first_cells: dict[Path, str] = {}
        for index, (row, paths) in enumerate(match for match in self.matches if match[1]):
            cell = self.image_column.get_cell(row)
            if len(paths) > 1 and splits:
                paths = self.index.find_paths(cell, splits[index])
            if len(paths) > 1:
                raise self.table.make_error(row.line, f"could mean any of {format_names(paths)}", "Write the full path")
            if (first := first_cells.setdefault(paths[0], cell)) != cell:
                (left, right), *pairs = zip(reversed(split_path(first)), reversed(split_path(cell)), strict=False)
                is_same_name = left.startswith(right) or right.startswith(left)  # One may lack the suffix.
                if not is_same_name or any(left != right for left, right in pairs):
                    problem = f"has {cell[:200]!r} and another has {first[:200]!r}, but only {paths[0]} exists"
                    raise self.table.make_error(row.line, problem, "Write the paths relative to the table")
            resolved.append(paths[0])
        return resolved

    def read_contents(self) -> TableContents:
        """The rows whose image exists."""
        if not self.rows:
            raise NoImagesError(f"{self.table.path} names no image below {self.index.root.path}. Correct its paths.")
        has_repeats = len(self.rows) - len(self.image_column.values) > _MAX_CONFLICT_FRACTION * len(self.rows)
        annotations = read_annotations(
            self.table, self.columns, self.rows, self.options, has_repeated_images=has_repeats
        )
        paths = self.resolve_paths(annotations.splits)
        if self.options.task is None:
            self._check_single_label(paths, annotations.labels)
        may_use_directories = not (annotations.splits or self.split) and self.options.split_column is None
        if may_use_directories and (splits := self._find_directory_splits(paths, annotations.labels)):
            description = f"{annotations.description}; splits from the images' directories"
            annotations = annotations._replace(splits=splits, description=description)
        skipped = []
        for row, matches in self.matches:
            if not matches:
                cell = self.image_column.get_cell(row)
                error = self.table.make_error(row.line, f"names {cell!r}, which does not exist", "Check the name")
                skipped.append((cell, str(error)))
        description = f"images from {format_columns([self.image_column])}"
        return TableContents(self.rows, paths, annotations, description, skipped)

    def _check_single_label(self, paths: Sequence[Path], labels: Sequence[str | None]) -> None:
        first_labels: dict[Path, str] = {}
        conflicts: defaultdict[Path, set[str]] = defaultdict(set)
        for path, label in zip(paths, labels, strict=True):
            if label and (first := first_labels.setdefault(path, label)) != label:
                conflicts[path] |= {first, label}
        if len(conflicts) > max(2, _MAX_CONFLICT_FRACTION * len(first_labels)):
            path, names = next(iter(conflicts.items()))
            example = f"{path.name} has {format_names(sorted(names))}"
            evidence = f"{self.table.path} gives {len(conflicts):,} images several labels ({example})"
            readings = {"multilabel": "a row for each tag", "classification": "conflicting labels, which are reported"}
            raise make_ambiguity_error(evidence, readings)

    def _find_directory_splits(self, paths: Sequence[Path], labels: Sequence[str | None]) -> list[str] | None:
        """The splits of a table that lists both `train/1.png` and `test/1.png`."""
        root = self.index.root.path
        parents = [os.path.split(path)[0] for path in paths]  # several times as fast as Path.parent
        components = {
            parent: path.relative_to(root).parts if (path := Path(parent)).is_relative_to(root) else path.parts[-2:]
            for parent in set(parents)
        }
        names = set().union(*components.values()) - set(labels)
        name_splits = {name: parse_split_name(name) for name in names}
        for name in find_affixed_names([name for name in names if partition_split_affix(name)[0]]):
            name_splits[name] = find_split_name(partition_split_affix(name)[0])
        splits = {parent: next(filter(None, map(name_splits.get, chain)), None) for parent, chain in components.items()}
        if "train" not in splits.values() or not {"validation", "test"} & {*splits.values()}:
            return None
        return [splits[parent] or "train" for parent in parents]
