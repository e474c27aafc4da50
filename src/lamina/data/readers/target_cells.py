"""Reads the targets of multi-label and regression data from a table's columns."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from lamina.data.limits import MAX_ARRAY_BYTES
from lamina.data.names import make_natural_sort_key, normalize_name
from lamina.data.readers.csv_table import Column, ColumnOptions, Row, Table, find_column, format_columns
from lamina.data.readers.label_values import (
    AMBIGUOUS_MARKERS,
    find_missing_markers,
    normalize_label,
    parse_boolean,
    unwrap_list,
)
from lamina.data.readers.numbers import NumberError, find_numeric_sentinel, parse_numbers
from lamina.data.readers.tag_lists import parse_tag_lists
from lamina.data.samples import Array, Targets
from lamina.errors import DataError
from lamina.formatting import format_names

_TAG_WORDS = {"tags", "genres", "attributes", "keywords", "findings"}


def is_tag_column(column: Column) -> bool:
    """Whether the name says that a cell lists tags."""
    return bool(column.words & _TAG_WORDS)


def _find_missing_cells(column: Column) -> set[str]:
    return {"", *(value for value in column.values if value in find_missing_markers({value, "0"}))}


def is_indicator(column: Column) -> bool:
    """Whether `column` is boolean, or has -1 for false and 1 for true."""
    return column.is_boolean or {*map(normalize_label, column.values - _find_missing_cells(column))} <= {"-1", "1"}


def make_tag_targets(tag_lists: Sequence[Collection[str] | None], known_tags: Sequence[str], name: object) -> Targets:
    """None is an unlabeled image. The columns are `known_tags`, then the other tags in natural order."""
    other_tags = {tag for tags in tag_lists for tag in tags or ()} - set(known_tags)
    names = (*known_tags, *sorted(other_tags, key=lambda tag: (make_natural_sort_key(tag), tag)))
    if 4 * len(tag_lists) * len(names) > MAX_ARRAY_BYTES:
        raise DataError(
            f"{name} has {len(names):,} tags for {len(tag_lists):,} images, past the limit of {MAX_ARRAY_BYTES // 4:,} "
            "pairs. Remove the rarest tags."
        )
    indices, values = (
        {tag: index for index, tag in enumerate(names)},
        np.zeros((len(tag_lists), len(names)), np.float32),
    )
    for row, tags in zip(values, tag_lists, strict=True):
        row[slice(None) if tags is None else [indices[tag] for tag in tags]] = np.nan if tags is None else 1
    return Targets("multilabel", names, values, absent_value=0)


def read_tags(
    table: Table, column: Column, rows: Sequence[Row], options: ColumnOptions, has_row_per_tag: bool
) -> Targets:
    """An empty cell is an image without tags, and a marker such as `#N/A` an unlabeled one."""
    if cell := next((cell for cell in sorted(column.values) if "\n" in cell), ""):
        raise _make_cell_error(table, column, rows, cell, "contains a line break", "Separate tags with bars")
    labels = {cell: normalize_name(unwrap_list(cell)) for cell in column.values}
    missing = (find_missing_markers(set(labels.values())) - {""} | AMBIGUOUS_MARKERS) - set(options.target_names)
    present = sorted(set(labels.values()) - missing - {""})
    if all(
        cell.endswith(("]", "}")) for cell, label in labels.items() if label not in missing
    ):  # lists delimit their items
        tags = {label: label.split("|") for label in present}
    else:
        tags = parse_tag_lists(
            present, options.target_names, is_tag_column=is_tag_column(column), has_row_per_tag=has_row_per_tag
        )
    # A spreadsheet writes the lone tag 3 as 3.0.
    tags = {label: [normalize_label(tag) for tag in names if tag] for label, names in tags.items()} | {"": []}
    return make_tag_targets(
        [tags.get(labels.get(column.get_cell(row), "")) for row in rows], options.target_names, table.path
    )


def _get_names(table: Table, columns: Sequence[Column], options: ColumnOptions) -> tuple[str, ...]:
    """A column that differs from one of `options.target_names` only in case or punctuation takes that name."""
    known_names = {find_column(columns, name): name for name in options.target_names}
    names = tuple(known_names.get(column) or normalize_name(column) for column in columns)
    if len(set(names)) < len(names):
        repeated = format_names({name for name in names if names.count(name) > 1})
        raise DataError(f"{table.path} has several label columns named {repeated}. Give each its own name.")
    return names


def _read_column(column: Column, rows: Sequence[Row], values: Mapping[str, float]) -> Array:
    return np.array([values.get(column.get_cell(row), np.nan) for row in rows], np.float32)


def _make_cell_error(
    table: Table, column: Column, rows: Sequence[Row], cell: str, problem: str, remedy: str
) -> DataError:
    line = next(row.line for row in rows if column.get_cell(row) == cell)
    return table.make_error(line, f"has {cell[:40]!r} in {format_columns([column])}, which {problem}", remedy)


def read_indicators(table: Table, columns: Sequence[Column], rows: Sequence[Row], options: ColumnOptions) -> Targets:
    """An empty cell is unknown if the table writes out false anywhere, and is otherwise false."""
    flags = {cell: parse_boolean(cell) for column in columns for cell in column.values - _find_missing_cells(column)}
    if False not in flags.values():
        flags |= {cell: False for cell in flags if normalize_label(cell) == "-1"}
    if False not in flags.values():
        flags[""] = False
    for column in columns:
        if invalid := sorted(cell for cell in column.values if flags.get(cell, False) is None):
            remedy = "Write 0 or 1, or empty the cell if the tag is unknown"
            raise _make_cell_error(table, column, rows, invalid[0], "is neither true nor false", remedy)
    values = {cell: float(bool(flag)) for cell, flag in flags.items()}
    return Targets(
        "multilabel",
        _get_names(table, columns, options),
        np.column_stack([_read_column(c, rows, values) for c in columns]),
    )


def read_values(table: Table, columns: Sequence[Column], rows: Sequence[Row], options: ColumnOptions) -> Targets:
    """A missing value becomes NaN."""
    arrays = []
    for column in columns:
        try:
            values = parse_numbers(column.values - _find_missing_cells(column), table.delimiter)
        except NumberError as error:
            raise _make_cell_error(table, column, rows, error.cell, str(error), error.remedy) from None
        if not options.label_columns and (sentinel := find_numeric_sentinel(values.values())) is not None:
            cell = next(cell for cell, value in values.items() if value == sentinel)
            remedy = f"Empty such cells if they are missing. To keep them, pass --label-column {str(column)!r}"
            raise _make_cell_error(table, column, rows, cell, "is either a missing value or a measurement", remedy)
        arrays.append(_read_column(column, rows, values))
    names = _get_names(table, columns, options)
    if len(options.label_columns) == len(options.target_names) == 1:  # the user has selected the model's only target
        names = options.target_names
    return Targets("regression", names, np.column_stack(arrays))


def merge_repeated_images(paths: Sequence[Path], indices: Sequence[int], targets: Targets) -> tuple[list[int], Targets]:
    """Returns the first of `indices` for each path, with the tags of all its rows."""
    positions: dict[Path, int] = {}
    first_positions = [positions.setdefault(paths[index], position) for position, index in enumerate(indices)]
    for position, first in enumerate(first_positions):
        if position != first:
            targets.values[first] = np.fmax(targets.values[first], targets.values[position])
    return [indices[position] for position in positions.values()], targets.take(list(positions.values()))
