"""Compiles a fused elementwise expression to one loop, by tracing, in a few milliseconds.

The code depends on the expression and on the access mode of each operand, never on sizes or scalar values.
"""

import functools
from typing import Any, NamedTuple, cast

from llvmlite import binding, ir

from lamina.backends.cpu.compiler import ir_values
from lamina.backends.cpu.compiler.ir_values import Floats, Ints, Vector, emit_call, emit_loop, emit_select
from lamina.backends.cpu.compiler.registry import trace_function
from lamina.backends.cpu.compiler.targets import create_target_machine, link_objects
from lamina.backends.cpu.compiler.vector_math import apply_function, as_vector
from lamina.backends.cpu.isa import CODEGEN_ISA, LANES

LOOP_STEP = 2 * LANES  # elements per iteration
SEGMENT_FLOATS = 1024  # of a strided operand that the caller gathers into scratch
SEGMENT_STRIDE = SEGMENT_FLOATS + 4 * LANES
_CACHE_SIZE = 512

# Access modes. All but the last two take an address from the expression's argument block.
CONTIGUOUS, SCALAR, ROW_BROADCAST, ROW_SCALAR = "contiguous", "scalar", "row_broadcast", "row_scalar"
STRIDED, TILE = "strided", "tile"


class ExprKey(NamedTuple):
    """A term is (access, slot), ("constant", value) or (function, earlier terms). A result is (access, slot, term)."""

    terms: tuple[tuple[str, Any], ...]
    results: tuple[tuple[str, int, int], ...]
    has_short_rows: bool  # adds a loop for spans of one iteration, which keeps row-broadcast operands in registers


def _store_partial(values: Vector, target: Floats, count: Any) -> None:
    if CODEGEN_ISA.lanes == 16:  # other masked stores are slow or emulated
        values.store_first_lanes(target, count)
        return
    temporary = ir_values.allocate_stack(values.lanes)
    values.store(temporary)
    with ir_values.get_builder().if_else(count.equals(LANES).llvm) as (one_vector, other):
        with one_vector:
            Vector.load(temporary).store(target)
        with other:
            size, is_volatile = (count * 4).llvm, ir.IntType(1)(0)
            emit_call("llvm.memcpy.p0.p0.i64", ir.VoidType(), target.llvm, temporary.llvm, size, is_volatile)


def _emit_body(key: ExprKey, starts: dict[tuple[str, Any], Any], index: Any, phase: Any, count: Any) -> None:
    """Computes LOOP_STEP elements from `index` on, and stores those before `count`, or all if it is None."""
    values: list[Any] = []
    for kind, detail in key.terms:
        if kind == "constant":
            values.append(Vector.splat(float(detail), LOOP_STEP))
        elif isinstance(starts.get((kind, detail)), Vector):
            values.append(starts[kind, detail])
        elif (kind, detail) in starts:
            values.append(Vector.load(starts[kind, detail] + (phase if kind == ROW_BROADCAST else index), LOOP_STEP))
        else:
            values.append(apply_function(kind, [values[term] for term in detail]))
    results = [(as_vector(values[term]), starts[access, slot] + index) for access, slot, term in key.results]
    if count is None:
        for value, target in results:
            value.store(target)
        return
    with ir_values.get_builder().if_else((count - LOOP_STEP < index).llvm, likely=False) as (tail, full):
        with tail:
            for value, target in results:
                _store_partial(value, target, count - index)
        with full:
            for value, target in results:
                value.store(target)


def _make_loop(key: ExprKey) -> Any:
    accesses = dict.fromkeys([*key.terms, *[result[:2] for result in key.results]])

    def run_loop(
        operands: Ints, position: int, first_phase: int, count: int, period: int, tile: Floats, gathered: Floats,
        rows: int, stride: int, tile_stride: int, phase_step: int, first_row: int,
    ) -> None:  # fmt: skip
        """Row-broadcast operands are read at a phase modulo `period`, which advances by `phase_step` per row."""
        bases: dict[tuple[str, Any], Any] = {}
        for access, slot in accesses:
            if access in (CONTIGUOUS, ROW_BROADCAST, SCALAR, ROW_SCALAR):
                address = Floats.from_address(operands[slot])
                bases[access, slot] = Vector.splat(address[0], LOOP_STEP) if access == SCALAR else address
            elif access == STRIDED:
                bases[access, slot] = gathered + slot * SEGMENT_STRIDE

        def advance_phase(phase: Any, step: Any) -> list[Any]:
            return [emit_select(phase + (step - period) < 0, phase + step, phase + (step - period))]

        def get_row_starts(row: int, bases: dict[tuple[str, Any], Any]) -> dict[tuple[str, Any], Any]:
            starts = {name: x + (position + row * stride) if name[0] == CONTIGUOUS else x for name, x in bases.items()}
            starts |= {x: Vector.splat(bases[x][first_row + row], LOOP_STEP) for x in bases if x[0] == ROW_SCALAR}
            return starts | {(TILE, 0): tile + row * tile_stride}

        def emit_row(row: int, row_phase: Any) -> list[Any]:
            starts = get_row_starts(row, bases)

            def emit_iteration(index: int, phase: Any) -> list[Any]:
                _emit_body(key, starts, index, phase, count)
                return advance_phase(phase, LOOP_STEP)

            emit_loop(count, emit_iteration, row_phase, step=LOOP_STEP)
            return advance_phase(row_phase, phase_step)

        start, length, step = cast(tuple[Any, Any, Any], (first_phase, count, phase_step))
        if key.has_short_rows:
            with ir_values.emit_if(length.equals(LOOP_STEP) & step.equals(0)):
                loaded = {x: Vector.load(bases[x] + start, LOOP_STEP) for x in bases if x[0] == ROW_BROADCAST}
                emit_loop(rows, lambda row: _emit_body(key, get_row_starts(row, bases | loaded), 0, None, None))
                ir_values.get_builder().ret_void()
        emit_loop(rows, emit_row, start)

    return run_loop


class CompiledExpr:
    """Owns the machine code. Plans hold a reference to it."""

    def __init__(self, key: ExprKey) -> None:
        module = ir.Module()
        trace_function(module, "fused_expr", _make_loop(key))
        with binding.create_context() as context, binding.parse_assembly(str(module), context) as parsed:
            self._engine = link_objects([_get_target_machine().emit_object(parsed)])
        self.address: int = self._engine.get_function_address("fused_expr")


# Shared, since each target machine that has emitted code retains almost a megabyte.
_get_target_machine = functools.cache(create_target_machine)


@functools.lru_cache(_CACHE_SIZE)
def compile_fused_expr(key: ExprKey) -> CompiledExpr:
    return CompiledExpr(key)
