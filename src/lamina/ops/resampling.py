"""Separable linear maps with fixed weights: average pooling, resizing and edge padding.

Each op defines a sparse matrix per spatial axis. Its gradient applies the transposed matrices.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lamina.errors import ShapeError
from lamina.graph import Array, GradContext, Node, Op, OpKind, Shape, Spec
from lamina.ops.im2col import ConvParams, Pair, check_nchw
from lamina.ops.pooling import compute_ceil_mode_padding


class ResampleMatrix(NamedTuple):
    """A sparse matrix in coordinate form: `output[targets[i]] += weights[i] * input[sources[i]]`."""

    targets: Array
    sources: Array
    weights: Array


def _build_mean_matrix(starts: Array, stops: Array, divisors: Array) -> ResampleMatrix:
    counts = np.maximum(stops - starts, 0)
    targets = np.repeat(np.arange(len(starts)), counts)
    offsets = np.arange(len(targets)) - (counts.cumsum() - counts)[targets]
    return ResampleMatrix(targets, starts[targets] + offsets, 1 / divisors[targets])


class Resampling[Attrs](Op[Attrs], kind=OpKind.SPATIAL):
    def compute_output_size(self, attrs: Any, size: Shape) -> Shape:
        raise NotImplementedError

    def build_resample_matrix(self, attrs: Any, axis: int, size: Shape) -> ResampleMatrix:
        """Returns the matrix for the height (`axis` 0) or the width (1) of an input of `size`."""
        raise NotImplementedError

    def infer_shape(self, attrs: Any, x: Node) -> Spec:
        check_nchw(self.name, x)
        if x.dtype.kind != "f":
            raise ShapeError(f"{self.name} got {x.dtype} input. Convert it with .float().")
        size = self.compute_output_size(attrs, x.shape[2:])
        if len(size) != 2 or min(*size, *x.shape[2:]) < 1:
            raise ShapeError(f"{self.name} cannot resample a {x.shape[2:]} image to size {size}.")
        return (*x.shape[:2], *size), x.dtype

    def compute_reference(self, attrs: Any, x: Array) -> Array:
        size = x.shape[2:]
        if x.dtype == np.float16:  # accumulate in float32, and round once
            return self.compute_reference(attrs, x.astype(np.float32)).astype(np.float16)
        for axis, length in enumerate(self.compute_output_size(attrs, size)):
            targets, sources, weights = self.build_resample_matrix(attrs, axis, size)
            lines = np.moveaxis(x, 2 + axis, 0)
            output = np.zeros((length, *lines.shape[1:]), x.dtype)
            for target, source, weight in zip(targets, sources, weights.tolist(), strict=True):
                output[target] += weight * lines[source]
            x = np.moveaxis(output, 0, 2 + axis)
        return x

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [RESAMPLING_GRAD(grad, attrs=Adjoint(self, ctx.attrs, ctx.inputs[0].shape[2:]))]


class Adjoint(NamedTuple):
    op: Resampling[Any]
    attrs: Any
    size: Shape  # of the forward op's input


class ResamplingGrad(Resampling[Any]):
    def compute_output_size(self, attrs: Adjoint, size: Shape) -> Shape:
        return attrs.size

    def build_resample_matrix(self, attrs: Adjoint, axis: int, size: Shape) -> ResampleMatrix:
        targets, sources, weights = attrs.op.build_resample_matrix(attrs.attrs, axis, attrs.size)
        return ResampleMatrix(sources, targets, weights)

    def compute_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        return [ctx.attrs.op(grad, attrs=ctx.attrs.attrs)]


class AvgPoolParams(NamedTuple):
    kernel: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    count_include_pad: bool = True


class AveragePool(Resampling[AvgPoolParams]):
    preserves_range = True

    def compute_output_size(self, attrs: AvgPoolParams, size: Shape) -> Shape:
        params = ConvParams(attrs.kernel, attrs.stride, attrs.padding, attrs.padding)
        if attrs.ceil_mode and min(attrs.stride) > 0:
            params = params._replace(pad_end=compute_ceil_mode_padding(params, size))
        return params.compute_output_size(self.name, size)

    def build_resample_matrix(self, attrs: AvgPoolParams, axis: int, size: Shape) -> ResampleMatrix:
        length, padding = size[axis], attrs.padding[axis]
        starts = np.arange(self.compute_output_size(attrs, size)[axis]) * attrs.stride[axis] - padding
        stops = np.minimum(starts + attrs.kernel[axis], length + padding)
        first, last = np.maximum(starts, 0), np.minimum(stops, length)
        return _build_mean_matrix(first, last, stops - starts if attrs.count_include_pad else last - first)


class ToSize(NamedTuple):
    size: Pair


class AdaptiveAveragePool(Resampling[ToSize]):
    preserves_range = True

    def compute_output_size(self, attrs: ToSize, size: Shape) -> Shape:
        return attrs.size

    def build_resample_matrix(self, attrs: ToSize, axis: int, size: Shape) -> ResampleMatrix:
        count = attrs.size[axis]
        edges = np.arange(count + 1) * size[axis]
        starts, stops = edges[:-1] // count, -(-edges[1:] // count)
        return _build_mean_matrix(starts, stops, stops - starts)


_MODES = ("nearest", "bilinear", "bicubic", "bilinear-antialiased", "bicubic-antialiased")


def _evaluate_cubic(distance: Array, a: float) -> Array:
    """Keys's kernel, whose derivative at distance 1 is `a`."""
    t = np.minimum(np.abs(distance), 2)
    weights: Array = np.where(t < 1, (t - 1) * ((a + 2) * t * t - t - 1), a * (t - 1) * (t - 2) ** 2)
    return weights


