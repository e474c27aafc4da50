"""PyTorch's paths to the layers, such as `nn.modules.batchnorm._BatchNorm`, which model sources import.

Each submodule is a view of a few of lamina's modules, plus the private names that such sources use.
"""

import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from types import ModuleType
from typing import Any

from lamina.nn.layers import convolution, losses, normalization


def _ntuple(length: int) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * length


# For each of PyTorch's submodules: lamina's modules under `nn` that define its layers.
_SOURCES = {
    "activation": ["layers.activations", "layers.attention"],
    "batchnorm": ["layers.normalization"],
    "container": ["containers"],
    "conv": ["layers.convolution"],
    "distance": ["layers.linear"],
    "dropout": ["layers.activations"],
    "flatten": ["layers.reshaping"],
    "fold": ["layers.reshaping"],
    "instancenorm": ["layers.normalization"],
    "linear": ["layers.linear", "layers.reshaping"],
    "loss": ["layers.losses"],
    "module": ["module"],
    "normalization": ["layers.normalization"],
    "padding": ["layers.reshaping"],
    "pixelshuffle": ["layers.reshaping"],
    "pooling": ["layers.pooling"],
    "sparse": ["layers.linear"],
    "upsampling": ["layers.reshaping"],
    "utils": [],
}
_PRIVATE_NAMES: dict[str, dict[str, Any]] = {
    "batchnorm": {"_BatchNorm": normalization.BatchNorm, "_NormBase": normalization._ChannelNorm},
    "conv": {"_ConvNd": convolution.Convolution},
    "instancenorm": {"_InstanceNorm": normalization._InstanceNorm},
    "loss": {"_Loss": losses._Loss, "_WeightedLoss": losses._WeightedLoss},
    "utils": {"_ntuple": _ntuple}
    | {name: _ntuple(length) for length, name in enumerate(("_single", "_pair", "_triple", "_quadruple"), 1)},
}


def _register_submodule(name: str, sources: Iterable[str]) -> None:
    classes = {
        key: value
        for source in sources
        for key, value in vars(import_module(f"lamina.nn.{source}")).items()
        if isinstance(value, type) and value.__module__.startswith("lamina.nn.") and not key.startswith("_")
    }
    submodule = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}")
    vars(submodule).update(classes | _PRIVATE_NAMES.get(name, {}))
    globals().update(classes | {name: submodule})


for _name, _sources in _SOURCES.items():
    _register_submodule(_name, _sources)
