"""A tensor's shape and type, reading its value, and converting and copying it."""

import copy
from collections.abc import Callable
from typing import Any, cast, overload

import numpy as np

from lamina.core import devices, dtypes
from lamina.core.aliasing import export_array
from lamina.core.arguments import normalize_axis, to_numpy_dtype
from lamina.core.dtypes import get_dtype
from lamina.core.node_ref import NodeRef
from lamina.core.operands import convert_dtype, copy_to_tensor
from lamina.core.tensor_base import FLOAT32, TensorBase, apply, copy_to_device, wrap_node, wrap_ref
from lamina.core.tensor_protocol import Size
from lamina.errors import GradientError, ShapeError
from lamina.graph import Array, DType, context
from lamina.ops.movement import RESHAPE, ToShape

_NOT_COPIED = ("_ref", "_view_base", "_leaf_hooks", "_entry")


def _get_attributes(tensor: TensorBase) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _NOT_COPIED}


def _make_cast[T: TensorBase](dtype: DType) -> Callable[[Conversion[T]], T]:
    def cast_tensor(self: Any) -> Any:
        return convert_dtype(self, dtype)

    return cast_tensor


class Conversion[T: TensorBase]:
    __array_priority__ = 1000  # so that `array * tensor` is a tensor

    @property
    def shape(self: T) -> Size:
        return Size(self._ref.meta.shape)

    @property
    def dtype(self: T) -> dtypes.dtype:
        return get_dtype(self._ref.meta.dtype)

    @property
    def ndim(self: T) -> int:
        return len(self._ref.meta.shape)

    @property
    def device(self: T) -> devices.device:
        """The device that holds the value."""
        return devices.get_node_device(self._ref.meta)

    @property
    def is_cuda(self: T) -> bool:
        """Whether the value is on a GPU."""
        return self.device.type == "cuda"

    @property
    def is_cpu(self: T) -> bool:
        """Whether the value is on the CPU."""
        return self.device.type == "cpu"

    is_xpu = is_mps = is_meta = is_sparse = False  # lamina has none of these devices and layouts

    @overload
    def size(self: T, dim: None = None) -> Size: ...
    @overload
    def size(self: T, dim: int) -> int: ...
    def size(self: T, dim: int | None = None) -> Size | int:
        shape = self._ref.meta.shape
        return Size(shape) if dim is None else shape[normalize_axis(dim, len(shape))]

    def dim(self: T) -> int:
        return len(self._ref.meta.shape)

    def numel(self: T) -> int:
        return self._ref.meta.size

    ndimension, nelement = dim, numel

    def element_size(self: T) -> int:
        return self._meta.dtype.itemsize

    def is_floating_point(self: T) -> bool:
        return self._meta.dtype.kind == "f"

    def __len__(self: T) -> int:
        if not self._ref.meta.shape:
            raise TypeError("A scalar tensor has no length.")
        return self._ref.meta.shape[0]

    def numpy(self: T, *, force: bool = False) -> Array:
        """An array that shares this tensor's memory. Off the CPU it is a copy, which is read-only unless `force`."""
        return self._read_array().copy() if force and self.device.type != "cpu" else export_array(self._ref)

    def __array__(self: T, dtype: Any = None, copy: bool | None = None) -> Array:
        if not copy and (dtype is None or dtype == self._meta.dtype):
            return self.numpy()
        if copy is False:
            raise ValueError(f"Converting a tensor of {self._meta.dtype} to {dtype} needs a copy, but copy=False.")
        return np.array(self._read_array(), dtype, order="C")

    def __array_wrap__(self: T, array: Array, context: Any = None, return_scalar: bool = False) -> T:
        """As in PyTorch, `np.exp(tensor)` is a tensor."""
        if self._requires_grad and context.grad_enabled:
            raise GradientError("A NumPy function would lose this tensor's gradient. Use lamina's, or .detach() first.")
        return cast("T", copy_to_tensor(array))

    def tolist(self: T) -> Any:
        return self._read_array().tolist()

    def item(self: T) -> Any:
        """The only element, as a Python number."""
        if self._ref.meta.size != 1:
            raise ShapeError(
                f"A tensor of shape {self._meta.shape} is not one value. "
                "Reduce it first (.mean(), .any(), .all()), or use .tolist()."
            )
        return self._read_array().item()

    def __bool__(self: T) -> bool:
        return bool(self.item())

    def __int__(self: T) -> int:
        return int(self.item())

    def __float__(self: T) -> float:
        return float(self.item())

    def __index__(self: T) -> int:
        if self._meta.dtype.kind == "f" or self.numel() != 1:
            raise TypeError("Only a tensor of one integer can be an index.")
        return int(self.item())

    def detach(self: T) -> T:
        """An untracked tensor that shares this one's value, so that in-place ops on either change both."""
        return wrap_ref(self._ref)  # type: ignore[return-value]

    def clone(self: T, *, memory_format: Any = None) -> T:
        """An independent tensor that passes gradients back. No memory is copied until one of the two changes."""
        if self._requires_grad and context.grad_enabled:
            return apply(RESHAPE, self, attrs=ToShape(self._meta.shape))
        return wrap_node(self._ref.node)  # type: ignore[return-value]

    def __deepcopy__[S: TensorBase](self: S, memo: dict[int, Any]) -> S:
        if self._entry is not None:
            raise GradientError("deepcopy cannot copy a tensor that was computed with gradients. Use .detach() on it.")
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate._ref = memo.setdefault(id(self._ref), NodeRef(self._node))
        vars(duplicate).update(copy.deepcopy(_get_attributes(self), memo))
        return duplicate

    def __reduce__(self: T) -> tuple[Any, ...]:
        arguments = type(self), self._read_array().copy(), str(self.device)
        return _unpickle_tensor, arguments, {**_get_attributes(self), "_grad": None}

    def to(self: T, *targets: Any, copy: bool = False, **options: Any) -> T:
        """Takes a `dtype`, a `device`, or a tensor to match. `non_blocking` and `memory_format` change no value."""
        device, dtype = parse_to_arguments(*targets, **options)
        result = self if device is None else copy_to_device(self, device._accelerator)
        result = convert_dtype(result, self._meta.dtype if dtype is None else dtype)
        return result.clone() if copy else result

    def cpu(self: T) -> T:
        """The tensor on the CPU: itself if it is there already."""
        return copy_to_device(self, None)

    def pin_memory[S: TensorBase](self: S) -> S:
        """The tensor itself: transfers overlap the GPU's work without it."""
        return self

    def cuda(self: T, device: Any = None, non_blocking: bool = False) -> T:
        """The tensor on a GPU. Raises if there is none."""
        return self.to("cuda" if device is None else device)

    def type_as(self: T, other: T) -> T:
        """The tensor in the type of `other`, and on its device unless that is the CPU."""
        device = other._ref.meta.device
        return convert_dtype(self if device is None else copy_to_device(self, device), other.dtype)

    # These shadow built-in names, so they come last.

    def type(self: T, dtype: Any) -> T:
        return convert_dtype(self, to_numpy_dtype(dtype))

    def bfloat16(self: T) -> T:
        return convert_dtype(self, to_numpy_dtype(dtypes.bfloat16))

    half, float, double = _make_cast(dtypes.float16), _make_cast(FLOAT32), _make_cast(dtypes.float64)
    short, int, long = _make_cast(dtypes.int16), _make_cast(dtypes.int32), _make_cast(dtypes.int64)
    byte, bool = _make_cast(dtypes.uint8), _make_cast(dtypes.bool_)


def parse_to_arguments(
    *targets: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    memory_format: devices.MemoryFormat | None = None,
) -> tuple[devices.device | None, DType | None]:
    """The device and the type that the arguments of `to` ask for."""
    for target in targets:
        if isinstance(target, (str, int, devices.device)) and target is not dtypes.bfloat16:
            device = target
        elif isinstance(target, TensorBase):
            device, dtype = target.device, target.dtype
        elif target is not None:
            dtype = target
    return None if device is None else devices.device(device), None if dtype is None else to_numpy_dtype(dtype)


def _unpickle_tensor(cls: type[TensorBase], values: Array, device: str = "cpu") -> TensorBase:
    tensor = object.__new__(cls)
    tensor._share_ref(copy_to_tensor(values).to(device))
    return tensor
