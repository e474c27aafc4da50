"""Max pooling. Average pooling is linear, so it is in `resampling`."""

from collections.abc import Iterable, Sequence

import numpy as np

from lamina.errors import ShapeError
from lamina.graph import ZERO_GRADIENT, Array, GradContext, Node, Op, OpKind, Shape, Spec
from lamina.ops.elementwise import Elementwise
from lamina.ops.formula import equal, where
from lamina.ops.im2col import UNFOLD, ConvParams, Pair, check_nchw, col2im, im2col
from lamina.ops.movement import SUM, Axes, expand, reshape
from lamina.ops.reduction import CUMSUM, CumsumParams

_IS_WINDOW_MAX = Elementwise("is_window_max", lambda x, largest, is_inside: where(equal(x, largest), is_inside, 0.0))
_SELECT_FIRST_MAX = Elementwise("select_first_max", lambda is_max, count, x: where(equal(is_max * count, 1), x, 0.0))


def compute_ceil_mode_padding(params: ConvParams, size: Shape) -> Pair:
    """Returns the `pad_end` that admits a last, partial window, unless that window would start in the padding."""

    def compute_pad_end(axis: int) -> int:
        stride, extent, pad_end = params.stride[axis], params.get_effective_kernel_size(axis), params.pad_end[axis]
        image_end = size[axis] + params.pad_begin[axis]
        last_start = -(-(image_end + pad_end - extent) // stride) * stride
        return max(pad_end, last_start + extent - image_end) if 0 <= last_start < image_end else pad_end

    return compute_pad_end(0), compute_pad_end(1)


def _extract_windows(x: Array, params: ConvParams) -> Array:
    """Returns (batch, channel, kernel position, window row, window column), padded with minus infinity."""
    patches = im2col(x, params, fill=-np.inf)
    return patches.reshape(*x.shape[:2], params.kernel[0] * params.kernel[1], *patches.shape[4:])


class MaxPool(Op[ConvParams], kind=OpKind.SPATIAL):
    preserves_range = True

    def infer_shape(self, attrs: ConvParams, x: Node) -> Spec:
        check_nchw("max_pool2d", x)
        if x.dtype.kind != "f":
            raise ShapeError(f"max_pool2d got {x.dtype} input. Convert it with .float().")
        return (*x.shape[:2], *attrs.compute_output_size("max_pool2d", x.shape[2:])), x.dtype

    def compute_reference(self, attrs: ConvParams, x: Array) -> Array:
        return np.asarray(_extract_windows(x, attrs).max(2))

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [MAX_POOL_GRAD(ctx.inputs[0], grad, attrs=ctx.attrs)]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return ctx.inputs


class MaxPoolGrad(Op[ConvParams], kind=OpKind.OPAQUE):
    """Routes each window's gradient to its first maximum, or to its last NaN."""

    def infer_shape(self, attrs: ConvParams, x: Node, grad: Node) -> Spec:
        if MAX_POOL.infer_shape(attrs, x) != (grad.shape, grad.dtype):
            raise ShapeError(f"{self.name} got a gradient of shape {grad.shape} for an input of shape {x.shape}.")
        return x.shape, x.dtype

    def compute_reference(self, attrs: ConvParams, x: Array, grad: Array) -> Array:
        windows = _extract_windows(x, attrs)
        routed = np.zeros_like(windows)
        is_nan = np.isnan(windows)
        last_nan = is_nan.shape[2] - 1 - is_nan[:, :, ::-1].argmax(2, keepdims=True)
        max_indices = np.where(is_nan.any(2, keepdims=True), last_nan, windows.argmax(2, keepdims=True))
        np.put_along_axis(routed, max_indices, grad[:, :, None], 2)
        patches = routed.reshape(*x.shape[:2], *attrs.kernel, *grad.shape[2:])
        return col2im(patches, attrs._replace(size=(x.shape[2], x.shape[3])))

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        """Gathers `grad` at each window's first maximum."""
        (x, output), params = ctx.inputs, ctx.attrs

        def group_by_window(patches: Node) -> Node:
            return reshape(patches, (*output.shape[:2], patches.size // max(output.size, 1), *output.shape[2:]))

        ones = expand(Node.scalar(1, x.dtype), x.shape)  # unfolds to zero in the padding
        values, is_inside, grads = [group_by_window(UNFOLD(images, attrs=params)) for images in (x, ones, grad)]
        is_max = _IS_WINDOW_MAX(values, group_by_window(MAX_POOL(x, attrs=params)), is_inside)
        selected = _SELECT_FIRST_MAX(is_max, CUMSUM(is_max, attrs=CumsumParams(2)), grads)
        return [ZERO_GRADIENT, reshape(SUM(selected, attrs=Axes((2,))), output.shape)]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return ctx.inputs[:1]


MAX_POOL = MaxPool("max_pool")
MAX_POOL_GRAD = MaxPoolGrad("max_pool_grad")
