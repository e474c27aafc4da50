"""Convolution and its two gradients: `im2col` and a matrix product, with three choices of operands.

The input gradient is also the transposed convolution, and 1-D convolution has a height of 1.
"""

import math
from collections.abc import Sequence

from lamina.errors import ShapeError
from lamina.graph import Array, GradContext, Node, Op, OpKind, Spec
from lamina.ops.im2col import ConvParams, check_nchw, col2im, im2col
from lamina.ops.matmul import Product, check_dtypes
from lamina.ops.movement import SUM, Axes, reshape

_NHW = Axes((0, 2, 3))


def _to_matrices(x: Array, groups: int) -> Array:
    """Reshapes images or im2col patches to (batch, group, reduction index, pixel)."""
    return x.reshape(len(x), groups, math.prod(x.shape[1:-2]) // groups, math.prod(x.shape[-2:]))


def _group_filters(weight: Array, groups: int) -> Array:
    """Reshapes `weight` to (group, output channel, patch element)."""
    return weight.reshape(groups, len(weight) // groups, -1)


def _check_operands(name: str, params: ConvParams, x: Node, weight: Node, input_axis: int) -> None:
    check_nchw(name, x)
    check_dtypes(name, x, weight)
    if weight.shape[2:] != params.kernel or params.groups < 1 or weight.shape[0] % params.groups or 0 in weight.shape:
        raise ShapeError(f"{name} cannot use weights of shape {weight.shape} in {params.groups} group(s).")
    channels = weight.shape[1] * params.groups if input_axis else weight.shape[0]
    if x.shape[1] != channels:
        hint = "The channels seem to be last: use x.permute(0, 3, 1, 2)." if x.shape[3] == channels else ""
        raise ShapeError(
            f"{name} expects {channels} input channels but got shape {x.shape}.\n"
            + (hint or f"Pass shape (batch, {channels}, height, width), or change in_channels.")
        )


def _record_input_grad(adjoint: Op[ConvParams], ctx: GradContext, grad: Node, params: ConvParams) -> Node | None:
    if not ctx.needs_input_grad[0]:
        return None
    x_grad = adjoint(grad, ctx.inputs[1], attrs=params)
    x_grad.has_constant_weights = not ctx.needs_input_grad[1]
    return x_grad


class Convolution(Product[ConvParams], kind=OpKind.SPATIAL):
    """Inputs: NCHW images, OIHW weights, and an optional bias."""

    input_counts = (2, 3)
    weight_index = 1

    def infer_shape(self, attrs: ConvParams, x: Node, weight: Node, *bias: Node) -> Spec:
        _check_operands("conv2d", attrs, x, weight, input_axis=1)
        check_dtypes("conv2d", x, *bias)
        if bias and bias[0].shape != weight.shape[:1]:
            raise ShapeError(f"conv2d needs a bias of shape {weight.shape[:1]} but got {bias[0].shape}.")
        return (x.shape[0], weight.shape[0], *attrs.compute_output_size("conv2d", x.shape[2:])), x.dtype

    def compute_reference(self, attrs: ConvParams, x: Array, weight: Array, bias: Array | None = None) -> Array:
        patches = im2col(x, attrs)
        product = _group_filters(weight, attrs.groups) @ _to_matrices(patches, attrs.groups)
        y: Array = product.reshape(len(x), len(weight), *patches.shape[4:])
        return y if bias is None else y + bias[:, None, None]

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        x, _, *bias = ctx.inputs
        params = ctx.attrs._replace(size=x.shape[2:])
        weight_grad = CONV_WEIGHT_GRAD(x, grad, attrs=params) if ctx.needs_input_grad[1] else None
        bias_grad = [reshape(SUM(grad, attrs=_NHW), b.shape) if ctx.needs_input_grad[2] else None for b in bias]
        return [_record_input_grad(CONV_INPUT_GRAD, ctx, grad, params), weight_grad, *bias_grad]

    def count_macs(self, node: Node) -> int:
        return node.size * math.prod(node.inputs[1].shape[1:])


class ConvolutionInputGrad(Product[ConvParams], kind=OpKind.SPATIAL):
    """Scatter-adds each pixel of `grad` over its window, in an image of `attrs.size`."""

    weight_index = 1

    def infer_shape(self, attrs: ConvParams, grad: Node, weight: Node) -> Spec:
        _check_operands("conv_transpose2d", attrs, grad, weight, input_axis=0)
        if min(attrs.size) < 1 or attrs.compute_output_size("conv_transpose2d", attrs.size) != grad.shape[2:]:
            raise ShapeError(f"conv_transpose2d cannot produce a {attrs.size} image from shape {grad.shape}.")
        return (grad.shape[0], weight.shape[1] * attrs.groups, *attrs.size), grad.dtype

    def compute_reference(self, attrs: ConvParams, grad: Array, weight: Array) -> Array:
        patches = _group_filters(weight, attrs.groups).mT @ _to_matrices(grad, attrs.groups)
        channels = weight.shape[1] * attrs.groups
        return col2im(patches.reshape(len(grad), channels, *attrs.kernel, *grad.shape[2:]), attrs)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        weight_grad = CONV_WEIGHT_GRAD(grad, ctx.inputs[0], attrs=ctx.attrs) if ctx.needs_input_grad[1] else None
        return [_record_input_grad(CONV, ctx, grad, ctx.attrs), weight_grad]

    def count_macs(self, node: Node) -> int:
        return node.inputs[0].size * math.prod(node.inputs[1].shape[1:])


class ConvolutionWeightGrad(Product[ConvParams], kind=OpKind.OPAQUE):
    def infer_shape(self, attrs: ConvParams, x: Node, grad: Node) -> Spec:
        check_nchw(self.name, x)
        check_dtypes(self.name, x, grad)
        out_size, groups = attrs.compute_output_size(self.name, x.shape[2:]), attrs.groups
        if grad.shape[:1] + grad.shape[2:] != (x.shape[0], *out_size) or x.shape[1] % groups or grad.shape[1] % groups:
            raise ShapeError(f"{self.name} got a gradient of shape {grad.shape} for an input of shape {x.shape}.")
        return (grad.shape[1], x.shape[1] // groups, *attrs.kernel), x.dtype

    def compute_reference(self, attrs: ConvParams, x: Array, grad: Array) -> Array:
        by_image = _to_matrices(grad, attrs.groups) @ _to_matrices(im2col(x, attrs), attrs.groups).mT
        total: Array = by_image.sum(0)
        return total.reshape(grad.shape[1], -1, *attrs.kernel)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        x, output_grad = ctx.inputs
        params = ctx.attrs._replace(size=x.shape[2:])
        grads = [CONV_INPUT_GRAD(output_grad, grad, attrs=params), CONV(x, grad, attrs=params)]
        for node in grads:
            node.has_constant_weights = False
        return grads

    def count_macs(self, node: Node) -> int:
        return node.inputs[1].size * math.prod(node.shape[1:])


CONV = Convolution("conv")
CONV_INPUT_GRAD = ConvolutionInputGrad("conv_input_grad")
CONV_WEIGHT_GRAD = ConvolutionWeightGrad("conv_weight_grad")
