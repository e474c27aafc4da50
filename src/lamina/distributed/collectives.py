"""The common functions of `torch.distributed`. Each joins the process group on first use."""

from enum import Enum
from importlib.util import find_spec
from typing import Any

from lamina.core import Tensor, no_grad, tensor
from lamina.distributed.launcher import get_launched_rank_count, get_process_group
from lamina.errors import SettingsError, UnsupportedError
from lamina.graph import Array


class ReduceOp(Enum):
    """How `all_reduce` combines the ranks' values."""

    SUM, AVG, PRODUCT, MIN, MAX = "SUM", "AVG", "PROD", "MIN", "MAX"


def is_available() -> bool:
    """Whether mpi4py is installed."""
    return find_spec("mpi4py") is not None


def is_initialized() -> bool:
    """Whether this process is one of several ranks."""
    return get_launched_rank_count() > 1 or get_process_group().size > 1


def init_process_group(backend: str | None = None, *, rank: int = -1, world_size: int = -1) -> None:
    """Joins the process group now rather than at first use. MPI is used whichever `backend` is named."""
    if backend not in (None, "mpi", "gloo", "nccl"):
        raise UnsupportedError(f"There is no back end {backend!r}. Leave it out: lamina always uses MPI.")
    process_group = get_process_group()
    if rank not in (-1, process_group.rank) or world_size not in (-1, process_group.size):
        raise SettingsError(
            f"This process is rank {process_group.rank} of {process_group.size}, not {rank} of {world_size}. "
            "Start the script with mpiexec or srun, and leave out rank and world_size."
        )


def destroy_process_group() -> None:
    """Waits for the other ranks. MPI itself ends with the process."""
    barrier()


def get_rank() -> int:
    """This process's number, from 0."""
    return get_process_group().rank


def get_local_rank() -> int:
    """This process's number among the ranks on its machine, from 0."""
    return get_process_group().local_rank


def get_world_size() -> int:
    """The number of ranks."""
    return get_process_group().size


def barrier() -> None:
    """Blocks, without spinning, until every rank has called it."""
    get_process_group().all_reduce_scalars()


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM) -> None:
    """Combines the tensor with those of the other ranks, in place."""
    process_group, values = get_process_group(), tensor._read_array().copy()
    if op is ReduceOp.AVG and not tensor.is_floating_point():
        raise SettingsError(f"A tensor of {tensor.dtype} cannot hold an average. Convert it with .float().")
    process_group.all_reduce_array(values.reshape(-1), "SUM" if op is ReduceOp.AVG else op.value)
    _copy_into(tensor, values / process_group.size if op is ReduceOp.AVG else values)


def broadcast(tensor: Tensor, src: int = 0) -> None:
    """Gives the tensor the value that it has on rank `src`."""
    values = tensor._read_array().copy()
    get_process_group().broadcast_array(values, _validate_rank(src))
    _copy_into(tensor, values)


def all_gather_object(object_list: list[Any], obj: Any) -> None:
    """Fills the list with each rank's object, which must be picklable."""
    object_list[:] = get_process_group().all_gather(obj)


def broadcast_object_list(object_list: list[Any], src: int = 0) -> None:
    """Fills the list with the picklable objects that it holds on rank `src`."""
    object_list[:] = get_process_group().all_gather(object_list if get_rank() == _validate_rank(src) else [])[src]


def _validate_rank(rank: int) -> int:
    if rank not in range(get_world_size()):
        raise SettingsError(f"There is no rank {rank!r}. Give one from 0 to {get_world_size() - 1}.")
    return rank


def _copy_into(target: Tensor, values: Array) -> None:
    with no_grad():
        target.copy_(tensor(values, device=target.device))
