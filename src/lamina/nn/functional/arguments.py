"""Argument handling: sizes as pairs, and 1-D or unbatched inputs as the NCHW tensors that the ops take."""

from collections.abc import Sequence
from operator import index
from typing import Any

from lamina.core import Tensor
from lamina.core.operands import reshape_tensor
from lamina.errors import ShapeError, UnsupportedError
from lamina.ops.im2col import Pair

type Sizes = int | Sequence[int]
_LAYOUTS = {1: "channels, length", 2: "channels, height, width"}


def to_pair(value: Any, dims: int = 2, height: int = 1) -> Pair:
    """(height, width) from one integer or one per axis. If `dims` is 1, the height is `height`."""
    if type(value) is int:
        return (value if dims == 2 else height), value
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(sizes) not in (1, dims):
        raise ShapeError(f"Expected one number or {dims} but got {value}.")
    return (index(sizes[0]) if dims == 2 else height), index(sizes[-1])


def as_images(name: str, x: Tensor, dims: int) -> Tensor:
    """Reshapes `x` to (batch, channels, height, width). A 1-D input becomes an image of one row."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} takes a tensor but got {type(x).__name__}. Wrap it in lamina.tensor().")
    shape = x._ref.meta.shape
    if len(shape) == 4 and dims == 2:
        return x
    if len(shape) not in (dims + 1, dims + 2):
        raise ShapeError(
            f"{name} expects shape (batch, {_LAYOUTS[dims]}), with or without the batch, but got {shape}. "
            "Add a missing axis with .unsqueeze()."
        )
    return reshape_tensor(x, (*(shape[: -dims - 1] or (1,)), shape[-dims - 1], *(1, *shape[-dims:])[-2:]))


def restore_rank(images: Tensor, x: Tensor, dims: int) -> Tensor:
    """Drops the axes that `as_images` added to `x`."""
    rank = len(x._ref.meta.shape)
    if rank == 4:
        return images
    shape = images._ref.meta.shape
    return reshape_tensor(images, shape[dims + 2 - rank : 2] + shape[-dims:])


def reject_unsupported(name: str, **arguments: Any) -> None:
    """Raises for the first argument that is neither None nor False."""
    for argument, value in arguments.items():
        if value is not None and value is not False:
            raise UnsupportedError(f"{name} does not support {argument}={value!r}. Leave it out.")


def assign_if_inplace(result: Tensor, input: Tensor, inplace: bool) -> Tensor:
    if not inplace:
        return result
    input._assign_value(result)
    return input
