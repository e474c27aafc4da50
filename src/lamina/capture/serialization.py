"""The records of a model file that describe the network: its modules, its state and its graphs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from types import NoneType
from typing import Any, NamedTuple

from lamina.capture.graph import Call, Graph, GraphNode, Scalar, SymbolicInt, TensorSpec
from lamina.capture.graph_module import GraphModule, ModuleBinding, SharedGraph, make_graph_module
from lamina.capture.stored_names import FIELD_NAMES, IGNORED_FIELDS, OP_NAMES, PYTHON_OP_NAMES
from lamina.capture.training_mode import BATCH_NORM_CLASSES, BatchNormSettings, TrainingMode, infer_training_mode
from lamina.capture.validation import MAX_NESTING, is_storable, validate_graph
from lamina.core import Tensor
from lamina.errors import CaptureError
from lamina.graph import OPS, PLACEHOLDER, SCALAR, Op
from lamina.nn import Dropout, Module, Parameter
from lamina.nn.state_dict import get_persistent_tensors
from lamina.ops.random import UNIFORM
from lamina.records import RecordCodec

MAX_NODES = 200_000  # also the limit on modules and tensors; a 1,001-layer ResNet has about 8,000 nodes
_TENSOR_OP_NAME = "tensor"
_CODEC = RecordCodec(FIELD_NAMES, IGNORED_FIELDS)
_ATTRS_CODEC = replace(_CODEC, max_length=64, symbolic_type=SymbolicInt)


class UnknownOpError(ValueError):
    """A valid record may name an op of a later version, or one that its author defined."""


class MemberRecord(NamedTuple):
    """A module, parameter or buffer."""

    path: str
    kind: str  # a module's class name; for a tensor `parameter`, `frozen` or `buffer`
    same_as: str | None = None  # the first path of a shared member


class NodeRecord(NamedTuple):
    op: str
    attrs: Any
    inputs: tuple[int, ...]


class GraphRecord(NamedTuple):
    """The `network` key of a model file. The file's other keys determine the input specs."""

    modules: tuple[MemberRecord, ...]  # parents first
    state: tuple[MemberRecord, ...]
    steps: tuple[NodeRecord, ...]
    call: Call


class TrainingRecord(NamedTuple):
    """The `training` key of a model file. `call` is None if the evaluation graph serves both modes."""

    batch_norms: tuple[BatchNormSettings, ...]
    steps: tuple[NodeRecord, ...]
    call: Call | None
    error: str | None


def serialize_module(module: Module, graph: Graph) -> Any:
    """Returns the JSON value of the `GraphRecord` of `module`, whose capture is `graph`."""
    if custom_ops := [op for op in graph.ops if not is_storable(op)]:
        raise CaptureError(
            f"The module uses the custom op {custom_ops[0].name}, and a model file stores no code. Write it with "
            "lamina's operations, or save only the weights with lamina.save(module.state_dict(), path)."
        )
    first_paths: dict[int, str] = {}

    def make_record(path: str, kind: str, identity: object) -> MemberRecord:
        first_path = first_paths.setdefault(id(identity), path)
        return MemberRecord(path, kind, None if first_path == path else first_path)

    modules = [make_record(path, _get_class_name(x), x) for path, x in module.named_modules(remove_duplicate=False)]
    state = [make_record(path, _get_tensor_kind(x), x._ref) for path, x in get_persistent_tensors(module).items()]
    return _CODEC.encode(GraphRecord(tuple(modules), tuple(state), _encode_nodes(graph), graph.call))


def serialize_training_mode(mode: TrainingMode) -> Any:
    """Returns the JSON value of the `TrainingRecord` of `mode`."""
    nodes, call = (_encode_nodes(mode.graph), mode.graph.call) if mode.graph else ((), None)
    return _CODEC.encode(TrainingRecord(mode.batch_norms, nodes, call, mode.error))


def _encode_nodes(graph: Graph) -> tuple[NodeRecord, ...]:
    return tuple(
        NodeRecord(OP_NAMES.get(op.name, op.name) if op else _TENSOR_OP_NAME, attrs, inputs)
        for op, attrs, inputs in graph.nodes
    )


def _get_class_name(module: Module) -> str:
    name = type(module).__name__
    return name if name.isidentifier() else "Module"


def _get_tensor_kind(tensor: Tensor) -> str:
    return "buffer" if not isinstance(tensor, Parameter) else "parameter" if tensor.requires_grad else "frozen"


