"""Parses a column of numbers as spreadsheets write them: decimal commas, thousands separators and percent signs."""

import re
from collections.abc import Collection

from lamina.data.readers.label_values import NUMBER

MAX_MAGNITUDE = 1e18  # its square is finite in float32
_SENTINELS = (-9999, -999, -99, 999, 9999, 99999)
_GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<separator>[., '\xa0\u202f])\d{3}((?P=separator)\d{3})*(?P<fraction>[.,]\d+)?"
)
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class NumberError(ValueError):
    """`cell` cannot be read. The message completes the sentence `Row 3 has 'x', which ...`."""

    def __init__(self, cell: str, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.cell, self.remedy = cell, remedy


def _strip_number(cell: str) -> str:
    return cell.replace("\u2212", "-").removesuffix("%").rstrip()


def is_number(cell: str) -> bool:
    """Whether `cell` is a number under some convention."""
    text = _strip_number(cell)
    return bool(NUMBER.fullmatch(text) or _GROUPED.fullmatch(text))


def _find_decimal_mark(text: str) -> str | None:
    """Returns the decimal mark that `text` implies on its own, if any."""
    if _AMBIGUOUS.fullmatch(text):
        return None
    if match := _GROUPED.fullmatch(text):
        return match["fraction"][0] if match["fraction"] else {",": ".", ".": ","}.get(match["separator"])
    return next((mark for mark in ".," if mark in text), None)


def parse_numbers(cells: Collection[str], delimiter: str) -> dict[str, float]:
    """Returns the value of each of one column's `cells`. A percentage keeps its unit: `12%` is 12.

    `1,234` and `1.234` follow the decimal mark of the other cells, or else the convention of the table's `delimiter`.
    """
    texts = {cell: _strip_number(cell) for cell in sorted(cells)}
    percentages = [cell for cell in texts if cell.endswith("%")]
    marks = {_find_decimal_mark(text) for cell, text in texts.items() if is_number(cell)} - {None}
    ambiguous_marks = {text[-4] for text in texts.values() if _AMBIGUOUS.fullmatch(text)}
    if not marks and (ambiguous_marks == {"."} or (ambiguous_marks == {","} and delimiter == ";")):
        marks = set(ambiguous_marks)
    values = {}
    for cell, text in texts.items():
        match = _GROUPED.fullmatch(text)
        if not is_number(cell) or (match and match["separator"] == (match["fraction"] or "x")[0]):
            raise NumberError(cell, "is not a number", "Write a number without a unit, or empty the cell")
        if _AMBIGUOUS.fullmatch(text):
            if len(marks) != 1:
                remedy = "Write the column's numbers with a decimal point and without thousands separators"
                raise NumberError(cell, "has either a decimal mark or a thousands separator", remedy)
            match = None if text[-4] in marks else match
        value = float((text.replace(match["separator"], "") if match else text).replace(",", "."))
        if abs(value) > MAX_MAGNITUDE:
            raise NumberError(cell, f"exceeds the limit of {MAX_MAGNITUDE:g}", "Use a larger unit")
        if percentages and value and not cell.endswith("%"):
            raise NumberError(cell, f"lacks the percent sign of {percentages[0]!r}", "Use one unit")
        values[cell] = value
    return values


def find_numeric_sentinel(values: Collection[float]) -> float | None:
    """Returns a value that may mean "missing": -1 as the only negative one, or an outlier such as -999."""
    ordered = sorted(set(values))
    if len(ordered) < 4:
        return None
    if ordered[0] == -1 and ordered[1] >= 0 and ordered[-1] > 1:
        return -1
    for value, nearest, farthest in (ordered[0], ordered[1], ordered[-1]), (ordered[-1], ordered[-2], ordered[0]):
        if value in _SENTINELS and (abs(value - nearest) > abs(nearest - farthest) or value < 0 <= nearest):
            return value
    return None


def may_be_index_pairs(cells: Collection[str]) -> bool:
    """Whether numbers such as `1,2` could also be two tags, because their fractions recur as integer parts."""
    parts = [cell.partition(",") for cell in cells]
    if not all(re.fullmatch(r"\d+(,(0|[1-9]\d*))?", cell) for cell in cells) or any(a == b for a, _, b in parts):
        return False
    integers, fractions = {first for first, _, _ in parts}, {second for _, _, second in parts if second}
    return 2 * len(fractions & integers) >= len(fractions) > 0 and fractions != {"5"}
