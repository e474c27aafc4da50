"""Moves reshapes past elementwise ops until they cancel, since a reshape between two layers prevents their fusion.

1-D networks then stay in the shape (N, C, 1, L), and linear layers on (N, H, W, C) stay matrices.
"""

from collections.abc import Sequence

from lamina.backends.cpu.passes.fusion import is_elementwise
from lamina.graph import Node, OpKind, Shape, topological_sort
from lamina.graph.rewrite import copy_node, rewrite_graph
from lamina.ops.movement import RESHAPE, Axes, reshape


def _insert_height(shape: Shape) -> Shape:
    return (*shape[:-1], 1, *shape[-1:])


def _is_height_squeeze(node: Node) -> bool:
    return node.op is RESHAPE and len(node.shape) == 3 and node.inputs[0].shape == _insert_height(node.shape)


def _is_row_split(node: Node) -> bool:
    """Whether `node` reshapes a matrix to more axes, and keeps its columns."""
    return node.op is RESHAPE and len(node.shape) > 2 and node.inputs[0].shape[1:] == node.shape[-1:]


def _merge_reshape(node: Node, shape: Shape) -> Node:
    return reshape(node.inputs[0] if node.op is RESHAPE else node, shape)


def _move_squeeze(node: Node, inputs: tuple[Node, ...]) -> Node:
    attrs = Axes((*node.attrs.axes, 3)) if node.attrs and 2 in node.attrs.axes else node.attrs
    images = [_merge_reshape(x, _insert_height(x.shape)) for x in inputs]
    return reshape(copy_node(node, images, attrs, _insert_height(node.shape)), node.shape)


def _move_reshapes(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    if node.op is RESHAPE:
        return _merge_reshape(inputs[0], node.shape)
    commutes = (is_elementwise(node) and len(node.shape) == 3) or node.kind is OpKind.REDUCTION
    if commutes and any(map(_is_height_squeeze, inputs)):
        return _move_squeeze(node, inputs)
    arrays = [x for x in inputs if len(x.shape) > 1]
    if is_elementwise(node) and arrays and all(_is_row_split(x) and x.shape == node.shape for x in arrays):
        matrices = [x.inputs[0] if x in arrays else x for x in inputs]
        return reshape(copy_node(node, matrices, shape=arrays[0].inputs[0].shape), node.shape)
    return None


def propagate_views(outputs: Sequence[Node]) -> Sequence[Node]:
    nodes = topological_sort(outputs)
    applies = any(_is_height_squeeze(node) or _is_row_split(node) for node in nodes)
    return rewrite_graph(outputs, _move_reshapes, nodes=nodes) if applies else outputs
