"""Build, train, analyze and deploy convolutional networks, fast, on a CPU.

Names are imported on first use, so that `import lamina` and the command line start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from lamina import accelerator as accelerator
    from lamina import amp as amp
    from lamina import analysis as analysis
    from lamina import autograd as autograd
    from lamina import cuda as cuda
    from lamina import datasets as datasets
    from lamina import distributed as distributed
    from lamina import fx as fx
    from lamina import jit as jit
    from lamina import linalg as linalg
    from lamina import models as models
    from lamina import multiprocessing as multiprocessing
    from lamina import nn as nn
    from lamina import onnx as onnx
    from lamina import optim as optim
    from lamina import transforms as transforms
    from lamina import tv_tensors as tv_tensors
    from lamina import utils as utils
    from lamina.analysis import dense_matrix as dense_matrix
    from lamina.analysis import diagnose as diagnose
    from lamina.analysis import explain as explain
    from lamina.analysis import features as features
    from lamina.analysis import filter_image as filter_image
    from lamina.analysis import summary as summary
    from lamina.capture.executable import freeze as freeze
    from lamina.classifier import Classifier as Classifier
    from lamina.classifier import load as load
    from lamina.core.profiler import profile as profile
    from lamina.core.public import *  # noqa: F403
    from lamina.core.serialization import save as save
    from lamina.cpu_count import get_num_threads as get_num_threads
    from lamina.cpu_count import set_num_threads as set_num_threads
    from lamina.data import read_image as read_image
    from lamina.nn.functional import conv1d as conv1d
    from lamina.nn.functional import conv2d as conv2d
    from lamina.nn.functional import max_pool2d as max_pool2d
    from lamina.quantization import quantize as quantize
    from lamina.tasks.multilabel.classifier import MultiLabelClassifier as MultiLabelClassifier
    from lamina.tasks.quantization import quantize_model as quantize_model
    from lamina.tasks.regression.regressor import Regressor as Regressor
    from lamina.tasks.segmentation.segmenter import Segmenter as Segmenter
    from lamina.training import train as train

# Every other name is a submodule, or comes from `lamina.core.public`.
_NAMES_BY_MODULE = {
    "analysis": ("dense_matrix", "diagnose", "explain", "features", "filter_image", "summary"),
    "capture.executable": ("freeze",),
    "classifier": ("Classifier", "load"),
    "core.functions": ("_assert",),
    "core.profiler": ("profile",),
    "core.serialization": ("save",),
    "cpu_count": ("get_num_threads", "set_num_threads"),
    "data": ("read_image",),
    "nn.functional": ("conv1d", "conv2d", "max_pool2d"),
    "quantization": ("quantize",),
    "tasks.multilabel.classifier": ("MultiLabelClassifier",),
    "tasks.quantization": ("quantize_model",),
    "tasks.regression.regressor": ("Regressor",),
    "tasks.segmentation.segmenter": ("Segmenter",),
    "training": ("train",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}


def _list_submodules() -> list[str]:
    import pkgutil

    return [module.name for module in pkgutil.iter_modules(globals()["__path__"]) if not module.name.startswith("_")]


def _list_core_names() -> list[str]:
    return [name for name in vars(import_module("lamina.core.public")) if not name.startswith("_")]


def _import_attribute(name: str) -> Any:
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"lamina.{_MODULE_BY_NAME[name]}"), name)
    if not name.startswith("_"):
        if name in _list_submodules():
            return import_module(f"lamina.{name}")
        if name in _list_core_names():
            return getattr(import_module("lamina.core.public"), name)
    raise AttributeError(f"module 'lamina' has no attribute {name!r}")


def __dir__() -> list[str]:
    # Tools such as `help` read every listed name, and `dynamo` needs PyTorch.
    return sorted({*_MODULE_BY_NAME, *_list_submodules(), *_list_core_names()} - {"dynamo"})


if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        value = globals()[name] = _import_attribute(name)
        return value
