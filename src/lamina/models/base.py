"""The base classes of the zoo's networks, and the metadata that each family declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

import lamina.nn as nn
from lamina.core import Tensor, no_grad, zeros
from lamina.core.scheduler import capture_scope
from lamina.errors import SettingsError, ShapeError
from lamina.graph import topological_sort

_ALIAS_NAMES = ("stem", "head")


type StateArrays = dict[str, np.ndarray]


class LayerPaths(NamedTuple):
    """Module paths that a family declares. If one is a container, its first or last weighted layer is meant."""

    stem: str = ""
    head: str = ""
    stages: tuple[str, ...] = ()  # The last module at each resolution, from the finest.


class _LayerAlias:  # a non-data descriptor, so that a child of the same name takes precedence
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, network: Network | None, owner: type) -> Any:
        return self if network is None else network.get_submodule(_resolve_alias(network, self._name))


class Network(nn.Module):
    """An image classifier of the zoo. It takes batches of images of any size from `least_size` pixels a side.

    `stem` is the layer that reads the image, and `head` the layer that scores the classes. Assigning to either
    replaces that layer. In a subclass with its own `forward` or `logits`, assignment adds a child of that name.
    """

    least_size = 1
    stem = _LayerAlias()
    head = _LayerAlias()
    _lamina_paths = LayerPaths()
    _lamina_assigned_layers: Mapping[str, nn.Module] = {}  # By alias name; replaced, never mutated.

    def forward(self, images: Tensor) -> Tensor:
        if not isinstance(images, Tensor):
            raise TypeError(f"A network takes a Tensor but got {type(images).__name__}. Wrap it in lamina.tensor().")
        name, shape, min_size = type(self).__name__, tuple(images.shape), self.least_size
        if len(shape) != 4:
            raise ShapeError(
                f"{name} expects a batch of images (N, C, H, W) but got shape {shape}. "
                "Add the batch with x.unsqueeze(0), or a single channel with x.unsqueeze(1)."
            )
        if min(shape[2:]) < min_size:
            channels_last = shape[3] <= 4 and min(shape[1:3]) >= min_size
            remedy = "The channels seem to be last: use x.permute(0, 3, 1, 2)." if channels_last else "Enlarge them."
            raise ShapeError(
                f"{name} needs images of at least {min_size}x{min_size} pixels but got shape {shape}. {remedy}"
            )
        scores: Tensor = self.logits(images)
        return scores

    def logits(self, images: Tensor) -> Any:
        """The logits of `images`, whose shape `forward` has validated."""
        raise NotImplementedError

    def get_stage_paths(self) -> tuple[str, ...]:
        """The modules whose outputs are the last feature maps at each resolution, from the finest."""
        return self._lamina_paths.stages

    def set_drop_rates(self, dropout: float, stochastic_depth: float = 0.0) -> Self:
        """Sets every dropout layer's probability, and a stochastic depth that rises linearly to the last block."""
        branches = [module for module in self.modules() if isinstance(module, nn.StochasticDepth)]
        if not (0 <= dropout <= 1 and 0 <= stochastic_depth <= 1):
            raise SettingsError(f"dropout={dropout} and stochastic_depth={stochastic_depth} must be from 0 to 1.")
        layers = [module for module in self.modules() if isinstance(module, nn.Dropout)]
        if (dropout and not layers) or (stochastic_depth and not branches):
            raise SettingsError(f"{type(self).__name__} has no layer for one of these rates. Pass 0 for it.")
        for layer in layers:
            layer.p = dropout
        for number, branch in enumerate(branches, 1):
            branch.p = stochastic_depth * number / len(branches)
        return self

    def _lamina_convert_state(self, state: StateArrays) -> StateArrays:
        """Maps the keys of a published weights file to those of `state_dict`."""
        return state

    def __setattr__(self, name: str, value: Any) -> None:
        if not _is_alias(self, name) or not _has_builtin_forward(self):
            super().__setattr__(name, value)
            return
        if not isinstance(value, nn.Module):
            raise TypeError(f"{type(self).__name__}.{name} must be a Module, not {type(value).__name__}.")
        path = _resolve_alias(self, name)
        current = self.get_submodule(path)
        if current is not self._lamina_assigned_layers.get(name) and not get_weighted_layers(current):
            raise AttributeError(
                f"{type(self).__name__}.{path} no longer has weights, so assigning to {name!r} is ambiguous. "
                f"Assign to {path!r} to replace it, or use another name to add a module."
            )
        self.set_submodule(path, value)
        self._lamina_assigned_layers = {**self._lamina_assigned_layers, name: value}

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """Adds a child. The names `stem` and `head` act as in an assignment."""
        if _is_alias(self, name) and isinstance(module, nn.Module):
            setattr(self, name, module)
        else:
            super().add_module(name, module)

    register_module = add_module


