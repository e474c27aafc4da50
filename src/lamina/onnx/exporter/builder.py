"""Builds an ONNX model node by node, and holds the table of export rules."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import groupby
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from lamina.capture.graph import BATCH_SIZE, TensorSpec, map_fields
from lamina.errors import ModelError
from lamina.graph import SCALAR, Array, DType, Node, OpKind, RuleTable
from lamina.onnx.exporter.sizes import VaryingSize, find_expression, merge_values, require_constant

MIN_OPSET, DEFAULT_OPSET = 13, 20  # 20 is the first with Gelu
_MAX_FILE_BYTES = 2**31 - 2**24  # Protocol Buffers are limited to 2 GiB


class Builder:
    """Refers to values by name. `inputs` are those of the model, and a free size in them is `BATCH_SIZE` or a name."""

    def __init__(
        self, inputs: Mapping[str, TensorSpec], opset: int = DEFAULT_OPSET, *, folds_batch_norm: bool = True
    ) -> None:
        self._inputs, self.opset, self.folds_batch_norm = inputs, opset, folds_batch_norm
        self._nodes: list[NodeProto] = []
        self._constants: dict[str, Array] = {}
        self._input_axes: dict[VaryingSize, tuple[str, int]] = {}  # a value and an axis that has each size
        self._other_axes: dict[VaryingSize, tuple[str, int]] = {}
        self._size_names: dict[VaryingSize, str] = {}

    def __call__(self, op_type: str, *inputs: str, output_count: int = 1, name: str = "", **attributes: Any) -> str:
        """Adds a node, and returns the name of its last output."""
        return self.add_node(op_type, inputs, attributes, output_count, name)

    def add_node(
        self, op_type: str, inputs: Sequence[str], attributes: Mapping[str, Any], output_count: int = 1, name: str = ""
    ) -> str:
        require_constant(list(attributes.values()))
        names = [name] if name else [f"/{op_type}_{len(self._nodes)}_{index}" for index in range(output_count)]
        self._nodes.append(helper.make_node(op_type, inputs, names, names[-1], **attributes))
        return names[-1]

    def add_constant(self, values: Any, dtype: Any, name: str = "") -> str:
        name = name or f"/constant_{len(self._constants)}"
        with np.errstate(all="ignore"):
            self._constants[name] = np.asarray(values).astype(dtype, copy=False)
        return name

    def add_cast(self, x: str, dtype: DType | str) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_reduction(self, op_type: str, x: str, axes: Sequence[int], keepdims: bool = True) -> str:
        if not axes:
            return x
        if self.opset < 18 and op_type != "ReduceSum":
            return self(op_type, x, axes=axes, keepdims=int(keepdims))
        return self(op_type, x, self.add_ints(axes), keepdims=int(keepdims))

    def record_shape(self, name: str, shape: Iterable[Any], *, is_input: bool = False) -> None:
        """Makes the free sizes of a value available. The latest value serves, as Shape on a fusible one splits it."""
        axes = self._input_axes if is_input else self._other_axes
        axes.update((size, (name, axis)) for axis, size in enumerate(shape) if isinstance(size, VaryingSize))

    def add_ints(self, values: Iterable[Any]) -> str:
        """Adds an int64 vector, whose elements may be `VaryingSize`."""
        parts: list[str] = []
        for is_free, group in groupby(values, lambda value: isinstance(value, VaryingSize)):
            sizes = list(group)
            parts += map(self._add_size, sizes) if is_free else [self.add_constant(sizes, np.int64)]
        return self("Concat", *parts, axis=0) if parts[1:] else parts[0] if parts else self.add_constant([], np.int64)

    def add_scalar(self, value: float | VaryingSize, dtype: DType) -> str:
        if not isinstance(value, VaryingSize):
            return self.add_constant(value, dtype)
        return self.add_cast(self("Squeeze", self._add_size(value)), dtype)

    def _add_size(self, size: VaryingSize) -> str:
        """Adds a vector of one element: int64, or float64 unless every value is an integer."""
        if size not in self._size_names:
            if source := self._input_axes.get(size) or self._other_axes.get(size):
                self._size_names[size] = self("Gather", self("Shape", source[0]), self.add_ints(source[1:]))
            else:
                self._size_names[size] = self._add_expression(size)
        return self._size_names[size]

    def _add_expression(self, size: VaryingSize) -> str:
        is_integer = all(float(value).is_integer() for value in size.values)
        target = VaryingSize(tuple(map(int, size.values))) if is_integer else size
        op_type, sizes, *numbers = find_expression(target, list(self._input_axes | self._other_axes))
        result = reduce(partial(self, op_type), map(self._add_size, sizes))
        result = result if is_integer else self.add_cast(result, "float64")
        for step, number, neutral in zip(("Mul", "Add", "Div"), numbers, (1, 0, 1), strict=True):
            if number != neutral:
                result = self(step, result, self.add_constant(number, np.int64 if is_integer else np.float64))
        return result

    def build_model(self, name: str, outputs: Mapping[str, TensorSpec], description: str = "") -> ModelProto:
        """Leaves out the nodes and constants that no output depends on, such as the parts of a composite op."""
        used, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if not used.isdisjoint(node.output):
                used.update(node.input)
                nodes.append(node)
        constants = {key: values for key, values in self._constants.items() if key in used}
        if sum(values.nbytes for values in constants.values()) > _MAX_FILE_BYTES:
            raise ModelError("The weights exceed 2 GiB, the size limit of an ONNX file. Export a smaller model.")
        input_infos, output_infos = ([_make_value_info(*x) for x in specs.items()] for specs in (self._inputs, outputs))
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(
            helper.make_graph(nodes[::-1], name, input_infos, output_infos),
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="lamina",
            doc_string=description,
        )
        model.graph.initializer.extend(numpy_helper.from_array(values, key) for key, values in constants.items())
        return model


def _make_value_info(name: str, spec: TensorSpec) -> Any:
    shape = ["batch" if size == BATCH_SIZE else size if isinstance(size, int | str) else None for size in spec.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)), shape)


@dataclass
class ExportState:
    """What is known about the nodes of the first trace."""

    variants: dict[Node, tuple[Node, ...]]  # the same node in each trace
    consumer_counts: Counter[Node]
    names: dict[Node, str] = field(default_factory=dict)
    arrays: dict[Node, Array] = field(default_factory=dict)  # of the stored tensors


@dataclass(frozen=True)
class RuleContext:
    """One graph node, as its export rule sees it."""

    node: Node  # in the first trace: the source of dtypes and of sizes that cannot vary
    inputs: list[str]
    state: ExportState

    @property
    def variants(self) -> tuple[Node, ...]:
        return self.state.variants[self.node]

    @property
    def attrs(self) -> Any:
        """The op's attributes, which may contain a `VaryingSize`."""
        return self.merge(lambda node: node.attrs)

    @property
    def input_shape(self) -> Any:
        return self.merge(lambda node: node.inputs[0].shape)

    def merge(self, function: Callable[[Node], Any]) -> Any:
        """Applies `function` to the node in each trace. Numbers that differ in the results become a `VaryingSize`."""
        return map_fields(merge_values, *map(function, self.variants))

    def get_name(self, node: Node) -> str:
        return self.state.names[node]

    def has_one_consumer(self, node: Node) -> bool:
        return self.state.consumer_counts[node] == 1

    def get_array(self, node: Node) -> Array | None:
        """The value of a stored tensor, of a constant scalar, or of a view of either."""
        if node.op is SCALAR:
            is_constant = len({variant.value for variant in self.state.variants[node]}) == 1
            return np.asarray(node.value, node.dtype) if is_constant else None
        if node.op and node.kind is OpKind.VIEW and (source := self.get_array(node.inputs[0])) is not None:
            is_constant = len({variant.attrs for variant in self.state.variants[node]}) == 1
            return node.op.compute_reference(node.attrs, source) if is_constant else None
        return self.state.arrays.get(node)

    def export_layer(self, onnx: Builder, layer: Node, weights: Sequence[str]) -> str:
        """Exports an earlier convolution or linear op again, with another weight and bias."""
        assert layer.op is not None
        return RULES[layer.op](onnx, replace(self, node=layer, inputs=[self.get_name(layer.inputs[0]), *weights]))


RULES = RuleTable[Callable[[Builder, RuleContext], str]]()
