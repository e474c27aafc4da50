"""The scheduler that monitors a metric."""

import math
from collections.abc import Sequence
from typing import SupportsFloat

from lamina.errors import SettingsError
from lamina.optim.lr_scheduler.base import LRScheduler, expand_to_groups, validate_choice, validate_optimizer
from lamina.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for more than `patience` steps.

    `mode` says whether the metric should fall ("min") or rise ("max"). It must beat its best by `threshold`, as a
    fraction ("rel") or an amount ("abs"). The `cooldown` steps after a cut are not counted.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if not 0 <= factor < 1:
            raise SettingsError(f"factor must be from 0 to below 1, not {factor}.")
        self.optimizer = validate_optimizer(optimizer)
        self.mode = validate_choice("mode", mode, "min", "max")
        self.threshold_mode = validate_choice("threshold_mode", threshold_mode, "rel", "abs")
        self.factor, self.patience, self.threshold, self.cooldown, self.eps = factor, patience, threshold, cooldown, eps
        self.min_lr = min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._get_min_lrs()
        self._set_lrs(self._get_current_lrs())

    def _get_min_lrs(self) -> list[float]:
        return expand_to_groups(self.optimizer, "min_lr", self.min_lr)

    def _is_improvement(self, value: float) -> bool:
        margin = self.threshold if self.mode == "max" else -self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value > bar if self.mode == "max" else value < bar

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Takes this epoch's metric, such as the validation loss."""
        value, lrs = float(metrics), self._get_current_lrs()
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._is_improvement(value):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        if self.num_bad_epochs > self.patience:
            lowered = [max(lr * self.factor, floor) for lr, floor in zip(lrs, self._get_min_lrs(), strict=True)]
            lrs = [new if old - new > self.eps else old for old, new in zip(lrs, lowered, strict=True)]
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._set_lrs(lrs)