def _is_alias(network: Network, name: str) -> bool:
    """False also where the family itself has a child of that name, as ConvNeXt does."""
    if name not in _ALIAS_NAMES or name in vars(network):
        return False
    return not getattr(network._lamina_paths, name).startswith(f"{name}.")


def get_end_layer(network: Network, name: str) -> tuple[str, Any]:
    """The path and the layer of the "stem" or "head", even if a container has that name."""
    path = _resolve_alias(network, name)
    return path, network.get_submodule(path)


def _has_builtin_forward(network: Network) -> bool:
    """Whether the forward pass is lamina's own, which would never call a new child."""
    cls = type(network)
    is_builtin = all(method.__module__.startswith("lamina.") for method in (cls.forward, cls.logits))
    return is_builtin and cls.logits is not Network.logits and vars(network).keys().isdisjoint(("forward", "logits"))


def _resolve_alias(network: Network, name: str) -> str:
    """The path of the layer that `stem` or `head` refers to."""
    modules = dict(network.named_modules())
    for path, module in modules.items():
        if module is network._lamina_assigned_layers.get(name):
            return path
    root = getattr(network._lamina_paths, name)
    if root not in modules or not _has_builtin_forward(network):  # The declaration no longer applies.
        root = ""
    paths = [
        path for path, module in modules[root].named_modules(prefix=root) if isinstance(module, nn.Conv2d | nn.Linear)
    ]
    if not paths and not root:
        raise AttributeError(f"{type(network).__name__} has no {name}: it has no Conv2d or Linear layer.")
    return paths[0 if name == "stem" else -1] if paths else root


def get_weighted_layers(network: nn.Module) -> list[nn.Conv2d | nn.Linear]:
    """The convolutions and linear layers, in order of registration."""
    return [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]


def initialize_for_relu(network: nn.Module, mode: str = "fan_out") -> None:
    """Keeps the activations' variance from layer to layer (He et al., 2015). The head keeps its default."""
    for layer in get_weighted_layers(network)[:-1]:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode=mode)
        else:
            nn.init.kaiming_uniform_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def get_variant[Key, Value](variants: Mapping[Key, Value], key: Key, parameter_name: str = "variant") -> Value:
    if key not in variants:
        raise SettingsError(f"{parameter_name} must be one of {', '.join(map(str, variants))}, not {key!r}.")
    return variants[key]


def find_stage_paths(features: nn.Module) -> tuple[str, ...]:
    """The children of a flat `features` container that precede a pooling layer or end it."""
    is_pool = [isinstance(layer, nn.MaxPool2d | nn.AvgPool2d) for layer in features.children()]
    return tuple(f"features.{index}" for index, pair in enumerate(pairwise([*is_pool, True])) if pair == (False, True))


class SequentialNetwork(Network):
    """A network in three parts: convolutions, a pool to a fixed size, and dense layers."""

    features: nn.Module
    avgpool: nn.Module
    classifier: nn.Module
    _lamina_paths = LayerPaths("features", "classifier")

    def get_stage_paths(self) -> tuple[str, ...]:
        return find_stage_paths(self.features)

    def logits(self, images: Tensor) -> Any:
        return self.classifier(self.avgpool(self.features(images)).flatten(1))


class FitTo(nn.AdaptiveAvgPool2d):
    """Averages the map of a large image down to the size that the dense layers were made for."""

    def forward(self, input: Tensor) -> Tensor:
        return input if input.shape[2] == input.shape[3] == self.output_size else super().forward(input)


@dataclass(frozen=True)
class Architecture:
    """A named network of the zoo. `input_shape` (C, H, W) and `num_classes` are those that it was designed for."""

    name: str
    build: Callable[[int, int], Network] = field(repr=False)  # From the input channels and the class count.
    input_shape: tuple[int, int, int]
    num_classes: int
    tags: tuple[str, ...] = ()  # Of its pretrained weights, the default first.

    @cached_property
    def _network(self) -> Network:
        with capture_scope():  # Only shapes are needed, so the random weights are never computed.
            return self.build(self.input_shape[0], self.num_classes).eval()

    @property
    def parameters(self) -> int:
        """The number of trainable values."""
        return sum(parameter.numel() for parameter in self._network.parameters())

    @cached_property
    def macs(self) -> int:
        """The multiply-accumulates of one forward pass on an image of `input_shape`."""
        with capture_scope(), no_grad():
            output = self._network(zeros(1, *self.input_shape))
        return sum(node.op.count_macs(node) for node in topological_sort([output._node]) if node.op)

    @property
    def least_size(self) -> int:
        """The minimum height and width of an image."""
        return self._network.least_size
