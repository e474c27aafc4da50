"""ONNX export rules for data movement, indexing and reductions."""

from typing import Any

import numpy as np

from lamina.graph import SCALAR, Array, Node
from lamina.onnx.exporter.builder import RULES, Builder, RuleContext
from lamina.onnx.exporter.composites import export_composite
from lamina.onnx.exporter.sizes import VaryingSize, merge_values
from lamina.ops.indexing import ARGMAX, ARGSORT, INT64, TAKE, TOP_K
from lamina.ops.movement import CONCAT, EXPAND, PERMUTE, RESHAPE, SLICE, SLICE_SCATTER, SUM
from lamina.ops.normalization import BATCH_MOMENTS, MOMENTS, get_batch_norm_axes
from lamina.ops.reduction import CUMSUM, MAX

_INFINITY = 2**62  # as a slice's end
_AXIS_OP_TYPES: dict[Any, str] = {CONCAT: "Concat", TAKE: "Gather", ARGMAX: "ArgMax"}


@RULES.register(SCALAR)
def _export_scalar(onnx: Builder, ctx: RuleContext) -> str:
    return onnx.add_scalar(ctx.merge(lambda node: node.value), ctx.node.dtype)


@RULES.register(RESHAPE)
def _export_reshape(onnx: Builder, ctx: RuleContext) -> str:
    shape, input_shape = list(ctx.attrs.shape), ctx.input_shape
    if ctx.attrs.shape == input_shape:
        return ctx.inputs[0]
    if fused := export_composite(onnx, ctx):
        return fused
    if not ctx.node.size:
        return onnx("Reshape", *ctx.inputs, onnx.add_ints(shape), allowzero=1)
    # 0 copies an input size and -1 is inferred. Both keep the shape a constant.
    varying_axes = [axis for axis, size in enumerate(shape) if isinstance(size, VaryingSize)]
    for axis in varying_axes:
        shape[axis] = 0 if input_shape[axis : axis + 1] == (shape[axis],) else shape[axis]
    if inferred := [axis for axis in varying_axes if shape[axis] != 0]:
        shape[inferred[-1]] = -1
    return onnx("Reshape", *ctx.inputs, onnx.add_ints(shape))


@RULES.register(PERMUTE)
def _export_permute(onnx: Builder, ctx: RuleContext) -> str:
    return onnx("Transpose", *ctx.inputs, perm=ctx.attrs.axes) if ctx.attrs.axes else ctx.inputs[0]


@RULES.register(EXPAND)
def _export_expand(onnx: Builder, ctx: RuleContext) -> str:
    return onnx("Expand", *ctx.inputs, onnx.add_ints(ctx.attrs.shape))


@RULES.register(*_AXIS_OP_TYPES)
def _export_axis_op(onnx: Builder, ctx: RuleContext) -> str:
    return onnx(_AXIS_OP_TYPES[ctx.node.op], *ctx.inputs, axis=ctx.attrs.axis)


def _get_slice_bounds(node: Node) -> tuple[tuple[int, ...], ...]:
    """The start, stop, axis, step and input size of each axis that `node` slices. An integer index keeps its axis."""
    bounds = []
    for axis, (item, size) in enumerate(zip(node.attrs.slices, node.inputs[0].shape, strict=False)):
        start, count, step = item if isinstance(item, tuple) else (item, 1, 1)
        bounds.append((start, start + count * step, axis, step, size))
    return tuple(bounds)


def _add_slice(onnx: Builder, x: str, ctx: RuleContext) -> str:
    rows = []
    for variants in zip(*map(_get_slice_bounds, ctx.variants), strict=True):
        starts, stops, (axis, *_), steps, sizes = map(np.array, zip(*variants, strict=True))
        step = merge_values(*steps.tolist())
        is_open_ended = (stops >= sizes).all() if steps[0] > 0 else (stops < 0).all()
        if is_open_ended and step == 1 and not starts.any():
            continue
        stop = int(np.sign(steps[0])) * _INFINITY if is_open_ended else _count_from_end(stops, sizes)
        rows.append((_count_from_end(starts, sizes), stop, axis, step))
    return onnx("Slice", x, *map(onnx.add_ints, zip(*rows, strict=True))) if rows else x


