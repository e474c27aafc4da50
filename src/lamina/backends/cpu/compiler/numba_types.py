"""Numba extensions for the vector and pointer types, and for calls of traced functions and routines."""

import operator
import typing
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typing import signature, templates
from numba.extending import lower_builtin, models, register_jitable, register_model, typeof_impl

from lamina.backends.cpu.compiler import registry
from lamina.backends.cpu.compiler.ir_values import (
    Bytes,
    Doubles,
    Floats,
    Int,
    Ints,
    Mask,
    Pointer,
    Value,
    Vector,
    use_builder,
)

OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}


class _Register(types.Type):  # type: ignore[misc]
    def __init__(self, kind: type[Value]) -> None:
        super().__init__(kind.__name__)
        self.kind = kind


register_model(_Register)(lambda manager, numba: models.PrimitiveModel(manager, numba, numba.kind.llvm_type))

_TYPES: dict[Any, Any] = {
    Vector: _Register(Vector),
    Mask: _Register(Mask),
    Floats: types.CPointer(types.float32),
    Doubles: types.CPointer(types.float64),
    Bytes: types.CPointer(types.uint8),
    Ints: types.CPointer(types.int64),
    int: types.int64,
    float: types.float32,
    type(None): types.void,
    tuple[int, int]: types.UniTuple(types.int64, 2),
    tuple[float, int]: types.Tuple((types.float32, types.int64)),
}
_KINDS = {numba: kind for kind, numba in _TYPES.items()}


def to_numba_type(annotation: Any) -> Any:
    if annotation in _TYPES:
        return _TYPES[annotation]
    fields = [to_numba_type(field) for field in typing.get_type_hints(annotation).values()]
    return types.BaseTuple.from_types(fields, annotation)


def _to_traced_value(context: Any, builder: Any, numba: Any, llvm: Any) -> Any:
    if isinstance(numba, types.BaseTuple):
        fields = zip(numba, cgutils.unpack_tuple(builder, llvm), strict=True)
        return tuple(_to_traced_value(context, builder, *field) for field in fields)
    if isinstance(numba, types.Integer | types.Boolean):
        return Int(context.cast(builder, llvm, numba, types.int64))
    if isinstance(numba, types.Float):
        return Value(context.cast(builder, llvm, numba, types.float32))
    return _KINDS[numba](llvm)


def _define_function(key: Any, trace: Callable[..., Any], result: Callable[..., Any], *accepted: Any) -> Any:
    """Makes Numba emit `trace` for `key`. `result` maps argument types to the return type, or None to reject them."""

    def infer_signature(_: Any, arguments: Any, keywords: Any) -> Any:
        return_type = result(*arguments)
        return None if return_type is None else signature(return_type, *map(types.unliteral, arguments))

    @lower_builtin(key, *accepted)  # type: ignore[untyped-decorator]
    def lower_call(context: Any, builder: Any, call_signature: Any, arguments: Any) -> Any:
        with use_builder(builder):
            pairs = zip(call_signature.args, arguments, strict=True)
            value = trace(*[_to_traced_value(context, builder, *pair) for pair in pairs])
        if isinstance(value, tuple):
            return context.make_tuple(builder, call_signature.return_type, [field.llvm for field in value])
        return context.get_dummy_value() if value is None else value.llvm

    template = type("Template", (templates.AbstractTemplate,), {"key": key, "generic": infer_signature})
    templates.infer_global(key, types.Function(template))
    return template


def _define_operator(function: Any, trace: Any, left: Any, right: Any, result: Any = None) -> None:
    def resolve_type(*arguments: Any) -> Any:
        return (result or arguments[0]) if isinstance(arguments[0], left) and isinstance(arguments[1], right) else None

    templates.infer(_define_function(function, trace, resolve_type, left, right))


def install_extensions() -> None:
    """Call it once, after the kernels have been imported."""
    any_arguments = types.VarArg(types.Any)
    for function in registry.TRACED_FUNCTIONS:
        result = to_numba_type(typing.get_type_hints(function)["return"])
        _define_function(function, function, lambda *_, result=result: result, any_arguments)
    functions = registry.NATIVE_FUNCTIONS.values()
    callers = {native: _define_function(native, native, lambda *_: types.void, any_arguments) for native in functions}
    typeof_impl.register(registry.NativeFunction)(lambda function, _: types.Function(callers[function]))
    for function in registry.INLINE_FUNCTIONS:
        register_jitable(forceinline=True, **OPTIONS)(function)
    for name in ("add", "sub", "mul"):
        for prefix in ("", "i"):
            _define_operator(getattr(operator, prefix + name), getattr(operator, name), _Register, _Register)
    for function in (operator.add, operator.iadd):
        _define_operator(function, Pointer.__add__, types.CPointer, types.Integer)
