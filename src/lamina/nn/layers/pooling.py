"""Pooling layers."""

from typing import Any

from lamina.core import Tensor
from lamina.nn import functional as F
from lamina.nn.layers.base import Size, layer_dataclass
from lamina.nn.module import Module


@layer_dataclass
class _Pool(Module):
    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0

    def __post_init__(self) -> None:
        if self.stride is None:
            self.stride = self.kernel_size


@layer_dataclass
class _MaxPool(_Pool):
    dilation: Size = 1
    return_indices: bool = False
    ceil_mode: bool = False


class MaxPool1d(_MaxPool):
    """The maximum of each window of a 1-D input."""

    def forward(self, input: Tensor) -> Any:
        return F.max_pool1d(
            input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
        )


class MaxPool2d(_MaxPool):
    """The maximum of each window of an image."""

    def forward(self, input: Tensor) -> Any:
        return F.max_pool2d(
            input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
        )


class MaxUnpool1d(_Pool):
    """Scatters each value to its index from `MaxPool1d(return_indices=True)`. Other elements are zero."""

    def forward(self, input: Tensor, indices: Tensor, output_size: Any = None) -> Tensor:
        return F.max_unpool1d(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class MaxUnpool2d(_Pool):
    """Scatters each value to its index from `MaxPool2d(return_indices=True)`. Other elements are zero."""

    def forward(self, input: Tensor, indices: Tensor, output_size: Any = None) -> Tensor:
        return F.max_unpool2d(input, indices, self.kernel_size, self.stride, self.padding, output_size)


@layer_dataclass
class _AvgPool(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True


class AvgPool1d(_AvgPool):
    """The mean of each window of a 1-D input."""

    def forward(self, input: Tensor) -> Tensor:
        return F.avg_pool1d(input, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad)


@layer_dataclass
class AvgPool2d(_AvgPool):
    """The mean of each window of an image."""

    divisor_override: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return F.avg_pool2d(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


@layer_dataclass
class _AdaptivePool(Module):
    output_size: Any


class AdaptiveAvgPool1d(_AdaptivePool):
    """Averages a 1-D input of any length down to `output_size`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(_AdaptivePool):
    """Averages an image of any size down to `output_size`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(input, self.output_size)


@layer_dataclass
class _AdaptiveMaxPool(_AdaptivePool):
    return_indices: bool = False


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """The maxima of `output_size` windows that cover a 1-D input."""

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool1d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """The maxima of `output_size` windows that cover an image."""

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool2d(input, self.output_size, self.return_indices)


class GlobalAvgPool2d(Module):
    """The mean of each channel: (N, C, H, W) becomes (N, C)."""

    def forward(self, input: Tensor) -> Tensor:
        return F.global_avg_pool2d(input)


class GlobalMaxPool2d(Module):
    """The maximum of each channel: (N, C, H, W) becomes (N, C)."""

    def forward(self, input: Tensor) -> Tensor:
        return F.global_max_pool2d(input)
