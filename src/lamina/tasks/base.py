"""The `Task` protocol: everything that training, prediction and the report need to know about a kind of target."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

from lamina.core import Tensor
from lamina.data import Batch, DataSet, Preprocessing, Samples
from lamina.graph import Array, Node, Shape
from lamina.nn import Module

SCORE_COLUMNS = ("path", "image_loss")
"""The first columns of an evaluation's `write_csv`, unless it is a classifier's. They mark a file as replaceable."""


class Metric(NamedTuple):
    """A non-negative metric. `name` is both an attribute of the task's evaluation and a column of metrics.csv."""

    name: str
    is_percentage: bool
    higher_is_better: bool

    def format_value(self, value: float) -> str:
        return f"{value:.2%}" if self.is_percentage else f"{value:.4g}"


class BatchOutput(NamedTuple):
    """The module's outputs for one batch. The row of an image with an error is undefined."""

    paths: list[str | None]
    errors: list[str | None]
    outputs: Array
    inverted: list[bool]


class ReportSections(NamedTuple):
    """The task-specific content of report.html."""

    template: str
    """Jinja source that extends `page` and defines its blocks `style`, `summary` and `results`."""
    variables: Mapping[str, Any]
    captions: Sequence[str]
    """One for each image of the example batch."""


class OnnxOutput(NamedTuple):
    """An output of an exported model: `activation(clip(outputs * scale + offset))`, with an entry per output name."""

    name: str
    activation: Literal["Identity", "Softmax", "Exp", "Sigmoid"] = "Identity"
    scale: Sequence[float] = ()
    offset: Sequence[float] = ()
    bounds: Sequence[tuple[float, float]] = ()


class ExportSpec(NamedTuple):
    """The task-specific content of an ONNX file."""

    outputs: Sequence[OnnxOutput]
    metadata: Mapping[str, Any] = {}
    """JSON values for `metadata_props`. A key that names a field of the task restores it on import."""


class Task[EvaluationT = Any, PredictorT = Any](Protocol):
    """A frozen dataclass, whose fields a model file stores.

    Its evaluation has `samples`, `loss` and the primary metric, and for `lamina eval` it has `skipped`, `excluded`,
    `inverted`, `to_dict()`, `write_csv(path)` and `format_text()`.
    """

    name: ClassVar[str]
    """The value of `--task`, and the key in `registry.py`."""

    @classmethod
    def for_samples(cls, samples: Samples) -> Self:
        """Returns the task for a training split."""

    @property
    def default_settings(self) -> Mapping[str, Any]:
        """Fields of `Settings` that override the recipe's defaults, such as augmentation that changes the targets."""

    @property
    def output_names(self) -> tuple[str, ...]:
        """One name per output channel. Continued training matches the head's rows by these names."""

    @property
    def primary_metric(self) -> Metric:
        """The metric of the learning curves and of early stopping."""

    def describe_targets(self) -> str:
        """Returns a phrase such as `3 classes`."""

    def stratify_data(self, data: DataSet) -> DataSet:
        """Returns `data` with the strata for splitting and balancing as its labels. Raises DataError if untrainable."""

    def align_samples(self, samples: Samples) -> Samples:
        """Returns `samples` with targets that match `output_names`, for evaluation."""

    def check_training_module(self, module: Module, input_shape: Shape, outputs: object) -> None:
        """Raises unless a user's `module`, which returned `outputs` for two images, can be trained and saved."""

    def bind_output(self, output: Node, batch_size: int) -> Self:
        """Validates a module's traced `output`, and returns this task specialized to it."""

    def wrap_module(self, module: Module) -> Module:
        """Returns a module that converts the outputs of `module` to those that decoding and metrics expect."""

    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        """Returns the mean loss of a batch."""

    def make_ridge_targets(self, targets: Array) -> Array:
        """Returns the float32 outputs that the module should give for `Samples.targets`, up to a positive factor."""

    def sum_metric(self, outputs: Array, batch: Batch) -> float:
        """Returns the primary metric summed over the images of a training batch."""

    def compute_image_metrics(self, samples: Samples, output_batches: Iterable[Array]) -> dict[str, Array]:
        """Returns arrays with one row per image, so that the results of shards merge by concatenation."""

    def make_evaluation(self, samples: Samples, **fields: Any) -> EvaluationT:
        """`fields` has the image metrics and, from a predictor, `skipped`, `excluded` and `inverted`."""

    def tune_decoding(self, validation: EvaluationT) -> tuple[Self, EvaluationT]:
        """Returns this task with the parameters of decoding fitted, such as thresholds, and the updated evaluation."""

    def describe_export(self) -> ExportSpec:
        """Returns the ONNX outputs, as functions of the output of `wrap_module`."""

    def decode_batch(self, batch: BatchOutput, /, *args: Any, **options: Any) -> Iterable[Any]:
        """Returns one prediction per image, with `path`, `error`, `inverted` and `to_dict()`.

        For `lamina predict` it also has `format_text()`, and `to_row()` with the cells of `Predictor.csv_columns`.
        The options are the task's own.
        """

    def make_predictor(self, module: Module, preprocessing: Preprocessing, fingerprints: Array | None) -> PredictorT:
        """Returns the task's `Predictor`. `fingerprints` identifies the training images."""

    def summarize_evaluation(self, evaluation: EvaluationT) -> dict[str, Any]:
        """Returns the task's entries of `Result.summary`."""

    def format_summary(self, summary: Mapping[str, Any]) -> list[str]:
        """Returns the lines that state a run's result in the terminal."""

    def make_report_sections(self, evaluation: EvaluationT, batch: Batch) -> ReportSections:
        """`batch` is the example of augmented training images."""
