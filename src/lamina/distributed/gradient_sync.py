"""Averages many tensors over the ranks as one buffer.

The plan that computes the gradients also concatenates them, MPI sums that memory in place, and the optimizer's plan
reads views of it. So the gradients are copied once, and a step is two plans that repeat.
"""

from collections.abc import Sequence

import numpy as np

from lamina.core import Tensor, tensor, wrap_node
from lamina.distributed.process_group import ProcessGroup
from lamina.graph import Node
from lamina.ops.movement import CONCAT, SLICE, Axis, SliceSpec, reshape, zeros_like


def average_gradients(
    process_group: ProcessGroup, parameters: Sequence[Tensor], statistics: Sequence[Tensor], sample_count: int
) -> None:
    """Averages the parameters' gradients and `statistics` over the ranks, weighted by `sample_count`."""
    if process_group.size == 1:
        return
    for dtype in dict.fromkeys([value.dtype for value in (*parameters, *statistics)]):
        same_dtype = [[value for value in values if value.dtype == dtype] for values in (parameters, statistics)]
        _average_same_dtype(process_group, same_dtype[0], same_dtype[1], sample_count)


def _average_same_dtype(
    process_group: ProcessGroup, parameters: list[Tensor], statistics: list[Tensor], sample_count: int
) -> None:
    members = [*parameters, *statistics]
    flat = _flatten_gradients(parameters, statistics)
    on_host = flat.device.type == "cpu"
    # Nothing else holds `flat`, so it may change in place.
    values = flat._read_array() if on_host else flat._read_array().copy()
    (total,) = process_group.all_reduce_scalars(sample_count)
    if sample_count or not total:
        values *= sample_count / total if total else 1 / process_group.size
    else:
        values[:] = 0  # a loss over no samples is NaN
    process_group.all_reduce_array(values)
    buffer = (flat if on_host else tensor(values, device=flat.device))._node

    views, first = [], 0
    for member in members:
        shape, size = member._node.shape, member._node.size
        views.append(reshape(SLICE(buffer, attrs=SliceSpec(((first, size, 1),))), shape))
        first += size
    for parameter, view, used in zip(parameters, views, values[first:].tolist(), strict=False):
        parameter._grad = wrap_node(view) if used else None
    for statistic, view in zip(statistics, views[len(parameters) :], strict=True):
        statistic._assign_value(wrap_node(view))


def _flatten_gradients(parameters: list[Tensor], statistics: list[Tensor]) -> Tensor:
    """The gradients, the statistics, and a 1 for each parameter that has a gradient here.

    Sets each `.grad` to None, so that the gradients need no separate buffers.
    """
    example = (parameters or statistics)[0]
    used = np.array([parameter._grad is not None for parameter in parameters] + [0], example.dtype)  # never empty
    parts: list[Node] = []
    for parameter in parameters:
        parts.append(zeros_like(parameter._node) if parameter._grad is None else parameter._grad._node)
        parameter._grad = None
    parts += [value._node for value in (*statistics, tensor(used, device=example.device))]
    return wrap_node(CONCAT(*[reshape(part, (part.size,)) for part in parts], attrs=Axis(0)))
