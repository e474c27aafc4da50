"""The interface between the core and a back end."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from lamina.backends.storage import Storage
from lamina.graph import Array, Node, Program


class Run(Protocol):
    """One execution of a plan, with its memory allocated."""

    donates: bool  # whether `finish` may overwrite leaves that have no other reference by then

    def finish(self) -> Sequence[Any]:
        """Computes the outputs' storages. After an interrupt, a second call resumes the run."""

    def has_overwritten_inputs(self) -> bool:
        """After `finish` has raised: whether any leaf may have lost its value."""


class Plan(Protocol):
    """The compiled form of every program with one key. It references none of the program's nodes or values."""

    size: int  # in steps, for the plan cache's limit

    def start(self, leaves: list[Any], scalars: list[float], /) -> Run: ...


type Backend = Callable[[Program], Plan]


class Accelerator(Protocol):
    """A device with its own memory, and the back end for the nodes on it."""

    kind: str
    index: int

    def __call__(self, program: Program) -> Plan: ...

    def get_settings(self) -> Hashable:
        """Returns everything except the program that a plan compiled now depends on."""

    def store(self, values: Storage) -> Any:
        """Copies `values` to the device. Like a `Storage`, the result has a `layout` and an `array()`."""

    def prepare(self, node: Node, is_capturing: bool) -> None:
        """Receives each node as it is recorded, and may compute it eagerly or rewrite it."""

    def prepare_update(self, target: Node) -> None:
        """Gives a weight or an optimizer state the layout of a step's outputs, so that one plan serves every step."""

    def wait(self) -> None:
        """Blocks until all started runs have ended."""

    def describe(self) -> tuple[str, dict[str, int]]:
        """Returns the product name and XLA's memory statistics."""


class Executable(Protocol):
    """A program bound to its constant leaves. Many threads may run it concurrently."""

    def run(self, *inputs: Array) -> list[Array]:
        """Returns a new array for each of the program's outputs."""

    def release_buffers(self) -> None:
        """Frees the memory that is kept between calls. The next call allocates it again."""


class PlanExecutable:
    """The `Executable` of any back end: each call starts a run of the plan. `inputs` are leaves of `program`."""

    def __init__(self, backend: Backend, program: Program, inputs: Sequence[Node]) -> None:
        self._plan = backend(program)
        self._leaves = [leaf.value for leaf in program.leaves]
        self._scalars = [scalar.value for scalar in program.scalars]
        self._inputs = [(index, inputs.index(x), x.dtype) for index, x in enumerate(program.leaves) if x in inputs]

    def run(self, *inputs: Array) -> list[Array]:
        leaves = list(self._leaves)
        for leaf_index, input_index, dtype in self._inputs:
            leaves[leaf_index] = Storage.from_array(inputs[input_index], dtype)
        results = self._plan.start(leaves, self._scalars).finish()
        # A host storage's memory returns to the pool when the storage is freed, so it must be copied.
        return [np.array(x.array(), order="C", copy=isinstance(x, Storage) or None) for x in results]

    def release_buffers(self) -> None:
        """No memory is kept between calls."""
