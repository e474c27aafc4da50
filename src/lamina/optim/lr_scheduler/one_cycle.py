"""The one-cycle schedule (Smith and Topin, 2017)."""

import math
from collections.abc import Sequence

from lamina.errors import SettingsError
from lamina.optim.lr_scheduler.base import LRScheduler, expand_to_groups, validate_choice, validate_positive
from lamina.optim.optimizer import Optimizer


class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr` over the first `pct_start` of training, then lowers it almost to zero.

    Momentum moves the other way. Call `step()` after every batch, and give the length as `total_steps`, or as
    `epochs` and `steps_per_epoch`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise SettingsError("OneCycleLR needs total_steps, or both epochs and steps_per_epoch.")
            total_steps = validate_positive("epochs", epochs) * validate_positive("steps_per_epoch", steps_per_epoch)
        if not 0 <= pct_start <= 1:
            raise SettingsError(f"pct_start must be between 0 and 1, not {pct_start}.")
        peaks = expand_to_groups(optimizer, "max_lr", max_lr)
        lows = expand_to_groups(optimizer, "base_momentum", base_momentum)
        highs = expand_to_groups(optimizer, "max_momentum", max_momentum)
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise SettingsError(f"{type(optimizer).__name__} has no momentum to cycle. Pass cycle_momentum=False.")
        self.total_steps: int = validate_positive("total_steps", total_steps)
        self.anneal_strategy = validate_choice("anneal_strategy", anneal_strategy, "cos", "linear")
        self.pct_start, self.three_phase, self.cycle_momentum = pct_start, three_phase, cycle_momentum
        if last_epoch == -1:
            for group, peak, low, high in zip(optimizer.param_groups, peaks, lows, highs, strict=True):
                group.update(initial_lr=peak / div_factor, max_lr=peak, min_lr=peak / div_factor / final_div_factor)
                if cycle_momentum:
                    group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_epoch)

    def _interpolate_phase(self, start: float, peak: float, end: float) -> float:
        """The current value of something that goes from `start` to `peak` to `end`."""
        rise = self.pct_start * self.total_steps - 1
        corners = [(rise, peak), *[(2 * rise, start)] * self.three_phase, (self.total_steps - 1, end)]
        step0, value0 = 0.0, start
        while len(corners) > 1 and self.last_epoch > corners[0][0]:
            step0, value0 = corners.pop(0)
        step1, value1 = corners[0]
        done = (self.last_epoch - step0) / (step1 - step0) if step1 != step0 else 1.0
        left = (1 + math.cos(math.pi * done)) / 2 if self.anneal_strategy == "cos" else 1 - done
        return value1 + (value0 - value1) * left

    def get_lr(self) -> list[float]:
        return [self._interpolate_phase(g["initial_lr"], g["max_lr"], g["min_lr"]) for g in self.optimizer.param_groups]

    def step(self, epoch: float | None = None) -> None:
        if (self.last_epoch + 1 if epoch is None else epoch) > self.total_steps:
            raise SettingsError(f"OneCycleLR was made for {self.total_steps} steps and has run out. Raise total_steps.")
        super().step(epoch)
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            momentum = self._interpolate_phase(group["max_momentum"], group["base_momentum"], group["max_momentum"])
            if "betas" in group:
                group["betas"] = momentum, group["betas"][1]
            else:
                group["momentum"] = momentum
