"""The run directory: its files, its lock, and the choice of a new or a resumed one. A run is never overwritten."""

import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Self

from lamina.data import DataSet
from lamina.data.names import make_natural_sort_key
from lamina.errors import LaminaError, ModelError, SettingsError
from lamina.filesystem import atomic_write, expand_user_path, path_exists
from lamina.formatting import format_names
from lamina.training.settings import USER_DATA, Settings

_RUNS = Path("runs")
_COLUMN_SETTINGS = ("image_column", "label_column", "split_column")


class RunDirectory:
    """The files of one run. Of several ranks, only rank 0 accesses them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.model = self.path / "model.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.settings = self.path / "settings.json"
        self.split = self.path / "split.json"
        self.metrics = self.path / "metrics.csv"
        self.report = self.path / "report.html"
        self.result = self.path / "result.json"
        self.initial_model = self.path / "initial-model.safetensors"
        self._files = self.model, self.checkpoint, self.settings, self.split, self.metrics, self.report, self.result

    def check_unused(self) -> None:
        if any(map(path_exists, (*self._files, self.initial_model))):
            raise self._make_overwrite_error()
        if path_exists(self.path) and not self.path.is_dir():
            raise SettingsError(f"{self.path} is a file, so it cannot hold a run. Choose another directory with --out.")

    def _make_overwrite_error(self) -> SettingsError:
        return SettingsError(
            f"{self.path} already holds a run, which lamina never overwrites. "
            "Choose another directory with --out, or continue that run with --resume."
        )

    def read_saved_settings(self) -> Settings | None:
        """Returns the settings of the run to resume, or None if no run has written any."""
        if path_exists(self.settings) and (path_exists(self.checkpoint) or not path_exists(self.model)):
            return Settings.read(self.settings)
        is_only_claimed = path_exists(self.metrics) and not self.metrics.stat().st_size
        if any(path_exists(file) for file in self._files if file != self.metrics or not is_only_claimed):
            raise SettingsError(
                f"The run in {self.path} has lost its settings or its checkpoint, so it cannot be resumed, and lamina "
                "never overwrites a run. Choose another directory with --out."
            )
        return None

    def claim(self, locks: ExitStack, *, resume: bool) -> Self:
        """Creates the directory for a new run, and locks it until `locks` closes.

        With `resume`, it may be one that a process claimed but did not write its settings to.
        """
        if not resume:
            self.check_unused()
        with self.translate_write_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            try:  # of several processes that start a run here at once, only one creates this file
                self.metrics.open("a" if resume else "x").close()
            except FileExistsError:
                raise self._make_overwrite_error() from None
        locks.enter_context(self.lock())
        if self.read_saved_settings():  # another process ran here while this one loaded its data
            raise self._make_overwrite_error()
        self.initial_model.unlink(missing_ok=True)
        return self

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Excludes other runs from the directory. The operating system releases the lock if the process is killed."""
        import filelock

        lock_path = self.path / ".lamina.lock"
        with ExitStack() as stack:
            with self.translate_write_errors():
                try:
                    stack.enter_context(filelock.FileLock(lock_path, blocking=False))
                except filelock.Timeout:
                    raise SettingsError(
                        f"The run in {self.path} is in use by another process. "
                        "Wait until that one ends or stop it, or choose another directory with --out."
                    ) from None
                self._remove_temp_files()
            try:
                yield
            finally:
                # Safe while the lock is held: filelock rejects a lock on an unlinked inode. Windows refuses it.
                with suppress(OSError):
                    lock_path.unlink()

    def _remove_temp_files(self) -> None:
        """Removes what a killed process left on a file system without O_TMPFILE."""
        files = (*self._files, self.initial_model)
        temp_paths = [path for file in files for path in self.path.glob(f".{file.name}.*.part")]
        if temp_paths:  # lamina 0.1 wrote the contents to a second temporary file, which safetensors named
            temp_paths += filter(Path.is_file, self.path.glob(".tmp??????"))
        for path in temp_paths:
            path.unlink(missing_ok=True)

    @contextmanager
    def translate_write_errors(self) -> Iterator[None]:
        """Adds the consequence for the run, and the remedy, to an error from writing."""
        remedy = "The files saved earlier are intact, and --resume continues from them."
        try:
            yield
        except ModelError as error:
            raise ModelError(f"{error} {remedy}") from error
        except OSError as error:
            raise LaminaError(
                f"Cannot write to {self.path}: {error.strerror or error}. "
                f"Free disk space, or choose another directory with --out. {remedy}"
            ) from error

    def write_initial_files(self, settings: Settings, data: DataSet) -> None:
        names = {name: [samples.name(index) for index in range(len(samples))] for name, samples in data.parts.items()}
        with self.translate_write_errors():
            settings.write(self.settings)
            with atomic_write(self.split) as temp_path:
                text = json.dumps(names, indent=1, ensure_ascii=False)
                temp_path.write_text(text, encoding="utf-8", errors="backslashreplace")

    def read_split(self) -> dict[str, list[str]] | None:
        """Returns the image names of each split, or None if the run has no split.json."""
        if not path_exists(self.split):
            return None
        try:
            names = json.loads(self.split.read_bytes())
            if not all(type(split) is list and set(map(type, split)) <= {str} for split in names.values()):
                raise ValueError("a split is not a list of names")
            return {"train": names["train"], **names}
        except (ValueError, AttributeError, KeyError, RecursionError) as error:
            raise ModelError(f"{self.split} is damaged ({error!r:.200}). Restore it, or remove it.") from None

    def write_metrics(self, rows: Sequence[Mapping[str, Any]]) -> None:
        with (
            self.translate_write_errors(),
            atomic_write(self.metrics) as temp_path,
            temp_path.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(rows[0])
            writer.writerows(
                [f"{cell:.6g}" if isinstance(cell, float) else cell for cell in row.values()] for row in rows
            )


def create_run(settings: Settings, locks: ExitStack) -> RunDirectory:
    """Creates and locks `runs/NAME-1`, or the next number, in the working directory."""
    stem = _get_stem(settings)
    numbers = count(max(_find_numbered_runs(stem), default=0) + 1)
    while True:
        with suppress(SettingsError):  # another process took this number first
            return RunDirectory(_RUNS / f"{stem}-{next(numbers)}").claim(locks, resume=False)


def find_run(requested: Settings, path: Path | None, resume: bool) -> tuple[RunDirectory | None, Settings | None]:
    """Returns the directory to use, unless it is a new one, and the settings of the run to resume. Writes nothing."""
    directory = RunDirectory(path) if path else _find_resumable_run(requested) if resume else None
    if directory and not resume:
        directory.check_unused()
    saved = directory.read_saved_settings() if directory and resume else None
    if saved:  # A run that inferred its columns may name them now: the checkpoint's digest verifies the result.
        inferred: dict[str, Any] = {name: None for name in _COLUMN_SETTINGS if getattr(saved, name) is None}
        requested = replace(requested, **inferred)
    if directory and saved and (conflicts := _list_conflicts(requested, saved)):
        remedy = "start a new run in another directory"
        if path_exists(directory.model):
            remedy = "train its model further in a new run: give its directory as --model, without --resume"
        raise SettingsError(
            f"The run in {directory.path} cannot continue with other options: {', and '.join(conflicts)}. "
            f"Leave those out, or {remedy}."
        )
    return directory, saved


def _find_resumable_run(requested: Settings) -> RunDirectory | None:
    """Returns the newest run that matches `requested`, preferring an unfinished one."""
    runs = _read_candidate_runs(requested)
    matching = [run for run, saved in runs.items() if not _list_conflicts(requested, saved)]
    # The folds of a cross-validation follow its model. Runs from before result.json end with the model.
    interrupted = [run for run, saved in runs.items() if not path_exists(run.result if saved.folds else run.model)]
    unfinished = [run for run in matching if run in interrupted]
    if requested.data is None:
        # With no DATA, a mismatch is an error in find_run, and never a new run on the embedded digits.
        unfinished = unfinished or ([] if matching else interrupted)
        candidates = unfinished or matching or list(runs)
    else:
        candidates = unfinished or [run for run in matching if run.path.parent == _RUNS]
    # Only the runs of one numbered series have an order that says which one is meant.
    series = {(runs[run].data, run.path.parent == _RUNS or run.path) for run in candidates}
    if len(series) > 1:
        raise SettingsError(
            f"--resume matches several {'interrupted' if unfinished else 'finished'} runs: "
            f"{format_names(run.path for run in candidates)}. Select one with --out DIR."
        )
    if not candidates and requested.data is None:
        raise SettingsError(
            "--resume found no run in the working directory, its subdirectories or runs/. Give the run's directory "
            "with --out DIR, or leave out --resume to start a run on the embedded digits."
        )
    return candidates[-1] if candidates else None


def _read_candidate_runs(requested: Settings) -> dict[RunDirectory, Settings]:
    """Returns the settings of the runs on `requested.data`, or of all runs if it is None, oldest first."""
    numbered = _find_numbered_runs(_get_stem(requested)).values()
    # Where a match is expected, an unreadable directory raises. Others count only if they visibly hold a checkpoint.
    expected = set(_list_directory(_RUNS) if requested.data is None else numbered)
    paths = {path for path in expected if path_exists(RunDirectory(path).settings)}
    if requested.data != USER_DATA:
        patterns = (f"{prefix}{RunDirectory('.').checkpoint}" for prefix in ("", "*/", f"{_RUNS}/*/"))
        paths |= {checkpoint.parent for pattern in patterns for checkpoint in Path().glob(pattern)}
    runs = {}
    for run in map(RunDirectory, sorted(paths, key=lambda path: make_natural_sort_key(str(path)))):
        try:
            saved = Settings.read(run.settings)
        except SettingsError:
            if run.path in expected or (requested.data is None and path_exists(run.settings)):
                raise
            continue
        if requested.data in (None, saved.data):
            runs[run] = saved
    return runs


def _list_conflicts(requested: Settings, saved: Settings) -> list[str]:
    """The options that contradict a saved run's. The data may have moved; its checkpoint tells whether it changed."""
    conflicts = []
    for name, value in requested.to_dict().items():
        saved_value = getattr(saved, name)
        # A relative path is made absolute only while it exists, and a run outlives the model that it started from.
        is_same_path = name in ("model", "weights") and os.path.realpath(expand_user_path(value)) == saved_value
        if name not in ("data", "device") and value != saved_value and not is_same_path:
            conflicts.append(
                f"it was started without a {name} setting"
                if saved_value is None
                else f"its {name} is {saved_value!r}, not {value!r}"
            )
    return conflicts


def _get_stem(settings: Settings) -> str:
    name = {None: "digits", USER_DATA: "arrays"}.get(settings.data) or Path(str(settings.data)).stem
    return re.sub(r"[^\w-]+", "-", name).strip("-")[:48] or "run"


def _find_numbered_runs(stem: str) -> dict[int, Path]:
    matches = (re.fullmatch(rf"{re.escape(stem)}-([0-9]+)", path.name) for path in _list_directory(_RUNS))
    return {int(match[1]): _RUNS / match[0] for match in matches if match}


def _list_directory(directory: Path) -> list[Path]:
    """Unlike `Path.glob`, raises if the directory exists and cannot be read."""
    try:
        return list(directory.iterdir())
    except FileNotFoundError, NotADirectoryError:
        return []
