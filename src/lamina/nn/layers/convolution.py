"""Convolutions and their transposes."""

from collections.abc import Sequence
from typing import Any, ClassVar

from lamina.core import Tensor
from lamina.errors import SettingsError, ShapeError, UnsupportedError
from lamina.nn import functional as F
from lamina.nn.functional.arguments import to_pair
from lamina.nn.functional.convolution import append_coordinates, with_same_padding
from lamina.nn.layers.base import Size, WeightedLayer, format_attributes, validate_counts, validate_layout
from lamina.ops.im2col import ConvParams

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class Convolution(WeightedLayer):
    """The base of all convolution layers. The argument order is that of `Conv1d` and `Conv2d`."""

    transposed: ClassVar[bool] = False
    _lamina_dims: ClassVar[int]
    _lamina_added_channels: ClassVar[int] = 0

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        validate_counts(self, in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise SettingsError(f"{name} cannot split {in_channels} and {out_channels} channels into {groups} groups.")
        if self._lamina_added_channels and groups != 1:
            raise UnsupportedError(f"{name} passes the coordinates to every filter, so groups must be 1.")
        if padding_mode not in _PADDING_MODES:
            raise SettingsError(f"padding_mode must be one of {', '.join(_PADDING_MODES)}, not {padding_mode!r}.")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = self._lamina_expand_size("kernel_size", kernel_size, minimum=1)
        self.stride = self._lamina_expand_size("stride", stride, minimum=1)
        self.dilation = self._lamina_expand_size("dilation", dilation, minimum=1)
        is_named = isinstance(padding, str) and padding in ("same", "valid") and not self.transposed
        self.padding: Any = padding if is_named else self._lamina_expand_size("padding", padding, minimum=0)
        self.padding_mode = padding_mode
        self.output_padding = (0,) * self._lamina_dims
        rows, columns = out_channels, in_channels + self._lamina_added_channels
        if self.transposed:
            rows, columns = columns, rows
        super().__init__((rows, columns // groups, *self.kernel_size), out_channels if bias else None, device, dtype)

    def _lamina_expand_size(self, name: str, size: Any, minimum: int) -> tuple[int, ...]:
        sizes = tuple(size) if isinstance(size, tuple | list) else (size,)
        if len(sizes) not in (1, self._lamina_dims) or not all(hasattr(n, "__index__") and n >= minimum for n in sizes):
            names = ', or "same" or "valid"' if name == "padding" and not self.transposed else ""
            raise SettingsError(
                f"{type(self).__name__} cannot take {name}={size!r}. "
                f"Give an integer of at least {minimum}, or one for each of {self._lamina_dims} dimensions{names}."
            )
        return tuple(map(int, sizes)) * (self._lamina_dims // len(sizes))

    def _lamina_validate_layout(self, input: Tensor) -> None:
        layout = "NCHW" if self._lamina_dims == 2 else "NCL"
        validate_layout(type(self).__name__, input, layout, layout[1:])

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._lamina_dims, (1,) * self._lamina_dims
        defaults = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        options = format_attributes(self, "kernel_size", "stride", **defaults)
        bias = "bias=False" if self.bias is None else ""
        parts = f"{self.in_channels}, {self.out_channels}", options, bias, format_attributes(self, padding_mode="zeros")
        return ", ".join(filter(None, parts))


class _ForwardConvolution(Convolution):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        input, padding = self._lamina_pad_input(input)
        convolve = F.conv2d if self._lamina_dims == 2 else F.conv1d
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _lamina_pad_input(self, input: Tensor) -> tuple[Tensor, Any]:
        """Applies a `padding_mode` other than zeros. Also returns the padding that remains for the convolution."""
        if self.padding_mode == "zeros" or self.padding == "valid":
            return input, self.padding
        self._lamina_validate_layout(input)
        if self.padding == "same":
            sizes = self.kernel_size, self.stride, self.dilation, input.shape[-self._lamina_dims :]
            kernel, stride, dilation, size = (to_pair(value, self._lamina_dims) for value in sizes)
            params = with_same_padding(ConvParams(kernel, stride, (0, 0), (0, 0), dilation), size)
            pad_begin, pad_end = params.pad_begin, params.pad_end
        else:
            pad_begin = pad_end = self.padding
        widths = [side[-1 - axis] for axis in range(self._lamina_dims) for side in (pad_begin, pad_end)]
        return F.pad(input, widths, self.padding_mode), 0


class Conv1d(_ForwardConvolution):
    """Convolution over 1-D inputs (N, C, L). The options are those of `Conv2d`."""

    _lamina_dims = 1


class Conv2d(_ForwardConvolution):
    """Convolution over images (N, C, H, W).

    `padding="same"` gives ceil(input / stride) outputs with any stride; an odd pixel goes to the bottom and right.
    `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    """

    _lamina_dims = 2


class CoordConv2d(Conv2d):
    """A `Conv2d` with coordinate channels (Liu et al., 2018).

    Two channels are appended to the input: the row and the column, each running from -1 to 1. `in_channels` does not
    count them.
    """

    _lamina_added_channels = 2

    def forward(self, input: Tensor) -> Tensor:
        self._lamina_validate_layout(input)
        if input.shape[-3] != self.in_channels:
            raise ShapeError(f"CoordConv2d expects {self.in_channels} input channels but got shape {input.shape}.")
        return super().forward(append_coordinates(input))


class _TransposedConvolution(Convolution):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if padding_mode != "zeros":
            raise SettingsError(f"{type(self).__name__} pads with zeros only. Leave padding_mode out.")
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, device=device, dtype=dtype
        )
        self.output_padding = self._lamina_expand_size("output_padding", output_padding, minimum=0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self._lamina_resolve_output_padding(input, output_size)
        convolve = F.conv_transpose2d if self._lamina_dims == 2 else F.conv_transpose1d
        return convolve(input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)

    def _lamina_resolve_output_padding(self, input: Tensor, output_size: Sequence[int] | None) -> tuple[int, ...]:
        """A strided convolution maps several input sizes to one output size. `output_size` selects among them."""
        if output_size is None:
            return self.output_padding
        self._lamina_validate_layout(input)
        extents = [dilation * (size - 1) + 1 for size, dilation in zip(self.kernel_size, self.dilation, strict=True)]
        sizes = zip(input.shape[-self._lamina_dims :], self.stride, self.padding, extents, strict=True)
        min_sizes = [(size - 1) * stride - 2 * padding + extent for size, stride, padding, extent in sizes]
        max_sizes = [size + stride - 1 for size, stride in zip(min_sizes, self.stride, strict=True)]
        if len(output_size) in (self._lamina_dims, input.ndim):
            extra = tuple(n - low for n, low in zip(output_size[-self._lamina_dims :], min_sizes, strict=True))
            if all(0 <= size < stride for size, stride in zip(extra, self.stride, strict=True)):
                return extra
        raise ShapeError(
            f"{type(self).__name__} can turn shape {tuple(input.shape)} into sizes from {min_sizes} to {max_sizes}, "
            f"not {list(output_size)}. Change output_size, the stride or the padding."
        )


class ConvTranspose1d(_TransposedConvolution):
    """The adjoint of `Conv1d`. `output_size` selects among the possible output lengths."""

    _lamina_dims = 1


class ConvTranspose2d(_TransposedConvolution):
    """The adjoint of `Conv2d`. `output_size` selects among the possible output sizes."""

    _lamina_dims = 2
