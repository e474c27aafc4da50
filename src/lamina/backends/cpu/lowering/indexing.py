"""Lowers the ops on int64 indices and boolean masks that have kernels."""

import math
from collections.abc import Callable

from lamina.backends.cpu.kernels import indexing as kernels
from lamina.backends.cpu.kernels.simd import ceil_div
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.lowering.partition import get_chunk_size
from lamina.backends.cpu.passes.decompose import FLOAT32
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.steps import bind_floats, bind_ints
from lamina.backends.cpu.views import Order, View, merge_axes
from lamina.graph import SCALAR, Node, Shape
from lamina.ops.arithmetic import EQUAL, LESS, LESS_EQUAL
from lamina.ops.elementwise import ADD, CAST, MUL, SUB
from lamina.ops.indexing import ARGMAX, INDEX_ADD, INT64, TAKE, TOP_K

type Emitter = Callable[[Builder, FusionGroup, Node], None]

_MAX_TOP_K = 64  # insertion takes up to k steps per element, so beyond this a sort is faster
_INTEGER_CODES = {
    ADD: kernels.ADD,
    SUB: kernels.SUB,
    MUL: kernels.MUL,
    EQUAL: kernels.EQUAL,
    LESS: kernels.LESS,
    LESS_EQUAL: kernels.LESS_EQUAL,
}
_CAST_CODES = {
    ("float32", "bool"): kernels.FLOAT_TO_BOOL,
    ("bool", "float32"): kernels.BOOL_TO_FLOAT,
    ("bool", "int64"): kernels.BOOL_TO_INT,
    ("int64", "float32"): kernels.INT_TO_FLOAT,
}


def _split_units(unit_count: int, cycles: float) -> tuple[int, kernels.Chunks]:
    size = get_chunk_size(unit_count, max_size=unit_count, cycles=cycles)
    return ceil_div(unit_count, size), kernels.Chunks(unit_count, size)


def _split_at_axis(shape: Shape, axis: int, order: Order) -> kernels.AxisSplit:
    return kernels.AxisSplit(shape[axis], math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]))


def _get_dense_view(builder: Builder, node: Node) -> tuple[View, Order]:
    view = builder.get_view(node)
    return builder.make_dense(view, view.order), view.order


def _lower_top_k(builder: Builder, group: FusionGroup, node: Node) -> None:
    (source, order), axis = _get_dense_view(builder, node.inputs[0]), node.attrs.axis
    k, largest, cycles = node.shape[axis], node.op is ARGMAX or node.attrs.largest, 3 * source.size
    task_count, chunks = _split_units(node.size // k, cycles)
    builder.call_kernel(
        kernels.select_top_k, task_count, cycles, k, chunks, _split_at_axis(source.shape, axis, order),
        source=bind_floats(source), target=bind_ints(builder.allocate(node, order)), k=k, largest=largest,
    )  # fmt: skip


def _describe_rows(builder: Builder, node: Node, order: Order, source: View, target: View) -> kernels.IndexedRows:
    split, indices = _split_at_axis(node.inputs[0].shape, node.attrs.axis, order), builder.get_view(node.inputs[1])
    index_values, flag = bind_ints(builder.make_dense(indices)), bind_floats(builder.get_error_flag())
    return kernels.IndexedRows(split, index_values, indices.size, bind_floats(source), bind_floats(target), flag)


def _lower_take(builder: Builder, group: FusionGroup, node: Node) -> None:
    source, order = _get_dense_view(builder, node.inputs[0])
    args = _describe_rows(builder, node, order, source, builder.allocate(node, order))
    row_count = node.size // args.split.inner_size
    task_count, chunks = _split_units(row_count, cycles := node.size / 2 + 5 * row_count)
    builder.call_kernel(kernels.gather_rows, task_count, cycles, 0, chunks, args)


def _lower_index_add(builder: Builder, group: FusionGroup, node: Node) -> None:
    source, order = _get_dense_view(builder, node.inputs[2])
    builder.add_copy(builder.get_view(node.inputs[0]), target := builder.allocate(node, order))
    args = _describe_rows(builder, node, order, source, target)
    task_count, chunks = _split_units(node.size // math.prod(args.split), 2 * source.size)
    builder.call_kernel(kernels.scatter_add_rows, task_count, 2 * source.size, 0, chunks, args)


def _lower_integer_op(builder: Builder, group: FusionGroup, node: Node) -> None:
    views = [builder.get_integer_view(x).expand(node.shape) for x in node.inputs]
    if len(merge_axes(node.shape, [view.strides for view in views])) > 2:
        views = [builder.make_dense(view) if any(view.strides) else view for view in views]
    axes = [(1, [0, 0]), (1, [0, 0]), *merge_axes(node.shape, [view.strides for view in views])]
    (_, row_strides), (column_count, column_strides) = axes[-2:]
    a, b = map(kernels.IntMatrix, map(bind_ints, views), row_strides, column_strides, strict=True)
    task_count, chunks = _split_units(node.size, 3 * node.size)
    code, target = _INTEGER_CODES[node.op], bind_floats(builder.allocate(node))  # type: ignore[index]
    builder.call_kernel(
        kernels.combine_integers, task_count, 3 * node.size, 0, chunks, code, column_count, a, b, target
    )


def _lower_cast(builder: Builder, group: FusionGroup, node: Node) -> None:
    source, order = _get_dense_view(builder, node.inputs[0])
    task_count, chunks = _split_units(node.size, node.size / 2)
    code, target = _CAST_CODES[source.dtype.name, node.dtype.name], bind_floats(builder.allocate(node, order))
    builder.call_kernel(kernels.cast_values, task_count, node.size / 2, 0, chunks, code, bind_floats(source), target)


def _alias_scalar(builder: Builder, group: FusionGroup, node: Node) -> None:
    """A run already has each of its scalars as float32."""
    builder.bind_view(node, builder.get_view(node.inputs[0]))


def find_indexing_emitter(node: Node) -> Emitter | None:
    op, dtypes = node.op, tuple(x.dtype for x in node.inputs)
    if op is CAST and node.dtype == FLOAT32 and node.inputs[0].dtype == bool and node.inputs[0].op is SCALAR:
        return _alias_scalar
    if op in _INTEGER_CODES and dtypes == (INT64, INT64) and node.size:
        return _lower_integer_op
    if not node.size or any(x.op is SCALAR or not x.size for x in node.inputs):
        return None
    if op in (ARGMAX, TOP_K) and dtypes == (FLOAT32,) and node.shape[node.attrs.axis] <= _MAX_TOP_K:
        return _lower_top_k
    if op in (TAKE, INDEX_ADD) and dtypes[:2] == (FLOAT32, INT64):
        return _lower_take if op is TAKE else _lower_index_add
    return _lower_cast if op is CAST and (dtypes[0].name, node.dtype.name) in _CAST_CODES else None
