"""The public `Tensor`, composed of one mixin for each family of methods."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from lamina.core.aliasing import make_shared_ref
from lamina.core.arguments import parse_integers, to_numpy_dtype
from lamina.core.devices import resolve_accelerator
from lamina.core.node_ref import NodeRef, ViewRef
from lamina.core.operands import convert_dtype, copy_to_tensor, make_filled, promote_types
from lamina.core.tensor_base import FLOAT32, TensorBase, copy_to_device, wrap_ref
from lamina.core.tensor_protocol import Size
from lamina.core.tensors.arithmetic import Arithmetic
from lamina.core.tensors.conversion import Conversion
from lamina.core.tensors.gradients import Gradients
from lamina.core.tensors.in_place import InPlace
from lamina.core.tensors.indexing import Indexing
from lamina.core.tensors.printing import Printing
from lamina.core.tensors.reductions import Reductions
from lamina.core.tensors.sorting import Sorting
from lamina.core.tensors.views import Views
from lamina.errors import ShapeError
from lamina.graph import DType


def apply_factory_options(
    x: TensorBase, device: Any = None, requires_grad: bool = False, memory_format: Any = None, pin_memory: bool = False
) -> Tensor:
    """Applies the options that all factory functions take. `memory_format` and `pin_memory` have no effect."""
    result = cast("Tensor", copy_to_device(x, None if device is None else resolve_accelerator(device)))
    return result.requires_grad_() if requires_grad else result


def construct_tensor(arguments: Sequence[Any], dtype: DType) -> TensorBase:
    """Implements `Tensor(...)` and `LongTensor(...)`: zeros for sizes, else the data, shared if it has `dtype`."""
    if len(arguments) == 1 and not isinstance(arguments[0], (int, np.integer, Size)):
        data = arguments[0]
        if isinstance(data, np.ndarray):
            data = wrap_ref(make_shared_ref(data))
        if isinstance(data, Tensor):
            return convert_dtype(data.view(data.shape), np.dtype(dtype))
        return copy_to_tensor(data, dtype)
    return apply_factory_options(make_filled(parse_integers(arguments or (0,)), 0, dtype))


class Tensor(
    Conversion["Tensor"],
    Gradients["Tensor"],
    Views["Tensor"],
    Arithmetic["Tensor"],
    Indexing["Tensor"],
    Reductions["Tensor"],
    Sorting["Tensor"],
    InPlace["Tensor"],
    Printing["Tensor"],
    TensorBase,
):
    """An array that records the operations on it, to run them fused and to differentiate them.

    Make one with `lamina.tensor`. `Tensor(data)` and `Tensor(2, 3)` give float32, as in PyTorch.
    """

    _ref: NodeRef | ViewRef  # mypy counts a protocol's attribute as abstract until a subclass declares it

    def __init__(self, *data_or_sizes: Any) -> None:
        vars(self).update(vars(construct_tensor(data_or_sizes, FLOAT32)))

    @property
    def T(self) -> Tensor:  # In a mixin, this name would shadow the type parameter.
        return self.permute(*reversed(range(self.ndim)))

    def _resolve_device(self, device: Any) -> Any:
        return self.device if device is None else device

    def new(self, *data_or_sizes: Any) -> Tensor:
        return apply_factory_options(construct_tensor(data_or_sizes, self._meta.dtype), self.device)

    def new_tensor(self, data: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        values = copy_to_tensor(data, to_numpy_dtype(dtype, self._meta.dtype))
        return apply_factory_options(values, self._resolve_device(device), **options)

    def new_full(
        self, size: Sequence[int], fill_value: float, *, dtype: Any = None, device: Any = None, **options: Any
    ) -> Tensor:
        values = make_filled(parse_integers(size), fill_value, to_numpy_dtype(dtype, self._meta.dtype))
        return apply_factory_options(values, self._resolve_device(device), **options)

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        return self.new_full(size, 0, **options)

    def new_ones(self, *size: Any, **options: Any) -> Tensor:
        return self.new_full(size, 1, **options)

    new_empty = new_zeros


TensorBase._result_type = Tensor


def _to_function[Method: Callable[..., Any]](method: Method) -> Method:
    """A method as a free function. A number may come first if a tensor follows it."""

    @functools.wraps(method)
    def call_method(input: Any, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
        if not isinstance(input, Tensor):
            if not (isinstance(input, (int, float)) and args and isinstance(args[0], Tensor)):
                raise TypeError(f"Expected a tensor but got {type(input).__name__}. Wrap it in lamina.tensor().")
            input = promote_types((input, args[0]))[0]
        result = method(input, *args, **kwargs)
        if out is None:
            return result
        if not isinstance(out, Tensor) or not isinstance(result, Tensor) or out.shape != result.shape:
            raise ShapeError("out must be one tensor of the result's shape. Leave it out, and use the result.")
        return out.copy_(result)

    return cast(Method, call_method)
