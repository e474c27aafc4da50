"""Python's `multiprocessing`. Tensors cross processes as copies, never in shared memory."""

from multiprocessing import *  # noqa: F403
from typing import Any, NoReturn

from lamina.errors import SettingsError, UnsupportedError


def set_sharing_strategy(new_strategy: str) -> None:
    """Accepts PyTorch's strategies. Neither applies, since a tensor holds no file descriptor."""
    if new_strategy not in ("file_descriptor", "file_system"):
        raise SettingsError(f"new_strategy must be 'file_descriptor' or 'file_system', not {new_strategy!r}.")


def spawn(*args: Any, **kwargs: Any) -> NoReturn:
    """Raises: MPI starts the ranks of a distributed job."""
    raise UnsupportedError("lamina does not spawn ranks. Start the script with `mpiexec -n COUNT python SCRIPT`.")
