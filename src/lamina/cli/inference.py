"""`lamina eval`, `predict` and `export`."""

import inspect
import stat
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lamina.cli import onnx_options, output
from lamina.cli.arguments import (
    AsJson,
    Data,
    Device,
    IgnoreIndex,
    ImageColumn,
    Invert,
    LabelColumns,
    Model,
    SplitColumn,
    Window,
    open_data_argument,
)
from lamina.cli.output import format_percent, print_json, print_result, print_status, show_progress
from lamina.errors import DataError, SettingsError
from lamina.filesystem import expand_user_path, path_exists
from lamina.formatting import escape_control_characters, format_table

if TYPE_CHECKING:
    from lamina.classifier import Evaluation
    from lamina.data import Samples
    from lamina.tasks.predictor import Predictor

_MAX_LISTED_COUNT = 5
_PREDICT_FLAGS = {"top_k": "--top-k", "threshold": "--threshold", "output_directory": "--out", "overlay": "--overlay"}


def evaluate(
    model: Model,
    data: Data,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a row for each image here.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write a report here.")] = None,
    audit: Annotated[bool, typer.Option(help="Leave out images that are in the training part too.")] = True,
    image_column: ImageColumn = None,
    label_column: LabelColumns = None,
    split_column: SplitColumn = None,
    ignore_index: IgnoreIndex = None,
    invert: Invert = True,
    window: Window = None,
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
    """Score a model on labeled images.

    It takes the test part of DATA, else its validation part, else all of it.
    """
    from lamina.classifier import Evaluation
    from lamina.data.intensity import parse_window

    intensity_range = parse_window(window)
    if csv:
        _check_scores_file(expand_user_path(csv))
    if report:
        from lamina.report import check_report_path, write_evaluation_report

        check_report_path(report)
    predictor = onnx_options.load_model_argument(
        model, device, classes, mean, std, size, fit, crop_fraction, interpolation
    )
    options = {"task": predictor.task.name, "target_names": predictor.task.output_names}
    dataset = open_data_argument(data, image_column, label_column, split_column, ignore_index=ignore_index, **options)
    with show_progress("Scoring") as progress:
        evaluation = predictor.evaluate(dataset, audit=audit, progress=progress, invert=invert, window=intensity_range)
    if evaluation.inverted:
        print_status(f"Inverted to match the training images: {evaluation.inverted:,}. --no-invert turns that off.")
    if evaluation.skipped:
        print_status(f"Skipped: {len(evaluation.skipped):,}")
        for _, error in evaluation.skipped[:_MAX_LISTED_COUNT]:
            print_status(f"  {escape_control_characters(error)}")
    if evaluation.excluded:
        print_status(
            f"Not scored, being in another part too or under two labels: {evaluation.excluded:,}. See `lamina check`."
        )
    if seen := _count_training_images(predictor, model, evaluation.samples):
        print_status(
            f"The model was trained on {seen:,} of these images, so the score flatters it. Score it on new ones."
        )
    if as_json:
        print_json(evaluation.to_dict())
    elif isinstance(evaluation, Evaluation):
        _print_evaluation(evaluation)
    else:
        print_result(evaluation.format_text())
    if csv:
        evaluation.write_csv(csv)
    if report:
        split = "test" if dataset.test else "validation" if dataset.validation else "labeled"
        description = {"Model": model} | (
            {"Warning": f"The model was trained on {seen:,} of these images."} if seen else {}
        )
        preprocessing = predictor.preprocessing.with_overrides(invert=invert, window=intensity_range)
        write_evaluation_report(
            report,
            predictor,
            evaluation,
            title=dataset.name,
            split=split,
            description=description,
            preprocessing=preprocessing,
        )
        print_status(f"Report: {escape_control_characters(report)}")


def _check_scores_file(path: Path) -> None:
    """Raises unless `path` is new or holds earlier scores, so that a typo cannot overwrite labels or a model."""
    from lamina.tasks.base import SCORE_COLUMNS
    from lamina.tasks.classification.evaluation import CSV_COLUMNS

    if path.is_dir():
        raise SettingsError(f"--csv names a directory, {path}. Name a file, such as {path / 'scores.csv'}.")
    if path_exists(path) and stat.S_ISREG(path.stat().st_mode):
        headers = tuple(",".join(columns).encode() for columns in (CSV_COLUMNS, SCORE_COLUMNS))
        with path.open("rb") as file:
            if (start := file.read(max(map(len, headers)))) and not start.startswith(headers):
                raise SettingsError(f"--csv would overwrite {path}, which holds no earlier scores. Name another file.")


def _count_training_images(predictor: Predictor[Any, Any], model: str, samples: Samples) -> int:
    """Images are matched by their pixels, so neither their paths nor the working directory matter."""
    from lamina.data.fingerprints import match_fingerprints

    fingerprints = predictor.training_fingerprints
    if fingerprints is None and path_exists(expand_user_path(model)):
        from lamina.training.parent import recover_training_fingerprints

        fingerprints = recover_training_fingerprints(model, samples)
    return 0 if fingerprints is None else int(match_fingerprints(samples, fingerprints).sum())


def _print_evaluation(evaluation: Evaluation) -> None:
    low, high = map(format_percent, evaluation.interval())
    print_result(
        f"Accuracy {format_percent(evaluation.accuracy)} on {evaluation.images:,} images (95% interval {low} to {high})"
    )
    print_result(f"Majority-class baseline {format_percent(evaluation.baseline_accuracy)}")
    auc = "-" if evaluation.auc is None else f"{evaluation.auc:.4f}"
    print_result(f"Balanced accuracy {format_percent(evaluation.balanced_accuracy)}")
    print_result(f"Macro F1 {format_percent(evaluation.macro_f1)}, AUC {auc}")
    if len(evaluation.classes) > 5:
        print_result(f"Top-5 accuracy {format_percent(evaluation.top(5))}")
    print_result("")
    rows = [
        (name, f"{images:,}", *map(format_percent, fractions))
        for name, (images, *fractions) in evaluation.per_class.items()
    ]
    print_result(format_table(("class", "images", "precision", "recall", "F1"), rows, numeric=range(1, 5)))
    if confused := evaluation.most_confused(_MAX_LISTED_COUNT):
        print_result("")
        print_result(format_table(("class", "taken for", "images"), confused, numeric=[2]))


def predict(
    model: Model,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Image files, and directories to search.")],
    top_k: Annotated[
        int | None, typer.Option("--top-k", min=1, metavar="K", help="Give the K likeliest classes.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="P", help="Give no label below this.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For segmentation: write the masks here.")] = None,
    overlay: Annotated[
        bool | None, typer.Option("--overlay/--no-overlay", help="With --out, also draw each mask over its image.")
    ] = None,
    invert: Invert = True,
    window: Window = None,
    device: Device = "cpu",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each file.")] = False,
    classes: onnx_options.Classes = None,
    mean: onnx_options.Mean = None,
    std: onnx_options.Std = None,
    size: onnx_options.Size = None,
    fit: onnx_options.Fit = None,
    crop_fraction: onnx_options.CropFraction = None,
    interpolation: onnx_options.Interpolation = None,
) -> None:
    """Label image files and directories.

    A damaged file gets a row with its error, and the others go on.
    """
    from lamina.classifier import Classifier
    from lamina.data.intensity import parse_window

    intensity_range = parse_window(window)
    if as_csv and as_json:
        raise SettingsError("Choose either --csv or --json.")
    if (as_csv or as_json) and (last := Path(paths[-1])).suffix.lower() in (".csv", ".json", ".jsonl"):
        flag = "--csv" if as_csv else "--json"
        raise SettingsError(f"{flag} prints its rows and takes no file. To keep them, write: {flag} > {last}")
    predictor: Any = onnx_options.load_model_argument(
        model, device, classes, mean, std, size, fit, crop_fraction, interpolation
    )
    options = _select_options(predictor, top_k=top_k, threshold=threshold, output_directory=out, overlay=overlay)
    predictions = predictor.stream(
        paths if len(paths) > 1 else paths[0], invert=invert, window=intensity_range, **options
    )
    may_invert, class_count = bool(predictor.preprocessing.background), len(predictor.task.output_names)
    if as_json:
        write_prediction: output.Writer = output.print_prediction_json
    elif not isinstance(predictor, Classifier):
        write_prediction = (
            output.make_csv_writer(predictor.csv_columns, may_invert) if as_csv else output.print_prediction
        )
    elif as_csv:
        write_prediction = output.make_ranking_csv_writer(min(top_k or 1, class_count), may_invert)
    else:
        write_prediction = output.make_ranking_table_writer(predictor.classes, min(top_k or 1, class_count))
    count: Counter[bool] = Counter()
    for prediction in predictions:
        write_prediction(prediction)
        count[prediction.error is None] += 1
    if missing := [path for path in paths if _is_missing(path)]:
        others = f" and {len(missing) - 1:,} more" if missing[1:] else ""
        raise DataError(f"Cannot find {escape_control_characters(missing[0])}{others}. Check the path.")
    if not count[True]:
        raise DataError(
            f"There is no readable image in {escape_control_characters(paths[0])}. Give image files or directories."
        )
    if count[False]:
        print_status(f"{count[False]:,} of {count.total():,} files could not be labeled.")


def _select_options(predictor: Any, **options: Any) -> dict[str, Any]:
    """Returns the options that are not None. Raises for one that the predictor's task does not have."""
    provided = {name: value for name, value in options.items() if value is not None}
    if flags := [
        _PREDICT_FLAGS[name] for name in provided if name not in inspect.signature(predictor.stream).parameters
    ]:
        raise SettingsError(f"{flags[0]} does not apply to a {type(predictor).__name__}. Omit it.")
    return provided


def _is_missing(path: str) -> bool:
    try:
        return not path_exists(path)
    except OSError:  # unreadable, and its row gives the cause
        return False


def export(
    model: Model,
    out: Annotated[Path, typer.Argument(metavar="OUT.onnx", help="The file to write.")],
    invert: Invert = True,
    window: Window = None,
) -> None:
    """Write a model as ONNX, and verify it.

    The file holds the normalization, the class names and the rule for resizing.
    """
    from lamina.data.intensity import parse_window
    from lamina.tasks.loading import load_predictor

    if out.suffix.lower() != ".onnx":
        raise SettingsError(f"The file to write must end in .onnx, as in model.onnx, but is {out}.")
    difference = load_predictor(model).export(out, invert=invert, window=parse_window(window))
    print_result(f"Wrote {out}. ONNX Runtime gives the same outputs, to within {difference:.0e} of the largest.")


def register_commands(app: typer.Typer) -> None:
    app.command("eval")(evaluate)
    app.command()(predict)
    app.command()(export)
