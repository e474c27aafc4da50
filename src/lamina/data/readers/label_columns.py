"""Selects the label and split columns of a table, and reads the targets and the split of each row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lamina.data.names import find_split_name, parse_split_name
from lamina.data.readers.class_cells import MASK_REMEDY, read_classes, read_one_hot
from lamina.data.readers.csv_table import (
    GROUP_WORDS,
    ID_KEYS,
    ID_WORDS,
    LABEL_KEYS,
    MASK_WORDS,
    NOTE_WORDS,
    Column,
    ColumnOptions,
    NoLabelsError,
    Row,
    Table,
    find_column,
    format_columns,
)
from lamina.data.readers.label_values import (
    describe_sentinel,
    find_sentinel,
    is_mostly_unique,
    make_task_error,
    parse_boolean,
)
from lamina.data.readers.split_columns import assign_splits, check_no_unused_split, select_split_columns
from lamina.data.readers.target_cells import is_indicator, is_tag_column, read_indicators, read_tags, read_values
from lamina.data.readers.task_inference import has_fraction, has_multiple_marks, infer_table_task, is_numeric
from lamina.data.samples import PLACEHOLDER_CLASS, Targets
from lamina.errors import DataError, SettingsError
from lamina.formatting import format_names

_BOOKKEEPING_WORDS = {
    *("id", "index", "idx", "row", "unnamed", "fold", "kfold", "batch", "group", "split", "partition", "site"),
    *(GROUP_WORDS - {"scene"}),
}


class MissingLabelColumnError(NoLabelsError, SettingsError):
    """`label_column` names a column that the table lacks, as a competition's test table does."""


class Annotations(NamedTuple):
    """The class, split and group of each row. An unlabeled row has the class None."""

    labels: list[str | None]
    splits: list[str] | None
    groups: list[str] | None
    description: str
    """Which columns were used, and which were not."""
    targets: Targets | None = None
    """For a task other than classification, in which a labeled row has `PLACEHOLDER_CLASS`."""


def read_annotations(
    table: Table,
    columns: Sequence[Column],
    rows: Sequence[Row],
    options: ColumnOptions,
    *,
    is_only_label: bool = False,
    has_repeated_images: bool = False,
) -> Annotations:
    """Reads `columns`, which exclude the image's. With `is_only_label`, they are known to be the label."""
    group_column = find_column(columns, options.group_by) if options.group_by else None
    split_column = find_column(columns, options.split_column) if options.split_column else None
    candidates = [column for column in columns if column.values and column not in (group_column, split_column)]
    label_columns = list(columns) if is_only_label else _get_named_labels(table, columns, options)
    label_columns = label_columns or _find_model_columns(candidates, options)
    label_columns = label_columns or _find_evident_labels(table, candidates, rows, options.task)
    split_columns = select_split_columns(table, [c for c in columns if c not in label_columns], rows, options)
    if not label_columns:
        label_columns = _infer_labels(table, [c for c in candidates if c not in split_columns], rows, options.task)
        _check_train_is_no_tag(table, label_columns, split_columns, rows, options)
    labels, targets, role = _read_targets(table, label_columns, rows, options, has_repeated_images)
    if not any(labels):
        raise NoLabelsError(f"{table.path} has no label in {format_names(label_columns)}. Pass another --label-column.")
    other_columns = [column for column in candidates if column not in label_columns]
    check_no_unused_split(table, other_columns, split_columns, options)

    groups = None
    if group_column:
        groups = [group_column.get_cell(row) for row in rows]
        for row, label, group in zip(rows, labels, groups, strict=True):
            if label and not group:
                raise table.make_error(row.line, f"has no {options.group_by}", "Fill it in")
    roles = {
        role: label_columns,
        "splits": split_columns,
        "groups": [group_column] if group_column else [],
    }
    description = ", ".join(f"{role} from {format_columns(used)}" for role, used in roles.items() if used)
    if unused := [column for column in columns if not any(column in used for used in roles.values())]:
        description += f"; not used: {format_columns(unused)}"
    if sentinel := find_sentinel(set(filter(None, labels))):
        description += f"; {describe_sentinel(sentinel)}"
    splits = assign_splits(table, split_columns, rows) if split_columns else None
    return Annotations(labels, splits, groups, description, targets)


