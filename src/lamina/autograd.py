"""Functional gradients, user-defined differentiable operations, and gradient checking."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from lamina.core import Tensor, enable_grad, get_rng_state, no_grad, set_grad_enabled, set_rng_state, zeros_like
from lamina.core.custom_function import Function, NumpyFunction
from lamina.core.higher_order import backward_scope
from lamina.core.operands import tensor_on_same_device
from lamina.core.tape import propagate_gradients
from lamina.core.tensor_base import wrap_gradient
from lamina.core.tensors.gradients import make_seed_gradient, run_backward
from lamina.errors import GradientError, UnsupportedError
from lamina.graph import Array

__all__ = ["Function", "NumpyFunction", "Variable", "backward", "grad", "gradcheck", "set_grad_enabled"]

Tensors = Tensor | Sequence[Tensor]
_DIRECTION_COUNT = 3  # a single direction could be nearly orthogonal to an error


def Variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    """PyTorch's legacy constructor: a leaf that shares the value of `data`."""
    return data.detach().requires_grad_(requires_grad)


def _to_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, Tensor) else list(value)


def _list_gradients(outputs: list[Tensor], value: Any) -> list[Any]:
    return [None] * len(outputs) if value is None else _to_list(value)


def backward(
    tensors: Tensors,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """`Tensor.backward` for several tensors at once."""
    outputs = _to_list(tensors)
    run_backward(outputs, _list_gradients(outputs, grad_tensors), retain_graph, create_graph, inputs)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` for each of `inputs`, itself differentiable with `create_graph`. No `.grad` changes."""
    if not only_inputs:
        raise UnsupportedError("grad does not support only_inputs=False. To accumulate into .grad, call backward().")
    ys, xs = _to_list(outputs), _to_list(inputs)
    if not all(tensor.requires_grad for tensor in ys + xs):
        raise GradientError(
            "grad needs outputs and inputs that require gradients. Call .requires_grad_() on the inputs first."
        )
    targets, retain = [x._get_grad_target() for x in xs], create_graph if retain_graph is None else retain_graph
    with backward_scope(create_graph):
        pairs = zip(ys, _list_gradients(ys, grad_outputs), strict=True)
        seeds = [(y._get_grad_target(), make_seed_gradient(y, gradient)) for y, gradient in pairs]
        nodes = {id(target): node for target, node in propagate_gradients(seeds, retain=retain, targets=targets)}
        grads = [wrap_gradient(nodes[id(target)]) if id(target) in nodes else None for target in targets]
    if materialize_grads:
        return tuple([zeros_like(x) if gradient is None else gradient for x, gradient in zip(xs, grads, strict=True)])
    if not allow_unused and any(gradient is None for gradient in grads):
        raise GradientError(
            "The outputs do not depend on one of the inputs. Pass allow_unused=True to get None for it."
        )
    return tuple(grads)


@contextmanager
def _override_data(tensor: Tensor, values: Array) -> Iterator[None]:
    original, tensor.data = tensor.data, tensor_on_same_device(tensor, values)
    try:
        yield
    finally:
        tensor.data = original


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Compares the gradients of `func(*inputs)` with finite differences along random directions.

    Floating-point inputs are taken to float64 for the check, so convert a module with `.double()`.
    """
    args = [x.detach().requires_grad_() if isinstance(x, Tensor) and not x.is_leaf else x for x in _to_list(inputs)]
    floats = [x for x in args if isinstance(x, Tensor) and x.is_floating_point()]
    if not any(x.requires_grad for x in floats):
        raise GradientError("gradcheck needs at least one input with requires_grad=True.")
    state = get_rng_state()

    def compute_outputs() -> list[Tensor]:
        set_rng_state(state)  # so that dropout drops the same elements each time
        return [y for y in _to_list(func(*args)) if isinstance(y, Tensor) and y.is_floating_point()]

    with ExitStack() as stack:
        for x in floats:
            stack.enter_context(_override_data(x, x._read_array().astype(np.float64)))
        for index, analytic, numeric in _compute_derivatives(compute_outputs, args, eps):
            if not abs(analytic - numeric) <= atol + rtol * abs(numeric):
                if raise_exception:
                    raise GradientError(
                        f"The gradient for input {index} has the derivative {analytic:.6g} in a random direction, "
                        f"where finite differences give {numeric:.6g}. Check that input's term in backward."
                    )
                return False
    return True


def _compute_derivatives(
    outputs: Callable[[], list[Tensor]], args: list[Any], eps: float
) -> Iterator[tuple[int, float, float]]:
    """Yields an input's index, and the analytic and numeric directional derivatives of a random output projection."""
    grad_inputs = {index: x for index, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
    rng = np.random.default_rng(0)

    def evaluate_projection(x: Tensor, values: Array) -> float:
        with _override_data(x, values), no_grad():
            return sum([float(np.vdot(y.numpy(), weights)) for y, weights in zip(outputs(), projections, strict=True)])

    for _ in range(_DIRECTION_COUNT):
        with enable_grad():
            results = outputs()
        projections = [rng.standard_normal(y.shape) for y in results]
        tracked_indices = [index for index, y in enumerate(results) if y.requires_grad]
        ys, seeds = [results[i] for i in tracked_indices], [projections[i] for i in tracked_indices]
        grads = grad(ys, list(grad_inputs.values()), seeds, allow_unused=True)
        for (index, x), gradient in zip(grad_inputs.items(), grads, strict=True):
            center, direction = np.array(x), rng.standard_normal(x.shape)
            above, below = (evaluate_projection(x, center + step * direction) for step in (eps, -eps))
            analytic = 0.0 if gradient is None else float(np.vdot(gradient.numpy(), direction))
            yield index, analytic, (above - below) / (2 * eps)
