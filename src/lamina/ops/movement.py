"""Ops that rearrange elements, and the sum, which is the adjoint of a broadcast."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lamina.errors import ShapeError
from lamina.graph import Array, GradContext, Node, Op, OpKind, Shape, Spec


class ToShape(NamedTuple):
    shape: Shape


class Axes(NamedTuple):
    """Axes counted from 0. Reductions list theirs in ascending order."""

    axes: tuple[int, ...]


class Axis(NamedTuple):
    axis: int


class SliceSpec(NamedTuple):
    """For each leading axis an index, which drops the axis, or (start, count, step). Steps may be negative."""

    slices: tuple[int | tuple[int, int, int], ...]

    def infer_shape(self, name: str, shape: Shape) -> Shape:
        for item, size in zip(self.slices, shape, strict=False):
            start, count, step = (item, 1, 1) if isinstance(item, int) else item
            if count < 0 or not step or (count and not (0 <= start < size and 0 <= start + (count - 1) * step < size)):
                raise ShapeError(f"{name} got the range {item}, which lies outside an axis of size {size}.")
        if len(self.slices) > len(shape):
            raise ShapeError(f"{name} got {len(self.slices)} indices for shape {shape}.")
        return tuple([item[1] for item in self.slices if not isinstance(item, int)]) + shape[len(self.slices) :]

    def to_numpy_index(self) -> Any:
        return (*[item if isinstance(item, int) else _to_slice(*item) for item in self.slices], ...)


def _to_slice(start: int, count: int, step: int) -> slice:
    stop = start + count * step
    return slice(start, stop if stop >= 0 else None, step)


class Reshape(Op[ToShape], kind=OpKind.VIEW):
    preserves_range = is_rematerialized = True

    def infer_shape(self, attrs: ToShape, x: Node) -> Spec:
        if math.prod(attrs.shape) != x.size or min(attrs.shape, default=0) < 0:
            raise ShapeError(f"reshape cannot turn shape {x.shape}, which has {x.size} elements, into {attrs.shape}.")
        return attrs.shape, x.dtype

    def compute_reference(self, attrs: ToShape, x: Array) -> Array:
        return x.reshape(attrs.shape)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [reshape(grad, ctx.inputs[0].shape)]


class Permute(Op[Axes], kind=OpKind.VIEW):
    preserves_range = is_rematerialized = True

    def infer_shape(self, attrs: Axes, x: Node) -> Spec:
        if sorted(attrs.axes) != list(range(len(x.shape))):
            raise ShapeError(f"permute needs each axis of shape {x.shape} once, but got {attrs.axes}.")
        return tuple([x.shape[axis] for axis in attrs.axes]), x.dtype

    def compute_reference(self, attrs: Axes, x: Array) -> Array:
        return x.transpose(attrs.axes)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [permute(grad, invert_permutation(ctx.attrs.axes))]


class Expand(Op[ToShape], kind=OpKind.VIEW):
    preserves_range = is_rematerialized = True

    def infer_shape(self, attrs: ToShape, x: Node) -> Spec:
        pairs = zip(reversed(x.shape), reversed(attrs.shape), strict=False)
        is_compatible = len(x.shape) <= len(attrs.shape) and all(old in (1, new) for old, new in pairs)
        if not is_compatible or min(attrs.shape, default=0) < 0:
            raise ShapeError(f"expand cannot broadcast shape {x.shape} to {attrs.shape}. Only axes of size 1 can grow.")
        return attrs.shape, x.dtype

    def compute_reference(self, attrs: ToShape, x: Array) -> Array:
        return np.broadcast_to(x, attrs.shape)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [sum_to(grad, ctx.inputs[0].shape)]


class Slice(Op[SliceSpec], kind=OpKind.VIEW):
    preserves_range = is_eager = True

    def infer_shape(self, attrs: SliceSpec, x: Node) -> Spec:
        return attrs.infer_shape("slice", x.shape), x.dtype

    def compute_reference(self, attrs: SliceSpec, x: Array) -> Array:
        part: Array = x[attrs.to_numpy_index()]
        return part

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [SLICE_SCATTER(zeros_like(ctx.inputs[0]), grad, attrs=ctx.attrs)]


class SliceScatter(Op[SliceSpec], kind=OpKind.COPY):
    """`base` with one slice replaced by `update`."""

    def infer_shape(self, attrs: SliceSpec, base: Node, update: Node) -> Spec:
        shape = attrs.infer_shape("slice_scatter", base.shape)
        if (shape, base.dtype) != (update.shape, update.dtype):
            raise ShapeError(f"slice_scatter expects {base.dtype} values of shape {shape} but got {update}.")
        return base.shape, base.dtype

    def compute_reference(self, attrs: SliceSpec, base: Array, update: Array) -> Array:
        result = base.copy()
        result[attrs.to_numpy_index()] = update
        return result

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [
            SLICE_SCATTER(grad, zeros_like(ctx.inputs[1]), attrs=ctx.attrs) if ctx.needs_input_grad[0] else None,
            SLICE(grad, attrs=ctx.attrs) if ctx.needs_input_grad[1] else None,
        ]


class Concat(Op[Axis], kind=OpKind.COPY):
    is_eager = True

    def infer_shape(self, attrs: Axis, *parts: Node) -> Spec:
        axis, first = attrs.axis, parts[0]
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for part in parts:
            others = part.shape[:axis], part.shape[axis + 1 :]
            if not 0 <= axis < len(part.shape) or others != (before, after) or part.dtype != first.dtype:
                raise ShapeError(
                    f"cat cannot join shapes {first.shape} and {part.shape} along axis {axis}. "
                    "All other sizes, and the types, must be equal."
                )
        return (*before, sum([part.shape[axis] for part in parts]), *after), first.dtype

    def compute_reference(self, attrs: Axis, *parts: Array) -> Array:
        return np.concatenate(parts, attrs.axis)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        pairs = zip(self.get_slice_specs(ctx.attrs.axis, ctx.inputs), ctx.needs_input_grad, strict=True)
        return [SLICE(grad, attrs=spec) if needs_grad else None for spec, needs_grad in pairs]

    @staticmethod
    def get_slice_specs(axis: int, parts: Sequence[Node]) -> list[SliceSpec]:
        """Returns the slice of the result that each of `parts` fills."""
        specs, start = [], 0
        for part in parts:
            specs.append(SliceSpec((*[(0, size, 1) for size in part.shape[:axis]], (start, part.shape[axis], 1))))
            start += part.shape[axis]
        return specs


@functools.lru_cache(1024)
def infer_reduced_shape(name: str, shape: Shape, axes: tuple[int, ...]) -> Shape:
    """Returns `shape` with size 1 along `axes`."""
    if list(axes) != sorted(set(axes)) or not all(0 <= axis < len(shape) for axis in axes):
        raise ShapeError(f"{name} cannot reduce axes {axes} of shape {shape}.")
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


class Sum(Op[Axes], kind=OpKind.REDUCTION):
    def infer_shape(self, attrs: Axes, x: Node) -> Spec:
        return infer_reduced_shape("sum", x.shape, attrs.axes), x.dtype

    def compute_reference(self, attrs: Axes, x: Array) -> Array:
        return np.asarray(x.sum(attrs.axes, np.float64 if x.dtype.kind == "f" else x.dtype, keepdims=True))

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [expand(grad, ctx.inputs[0].shape)]


RESHAPE = Reshape("reshape")
PERMUTE = Permute("permute")
EXPAND = Expand("expand")
SLICE = Slice("slice")
SLICE_SCATTER = SliceScatter("slice_scatter")
CONCAT = Concat("concat")
SUM = Sum("sum")


def reshape(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else RESHAPE(x, attrs=ToShape(shape))


def expand(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else EXPAND(x, attrs=ToShape(shape))


def permute(x: Node, axes: Sequence[int]) -> Node:
    return PERMUTE(x, attrs=Axes(tuple(axes)))


def invert_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def select_row(x: Node, index: int) -> Node:
    return SLICE(x, attrs=SliceSpec((index,)))


def zeros_like(x: Node) -> Node:
    return expand(Node.scalar(0, x.dtype), x.shape)


def sum_to(x: Node, shape: Shape) -> Node:
    """Sums over the axes along which `shape` was broadcast to the shape of `x`."""
    if x.shape == shape:
        return x
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    axes = tuple([axis for axis, size in enumerate(padded) if size != x.shape[axis]])
    return reshape(SUM(x, attrs=Axes(axes)) if axes else x, shape)


def make_alias(node: Node) -> Node:
    """Returns a new pending node with the value of `node`."""
    return RESHAPE(node, attrs=ToShape(node.shape))
