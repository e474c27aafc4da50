"""Traces a module at many input sizes, so that a consumer can express each size in its graph through the others."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lamina.capture.graph import Graph, TensorSpec, are_nodes_equal
from lamina.capture.tracer import trace_module
from lamina.errors import CaptureError, ShapeError
from lamina.nn import Module

_TRACE_COUNT, _MAX_TRACE_COUNT = 16, 160
_ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64, 128)  # a U-Net may accept only multiples of its total stride
_MAX_EXCEPTION_COUNT = 3


class SizeTraces(NamedTuple):
    graphs: list[Graph]
    """They have one structure: that with the most ops."""
    exceptions: list[tuple[TensorSpec, ...]]
    """Inputs for which the module runs other ops, as when it skips a padding of zero. The caller must verify them."""


def capture_free_sizes(
    module: Module, specs: Sequence[TensorSpec], example: Mapping[str, int], batch_name: str | None
) -> SizeTraces:
    """A free size in `specs` is a name, for which `example` has a value that the module accepts."""
    example_graph = _trace_at(module, specs, example)
    for alignment in _ALIGNMENTS:
        try:
            groups = _collect_traces(module, specs, example, batch_name, alignment)
            break
        except ShapeError as error:
            cause = error
    else:
        raise CaptureError(
            f"The module rejects other sizes of its free axes: {cause}\nExport it at a fixed size, or give axes that "
            "must have equal sizes the same name."
        )
    graphs = _select_longest(groups)
    if len(graphs) < _TRACE_COUNT:
        raise CaptureError("The module runs different ops at different input sizes. Export it at a fixed size.")
    for name, constant in graphs[0].constants.items():
        if not all(are_nodes_equal(constant._node, graph.tensors[name]._node) for graph in graphs):
            raise CaptureError(
                f"The module creates a tensor, such as a coordinate grid, of shape {tuple(constant.shape)} that "
                "changes with the input's size. Export it at a fixed size."
            )
    others = {example_graph.structure: [example_graph]}
    others |= {structure: group for structure, group in groups.items() if structure not in others}
    others.pop(graphs[0].structure)
    return SizeTraces(graphs, [group[0].input_specs for group in others.values()][:_MAX_EXCEPTION_COUNT])


def _trace_at(module: Module, specs: Sequence[TensorSpec], sizes: Mapping[str, int]) -> Graph:
    inputs = [spec._replace(shape=tuple(sizes.get(size, size) for size in spec.shape)) for spec in specs]
    return trace_module(module, *inputs, single_output=False, record_modules=True).to_graph()


def _select_longest(groups: Mapping[Hashable, list[Graph]]) -> list[Graph]:
    return max(groups.values(), key=lambda graphs: (len(graphs[0].nodes), len(graphs)), default=[])


def _collect_traces(
    module: Module, specs: Sequence[TensorSpec], example: Mapping[str, int], batch_name: str | None, alignment: int
) -> dict[Hashable, list[Graph]]:
    """Groups traces by structure. Their sizes exceed those of `example` by random multiples of `alignment`."""
    groups, rng = defaultdict[Hashable, list[Graph]](list), np.random.default_rng(0)
    for _ in range(_MAX_TRACE_COUNT):
        sizes = {
            name: size + alignment * int(rng.integers(1, max(256 // alignment, 8))) for name, size in example.items()
        }
        graph = _trace_at(module, specs, sizes | ({batch_name: int(rng.integers(2, 8))} if batch_name else {}))
        groups[graph.structure].append(graph)
        if len(_select_longest(groups)) == _TRACE_COUNT:
            break
    return groups
