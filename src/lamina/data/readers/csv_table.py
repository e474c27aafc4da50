"""The rows and columns of CSV and JSON Lines files, and the options that select columns."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lamina.data.limits import MAX_COLUMNS, MAX_LINE_LENGTH
from lamina.data.names import split_words
from lamina.data.readers.label_values import find_missing_markers, normalize_label, parse_boolean
from lamina.errors import DataError, SettingsError
from lamina.formatting import format_names

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_PREVIEW_LINE_COUNT = 30
"""How many lines are searched for the header."""
LABEL_KEYS = (
    *("label", "labels", "class", "classname", "labelname", "category", "target", "y", "classid"),
    *("categoryname", "categoryid", "labelid", "classlabel", "classindex", "choice"),
)
ID_KEYS = ("id", "name")
MASK_WORDS = {"mask", "masks", "seg", "segmentation", "rle", "encoded"}
QUANTITY_WORDS = {
    *("age", "boneage", "price", "count", "weight", "score", "probability", "confidence", "angle", "steering"),
    *("distance", "depth", "temperature", "speed", "area", "length", "mass", "volume", "bmi", "percent"),
    *("counts", "rating", "amount", "density", "concentration", "thickness", "diameter", "percentage", "fraction"),
}
NOTE_WORDS = {"comment", "comments", "note", "notes", "remark", "remarks"}
ID_WORDS = {"id", "ids", "uid", "uuid", "no", "nr", "num", "number"}
GROUP_WORDS = {"patient", "subject", "participant", "case", "study", "series", "slide", "session", "video", "scene"}
_IMAGE_WORDS = {"image", "images", "img", "file", "files", "path", "paths", "photo", "picture"}
_IMAGE_KEY = re.compile(r"(image|img|file)(name|path|file|id)s?|fname|fpath")
_METADATA_WORDS = {
    *("epoch", "step", "index", "idx", "row", "unnamed", "task", "fold", "kfold", "batch", "group", "frame"),
    *("x", "y", "z", "w", "h", "cx", "cy", "xmin", "xmax", "ymin", "ymax", "bbox", "lat", "lon", "lng", "latitude"),
    *("longitude", "width", "height", "size", "bytes", "date", "time", "timestamp", "year", "url", "hash", "md"),
    *("source", "site", "hospital", "camera", "annotator", "author", "photographer", "user", "license"),
    *("caption", "text", "prompt", "description", "patientid", "subjectid", "split", "partition"),
    *NOTE_WORDS,
    *(GROUP_WORDS - {"scene"}),
    *MASK_WORDS,
    *QUANTITY_WORDS,
}
CLASS_WORDS = {"label", "labels", "class", "category", "type", "status", "grade", "diagnosis"}


class NoLabelsError(DataError):
    """A table that gives no image a label, such as a competition's test file or a list of class names."""


class Row(NamedTuple):
    """The cells of a row, and the number of the line on which it starts."""

    line: int
    cells: list[str]

    def get_cell(self, index: int) -> str:
        """Returns an empty string past the end of the row, since spreadsheets omit trailing empty cells."""
        return self.cells[index] if index < len(self.cells) else ""


