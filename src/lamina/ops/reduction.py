"""The maximum over axes, and the cumulative sum. `SUM` is in `movement`, whose gradients need it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lamina.errors import ShapeError
from lamina.graph import Array, GradContext, Node, Op, OpKind, Spec
from lamina.ops.elementwise import DIV, MUL, Elementwise
from lamina.ops.formula import equal, where
from lamina.ops.movement import SUM, Axes, infer_reduced_shape

_IS_LARGEST = Elementwise("is_largest", lambda x, largest: where(equal(x, largest), 1.0, 0.0))


class Max(Op[Axes], kind=OpKind.REDUCTION):
    preserves_range = True

    def infer_shape(self, attrs: Axes, x: Node) -> Spec:
        shape = infer_reduced_shape("max", x.shape, attrs.axes)
        if not all(x.shape[axis] for axis in attrs.axes):
            raise ShapeError(f"max cannot reduce axes {attrs.axes} of shape {x.shape}: one is empty.")
        return shape, x.dtype

    def compute_reference(self, attrs: Axes, x: Array) -> Array:
        return np.asarray(x.max(attrs.axes, keepdims=True))

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        is_max = _IS_LARGEST(ctx.inputs[0], ctx.result)  # the gradient is split among ties
        return [MUL(is_max, DIV(grad, SUM(is_max, attrs=ctx.attrs)))]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return ctx.inputs[0], ctx.result


MAX = Max("max")


class CumsumParams(NamedTuple):
    axis: int
    is_reversed: bool = False


class CumulativeSum(Op[CumsumParams], kind=OpKind.OPAQUE):
    def infer_shape(self, attrs: CumsumParams, x: Node) -> Spec:
        infer_reduced_shape("cumsum", x.shape, (attrs.axis,))
        return x.shape, x.dtype

    def compute_reference(self, attrs: CumsumParams, x: Array) -> Array:
        flipped = (attrs.axis,) if attrs.is_reversed else ()
        return np.flip(np.flip(x, flipped).cumsum(attrs.axis, np.float64 if x.dtype.kind == "f" else x.dtype), flipped)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [CUMSUM(grad, attrs=CumsumParams(ctx.attrs.axis, not ctx.attrs.is_reversed))]


CUMSUM = CumulativeSum("cumsum")
