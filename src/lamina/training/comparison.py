"""result.json, and the comparison of finished runs by it."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import zip_longest
from typing import Any

import numpy as np

from lamina.data.fingerprints import compute_fingerprints
from lamina.errors import ModelError, SettingsError
from lamina.filesystem import atomic_write, expand_user_path, path_exists
from lamina.formatting import escape_control_characters, format_table
from lamina.progress import format_duration
from lamina.records import decode_record
from lamina.tasks.base import Metric
from lamina.training.cross_validation import select_scores
from lamina.training.run import Result
from lamina.training.run_directory import RunDirectory

_MAX_FILE_BYTES, _MAX_CELL_WIDTH = 1 << 28, 28
_PERCENTAGE_SUFFIXES = ("accuracy", "_f1", "_iou", "_dice", "_precision", "calibration_error")


@dataclass(frozen=True)
class RunRecord:
    """The entries of result.json that a comparison reads."""

    scores: dict[str, float | None]
    primary_metric: Metric
    scored_on: str
    images: int
    image_digest: str
    """Identifies the scored images, whatever their order, paths and labels."""
    epochs: int
    seconds: float
    settings: dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """The final scores of several runs, by directory, and the settings that differ between them."""

    runs: dict[str, RunRecord]

    @property
    def differing_settings(self) -> dict[str, list[Any]]:
        """Each run's value, or None, for every setting in which the runs differ."""
        names = dict.fromkeys(name for run in self.runs.values() for name in run.settings)
        values = {name: [run.settings.get(name) for run in self.runs.values()] for name in names}
        return {name: row for name, row in values.items() if row.count(row[0]) < len(row)}

    @property
    def has_same_images(self) -> bool:
        """Whether all runs were scored on the same images."""
        return len({run.image_digest for run in self.runs.values()}) == 1

    def to_dict(self) -> dict[str, Any]:
        """Values for JSON."""
        runs = [
            {"folder": path, **run.scores}
            | {name: getattr(run, name) for name in ("scored_on", "images", "epochs", "seconds")}
            for path, run in self.runs.items()
        ]
        return {"runs": runs, "settings": self.differing_settings, "same_images": self.has_same_images}

    def __str__(self) -> str:
        runs = list(self.runs.values())
        metrics = {run.primary_metric.name: run.primary_metric for run in runs}
        for name in (name for run in runs for name in run.scores):
            metrics.setdefault(name, Metric(name, name.endswith(_PERCENTAGE_SUFFIXES), higher_is_better=True))
        rows: list[Sequence[str]] = [
            [name, *("-" if (score := run.scores.get(name)) is None else metric.format_value(score) for run in runs)]
            for name, metric in metrics.items()
        ]
        rows.append(["scored on", *(f"{run.images:,} {run.scored_on}" for run in runs)])
        rows.append(["duration", *(format_duration(run.seconds) for run in runs)])
        settings = [
            row
            for name, values in self.differing_settings.items()
            for row in zip_longest(
                [f"--{name.replace('_', '-')}" if name != "data" else name], *map(_wrap_value, values), fillvalue=""
            )
        ]
        rows += [[""] * (len(runs) + 1), *settings] if settings else []
        notes = [] if settings or len(runs) == 1 else ["The settings are identical."]
        notes += [] if self.has_same_images else ["The runs were scored on different images, which affects the scores."]
        table = format_table(["", *self.runs], rows, numeric=range(1, len(runs) + 1))
        return "\n".join([table, *map(escape_control_characters, notes)])


def _wrap_value(value: object) -> list[str]:
    """Returns the lines of a cell. A long path or list of layers breaks after a slash or a comma where it has one."""
    text, width = "-" if value is None else str(value), _MAX_CELL_WIDTH
    return re.findall(rf"(?s).{{1,{width}}}\Z|.{{1,{width - 1}}}[,/]|.{{{width}}}", text)


def write_result(result: Result) -> None:
    """Writes result.json: the summary, and the other fields of `RunRecord`. An existing file is kept."""
    directory, scores = RunDirectory(result.folder), select_scores(result)
    if path_exists(directory.result):
        return
    del scores["images"]
    fingerprints = np.sort(compute_fingerprints(result.evaluation.samples)).astype("<i8")
    record = result.summary | {
        "scores": scores,
        "primary_metric": result.classifier.task.primary_metric._asdict(),
        "image_digest": hashlib.sha256(fingerprints.tobytes()).hexdigest(),
    }
    with directory.translate_write_errors(), atomic_write(directory.result) as temp_path:
        temp_path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def compare_runs(runs: Iterable[str | os.PathLike[str]]) -> Comparison:
    """Reads the result.json of each run directory. Printing the result gives the table of `lamina compare`."""
    paths = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if not paths:
        raise SettingsError("runs is empty. Pass the directories of finished runs.")
    return Comparison({os.fspath(path): _read_record(path) for path in paths})


def _read_record(run: str | os.PathLike[str]) -> RunRecord:
    path = expand_user_path(run)
    directory = RunDirectory(path.parent if path.is_file() else path)
    if not path_exists(directory.result):
        remedy = "Give the directory of a finished run."
        if path_exists(directory.settings):
            remedy = "Run `lamina train --resume --out DIR` on it, which finishes the run if necessary and writes one."
        raise ModelError(f"{directory.path} has no {directory.result.name}. {remedy}")
    try:
        if directory.result.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES:,} bytes")
        stored = json.loads(directory.result.read_bytes())
        values = {field.name: stored[field.name] for field in fields(RunRecord)}
        record: RunRecord = decode_record(RunRecord, values, "result")
        format_duration(record.seconds)  # raises unless it is finite
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ModelError(
            f"{directory.result} is damaged ({error!r:.200}). Remove it, and run `lamina train --resume --out DIR`."
        ) from None
    return record
