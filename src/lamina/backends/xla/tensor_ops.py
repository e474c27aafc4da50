"""Rules for elementwise ops, data movement, indexing and random sampling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lamina.backends.reference import as_array
from lamina.backends.xla import rules
from lamina.backends.xla.rules import OpCall, Value, register_rule, to_channels_first, to_channels_last
from lamina.graph import Node, OpaqueOp, Shape
from lamina.ops import formula
from lamina.ops.elementwise import CAST, Elementwise
from lamina.ops.indexing import ARGMAX, ARGSORT, INDEX_ADD, INT64, TAKE, TOP_K
from lamina.ops.movement import CONCAT, EXPAND, PERMUTE, RESHAPE, SLICE, SLICE_SCATTER, SliceSpec
from lamina.ops.random import FIRST_MULTIPLIER, GOLDEN_GAMMA, RANDOM_BITS, SECOND_MULTIPLIER, UNIFORM
from lamina.ops.reduction import CUMSUM

_LAX_FUNCTIONS: dict[str, Callable[..., Any]] = {"sigmoid": lax.logistic, "erf": lax.erf}
FUNCTIONS = {name: _LAX_FUNCTIONS.get(name) or getattr(jnp, ufunc.__name__) for name, ufunc in formula.NUMPY.items()}
# The `SliceSpec` of a dynamic op starts at zero, and its last inputs are the offsets.
_DYNAMIC_OPS = {op: OpaqueOp(f"dynamic_{op.name}", is_registered=False) for op in (SLICE, SLICE_SCATTER)}


def _to_physical_shape(shape: Shape) -> Shape:
    return (shape[0], *shape[2:], shape[1]) if len(shape) == 4 else shape


def _align_rank(x: Value, rank: int) -> Value:
    """Prepares `x` to broadcast against a physical value of `rank`."""
    if x.ndim in (0, rank):
        return x
    return to_channels_last(to_channels_first(x)[(None,) * (rank - x.ndim)])


@register_rule(Elementwise, physical=True)
def _lower_elementwise(call: OpCall, *inputs: Value) -> Value:
    dtype = inputs[-1].dtype
    result = formula.evaluate(
        call.op.expr,
        [_align_rank(x, len(call.shape)) for x in inputs],
        lambda name, values: FUNCTIONS[name](*values),
        # Without a dtype, `where` on two constants would compute in float64.
        lambda constant: as_array(constant, dtype) if dtype.kind == "f" else constant,
    )
    return jnp.broadcast_to(result, _to_physical_shape(call.shape))


@register_rule(EXPAND, physical=True)
def _lower_expand(call: OpCall, x: Value) -> Value:
    return jnp.broadcast_to(_align_rank(x, len(call.shape)), _to_physical_shape(call.shape))


@register_rule(CAST, physical=True)
@register_rule(RESHAPE, PERMUTE)
def _lower_with_reference(call: OpCall, x: Value) -> Value:
    return call.op.compute_reference(call.attrs, x)


@register_rule(CONCAT, physical=True)
def _lower_concat(call: OpCall, *parts: Value) -> Value:
    return jnp.concatenate(parts, rules.to_physical_axes([call.attrs.axis], parts[0])[0])


def _get_bounds(item: int | tuple[int, int, int]) -> tuple[int, int]:
    """Returns the lowest index of one axis of a `SliceSpec`, and one past its highest."""
    start, count, step = (item, 1, 1) if isinstance(item, int) else item
    last = start + (count - 1) * step
    return min(start, last), max(start, last) + 1


def _move_to_origin(spec: SliceSpec) -> tuple[SliceSpec, list[int]]:
    """Returns `spec` translated to start at zero, and its offset along each axis."""
    lows = [_get_bounds(item)[0] for item in spec.slices]
    pairs = zip(spec.slices, lows, strict=True)
    return SliceSpec(tuple([0 if isinstance(item, int) else (item[0] - low, *item[1:]) for item, low in pairs])), lows


def make_offsets_dynamic(node: Node) -> None:
    """Turns the offsets of a new slice of a leaf into scalar arguments, so that a loop over slices compiles once."""
    if node.op in _DYNAMIC_OPS and node.inputs[0].value is not None and all(x.size for x in (node, *node.inputs)):
        node.attrs, lows = _move_to_origin(node.attrs)
        node.op, node.inputs = _DYNAMIC_OPS[node.op], (*node.inputs, *[Node.scalar(low, INT64) for low in lows])


def _compute_bounding_box(x: Value, spec: SliceSpec, offsets: Sequence[Any]) -> tuple[list[Any], list[int], list[int]]:
    """Returns the corner and size of the smallest box around `spec`, and the step along each axis."""
    inner, lows = _move_to_origin(spec)
    corner = [*(offsets or map(np.int64, lows)), *[np.int64(0)] * (x.ndim - len(lows))]
    sizes = [_get_bounds(item)[1] for item in inner.slices] + list(x.shape[len(lows) :])
    steps = [1 if isinstance(item, int) else item[2] for item in inner.slices] + [1] * (x.ndim - len(lows))
    return corner, sizes, steps


def _reverse_axes(x: Value, steps: list[int]) -> Value:
    return lax.rev(x, [axis for axis, step in enumerate(steps) if step < 0])


@register_rule(SLICE, _DYNAMIC_OPS[SLICE])
def _lower_slice(call: OpCall, x: Value, *offsets: Value) -> Value:
    corner, sizes, steps = _compute_bounding_box(x, call.attrs, offsets)
    part = lax.slice(lax.dynamic_slice(x, corner, sizes), [0] * x.ndim, sizes, list(map(abs, steps)))
    return _reverse_axes(part, steps).reshape(call.shape)


@register_rule(SLICE_SCATTER, _DYNAMIC_OPS[SLICE_SCATTER])
def _lower_slice_scatter(call: OpCall, base: Value, update: Value, *offsets: Value) -> Value:
    if not update.size:
        return base
    corner, sizes, steps = _compute_bounding_box(base, call.attrs, offsets)
    counts = [-(-size // abs(step)) for size, step in zip(sizes, steps, strict=True)]
    update = _reverse_axes(update.reshape(counts), steps)
    if list(update.shape) != sizes:
        gaps = [(0, 0, abs(step) - 1) for step in steps]
        covered = lax.pad(jnp.ones(update.shape, bool), False, gaps)
        dilated = lax.pad(update, np.zeros((), update.dtype), gaps)
        update = jnp.where(covered, dilated, lax.dynamic_slice(base, corner, sizes))
    return lax.dynamic_update_slice(base, update, corner)


@register_rule(TAKE)
def _lower_take(call: OpCall, x: Value, indices: Value) -> Value:
    return jnp.take(x, indices, call.attrs.axis, mode="clip")


@register_rule(INDEX_ADD)
def _lower_index_add(call: OpCall, base: Value, indices: Value, values: Value) -> Value:
    return base.at[(*[slice(None)] * call.attrs.axis, indices)].add(values)


@register_rule(ARGMAX)
def _lower_argmax(call: OpCall, x: Value) -> Value:
    return jnp.argmax(x, call.attrs.axis, keepdims=True)


@register_rule(ARGSORT)
def _lower_argsort(call: OpCall, x: Value) -> Value:
    return jnp.argsort(x, call.attrs.axis, stable=True)


@register_rule(TOP_K)
def _lower_top_k(call: OpCall, x: Value) -> Value:
    axis, k, largest = call.attrs
    return lax.slice_in_dim(jnp.argsort(x, axis, stable=True, descending=largest), 0, k, axis=axis)


@register_rule(CUMSUM)
def _lower_cumsum(call: OpCall, x: Value) -> Value:
    return lax.cumsum(x.astype(np.float64) if x.dtype.kind == "f" else x, call.attrs.axis, call.attrs.is_reversed)


@register_rule(UNIFORM)
def _lower_uniform(call: OpCall, key: Value) -> Value:
    stream, first = lax.bitcast_convert_type(key, np.uint64)
    bits = stream + (first + lax.iota(np.uint64, math.prod(call.shape))) * np.uint64(GOLDEN_GAMMA)
    bits = (bits ^ (bits >> 30)) * np.uint64(FIRST_MULTIPLIER)
    bits = (bits ^ (bits >> 27)) * np.uint64(SECOND_MULTIPLIER)
    return (((bits >> (64 - RANDOM_BITS)).astype(np.float32) + 0.5) / 2**RANDOM_BITS).reshape(call.shape)
