"""Reads the file that names the classes of masks, such as classes.txt, with their values or colors if it has them."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from lamina.data.file_listing import Directory
from lamina.data.mask_decoding import Color
from lamina.data.masks import MaskClass
from lamina.data.names import normalize_name, split_words
from lamina.errors import DataError

_FILE_NAME = re.compile(r"_?(classes|(class|label)[_-]?(dict|names|colou?rs|map)|colou?rs)\.(txt|csv|tsv)")
_MAX_FILE_BYTES = 1 << 20
_SEPARATOR = r"""[\s,;:=|"'()\[\]]"""
_RGB = rf"(\d{{1,3}}){_SEPARATOR}+(\d{{1,3}}){_SEPARATOR}+(\d{{1,3}})"
_HEX_COLOR = re.compile(r"#([0-9a-fA-F]{6})\b")
_TRAILING_COLOR = re.compile(rf"{_SEPARATOR}{_RGB}{_SEPARATOR}*$")
_LEADING_COLOR = re.compile(rf"^{_SEPARATOR}*{_RGB}{_SEPARATOR}+(?=[^\d\s])")
_LEADING_VALUE = re.compile(rf"(-?\d{{1,5}})\.?{_SEPARATOR}+(?P<name>.+)")
_TRAILING_VALUE = re.compile(rf"(?P<name>.+?){_SEPARATOR}+(-?\d{{1,5}})")
_NUMERIC_CELL = re.compile(r"[,;\t]\s*-?\d[\d.eE+]*\s*($|[,;\t])")
_COLUMN_TITLES = (
    {"id", "index", "value", "pixel value", "class id", "label id"},
    {"name", "class", "label", "class name", "label name", "category"},
    *({color, color[0]} for color in ("red", "green", "blue")),
    {"color", "colour", "rgb", "hex"},
)
_PADDING = " \t,;:=|\"'"
_HEADER_WORDS = {
    *("name", "names", "class", "classes", "label", "labels", "category", "id", "index", "value", "pixel"),
    *("r", "g", "b", "red", "green", "blue", "rgb", "color", "colour", "hex"),
}


def find_class_table(directories: Iterable[Directory]) -> Path | None:
    """Returns the table in the first directory that has one. A table with colors takes precedence."""
    for directory in directories:
        if paths := [directory.path / name for name in directory.file_names if _FILE_NAME.fullmatch(name.lower())]:
            return max(paths, key=lambda path: read_class_table(path)[0].color is not None)
    return None


def read_class_table(path: Path) -> list[MaskClass]:
    """Each line has a name, and optionally a value and a color. Without values, the lines count from 0."""
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise DataError(f"{path} is larger than {_MAX_FILE_BYTES:,} bytes. List one class name per line in it.")
    try:
        text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8.") from None
    lines = _select_columns(text.splitlines()) or text.splitlines()
    lines = [normalize_name(line).strip(_PADDING + "\xa0") for line in lines]
    lines = [line for line in lines if line and (line[0] != "#" or _HEX_COLOR.match(line))]
    if lines and _is_header(lines[0]):
        del lines[0]
    if not lines:
        raise DataError(f"{path} names no classes. List one class name per line in it, or remove it.")
    remainders, colors = zip(*(_extract_color(line, path) for line in lines), strict=True)
    if any(colors) and not all(colors):
        raise DataError(f"{path} has no color in the line {lines[colors.index(None)][:80]!r}. Write it as NAME R G B.")
    names, values = _extract_values(list(remainders), path)
    if name := next((name for name in names if _NUMERIC_CELL.search(name)), None):
        raise DataError(f"{path} has unexpected numbers in {name[:80]!r}. Write NAME, VALUE NAME or NAME R G B.")
    if len(set(names)) < len(names) or len(set(values)) < len(values) or (colors[0] and len(set(colors)) < len(colors)):
        raise DataError(f"{path} repeats a name, a value or a color. Give each class its own.")
    return list(map(MaskClass, names, values, colors, strict=True))


def _select_columns(lines: list[str]) -> list[str]:
    """Rewrites a table with known column titles as lines of VALUE NAME COLOR. Returns no lines for any other file."""
    for delimiter in ",;\t":
        try:
            rows = [row for row in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, row))]
        except csv.Error:  # a field past the module's size limit
            continue
        for number, row in enumerate(rows):
            titles = [" ".join(split_words(cell)) for cell in row]
            columns = [next((i for i, title in enumerate(titles) if title in known), None) for known in _COLUMN_TITLES]
            if columns[1] is not None and len(row) > 1 and not any(map(str.isdecimal, "".join(row))):
                used = [column for column in columns if column is not None]
                cells = ([row[column] for column in used if column < len(row)] for row in rows[number + 1 :])
                return ["\t".join(re.sub(r"^\s*(\d+)\.0*\s*$", r"\1", cell) for cell in row) for row in cells]
    return []


def _is_header(line: str) -> bool:
    words = split_words(line)
    is_title = len(words) > 1 or line.lower() in ("name", "names", "class", "classes")
    return is_title and _HEADER_WORDS.issuperset(words) and not re.search(r"\d", line)


def _extract_color(line: str, path: Path) -> tuple[str, Color | None]:
    if match := _HEX_COLOR.search(line):
        red, green, blue = bytes.fromhex(match[1])
    elif match := _TRAILING_COLOR.search(line[:1000]) or _LEADING_COLOR.search(line[:1000]):
        red, green, blue = map(int, match.groups())
        if max(red, green, blue) > 255:
            raise DataError(f"{path} has a color past 255 in the line {line[:80]!r}. Write it as NAME R G B.")
    else:
        return line, None
    return f"{line[: match.start()]} {line[match.end() :]}".strip(_PADDING + "(["), (red, green, blue)


def _extract_values(lines: list[str], path: Path) -> tuple[list[str], list[int]]:
    """Numbers count as values only if every line has one, since a name may contain one too."""
    for pattern, group in (_LEADING_VALUE, 1), (_TRAILING_VALUE, 2):
        matches = [match for line in lines if (match := pattern.fullmatch(line[:1000]))]
        names = [match["name"].strip(_PADDING) for match in matches]
        if len(set(names)) == len(lines):
            return names, [int(match[group]) for match in matches]
        if pattern is _LEADING_VALUE and len(lines) > len(matches) > len(lines) / 2:
            line = next(line for line in lines if not pattern.fullmatch(line[:1000]))
            raise DataError(f"{path} has no value in the line {line[:80]!r}. Write it as VALUE NAME, or remove it.")
    return lines, list(range(len(lines)))
