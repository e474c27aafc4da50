"""Infers the task from a table's label columns, or raises where they fit several."""

import re
from collections.abc import Collection, Sequence

from lamina.data.readers.csv_table import CLASS_WORDS, LABEL_KEYS, Column, Row, Table
from lamina.data.readers.label_values import (
    find_fraction,
    find_missing_markers,
    is_mostly_unique,
    make_ambiguity_error,
    normalize_label,
    parse_boolean,
)
from lamina.data.readers.numbers import is_number, may_be_index_pairs
from lamina.data.readers.tag_lists import find_tag_list
from lamina.data.readers.target_cells import is_indicator, is_tag_column

_MAX_QUANTITY_CLASS_COUNT = 20
_MIN_NUMERIC_FRACTION = 0.8  # of the distinct cells; the others are then reported as errors
_NUMBER_WITH_UNIT = re.compile(r"(?P<prefix>[$€£¥]?)\s?(?P<number>[-+]?[\d.,]{1,30})\s?(?P<suffix>[^\d\s.,%]{0,8})")
_CLASSES = {"classification": "class names"}
_TAGS, _QUANTITIES = {"multilabel": "lists of tags"}, {"regression": "quantities"}


def _get_labels(column: Column) -> list[str]:
    labels = set(map(normalize_label, column.values))
    return sorted(labels - find_missing_markers(labels))


def _find_fraction(labels: Collection[str]) -> str | None:
    if fraction := find_fraction(labels):
        return fraction
    return next((label for label in labels if "." in label), None) if all(map(is_number, labels)) else None


def is_numeric(column: Column) -> bool:
    """Whether nearly every cell that is not missing is a number."""
    labels = _get_labels(column)
    return sum(map(is_number, labels)) > _MIN_NUMERIC_FRACTION * len(labels)


def has_fraction(column: Column) -> bool:
    """Whether `column` is numeric, and has a value that is not an integer."""
    return _find_fraction(_get_labels(column)) is not None


def has_multiple_marks(columns: Sequence[Column], rows: Sequence[Row]) -> bool:
    """Whether some row is true in two of the 0/1 `columns`."""
    true_values = {value for column in columns for value in column.values if parse_boolean(value)}
    return any(sum(column.get_cell(row) in true_values for column in columns) > 1 for row in rows)


def infer_table_task(table: Table, columns: Sequence[Column], rows: Sequence[Row], *, is_explicit: bool) -> str:
    """`is_explicit` says that the user has selected `columns`, which settles a few ambiguous labels as classes."""
    if len(columns) == 1:
        return _infer_column_task(table, columns[0], rows, is_explicit)
    if all(map(is_indicator, columns)):
        return "multilabel" if has_multiple_marks(columns, rows) else "classification"
    if not all(map(is_numeric, columns)):
        return "classification"
    labels = [label for column in columns for label in _get_labels(column)]
    if all(column.has_quantity_name for column in columns) or any(map(has_fraction, columns)):
        return "regression"
    example = next((label for label in labels if parse_boolean(label) is None), labels[0])
    evidence = f"The label columns of {table.path} have integers such as {example}"
    raise make_ambiguity_error(evidence, _QUANTITIES | {"multilabel": "0/1 columns, after you correct such cells"})


def _infer_column_task(table: Table, column: Column, rows: Sequence[Row], is_explicit: bool) -> str:
    labels = _get_labels(column)
    row_count = sum(bool(column.get_cell(row)) for row in rows)
    has_few_values = len(labels) <= min(_MAX_QUANTITY_CLASS_COUNT, max(3, row_count // 2))
    prefers_classes = is_explicit and has_few_values

    def make_error(label: str, readings: dict[str, str]) -> Exception:
        line = next(row.line for row in rows if normalize_label(column.get_cell(row)) == label)
        return make_ambiguity_error(
            f"Row {line} of {table.path} has {label[:80]!r} in column {str(column)!r}", readings
        )

    if not labels:
        return "classification"
    if is_tag_column(column) and not has_fraction(column) and all(cell.startswith("[") for cell in column.values):
        return "multilabel"
    if (fraction := _find_fraction(labels)) and is_numeric(column):
        if may_be_index_pairs(column.values) and not column.has_quantity_name:
            raise make_error(fraction, _TAGS | {"regression": "numbers with a decimal comma"})
        has_class_name = bool(column.words & CLASS_WORDS) and not column.has_quantity_name
        if has_class_name and prefers_classes:
            return "classification"
        if has_class_name and (has_few_values or column.words & {"class", "category"}):
            raise make_error(fraction, _QUANTITIES | _CLASSES)
        return "regression"
    if (column.has_quantity_name or not has_few_values) and not prefers_classes and _have_one_unit(labels, column):
        raise make_error(labels[0], {"regression": "quantities, after you remove the unit"} | _CLASSES)
    if tag_list := find_tag_list(labels, is_tag_column=is_tag_column(column)):
        if all(map(is_number, labels)):  # 1 200
            raise make_error(tag_list.example, _TAGS | {"regression": "numbers with thousands separators"})
        if tag_list.is_evident:
            return "multilabel"
        if not prefers_classes:
            raise make_error(tag_list.example, _TAGS | _CLASSES)
    elif fraction and not prefers_classes:
        raise make_error(fraction, _QUANTITIES | _CLASSES)
    elif not is_explicit and is_mostly_unique(len(labels), row_count) and (example := _find_rare_list(labels)):
        raise make_error(example, _TAGS | _CLASSES)
    if all(re.fullmatch(r"-?\d{1,18}( ?%)?", label) for label in labels):
        return _infer_integer_task(table, column, labels, row_count, is_explicit)
    return "classification"


def _have_one_unit(labels: Collection[str], column: Column) -> bool:
    """Whether the labels are numbers with one currency sign or suffix, as `$12` or `1,5 kg`, and not names as `3a`."""
    units = set()
    for label in labels:
        if not (match := _NUMBER_WITH_UNIT.fullmatch(label)) or not is_number(match["number"]):
            return False
        units.add((match["prefix"], match["suffix"]))
    has_measurements = column.has_quantity_name or any(re.search(r"\d[.,]\d", label) for label in labels)
    return has_measurements and len(units) == 1 and units != {("", "")}


def _find_rare_list(labels: Collection[str]) -> str | None:
    """Returns a label of several words, if most have several and they share words: tags too rare to show a pattern."""
    word_lists = [words for label in labels if len(words := re.findall(r"[^\s,]+", label)) > 1]
    words = [word for word_list in word_lists for word in word_list]
    is_shared = 2 * len(word_lists) > len(labels) and len(set(words)) < 0.75 * len(words)
    return next(label for label in labels if re.search(r"[\s,]", label)) if is_shared else None


def _infer_integer_task(table: Table, column: Column, labels: Sequence[str], row_count: int, is_explicit: bool) -> str:
    if column.words & {"class", "category"} or (is_explicit and column.key in LABEL_KEYS) or column.is_boolean:
        return "classification"
    is_quantity = column.has_quantity_name or labels[-1].endswith("%")
    if is_quantity and len(labels) > _MAX_QUANTITY_CLASS_COUNT:
        return "regression"
    numbers = [int(label.rstrip(" %")) for label in labels]
    # Class indices are dense even where each has one image.
    if is_quantity or (max(numbers) - min(numbers) >= 2 * len(numbers) and is_mostly_unique(len(numbers), row_count)):
        evidence = f"{str(column)!r} in {table.path} has {len(numbers):,} distinct integers in {row_count:,} rows"
        raise make_ambiguity_error(evidence, _QUANTITIES | {"classification": "class ids"})
    return "classification"
