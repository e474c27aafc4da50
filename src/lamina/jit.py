"""TorchScript's annotations, which model sources use. lamina compiles every graph anyway, so they change nothing."""

from collections.abc import Callable
from typing import Any, Final, NoReturn

from lamina.errors import UnsupportedError

__all__ = ["Final", "annotate", "export", "ignore", "is_scripting", "is_tracing", "load", "save", "script", "trace",
           "unused"]  # fmt: skip


def is_scripting() -> bool:
    """False: the Python code always runs."""
    return False


def is_tracing() -> bool:
    """False: there is no TorchScript tracer."""
    return False


def script[Target](obj: Target) -> Target:
    """The function, class or module itself."""
    return obj


unused = export = _overload = _overload_method = script


def ignore(drop: Any = False) -> Callable[..., Any]:
    """A decorator, with or without arguments, that returns its function."""
    return drop if callable(drop) else script


def annotate[Value](the_type: Any, the_value: Value) -> Value:
    """The value itself."""
    return the_value


def trace(*args: Any, **kwargs: Any) -> NoReturn:
    """Raises: lamina has no TorchScript programs."""
    raise UnsupportedError(
        "lamina cannot trace, save or load TorchScript. Use lamina.freeze for inference, or lamina.onnx.export."
    )


save = load = trace
