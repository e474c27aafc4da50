"""The XLA device: compiles a program into one executable, and launches it asynchronously."""

import functools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamina.backends.reference import as_array, compute_node
from lamina.backends.storage import Storage, count_external_references
from lamina.backends.xla.buffers import DeviceLayout, DeviceStorage, LostStorage, borrow_host_array, is_mirrored
from lamina.backends.xla.nn_ops import uses_bf16
from lamina.backends.xla.rules import RULES, OpCall, Rule, Settings, Value, to_channels_last
from lamina.backends.xla.tensor_ops import make_offsets_dynamic
from lamina.concurrency import defer_sigint
from lamina.errors import UnsupportedError
from lamina.graph import OPS, SCALAR, Array, DType, Node, Op, Program
from lamina.ops.convolution import CONV, CONV_INPUT_GRAD
from lamina.ops.elementwise import ADD, Activation
from lamina.ops.movement import CONCAT, EXPAND
from lamina.ops.normalization import BATCH_NORM, BATCH_NORM_GRAD
from lamina.ops.pooling import MAX_POOL, MAX_POOL_GRAD

_MAX_VARIANTS = 4  # of one plan, which differ in their donated buffers
COMPILER_OPTIONS: dict[str, Any] = {}  # XLA's, for every program; the tests trade speed for compile time here
Donors = tuple[int, ...]
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory")
_ACTIVATIONS = [op for op in OPS.values() if isinstance(op, Activation)]
_ACTIVATION_GRADS = [op.partials[0].op for op in _ACTIVATIONS if op.partials[0]]
# Between convolutions these compute in float32 and store bfloat16, which halves memory traffic.
_BF16_IF_ANY_INPUT = {*_ACTIVATIONS, *_ACTIVATION_GRADS, BATCH_NORM, BATCH_NORM_GRAD, MAX_POOL, MAX_POOL_GRAD}
_BF16_IF_ALL_INPUTS = {ADD, CONCAT}


def get_rule(op: Op[Any]) -> Rule:
    if rule := RULES.find_rule(op):
        return rule
    raise UnsupportedError(f"The op {op.name} runs only on the CPU. Move its inputs there with .cpu().")


def _is_stored_as_bf16(call: OpCall, is_bf16: Sequence[bool]) -> bool:
    if call.op in (CONV, CONV_INPUT_GRAD):
        return uses_bf16(call)
    return all(is_bf16) if call.op in _BF16_IF_ALL_INPUTS else call.op in _BF16_IF_ANY_INPUT and any(is_bf16)


def _lower_node(call: OpCall, inputs: Sequence[Value]) -> Value:
    """Returns the node's value in its physical layout and storage dtype."""
    if not math.prod(call.shape):
        return to_channels_last(jnp.zeros(call.shape, call.dtype))
    is_bf16 = [x.dtype == jnp.bfloat16 for x in inputs]
    inputs = [x.astype(jnp.float32) if is_narrow else x for x, is_narrow in zip(inputs, is_bf16, strict=True)]
    result = get_rule(call.op)(call._replace(is_bf16=is_bf16[0]), *inputs)
    return result.astype(jnp.bfloat16 if _is_stored_as_bf16(call, is_bf16) else call.dtype)


def _get_layout(node: Node) -> DeviceLayout:
    return DeviceLayout(node.shape, node.dtype, len(node.shape) == 4)


def _find_output_aliases(program: Program) -> dict[int, int]:
    """Maps each leaf whose last reader is an output of the same layout, such as a weight update, to that output."""
    last_reader = {source: node for node in program.nodes for source in node.inputs}
    unclaimed = {node: index for index, node in enumerate(program.outputs) if node.size and node.dtype.kind == "f"}
    return {
        index: unclaimed.pop(reader)
        for index, leaf in enumerate(program.leaves)
        if (reader := last_reader[leaf]) in unclaimed
        and isinstance(leaf.value, DeviceStorage)
        and leaf.value.layout == _get_layout(reader)
    }


