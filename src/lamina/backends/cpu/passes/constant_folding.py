"""Constant folding: computes each subgraph of constant weights once, and caches it with the weights' storage.

Storages are immutable, so a cached value is valid for as long as each leaf has the same storage.
"""

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from lamina.backends.cpu.passes.decompose import FLOAT32, is_native
from lamina.backends.storage import Layout, Storage
from lamina.graph import SCALAR, Array, Node, Op, OpKind, Program, Shape, Spec, topological_sort
from lamina.graph.rewrite import rewrite_graph
from lamina.ops.quantization import DEQUANTIZE

# Cheap ops only: a weight that a whole network computes from an input is unlikely to be used twice.
_FOLDABLE_KINDS = (OpKind.ELEMENTWISE, OpKind.VIEW, OpKind.COPY)
_plans: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class WeightTransform(Op[None], kind=OpKind.OPAQUE):
    """A NumPy function from a weight of any dtype to float32. It needs no kernel, since it is folded."""

    def __init__(self, name: str, function: Callable[[Array], Array], get_shape: Callable[[Shape], Shape]) -> None:
        super().__init__(name, is_registered=False)
        self._function, self._get_shape = function, get_shape

    def infer_shape(self, attrs: None, weight: Node) -> Spec:
        return self._get_shape(weight.shape), FLOAT32

    def compute_reference(self, attrs: None, weight: Array) -> Array:
        return self._function(weight)


def _is_foldable(node: Node) -> bool:
    is_weight_op = node.op is DEQUANTIZE or isinstance(node.op, WeightTransform)
    return is_weight_op or (node.kind in _FOLDABLE_KINDS and is_native(node))


class FoldedConstant(NamedTuple):
    """The value of a leaf that replaces a subgraph."""

    subgraph: Program
    leaf_indices: list[int]  # of the subgraph's leaves, in the outer program
    layout: Layout
    label: str = "folded constant"


def fold_constants(program: Program, inputs: Collection[Node], outputs: Sequence[Node]) -> Sequence[Node]:
    """Replaces each constant weight that depends on no scalar argument and none of `inputs` by a new leaf."""
    nodes, folded = topological_sort(outputs), dict[Node, Node]()
    # The scalars that passes create are part of the plan, unlike those of `program`.
    variables = {*program.scalars, *inputs, *outputs}
    for node in nodes:
        if not variables.isdisjoint(node.inputs) or not _is_foldable(node):
            variables.add(node)
        if node.op and node.op.weight_index and node.has_constant_weights:
            weight = node.inputs[node.op.weight_index]
            if weight.op in (None, SCALAR) or weight in variables:
                continue
            subgraph = Program([weight])
            if subgraph.leaves and any(x.kind is not OpKind.VIEW for x in subgraph.nodes):
                indices = [program.positions[leaf] for leaf in subgraph.leaves]
                value = FoldedConstant(subgraph, indices, Layout.contiguous(weight.shape, weight.dtype))
                folded[weight] = Node(None, (), None, weight.shape, weight.dtype, value)
    return rewrite_graph(outputs, lambda node, _: folded.get(node), nodes=nodes) if folded else outputs


def find_folded_leaves(outputs: Sequence[Node]) -> list[Node]:
    sources = dict.fromkeys(x for node in topological_sort(outputs) for x in node.inputs)
    return [x for x in sources if isinstance(x.value, FoldedConstant)]


class ConstantCache:
    """Provides the storage of one `FoldedConstant` to each run. Like a plan, it references no nodes or values."""

    def __init__(self, constant: FoldedConstant, compile_plan: Callable[[Program], Any]) -> None:
        self._first_index, *self._other_indices = self._indices = constant.leaf_indices
        self._scalars = [scalar.value for scalar in constant.subgraph.scalars]
        # Equal subgraphs share one plan, which is also their cache key, so that all programs share a cached value.
        key = constant.subgraph.key, *self._scalars
        self._plan = _plans.get(key) or _plans.setdefault(key, compile_plan(constant.subgraph))

    def get_or_compute(self, leaves: Sequence[Storage]) -> Storage:
        first, others = leaves[self._first_index], [weakref.ref(leaves[index]) for index in self._other_indices]
        cache = first.prepacked = first.prepacked or {}
        value: Storage
        cached_others, value = cache.get(self._plan, (None, None))
        if others != cached_others:
            (result,) = self._plan.start_private([leaves[index] for index in self._indices], self._scalars).finish()
            value = Storage.from_array(result.array())
            cache[self._plan] = others, value
        return value
