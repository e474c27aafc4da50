"""Norms, under the names that PyTorch's `linalg` gives them."""

from lamina.core import Tensor
from lamina.core.arguments import Dims, normalize_axes
from lamina.errors import UnsupportedError


def vector_norm(x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The norm of the elements along `dim`, taken as one vector."""
    return x.norm(ord, dim, keepdim)


def norm(A: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """A vector's norm, or a matrix's Frobenius norm."""
    if ord not in (None, "fro") and len(normalize_axes(dim, A.ndim)) > 1:
        raise UnsupportedError(f"The only supported matrix norm is ord='fro', not ord={ord!r}. See also vector_norm.")
    return A.norm(ord, dim, keepdim)
