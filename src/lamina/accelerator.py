"""PyTorch's device-independent accelerator API. lamina's only accelerator is an NVIDIA GPU."""

from lamina.core import device
from lamina.cuda import device_count, is_available, synchronize

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> device | None:
    """The GPU, or None if there is none."""
    return device("cuda") if is_available() else None
