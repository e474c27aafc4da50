"""The segmentation task, and its predictor."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from pathlib import Path, PurePath
from typing import Any, ClassVar, Self, cast

import numpy as np

from lamina.core import Tensor, cat, tensor, zeros_like
from lamina.data import Batch, DataSet, ImageLike, Preprocessing, Samples, find_images
from lamina.data.decoding import read_if_stream, report_memory_error
from lamina.data.image_ops import Size, get_image_size
from lamina.data.intensity import Window
from lamina.data.mask_decoding import Color
from lamina.data.masks import IGNORE_INDEX, MaskClass, align_masks, count_class_pixels, get_encoding
from lamina.data.names import normalize_name
from lamina.data.tiles import Block, iterate_blocks
from lamina.errors import DataError, SettingsError, ShapeError, UnsupportedError
from lamina.formatting import format_names
from lamina.graph import Array, Node, Shape
from lamina.nn import Module
from lamina.tasks.base import BatchOutput, ExportSpec, Metric, OnnxOutput
from lamina.tasks.classification.logits import is_probability
from lamina.tasks.predictor import BatchedExecutable, Images, Predictor, capture_model, is_single_image
from lamina.tasks.segmentation import reporting
from lamina.tasks.segmentation.evaluation import (
    SegmentationEvaluation,
    compute_image_metrics,
    compute_mean_iou,
    count_pixels,
)
from lamina.tasks.segmentation.loss import compute_logit_offsets, compute_segmentation_loss
from lamina.tasks.segmentation.prediction import MaskPrediction, MaskWriter

_METRIC_STEP = 3  # the training metric reads every third pixel of each axis


def expand_logits(logits: Tensor) -> Tensor:
    """A single channel is the log-odds of the second of two classes."""
    return cat([zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


class _LogitsAdapter(Module):
    def __init__(self, module: Module) -> None:
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        return expand_logits(self.module(images))


@dataclass(frozen=True)
class Segmentation:
    """The `Task` with one class per pixel. `values` and `colors` say how mask files store each of `output_names`."""

    output_names: tuple[str, ...]
    values: tuple[int, ...]
    colors: tuple[Color | None, ...]
    ignored: tuple[MaskClass, ...] = ()
    logit_offsets: tuple[float, ...] = field(default=(), compare=False)
    """Only the loss uses them, so a predictor's task has none."""
    name: ClassVar[str] = "segmentation"
    primary_metric: ClassVar = Metric("mean_iou", is_percentage=True, higher_is_better=True)

    def __post_init__(self) -> None:
        count = len(self.output_names)
        if not 2 <= count <= IGNORE_INDEX or len(set(self.output_names)) < count:
            raise SettingsError(
                f"Segmentation needs 2 to {IGNORE_INDEX} distinct class names, not {format_names(self.output_names)}."
            )
        channels = [channel for color in self.colors for channel in color or ()]
        is_in_range = all(0 <= value < 2**16 for value in self.values) and all(0 <= x <= 255 for x in channels)
        if not (is_in_range and count == len(set(self.values)) == len(self.values) == len(self.colors)):
            raise SettingsError("Each class needs its own value from 0 to 65,535, and a color from 0 to 255 or None.")

    @classmethod
    def from_classes(cls, classes: Sequence[MaskClass], ignored: Sequence[MaskClass] = ()) -> Self:
        names, values, colors = (tuple(entry[column] for entry in classes) for column in range(3))
        return cls(names, values, colors, tuple(ignored))  # type: ignore[arg-type]

    @classmethod
    def for_samples(cls, samples: Samples) -> Self:
        encoding, pixel_counts = get_encoding(samples), count_class_pixels(samples).sum(0)
        if np.count_nonzero(pixel_counts) < 2:
            names = [entry.name for entry, count in zip(encoding.classes, pixel_counts, strict=True) if count]
            raise DataError(
                f"The training masks hold {f'only the class {format_names(names)}' if names else 'no class'}, and "
                "segmentation needs two or more. Check the masks, or pass --ignore-index none."
            )
        task = cls.from_classes(encoding.classes, encoding.ignored)
        return replace(task, logit_offsets=compute_logit_offsets(pixel_counts))

    @property
    def classes(self) -> tuple[MaskClass, ...]:
        return tuple(map(MaskClass, self.output_names, self.values, self.colors, strict=True))

    @property
    def default_settings(self) -> Mapping[str, Any]:
        return {"label_smoothing": 0.0}

    def describe_targets(self) -> str:
        return f"masks of {len(self.output_names):,} classes"

    def stratify_data(self, data: DataSet) -> DataSet:
        """Labels each training image with the least frequent class in its mask, so that both splits get rare ones."""
        is_present = count_class_pixels(data.train) > 0
        rarest = np.where(is_present, is_present.sum(0), len(is_present) + 1).argmin(1)
        strata, labels = np.unique(rarest, return_inverse=True)
        classes = tuple(self.output_names[index] for index in strata)
        return replace(data, train=replace(data.train, labels=labels.astype(np.int64), classes=classes))

    def align_samples(self, samples: Samples) -> Samples:
        return align_masks(samples, self.classes, self.ignored)

    def check_training_module(self, module: Module, input_shape: Shape, outputs: object) -> None:
        expected = (2, len(self.output_names), *input_shape[1:])
        if not isinstance(outputs, Tensor) or outputs.shape[2:] != expected[2:]:
            actual = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise ShapeError(
                f"For 2 images the module must return logits of shape {expected}, but it returned {actual}. End it "
                "with a convolution that has a channel for each class, and F.interpolate to the input's size."
            )
        capture_model(module, input_shape, self)

    def bind_output(self, output: Node, batch_size: int) -> Self:
        count = len(self.output_names)
        channel_counts = (1, 2) if count == 2 else (count,)
        if len(output.shape) != 4 or output.shape[0] != batch_size or output.shape[1] not in channel_counts:
            raise ShapeError(
                f"For {batch_size} images of {count} classes the module must return logits of shape ({batch_size}, "
                f"{count}, height, width), but it returned {output.shape}. Give it an output channel for each class."
            )
        if is_probability(output):
            raise SettingsError("The module returns probabilities, not logits. Remove its final sigmoid or softmax.")
        return self

    def wrap_module(self, module: Module) -> Module:
        return _LogitsAdapter(module)

    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        offsets = tensor(self.logit_offsets or 0.0, device=outputs.device).view(1, -1, 1, 1)
        return compute_segmentation_loss(expand_logits(outputs) + offsets, targets, label_smoothing)

    def make_ridge_targets(self, targets: Array) -> Array:
        raise UnsupportedError("A linear probe needs one target per image, and masks have one per pixel.")

    def sum_metric(self, outputs: Array, batch: Batch) -> float:
        logits, truth = (values[..., ::_METRIC_STEP, ::_METRIC_STEP] for values in (outputs, batch.targets))
        predicted = logits.argmax(1) if logits.shape[1] > 1 else logits > 0
        return len(truth) * float(compute_mean_iou(count_pixels(predicted, truth, len(self.output_names))))

    def compute_image_metrics(self, samples: Samples, output_batches: Iterable[Any]) -> dict[str, Array]:
        """`output_batches` has an iterable of `Block`s for each image."""
        return compute_image_metrics(samples, output_batches)

    def make_evaluation(self, samples: Samples, **fields: Any) -> SegmentationEvaluation:
        return SegmentationEvaluation(samples, **fields)

    def tune_decoding(self, validation: SegmentationEvaluation) -> tuple[Self, SegmentationEvaluation]:
        return self, validation

    def describe_export(self) -> ExportSpec:
        ignored = [entry._asdict() for entry in self.ignored]
        return ExportSpec([OnnxOutput("logits")], {"values": self.values, "colors": self.colors, "ignored": ignored})

    def decode_batch(self, batch: BatchOutput, /) -> Iterable[Any]:
        raise UnsupportedError("A mask is blended from the outputs of several tiles. Use Segmenter.predict.")

    def make_predictor(self, module: Module, preprocessing: Preprocessing, fingerprints: Array | None) -> Segmenter:
        return Segmenter(module, self.classes, preprocessing, ignored=self.ignored, training_fingerprints=fingerprints)

    summarize_evaluation = staticmethod(reporting.summarize_evaluation)
    format_summary = staticmethod(reporting.format_summary)
    make_report_sections = staticmethod(reporting.make_report_sections)


