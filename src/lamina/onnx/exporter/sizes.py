"""Sizes that differ between the traces of one module, and their expression through the shapes of earlier values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations_with_replacement, permutations
from typing import Any, NamedTuple

import numpy as np

from lamina.graph import Array


@dataclass(frozen=True)
class VaryingSize:
    """A size or a scalar in each trace. It is not a number, so that no rule can store it as a constant by mistake."""

    values: tuple[Any, ...]


class VaryingSizeError(Exception):
    """A `VaryingSize` where ONNX needs a constant, or one that has no expression."""


class SizeExpression(NamedTuple):
    """`(coefficient * term + offset) // divisor`. The term combines `sizes` with the ONNX op `op_type`."""

    op_type: str
    sizes: tuple[VaryingSize, ...]
    coefficient: float
    offset: float
    divisor: int


def merge_values(*values: Any) -> Any:
    """The common value, or else a `VaryingSize`."""
    is_constant = all(value == values[0] or (value != value and values[0] != values[0]) for value in values)
    return values[0] if is_constant else VaryingSize(values)


def is_varying(value: Any) -> bool:
    """Whether `value`, or an item of these nested sequences, is a `VaryingSize`."""
    return any(map(is_varying, value)) if isinstance(value, tuple | list) else isinstance(value, VaryingSize)


def require_constant[T](value: T) -> T:
    if is_varying(value):
        raise VaryingSizeError("an argument that ONNX stores as a constant depends on the input's size")
    return value


def find_expression(target: VaryingSize, known: Sequence[VaryingSize]) -> SizeExpression:
    """Returns the simplest expression of `known` sizes that equals `target` in every trace."""
    values = np.array(target.values)
    for op_type, sizes, divisor in _list_candidates(known):
        operands = [np.array(size.values) for size in sizes]
        term = operands[0] - operands[1] if op_type == "Sub" else math.prod(operands)
        if fit := _fit_line(np.asarray(term), values, divisor):
            return SizeExpression(op_type, sizes, *fit, divisor)
    raise VaryingSizeError("one of its sizes or scalars is not a simple function of the shapes before it")


def _list_candidates(known: Sequence[VaryingSize]) -> Iterator[tuple[str, tuple[VaryingSize, ...], int]]:
    products = chain.from_iterable(combinations_with_replacement(known, count) for count in (1, 2, 3))
    yield from (("Mul", sizes, 1) for sizes in products)
    yield from (("Mul", (size,), divisor) for divisor in (2, 3, 4) for size in known)
    yield from (("Sub", pair, divisor) for divisor in (1, 2) for pair in permutations(known, 2))


def _fit_line(term: Array, values: Array, divisor: int) -> tuple[float, float] | None:
    low, high = term.argmin(), term.argmax()
    if low == high:
        return None
    coefficient = divisor * (values[high] - values[low]) / (term[high] - term[low])
    if values.dtype.kind == "f":
        offset = values[low] - coefficient * term[low]
        return (
            (coefficient, offset)
            if divisor == 1 and np.allclose(coefficient * term + offset, values, 1e-9, 0)
            else None
        )
    for candidate in math.floor(coefficient), math.ceil(coefficient):
        offsets = divisor * values - candidate * term
        # ONNX's integer division truncates, so it equals the floor only for results that are not negative.
        if np.ptp(offsets) < divisor and (divisor == 1 or values.min() >= 0):
            return candidate, offsets.max()
    return None
