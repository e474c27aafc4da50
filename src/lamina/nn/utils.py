"""Gradient clipping, parameter flattening, BatchNorm folding and spectral normalization."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lamina.core import Tensor, cat, no_grad, randn, stack, tensor
from lamina.errors import GradientError, SettingsError, ShapeError
from lamina.nn.functional import normalize
from lamina.nn.layers.convolution import Convolution
from lamina.nn.layers.linear import Linear
from lamina.nn.layers.normalization import BatchNorm
from lamina.nn.module import Module
from lamina.nn.parameter import Parameter


def _get_gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [p.grad for p in ([parameters] if isinstance(parameters, Tensor) else parameters) if p.grad is not None]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scales the gradients so that their total norm is at most `max_norm`. Returns the norm before clipping.

    No value is read, so the training step stays one plan, unless `error_if_nonfinite` is set.
    """
    gradients, order = _get_gradients(parameters), float(norm_type)
    if order <= 0:
        raise SettingsError(f"norm_type must be above zero, not {norm_type}.")
    if not gradients:
        return tensor(0.0)
    with no_grad():
        if order == math.inf:
            norm = stack([gradient.abs().amax() for gradient in gradients]).amax()
        elif order == 2:
            norm = stack([(gradient * gradient).sum() for gradient in gradients]).sum().sqrt()
        else:
            norm = stack([(gradient.abs() ** order).sum() for gradient in gradients]).sum() ** (1 / order)
        if error_if_nonfinite and not math.isfinite(norm.item()):
            raise GradientError(f"The gradients' norm is {norm.item()}. Lower the learning rate, or check the inputs.")
        factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(factor)
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamps every gradient element to the range from `-clip_value` to `clip_value`."""
    with no_grad():
        for gradient in _get_gradients(parameters):
            gradient.clamp_(-float(clip_value), float(clip_value))


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The parameters, flattened and concatenated."""
    return cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """The inverse of `parameters_to_vector`: copies the values of `vec` into the parameters."""
    targets = list(parameters)
    sizes = [parameter.numel() for parameter in targets]
    if vec.shape != (sum(sizes),):
        raise ShapeError(f"vector_to_parameters expects a vector of {sum(sizes)} values but got shape {vec.shape}.")
    with no_grad():
        for parameter, chunk in zip(targets, vec.split(sizes), strict=True):
            parameter.copy_(chunk.reshape(parameter.shape))


def fold_batch_norm[Layer: Convolution | Linear](layer: Layer, norm: BatchNorm) -> Layer:
    """A new convolution or linear layer that computes `norm(layer(x))` as it is in evaluation mode.

    With fixed statistics, BatchNorm only scales and shifts each channel, which the layer's weights and bias can do.
    """
    if not isinstance(layer, Convolution | Linear) or not isinstance(norm, BatchNorm):
        raise TypeError(
            "fold_batch_norm takes a convolution or linear layer and the BatchNorm after it, "
            f"not {type(layer).__name__} and {type(norm).__name__}."
        )
    if norm.running_mean is None or norm.running_var is None:
        raise SettingsError("A BatchNorm without running statistics depends on its batch, so it cannot be folded.")
    channels = layer.out_features if isinstance(layer, Linear) else layer.out_channels
    if channels != norm.num_features:
        raise ShapeError(f"The layer outputs {channels} channels but the BatchNorm expects {norm.num_features}.")

    with no_grad():
        scale = (1.0 if norm.weight is None else norm.weight) / (norm.running_var + norm.eps).sqrt()
        bias = ((0.0 if layer.bias is None else layer.bias) - norm.running_mean) * scale
        if norm.bias is not None:
            bias = bias + norm.bias
        if isinstance(layer, Convolution) and layer.transposed:  # Stored as (inputs, outputs in a group, ...).
            groups = layer.groups
            grouped = layer.weight.reshape(groups, layer.in_channels // groups, channels // groups, -1)
            weight = grouped * scale.reshape(groups, 1, -1, 1)
        else:
            weight = layer.weight.reshape(channels, -1) * scale.reshape(-1, 1)
        folded = copy.deepcopy(layer)
        folded.weight = Parameter(weight.reshape(layer.weight.shape).clone(), layer.weight.requires_grad)
        folded.bias = Parameter(bias, layer.weight.requires_grad)
    return folded


fuse_conv_bn_eval = fuse_linear_bn_eval = fold_batch_norm  # PyTorch's names for it.


@dataclass
class _SpectralNormHook:
    """A pre-hook that sets the weight. In training, power iteration updates its singular vectors u and v."""

    name: str
    iteration_count: int
    eps: float
    dim: int

    def to_matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).flatten(1)

    def to_unit_vector(self, vector: Tensor) -> Tensor:
        return normalize(vector, dim=0, eps=self.eps)

    def __call__(self, module: Module, args: Any) -> None:
        weight, u, v = (getattr(module, f"{self.name}_{suffix}") for suffix in ("orig", "u", "v"))
        matrix = self.to_matrix(weight)
        with no_grad():
            for _ in range(self.iteration_count if module.training else 0):
                v.copy_(self.to_unit_vector(u @ matrix))
                u.copy_(self.to_unit_vector(matrix @ v))
        setattr(module, self.name, weight / u.dot(matrix @ v))


def spectral_norm[Layer: Module](
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Divides a layer's weight by its largest singular value (Miyato et al., 2018). The parameter is `weight_orig`."""
    weight = getattr(module, name, None)
    if not isinstance(weight, Parameter):
        raise SettingsError(f"{type(module).__name__} has no parameter {name!r}. Apply spectral_norm once, to a layer.")
    if n_power_iterations < 1:
        raise SettingsError(f"n_power_iterations must be at least 1, not {n_power_iterations}.")
    output_dim = int(getattr(module, "transposed", False)) if dim is None else dim
    hook = _SpectralNormHook(name, n_power_iterations, eps, output_dim)
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    setattr(module, name, weight.data)  # Until the first call, initializing this initializes the parameter.
    for suffix, size in zip("uv", hook.to_matrix(weight).shape, strict=True):
        vector = randn(size, dtype=weight.dtype, device=weight.device)
        module.register_buffer(f"{name}_{suffix}", hook.to_unit_vector(vector))
    module.register_forward_pre_hook(hook)
    return module
