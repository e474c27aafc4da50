"""Vectors, pointers and integers whose Python operators emit LLVM instructions.

Code that runs on these values is *traced*: its Python loops unroll, so tiles stay in registers at any vector width.
Inside Numba functions the same classes name the types, with the same operators.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from llvmlite import ir

from lamina.backends.cpu.isa import LANES

I32, I64, F32, F64 = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
_FMA_FLAGS = ("contract",)  # allows FMA contraction, but no reassociation
_tracing = threading.local()


def get_builder() -> Any:
    return _tracing.get_builder


@contextmanager
def use_builder(target: Any) -> Iterator[None]:
    _tracing.get_builder = target
    try:
        yield
    finally:
        del _tracing.get_builder


def emit_call(name: str, result: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic or an external function."""
    module = get_builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return get_builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


class Value:
    llvm_type: Any

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm


def to_llvm(value: Any) -> Any:
    return value.llvm if isinstance(value, Value) else I64(int(value))


def _make_int_operator(instruction: str, swap: bool = False) -> Callable[[Int, Any], Any]:
    def emit_operator(self: Int, other: Any) -> Int:
        operands = self.llvm, to_llvm(other)
        return Int(getattr(get_builder(), instruction)(*(operands[::-1] if swap else operands)))

    return emit_operator


class Int(Value):
    llvm_type = I64
    __add__ = __radd__ = _make_int_operator("add")
    __mul__ = __rmul__ = _make_int_operator("mul")
    __sub__ = _make_int_operator("sub")
    __rsub__ = _make_int_operator("sub", swap=True)
    __floordiv__ = _make_int_operator("udiv")  # never negative here

    @staticmethod
    def from_mask(mask: Mask) -> Int:
        return Int(get_builder().zext(mask.llvm, I64))

    def __lt__(self, other: Any) -> Mask:
        return Mask(get_builder().icmp_signed("<", self.llvm, to_llvm(other)))

    def equals(self, other: Any) -> Mask:
        return Mask(get_builder().icmp_signed("==", self.llvm, to_llvm(other)))

    def __gt__(self, other: Any) -> Mask:
        return Mask(get_builder().icmp_signed(">", self.llvm, to_llvm(other)))


class Pointer(Value):
    """Nothing checks bounds: lowering proves them before a kernel runs."""

    def __add__(self, count: int) -> Self:
        return type(self)(get_builder().gep(self.llvm, [to_llvm(count)]))

    @classmethod
    def from_address(cls, address: Any) -> Self:
        return cls(get_builder().inttoptr(to_llvm(address), cls.llvm_type))

    def to_address(self) -> Any:
        return Int(get_builder().ptrtoint(self.llvm, I64))

    def __getitem__(self, index: int) -> Any:
        element = get_builder().load((self + index).llvm)
        return Int(element) if element.type == I64 else Value(element)

    def __setitem__(self, index: int, value: Any) -> None:
        get_builder().store(to_llvm(value), (self + index).llvm)


class Floats(Pointer):
    llvm_type = F32.as_pointer()


class Doubles(Pointer):
    llvm_type = F64.as_pointer()


class Bytes(Pointer):
    llvm_type = ir.IntType(8).as_pointer()


class Ints(Pointer):
    llvm_type = I64.as_pointer()


class Mask(Value):
    """One boolean, or one per lane."""

    llvm_type = ir.VectorType(ir.IntType(1), LANES)

    def __or__(self, other: Mask) -> Mask:
        return Mask(get_builder().or_(self.llvm, other.llvm))

    def __and__(self, other: Mask) -> Mask:
        return Mask(get_builder().and_(self.llvm, other.llvm))

    def any(self) -> Mask:
        bits = ir.IntType(self.llvm.type.count)
        return Mask(get_builder().icmp_unsigned("!=", get_builder().bitcast(self.llvm, bits), bits(0)))


def broadcast_scalar(scalar: Any, lanes: int) -> Any:
    empty = ir.VectorType(scalar.type, lanes)(None)
    first = get_builder().insert_element(empty, scalar, I32(0))
    return get_builder().shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def make_lane_mask(count: Any, lanes: int) -> Mask:
    """True in the first `count` lanes."""
    emit, positions = get_builder(), ir.VectorType(I32, lanes)(list(range(lanes)))
    return Mask(emit.icmp_signed("<", positions, broadcast_scalar(emit.trunc(to_llvm(count), I32), lanes)))


def _make_vector_operator(instruction: str, swap: bool = False) -> Callable[[Vector, Vector | float], Vector]:
    def emit_operator(self: Vector, other: Vector | float) -> Vector:
        operands = self.llvm, self.coerce(other).llvm
        return Vector(getattr(get_builder(), instruction)(*(operands[::-1] if swap else operands), flags=_FMA_FLAGS))

    return emit_operator


def _make_comparison(relation: str) -> Callable[[Vector, Vector | float], Mask]:
    return lambda self, other: Mask(get_builder().fcmp_ordered(relation, self.llvm, self.coerce(other).llvm))


