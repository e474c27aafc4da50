"""Prepares the operands of ops: conversion to tensors, PyTorch's type promotion, and shape changes.

Unlike a tensor's methods, the shape functions create no views, and may return their argument.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, cast

import numpy as np

from lamina.core.arguments import to_numpy_dtype
from lamina.core.node_ref import make_leaf, retag_device
from lamina.core.tensor_base import FLOAT32, TensorBase, apply, copy_to_device, make_scalar, wrap_node
from lamina.core.tensor_protocol import Operand
from lamina.errors import ShapeError
from lamina.graph import ANY_DEVICE, Array, DType, Op, Shape
from lamina.ops.elementwise import BOOL, CAST, ToDType
from lamina.ops.indexing import INT64
from lamina.ops.movement import CONCAT, EXPAND, PERMUTE, RESHAPE, SLICE, Axes, Axis, SliceSpec, ToShape

OPERAND_TYPES = (TensorBase, float, int, np.number, np.bool_, np.ndarray)
KIND_RANK = {"b": 0, "u": 1, "i": 1, "f": 2}


def is_foreign_tensor(data: Any) -> bool:
    """Whether `data` is a tensor of another library that supports DLPack, such as PyTorch."""
    return hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)


def view_foreign_tensor(data: Any) -> Array:
    """An array over the memory of `data`, or a copy if that is on another device. No gradient flows back."""
    try:
        values = np.from_dlpack(data.detach() if getattr(data, "requires_grad", False) else data, device="cpu")
        if values.dtype.kind not in "biuf":  # once JAX is imported, NumPy also accepts bfloat16
            raise TypeError(f"{values.dtype} is not supported.")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        with suppress(RuntimeError, TypeError):
            if (values := np.asarray(data)).dtype.kind in "biuf":
                return values
        raise TypeError(f"Cannot read this {type(data).__name__}: {error} Pass .float().cpu() of it.") from error
    return values


def copy_to_tensor(data: Any, dtype: Any = None) -> TensorBase:
    """A copy of any array-like. Python floats become float32; arrays and tensors keep their type."""
    if isinstance(data, TensorBase):
        return convert_dtype(wrap_node(data._node), to_numpy_dtype(dtype, data._meta.dtype))
    try:
        values = view_foreign_tensor(data) if is_foreign_tensor(data) else np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"A tensor needs rows of equal length: {error}") from None
    inferred = to_numpy_dtype(values.dtype)
    if inferred.kind == "f" and (type(data) is float or isinstance(data, (list, tuple))):
        while isinstance(data, (list, tuple)) and data:
            data = data[0]
        data = view_foreign_tensor(data) if is_foreign_tensor(data) else data
        inferred = data.dtype if getattr(data, "dtype", INT64).kind == "f" else FLOAT32
    node = make_leaf(values, to_numpy_dtype(dtype, inferred))
    node.device = None
    return wrap_node(node)


def convert_dtype[T: TensorBase](x: T, dtype: DType) -> T:
    """`x` itself if it already has this type."""
    return x if x._ref.meta.dtype == dtype else apply(CAST, x, attrs=ToDType(dtype.name))


def _promote_pair(a: DType, b: DType) -> DType:
    if KIND_RANK[a.kind] == KIND_RANK[b.kind]:
        return np.promote_types(a, b)
    return a if KIND_RANK[a.kind] > KIND_RANK[b.kind] else b


def _normalize_operand(operand: Any) -> Any:
    if not isinstance(operand, OPERAND_TYPES):
        raise TypeError(f"Expected a tensor or a number but got {type(operand).__name__}. Wrap it in lamina.tensor().")
    if isinstance(operand, np.ndarray):
        return copy_to_tensor(operand)
    return operand.item() if isinstance(operand, np.generic) else operand


def promote_types[T: TensorBase](operands: Sequence[Operand[T]], floating: bool = False) -> list[T]:
    """The operands as tensors of one type, which `floating` makes a float.

    Scalar tensors, then Python numbers, affect the result only if they are of a higher kind (bool, int, float).
    """
    values = list(map(_normalize_operand, operands))
    dtype_groups: tuple[list[DType], ...] = ([], [], [])
    for x in values:
        if isinstance(x, TensorBase):
            dtype_groups[0 if x._meta.shape else 1].append(x._meta.dtype)
        else:
            dtype_groups[2].append(FLOAT32 if isinstance(x, float) else BOOL if isinstance(x, bool) else INT64)
    dtype = max([reduce(_promote_pair, group) for group in dtype_groups if group], key=lambda x: KIND_RANK[x.kind])
    if floating and dtype.kind != "f":
        dtype = FLOAT32
    return [convert_dtype(x, dtype) if isinstance(x, TensorBase) else make_scalar(x, dtype) for x in values]  # type: ignore[misc]


def apply_binary[T: TensorBase](op: Op[Any], a: Operand[T], b: Operand[T], floating: bool = False) -> T:
    """Applies an op of two operands. The usual cases skip the work of promotion."""
    if isinstance(a, TensorBase) and (dtype := a._ref.meta.dtype).kind == "f":
        if isinstance(b, TensorBase):
            if b._ref.meta.dtype == dtype:
                return apply(op, a, b)
        elif type(b) is float or type(b) is int:
            return apply(op, a, make_scalar(float(b), dtype))  # type: ignore[return-value]
    return apply(op, *promote_types((a, b), floating))


def to_floating[T: TensorBase](x: T) -> T:
    return x if x._ref.meta.dtype.kind == "f" else convert_dtype(x, FLOAT32)


def is_half(x: TensorBase) -> bool:
    return x._ref.meta.dtype.char == "e"


def call_in_float32[T: TensorBase](function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Calls `function` on float32 copies of its float16 `args`, whose sums could overflow, and rounds once.

    In-place changes of the copies, such as those of running statistics, are written back.
    """
    copies = [convert_dtype(x, FLOAT32) if isinstance(x, TensorBase) and is_half(x) else x for x in args]
    result = function(*copies, **kwargs)
    for original, copy in zip(args, copies, strict=True):
        if copy is not original and copy._ref.version:
            original.copy_(copy)
    return result.half()


