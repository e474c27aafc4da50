"""Detects that a module's forward pass has changed, from its attributes or, if it runs user code, from its trace."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any

from lamina.capture.graph import are_nodes_equal, map_fields
from lamina.capture.tracer import Trace
from lamina.core.tensor_base import TensorBase
from lamina.nn import Module
from lamina.nn.hooks import get_call_hooks
from lamina.ops.movement import SliceSpec, ToShape


def runs_user_code(module: Module) -> bool:
    """Whether the forward pass may read state that the attributes of its layers do not show."""
    return any(map(_is_user_defined, module.modules()))


def _is_user_defined(layer: Module) -> bool:
    return (
        not type(layer).__module__.startswith("lamina.")
        or bool(get_call_hooks(layer))
        or any(callable(value) and not isinstance(value, Module) for value in vars(layer).values())
    )


def snapshot_attributes(module: Module) -> list[object]:
    """The classes of all layers and their attributes, apart from their modes, for comparison by identity."""
    values: list[object] = []
    for layer in module.modules():
        values.append(type(layer))
        for name, value in vars(layer).items():
            if name not in ("training", "_predictor_metadata"):
                values += value if isinstance(value, list) else (value,)
    return [value._node if isinstance(value, TensorBase) else value for value in values]


def find_integer_constants(module: Module) -> set[int]:
    """The integers in the attributes and the `forward` code of the user's layers."""
    values: list[object] = []
    for layer in filter(_is_user_defined, module.modules()):
        for value in (type(layer).forward, *vars(layer).values()):
            values += _iterate_constants(getattr(value, "__code__", value))
    return {value for value in values if type(value) is int}


def _iterate_constants(value: object) -> Iterator[object]:
    if isinstance(value, CodeType):
        yield from _iterate_constants(value.co_consts)
        # Since Python 3.14, integers below 256 are instruction arguments.
        yield from (item.arg for item in dis.get_instructions(value) if item.opname == "LOAD_SMALL_INT")
    elif isinstance(value, tuple | frozenset):
        for item in value:
            yield from _iterate_constants(item)
    else:
        yield value


class TraceSignature:
    """The ops, attributes and constants of a trace."""

    def __init__(self, trace: Trace) -> None:
        nodes = trace.ops
        indices = {node: index for index, node in enumerate([*trace.inputs, *nodes])}
        self._batch_size = trace.inputs[0].shape[0]
        self._structure = [(node.op, [indices.get(source) for source in node.inputs]) for node in nodes]
        self._attrs = [node.attrs for node in nodes]
        sources = [source for node in nodes for source in node.inputs]
        self._constants = [source for source in (*sources, *trace.outputs) if source not in indices]

    def matches(self, other: TraceSignature) -> bool:
        """Whether both run the same ops for each sample. Sizes may be proportional to the batch size."""
        if self._structure != other._structure or len(self._constants) != len(other._constants):
            return False
        for first, second in zip(self._attrs, other._attrs, strict=True):
            is_shape = isinstance(first, ToShape | SliceSpec)
            if first != second and not (is_shape and self._is_proportional(first, second, other._batch_size)):
                return False
        return all(map(are_nodes_equal, self._constants, other._constants, strict=True))

    def _is_proportional(self, attrs: Any, other_attrs: Any, other_batch_size: int) -> bool:
        def check_size(size: Any, other_size: Any) -> None:
            if size != other_size and size * other_batch_size != other_size * self._batch_size:
                raise ValueError

        try:
            map_fields(check_size, attrs, other_attrs)
        except ValueError:
            return False
        return True
