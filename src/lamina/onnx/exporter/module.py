"""Exports a whole module: resolves the arguments of `lamina.onnx.export`, captures the module, and builds the model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, checker, defs

from lamina.capture.batch_independence import are_outputs_close
from lamina.capture.free_sizes import capture_free_sizes
from lamina.capture.graph import BATCH_SIZE, Graph, TensorSpec
from lamina.capture.tracer import capture_graph, flatten_result, isolate_module, trace_module
from lamina.core import Tensor, no_grad, tensor
from lamina.core.devices import get_module_device
from lamina.errors import CaptureError, SettingsError, ShapeError, UnsupportedError
from lamina.nn import Module
from lamina.onnx.exporter import export_graph, instantiate_traces
from lamina.onnx.exporter.builder import MIN_OPSET, Builder
from lamina.onnx.exporter.sizes import VaryingSize, merge_values
from lamina.onnx.importer import import_model

type DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]


def build_module_model(
    module: Module,
    examples: Sequence[Any],
    input_names: Sequence[str],
    output_names: Sequence[str],
    dynamic_axes: DynamicAxes,
    opset: int,
    folds_batch_norm: bool,
) -> ModelProto:
    """`examples` are tensors or arrays, of which only the shapes and dtypes are read."""
    if not MIN_OPSET <= opset <= defs.onnx_opset_version():
        raise UnsupportedError(f"opset_version must be from {MIN_OPSET} to {defs.onnx_opset_version()}, not {opset}.")
    fixed_specs = [TensorSpec(tuple(x.shape), (x._meta if isinstance(x, Tensor) else x).dtype.name) for x in examples]
    output_count = len(trace_module(module, *fixed_specs, single_output=False).outputs)
    inputs, outputs = (
        _resolve_names("input", input_names, len(examples)),
        _resolve_names("output", output_names, output_count),
    )
    if len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise SettingsError(f"The names of inputs and outputs must be distinct, but are {[*inputs, *outputs]}.")
    if unknown := dynamic_axes.keys() - {*inputs, *outputs}:
        raise SettingsError(f"dynamic_axes names {sorted(unknown)}, but the model has only {[*inputs, *outputs]}.")
    specs, sizes = _name_free_axes(dict(zip(inputs, fixed_specs, strict=True)), dynamic_axes)
    batch_name = next((spec.shape[0] for spec in specs.values() if spec.shape and spec.shape[0] in sizes), None)
    graphs, exceptions = _capture_module(module, list(specs.values()), sizes, batch_name)

    onnx = Builder(specs, opset, folds_batch_norm=folds_batch_norm)
    for result, name in zip(export_graph(onnx, graphs, inputs), outputs, strict=True):
        onnx("Identity", result, name=name)
    model = onnx.build_model(type(module).__name__, describe_outputs(graphs, specs, outputs, dynamic_axes))
    try:
        checker.check_model(model)
    except checker.ValidationError as error:
        cause = str(error).partition("\n")[0]
        raise UnsupportedError(f"Opset {opset} cannot express the module: {cause}. Raise opset_version.") from error
    if exceptions:
        verify_sizes(model, module, exceptions)
    return model


def _resolve_names(kind: str, names: Sequence[str], count: int) -> list[str]:
    if isinstance(names, str) or len(names) > count or not all(isinstance(name, str) and name for name in names):
        raise SettingsError(f"{kind}_names must be a list of at most {count} non-empty string(s), not {names!r}.")
    return [*names, *[f"{kind}_{index}" if count > 1 else kind for index in range(len(names), count)]]


def _get_axis_names(name: str, rank: int, dynamic_axes: DynamicAxes) -> dict[int, str]:
    axes = dynamic_axes.get(name, {})
    if not all(isinstance(axis, int) and -rank <= axis < rank for axis in axes):
        raise SettingsError(f"dynamic_axes[{name!r}] must have axes of a tensor of rank {rank}, not {axes!r}.")
    if isinstance(axes, Mapping):
        return {axis % rank: str(axis_name) for axis, axis_name in axes.items()}
    return {axis % rank: f"{name}_axis_{axis % rank}" for axis in axes}


def _name_free_axes(
    specs: Mapping[str, TensorSpec], dynamic_axes: DynamicAxes
) -> tuple[dict[str, TensorSpec], dict[str, int]]:
    """Returns the specs with a name for each free size, and the example's size for each name."""
    named, sizes, batch_size, batch_name = {}, dict[str, int](), None, "batch"
    for name, spec in specs.items():
        axes = _get_axis_names(name, len(spec.shape), dynamic_axes)
        if spec.shape and batch_size is None:
            batch_size = spec.shape[0]
            batch_name = axes.get(0, batch_name) if isinstance(dynamic_axes.get(name), Mapping) else batch_name
        if spec.shape[:1] == (batch_size,):
            axes[0] = batch_name
        for axis, axis_name in axes.items():
            if sizes.setdefault(axis_name, spec.shape[axis]) != spec.shape[axis]:
                raise SettingsError(
                    f"The axes named {axis_name!r} have sizes {sizes[axis_name]} and {spec.shape[axis]}."
                )
        named[name] = spec._replace(shape=tuple(axes.get(axis, size) for axis, size in enumerate(spec.shape)))
    return named, sizes


