"""NVIDIA GPUs, under PyTorch's names. They need the `gpu` extra."""

from typing import Any

from lamina.backends import xla
from lamina.backends.interface import Accelerator
from lamina.core import devices, generator, scheduler
from lamina.cuda import amp as amp
from lamina.errors import SettingsError

__all__ = [
    "amp",
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "memory_allocated",
    "set_device",
    "synchronize",
]


def _resolve_gpu(device: Any) -> Accelerator:
    accelerator = devices.resolve_accelerator("cuda" if device is None else device)
    if accelerator is None:
        raise SettingsError(f'Expected a GPU, such as "cuda" or 0, but got {device!r}.')
    return accelerator


def is_available() -> bool:
    """Whether there is a GPU that lamina can use."""
    return device_count() > 0


def device_count() -> int:
    """How many GPUs lamina can use."""
    return xla.count_devices("cuda")


def is_bf16_supported() -> bool:
    """Whether `autocast("cuda")` has an effect. XLA emulates bfloat16 on GPUs that lack it."""
    return is_available()


def current_device() -> int:
    """The index of the GPU that `"cuda"` refers to."""
    return _resolve_gpu(None).index


def set_device(device: Any) -> None:
    """Makes `"cuda"` refer to `device`, in every thread."""
    accelerator = _resolve_gpu(device)
    devices.current_indices[accelerator.kind] = accelerator.index


def get_device_name(device: Any = None) -> str:
    """The GPU's product name."""
    return _resolve_gpu(device).describe()[0]


def synchronize(device: Any = None) -> None:
    """Runs this thread's pending work, and waits until the GPU has finished it."""
    accelerator = _resolve_gpu(device)
    scheduler.synchronize()
    accelerator.wait()


def memory_allocated(device: Any = None) -> int:
    """The bytes in use on the GPU."""
    return _resolve_gpu(device).describe()[1].get("bytes_in_use", 0)


def max_memory_allocated(device: Any = None) -> int:
    """The peak number of bytes in use on the GPU."""
    return _resolve_gpu(device).describe()[1].get("peak_bytes_in_use", 0)


def manual_seed(seed: int) -> None:
    """Seeds the generator that all devices share. As in PyTorch, it does nothing without a GPU."""
    if is_available():
        generator.manual_seed(seed)


manual_seed_all = manual_seed


def empty_cache() -> None:
    """Does nothing: XLA reuses freed memory, and keeps it until the process ends."""