def _read_targets(
    table: Table, columns: Sequence[Column], rows: Sequence[Row], options: ColumnOptions, has_repeated_images: bool
) -> tuple[list[str | None], Targets | None, str]:
    """Returns the fields `labels` and `targets` of `Annotations`, and the role of `columns` for the description."""
    is_explicit = bool(options.label_columns)
    task = options.task or infer_table_task(table, columns, rows, is_explicit=is_explicit)
    if task == "regression":
        targets, role = read_values(table, columns, rows, options), "regression targets"
    elif task == "multilabel":
        is_list = len(columns) == 1 and (
            is_tag_column(columns[0]) or columns[0].has_label_name or not is_indicator(columns[0])
        )
        targets = (
            read_tags(table, columns[0], rows, options, has_repeated_images)
            if is_list
            else read_indicators(table, columns, rows, options)
        )
        role = "multi-label tags"
    elif len(columns) > 1:
        return read_one_hot(table, columns, rows, is_explicit=is_explicit), None, "one-hot labels"
    else:
        return read_classes(table, columns[0], rows, is_explicit=is_explicit), None, "labels"
    is_missing = np.isnan(targets.values)
    is_unlabeled = is_missing.all(1)
    counts = {"missing values": int(is_missing[~is_unlabeled].sum())}
    if task == "multilabel":
        counts["rows without a tag"] = int((~is_unlabeled & ~(targets.values == 1).any(1)).sum())
    if notes := ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count):
        role += f" ({notes})"
    return [None if flag else PLACEHOLDER_CLASS for flag in is_unlabeled.tolist()], targets, role


def _find_model_columns(columns: Sequence[Column], options: ColumnOptions) -> list[Column]:
    """Returns the columns that are named after a model's outputs, if the table has all of them."""
    if options.task not in ("multilabel", "regression"):
        return []
    matches = [column for name in options.target_names if (column := find_column(columns, name))]
    return matches if len(set(matches)) == len(options.target_names) else []


def _check_train_is_no_tag(
    table: Table,
    label_columns: Sequence[Column],
    split_columns: Sequence[Column],
    rows: Sequence[Row],
    options: ColumnOptions,
) -> None:
    """Among 0/1 tag columns, one named `train` that marks a minority of the rows may be a vehicle."""
    if len(label_columns) > 1 and options.split_column is None and [c.key for c in split_columns] == ["train"]:
        (column,) = split_columns
        if all(map(is_indicator, label_columns)) and 2 * sum(
            bool(parse_boolean(column.get_cell(row))) for row in rows
        ) < len(rows):
            raise DataError(
                f"The column {column.name!r} of {table.path} is either a tag or marks the training rows. "
                f"Pass --split-column none for a tag, or --split-column {column.name!r}."
            )


def _get_named_labels(table: Table, columns: Sequence[Column], options: ColumnOptions) -> list[Column]:
    try:
        return list(dict.fromkeys(table.get_column(columns, name, "--label-column") for name in options.label_columns))
    except SettingsError as error:
        raise MissingLabelColumnError(str(error)) from None


def _find_evident_labels(
    table: Table, columns: Sequence[Column], rows: Sequence[Row], task: str | None
) -> list[Column]:
    """Returns the column that has a label's name, or the columns that are one-hot regardless of their names."""
    has_x = any("x" in column.words for column in columns)
    named = [column for key in LABEL_KEYS for column in columns if column.key == key and not (key == "y" and has_x)]
    if task == "regression":
        named = list(filter(is_numeric, named))
    elif task == "multilabel":
        named = named if named else list(filter(is_tag_column, columns))[:1]
    # A class may be called `train` or `target`.
    indicators = [column for column in columns if column.name and column.is_boolean]
    if (
        task != "regression"
        and len(indicators) > (2 if named else 1)
        and all(column in indicators or not column.can_be_label for column in columns)
        and sum(column.can_be_label and not parse_split_name(str(column)) for column in indicators) > bool(named)
        and all(sum(bool(parse_boolean(column.get_cell(row))) for column in indicators) == 1 for row in rows)
    ):
        return indicators
    # Among several 0/1 columns, `target` or `category` may be one more tag.
    if task == "multilabel" and len(indicators) > 1 and all(column in indicators for column in named):
        return []
    for other in named[1:]:
        first = named[0]
        pairs = {(first.get_cell(row), other.get_cell(row)) for row in rows}
        is_equivalent = all(len(set(values)) == len(pairs) for values in zip(*pairs, strict=True))
        if not is_equivalent and (first.key != "label" or other.key == "label"):
            raise DataError(
                f"The columns {format_names([first, other])} of {table.path} are both named as labels, but differ. "
                "Select one with --label-column, or remove the other."
            )
    return named[:1]


