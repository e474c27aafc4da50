"""Convolutions, `unfold` and `fold`, and the linear and embedding layers."""

import math

import numpy as np

from lamina.core import Tensor, apply, cat, tensor
from lamina.core.operands import reshape_tensor
from lamina.errors import SettingsError, ShapeError
from lamina.graph import Shape, context
from lamina.nn.functional.arguments import Sizes, as_images, restore_rank, to_pair
from lamina.nn.functional.resizing import pad
from lamina.ops.convolution import CONV, CONV_INPUT_GRAD
from lamina.ops.im2col import FOLD, UNFOLD, ConvParams, Pair
from lamina.ops.matmul import LINEAR, Precision


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, over the last axis."""
    if not isinstance(input, Tensor):
        raise TypeError(f"linear takes a tensor but got {type(input).__name__}. Wrap it in lamina.tensor().")
    shape = input._ref.meta.shape
    if len(shape) != 2 and shape and shape[-1:] == weight._meta.shape[1:]:
        rows = linear(reshape_tensor(input, (math.prod(shape[:-1]), shape[-1])), weight, bias)
        return reshape_tensor(rows, (*shape[:-1], len(weight)))
    operands: tuple[Tensor, ...] = (input, weight) if bias is None else (input, weight, bias)
    return apply(LINEAR, *operands, attrs=Precision(context.compute_dtype))


def with_same_padding(params: ConvParams, size: Shape) -> ConvParams:
    """Pads so that the output is ceil(size / stride). Odd padding puts the extra pixel at the bottom and right."""
    extents = map(params.get_effective_kernel_size, (0, 1))
    dy, dx = (max(k - 1 - (n - 1) % max(s, 1), 0) for k, n, s in zip(extents, size, params.stride, strict=True))
    return params._replace(pad_begin=(dy // 2, dx // 2), pad_end=(dy - dy // 2, dx - dx // 2))


def _as_filters(name: str, weight: Tensor, dims: int) -> Tensor:
    if not isinstance(weight, Tensor):
        raise TypeError(f"{name} takes a tensor of weights, not {type(weight).__name__}. Wrap it in lamina.tensor().")
    shape = weight._ref.meta.shape
    if len(shape) != dims + 2:
        raise ShapeError(f"{name} needs weights of {dims + 2} dimensions but got shape {shape}.")
    return weight if dims == 2 else reshape_tensor(weight, (*shape[:2], 1, shape[2]))


def _make_params(dims: int, filters: Tensor, stride: Sizes, pads: Pair, dilation: Sizes, groups: int) -> ConvParams:
    _, _, height, width = filters._ref.meta.shape
    strides, dilations = to_pair(stride, dims), to_pair(dilation, dims)
    return ConvParams((height, width), strides, pads, pads, dilations, groups, compute_dtype=context.compute_dtype)


def _apply_conv(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    name = "conv2d" if dims == 2 else "conv1d"
    x, filters = as_images(name, input, dims), _as_filters(name, weight, dims)
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise SettingsError(f"padding must be numbers, 'same' or 'valid', not {padding!r}.")
    pads = (0, 0) if isinstance(padding, str) else to_pair(padding, dims, 0)
    channels = filters._ref.meta.shape[1]
    if dims == 1 and x.size(1) != channels * groups:
        raise ShapeError(
            f"conv1d expects {channels * groups} input channels but got shape {input._meta.shape}.\n"
            f"Pass (batch, {channels * groups}, length), or change in_channels."
        )
    params = _make_params(dims, filters, stride, pads, dilation, groups)
    if padding == "same":
        params = with_same_padding(params, x._ref.meta.shape[2:])
    operands = (x, filters) if bias is None else (x, filters, bias)
    return restore_rank(apply(CONV, *operands, attrs=params), input, dims)


def _apply_conv_transpose(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    name = f"conv_transpose{dims}d"
    x, filters = as_images(name, input, dims), _as_filters(name, weight, dims)
    pads, output_pads = to_pair(padding, dims, 0), to_pair(output_padding, dims, 0)
    params = _make_params(dims, filters, stride, pads, dilation, groups)
    if not all(0 <= output_pads[axis] < max(params.stride[axis], params.dilation[axis]) for axis in (0, 1)):
        raise ShapeError(f"{name} needs output_padding below the stride or the dilation but got {output_padding}.")
    extents = [params.get_effective_kernel_size(axis) + output_pads[axis] for axis in (0, 1)]
    size = [(x.size(2 + axis) - 1) * params.stride[axis] + extents[axis] - 2 * pads[axis] for axis in (0, 1)]
    # Each full stride of output padding adds a window, whose input is zero.
    extra_windows = [output_pads[axis] // max(params.stride[axis], 1) for axis in (0, 1)]
    if any(extra_windows):
        x = pad(x, (0, extra_windows[1], 0, extra_windows[0]))
    y = apply(CONV_INPUT_GRAD, x, filters, attrs=params._replace(size=to_pair(size)))
    if bias is not None:
        if bias.shape != y.shape[1:2]:
            raise ShapeError(f"{name} needs a bias of shape ({y.size(1)},) but got {bias._meta.shape}.")
        y = y + reshape_tensor(bias, (len(bias), 1, 1))
    return restore_rank(y, input, dims)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves a 1-D input with filters of shape (out, in / groups, length)."""
    return _apply_conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves images with filters of shape (out, in / groups, height, width). `"same"` also works with strides."""
    return _apply_conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The adjoint of `conv1d`, with filters of shape (in, out / groups, ...)."""
    return _apply_conv_transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The adjoint of `conv2d`, with filters of shape (in, out / groups, ...)."""
    return _apply_conv_transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def _make_unfold_params(kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> ConvParams:
    return ConvParams(to_pair(kernel_size), to_pair(stride), to_pair(padding), to_pair(padding), to_pair(dilation))


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """im2col: each window of an image becomes a column of (batch, channels * kernel elements, windows)."""
    params = _make_unfold_params(kernel_size, dilation, padding, stride)
    columns = apply(UNFOLD, as_images("unfold", input, 2), attrs=params)
    return reshape_tensor(columns, (*input.shape[:-3], columns.shape[1:4].numel(), columns.shape[4:].numel()))


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """col2im: sums columns into an image. The adjoint of `unfold`."""
    params = _make_unfold_params(kernel_size, dilation, padding, stride)._replace(size=to_pair(output_size))
    windows, area = params.compute_output_size("fold", params.size), math.prod(params.kernel)
    if input.ndim not in (2, 3) or input.size(-2) % area or input.size(-1) != math.prod(windows):
        raise ShapeError(
            f"fold expects shape (batch, channels * {area}, {math.prod(windows)}) but got {input._meta.shape}."
        )
    batch, channels = input.shape[:-2], input.size(-2) // area
    images = apply(FOLD, reshape_tensor(input, (batch.numel(), channels, *params.kernel, *windows)), attrs=params)
    return reshape_tensor(images, (*batch, channels, *params.size))


def append_coordinates(input: Tensor) -> Tensor:
    """Images with two more channels: the row and the column, each running from -1 to 1."""
    batch, (height, width) = input.shape[:-3], as_images("coord_conv2d", input, 2).shape[2:]
    grid = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    return cat([input, tensor(np.stack(grid)).to(input).expand(*batch, 2, height, width)], -3)


def coord_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
) -> Tensor:
    """`conv2d` with each pixel's row and column as inputs, so the weight has two more input channels."""
    return conv2d(append_coordinates(input), weight, bias, stride, padding, dilation)


def embedding(input: Tensor, weight: Tensor) -> Tensor:
    """The row of `weight` for each index in `input`."""
    if input.dtype.kind != "i":
        raise ShapeError(f"embedding needs integer indices but got {input.dtype}. Convert them with .long().")
    if weight.ndim != 2:
        raise ShapeError(f"embedding needs a matrix of weights but got shape {weight._meta.shape}.")
    return weight.index_select(0, input.reshape(-1)).reshape(*input.shape, weight.shape[1])
