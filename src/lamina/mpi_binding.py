"""Undoes Open MPI's default CPU binding, which assumes single-threaded ranks.

Open MPI 5 exports nothing that distinguishes its default from `--bind-to core`, so the launcher's command line is read
from procfs. Only Linux has `sched_setaffinity`; elsewhere nothing is changed.
"""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PROC = Path("/proc")
_LAUNCHER_NAME = re.compile(r"(mpiexec|mpirun)(\..+)?|prterun|orterun")
_DAEMON_NAMES = ("prted", "orted", "prte")  # start ranks for a launcher elsewhere, whose options they do not show
_BINDING_REQUEST = re.compile(
    r"""
    (^|\s)--?(bind-to|cpu-set|cpu-list|cpus-per-|rankfile|rf\s|app\s|tune\s)
    | (hwloc_base|hwloc_default)_(binding_policy|cpu_list|cpu_set) | rmaps_rank_file
    | (map-by|mapping_policy)[\s=]+\S*(pe=|pe-list|rankfile|hwthread|core|cache|numa|socket|package)
    | (^|[\s/])(taskset|numactl|hwloc-bind|likwid-pin)\s
    """,
    re.VERBOSE | re.IGNORECASE,
)
_USER_PARAMETER_FILES = ("~/.openmpi/mca-params.conf", "~/.prte/mca-params.conf")


class Binding(NamedTuple):
    """How Open MPI bound this rank."""

    initial_cpus: set[int]
    """This process's affinity when lamina was imported."""
    available_cpus: set[int]
    """The affinity of the launcher or its daemon, which respects a batch system's allocation."""
    is_requested: bool | None
    """Whether the user asked for the binding. None if the launcher's command line is on another host."""


@functools.cache  # widening the affinity would change the result
def inspect_binding() -> Binding | None:
    """Returns None unless this process descends from an Open MPI launcher or daemon."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ or not hasattr(os, "sched_getaffinity"):
        return None
    with suppress(OSError):  # an ancestor has exited, or procfs hides it
        pid = os.getpid()
        while parent_pid := _read_parent_pid(pid):
            arguments = os.fsdecode((_PROC / f"{parent_pid}/cmdline").read_bytes()).split("\0")
            program = Path(arguments[0])
            if _LAUNCHER_NAME.fullmatch(program.name) or program.name in _DAEMON_NAMES:
                cpus, available_cpus = os.sched_getaffinity(0), os.sched_getaffinity(parent_pid)
                was_rebound = os.sched_getaffinity(pid) != cpus  # by a wrapper script
                if was_rebound or any(map(_BINDING_REQUEST.search, [" ".join(arguments), *_read_parameters(program)])):
                    return Binding(cpus, available_cpus, True)
                return Binding(cpus, available_cpus, None if program.name in _DAEMON_NAMES else False)
            pid = parent_pid
    return None


def widen_affinity(cpus: set[int]) -> None:
    """Lets every thread of this process run on `cpus`, if they include all of its current CPUs."""
    if os.sched_getaffinity(0) < cpus:
        for thread_directory in (_PROC / "self/task").iterdir():
            with suppress(OSError):  # the thread has exited, or a sandbox forbids the call
                os.sched_setaffinity(int(thread_directory.name), cpus)


def release_default_binding() -> None:
    """Unbinds the only rank of a host. Several ranks on a host are unbound when they join the job."""
    binding = inspect_binding()
    if binding and binding.is_requested is False and os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1":
        widen_affinity(binding.available_cpus)


def _read_parent_pid(pid: int) -> int:
    return int((_PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _read_parameters(program: Path) -> list[str]:
    """The MCA parameter assignments in the environment, the user's files and the installation's files."""
    assignments = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(("OMPI_MCA", "PRTE_MCA"))]
    paths = [Path(os.path.expanduser(name)) for name in _USER_PARAMETER_FILES]  # noqa: PTH111
    for directory in program.parent.parent / "etc", Path("/etc/openmpi"):
        paths += directory.glob("*-mca-params.conf")
    for path in paths:
        with suppress(OSError):
            assignments += [line.partition("#")[0] for line in path.read_text(errors="replace").splitlines()]
    return assignments
