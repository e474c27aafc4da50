"""`lamina summary`, `explain`, `features`, `diagnose` and `filter`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lamina.cli import onnx_options
from lamina.cli.arguments import AsJson, Device, ImageColumn, LabelColumns, Model, SplitColumn, open_data_argument
from lamina.cli.output import print_json, print_result, print_status
from lamina.errors import SettingsError
from lamina.filesystem import path_exists
from lamina.formatting import escape_control_characters, format_table

if TYPE_CHECKING:
    from lamina.analysis import Diagnosis, Explanation, Explanations, Features, Maps, Summary
    from lamina.data import DataSet

ImageArgument = Annotated[Path, typer.Argument(metavar="IMAGE", help="An image file.")]
Figure = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw to this PNG, JPEG, SVG or PDF file.")]
Layer = Annotated[str | None, typer.Option(metavar="NAME", help="As `lamina summary` lists. Default: the last maps.")]
Label = Annotated[str | None, typer.Option(metavar="CLASS", help="A class's name.")]


def _reject_overwriting_image(out: Path | None, *images: Path | None) -> None:
    for image in images:
        if out and image and path_exists(out) and path_exists(image) and out.samefile(image):
            raise SettingsError(f"--out would overwrite the image, {image}. Name another file.")


def _check_figure(out: Path | None, *images: Path | None) -> None:
    """Validates `out` before the computation starts."""
    from lamina.analysis.plotting import get_figure_format

    _reject_overwriting_image(out, *images)
    if out:
        get_figure_format(out)


def _find_unused_path(stem: str) -> Path:
    """Returns `stem`.png, with a numeric suffix if that file exists."""
    path, number = Path(f"{stem}.png"), 1
    while path_exists(path):
        number += 1
        path = Path(f"{stem}-{number}.png")
    return path


def _open_optional_data(
    data: str | None, image_column: str | None, label_columns: list[str] | None, split_column: str | None
) -> DataSet | None:
    if data is None and (image_column or label_columns or split_column):
        raise SettingsError("--image-column, --label-column and --split-column need a table. Name the data too.")
    return None if data is None else open_data_argument(data, image_column, label_columns, split_column)


def _output_result(
    result: Summary | Explanation | Explanations | Features | Maps | Diagnosis,
    text: object,
    out: Path | None,
    as_json: bool,
    **json_fields: Any,
) -> None:
    if out:
        result.save(out)
        print_status(f"Wrote {escape_control_characters(out)}")
    if as_json:
        print_json(result.to_dict() | json_fields | ({"figure": str(out)} if out else {}))
    else:
        print_result(text)


def summary(
    model: Model,
    input_shape: Annotated[str | None, typer.Option(metavar="CxHxW", help="Default: the model's own.")] = None,
    depth: Annotated[int | None, typer.Option(metavar="N", help="Merge layers nested deeper than N.")] = None,
    out: Figure = None,
    as_json: AsJson = False,
) -> None:
    """Show each layer's shape, cost and receptive field."""
    from lamina import analysis

    sides = input_shape.lower().replace("x", " ").replace(",", " ").split() if input_shape is not None else None
    if sides is not None and (len(sides) != 3 or not all(side.isdecimal() and len(side) < 7 for side in sides)):
        raise SettingsError(f"--input-shape is channels, height and width, as in 3x224x224, not {input_shape}.")
    _check_figure(out)
    result = analysis.summary(model, list(map(int, sides)) if sides else None, depth=depth)
    _output_result(result, result, out, as_json)


def explain(
    model: Model,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, drawn in one figure.")],
    method: Annotated[str | None, typer.Option(metavar="gradcam|saliency|occlusion", help="Default: gradcam.")] = None,
    label: Label = None,
    layer: Layer = None,
    out: Figure = None,
    device: Device = "cpu",
    as_json: AsJson = False,
    classes: onnx_options.Classes = None,
    mean: onnx_options.Mean = None,
    std: onnx_options.Std = None,
    size: onnx_options.Size = None,
    fit: onnx_options.Fit = None,
    crop_fraction: onnx_options.CropFraction = None,
    interpolation: onnx_options.Interpolation = None,
) -> None:
    """Draw a heat map of the evidence for a class.

    The class is the likeliest, unless --label names another.
    """
    from lamina import analysis

    _check_figure(out, *images)
    predictor = onnx_options.load_model_argument(
        model, device, classes, mean, std, size, fit, crop_fraction, interpolation
    )
    results = analysis.explain(predictor, images, method=method, label=label, layer=layer)
    out = out or _find_unused_path(f"{images[0].stem}-{results[0].method}")
    if len(results) == 1:
        first_line = f"{results[0].label}  {results[0].format_output()}"
        lines = map(escape_control_characters, [first_line, *results[0].format_labels()[1:]])
        _output_result(results[0], "\n".join(lines), out, as_json)
        return
    pairs = list(zip(images, results, strict=True))
    lines = map(escape_control_characters, ("  ".join([str(path), *x.format_labels()]) for path, x in pairs))
    entries = [{"path": str(path), **result.to_dict()} for path, result in pairs]
    _output_result(results, "\n".join(lines), out, as_json, explanations=entries)


