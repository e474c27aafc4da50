"""Decides when pending nodes run and which of their values are kept."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from lamina.backends import xla
from lamina.backends.interface import Backend, Plan, Run
from lamina.backends.reference import as_array
from lamina.concurrency import ForkSafeLock
from lamina.core.undo_log import UndoLog
from lamina.cpu_count import get_num_threads
from lamina.errors import CaptureError
from lamina.graph import ANY_DEVICE, PLACEHOLDER, SCALAR, Array, Node, Program, context
from lamina.graph.program import DetachedProgram, topological_sort

MAX_PENDING_NODES = 1 << 15  # above one step of a 1,001-layer ResNet
MAX_PENDING_BYTES = 1 << 28  # of new data, which pending nodes may be keeping alive
MAX_CACHED_PLANS = 64
MAX_CACHED_STEPS = 1 << 15


class LiveRoot(Protocol):
    """An object that keeps pending values alive: a tensor's node reference, or a tape entry."""

    def get_live_nodes(self) -> Iterable[Node]: ...


def _compile_cpu_plan(program: Program) -> Plan:
    from lamina.backends.cpu.plan import CpuPlan  # imported lazily, so that building a model loads no compiler

    return CpuPlan(program)


class _Execution(NamedTuple):
    run: Run
    outputs: Sequence[Node]
    storages: list[Any]  # the run's own list of inputs, so that it adds no reference to them
    detached: DetachedProgram | None  # if the run donates buffers
    undo_log: UndoLog | None


_run_lock = ForkSafeLock()
_plans: OrderedDict[Hashable, Plan] = OrderedDict()
_unfinished_runs: list[_Execution] = []


def register_root(root: LiveRoot) -> None:
    roots = context.live_roots
    roots.append(weakref.ref(root))
    if len(roots) > MAX_PENDING_NODES:
        synchronize()


def add_pending_bytes(nbytes: int) -> None:
    context.new_bytes += nbytes
    if context.new_bytes > MAX_PENDING_BYTES:
        synchronize()


def mark_step(marker: Hashable) -> None:
    """Flushes the pending graph when `marker` occurs a second time, so that each iteration has the same plan key."""
    if marker in context.step_markers:
        synchronize()
    context.step_markers.add(marker)
    context.phase += 1


def _get_undo_log(device: Any) -> UndoLog:
    undo_log: UndoLog = context.undo_logs.get(device) or context.undo_logs.setdefault(device, UndoLog())
    return undo_log


def log_binding(ref: Any, previous: Node, node: Node) -> None:
    """Records that `ref` changes from `previous` to the pending `node`."""
    if not context.is_capturing and node.device is not ANY_DEVICE:
        _get_undo_log(node.device).add_binding(ref, previous, context.phase)


def mark_step_state(node: Node, *undo: Callable[[], object]) -> None:
    """Marks `node` as a gradient or a state update. If it fails, `undo` is called and its dependents are restored."""
    context.phase += 1
    if node.value is None and not context.is_capturing and node.device is not ANY_DEVICE:
        _get_undo_log(node.device).add_step_state(node, undo)


def synchronize() -> None:
    """Runs this thread's pending graph. A GPU may still be executing it on return: see `cuda.synchronize`."""
    if context.is_capturing:
        return
    if xla.open_devices:
        for device in list(xla.open_devices.values()):
            _run_nodes(_pop_live_nodes_on_device(device), device)
    _run_nodes(_pop_live_nodes_on_device(None) if xla.open_devices else _pop_live_nodes())


def materialize_node(node: Node) -> None:
    if node.value is not None:
        return
    device = None if node.device is ANY_DEVICE else node.device
    if context.is_capturing:
        _run_nodes([node], device)
    else:
        _run_nodes([node, *(_pop_live_nodes_on_device(device) if xla.open_devices else _pop_live_nodes())], device)


def read_node(node: Node) -> Array:
    """The node's value as a NumPy view. Copy it to keep it: it is valid only while the node is held."""
    if node.op is SCALAR:
        return as_array(node.value, node.dtype)
    materialize_node(node)
    values: Array = node.value.array()
    return values


