"""Mutable references to immutable nodes. Tensors that share memory in PyTorch share a reference here."""

from collections.abc import Iterable
from operator import attrgetter
from types import NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from lamina.backends.reference import compute_node
from lamina.backends.storage import Storage, count_external_references
from lamina.core import scheduler
from lamina.errors import ShapeError
from lamina.graph import ANY_DEVICE, SCALAR, Array, DType, Node, Op, Shape, context
from lamina.ops.movement import RESHAPE

_FLOAT32_CHAR = "f"
_get_value = attrgetter("value")
_NO_DATA = object()  # not None, so that the scheduler never treats a meta node as pending


class NodeRef:
    if not TYPE_CHECKING:  # mypy would not accept `meta`
        __slots__ = ("__weakref__", "array", "node", "version")

    is_shared = False
    # A second name for the slot `node`. Its shape, dtype and device are always current; its value may be stale.
    meta: Node

    def __init__(self, node: Node) -> None:
        self.node = node
        self.version = 0
        self.array: Array | None = None
        if node.value is None:
            scheduler.register_root(self)

    def rebind(self, node: Node) -> None:
        if node.value is None:
            scheduler.log_binding(self, self.meta, node)
        self.restore(node)

    def restore(self, node: Node) -> None:
        """Rebinds without an entry in the undo log."""
        self.meta = node
        self.version += 1
        if node.value is None:
            scheduler.register_root(self)

    def share_array(self, array: Array) -> None:
        """Makes `array` the value. Changing the class keeps all checks off the path of unshared references."""
        self.array, self.__class__ = array, SharedArrayRef
        self.version += 1

    def unshare_array(self) -> None:
        """Makes `meta` the value again. The caller updates it."""
        self.__class__, self.array = NodeRef, None
        self.version += 1

    def get_live_nodes(self) -> Iterable[Node]:
        return (self.meta,)


NodeRef.meta = vars(NodeRef)["node"]


class SharedArrayRef(NodeRef):
    """A reference whose value is a NumPy array that user code may read or write at any time.

    Ops get an immutable snapshot, so a later write cannot reach them, and a run never overwrites the array.
    It becomes a plain `NodeRef` once nothing else refers to the array's memory.
    """

    __slots__ = ()

    is_shared = True

    @property
    def node(self) -> Node:  # type: ignore[override]
        # Tested first, so that the snapshot includes the last write of another thread.
        is_referenced = self._is_array_referenced()
        if (array := self.array) is not None:
            self.meta = _refresh_snapshot(self.meta, array)
        if not is_referenced:
            self.unshare_array()
        return self.meta

    def _is_array_referenced(self) -> bool:
        chain: list[Any] = [self.array]
        return chain[0] is not None and is_memory_referenced(chain)

    def rebind(self, node: Node) -> None:
        if not self._is_array_referenced() or (array := self.array) is None or not array.flags.writeable:
            self.unshare_array()
        elif context.deferred_writes is not None:
            context.deferred_writes.append((self, array))
            self.unshare_array()
        else:
            array[...] = scheduler.read_node(node)
        NodeRef.rebind(self, node)


class ViewRef:
    """A view of another reference, which is recorded again after the base is rebound.

    `op` is a movement op, or an object with the same `infer_shape` and `compute_reference` that records several.
    """

    __slots__ = ("__weakref__", "_version", "attrs", "base", "meta", "op", "root")

    def __init__(self, base: NodeRef | ViewRef, op: Any, attrs: Any, node: Node) -> None:
        self.base, self.op, self.attrs = base, op, attrs
        self.root: NodeRef = base.root if isinstance(base, ViewRef) else base
        self.meta, self._version = node, -1 if node.value is _NO_DATA else self.root.version
        if node.value is None:
            scheduler.register_root(self)

    @property
    def version(self) -> int:
        return self.root.version

    @property
    def is_shared(self) -> bool:
        return self.root.is_shared

    @property
    def node(self) -> Node:
        version = self.root.version
        if self._version != version:
            if (array := read_shared_array(self)) is not None:
                self.meta = _refresh_snapshot(self.meta, array)  # of this view only, however large the root is
                return self.meta
            stale = [self]
            while isinstance(base := stale[-1].base, ViewRef) and base._version != version:
                stale.append(base)
            for view in reversed(stale):
                view.meta, view._version = record_view(view.op, view.base.node, view.attrs), version
        return self.meta

    def release_node(self) -> None:
        """Releases the base's memory until this view is next used."""
        self.meta, self._version = make_meta_node(self.meta.shape, self.meta.dtype, self.meta.device), -1

    def get_live_nodes(self) -> Iterable[Node]:
        return (self.meta,)


def make_meta_node(shape: Shape, dtype: DType, device: Any) -> Node:
    """A node with no data, which must never be the input of an op."""
    node = Node(None, (), None, shape, dtype, _NO_DATA)
    node.device = device
    return node


