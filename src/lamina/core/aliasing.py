"""Writes through aliases: NumPy arrays that share a tensor's memory, slices, and `unfold` windows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lamina.backends.storage import Layout, count_external_references
from lamina.core import node_ref, scheduler
from lamina.core.arguments import to_numpy_dtype
from lamina.core.node_ref import NodeRef, ViewRef, apply_views, get_view_chain, make_leaf, make_meta_node
from lamina.graph import ANY_DEVICE, SCALAR, Array, Differentiable, GradContext, Node, Spec, context
from lamina.ops import movement
from lamina.ops.indexing import INDEX_ADD, TAKE
from lamina.ops.movement import PERMUTE, RESHAPE, SLICE, Axes, Axis, ToShape, invert_permutation


def make_shared_ref(array: Array) -> NodeRef:
    """A reference over the memory of `array`. Nothing is copied until an op reads it."""
    ref = NodeRef(make_meta_node(array.shape, to_numpy_dtype(array.dtype), None))
    ref.share_array(array.view(np.ndarray))  # a view, so that assigning to `array.shape` has no effect here
    return ref


def export_array(ref: NodeRef | ViewRef) -> Array:
    """An array over the memory of `ref`. Where there can be none, a read-only copy, so that no write is lost."""
    root, views = get_view_chain(ref)
    if root.meta.device in (None, ANY_DEVICE):
        array = root.array
        if array is None:
            root.share_array(array := _move_to_array(root, views))
        try:
            return apply_views(views, array).view()
        except ValueError:
            pass
    node = ref.node
    values = scheduler.read_node(node).copy()
    values.flags.writeable = False
    return values


def _move_to_array(root: NodeRef, views: list[ViewRef]) -> Array:
    """The root's value as a C-contiguous array that no recorded op reads."""
    if views and views[-1].meta.size < root.meta.size:
        # Exporting one sample must not copy the whole data set.
        for view in views:
            view.release_node()
        scheduler.materialize_node(root.node)
        shape, dtype = root.meta.shape, root.meta.dtype
        if _is_sole_owner(root) and root.node.value.layout == Layout.contiguous(shape, dtype):
            buffer = node_ref.StorageBuffer(root.node.value)
            root.meta = make_meta_node(shape, dtype, root.meta.device)
            return np.asarray(buffer)
    return scheduler.read_node(root.node).copy()


@contextmanager
def defer_array_writes() -> Iterator[None]:
    """Postpones writes to shared arrays until the end of the block, so that its updates run as one plan."""
    deferred: list[tuple[NodeRef, Array]] = []
    previous, context.deferred_writes = context.deferred_writes, deferred
    try:
        yield
    finally:
        context.deferred_writes = previous
        # Sharing resumes first, so that a reference whose update cannot be computed keeps its array and its old value.
        for ref, array in deferred:
            ref.share_array(array)
        for ref, array in deferred:
            array[...] = scheduler.read_node(ref.meta)


def is_partial_view(ref: ViewRef) -> bool:
    return any(view.op is SLICE or view.op is UNFOLD for view in get_view_chain(ref)[1])


def make_meta_array(ref: NodeRef | ViewRef) -> Array:
    """An array with the strides that this tensor would have in PyTorch. Its memory is never touched."""
    root, views = get_view_chain(ref)
    return apply_views(views, np.empty(root.meta.shape, np.uint8) if root.array is None else root.array)


