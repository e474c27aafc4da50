"""Task-independent inference: a module compiled for one batch size, the base `Predictor`, and image batching."""

import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from lamina.capture.batch_independence import are_outputs_close, check_sample_independence
from lamina.capture.change_detection import TraceSignature, find_integer_constants, runs_user_code, snapshot_attributes
from lamina.capture.executable import FrozenModule
from lamina.capture.graph import Graph
from lamina.capture.tracer import capture_graph, matches_graph, trace_module
from lamina.concurrency import ForkSafeLock, ProgressCallback, map_buffered
from lamina.core import devices
from lamina.data import DataLike, DataSet, ImageLike, Preprocessing, Samples, find_images, open_data
from lamina.data import audit as audit_data
from lamina.data.decoding import read_if_stream
from lamina.data.intensity import Window
from lamina.errors import CaptureError, DataError, ModelError, SettingsError, ShapeError
from lamina.filesystem import prepare_output_path
from lamina.graph import Array, Shape
from lamina.nn import Module
from lamina.nn.hooks import get_call_hooks
from lamina.tasks.base import BatchOutput, Task
from lamina.tasks.model_file import write_model

Images = ImageLike | Iterable[ImageLike]
# Tracing swaps a module's state, and several predictors may share one module.
trace_lock = ForkSafeLock(blocks_fork=False)

_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS = 64, 2**19
_MAX_ACTIVATION_SIZE = 2**26  # of any intermediate result, since a small input does not imply a small network
# The extremes, so that any threshold on the batch size lies between two probes, and the common sizes.
_PROBE_BATCH_SIZES = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 2**16)
_MAX_CONSTANT_PROBES = 32
_PREFETCH_BATCH_COUNT = 3