class Segmenter(Predictor[Segmentation, SegmentationEvaluation]):
    """Segments images of any size with a module that maps a batch of tiles to logits for each class and pixel.

    `lamina.train` and `lamina.load` return one for masks. To wrap weights that were trained elsewhere:

        Segmenter(module, ["background", "crack"], Preprocessing(size=(256, 256), fit="tile"))

    The module always runs in evaluation mode, and is not modified. `ignored` lists classes that are not scored.
    """

    def __init__(
        self,
        module: Module,
        classes: Sequence[str | MaskClass],
        preprocessing: Preprocessing,
        *,
        ignored: Sequence[MaskClass] = (),
        training_fingerprints: Array | None = None,
    ) -> None:
        if not isinstance(module, Module) or not isinstance(preprocessing, Preprocessing) or isinstance(classes, str):
            raise TypeError("Segmenter takes a lamina.nn.Module, a list of class names, and a Preprocessing.")
        if preprocessing.fit != "tile" or preprocessing.background:
            raise SettingsError("A Segmenter cuts images into tiles. Pass Preprocessing(size, fit='tile').")
        entries = [x if isinstance(x, MaskClass) else MaskClass(normalize_name(x), i) for i, x in enumerate(classes)]
        self._task = Segmentation.from_classes(entries, ignored)
        super().__init__(module, preprocessing, training_fingerprints)

    @property
    def task(self) -> Segmentation:
        """The segmentation task, with the mask value and the color of each class."""
        return self._task

    @property
    def classes(self) -> list[str]:
        """The names that a predicted mask indexes."""
        return list(self._task.output_names)

    @property
    def csv_columns(self) -> Sequence[str]:
        """The mask file, and the area of each class in pixels."""
        return ["mask", *(f"area_{name}" for name in self.classes)]

    def predict(
        self,
        images: Images,
        *,
        output_directory: str | os.PathLike[str] | None = None,
        overlay: bool | None = None,
        invert: bool = True,
        window: Window | None = None,
    ) -> Any:
        """A `MaskPrediction` for one image, or a list of them for a directory, a batch or a list of images.

        With `output_directory`, each mask is also written as a PNG, and unless `overlay` is False, drawn over its
        image. One unreadable image raises DataError; among several it gets a prediction with an `error`. `window`
        gives the values of 16-bit and float images that are black and white. No image is inverted, whatever `invert`.
        """
        stream = self.stream(images, output_directory=output_directory, overlay=overlay, invert=invert, window=window)
        return self._collect_predictions(images, stream)

    def stream(
        self,
        images: Images,
        *,
        output_directory: str | os.PathLike[str] | None = None,
        overlay: bool | None = None,
        invert: bool = True,
        window: Window | None = None,
    ) -> Iterator[MaskPrediction]:
        """Like `predict`, with one image in memory at a time."""
        if overlay and output_directory is None:
            raise SettingsError("Overlays are files. Name their directory with --out (output_directory).")
        writer = None if output_directory is None else MaskWriter(output_directory, self._task.classes)
        executable, preprocessing = self._get_executable(), self.preprocessing.with_overrides(window=window)

        def predict_image(name: PurePath, image: ImageLike) -> MaskPrediction:
            path = os.fspath(image) if isinstance(image, str | os.PathLike) else None
            try:
                pixels, size = _read_pixels(preprocessing, image)
                mask, areas = np.empty(size, np.uint8), np.zeros(len(self.classes), np.int64)
                for rows, columns, logits in self._iterate_blocks(executable, preprocessing, pixels, size):
                    if np.isnan(logits).any():
                        raise DataError("The model's output is not a number. Check its weights and the image.")
                    mask[rows, columns] = indices = logits.argmax(0)
                    areas += np.bincount(indices.ravel(), minlength=len(areas))
            except DataError as error:
                return MaskPrediction(path, error=str(error))
            overlaid = None if overlay is False else pixels
            files = writer.write_files(name, mask, overlaid, preprocessing.white) if writer else {}
            return MaskPrediction(path, mask, dict(zip(self.classes, areas.tolist(), strict=True)), **files)

        return starmap(predict_image, _iterate_named_images(images, preprocessing.channels, writer))

    def _iterate_blocks(
        self, executable: BatchedExecutable[Segmentation], preprocessing: Preprocessing, pixels: Array, size: Size
    ) -> Iterator[Block]:
        def predict_tile(tile: Array) -> Array:
            logits = executable.run_single(tile)
            if logits.shape[2:] != tile.shape[2:]:
                raise ShapeError(
                    f"The module returned logits of size {logits.shape[2:]} for a tile of size {tile.shape[2:]}. "
                    "End it with F.interpolate to the input's size."
                )
            return logits

        return iterate_blocks(predict_tile, preprocessing, pixels, size, len(self.classes))

    def _run_samples(
        self, executable: BatchedExecutable[Segmentation], preprocessing: Preprocessing, samples: Samples
    ) -> Iterator[BatchOutput]:
        """Each output is one image's lazy iterator of blocks."""
        for index in range(len(samples)):
            try:
                pixels, size = _read_pixels(preprocessing, samples.image(index))
                blocks, message = self._iterate_blocks(executable, preprocessing, pixels, size), None
            except DataError as error:
                blocks, message = iter(()), str(error)
            yield BatchOutput([samples.name(index)], [message], cast(Array, blocks), [False])

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.input_shape))
        return f"<Segmenter: {type(self.module).__name__} from {shape} tiles to {format_names(self.classes)}>"


def _read_pixels(preprocessing: Preprocessing, image: ImageLike) -> tuple[Array, Size]:
    """Returns the pixels that are cut into tiles, and the image's own size."""
    with report_memory_error(image):
        decoded = preprocessing.read_checked(image)
        return preprocessing.reduce_image(decoded), get_image_size(decoded)


def _iterate_named_images(
    images: Any, channels: int, writer: MaskWriter | None
) -> Iterator[tuple[PurePath, ImageLike]]:
    """Names a file by its path below the directory that was given, and an image in memory by its index."""
    is_collection = not (isinstance(images, str | os.PathLike) or is_single_image(images, channels))
    items = (np.asarray(images) if hasattr(images, "shape") else images) if is_collection else [images]
    for index, item in enumerate(items):
        if not isinstance(item, str | os.PathLike):
            yield PurePath(str(index)), read_if_stream(item)
            continue
        for path in find_images([item]):
            if path == Path(item):
                yield PurePath(path.name), path
            elif not (writer and writer.is_output(path)):
                yield path.relative_to(item), path
