"""Functions that make tensors. Each also takes `device` and `requires_grad`."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from lamina.core import dtypes
from lamina.core.aliasing import make_shared_ref
from lamina.core.arguments import parse_integers, to_numpy_dtype
from lamina.core.generator import Generator, default_generator, sample_uniform
from lamina.core.operands import (
    convert_dtype,
    copy_to_tensor,
    is_foreign_tensor,
    make_filled,
    promote_types,
    tensor_on_same_device,
    view_foreign_tensor,
)
from lamina.core.tensor_base import wrap_ref
from lamina.core.tensors import Tensor, apply_factory_options, construct_tensor
from lamina.errors import SettingsError, ShapeError
from lamina.graph import Array, DType, Shape


def tensor(data: Any, dtype: Any = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """A copy of any array-like. Python floats become float32; NumPy arrays keep their type."""
    if isinstance(data, Tensor):
        device = data._resolve_device(device)
    return apply_factory_options(copy_to_tensor(data, dtype), device, requires_grad)


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """As `tensor`, but it shares the memory of a tensor or an array that needs no conversion."""
    if isinstance(data, np.ndarray) or is_foreign_tensor(data):
        data = from_dlpack(data)
    return data.to(device=device, dtype=dtype) if isinstance(data, Tensor) else tensor(data, dtype, device=device)


def from_numpy(array: Array) -> Tensor:
    """A tensor that shares the memory of `array`."""
    return cast(Tensor, wrap_ref(make_shared_ref(array)) if isinstance(array, np.ndarray) else copy_to_tensor(array))


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the memory of another library's tensor on the CPU."""
    return from_numpy(view_foreign_tensor(ext_tensor) if is_foreign_tensor(ext_tensor) else ext_tensor)


def get_rng_state() -> Tensor:
    """The default generator's state, as 16 bytes for `set_rng_state`."""
    return cast(Tensor, default_generator.get_state())


def _convert_array(values: Array, dtype: Any, default_dtype: DType, options: dict[str, Any]) -> Tensor:
    return apply_factory_options(copy_to_tensor(values, to_numpy_dtype(dtype, default_dtype)), **options)


def _parse_shape(sizes: Sequence[Any], size: Sequence[int] | None) -> Shape:
    shape = parse_integers(sizes if size is None else (size,))
    if min(shape, default=0) < 0:
        raise ShapeError(f"A tensor cannot have shape {shape}: sizes must be non-negative.")
    return shape


