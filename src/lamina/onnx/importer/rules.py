"""The table of import rules. A rule computes one ONNX op with lamina's tensor functions."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from lamina.capture.validation import MAX_AXES
from lamina.core import Tensor, make_scalar, tensor
from lamina.core.operands import make_device_agnostic
from lamina.errors import ShapeError
from lamina.graph import Array

MAX_ELEMENTS = 2**36  # of one lazy value, for a whole batch
MAX_FOLDED_ELEMENTS = 2**27  # of one value that NumPy computes


class Rule(NamedTuple):
    """`function(node, *inputs)` returns a tensor or an array, or a tuple of them. An omitted input is None."""

    function: Callable[..., Any]
    static_inputs: tuple[int, ...]  # passed as arrays, so they may depend only on constants and shapes
    array_inputs: tuple[int, ...]  # passed as arrays if they are static, and otherwise as tensors

    def takes_tensor(self, index: int) -> bool:
        return index not in self.static_inputs and index not in self.array_inputs


RULES: dict[str, Rule] = {}
FUSED_OP_TYPES = (
    "FakeQuantize",
    "Linear",
    "SiLU",
    "SliceScatter",
)  # created by the importer's passes, and not part of ONNX


def register_rule[F: Callable[..., Any]](
    *op_types: str, static: tuple[int, ...] = (), arrays: tuple[int, ...] = ()
) -> Callable[[F], F]:
    def add_rule(function: F) -> F:
        RULES.update(dict.fromkeys(op_types, Rule(function, static, arrays)))
        return function

    return add_rule


def to_tensor(value: Tensor | Array) -> Tensor:
    """A float of rank 0 becomes a scalar argument, like a Python number in a hand-written module."""
    if isinstance(value, Tensor):
        return value
    if value.ndim == 0 and value.dtype.kind == "f":
        return make_scalar(value.item(), value.dtype)
    return make_device_agnostic(tensor(value))


def to_ints(values: Iterable[int] | Array) -> tuple[int, ...]:
    return tuple(np.ravel(np.asarray(values, np.int64)).tolist())


def check_size(shape: tuple[int, ...], limit: int = MAX_FOLDED_ELEMENTS) -> None:
    if len(shape) > MAX_AXES or math.prod(filter(None, shape)) > limit:
        raise ShapeError(f"a value of shape {shape!s:.200} exceeds the limit of {limit:,} elements or {MAX_AXES} axes")
