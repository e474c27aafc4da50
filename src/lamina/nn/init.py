"""In-place initializers. Random values are generated lazily, when they are first needed."""

import math
from statistics import NormalDist

import numpy as np

from lamina.core import Tensor, apply, empty, make_scalar, no_grad
from lamina.core import tensor as from_array
from lamina.errors import SettingsError, ShapeError
from lamina.ops.random import NORMAL

_UNIT_GAIN_NAMES = ("linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "sigmoid")
_GAINS = dict.fromkeys(_UNIT_GAIN_NAMES, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
_MIN_FLOAT32_MASS = 0.1  # float32 cannot resolve the quantiles of a range with much less probability


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights' standard deviation for `nonlinearity`. `param` is LeakyReLU's negative slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise SettingsError(f"No gain is known for {nonlinearity!r}. Choose from leaky_relu, {', '.join(_GAINS)}.")
    return _GAINS[nonlinearity]


def fans(tensor: Tensor) -> tuple[int, int]:
    """The fan-in and fan-out of a weight tensor."""
    if tensor.ndim < 2:
        raise ShapeError(
            f"This initialization needs weights of two or more dimensions but got shape {tuple(tensor.shape)}. "
            "For a bias, use zeros_ or uniform_."
        )
    out_channels, in_channels, *kernel_size = tensor.shape
    return in_channels * math.prod(kernel_size), out_channels * math.prod(kernel_size)


_calculate_fan_in_and_fan_out = fans  # Private in PyTorch, yet many scripts call it.


def uniform_[T: Tensor](tensor: T, a: float = 0.0, b: float = 1.0) -> T:
    """Fills with samples from the uniform distribution between `a` and `b`."""
    with no_grad():
        return tensor.uniform_(a, b)


def normal_[T: Tensor](tensor: T, mean: float = 0.0, std: float = 1.0) -> T:
    """Fills with samples from a normal distribution."""
    with no_grad():
        return tensor.normal_(mean, std)


def constant_[T: Tensor](tensor: T, val: float) -> T:
    """Fills with `val`."""
    with no_grad():
        return tensor.fill_(val)


def ones_[T: Tensor](tensor: T) -> T:
    """Fills with ones."""
    return constant_(tensor, 1)


def zeros_[T: Tensor](tensor: T) -> T:
    """Fills with zeros."""
    return constant_(tensor, 0)


def _compute_xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(fans(tensor)), 1))


def xavier_uniform_[T: Tensor](tensor: T, gain: float = 1.0) -> T:
    """Uniform, with the variance of Glorot and Bengio (2010): 2 / (fan in + fan out)."""
    bound = math.sqrt(3) * _compute_xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound)


def xavier_normal_[T: Tensor](tensor: T, gain: float = 1.0) -> T:
    """Normal, with the variance of Glorot and Bengio (2010)."""
    return normal_(tensor, 0.0, _compute_xavier_std(tensor, gain))


def _compute_kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise SettingsError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}.")
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(fans(tensor)[mode == "fan_out"], 1))


def kaiming_uniform_[T: Tensor](tensor: T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> T:
    """Uniform, with the variance of He et al. (2015): gain² / fan. `a` is LeakyReLU's slope."""
    bound = math.sqrt(3) * _compute_kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_[T: Tensor](tensor: T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> T:
    """Normal, with the variance of He et al. (2015)."""
    return normal_(tensor, 0.0, _compute_kaiming_std(tensor, a, mode, nonlinearity))


def _assign_array[T: Tensor](tensor: T, values: np.ndarray) -> T:
    with no_grad():
        return tensor.copy_(from_array(values.reshape(tensor.shape), dtype=tensor.dtype))


def trunc_normal_[T: Tensor](tensor: T, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> T:
    """Fills with samples from a normal distribution truncated to the range from `a` to `b`."""
    if not a < b:
        raise SettingsError(f"trunc_normal_ needs a below b but got a={a} and b={b}.")
    normal = NormalDist(mean, std)
    low, high = normal.cdf(a), normal.cdf(b)
    if tensor.dtype == np.float32 and high - low > _MIN_FLOAT32_MASS:
        probabilities = empty(tensor.shape, device=tensor.device).uniform_(low, high).clamp(2**-24, 1 - 2**-24)
        with no_grad():
            return tensor.copy_(apply(NORMAL, probabilities, make_scalar(mean), make_scalar(std)).clamp(a, b))
    quantiles = low + (high - low) * empty(tensor.shape).uniform_().numpy().astype(np.float64)
    quantiles = quantiles.clip(math.ulp(0), math.nextafter(1, 0))  # In the far tails, they round to 0 or 1.
    return _assign_array(tensor, np.vectorize(normal.inv_cdf, otypes=[float])(quantiles).clip(a, b))


def orthogonal_[T: Tensor](tensor: T, gain: float = 1.0) -> T:
    """A random matrix with orthonormal rows, or columns if there are fewer of those. Later dimensions are flattened."""
    columns, rows = fans(tensor)[0], tensor.shape[0]
    q, r = np.linalg.qr(empty(max(rows, columns), min(rows, columns)).normal_().numpy().astype(np.float64))
    q *= gain * np.sign(r.diagonal())  # Without the signs, the Q factor is not uniformly distributed.
    return _assign_array(tensor, q.T if rows < columns else q)


def eye_[T: Tensor](tensor: T) -> T:
    """Fills a matrix with the identity."""
    if tensor.ndim != 2:
        raise ShapeError(f"eye_ expects a matrix but got shape {tuple(tensor.shape)}. For filters, use dirac_.")
    return _assign_array(tensor, np.eye(tensor.shape[0], tensor.shape[1]))


def dirac_[T: Tensor](tensor: T, groups: int = 1) -> T:
    """Fills filters with the Dirac delta, so that a convolution preserves its input channels."""
    if tensor.ndim < 3 or tensor.shape[0] % groups:
        raise ShapeError(f"dirac_ expects filters in {groups} equal groups but got shape {tuple(tensor.shape)}.")
    out_channels, in_channels, *kernel_size = tensor.shape
    values = np.zeros((out_channels, in_channels, math.prod(kernel_size)))
    center = np.ravel_multi_index([size // 2 for size in kernel_size], kernel_size)
    values[:, :, center] = np.tile(np.eye(out_channels // groups, in_channels), (groups, 1))
    return _assign_array(tensor, values)
