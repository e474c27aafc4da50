"""Trainable tensors."""

from lamina.core import Tensor, empty


class Parameter(Tensor):
    """A tensor that a module registers as a parameter on assignment to an attribute. It aliases `data`."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        if data is None:
            data = empty(0)
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter takes a Tensor but got {type(data).__name__}. Wrap it in lamina.tensor().")
        self._share_ref(data, requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
