"""The layers that mobile networks and ConvNeXt add to the classic ones."""

from collections.abc import Callable

from lamina.core import Tensor
from lamina.errors import SettingsError, ShapeError
from lamina.nn import functional as F
from lamina.nn.layers.activations import ReLU, Sigmoid
from lamina.nn.layers.convolution import Conv2d
from lamina.nn.layers.normalization import LayerNorm
from lamina.nn.module import Module


class SqueezeExcitation(Module):
    """Scales each channel by a gate that is computed from the mean of all channels (Hu et al., 2017).

    The arguments and the keys `fc1` and `fc2` are those of `torchvision.ops.SqueezeExcitation`.
    """

    _lamina_layer_names = "fc1", "fc2"

    def __init__(
        self,
        input_channels: int,
        squeeze_channels: int,
        activation: Callable[[], Module] = ReLU,
        scale_activation: Callable[[], Module] = Sigmoid,
    ) -> None:
        reduce_name, expand_name = self._lamina_layer_names
        self.add_module(reduce_name, Conv2d(input_channels, squeeze_channels, 1))
        self.add_module(expand_name, Conv2d(squeeze_channels, input_channels, 1))
        self.activation, self.scale_activation = activation(), scale_activation()

    def forward(self, input: Tensor) -> Tensor:
        reduce, expand = (getattr(self, name) for name in self._lamina_layer_names)
        gate: Tensor = self.scale_activation(expand(self.activation(reduce(F.adaptive_avg_pool2d(input, 1)))))
        return input * gate


class StochasticDepth(Module):
    """In training, zeroes a residual branch with probability `p` and scales it otherwise (Huang et al., 2016).

    `mode="row"` decides for each sample, and `mode="batch"` once for all.
    """

    def __init__(self, p: float, mode: str = "row") -> None:
        if not 0 <= p <= 1 or mode not in ("row", "batch"):
            raise SettingsError(f"p must be from 0 to 1 and mode 'row' or 'batch', not p={p!r} and mode={mode!r}.")
        self.p, self.mode = p, mode

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not self.p:
            return input
        row_count = input.shape[0] if self.mode == "row" else 1
        return input * F.dropout(input.new_ones(row_count, *[1] * (input.ndim - 1)), self.p)

    def extra_repr(self) -> str:
        return f"p={self.p}, mode={self.mode}"


class LayerNorm2d(LayerNorm):
    """Normalizes each pixel of (N, C, H, W) images over its channels."""

    def __init__(self, num_channels: int, eps: float = 1e-6, affine: bool = True) -> None:
        super().__init__(num_channels, eps, affine)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or input.shape[1:2] != self.normalized_shape:
            raise ShapeError(
                f"LayerNorm2d expects shape (N, {self.normalized_shape[0]}, H, W) but got {tuple(input.shape)}."
            )
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
