"""Mixed precision, under PyTorch's names for it."""

from typing import Any

from lamina.backends import xla
from lamina.core import Tensor, autocast

__all__ = ["GradScaler", "autocast"]


class GradScaler:
    """A scaler whose scale stays 1, since gradients are always float32.

    As in PyTorch, it skips a step whose gradients are not finite, and it is disabled for "cuda" without a GPU.
    """

    def __init__(self, device: Any = "cuda", enabled: bool = True) -> None:
        self._enabled = enabled and (not str(device).startswith("cuda") or xla.count_devices("cuda") > 0)

    def is_enabled(self) -> bool:
        """Whether `step` checks the gradients."""
        return self._enabled

    def get_scale(self) -> float:
        """Always 1."""
        return 1.0

    def scale(self, outputs: Tensor) -> Tensor:
        """Returns `outputs` unchanged."""
        return outputs

    def unscale_(self, optimizer: Any) -> None:
        """Does nothing, since the scale is 1."""

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls `optimizer.step`, unless a gradient is infinite or NaN. On a GPU the check waits for the device."""
        if self._enabled:
            gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            if sum((gradient * 0).sum() for gradient in gradients) != 0:  # Zero times infinity or NaN is NaN.
                return None
        return optimizer.step(*args, **kwargs)

    def update(self) -> None:
        """Does nothing, since the scale stays 1."""

    def state_dict(self) -> dict[str, Any]:
        """Empty, since the scale never changes."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """There is no state to restore."""
