"""Cross-validation: trains each fold as a run of its own, and pools their out-of-fold evaluations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from statistics import fmean, stdev
from typing import Any

import numpy as np

from lamina.data import DataSet, Samples
from lamina.distributed.launcher import get_process_group
from lamina.errors import SettingsError
from lamina.filesystem import path_exists
from lamina.report import write_evaluation_report
from lamina.report.gallery import Gallery
from lamina.training.calibration import calibrate_network
from lamina.training.run import Result
from lamina.training.run_directory import RunDirectory
from lamina.training.settings import Settings

SCORED_ON = "out-of-fold"


@dataclass(frozen=True)
class CrossValidationResult(Result):
    """Its `evaluation` pools the folds, and its `classifier` was trained on the images of all of them."""

    def __str__(self) -> str:
        return "\n".join([*(f"{topic}: {text}" for topic, text in _describe_folds(self).items()), super().__str__()])


def check_fold_settings(settings: Settings) -> None:
    if settings.fold and settings.fold > (settings.folds or 0):
        raise SettingsError(f"fold={settings.fold} needs folds of at least {settings.fold}. Set folds, or remove fold.")
    if settings.folds and settings.validation is not None:
        raise SettingsError("With folds, each fold is the validation split in turn. Remove validation.")
    if settings.folds and settings.patience:
        raise SettingsError("patience would select weights on the images that folds scores. Remove one of the two.")


def divide_time(settings: Settings) -> Settings:
    """Gives each fold, and the model that trains on all of them, an equal share of `time`."""
    if not settings.time or not settings.folds:
        return settings
    return replace(settings, time=max(1.0, settings.time / (settings.folds + 1)))


def cross_validate(
    final: Result,
    data: DataSet,
    settings: Settings,
    train_fold: Callable[..., Result],
    description: Mapping[str, str],
    findings: Sequence[str],
    gallery: Gallery,
) -> Result:
    """Trains the folds of `data.train` with the resolved `settings` of the run `final`, and replaces its report.

    `train_fold` is `run_training` with the data and the untrained model bound.
    """
    group, directory, predictor = get_process_group(), RunDirectory(final.folder), final.classifier
    task, evaluations, fold_summaries = predictor.task, [], []
    for fold in range(1, (settings.folds or 0) + 1):
        path = directory.path / f"fold-{fold}"
        is_started = group.run_on_rank_zero(lambda: path_exists(path))  # noqa: B023 (called at once)
        result = train_fold(out=path, resume=is_started, settings=replace(settings, fold=fold, calibrate=False))
        evaluations.append(result.evaluation)
        fold_summaries.append(select_scores(result) | {key: result.summary[key] for key in ("folder", "seconds")})
    tuned_task, pooled = task.tune_decoding(_pool_evaluations(evaluations, data.train))
    held_out, temperature = final.evaluation, final.summary["temperature"]
    if not data.validation:  # the folds replace the validation split that the final model lacks
        if settings.calibrate is not False:
            temperature = calibrate_network(predictor.module, predictor.input_shape, pooled)
        predictor = tuned_task.make_predictor(
            predictor.module, predictor.preprocessing, predictor.training_fingerprints
        )
        held_out = predictor.evaluate(data.test) if data.test else held_out
    pooled = pooled.with_temperature(temperature) if temperature else pooled
    summary = final.summary | predictor.task.summarize_evaluation(pooled)
    summary |= {"images": len(pooled.samples), "scored_on": SCORED_ON, "temperature": temperature}
    summary |= {"folds": fold_summaries, "seconds": sum(run["seconds"] for run in (final.summary, *fold_summaries))}
    if (split := final.summary["scored_on"]) != "training":
        summary["held_out"] = select_scores(replace(final, evaluation=held_out)) | {"scored_on": split}
    result = CrossValidationResult(predictor, directory.path, pooled, summary)
    if not group.rank:
        with directory.translate_write_errors():
            if not data.validation and not path_exists(directory.result):
                predictor.save(directory.model)
            write_evaluation_report(
                directory.report,
                predictor,
                pooled,
                title=data.name,
                split=SCORED_ON,
                description={**_describe_folds(result), **description},
                findings=findings,
                gallery=gallery,
                heat_maps=False,  # the final model has trained on these images, and did not make these errors
            )
    return result


def select_scores(result: Result) -> dict[str, Any]:
    """Returns the task's scalar metrics, and the number of scored images."""
    scores = result.classifier.task.summarize_evaluation(result.evaluation)
    scalars = {name: value for name, value in scores.items() if value is None or isinstance(value, float)}
    return scalars | {"images": len(result.evaluation.samples)}


def _pool_evaluations(evaluations: Sequence[Any], samples: Samples) -> Any:
    """Concatenates the array fields, which have a row per image. Each fold has opened its own copy of `samples`."""
    rows, order = np.concatenate([evaluation.samples.rows for evaluation in evaluations]), np.argsort(samples.rows)
    indices = order[np.searchsorted(samples.rows, rows, sorter=order)]
    merged = {}
    for field in fields(evaluations[0]):
        values = [getattr(evaluation, field.name) for evaluation in evaluations]
        if array_count := sum(isinstance(value, np.ndarray) for value in values):
            merged[field.name] = np.concatenate(values) if array_count == len(values) else None
    return replace(evaluations[0], samples=samples.take(indices), **merged)


def _describe_folds(result: Result) -> dict[str, str]:
    metric, summary = result.classifier.task.primary_metric, result.summary
    values = [fold[metric.name] for fold in summary["folds"]]
    mean, deviation = map(metric.format_value, (fmean(values), stdev(values)))
    listed = ", ".join(map(metric.format_value, values))
    lines = {"Folds": f"{metric.name} {listed}; mean {mean}, standard deviation {deviation}"}
    if held_out := summary.get("held_out"):
        value = metric.format_value(held_out[metric.name])
        lines["Final model"] = f"{metric.name} {value} on {held_out['images']:,} {held_out['scored_on']} images"
    return lines
