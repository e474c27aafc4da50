"""A tensor's state (a node reference and a tape entry), and the primitives on which the mixins of `Tensor` build.

Ops always return a `Tensor`, which is defined above this module and registers itself as `_result_type`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np

from lamina.core import node_ref, scheduler
from lamina.core.aliasing import UNFOLD, UnfoldParams, is_partial_view, write_in_place
from lamina.core.higher_order import GradientTracer
from lamina.core.node_ref import NodeRef, ViewRef, copy_node_to_device, record_op, record_view
from lamina.core.tape import TapeEntry, propagate_gradients
from lamina.core.tensor_protocol import Protocol, TensorProtocol, runtime_checkable
from lamina.errors import GradientError, ShapeError
from lamina.graph import ANY_DEVICE, Array, Differentiable, DType, GradContext, Node, Op, Shape, context
from lamina.ops import movement
from lamina.ops.elementwise import ADD
from lamina.ops.indexing import TAKE
from lamina.ops.movement import CONCAT, PERMUTE, RESHAPE, SLICE, SLICE_SCATTER, Axes, Axis, SliceSpec, ToShape

FLOAT32 = np.dtype(np.float32)


@runtime_checkable
class TensorBase(TensorProtocol, Protocol):
    _result_type: ClassVar[Any] = None

    _ref: NodeRef | ViewRef
    # Class-level defaults, since most tensors never set these.
    _requires_grad: bool = False
    _entry: TapeEntry | None = None  # None for a leaf
    _view_base: tuple[TensorBase, TapeEntry | None] | None = None  # a view's base, and its entry at the time
    _retainer: Any = None  # the hook that `retain_grad` installed
    _leaf_hooks: tuple[Any, ...] = ()
    _grad: TensorBase | None = None

    def _share_ref(self, other: TensorBase, requires_grad: bool = False) -> None:
        """Makes this tensor a leaf that shares the reference of `other`."""
        if requires_grad and other._meta.dtype.kind != "f":
            raise GradientError(f"Only floating-point tensors can require a gradient, not {other._meta.dtype}.")
        self._ref = other._ref
        self._requires_grad = requires_grad

    @property
    def _node(self) -> Node:
        return self._ref.node

    @property
    def _meta(self) -> Node:
        """For the shape, dtype and device only. Unlike `_node`, it never reads a shared array."""
        return self._ref.meta

    def _read_array(self) -> Array:
        """The value as a NumPy view: copy it to keep it, and never write to it."""
        array = node_ref.read_shared_array(self._ref)
        return scheduler.read_node(self._ref.node) if array is None else array

    def _get_grad_target(self) -> Any:
        """The parent that receives this tensor's gradient: its tape entry, itself if it is a leaf, or None."""
        view: TensorBase = self
        while view._view_base is not None:
            view, entry = view._view_base
            if view._entry is not entry:
                raise GradientError(
                    "This is a view of a tensor that has since been changed in place. Take the view again."
                )
        return (self._entry or self) if self._requires_grad else None

    def _apply_view(self, op: Any, attrs: Any) -> Self:
        """Applies reshape, permute, expand, slice or unfold so that in-place ops on either tensor change both."""
        ref = self._ref
        if ref.is_shared:  # The gradients of views need only shapes, so the array is not read yet.
            source = ref.meta
            shape, dtype = op.infer_shape(attrs, source)
            node = node_ref.make_meta_node(shape, dtype, source.device)
        else:
            source = ref.node
            node = record_view(op, source, attrs)
        result = _wrap_result(op, node, (self,), (source,), attrs)
        result._ref = ViewRef(ref, op, attrs, node)
        result._view_base = self, self._entry
        return result

    def _find_base(self, ref: NodeRef | ViewRef) -> TensorBase:
        """The viewed tensor that holds `ref`. `.data = ...` and `squeeze_` replace a tensor's reference."""
        base = self
        while base._view_base is not None:
            base = base._view_base[0]
            if base._ref is ref:
                return base
        return wrap_ref(ref)

    def _assign_value(self, source: TensorBase, is_fill: bool = False) -> None:
        """Implements every in-place op: this tensor takes the value and the tape entry of `source`."""
        ref = self._ref
        if type(ref) is NodeRef:  # a fast path for the usual case, such as an in-place ReLU
            old, node = ref.node, source._ref.node
            is_tracked = context.grad_enabled and (self._requires_grad or source._requires_grad)
            is_compatible = node.shape == old.shape and node.dtype is old.dtype and node.device is old.device
            if is_compatible and (not is_tracked or (self._entry is not None and source._entry is not None)):
                ref.rebind(node)
                if is_tracked:
                    self._entry = source._entry
                    if self._retainer is not None:
                        self._move_retainer()
                return
        self._assign_through_views(source, is_fill)

    def _assign_through_views(self, source: TensorBase, is_fill: bool) -> None:
        target: TensorBase = self
        changes = []
        while True:  # from a view down to the tensor that owns the memory
            ref = target._ref
            source, is_tracked = target._prepare_assignment(source)
            changes.append((target, source, is_tracked))
            if isinstance(ref, NodeRef):
                ref.rebind(source._ref.node)
                break
            if not is_tracked and is_partial_view(ref) and write_in_place(ref, ..., source._ref.node, is_fill):
                break
            target = target._find_base(ref.base)
            source, is_fill = _write_back(ref, target, source), False
        base = None
        for target, source, is_tracked in reversed(changes):
            if base is not None and target._view_base:
                target._view_base = base, base._entry
            if is_tracked:
                target._take_entry(source)
            base = target

    def _prepare_assignment(self, source: TensorBase) -> tuple[TensorBase, bool]:
        """Validates `source` and copies it to this device. Also returns whether the assignment is tracked."""
        old, node = self._ref.meta, source._ref.meta
        if (node.shape, node.dtype) != (old.shape, old.dtype):
            raise ShapeError(
                f"An in-place op cannot turn {old.dtype} {old.shape} into {node.dtype} {node.shape}. "
                "Use the out-of-place form."
            )
        is_tracked = context.grad_enabled and (self._requires_grad or source._requires_grad)
        if is_tracked and self._requires_grad and self._entry is None:
            raise GradientError(
                "A leaf that requires a gradient cannot be changed in place. Do it under lamina.no_grad(), or on .data."
            )
        if node.device is not old.device:
            source = copy_to_device(source, old.device)
        if is_tracked and not source._requires_grad:
            source = apply(SLICE_SCATTER, self, source, attrs=SliceSpec(()))  # so that `self` gets a zero gradient
        return source, is_tracked

    def _take_entry(self, source: TensorBase) -> None:
        if source._requires_grad and source._entry is None:
            source = apply(RESHAPE, source, attrs=ToShape(source._meta.shape))  # a leaf has no entry to take over
        self._requires_grad, self._entry = source._requires_grad, source._entry
        if self._retainer is not None:
            self._move_retainer()

    def _move_retainer(self) -> None:
        """Makes `retain_grad` follow the tape entry that an in-place op has assigned."""
        self._retainer = None
        if self._requires_grad:
            self.retain_grad()

    def _accumulate_grad(self, grad: Node) -> None:
        if grad.device is not self._ref.meta.device:
            grad = unwrap_gradient(copy_to_device(wrap_gradient(grad), self._ref.meta.device))
        for hook in self._leaf_hooks:
            grad = hook(grad)
        self._add_grad(grad)

    def _add_grad(self, grad: Node) -> None:
        if context.gradient_tracer:
            self._grad = wrap_gradient(grad) if self._grad is None else apply(ADD, self._grad, wrap_gradient(grad))
        elif self._grad is None:
            scheduler.mark_step_state(grad, partial(setattr, self, "_grad", None))
            self._grad = wrap_node(grad)
        else:
            scheduler.mark_step_state(grad)
            self._grad._assign_value(wrap_node(ADD(self._grad._node, grad)))


