"""Times each fused step of the plans that run."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lamina.backends.cpu.profiling import StepLabel, TimedPlan, measure_peak_flops
from lamina.core import scheduler


@dataclass(frozen=True)
class ProfiledStep(StepLabel):
    """One fused step, with its layer and its time."""

    runs: int
    seconds: float  # over all runs


class Profile:
    """`steps` holds the measurements, and `str` formats them as a table."""

    def __init__(self, module: Any) -> None:
        self._names = {id(submodule): name for name, submodule in module.named_modules()} if module is not None else {}
        self._runs: dict[TimedPlan, tuple[int, list[float]]] = {}

    def _record_run(self, plan: TimedPlan, seconds: list[float]) -> None:
        runs, totals = self._runs.get(plan, (0, [0.0] * len(seconds)))
        self._runs[plan] = runs + 1, [total + elapsed for total, elapsed in zip(totals, seconds, strict=True)]

    def _get_layer_name(self, module: Any) -> str:
        return "" if module is None else self._names.get(id(module)) or type(module).__name__

    @property
    def steps(self) -> list[ProfiledStep]:
        """Each plan's steps, in the order in which they run."""
        return [
            ProfiledStep(**vars(label), runs=runs, seconds=total)
            for plan, (runs, totals) in self._runs.items()
            for label, total in zip(plan.labels, totals, strict=True)
        ]

    @functools.cached_property
    def peak_flops(self) -> float:
        """This machine's peak float32 FLOP/s, measured on first access."""
        return measure_peak_flops()

    def table(self, least_share: float = 0.002) -> str:
        """Steps with less than `least_share` of the time are added up in one line."""
        steps = self.steps
        if not steps:
            return "Nothing ran. Read a result or call lamina.synchronize() in the block. Frozen models are not timed."
        total = sum(step.seconds for step in steps)
        listed_steps = [step for step in steps if step.seconds >= least_share * total]
        width = max([len("layer"), *[len(step.layer) for step in listed_steps]])
        kernel_width = max([len("kernel"), *[len(step.kernel) for step in listed_steps]])
        lines = [f"{'layer':{width}}  {'kernel':{kernel_width}}   ms a run    time  of peak    GB/s  ops"]
        for step in listed_steps:
            seconds = step.seconds / step.runs
            of_peak = f"{2 * step.planned_macs / seconds / self.peak_flops:.0%}" if step.macs else ""
            lines.append(
                f"{step.layer:{width}}  {step.kernel:{kernel_width}}  {1e3 * seconds:9.3f}  {step.seconds / total:6.1%}"
                f"  {of_peak:>7}  {step.nbytes / seconds / 1e9:6.1f}  {' + '.join(step.ops)} {list(step.shape)}"
            )
        remainder = 1 - sum(step.seconds for step in listed_steps) / total
        omitted_count = len(steps) - len(listed_steps)
        lines.append(f"{omitted_count} shorter steps take {remainder:.1%}. All steps, all runs: {1e3 * total:.3f} ms.")
        lines.append(f"Peak: {self.peak_flops / 1e9:.0f} GFLOP/s. 'of peak' counts the multiplications performed.")
        return "\n".join(lines)

    __str__ = table


@contextmanager
def profile(module: Any = None) -> Iterator[Profile]:
    """Times every step that this thread's tensors run inside the block. Layers are named by their paths in `module`."""
    result = Profile(module)
    with scheduler.use_backend(
        functools.partial(TimedPlan, listener=result._record_run, get_layer_name=result._get_layer_name)
    ):
        yield result
