"""The trainer's state, and the checkpoint file from which a run resumes bit for bit."""

import hashlib
import json
import math
import os
import time
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lamina.core import get_rng_state, set_rng_state
from lamina.core.serialization import load_state, save
from lamina.data import DataSet, Preprocessing
from lamina.data.fingerprints import compute_content_digest
from lamina.distributed.launcher import get_process_group
from lamina.errors import DataError, ModelError
from lamina.filesystem import path_exists
from lamina.optim import Optimizer
from lamina.records import RecordCodec
from lamina.tasks.base import Task
from lamina.tasks.loading import load_predictor
from lamina.training.defaults import ResolvedConfig
from lamina.training.run_directory import RunDirectory

# Version 1 identifies image files by name and size, and takes the last registered layer for the head.
VERSION = 2
# A checkpoint follows each epoch unless that would take more than this fraction of the time, and every minute.
_MAX_TIME_FRACTION, _MAX_INTERVAL_SECONDS = 0.03, 60.0
# Stored keys by Python name. Existing files depend on the keys, so a renamed field needs an entry here.
_STORED_NAMES = {
    "step_count": "steps",
    "accumulator": "tally",
    "best_epoch": "kept_epoch",
    "best_weights": "kept_weights",
    "is_finished": "finished",
    "validation_image_count": "validation_images",
}


@dataclass
class EpochAccumulator:
    """Sums over the steps of the current epoch, with the last step's `lr` and input `size`."""

    step_count: int = 0
    loss: float = 0.0
    metric: float = 0.0
    seconds: float = 0.0
    lr: float = 0.0
    size: tuple[int, int] = (0, 0)


class EpochMetrics(NamedTuple):
    """A finished epoch, as a row of metrics.csv. `metric` is the task's primary metric."""

    epoch: int
    step_count: int
    size: int
    lr: float
    loss: float
    metric: float
    validation_loss: float | None
    validation_metric: float | None
    validation_image_count: int | None
    images_per_second: float
    seconds: float


@dataclass
class TrainerState:
    """The state of a run between two steps."""

    accumulator: EpochAccumulator
    step_count: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    """The elapsed time, over all invocations."""
    history: list[EpochMetrics] = field(default_factory=list)
    best_epoch: int = 0
    """The epoch whose weights become the model: the latest, or with early stopping the best."""
    best_weights: dict[str, Any] | None = None
    is_finished: bool = False


def make_state_codec(task: Task) -> RecordCodec:
    """Returns the codec that maps the fields above to their keys in checkpoints and in metrics.csv."""
    name = task.primary_metric.name
    return RecordCodec(_STORED_NAMES | {"metric": name, "validation_metric": f"validation_{name}"})


def read_checkpoint(directory: RunDirectory) -> dict[str, Any] | None:
    """Returns the run's checkpoint record, or None if it has none. An unreadable checkpoint raises."""
    path = directory.checkpoint
    if not path_exists(path):
        return None
    record = load_state(path)
    version = record.get("version") if isinstance(record, dict) else None
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ModelError(f"{path} is not a checkpoint of this release of lamina. Upgrade, or start a new run.")
    return dict(record)


def read_preprocessing(record: dict[str, Any], directory: RunDirectory) -> Preprocessing | None:
    """Returns the preprocessing that the run trained with. In version 1, only a finished run's model stores it."""
    if "preprocessing" not in record:
        return load_predictor(directory.model).preprocessing if path_exists(directory.model) else None
    try:
        return Preprocessing.from_dict(json.loads(record["preprocessing"]))
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"{directory.checkpoint} has invalid preprocessing ({error}). Start a new run.") from error


def compute_data_digest(data: DataSet) -> str:
    """Returns a digest of the pixels and labels of every split, independent of paths. Raises if the ranks differ."""
    digest = ",".join(f"{name}:{compute_content_digest(samples)}" for name, samples in data.parts.items())
    if len(set(get_process_group().all_gather(digest))) > 1:
        raise DataError("The ranks see different images or labels. Give every rank the whole of the same data.")
    return digest


def check_data_unchanged(record: dict[str, Any], data: DataSet, digest: str, directory: RunDirectory) -> None:
    """Raises DataError unless the checkpoint `record` was trained on `data`, whose digest is `digest`."""
    key, expected = ("data_digest", digest) if "data_digest" in record else ("data", _compute_version_1_digest(data))
    if str(record.get(key)) != expected:
        raise DataError(
            f"The images or labels are not those that the run in {directory.path} began with. "
            "Put them back as they were, or start a new run without --resume."
        )


