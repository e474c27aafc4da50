"""Normalization layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from lamina.core import Tensor, empty, zeros
from lamina.core.scheduler import mark_step_state
from lamina.distributed.launcher import get_process_group
from lamina.errors import SettingsError, UnsupportedError
from lamina.nn import functional as F
from lamina.nn import init
from lamina.nn.functional.arguments import reject_unsupported
from lamina.nn.layers.base import format_attributes, layer_dataclass, validate_counts, validate_layout
from lamina.nn.module import Module
from lamina.nn.parameter import Parameter


class _Norm(Module):
    """A normalization with an optional learned scale and shift."""

    weight: Parameter | None
    bias: Parameter | None

    def __init__(self, shape: tuple[int, ...], eps: float, affine: bool, bias: bool, device: Any, dtype: Any) -> None:
        self.eps = eps
        for name, is_enabled in ("weight", affine), ("bias", affine and bias):
            self.register_parameter(name, Parameter(empty(shape, dtype=dtype, device=device)) if is_enabled else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Resets the scale to one and the shift to zero."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class _ChannelNorm(_Norm):
    """A normalization of each channel, which can keep running statistics for evaluation."""

    _version = 2
    _lamina_layouts: ClassVar[tuple[str, ...]]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        validate_counts(self, num_features=num_features)
        self.num_features, self.momentum = num_features, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name in "running_mean", "running_var":
            self.register_buffer(name, empty(num_features, dtype=dtype, device=device) if track_running_stats else None)
        counter = zeros((), dtype=np.int64, device=device) if track_running_stats else None
        self.register_buffer("num_batches_tracked", counter)
        super().__init__((num_features,), eps, affine, bias, device, dtype)

    def reset_running_stats(self) -> None:
        """Resets the running statistics and the batch counter."""
        for buffer, initial_value in (self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0):
            if buffer is not None:
                init.constant_(buffer, initial_value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def extra_repr(self) -> str:
        return f"{self.num_features}, {format_attributes(self, 'eps', 'momentum', 'affine', 'track_running_stats')}"


class BatchNorm(_ChannelNorm):
    """Normalizes each channel over the batch and all positions. The base of `BatchNorm1d`, `2d` and `3d`.

    Evaluation uses running statistics, which with `momentum=None` are the cumulative average of all batches.
    """

    _lamina_layouts: ClassVar[tuple[str, ...]] = ("NC", "NCL", "NCHW")

    def forward(self, input: Tensor) -> Tensor:
        validate_layout("batch_norm", input, *self._lamina_layouts)
        mean, var, count = self.running_mean, self.running_var, self.num_batches_tracked
        if not self.training or not self.track_running_stats or count is None:
            if self.training:
                mean = var = None
            return F.batch_norm(input, mean, var, self.weight, self.bias, mean is None, 0.0, self.eps)
        batch_count = count.item() + 1
        momentum = 1 / batch_count if self.momentum is None else self.momentum
        output = F.batch_norm(input, mean, var, self.weight, self.bias, True, momentum, self.eps)
        if mean is not None:
            mark_step_state(mean._meta, partial(count.fill_, batch_count - 1))
        count.fill_(batch_count)  # Counting in Python takes a tenth of the time of add_.
        return output


class BatchNorm1d(BatchNorm):
    """`BatchNorm` for features (N, C) or 1-D inputs (N, C, L)."""

    _lamina_layouts = ("NC", "NCL")


class BatchNorm2d(BatchNorm):
    """`BatchNorm` for images (N, C, H, W)."""

    _lamina_layouts = ("NCHW",)


class BatchNorm3d(BatchNorm):
    """`BatchNorm` for volumes (N, C, D, H, W)."""

    _lamina_layouts = ("NCDHW",)


def _require_one_rank() -> None:
    if (rank_count := get_process_group().size) > 1:
        raise UnsupportedError(
            f"SyncBatchNorm cannot share statistics among {rank_count} ranks. Use BatchNorm2d or GroupNorm."
        )


class SyncBatchNorm(BatchNorm):
    """`BatchNorm` in a job of one rank. Training it on several ranks raises."""

    _lamina_layouts = ("NC", "NCL", "NCHW", "NCDHW")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: None = None,
        **options: Any,
    ) -> None:
        reject_unsupported("SyncBatchNorm", process_group=process_group)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, **options)

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            _require_one_rank()
        return super().forward(input)

    @classmethod
    def convert_sync_batchnorm[Network: Module](cls, module: Network, process_group: None = None) -> Network:
        """Returns `module`, whose BatchNorm layers see the whole batch of the only rank."""
        reject_unsupported("convert_sync_batchnorm", process_group=process_group)
        _require_one_rank()
        return module


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        validate_layout("instance_norm", input, *self._lamina_layouts)
        is_batched = input.ndim == len(self._lamina_layouts[0])
        x = input if is_batched else input.unsqueeze(0)
        state = self.running_mean, self.running_var, self.weight, self.bias
        use_input_stats = self.training or not self.track_running_stats
        output = F.instance_norm(x, *state, use_input_stats, self.momentum or 0.0, self.eps)
        return output if is_batched else output.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Normalizes each channel of each 1-D input separately."""

    _lamina_layouts = ("NCL", "CL")


class InstanceNorm2d(_InstanceNorm):
    """Normalizes each channel of each image separately."""

    _lamina_layouts = ("NCHW", "CHW")


class LayerNorm(_Norm):
    """Normalizes each sample over its last dimensions, whose sizes are `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = tuple(np.atleast_1d(normalized_shape).tolist())
        self.elementwise_affine = elementwise_affine
        super().__init__(self.normalized_shape, eps, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {format_attributes(self, 'eps', 'elementwise_affine')}"


class GroupNorm(_Norm):
    """Normalizes each sample over each of `num_groups` groups of channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        validate_counts(self, num_groups=num_groups, num_channels=num_channels)
        if num_channels % num_groups:
            raise SettingsError(f"GroupNorm cannot split {num_channels} channels into {num_groups} equal groups.")
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine
        super().__init__((num_channels,), eps, affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {format_attributes(self, 'eps', 'affine')}"


@layer_dataclass
class LocalResponseNorm(Module):
    """Divides each activation by a power of the mean square over `size` neighboring channels, as in AlexNet."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
