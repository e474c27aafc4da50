"""Checks that a module's output for one sample does not depend on the other samples of its batch."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from lamina.capture.tracer import Trace
from lamina.errors import CaptureError
from lamina.graph import SCALAR, Array, Node, OpKind
from lamina.ops.indexing import ARGMAX, ARGSORT, TAKE, TOP_K
from lamina.ops.matmul import MATMUL
from lamina.ops.movement import CONCAT, EXPAND, PERMUTE, RESHAPE, SLICE, SLICE_SCATTER
from lamina.ops.normalization import BATCH_MOMENTS, MOMENTS
from lamina.ops.reduction import CUMSUM

_TOLERANCE = 1e-3  # relative to the largest output; covers float32 sums in another order
_REMEDY = "Compute each sample separately: use GroupNorm or running statistics, and do not reduce over axis 0."


def check_sample_independence(trace: Trace, run: Callable[[Array], Array]) -> None:
    """Raises CaptureError if a row of the traced output depends on another row of the input, or on its own index.

    `run` evaluates the trace, which has one input. It is called only if static analysis is inconclusive.
    """
    shape = trace.inputs[0].shape
    if shape[0] < 2 or prove_independence(trace.inputs, trace.ops, trace.outputs):
        return
    rng = np.random.default_rng(0)
    batch = rng.standard_normal(shape, np.float32)
    expected = run(batch)
    is_independent = are_outputs_close(run(np.roll(batch, 1, 0)), np.roll(expected, 1, 0))
    for scale in 0, 100:
        scaled = batch * np.float32(scale)
        scaled[0] = batch[0]
        is_independent &= are_outputs_close(run(scaled)[0], expected[0])
    if not is_independent:
        raise CaptureError(f"The module's output for one sample depends on the other samples in its batch. {_REMEDY}")


def are_outputs_close(actual: Array, expected: Array) -> bool:
    """Whether two outputs of a network differ by no more than rounding."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    tolerance = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance, equal_nan=True)


def prove_independence(inputs: Sequence[Node], ops: Iterable[Node], outputs: Iterable[Node]) -> bool:
    """Propagates the batch axis from axis 0 of `inputs`, through `ops`, to `outputs`. False means inconclusive."""
    batch_size = inputs[0].shape[0]
    # For each node that depends on the input: the axis that holds one block per sample, or None if unknown.
    batch_axes: dict[Node, int | None] = dict.fromkeys(inputs, 0)
    for node in ops:
        if any(source in batch_axes for source in node.inputs):
            batch_axes[node] = _propagate_batch_axis(node, batch_axes, batch_size)
    return all(batch_axes.get(output) == 0 for output in outputs)


def _propagate_batch_axis(node: Node, batch_axes: Mapping[Node, int | None], batch_size: int) -> int | None:
    op, first = node.op, node.inputs[0]
    assert op is not None
    if op is EXPAND or (op.kind in (OpKind.ELEMENTWISE, OpKind.POINTWISE) and not op.is_per_sample):
        return _broadcast_batch_axis(node, batch_axes)
    if op is SLICE_SCATTER:  # an update that spans the batch axis, on a uniform base (padding) or on the batch
        slices, axis = node.attrs.slices, batch_axes.get(node.inputs[1])
        if axis is None or any(isinstance(item, int) for item in slices[: axis + 1]):
            return None
        is_uniform = first.op is EXPAND and first.inputs[0].op is SCALAR
        is_whole = slices[axis : axis + 1] in ((), ((0, node.shape[axis], 1),))
        return axis if is_whole and (is_uniform or batch_axes.get(first) == axis) else None
    if (axis := batch_axes.get(first)) is None:
        return None
    if op is CONCAT:
        return axis if node.attrs.axis != axis and all(batch_axes.get(x) == axis for x in node.inputs) else None
    if op in (TAKE, ARGMAX, ARGSORT, TOP_K, CUMSUM):
        return axis if node.attrs.axis != axis and not any(x in batch_axes for x in node.inputs[1:]) else None
    if op is MATMUL:  # rows times a constant matrix, or one product for each sample
        other = node.inputs[1]
        is_separable = batch_axes.get(other) == 0 if len(other.shape) == 3 else other not in batch_axes
        return 0 if axis == 0 and is_separable else None
    if op.is_per_sample:
        return 0 if axis == 0 and not any(x in batch_axes for x in node.inputs[1:]) else None
    if op is BATCH_MOMENTS and axis != 1:
        raise CaptureError(
            f"{type(node.module).__name__} normalizes by the statistics of its batch in evaluation mode, so the output "
            "for one sample depends on the others. Use track_running_stats=True, or GroupNorm."
        )
    if op.kind is OpKind.REDUCTION and len(node.inputs) == 1:
        if axis in node.attrs.axes:
            raise CaptureError(
                f"{type(node.module).__name__} reduces over the batch axis ({op}), so the output for one sample "
                f"depends on the others. {_REMEDY}"
            )
        return axis + (op is MOMENTS)
    if op is PERMUTE:
        return int(node.attrs.axes.index(axis))
    if op is RESHAPE:
        outer_size = math.prod(first.shape[:axis])
        for index, size in enumerate(node.shape):
            if math.prod(node.shape[:index]) == outer_size and size % batch_size == 0:
                return index
    if op is SLICE and node.attrs.slices[axis : axis + 1] in ((), ((0, first.shape[axis], 1),)):
        return axis - sum(isinstance(item, int) for item in node.attrs.slices[:axis])
    return None


def _broadcast_batch_axis(node: Node, batch_axes: Mapping[Node, int | None]) -> int | None:
    """The batch axis that all operands share. A constant must be broadcast along it."""
    rank = len(node.shape)
    axes = {
        None if (axis := batch_axes[x]) is None else axis + rank - len(x.shape) for x in node.inputs if x in batch_axes
    }
    if len(axes) > 1 or (axis := axes.pop()) is None:
        return None
    for source in node.inputs:
        while source not in batch_axes and source.op is EXPAND:
            source = source.inputs[0]
        if source not in batch_axes and (index := axis - rank + len(source.shape)) >= 0 and source.shape[index] > 1:
            return None
    return axis
