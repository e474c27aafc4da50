"""Schedules made of other schedules."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from lamina.errors import ModelError, SettingsError, UnsupportedError
from lamina.optim.lr_scheduler.base import LRScheduler
from lamina.optim.lr_scheduler.plateau import ReduceLROnPlateau
from lamina.optim.optimizer import Optimizer


class _Combined(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        if not schedulers:
            raise SettingsError(f"{type(self).__name__} needs at least one schedule.")
        self.optimizer = optimizer or schedulers[0].optimizer
        if any(scheduler.optimizer is not self.optimizer for scheduler in schedulers):
            raise SettingsError("The schedules belong to different optimizers. Make them all for the same one.")
        if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
            raise SettingsError("ReduceLROnPlateau needs a metric at each step. Call its step(metric) yourself.")
        self._schedulers = list(schedulers)
        self.last_epoch = 0
        self._set_lrs(self._get_current_lrs())

    def step(self, epoch: float | None = None) -> None:
        if epoch is not None:
            raise UnsupportedError(f"{type(self).__name__} moves one step at a time. Call step() with no argument.")
        self.last_epoch += 1
        self._step_schedulers()
        self._set_lrs(self._get_current_lrs())

    def _step_schedulers(self) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        states = state_dict.get("_schedulers", ())
        if len(states) != len(self._schedulers):
            raise ModelError(f"The state is for {len(states)} schedules but this has {len(self._schedulers)}.")
        for scheduler, state in zip(self._schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        super().load_state_dict(state_dict)


class ChainedScheduler(_Combined):
    """Steps several schedules at once, so that their effects multiply."""

    def _step_schedulers(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()


class SequentialLR(_Combined):
    """Runs schedules one after another, such as a warm-up and a decay. Each takes over at its milestone."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        super().__init__(schedulers, optimizer)
        if len(milestones) != len(schedulers) - 1 or list(milestones) != sorted(milestones):
            raise SettingsError(
                f"{len(schedulers)} schedules need {len(schedulers) - 1} rising milestones, not {list(milestones)}."
            )
        self._milestones = list(milestones)
        _restart_scheduler(self)

    def _step_schedulers(self) -> None:
        current = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in (0, *self._milestones):
            _restart_scheduler(current)
        else:
            current.step()


def _restart_scheduler(scheduler: LRScheduler) -> None:
    """Takes a schedule to its first step, as if no other had touched the rates."""
    for group in scheduler.optimizer.param_groups:
        group["lr"] = group["initial_lr"]
    waiting = [scheduler]
    while waiting:
        member = waiting.pop()
        member.last_epoch = -1
        waiting += getattr(member, "_schedulers", [])
    scheduler.step()
