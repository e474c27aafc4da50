"""Escapes and aligns untrusted text for messages, tables and spreadsheets."""

import math
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

# Control characters, bidirectional overrides, and the surrogates that encode undecodable bytes of a file name.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: object) -> str:
    """`text` on one line, with characters that a terminal or a browser would interpret written as escapes."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_spreadsheet_cell(text: str) -> str:
    """Prefixes an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """The first `max_count` names, quoted, and the number omitted."""
    quoted = [repr(str(name)[:80]) for name in names]
    return ", ".join(quoted[:max_count]) + (f" and {len(quoted) - max_count} more" if len(quoted) > max_count else "")


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def pad_text(text: str, width: int, *, right: bool = False) -> str:
    """Pads `text` to `width` terminal cells, counting wide and zero-width characters. `right` aligns it right."""
    spaces = " " * (width - _measure_width(text))
    return spaces + text if right else text + spaces


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: Container[int] = ()) -> str:
    """A plain-text table. Columns whose indices are in `numeric` are aligned right."""
    cells = [list(map(escape_control_characters, row)) for row in (header, *rows)]
    widths = [max(map(_measure_width, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(pad_text(cell, widths[i], right=i in numeric) for i, cell in enumerate(row)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def replace_non_finite(value: Any) -> Any:
    """Returns nested dictionaries and tuples with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
