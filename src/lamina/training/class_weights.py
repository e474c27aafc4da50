"""Resolves the `class_weights` setting."""

import math
import re
from dataclasses import replace

import numpy as np

from lamina.data import Samples
from lamina.data.names import normalize_name
from lamina.errors import SettingsError
from lamina.formatting import format_names
from lamina.tasks.base import Task
from lamina.tasks.classification.classifier import Classification
from lamina.training.settings import Settings

_BALANCED = "balanced"


def apply_class_weights(task: Task, settings: Settings, samples: Samples) -> Task:
    """Returns `task` with the weights in `settings`, scaled so that the mean over sampled images is 1."""
    text = settings.class_weights
    if text is None:
        return task
    if not isinstance(task, Classification):
        raise SettingsError("class_weights applies only to task='classification'. Leave it out.")
    counts = np.bincount(samples.labels, minlength=len(samples.classes))
    if text.strip().lower() != _BALANCED:
        weights = np.array(_parse_weights(text, samples.classes))
    elif settings.balance:
        raise SettingsError("class_weights='balanced' and balance would correct the imbalance twice. Use one of them.")
    else:
        weights = 1 / counts
    weights /= np.average(weights, weights=None if settings.balance else counts)
    return replace(task, class_weights=tuple(weights.tolist()))


def _parse_weights(text: str, classes: tuple[str, ...]) -> list[float]:
    weights: dict[str, float] = {}
    # A comma separates entries only after a weight, since a class name may contain one.
    *entries, remainder = re.split(r"=([^=,]*)(?:,|\Z)", text)
    if remainder.strip() or not entries:
        raise SettingsError(f"class_weights cannot be {text[:80]!r}. Write {_BALANCED}, or NAME=WEIGHT,NAME=WEIGHT.")
    for name, value in zip(map(normalize_name, map(str.strip, entries[::2])), entries[1::2], strict=True):
        if name not in classes or name in weights:
            raise SettingsError(
                f"class_weights names {name[:80]!r}. Name each of these at most once: {format_names(classes)}."
            )
        try:
            weights[name] = float(value)
        except ValueError:
            weights[name] = math.nan
        if not 0 < weights[name] < math.inf:
            raise SettingsError(f"class_weights gives {name!r} the weight {value[:80]!r}. Give a number above 0.")
    return [weights.get(name, 1.0) for name in classes]
