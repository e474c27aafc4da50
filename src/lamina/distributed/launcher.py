"""Tells from the environment whether a launcher started several ranks, so that a plain run never loads MPI."""

import os
import signal
import sys
from typing import Any

from lamina.distributed.process_group import ProcessGroup, WorkerProcessGroup
from lamina.errors import LaminaError

ENABLE_VARIABLE = "LAMINA_DISTRIBUTED"
# Open MPI; MPICH and its relatives; srun. A batch script has SLURM_NTASKS too, though it is only one process.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID")
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
INDEPENDENT_RUNS_HINT = f"For separate runs, set {ENABLE_VARIABLE}=0 and give each its own directory."
_process_group: ProcessGroup | None = None


def get_launched_rank_count() -> int:
    """How many processes the launcher says that it started."""
    return 1 if os.environ.get(ENABLE_VARIABLE) == "0" else _read_first_integer(_SIZES, default=1)


def get_process_group() -> ProcessGroup:
    """The process group of this rank. The first call waits for the other ranks."""
    global _process_group
    if _process_group is None:
        _process_group = _join_process_group()
    return _process_group


def make_worker_group() -> WorkerProcessGroup | None:
    """This rank's identity for its DataLoader workers, or None without a launcher. It never joins the job."""
    if _process_group is not None and _process_group.size > 1:
        return WorkerProcessGroup(_process_group.rank, _process_group.size, _process_group.local_rank)
    if (size := get_launched_rank_count()) > 1:
        return WorkerProcessGroup(_read_first_integer(_RANKS), size, _read_first_integer(_LOCAL_RANKS))
    return None


def set_worker_group(process_group: WorkerProcessGroup) -> None:
    """Makes `process_group` current in a worker process, which must not initialize or call MPI."""
    global _process_group
    _process_group = process_group


def _read_first_integer(variable_names: tuple[str, ...], default: int = 0) -> int:
    return next((int(value) for name in variable_names if (value := os.environ.get(name, "")).isdecimal()), default)


def _reject_torch_launcher(mpi_size: int) -> None:
    """torchrun and its relatives set RANK and WORLD_SIZE. A script under mpiexec may set them too, to MPI's values."""
    size = _read_first_integer(("WORLD_SIZE",), default=1)
    if size > 1 and size != mpi_size and "RANK" in os.environ and os.environ.get(ENABLE_VARIABLE) != "0":
        raise LaminaError(
            f"This process was started by torchrun or a similar launcher (WORLD_SIZE={size}), but lamina's ranks "
            f"communicate over MPI. Start it with `mpiexec -n {size} python SCRIPT` or srun, after: "
            f"pip install mpi4py mpich (on a cluster that has its own MPI, leave out mpich). {INDEPENDENT_RUNS_HINT}"
        )


def _join_process_group() -> ProcessGroup:
    ranks = get_launched_rank_count()
    _reject_torch_launcher(ranks)
    if ranks < 2:
        return ProcessGroup()
    from lamina.distributed.join_timeout import join_timeout_scope

    try:
        with join_timeout_scope(_read_first_integer(_RANKS), ranks):
            from lamina.distributed.mpi import MpiProcessGroup, wait_for_ranks

            wait_for_ranks()
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI library
        raise LaminaError(
            f"This process is one of {ranks} ranks, which need MPI to work together ({error}). Install it with: "
            f"pip install mpi4py mpich (on a cluster that has its own MPI, leave out mpich). " + INDEPENDENT_RUNS_HINT
        ) from None
    if MpiProcessGroup.size != ranks:
        raise LaminaError(
            f"The launcher started {ranks} ranks but MPI sees {MpiProcessGroup.size}, so they do not match. Use "
            f"the mpiexec of the library that mpi4py loads, or srun --mpi=pmi2 or --mpi=pmix. {INDEPENDENT_RUNS_HINT}"
        )
    os.environ[ENABLE_VARIABLE] = "0"  # child processes inherit the launcher's variables, but are no ranks
    return MpiProcessGroup()


def _handle_uncaught_exception(*failure: Any, previous_hook: Any = sys.excepthook) -> None:
    """Raises SIGTERM so that the launcher aborts, since the other ranks would wait forever for this one to join."""
    previous_hook(*failure)
    if get_launched_rank_count() > 1:
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)


if get_launched_rank_count() > 1:
    sys.excepthook = _handle_uncaught_exception