def deserialize_module(
    network: Any, training: Any, input_specs: tuple[TensorSpec, ...], tensors: Mapping[str, Any]
) -> tuple[GraphModule, Graph]:
    """Returns the module, in evaluation mode, and its graph. An invalid record raises ValueError, among others.

    `network` is from `serialize_module`, and `training` from `serialize_training_mode` or None for an older file.
    """
    if max(len(network[key]) for key in ("modules", "state", "steps")) > MAX_NODES:
        raise ValueError(f"it exceeds the limit of {MAX_NODES:,} nodes, modules or tensors")
    record: GraphRecord = _CODEC.decode(GraphRecord, network, "network")
    graph = Graph(input_specs, tuple(map(_decode_node, record.steps)), record.call, tensors)
    graphs = [shared := SharedGraph(graph, validate_graph(graph))]
    kinds = {member.path: member.kind for member in record.modules if member.same_as is None}
    mode, dropout = infer_training_mode(kinds, graph) if training is None else (_decode_training(training, graph), {})
    shared.training_error = mode.error
    if mode.graph:
        shared.training_graph = SharedGraph(mode.graph, validate_graph(mode.graph))
        graphs.append(shared.training_graph)
    layers: dict[str, Module] = {path: Dropout(probability) for path, probability in dropout.items()}
    layers |= {entry.path: _make_batch_norm(kinds[entry.path], entry, tensors) for entry in mode.batch_norms}
    modules = _build_modules(record.modules, graphs, layers)
    root = modules[""]
    if not isinstance(root, GraphModule):
        raise ValueError("its root module is a BatchNorm layer")
    for mode_graph in graphs:
        mode_graph.root = root
        for path in layers:
            _check_layer_calls(mode_graph, path, tensors.get(f"{path}.running_mean"))
    _register_state(record.state, modules, tensors)
    refs = {name: tensor._ref for name, tensor in get_persistent_tensors(root).items()}
    for name in {node.attrs for x in graphs for node in x.nodes if node.op is None} - shared.constants.keys():
        if refs.get(name) is not tensors[name]._ref:
            raise ValueError(f"it uses the tensor {name!r:.80} without declaring it")
    return root.eval(), graph


def _decode_training(training: Any, graph: Graph) -> TrainingMode:
    if max(len(training[key]) for key in ("batch_norms", "steps")) > MAX_NODES:
        raise ValueError(f"its training mode exceeds the limit of {MAX_NODES:,} nodes or layers")
    record: TrainingRecord = _CODEC.decode(TrainingRecord, training, "training")
    nodes = tuple(_decode_node(node, allow_random=True) for node in record.steps)
    training_graph = replace(graph, nodes=nodes, call=record.call) if record.call else None
    return TrainingMode(record.batch_norms, training_graph, record.error and record.error[:200])


def _decode_node(record: NodeRecord, *, allow_random: bool = False) -> GraphNode:
    if record.op == _TENSOR_OP_NAME:
        return GraphNode(None, _CODEC.decode(str, record.attrs, "tensor.attrs"))
    op: Op[Any] | None = OPS.get(PYTHON_OP_NAMES.get(record.op, record.op))
    if op is None or not (op in (SCALAR, PLACEHOLDER) or is_storable(op) or (allow_random and op is UNIFORM)):
        raise UnknownOpError(f"it uses the op {record.op!r:.80}, which this version of lamina does not have")
    attrs_type = Scalar if op is SCALAR else op.attrs_type
    # An op that had no attributes may have gained some with defaults.
    attrs = {} if attrs_type and record.attrs is None else record.attrs
    return GraphNode(op, _ATTRS_CODEC.decode(attrs_type or NoneType, attrs, f"{record.op}.attrs"), record.inputs)


def _make_batch_norm(kind: str, settings: BatchNormSettings, tensors: Mapping[str, Any]) -> Module:
    """Its buffers are placeholders, and it has no parameters, until `_register_state` runs."""
    (channel_count,) = tensors[f"{settings.path}.running_mean"].shape
    layer = BATCH_NORM_CLASSES[kind](channel_count, settings.eps, settings.momentum, affine=False)
    layer.affine = f"{settings.path}.weight" in tensors
    return layer


def _check_layer_calls(graph: SharedGraph, path: str, running_mean: Any) -> None:
    """An `nn` layer replaces the nodes of its recorded calls, so it must produce their shapes."""
    for call in graph.calls.get(path, ()):
        shapes = [graph.shapes[index] for index in (*call.arguments, *call.results)]
        if (
            len(call.arguments) != 1
            or shapes != shapes[:1] * 2
            or (running_mean is not None and shapes[0][1:2] != running_mean.shape)
        ):
            raise ValueError(f"its layer {path!r:.80} does not match the shapes of its call")


def _build_modules(
    members: Iterable[MemberRecord], graphs: list[SharedGraph], layers: Mapping[str, Module]
) -> dict[str, Module]:
    """Builds the module tree, with a `GraphModule` at each path that is not in `layers`."""
    modules: dict[str, Module] = {}
    for path, kind, same_as in members:
        if not kind.isidentifier() or len(kind) > 200 or path in modules or path.count(".") > MAX_NESTING:
            raise ValueError(f"it has an invalid module at {path!r:.80}")
        if same_as is not None or path in layers:
            modules[path] = layers[path] if same_as is None else modules[same_as]
        else:
            modules[path] = module = make_graph_module(kind)
            module._binding = ModuleBinding(graphs[0], path)
        if path:
            parent, _, name = path.rpartition(".")
            modules[parent].add_module(name, modules[path])
    # Shared modules could otherwise form a cycle, or a tree far larger than the file.
    tree = dict(islice(modules[""].named_modules(remove_duplicate=False), len(modules) + 1))
    if tree != modules or not all(graph.calls.keys() <= modules.keys() for graph in graphs):
        raise ValueError("its module tree does not match network.modules")
    return modules


def _register_state(members: Iterable[MemberRecord], modules: Mapping[str, Module], tensors: Mapping[str, Any]) -> None:
    state: dict[str, Tensor] = {}
    for path, kind, same_as in members:
        parent, _, name = path.rpartition(".")
        value = tensors[path] if same_as is None else state[same_as]
        if kind == "buffer":
            modules[parent].register_buffer(name, value.detach())
        else:
            value = value if isinstance(value, Parameter) else Parameter(value, kind == "parameter")
            modules[parent].register_parameter(name, value)
        state[path] = value
