"""The state that each thread keeps while it records ops."""

import threading
from collections.abc import Callable, Hashable
from typing import Any
from weakref import ref


class ExecutionContext(threading.local):
    """Fields whose types belong to higher layers are `Any`."""

    def __init__(self) -> None:
        self.module: Any = None  # whose `forward` is running
        self.grad_enabled = True
        self.autocast = False
        self.is_capturing = False
        self.has_free_batch_size = False  # while capturing a graph that will run at other batch sizes
        self.backend: Any = None  # overrides the native CPU back end
        self.shard: tuple[int, int] | None = None  # this rank's first row in the global batch, and its row count
        self.after_backward: tuple[Callable[[], None], ...] = ()  # called once all gradients are accumulated
        self.gradient_tracer: Any = None  # during a backward pass with create_graph=True
        self.deferred_writes: list[Any] | None = None  # see `defer_array_writes`

        # The pending graph, which only the scheduler changes.
        self.live_roots: list[ref[Any]] = []  # weak, so that only values that are still referenced become outputs
        self.new_bytes = 0
        self.step_markers: set[Hashable] = set()
        self.undo_logs: dict[Any, Any] = {}  # by device
        self.phase = 0  # advances at each forward pass, backward pass and state update

    @property
    def compute_dtype(self) -> str | None:
        """The `compute_dtype` attribute of convolutions and matrix products recorded now."""
        return "bfloat16" if self.autocast else None


context = ExecutionContext()