def _write_back(ref: ViewRef, base: TensorBase, source: TensorBase) -> TensorBase:
    if ref.op is SLICE:
        return apply(SLICE_SCATTER, base, source, attrs=ref.attrs)
    if ref.op is PERMUTE:
        return apply(PERMUTE, source, attrs=Axes(movement.invert_permutation(ref.attrs.axes)))
    if ref.op is UNFOLD:
        return _scatter_windows(base, source, ref.attrs)
    shape: Shape = base._meta.shape
    if source._meta.size != base._meta.size:
        raise ShapeError("An expanded tensor cannot be changed in place, as its elements share memory. Clone it first.")
    return apply(RESHAPE, source, attrs=ToShape(shape))


def _scatter_windows(base: TensorBase, source: TensorBase, windows: UnfoldParams) -> TensorBase:
    """`base` with its windows replaced by `source`."""
    if windows.is_overlapping:
        raise ShapeError(
            f"This in-place change is ambiguous: windows of unfold(size={windows.size}, step={windows.step}) overlap. "
            "Clone the windows first, or change a slice of the original tensor."
        )
    shape, axis, indices = base._meta.shape, windows.axis, windows.compute_indices()
    flat = apply(PERMUTE, source, attrs=Axes(windows.get_flattening_axes(len(shape) + 1)))
    flat = apply(RESHAPE, flat, attrs=ToShape((*shape[:axis], len(indices), *shape[axis + 1 :])))
    selection = np.arange(shape[axis])
    selection[indices] = shape[axis] + np.arange(len(indices))
    combined = apply(CONCAT, base, flat, attrs=Axis(axis))
    return apply(TAKE, combined, wrap_node(node_ref.make_leaf(selection)), attrs=Axis(axis))