class BatchedExecutable[TaskT: Task = Any]:
    """A compiled snapshot of a module. Raises CaptureError if an image's output would depend on its batch."""

    batch_size: int
    """Depends only on the model, so that an image's result does not depend on how many others there are."""
    task: TaskT
    """Specialized to the module's output."""

    def __init__(self, module: Module, input_shape: Shape, task: TaskT) -> None:
        size = _floor_power_of_two(min(_MAX_BATCH_PIXELS // math.prod(input_shape[1:]), _MAX_BATCH_SIZE))
        trace = trace_module(module, (size, *input_shape))
        activation_size = max((node.size // size for node in trace.ops if node.shape[:1] == (size,)), default=1)
        self.batch_size = _floor_power_of_two(min(size, _MAX_ACTIVATION_SIZE // max(activation_size, 1)))
        if self.batch_size < size:
            trace = trace_module(module, (self.batch_size, *input_shape))
        self.task = task.bind_output(trace.output, self.batch_size)
        self._input_shape, self._key = input_shape, (input_shape, task, devices.get_module_device(module))
        self._signature = TraceSignature(trace)
        self._attributes = None if runs_user_code(module) else snapshot_attributes(module)
        self._frozen = FrozenModule(task.wrap_module(module), check_independence=False)
        check_sample_independence(trace, self._frozen)
        # Batches are padded, so the outputs must also equal those at batch size 1.
        self._single: FrozenModule | None = None
        with suppress(ShapeError):  # as from squeeze() at batch size 1; a single image is then padded too
            single = trace_module(module, (1, *input_shape))
            if not self._signature.matches(TraceSignature(single)):
                self.check_batch_size(1)
            if single.output.shape == (1, *trace.output.shape[1:]):
                wrapped = task.wrap_module(module)
                self._single = FrozenModule(wrapped, check_independence=False, batch_factor=self.batch_size)

    def __call__(self, batch: Array) -> Array:
        outputs: Array = self._frozen(batch)
        return outputs

    def run_single(self, batch: Array) -> Array:
        """Returns the row that the one image of `batch` has in a full batch, at the cost of one image if possible."""
        return self._single(batch) if self._single else self(np.repeat(batch, self.batch_size, 0))[:1]

    def check_batch_size(self, batch_size: int) -> None:
        """Raises CaptureError if an image's output at `batch_size` differs from that at `self.batch_size`."""
        shape = (max(batch_size, self.batch_size), *self._input_shape)
        images = np.random.default_rng(0).standard_normal(shape, np.float32)
        row_count = min(batch_size, self.batch_size)
        actual, expected = self(images[:batch_size]), self(images[: self.batch_size])
        if not are_outputs_close(actual.reshape(batch_size, *expected.shape[1:])[:row_count], expected[:row_count]):
            raise CaptureError(
                f"The module's output for an image differs between batch sizes {batch_size} and {self.batch_size}. "
                "Remove any `if` on the batch size, and any factor that depends on it, from its forward pass."
            )

    def is_current(self, module: Module, input_shape: Shape, task: TaskT) -> bool:
        """Whether `module` still computes what this snapshot does."""
        if (input_shape, task, devices.get_module_device(module)) != self._key:
            return False
        if self._attributes is None or any(map(get_call_hooks, module.modules())):
            # User code can read anything, such as a global or a nested list, so only a new trace is conclusive.
            return self._signature.matches(TraceSignature(trace_module(module, (self.batch_size, *input_shape))))
        return list(map(id, snapshot_attributes(module))) == list(map(id, self._attributes))


def _floor_power_of_two(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def capture_model(module: Module, input_shape: Shape, task: Task) -> Graph:
    """Returns the module's graph. Raises CaptureError if an image's output depends on the batch size or contents."""
    with trace_lock.lock:
        graph = capture_graph(module, input_shape)
        task.bind_output(graph.instantiate_outputs(2)[0], 2)
        executable = BatchedExecutable(module, input_shape, task)
        if runs_user_code(module):
            _probe_batch_sizes(module, graph, executable)
    return graph


def _probe_batch_sizes(module: Module, graph: Graph, executable: BatchedExecutable[Task]) -> None:
    constants = sorted(value for value in find_integer_constants(module) if 0 < value < _PROBE_BATCH_SIZES[-1])
    for batch_size in sorted({*_PROBE_BATCH_SIZES, *constants[:_MAX_CONSTANT_PROBES]}):
        try:
            if matches_graph(module, graph, batch_size):
                continue
        except CaptureError:
            raise
        except Exception:  # the module rejects this batch size, so it has no result there for the graph to differ from
            continue
        if batch_size > _MAX_BATCH_SIZE:
            raise CaptureError(
                f"The module does different work at batch size {batch_size:,} than at other sizes, so it has no fixed "
                "graph. Remove the `if` on the batch size from its forward pass."
            )
        # Other ops may still give the same result, as a reshape that is skipped at batch size 1 does.
        executable.check_batch_size(batch_size)


class PredictorMetadata(NamedTuple):
    """Stored on the module, so that `lamina.train(model=predictor.module)` keeps the head and the preprocessing."""

    task: Task
    preprocessing: Preprocessing
    training_fingerprints: Array | None


class Predictor[TaskT: Task, EvaluationT](ABC):
    """A module with its task and its preprocessing. A subclass adds `predict` and `stream` with the task's options."""

    def __init__(self, module: Module, preprocessing: Preprocessing, training_fingerprints: Array | None) -> None:
        if training_fingerprints is None and (previous := vars(module).get("_predictor_metadata")):
            training_fingerprints = previous.training_fingerprints
        self.module, self.preprocessing, self.training_fingerprints = module, preprocessing, training_fingerprints
        metadata = PredictorMetadata(self.task, preprocessing, training_fingerprints)
        vars(module)["_predictor_metadata"] = metadata
        self._executable: BatchedExecutable[TaskT] | None = None

    @property
    @abstractmethod
    def task(self) -> TaskT:
        """The task, which defines the loss, the metrics and the decoding of outputs."""

    @property
    def csv_columns(self) -> Sequence[str]:
        """The titles of the cells of a prediction's `to_row()`, for `lamina predict --csv`."""
        return self.task.output_names

    @property
    def input_shape(self) -> Shape:
        """The channels, height and width of the module's input."""
        return (self.preprocessing.channels, *self.preprocessing.size)

    @property
    def device(self) -> devices.device:
        """The device that runs the module. Images are always decoded on the CPU."""
        return devices.get_module_device(self.module)

    def to(self, device: str | int | devices.device) -> Self:
        """Moves the module to `"cpu"`, `"cuda"` or another device, in place, and returns `self`."""
        self.module.to(devices.device(device))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, atomically, that `lamina.load` opens without the module's code."""
        path, graph = prepare_output_path(path), capture_model(self.module, self.input_shape, self.task)
        write_model(path, self.module, graph, self.task, self.preprocessing, self.training_fingerprints)

    def export(self, path: str | os.PathLike[str], *, invert: bool = True, window: Window | None = None) -> float:
        """Writes an ONNX file, after verifying it with ONNX Runtime. Returns the relative difference of the outputs.

        `invert` and `window` are those of `predict`.
        """
        preprocessing = self.preprocessing.with_overrides(invert=invert, window=window)
        try:
            from lamina.tasks.onnx_export import write_onnx
        except ModuleNotFoundError as error:
            raise ModelError(_describe_missing_package(error.name)) from error
        capture_model(self.module, self.input_shape, self.task)  # raises unless one graph is valid for every batch
        executable = self._get_executable()
        with trace_lock.lock:
            module = self.task.wrap_module(self.module)
            return write_onnx(prepare_output_path(path), module, executable.task, preprocessing, executable)

    def open_data(self, data: DataLike, **options: Any) -> DataSet:
        """Calls `lamina.data.open_data` for this model's task and output names."""
        return open_data(data, task=self.task.name, target_names=self.task.output_names, **options)

    def evaluate(
        self,
        data: DataLike | Samples,
        *,
        audit: bool = True,
        progress: ProgressCallback | None = None,
        image_column: str | None = None,
        label_column: str | Sequence[str] | None = None,
        split_column: str | None = None,
        ignore_index: int | str | None = None,
        invert: bool = True,
        window: Window | None = None,
    ) -> EvaluationT:
        """Evaluates the test split of `data`, else its validation split, else all of it.

        With `audit`, images that are also in the training split, or that have two labels, are excluded. The columns
        and `ignore_index` are those of `open_data`, and `invert` and `window` those of `predict`.
        """
        preprocessing = self.preprocessing.with_overrides(invert=invert, window=window)
        columns = {"image_column": image_column, "label_column": label_column, "split_column": split_column}
        if isinstance(data, Samples):
            if any(value is not None for value in (*columns.values(), ignore_index)):
                raise SettingsError("Samples have no columns. Pass image_column and the others to open_data instead.")
            return self._evaluate_samples(data, preprocessing, progress)
        dataset = self.open_data(data, ignore_index=ignore_index, **columns)
        samples = self.task.align_samples(dataset.evaluation_split)  # fails before the audit if the targets do not fit
        if not audit or len(dataset.parts) < 2:
            return self._evaluate_samples(samples, preprocessing, progress, dataset.skipped)
        split, report = "test" if dataset.test else "validation", audit_data(dataset)
        clean, readable_count = getattr(report.clean, split), report.parts[split]
        if readable_count and not clean:
            raise DataError(
                f"Every image of the {split} split is also in another split, or has two labels, so a score would "
                "mislead. Run `lamina check` on the data, or evaluate them anyway with --no-audit (audit=False)."
            )
        excluded_count = readable_count - len(clean)
        return self._evaluate_samples(clean or samples, preprocessing, progress, report.clean.skipped, excluded_count)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.task.make_predictor, (self.module, self.preprocessing, self.training_fingerprints)

    def _evaluate_samples(
        self,
        samples: Samples,
        preprocessing: Preprocessing,
        progress: ProgressCallback | None,
        skipped: tuple[tuple[str, str], ...] = (),
        excluded_count: int = 0,
    ) -> EvaluationT:
        samples = self.task.align_samples(samples)
        if not samples:
            raise DataError("There are no images to evaluate. Pass a data set with at least one.")
        executable = self._get_executable()
        errors: list[str | None] = []
        inverted: list[bool] = []

        def iterate_outputs() -> Iterator[Array]:
            for batch in self._run_samples(executable, preprocessing, samples):
                errors.extend(batch.errors)
                inverted.extend(batch.inverted)
                if progress:
                    progress(len(errors), len(samples))
                yield batch.outputs

        metrics = executable.task.compute_image_metrics(samples, iterate_outputs())
        if all(errors):
            raise DataError(f"None of the {len(samples):,} images can be evaluated. {errors[0]}")
        is_readable = np.array([not error for error in errors])
        evaluation: EvaluationT = executable.task.make_evaluation(
            samples.take(is_readable),
            **{name: values[is_readable] for name, values in metrics.items()},
            skipped=(*skipped, *((samples.name(index), error) for index, error in enumerate(errors) if error)),
            excluded=excluded_count,
            inverted=sum(inverted),
        )
        return evaluation

    def _run_samples(
        self, executable: BatchedExecutable[TaskT], preprocessing: Preprocessing, samples: Samples
    ) -> Iterator[BatchOutput]:
        """Yields the outputs for `samples`, in order."""
        return run_batches(executable, executable.batch_size, preprocessing, map(samples.image, range(len(samples))))

    def _stream_predictions(self, images: Images, invert: bool, window: Window | None, **options: Any) -> Iterator[Any]:
        """Validates the module at once, and reads `images` lazily. `options` go to `Task.decode_batch`."""
        is_single = is_single_image(images, self.preprocessing.channels)
        images = iterate_images(images, self.preprocessing.channels)
        executable = self._get_executable()
        predict, batch_size = (executable.run_single, 1) if is_single else (executable, executable.batch_size)
        preprocessing = self.preprocessing.with_overrides(invert=invert, window=window)
        batches = run_batches(predict, batch_size, preprocessing, images)
        return (prediction for batch in batches for prediction in executable.task.decode_batch(batch, **options))

    def _collect_predictions(self, images: Images, stream: Iterator[Any]) -> Any:
        """Returns a list or, if `images` is a single image, its prediction. That one's error raises DataError."""
        predictions = list(stream)
        if not is_single_image(images, self.preprocessing.channels):
            return predictions
        if predictions[0].error:
            raise DataError(predictions[0].error)
        return predictions[0]

    def _get_executable(self) -> BatchedExecutable[TaskT]:
        """Compiles on first use, and again whenever the module's forward pass has changed."""
        with trace_lock.lock:
            arguments = self.module, self.input_shape, self.task
            if self._executable is None or not self._executable.is_current(*arguments):
                self._executable = BatchedExecutable(*arguments)
            return self._executable


def _describe_missing_package(name: str | None) -> str:
    if sys.version_info < (3, 15):
        return f"Export needs {name}. Install it with: pip install onnx onnxruntime"
    return (
        f"Export needs {name}, and ONNX Runtime 1.32 has no build for Python 3.15. Export under Python 3.14, which "
        "reads the same model file: run `python3.14 -m venv export-env`, install lamina in it as you did here, then "
        "`pip install onnx onnxruntime` there, and run its `lamina export`."
    )


class _PreparedImage(NamedTuple):
    path: str | None
    inputs: Array | None = None
    inverted: bool = False
    error: str | None = None


def is_single_image(images: Any, channels: int) -> bool:
    """Whether `images` is one image, and not a directory, a batch or a list."""
    if isinstance(images, str | os.PathLike):
        return not Path(images).is_dir()
    shape = getattr(images, "shape", None)
    if shape is None:
        is_image = isinstance(images, bytes | bytearray | Image.Image) or hasattr(images, "read")
        return is_image or not isinstance(images, Iterable)
    if len(shape) != 3:
        return len(shape) in (0, 2)
    # A 3-D array is a batch of grayscale images, unless its first or last axis can be the channel axis.
    return bool(shape[2] <= 4 or (channels > 1 and channels in (shape[0], shape[2])))


def iterate_images(images: Any, channels: int) -> Iterator[ImageLike]:
    """Yields each image, with a directory replaced by the images below it."""
    if isinstance(images, str | os.PathLike) or is_single_image(images, channels):
        images = [images]
    for image in np.asarray(images) if hasattr(images, "shape") else images:
        yield from find_images([image]) if isinstance(image, str | os.PathLike) else [read_if_stream(image)]


def run_batches(
    predict: Callable[[Array], Array], batch_size: int, preprocessing: Preprocessing, images: Iterable[ImageLike]
) -> Iterator[BatchOutput]:
    """Calls `predict` on batches of exactly `batch_size`, with zeros for padding and for unreadable images."""
    prepared = _prepare_images(preprocessing, images, _PREFETCH_BATCH_COUNT * batch_size)
    while chunk := list(islice(prepared, batch_size)):
        batch = np.zeros((batch_size, preprocessing.channels, *preprocessing.size), np.float32)
        for row, image in zip(batch, chunk, strict=False):
            if image.inputs is not None:
                row[...] = image.inputs
        paths, _, inverted, errors = map(list, zip(*chunk, strict=True))
        yield BatchOutput(paths, errors, predict(batch)[: len(chunk)], inverted)


def _prepare_images(
    preprocessing: Preprocessing, images: Iterable[ImageLike], buffer_size: int
) -> Iterator[_PreparedImage]:
    """Yields each image's path with its preprocessed input or its error, in order."""

    def prepare_image(image: ImageLike) -> _PreparedImage:
        path = os.fspath(image) if isinstance(image, str | os.PathLike) else None
        try:
            return _PreparedImage(path, *preprocessing.prepare_input(image))
        except DataError as error:
            return _PreparedImage(path, error=str(error))

    def finish_image(image: ImageLike | _PreparedImage) -> _PreparedImage:
        return image if isinstance(image, _PreparedImage) else prepare_image(image)

    # An array or a Pillow image is read at once, on this thread: the caller may reuse or close it for the next one.
    pending = (image if isinstance(image, str | os.PathLike | bytes) else prepare_image(image) for image in images)
    for image in pending:
        if not isinstance(image, _PreparedImage):  # the thread pool starts at the first file
            yield from map_buffered(finish_image, chain([image], pending), buffer_size, max_threads=buffer_size)
            return
        yield image
