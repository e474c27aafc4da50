"""Optimizers, and in `lr_scheduler` the schedules of their learning rates."""

from lamina.optim import lr_scheduler
from lamina.optim.adam import Adam, AdamW
from lamina.optim.adaptive import Adadelta, Adagrad, RMSprop
from lamina.optim.lbfgs import LBFGS
from lamina.optim.optimizer import Optimizer
from lamina.optim.sgd import SGD

__all__ = ["LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
