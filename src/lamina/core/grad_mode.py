"""Context managers and decorators that set this thread's gradient mode and autocast mode."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, cast

from lamina.backends import xla
from lamina.core.devices import resolve_accelerator
from lamina.errors import UnsupportedError
from lamina.graph import context


class _ModeScope:
    _context_field = "grad_enabled"

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if args and callable(args[0]):  # used as a decorator without parentheses
            return cast(Any, cls)()(args[0])
        return super().__new__(cls)

    def __init__(self, value: bool) -> None:
        self._value = value
        self._previous_values: tuple[bool, ...] = ()

    def __enter__(self) -> None:
        self._previous_values += (getattr(context, self._context_field),)
        setattr(context, self._context_field, self._value)

    def __exit__(self, *_: object) -> None:
        setattr(context, self._context_field, self._previous_values[-1])
        self._previous_values = self._previous_values[:-1]

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        def call_in_mode(*args: Any, **kwargs: Any) -> Any:
            with copy.copy(self):  # the function may be running on several threads
                return function(*args, **kwargs)

        def generate_in_mode(*args: Any, **kwargs: Any) -> Iterator[Any]:
            items, sentinel = function(*args, **kwargs), object()
            while (item := self(next)(items, sentinel)) is not sentinel:
                yield item

        wrapper = generate_in_mode if inspect.isgeneratorfunction(function) else call_in_mode
        return cast(Function, functools.wraps(function)(wrapper))


class no_grad(_ModeScope):
    """Records no gradients inside."""

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_ModeScope):
    """Records gradients inside, even within `no_grad`."""

    def __init__(self) -> None:
        super().__init__(True)


class inference_mode(_ModeScope):
    """The same as `no_grad`."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)


class set_grad_enabled(_ModeScope):
    """Turns gradient recording on or off: permanently if only called, else inside the context or function."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        self._is_applied = True
        super().__enter__()

    def _undo_immediate_set(self) -> None:
        if self._is_applied:
            self._is_applied = False
            self.__exit__()

    def __enter__(self) -> None:
        self._undo_immediate_set()
        super().__enter__()

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        self._undo_immediate_set()
        return super().__call__(function)


class autocast(_ModeScope):
    """Permits bfloat16 operands in convolutions and matrix products, at the back end's option. Tensors stay float32."""

    _context_field = "autocast"

    def __init__(self, device_type: str = "cpu", dtype: Any = None, enabled: bool = True) -> None:
        enabled = enabled and (device_type != "cuda" or xla.count_devices("cuda") > 0)  # as in PyTorch
        if enabled:
            resolve_accelerator(device_type)  # raises if the device is absent
            if dtype is not None and str(dtype) != "bfloat16":
                raise UnsupportedError(f"autocast supports only dtype=lamina.bfloat16, not {dtype}.")
        super().__init__(enabled)


def is_grad_enabled() -> bool:
    """Whether this thread records gradients."""
    return context.grad_enabled


def is_autocast_enabled() -> bool:
    """Whether this thread is inside `autocast`."""
    return context.autocast
