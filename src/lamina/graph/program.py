"""Sorts pending nodes, and computes the structural key by which plans are cached."""

from collections.abc import Iterable, Sequence
from itertools import chain, count
from operator import attrgetter
from typing import Any

from lamina.graph.node import SCALAR, Node

_get_sequence_number = attrgetter("sequence_number")
_get_metadata = attrgetter("shape", "dtype", "sequence_number", "module", "device")


class Program:
    """The pending nodes that `outputs` depend on. Two programs with one `key` differ only in `leaves` and `scalars`."""

    __slots__ = ("key", "leaves", "nodes", "outputs", "positions", "scalars")

    def __init__(self, outputs: Iterable[Node]) -> None:
        self.outputs: Sequence[Node] = sorted(set(outputs), key=_get_sequence_number)
        self.nodes = topological_sort(self.outputs)
        # Leaves and scalars are numbered by first use, so that their creation order does not affect the key.
        sources = dict.fromkeys([source for node in self.nodes for source in node.inputs])
        self.leaves = [node for node in sources if node.op is None]
        self.scalars = [node for node in sources if node.op is SCALAR]
        self.positions = dict(zip(chain(self.leaves, self.scalars, self.nodes), count(), strict=False))
        get_position = self.positions.__getitem__
        self.key: tuple[Any, ...] = (
            tuple([node.value.layout for node in self.leaves]),
            tuple([node.dtype for node in self.scalars]),
            tuple(
                [
                    (node.op, node.attrs, node.has_constant_weights, *map(get_position, node.inputs))
                    for node in self.nodes
                ]
            ),
            tuple(map(get_position, self.outputs)),
        )


class DetachedProgram:
    """Detaches a program's outputs from their inputs, so that otherwise unreferenced leaves can be donated.

    It keeps the metadata, but not the nodes, to rebuild the graph if the run fails.
    """

    def __init__(self, program: Program) -> None:
        self._key, self._outputs, self._scalars = program.key, program.outputs, program.scalars
        self._metadata = list(map(_get_metadata, program.positions))

    def detach(self) -> None:
        for node in self._outputs:
            node.inputs = ()

    def reattach(self, storages: Sequence[Any]) -> dict[int, Node]:
        """Rebuilds the graph over the leaves' `storages`. Returns its nodes by sequence number."""
        layouts, _, steps, output_positions = self._key
        outputs, nodes = dict(zip(output_positions, self._outputs, strict=True)), list[Node]()

        def add_node(op: Any, inputs: tuple[Node, ...], attrs: Any, value: Any) -> None:
            shape, dtype, *others = self._metadata[len(nodes)]
            node = outputs.get(len(nodes)) or Node(op, inputs, attrs, shape, dtype, value)
            node.inputs, (node.sequence_number, node.module, node.device) = inputs, others
            nodes.append(node)

        for storage in storages[: len(layouts)]:
            add_node(None, (), None, storage)
        nodes += self._scalars
        for op, attrs, has_constant_weights, *positions in steps:
            add_node(op, tuple([nodes[position] for position in positions]), attrs, None)
            nodes[-1].has_constant_weights = has_constant_weights
        return {node.sequence_number: node for node in nodes}


def topological_sort(outputs: Iterable[Node]) -> list[Node]:
    """Returns the pending nodes that `outputs` depend on, in recording order."""
    visited = {node for node in outputs if node.value is None}
    nodes = list(visited)
    for node in nodes:
        for source in node.inputs:
            if source.value is None and source not in visited:
                visited.add(source)
                nodes.append(source)
    nodes.sort(key=_get_sequence_number)
    return nodes
