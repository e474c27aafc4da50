"""Import rules for arithmetic, comparisons, activations, casts and quantization."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from lamina.core import Tensor, apply, where
from lamina.core.arguments import normalize_axis
from lamina.core.operands import convert_dtype, expand_tensor, reshape_tensor
from lamina.errors import UnsupportedError
from lamina.graph import Array
from lamina.nn import functional as F
from lamina.onnx.importer.graph import OnnxNode
from lamina.onnx.importer.reader import to_dtype
from lamina.onnx.importer.rules import register_rule, to_tensor
from lamina.ops.activations import LEAKY_RELU
from lamina.ops.movement import Axis
from lamina.ops.quantization import DEQUANTIZE, FAKE_QUANTIZE

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Abs": Tensor.abs,
    "Add": operator.add,
    "And": Tensor.logical_and,
    "Ceil": Tensor.ceil,
    "Cos": Tensor.cos,
    "Equal": operator.eq,
    "Erf": Tensor.erf,
    "Exp": Tensor.exp,
    "Floor": Tensor.floor,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "IsNaN": Tensor.isnan,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Log": Tensor.log,
    "Max": lambda *inputs: reduce(Tensor.maximum, inputs),
    "Mean": lambda *inputs: reduce(operator.add, inputs) / len(inputs),
    "Min": lambda *inputs: reduce(Tensor.minimum, inputs),
    "Mish": F.mish,
    "Mul": operator.mul,
    "Neg": Tensor.neg,
    "Not": Tensor.logical_not,
    "Or": Tensor.logical_or,
    "Reciprocal": Tensor.reciprocal,
    "Relu": F.relu,
    "Round": Tensor.round,
    "SiLU": F.silu,
    "Sigmoid": Tensor.sigmoid,
    "Sign": Tensor.sign,
    "Sin": Tensor.sin,
    "Softplus": F.softplus,
    "Softsign": lambda x: x / (x.abs() + 1),
    "Sqrt": Tensor.sqrt,
    "Sub": operator.sub,
    "Sum": lambda *inputs: reduce(operator.add, inputs),
    "Tanh": Tensor.tanh,
    "Where": where,
    "Xor": Tensor.logical_xor,
}
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


@register_rule(*_FUNCTIONS)
def _import_function(node: OnnxNode, *inputs: Tensor) -> Tensor:
    return _FUNCTIONS[node.op_type](*inputs)


@register_rule("Div")
def _import_div(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    return (a.double() / b.double()).type_as(a)  # Integer division reads its operands. This is exact below 2**53.


@register_rule("Mod")
def _import_mod(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    dividend, divisor = (a, b) if a.is_floating_point() else (a.double(), b.double())
    return (dividend.fmod(divisor) if node.get("fmod") else dividend.remainder(divisor)).type_as(a)


@register_rule("Pow", arrays=(1,))
def _import_pow(node: OnnxNode, x: Tensor, exponent: Tensor | Array) -> Tensor:
    is_number = isinstance(exponent, np.ndarray) and not exponent.ndim
    return convert_dtype(x.pow(exponent.item() if is_number else to_tensor(exponent)), x._meta.dtype)


@register_rule("Clip", arrays=(1, 2))
def _import_clip(node: OnnxNode, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    low, high = (bound.item() if isinstance(bound, np.ndarray) else bound for bound in (low, high))
    if isinstance(low, float) and isinstance(high, float) and low <= high:
        return F.hardtanh(x, low, high)
    x = x if low is None else x.clamp(min=low)
    return x if high is None else x.clamp(max=high)


@register_rule("LeakyRelu")
def _import_leaky_relu(node: OnnxNode, x: Tensor) -> Tensor:
    return F.leaky_relu(x, node.get("alpha", 0.01))


@register_rule("PRelu")
def _import_prelu(node: OnnxNode, x: Tensor, slope: Tensor) -> Tensor:
    return apply(LEAKY_RELU, x, slope)


@register_rule("Elu")
def _import_elu(node: OnnxNode, x: Tensor) -> Tensor:
    return F.elu(x, node.get("alpha", 1.0))


@register_rule("Celu")
def _import_celu(node: OnnxNode, x: Tensor) -> Tensor:
    return F.celu(x, node.get("alpha", 1.0))


@register_rule("Selu")
def _import_selu(node: OnnxNode, x: Tensor) -> Tensor:
    return F.elu(x, node.get("alpha", _SELU_ALPHA)) * float(node.get("gamma", _SELU_GAMMA))


@register_rule("Gelu")
def _import_gelu(node: OnnxNode, x: Tensor) -> Tensor:
    return F.gelu(x, node.get("approximate", "none"))


@register_rule("Swish")
def _import_swish(node: OnnxNode, x: Tensor) -> Tensor:
    alpha = float(node.get("alpha", 1.0))
    return F.silu(x) if alpha == 1 else x * (x * alpha).sigmoid()


def is_pytorch_hardsigmoid(node: OnnxNode) -> bool:
    """ONNX's default slope is 0.2, and PyTorch's is 1/6."""
    return math.isclose(node.get("alpha", 0.2), 1 / 6, rel_tol=1e-6) and bool(node.get("beta", 0.5) == 0.5)


@register_rule("HardSigmoid")
def _import_hardsigmoid(node: OnnxNode, x: Tensor) -> Tensor:
    if is_pytorch_hardsigmoid(node):
        return F.hardsigmoid(x)
    return F.hardtanh(x * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1)


@register_rule("Dropout", static=(1, 2))
def _import_dropout(node: OnnxNode, x: Tensor, ratio: Array | None = None, training: Array | None = None) -> Any:
    if training and (ratio is None or ratio):
        raise UnsupportedError("training mode is not supported. Export the model after model.eval()")
    return (x, expand_tensor(to_tensor(np.ones((), bool)), x._meta.shape)) if any(node.outputs[1:]) else x


@register_rule("Cast")
def _import_cast(node: OnnxNode, x: Tensor) -> Tensor:
    return convert_dtype(x, to_dtype(node.attributes["to"]))


@register_rule("CastLike")
def _import_cast_like(node: OnnxNode, x: Tensor, other: Tensor) -> Tensor:
    return convert_dtype(x, other._meta.dtype)


def _broadcast_along_axis(node: OnnxNode, x: Tensor, values: Tensor) -> Tensor:
    """Shapes a scale or a zero point, which is per tensor or per axis."""
    if node.get("block_size"):
        raise UnsupportedError("blocked quantization is not supported")
    if values.numel() == 1:
        return reshape_tensor(values, ())
    return reshape_tensor(values, (len(values), *[1] * (x.ndim - 1 - normalize_axis(node.get("axis", 1), x.ndim))))


@register_rule("QuantizeLinear")
def _import_quantize(node: OnnxNode, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    levels = (x / _broadcast_along_axis(node, x, scale)).round()
    dtype = to_dtype(node.get("output_dtype")) if node.get("output_dtype") else np.dtype(np.uint8)
    if zero_point is not None:
        levels, dtype = levels + _broadcast_along_axis(node, x, zero_point).float(), zero_point._meta.dtype
    return convert_dtype(levels.clamp(np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def is_symmetric_int8(levels: Tensor | Array, zero_point: Tensor | Array | None) -> bool:
    """Whether a DequantizeLinear of these inputs maps to `DEQUANTIZE`, which a back end can fuse."""
    is_zero = zero_point is None or (isinstance(zero_point, np.ndarray) and not zero_point.any())
    return is_zero and levels.ndim > 1 and levels.dtype == np.int8


@register_rule("DequantizeLinear", arrays=(2,))
def _import_dequantize(node: OnnxNode, x: Tensor, scale: Tensor, zero_point: Tensor | Array | None = None) -> Tensor:
    if is_symmetric_int8(x, zero_point) and not node.get("block_size"):
        axis = 0 if scale.numel() == 1 else normalize_axis(node.get("axis", 1), x.ndim)
        return apply(DEQUANTIZE, x, expand_tensor(scale, (x.size(axis),)), attrs=Axis(axis))
    offset = 0 if zero_point is None else _broadcast_along_axis(node, x, to_tensor(zero_point).float())
    return (x.float() - offset) * _broadcast_along_axis(node, x, scale)


@register_rule("FakeQuantize")
def _import_fake_quantize(node: OnnxNode, x: Tensor) -> Tensor:
    return apply(FAKE_QUANTIZE, x, attrs=node.attributes["params"])
