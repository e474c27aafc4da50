"""Times each step of a plan, and measures the machine's peak FLOP/s."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lamina.backends.cpu.command_buffer import CommandBuffer
from lamina.backends.cpu.isa import TILE_COLUMNS
from lamina.backends.cpu.kernels.gemm import PEAK_K, PEAK_M, PEAK_REPEATS, PEAK_SCRATCH_FLOATS, repeat_gemm_in_cache
from lamina.backends.cpu.kernels.reduction import finalize_reduction
from lamina.backends.cpu.lowering import lower
from lamina.backends.cpu.lowering.partition import make_offsets
from lamina.backends.cpu.plan import CpuPlan, CpuRun
from lamina.backends.cpu.steps import Step
from lamina.backends.storage import Storage
from lamina.cpu_count import get_num_threads
from lamina.graph import Program


@dataclass(frozen=True)
class StepLabel:
    layer: str
    kernel: str  # "numpy" for an op that has no kernel
    ops: tuple[str, ...]  # those fused on the kernel's output
    shape: tuple[int, ...]
    macs: int  # per run, for a direct convolution or GEMM
    planned_macs: int  # for the selected algorithm
    nbytes: int  # of the values that a run reads and writes


def _make_labels(steps: list[Step], get_layer_name: Callable[[Any], str]) -> list[StepLabel]:
    """Labels hold names, not modules, so that a cached plan keeps no weights alive."""
    # A fusion group's arithmetic is in its last step other than `finalize_reduction`.
    compute_steps = {step.origin: step for step in steps if step.kernel is not finalize_reduction}
    labels = []
    for step in steps:
        nodes = step.origin.nodes if step.origin else []
        macs = sum(x.op.count_macs(x) for x in nodes if x.op) if compute_steps.get(step.origin) is step else 0
        ops = tuple(node.op.name for node in nodes if node.op)
        module, shape = (nodes[0].module, nodes[0].shape) if nodes else (None, ())
        nbytes = sum(buffer.nbytes for buffer in set(step.iter_buffers()))
        kernel = step.kernel.name if step.kernel else "numpy"
        labels.append(StepLabel(get_layer_name(module), kernel, ops, shape, macs, step.macs or macs, nbytes))
    return labels


class TimedPlan:
    """Calls `listener` with itself and the seconds of each step after every run."""

    def __init__(
        self, program: Program, listener: Callable[[TimedPlan, list[float]], None], get_layer_name: Callable[[Any], str]
    ) -> None:
        lowered = lower(program, allow_nesting=False)
        self.labels, self.listener = _make_labels(lowered.steps, get_layer_name), listener
        self._plan = CpuPlan(program, lowered)
        self.size = self._plan.size

    def start(self, leaves: list[Storage], scalars: list[float]) -> _TimedRun:
        return _TimedRun(self, self._plan.start(leaves, scalars))


class _TimedRun:
    def __init__(self, plan: TimedPlan, run: CpuRun) -> None:
        self._plan, self._run, self.donates = plan, run, run.donates

    def has_overwritten_inputs(self) -> bool:
        return self._run.has_overwritten_inputs()

    def finish(self) -> Sequence[Storage]:
        results, clock = self._run.get_outputs(), [time.perf_counter()]
        for step in range(self._plan.size):
            self._run.run_until(step + 1)
            clock.append(time.perf_counter())
        self._plan.listener(self._plan, np.diff(clock).tolist())
        return results


def measure_peak_flops() -> float:
    """Returns the float32 operations per second of the GEMM on all threads, with its operands in L1."""
    task_count, seconds = 32 * get_num_threads(), []
    arguments = [make_offsets((PEAK_M, TILE_COLUMNS)), make_offsets((PEAK_K, 1))]
    commands = CommandBuffer([Step(repeat_gemm_in_cache, arguments, task_count, 1e8, PEAK_SCRATCH_FLOATS)], 1).copy()
    for _ in range(8):
        commands.bind_addresses([])
        start = time.perf_counter()
        commands.run_until(1)
        seconds.append(time.perf_counter() - start)
    return 2 * task_count * PEAK_REPEATS * PEAK_M * PEAK_K * TILE_COLUMNS / min(seconds)
