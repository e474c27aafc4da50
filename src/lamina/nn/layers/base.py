"""Construction, validation and printing, shared by the layers."""

import math
from dataclasses import dataclass, fields
from typing import Any, dataclass_transform

from lamina.core import Tensor, empty
from lamina.errors import SettingsError, ShapeError
from lamina.nn import init
from lamina.nn.module import Module
from lamina.nn.parameter import Parameter

Size = int | tuple[int, ...]


@dataclass_transform(eq_default=False)
def layer_dataclass[LayerClass: type[Module]](cls: LayerClass) -> LayerClass:
    """Derives a layer's constructor and `extra_repr` from its annotated attributes."""
    dataclass(cls, eq=False, repr=False)
    names = [field.name for field in fields(cls)]  # type: ignore[arg-type]
    cls.extra_repr = lambda self: format_attributes(self, *names)  # type: ignore[method-assign]
    return cls


def format_attributes(layer: Module, *names: str, **defaults: object) -> str:
    """`name=value` for each of `names`, and for each of `defaults` whose value differs from the default."""
    changed = (name for name, default in defaults.items() if getattr(layer, name) != default)
    return ", ".join(f"{name}={getattr(layer, name)!r}" for name in (*names, *changed))


def validate_counts(layer: Module, **counts: Any) -> None:
    """Raises unless each of `counts` is a positive integer."""
    for name, count in counts.items():
        if not hasattr(count, "__index__") or count < 1:
            raise SettingsError(f"{type(layer).__name__} needs a positive integer for {name}, not {count!r}.")


def validate_layout(op: str, input: Tensor, *layouts: str) -> None:
    """Raises unless `input` has the rank of one of `layouts`, which have one letter per axis, as in "NCHW"."""
    if not isinstance(input, Tensor):
        raise TypeError(f"{op} takes a tensor but got {type(input).__name__}. Wrap it in lamina.tensor().")
    if input.ndim not in map(len, layouts):
        expected = " or ".join(f"({', '.join(layout)})" for layout in layouts)
        raise ShapeError(f"{op} expects an input of shape {expected} but got shape {tuple(input.shape)}.")


class WeightedLayer(Module):
    """A layer with a weight and an optional bias, initialized uniformly within 1 / sqrt(fan in)."""

    bias: Parameter | None

    def __init__(self, shape: tuple[int, ...], bias_size: int | None, device: Any, dtype: Any) -> None:
        self.weight = Parameter(empty(shape, dtype=dtype, device=device))
        bias = None if bias_size is None else Parameter(empty(bias_size, dtype=dtype, device=device))
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reinitializes the parameters."""
        bound = 1 / math.sqrt(init.fans(self.weight)[0])
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)
