"""Renders the reports of a run, of an evaluation and of a data set. A task supplies its own sections."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
from PIL import Image

from lamina.analysis import explain
from lamina.classifier import SuspectLabel
from lamina.data import Audit, Batch, DataSet, Preprocessing
from lamina.data.mask_batches import make_batches
from lamina.errors import DataError, LaminaError, SettingsError
from lamina.filesystem import atomic_write, expand_user_path, prepare_output_path
from lamina.formatting import escape_control_characters
from lamina.report import charts
from lamina.report.gallery import Gallery, encode_data_uri, encode_thumbnail, make_gallery, shorten_name
from lamina.report.redaction import make_data_redactor, make_redactor
from lamina.tasks.base import Task
from lamina.tasks.predictor import Predictor

_BATCH_IMAGE_COUNT, _MAX_LISTED_ERRORS = 16, 5


def write_report(
    path: str | os.PathLike[str],
    *,
    title: str,
    task: Task,
    evaluation: Any,
    split: str,
    preprocessing: Preprocessing,
    history: Sequence[Mapping[str, Any]],
    batch: Batch,
    description: Mapping[str, str],
    findings: Sequence[str],
    predictor: Any = None,
    gallery: Gallery | None = None,
) -> None:
    """`split` names the images of `evaluation`, and `history` holds the rows of metrics.csv, if it is a run's report.

    The task's template can use `evaluation`, `split`, `describe_image` and the filters defined here.
    """
    samples, sections = evaluation.samples, task.make_report_sections(evaluation, batch)
    redact, metric = make_redactor(samples, title), task.primary_metric

    @cache
    def describe_image(index: int, channel: int | None = None) -> dict[str, str]:
        """Returns an image's thumbnail and names and, with a predictor, its heat map for the output `channel`."""
        image, name, thumbnail, heat_map = samples.image(index), redact(samples.name(index)), "", ""
        with suppress(DataError):  # the file was removed during the run
            thumbnail = encode_thumbnail(preprocessing.to_picture(preprocessing(image)))
        if predictor and channel is not None:
            with suppress(LaminaError):  # the same, or no gradient passes through the network
                heat_map = encode_thumbnail(explain(predictor, image, label=int(channel)).overlay)
        return {"thumbnail": thumbnail, "heat_map": heat_map, "path": name, "name": shorten_name(samples, index, name)}

    thumbnails = map(encode_thumbnail, preprocessing.to_picture(batch.images[:_BATCH_IMAGE_COUNT]))
    columns = [(metric.name, metric.is_percentage), ("loss", False)] if history else []
    _render_page(
        path,
        sections.template,
        {
            **sections.variables,
            "kind": "training" if history else "evaluation",
            "title": redact(title),
            "evaluation": evaluation,
            "split": split,
            "describe_image": describe_image,
            "description": {topic: redact(text) for topic, text in description.items()},
            "findings": list(map(redact, findings)),
            "gallery": gallery,
            "last": history[-1] if history else None,
            "charts": [charts.make_chart(history, *column) for column in columns],
            "batch": list(zip(thumbnails, sections.captions, strict=False)),
        },
    )


def write_evaluation_report(
    path: str | os.PathLike[str],
    predictor: Predictor[Any, Any],
    evaluation: Any,
    *,
    title: str = "Evaluation",
    split: str = "labeled",
    description: Mapping[str, str] | None = None,
    findings: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    heat_maps: bool = True,
    gallery: Gallery | None = None,
) -> None:
    """Writes an HTML report of `evaluation`, a result of `predictor.evaluate`. `split` names its images.

    `description` has lines by topic. `findings` defaults to what the evaluation left out, and `preprocessing` to the
    predictor's.
    """
    check_report_path(path)
    samples, preprocessing = evaluation.samples, preprocessing or predictor.preprocessing
    examples = samples.take(np.random.default_rng(0).permutation(len(samples))[:_BATCH_IMAGE_COUNT])
    if findings is None:
        errors = [f"  {error}" for _, error in evaluation.skipped[:_MAX_LISTED_ERRORS]]
        findings = [f"Skipped: {len(evaluation.skipped):,}", *errors] if errors else []
        if evaluation.excluded:
            findings = [*findings, f"In another split too or under two labels, so not scored: {evaluation.excluded:,}"]
    write_report(
        path,
        title=title,
        task=predictor.task,
        evaluation=evaluation,
        split=split,
        preprocessing=preprocessing,
        history=(),
        batch=make_batches(examples, preprocessing, _BATCH_IMAGE_COUNT).batch(0, 0),
        description=description or {},
        findings=findings,
        predictor=predictor if heat_maps and preprocessing == predictor.preprocessing else None,
        gallery=gallery,
    )


def write_data_report(
    path: str | os.PathLike[str], data: DataSet, audit: Audit, suspects: Sequence[SuspectLabel] | None = None
) -> None:
    """Writes an HTML report of the `audit` of `data`, with images of the duplicates and of the `suspects`."""
    check_report_path(path)
    redact = make_data_redactor(data)
    variables = {
        "kind": "data",
        "title": redact(data.name),
        "description": {"Source": " ".join(map(redact, data.sources))} if data.sources else {},
        "findings": list(map(redact, audit.format_findings())),
        "gallery": make_gallery(data, audit, suspects),
        "parts": audit.parts,
        "classes": audit.classes,
    }
    _render_page(path, _read_template("data_report.html"), variables | {"last": None, "charts": [], "batch": []})


def check_report_path(path: str | os.PathLike[str]) -> None:
    """Raises SettingsError unless `path` names an HTML file, so that a typo cannot overwrite data or a model."""
    target = expand_user_path(path)
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise SettingsError(f"The report must be a file that ends in .html, as in report.html, but is {target}.")


def _read_template(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _render_page(path: str | os.PathLike[str], template: str, variables: Mapping[str, Any]) -> None:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.filters |= {
        "percent": _format_percent,
        "count": "{:,}".format,
        "png_uri": lambda pixels: encode_data_uri(Image.fromarray(pixels), "png"),
    }
    page = environment.from_string(_read_template("report.html"))
    html = environment.from_string(template).render(variables, page=page, frame=charts)
    with atomic_write(prepare_output_path(path)) as temp_path:
        temp_path.write_text(html, encoding="utf-8")


def _format_percent(fraction: float | None, digits: int = 1) -> str:
    return "n/a" if fraction is None else f"{fraction:.{digits}%}"
