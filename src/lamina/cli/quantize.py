"""`lamina quantize`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lamina.cli import onnx_options
from lamina.cli.arguments import AsJson, Data, IgnoreIndex, ImageColumn, LabelColumns, Model, SplitColumn
from lamina.cli.output import print_json, print_result, show_progress


def quantize(
    model: Model,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The model file to write, ending in .safetensors.")],
    max_error: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="The limit on the outputs' relative error. Default: 0.05.")
    ] = None,
    max_samples: Annotated[
        int | None, typer.Option(metavar="N", help="The number of images to calibrate on. Default: 256.")
    ] = None,
    score: Annotated[bool, typer.Option(help="Score both models. Without it, the images need no labels.")] = True,
    image_column: ImageColumn = None,
    label_column: LabelColumns = None,
    split_column: SplitColumn = None,
    ignore_index: IgnoreIndex = None,
    as_json: AsJson = False,
    classes: onnx_options.Classes = None,
    mean: onnx_options.Mean = None,
    std: onnx_options.Std = None,
    size: onnx_options.Size = None,
    fit: onnx_options.Fit = None,
    crop_fraction: onnx_options.CropFraction = None,
    interpolation: onnx_options.Interpolation = None,
) -> None:
    """Write an int8 copy of a model, about a quarter of the size.

    It calibrates on the training part of DATA, and scores both models as `lamina eval` does.
    """
    from lamina.tasks.quantization import quantize_model

    options: dict[str, Any] = {
        "max_error": max_error,
        "max_samples": max_samples,
        "image_column": image_column,
        "label_column": label_column or None,
        "split_column": split_column,
        "ignore_index": ignore_index,
    }
    provided = {name: value for name, value in options.items() if value is not None}
    predictor = onnx_options.load_model_argument(
        model, "cpu", classes, mean, std, size, fit, crop_fraction, interpolation
    )
    with show_progress("Scoring") as progress:
        summary = quantize_model(model, data, out, score=score, progress=progress, predictor=predictor, **provided)
    if as_json:
        print_json(summary.to_dict())
    else:
        print_result(summary)


def register_commands(app: typer.Typer) -> None:
    app.command()(quantize)
