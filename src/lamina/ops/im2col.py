"""Convolution parameters, window extraction (im2col) and its adjoint (col2im)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lamina.errors import ShapeError
from lamina.graph import Array, GradContext, Node, Op, OpKind, Shape, Spec

type Pair = tuple[int, int]


class ConvParams(NamedTuple):
    """The parameters of a convolution and both its gradients, or of a pooling. Pairs are (height, width)."""

    kernel: Pair
    stride: Pair = (1, 1)
    pad_begin: Pair = (0, 0)  # padding at the top and left
    pad_end: Pair = (0, 0)  # at the bottom and right
    dilation: Pair = (1, 1)
    groups: int = 1
    size: Pair = (0, 0)  # the forward input size, for adjoints: several input sizes have one output size
    compute_dtype: str | None = None  # as in `Precision`

    def get_effective_kernel_size(self, axis: int) -> int:
        """Returns the dilated extent of the kernel, in pixels."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def compute_output_size(self, name: str, size: Shape) -> Pair:
        """Returns the number of windows along each axis. `name` is the op's, for error messages."""
        if min(*self.kernel, *self.stride, *self.dilation, self.groups) < 1 or min(*self.pad_begin, *self.pad_end) < 0:
            raise ShapeError(f"{name} needs a positive kernel, stride, dilation and groups, and no negative padding.")
        height, width = self.get_effective_kernel_size(0), self.get_effective_kernel_size(1)
        spare_rows = size[0] + self.pad_begin[0] + self.pad_end[0] - height
        spare_columns = size[1] + self.pad_begin[1] + self.pad_end[1] - width
        if spare_rows < 0 or spare_columns < 0 or not (size[0] and size[1]):
            raise ShapeError(
                f"{name} got a {size[0]}x{size[1]} image, too small for its {height}x{width} window. "
                "Use larger images, or more padding."
            )
        return spare_rows // self.stride[0] + 1, spare_columns // self.stride[1] + 1

    def iterate_taps(self, out_size: Shape) -> Iterator[tuple[int, int, slice, slice]]:
        """Yields each kernel position, and the rows and columns of the padded image that it reads."""
        for i, j in np.ndindex(self.kernel):
            top, left = i * self.dilation[0], j * self.dilation[1]
            rows = slice(top, top + out_size[0] * self.stride[0], self.stride[0])
            yield i, j, rows, slice(left, left + out_size[1] * self.stride[1], self.stride[1])


def check_nchw(name: str, x: Node) -> None:
    if len(x.shape) != 4:
        raise ShapeError(f"{name} expects shape (batch, channels, height, width) but got {x.shape}.")


def im2col(x: Array, params: ConvParams, fill: float = 0) -> Array:
    """Returns the windows of `x`, as (batch, channel, kernel row, kernel column, window row, window column)."""
    out_size = params.compute_output_size("unfold", x.shape[2:])
    padded = np.pad(x, [(0, 0), (0, 0), *zip(params.pad_begin, params.pad_end, strict=True)], constant_values=fill)
    patches = np.empty((*x.shape[:2], *params.kernel, *out_size), x.dtype)
    for i, j, rows, columns in params.iterate_taps(out_size):
        patches[:, :, i, j] = padded[:, :, rows, columns]
    return patches


def col2im(patches: Array, params: ConvParams) -> Array:
    """The adjoint of `im2col`: scatter-adds the windows into an image of `params.size`."""
    (height, width), (top, left), (bottom, right) = params.size, params.pad_begin, params.pad_end
    padded = np.zeros((*patches.shape[:2], top + height + bottom, left + width + right), patches.dtype)
    for i, j, rows, columns in params.iterate_taps(patches.shape[4:]):
        padded[:, :, rows, columns] += patches[:, :, i, j]
    return padded[:, :, top : top + height, left : left + width]


class Unfold(Op[ConvParams], kind=OpKind.COPY):
    def infer_shape(self, attrs: ConvParams, x: Node) -> Spec:
        check_nchw("unfold", x)
        return (*x.shape[:2], *attrs.kernel, *attrs.compute_output_size("unfold", x.shape[2:])), x.dtype

    def compute_reference(self, attrs: ConvParams, x: Array) -> Array:
        return im2col(x, attrs)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [FOLD(grad, attrs=ctx.attrs._replace(size=ctx.inputs[0].shape[2:]))]


class Fold(Op[ConvParams], kind=OpKind.OPAQUE):
    def infer_shape(self, attrs: ConvParams, patches: Node) -> Spec:
        out_size = attrs.compute_output_size("fold", attrs.size)
        if patches.shape[2:] != (*attrs.kernel, *out_size):
            raise ShapeError(f"fold expects {math.prod(out_size)} windows of {attrs.kernel} but got {patches.shape}.")
        return (*patches.shape[:2], *attrs.size), patches.dtype

    def compute_reference(self, attrs: ConvParams, patches: Array) -> Array:
        return col2im(patches, attrs)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [UNFOLD(grad, attrs=ctx.attrs)]


UNFOLD = Unfold("unfold")
FOLD = Fold("fold")
