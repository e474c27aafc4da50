"""Collects fused elementwise nodes into one expression, and selects the access mode of each operand."""

from collections.abc import Sequence
from typing import Any

from lamina.backends.cpu.compiler import elementwise_jit as jit
from lamina.backends.cpu.compiler.ir_values import Ints
from lamina.backends.cpu.kernels.elementwise import MAX_STRIDED_OPERANDS, OPERANDS
from lamina.backends.cpu.kernels.simd import ceil_div
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.lowering.partition import round_up
from lamina.backends.cpu.passes.fusion import is_elementwise
from lamina.backends.cpu.steps import ArgumentBlock, bind_ints
from lamina.backends.cpu.views import CHANNELS_LAST, Order, View, merge_axes
from lamina.graph import Node, Shape
from lamina.ops.elementwise import Elementwise
from lamina.ops.formula import evaluate

_MASK_BITS = 63


class FusedExpr:
    """Computes `stores` into memory and `to_tile` into the kernel's tile, which holds `from_tile` on entry."""

    def __init__(
        self, builder: Builder, shape: Shape, fused_nodes: Sequence[Node] = (), stores: Sequence[Node] = (), *,
        from_tile: Node | None = None, to_tile: Node | None = None,
    ) -> None:  # fmt: skip
        self._builder, self._shape, self._fused_nodes = builder, shape, set(fused_nodes)
        self._terms: dict[tuple[str, Any], int] = {}
        self._operands: list[Node] = []
        self._node_terms = {from_tile: self._add_term(jit.TILE, 0)} if from_tile else {}
        self._stores = {node: self._add_node(node) for node in stores}
        self._to_tile = None if to_tile is None or to_tile is from_tile else self._add_node(to_tile)
        self.in_place: tuple[list[View], list[View]] = [], []  # as in `Step`
        self.views: list[View] = []  # all that it reads and writes

    def _add_term(self, kind: str, detail: Any) -> int:
        return self._terms.setdefault((kind, detail), len(self._terms))

    def _add_node(self, node: Node) -> int:
        if node not in self._node_terms:
            if node in self._fused_nodes or (node not in self._builder.materialized and is_elementwise(node)):
                assert isinstance(node.op, Elementwise)
                self._node_terms[node] = evaluate(
                    node.op.expr,
                    [self._add_node(x) for x in node.inputs],
                    lambda function, terms: self._add_term(function, tuple(terms)),
                    lambda value: self._add_term("constant", repr(float(value))),  # as text, since NaN != NaN
                )
            else:
                self._node_terms[node] = self._add_term("operand", len(self._operands))
                self._operands.append(node)
        return self._node_terms[node]

    @property
    def cycles_per_element(self) -> float:
        return 0.3 + 0.05 * len(self._terms)

    def infer_order(self) -> Order:
        """Returns the order of the full-size operands, and channels-last if they disagree."""
        views = filter(None, [self._builder.find_view(x) for x in self._operands if x.shape == self._shape])
        orders = [x.order for x in views if all(s or n == 1 for n, s in zip(x.shape, x.strides, strict=True))]
        return CHANNELS_LAST if CHANNELS_LAST in orders else next(iter(orders), tuple(range(len(self._shape))))

    def bind_operands(self, order: Order, row_length: int = 0, has_short_rows: bool = False) -> Ints:
        """Allocates the stores. The kernel's spans cross rows only from a multiple of `row_length` or LOOP_STEP."""
        builder = self._builder
        views = [self._make_vectorizable(builder.get_view(x, order).expand(self._shape), order) for x in self._operands]
        axes = merge_axes(self._shape, [view.strides for view in views], order)
        rows, columns = [1, 1, *[size for size, _ in axes]][-2:]
        addresses: list[Any] = []
        strided: list[Any] = []
        accesses, period = [], 0
        matrix_strides = set(zip(*[strides for _, strides in axes], strict=True))
        has_row_scalars = (1, 0) in matrix_strides and matrix_strides <= {(1, 0), (0, 1), (0, 0), (columns, 1)}
        for index, view in enumerate(views):
            strides = [0, 0, 0, *[axis_strides[index] for _, axis_strides in axes]]
            if not any(strides):
                access = jit.SCALAR
            elif view.is_dense(order):
                access = jit.CONTIGUOUS
                self.in_place[1].append(view)
            elif not any(strides[:-1]):
                access, period = jit.ROW_BROADCAST, round_up(jit.LOOP_STEP, columns)
                # Repeated if spans cross rows, so that no load passes its end.
                if (columns % jit.LOOP_STEP or row_length % columns) and not has_row_scalars:
                    shape = ceil_div(period + jit.LOOP_STEP, columns), columns
                    view = builder.make_dense(view._replace(shape=shape, strides=(0, 1)))
            elif has_row_scalars:
                access = jit.ROW_SCALAR
            elif len(axes) <= 3 and len(strided) < MAX_STRIDED_OPERANDS:
                accesses.append((jit.STRIDED, len(strided)))
                strided.append([view, rows, *strides[-3:]])
                continue
            else:
                access, view = jit.CONTIGUOUS, builder.make_dense(view, order)
            accesses.append((access, len(addresses)))
            addresses.append(view)

        self.views += views
        results = [] if self._to_tile is None else [(jit.TILE, 0, self._to_tile)]
        for node, term in self._stores.items():
            results.append((jit.CONTIGUOUS, len(addresses), term))
            addresses.append(builder.allocate(node, order))
            self.in_place[0].append(addresses[-1])
            self.views.append(addresses[-1])
        terms = tuple(accesses[detail] if kind == "operand" else (kind, detail) for kind, detail in self._terms)
        code = jit.compile_fused_expr(jit.ExprKey(terms, tuple(results), has_short_rows))
        accesses += [result[:2] for result in results]
        mask = sum(1 << slot for access, slot in accesses if access == jit.CONTIGUOUS and slot < _MASK_BITS)
        header = code, columns, period, OPERANDS + len(addresses), len(strided), mask, has_row_scalars
        return bind_ints(ArgumentBlock([*header, *addresses, *[word for operand in strided for word in operand]]))

    def _make_vectorizable(self, view: View, order: Order) -> View:
        """The fastest axis must be contiguous or broadcast. Only the axes that are not broadcast are copied."""
        if not any(view.strides) or view.is_dense(order):
            return view
        fastest = next((axis for axis in reversed(order) if view.shape[axis] > 1), None)
        if fastest is None or view.strides[fastest] in (0, 1):
            return view
        distinct = tuple(size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True))
        return self._builder.make_dense(view._replace(shape=distinct), order).expand(view.shape)
