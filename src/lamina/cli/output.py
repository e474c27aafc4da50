"""Results go to standard output, messages and progress to standard error. Users' text stays text in both."""

import csv
import io
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from lamina.formatting import escape_control_characters, escape_spreadsheet_cell, pad_text

if TYPE_CHECKING:
    from lamina.classifier import Prediction


def _escape_lines(text: object) -> str:
    return "\n".join(map(escape_control_characters, str(text).split("\n")))


def print_result(result: object) -> None:
    print(_escape_lines(result))


def print_json(result: Any) -> None:
    print(json.dumps(result))


def print_status(message: object) -> None:
    print(_escape_lines(message), file=sys.stderr)


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def show_progress(title: str) -> AbstractContextManager[Callable[[int, int], None] | None]:
    """Yields a progress callback in a terminal. Elsewhere it yields None, and Rich is not imported."""
    if not sys.stderr.isatty():
        return nullcontext()
    from lamina.progress import Display

    return Display(quiet=False).show_progress(title)


type Writer = Callable[[Any], None]
_UNSURE, _ERROR = "(unsure)", "(error)"
_MAX_LABEL_WIDTH = 32


def print_prediction_json(prediction: Any) -> None:
    print_json(prediction.to_dict())


def print_prediction(prediction: Any) -> None:
    if prediction.error is not None:
        print(escape_control_characters(f"{_ERROR} {_format_error(prediction)}"))
    else:
        path = f"{prediction.path} (inverted)" if prediction.inverted else prediction.path
        print(escape_control_characters(f"{path}: {prediction.format_text()}"))


def _format_error(prediction: Any) -> str:
    return (
        str(prediction.error) if str(prediction.path) in prediction.error else f"{prediction.path}: {prediction.error}"
    )


def make_csv_writer(
    columns: Sequence[str], may_invert: bool, to_row: Callable[[Any], Sequence[object]] = methodcaller("to_row")
) -> Writer:
    """`to_row` gives a prediction's cells for `columns`. Strings are escaped, and numbers are not."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    writer = csv.writer(sys.stdout, lineterminator="\n")

    def escape_cell(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        guarded = escape_spreadsheet_cell(cell)
        return escape_control_characters(guarded) if sys.stdout.isatty() else guarded

    def write_prediction(prediction: Any) -> None:
        cells = to_row(prediction) if prediction.error is None else [None] * len(columns)
        inverted = [str(prediction.inverted).lower()] * may_invert
        writer.writerow(map(escape_cell, [prediction.path, *cells, prediction.error, *inverted]))

    writer.writerow(map(escape_cell, ["path", *columns, "error", *["inverted"] * may_invert]))
    return write_prediction


def make_ranking_csv_writer(top_k: int, may_invert: bool) -> Writer:
    def to_row(prediction: Prediction) -> list[str | None]:
        ranked = [(prediction.label, prediction.probability), *prediction.top[1:]]
        return [cell for label, probability in ranked for cell in (label, f"{probability:.6f}")]

    runners_up = [f"{field}_{rank}" for rank in range(2, top_k + 1) for field in ("label", "probability")]
    return make_csv_writer(["label", "probability", *runners_up], may_invert, to_row)


def make_ranking_table_writer(classes: Sequence[str], top_k: int) -> Writer:
    """The path comes last, since its width is not known ahead."""
    width = min(max(len(escape_control_characters(name)) for name in (*classes, _UNSURE)), _MAX_LABEL_WIDTH)

    def print_row(label: str, probability: str, rest: str = "") -> None:
        label, rest = escape_control_characters(label), escape_control_characters(rest)
        print(f"{pad_text(label, width)}  {probability:>11}  {rest}".rstrip())

    def write_prediction(prediction: Prediction) -> None:
        if prediction.error is not None:
            print_row(_ERROR, "", _format_error(prediction))
            return
        unsure = prediction.label is None
        path = f"{prediction.path} (inverted)" if prediction.inverted else str(prediction.path)
        print_row(_UNSURE if unsure else prediction.top[0][0], format_percent(prediction.probability), path)
        for label, probability in prediction.top[0 if unsure and top_k > 1 else 1 :]:
            print_row(label, format_percent(probability))

    print_row("label", "probability", "path")
    return write_prediction
