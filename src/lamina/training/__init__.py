"""Trains a model on labeled images, and writes a run directory. Nothing here depends on the `Task`.

`api` merges the options; `data_setup` audits and splits the data and selects the task; `defaults` resolves the
remaining settings from `recipes`; `run` loads the images, calls the `trainer` and writes the results.
"""

from lamina.training.api import run_training, train
from lamina.training.comparison import Comparison, compare_runs
from lamina.training.run import Result
from lamina.training.settings import Settings

__all__ = ["Comparison", "Result", "Settings", "compare_runs", "run_training", "train"]