def features(
    model: Model,
    layer: Layer = None,
    channel: Annotated[int | None, typer.Option(metavar="N", help="Optimize an input for this channel.")] = None,
    label: Label = None,
    least: Annotated[bool, typer.Option("--least", help="Optimize for the weakest response.")] = False,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Also search this data set.")] = None,
    image_column: ImageColumn = None,
    label_column: LabelColumns = None,
    split_column: SplitColumn = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the layer's maps for this image.")] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Of the optimization. Default: 256.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Of the optimization. Default: 0.")] = None,
    device: Device = "cpu",
    out: Figure = None,
    as_json: AsJson = False,
) -> None:
    """Draw what a network has learned.

    By default its first filters; with --image, a layer's maps; with --channel or --label, what activates that unit.
    """
    from lamina import analysis
    from lamina.tasks.loading import load_predictor

    _check_figure(out, image)
    dataset = _open_optional_data(data, image_column, label_column, split_column)
    out = out or _find_unused_path("features")
    provided = {name: value for name, value in {"steps": steps, "seed": seed}.items() if value is not None}
    if channel is None and label is None:
        if least or data or provided or (layer and not image):
            raise SettingsError("Say what to look at: add --channel N or --label CLASS, or --image FILE for maps.")
        predictor = load_predictor(model, device)
        maps = analysis.activation_maps(predictor, image, layer) if image else analysis.first_filters(predictor)
        _output_result(maps, escape_control_characters(maps.title), out, as_json)
        return
    if image:
        raise SettingsError("--image draws every channel of a layer. Leave out --channel and --label.")
    predictor = load_predictor(model, device)
    result = analysis.features(predictor, layer, channel, label=label, least=least, data=dataset, **provided)  # type: ignore[arg-type]
    _output_result(result, escape_control_characters(result.unit), out, as_json)
    if not as_json:
        examples = [*filter(None, [result.optimized]), *result.most, *result.least]
        rows = [(f"{example.response:.3g}", example.name) for example in examples]
        print_result(format_table(("response", "input"), rows, numeric=[0]))


def diagnose(
    model: Model,
    data: Annotated[str | None, typer.Argument(metavar="DATA", help="A data set. Default: embedded digits.")] = None,
    images: Annotated[int, typer.Option(metavar="N", help="How many images to use.")] = 128,
    image_column: ImageColumn = None,
    label_column: LabelColumns = None,
    split_column: SplitColumn = None,
    out: Figure = None,
    as_json: AsJson = False,
) -> None:
    """Find vanishing gradients, dead units and trouble with shifts.

    A zoo name without published weights means a new, untrained network.
    """
    from lamina import analysis

    _check_figure(out)
    if data is None:
        print_status("Using the embedded digits. Name your own data after the model.")
    dataset = _open_optional_data(data, image_column, label_column, split_column)
    result = analysis.diagnose(model, dataset, images=images)
    _output_result(result, result, out, as_json)


def filter_image(
    image: ImageArgument,
    kernel: Annotated[str, typer.Option(metavar="NAME|MATRIX", help="A name, or '1 2 1; 0 0 0; ...'.")] = "gaussian",
    size: Annotated[int | None, typer.Option(help="Of a blur, in pixels; odd.")] = None,
    sigma: Annotated[float | None, typer.Option(help="Of gaussian and unsharp, in pixels.")] = None,
    angle: Annotated[float | None, typer.Option(help="Of motion, in degrees counterclockwise.")] = None,
    amount: Annotated[float | None, typer.Option(help="Of sharpen and unsharp.")] = None,
    padding: Annotated[str, typer.Option(metavar="reflect|replicate|circular|zeros|valid")] = "reflect",
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="An image file, or .npy for exact values.")] = None,
) -> None:
    """Blur, sharpen or find edges in an image.

    The kernels: gaussian, box, motion, lens, sobel-x, sobel-y, sobel (their magnitude), laplacian, sharpen, unsharp.
    """
    from lamina import analysis

    _reject_overwriting_image(out, image)
    options = {"size": size, "sigma": sigma, "angle": angle, "amount": amount}
    provided = {name: value for name, value in options.items() if value is not None}
    out = out or _find_unused_path(f"{image.stem}-filtered")
    analysis.filter_image(image, kernel, padding=padding, **provided).save(out)
    print_result(f"Wrote {escape_control_characters(out)}")


def register_commands(app: typer.Typer) -> None:
    for command in summary, explain, features, diagnose:
        app.command()(command)
    app.command("filter")(filter_image)
