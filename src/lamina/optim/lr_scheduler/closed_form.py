"""Schedules that follow a fixed curve from the starting rate."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

from lamina.errors import SettingsError
from lamina.optim.lr_scheduler.base import ClosedFormScheduler, LRScheduler, expand_to_groups, validate_positive
from lamina.optim.optimizer import Optimizer


class StepLR(ClosedFormScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size: int = validate_positive("step_size", step_size)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, step: float) -> float:
        return math.pow(self.gamma, step // self.step_size)


class MultiStepLR(ClosedFormScheduler):
    """Multiplies the rate by `gamma` at each of `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1):
        self.milestones, self.gamma = sorted(map(int, milestones)), gamma
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, step: float) -> float:
        return self.gamma ** bisect_right(self.milestones, step)


class ExponentialLR(ClosedFormScheduler):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, step: float) -> float:
        return math.pow(self.gamma, step)


class ConstantLR(ClosedFormScheduler):
    """Holds the rate at `factor` of itself for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        if not 0 <= factor <= 1:
            raise SettingsError(f"factor must be between 0 and 1, not {factor}.")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, step: float) -> float:
        return self.factor if step < self.total_iters else 1.0


class LinearLR(ClosedFormScheduler):
    """Moves the rate in a straight line from `start_factor` to `end_factor` of itself, over `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise SettingsError(
                f"start_factor must be in (0, 1] and end_factor in [0, 1], not {start_factor} and {end_factor}."
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, step: float) -> float:
        if step >= self.total_iters:
            return self.end_factor
        return self.start_factor + (self.end_factor - self.start_factor) * step / self.total_iters


class WarmupLR(LinearLR):
    """Raises the rate in equal steps, so that update number `steps` is the first at the full rate."""

    def __init__(self, optimizer: Optimizer, steps: int, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1 / validate_positive("steps", steps), 1.0, steps - 1, last_epoch)


class PolynomialLR(ClosedFormScheduler):
    """Brings the rate to zero over `total_iters` steps, as the remaining fraction to the `power`."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = validate_positive("total_iters", total_iters), power
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, step: float) -> float:
        return math.pow(max(1 - step / self.total_iters, 0), self.power)


class CosineAnnealingLR(ClosedFormScheduler):
    """Lowers the rate to `eta_min` along half a cosine wave of `T_max` steps."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = validate_positive("T_max", T_max), eta_min
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, step: float) -> float:
        return (1 + math.cos(math.pi * (step / self.T_max))) / 2


class CosineAnnealingWarmRestarts(ClosedFormScheduler):
    """Cosine annealing that starts again after `T_0` steps, each wave `T_mult` times as long as the last."""

    def __init__(self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1):
        if T_mult < 1:
            raise SettingsError(f"T_mult must be 1 or more, not {T_mult}.")
        self.T_0, self.T_mult, self.eta_min = validate_positive("T_0", T_0), T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, step: float) -> float:
        length = self.T_0
        while self.T_mult > 1 and step >= length:
            step, length = step - length, length * self.T_mult
        return (1 + math.cos(math.pi * (step % length) / length)) / 2

    def get_lr(self) -> list[float]:
        return self._compute_closed_form()  # A restart forgets changes made from outside.


class LambdaLR(LRScheduler):
    """Sets the rate to the starting rate times `lr_lambda(step)`. Takes one function, or one for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = expand_to_groups(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [lr * factor(self.last_epoch) for lr, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class MultiplicativeLR(LambdaLR):
    """Multiplies the rate by `lr_lambda(step)` at every step."""

    def get_lr(self) -> list[float]:
        pairs = zip(self._get_current_lrs(), self.lr_lambdas, strict=True)
        return [lr * factor(self.last_epoch) if self.last_epoch else lr for lr, factor in pairs]
