"""Runs each op's NumPy reference in sequence: the test oracle for the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lamina.backends.storage import Storage
from lamina.graph import SCALAR, Array, DType, Node, Op, Program


def compute_op(op: Op[Any], attrs: Any, dtype: DType, inputs: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):  # infinity and NaN are values here, as in the kernels
        return np.asarray(op.compute_reference(attrs, *inputs)).astype(dtype, copy=False)


def as_array(scalar: float | Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(scalar).astype(dtype)


def compute_node(node: Node) -> Storage:
    """Computes a node whose inputs are all materialized."""
    assert node.op is not None
    inputs = [as_array(x.value, x.dtype) if x.op is SCALAR else x.value.array() for x in node.inputs]
    values = compute_op(node.op, node.attrs, node.dtype, inputs)
    first = node.inputs[0].value
    return first.wrap_result(values, node.dtype) if isinstance(first, Storage) else Storage.from_array(values)


class ReferencePlan:
    def __init__(self, program: Program) -> None:
        slots = program.positions
        self.scalar_dtypes = [node.dtype for node in program.scalars]
        self.steps = [(node.op, node.attrs, node.dtype, [slots[x] for x in node.inputs]) for node in program.nodes]
        self.outputs = [slots[node] for node in program.outputs]
        self.size = len(self.steps)

    def start(self, leaves: list[Storage], scalars: list[float]) -> _Run:
        return _Run(self, leaves, scalars)


class _Run:
    donates = False

    def __init__(self, plan: ReferencePlan, leaves: list[Storage], scalars: list[float]) -> None:
        self._plan, self._leaves, self._scalars = plan, leaves, scalars

    def has_overwritten_inputs(self) -> bool:
        return False

    def finish(self) -> list[Storage]:
        plan = self._plan
        values = [leaf.array() for leaf in self._leaves]
        values += map(as_array, self._scalars, plan.scalar_dtypes, strict=True)
        for op, attrs, dtype, inputs in plan.steps:
            assert op is not None
            values.append(compute_op(op, attrs, dtype, [values[slot] for slot in inputs]))
        return [Storage.from_array(values[slot]) for slot in plan.outputs]
