"""Forward and backward hooks of modules."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from typing import Any, NoReturn

from lamina.core import Tensor, is_grad_enabled, no_grad, wrap_node
from lamina.errors import GradientError, UnsupportedError
from lamina.graph import Differentiable, GradContext, Node

Hook = Callable[..., Any]
_hook_ids = count()


class KwargsHook(partial[Any]):
    """A forward hook or pre-hook that also receives the call's keyword arguments."""


class LegacyBackwardHook(partial[Any]):
    """A hook from `register_backward_hook`, which PyTorch attaches to the last operation of `forward`."""


class RemovableHandle:
    """Removes a hook from its module, on `remove()` or at the end of a `with` block."""

    def __init__(self, hooks: dict[int, Hook], hook: Hook, prepend: bool = False) -> None:
        self._hooks = hooks
        self.id = next(key for key in _hook_ids if key not in hooks)  # An unpickled module keeps its old ids.
        hooks[self.id] = hook
        if prepend:
            for key in list(hooks)[:-1]:
                hooks[key] = hooks.pop(key)

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def get_call_hooks(module: Any) -> list[Hook]:
    """The hooks that run when `module` is called."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values()]


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs `module.forward` between its hooks. A hook may add or remove hooks while it runs."""
    for hook in tuple(module._forward_pre_hooks.values()):
        if isinstance(hook, KwargsHook):
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (replacement := hook(module, args)) is not None:
            args = replacement if isinstance(replacement, tuple) else (replacement,)
    backward_hooks = tuple(module._backward_hooks.values()) if is_grad_enabled() else ()
    full_hooks = [hook for hook in backward_hooks if not isinstance(hook, LegacyBackwardHook)]
    legacy_hooks = [hook for hook in backward_hooks if isinstance(hook, LegacyBackwardHook)]
    wrapper = _FullBackwardHooks(module, full_hooks) if full_hooks else None
    if wrapper:
        args = wrapper.wrap_inputs(args)
    output = module.forward(*args, **kwargs)
    for hook in tuple(module._forward_hooks.values()):
        hook_args = (args, kwargs, output) if isinstance(hook, KwargsHook) else (args, output)
        if (replacement := hook(module, *hook_args)) is not None:
            output = replacement
    if backward_hooks and not isinstance(output, Tensor):
        raise UnsupportedError(
            "A backward hook needs a module that returns one tensor. Call register_hook on the tensors instead."
        )
    if legacy_hooks and (entry := output.grad_fn) is not None:
        # No tensor is copied, so later in-place ops act as they do without hooks.
        entry.op = _HookedOp(entry.op, module, legacy_hooks)
    return wrapper.wrap_output(output) if wrapper else output


class _FullBackwardHooks:
    """Calls full backward hooks with the input and output gradients of one call of a module."""

    def __init__(self, module: Any, hooks: Sequence[Hook]) -> None:
        self._module, self._hooks = module, hooks
        self._input_count = 0
        self._input_index: int | None = None
        self._output_gradient: Tensor | None = None

    def wrap_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._input_count = len(args)
        indices = [i for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad]
        if not indices:
            return args
        if len(indices) > 1:
            raise UnsupportedError(
                "A backward hook needs a module with at most one input that requires a gradient. "
                "Call register_hook on the tensors instead."
            )
        index = self._input_index = indices[0]
        hooked_input = args[index].clone()  # Receives only the gradient that flows through this module.
        hooked_input.register_hook(self._run_hooks)
        return (*args[:index], hooked_input, *args[index + 1 :])

    def wrap_output(self, output: Tensor) -> Tensor:
        if output.requires_grad:
            output = output.clone()
            output.register_hook(self._record_output_gradient)
        return output

    def _record_output_gradient(self, gradient: Tensor) -> None:
        self._output_gradient = gradient
        if self._input_index is None:
            self._run_hooks(None)

    def _run_hooks(self, gradient: Tensor | None) -> Tensor | None:
        gradients = tuple(gradient if i == self._input_index else None for i in range(self._input_count))
        for hook in self._hooks:
            gradients = hook(self._module, gradients, (self._output_gradient,)) or gradients
        return None if self._input_index is None else gradients[self._input_index]


_UNARY_OPS = (
    *("relu", "leaky_relu", "hardtanh", "elu", "gelu", "silu", "hardswish", "sigmoid", "tanh"),
    *("max_pool", "avg_pool"),
)
# For ops that are also one autograd node in PyTorch: the index of each of that node's inputs among the op's inputs.
_INPUT_INDICES = dict.fromkeys(_UNARY_OPS, (0,)) | {"conv": (0, 1, 2), "batch_norm": (0, 3, 4)}


class _HookedOp(Differentiable):
    def __init__(self, op: Differentiable, module: Any, hooks: Sequence[Hook]) -> None:
        self.name, self._op, self._module, self._hooks = op.name, op, module, hooks

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return self._op.get_saved_nodes(ctx)

    def compute_differentiable_vjp(self, ctx: GradContext, grad: Node) -> NoReturn:
        raise UnsupportedError(
            f"register_backward_hook on {type(self._module).__name__} does not support create_graph=True. "
            "Use register_full_backward_hook."
        )

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        gradients = dict(enumerate(self._op.compute_vjp(ctx, grad)))
        indices = _INPUT_INDICES.get(self.name, ())
        grad_input: Any = _UnavailableGradients(type(self._module).__name__)
        if indices:
            nodes = [gradients[i] if i in gradients and ctx.needs_input_grad[i] else None for i in indices]
            grad_input = tuple(None if node is None else wrap_node(node) for node in nodes)
        for hook in self._hooks:
            with no_grad():
                result = hook(self._module, grad_input, (wrap_node(grad),))
            if result is not None and result is not grad_input:
                if len(result) != len(grad_input):
                    raise GradientError(f"A backward hook returned {len(result)} gradients for {len(indices)} inputs.")
                grad_input = result
        for position, index in enumerate(indices):
            if index in gradients:
                gradients[index] = None if grad_input[position] is None else grad_input[position]._node
        return list(gradients.values())


class _UnavailableGradients:
    """A `grad_input` that raises only when used, since most hooks read only `grad_output`."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def _raise_error(self, *args: object) -> NoReturn:
        raise UnsupportedError(
            f"register_backward_hook on {self._module_name} has no grad_input: in PyTorch it belongs to an internal "
            "operation that lamina does not have. Use register_full_backward_hook for the module's input gradients."
        )

    __getitem__ = __iter__ = __len__ = _raise_error
