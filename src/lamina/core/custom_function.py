"""User-defined differentiable operations."""

import inspect
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from lamina.core.grad_mode import no_grad, set_grad_enabled
from lamina.core.higher_order import make_alias_entry
from lamina.core.operands import copy_to_tensor, make_filled, to_tensor_with_dtype
from lamina.core.tape import TapeEntry
from lamina.core.tensor_base import (
    FLOAT32,
    TensorBase,
    copy_to_device,
    unwrap_gradient,
    wrap_entry,
    wrap_gradient,
    wrap_node,
)
from lamina.core.tensors import Tensor
from lamina.errors import GradientError, UnsupportedError
from lamina.graph import Differentiable, DType, GradContext, Node, Shape, context
from lamina.ops.movement import sum_to


class Context:
    """Carries values from `forward` to `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._saved: tuple[Any, ...] = ()
        self._saved_nodes: list[Node | None] | None = None
        self._linked_tensors: dict[int, TensorBase] = {}  # by index in `_saved`, under `create_graph=True`
        self._non_differentiable: tuple[Any, ...] = ()
        self._dirty: tuple[Any, ...] = ()
        self._materialize_grads = True

    def save_for_backward(self, *values: Any) -> None:
        self._saved = values

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """The saved tensors themselves. One that has changed since `forward` is replaced by its earlier value."""
        if self._saved_nodes is None:
            return self._saved
        values = map(_restore_saved, self._saved, self._saved_nodes, strict=True)
        return tuple([self._linked_tensors.get(index, value) for index, value in enumerate(values)])

    def mark_non_differentiable(self, *outputs: Any) -> None:
        self._non_differentiable = outputs

    def mark_dirty(self, *inputs: Tensor) -> None:
        """Declares the inputs that `forward` changes in place and returns."""
        self._dirty = inputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None rather than zeros for a result that has no gradient."""
        self._materialize_grads = value

    def _finish_forward(self) -> None:
        # A dirty input will refer to this context through its tape entry, so holding it would be a reference cycle.
        self._saved = tuple(
            x.detach().requires_grad_(x.requires_grad) if _has_object(self._dirty, x) else x for x in self._saved
        )
        self._saved_nodes = [x._node if isinstance(x, Tensor) else None for x in self._saved]
        self._non_differentiable = self._dirty = ()


def _restore_saved(value: Any, node: Node | None) -> Any:
    if node is None or value._node is node:
        return value
    return cast(Tensor, wrap_node(node)).requires_grad_(value.requires_grad)


def _has_object(values: Sequence[Any], value: Any) -> bool:
    return any(value is other for other in values)


class Function:
    """An operation with its own gradient, as in PyTorch. Define both static methods and call `apply`.

    They receive tensors, and may return tensors or NumPy arrays.
    """

    _converted_types: tuple[type, ...] = (np.ndarray, np.generic)  # other results are returned as they are

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """`forward(ctx, *inputs)` returns the result, or a tuple of results."""
        raise NotImplementedError("A Function needs a static method forward(ctx, ...).")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """Takes the gradient of each result, and returns one for each input: None where there is none."""
        raise GradientError("This Function has no gradient. Give it a static method backward(ctx, grad).")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Define this to fill `ctx` apart from `forward`, which then takes only the inputs."""

    @staticmethod
    def _convert_argument(tensor: TensorBase) -> Any:
        return tensor

    @classmethod
    def _convert_result(cls, value: Any, device: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach()
        return copy_to_device(copy_to_tensor(value), device) if isinstance(value, cls._converted_types) else value

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward` at once, and puts its results on the tape."""
        if kwargs:
            takes_context = cls.setup_context is Function.setup_context
            bound = inspect.signature(cls.forward).bind(*[None] * takes_context, *args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"{cls.__name__}.forward cannot take the keyword-only arguments {list(bound.kwargs)}.")
            args = bound.args[takes_context:]
        parents = [arg._get_grad_target() if isinstance(arg, Tensor) and context.grad_enabled else None for arg in args]
        ctx = Context(tuple([isinstance(arg, Tensor) and arg.requires_grad for arg in args]))
        inputs = tuple([cls._convert_argument(arg) if isinstance(arg, Tensor) else arg for arg in args])
        with no_grad():
            if cls.setup_context is Function.setup_context:
                returned = cls.forward(ctx, *inputs)
            else:
                cls.setup_context(ctx, inputs, returned := cls.forward(*inputs))
        values = _to_tuple(returned)
        if not all(_has_object(args, x) and _has_object(values, x) for x in ctx._dirty):
            raise GradientError(f"{cls.__name__}.forward must pass mark_dirty only input tensors that it also returns.")
        # What was computed in NumPy goes to the device of the first input.
        device = next((arg._meta.device for arg in args if isinstance(arg, Tensor)), None)
        results = [cls._convert_result(value, device) for value in values]
        if any(parent is not None for parent in parents):
            call = _Call(cls, ctx, args, results)
            call_entry = call.create_entry(parents)
            call.locate_saved_tensors(args, values)
            for index, (value, result) in enumerate(zip(values, results, strict=True)):
                if (
                    isinstance(result, Tensor)
                    and result.is_floating_point()
                    and not _has_object(ctx._non_differentiable, value)
                ):
                    # A new reference: an in-place op on the result must not reach an input returned unchanged.
                    results[index] = result = wrap_node(result._node)
                    result._requires_grad = True
                    result._entry = _make_entry(_COLLECT_GRADIENT, (call, index), [call_entry])
                    if _has_object(ctx._dirty, value):
                        value._assign_value(result)
        results = [value if _has_object(ctx._dirty, value) else x for value, x in zip(values, results, strict=True)]
        ctx._finish_forward()
        return tuple(results) if isinstance(returned, (tuple, list)) else results[0]


