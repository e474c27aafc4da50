"""Formats a tensor as PyTorch does."""

from typing import Any

import numpy as np

from lamina.core.tensor_base import TensorBase
from lamina.core.tensors.indexing import is_symbolic
from lamina.graph import Array

_PREFIX = "tensor("
_options: dict[str, Any] = {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80, "sci_mode": None}


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    *,
    sci_mode: bool | None = None,
) -> None:
    """Sets the digits shown, the size above which only `edgeitems` at each end are shown, and the line width."""
    provided = zip(_options, (precision, threshold, edgeitems, linewidth, sci_mode), strict=True)
    _options.update({name: value for name, value in provided if value is not None})


def _select_edge_items(values: Array) -> Array:
    edge = _options["edgeitems"]
    if values.size > _options["threshold"]:
        for axis, size in enumerate(values.shape):
            if size > 2 * edge:
                values = values.take([*range(edge), *range(size - edge, size)], axis)
    return values


def _choose_float_format(values: Array) -> str:
    """One format for all elements, so that columns line up."""
    nonzero = np.abs(values[np.isfinite(values) & (values != 0)].astype(float))
    is_integral = bool((nonzero == np.floor(nonzero)).all())
    scientific = _options["sci_mode"]
    if scientific is None:
        scientific = nonzero.size and (nonzero.max() > min(1e8, 1000 * nonzero.min()) or nonzero.min() < 1e-4)
    style = f".{_options['precision']}e" if scientific else "#.0f" if is_integral else f".{_options['precision']}f"
    width = max(len(format(value, style)) for value in values.ravel().tolist())
    return style.replace(".", f"{width}.")


def _format_values(values: Array) -> str:
    style = _choose_float_format(_select_edge_items(values)) if values.dtype.kind == "f" and values.size else ""
    return np.array2string(
        values,
        max_line_width=_options["linewidth"],
        separator=", ",
        prefix=_PREFIX,
        formatter={"float_kind": lambda value: format(float(value), style)},
        threshold=_options["threshold"],
        edgeitems=_options["edgeitems"],
    )


class Printing[T: TensorBase]:
    def __repr__(self: T) -> str:
        has_no_value = is_symbolic(self)
        parts = ["..." if has_no_value else _format_values(self._read_array())]
        if has_no_value or (not self.numel() and self.ndim > 1):
            parts.append(f"size={self._meta.shape}")
        if self.device.type != "cpu":
            parts.append(f"device='{self.device}'")
        if self._meta.dtype.name not in ("float32", "int64", "bool"):
            parts.append(f"dtype=lamina.{self._meta.dtype}")
        if self._requires_grad:
            parts.append(f"grad_fn={self._entry}" if self._entry else "requires_grad=True")
        return f"{_PREFIX}{', '.join(parts)})"

    def __format__(self: T, spec: str) -> str:
        return object.__format__(self, spec) if self.ndim else format(self.item(), spec)
