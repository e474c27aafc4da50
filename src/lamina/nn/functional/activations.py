"""Activation functions and dropout."""

from lamina.core import Tensor, apply, make_scalar, sample_uniform
from lamina.core.operands import reshape_tensor, to_floating
from lamina.errors import SettingsError, ShapeError
from lamina.nn.functional.arguments import assign_if_inplace
from lamina.ops import activations as ops
from lamina.ops.elementwise import RELU, Elementwise
from lamina.ops.random import DROPOUT

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805  # Klambauer et al. (2017)


def _apply_activation(op: Elementwise, input: Tensor, *scalars: float, inplace: bool = False) -> Tensor:
    x = to_floating(input)
    return assign_if_inplace(apply(op, x, *[make_scalar(float(value), x.dtype) for value in scalars]), input, inplace)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return assign_if_inplace(apply(RELU, input), input, inplace)


def relu_(input: Tensor) -> Tensor:
    """`relu` in place."""
    return relu(input, inplace=True)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x above zero, `negative_slope * x` below."""
    return _apply_activation(ops.LEAKY_RELU, input, negative_slope, inplace=inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with one learned slope, or one per channel."""
    if weight.numel() != 1 and weight.shape != input.shape[1:2]:
        raise ShapeError(f"prelu expects {weight.numel()} channels but got shape {input._meta.shape}.")
    shape = () if weight.numel() == 1 else (len(weight), *[1] * (input.ndim - 2))
    x = to_floating(input)
    return apply(ops.LEAKY_RELU, x, reshape_tensor(weight.type_as(x), shape))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero, `alpha * (exp(x) - 1)` below."""
    return _apply_activation(ops.ELU, input, alpha, inplace=inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero, `alpha * (exp(x / alpha) - 1)` below."""
    if not alpha:
        raise SettingsError("celu needs a nonzero alpha.")
    x = to_floating(input)
    return assign_if_inplace(x.where(x > 0, (x.clamp(max=0) / alpha).expm1() * alpha), input, inplace)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    if input.size(dim) % 2:
        raise ShapeError(f"glu needs an even size along dim {dim} but got shape {input._meta.shape}.")
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled to keep a mean of 0 and a variance of 1."""
    return assign_if_inplace(elu(input, _SELU_ALPHA) * _SELU_SCALE, input, inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x, clamped between `min_val` and `max_val`."""
    if min_val > max_val:
        raise SettingsError(f"hardtanh needs min_val <= max_val but got {min_val} and {max_val}.")
    return _apply_activation(ops.HARDTANH, input, min_val, max_val, inplace=inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x, clamped between 0 and 6."""
    return hardtanh(input, 0, 6, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """A linear ramp from 0 at -3 to 1 at 3."""
    return _apply_activation(ops.HARDSIGMOID, input, inplace=inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * hardsigmoid(x)."""
    return _apply_activation(ops.HARDSWISH, input, inplace=inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x times the standard normal distribution function at x."""
    if approximate not in ("none", "tanh"):
        raise SettingsError(f"approximate must be 'none' or 'tanh', not {approximate!r}.")
    return _apply_activation(ops.GELU if approximate == "none" else ops.GELU_TANH, input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)."""
    return _apply_activation(ops.SILU, input, inplace=inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))."""
    return _apply_activation(ops.MISH, input, inplace=inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, or x where beta * x is above the threshold."""
    return _apply_activation(ops.SOFTPLUS, input, beta, threshold)


def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x)), without underflow."""
    return _apply_activation(ops.LOG_SIGMOID, input)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return input.sigmoid()


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return input.tanh()


def _resolve_softmax_dim(input: Tensor, dim: int | None) -> int:
    """If `dim` is None, PyTorch infers it from the rank."""
    return int(input.ndim not in (0, 1, 3)) if dim is None else dim


def softmax(input: Tensor, dim: int | None = None, *, dtype: object = None) -> Tensor:
    """Probabilities along `dim`, in proportion to exp(x)."""
    return input.softmax(_resolve_softmax_dim(input, dim), dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: object = None) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return input.log_softmax(_resolve_softmax_dim(input, dim), dtype)


def _apply_dropout(input: Tensor, p: float, training: bool, inplace: bool, broadcast_dims: int) -> Tensor:
    """The mask is broadcast over the last `broadcast_dims` axes."""
    if not 0 <= p <= 1:
        raise SettingsError(f"The dropout probability must be from 0 to 1, not {p}.")
    if not training or not p:
        return input
    shape, dtype = input._meta.shape, input._require_floating("dropout").dtype
    uniform = sample_uniform(shape[: len(shape) - broadcast_dims] + (1,) * broadcast_dims, dtype)
    scale = 1 / (1 - p) if p < 1 else 0.0
    output = apply(DROPOUT, input, uniform, make_scalar(float(p), dtype), make_scalar(scale, dtype))
    return assign_if_inplace(output, input, inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zeroes each element with probability `p` and scales the rest to keep the mean."""
    return _apply_dropout(input, p, training, inplace, 0)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of entire channels of a 1-D input."""
    if input.ndim not in (2, 3):
        raise ShapeError(f"dropout1d expects shape (batch, channels, length) but got {input._meta.shape}.")
    return _apply_dropout(input, p, training, inplace, 1)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of entire channels, in a tensor of shape (batch, channels, ...)."""
    if input.ndim < 2:
        raise ShapeError(f"dropout2d expects shape (batch, channels, height, width) but got {input._meta.shape}.")
    return _apply_dropout(input, p, training, inplace, input.ndim - 2)
