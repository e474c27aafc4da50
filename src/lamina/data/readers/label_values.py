"""Distinguishes class labels from missing values and continuous targets."""

import re
from collections.abc import Collection, Mapping

from lamina.data.names import normalize_name
from lamina.errors import DataError

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
UNLABELED_NAMES = {"unlabeled", "unlabelled", "unsorted", "nan"}
AMBIGUOUS_MARKERS = {"NA", "NULL", "null"}
"""Among names, these are either a missing value or a class."""

_MISSING_MARKERS = {
    *("", "n/a", "#n/a", "<na>", "#na", "n.a.", "\\n", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"),
    *UNLABELED_NAMES,
}
_MISSING_AMONG_NUMBERS = {
    *("na", "none", "null", "nil", "missing", "unknown", "tbd"),
    *("?", "-", "--", ".", "\u2013", "\u2014"),
}
_BOOLEANS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n"), False),
    # Excel writes TRUE and FALSE in the user's language.
    **dict.fromkeys(("wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), True),
    **dict.fromkeys(("falsch", "faux", "falso", "onwaar"), False),
}
_MIN_DISTINCT_COUNT = 8
_SENTINELS = {99, 255, 999, 9999}
_LIST_ITEM = re.compile(r'"([^"]*)"' r"|'([^']*)'|([^,\s]+)")


def make_task_error(evidence: str, task: str, remedy: str) -> DataError:
    """Returns the error for data of a `task` that cannot be read in this form."""
    return DataError(f"{evidence}: this is {task} data. {remedy}.")


def make_ambiguity_error(evidence: str, readings: Mapping[str, str]) -> DataError:
    """Returns the error for data that fits several tasks. `readings` has what the labels would be in each."""
    choices = ", or ".join(f"--task {task} for {meaning}" for task, meaning in readings.items())
    return DataError(f"{evidence}, so the task is unclear. Pass {choices}.")


def unwrap_list(cell: str) -> str:
    """Joins the items of a JSON or Python list with bars. Any other cell is unchanged."""
    if cell.startswith('{"choices":'):  # Label Studio's list of tags
        cell = cell.removeprefix('{"choices":').strip(" }")
    if len(cell) > 1 and cell[0] == "[" and cell[-1] == "]":
        return "|".join("".join(groups) for groups in _LIST_ITEM.findall(cell[1:-1]))
    return cell


def normalize_label(cell: str) -> str:
    """A spreadsheet's `3.0`, NumPy's `3.000e+00` and the list `[3]` are `3`. Longer lists are joined by bars."""
    cell = unwrap_list(cell)
    if re.fullmatch(r"-?\d{1,15}(\.0+|,00?|\.\d+[eE]\+?\d\d?|[eE]\+\d\d?)", cell):
        number = float(cell.replace(",", "."))
        return str(int(number)) if number.is_integer() else cell
    return normalize_name(cell)


def parse_boolean(cell: str) -> bool | None:
    """None for a cell that is no spelling of true or false."""
    return _BOOLEANS.get(normalize_label(cell).lower())


def find_missing_markers(labels: Collection[str]) -> set[str]:
    """Returns the labels that mark a missing value. Words such as `none` do so only among numbers."""
    markers = {label for label in labels if label.lower() in _MISSING_MARKERS}
    words = {label for label in labels if label not in markers and not NUMBER.fullmatch(label)}
    has_numbers = len(markers) + len(words) < len(labels)
    return markers | words if has_numbers and all(word.lower() in _MISSING_AMONG_NUMBERS for word in words) else markers


def find_sentinel(labels: Collection[str]) -> str | None:
    """Returns a label that may mean "unlabeled": the only negative number, or 255 or 999 among small class indices."""
    numbers = sorted(int(label) for label in labels if re.fullmatch(r"0|-?[1-9]\d{0,17}", label))
    if len(labels) < 3 or not numbers:  # -1/1 and 0/255 are binary labels.
        return None
    if len(numbers) < len(labels):
        return "-1" if numbers == [-1] else None
    if numbers[0] < 0 <= numbers[1]:
        return str(numbers[0])
    return str(numbers[-1]) if numbers[-1] in _SENTINELS and numbers[-2] < min(len(numbers), numbers[-1] / 2) else None


def describe_sentinel(label: str) -> str:
    """Returns the note for a result of `find_sentinel` that is read as a class."""
    return f"the label {label} is read as a class (if it means unlabeled, remove those images)"


def find_fraction(labels: Collection[str]) -> str | None:
    """A label that is not an integer, if most labels are numbers."""
    numbers = [label for label in labels if NUMBER.fullmatch(label.removesuffix("%").rstrip())]
    if 2 * len(numbers) <= len(labels):
        return None
    return next((label for label in numbers if re.search(r"[.,]|\d[eE]-", label)), None)


def is_mostly_unique(distinct_count: int, row_count: int) -> bool:
    """Whether values repeat too rarely to be classes."""
    return distinct_count >= _MIN_DISTINCT_COUNT and 2 * distinct_count > row_count