def _infer_labels(table: Table, columns: Sequence[Column], rows: Sequence[Row], task: str | None) -> list[Column]:
    """The only column left besides row numbers, the 0/1 columns, or the measurements."""
    columns = [column for column in columns if not _is_identifier_or_note(column, len(rows))] or columns
    if not columns:
        raise NoLabelsError(f"{table.path} has no labels. Add a column 'label'.")
    plausible = [column for column in columns if column.can_be_label]
    if task in (None, "regression") and (targets := _find_measurements(table, columns, plausible, task)):
        return targets
    if task in (None, "multilabel") and all(column.name and is_indicator(column) for column in plausible):
        # A tag may have any name, such as `mass` or `text`.
        tags = [column for column in columns if column in plausible or _may_be_tag(column)]
        if tags and (task or has_multiple_marks(plausible, rows)):
            return tags
    if len(plausible) > 1 and all(column.name and column.is_boolean for column in plausible):
        return plausible
    value_count = len(columns[0].values)
    is_unique = is_mostly_unique(value_count, len(rows)) or (value_count == len(rows) > 4 and columns[0].is_integer)
    if len(columns) == 1 and (plausible or columns[0].has_quantity_name):
        # Raises if the values fit several tasks.
        is_class = (task or infer_table_task(table, columns, rows, is_explicit=False)) == "classification"
        if not (is_class and is_unique) or columns[0].has_quantity_name:
            return list(columns)
    if len(plausible) == 1 and (task == "multilabel" or (not task and is_tag_column(plausible[0]))):
        return plausible
    if masks := [column for column in columns if column.words & MASK_WORDS and not plausible]:
        raise NoLabelsError(make_task_error(f"{table.path} has {format_columns(masks)}", "segmentation", MASK_REMEDY))
    if len(columns) == 1:
        reason = "its values rarely repeat" if plausible else "its name suggests metadata"
        raise NoLabelsError(
            f"{table.path} has no labels: the only candidate is {format_columns(columns)}, but {reason}. "
            f"If it holds the targets, pass --label-column {str(columns[0])!r}. Otherwise add a column 'label'."
        )
    raise NoLabelsError(
        f"It is unclear which of {format_names(columns, 20)} in {table.path} is the label, if any. "
        "Select it with --label-column, or name it 'label'. For several numeric targets, repeat --label-column or "
        "pass --task regression."
    )


def _may_be_tag(column: Column) -> bool:
    has_split_word = column.key != "train" and any(map(find_split_name, column.words))
    return bool(column.name) and is_indicator(column) and not has_split_word and not column.words & _BOOKKEEPING_WORDS


def _find_measurements(
    table: Table, columns: Sequence[Column], plausible: Sequence[Column], task: str | None
) -> list[Column]:
    """Returns the targets of a regression. Without a `task`, every column that could be a label must be one."""
    numeric = [column for column in columns if is_numeric(column) and not column.words & _BOOKKEEPING_WORDS]
    targets = [column for column in numeric if column.can_be_label or column.has_quantity_name]
    if not task:
        is_evident = all(has_fraction(c) or (c.has_quantity_name and not c.is_boolean) for c in targets)
        return targets if is_evident and targets == numeric and set(plausible) <= set(targets) else []
    if not numeric:
        raise NoLabelsError(f"{table.path} has no numeric column for regression. Add one, or pass --label-column.")
    if targets and targets != numeric:
        raise NoLabelsError(
            f"It is unclear which of the numeric {format_columns(numeric)} in {table.path} are targets, and which "
            "are metadata. Select each target with --label-column."
        )
    return numeric


def _is_identifier_or_note(column: Column, row_count: int) -> bool:
    if column.name == "" or column.key in {*ID_KEYS, *NOTE_WORDS} or column.has_image_name:
        return True
    if column.name and column.can_be_label:
        return False
    is_identifier = not column.name or bool(column.words & {*ID_WORDS, "index", "idx", "row", "unnamed"})
    return is_identifier and len(column.values) == row_count > 2 and column.is_integer