class XlaPlan:
    def __init__(self, program: Program, device: XlaDevice, settings: Settings) -> None:
        slots = program.positions
        self.device, self.size = device, len(program.nodes)
        self.aliases = _find_output_aliases(program)
        self.layouts = list(map(_get_layout, program.outputs))
        self._outputs = [slots[node] for node in program.outputs]
        self._is_nhwc = [isinstance(x.value, DeviceStorage) and x.value.layout.channels_last for x in program.leaves]
        self._scalar_groups: dict[DType, list[int]] = {}
        for index, node in enumerate(program.scalars):
            self._scalar_groups.setdefault(node.dtype, []).append(index)
        self._steps = [
            (OpCall(node.op, node.attrs, node.shape, node.dtype, settings), [slots[x] for x in node.inputs])
            for node in program.nodes
        ]
        for call, _ in self._steps:
            get_rule(call.op)  # rejects an unknown op before any input is donated
        self._options = COMPILER_OPTIONS | ({"xla_gpu_deterministic_ops": True} if settings.deterministic else {})
        self.variants: dict[Donors, Any] = {}
        self.verified: set[Donors] = set()  # the variants that have run to completion

    def start(self, leaves: list[Any], scalars: list[float]) -> XlaRun:
        # One transfer per dtype, regardless of the number of scalars.
        packed = [_pack_scalars([scalars[i] for i in group], dtype) for dtype, group in self._scalar_groups.items()]
        return XlaRun(self, leaves, packed)

    def select_donors(self, free: Donors) -> Donors:
        """Selects which of the unreferenced leaves `free` to donate. Each new selection needs a compilation."""
        if free in self.variants or len(self.variants) < _MAX_VARIANTS:
            return free
        return max(filter(set(free).issuperset, self.variants), key=len, default=())

    def get_or_compile_executable(self, donors: Donors, arguments: tuple[Any, ...]) -> Any:
        if donors not in self.variants:
            sharding = jax.sharding.make_single_device_sharding(self.device.target)  # type: ignore[no-untyped-call]
            function = jax.jit(functools.partial(self._trace_program, donors), donate_argnums=0, out_shardings=sharding)
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                self.variants[donors] = function.lower(*arguments).compile(self._options)
        return self.variants[donors]

    def _trace_program(
        self, donors: Donors, donated: list[Value], kept: list[Value], packed: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """The aliased outputs come first, in the order of `donors`, since JAX pairs buffers of one shape by order."""
        leaves = _merge_lists(donors, donated, kept)
        values = [x if is_nhwc else to_channels_last(x) for x, is_nhwc in zip(leaves, self._is_nhwc, strict=True)]
        scalars = {
            index: vector[offset]
            for vector, group in zip(packed, self._scalar_groups.values(), strict=True)
            for offset, index in enumerate(group)
        }
        values += [scalars[index] for index in range(len(scalars))]
        for call, inputs in self._steps:
            values.append(_lower_node(call, [values[slot] for slot in inputs]))
        results = [values[slot].astype(layout.dtype) for slot, layout in zip(self._outputs, self.layouts, strict=True)]
        return _split_list([self.aliases[donor] for donor in donors], results)


def _pack_scalars(scalars: list[float], dtype: DType) -> Array:
    if dtype.kind == "f":
        return as_array(np.array(scalars, np.float64), dtype)
    return np.array([as_array(scalar, dtype) for scalar in scalars])  # float64 would round large integers


def _split_list(indices: Sequence[int], items: list[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the items at `indices`, and the others."""
    selected = set(indices)
    return [items[index] for index in indices], [item for index, item in enumerate(items) if index not in selected]


def _merge_lists(indices: Sequence[int], selected: list[Any], others: list[Any]) -> list[Any]:
    """The inverse of `_split_list`."""
    by_index, rest = dict(zip(indices, selected, strict=True)), iter(others)
    return [by_index[index] if index in by_index else next(rest) for index in range(len(selected) + len(others))]


class XlaRun:
    def __init__(self, plan: XlaPlan, leaves: list[Any], packed: list[Array]) -> None:
        self._plan, self._leaves, self._packed = plan, leaves, packed
        self._results: list[DeviceStorage] = []
        self.donates = bool(plan.aliases)

    def has_overwritten_inputs(self) -> bool:
        return any(self._leaves[index].is_deleted() for index in self._plan.aliases)

    def finish(self) -> Sequence[DeviceStorage]:
        """Returns once the work is queued. Reading a result waits for it."""
        if not self._results:
            try:
                with jax.enable_x64(True):  # for this thread and this block only
                    self._launch_executable()
            except Exception as error:
                if not self._results and self.has_overwritten_inputs():  # a retry would block all later work
                    self._results = [LostStorage(x, None, str(error)) for x in self._plan.layouts]
                if isinstance(error, jax.errors.JaxRuntimeError) and _OUT_OF_MEMORY.search(str(error)):
                    raise MemoryError(
                        f"{self._plan.device} is out of memory. Use a smaller batch or smaller images. XLA: {error}"
                    ) from None
                raise
        return self._results

    def _launch_executable(self) -> None:
        plan, device = self._plan, self._plan.device
        donors = plan.select_donors(tuple([i for i in plan.aliases if not count_external_references(self._leaves, i)]))
        inputs = [x.get_buffer() if isinstance(x, DeviceStorage) else borrow_host_array(x) for x in self._leaves]
        donated, kept = _split_list(donors, inputs)
        executable = plan.get_or_compile_executable(donors, (donated, kept, self._packed))
        if is_first_run := donors not in plan.verified:
            # XLA may report a failed allocation only when a result is read, after it has consumed the donated buffers.
            donated = jax.device_put(donated, may_alias=False)
        with defer_sigint():  # otherwise the old weights could be donated before the new ones are stored
            buffers = _merge_lists([plan.aliases[donor] for donor in donors], *executable(donated, kept, self._packed))
            if is_first_run:
                jax.block_until_ready(buffers)  # type: ignore[no-untyped-call]
                plan.verified.add(donors)
            self._results = [DeviceStorage(a, device.target, b) for a, b in zip(plan.layouts, buffers, strict=True)]
            device.last_result = buffers[-1]


class XlaDevice:
    def __init__(self, kind: str, index: int, target: Any) -> None:
        self.kind, self.index, self.target = kind, index, target
        self.last_result: Any = None  # a result of the last run, which ends after all earlier ones

    def store(self, values: Storage) -> DeviceStorage:
        return DeviceStorage.from_host(values, self.target)

    def prepare(self, node: Node, is_capturing: bool) -> None:
        if is_mirrored(node.size, node.dtype) and all(map(_is_on_host, node.inputs)):
            node.set_value(self.store(compute_node(node)))
        elif not is_capturing:
            make_offsets_dynamic(node)

    def prepare_update(self, target: Node) -> None:
        """Stores a weight or new optimizer state as a step would, so the first step needs no program of its own."""
        if target.dtype.kind != "f":
            return
        if target.op is EXPAND and target.inputs[0].op is SCALAR:
            values = np.broadcast_to(as_array(target.inputs[0].value, target.dtype), target.shape)
            target.set_value(DeviceStorage.from_array(values, self.target))
        elif isinstance(target.value, DeviceStorage) and target.value.layout != _get_layout(target):
            target.set_value(DeviceStorage.from_array(target.value.array(), self.target))

    def get_settings(self) -> Hashable:
        return Settings.from_flags()

    def __call__(self, program: Program) -> XlaPlan:
        return XlaPlan(program, self, Settings.from_flags())

    def wait(self) -> None:
        if self.last_result is not None and not self.last_result.is_deleted():
            self.last_result.block_until_ready()

    def describe(self) -> tuple[str, dict[str, int]]:
        return self.target.device_kind, self.target.memory_stats() or {}

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"


def _is_on_host(node: Node) -> bool:
    return node.value.mirror is not None if isinstance(node.value, DeviceStorage) else node.value is not None
