"""Runs a module without modifying it, and reads or replaces its layers' outputs through forward hooks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lamina.capture.tracer import flatten_result, freeze_parameters, isolate_module
from lamina.core import Tensor
from lamina.core.devices import get_module_device
from lamina.errors import ModelError
from lamina.nn import Module

ROOT_NAME = "(model)"  # the layer name of the root module
type Visitor = Callable[[str, Tensor], Tensor | None]


@contextmanager
def inspection_scope(module: Module) -> Iterator[None]:
    """Evaluation mode with frozen parameters. On exit, restores the module's state and the random state."""
    with freeze_parameters(module.parameters()), isolate_module(module):
        yield


def name_call(path: str, call_counts: Counter[str]) -> str:
    """Counts a call of the layer at `path`, and returns its name: `path`, then `path#2`, `path#3` and so on."""
    call_counts[path] += 1
    return path if call_counts[path] == 1 else f"{path}#{call_counts[path]}"


def make_no_output_error(module: Module) -> ModelError:
    return ModelError(f"{type(module).__name__} returns no tensor. Wrap it in a module that returns one.")


def _find_first_tensor(result: Any) -> Tensor | None:
    return next((item for item in flatten_result(result) if isinstance(item, Tensor)), None)


def run_module(module: Module, inputs: Tensor, visit: Visitor | None = None, only: str | None = None) -> Tensor:
    """Calls `visit(name, output)` after each layer, or after the layer `only`. A result replaces the layer's output.

    The output of a module that returns several tensors is the first.
    """
    call_counts: Counter[str] = Counter()

    def visit_output(visit: Visitor, path: str, layer: Module, arguments: Any, result: Any) -> Tensor | None:
        output = _find_first_tensor(result)
        if output is None or only not in (None, name := name_call(path, call_counts)):
            return None
        replacement = visit(name, output)
        return replacement if output is result else None

    with ExitStack() as hooks:
        for path, layer in module.named_modules():
            if visit and path and (only is None or path == only.partition("#")[0]):
                hooks.enter_context(layer.register_forward_hook(partial(visit_output, visit, path)))
        output = _find_first_tensor(module(inputs.to(get_module_device(module), copy=True)))  # absorbs in-place ops
    if output is None:
        raise make_no_output_error(module)
    return output


def compute_layer_output(module: Module, inputs: Tensor, layer: str) -> Tensor:
    """Returns the output of `layer`, which may be `ROOT_NAME`. Later layers are recorded but never run."""
    if layer == ROOT_NAME:
        return run_module(module, inputs)
    outputs: list[Tensor] = []
    run_module(module, inputs, lambda name, output: outputs.append(output.clone()), only=layer)
    if not outputs:
        raise ModelError(f"The layer {layer} does not run on this input. Choose another layer.")
    return outputs[0]


def compute_layer_outputs(module: Module, inputs: Tensor, names: set[str]) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the module's output, and the outputs of the layers in `names`."""
    outputs: dict[str, Tensor] = {}

    def store_output(name: str, output: Tensor) -> Tensor | None:
        if name not in names:
            return None
        outputs[name] = output
        return output.clone()  # absorbs in-place ops

    result = run_module(module, inputs, store_output)
    return result, {ROOT_NAME: result} if ROOT_NAME in names else outputs
