"""The decorators that mark native code. They only register it, so importing a kernel does not import Numba.

| Decorator | Compiled by | Becomes |
|---|---|---|
| `kernel` | Numba | a step of a plan: `(task, scratch, ...)`, with the other arguments read from an argument block |
| `routine` | Numba | a function that kernels share |
| `inline` | Numba | part of its caller |
| `traced_routine` | tracing | a function that kernels share |
| `traced` | tracing | part of its caller |
"""

import functools
import typing
from collections.abc import Callable, Iterable
from typing import Any, Concatenate

from llvmlite import ir

from lamina.backends.cpu.compiler.ir_values import Floats, Int, Value, emit_call, to_llvm, use_builder

NATIVE_FUNCTIONS: dict[str, NativeFunction[...]] = {}
INLINE_FUNCTIONS: list[Callable[..., Any]] = []
TRACED_FUNCTIONS: list[Callable[..., Any]] = []


def flatten_tuples(values: Iterable[Any], leaf_type: type | None = None) -> list[Any]:
    """Lists the fields of nested argument records in ABI order. Tuples of `leaf_type` are not expanded."""
    fields = []
    for value in values:
        if isinstance(value, tuple) and type(value) is not leaf_type:
            fields += flatten_tuples(value, leaf_type)
        else:
            fields.append(value)
    return fields


class NativeFunction[**P]:
    """A function with a symbol of its own. Arguments are integers, pointers, or named tuples of those."""

    def __init__(self, kind: str, function: Callable[..., None], name: str | None = None) -> None:
        self.kind = kind
        self.function = function
        self.name = name or function.__name__
        self.symbol = f"lamina_{self.name}"
        NATIVE_FUNCTIONS[self.name] = self

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        return {name: kind for name, kind in typing.get_type_hints(self.function).items() if name != "return"}

    def __call__(self, *arguments: P.args, **_: P.kwargs) -> None:
        """Emits a call, while tracing."""
        emit_call(self.symbol, ir.VoidType(), *map(to_llvm, flatten_tuples(arguments)))


def kernel[**P](function: Callable[Concatenate[int, Floats, P], None]) -> NativeFunction[P]:
    """The result is typed by the parameters that lowering supplies, so that mypy checks `Builder.call_kernel`."""
    return NativeFunction("kernel", function)


def routine[**P](function: Callable[P, None]) -> NativeFunction[P]:
    return NativeFunction("routine", function)


def traced_routine[**P](function: Callable[P, None], name: str | None = None) -> NativeFunction[P]:
    return NativeFunction("traced", function, name)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    INLINE_FUNCTIONS.append(function)
    return function


def traced[Function: Callable[..., Any]](function: Function) -> Function:
    TRACED_FUNCTIONS.append(function)
    return function


def trace_function(module: Any, symbol: str, function: Callable[..., None]) -> None:
    """Adds `function` to an LLVM module by running it on symbolic arguments."""
    annotations = [kind for name, kind in typing.get_type_hints(function).items() if name != "return"]
    kinds: list[type[Value]] = [Int if kind is int else kind for kind in annotations]
    native = ir.Function(module, ir.FunctionType(ir.VoidType(), [kind.llvm_type for kind in kinds]), symbol)
    native.attributes.add("nounwind")
    emit = ir.IRBuilder(native.append_basic_block())
    with use_builder(emit):
        function(*[kind(argument) for kind, argument in zip(kinds, native.args, strict=True)])
    emit.ret_void()