class Vector(Value):
    """One register of float32 lanes. Traced code may also use several registers, and float64."""

    llvm_type = ir.VectorType(F32, LANES)
    __add__ = __radd__ = _make_vector_operator("fadd")
    __mul__ = __rmul__ = _make_vector_operator("fmul")
    __sub__ = _make_vector_operator("fsub")
    __rsub__ = _make_vector_operator("fsub", swap=True)
    __truediv__ = _make_vector_operator("fdiv")
    __rtruediv__ = _make_vector_operator("fdiv", swap=True)
    __lt__ = _make_comparison("<")
    __le__ = _make_comparison("<=")
    __gt__ = _make_comparison(">")
    equals = _make_comparison("==")

    @staticmethod
    def splat(scalar: Any, lanes: int = LANES) -> Vector:
        if isinstance(scalar, Value):
            return Vector(broadcast_scalar(scalar.llvm, lanes))
        return Vector(ir.VectorType(F32, lanes)([float(scalar)] * lanes))

    @staticmethod
    def load(pointer: Floats, lanes: int = LANES) -> Vector:
        emit = get_builder()
        return Vector(emit.load(emit.bitcast(pointer.llvm, ir.VectorType(F32, lanes).as_pointer()), align=4))

    def store(self, pointer: Floats) -> None:
        get_builder().store(self.llvm, get_builder().bitcast(pointer.llvm, self.llvm.type.as_pointer()), align=4)

    def store_first_lanes(self, pointer: Floats, count: Int) -> None:
        mask, symbol = make_lane_mask(count, self.lanes), f"llvm.masked.store.v{self.lanes}f32.p0"
        emit_call(symbol, ir.VoidType(), self.llvm, pointer.llvm, I32(4), mask.llvm)

    @property
    def lanes(self) -> int:
        return int(self.llvm.type.count)

    @property
    def is_float64(self) -> bool:
        return bool(self.llvm.type.element == F64)

    def coerce(self, other: Any) -> Vector:
        if isinstance(other, Value):
            return other if isinstance(other, Vector) else Vector.splat(other, self.lanes)
        return Vector(self.llvm.type([float(other)] * self.lanes))

    def is_nan(self) -> Mask:
        return Mask(get_builder().fcmp_unordered("uno", self.llvm, self.llvm))

    def call_intrinsic(self, name: str) -> Vector:
        symbol = f"llvm.{name}.v{self.lanes}{self.llvm.type.element.intrinsic_name}"
        return Vector(emit_call(symbol, self.llvm.type, self.llvm))

    def to_float64(self) -> Vector:
        return Vector(get_builder().fpext(self.llvm, ir.VectorType(F64, self.lanes)))

    def to_float32(self) -> Vector:
        return Vector(get_builder().fptrunc(self.llvm, ir.VectorType(F32, self.lanes)))

    def shuffle(self, other: Vector, indices: Sequence[int]) -> Vector:
        mask = ir.VectorType(I32, len(indices))(list(indices))
        return Vector(get_builder().shuffle_vector(self.llvm, other.llvm, mask))


def emit_select(mask: Mask, if_true: Any, if_false: Any) -> Any:
    if isinstance(mask.llvm.type, ir.VectorType):
        typed = next((x for x in (if_true, if_false) if isinstance(x, Vector)), Vector.splat(0, mask.llvm.type.count))
        return Vector(get_builder().select(mask.llvm, typed.coerce(if_true).llvm, typed.coerce(if_false).llvm))
    return Int(get_builder().select(mask.llvm, to_llvm(if_true), to_llvm(if_false)))


def allocate_stack(count: int) -> Floats:
    with get_builder().goto_entry_block():
        memory = get_builder().alloca(F32, count)
    memory.align = 64
    return Floats(memory)


def emit_loop(count: Any, body: Callable[..., Sequence[Value] | None], *carried: Value, step: int = 1) -> list[Any]:
    """A run-time loop, which runs at least once: `carried = body(index, *carried)`. Returns the last `carried`."""
    emit = get_builder()
    entry_block, body_block = emit.block, emit.append_basic_block()
    emit.branch(body_block)
    emit.position_at_end(body_block)
    starts = [Int(I64(0)), *carried]
    current = [type(start)(emit.phi(start.llvm.type)) for start in starts]
    updated: list[Any] = [*(body(*current) or ())]
    index = Int(current[0].llvm) + step
    for phi, start, update in zip(current, starts, [index, *updated], strict=True):
        phi.llvm.add_incoming(start.llvm, entry_block)
        phi.llvm.add_incoming(update.llvm, emit.block)
    exit_block = emit.append_basic_block()
    emit.cbranch((index < count).llvm, body_block, exit_block)
    emit.position_at_end(exit_block)
    return updated


def emit_if_else(condition: Any, *branches: Callable[[], Sequence[Value]]) -> list[Any]:
    """A run-time `first() if condition else second()`."""
    emit, outcomes = get_builder(), []
    with emit.if_else(condition.llvm) as blocks:
        for block, branch in zip(blocks, branches, strict=True):
            with block:
                outcomes.append((branch(), emit.block))
    results = [type(value)(emit.phi(value.llvm.type)) for value in outcomes[0][0]]
    for values, block in outcomes:
        for result, value in zip(results, values, strict=True):
            result.llvm.add_incoming(value.llvm, block)
    return results


@contextmanager
def emit_if(condition: Any) -> Iterator[None]:
    """A run-time `if`."""
    with get_builder().if_then(condition.llvm):
        yield
