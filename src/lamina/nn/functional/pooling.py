"""Max and average pooling."""

from typing import Any

import numpy as np

from lamina.core import Tensor, apply, tensor
from lamina.errors import ShapeError
from lamina.nn.functional.arguments import Sizes, as_images, reject_unsupported, restore_rank, to_pair
from lamina.ops.im2col import ConvParams, Pair
from lamina.ops.pooling import MAX_POOL, compute_ceil_mode_padding
from lamina.ops.resampling import ADAPTIVE_AVG_POOL, AVG_POOL, AvgPoolParams, ToSize


def _parse_window(
    name: str, dims: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes
) -> tuple[Pair, Pair, Pair]:
    kernel, pads = to_pair(kernel_size, dims), to_pair(padding, dims, 0)
    if 2 * pads[0] > kernel[0] or 2 * pads[1] > kernel[1]:
        raise ShapeError(f"{name} needs padding of at most half the kernel, {kernel_size}, but got {padding}.")
    return kernel, kernel if stride is None or stride in ((), []) else to_pair(stride, dims), pads


def _apply_max_pool(
    dims: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    name = f"max_pool{dims}d"
    x, (kernel, strides, pads) = as_images(name, input, dims), _parse_window(name, dims, kernel_size, stride, padding)
    params = ConvParams(kernel, strides, pads, pads, to_pair(dilation, dims))
    if ceil_mode and min(strides) > 0:
        params = params._replace(pad_end=compute_ceil_mode_padding(params, x._meta.shape[2:]))
    maxima = restore_rank(apply(MAX_POOL, x, attrs=params), input, dims)
    return (maxima, _compute_max_indices(x.detach(), params).view(maxima.shape)) if return_indices else maxima


def _compute_max_indices(x: Tensor, params: ConvParams) -> Tensor:
    """The index of each window's maximum in the flattened height x width plane."""
    axis_indices = []
    for axis, count in enumerate(params.compute_output_size("max_pool", x._meta.shape[2:])):
        taps = np.arange(params.kernel[axis]) * params.dilation[axis] - params.pad_begin[axis]
        positions = np.arange(count)[:, None] * params.stride[axis] + taps
        is_inside = (positions >= 0) & (positions < x.size(2 + axis))
        # A tap in the padding rereads the window's first pixel, which does not change the argmax.
        first_inside = np.take_along_axis(positions, is_inside.argmax(1)[:, None], 1)
        axis_indices.append(np.where(is_inside, positions, first_inside))
    indices = axis_indices[0][:, None, :, None] * x.size(3) + axis_indices[1][None, :, None, :]
    count, tap_count = indices.shape[0] * indices.shape[1], indices[0, 0].size
    table = tensor(indices.ravel(), device=x.device)
    best_taps = x.flatten(2).index_select(2, table).view(*x.shape[:2], count, tap_count).argmax(3)
    return table[best_taps + tensor(np.arange(count) * tap_count, device=x.device)]


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of a 1-D input."""
    return _apply_max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of an image."""
    return _apply_max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def _apply_max_unpool(
    dims: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    output_size: Any,
) -> Tensor:
    name = f"max_unpool{dims}d"
    x, (kernel, strides, pads) = as_images(name, input, dims), _parse_window(name, dims, kernel_size, stride, padding)
    if indices.shape != input.shape:
        raise ShapeError(f"{name} needs indices of the input's shape, {input._meta.shape}, not {indices._meta.shape}.")
    default = tuple((n - 1) * s - 2 * p + k for n, s, p, k in zip(x.shape[2:], strides, pads, kernel, strict=True))
    size = default if output_size is None else to_pair(tuple(output_size)[-dims:], dims)
    if any(abs(requested - n) >= s for requested, n, s in zip(size, default, strides, strict=True)):
        raise ShapeError(f"{name} needs an output_size within a stride of {default[-dims:]}, not {size[-dims:]}.")
    planes, zeros = x.flatten(2), x.new_zeros(*x.shape[:2], size[0] * size[1])
    flat_indices = indices.view(planes.shape)
    if kernel[0] <= strides[0] and kernel[1] <= strides[1]:
        output = zeros.scatter_add(2, flat_indices, planes)  # Unlike scatter, it reads no index, so it can be frozen.
    else:  # Overlapping windows can share a maximum. As in PyTorch, it is written once but each gets the gradient.
        output = zeros.scatter(2, flat_indices, planes.detach()).scatter_add(2, flat_indices, planes - planes.detach())
    return restore_rank(output.view(*x.shape[:2], *size), input, dims)


def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Any = None,
) -> Tensor:
    """Scatters each value to its index from `max_pool1d`. Other elements are zero."""
    return _apply_max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Any = None,
) -> Tensor:
    """Scatters each value to its index from `max_pool2d`. Other elements are zero."""
    return _apply_max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


