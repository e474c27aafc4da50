"""Export of modules to ONNX, and import of ONNX files. Both need the `onnx` package, which is imported on first use."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from lamina.core import Tensor
from lamina.errors import ModelError, UnsupportedError
from lamina.filesystem import atomic_write, expand_user_path, prepare_output_path
from lamina.nn import Module

if TYPE_CHECKING:
    from lamina.onnx.importer.module import OnnxModule

__all__ = ["export", "load"]


def _require_onnx() -> None:
    if find_spec("onnx") is None:
        raise ModelError("Reading and writing ONNX files needs the onnx package. Install it with: pip install onnx")


def load(path: str | os.PathLike[str]) -> OnnxModule:
    """Returns the network of an ONNX file as a `Module`, in evaluation mode. No code from the file runs.

    Raises UnsupportedError, which lists them all, for ops that lamina lacks, and ModelError for an invalid file.
    """
    _require_onnx()
    from lamina.onnx.importer import import_file

    return import_file(expand_user_path(path))


def export(
    module: Module,
    args: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    opset_version: int | None = None,
    do_constant_folding: bool = True,
    export_params: bool = True,
) -> None:
    """Writes `module`, in evaluation mode, to the ONNX file `path`. `args` is an example input, or a tuple of them.

    The batch axis is always free. `dynamic_axes` frees others, as in `{"input": {2: "height", 3: "width"}}`.
    `do_constant_folding` folds each BatchNorm into the layer before it.
    """
    examples = list(args) if isinstance(args, tuple | list) else [args]
    if not isinstance(module, Module) or not examples or not all(isinstance(x, Tensor | np.ndarray) for x in examples):
        raise TypeError("export takes a lamina module, and a tensor or a tuple of tensors as its example input.")
    if not export_params:
        raise UnsupportedError("export always stores the weights in the file. Leave out export_params=False.")
    if not isinstance(path, str | os.PathLike):
        raise UnsupportedError(f"export needs a path, not a {type(path).__name__}. Give the file's name.")
    _require_onnx()
    from lamina.onnx.exporter.builder import DEFAULT_OPSET
    from lamina.onnx.exporter.module import build_module_model

    opset = DEFAULT_OPSET if opset_version is None else opset_version
    proto = build_module_model(
        module, examples, input_names or (), output_names or (), dynamic_axes or {}, opset, do_constant_folding
    )
    with atomic_write(prepare_output_path(path)) as temp_path:
        temp_path.write_bytes(proto.SerializeToString())
