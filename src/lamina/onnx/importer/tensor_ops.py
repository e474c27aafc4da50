"""Import rules for shapes, data movement, indexing and reductions."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from lamina.core import Tensor, apply, einsum
from lamina.core.arguments import normalize_axis
from lamina.core.operands import (
    concat_tensors,
    convert_dtype,
    expand_tensor,
    make_axis_slice,
    narrow_tensor,
    permute_tensor,
    replace_axis,
    reshape_tensor,
)
from lamina.core.tensors.indexing import wrap_negative_indices
from lamina.errors import ShapeError, UnsupportedError
from lamina.graph import Array, Shape
from lamina.nn import functional as F
from lamina.onnx.importer.graph import OnnxNode
from lamina.onnx.importer.rules import MAX_ELEMENTS, MAX_FOLDED_ELEMENTS, check_size, register_rule, to_ints, to_tensor
from lamina.ops.indexing import TAKE
from lamina.ops.movement import SLICE, SLICE_SCATTER, Axis, SliceSpec

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_REDUCTIONS: dict[str, Callable[[Tensor, Any, bool], Tensor]] = {
    "ReduceL1": lambda x, axes, keepdim: x.abs().sum(axes, keepdim),
    "ReduceL2": lambda x, axes, keepdim: x.norm(2, axes, keepdim),
    "ReduceLogSumExp": Tensor.logsumexp,
    "ReduceMax": Tensor.amax,
    "ReduceMean": Tensor.mean,
    "ReduceMin": Tensor.amin,
    "ReduceProd": Tensor.prod,
    "ReduceSum": Tensor.sum,
    "ReduceSumSquare": lambda x, axes, keepdim: x.square().sum(axes, keepdim),
}


def _get_axes(node: OnnxNode, axes: Array | None) -> tuple[int, ...]:
    """Older opsets have an attribute where newer ones have an input."""
    return to_ints(node.get("axes", ()) if axes is None else axes)


@register_rule("Constant")
def _import_constant(node: OnnxNode) -> Array:
    ((kind, value),) = node.attributes.items()
    if kind not in ("value", "value_int", "value_ints", "value_float", "value_floats"):
        raise UnsupportedError(f"{kind} is not supported")
    return np.asarray(value, None if kind == "value" else np.float32 if "float" in kind else np.int64)


@register_rule("Shape", arrays=(0,))
def _import_shape(node: OnnxNode, x: Tensor | Array) -> Array:
    return np.array(tuple(x.shape)[node.get("start") : node.get("end")], np.int64)


@register_rule("Size", arrays=(0,))
def _import_size(node: OnnxNode, x: Tensor | Array) -> Array:
    return np.array(math.prod(x.shape), np.int64)


@register_rule("Range", static=(0, 1, 2))
def _import_range(node: OnnxNode, start: Array, limit: Array, delta: Array) -> Array:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    check_size((count,))
    return np.asarray(start.item() + np.arange(count) * delta.item(), start.dtype)


def _expand_within_limit(x: Tensor, shape: Shape) -> Tensor:
    check_size(shape, MAX_ELEMENTS if x.dtype == np.float32 else MAX_FOLDED_ELEMENTS)  # only float32 ops are lazy
    return expand_tensor(x, shape)


@register_rule("ConstantOfShape", static=(0,))
def _import_constant_of_shape(node: OnnxNode, shape: Array) -> Tensor:
    return _expand_within_limit(to_tensor(node.get("value", np.zeros(1, np.float32)).reshape(())), to_ints(shape))


@register_rule("Expand", static=(1,))
def _import_expand(node: OnnxNode, x: Tensor, shape: Array) -> Tensor:
    return _expand_within_limit(x, np.broadcast_shapes(x._meta.shape, to_ints(shape)))


@register_rule("Tile", static=(1,))
def _import_tile(node: OnnxNode, x: Tensor, repeats: Array) -> Tensor:
    shape = tuple(size * count for size, count in zip(x.shape, to_ints(repeats), strict=True))
    check_size(shape, MAX_ELEMENTS if x.dtype == np.float32 else MAX_FOLDED_ELEMENTS)
    return x.repeat(to_ints(repeats))


@register_rule("Reshape", static=(1,))
def _import_reshape(node: OnnxNode, x: Tensor, shape: Array) -> Tensor:
    sizes = [size if size or node.get("allowzero") else x.size(axis) for axis, size in enumerate(to_ints(shape))]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.numel() // max(-math.prod(sizes), 1)
    return reshape_tensor(x, tuple(sizes))


@register_rule("Flatten")
def _import_flatten(node: OnnxNode, x: Tensor) -> Tensor:
    axis, shape = node.get("axis", 1), x._meta.shape
    return reshape_tensor(x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@register_rule("Squeeze", static=(1,))
def _import_squeeze(node: OnnxNode, x: Tensor, axes: Array | None = None) -> Tensor:
    dropped = [normalize_axis(axis, x.ndim) for axis in _get_axes(node, axes)]
    sizes = [size for axis, size in enumerate(x.shape) if (axis not in dropped if dropped else size != 1)]
    return reshape_tensor(x, tuple(sizes))


@register_rule("Unsqueeze", static=(1,))
def _import_unsqueeze(node: OnnxNode, x: Tensor, axes: Array | None = None) -> Tensor:
    inserted, sizes = _get_axes(node, axes), list(x.shape)
    for axis in sorted(normalize_axis(axis, x.ndim + len(inserted)) for axis in inserted):
        sizes.insert(axis, 1)
    return reshape_tensor(x, tuple(sizes))


@register_rule("Transpose")
def _import_transpose(node: OnnxNode, x: Tensor) -> Tensor:
    return permute_tensor(x, node.get("perm") or range(x.ndim)[::-1])


@register_rule("Concat")
def _import_concat(node: OnnxNode, *parts: Tensor) -> Tensor:
    return concat_tensors(parts, normalize_axis(node.attributes["axis"], parts[0].ndim)) if parts[1:] else parts[0]


@register_rule("Split", static=(1,))
def _import_split(node: OnnxNode, x: Tensor, split: Array | None = None) -> tuple[Tensor, ...]:
    axis, count = normalize_axis(node.get("axis", 0), x.ndim), len(node.outputs)
    length, chunk_size = x.size(axis), -(-x.size(axis) // count)
    even_sizes = [min(chunk_size, max(length - index * chunk_size, 0)) for index in range(count)]
    sizes = to_ints(node.get("split", even_sizes) if split is None else split)
    if sum(sizes) != length or len(sizes) != count:
        raise ShapeError(f"cannot split an axis of size {length} into {count} parts of sizes {sizes}")
    return tuple(narrow_tensor(x, axis, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True))


@register_rule("Slice", static=(1, 2, 3, 4))
def _import_slice(
    node: OnnxNode, x: Tensor, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Tensor:
    full_slices = [(0, size, 1) for size in x.shape]
    slices = list(full_slices)
    columns = range(len(starts)) if axes is None else axes, starts, ends, [1] * len(starts) if steps is None else steps
    for axis, start, end, step in zip(*map(to_ints, columns), strict=True):
        size = x.size(axis)
        indices = range(size)[max(start, -size) : end : step]  # unlike Python, ONNX clamps a low start to index 0
        slices[axis] = (indices.start, len(indices), step if len(indices) > 1 else 1) if indices else (0, 0, 1)
    return x if slices == full_slices else apply(SLICE, x, attrs=SliceSpec(tuple(slices)))


def _wrap_indices(indices: Array, sizes: Any) -> Array:
    if not np.all((-np.asarray(sizes) <= indices) & (indices < sizes)):
        raise ShapeError(f"an index is outside an axis of size {sizes}")
    return np.asarray(indices % sizes, np.int64)


@register_rule("Gather", arrays=(1,))
def _import_gather(node: OnnxNode, x: Tensor, indices: Tensor | Array) -> Tensor:
    axis, shape = normalize_axis(node.get("axis", 0), x.ndim), x._meta.shape
    if isinstance(indices, Tensor):
        taken = x.index_select(axis, wrap_negative_indices(indices, shape[axis]).flatten())
    elif (flat := _wrap_indices(indices, shape[axis]).ravel()).size == 1:
        item = (int(flat[0]), 1, 1) if indices.ndim else int(flat[0])
        taken = apply(SLICE, x, attrs=make_axis_slice(shape, axis, item))
    else:
        taken = apply(TAKE, x, to_tensor(flat), attrs=Axis(axis))
    return reshape_tensor(taken, replace_axis(shape, axis, *indices.shape))


@register_rule("GatherElements", arrays=(1,))
def _import_gather_elements(node: OnnxNode, x: Tensor, indices: Tensor | Array) -> Tensor:
    axis = node.get("axis", 0)
    return x.gather(axis, wrap_negative_indices(to_tensor(indices), x.size(axis)))


def find_slices(indices: Array) -> list[tuple[int, int, int]] | None:
    """The slices that select the same elements as `indices`, of shape (*counts, rank), if it is a regular grid."""
    *counts, rank = indices.shape
    if len(counts) != rank or not indices.size:
        return None
    slices = []
    for axis, count in enumerate(counts):
        coordinates = np.moveaxis(indices[..., axis], axis, -1)
        start = int(coordinates.flat[0])
        step = int(coordinates.flat[1]) - start if count > 1 else 1
        if not step or (coordinates != start + step * np.arange(count)).any():
            return None
        slices.append((start, count, step))
    return slices


@register_rule("ScatterND", static=(1,))
def _import_scatter_nd(node: OnnxNode, x: Tensor, indices: Array, updates: Tensor) -> Tensor:
    """PyTorch exports an assignment to a slice as this op."""
    if node.get("reduction", "none") != "none":
        raise UnsupportedError(f"reduction={node.get('reduction')!r:.40} is not supported")
    shape, rank = x._meta.shape, indices.shape[-1]
    indices = _wrap_indices(indices, shape[:rank])
    if slices := find_slices(indices):
        return apply(SLICE_SCATTER, x, updates, attrs=SliceSpec(tuple(slices)))
    targets, row_count = np.ravel_multi_index(tuple(indices.reshape(-1, rank).T), shape[:rank]), math.prod(shape[:rank])
    check_size((row_count,))
    sources = np.arange(row_count)
    sources[targets] = row_count + np.arange(len(targets))
    rows = [reshape_tensor(x, (row_count, *shape[rank:])), reshape_tensor(updates, (len(targets), *shape[rank:]))]
    return reshape_tensor(apply(TAKE, concat_tensors(rows, 0), to_tensor(sources), attrs=Axis(0)), shape)


@register_rule("SliceScatter")
def _import_slice_scatter(node: OnnxNode, x: Tensor, updates: Tensor) -> Tensor:
    """A ScatterND that spans axis 0. `slices` has the other axes."""
    return apply(SLICE_SCATTER, x, updates, attrs=SliceSpec(((0, len(x), 1), *node.attributes["slices"])))


@register_rule("Pad", static=(1, 2, 3))
def _import_pad(node: OnnxNode, x: Tensor, pads: Array, value: Array | None = None, axes: Array | None = None) -> Any:
    widths, mode = np.zeros((x.ndim, 2), np.int64), node.get("mode", "constant")
    widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    if mode not in ("constant", *_PAD_MODES):
        raise UnsupportedError(f"mode={mode!r:.40} is not supported")
    if not widths.any():
        return x
    check_size(tuple(size + sum(pair) for size, pair in zip(x.shape, widths.tolist(), strict=True)), MAX_ELEMENTS)
    added, removed = widths.clip(min=0), to_ints(widths.clip(max=0)[::-1])
    if mode == "constant":
        y = F.pad(x, to_ints(added[::-1]), value=value.item() if value is not None and value.size else 0)
        return F.pad(y, removed) if any(removed) else y
    x = F.pad(x, removed) if any(removed) else x
    if x.ndim in (3, 4) and x.is_floating_point() and not added[:2].any() and (added.max(1) < x.shape).all():
        return F.pad(x, to_ints(added[:1:-1]), _PAD_MODES[mode])
    for axis in np.flatnonzero(added.any(1)).tolist():
        check_size((x.size(axis) + int(added[axis].sum()),))
        x = apply(TAKE, x, to_tensor(np.pad(np.arange(x.size(axis)), added[axis], mode)), attrs=Axis(axis))
    return x


@register_rule("DepthToSpace")
def _import_depth_to_space(node: OnnxNode, x: Tensor) -> Tensor:
    block, (batch_size, channels, height, width) = node.attributes["blocksize"], x.shape
    if node.get("mode", "DCR") == "CRD":
        return F.pixel_shuffle(x, block)
    blocks = reshape_tensor(x, (batch_size, block, block, channels // block**2, height, width))
    shape = batch_size, channels // block**2, height * block, width * block
    return reshape_tensor(permute_tensor(blocks, (0, 3, 4, 1, 5, 2)), shape)


@register_rule("SpaceToDepth")
def _import_space_to_depth(node: OnnxNode, x: Tensor) -> Tensor:
    block, (batch_size, channels, height, width) = node.attributes["blocksize"], x.shape
    if node.get("mode", "DCR") == "CRD":
        return F.pixel_unshuffle(x, block)
    blocks = reshape_tensor(x, (batch_size, channels, height // block, block, width // block, block))
    shape = batch_size, channels * block**2, height // block, width // block
    return reshape_tensor(permute_tensor(blocks, (0, 3, 5, 1, 2, 4)), shape)


@register_rule(*_REDUCTIONS, static=(1,))
def _import_reduction(node: OnnxNode, x: Tensor, axes: Array | None = None) -> Tensor:
    reduce, dtype, keepdim = _REDUCTIONS[node.op_type], x._meta.dtype, bool(node.get("keepdims", 1))
    reduced = sorted({normalize_axis(axis, x.ndim) for axis in _get_axes(node, axes)})
    if not reduced and node.get("noop_with_empty_axes"):
        return convert_dtype(reduce(x.unsqueeze(-1), -1, False), dtype)
    if not x.numel() and node.op_type in ("ReduceMax", "ReduceMin", "ReduceLogSumExp"):
        raise UnsupportedError("an empty input is not supported")
    return convert_dtype(reduce(x, tuple(reduced) or None, keepdim), dtype)


@register_rule("ArgMax", "ArgMin")
def _import_argmax(node: OnnxNode, x: Tensor) -> Tensor:
    find_index = Tensor.argmax if node.op_type == "ArgMax" else Tensor.argmin
    axis, keepdim = node.get("axis", 0), bool(node.get("keepdims", 1))
    if node.get("select_last_index"):
        return find_index(x.flip(axis), axis, keepdim).neg().add(x.size(axis) - 1)
    return find_index(x, axis, keepdim)


@register_rule("TopK", static=(1,))
def _import_top_k(node: OnnxNode, x: Tensor, k: Array) -> tuple[Tensor, ...]:
    return tuple(x.topk(k.item(), node.get("axis", -1), bool(node.get("largest", 1))))


@register_rule("CumSum", static=(1,))
def _import_cumsum(node: OnnxNode, x: Tensor, axis: Array) -> Tensor:
    dim = normalize_axis(axis.item(), x.ndim)
    terms = x.flip(dim) if node.get("reverse") else x
    if node.get("exclusive"):
        terms = F.pad(terms, (0, 0) * (x.ndim - 1 - dim) + (1, -1))
    sums = terms.cumsum(dim, dtype=x.dtype)
    return sums.flip(dim) if node.get("reverse") else sums


@register_rule("Einsum")
def _import_einsum(node: OnnxNode, *operands: Tensor) -> Tensor:
    return einsum(node.attributes["equation"], *operands)
