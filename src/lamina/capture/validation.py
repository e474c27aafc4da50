"""Validates the structure and the size of a graph from a file before any of it runs."""

import math
from functools import cache
from typing import Any

import numpy as np

from lamina.capture.graph import Call, Graph
from lamina.graph import OPS, PLACEHOLDER, DType, Node, Op, Shape
from lamina.ops.elementwise import Elementwise
from lamina.ops.im2col import ConvParams
from lamina.ops.indexing import INDEX_ADD, TAKE
from lamina.ops.random import UNIFORM

MAX_NESTING = 64
MAX_AXES = 16
MAX_ELEMENTS = 2**28  # in one value, per sample
MAX_MACS = 2**42  # per sample; VGG-19 at 224 pixels needs 2**34


def is_storable(op: Op[Any]) -> bool:
    """Whether a file can refer to `op` by name: a built-in op, or any `Elementwise` instance."""
    return type(op).__module__.startswith("lamina.ops.") and OPS.get(op.name) is op and op is not UNIFORM


def validate_graph(graph: Graph) -> list[Shape]:
    """Returns each node's shape at batch size 1. Raises ValueError, or the exception of a shape rule."""
    input_indices = tuple(range(len(graph.input_specs)))
    for index, node in enumerate(graph.nodes):
        if (node.op is PLACEHOLDER) != (index in input_indices) or not all(0 <= x < index for x in node.inputs):
            raise ValueError(f"node {index} is not in topological order")
    computed = set(input_indices)
    _check_call(graph, graph.call, computed, 0)
    if graph.call.module or graph.call.arguments != input_indices:
        raise ValueError("its root call does not take the graph's inputs")
    if len(computed) != sum(not node.is_constant for node in graph.nodes):
        raise ValueError("it has nodes that belong to no module call")
    _instantiate_with_checks(graph, 2)
    return [node.shape for node in _instantiate_with_checks(graph, 1)]


def _check_call(graph: Graph, call: Call, computed: set[int], depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"its module nesting exceeds the limit of {MAX_NESTING}")
    is_valid = computed.issuperset(call.arguments)
    for item in call.body:
        if isinstance(item, Call):
            is_valid &= bool(item.module)  # the root cannot call itself
            _check_call(graph, item, computed, depth + 1)
        else:
            node = graph.nodes[item]
            is_valid &= item > 0 and item not in computed and not node.is_constant
            is_valid &= all(index in computed or graph.nodes[index].is_constant for index in node.inputs)
            computed.add(item)
    if not (is_valid and call.results and computed.issuperset(call.results)):
        raise ValueError(f"the call of {call.module!r:.80} uses a value before it is computed")


def _instantiate_with_checks(graph: Graph, batch_size: int) -> list[Node]:
    mac_count = 0

    def check_node(node: Node) -> None:
        nonlocal mac_count
        assert node.op is not None
        element_count = max(math.prod(filter(None, node.shape)), _compute_padded_size(node))
        if element_count > MAX_ELEMENTS * batch_size or len(node.shape) > MAX_AXES:
            raise ValueError(
                f"its {node.op} exceeds the limit of {MAX_ELEMENTS:,} values per sample or {MAX_AXES} axes"
            )
        mac_count += max(node.op.count_macs(node), node.size * math.prod(getattr(node.attrs, "kernel", ())))
        if mac_count > MAX_MACS * batch_size:
            raise ValueError(f"it exceeds the limit of {MAX_MACS:,} multiply-accumulates per sample")
        _check_inputs(node)

    return graph.instantiate_nodes(batch_size, check_node)


def _compute_padded_size(node: Node) -> int:
    if not isinstance(params := node.attrs, ConvParams):
        return 0
    shape = node.inputs[0].shape
    axis_sizes = zip(map(max, shape[-2:], params.size, strict=True), params.pad_begin, params.pad_end, strict=True)
    return math.prod(shape[:2]) * math.prod(map(sum, axis_sizes))


def _check_inputs(node: Node) -> None:
    """Checks the preconditions that shape rules leave to their callers."""
    op, inputs = node.op, node.inputs
    assert op is not None
    if (
        (op.input_counts and len(inputs) not in op.input_counts)
        or not all(x.dtype.kind in "biuf" and x.dtype.isnative for x in (node, *inputs))
        or (isinstance(op, Elementwise) and not _supports_dtypes(op, *[x.dtype for x in inputs]))
    ):
        raise ValueError(f"its {op} has the wrong input count or dtype")
    if op in (TAKE, INDEX_ADD) and inputs[1].op is None and inputs[1].size:
        indices, length = inputs[1].value.array(), inputs[0].shape[node.attrs.axis]
        if not -length <= indices.min() <= indices.max() < length:
            raise ValueError(f"its {op} has an index outside an axis of size {length}")


@cache
def _supports_dtypes(op: Elementwise, *dtypes: DType) -> bool:
    """Whether `op` accepts `dtypes`. The last one is the result's, so it may be boolean only if all are."""
    try:
        with np.errstate(all="ignore"):
            op.compute_reference(None, *[np.ones(1, dtype) for dtype in dtypes])
    except TypeError:
        return False
    return op.boolean or dtypes[-1].kind != "b" or all(dtype.kind == "b" for dtype in dtypes)
