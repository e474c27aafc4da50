"""A line search for the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6).

The constants and the safeguards are PyTorch's, so that both try the same steps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from lamina.graph import Array

_DECREASE_FACTOR, _CURVATURE_FACTOR = 1e-4, 0.9
_MIN_PARAMETER_CHANGE = 1e-9
_MIN_GROWTH, _MAX_GROWTH = 0.01, 10  # of the step while no minimum is bracketed
_EDGE_FRACTION = 0.1  # of the bracket: a step this near to an end makes too little progress


class Trial(NamedTuple):
    """The objective at one step along the search direction."""

    step_size: float
    loss: float
    gradient: Array
    slope: float  # the directional derivative


def _minimize_cubic(a: Trial, b: Trial, low: float, high: float) -> float:
    """The minimizer, between `low` and `high`, of the cubic through the losses and slopes of two trials."""
    a, b = (a, b) if a.step_size <= b.step_size else (b, a)
    width = b.step_size - a.step_size
    d1 = a.slope + b.slope - 3 * (b.loss - a.loss) / width if width else math.nan
    discriminant = d1 * d1 - a.slope * b.slope
    if not discriminant >= 0 or not (denominator := b.slope - a.slope + 2 * math.sqrt(discriminant)):
        return (low + high) / 2
    return min(max(b.step_size - width * (b.slope + math.sqrt(discriminant) - d1) / denominator, low), high)


def search_strong_wolfe(
    evaluate_step: Callable[[float], Trial], start: Trial, step_size: float, direction_norm: float, max_trials: int
) -> Trial:
    """The first trial that meets the conditions, or the best one after `max_trials` more than the first."""

    def is_too_high(trial: Trial) -> bool:
        return trial.loss > start.loss + _DECREASE_FACTOR * trial.step_size * start.slope

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE_FACTOR * start.slope

    previous, trial, trial_count = start, evaluate_step(step_size), 0
    while trial_count < max_trials:
        if is_too_high(trial) or (trial_count > 1 and trial.loss >= previous.loss):
            break
        if is_flat(trial):
            return trial
        if trial.slope >= 0:
            break
        min_step = trial.step_size + _MIN_GROWTH * (trial.step_size - previous.step_size)
        step_size = _minimize_cubic(previous, trial, min_step, trial.step_size * _MAX_GROWTH)
        previous, trial, trial_count = trial, evaluate_step(step_size), trial_count + 1
    else:
        previous = start

    best, other = (previous, trial) if previous.loss <= trial.loss else (trial, previous)
    was_near_edge = False
    for _ in range(trial_count, max_trials):
        low, high = sorted((best.step_size, other.step_size))
        if (high - low) * direction_norm < _MIN_PARAMETER_CHANGE:
            break
        step_size, margin = _minimize_cubic(best, other, low, high), _EDGE_FRACTION * (high - low)
        is_near_edge = min(high - step_size, step_size - low) < margin
        if is_near_edge and (was_near_edge or not low < step_size < high):
            step_size, is_near_edge = high - margin if high - step_size < step_size - low else low + margin, False
        trial, was_near_edge = evaluate_step(step_size), is_near_edge
        if is_too_high(trial) or trial.loss >= best.loss:
            best, other = (best, trial) if best.loss <= trial.loss else (trial, best)
        elif is_flat(trial):
            return trial
        else:
            best, other = trial, best if trial.slope * (other.step_size - best.step_size) >= 0 else other
    return best
