"""Receptive fields: which pixels of the input each op's result can depend on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lamina.graph import Node, OpKind
from lamina.ops.convolution import CONV_INPUT_GRAD
from lamina.ops.movement import CONCAT, EXPAND, PERMUTE, RESHAPE, SLICE, SLICE_SCATTER, Axes
from lamina.ops.resampling import AVG_POOL, EDGE_PAD, Resampling


class AxisReceptiveField(NamedTuple):
    """Along one input axis, output position `i` depends on `size` pixels around `center + i * stride`."""

    axis: int | None  # of the result; None once the positions have been pooled or flattened
    size: float = 1
    stride: float = 1
    center: float = 0

    def get_input_slice(self, position: int, length: int) -> slice:
        """The pixels that `position` depends on, in an input axis of size `length`."""
        if self.axis is None:
            return slice(0, length)
        first = round(self.center + position * self.stride - (self.size - 1) / 2)
        return slice(min(max(first, 0), length - 1), max(first + math.ceil(self.size), 1))

    def _apply_window(self, window: float, step: float, offset: float) -> AxisReceptiveField:
        """The field after a sliding window with stride `step`, whose first window is centered at `offset`."""
        return AxisReceptiveField(
            self.axis, self.size + (window - 1) * self.stride, self.stride * step, self.center + offset * self.stride
        )

    def _pool_axis(self, length: int) -> AxisReceptiveField:
        return self._apply_window(length, 1, (length - 1) / 2)._replace(axis=None)


type ReceptiveField = tuple[AxisReceptiveField, ...]  # one for each spatial axis of the input


def compute_receptive_fields(source: Node, ops: Sequence[Node]) -> dict[Node, ReceptiveField]:
    """Returns the receptive field of the input `source`, and of each of `ops` that depends on it."""
    fields = {source: tuple(AxisReceptiveField(axis) for axis in range(2, len(source.shape)))}
    for node in ops:
        candidates = [[_propagate_field(node, x, field) for field in fields[x]] for x in node.inputs if x in fields]
        if candidates:
            fields[node] = tuple(map(_merge_fields, zip(*candidates, strict=True)))
    return fields


def _merge_fields(fields: Sequence[AxisReceptiveField]) -> AxisReceptiveField:
    spatial = [field for field in fields if field.axis is not None]
    widest = max(fields, key=lambda field: field.size)
    if not spatial:
        return widest
    low, high = min(x.center - x.size / 2 for x in spatial), max(x.center + x.size / 2 for x in spatial)
    return spatial[0]._replace(size=max(high - low, widest.size), center=(low + high) / 2)


def _propagate_field(node: Node, source: Node, field: AxisReceptiveField) -> AxisReceptiveField:
    if field.axis is None:
        return field
    if node.op and node.op.kind is OpKind.SPATIAL:
        result = _propagate_window_op(node, source, field, field.axis - 2) if field.axis > 1 else None
    else:
        result = _propagate_other_op(node, source, field, field.axis)
    return result or field._pool_axis(source.shape[field.axis])  # any other op may mix every position


def _propagate_window_op(node: Node, source: Node, field: AxisReceptiveField, spatial_axis: int) -> AxisReceptiveField:
    op, attrs = node.op, node.attrs
    if op is EDGE_PAD:
        return field._apply_window(1, 1, -attrs.pad_begin[spatial_axis])
    if op is AVG_POOL:
        window, step, padding = attrs.kernel[spatial_axis], attrs.stride[spatial_axis], attrs.padding[spatial_axis]
        return field._apply_window(window, step, (window - 1) / 2 - padding)
    if isinstance(op, Resampling):
        matrix = op.build_resample_matrix(attrs, spatial_axis, source.shape[2:])
        ratio = source.shape[2 + spatial_axis] / node.shape[2 + spatial_axis]
        tap_count = int(np.bincount(matrix.targets[matrix.weights != 0]).max())
        result = field._apply_window(tap_count, ratio, (ratio - 1) / 2)
        return result if node.shape[2 + spatial_axis] > 1 or ratio == 1 else result._replace(axis=None)
    window, step = attrs.get_effective_kernel_size(spatial_axis), attrs.stride[spatial_axis]
    offset = (window - 1) / 2 - attrs.pad_begin[spatial_axis]
    if op is CONV_INPUT_GRAD:
        return field._apply_window(math.ceil(window / step), 1 / step, -offset / step)
    return field._apply_window(window, step, offset)


def _propagate_other_op(node: Node, source: Node, field: AxisReceptiveField, axis: int) -> AxisReceptiveField | None:
    op, attrs, length = node.op, node.attrs, source.shape[axis]
    if op is PERMUTE:
        return field._replace(axis=attrs.axes.index(axis))
    if op is RESHAPE:
        outer_size = math.prod(source.shape[:axis])
        matches = [i for i, size in enumerate(node.shape) if size == length and math.prod(node.shape[:i]) == outer_size]
        return field._replace(axis=matches[-1]) if matches and matches[-1] > 1 else None
    if op is SLICE or (op is SLICE_SCATTER and source is node.inputs[1]):
        item = attrs.slices[axis] if axis < len(attrs.slices) else (0, length, 1)
        dropped_count = sum(isinstance(earlier, int) for earlier in attrs.slices[:axis])
        if isinstance(item, int) or item[2] < 0 or (op is SLICE_SCATTER and len(source.shape) != len(node.shape)):
            return None
        if op is SLICE_SCATTER:
            return field._apply_window(1, 1 / item[2], -item[0] / item[2])
        return field._apply_window(1, item[2], item[0])._replace(axis=axis - dropped_count)
    axis += len(node.shape) - len(source.shape)
    if (op and op.kind in (OpKind.ELEMENTWISE, OpKind.POINTWISE)) or op in (CONCAT, EXPAND, SLICE_SCATTER):
        return field._replace(axis=axis) if node.shape[axis] == length else None
    if isinstance(attrs, Axes) and field.axis not in attrs.axes:
        return field._replace(axis=axis)
    return None
