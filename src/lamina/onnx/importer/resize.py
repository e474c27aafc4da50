"""The import rule for Resize. PyTorch's conventions use the resampling kernel, and others select pixels by index."""

import math
from collections.abc import Callable

import numpy as np

from lamina.core import Tensor, apply
from lamina.errors import UnsupportedError
from lamina.graph import Array, Shape
from lamina.nn.functional.arguments import restore_rank
from lamina.onnx.importer.graph import OnnxNode
from lamina.onnx.importer.nn_ops import to_images
from lamina.onnx.importer.rules import check_size, register_rule, to_ints, to_tensor
from lamina.ops.indexing import TAKE
from lamina.ops.movement import Axis
from lamina.ops.resampling import INTERPOLATE, ResizeParams

_MAX_SIDE = 2**20
_ROUNDING_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@register_rule("Resize", static=(1, 2, 3))
def _import_resize(
    node: OnnxNode, x: Tensor, roi: Array | None = None, scales: Array | None = None, sizes: Array | None = None
) -> Tensor:
    images, (shape, factors) = to_images(x), _resolve_output(node, x._meta.shape, scales, sizes)
    if shape[:2] != x.shape[:2] or not x.is_floating_point():
        raise UnsupportedError("only the spatial axes of float data can be resized")
    old_size, size, factors = images._meta.shape[2:], (1, *shape[2:])[-2:], (1.0, *factors[2:])[-2:]
    check_size((max(size),), _MAX_SIDE)
    coordinates = [_compute_coordinates(node, *axis) for axis in zip(old_size, size, factors, strict=True)]
    if node.get("mode", "nearest") == "nearest":
        round_coordinates = _ROUNDING_FUNCTIONS[node.get("nearest_mode", "round_prefer_floor")]
        coordinates = [round_coordinates(values.astype(np.float32)) for values in coordinates]
    if params := _find_equivalent_params(node, old_size, size, factors, coordinates):
        return restore_rank(apply(INTERPOLATE, images, attrs=params), x, x.ndim - 2)
    if node.get("mode") == "cubic" or node.get("antialias"):
        raise UnsupportedError("cubic and antialiased resizing are supported only with PyTorch's conventions")
    for axis, values in enumerate(coordinates, 2):
        images = _sample_axis(images, axis, values.clip(0, images.size(axis) - 1))
    return restore_rank(images, x, x.ndim - 2)


def _resolve_output(
    node: OnnxNode, shape: Shape, scales: Array | None, sizes: Array | None
) -> tuple[Shape, tuple[float, ...]]:
    """Returns the output's shape, and each axis's scale factor."""
    axes, output_shape, factors = node.get("axes") or range(len(shape)), list(shape), [1.0] * len(shape)
    if sizes is not None and sizes.size:
        ratios = [size / shape[axis] for axis, size in zip(axes, to_ints(sizes), strict=True)]
        if select_ratio := {"not_larger": min, "not_smaller": max}.get(node.get("keep_aspect_ratio_policy")):
            ratios = [select_ratio(ratios)] * len(ratios)
        for axis, ratio in zip(axes, ratios, strict=True):
            output_shape[axis], factors[axis] = math.floor(shape[axis] * ratio + 0.5), ratio
    else:
        for axis, scale in zip(axes, () if scales is None else scales, strict=True):
            output_shape[axis], factors[axis] = math.floor(np.float32(shape[axis]) * scale), float(scale)
    return tuple(output_shape), tuple(factors)


def _compute_coordinates(node: OnnxNode, length: int, count: int, factor: float) -> Array:
    """The input coordinate of each of `count` outputs."""
    targets = np.arange(count, dtype=np.float64)
    match mode := node.get("coordinate_transformation_mode", "half_pixel"):
        case "half_pixel":
            return (targets + 0.5) / factor - 0.5
        case "pytorch_half_pixel":
            return (targets + 0.5) / factor - 0.5 if count > 1 else targets
        case "half_pixel_symmetric":
            return (targets + 0.5 - count / 2) / factor + length / 2 - 0.5
        case "align_corners":
            return targets * (length - 1) / max(count - 1, 1)
        case "asymmetric":
            return targets / factor
        case "tf_half_pixel_for_nn":
            return (targets + 0.5) / factor
    raise UnsupportedError(f"coordinate_transformation_mode={mode!r:.40} is not supported")


def _find_equivalent_params(
    node: OnnxNode, old_size: Shape, size: Shape, factors: tuple[float, ...], coordinates: list[Array]
) -> ResizeParams | None:
    mode = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}[node.get("mode", "nearest")]
    align_corners = node.get("coordinate_transformation_mode") == "align_corners"
    params = ResizeParams((size[0], size[1]), mode, align_corners and mode != "nearest", (factors[0], factors[1]))
    if mode == "nearest":
        sources = [INTERPOLATE.build_resample_matrix(params, axis, old_size).sources for axis in (0, 1)]
        clipped = [values.clip(0, length - 1) for values, length in zip(coordinates, old_size, strict=True)]
        return params if all(map(np.array_equal, sources, clipped, strict=True)) else None
    is_antialiased = bool(node.get("antialias"))
    cubic_options = node.get("cubic_coeff_a", -0.75), bool(node.get("exclude_outside"))
    if mode == "bicubic" and cubic_options != (-0.5 if is_antialiased else -0.75, is_antialiased):
        return None
    if is_antialiased and (align_corners or not node.get("exclude_outside")):
        return None
    centers = [(np.arange(count) + 0.5) / factor - 0.5 for count, factor in zip(size, factors, strict=True)]
    if not align_corners and not all(map(np.array_equal, centers, coordinates, strict=True)):
        return None
    return params._replace(mode=f"{mode}-antialiased") if is_antialiased else params


def _sample_axis(images: Tensor, axis: int, coordinates: Array) -> Tensor:
    """Interpolates linearly at `coordinates`."""
    lower, upper = (
        apply(TAKE, images, to_tensor(indices.astype(np.int64)), attrs=Axis(axis))
        for indices in (np.floor(coordinates), np.ceil(coordinates))
    )
    fractions = (coordinates % 1).astype(images._meta.dtype).reshape(-1, *[1] * (3 - axis))
    return lower.lerp(upper, to_tensor(fractions)) if fractions.any() else lower
