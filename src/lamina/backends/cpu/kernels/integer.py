"""Packed integers for the GEMM of quantized layers: several values per 32-bit lane, summed exactly in int32.

With VNNI a lane holds four bytes. Otherwise it holds two int16, since the byte instruction `pmaddubsw` saturates.
As with bfloat16, the values of a lane are a fixed distance apart along k, so packing needs no shuffle.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from lamina.backends.cpu.compiler.ir_values import I32, Floats, Ints, Vector, emit_call, emit_select, get_builder
from lamina.backends.cpu.compiler.registry import routine, traced
from lamina.backends.cpu.isa import CODEGEN_ISA, INTEGERS_PER_LANE, LANES
from lamina.backends.cpu.kernels.simd import splat, store

_VALUE_BITS = 32 // INTEGERS_PER_LANE
_WORDS = ir.VectorType(I32, LANES)
_VALUES = ir.VectorType(ir.IntType(_VALUE_BITS), INTEGERS_PER_LANE * LANES)
_WIDE_VALUES = ir.VectorType(I32, INTEGERS_PER_LANE * LANES)
_ROUNDING_BIAS = 1.5 * 2**23  # adding it rounds a float32, and leaves the integer in the lowest bits
_MAX_LEVEL = 255


def _to_words(x: Vector) -> Any:
    return get_builder().bitcast(x.llvm, _WORDS)


def _multiply_lanes(activations: Vector, weights: Vector) -> Any:
    """The dot product within each lane, in portable IR. For int16 on x86, LLVM selects `pmaddwd`."""
    emit = get_builder()
    extend_activations = emit.zext if _VALUE_BITS == 8 else emit.sext
    products = emit.mul(
        extend_activations(emit.bitcast(activations.llvm, _VALUES), _WIDE_VALUES),
        emit.sext(emit.bitcast(weights.llvm, _VALUES), _WIDE_VALUES),
    )
    masks = [_WORDS(list(range(first, _VALUES.count, INTEGERS_PER_LANE))) for first in range(INTEGERS_PER_LANE)]
    total, *others = [emit.shuffle_vector(products, products, mask) for mask in masks]
    for other in others:
        total = emit.add(total, other)
    return total


def accumulate_integer_dot(total: Vector, activations: Vector, weights: Vector) -> Vector:
    """Traced. `total` holds int32 bits. VNNI is emulated on CPUs without it, so that the tests run on any machine."""
    if CODEGEN_ISA.has_vnni:
        operands = map(_to_words, (total, activations, weights))
        words = emit_call(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", _WORDS, *operands)
    else:
        words = get_builder().add(_to_words(total), _multiply_lanes(activations, weights))
    return Vector(get_builder().bitcast(words, Vector.llvm_type))


def convert_accumulator(total: Vector) -> Vector:
    """Traced. Converts int32 bits to float32."""
    return Vector(get_builder().sitofp(_to_words(total), Vector.llvm_type))


@traced
def _quantize_lanes(source: Floats, gain: Floats, distance: int, inverse_scale: Vector, low: Vector) -> Vector:
    """Packs the uint8 levels of vectors that are `distance` apart. `low` is minus the zero point."""
    emit, low = get_builder(), low + _ROUNDING_BIAS
    high, shifts = low + _MAX_LEVEL, range(0, 32, _VALUE_BITS)
    # Each level is its bits minus those of `low`. Sums wrap around, so that subtraction is hoisted.
    words = emit.mul(_to_words(low), _WORDS([-sum(1 << shift for shift in shifts)] * LANES))
    for index, shift in enumerate(shifts):
        x = Vector.load(source + index * distance) * Vector.load(gain + index * distance)
        level = x * inverse_scale + _ROUNDING_BIAS
        level = emit_select(level > low, level, low)
        level = emit_select(level < high, level, high)
        words = emit.add(words, emit.shl(_to_words(level), _WORDS([shift] * LANES)))
    return Vector(emit.bitcast(words, Vector.llvm_type))


class InputQuantizer(NamedTuple):
    inverse_scale: Floats
    low: Floats  # minus the zero point
    gain: Floats  # a factor for each channel, applied first
    pixel_offsets: Ints  # of the pixels of an input tile that any window reads
    is_pointwise: int  # each window is one of those pixels


@routine
def quantize_pixels(quantizer: InputQuantizer, source: Floats, target: Floats, pixel_count: int, k: int) -> None:
    """Packs each pixel's channels into its first `k` lanes, rounded up to whole vectors. `target` may be `source`."""
    inverse_scale, low = splat(quantizer.inverse_scale[0]), splat(quantizer.low[0])
    for pixel in range(pixel_count):
        offset, lane = quantizer.pixel_offsets[pixel], 0
        read, write = source + offset, target + offset
        while lane < k:
            store(write + lane, _quantize_lanes(read + lane, quantizer.gain + lane, k, inverse_scale, low))
            lane += LANES