def wrap_ref(ref: NodeRef | ViewRef) -> TensorBase:
    tensor: TensorBase = object.__new__(TensorBase._result_type)
    tensor._ref = ref
    return tensor


def wrap_node(node: Node) -> TensorBase:
    """A new tensor with this value, off the tape."""
    return wrap_ref(NodeRef(node))


def wrap_entry(entry: TapeEntry) -> TensorBase:
    """A new tensor for the result of `entry`."""
    tensor = wrap_node(entry.result)
    tensor._requires_grad, tensor._entry = True, entry
    return tensor


def wrap_gradient(grad: Node) -> TensorBase:
    """A gradient of the running backward pass as a tensor, which is on the tape under `create_graph=True`."""
    entry = context.gradient_tracer and context.gradient_tracer.get_entry(grad)
    return wrap_entry(entry) if entry else wrap_node(grad)


def unwrap_gradient(grad: TensorBase) -> Node:
    """The inverse of `wrap_gradient`, for a tensor from a hook, a `Function` or the caller."""
    tracer: GradientTracer | None = context.gradient_tracer
    return tracer.import_node(grad._node, grad._get_grad_target()) if tracer else grad._node


def make_scalar(value: float, dtype: DType | None = None) -> TensorBase:
    """A scalar tensor, float32 by default, that is passed to plans at run time and occupies no storage."""
    return wrap_node(Node.scalar(value, FLOAT32 if dtype is None else np.dtype(dtype)))


def apply[T: TensorBase](op: Op[Any], *inputs: T, attrs: Any = None) -> T:
    """Records an op on tensors, and puts it on the tape if any of them needs a gradient."""
    nodes = tuple([tensor._ref.node for tensor in inputs])
    return _wrap_result(op, record_op(op, nodes, attrs), inputs, nodes, attrs)


