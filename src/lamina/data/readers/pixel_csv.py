"""A table with the pixels of one image in each row: a column for each pixel, or all of them in one cell."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched

import numpy as np

from lamina.data.decoding import is_within_value_limit
from lamina.data.formats import is_image_file
from lamina.data.intensity import UNSCALED_UINT8
from lamina.data.limits import MAX_VALUE, check_byte_count
from lamina.data.names import make_natural_sort_key
from lamina.data.readers.arrays import infer_square_shape
from lamina.data.readers.csv_table import Column, ColumnOptions, NoLabelsError, Row, Table, make_columns
from lamina.data.readers.label_columns import read_annotations
from lamina.data.readers.label_csv import TableContents
from lamina.data.readers.label_values import NUMBER, find_missing_markers, normalize_label
from lamina.data.samples import Array
from lamina.errors import DataError, SettingsError

_PIXEL_NAME = re.compile(r"(pixel|pix|px|p|x)?[ _.]?\d+([x_]\d+)?", re.IGNORECASE)
_LIST_PUNCTUATION = str.maketrans("[],\n", "    ")
_BLOCK_VALUES = 1 << 20
_MIN_PIXEL_COUNT = 9
_MAX_INFERRED_CLASS_COUNT = 128


def find_pixel_table(table: Table, options: ColumnOptions) -> PixelColumnTable | PixelStringTable | None:
    """None for another kind of table."""
    for row_index, row in enumerate(table.preview):
        filled = [cell for cell in row.cells if cell]
        name_count = sum(cell.lower().startswith("pix") and bool(_PIXEL_NAME.fullmatch(cell)) for cell in filled)
        number_count = sum(bool(_PIXEL_NAME.fullmatch(cell) or NUMBER.fullmatch(cell)) for cell in filled)
        is_numeric = number_count >= max(_MIN_PIXEL_COUNT, len(filled) - 2) or number_count > 0.9 * len(filled) > 50
        if name_count >= 4 or (is_numeric and not _is_label_table(table, table.preview[row_index:])):
            return PixelColumnTable(table, row, options)
        if len(filled) > _MIN_PIXEL_COUNT:
            break
    for row_index, row in enumerate(table.preview):
        for index, cell in enumerate(row.cells):
            if pixel_count := _count_pixels(cell):
                rows = table.preview[row_index:]
                # Run-length masks are lists of numbers too, but vary in length.
                if 2 * sum(len(_split_pixels(row.get_cell(index))) == pixel_count for row in rows) > len(rows):
                    return PixelStringTable(table, row_index, index, pixel_count, options)
    return None


def _is_label_table(table: Table, rows: Sequence[Row]) -> bool:
    """Whether the numbers are one-hot labels or measurements of image files."""
    words = [cell for cell in rows[-1].cells if cell and not NUMBER.fullmatch(cell)]
    if any(is_image_file(table.path.parent / word) for word in words):
        return True
    counts = [Counter(map(normalize_label, row.cells[1:])) for row in rows[1:]]
    has_id_column = not NUMBER.fullmatch(rows[0].cells[0]) and not Column(0, rows[0].cells[0]).has_label_name
    return bool(counts) and has_id_column and all(count["1"] == 1 and count.keys() <= {"0", "1"} for count in counts)


def _split_pixels(cell: str) -> list[str]:
    return cell.translate(_LIST_PUNCTUATION).split()


def _count_pixels(cell: str) -> int:
    values = _split_pixels(cell)
    is_square = len(values) >= _MIN_PIXEL_COUNT and infer_square_shape(len(values))
    return len(values) if is_square and all(map(NUMBER.fullmatch, values)) else 0


def _parse_lines(lines: list[str], delimiter: str | None, indices: list[int] | None = None) -> Array | None:
    """Returns None if NumPy cannot parse a value, or one exceeds `MAX_VALUE`."""
    for dtype in (np.uint8, np.float32):  # bytes parse several times as fast
        with suppress(ValueError):
            pixels = np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, usecols=indices, ndmin=2)
            if is_within_value_limit(pixels):
                return pixels
    return None


def _parse_pixel(table: Table, line: int, text: str, location: str) -> float:
    # 1,234 could be either a fraction or a thousand.
    is_plain = NUMBER.fullmatch(text) and not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text)
    value = float(text.replace(",", ".")) if is_plain else math.inf
    if abs(value) > MAX_VALUE:
        raise table.make_error(line, f"has {text[:40]!r} in {location}", "Write a plain number there")
    return value


def _concatenate_blocks(table: Table, blocks: Iterator[tuple[Array, list[Row]]]) -> tuple[Array, list[Row]]:
    arrays, rows = [], []
    for pixels, block_rows in blocks:
        arrays.append(pixels)
        rows += block_rows
        check_byte_count(len(rows) * pixels.shape[1] * pixels.itemsize, table.path)
    if not rows:
        raise DataError(f"{table.path} has only a header. Add a row for each image.")
    pixels = np.concatenate(arrays)
    return pixels.view(UNSCALED_UINT8) if pixels.dtype == np.uint8 else pixels, rows


class PixelStringTable:
    """All pixels of an image in one cell, separated by spaces or commas."""

    def __init__(self, table: Table, row_index: int, index: int, pixel_count: int, options: ColumnOptions) -> None:
        self.table, self.index, self.pixel_count, self.options = table, index, pixel_count, options
        first_row = table.preview[row_index]
        self.header, self.first_line = list[str](), first_row.line
        for row in table.preview[:row_index]:
            cell = row.get_cell(index)
            if re.search(r"[^\W\d]", cell) and len(cell.split()) < 4 and len(row.cells) >= len(first_row.cells):
                self.header, self.first_line = row.cells, row.line + 1
                break

        self.width = len(self.header or first_row.cells)

    def _read_blocks(self) -> Iterator[tuple[Array, list[Row]]]:
        table = self.table
        rows = (row for row in table.iter_rows() if row.line >= self.first_line and row.cells != self.header)
        for block in batched(rows, 1 + _BLOCK_VALUES // self.pixel_count, strict=False):
            table.check_widths(block, self.width)
            lines = [row.get_cell(self.index).translate(_LIST_PUNCTUATION) for row in block]
            pixels = _parse_lines(lines, None) if all(map(str.strip, lines)) else None
            if pixels is None or pixels.shape != (len(block), self.pixel_count):
                pixels = np.array([self._parse_row(row) for row in block], np.float32)
            for row in block:
                row.cells[self.index] = ""  # The text takes four times the memory of the pixels.
            yield pixels, list(block)

    def _parse_row(self, row: Row) -> list[float]:
        values = _split_pixels(row.get_cell(self.index))
        if len(values) != self.pixel_count:
            problem = f"has {len(values)} pixels where others have {self.pixel_count}"
            raise self.table.make_error(row.line, problem, "Correct or remove it")
        return [_parse_pixel(self.table, row.line, value, "its pixels") for value in values]

    def read_contents(self) -> TableContents:
        """The images as flat rows."""
        pixels, rows = _concatenate_blocks(self.table, self._read_blocks())
        table, name, number = self.table, self.options.image_column, str(self.index + 1)
        columns = make_columns(self.header, rows)
        if name not in (None, number) and table.get_column(columns, str(name), "--image-column").index != self.index:
            raise SettingsError(f"The pixels of {table.path} are not in column {name!r}. Omit --image-column.")
        annotations = read_annotations(table, [c for c in columns if c.index != self.index], rows, self.options)
        pixel_column = repr(self.header[self.index][:80]) if self.header else number
        return TableContents(rows, pixels, annotations, f"pixels from column {pixel_column}")


class PixelColumnTable:
    """A column for each pixel. `first_row` is the header, or the first image if there is none."""

    def __init__(self, table: Table, first_row: Row, options: ColumnOptions) -> None:
        self.table, self.options = table, options
        cells = first_row.cells[: max(index for index, cell in enumerate(first_row.cells) if cell) + 1]
        self.width = len(cells)
        self.is_numbered = cells == [str(index) for index in range(self.width)]
        label_keys = {key for name in options.label_columns if not (key := Column(0, name).key).isdigit()}
        has_header = (
            self.is_numbered
            or any(column.has_label_name or column.key in label_keys for column in make_columns(cells, []))
            or sum(not NUMBER.fullmatch(cell) for cell in cells) > self.width / 2
            or [cell for cell in cells if NUMBER.fullmatch(cell)][:_MIN_PIXEL_COUNT] == list("012345678")
        )
        self.header = cells if has_header else []
        self.first_line = first_row.line + has_header

    def _iter_lines(self) -> Iterator[tuple[int, str]]:
        blank = f'{self.table.delimiter}" \t\n'
        for number, line in self.table.iter_lines():
            if number >= self.first_line and line.strip(blank):
                yield number, line

    def read_contents(self) -> TableContents:
        """The images as flat rows."""
        table, options, header = self.table, self.options, self.header
        if options.image_column is not None:
            raise SettingsError(f"{table.path} has a column for each pixel, so --image-column cannot apply. Omit it.")
        if header and not self.is_numbered:
            pixel_indices = [index for index, name in enumerate(header) if _PIXEL_NAME.fullmatch(name)]
            pixel_indices.sort(key=lambda index: make_natural_sort_key(header[index]))
        elif infer_square_shape(self.width):
            raise NoLabelsError(f"{table.path} has pixels but no labels. Add a column 'label'.")
        else:
            label_index = self._find_label_index() if infer_square_shape(self.width - 1) else 0
            pixel_indices = [index for index in range(self.width) if index != label_index]

        if not infer_square_shape(len(pixel_indices)):
            problem = f"has {len(pixel_indices)} pixels, which make no square image"
            raise table.make_error(self.first_line - bool(header), problem, "Use an npz file")

        other_indices = sorted(set(range(self.width)) - set(pixel_indices))
        line_blocks = batched(self._iter_lines(), 1 + _BLOCK_VALUES // self.width, strict=False)
        blocks = (self._read_block(block, pixel_indices, other_indices) for block in line_blocks)
        pixels, rows = _concatenate_blocks(table, blocks)
        totals = {"total", "sum"} & {cell.lower() for cell in rows[-1].cells}
        if totals and not any(cell.lower() in totals for row in rows[:-1] for cell in row.cells):
            raise table.make_error(rows[-1].line, "holds totals, not an image", "Remove it")
        # `rows` has no pixel cells, so an unnamed column keeps its original number as its name.
        columns = make_columns([header[index] if header else str(index + 1) for index in other_indices], rows)
        annotations = read_annotations(table, columns, rows, options, is_only_label=self.is_numbered or not header)
        return TableContents(rows, pixels, annotations, f"pixels from {len(pixel_indices):,} columns")

    def _find_label_index(self) -> int:
        """Without column names, the label is the first or the last cell of a row."""
        table = self.table
        numbers = self.header or [str(index + 1) for index in range(self.width)]
        if names := self.options.label_columns:
            if len(names) > 1 or names[0] not in numbers:
                remedy = f"Set --label-column to one number from {numbers[0]} to {numbers[-1]}"
                raise SettingsError(f"{table.path} has no column names. {remedy}.")
            return numbers.index(names[0])
        first: Counter[str] = Counter()
        last: Counter[str] = Counter()
        for _, line in self._iter_lines():
            text = line.rstrip(f"{table.delimiter} \n")
            first[text.partition(table.delimiter)[0].strip('" ')] += 1
            last[text.rpartition(table.delimiter)[2].strip('" ')] += 1
        interior = [
            cell for line, cells in table.preview if line >= self.first_line for cell in cells[1 : self.width - 1]
        ]
        max_pixel = max((float(cell.replace(",", ".")) for cell in interior if NUMBER.fullmatch(cell)), default=0)
        first_rank, last_rank = _rank_as_labels(first, max_pixel), _rank_as_labels(last, max_pixel)
        if first_rank != last_rank or first.total() <= 1 or len(first) == len(last) == 1:
            return 0 if first_rank >= last_rank else self.width - 1
        raise DataError(
            f"{table.path} has no column names, and its label could be the first or the last value of each row. "
            f"Pass --label-column {numbers[0]} or --label-column {numbers[-1]}."
        )

    def _read_block(
        self, block: Sequence[tuple[int, str]], pixel_indices: list[int], other_indices: list[int]
    ) -> tuple[Array, list[Row]]:
        """Parses with NumPy, or else cell by cell, which accepts more formats and names an invalid row."""
        table, delimiter = self.table, self.table.delimiter
        if all(line.count(delimiter) == self.width - 1 and '"' not in line for _, line in block):
            split_count = max(other_indices, default=0) + 1
            rows = []
            for number, line in block:
                cells = line.split(delimiter, split_count)
                rows.append(Row(number, [cells[index].strip() for index in other_indices]))
            names = [self.header[index] for index in other_indices] if self.header else None
            pixels = _parse_lines([line for _, line in block], delimiter, pixel_indices)
            if pixels is not None and all(row.cells != names for row in rows):
                return pixels, rows
        rows = [row for row in table.iter_rows(block) if row.cells[: self.width] != self.header]
        values = []
        for number, cells in rows:
            if len(cells) < self.width or any(cells[self.width :]):
                raise table.make_error(number, f"has {len(cells)} cells where others have {self.width}", "Correct it")
            values.append([_parse_pixel(table, number, cells[index], f"column {index + 1}") for index in pixel_indices])
        pixels = np.array(values, np.float32).reshape(-1, len(pixel_indices))
        return pixels, [Row(number, [cells[index] for index in other_indices]) for number, cells in rows]


def _rank_as_labels(cell_counts: Counter[str], max_pixel: float) -> int:
    """2 for values that cannot be pixels, 1 for values that are distributed like class indices, else 0."""
    counts: Counter[str] = Counter()
    for cell, count in cell_counts.items():
        counts[normalize_label(cell)] += count
    for marker in find_missing_markers(counts):
        del counts[marker]
    if 2 * sum(count for label, count in counts.items() if not NUMBER.fullmatch(label)) > counts.total():
        return 2
    if len(counts) < 2 or not all(re.fullmatch(r"-?\d{1,18}", label) for label in counts):
        return 0
    numbers = [int(label) for label in counts]
    if len(numbers) > _MAX_INFERRED_CLASS_COUNT or len(numbers) == counts.total() > 10:
        return 0
    if max(counts.values()) > 0.9 * counts.total():  # a corner pixel that is nearly always background
        return 0
    is_dense = max(numbers) - min(numbers) < max(10, 2 * len(numbers))
    return int(is_dense or max(numbers) > 2 * max_pixel)
