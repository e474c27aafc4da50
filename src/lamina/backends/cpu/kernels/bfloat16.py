"""Packed bfloat16 for GEMM under autocast: two values per 32-bit lane, multiplied by one dot-product instruction.

A lane holds two elements at a fixed distance along k. Packing therefore needs no shuffle, and the GEMM uses the first
half of its float32 offset tables.
"""

from typing import Any

from llvmlite import ir

from lamina.backends.cpu.compiler.ir_values import I32, Floats, Vector, emit_call, get_builder
from lamina.backends.cpu.compiler.registry import routine, traced
from lamina.backends.cpu.isa import CODEGEN_ISA, LANES
from lamina.backends.cpu.kernels.prefetch import Spans
from lamina.backends.cpu.kernels.simd import load, store

_BITS = ir.VectorType(I32, LANES)
_HALF_ULP, _UPPER_HALF, _SHIFT = [_BITS([bits] * LANES) for bits in (0x8000, -0x10000, 16)]


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BF16_VECTOR = ir.VectorType(_BFloat(), 2 * LANES)


def _round_to_bf16(x: Vector) -> Any:
    """Rounds into the upper half of each lane. NaN is handled separately, since the carry could turn it to zero."""
    emit = get_builder()
    return emit.select(x.is_nan().llvm, _UPPER_HALF, emit.add(emit.bitcast(x.llvm, _BITS), _HALF_ULP))


@traced
def _pack_pair(low: Vector, high: Vector) -> Vector:
    emit = get_builder()
    packed = emit.or_(emit.lshr(_round_to_bf16(low), _SHIFT), emit.and_(_round_to_bf16(high), _UPPER_HALF))
    return Vector(emit.bitcast(packed, Vector.llvm_type))


def _unpack_pair(pairs: Vector) -> list[Vector]:
    emit = get_builder()
    bits = emit.bitcast(pairs.llvm, _BITS)
    return [Vector(emit.bitcast(x, Vector.llvm_type)) for x in (emit.shl(bits, _SHIFT), emit.and_(bits, _UPPER_HALF))]


def accumulate_bf16_dot(total: Vector, a: Vector, b: Vector) -> Vector:
    """Traced. Emulated on CPUs without the instruction, so that the tests run on any machine."""
    if CODEGEN_ISA.has_bf16:
        factors = [get_builder().bitcast(x.llvm, _BF16_VECTOR) for x in (a, b)]
        return Vector(emit_call("llvm.x86.avx512bf16.dpbf16ps.512", Vector.llvm_type, total.llvm, *factors))
    (a_low, a_high), (b_low, b_high) = _unpack_pair(a), _unpack_pair(b)
    return total + a_high * b_high + a_low * b_low


@routine
def pack_bf16_spans(low: Floats, high: Floats, target: Floats, spans: Spans) -> None:
    """Rounds each span up to whole vectors. `target` may be `low`."""
    for row in range(spans.row_count):
        for offset in range(row * spans.stride, row * spans.stride + spans.length, LANES):
            store(target + offset, _pack_pair(load(low + offset), load(high + offset)))