def full(size: Sequence[int], fill_value: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    """A tensor filled with `fill_value`, whose type determines the default `dtype`."""
    value = fill_value.item() if isinstance(fill_value, (Tensor, np.generic)) else fill_value
    dtype = to_numpy_dtype(dtype, promote_types((value,))[0].dtype)
    return apply_factory_options(make_filled(_parse_shape((), size), value, dtype), **options)


def zeros(*sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """All zeros."""
    return full(_parse_shape(sizes, size), 0.0, **options)


def ones(*sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """All ones."""
    return full(_parse_shape(sizes, size), 1.0, **options)


def full_like(input: Tensor, fill_value: float, **options: Any) -> Tensor:
    """`full` with the shape, type and device of `input`."""
    return input.new_full(input.shape, fill_value, **options)


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """`zeros` with the shape, type and device of `input`."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    """`ones` with the shape, type and device of `input`."""
    return full_like(input, 1, **options)


# Zeros cost nothing until they are read.
empty, empty_like = zeros, zeros_like


def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, **options: Any) -> Tensor:
    """From `start` up to but not including `end`. With one argument, from 0."""
    bounds = [np.asarray(bound).item() for bound in ((0, start, step) if end is None else (start, end, step))]
    if not bounds[2]:
        raise SettingsError("arange needs a step other than 0.")
    return _convert_array(np.arange(*bounds), dtype, promote_types(bounds)[0].dtype, options)


def linspace(start: float, end: float, steps: int, *, dtype: Any = None, **options: Any) -> Tensor:
    """`steps` evenly spaced values, both ends included."""
    return _convert_array(np.linspace(float(start), float(end), steps), dtype, dtypes.float32, options)


def eye(n: int, m: int | None = None, *, dtype: Any = None, **options: Any) -> Tensor:
    """A matrix with ones on its diagonal and zeros elsewhere."""
    return apply_factory_options(copy_to_tensor(np.eye(n, m, dtype=to_numpy_dtype(dtype, dtypes.float32))), **options)


def rand(
    *sizes: Any,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    """Uniform between 0 and 1."""
    dtype = to_numpy_dtype(dtype, dtypes.float32)
    if dtype.kind != "f":
        raise ShapeError(f"rand cannot make {dtype} values. Use a float type, or lamina.randint.")
    values = sample_uniform(_parse_shape(sizes, size), dtype, generator)
    if dtype == dtypes.float16:  # a sample could round to 1
        values = values.clamp(max=1 - np.finfo(dtype).epsneg)
    return apply_factory_options(values, **options)


def randn(*sizes: Any, generator: Generator | None = None, requires_grad: bool = False, **options: Any) -> Tensor:
    """Normal, with mean 0 and variance 1."""
    return zeros(*sizes, **options).normal_(generator=generator).requires_grad_(requires_grad)


def rand_like(input: Tensor, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    """`rand` with the shape, type and device of `input`."""
    return rand(input.shape, dtype=to_numpy_dtype(dtype, input.dtype), device=input._resolve_device(device), **options)


def randn_like(input: Tensor, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    """`randn` with the shape, type and device of `input`."""
    return randn(input.shape, dtype=to_numpy_dtype(dtype, input.dtype), device=input._resolve_device(device), **options)


def randint_like(
    input: Tensor, low: int = 0, high: int | None = None, *, dtype: Any = None, device: Any = None, **options: Any
) -> Tensor:
    """`randint` with the shape, type and device of `input`. A single bound is `high`."""
    options |= {"dtype": to_numpy_dtype(dtype, input.dtype), "device": input._resolve_device(device)}
    return randint(*((0, low) if high is None else (low, high)), input.shape, **options)


def normal(mean: Any = 0.0, std: Any = 1.0, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """Normal, with a mean and a standard deviation that may be tensors."""
    operands: list[Tensor] = promote_types((mean, std), floating=True)
    center, scale = (x.detach() for x in operands)
    requires_grad, dtype = options.pop("requires_grad", False), to_numpy_dtype(options.pop("dtype", None), center.dtype)
    options.setdefault("device", (center if isinstance(mean, Tensor) else scale).device)
    noise = randn(np.broadcast_shapes(center.shape, scale.shape) if size is None else size, dtype=dtype, **options)
    return convert_dtype(noise * scale + center, dtype).requires_grad_(requires_grad)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    """Integers from `low` up to but not including `high`: `randint(high, size)` or `randint(low, high, size)`."""
    if size is None:
        high, size = None, high
    values = cast(Tensor, make_filled(_parse_shape((), size), 0, to_numpy_dtype(dtype, dtypes.int64)))
    values.random_(int(low), None if high is None else int(high), generator=generator)
    return apply_factory_options(values, **options)


def randperm(n: int, *, generator: Generator | None = None, dtype: Any = None, **options: Any) -> Tensor:
    """0 to n - 1 in random order."""
    order = (generator or default_generator).numpy().permutation(_parse_shape((int(n),), None)[0])
    return _convert_array(order, dtype, dtypes.int64, options)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices sampled in proportion to the weights in a vector, or in each row of a matrix."""
    weights, rng = np.atleast_2d(input._read_array().astype(float)), (generator or default_generator).numpy()
    samples = [rng.choice(len(row), num_samples, replacement, row / row.sum()) for row in weights]
    return tensor_on_same_device(input, np.reshape(samples, (*input.shape[:-1], num_samples)), dtypes.int64)


class _TypedConstructor:
    """PyTorch's legacy constructors, which also name a dtype in `x.type(...)`."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.__numpy_dtype__ = np.dtype(dtype)

    def __call__(self, *data_or_sizes: Any) -> Tensor:
        return cast(Tensor, construct_tensor(data_or_sizes, self.dtype))


FloatTensor, DoubleTensor = _TypedConstructor(dtypes.float32), _TypedConstructor(dtypes.float64)
LongTensor, IntTensor = _TypedConstructor(dtypes.int64), _TypedConstructor(dtypes.int32)
ByteTensor, BoolTensor = _TypedConstructor(dtypes.uint8), _TypedConstructor(dtypes.bool_)
