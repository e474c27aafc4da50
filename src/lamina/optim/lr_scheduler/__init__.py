"""Schedules for an optimizer's learning rate."""

from typing import TYPE_CHECKING

from lamina.optim.lr_scheduler.base import LRScheduler as LRScheduler
from lamina.optim.lr_scheduler.closed_form import ConstantLR as ConstantLR
from lamina.optim.lr_scheduler.closed_form import CosineAnnealingLR as CosineAnnealingLR
from lamina.optim.lr_scheduler.closed_form import CosineAnnealingWarmRestarts as CosineAnnealingWarmRestarts
from lamina.optim.lr_scheduler.closed_form import ExponentialLR as ExponentialLR
from lamina.optim.lr_scheduler.closed_form import LambdaLR as LambdaLR
from lamina.optim.lr_scheduler.closed_form import LinearLR as LinearLR
from lamina.optim.lr_scheduler.closed_form import MultiplicativeLR as MultiplicativeLR
from lamina.optim.lr_scheduler.closed_form import MultiStepLR as MultiStepLR
from lamina.optim.lr_scheduler.closed_form import PolynomialLR as PolynomialLR
from lamina.optim.lr_scheduler.closed_form import StepLR as StepLR
from lamina.optim.lr_scheduler.closed_form import WarmupLR as WarmupLR
from lamina.optim.lr_scheduler.combined import ChainedScheduler as ChainedScheduler
from lamina.optim.lr_scheduler.combined import SequentialLR as SequentialLR
from lamina.optim.lr_scheduler.one_cycle import OneCycleLR as OneCycleLR
from lamina.optim.lr_scheduler.plateau import ReduceLROnPlateau as ReduceLROnPlateau

_LRScheduler = LRScheduler  # The name that older PyTorch scripts subclass.

if not TYPE_CHECKING:  # type checkers read the imports, and cannot evaluate this
    __all__ = [name for name, value in globals().items() if callable(value)]
