"""The vector and pointer operations that kernels are written in."""

from typing import Any

from llvmlite import ir

from lamina.backends.cpu.compiler import ir_values
from lamina.backends.cpu.compiler.ir_values import (
    I32,
    Bytes,
    Doubles,
    Floats,
    Int,
    Ints,
    Mask,
    Vector,
    get_builder,
    to_llvm,
)
from lamina.backends.cpu.compiler.registry import inline, traced
from lamina.backends.cpu.isa import LANES


@traced
def load(source: Floats) -> Vector:
    return Vector.load(source)


@traced
def store(target: Floats, value: Vector) -> None:
    value.store(target)


@traced
def splat(scalar: float) -> Vector:
    return Vector.splat(scalar)


@traced
def vector_max(a: Vector, b: Vector) -> Vector:
    """Propagates NaN."""
    emit, bits = get_builder(), ir.VectorType(I32, a.lanes)
    # A maximum instruction keeps a NaN in `a`. One in `b` sets every bit, which is a NaN too.
    result = emit.or_(emit.bitcast(where(b > a, b, a).llvm, bits), emit.sext(b.is_nan().llvm, bits))
    return Vector(emit.bitcast(result, a.llvm.type))


@traced
def where(mask: Mask, if_true: Vector | float, if_false: Vector | float) -> Vector:
    result: Vector = ir_values.emit_select(mask, if_true, if_false)
    return result


@traced
def is_maximum(value: Vector, maximum: Vector) -> Mask:
    """True everywhere if `maximum` is NaN."""
    return Mask(get_builder().fcmp_unordered("==", value.llvm, maximum.llvm))


@traced
def is_nan(value: Vector) -> Mask:
    return value.is_nan()


@traced
def has_nan(value: Vector) -> int:
    return Int.from_mask(value.is_nan().any())  # type: ignore[return-value]


@traced
def mask_first_lanes(count: int) -> Mask:
    return ir_values.make_lane_mask(count, LANES)


def _reduce_lanes(value: Vector, combine: Any) -> Any:
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(value.shuffle(value, range(half)), value.shuffle(value, range(half, 2 * half)))
    return ir_values.Value(get_builder().extract_element(value.llvm, I32(0)))


@traced
def reduce_sum(value: Vector) -> float:
    return _reduce_lanes(value, Vector.__add__)  # type: ignore[no-any-return]


@traced
def reduce_max(value: Vector) -> float:
    return _reduce_lanes(value, vector_max)  # type: ignore[no-any-return]


@traced
def prefetch_line(address: Floats) -> None:
    """Prefetches into L2. Any address is safe."""
    ir_values.emit_call("llvm.prefetch.p0", ir.VoidType(), address.llvm, I32(0), I32(2), I32(1))


@traced
def to_floats(address: int) -> Floats:
    return Floats.from_address(address)


@traced
def to_ints(address: int) -> Ints:
    return Ints.from_address(address)


@traced
def as_doubles(pointer: Floats) -> Doubles:
    return Doubles(get_builder().bitcast(pointer.llvm, Doubles.llvm_type))


@traced
def as_bytes(pointer: Floats) -> Bytes:
    return Bytes(get_builder().bitcast(pointer.llvm, Bytes.llvm_type))


@traced
def as_ints(pointer: Floats) -> Ints:
    return Ints(get_builder().bitcast(pointer.llvm, Ints.llvm_type))


@traced
def get_address(pointer: Floats | Ints) -> int:
    address: int = pointer.to_address()
    return address


@traced
def call_indirect(address: int, *arguments: Any) -> None:
    """Calls native code whose arguments are all integers or pointers."""
    values = [to_llvm(argument) for argument in arguments]
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    get_builder().call(get_builder().inttoptr(to_llvm(address), signature.as_pointer()), values)


@traced
def udivmod(index: int, size: int) -> tuple[int, int]:
    """Unsigned `divmod`, without Python's sign corrections."""
    operands = to_llvm(index), to_llvm(size)
    return Int(get_builder().udiv(*operands)), Int(get_builder().urem(*operands))  # type: ignore[return-value]


@inline
def is_null(pointer: Floats) -> bool:
    return get_address(pointer) == 0


@inline
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@inline
def round_up_to_lanes(count: int) -> int:
    return ceil_div(count, LANES) * LANES


@inline
def fill_floats(target: Floats, count: int, value: float) -> None:
    """Rounds `count` up to whole vectors."""
    for offset in range(0, count, LANES):
        store(target + offset, splat(value))