def _build_filter_matrix(centers: Array, length: int, cubic: bool, width: float | None) -> ResampleMatrix:
    """Without `width`, edge pixels repeat. With it, the kernel is widened against aliasing and cropped to the image."""
    radius = int(np.ceil((2 if cubic else 1) * (width or 1)))
    sources = np.floor(centers).astype(int)[:, None] + np.arange(1 - radius, 1 + radius)
    distances = (sources - centers[:, None]) / (width or 1)
    weights = _evaluate_cubic(distances, -0.5 if width else -0.75) if cubic else np.maximum(1 - np.abs(distances), 0)
    if width:
        weights = weights * ((sources >= 0) & (sources < length))
        weights /= weights.sum(1, keepdims=True)
    targets = np.arange(len(centers)).repeat(2 * radius)
    return ResampleMatrix(targets, sources.clip(0, length - 1).ravel(), weights.ravel())


class ResizeParams(NamedTuple):
    size: Pair
    mode: str  # one of `_MODES`
    align_corners: bool = False
    scales: tuple[float, float] | None = None  # if set, determines the sample coordinates instead of the rounded size


class Interpolate(Resampling[ResizeParams]):
    def compute_output_size(self, attrs: ResizeParams, size: Shape) -> Shape:
        if attrs.mode not in _MODES:
            raise ShapeError(f"interpolate supports the modes {', '.join(_MODES)}, not {attrs.mode!r}.")
        return attrs.size

    def build_resample_matrix(self, attrs: ResizeParams, axis: int, size: Shape) -> ResampleMatrix:
        length, count = size[axis], attrs.size[axis]
        targets = np.arange(count)
        step = 1 / attrs.scales[axis] if attrs.scales else length / count
        if attrs.mode == "nearest":
            # Rounded to float32 as in PyTorch, or a sample on a pixel's edge could fall to the other side.
            sources = (targets.astype(np.float32) * np.float32(step)).astype(int)
            return ResampleMatrix(targets, np.minimum(sources, length - 1), np.ones(count))
        centers = targets * (length - 1) / max(count - 1, 1) if attrs.align_corners else (targets + 0.5) * step - 0.5
        if attrs.mode != "bilinear":
            width = max(step, 1) if attrs.mode.endswith("antialiased") else None
            return _build_filter_matrix(centers, length, attrs.mode.startswith("bicubic"), width)
        centers = np.clip(centers, 0, length - 1)
        lower = centers.astype(int)
        sources = np.concatenate([lower, np.minimum(lower + 1, length - 1)])
        return ResampleMatrix(np.tile(targets, 2), sources, np.concatenate([1 - (centers - lower), centers - lower]))


class PadParams(NamedTuple):
    pad_begin: Pair
    pad_end: Pair
    mode: str  # "reflect", "replicate" or "circular"


class EdgePad(Resampling[PadParams]):
    _NUMPY_MODES = (("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap"))

    def compute_output_size(self, attrs: PadParams, size: Shape) -> Shape:
        if attrs.mode not in dict(self._NUMPY_MODES):
            raise ShapeError(f"pad supports the modes constant, reflect, replicate and circular, not {attrs.mode!r}.")
        for length, *widths in zip(size, attrs.pad_begin, attrs.pad_end, strict=True):
            max_width = {"reflect": length - 1, "circular": length}.get(attrs.mode, max(widths))
            if not 0 <= min(widths) <= max(widths) <= max_width:
                raise ShapeError(f"pad in {attrs.mode} mode can add 0 to {max_width} pixels to {length}, not {widths}.")
        return tuple(map(sum, zip(size, attrs.pad_begin, attrs.pad_end, strict=True)))

    def build_resample_matrix(self, attrs: PadParams, axis: int, size: Shape) -> ResampleMatrix:
        mode: Any = dict(self._NUMPY_MODES)[attrs.mode]
        sources = np.pad(np.arange(size[axis]), (attrs.pad_begin[axis], attrs.pad_end[axis]), mode)
        return ResampleMatrix(np.arange(len(sources)), sources, np.ones(len(sources)))


AVG_POOL = AveragePool("avg_pool")
ADAPTIVE_AVG_POOL = AdaptiveAveragePool("adaptive_avg_pool")
INTERPOLATE = Interpolate("interpolate")
EDGE_PAD = EdgePad("edge_pad")
RESAMPLING_GRAD = ResamplingGrad("resampling_grad")