def to_tensor_with_dtype(value: Any, dtype: DType) -> TensorBase:
    """Any value as a tensor of this type. A tensor stays on the tape."""
    if isinstance(value, TensorBase):
        return convert_dtype(value, dtype)
    return make_scalar(value, dtype) if isinstance(value, (int, float)) else copy_to_tensor(value, dtype)


def tensor_on_same_device[T: TensorBase](x: T, data: Any, dtype: Any = None) -> T:
    """`data`, computed on the host, as a tensor on the device of `x`."""
    return cast("T", copy_to_device(copy_to_tensor(data, dtype), x._meta.device))


def make_device_agnostic[T: TensorBase](constant: T) -> T:
    """A constant on the CPU in a form that ops on any device accept."""
    node = constant._node
    is_cpu_constant = node.device is None and node.value is not None
    return cast("T", wrap_node(retag_device(node, ANY_DEVICE))) if is_cpu_constant else constant


def reshape_tensor[T: TensorBase](x: T, shape: Shape) -> T:
    return x if x._ref.meta.shape == shape else apply(RESHAPE, x, attrs=ToShape(shape))


def expand_tensor[T: TensorBase](x: T, shape: Shape) -> T:
    return x if x._ref.meta.shape == shape else apply(EXPAND, x, attrs=ToShape(shape))


def permute_tensor[T: TensorBase](x: T, axes: Sequence[int]) -> T:
    return x if list(axes) == sorted(axes) else apply(PERMUTE, x, attrs=Axes(tuple(axes)))


def make_axis_slice(shape: Shape, axis: int, spec: int | tuple[int, int, int]) -> SliceSpec:
    """An index, or (start, count, step), on one axis."""
    return SliceSpec((*[(0, size, 1) for size in shape[:axis]], spec))


def narrow_tensor[T: TensorBase](x: T, axis: int, start: int, count: int) -> T:
    return apply(SLICE, x, attrs=make_axis_slice(x._meta.shape, axis, (start, count, 1)))


def unstack_pair[T: TensorBase](pair: T) -> tuple[T, T]:
    """The two rows of a stacked result, such as a mean and a variance."""
    return apply(SLICE, pair, attrs=SliceSpec((0,))), apply(SLICE, pair, attrs=SliceSpec((1,)))


def concat_tensors[T: TensorBase](parts: Sequence[T], axis: int) -> T:
    return apply(CONCAT, *parts, attrs=Axis(axis))


def make_filled(shape: Shape, value: float, dtype: DType) -> TensorBase:
    return apply(EXPAND, make_scalar(value, dtype), attrs=ToShape(shape))


def replace_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `axis` replaced by `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
