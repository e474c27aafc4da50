"""Reads a class for each row of a table, from one column or from one-hot columns."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lamina.data.formats import is_image_file
from lamina.data.names import find_affixed_names, find_spelling_conflict, normalize_name
from lamina.data.readers.csv_table import Column, Row, Table, format_columns
from lamina.data.readers.label_values import (
    AMBIGUOUS_MARKERS,
    NUMBER,
    find_fraction,
    find_missing_markers,
    find_sentinel,
    make_task_error,
    normalize_label,
    parse_boolean,
)
from lamina.formatting import format_names

MASK_REMEDY = (
    "Put the images in images/ and their masks in masks/ without the table, or select classes with --label-column"
)


def read_one_hot(
    table: Table, columns: Sequence[Column], rows: Sequence[Row], *, is_explicit: bool
) -> list[str | None]:
    """Returns the name of the column that each row marks."""
    names = {column.index: normalize_name(column) for column in columns}
    missing_names = find_missing_markers(names.values())
    booleans = {value: parse_boolean(value) for column in columns for value in column.values}
    missing_values = find_missing_markers({*booleans, "", "0"}) - {"0"}
    labels: list[str | None] = []
    for row in rows:
        cells = {index: cell for index, cell in enumerate(row.cells) if index in names and cell not in missing_values}
        if invalid := [cell for cell in cells.values() if booleans[cell] is None]:
            problem = f"has {invalid[0][:40]!r} in the one-hot {format_columns(columns)}"
            raise table.make_error(row.line, problem, "Write 0 or 1, or pass --label-column once")
        active = [names[index] for index, cell in cells.items() if booleans[cell]]
        if len(active) > 1:
            remedy = "Pass --task multilabel, or select one column, or some that are one-hot, with --label-column"
            raise make_task_error(f"Row {row.line} of {table.path} marks {format_names(active)}", "multilabel", remedy)
        if cells and not active and not is_explicit:
            problem = f"marks none of the {format_columns(columns)}: it is unlabeled, of another class, or has no tag"
            remedy = (
                "Skip such rows by passing --label-column for each one-hot column, add a column for that class, or "
                "pass --task multilabel"
            )
            raise table.make_error(row.line, problem, remedy)
        labels.append(active[0] if active and active[0] not in missing_names else None)
    return labels


def read_classes(table: Table, column: Column, rows: Sequence[Row], *, is_explicit: bool) -> list[str | None]:
    """Returns each row's class. `is_explicit` says that the user has selected `column`."""
    names = {value: normalize_label(value) for value in column.values}
    missing = find_missing_markers(set(names.values()))
    labels = [None if (name := names.get(column.get_cell(row))) in missing else name for row in rows]
    first_lines: dict[str, int] = {}
    for row, label in zip(rows, labels, strict=True):
        if label:
            first_lines.setdefault(label, row.line)
    for label, line in first_lines.items():
        if "\n" in label:
            raise table.make_error(line, "has a line break in its label", "Correct the row or remove it")
        if label in AMBIGUOUS_MARKERS:
            problem = f"has the label {label!r}, which is either a missing value or a class"
            raise table.make_error(line, problem, "Empty such cells to skip their rows, or rename the class")
    if first_lines and all(
        "." in label and is_image_file(table.path.parent / Path(label).name) for label in first_lines
    ):
        label, line = next(iter(first_lines.items()))
        evidence = f"Row {line} of {table.path} has the image {label[:80]!r} in column {str(column)!r}"
        raise make_task_error(evidence, "segmentation", MASK_REMEDY)
    if not is_explicit:
        _check_ambiguous_classes(table, column, Counter(filter(None, labels)), first_lines)
    if conflict := find_spelling_conflict(first_lines) or _find_equal_fractions(first_lines):
        problem = f"has the label {conflict[1]!r} where others have {conflict[0]!r}"
        raise table.make_error(first_lines[conflict[1]], problem, "Use one spelling")
    return labels


def _find_equal_fractions(labels: dict[str, int]) -> tuple[str, str] | None:
    spellings: dict[float, str] = {}
    for label in filter(NUMBER.fullmatch, labels if find_fraction(labels) else ()):
        if (first := spellings.setdefault(float(label.replace(",", ".")), label)) != label:
            return first, label
    return None


def _check_ambiguous_classes(table: Table, column: Column, counts: Counter[str], first_lines: dict[str, int]) -> None:
    """Raises for labels that may be missing values or contain the split."""
    remedy = f"To read such labels as classes, pass --label-column {str(column)!r}"
    if affixed := find_affixed_names(counts):
        problem = f"has one of the labels {format_names(affixed)}, which are either classes or include the split"
        raise table.make_error(first_lines[affixed[0]], problem, f"Move a split to a column 'split'. {remedy}")
    if sentinel := find_sentinel(counts):
        # -1, 0 and 1 in similar proportions are a symmetric scale.
        is_scale = counts.keys() == {"-1", "0", "1"} and 3 * max(counts.values()) <= 4 * min(counts.values())
        if not is_scale:
            problem = f"has the label {sentinel}, which is either a missing value or a class"
            raise table.make_error(first_lines[sentinel], problem, f"Empty such cells to skip their rows. {remedy}")