@contextmanager
def capture_scope(*, has_free_batch_size: bool = False) -> Iterator[None]:
    """Nodes recorded inside never join the pending graph, so they run only if they are read."""
    previous = context.live_roots, context.step_markers, context.is_capturing, context.has_free_batch_size
    context.live_roots, context.step_markers, context.is_capturing = [], set(), True
    context.has_free_batch_size = has_free_batch_size
    try:
        yield
    finally:
        context.live_roots, context.step_markers, context.is_capturing, context.has_free_batch_size = previous


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Runs the nodes that this thread records inside on `backend`."""
    synchronize()
    previous, context.backend = context.backend, backend
    try:
        yield
        synchronize()
    finally:
        context.backend = previous


def _pop_live_nodes() -> list[Node]:
    references = context.live_roots
    context.live_roots, context.new_bytes = [], 0
    context.step_markers.clear()
    roots = [root for reference in references if (root := reference()) is not None]
    return [node for root in roots for node in root.get_live_nodes()]


def _pop_live_nodes_on_device(device: Any) -> list[Node]:
    """Leaves other devices' roots pending, so that preparing a batch on the CPU does not split a GPU's step."""
    values, remaining_roots = [], []
    for reference in context.live_roots:
        if (root := reference()) is not None:
            pending_nodes = [x for x in root.get_live_nodes() if x.value is None and x.device is not ANY_DEVICE]
            local_nodes = [node for node in pending_nodes if node.device is device]
            values += local_nodes
            if len(local_nodes) < len(pending_nodes):
                remaining_roots.append(reference)
    context.live_roots, context.new_bytes = remaining_roots, 0
    if not remaining_roots:
        context.step_markers.clear()
    return values


def _run_nodes(outputs: list[Node], device: Any = None) -> None:
    with _run_lock.lock:
        _finish_run()
        _start_run(outputs, device)
        _finish_run()


def _start_run(outputs: list[Node], device: Any) -> None:
    """Retains only the output nodes on return, so that reference counts show which leaves the run may overwrite."""
    program = Program([node for node in outputs if node.value is None])
    undo_log = None if context.is_capturing else context.undo_logs.pop(device, None)
    outputs.clear()
    if not program.outputs:
        return
    storages = [x.value for x in program.leaves]
    try:
        run = get_or_compile_plan(program, device).start(storages, [x.value for x in program.scalars])
    except Exception as error:
        _roll_back(error, undo_log, program.outputs, {})
        raise
    detached = DetachedProgram(program) if run.donates else None
    if detached and undo_log:
        undo_log.release_nodes(program.positions)
    _unfinished_runs.append(_Execution(run, program.outputs, storages, detached, undo_log))


def _finish_run() -> None:
    """A run that has overwritten inputs cannot restart, so after KeyboardInterrupt the next read completes it."""
    if not _unfinished_runs:
        return
    run, outputs, storages, detached, undo_log = _unfinished_runs[0]
    if detached:
        detached.detach()
    else:
        _unfinished_runs.clear()
    try:
        results = run.finish()
    except Exception as error:
        if not (detached and run.has_overwritten_inputs()):
            _unfinished_runs.clear()
            _roll_back(error, undo_log, outputs, detached.reattach(storages) if detached else {})
        raise
    for node, storage in zip(outputs, results, strict=True):
        node.set_value(storage)
    _unfinished_runs.clear()


def _roll_back(
    error: Exception, undo_log: UndoLog | None, outputs: Sequence[Node], released_nodes: dict[int, Node]
) -> None:
    if undo_log and undo_log.roll_back(topological_sort(outputs), released_nodes):
        error.add_note("The step was rolled back: weights, statistics, gradients and optimizer state are unchanged.")


def get_or_compile_plan(program: Program, device: Any) -> Plan:
    backend: Backend = device or context.backend or _compile_cpu_plan
    key: Any = (backend, device.get_settings() if device else get_num_threads(), program.key)
    plan = _plans.pop(key, None)
    if plan is None:
        if any(node.op is PLACEHOLDER for node in program.nodes):
            raise CaptureError(
                "The module reads a value that depends on its input (.item(), .numpy(), or an `if` on a tensor), "
                "so it has no fixed graph. Use tensor operations such as lamina.where instead."
            )
        plan = backend(program)
        step_count = plan.size + sum(cached.size for cached in _plans.values())
        while _plans and (len(_plans) >= MAX_CACHED_PLANS or step_count > MAX_CACHED_STEPS):
            step_count -= _plans.popitem(last=False)[1].size
    _plans[key] = plan
    return plan
