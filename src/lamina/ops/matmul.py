"""Matrix products."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lamina.errors import ShapeError
from lamina.graph import Array, GradContext, Node, Op, OpKind, Spec
from lamina.ops.movement import permute, sum_to


def check_dtypes(name: str, x: Node, *others: Node) -> None:
    for other in others:
        if other.dtype != x.dtype:
            raise ShapeError(
                f"{name} got {x.dtype} input beside {other.dtype} values. Convert the input, for example with .float()."
            )


def transpose_matrices(x: Node) -> Node:
    rank = len(x.shape)
    return permute(x, (*range(rank - 2), rank - 1, rank - 2))


class Product[Attrs](Op[Attrs]):
    """An op that is linear in each of its first two inputs, so that each one's gradient reads the other."""

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return [ctx.inputs[1 - index] for index in (0, 1) if ctx.needs_input_grad[index]]


class Precision(NamedTuple):
    compute_dtype: str | None = None  # "bfloat16" under autocast: float32 operands may be rounded to it


class Matmul(Product[Precision], kind=OpKind.OPAQUE):
    """`a @ b` for two matrices, or for two batches of equal length."""

    def infer_shape(self, attrs: Precision, a: Node, b: Node) -> Spec:
        check_dtypes("matmul", a, b)
        if len(a.shape) not in (2, 3) or a.shape[:-2] + a.shape[-1:] != b.shape[:-1]:
            raise ShapeError(
                f"matmul cannot multiply shapes {a.shape} and {b.shape}. "
                "The first's columns must equal the second's rows."
            )
        return a.shape[:-1] + b.shape[-1:], a.dtype

    def compute_reference(self, attrs: Precision, a: Array, b: Array) -> Array:
        return a @ b

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        a, b = ctx.inputs
        return [
            MATMUL(grad, transpose_matrices(b), attrs=ctx.attrs) if ctx.needs_input_grad[0] else None,
            MATMUL(transpose_matrices(a), grad, attrs=ctx.attrs) if ctx.needs_input_grad[1] else None,
        ]

    def count_macs(self, node: Node) -> int:
        return node.size * node.inputs[0].shape[-1]


class Linear(Product[Precision], kind=OpKind.OPAQUE):
    """`x @ weight.T`, plus an optional bias."""

    input_counts = (2, 3)
    is_per_sample = True
    weight_index = 1

    def infer_shape(self, attrs: Precision, x: Node, weight: Node, *bias: Node) -> Spec:
        check_dtypes("linear", x, weight, *bias)
        if len(weight.shape) != 2 or any(b.shape != weight.shape[:1] for b in bias):
            raise ShapeError(f"linear needs a weight matrix and one bias per row, but got {[weight, *bias]}.")
        if len(x.shape) != 2 or x.shape[1] != weight.shape[1]:
            raise ShapeError(
                f"linear expects {weight.shape[1]} input features but got shape {x.shape}. "
                "Flatten the input first, or change in_features."
            )
        return (x.shape[0], weight.shape[0]), x.dtype

    def compute_reference(self, attrs: Precision, x: Array, weight: Array, bias: Array | float = 0) -> Array:
        return x @ weight.T + bias  # type: ignore[no-any-return]

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        x, weight, *bias = ctx.inputs
        return [
            MATMUL(grad, weight, attrs=ctx.attrs) if ctx.needs_input_grad[0] else None,
            MATMUL(transpose_matrices(grad), x, attrs=ctx.attrs) if ctx.needs_input_grad[1] else None,
            *[sum_to(grad, b.shape) if ctx.needs_input_grad[2] else None for b in bias],
        ]

    def count_macs(self, node: Node) -> int:
        return math.prod(node.inputs[0].shape) * node.shape[1]


MATMUL = Matmul("matmul")
LINEAR = Linear("linear")
