"""Quantizes the model file of any task, calibrated and scored on the user's images."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lamina.concurrency import ProgressCallback
from lamina.data import DataLike, ImageLike, Preprocessing, find_images
from lamina.errors import DataError, ModelError, SettingsError
from lamina.filesystem import expand_user_path, path_exists
from lamina.graph import Array
from lamina.nn import Module
from lamina.quantization import MAX_ERROR, MAX_SAMPLES, check_limits, quantize_with_report
from lamina.tasks.base import Metric
from lamina.tasks.loading import MODEL_FILE_NAME, load_predictor
from lamina.tasks.predictor import Predictor, run_batches

_DECODE_BATCH_SIZE = 8


@dataclass(frozen=True)
class QuantizationSummary:
    """The result of `quantize_model`. The scores are None without `score`."""

    path: str
    bytes_before: int
    bytes_after: int
    calibration_images: int
    layers: int
    int8_weights: int
    int8_inputs: int
    output_error: float
    metric: Metric
    score_before: float | None
    score_after: float | None
    scored_images: int

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `lamina quantize`."""
        return asdict(self) | {"metric": self.metric.name}

    def __str__(self) -> str:
        lines = [
            f"Wrote {self.path}",
            f"Size {self.bytes_before / 1e6:,.2f} MB before, {self.bytes_after / 1e6:,.2f} MB after "
            f"({self.bytes_after / self.bytes_before:.2f} times)",
            f"Layers: {self.layers:,}, with int8 weights {self.int8_weights:,}, with 8-bit inputs {self.int8_inputs:,}",
            f"Output error {self.output_error:.1%} on {self.calibration_images:,} calibration images",
        ]
        if self.score_before is not None and self.score_after is not None:
            before, after = map(self.metric.format_value, (self.score_before, self.score_after))
            lines.append(f"Score ({self.metric.name}) {before} before, {after} after, on {self.scored_images:,} images")
        return "\n".join(lines)


def _check_output_path(path: Path) -> None:
    """Only an earlier int8 model may be replaced, since a float32 model cannot be recovered from its result."""
    if path.suffix.lower() != ".safetensors" or path.is_dir():
        raise SettingsError(
            f"The file to write must end in .safetensors, but is {path}. For ONNX, run `lamina export` on that file."
        )
    if path_exists(path):
        with suppress(ModelError):
            if any(x.dtype == np.int8 for x in load_predictor(path).module.parameters()):
                return
        raise SettingsError(f"{path} exists and is not an int8 model, so it is not replaced. Name another file.")


def _measure_size(model: str | os.PathLike[str], module: Module) -> int:
    """The size of the model's file or, for a pretrained model's name, of its weights."""
    path = expand_user_path(model)
    file = path / MODEL_FILE_NAME if path.is_dir() else path
    return file.stat().st_size if file.is_file() else sum(np.asarray(x).nbytes for x in module.state_dict().values())


def _read_batches(preprocessing: Preprocessing, images: Iterator[ImageLike]) -> Iterator[Array]:
    """Yields the network's inputs, without those of unreadable images."""
    readable_count, first_error = 0, None
    for batch in run_batches(lambda inputs: inputs, _DECODE_BATCH_SIZE, preprocessing, images):
        first_error = first_error or next(filter(None, batch.errors), None)
        readable_count += batch.errors.count(None)
        yield batch.outputs[[error is None for error in batch.errors]]
    if not readable_count:
        raise DataError(f"There is no readable image to calibrate on. {first_error or 'Give a directory of images.'}")


def _shuffle_indices(count: int) -> Sequence[int]:
    """Files are sorted by class, so the first ones are not typical."""
    return list(map(int, np.random.default_rng(0).permutation(count)))


def quantize_model(
    model: str | os.PathLike[str],
    data: DataLike,
    out: str | os.PathLike[str],
    *,
    max_error: float = MAX_ERROR,
    max_samples: int = MAX_SAMPLES,
    score: bool = True,
    progress: ProgressCallback | None = None,
    predictor: Predictor[Any, Any] | None = None,
    **data_options: Any,
) -> QuantizationSummary:
    """Writes an int8 copy of `model` to `out`. It calibrates on the training split of `data`, and scores as `evaluate`.

    Without `score`, `data` is a directory of images, which need no labels. `data_options` go to `open_data`.
    `predictor` is `model` already loaded, as another tool's ONNX file needs, to supply its preprocessing.
    """
    check_limits(max_error, max_samples)
    _check_output_path(path := expand_user_path(out))
    predictor, before, after = predictor or load_predictor(model), None, None
    if score:
        dataset = predictor.open_data(data, **data_options)
        before = predictor.evaluate(dataset, progress=progress)  # first, since it fails if the targets do not fit
        samples = dataset.train or dataset.evaluation_split
        images: Iterator[ImageLike] = map(samples.image, _shuffle_indices(len(samples)))
    elif isinstance(data, str | os.PathLike) and all(value is None for value in data_options.values()):
        files = list(find_images([data]))
        images = (files[index] for index in _shuffle_indices(len(files)))
    else:
        raise SettingsError("Without scoring (--no-score), the data is a directory of images, and has no columns.")
    batches = _read_batches(predictor.preprocessing, images)
    result = quantize_with_report(predictor.module, batches, max_error=max_error, max_samples=max_samples)
    if not result.int8_weight_count:
        raise ModelError(
            f"Nothing was written: no layer can be quantized within an output error of {max_error:g}. Raise "
            "--max-error, or calibrate on images that differ more from each other."
        )
    quantized = predictor.task.make_predictor(result.module, predictor.preprocessing, predictor.training_fingerprints)
    if before is not None:
        after = quantized.evaluate(before.samples, progress=progress)
    quantized.save(path)
    metric = predictor.task.primary_metric
    score_before, score_after = [None if x is None else float(getattr(x, metric.name)) for x in (before, after)]
    return QuantizationSummary(
        str(path), _measure_size(model, predictor.module), path.stat().st_size, result.sample_count, result.layer_count,
        result.int8_weight_count, result.int8_input_count, result.error, metric, score_before, score_after,
        scored_images=0 if before is None else len(before.samples),
    )  # fmt: skip
