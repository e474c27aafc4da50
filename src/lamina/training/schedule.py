"""The learning rate and the image size as functions of progress, which runs from 0 to 1 by steps or by the clock."""

import math
from collections import deque
from statistics import fmean, median

from lamina.data.image_ops import Size
from lamina.training import recipes

_MIN_TIMED_STEPS = 10
# The cost of evaluating an image, relative to training on it.
_EVALUATION_COST = 0.5
# For the interpreter's start-up, which precedes the clock, and for writing the results.
_OVERHEAD_SECONDS = 1.5


def compute_lr_scale(progress: float, warmup: float) -> float:
    """Returns the fraction of the peak learning rate: linear warm-up, then linear decay to zero."""
    return min(max(progress / warmup, 0.01), (1 - progress) / (1 - warmup))


def compute_input_size(progress: float, start: int | None, final: Size) -> Size:
    """The size grows slowly at first, while steps are cheap, and is `final` from `FULL_SIZE_PROGRESS`."""
    side = min(final)
    smaller_sides = range(start or side, side, recipes.SIZE_STEP)
    if not smaller_sides or progress >= recipes.FULL_SIZE_PROGRESS:
        return final
    scale = smaller_sides[int((progress / recipes.FULL_SIZE_PROGRESS) ** 2 * len(smaller_sides))] / side
    return round(final[0] * scale), round(final[1] * scale)


def compute_mean_area(progress: float, start: int | None, final: Size) -> float:
    """The mean number of pixels per input over the rest of the run."""
    if not start:
        return math.prod(final)
    return fmean(math.prod(compute_input_size(1 - (1 - progress) * index / 16, start, final)) for index in range(16))


class Deadline:
    """Spreads the remaining schedule over the remaining time, less a reserve for the final evaluation."""

    def __init__(self, seconds: float, final_batch_count: float) -> None:
        self.seconds, self.final_batch_count = seconds, final_batch_count
        self._durations: deque[float] = deque(maxlen=9)

    def get_remaining_seconds(self, elapsed: float) -> float:
        """Seconds until training should end."""
        # The durations of the first steps include compilation.
        step_time = median(self._durations) if len(self._durations) > 2 else 0.0
        reserve = _OVERHEAD_SECONDS + self.final_batch_count * step_time * _EVALUATION_COST
        return max(self.seconds - elapsed - min(reserve, self.seconds / 2), 0.0)

    def advance_progress(self, progress: float, elapsed: float, duration: float) -> float:
        """The progress after a step of `duration` seconds. A few steps run even if the time is spent."""
        self._durations.append(duration)
        step_time = min(duration, median(self._durations)) if len(self._durations) > 1 else 0.0
        remaining = self.get_remaining_seconds(elapsed)
        increment = (1 - progress) * step_time / (remaining + step_time) if remaining > step_time / 2 else 1.0
        return min(progress + min(increment, 1 / _MIN_TIMED_STEPS), 1.0)
