"""Compiles a graph to a function on NumPy arrays, and `freeze`, which does so for a module."""

import copy
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from lamina.backends.cpu.plan import CpuExecutable
from lamina.backends.interface import Backend, Executable, PlanExecutable
from lamina.backends.storage import Layout, Storage, pool
from lamina.capture.batch_independence import check_sample_independence
from lamina.capture.graph import Graph
from lamina.capture.tracer import Trace, trace_module
from lamina.concurrency import ForkSafeLock
from lamina.core import scheduler
from lamina.core.devices import get_module_device, resolve_accelerator
from lamina.core.tensor_base import TensorBase
from lamina.cpu_count import get_num_threads
from lamina.errors import CaptureError, ShapeError
from lamina.graph import Array, Program, Shape, context
from lamina.ops.movement import make_alias

_MAX_CACHED_EXECUTABLES = 64
_MAX_ACTIVE_EXECUTABLES = 8  # those that keep their buffers
_compile_lock = ForkSafeLock()  # tracing temporarily rebinds the module's state


def compile_graph(
    graph: Graph, batch_size: int = 1, backend: Backend | None = None, batch_factor: int = 1
) -> Executable:
    """Compiles `graph` with the current values of its tensors, by default for the CPU.

    `batch_size` fixes any symbolic sizes. The executable does not validate the shapes of its inputs. On the CPU it
    rounds as it would with a batch `batch_factor` times as large.
    """
    nodes = graph.instantiate_nodes(batch_size)
    for graph_node, node in zip(graph.nodes, nodes, strict=True):
        if graph_node.op is None:
            scheduler.materialize_node(node)
    inputs, outputs = nodes[: len(graph.input_specs)], [nodes[index] for index in graph.call.results]
    for node in inputs:  # planning reads only the layout
        node.set_value(Storage(Layout.contiguous(node.shape, node.dtype), pool.allocate(0)))
    # A program's outputs are distinct pending nodes, in creation order.
    if outputs != sorted({node for node in outputs if node.value is None}, key=attrgetter("sequence_number")):
        outputs = list(map(make_alias, outputs))
    program = Program(outputs)
    return CpuExecutable(program, inputs, batch_factor) if backend is None else PlanExecutable(backend, program, inputs)


class _Compiled(NamedTuple):
    executable: Executable
    pack_outputs: Callable[[Sequence[Array]], Any]


def _join_rows(outputs: Sequence[Array]) -> Array:
    return np.concatenate([output.reshape(len(output), -1) for output in outputs], 1)


class FrozenModule:
    """The result of `freeze`. Call it with a batch for each input of the module."""

    def __init__(self, module: Any, *, check_independence: bool = True, batch_factor: int = 1) -> None:
        self._check_independence, self._batch_factor = check_independence, batch_factor
        self._module = copy.deepcopy(module)  # values are immutable, so the weights are shared, not copied
        self._accelerator = resolve_accelerator(get_module_device(module))
        self._cached: dict[Hashable, _Compiled] = {}
        self._active: dict[Hashable, _Compiled] = {}

    def __call__(self, *batches: Any) -> Any:
        arrays = [np.asarray(batch) for batch in batches]
        for values in arrays:
            if values.dtype.kind not in "fiub":
                raise ShapeError(f"A frozen model takes an array of real numbers, not of dtype {values.dtype}.")
        accelerator, shapes = self._accelerator, tuple([values.shape for values in arrays])
        key = shapes, accelerator.get_settings() if accelerator else get_num_threads(), context.autocast
        executable, pack_outputs = self._active.get(key) or self._activate_executable(key, shapes)
        return pack_outputs(executable.run(*arrays))

    def _activate_executable(self, key: Hashable, shapes: Sequence[Shape]) -> _Compiled:
        with _compile_lock.lock:
            compiled = self._cached.pop(key, None) or self._compile_module(shapes)
            entries = [*self._cached.items(), (key, compiled)]
            for _, inactive in entries[:-_MAX_ACTIVE_EXECUTABLES]:
                inactive.executable.release_buffers()
            self._cached = dict(entries[-_MAX_CACHED_EXECUTABLES:])
            self._active = dict(entries[-_MAX_ACTIVE_EXECUTABLES:])
        return compiled

    def _compile_module(self, shapes: Sequence[Shape]) -> _Compiled:
        trace = trace_module(self._module, *shapes, single_output=False)
        executable = compile_graph(trace.to_graph(), backend=self._accelerator, batch_factor=self._batch_factor)
        # A result without one row per sample, such as a batch mean, mixes samples by design. So may several inputs.
        is_batch = len(shapes) == 1 and len(shapes[0]) > 1
        if self._check_independence and is_batch and all(x.shape[:1] == shapes[0][:1] for x in trace.outputs):
            try:
                check_sample_independence(trace, lambda batch: _join_rows(executable.run(batch)))
            except CaptureError:
                if self._has_batch_axis(trace):
                    raise
        return _Compiled(executable, trace.pack_outputs)

    def _has_batch_axis(self, trace: Trace) -> bool:
        """Whether doubling axis 0 of the input doubles only axis 0 of the outputs, unlike for a pairwise matrix."""
        batch_size, *sample_shape = trace.inputs[0].shape
        with suppress(ShapeError):
            outputs = trace_module(self._module, (2 * batch_size, *sample_shape), single_output=False).outputs
            return [x.shape for x in outputs] == [(2 * batch_size, *x.shape[1:]) for x in trace.outputs]
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenModule, (self._module,)


def freeze(module: Any) -> FrozenModule:
    """Returns `module` in evaluation mode with its current weights, as a function from a NumPy batch to a NumPy result.

    It runs on the module's device and is thread-safe. The first call with a new shape compiles a plan, and raises
    CaptureError if a sample's row of the result depends on the other samples. Each input is converted to float32. A
    module that returns a tuple, list or dictionary of tensors gives one of arrays.
    """
    if not hasattr(module, "modules") or not all(isinstance(x, TensorBase) for x in module.parameters()):
        raise TypeError(f"freeze takes a lamina module, such as a classifier's .module, not {type(module).__name__}.")
    return FrozenModule(module)
