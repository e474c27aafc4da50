"""Assigns offsets to a plan's temporary buffers, reusing memory by liveness, and to a kernel's scratch regions."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from lamina.backends.cpu.isa import CACHE_LINE_FLOATS
from lamina.backends.cpu.views import Buffer
from lamina.backends.storage import ALIGNMENT


def _get_aligned_size(buffer: Buffer) -> int:
    return -(-max(buffer.nbytes, 1) // ALIGNMENT) * ALIGNMENT


class ScratchAllocator:
    """Reserves a kernel's regions of per-thread scratch, like oneDNN's scratchpad registry. Units are floats."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, float_count: int) -> int:
        """Returns the offset of a new region, aligned to a cache line."""
        offset = self.size + -self.size % CACHE_LINE_FLOATS
        self.size = offset + float_count
        return offset


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._free: list[tuple[int, int]] = []  # (start, stop), in order

    def allocate(self, nbytes: int) -> int:
        """Best fit, else at the end."""
        candidates = [(end - start, i) for i, (start, end) in enumerate(self._free) if end - start >= nbytes]
        if candidates:
            index = min(candidates)[1]
            start, stop = self._free[index]
            self._free[index : index + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
            return start
        start = self._free.pop()[0] if self._free and self._free[-1][1] == self.size else self.size
        self.size = start + nbytes
        return start

    def release(self, start: int, nbytes: int) -> None:
        stop, index = start + nbytes, bisect.bisect(self._free, (start, 0))
        if index < len(self._free) and self._free[index][0] == stop:
            stop = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, stop))


def assign_arena_offsets(uses: Sequence[Sequence[Buffer]], slot: int) -> int:
    """Assigns `slot` and an offset to each unassigned buffer in `uses`, the buffers by step. Returns the arena size."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers if buffer.slot is None}
    expiring: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, step in last_use.items():
        expiring[step].append(buffer)
    arena = _Arena()
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.slot is None:
                buffer.slot, buffer.offset = slot, arena.allocate(_get_aligned_size(buffer))
        for buffer in expiring[step]:
            arena.release(buffer.offset, _get_aligned_size(buffer))
    return arena.size
