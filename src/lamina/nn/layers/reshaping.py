"""Layers that reshape, resize or pad their input."""

from collections.abc import Iterable
from typing import Any, ClassVar

from lamina.core import Tensor
from lamina.errors import SettingsError
from lamina.nn import functional as F
from lamina.nn.layers.base import Size, format_attributes, layer_dataclass
from lamina.nn.module import Module


class Identity(Module):
    """Returns its input. It accepts any arguments, so that it can replace any layer's class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


@layer_dataclass
class Flatten(Module):
    """Merges the dimensions from `start_dim` to `end_dim`: by default all but the batch."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


@layer_dataclass
class Unflatten(Module):
    """Splits dimension `dim` into several."""

    dim: int
    unflattened_size: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


@layer_dataclass
class PixelShuffle(Module):
    """Depth to space: (N, C·r², H, W) becomes (N, C, H·r, W·r)."""

    upscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_shuffle(input, self.upscale_factor)


@layer_dataclass
class PixelUnshuffle(Module):
    """The inverse of `PixelShuffle`."""

    downscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_unshuffle(input, self.downscale_factor)


@layer_dataclass
class Upsample(Module):
    """Resizes to `size`, or by `scale_factor`."""

    size: Size | None = None
    scale_factor: float | tuple[float, ...] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def forward(self, input: Tensor) -> Tensor:
        return F.interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class UpsamplingNearest2d(Upsample):
    """`Upsample` that repeats pixels."""

    def __init__(self, size: Size | None = None, scale_factor: float | tuple[float, ...] | None = None) -> None:
        super().__init__(size, scale_factor, "nearest")


class UpsamplingBilinear2d(Upsample):
    """Bilinear `Upsample` that keeps the corner pixels."""

    def __init__(self, size: Size | None = None, scale_factor: float | tuple[float, ...] | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)


@layer_dataclass
class Unfold(Module):
    """im2col: each window of an image becomes a column."""

    kernel_size: Size
    dilation: Size = 1
    padding: Size = 0
    stride: Size = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


@layer_dataclass
class Fold(Module):
    """col2im: sums columns into an image. The adjoint of `Unfold`."""

    output_size: Size
    kernel_size: Size
    dilation: Size = 1
    padding: Size = 0
    stride: Size = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)


class _Pad(Module):
    _lamina_side_count: ClassVar[int]
    _lamina_mode: ClassVar[str] = "constant"
    value: float | None = None

    def __init__(self, padding: Size) -> None:
        self.padding = tuple(padding) if isinstance(padding, Iterable) else (padding,) * self._lamina_side_count
        if len(self.padding) != self._lamina_side_count:
            raise SettingsError(f"{type(self).__name__} takes one number or {self._lamina_side_count}, not {padding}.")

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._lamina_mode, self.value)

    def extra_repr(self) -> str:
        return format_attributes(self, "padding", value=None)


class _ConstantPad(_Pad):
    def __init__(self, padding: Size, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """Pads a 1-D input (left, right) with zeros."""

    _lamina_side_count = 2


class ZeroPad2d(_Pad):
    """Pads an image (left, right, top, bottom) with zeros."""

    _lamina_side_count = 4


class ConstantPad1d(_ConstantPad):
    """Pads a 1-D input (left, right) with `value`."""

    _lamina_side_count = 2


class ConstantPad2d(_ConstantPad):
    """Pads an image (left, right, top, bottom) with `value`."""

    _lamina_side_count = 4


class ReflectionPad1d(_Pad):
    """Pads a 1-D input (left, right) by reflection."""

    _lamina_side_count, _lamina_mode = 2, "reflect"


class ReflectionPad2d(_Pad):
    """Pads an image (left, right, top, bottom) by reflection."""

    _lamina_side_count, _lamina_mode = 4, "reflect"


class ReplicationPad1d(_Pad):
    """Pads a 1-D input (left, right) by repeating its edges."""

    _lamina_side_count, _lamina_mode = 2, "replicate"


class ReplicationPad2d(_Pad):
    """Pads an image (left, right, top, bottom) by repeating its edges."""

    _lamina_side_count, _lamina_mode = 4, "replicate"


class CircularPad1d(_Pad):
    """Pads a 1-D input (left, right) by wrapping around."""

    _lamina_side_count, _lamina_mode = 2, "circular"


class CircularPad2d(_Pad):
    """Pads an image (left, right, top, bottom) by wrapping around."""

    _lamina_side_count, _lamina_mode = 4, "circular"
