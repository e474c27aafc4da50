"""The kernels' thread count, from the user's settings, the CPU affinity and cgroup quotas."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from lamina.errors import SettingsError

MAX_THREADS = 1024
_thread_count: int | None = None
_default_thread_count: int | None = None

# On import, so that it precedes every thread count and any affinity that the program sets itself.
if "OMPI_COMM_WORLD_SIZE" in os.environ:
    from lamina.mpi_binding import release_default_binding

    release_default_binding()


def count_usable_cores() -> int:
    """The cores that this process may run on, limited by the cgroup CPU quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, math.ceil(read_cpu_quota() or core_count), MAX_THREADS)


def get_num_threads() -> int:
    """The last `set_num_threads`, else `OMP_NUM_THREADS`, else all usable cores."""
    return _thread_count or _default_thread_count or set_default_num_threads(count_usable_cores())


def set_default_num_threads(count: int) -> int:
    """Sets and returns the count that applies without `set_num_threads`. `OMP_NUM_THREADS` overrides `count`."""
    global _default_thread_count
    requested = os.environ.get("OMP_NUM_THREADS", "")
    _default_thread_count = min(int(requested), MAX_THREADS) if requested.isdecimal() and int(requested) else count
    return _default_thread_count


def set_num_threads(count: int) -> None:
    """Sets how many threads the kernels use. Results do not depend on it."""
    global _thread_count
    if not isinstance(count, int) or not 1 <= count <= MAX_THREADS:
        raise SettingsError(f"The number of threads must be a whole number from 1 to {MAX_THREADS}, not {count!r}.")
    _thread_count = count


_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}  # by file system type


def read_cpu_quota(process_directory: Path = Path("/proc/self")) -> float | None:
    """The smallest quota, in cores, of the process's cgroup and its ancestors. None if there is no quota."""
    quotas = []
    with suppress(OSError):  # no procfs
        for directory, file_names in _find_cgroup_directories(process_directory):
            with suppress(OSError, ValueError):  # the controller is disabled at this level, or the quota is "max"
                quota, period = map(int, " ".join((directory / name).read_text() for name in file_names).split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)


def _find_cgroup_directories(process_directory: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yields each visible directory from the process's cgroup up to the mount point, with its quota files."""
    cgroup_paths = {}
    for line in _read_lines(process_directory / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_lines(process_directory / "mountinfo"):
        fields = line.split(" ")
        file_system, options = fields[-3], fields[-1].split(",")
        if file_system not in cgroup_paths or (file_system == "cgroup" and "cpu" not in options):
            continue
        # A container may mount only its own subtree, while the cgroup path stays relative to the host's root.
        mount_root, mount_point = map(_unescape_mount_path, fields[3:5])
        cgroup_path = cgroup_paths[file_system]
        relative_path = cgroup_path.relative_to(mount_root) if cgroup_path.is_relative_to(mount_root) else Path()
        for ancestor in relative_path, *relative_path.parents:
            yield Path(mount_point, ancestor), _QUOTA_FILES[file_system]


def _read_lines(path: Path) -> list[str]:
    return list(map(os.fsdecode, path.read_bytes().splitlines()))


def _unescape_mount_path(field: str) -> str:
    """mountinfo writes spaces and backslashes as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