def write_in_place(ref: NodeRef | ViewRef, index: Any, values: Node, is_fill: bool = False) -> bool:
    """Does `ref[index] = values` immediately, untracked. Returns False, with nothing changed, if it cannot.

    It copies the rest of the tensor at most once, so filling a tensor slice by slice takes linear time.
    `is_fill` says that all the values are equal, so that elements of `ref` may overlap.
    """
    root, views = get_view_chain(ref)
    if context.is_capturing or root.meta.device not in (None, ANY_DEVICE):
        return False
    for view in views:
        view.release_node()
    source = scheduler.read_node(values)
    if root.array is not None and root.array.flags.writeable:
        return _write_through_views(root.array, views, index, source, is_fill)
    scheduler.materialize_node(root.node)
    node = root.node if _is_sole_owner(root) else make_leaf(scheduler.read_node(root.node))
    if not _write_through_views(node.value.array(), views, index, source, is_fill):
        return False
    # Back ends cache by a storage's identity, so the changed memory needs a new one.
    updated = Node(None, (), None, node.shape, node.dtype, node.value.donate(node.value.layout))
    updated.device = None
    root.rebind(updated)
    return True


def _write_through_views(array: Array, views: list[ViewRef], index: Any, source: Array, is_fill: bool) -> bool:
    try:
        target = apply_views(views, array)
    except ValueError:
        return False
    if not target.flags.writeable:
        return False
    if not is_fill and any(view.op is UNFOLD for view in views) and _has_internal_overlap(target):
        return False
    target[index] = source
    return True


def _has_internal_overlap(array: Array) -> bool:
    """Whether two elements may have the same address."""
    extent = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < extent:
            return array.size > 0
        extent += stride * (size - 1)
    return False


def _is_sole_owner(ref: NodeRef) -> bool:
    if ref.meta.op is SCALAR or ref.meta.value.owner is not None or 0 in ref.meta.value.layout.strides:
        return False
    return count_external_references([ref.meta], 0) == 1 and count_external_references([ref.meta.value], 0) == 1


class UnfoldParams(NamedTuple):
    axis: int
    size: int
    step: int
    window_count: int

    @property
    def is_overlapping(self) -> bool:
        return self.step < self.size and self.window_count > 1

    def compute_indices(self) -> Array:
        """The index along `axis` of each element of each window, flattened."""
        return (np.arange(self.window_count)[:, None] * self.step + np.arange(self.size)).ravel()

    def get_flattening_axes(self, rank: int) -> tuple[int, ...]:
        """The permutation that moves the last of `rank` axes to directly after `axis`."""
        return (*range(self.axis + 1), rank - 1, *range(self.axis + 1, rank - 1))


class Unfold(Differentiable):
    """`Tensor.unfold` as a view. It is recorded as primitives, so back ends and model files need no rule for it."""

    name = "unfold"

    def infer_shape(self, attrs: UnfoldParams, x: Node) -> Spec:
        return (*x.shape[: attrs.axis], attrs.window_count, *x.shape[attrs.axis + 1 :], attrs.size), x.dtype

    def compute_reference(self, attrs: UnfoldParams, x: Array) -> Array:
        windows = sliding_window_view(x, attrs.size, attrs.axis, writeable=x.flags.writeable)
        return windows[(*[slice(None)] * attrs.axis, slice(None, None, attrs.step))]

    def record_primitives(self, attrs: UnfoldParams, x: Node) -> Node:
        axis = attrs.axis
        taken = node_ref.record_op(TAKE, (x, make_leaf(attrs.compute_indices())), Axis(axis))
        shape = (*x.shape[:axis], attrs.window_count, attrs.size, *x.shape[axis + 1 :])
        axes = invert_permutation(attrs.get_flattening_axes(len(shape)))
        return node_ref.record_op(PERMUTE, (node_ref.record_op(RESHAPE, (taken,), ToShape(shape)),), Axes(axes))

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        attrs, (x,) = ctx.attrs, ctx.inputs
        indices, axis = make_leaf(attrs.compute_indices()), Axis(attrs.axis)
        permuted = movement.permute(grad, attrs.get_flattening_axes(len(grad.shape)))
        flat = movement.reshape(permuted, TAKE.infer_shape(axis, x, indices)[0])
        return [INDEX_ADD(movement.zeros_like(x), indices, flat, attrs=axis)]


UNFOLD = Unfold()
