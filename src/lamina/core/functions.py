"""Public functions that have no `Tensor` method, and PyTorch's global settings."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from lamina.backends import cuda
from lamina.core import devices, dtypes
from lamina.core.arguments import Dims, accept_numpy_keywords, normalize_axis
from lamina.core.operands import (
    concat_tensors,
    expand_tensor,
    permute_tensor,
    promote_types,
    replace_axis,
    reshape_tensor,
    tensor_on_same_device,
)
from lamina.core.tensor_base import FLOAT32
from lamina.core.tensor_protocol import Operand
from lamina.core.tensors import Tensor, arithmetic
from lamina.errors import SettingsError, ShapeError, UnsupportedError


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a lamina tensor."""
    return isinstance(obj, Tensor)


def get_default_dtype() -> dtypes.dtype:
    """The type that Python floats become."""
    return dtypes.float32


def std_mean(input: Tensor, dim: Dims = None, *, keepdim: bool = False, **options: Any) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean."""
    return input.std(dim, keepdim=keepdim, **options), input.mean(dim, keepdim)


def var_mean(input: Tensor, dim: Dims = None, *, keepdim: bool = False, **options: Any) -> tuple[Tensor, Tensor]:
    """The variance and the mean."""
    return input.var(dim, keepdim=keepdim, **options), input.mean(dim, keepdim)


def _promote_list(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors, in one type."""
    parts = list(tensors)
    if isinstance(tensors, Tensor) or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(f"{name} takes a list of tensors. Wrap other data in lamina.tensor().")
    if not parts:
        raise ShapeError(f"{name} needs at least one tensor.")
    return parts if len({part.dtype for part in parts}) == 1 else promote_types(parts)


@accept_numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along an axis that they have."""
    parts = _promote_list("cat", tensors)
    parts = [part for part in parts if part._meta.shape != (0,)] or parts  # `tensor([])` joins anything
    return concat_tensors(parts, normalize_axis(dim, parts[0].ndim))


concat = concatenate = cat


@accept_numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    parts = _promote_list("stack", tensors)
    shape, axis = parts[0]._meta.shape, normalize_axis(dim, parts[0].ndim + 1)
    for part in parts:
        if part._meta.shape != shape:
            raise ShapeError(f"stack needs equal shapes but got {shape} and {part._meta.shape}. Resize or pad them.")
    unit_shape = (*shape[:axis], 1, *shape[axis:])
    if axis < len(shape) and all(part._meta.value is not None for part in parts):
        # A batch of stored samples: joining first keeps it all in NumPy, with no node for each sample.
        return reshape_tensor(concat_tensors(parts, axis), replace_axis(unit_shape, axis, len(parts)))
    return concat_tensors([reshape_tensor(part, unit_shape) for part in parts], axis)


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along axis 0. A vector counts as one row."""
    return cat([part if part.ndim > 1 else part.view(1, -1) for part in tensors])


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins vectors end to end, and anything larger along axis 1."""
    parts = [part if part.ndim else part.view(1) for part in tensors]
    return cat(parts, int(any(part.ndim > 1 for part in parts)))


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand[Tensor], other: Operand[Tensor]) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where the condition holds, else `other`. With only a condition, the indices where it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return arithmetic.where(condition, input, other)


def isin(elements: Tensor, test_elements: Any) -> Tensor:
    """Whether each element is one of `test_elements`."""
    return tensor_on_same_device(elements, np.isin(elements._read_array(), np.asarray(test_elements)))


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """The distance from each row of `x1` to each row of `x2`."""
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, expanded to one shape."""
    shape = np.broadcast_shapes(*[x.shape for x in tensors])
    return tuple([x.expand(shape) for x in tensors])


def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    """One grid of coordinates for each vector."""
    if indexing not in ("ij", "xy"):
        raise SettingsError(f"indexing must be 'ij' or 'xy', not {indexing!r}.")
    vectors = list(tensors[0] if isinstance(tensors[0], (list, tuple)) else tensors)
    shape, ones = tuple([x.numel() for x in vectors]), (1,) * len(vectors)
    grids = [expand_tensor(x.view(replace_axis(ones, axis, -1)), shape) for axis, x in enumerate(vectors)]
    return tuple([grid.transpose(0, 1) if indexing == "xy" and len(grids) > 1 else grid for grid in grids])


