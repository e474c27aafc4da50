"""Element types under PyTorch's names. NumPy's dtypes cannot be subclassed or extended, so `dtype` wraps one."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    _Base = np.dtype[Any]
else:
    _Base = object


class dtype(_Base):  # type: ignore[misc]
    """An element type with PyTorch's attributes. It equals the NumPy dtype, and NumPy accepts it as one."""

    is_floating_point: bool
    is_signed: bool
    is_complex = False
    __numpy_dtype__: np.dtype[Any]

    def __new__(cls, numpy_dtype: Any) -> dtype:
        return get_dtype(np.dtype(numpy_dtype))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = vars(self)[name] = getattr(self.__numpy_dtype__, name)
        return value

    def __eq__(self, other: object) -> bool:
        if isinstance(other, dtype):
            return self is other
        try:
            return other is not None and self.__numpy_dtype__ == other
        except TypeError:  # not a NumPy type, such as `lamina.bfloat16`
            return False

    def __hash__(self) -> int:
        return hash(self.__numpy_dtype__)

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype, (self.__numpy_dtype__,)

    def __str__(self) -> str:
        return str(self.__numpy_dtype__)

    def __repr__(self) -> str:
        return f"lamina.{self}"


_instances: dict[np.dtype[Any], dtype] = {}


def get_dtype(numpy_dtype: np.dtype[Any]) -> dtype:
    """There is one instance for each type, so that `is` compares them as it does in PyTorch."""
    try:
        return _instances[numpy_dtype]
    except KeyError:
        instance = object.__new__(dtype)
        instance.__numpy_dtype__ = numpy_dtype
        instance.is_floating_point, instance.is_signed = numpy_dtype.kind == "f", numpy_dtype.kind in "fi"
        return _instances.setdefault(numpy_dtype, instance)


bool_, uint8, int8, int16, int32, int64 = map(dtype, (np.bool_, np.uint8, np.int8, np.int16, np.int32, np.int64))
float16, float32, float64 = map(dtype, (np.float16, np.float32, np.float64))
bfloat16 = "bfloat16"  # only for `autocast`: no tensor is stored in it
