"""The base classes of learning rate schedulers."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from lamina.errors import ModelError, SettingsError
from lamina.optim.optimizer import Optimizer


class LRScheduler:
    """Sets each parameter group's learning rate at every `step()`, called once an epoch or once a batch.

    A subclass defines `get_lr`, from `last_epoch` (the steps so far) and `base_lrs` (the starting rates).
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = validate_optimizer(optimizer)
        if last_epoch != -1 and any("initial_lr" not in group for group in optimizer.param_groups):
            raise SettingsError("To resume with last_epoch, first load the optimizer's state, which has initial_lr.")
        self.base_lrs: list[Any] = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.last_epoch: Any = last_epoch
        self._take_initial_step()

    def _take_initial_step(self) -> None:
        self.step()

    def get_lr(self) -> list[float]:
        """Each group's rate for step `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr.")

    def step(self, epoch: float | None = None) -> None:
        """Moves to the next step, or to `epoch`."""
        if len(self.optimizer.param_groups) != len(self.base_lrs):
            raise SettingsError("The optimizer has gained a parameter group. Make a new schedule for it.")
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_lrs(self.get_lr() if epoch is None else self._compute_closed_form())

    def _compute_closed_form(self) -> list[float]:
        """The rates at `last_epoch`, independent of the current ones."""
        return self.get_lr()

    def _set_lrs(self, lrs: Sequence[float]) -> None:
        for group, lr in zip(self.optimizer.param_groups, lrs, strict=True):
            group["lr"] = lr
        self._last_lr = list(lrs)

    def _get_current_lrs(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[float]:
        """The rates that the last `step()` set."""
        return self._last_lr

    def state_dict(self) -> dict[str, Any]:
        """The settings and progress, as plain values. Functions are left out."""
        return copy.deepcopy({name: value for name, value in vars(self).items() if self._is_saved(name)})

    def _is_saved(self, name: str) -> bool:
        return name not in ("optimizer", "lr_lambdas", "_schedulers") and not callable(getattr(self, name))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave. The current rates belong to the optimizer's state: load that too."""
        names = [name for name in vars(self) if self._is_saved(name)]
        if missing := [name for name in names if name not in state_dict]:
            raise ModelError(
                f"The state lacks {', '.join(missing)} of {type(self).__name__}. Use the schedule that saved it."
            )
        vars(self).update(copy.deepcopy({name: value for name, value in state_dict.items() if name != "_schedulers"}))


class ClosedFormScheduler(LRScheduler):
    """A schedule that scales the current rate as its curve changes, so that several compose and manual changes last."""

    eta_min = 0.0  # The rate at which the curve is zero.

    def _compute_factor(self, step: float) -> float:
        """The learning rate at `step`, as a fraction of the initial one."""
        raise NotImplementedError

    def _take_initial_step(self) -> None:
        self.step(None if self.last_epoch == -1 else self.last_epoch + 1)

    def get_lr(self) -> list[float]:
        before = self._compute_factor(self.last_epoch - 1) if self.last_epoch else 1.0
        if before == 0:
            return self._compute_closed_form()
        change = self._compute_factor(self.last_epoch) / before
        return [lr if change == 1 else self._scale_lr(lr, change) for lr in self._get_current_lrs()]

    def _compute_closed_form(self) -> list[float]:
        return [self._scale_lr(lr, self._compute_factor(self.last_epoch)) for lr in self.base_lrs]

    def _scale_lr(self, lr: float, factor: float) -> float:
        return self.eta_min + (lr - self.eta_min) * factor


def validate_optimizer(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"A schedule takes an optimizer first, not {type(optimizer).__name__}.")
    return optimizer


def expand_to_groups(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    """An option given once, or once for each parameter group."""
    groups = len(validate_optimizer(optimizer).param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * groups
    if len(values) != groups:
        raise SettingsError(f"{name} has {len(values)} values but the optimizer has {groups} parameter groups.")
    return values


def validate_positive(name: str, value: Any) -> Any:
    if value is None or not value > 0:
        raise SettingsError(f"{name} must be above zero, not {value!r}.")
    return value


def validate_choice(name: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise SettingsError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value
