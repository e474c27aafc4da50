"""The tracer: records a module's forward pass without running it and without modifying the module."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from lamina.capture.graph import (
    BATCH_SIZE,
    Call,
    Graph,
    GraphNode,
    Scalar,
    SymbolicInt,
    TensorSpec,
    are_nodes_equal,
    bind_batch_size,
    map_fields,
)
from lamina.core import Tensor, no_grad, scheduler, wrap_node
from lamina.core.devices import get_module_device, resolve_accelerator
from lamina.core.generator import default_generator
from lamina.core.node_ref import NodeRef, make_leaf, retag_device
from lamina.core.tensor_base import TensorBase
from lamina.errors import CaptureError
from lamina.graph import PLACEHOLDER, SCALAR, Array, Node, Op, Shape
from lamina.nn import Module
from lamina.nn.state_dict import get_persistent_tensors
from lamina.ops.movement import make_alias
from lamina.ops.random import UNIFORM

# Two sizes determine an affine function and the third verifies it. Primes, so that no other axis is likely to match.
_BATCH_SIZES = (11, 13, 131)

type SetMode = Callable[[Module], object]


def _take_sequence_number() -> int:
    return TensorSpec(()).make_placeholder().sequence_number


@dataclass
class _Frame:
    """One module call. `start` and `stop` bound the sequence numbers of its nodes."""

    path: str
    arguments: list[Node]
    start: int = field(default_factory=_take_sequence_number)
    stop: float = math.inf
    results: list[Node] = field(default_factory=list)
    children: list[_Frame] = field(default_factory=list)


class Trace:
    """One forward pass at fixed shapes, as pending nodes. Nodes older than the inputs count as constants."""

    def __init__(self, inputs: list[Node], state: dict[Node, tuple[str, TensorBase]], keep_unused: bool) -> None:
        self.inputs, self.outputs = inputs, list[Node]()
        self.pack_outputs: Callable[[Sequence[Any]], Any] = tuple  # arranges values as the module did its outputs
        # In topological order. A node loses its op, attributes and inputs if the module reads its value.
        self.ops: dict[Node, tuple[Op[Any], Any, tuple[Node, ...]]] = {}
        self._state, self._keep_unused = state, keep_unused
        self._stack = [_Frame("", inputs)]
        self._thread_id = threading.get_ident()  # other threads may be running the same module

    @property
    def output(self) -> Node:
        (output,) = self.outputs
        return output

    def _collect_ops(self, results: list[Node]) -> None:
        stack, start = list(results), self._stack[0].start
        while stack:
            node = stack.pop()
            if node.sequence_number > start and node.op and node.value is None and node not in self.ops:
                self.ops[node] = node.op, node.attrs, node.inputs
                stack += node.inputs

    def _enter_call(self, path: str, module: Module, arguments: Any) -> None:
        if threading.get_ident() == self._thread_id:
            self._stack.append(_Frame(path, _get_nodes(arguments)))

    def _exit_call(self, path: str, module: Module, arguments: Any, result: Any) -> None:
        if threading.get_ident() == self._thread_id:
            while (frame := self._stack.pop()).path != path:
                pass  # a call that raised an exception, which its caller caught
            frame.stop, frame.results = _take_sequence_number(), _get_nodes(result)
            self._stack[-1].children.append(frame)
            if self._keep_unused:
                self._collect_ops(frame.results)

    def _set_outputs(self, outputs: list[Node]) -> None:
        self.outputs = outputs
        self._collect_ops(outputs)
        self.ops = dict(sorted(self.ops.items(), key=lambda item: item[0].sequence_number))

    def to_graph(self) -> Graph:
        """Returns the graph at the traced shapes."""
        nodes = [GraphNode(PLACEHOLDER)] * len(self.inputs)
        indices = {node: index for index, node in enumerate(self.inputs)}
        tensors = dict(self._state.values())

        def get_index(node: Node) -> int:
            if node not in indices:
                indices[node] = len(nodes)
                if node.op is SCALAR:
                    nodes.append(GraphNode(SCALAR, Scalar(node.value, node.dtype.name)))
                else:
                    name, tensor = self._state.get(node) or (f".constant{len(nodes)}", wrap_node(node))
                    nodes.append(GraphNode(None, name))
                    tensors[name] = tensor
            return indices[node]

        blank_key = make_leaf(np.zeros(2, np.int64))  # each run of the graph draws a new random key
        for node, (op, attrs, inputs) in self.ops.items():
            input_indices = tuple(map(get_index, [blank_key] if op is UNIFORM else inputs))
            indices[node] = len(nodes)
            nodes.append(GraphNode(op, attrs, input_indices))
        unassigned = deque(self.ops)

        def take_ops(stop: float) -> Iterator[int]:
            while unassigned and unassigned[0].sequence_number < stop:
                yield indices[unassigned.popleft()]

        def get_indices(values: list[Node]) -> tuple[int, ...]:
            return tuple(get_index(x) for x in values if self._keep_unused or x in self.ops or x in self.inputs)

        def build_body(frame: _Frame) -> tuple[int | Call, ...]:
            items: list[int | Call] = []
            for child in frame.children:
                items += take_ops(child.start)
                body, results = build_body(child), get_indices(child.results)
                items += [Call(child.path, get_indices(child.arguments), results, body)] if results else body
            return (*items, *take_ops(frame.stop))

        call = Call("", get_indices(self.inputs), tuple(map(get_index, self.outputs)), build_body(self._stack[0]))
        return Graph(tuple(TensorSpec(x.shape, x.dtype.name) for x in self.inputs), tuple(nodes), call, tensors)


def trace_module(
    module: Module,
    *inputs: Shape | TensorSpec | Array,
    single_output: bool = True,
    record_modules: bool = False,
    keep_unused: bool = False,
    set_mode: SetMode | None = None,
) -> Trace:
    """Records `module` in evaluation mode. An input is a float32 shape, a spec, or an array that the module may read.

    Without `single_output`, the module may return a tuple, list or dictionary of tensors. `record_modules` adds
    module calls and tensor names to the graph. `keep_unused` is for analysis: it also records the ops of calls whose
    results are unused, and accepts random ops and any return value. `set_mode(module)` replaces `module.eval()`; the
    module may then draw random numbers, but not update its state.
    """
    allow_random = keep_unused or set_mode is not None
    name, accelerator = type(module).__name__, resolve_accelerator(get_module_device(module))
    scope = scheduler.capture_scope(has_free_batch_size=record_modules and not keep_unused)
    with scope, isolate_module(module, set_mode, restore_rng=allow_random), ExitStack() as hooks:
        state = _alias_state(module) if record_modules else {}
        state_nodes = _get_state_nodes(module) if set_mode else None
        trace = Trace([retag_device(_make_input(x), accelerator) for x in inputs], state, keep_unused)
        for path, layer in module.named_modules() if record_modules else ():
            if path:
                # For analysis, the ops of a user's pre-hook belong to the hooked layer.
                enter = partial(trace._enter_call, path)
                hooks.enter_context(layer.register_forward_pre_hook(enter, prepend=keep_unused))
                hooks.enter_context(layer.register_forward_hook(partial(trace._exit_call, path)))
        with no_grad():
            result = module(*map(wrap_node, trace.inputs))
        trace._set_outputs(_get_nodes(result))
        trace.pack_outputs = _make_packer(result)
        if state_nodes is not None and state_nodes != _get_state_nodes(module):
            raise CaptureError(f"{name} updates a parameter or buffer in its forward pass, which a graph cannot store.")
    values = [result] if single_output else flatten_result(result)
    if not keep_unused and not (values and all(isinstance(value, TensorBase) for value in values)):
        raise CaptureError(
            f"{name} returns {type(result).__name__} in evaluation mode, not one tensor"
            f"{'' if single_output else ' or a flat collection of tensors'}. "
            "Wrap it in a module that returns only the result that you need."
        )
    if not allow_random and (node := next((node for node in trace.ops if node.op is UNIFORM), None)):
        raise CaptureError(
            f"{type(node.module).__name__} draws random numbers in evaluation mode, so it has no fixed result. "
            "If it calls F.dropout, pass training=self.training."
        )
    return trace


def capture_graph(
    module: Module, *inputs: Sequence[int] | TensorSpec, single_output: bool = True, set_mode: SetMode | None = None
) -> Graph:
    """Records `module` for any batch size. Raises CaptureError if it has no fixed graph.

    An input is the shape of one float32 sample, or a spec that may contain `BATCH_SIZE`. Options are `trace_module`'s.
    """
    specs = tuple(x if isinstance(x, TensorSpec) else TensorSpec((BATCH_SIZE, *x)) for x in inputs)
    # Tensors that the module creates and caches on its first call are constants in the later traces.
    trace_module(module, *bind_batch_size(specs, 2), single_output=single_output)
    trace = partial(trace_module, module, single_output=single_output, record_modules=True, set_mode=set_mode)
    graphs: list[Graph] = []
    for batch_size in _BATCH_SIZES:
        graphs.append(graph := trace(*bind_batch_size(specs, batch_size)).to_graph())
        if any(graph.nodes[index].is_constant for index in graph.call.results):
            raise CaptureError(
                f"The result of {type(module).__name__} does not depend on its input. Check its forward."
            )
        _check_same_structure(graphs[0], graph)
    nodes = tuple(map(_generalize_node, zip(*[graph.nodes for graph in graphs], strict=True)))
    return replace(graphs[0], input_specs=specs, nodes=nodes)


def matches_graph(module: Module, graph: Graph, batch_size: int) -> bool:
    """Whether `graph`, the capture of `module`, is also its trace at `batch_size`."""
    specs, nodes = bind_batch_size((graph.input_specs, graph.nodes), batch_size)
    trace = trace_module(module, *specs, single_output=len(graph.call.results) == 1, record_modules=True)
    return trace.to_graph().equals(replace(graph, input_specs=specs, nodes=nodes))


@contextmanager
def isolate_module(module: Module, set_mode: SetMode | None = None, *, restore_rng: bool = True) -> Iterator[None]:
    """Sets evaluation mode, or calls `set_mode`. On exit, restores the modes, parameters and buffers of `module`."""
    modes = [(layer, layer.training) for layer in module.modules()]
    tables: list[tuple[Any, Any]] = [
        (x, dict(x)) for layer, _ in modes for x in (layer._parameters, layer._buffers) if x
    ]
    refs = [(tensor, tensor._ref) for _, saved in tables for tensor in saved.values() if tensor is not None]
    rng_state = default_generator.get_state() if restore_rng else None
    try:
        (set_mode or type(module).eval)(module)
        copies = {ref: NodeRef(ref.node) for _, ref in refs}
        for tensor, ref in refs:
            tensor._ref = copies[ref]
        yield
    finally:
        if rng_state is not None:
            default_generator.set_state(rng_state)
        for tensor, ref in refs:
            tensor._ref = ref
        for table, saved in tables:
            table.update(saved)
        for layer, training in modes:
            layer.training = training


@contextmanager
def freeze_parameters(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Clears requires_grad, and restores it on exit."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad = False
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad = True


def flatten_result(result: Any) -> Sequence[Any]:
    """Returns the items of a tuple, list or dictionary, or any other value as the only item."""
    if isinstance(result, dict):
        return list(result.values())
    return result if isinstance(result, tuple | list) else [result]


def _make_packer(result: Any) -> Callable[[Sequence[Any]], Any]:
    """Returns the inverse of `flatten_result` for `result`. It references no tensor."""
    if isinstance(result, dict):
        keys = list(result)
        return lambda values: dict(zip(keys, values, strict=True))
    if isinstance(result, tuple | list):
        return getattr(type(result), "_make", list if isinstance(result, list) else tuple)
    return itemgetter(0)


def _get_nodes(values: Any) -> list[Node]:
    return [value._node for value in flatten_result(values) if isinstance(value, TensorBase)]


def _get_state_nodes(module: Module) -> list[Node]:
    return _get_nodes([*module.parameters(), *module.buffers()])


def _make_input(source: Shape | TensorSpec | Array) -> Node:
    if isinstance(source, np.ndarray):
        return make_alias(make_leaf(source))
    return (source if isinstance(source, TensorSpec) else TensorSpec(tuple(source))).make_placeholder()


def _alias_state(module: Module) -> dict[Node, tuple[str, TensorBase]]:
    """Rebinds each parameter and buffer to an alias. Returns its name and original value by alias.

    Without aliases, two parameters could share a node, and a slice of one would run eagerly and lose its name.
    """
    state: dict[Node, tuple[str, TensorBase]] = {}
    for name, tensor in get_persistent_tensors(module).items():
        if (node := tensor._node) not in state:
            tensor._ref.rebind(make_alias(node))
            state[tensor._node] = name, wrap_node(node)
    return state


def _check_same_structure(first: Graph, second: Graph) -> None:
    """Raises CaptureError unless two traces of one module differ only in sizes and scalars."""
    if first.structure != second.structure:
        raise CaptureError(
            "The module runs different ops for different batch sizes, or from one call to the next, so it has no "
            "fixed graph. Process the whole batch at once: no loop over its samples, and no `if` on its size."
        )
    for name, tensor in first.constants.items():
        if not are_nodes_equal(node := tensor._node, second.tensors[name]._node):
            if node.dtype.kind == "i":
                raise CaptureError(
                    "The module uses an index tensor that changes with the batch size, so it has no fixed graph. "
                    "scatter creates one, as does arange(len(x)). Apply them to the module's result instead, or use "
                    "gather with an index that depends on the input."
                )
            raise CaptureError(
                f"The module creates a tensor of shape {node.shape} that changes with the batch size, or from "
                "one call to the next, so it has no fixed graph. Create it for one sample and let it broadcast."
            )


def _generalize_node(versions: Sequence[GraphNode]) -> GraphNode:
    """Merges a node's versions at `_BATCH_SIZES` into one with symbolic attributes."""
    node = versions[0]
    if all(version.attrs == node.attrs for version in versions):
        return node
    try:
        return node._replace(attrs=map_fields(_fit_affine, *[version.attrs for version in versions]))
    except TypeError, ValueError, OverflowError:
        raise CaptureError(
            f"The attributes of the module's {node.op} are not affine in the batch size: {node.attrs} at batch size "
            f"{_BATCH_SIZES[0]}, {versions[-1].attrs} at {_BATCH_SIZES[-1]}. Process each sample identically."
        ) from None


def _fit_affine(*values: Any) -> Any:
    """Returns the common value, or the `SymbolicInt` that gives `values`. Raises ValueError if there is none."""
    if all(value == values[0] or (value != value and values[0] != values[0]) for value in values):
        return values[0]
    coefficient = (values[-1] - values[0]) / (_BATCH_SIZES[-1] - _BATCH_SIZES[0])
    if is_integer := all(isinstance(value, int | np.integer) for value in values):
        coefficient = round(coefficient)
    symbolic = SymbolicInt(coefficient, values[0] - coefficient * _BATCH_SIZES[0])
    for batch_size, value in zip(_BATCH_SIZES, values, strict=True):
        if not math.isclose(bind_batch_size(symbolic, batch_size), value, rel_tol=0 if is_integer else 1e-9):
            raise ValueError
    return symbolic