def _refresh_snapshot(snapshot: Node, array: Array) -> Node:
    """Returns `snapshot` itself if `array` is unchanged, which keeps the filters that were packed from it."""
    if isinstance(snapshot.value, Storage) and has_same_bits(array, snapshot.value):
        return snapshot
    node = make_leaf(array, snapshot.dtype)
    node.device = snapshot.device
    return node


def get_view_chain(ref: NodeRef | ViewRef) -> tuple[NodeRef, list[ViewRef]]:
    """The root, and the views that lead from it to `ref`."""
    views = []
    while isinstance(ref, ViewRef):
        views.append(ref)
        ref = ref.base
    return ref, views[::-1]


def apply_views(views: list[ViewRef], values: Array) -> Array:
    """Raises ValueError where no strides can express a reshape."""
    for view in views:
        if view.op is RESHAPE:
            values = values.reshape(view.attrs.shape, copy=False)
        else:
            values = view.op.compute_reference(view.attrs, values)
    return values


def read_shared_array(ref: NodeRef | ViewRef) -> Array | None:
    """The current contents of `ref` without a snapshot, or None if it shares no memory with an array."""
    if not ref.is_shared:
        return None
    root, views = get_view_chain(ref)
    if (array := root.array) is None:
        return None
    for view in views:
        array = view.op.compute_reference(view.attrs, array)
    return array.astype(ref.meta.dtype, copy=False)  # to the native byte order


def record_view(op: Any, base: Node, attrs: Any) -> Node:
    node: Node = record_op(op, (base,), attrs) if isinstance(op, Op) else op.record_primitives(attrs, base)
    return node


def make_leaf(values: Array, dtype: DType | None = None) -> Node:
    """A node that holds a copy of `values`. Ops on any device accept it."""
    scheduler.add_pending_bytes(values.nbytes)
    storage = Storage.from_array(values, dtype)
    return Node(None, (), None, values.shape, storage.layout.dtype, storage)


def record_op(op: Op[Any], inputs: tuple[Node, ...], attrs: Any) -> Node:
    """Adds a node to the pending graph. Eager ops and non-float32 ops on stored inputs are computed immediately."""
    shape, dtype = op.infer_shape(attrs, *inputs)
    node = Node(op, inputs, attrs, shape, dtype)
    if node.device is not None and node.device is not ANY_DEVICE:
        _check_one_device(node)
        node.device.prepare(node, context.is_capturing)
    elif (op.is_eager or dtype.char != _FLOAT32_CHAR) and None not in map(_get_value, inputs):
        storage = compute_node(node)
        node.set_value(storage)
        if storage.owner is None:
            scheduler.add_pending_bytes(storage.layout.nbytes)
    return node


def _check_one_device(node: Node) -> None:
    """As in PyTorch, a scalar on the CPU may join tensors on another device."""
    for x in node.inputs:
        if x.device is not node.device and x.device is not ANY_DEVICE and (x.shape or x.device is not None):
            raise ShapeError(
                f"{node.op} expected all tensors to be on the same device, but found at least two devices, "
                f"{node.device} and {x.device or 'cpu'}. Move the model and its inputs with .to(device)."
            )


def retag_device(node: Node, device: Any) -> Node:
    """A copy of `node`, stored or pending, with another device tag. No data is transferred."""
    copy = Node(node.op, node.inputs, node.attrs, node.shape, node.dtype, node.value)
    copy.device, copy.has_constant_weights = device, node.has_constant_weights
    return copy


def copy_node_to_device(node: Node, device: Any) -> Node:
    """The same value on `device`. It is computed first, so no program spans two devices."""
    if node.device is device or device is ANY_DEVICE:
        return node
    if node.op is SCALAR or (node.device is ANY_DEVICE and (device is None or node.value is None)):
        return retag_device(node, device)
    scheduler.materialize_node(node)
    storage = node.value if isinstance(node.value, Storage) else Storage.from_array(node.value.array())
    copy = Node(None, (), None, node.shape, node.dtype, storage if device is None else device.store(storage))
    copy.device = device
    return copy


class StorageBuffer:
    """The base object of an array over a storage's memory. It keeps that memory from returning to the pool."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.__array_interface__ = storage.array().__array_interface__


def is_memory_referenced(chain: list[Any]) -> bool:
    """Whether the memory of `chain[0]` is reachable other than through the one reference that its `NodeRef` holds.

    The argument is a new list of one array, since a parameter would add to the array's reference count.
    """
    while count_external_references(chain, -1) == 1:
        chain.append(chain[-1].base)
        if not isinstance(chain[-1], np.ndarray):
            return not isinstance(chain[-1], (NoneType, StorageBuffer))  # a memory map, or another library's buffer
    return True


def has_same_bits(array: Array, storage: Storage) -> bool:
    """Compares bit patterns, so that NaN equals NaN and -0.0 differs from 0.0."""
    dtype = storage.layout.dtype
    unsigned = f"u{dtype.itemsize}"
    return bool((array.astype(dtype, copy=False).view(unsigned) == storage.array().view(unsigned)).all())
