"""PyTorch's `SummaryWriter`, over tensorboardX. Install it with the `tensorboard` extra."""

import os
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from lamina.core import Tensor
from lamina.errors import UnsupportedError

__all__ = ["SummaryWriter"]


def _convert_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_tensors(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return np.array(value) if value.ndim else value.item()
    return value


def _delegate_method(name: str) -> Callable[..., None]:
    def call_writer(self: SummaryWriter, *args: Any, **kwargs: Any) -> None:
        getattr(self._writer, name)(*map(_convert_tensors, args), **_convert_tensors(kwargs))

    call_writer.__doc__ = f"As `{name}` of `torch.utils.tensorboard.SummaryWriter`."
    return call_writer


class SummaryWriter:
    """Writes TensorBoard's event files to `log_dir`, by default a new directory under `runs/`."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        try:
            import tensorboardX  # here, so that a script that only imports this module runs without it
        except ImportError as error:
            raise UnsupportedError('SummaryWriter needs tensorboardX: pip install "lamina[tensorboard]"') from error
        directory = None if log_dir is None else os.fspath(log_dir)
        self._writer = tensorboardX.SummaryWriter(
            directory, comment, purge_step, max_queue, flush_secs, filename_suffix
        )
        self.log_dir: str = self._writer.logdir

    add_scalar, add_scalars = _delegate_method("add_scalar"), _delegate_method("add_scalars")
    add_image, add_images = _delegate_method("add_image"), _delegate_method("add_images")
    add_figure, add_text = _delegate_method("add_figure"), _delegate_method("add_text")
    add_histogram, add_pr_curve = _delegate_method("add_histogram"), _delegate_method("add_pr_curve")
    add_embedding, add_hparams = _delegate_method("add_embedding"), _delegate_method("add_hparams")
    flush, close = _delegate_method("flush"), _delegate_method("close")

    def add_graph(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises: it needs a TorchScript trace."""
        raise UnsupportedError("SummaryWriter cannot draw a graph. Use lamina.summary, or view an ONNX export.")

    def get_logdir(self) -> str:
        """The directory of the event files."""
        return self.log_dir

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
