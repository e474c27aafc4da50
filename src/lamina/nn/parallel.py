"""Data-parallel training across ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from lamina.core import Tensor
from lamina.distributed import broadcast
from lamina.distributed.gradient_sync import average_gradients
from lamina.distributed.launcher import get_process_group
from lamina.distributed.sharding import get_columns, get_global_batch_size, local_rows_scope, map_columns, select_rows
from lamina.errors import SettingsError
from lamina.graph import context
from lamina.nn.module import Module

__all__ = ["DistributedDataParallel"]

_NORMALIZATION_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class DistributedDataParallel(Module):
    """Keeps the ranks' copies of `module` identical. With one rank it only calls the module.

    All start from rank 0's weights, and `backward()` leaves them the same gradients and running statistics: the mean
    weighted by each rank's row count, even 0. Other buffers take rank 0's values. `device_ids` and
    `find_unused_parameters` change no result, since the module stays on its device and unused parameters are allowed.
    """

    def __init__(
        self, module: Module, device_ids: Sequence[Any] | None = None, *, find_unused_parameters: bool = False
    ) -> None:
        if len(device_ids or ()) > 1:
            raise SettingsError("A rank uses one device. Start one rank for each, and give at most one in device_ids.")
        self.module = module
        self._lamina_is_syncing, self._lamina_sample_count = True, 0
        self._lamina_unsynced_batch_size: int | None = None  # of the sharded batches accumulated under `no_sync`
        if (process_group := get_process_group()).size > 1:
            state = [*module.parameters(), *module.buffers()]
            signature = tuple((tuple(value.shape), value.dtype.name) for value in state)
            if len(set(process_group.all_gather(signature))) > 1:
                raise SettingsError("The ranks have built different networks. Build the same one on every rank.")
            for value in state:
                broadcast(value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (process_group := get_process_group()).size == 1:
            return self.module(*args, **kwargs)
        batch_size = get_global_batch_size()
        if context.grad_enabled and batch_size and self._lamina_unsynced_batch_size not in (None, batch_size):
            self._lamina_sync_gradients()  # the ranks' fractions of this batch differ, so it has its own average
        row_count = next(map(len, get_columns((args, kwargs))), 1)
        if not row_count:  # few networks take an empty batch, and this rank must consume the same random numbers
            args, kwargs = map_columns(_make_placeholder, (args, kwargs))
        first_row = process_group.rank * row_count
        with nullcontext() if context.shard else local_rows_scope(range(first_row, first_row + row_count)):
            outputs = self.module(*args, **kwargs)
        if not row_count:
            outputs = select_rows(outputs, range(0))
        self._lamina_register_hooks(outputs, row_count, batch_size)
        return outputs

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulates gradients locally. They are averaged with those of the next backward pass outside the block."""
        was_syncing, self._lamina_is_syncing = self._lamina_is_syncing, False
        try:
            yield
        finally:
            self._lamina_is_syncing = was_syncing

    def _lamina_register_hooks(self, outputs: Any, row_count: int, batch_size: int | None) -> None:
        """Schedules gradient synchronization for the end of any backward pass through `outputs`."""
        is_syncing, is_counted = self._lamina_is_syncing, False

        def on_gradient(gradient: Tensor) -> None:
            nonlocal is_counted
            self._lamina_sample_count, is_counted = self._lamina_sample_count + (0 if is_counted else row_count), True
            self._lamina_unsynced_batch_size = batch_size
            if is_syncing and self._lamina_sync_gradients not in context.after_backward:
                context.after_backward += (self._lamina_sync_gradients,)

        for output in _iterate_tensors(outputs):
            if not output.is_leaf:
                output.register_hook(on_gradient)

    def _lamina_sync_gradients(self) -> None:
        sample_count, self._lamina_sample_count = self._lamina_sample_count, 0
        parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        average_gradients(get_process_group(), parameters, get_running_statistics(self.module), sample_count)
        self._lamina_unsynced_batch_size = None
        for name, buffer in self.module.named_buffers():
            if name.rpartition(".")[2] not in _NORMALIZATION_BUFFERS:
                broadcast(buffer)


def get_running_statistics(module: Module) -> list[Tensor]:
    """The running means and variances of the layers that are in training mode."""
    layers = [layer._buffers.data for layer in module.modules() if layer.training and layer._buffers.data]
    return [x for buffers in layers for name in ("running_mean", "running_var") if (x := buffers.get(name)) is not None]


def _make_placeholder(column: Any) -> Any:
    return column.new_zeros((2, *column.shape[1:])) if isinstance(column, Tensor) and not len(column) else column


def _iterate_tensors(outputs: Any) -> Iterator[Tensor]:
    """Includes scalars, since a module may return its loss."""
    if isinstance(outputs, Tensor):
        yield outputs
    elif isinstance(outputs, list | tuple):
        for item in outputs:
            yield from _iterate_tensors(item)
    elif isinstance(outputs, dict) or hasattr(outputs, "__dataclass_fields__"):
        yield from _iterate_tensors(list((outputs if isinstance(outputs, dict) else vars(outputs)).values()))