def _apply_avg_pool(
    dims: int, input: Tensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, *flags: bool
) -> Tensor:
    name = f"avg_pool{dims}d"
    attrs = AvgPoolParams(*_parse_window(name, dims, kernel_size, stride, padding), *map(bool, flags))
    return restore_rank(apply(AVG_POOL, as_images(name, input, dims), attrs=attrs), input, dims)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of a 1-D input."""
    return _apply_avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of an image."""
    reject_unsupported("avg_pool2d", divisor_override=divisor_override)
    return _apply_avg_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def _resolve_output_size(x: Tensor, requested: Any, dims: int) -> Pair:
    """A size of None keeps the input's size on that axis."""
    if isinstance(requested, (tuple, list)) and len(requested) == dims:
        requested = [x.size(axis) if size is None else size for axis, size in enumerate(requested, -dims)]
    size = to_pair(requested, dims)
    if min(*size, *x.shape[2:]) < 1:
        raise ShapeError(f"Adaptive pooling cannot turn a {x._meta.shape[2:]} image into a {size} one.")
    return size


def _apply_adaptive_avg_pool(name: str, dims: int, input: Tensor, output_size: Any) -> Tensor:
    x = as_images(name, input, dims)
    size = _resolve_output_size(x, output_size, dims)
    if size == (1, 1):
        return restore_rank(x.mean((2, 3), True), input, dims)
    output = x.clone() if size == x.shape[2:] else apply(ADAPTIVE_AVG_POOL, x, attrs=ToSize(size))
    return restore_rank(output, input, dims)


def adaptive_avg_pool1d(input: Tensor, output_size: Sizes) -> Tensor:
    """Averages a 1-D input down to `output_size`."""
    return _apply_adaptive_avg_pool("adaptive_avg_pool1d", 1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """Averages an image down to `output_size`. A size of 1 is global average pooling."""
    return _apply_adaptive_avg_pool("adaptive_avg_pool2d", 2, input, output_size)


def _gather_equal_windows(x: Tensor, axis: int, count: int) -> Tensor:
    """Gathers `count` equally long windows along `axis`. A shorter window repeats its last element."""
    length = x.size(axis)
    if length % count == 0:
        return x
    edges = np.arange(count + 1) * length
    starts, stops = edges[:-1, None] // count, -(-edges[1:, None] // count)
    indices = np.minimum(starts + np.arange((stops - starts).max()), stops - 1)
    return x.index_select(axis, tensor(indices.ravel(), device=x.device))


def _apply_adaptive_max_pool(name: str, dims: int, input: Tensor, output_size: Any) -> Tensor:
    x = as_images(name, input, dims)
    height, width = _resolve_output_size(x, output_size, dims)
    x = _gather_equal_windows(_gather_equal_windows(x, 2, height), 3, width)
    return restore_rank(max_pool2d(x, (x.size(2) // height, x.size(3) // width)), input, dims)


def adaptive_max_pool1d(input: Tensor, output_size: Sizes, return_indices: bool = False) -> Tensor:
    """Max-pools a 1-D input down to `output_size`."""
    reject_unsupported("adaptive_max_pool1d", return_indices=return_indices)
    return _apply_adaptive_max_pool("adaptive_max_pool1d", 1, input, output_size)


def adaptive_max_pool2d(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    """Max-pools an image down to `output_size`. A size of 1 is global max pooling."""
    reject_unsupported("adaptive_max_pool2d", return_indices=return_indices)
    return _apply_adaptive_max_pool("adaptive_max_pool2d", 2, input, output_size)


def global_avg_pool2d(input: Tensor) -> Tensor:
    """The mean of each channel: (N, C, H, W) becomes (N, C)."""
    return _apply_adaptive_avg_pool("global_avg_pool2d", 2, input, 1).flatten(-3)


def global_max_pool2d(input: Tensor) -> Tensor:
    """The maximum of each channel: (N, C, H, W) becomes (N, C)."""
    return _apply_adaptive_max_pool("global_max_pool2d", 2, input, 1).flatten(-3)
