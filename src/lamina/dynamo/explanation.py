"""The record of which ops run in PyTorch, and why."""

from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple


class Fallback(NamedTuple):
    """An op that runs in PyTorch. `location` is the file and line of its call, or empty if Dynamo recorded none."""

    op: str
    reason: str
    location: str


@dataclass
class Explanation:
    """How one call was divided between lamina and PyTorch. Print it for a summary."""

    graph_count: int = 0  # Dynamo starts a new graph at each graph break
    partition_count: int = 0  # consecutive ops that lamina compiles together
    lamina_op_count: int = 0
    fallbacks: list[Fallback] = field(default_factory=list)

    def __str__(self) -> str:
        locations = defaultdict(list)
        for op, reason, location in self.fallbacks:
            locations[op, reason].append(location)
        lines = [
            f"Graphs: {self.graph_count}. Partitions: {self.partition_count}. "
            f"Ops in lamina: {self.lamina_op_count}. Ops in PyTorch: {len(self.fallbacks)}."
        ]
        for (op, reason), group in locations.items():
            lines.append(f"{len(group):4} x {op}: {reason}" + (f" ({group[0]})" if group[0] else ""))
        return "\n".join(lines)


# Set during `explain`. Each graph and partition that runs adds itself.
active_explanation = ContextVar[Explanation | None]("active_explanation", default=None)
