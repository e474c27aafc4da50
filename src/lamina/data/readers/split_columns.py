"""Finds the columns that assign the rows of a table to train, validation and test."""

from collections.abc import Sequence

from lamina.data.names import find_split_name, map_split_names, parse_split_name
from lamina.data.readers.csv_table import Column, ColumnOptions, Row, Table, find_column
from lamina.data.readers.label_values import parse_boolean
from lamina.errors import DataError
from lamina.formatting import format_names

NO_SPLIT_COLUMN = "none"
_SPLIT_WORDS = {"split", "splits", "partition"}
_SUBSET_KEYS = {"set", "subset", "usage", "traintest", "trainval"}
_GENERIC_KEYS = {"phase", "part", "dataset", "fold"}
"""These also name ordinary attributes, such as the phase of a scan."""
_FLAG_WORDS = {
    *("is", "in", "for", "as", "to", "of", "on", "use", "used", "include", "included", "reserved", "selected", "keep"),
    *("flag", "only", "part", "set", "subset", "split", "data", "image", "images", "labels", "row", "sample", "model"),
    *("public", "private"),
}
"""Together with one split word, these form the name of a boolean split column."""
_NEGATIONS = {"not", "no", "non", "never", "exclude", "excluded", "omit", "omitted", "skip", "drop", "ignore"}
_CODE_WORDS = {"status", "group", "code", "role", "assignment", "fold", "or", "vs", "from", *_FLAG_WORDS, *_NEGATIONS}
_HELD_OUT_WORDS = {"unseen", "withheld", "held"}
_ATTRIBUTE_WORDS = {
    *("result", "outcome", "score", "positive", "negative", "passed", "failed", "grade", "level", "stage", "type"),
    *("site", "kit", "date", "year", "count", "id"),
}
"""These make `test_result` and `dev_stage` ordinary attributes."""
_IGNORE_REMEDY = f"If it is not a split, pass --split-column {NO_SPLIT_COLUMN}"


def select_split_columns(
    table: Table, columns: Sequence[Column], rows: Sequence[Row], options: ColumnOptions
) -> list[Column]:
    """Returns no column, one column of split names, or boolean columns with names such as `is_valid`."""
    if (name := options.split_column) is not None:
        if name.lower() == NO_SPLIT_COLUMN and not find_column(columns, name):
            return []
        column = table.get_column(columns, name, "--split-column")
        if not _is_flag(column) and not any(map(find_split_name, column.values)):
            raise _make_unnamed_error(table, column)
        return [column]

    flags = [column for column in columns if column.values and _is_flag(column) and _has_flag_name(column)]
    named = [column for column in columns if _has_split_names(column)]
    if explicit := [column for column in named if column.key == "split"]:
        return explicit[:1]
    if len(named) + bool(flags) > 1:
        assignments = [assign_splits(table, group, rows) for group in [*([column] for column in named), flags] if group]
        if any(assignment != assignments[0] for assignment in assignments):
            raise DataError(
                f"The columns {format_names(named + flags)} of {table.path} give different splits. "
                "Select one with --split-column."
            )
    if named:
        return named[:1]
    for column in flags:
        true_count = sum(bool(parse_boolean(column.get_cell(row))) for row in rows)
        if "valid" in column.words and 2 * true_count > len(rows):
            raise DataError(
                f"The column {column.name!r} of {table.path} is true in most rows, so it may mark either validation "
                f"rows or usable rows. For validation, pass --split-column {column.name!r}. {_IGNORE_REMEDY}."
            )
    if not flags and (unnamed := next(filter(_has_split_codes, columns), None)):
        raise _make_unnamed_error(table, unnamed)
    return flags