def _wrap_result[T: TensorBase](
    op: Differentiable, node: Node, inputs: Sequence[T], nodes: tuple[Node, ...], attrs: Any
) -> T:
    result: T = object.__new__(TensorBase._result_type)
    result._ref = NodeRef(node)
    if context.grad_enabled and node.dtype.kind == "f":
        parents = [tensor._get_grad_target() for tensor in inputs]
        for parent in parents:
            if parent is not None:
                result._requires_grad = True
                result._entry = entry = TapeEntry(op, nodes, attrs, node, parents)
                scheduler.register_root(entry)
                break
    return result


class _Transfer(Differentiable):
    """A device copy. It exists only on the tape, since the copy is made immediately."""

    name = "to"

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [copy_node_to_device(grad, ctx.attrs)]

    def compute_differentiable_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [unwrap_gradient(copy_to_device(wrap_gradient(grad), ctx.attrs))]


_TRANSFER = _Transfer()


def copy_to_device[T: TensorBase](x: T, device: Any) -> T:
    """`x` on an accelerator, or on the CPU for None: itself if it is there already. Gradients flow back."""
    if x._ref.meta.device is device or device is ANY_DEVICE:
        return x
    source = x._ref.node
    result = cast("T", wrap_node(copy_node_to_device(source, device)))
    if context.grad_enabled and (parent := x._get_grad_target()) is not None:
        result._requires_grad = True
        result._entry = TapeEntry(_TRANSFER, (source,), source.device, result._node, [parent])
    return result


def attach_grad_rule[T: TensorBase](
    rule: Differentiable, result: Node, inputs: Sequence[T], attrs: Any, *saved_nodes: Node
) -> T:
    """Wraps a node that several ops made from `inputs`, with one gradient rule, which also gets `saved_nodes`."""
    return _wrap_result(rule, result, inputs, (*[tensor._ref.node for tensor in inputs], *saved_nodes), attrs)


def apply_update(target: TensorBase, op: Op[Any], *operands: TensorBase) -> None:
    """Rebinds `target` to `op(*operands)`, off the tape. It runs in place if nothing else holds the old value."""
    node = record_op(op, tuple([tensor._ref.node for tensor in operands]), None)
    if (device := target._ref.meta.device) is not None and device is not ANY_DEVICE and not context.is_capturing:
        device.prepare_update(target._ref.node)
    scheduler.mark_step_state(node)
    ref = target._ref
    if isinstance(ref, NodeRef) and node.shape == ref.meta.shape and node.dtype == ref.meta.dtype:
        ref.rebind(node)
    else:
        wrap_ref(ref)._assign_value(wrap_node(node))


def record_backward(
    outputs: Sequence[TensorBase],
    grads: Sequence[Node],
    *,
    retain: bool = False,
    inputs: Sequence[TensorBase] | None = None,
) -> None:
    """Adds to the `.grad` of `inputs`, or of every leaf behind `outputs`. Like any other op, this only records."""
    seeds = [(output._get_grad_target(), grad) for output, grad in zip(outputs, grads, strict=True)]
    if any(parent is None for parent, _ in seeds):
        raise GradientError(
            "This tensor does not depend on anything that requires a gradient. "
            "Check for lamina.no_grad(), .detach() and frozen parameters."
        )
    context.after_backward = ()
    if inputs is None:
        reached = propagate_gradients(seeds, retain=retain)
    else:
        tensors = {id(x._get_grad_target()): x for x in inputs}
        pairs = propagate_gradients(seeds, retain=retain, targets=[x._get_grad_target() for x in tensors.values()])
        # A tensor that retains its gradient has received it from its hook.
        reached = [(tensors[id(target)], grad) for target, grad in pairs if tensors[id(target)]._retainer is None]
    # A hook may read its gradient. The others must be computed in that same run, so they are held meanwhile.
    held_refs = [NodeRef(grad) for _, grad in reached] if any(x._leaf_hooks for x, _ in reached) else None
    for tensor, grad in reached:
        tensor._accumulate_grad(grad)
    del held_refs
    callbacks: Sequence[Callable[[], None]] = context.after_backward
    context.after_backward = ()
    for callback in callbacks:
        callback()
    scheduler.mark_step(record_backward)
