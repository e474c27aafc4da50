"""8-bit quantization of activations and weights, with the arithmetic of ONNX's QuantizeLinear and DequantizeLinear.

Both ops return floats, so the layers that read them are ordinary ones. A back end may fuse all three to integer code.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lamina.errors import ShapeError
from lamina.graph import Array, GradContext, Node, Op, OpKind, Spec
from lamina.ops.elementwise import Elementwise
from lamina.ops.formula import where
from lamina.ops.movement import Axis

MAX_LEVEL = 255  # of uint8
_FLOAT32 = np.finfo(np.float32)
_CLIPPED_GRAD = Elementwise("fake_quantize_grad", lambda x, low, high, g: where(x < low, 0, where(x > high, 0, g)))


class QuantizationParams(NamedTuple):
    """The uint8 value `q` represents `(q - zero_point) * scale`. For int8, add 128 to `zero_point`."""

    scale: float
    zero_point: int

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and highest representable values, in units of `scale`."""
        return -self.zero_point, MAX_LEVEL - self.zero_point


class FakeQuantize(Op[QuantizationParams], kind=OpKind.POINTWISE):
    """Quantizes to uint8 and dequantizes. Ties round to even, and NaN becomes the lowest value."""

    def infer_shape(self, attrs: QuantizationParams, x: Node) -> Spec:
        is_valid_scale = float(_FLOAT32.smallest_normal) <= attrs.scale <= float(_FLOAT32.max)
        if x.dtype.kind != "f" or not is_valid_scale or not 0 <= attrs.zero_point <= MAX_LEVEL:
            raise ShapeError(
                f"fake_quantize needs float input, a positive finite scale and a zero_point from 0 to {MAX_LEVEL}, "
                f"but got {x.dtype} input and {attrs}."
            )
        return x.shape, x.dtype

    def compute_reference(self, attrs: QuantizationParams, x: Array) -> Array:
        low, high = attrs.bounds
        return np.asarray(np.fmin(np.fmax(np.rint(x / attrs.scale), low), high) * attrs.scale)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        """The straight-through estimator: the rounding has gradient 1, and clipped values have none."""
        (x,), (low, high) = ctx.inputs, ctx.attrs.bounds
        limits = [Node.scalar(level * ctx.attrs.scale, x.dtype) for level in (low - 0.5, high + 0.5)]
        return [_CLIPPED_GRAD(x, *limits, grad)]

    def get_saved_nodes(self, ctx: GradContext) -> Iterable[Node]:
        return ctx.inputs


class Dequantize(Op[Axis], kind=OpKind.POINTWISE):
    """Inputs: int8 weights with a zero point of 0, and one scale for each index of `attrs.axis`."""

    def infer_shape(self, attrs: Axis, levels: Node, scale: Node) -> Spec:
        has_axis = 0 <= attrs.axis < len(levels.shape) and scale.shape == (levels.shape[attrs.axis],)
        if levels.dtype != np.int8 or scale.dtype.kind != "f" or not has_axis:
            raise ShapeError(
                f"dequantize needs int8 values and a float scale for each index of axis {attrs.axis}, "
                f"but got {levels} and {scale}."
            )
        return levels.shape, scale.dtype

    def compute_reference(self, attrs: Axis, levels: Array, scale: Array) -> Array:
        return np.asarray(levels * scale.reshape(-1, *[1] * (levels.ndim - attrs.axis - 1)))


FAKE_QUANTIZE = FakeQuantize("fake_quantize")
DEQUANTIZE = Dequantize("dequantize")
