"""ONNX export rules for elementwise ops. An op without an ONNX counterpart is written as its expression."""

from typing import Any, NamedTuple

import numpy as np

from lamina.graph import SCALAR, DType
from lamina.onnx.exporter.builder import RULES, Builder, RuleContext
from lamina.onnx.exporter.composites import export_composite
from lamina.ops import activations, arithmetic, formula
from lamina.ops.elementwise import BOOL, CAST, RELU, Elementwise
from lamina.ops.quantization import DEQUANTIZE, FAKE_QUANTIZE

_ARITHMETIC = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "absolute": "Abs",
    "floor": "Floor",
    "rint": "Round",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "power": "Pow",
    "sin": "Sin",
    "cos": "Cos",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "erf": "Erf",
}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}
# Runtimes fuse these by name. Each has its op type, the first opset with it, and its attributes.
_NATIVE_OPS: dict[Elementwise, tuple[str, int, dict[str, Any]]] = {
    RELU: ("Relu", 1, {}),
    activations.GELU: ("Gelu", 20, {}),
    activations.GELU_TANH: ("Gelu", 20, {"approximate": "tanh"}),
    activations.HARDSIGMOID: ("HardSigmoid", 1, {"alpha": 1 / 6}),
    activations.HARDSWISH: ("HardSwish", 14, {}),
    activations.HARDTANH: ("Clip", 11, {}),
    activations.MISH: ("Mish", 18, {}),
    arithmetic.CEIL: ("Ceil", 1, {}),
    arithmetic.NEG: ("Neg", 1, {}),
}
_OP_TYPES_WITH_ALPHA = {activations.LEAKY_RELU: "LeakyRelu", activations.ELU: "Elu"}


class _Value(NamedTuple):
    name: str
    dtype: DType


def _export_native(onnx: Builder, ctx: RuleContext, op: Elementwise) -> str | None:
    x, *others = ctx.node.inputs
    if ctx.node.dtype != np.float32 or x.dtype != np.float32:
        return None
    are_scalars = all(source.op is SCALAR for source in others)
    if op in _NATIVE_OPS and are_scalars:
        op_type, first_opset, attributes = _NATIVE_OPS[op]
        return onnx(op_type, *ctx.inputs, **attributes) if onnx.opset >= first_opset else None
    if op in _OP_TYPES_WITH_ALPHA and are_scalars:
        alpha = ctx.merge(lambda node: float(node.inputs[1].value))
        return onnx(_OP_TYPES_WITH_ALPHA[op], ctx.inputs[0], alpha=alpha)
    if op is activations.LEAKY_RELU and x.shape == ctx.node.shape:
        return onnx("PRelu", *ctx.inputs)
    return export_composite(onnx, ctx)


@RULES.register(Elementwise)
def _export_elementwise(onnx: Builder, ctx: RuleContext) -> str:
    op, sources = ctx.node.op, ctx.node.inputs
    assert isinstance(op, Elementwise)
    if native := _export_native(onnx, ctx, op):
        return native
    # Most ONNX functions accept only floats. float64 represents integers exactly up to 2**53.
    dtype = np.result_type(np.float32, *[source.dtype for source in sources])

    def cast_to(value: _Value, target: DType = dtype) -> str:
        return value.name if value.dtype == target else onnx.add_cast(value.name, target)

    def make_constant(value: float) -> _Value:
        return _Value(onnx.add_constant(value, dtype), dtype)

    def emit_call(function: str, arguments: list[_Value]) -> _Value:
        if function == "where":
            return _Value(onnx("Where", cast_to(arguments[0], BOOL), *map(cast_to, arguments[1:])), dtype)
        if function == "expm1":
            return emit_call("sub", [emit_call("exp", arguments), make_constant(1)])
        if function == "log1p":
            return emit_call("log", [emit_call("add", [*arguments, make_constant(1)])])
        if function == "fmod":
            return _Value(onnx("Mod", *map(cast_to, arguments), fmod=1), dtype)
        if function in _COMPARISONS:
            return _Value(onnx(_COMPARISONS[function], *map(cast_to, arguments)), BOOL)
        return _Value(onnx(_ARITHMETIC[function], *map(cast_to, arguments)), dtype)

    operands = [_Value(name, source.dtype) for name, source in zip(ctx.inputs, sources, strict=True)]
    return cast_to(formula.evaluate(op.expr, operands, emit_call, make_constant), ctx.node.dtype)


@RULES.register(CAST)
def _export_cast(onnx: Builder, ctx: RuleContext) -> str:
    return onnx.add_cast(ctx.inputs[0], ctx.node.dtype)


@RULES.register(FAKE_QUANTIZE)
def _export_fake_quantize(onnx: Builder, ctx: RuleContext) -> str:
    params = onnx.add_constant(ctx.attrs.scale, ctx.node.dtype), onnx.add_constant(ctx.attrs.zero_point, np.uint8)
    return onnx("DequantizeLinear", onnx("QuantizeLinear", *ctx.inputs, *params), *params)


@RULES.register(DEQUANTIZE)
def _export_dequantize(onnx: Builder, ctx: RuleContext) -> str:
    zero_points = onnx.add_constant(np.zeros(ctx.node.inputs[1].shape), np.int8)
    return onnx("DequantizeLinear", *ctx.inputs, zero_points, axis=ctx.attrs.axis)