def _count_from_end(indices: Array, sizes: Array) -> Any:
    """Merges an index, as a negative one if that makes it a constant."""
    index, offset = merge_values(*indices.tolist()), merge_values(*(indices - sizes).tolist())
    return offset if isinstance(index, VaryingSize) and isinstance(offset, int) and offset < 0 else index


@RULES.register(SLICE)
def _export_slice(onnx: Builder, ctx: RuleContext) -> str:
    value = _add_slice(onnx, ctx.inputs[0], ctx)
    indexed = [axis for axis, item in enumerate(ctx.attrs.slices) if not isinstance(item, tuple)]
    return onnx("Squeeze", value, onnx.add_ints(indexed)) if indexed else value


def _get_pad_widths(node: Node) -> tuple[int, ...]:
    starts = [item[0] for item in node.attrs.slices] + [0] * (len(node.shape) - len(node.attrs.slices))
    return (*starts, *(np.subtract(node.shape, node.inputs[1].shape) - starts).tolist())


@RULES.register(SLICE_SCATTER)
def _export_slice_scatter(onnx: Builder, ctx: RuleContext) -> str:
    (base, update), slices, base_node = ctx.inputs, ctx.attrs.slices, ctx.node.inputs[0]
    is_uniform = base_node.op is EXPAND and base_node.inputs[0].op is SCALAR
    if is_uniform and all(isinstance(item, tuple) and item[2] == 1 for item in slices):
        return onnx("Pad", update, onnx.add_ints(ctx.merge(_get_pad_widths)), ctx.get_name(base_node.inputs[0]))
    # General case: slice a tensor of flat indices, and scatter the update to them.
    shape, flat = onnx("Shape", base), onnx.add_ints([-1])
    positions = onnx("Range", onnx.add_scalar(0, INT64), onnx("Size", base), onnx.add_scalar(1, INT64))
    indices = _add_slice(onnx, onnx("Reshape", positions, shape), ctx)
    return onnx("Reshape", onnx("ScatterElements", *[onnx("Reshape", x, flat) for x in (base, indices, update)]), shape)


@RULES.register(TOP_K)
def _export_top_k(onnx: Builder, ctx: RuleContext) -> str:
    axis, k, largest = ctx.attrs
    return onnx("TopK", *ctx.inputs, onnx.add_ints([k]), output_count=2, axis=axis, largest=int(largest))


@RULES.register(ARGSORT)
def _export_argsort(onnx: Builder, ctx: RuleContext) -> str:
    axis = ctx.attrs.axis
    length = onnx.add_ints([ctx.input_shape[axis]])
    return onnx("TopK", *ctx.inputs, length, output_count=2, axis=axis, largest=0)


@RULES.register(CUMSUM)
def _export_cumsum(onnx: Builder, ctx: RuleContext) -> str:
    return onnx("CumSum", *ctx.inputs, onnx.add_scalar(ctx.attrs.axis, INT64), reverse=int(ctx.attrs.is_reversed))


@RULES.register(SUM, MAX)
def _export_reduction(onnx: Builder, ctx: RuleContext) -> str:
    op_type, x, dtype = "ReduceSum" if ctx.node.op is SUM else "ReduceMax", ctx.inputs[0], ctx.node.dtype
    if dtype.kind == "f":
        return onnx.add_reduction(op_type, x, ctx.attrs.axes)
    return onnx.add_cast(onnx.add_reduction(op_type, onnx.add_cast(x, "float64"), ctx.attrs.axes), dtype)


@RULES.register(MOMENTS, BATCH_MOMENTS)
def _export_moments(onnx: Builder, ctx: RuleContext) -> str:
    x, axes = ctx.inputs[0], (ctx.attrs or get_batch_norm_axes(ctx.node.inputs[0].shape)).axes
    mean = onnx.add_reduction("ReduceMean", x, axes)
    centered = onnx("Sub", x, mean)
    variance = onnx.add_reduction("ReduceMean", onnx("Mul", centered, centered), axes)
    stacked = onnx("Concat", *[onnx("Unsqueeze", value, onnx.add_ints([0])) for value in (mean, variance)], axis=0)
    return stacked if ctx.node.op is MOMENTS else onnx("Reshape", stacked, onnx.add_ints(ctx.node.shape))