def _capture_module(
    module: Module, specs: Sequence[TensorSpec], sizes: Mapping[str, int], batch_name: str | None
) -> tuple[Graph | list[Graph], list[tuple[TensorSpec, ...]]]:
    if sizes.keys() - {batch_name}:
        return capture_free_sizes(module, specs, sizes, batch_name)
    specs = [spec._replace(shape=tuple(BATCH_SIZE if x == batch_name else x for x in spec.shape)) for spec in specs]
    try:
        return capture_graph(module, *specs, single_output=False), []
    except ShapeError as error:
        raise CaptureError(
            f"The module rejects other batch sizes than the example's: {error}\nRead the batch size from the input, "
            "as in x.view(len(x), -1). Axis 0 is the batch in each input where it is as long as in the first."
        ) from error


def describe_outputs(
    graphs: Graph | list[Graph], inputs: Mapping[str, TensorSpec], names: Sequence[str], dynamic_axes: DynamicAxes
) -> dict[str, TensorSpec]:
    """A free size gets the name that `dynamic_axes` gives it, or that of an input's axis of the same size."""
    variants = list(zip(*instantiate_traces(graphs), strict=True))

    def merge_shape(index: int) -> list[Any]:
        return list(map(merge_values, *[node.shape for node in variants[index]], strict=True))

    input_names = {
        size: axis_name
        for index, spec in enumerate(inputs.values())
        for size, axis_name in zip(merge_shape(index), spec.shape, strict=True)
    }
    specs = {}
    for name, index in zip(names, (graphs if isinstance(graphs, Graph) else graphs[0]).call.results, strict=True):
        shape = merge_shape(index)
        axes = _get_axis_names(name, len(shape), dynamic_axes)
        sizes = [axes.get(i, input_names.get(x)) if isinstance(x, VaryingSize) else x for i, x in enumerate(shape)]
        specs[name] = TensorSpec(tuple(sizes), variants[index][0].dtype.name)
    return specs


def verify_sizes(model: ModelProto, module: Module, cases: Sequence[Sequence[TensorSpec]]) -> None:
    """Raises CaptureError unless `model` computes what `module` does, for random inputs of each of `cases`."""
    imported, rng, device = import_model(model, Path()), np.random.default_rng(0), get_module_device(module)
    for specs in cases:
        arrays = [rng.random(spec.shape).astype(spec.dtype) for spec in specs]
        with isolate_module(module), no_grad():
            expected = [x.cpu().numpy() for x in flatten_result(module(*[tensor(x, device=device) for x in arrays]))]
            try:
                actual = [x.numpy() for x in flatten_result(imported(*map(tensor, arrays)))]
            except ShapeError:
                actual = []
        if len(actual) != len(expected) or not all(map(are_outputs_close, actual, expected, strict=True)):
            raise CaptureError(
                f"The module computes differently for inputs of shape {[spec.shape for spec in specs]} than for other "
                "sizes, so no one graph fits them all. Remove the `if` on the size, or export at a fixed size."
            )
