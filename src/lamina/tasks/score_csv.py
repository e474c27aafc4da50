"""The CSV file of an evaluation, with a row for each image."""

import csv
import os
from collections.abc import Iterable, Sequence

from lamina.filesystem import atomic_write, prepare_output_path
from lamina.formatting import escape_spreadsheet_cell


def write_score_csv(path: str | os.PathLike[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes atomically, and escapes text cells so that a spreadsheet evaluates none. The first row is the header."""
    with (
        atomic_write(prepare_output_path(path)) as temp_path,
        temp_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(
            [escape_spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
        )