def check_no_unused_split(
    table: Table, columns: Sequence[Column], split_columns: Sequence[Column], options: ColumnOptions
) -> None:
    """Raises if one of `columns` is unused but may mark held-out rows, like `eval_status` or `not_for_training`."""
    if options.split_column is not None or not all(map(_is_flag, split_columns)):
        return
    for column in columns:
        other_words = {word for word in column.words if not find_split_name(word)}
        if (
            column not in split_columns
            and (other_words != column.words or column.words & _HELD_OUT_WORDS)
            and 1 < len(column.values) <= 5
            and not other_words & _ATTRIBUTE_WORDS
            and (column.is_boolean or column.is_integer or other_words <= _CODE_WORDS)
        ):
            if not (column.is_boolean and _is_flag(column)):
                raise _make_unnamed_error(table, column)
            rows = f"rows {'outside' if column.words & _NEGATIONS else 'of'} the {find_split_name(str(column))} split"
            raise DataError(
                f"The column {column.name!r} of {table.path} is either an attribute or marks the {rows}. "
                f"To split by it, pass --split-column {column.name!r}. {_IGNORE_REMEDY}."
            )


def _has_flag_name(column: Column) -> bool:
    """Whether the name says only that a row belongs to a split, like `is_valid` and `use_for_training`."""
    return len(words := column.words - _FLAG_WORDS) == 1 and find_split_name(words.pop()) is not None


def _is_flag(column: Column) -> bool:
    """Whether `column` can be read as a boolean split column. An invalid value must not hide one that is so named."""
    has_few_values = len(column.values) <= 5 and not any(map(find_split_name, column.values))
    has_split_word = find_split_name(column.name or "") is not None
    return has_split_word and (column.is_boolean or (has_few_values and _has_flag_name(column)))


def _has_split_names(column: Column) -> bool:
    if column.words & _SPLIT_WORDS or column.key in _SUBSET_KEYS | _GENERIC_KEYS:
        return any(map(find_split_name, column.values))
    if len(column.values) > 10:
        return False
    # `train` alone may be a vehicle, and `valid` alone a status.
    splits = {parse_split_name(value) for value in column.values if value.lower() != "valid"}
    has_valid = any(value.lower() == "valid" for value in column.values)
    return bool(splits & {"validation", "test"}) or (has_valid and "train" in splits)


def _has_split_codes(column: Column) -> bool:
    value_count = len(column.values)
    if column.words & _SPLIT_WORDS:
        return value_count > 1
    if column.key in _GENERIC_KEYS:
        return 1 < value_count <= (2 if column.key == "fold" else 3) and (column.is_integer or column.is_boolean)
    return column.key in _SUBSET_KEYS and 1 < value_count <= 3


def _make_unnamed_error(table: Table, column: Column) -> DataError:
    return DataError(
        f"The split column {str(column)!r} of {table.path} has the values {format_names(sorted(column.values))}, "
        "which do not say which rows are held out. Write train, val or test there, or name a 0/1 column 'is_train', "
        f"'is_valid' or 'is_test'. {_IGNORE_REMEDY}."
    )


def assign_splits(table: Table, columns: Sequence[Column], rows: Sequence[Row]) -> list[str]:
    """The split of each row, from the columns that `select_split_columns` returned."""
    if _is_flag(columns[0]):
        flags = {column: str(find_split_name(str(column))) for column in columns}
        return [_parse_flags(table, flags, row) for row in rows]
    (column,) = columns
    splits = map_split_names(column.values)
    assigned = []
    for row in rows:
        if not (split := splits.get(cell := column.get_cell(row))):
            problem = f"has {cell[:40]!r} in the split column {str(column)!r}"
            raise table.make_error(row.line, problem, f"Write train, val or test. {_IGNORE_REMEDY}")
        assigned.append(split)
    return assigned


def _parse_flags(table: Table, flags: dict[Column, str], row: Row) -> str:
    cells = {column: column.get_cell(row) for column in flags}
    for cell in cells.values():
        if cell and parse_boolean(cell) is None:
            raise table.make_error(row.line, f"has {cell[:40]!r} in a split column", f"Write 0 or 1. {_IGNORE_REMEDY}")
    splits = {flags[c] for c, cell in cells.items() if bool(parse_boolean(cell)) == c.words.isdisjoint(_NEGATIONS)}
    if not splits:
        splits = set([split for split in ("train", "test", "validation") if split not in flags.values()][:1])
    if len(splits) != 1:
        raise table.make_error(row.line, f"is marked for {len(splits)} splits", "Mark it for one")
    return splits.pop()
