"""Devices: the CPU, a GPU, or XLA's CPU target."""

import re
from enum import Enum
from itertools import chain
from typing import Any

from lamina.backends import xla
from lamina.backends.interface import Accelerator
from lamina.errors import DeviceError
from lamina.graph import ANY_DEVICE, Node, enable_device_tracking

_DEVICE_NAME = re.compile(r"cpu(?::0)?|(cuda|xla)(?::([0-9]{1,4}))?")
current_indices = {"cuda": 0, "xla": 0}  # the index of a device name that has none


class device:
    """`"cpu"`, `"cuda"`, `"cuda:1"`, or `"xla"`, which runs the GPU's code on the CPU. An absent device is an error."""

    __slots__ = ("_accelerator",)

    def __init__(self, type: Any = "cpu", index: int | None = None) -> None:
        self._accelerator = resolve_accelerator(type if index is None else f"{type}:{index}")

    @property
    def type(self) -> str:
        """`"cpu"`, `"cuda"` or `"xla"`."""
        return "cpu" if self._accelerator is None else self._accelerator.kind

    @property
    def index(self) -> int | None:
        """The index among devices of this type; None for the CPU."""
        return None if self._accelerator is None else self._accelerator.index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and other._accelerator is self._accelerator

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)

    def __str__(self) -> str:
        return str(self._accelerator or "cpu")

    def __repr__(self) -> str:
        return f"device(type={self.type!r}{'' if self.index is None else f', index={self.index}'})"


class MemoryFormat(Enum):
    """PyTorch's layouts. None changes a value, and the back end picks the fastest by itself."""

    CONTIGUOUS = "contiguous_format"
    CHANNELS_LAST = "channels_last"
    PRESERVE = "preserve_format"


contiguous_format, channels_last, preserve_format = MemoryFormat


def resolve_accelerator(requested: Any) -> Accelerator | None:
    """The `Node.device` value for a name, a GPU index or a `device`: None for the CPU."""
    if requested is None or isinstance(requested, device):
        return None if requested is None else requested._accelerator
    match = _DEVICE_NAME.fullmatch(f"cuda:{requested}" if type(requested) is int else str(requested))
    if match is None:
        raise DeviceError(f'lamina has no device {requested!r}. Use "cpu", or "cuda" for an NVIDIA GPU.')
    kind, index = match.groups()
    if kind is None:
        return None
    accelerator = xla.open_device(kind, int(index or current_indices[kind]))
    enable_device_tracking()
    return accelerator


CPU = device()


def get_node_device(node: Node) -> device:
    if node.device is None or node.device is ANY_DEVICE:
        return CPU
    result = object.__new__(device)
    result._accelerator = node.device
    return result


def get_module_device(module: Any) -> device:
    """The device of the first parameter or buffer of `module`, or the CPU if it has none."""
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), CPU)
