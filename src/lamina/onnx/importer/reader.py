"""Parses and validates an ONNX file and its external data. An invalid file raises ValueError."""

import math
import os
import stat
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, ValueInfoProto, defs, helper, numpy_helper

from lamina.capture.serialization import MAX_NODES
from lamina.capture.validation import MAX_AXES
from lamina.errors import UnsupportedError
from lamina.graph import Array, DType
from lamina.onnx.importer.graph import InputInfo, OnnxGraph, OnnxNode

MIN_OPSET, MAX_OPSET = 11, defs.onnx_opset_version()
MAX_FILE_BYTES = 2**31 - 1  # the limit of Protocol Buffers
MAX_WEIGHT_BYTES = 2**33  # including external data
_DEFAULT_DOMAINS = ("", "ai.onnx")
_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_DTYPES: dict[int, DType] = {
    helper.np_dtype_to_tensor_dtype(np.dtype(name)): np.dtype(name)
    for name in ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64")
} | dict.fromkeys(_HALF_TYPES, np.dtype(np.float32))  # the kernels compute in float32


def to_dtype(element_type: int) -> DType:
    """The dtype that represents an ONNX element type."""
    if element_type not in _DTYPES:
        raise UnsupportedError(f"the element type {TensorProto.DataType.Name(element_type)} is not supported")
    return _DTYPES[element_type]


def parse_model(path: Path) -> ModelProto:
    """Reads the file itself, without its external data."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise ValueError(f"its {status.st_size:,} bytes exceed the format's limit of 2 GiB")
    with path.open("rb") as file:
        if (prefix := file.read(64)).startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer, which `git lfs pull` replaces by the model")
        if prefix[:1] != b"\x08":  # the tag of ir_version, the first field
            raise ValueError("it is empty or in another format")
    try:
        model: ModelProto = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise ValueError("it is truncated or damaged") from None
    if max(len(model.graph.node), len(model.graph.initializer)) > MAX_NODES:
        raise ValueError(f"it exceeds the limit of {MAX_NODES:,} nodes or initializers")
    if not model.graph.output:
        raise ValueError("it has no graph with outputs")
    return model


def list_op_types(graph: GraphProto) -> Iterator[str]:
    """Yields the op of each node, also in subgraphs. An op outside the default domain has that domain as a prefix."""
    for node in graph.node:
        yield str(node.op_type) if node.domain in _DEFAULT_DOMAINS else f"{node.domain}::{node.op_type}"
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from list_op_types(attribute.g)


def get_opset(model: ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS]
    if not versions:
        raise ValueError("it declares no opset, so it may be truncated")
    if not MIN_OPSET <= versions[0] <= MAX_OPSET:
        raise UnsupportedError(
            f"it has opset {versions[0]}, and lamina reads {MIN_OPSET} to {MAX_OPSET}. Export it with another "
            "opset_version, or convert it with onnx.version_converter"
        )
    return int(versions[0])


def read_graph(model: ModelProto, directory: Path) -> OnnxGraph:
    """Converts `model`, whose external data is in `directory`."""
    graph, opset, reader = model.graph, get_opset(model), _TensorReader(directory)
    if graph.sparse_initializer:
        raise UnsupportedError("sparse initializers are not supported")
    constants = {tensor.name: reader.read_tensor(tensor) for tensor in graph.initializer}
    inputs = tuple(_read_input(value) for value in graph.input if value.name not in constants)
    defined, nodes = {"", *constants, *[info.name for info in inputs]}, []
    for proto in graph.node:
        attributes = {attribute.name: reader.read_attribute(attribute) for attribute in proto.attribute}
        name = proto.name or next(iter(proto.output), "")
        node = OnnxNode(proto.op_type, str(name), tuple(proto.input), tuple(proto.output), attributes, opset)
        _validate_node(node, defined)
        defined.update(node.outputs)
        nodes.append(node)
    outputs = tuple(value.name for value in graph.output)
    if undefined := [name for name in outputs if not name or name not in defined]:
        raise ValueError(f"no node computes its output {undefined[0]!r:.80}")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return OnnxGraph(inputs, outputs, tuple(nodes), constants, metadata, model.producer_name)


def _validate_node(node: OnnxNode, defined: set[str]) -> None:
    if undefined := [name for name in node.inputs if name not in defined]:
        raise ValueError(f"its {node} reads {undefined[0]!r:.80} before it is computed")
    if not defined.isdisjoint(filter(None, node.outputs)):
        raise ValueError(f"its {node} redefines a value")
    if not defs.has(node.op_type, node.opset):
        raise ValueError(f"opset {node.opset} has no op {node.op_type}")
    schema = defs.get_schema(node.op_type, node.opset)
    has_inputs = schema.min_input <= len(node.inputs) <= schema.max_input and all(node.inputs[: schema.min_input])
    if not has_inputs or not schema.min_output <= len(node.outputs) <= schema.max_output or not node.outputs[0]:
        raise ValueError(f"its {node} has the wrong number of inputs or outputs")
    if unknown := node.attributes.keys() - schema.attributes.keys():
        raise ValueError(f"its {node} has the unknown attribute {unknown.pop()!r:.80}")


def _read_input(value: ValueInfoProto) -> InputInfo:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"its input {value.name!r:.80} is not a tensor")
    tensor_type = value.type.tensor_type
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor_type.shape.dim
    )
    return InputInfo(value.name, sizes if tensor_type.HasField("shape") else None, to_dtype(tensor_type.elem_type).name)


class _TensorReader:
    """Checks each tensor's declared size before it allocates anything."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._byte_count = directory.resolve(), 0

    def read_attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            return self.read_tensor(value)
        return value.decode() if isinstance(value, bytes) else value

    def read_tensor(self, tensor: TensorProto) -> Array:
        dtype, shape = to_dtype(tensor.data_type), tuple(tensor.dims)
        if len(shape) > MAX_AXES or min(shape, default=0) < 0:
            raise ValueError(f"its tensor {tensor.name!r:.80} has an invalid shape")
        self._byte_count += math.prod(shape) * dtype.itemsize
        if self._byte_count > MAX_WEIGHT_BYTES:
            raise ValueError(f"its tensors exceed the limit of {MAX_WEIGHT_BYTES // 2**30} GiB")
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._read_external_data(tensor).astype(dtype, copy=False)
        try:
            return numpy_helper.to_array(tensor).astype(dtype, copy=False)
        except ValueError:
            raise ValueError(f"the data of its tensor {tensor.name!r:.80} does not have shape {shape}") from None

    def _read_external_data(self, tensor: TensorProto) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = fields.get("location", ""), int(fields.get("offset", 0))
        dtype, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims)
        # The text is checked first, since resolving a path on another host would connect to it.
        is_relative = not PureWindowsPath(location).anchor and ".." not in PureWindowsPath(location).parts
        if not is_relative or not (path := (self._directory / location).resolve()).is_relative_to(self._directory):
            raise ValueError(f"its external data {location!r:.200} is, or links to, a file outside its directory")
        if not path.is_file():
            raise ValueError(f"its external data {location!r:.200} is missing from its directory")
        byte_count = count * dtype.itemsize
        with path.open("rb") as file:
            is_complete = 0 <= offset <= os.fstat(file.fileno()).st_size - byte_count
            if not is_complete or int(fields.get("length", byte_count)) != byte_count:
                raise ValueError(f"its external data {location!r:.200} is truncated, or belongs to another model")
            return np.fromfile(file, dtype, count, offset=offset).reshape(tuple(tensor.dims))
