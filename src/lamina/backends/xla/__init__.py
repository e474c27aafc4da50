"""Runs each program as one XLA executable: on a GPU, or on XLA's CPU target.

JAX is used only as a binding to XLA. Importing this package does not import it; opening a device does.
"""

import functools
import importlib.util
import os
from contextlib import suppress
from typing import Any

from lamina.backends.interface import Accelerator
from lamina.errors import DeviceError
from lamina.filesystem import get_cache_directory

_PLATFORMS = {"cuda": "cuda", "xla": "cpu"}  # JAX's names for lamina's kinds of device
_MAX_CACHE_BYTES = 1 << 31
_CPU_HINT = 'With "cpu" lamina runs on the CPU, and lamina.cuda.is_available() tells which to choose.'


@functools.cache
def _find_devices(kind: str) -> list[Any]:
    """Returns JAX's devices of `kind`. Raises DeviceError, with the reason, if there are none."""
    # CUDA is a plug-in. Checking for it first avoids JAX's import time of seconds on machines without it.
    for package in ("jax", "jax_plugins") if kind == "cuda" else ("jax",):
        if importlib.util.find_spec(package) is None:
            requirement, package_spec = ("JAX with CUDA", '"jax[cuda13]"') if kind == "cuda" else ("JAX", "jax")
            raise DeviceError(f'The device "{kind}" needs {requirement}: pip install {package_spec}. {_CPU_HINT}')
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # XLA's default reserves 75% of every GPU
    import jax

    try:
        return list(jax.local_devices(backend=_PLATFORMS[kind]))
    except RuntimeError as error:
        raise DeviceError(f'There is no "{kind}" device here. JAX reports: {error}\n{_CPU_HINT}') from None


@functools.cache
def count_devices(kind: str) -> int:
    """Counts the devices of `kind` that can be opened."""
    try:
        return len(_find_devices(kind))
    except DeviceError:
        return 0


def _enable_program_cache() -> None:
    """Keeps executables between runs in lamina's cache directory, unless JAX's own cache is already configured."""
    import jax

    config: Any = jax.config
    if config.jax_compilation_cache_dir is not None:
        return
    directory = get_cache_directory() / "xla"
    with suppress(OSError):  # without a writable directory, each run compiles its own
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            config.update("jax_compilation_cache_dir", str(directory))
            config.update("jax_persistent_cache_enable_xla_caches", "none")  # these grow without a limit
            if config.jax_compilation_cache_max_size == -1:
                config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)


open_devices: dict[tuple[str, int], Accelerator] = {}


def open_device(kind: str, index: int) -> Accelerator:
    """Returns the singleton for a device, which the first call creates."""
    if (kind, index) not in open_devices:
        targets = _find_devices(kind)
        if index >= len(targets):
            raise DeviceError(f'There is no "{kind}:{index}". The last such device is "{kind}:{len(targets) - 1}".')
        from lamina.backends.xla.plan import XlaDevice

        _enable_program_cache()
        open_devices.setdefault((kind, index), XlaDevice(kind, index, targets[index]))
    return open_devices[kind, index]
