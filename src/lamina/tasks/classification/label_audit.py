"""Ranks likely wrong labels by held-out predictions of a linear model on a pretrained network's features."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lamina.capture.executable import FrozenModule
from lamina.concurrency import ProgressCallback
from lamina.core import Tensor, cat
from lamina.data import Audit, DataSet, Preprocessing, Samples, survey
from lamina.errors import DataError
from lamina.graph import Array
from lamina.nn import Module
from lamina.optim.ridge import fit_ridge
from lamina.tasks.classification.classifier import Classifier
from lamina.tasks.classification.evaluation import Evaluation
from lamina.tasks.classification.prediction import log_softmax
from lamina.tasks.predictor import run_batches

DEFAULT_BACKBONE = "mobilenetv3_large_100"
_MIN_SIDE, _MAX_SIDE, _SIDE_STEP = 96, 224, 32
_STAGE_COUNT, _BATCH_SIZE = 3, 16
# Ridge outputs lie between about 0 and 1. This makes them logits whose temperature is within the range of the search.
_LOGIT_SCALE = 10


class SuspectLabel(NamedTuple):
    """An image that a model fitted to the other images assigns to another class."""

    path: str
    label: str
    suggested: str
    score: float
    """The probability of `suggested` minus that of `label`, from 0 to 1."""


def find_suspect_labels(
    data: DataSet,
    audit: Audit,
    *,
    model: str | None = None,
    device: str = "cpu",
    progress: ProgressCallback | None = None,
) -> list[SuspectLabel]:
    """Returns the images of all splits whose label is likely wrong, likeliest first. `audit` is that of `data`.

    `model` names the pretrained network whose features are used, by default MobileNetV3, and it runs on `device`.
    An image's duplicates or its group are left out with it, so that they do not leak its label.
    """
    if any(samples.target_source is not None for samples in data.parts.values()):
        raise DataError(f"Checking labels needs one class per image, which {data.name} does not have. Omit --labels.")
    if sum(map(bool, audit.classes.values())) < 2:
        raise DataError(f"Checking labels needs two classes or more, but {data.name} has fewer. Omit --labels.")
    unreadable = {entry["path"] for entry in audit.skipped}
    splits = [
        samples.take(np.array([samples.name(index) not in unreadable for index in range(len(samples))]))
        for samples in data.parts.values()
    ]
    names = [samples.name(index) for samples in splits for index in range(len(samples))]
    features = extract_features(splits, model or DEFAULT_BACKBONE, progress, device)
    groups = _merge_groups(names, splits, [*audit.duplicates, *audit.near_duplicates])
    labels = np.concatenate([samples.labels for samples in splits])
    ranking = zip(*(values.tolist() for values in rank_labels(features, labels, groups)), strict=True)
    return [
        SuspectLabel(names[index], data.classes[labels[index]], data.classes[suggested], score)
        for index, suggested, score in ranking
    ]


def rank_labels(features: Array, labels: Array, groups: Array) -> tuple[Array, Array, Array]:
    """Returns the index, suggested class and score of each row that its held-out prediction contradicts."""
    class_count, rows = int(labels.max()) + 1, np.arange(len(labels))
    targets = np.asarray(labels[:, None] == np.arange(class_count), np.float32)
    logits = _LOGIT_SCALE * fit_ridge(features, targets, groups).held_out_predictions
    samples = Samples((), rows, labels, tuple(map(str, range(class_count))))
    temperature = Evaluation.from_logits(samples, [logits]).fit_temperature() or 1.0
    probabilities = np.exp(log_softmax(logits / temperature))
    suggested = probabilities.argmax(1)
    scores = probabilities[rows, suggested] - probabilities[rows, labels]
    # A class that lies within one group is unknown to the model that leaves the group out.
    group_counts = np.bincount(np.unique(np.column_stack([labels, groups]), axis=0)[:, 0])
    suspects = np.flatnonzero((scores > 0) & (group_counts[labels] > 1))
    suspects = suspects[np.argsort(-scores[suspects], kind="stable")]
    return suspects, suggested[suspects], scores[suspects]


def _merge_groups(names: Sequence[str], splits: Sequence[Samples], duplicate_sets: Iterable[Sequence[str]]) -> Array:
    """Returns an integer for each image: that of its group if the data has groups, else of its set of duplicates."""
    groups = [samples.groups for samples in splits if samples.groups is not None]
    roots = {name: members[0] for members in duplicate_sets for name in members}
    keys = np.concatenate(groups).tolist() if len(groups) == len(splits) else [roots.get(name, name) for name in names]
    group_ids: dict[str, int] = {}
    return np.array([group_ids.setdefault(key, len(group_ids)) for key in keys])


def extract_features(
    splits: Sequence[Samples], model: str, progress: ProgressCallback | None = None, device: str = "cpu"
) -> Array:
    """Returns a row for each image of `splits`: the pooled outputs of the last stages of the pretrained `model`."""
    pretrained, largest = Classifier.pretrained(model), max(splits, key=len)
    side = min(max(math.ceil(min(survey(largest).size) / _SIDE_STEP) * _SIDE_STEP, _MIN_SIDE), _MAX_SIDE)
    statistics = (
        {} if survey(largest).deep else {name: getattr(pretrained.preprocessing, name) for name in ("mean", "std")}
    )
    preprocessing = Preprocessing.for_samples(largest, size=side, channels=3, fit="stretch", **statistics)
    extractor = FrozenModule(_StageFeatures(pretrained.module.to(device)), check_independence=False)
    images = (samples.image(index) for samples in splits for index in range(len(samples)))
    chunks, completed_count = [], 0
    for batch in run_batches(extractor, _BATCH_SIZE, preprocessing, images):
        if error := next(filter(None, batch.errors), None):
            raise DataError(f"Cannot check the labels: {error}")
        chunks.append(batch.outputs)
        completed_count += len(batch.outputs)
        if progress:
            progress(completed_count, sum(map(len, splits)))
    return np.concatenate(chunks)


class _StageFeatures(Module):
    def __init__(self, network: Any) -> None:
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        outputs: list[Tensor] = []
        stages = map(self.network.get_submodule, self.network.get_stage_paths()[-_STAGE_COUNT:])
        handles = [stage.register_forward_hook(partial(_append_pooled, outputs)) for stage in stages]
        try:
            self.network(images)
        finally:
            for handle in handles:
                handle.remove()
        return cat(outputs, 1)


def _append_pooled(outputs: list[Tensor], module: Module, arguments: object, result: Tensor) -> None:
    outputs.append(result.mean((2, 3)))
