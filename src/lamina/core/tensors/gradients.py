"""The autograd interface of a tensor: `requires_grad`, `grad`, `backward` and hooks."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, cast

from lamina.core.grad_mode import set_grad_enabled
from lamina.core.higher_order import backward_scope
from lamina.core.node_ref import copy_node_to_device
from lamina.core.operands import to_tensor_with_dtype
from lamina.core.tape import Hook, TapeEntry
from lamina.core.tensor_base import (
    TensorBase,
    copy_to_device,
    record_backward,
    unwrap_gradient,
    wrap_gradient,
    wrap_ref,
)
from lamina.errors import GradientError, ShapeError
from lamina.graph import Node, context
from lamina.ops.movement import expand


def make_seed_gradient(output: TensorBase, gradient: Any) -> Node:
    """The gradient with which a backward pass starts from `output`."""
    node = output._node
    if gradient is None:
        if node.size != 1:
            raise GradientError(
                f"backward() needs one value but got shape {node.shape}. "
                "Reduce it with .mean() or .sum(), or pass a gradient of that shape."
            )
        return expand(copy_node_to_device(Node.scalar(1.0, node.dtype), node.device), node.shape)
    seed = _validate_gradient(to_tensor_with_dtype(gradient, node.dtype), node)
    return unwrap_gradient(copy_to_device(seed, node.device))


def run_backward(
    outputs: Sequence[TensorBase],
    gradients: Sequence[Any],
    retain_graph: bool | None,
    create_graph: bool,
    inputs: TensorBase | Iterable[TensorBase] | None,
) -> None:
    """Implements `Tensor.backward` and `autograd.backward`."""
    targets = None if inputs is None else [inputs] if isinstance(inputs, TensorBase) else list(inputs)
    if targets is not None and not (targets and all(isinstance(x, TensorBase) and x._requires_grad for x in targets)):
        raise GradientError("inputs must be one or more tensors that require gradients. Omit it to reach every leaf.")
    with backward_scope(create_graph):
        seeds = [make_seed_gradient(output, gradient) for output, gradient in zip(outputs, gradients, strict=True)]
        record_backward(outputs, seeds, retain=create_graph if retain_graph is None else retain_graph, inputs=targets)


def _validate_gradient(grad: TensorBase, value: Node) -> TensorBase:
    node = grad._meta
    if (node.shape, node.dtype) != (value.shape, value.dtype):
        raise ShapeError(f"The gradient must be {value.dtype} {value.shape} but is {node.dtype} {node.shape}.")
    return grad


class HookHandle:
    """Removes a hook from its tensor, on `remove()` or at the end of a `with` block."""

    def __init__(self, owner: TapeEntry | TensorBase, hook: Hook) -> None:
        self._owner, self._hook = weakref.ref(owner), weakref.ref(hook)
        self._attribute = "hooks" if isinstance(owner, TapeEntry) else "_leaf_hooks"
        # The retainer runs last, so that it stores the gradient that the other hooks returned.
        hooks = sorted([*getattr(owner, self._attribute), hook], key=lambda hook: isinstance(hook, _Retainer))
        setattr(owner, self._attribute, tuple(hooks))

    def remove(self) -> None:
        if (owner := self._owner()) is not None:
            remaining = [hook for hook in getattr(owner, self._attribute) if hook is not self._hook()]
            setattr(owner, self._attribute, tuple(remaining))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class _Retainer:
    def __init__(self, tensor: TensorBase) -> None:
        self._tensor = weakref.ref(tensor)

    def __call__(self, grad: Node) -> Node:
        tensor = self._tensor()
        if tensor is not None and tensor._retainer is self:
            tensor._add_grad(grad)
        return grad


def _check_requires_grad(tensor: TensorBase, name: str) -> None:
    if not tensor._requires_grad:
        raise GradientError(f"{name} needs a tensor that requires a gradient. Call .requires_grad_() on an input.")


class Gradients[T: TensorBase]:
    # Declared again, since mypy infers attributes from assignments to `self`.
    _grad: TensorBase | None
    _entry: TapeEntry | None
    _view_base: tuple[TensorBase, TapeEntry | None] | None

    @property
    def requires_grad(self: T) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self: T, requires_grad: bool) -> None:
        if self._entry is None:
            self._share_ref(self, bool(requires_grad))
        elif not requires_grad:
            raise GradientError("Only a leaf can stop requiring a gradient. Use .detach() on a computed tensor.")

    def requires_grad_[S: TensorBase](self: S, requires_grad: bool = True) -> S:
        self.requires_grad = requires_grad  # type: ignore[attr-defined]
        return self

    @property
    def is_leaf(self: T) -> bool:
        return self._entry is None

    @property
    def grad_fn(self: T) -> TapeEntry | None:
        return self._entry

    @property
    def grad(self: T) -> T | None:
        return self._grad  # type: ignore[return-value]

    @grad.setter
    def grad(self: T, grad: T | None) -> None:
        if grad is not None:
            _validate_gradient(grad, self._meta)
            if grad._meta.device is not self._meta.device and grad.device != self.device:
                raise ShapeError(f"The gradient must be on {self.device} but is on {grad.device}. Move it with .to().")
        self._grad = grad

    @property
    def data(self: T) -> T:
        """The same value off the tape, as `detach()` gives. Assigning to it replaces the value."""
        return wrap_ref(self._ref)  # type: ignore[return-value]

    @data.setter
    def data(self: T, value: T) -> None:
        if not isinstance(value, TensorBase):
            raise TypeError(f".data takes a tensor but got {type(value).__name__}. Wrap it in lamina.tensor().")
        self._share_ref(value, self._requires_grad)
        self._view_base = None

    def detach_[S: TensorBase](self: S) -> S:
        self._requires_grad = False
        self._entry = self._view_base = self._retainer = None
        return self

    def backward(
        self: T,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: T | Iterable[T] | None = None,
    ) -> None:
        """Adds this tensor's gradient to the `.grad` of `inputs`, by default every leaf that it depends on."""
        run_backward((self,), (gradient,), retain_graph, create_graph, inputs)

    def retain_grad(self: T) -> None:
        """Keeps `.grad` although this tensor is not a leaf."""
        _check_requires_grad(self, "retain_grad")
        if self._entry is not None and self._retainer is None:
            self._retainer = _Retainer(self)
            HookHandle(self._entry, self._retainer)

    def register_hook(self: T, hook: Callable[[T], T | None]) -> HookHandle:
        """Calls `hook` with this tensor's gradient during `backward()`. A result other than None replaces it."""
        _check_requires_grad(self, "register_hook")

        def call_hook(grad: Node) -> Node:
            grad_tensor = cast("T", wrap_gradient(grad))
            with set_grad_enabled(context.gradient_tracer is not None):
                replacement = hook(grad_tensor)
            return unwrap_gradient(_validate_gradient(grad_tensor if replacement is None else replacement, grad))

        return HookHandle(self._entry or self, call_hook)
