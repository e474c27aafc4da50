"""Opens, audits and splits the training data, and selects its task."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lamina.data import DataLike, DataSet, Samples, audit, open_data, split
from lamina.data.fingerprints import match_fingerprints
from lamina.data.folds import select_fold
from lamina.data.samples import Array
from lamina.data.validation_split import restore_split
from lamina.errors import SettingsError
from lamina.filesystem import expand_user_path
from lamina.progress import Display
from lamina.report.gallery import Gallery, make_gallery
from lamina.tasks.base import Task
from lamina.tasks.registry import get_task_type
from lamina.training.settings import USER_DATA, Settings


def get_data_setting(data: DataLike) -> str | None:
    """Returns the value of the `data` setting for the argument `data`."""
    if isinstance(data, str | os.PathLike):
        return resolve_existing_path(data)
    return None if data is None else USER_DATA


def resolve_existing_path(name: str | os.PathLike[str]) -> str:
    """Makes an existing path absolute, so that the run replays from any directory. A name such as mnist is kept."""
    path = expand_user_path(name)
    return str(path.resolve()) if os.path.exists(path) else os.fspath(name)  # noqa: PTH110 (never raises)


def open_training_data(data: DataLike, settings: Settings) -> DataSet:
    """Opens `data`, or for None `settings.data`, with the grouping and columns in `settings`."""
    if data is None and settings.data == USER_DATA:
        raise SettingsError("That run's images were passed in Python, and are not in its directory. Give them again.")
    return open_data(
        settings.data if data is None else data,
        group_by=settings.group_by,
        image_column=settings.image_column,
        label_column=settings.label_column,
        split_column=settings.split_column,
        task=settings.task,
        ignore_index=settings.ignore_index,
    )


def infer_task(samples: Samples) -> Task:
    """Returns the task for the targets of `samples`. Nothing else in training refers to a specific task."""
    task: Task = get_task_type(samples.task).for_samples(samples)
    return task


def prepare_data(
    data: DataLike,
    settings: Settings,
    display: Display,
    *,
    trained_fingerprints: Array | None = None,
    saved_split: Mapping[str, Sequence[str]] | None = None,
) -> tuple[DataSet, list[str], Gallery]:
    """Returns the data to train on, the audit's findings, and the images of its duplicates for the report.

    Images in `trained_fingerprints`, which a parent model was trained on, are never evaluated. `saved_split` has the
    image names of each split, and replaces both the audit's exclusions and the seeded split.
    """
    dataset = open_training_data(data, settings)
    if dataset.validation and settings.validation is not None:
        raise SettingsError(
            f"{dataset.name} has its own validation split, so validation={settings.validation} is unused. Remove it."
        )
    display.print_status(*dataset.sources)
    with display.show_progress("Checking the images") as update_progress:
        report = audit(dataset, update_progress)
    findings, clean = report.format_findings(), report.clean
    if trained_fingerprints is not None:
        clean = _remove_trained_images(clean, trained_fingerprints)
        if removed_count := sum(map(len, report.clean.parts.values())) - sum(map(len, clean.parts.values())):
            findings.append(f"Training images of the parent model, so not scored: {removed_count}")
    display.print_status(*findings)
    task = infer_task(clean.train)
    if saved_split is None:
        is_trained = None if trained_fingerprints is None else match_fingerprints(clean.train, trained_fingerprints)
        stratified, seed = task.stratify_data(clean), settings.seed or 0
        if settings.folds:
            prepared = select_fold(stratified, settings.folds, settings.fold, seed=seed, keep_in_training=is_trained)
        else:
            prepared = split(stratified, settings.validation, seed=seed, keep_in_training=is_trained)
    else:
        prepared = restore_split(replace(dataset, skipped=clean.skipped), saved_split)
    prepared = task.stratify_data(prepared)  # from the final training split, so that a resumed run has the same strata
    if settings.balance and task.name != "classification" and len(prepared.train.classes) < 2:
        raise SettingsError(
            f"balance samples the strata of the targets equally, but {dataset.name} has too few images or groups for "
            "more than one stratum. Leave it out."
        )
    if settings.patience and not prepared.validation:
        raise SettingsError("Early stopping needs validation images, and there are none. Add some, or drop patience.")
    return prepared, findings, make_gallery(dataset, report)


def _remove_trained_images(data: DataSet, trained_fingerprints: Array) -> DataSet:
    """Removes the images in `trained_fingerprints`, and their duplicates, from the validation and test splits."""

    def select_untrained(samples: Samples) -> Samples:
        is_trained = match_fingerprints(samples, trained_fingerprints)
        if samples.clusters is not None:
            is_trained = np.isin(samples.clusters, samples.clusters[is_trained])
        return samples.take(~is_trained)

    return replace(data, validation=select_untrained(data.validation), test=select_untrained(data.test))
