"""The CPU back end with NaN in all free memory, and a check after each step that it wrote only what it owns."""

import numpy as np

import lamina
from lamina.backends.cpu import thread_pool
from lamina.backends.cpu.lowering import lower
from lamina.backends.cpu.plan import CpuPlan, CpuRun
from lamina.backends.reference import ReferencePlan
from lamina.backends.storage import Block
from lamina.core import scheduler

POISON = 0xFF  # four of these bytes form a NaN
GUARD_BYTES = 2048
executed_kernels = []


class CheckedPlan:
    def __init__(self, program):
        lowered = lower(program)
        self.steps = lowered.steps
        external = {lowered.scalars, *lowered.leaves, *[x.buffer for x in lowered.outputs]}
        external |= {weight.result.buffer for weight in lowered.prepacked}
        self.sizes = {
            buffer: buffer.nbytes for step in self.steps for buffer in step.iter_buffers() if buffer not in external
        }
        for buffer in self.sizes:
            buffer.nbytes += GUARD_BYTES
        self.plan = CpuPlan(program, lowered)
        self.size = self.plan.size

    def start(self, leaves, scalars):
        arena = Block(self.plan.arena_bytes)
        arena.memory[:] = POISON
        return CheckedRun(self, CpuRun(self.plan, leaves, scalars, self.plan.commands.copy(), arena), arena)


class CheckedRun:
    def __init__(self, plan, run, arena):
        self.plan, self.run, self.arena, self.donates = plan, run, arena.memory[arena.start :], run.donates

    def has_overwritten_inputs(self):
        return self.run.has_overwritten_inputs()

    def finish(self):
        results = self.run.get_outputs()
        owners = [result.owner or result for result in results]
        tails = [owner.block.memory[owner.block.start + owner.layout.nbytes :] for owner in owners]
        for tail in tails:
            tail[:] = POISON
        thread_scratch = thread_pool.get_thread_scratch(self.plan.plan.commands.scratch_floats + GUARD_BYTES)
        scratch = thread_scratch.block.memory[
            thread_scratch.block.start + thread_scratch.address - thread_scratch.block.address :
        ]
        seen = set()
        for index, step in enumerate(self.plan.steps):
            buffers = [buffer for buffer in step.iter_buffers() if buffer in self.plan.sizes]
            for buffer in set(buffers) - seen:
                self.arena[buffer.offset : buffer.offset + buffer.nbytes] = POISON
            seen.update(buffers)
            scratch[: 4 * step.scratch_floats + GUARD_BYTES] = POISON
            self.run.run_until(index + 1)
            name = step.kernel.name if step.kernel else "numpy"
            executed_kernels.append(name)
            guards = [self.arena[x.offset + self.plan.sizes[x] : x.offset + x.nbytes] for x in buffers]
            assert all((guard == POISON).all() for guard in guards + tails), f"{name} wrote past a value"
            assert (scratch[4 * step.scratch_floats :][:GUARD_BYTES] == POISON).all(), f"{name} wrote past its scratch"
        return results


def assert_matches_reference(compute, tolerance=1e-4):
    """Compares the tensors from `compute(dtype)` with the float64 reference. Returns the names of the kernels run."""
    with scheduler.use_backend(ReferencePlan):
        expected = [tensor.detach().numpy() for tensor in compute(lamina.float64)]
    executed_kernels.clear()
    with scheduler.use_backend(CheckedPlan):
        actual = [tensor.detach().numpy() for tensor in compute(lamina.float32)]
    for index, (actual_array, expected_array) in enumerate(zip(actual, expected, strict=True)):
        scale = np.abs(expected_array[np.isfinite(expected_array)].astype(float)).max(initial=1e-3)
        np.testing.assert_allclose(
            actual_array, expected_array, rtol=0, atol=tolerance * scale, err_msg=f"result {index}"
        )
    return set(executed_kernels)
