"""Training on many processes and machines, through MPI. Without a launcher there is one rank, and nothing changes.

    net = nn.parallel.DistributedDataParallel(net)
    for images, labels in distributed.shard(loader):
        ...

`launcher` reads the environment of `mpiexec` or `srun`, `process_group` defines the collectives, `mpi` implements them
with mpi4py, and `collectives` gives them PyTorch's names.
"""

from typing import TYPE_CHECKING

from lamina.distributed.collectives import ReduceOp as ReduceOp
from lamina.distributed.collectives import all_gather_object as all_gather_object
from lamina.distributed.collectives import all_reduce as all_reduce
from lamina.distributed.collectives import barrier as barrier
from lamina.distributed.collectives import broadcast as broadcast
from lamina.distributed.collectives import broadcast_object_list as broadcast_object_list
from lamina.distributed.collectives import destroy_process_group as destroy_process_group
from lamina.distributed.collectives import get_local_rank as get_local_rank
from lamina.distributed.collectives import get_rank as get_rank
from lamina.distributed.collectives import get_world_size as get_world_size
from lamina.distributed.collectives import init_process_group as init_process_group
from lamina.distributed.collectives import is_available as is_available
from lamina.distributed.collectives import is_initialized as is_initialized
from lamina.distributed.sharding import shard as shard

if not TYPE_CHECKING:  # type checkers read the imports, and cannot evaluate this
    __all__ = [name for name, value in globals().items() if callable(value)]