def einsum(equation: str, *operands: Any) -> Tensor:
    """Sums products over named axes, as in `einsum("nchw,ndhw->ncd", a, b)`. An operand names each axis once."""
    tensors = list(operands[0] if len(operands) == 1 and isinstance(operands[0], (list, tuple)) else operands)
    terms, output_term = _parse_equation(equation.replace(" ", ""))
    if [len(term) for term in terms] != [x.ndim for x in tensors]:
        raise ShapeError(f"einsum needs one letter per axis, but got {equation!r} for {[x.shape for x in tensors]}.")
    sizes: dict[str, int] = {}
    for term, x in zip(terms, tensors, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            if sizes.setdefault(letter, size) != size:
                raise ShapeError(f"einsum got sizes {sizes[letter]} and {size} for the axis {letter!r}.")

    def group_axes(x: Tensor, term: str, *groups: str) -> Tensor:
        """One axis for each group of letters. Letters in no group are summed."""
        kept = "".join(groups)
        if summed := [axis for axis, letter in enumerate(term) if letter not in kept]:
            x, term = x.sum(summed), _intersect_letters(term, kept)
        shape = tuple([math.prod([sizes[letter] for letter in group]) for group in groups])
        return reshape_tensor(permute_tensor(x, [term.index(letter) for letter in kept]), shape)

    result, names = tensors[0].clone(), terms[0]
    for index, (term, x) in enumerate(zip(terms[1:], tensors[1:], strict=True), 2):
        needed, shared = output_term + "".join(terms[index:]), _intersect_letters(names, term)
        batch, inner = _intersect_letters(shared, needed), _subtract_letters(shared, needed)
        left = _intersect_letters(_subtract_letters(names, shared), needed)
        right = _intersect_letters(_subtract_letters(term, shared), needed)
        product = group_axes(result, names, batch, left, inner) @ group_axes(x, term, batch, inner, right)
        names = batch + left + right
        result = reshape_tensor(product, tuple([sizes[letter] for letter in names]))
    return group_axes(result, names, *output_term)


def _intersect_letters(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter in others)


def _subtract_letters(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter not in others)


def _parse_equation(equation: str) -> tuple[list[str], str]:
    inputs_text, arrow, output_term = equation.partition("->")
    terms = inputs_text.split(",")
    if not all(re.fullmatch("[a-zA-Z]*", term) and len(set(term)) == len(term) for term in (*terms, output_term)):
        raise UnsupportedError(
            f"einsum needs distinct letters for each operand's axes, and no '...', not {equation!r}."
        )
    if _subtract_letters(output_term, inputs_text):
        raise ShapeError(f"The result of {equation!r} names an axis that no operand has.")
    unique_letters = [letter for letter, count in Counter("".join(terms)).items() if count == 1]
    return terms, output_term if arrow else "".join(sorted(unique_letters))


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "inductor",
    mode: str | None = None,
) -> Any:
    """The module or function itself, since all work is compiled anyway. The options never change a result."""
    return compile if model is None else model


def set_float32_matmul_precision(precision: str) -> None:
    """Anything but "highest" lets a GPU round the factors of matrix products to TF32. The CPU never does."""
    if precision not in ("highest", "high", "medium"):
        raise SettingsError(f"precision must be 'highest', 'high' or 'medium', not {precision!r}.")
    cuda.matmul.allow_tf32 = precision != "highest"


def get_default_device() -> devices.device:
    """The device of a tensor that is created without one: the CPU."""
    return devices.device("cpu")


def set_default_device(device: Any) -> None:
    """Accepts the CPU, which is the default already."""
    if devices.device(device) != get_default_device():
        raise UnsupportedError(f"The default device is always the CPU. Pass device={str(device)!r} where you need it.")


def set_default_dtype(d: Any) -> None:
    """Accepts float32, which is the default already."""
    if d != FLOAT32:
        raise UnsupportedError(f"The default type is always float32. Pass dtype={d} where you need it.")


def _assert(condition: Any, message: str) -> None:
    """PyTorch's traceable `assert`, which model sources call."""
    if not condition:
        raise AssertionError(message)