def _compute_version_1_digest(data: DataSet) -> str:
    """Covers the labels, the names and sizes of files, and a thousand images of an array."""
    digest = hashlib.sha256(ascii(data.classes).encode())
    for samples in data.train, data.validation:
        digest.update(samples.labels.astype("<i8").tobytes())
        for index in range(0, len(samples), len(samples) // 1000 + 1 if isinstance(samples.source, np.ndarray) else 1):
            image = samples.image(index)
            if isinstance(image, str | os.PathLike):
                digest.update(ascii((Path(image).name, Path(image).stat().st_size)).encode())
            else:
                digest.update(np.asarray(image).tobytes())
    return digest.hexdigest()


class Checkpointer:
    """Saves and restores a run. All ranks hold the same state, so only rank 0 reads and writes."""

    def __init__(self, directory: RunDirectory, config: ResolvedConfig, optimizer: Optimizer, data_digest: str) -> None:
        self.directory, self.network, self.optimizer = directory, config.network, optimizer
        self.saved_step_count, self.codec = 0, make_state_codec(config.task)
        self._preprocessing = json.dumps(config.preprocessing.to_dict())
        self._data_digest, self._version = data_digest, VERSION
        self._last_save_time, self._save_duration = time.monotonic(), 0.0

    def is_due(self, end_of_epoch: bool) -> bool:
        interval = max(self._save_duration / _MAX_TIME_FRACTION, 0 if end_of_epoch else _MAX_INTERVAL_SECONDS)
        return time.monotonic() - self._last_save_time >= interval

    def save(self, state: TrainerState) -> None:
        start = time.monotonic()
        record = {
            "version": self._version,
            "data_digest": self._data_digest,
            "preprocessing": self._preprocessing,
            "state": self.codec.encode(state),
            "network": self.network.state_dict(),
            "optimizer": None if state.is_finished else self.optimizer.state_dict(),
            "random": get_rng_state(),
        }
        with self.directory.translate_write_errors():
            save(record, self.directory.checkpoint)
        self.saved_step_count, self._last_save_time = state.step_count, time.monotonic()
        self._save_duration = self._last_save_time - start

    def restore(self, record: dict[str, Any] | None) -> TrainerState:
        """Loads `record` into the network and the optimizer, and empties it. With None, the run is at its start."""
        path = self.directory.checkpoint
        if record is None:
            return TrainerState(EpochAccumulator())
        try:
            state: TrainerState = self.codec.decode(TrainerState, record["state"], "state")
            _validate_state(state)
            if state.best_weights is not None:
                self.network.load_state_dict(state.best_weights)  # validates them now, not at the end of the run
            self.network.load_state_dict(record["network"])
            if not state.is_finished:  # the groups follow from the settings
                self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": record["optimizer"]["state"]})
            set_rng_state(record["random"])
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ModelError(
                f"{path} does not fit this run ({str(error).rstrip('.')}). "
                "Put back the run's own checkpoint and model, or start a new run."
            ) from error
        self.saved_step_count, self._version = state.step_count, record["version"]
        record.clear()  # the callers' references would keep a copy of the weights alive
        return state


def _validate_state(state: TrainerState) -> None:
    """Raises ValueError unless a run can have saved `state`."""
    *sums, size = astuple(state.accumulator)
    has_validation = any(row.validation_image_count for row in state.history)
    values = [state.step_count, state.best_epoch, state.progress, state.seconds, *sums, *size]
    values += [value for row in state.history for value in row if has_validation or value is not None]
    # A loss may round to slightly below zero.
    if invalid := [value for value in values if value is None or not -1e-3 < value < math.inf]:
        raise ValueError(f"its state has {invalid[0]} where a finite, non-negative number is expected")
    if state.best_epoch > len(state.history):
        raise ValueError(f"kept_epoch={state.best_epoch} exceeds the {len(state.history)} epochs in `history`")
    if state.is_finished and not state.best_epoch:
        raise ValueError("it is finished, but has kept_epoch=0")
    if state.progress >= 1 and not state.is_finished and not state.accumulator.step_count:
        raise ValueError(f"it has progress={state.progress}, but is not finished and has no step in its last epoch")