class Table:
    """A UTF-8 file separated by commas, semicolons, tabs or bars."""

    def __init__(self, path: Path) -> None:
        self.path = path
        first_lines = [re.sub(r'"[^"]*"', "", line) for _, line in islice(self.iter_lines(), _PREVIEW_LINE_COUNT)]
        # The delimiter occurs in the most lines. So may a decimal comma, so the comma loses a tie.
        self.delimiter = max("\t;|,", key=lambda delimiter: sum(delimiter in line for line in first_lines))
        self.preview = list(islice(self.iter_rows(), _PREVIEW_LINE_COUNT))
        if not self.preview:
            raise DataError(f"{path} is empty. Pass a file with a row for each image.")

    def iter_lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number."""
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
                    if len(line) > MAX_LINE_LENGTH:
                        raise self.make_error(number, f"exceeds the limit of {MAX_LINE_LENGTH:,} characters", "Trim it")
                    yield number, line
        except UnicodeDecodeError as error:
            raise DataError(f"{self.path} is not UTF-8 text. Save it as CSV UTF-8.") from error

    def iter_rows(self, lines: Iterable[tuple[int, str]] | None = None) -> Iterator[Row]:
        """Yields the nonempty rows, with whitespace stripped from each cell."""
        line_numbers: list[int] = []

        def iter_recorded() -> Iterator[str]:
            for number, line in self.iter_lines() if lines is None else lines:
                line_numbers.append(number)
                yield line

        try:
            for cells in csv.reader(iter_recorded(), delimiter=self.delimiter, skipinitialspace=True):
                if any(stripped := [cell.strip() for cell in cells]):
                    yield Row(line_numbers[0], stripped)
                line_numbers.clear()
        except csv.Error as error:
            raise self.make_error(line_numbers[0], f"cannot be read ({error})", "Check its quotation marks") from error

    def check_widths(self, rows: Iterable[Row], width: int) -> None:
        """Raises for a row that has a value past the first `width` cells."""
        for line, cells in rows:
            if any(cells[width:]):
                remedy = f"Quote text that contains {self.delimiter!r}"
                raise self.make_error(line, f"has more than {width} cells", remedy)

    def get_column(self, columns: Sequence[Column], name: str, flag: str) -> Column:
        """Returns the column `name`, which is the value of the option `flag`."""
        if column := find_column(columns, name):
            return column
        raise SettingsError(f"{self.path} has no column {name!r}. Set {flag} to one of {format_names(columns, 20)}.")

    def make_error(self, line: int, problem: str, remedy: str) -> DataError:
        """An error that names the row."""
        return DataError(f"Row {line} of {self.path} {problem}. {remedy}.")


class JsonLinesTable(Table):
    """A JSON object on each line, presented as a header of all keys on line 0 and a row for each object."""

    def iter_rows(self, lines: Iterable[tuple[int, str]] | None = None) -> Iterator[Row]:
        """The header, then the rows. A value that is not a string is formatted as JSON."""
        indices: dict[str, int] = {}
        rows, remedy = [], "Write one object on each line"
        for number, line in self.iter_lines() if lines is None else lines:
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise self.make_error(number, f"is not valid JSON ({error})", remedy) from error
            if not isinstance(record, dict):
                raise self.make_error(number, "is not a JSON object", remedy)
            cells = {indices.setdefault(key, len(indices)): _format_value(value) for key, value in record.items()}
            if len(indices) > MAX_COLUMNS:
                raise self.make_error(number, f"has more than {MAX_COLUMNS} columns, the limit", "Remove unused keys")
            if any(cells.values()):
                rows.append((number, cells))
        if rows:
            yield Row(0, list(indices))
        for number, cells in rows:
            yield Row(number, [cells.get(index, "") for index in range(max(cells) + 1)])


def _format_value(value: object) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def open_table(path: Path) -> Table:
    """The table in a CSV or JSON Lines file."""
    return JsonLinesTable(path) if path.suffix.lower() == ".jsonl" else Table(path)


@dataclass(frozen=True)
class ColumnOptions:
    """The arguments of `open_data` that the readers need."""

    image_column: str | None = None
    label_columns: tuple[str, ...] = ()
    split_column: str | None = None
    group_by: str | None = None
    task: str | None = None
    target_names: tuple[str, ...] = ()
    ignore_index: str | None = None


@dataclass(eq=False)
class Column:
    """One column. `name` is None in a table without a header."""

    index: int
    name: str | None
    values: set[str] = field(default_factory=set)
    """The distinct cells that are not empty."""

    def __str__(self) -> str:
        return self.name or str(self.index + 1)

    def get_cell(self, row: Row) -> str:
        """Returns this column's cell of `row`."""
        return row.get_cell(self.index)

    @cached_property
    def key(self) -> str:
        """The normalized name."""
        return normalize_key(self.name or "")

    @cached_property
    def words(self) -> set[str]:
        """The words of the name."""
        return set(split_words(self.name or ""))

    @property
    def has_label_name(self) -> bool:
        """Whether the name is `label`, `class` or a synonym."""
        return self.key in LABEL_KEYS

    @property
    def has_metadata_name(self) -> bool:
        """Whether the name denotes something other than an image or a class, such as a patient or a coordinate."""
        return bool(self.words & _METADATA_WORDS) and not self.words & CLASS_WORDS

    @property
    def has_quantity_name(self) -> bool:
        """Whether the name denotes a measurement or a count, as `age` and `num_cells` do and `age_group` does not."""
        is_count = re.match(r"(n|num|number.of|nr.of)[ _]\w", self.name or "", re.IGNORECASE)
        return bool(is_count or self.words & QUANTITY_WORDS) and not self.words & {*CLASS_WORDS, "group", "id", "bin"}

    @property
    def has_image_name(self) -> bool:
        """Whether the name denotes an image file, as `img_path` does and `image_width` does not."""
        is_match = self.words & _IMAGE_WORDS or _IMAGE_KEY.fullmatch(self.key)
        return bool(is_match) and not self.words & (_METADATA_WORDS | CLASS_WORDS) - {"index", "url", "source"}

    @property
    def can_be_label(self) -> bool:
        """Whether the name allows that the column holds classes."""
        if self.key in LABEL_KEYS and self.key != "y":
            return True
        if self.words & MASK_WORDS and self.is_boolean:  # `wears_mask`
            return True
        is_index = self.name == "" or self.key in ID_KEYS or bool(self.words & ID_WORDS and self.is_integer)
        is_bookkeeping = bool(self.words & {"id", "eval", "training", "holdout", "heldout"})
        return not (is_index or is_bookkeeping or self.has_image_name or self.has_metadata_name)

    @cached_property
    def is_integer(self) -> bool:
        """Whether every value is an integer."""
        return all(re.fullmatch(r"-?\d{1,18}", normalize_label(value)) for value in self.values)

    @cached_property
    def is_boolean(self) -> bool:
        """Whether every value is a spelling of true or false, or a missing value."""
        return all(
            parse_boolean(value) is not None or value in find_missing_markers({value, "0"}) for value in self.values
        )


def normalize_key(name: str) -> str:
    """Maps `Image ID`, `image_id` and `imageId` to one key."""
    return re.sub(r"[\W_]", "", name.casefold())


def make_columns(header: Sequence[str], rows: Sequence[Row]) -> list[Column]:
    """The columns that have a name or a value."""
    width = len(header) or max((len(row.cells) for row in rows), default=0)
    columns = [Column(index, header[index] if header else None) for index in range(width)]
    for row in rows:
        for column, cell in zip(columns, row.cells, strict=False):
            if cell:
                column.values.add(cell)
    return [column for column in columns if column.name or column.values]


def find_column(columns: Iterable[Column], name: str) -> Column | None:
    """Returns the column `name`. An unnamed column is selected by its 1-based number."""
    key = normalize_key(name)
    matches = [column for column in columns if str(column) == name.strip() or (key and column.key == key)]
    return min(matches, key=lambda column: str(column) != name.strip(), default=None)


def format_columns(columns: Sequence[Column]) -> str:
    """Lists `columns` by name or number, for a message."""
    return f"column{'s' * (len(columns) > 1)} {format_names(columns, 20)}"