class NumpyFunction(Function):
    """A `Function` whose `forward` and `backward` receive copies of the tensors as NumPy arrays.

    >>> class Cube(NumpyFunction):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         ctx.save_for_backward(x)
    ...         return x**3
    ...
    ...     @staticmethod
    ...     def backward(ctx, grad):
    ...         (x,) = ctx.saved_tensors
    ...         return 3 * x**2 * grad
    """

    _converted_types = (np.ndarray, np.generic, int, float, list)

    @staticmethod
    def _convert_argument(tensor: TensorBase) -> Any:
        return np.array(tensor)


def _to_tuple(returned: Any) -> tuple[Any, ...]:
    return tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)


def _get_spec(tensor: Tensor) -> tuple[Shape, DType, Any]:
    return tensor._meta.shape, tensor._meta.dtype, tensor._meta.device


class _Call:
    """One call of a Function. It collects the gradients of all the results, then calls `backward` once."""

    def __init__(self, function: type[Function], ctx: Context, args: Sequence[Any], results: Sequence[Any]) -> None:
        self._function, self._ctx = function, ctx
        self._inputs = [_get_spec(x) if needed else None for x, needed in zip(args, ctx.needs_input_grad, strict=True)]
        self._results = [_get_spec(x) if isinstance(x, Tensor) else None for x in results]
        self.grads: dict[int, TensorBase] = {}

    def create_entry(self, parents: list[Any]) -> TapeEntry:
        entry = _make_entry(_CALL_BACKWARD, self, parents)
        self._get_entry = weakref.ref(entry)
        return entry

    def locate_saved_tensors(self, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Notes which input or output each saved tensor is. Holding an output's entry would be a reference cycle."""
        ctx = self._ctx
        input_indices = {id(x): i for i, x in enumerate(args) if not _has_object(ctx._dirty, x)}
        output_indices = {id(y): i for i, y in enumerate(outputs) if not _has_object(ctx._non_differentiable, y)}
        self._saved_indices = [(input_indices.get(id(x)), output_indices.get(id(x))) for x in ctx._saved]

    def _link_saved_tensors(self) -> Iterator[tuple[int, TensorBase]]:
        """Yields the saved inputs and outputs as tensors whose gradients flow back into this call's graph."""
        entry, nodes = self._get_entry(), self._ctx._saved_nodes or ()
        assert entry is not None
        for index, (node, (input_index, output_index)) in enumerate(zip(nodes, self._saved_indices, strict=True)):
            parent = None if input_index is None else entry.parents[input_index]
            if input_index is None and output_index is not None:
                parent = _make_entry(_COLLECT_GRADIENT, (self, output_index), [entry])
            if node is not None and node.dtype.kind == "f" and parent is not None:
                yield index, wrap_entry(make_alias_entry(node, parent))

    def _pop_gradient(self, index: int) -> Any:
        spec = self._results[index]
        if spec is None or not (index in self.grads or self._ctx._materialize_grads):
            return None
        shape, dtype, device = spec
        grad = self.grads.pop(index, make_filled(shape, 0, dtype))
        return self._function._convert_argument(copy_to_device(grad, device))

    def compute_input_gradients(self) -> list[Node | None]:
        name = f"{self._function.__name__}.backward"
        grads = list(map(self._pop_gradient, range(len(self._results))))
        create_graph = context.gradient_tracer is not None
        if create_graph and issubclass(self._function, NumpyFunction):
            raise UnsupportedError(f"{name} runs in NumPy, so create_graph=True cannot differentiate it. Use Function.")
        self._ctx._linked_tensors = dict(self._link_saved_tensors()) if create_graph else {}
        try:
            with set_grad_enabled(create_graph):
                returned = _to_tuple(self._function.backward(self._ctx, *grads))
        finally:
            self._ctx._linked_tensors = {}
        count = len(self._inputs)
        if len(returned) < count or any(extra is not None for extra in returned[count:]):
            raise GradientError(f"{name} must return {count} gradient(s), one per input, but returned {len(returned)}.")
        pairs = zip(returned, self._inputs, strict=False)
        return [None if grad is None or spec is None else _reduce_gradient(name, grad, *spec) for grad, spec in pairs]


def _reduce_gradient(name: str, grad: Any, shape: Shape, dtype: DType, device: Any) -> Node:
    """Sums the gradient of an input that was broadcast."""
    node = unwrap_gradient(copy_to_device(to_tensor_with_dtype(grad, dtype), device))
    try:
        np.broadcast_to(np.broadcast_to(0, shape), node.shape)
    except ValueError:
        raise GradientError(f"{name} gave a gradient of shape {node.shape} for an input of shape {shape}.") from None
    return sum_to(node, shape)


class _CollectGradient(Differentiable):
    name = "function"

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        call, index = ctx.attrs
        gradient = wrap_gradient(grad)  # a saved output has a second entry, so a gradient may have arrived already
        call.grads[index] = call.grads[index] + gradient if index in call.grads else gradient
        return ctx.inputs  # a token that makes the tape continue to the call's entry


class _CallBackward(Differentiable):
    name = "function"

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        call: _Call = ctx.attrs
        return call.compute_input_gradients()


_COLLECT_GRADIENT, _CALL_BACKWARD = _CollectGradient(), _CallBackward()


def _make_entry(op: Differentiable, attrs: Any, parents: list[Any]) -> TapeEntry:
    token = Node.scalar(0, FLOAT32)
    return TapeEntry(op, (token,), attrs, token, parents)
