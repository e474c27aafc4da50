"""Ops that produce or consume integer indices. Callers validate the indices before they record an op."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lamina.errors import ShapeError
from lamina.graph import Array, GradContext, Node, Op, OpKind, Shape, Spec
from lamina.ops.movement import Axis, infer_reduced_shape, zeros_like

INT64 = np.dtype(np.int64)


class Take(Op[Axis], kind=OpKind.OPAQUE):
    """The slices of `x` along one axis at `indices`, a vector."""

    preserves_range = True
    is_eager = True

    def infer_shape(self, attrs: Axis, x: Node, indices: Node) -> Spec:
        if len(indices.shape) != 1 or indices.dtype.kind != "i" or not 0 <= attrs.axis < len(x.shape):
            raise ShapeError(f"index_select needs an axis of {x.shape} and a vector of integers, but got {indices}.")
        return (*x.shape[: attrs.axis], *indices.shape, *x.shape[attrs.axis + 1 :]), x.dtype

    def compute_reference(self, attrs: Axis, x: Array, indices: Array) -> Array:
        return x.take(indices, attrs.axis)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        x, indices = ctx.inputs
        return [INDEX_ADD(zeros_like(x), indices, grad, attrs=ctx.attrs), None]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return (ctx.inputs[1],)


class IndexAdd(Op[Axis], kind=OpKind.OPAQUE):
    """`base` plus the slices of `values` at `indices`: the adjoint of `take`."""

    def infer_shape(self, attrs: Axis, base: Node, indices: Node, values: Node) -> Spec:
        expected: Shape = TAKE.infer_shape(attrs, base, indices)[0]
        if (values.shape, values.dtype) != (expected, base.dtype):
            raise ShapeError(f"index_add expects {base.dtype} values of shape {expected} but got {values}.")
        return base.shape, base.dtype

    def compute_reference(self, attrs: Axis, base: Array, indices: Array, values: Array) -> Array:
        result = base.copy()
        np.add.at(np.moveaxis(result, attrs.axis, 0), indices, np.moveaxis(values, attrs.axis, 0))
        return result

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [grad, None, TAKE(grad, ctx.inputs[1], attrs=ctx.attrs) if ctx.needs_input_grad[2] else None]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return (ctx.inputs[1],)


class ArgMax(Op[Axis], kind=OpKind.OPAQUE):
    """The first index of the largest element. The axis stays, with size 1."""

    def infer_shape(self, attrs: Axis, x: Node) -> Spec:
        shape = infer_reduced_shape("argmax", x.shape, (attrs.axis,))
        if not x.shape[attrs.axis]:
            raise ShapeError(f"argmax cannot reduce the empty axis {attrs.axis} of shape {x.shape}.")
        return shape, INT64

    def compute_reference(self, attrs: Axis, x: Array) -> Array:
        return np.asarray(x.argmax(attrs.axis, keepdims=True))


class ArgSort(Op[Axis], kind=OpKind.OPAQUE):
    """The indices of a stable sort in ascending order."""

    def infer_shape(self, attrs: Axis, x: Node) -> Spec:
        infer_reduced_shape("argsort", x.shape, (attrs.axis,))
        return x.shape, INT64

    def compute_reference(self, attrs: Axis, x: Array) -> Array:
        return x.argsort(attrs.axis, kind="stable")


class TopKParams(NamedTuple):
    axis: int
    k: int
    largest: bool


class TopK(Op[TopKParams], kind=OpKind.OPAQUE):
    """The first `k` indices of a stable sort, in which NaN is the largest value."""

    def infer_shape(self, attrs: TopKParams, x: Node) -> Spec:
        infer_reduced_shape("topk", x.shape, (attrs.axis,))
        if not 0 <= attrs.k <= x.shape[attrs.axis]:
            raise ShapeError(f"topk cannot take {attrs.k} elements along dim {attrs.axis} of shape {x.shape}.")
        return (*x.shape[: attrs.axis], attrs.k, *x.shape[attrs.axis + 1 :]), INT64

    def compute_reference(self, attrs: TopKParams, x: Array) -> Array:
        axis = attrs.axis
        indices = (np.flip(x, axis) if attrs.largest else x).argsort(axis, kind="stable")
        return (x.shape[axis] - 1 - np.flip(indices, axis) if attrs.largest else indices).take(np.arange(attrs.k), axis)


TAKE = Take("take")
INDEX_ADD = IndexAdd("index_add")
ARGMAX = ArgMax("argmax")
ARGSORT = ArgSort("argsort")
TOP_K = TopK("top_k")
