"""An ONNX graph as plain Python values, which the importer's passes rewrite."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lamina.graph import Array


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """One op. Values are referred to by name, and an omitted input or output is the empty string."""

    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = 0

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r:.80}"

    def __deepcopy__(self, memo: object) -> OnnxNode:
        return self


class InputInfo(NamedTuple):
    """An input of an ONNX model. A free size is None, as is the shape if the file does not state it."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str


@dataclass(frozen=True, eq=False)
class OnnxGraph:
    """`nodes` is in topological order."""

    inputs: tuple[InputInfo, ...]
    outputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    constants: Mapping[str, Array]
    metadata: Mapping[str, str]
    producer: str

    def remove_unused(self) -> OnnxGraph:
        """Returns the graph without the nodes, optional outputs and constants that no output depends on."""
        used, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if not used.isdisjoint(node.outputs):
                used.update(filter(None, node.inputs))
                outputs = (node.outputs[0], *[name if name in used else "" for name in node.outputs[1:]])
                nodes.append(node if outputs == node.outputs else replace(node, outputs=outputs))
        constants = {name: value for name, value in self.constants.items() if name in used}
        return replace(self, nodes=tuple(reversed(nodes)), constants=constants)
