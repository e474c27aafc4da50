"""Ops that apply one scalar expression to each element of their broadcast inputs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lamina.errors import ShapeError
from lamina.graph import ZERO_GRADIENT, Array, Differentiable, DType, GradContext, Node, Op, OpKind, Shape, Spec
from lamina.ops import formula
from lamina.ops.formula import Expr, Term, maximum, where
from lamina.ops.movement import sum_to

ExprFunction = Callable[..., Term]
BOOL = np.dtype(bool)
_broadcast_shapes = functools.lru_cache(1024)(np.broadcast_shapes)  # NumPy's takes longer than the rest of an op


def _infer_broadcast_shape(name: str, inputs: Sequence[Node]) -> Shape:
    shape = inputs[0].shape
    for node in inputs:
        if node.shape != shape and node.shape:
            try:
                shape = _broadcast_shapes(shape, node.shape) if shape else node.shape
            except ValueError:
                shapes = " and ".join(str(node.shape) for node in inputs if node.shape)
                raise ShapeError(
                    f"{name} cannot broadcast shapes {shapes}. Counting from the right, sizes must be equal or 1."
                ) from None
    return shape


class Elementwise(Op[None], kind=OpKind.ELEMENTWISE):
    """`value(*inputs)`, with one `partial(grad, result, *inputs)` per input, or None where no gradient flows.

    All inputs except conditions must have one dtype. The result has the last input's dtype, or bool if `boolean`.
    """

    def __init__(
        self,
        name: str,
        value: ExprFunction,
        *partials: ExprFunction | None,
        boolean: bool = False,
        is_registered: bool = True,
    ) -> None:
        self.arity = value.__code__.co_argcount
        self.expr = formula.as_expr(value(*formula.make_operands(self.arity)))
        self.boolean = boolean
        self.partials = [
            partial and _Partial(f"{name}_grad{index}", partial, self.arity) for index, partial in enumerate(partials)
        ]
        super().__init__(name, is_registered=is_registered)

    @property
    def input_counts(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.arity,)

    def infer_shape(self, attrs: None, *inputs: Node) -> Spec:
        return _infer_broadcast_shape(self.name, inputs), BOOL if self.boolean else inputs[-1].dtype

    def compute_reference(self, attrs: None, *inputs: Any) -> Array:
        result = formula.evaluate(self.expr, inputs, lambda name, args: formula.NUMPY[name](*args), lambda x: x)
        return np.broadcast_to(result, np.broadcast_shapes(*[x.shape for x in inputs]))

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        if not self.partials:
            return super().compute_vjp(ctx, grad)
        values = (grad, ctx.result, *ctx.inputs)
        return [
            sum_to(partial(values), source.shape) if needs_grad and partial else None
            for partial, source, needs_grad in zip(self.partials, ctx.inputs, ctx.needs_input_grad, strict=True)
        ]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        values = (ctx.result, *ctx.inputs)
        for partial, needs_grad in zip(self.partials, ctx.needs_input_grad, strict=False):
            if needs_grad and partial:
                yield from (values[index - 1] for index in partial.operand_indices if index)


class Activation(Elementwise):
    """An activation whose output has the scale of its input, so that it may be stored in the same precision."""


class _Partial:
    """A partial derivative as a separate op, over only the values that it reads."""

    def __init__(self, name: str, partial: ExprFunction, arity: int, is_registered: bool = True) -> None:
        expr = formula.as_expr(partial(*formula.make_operands(arity + 2)))
        # The gradient is last, since it always has the result's shape and dtype.
        self.operand_indices = [index for index in formula.get_operand_indices(expr) if index] + [0]
        self.op: Elementwise | None = None
        if expr.function != "operand":
            operands = dict(zip(self.operand_indices, formula.make_operands(len(self.operand_indices)), strict=True))
            self.op = Elementwise(name, lambda: 0, is_registered=is_registered)
            self.op.arity = len(self.operand_indices)
            self.op.expr = formula.substitute(expr, [operands.get(i, Expr("unread")) for i in range(arity + 2)])

    def __call__(self, values: Sequence[Node]) -> Node:
        return self.op(*[values[index] for index in self.operand_indices]) if self.op else values[0]


class SymbolicDerivative(Differentiable):
    """The gradient rule of an op without partials, such as a partial derivative, derived from its expression."""

    def __init__(self, op: Elementwise) -> None:
        grad, _, *operands = formula.make_operands(op.arity + 2)

        def derive_partial(index: int) -> _Partial | None:
            if (derivative := formula.differentiate(op.expr, operands, index)) is None:
                return None
            return _Partial(f"{op.name}_grad{index}", lambda *_: derivative * grad, op.arity, is_registered=False)

        self.name, self._partials = op.name, list(map(derive_partial, range(op.arity)))

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        values = (grad, ctx.result, *ctx.inputs)
        return [
            (sum_to(partial(values), source.shape) if partial else ZERO_GRADIENT) if needs_grad else None
            for partial, source, needs_grad in zip(self._partials, ctx.inputs, ctx.needs_input_grad, strict=True)
        ]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return ctx.inputs


@functools.cache
def get_gradient_rule(op: Op[Any]) -> Differentiable:
    """The rule for an op that another gradient rule has recorded."""
    return SymbolicDerivative(op) if isinstance(op, Elementwise) and not op.partials else op


class ToDType(NamedTuple):
    dtype: str


class Cast(Op[ToDType], kind=OpKind.POINTWISE):
    preserves_range = True

    def infer_shape(self, attrs: ToDType, x: Node) -> Spec:
        return x.shape, np.dtype(attrs.dtype)

    def compute_reference(self, attrs: ToDType, x: Array) -> Array:
        return x.astype(attrs.dtype)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [cast(grad, ctx.inputs[0].dtype)]


CAST = Cast("cast")


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else CAST(x, attrs=ToDType(dtype.name))


ADD = Elementwise("add", lambda a, b: a + b, lambda g, y, a, b: g, lambda g, y, a, b: g)
SUB = Elementwise("sub", lambda a, b: a - b, lambda g, y, a, b: g, lambda g, y, a, b: -g)
MUL = Elementwise("mul", lambda a, b: a * b, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
DIV = Elementwise("div", lambda a, b: a / b, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (a / b) / b)
RELU = Activation("relu", lambda x: maximum(x, 0), lambda g, y, x: where(y <= 0, 0, g))
SIGMOID = Elementwise("sigmoid", lambda x: formula.sigmoid(x), lambda g, y, x: (y - y * y) * g)
TANH = Elementwise("tanh", lambda x: formula.tanh(x), lambda g, y, x: (1 - y * y) * g)
