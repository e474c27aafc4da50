"""`lamina check` and `embed`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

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
    TaskName,
    Window,
)
from lamina.cli.output import print_json, print_result, print_status, show_progress
from lamina.errors import DataError, SettingsError
from lamina.filesystem import expand_user_path, path_exists
from lamina.formatting import escape_control_characters, format_table

if TYPE_CHECKING:
    from lamina.classifier import SuspectLabel
    from lamina.data import Audit

_MAX_LISTED_SUSPECTS, _MAX_LISTED_ERRORS = 20, 5


def check(
    data: Data,
    labels: Annotated[bool, typer.Option("--labels", help="Also rank likely wrong labels.")] = False,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The pretrained network for --labels.")] = None,
    device: Device = "cpu",
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write the findings with images.")
    ] = None,
    group_by: Annotated[str | None, typer.Option(help="Also find groups that lie in two parts; as in train.")] = None,
    task: TaskName = None,
    image_column: ImageColumn = None,
    label_column: LabelColumns = None,
    split_column: SplitColumn = None,
    ignore_index: IgnoreIndex = None,
    list_all: Annotated[bool, typer.Option("--all", help="List every finding, not the first few.")] = False,
    as_json: AsJson = False,
) -> None:
    """Audit a data set, changing nothing.

    It names the columns and directories that were used, counts the classes, and finds unreadable files, exact and
    near duplicates, leaks across parts and conflicting labels.
    """
    from lamina.data import audit, open_data

    if (model or device != "cpu") and not labels:
        option = "--model" if model else "--device"
        raise SettingsError(f"{option} applies only to --labels. Add --labels, or leave it out.")
    if device != "cpu":
        from lamina.core.devices import resolve_accelerator

        resolve_accelerator(device)  # raises before the data is read if there is no such device
    if report:
        from lamina.report import check_report_path, write_data_report

        check_report_path(report)
    dataset = open_data(
        data,
        group_by=group_by,
        task=task,
        image_column=image_column,
        label_column=label_column or None,
        split_column=split_column,
        ignore_index=ignore_index,
    )
    with show_progress("Reading") as progress:
        result = audit(dataset, progress)
    suspects = None
    if labels:
        from lamina.classifier import find_suspect_labels

        with show_progress("Checking the labels") as progress:
            suspects = find_suspect_labels(dataset, result, model=model, device=device, progress=progress)
    if as_json:
        extra = {} if suspects is None else {"suspect_labels": [suspect._asdict() for suspect in suspects]}
        print_json(result.to_dict() | extra)
    else:
        _print_audit(result, suspects, list_all)
    if report:
        write_data_report(report, dataset, result, suspects)
        print_status(f"Report: {escape_control_characters(report)}")
    elif not as_json and (suspects or result.duplicates or result.near_duplicates):
        print_status("To see these images, add --report FILE.html.")


def _print_audit(result: Audit, suspects: list[SuspectLabel] | None, list_all: bool) -> None:
    parts = ", ".join(f"{count:,} {part}" for part, count in result.parts.items())
    targets = f"in {len(result.classes):,} classes" if result.task == "classification" else f"for {result.task}"
    print_result(f"{sum(result.parts.values()):,} images ({parts}) {targets}\n")
    title = {"multilabel": "tag", "regression": "target"}.get(result.task, "class")
    rows = [(name, f"{count:,}") for name, count in result.classes.items()]
    print_result(format_table((title, "images"), rows, numeric=[1]))
    findings = result.format_findings(None) if list_all else result.format_findings()
    findings = findings or ([] if suspects else ["No problems found."])
    print_result("\n".join(["", *map(escape_control_characters, [*result.clean.sources, *findings])]))
    if suspects is None:
        return
    shown = suspects if list_all else suspects[:_MAX_LISTED_SUSPECTS]
    print_result(f"Suspect labels: {len(suspects):,}")
    if shown:
        table = [(f"{suspect.score:.3f}", suspect.label, suspect.suggested, suspect.path) for suspect in shown]
        print_result(format_table(("score", "label", "suggested", "path"), table, numeric=[0]))
    if len(shown) < len(suspects):
        print_result(f"and {len(suspects) - len(shown):,} more, which --all lists")


def embed(
    model: Model,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Image files, and directories to search.")],
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="The file to write.")],
    invert: Invert = True,
    window: Window = None,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Write the features before a model's head.

    The file has the arrays `paths` and `embeddings`. A damaged image is named and skipped.
    """
    from lamina.classifier import embed_images
    from lamina.data.intensity import parse_window
    from lamina.tasks.embedding import check_embeddings_path
    from lamina.tasks.loading import load_predictor

    intensity_range = parse_window(window)
    check_embeddings_path(out)
    if missing := next((path for path in paths if not path_exists(expand_user_path(path))), None):
        raise DataError(f"Cannot find {escape_control_characters(missing)}. Check the path.")
    predictor = load_predictor(model, device)
    with show_progress("Embedding") as progress:
        result = embed_images(predictor, paths, invert=invert, window=intensity_range, progress=progress)
    result.save(out)
    image_count, feature_count = result.embeddings.shape
    if as_json:
        skipped = [{"path": path, "error": error} for path, error in result.skipped]
        print_json({"out": str(out), "images": image_count, "features": feature_count, "skipped": skipped})
        return
    if result.skipped:
        print_status(f"Skipped: {len(result.skipped):,}")
        for _, error in result.skipped[:_MAX_LISTED_ERRORS]:
            print_status(f"  {escape_control_characters(error)}")
    print_result(f"Wrote {escape_control_characters(out)}: {image_count:,} images, {feature_count:,} features each.")


def register_commands(app: typer.Typer) -> None:
    app.command()(embed)
    app.command()(check)
