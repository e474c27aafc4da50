"""Captures how a network computes in training mode, or infers it for a file that does not record it.

BatchNorm layers are stored by their settings. Dropout and other differences between the modes are in a second graph.
"""

import copy
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lamina import nn
from lamina.capture.batch_independence import are_outputs_close
from lamina.capture.change_detection import runs_user_code
from lamina.capture.graph import Graph
from lamina.capture.graph_module import GraphModule
from lamina.capture.tracer import capture_graph
from lamina.capture.validation import is_storable
from lamina.core import enable_grad, tensor
from lamina.core.devices import get_module_device
from lamina.core.generator import default_generator
from lamina.errors import CaptureError
from lamina.graph import Array, Shape
from lamina.nn.state_dict import get_persistent_tensors
from lamina.ops.normalization import BATCH_NORM
from lamina.ops.random import UNIFORM

BATCH_NORM_CLASSES: dict[str, type[nn.BatchNorm]] = {"BatchNorm1d": nn.BatchNorm1d, "BatchNorm2d": nn.BatchNorm2d}
_GENERATOR_CLASSES = (random.Random, np.random.Generator, np.random.RandomState)
_CHECK_BATCH_SIZE = 3

# The built-in networks of lamina 0.1, whose dropout and BatchNorm settings were fixed.
_SEQUENTIAL_CHILDREN = "features avgpool classifier"
# A pattern for the names of each network's children. It excludes users' classes of the same name.
_CHILD_PATTERNS = {
    "Compact": "features fc",
    "ResNet": "conv1 bn1 relu maxpool layer1 layer2 layer3 layer4 avgpool fc",
    "SmallResNet": "conv1 bn1 relu layer1 layer2 layer3 avgpool fc",
    "PreActResNet": "conv1 layer1 layer2 layer3 (avgpool fc bn relu|bn relu avgpool fc)",
    "GoogLeNet": r"conv1 maxpool1 conv2 conv3 maxpool2 inception3a .* inception5b avgpool dropout fc",
    **dict.fromkeys(("AlexNet", "ZFNet", "VGG", "SmallVGG", "MLP", "LeNet", "DanNet"), _SEQUENTIAL_CHILDREN),
}
_DROPOUT_PROBABILITIES = {
    "AlexNet": {"classifier.0": 0.5, "classifier.3": 0.5},
    "ZFNet": {"classifier.0": 0.5, "classifier.3": 0.5},
    "VGG": {"classifier.2": 0.5, "classifier.5": 0.5},
    "GoogLeNet": {"dropout": 0.2},
}
_BLOCKS = {"BasicBlock", "Bottleneck", "PreActBlock", "PreActBottleneck", "_PaddedShortcut", "ConvBlock", "Inception"}
# Layers that compute the same in both modes.
_MODE_INDEPENDENT_LAYERS = re.compile(
    r"Sequential|Residual|VGGStage|FitTo|Identity|Flatten|Unflatten|Linear|Upsample|(Coord)?Conv(Transpose)?[12]d"
    r"|(Adaptive)?(Max|Avg)Pool[12]d|(Zero|Constant|Reflection|Replication|Circular)Pad[12]d"
    r"|(Group|Layer|LocalResponse)Norm|(Leaky|P)?ReLU6?|G?ELU|SiLU|Mish|Tanh|(Log)?Sigmoid|(Log)?Softmax|Softplus"
    r"|Hard(tanh|sigmoid|swish)"
)
_MOMENTUM = 0.1


class BatchNormSettings(NamedTuple):
    """A layer that is loaded as an `nn.BatchNorm`, not as a `GraphModule`."""

    path: str
    eps: float
    momentum: float | None


class TrainingMode(NamedTuple):
    """How a network computes in training mode."""

    batch_norms: tuple[BatchNormSettings, ...] = ()
    graph: Graph | None = None  # None if it equals the evaluation graph
    error: str | None = None  # why training mode cannot be reproduced


def capture_training_mode(module: nn.Module, graph: Graph) -> TrainingMode:
    """`graph` is the capture of `module` in evaluation mode. A network that cannot be reproduced gets an `error`."""
    calls = graph.group_calls()
    batch_norms = tuple(
        BatchNormSettings(path, float(layer.eps), None if layer.momentum is None else float(layer.momentum))
        for path, layer in module.named_modules()
        if isinstance(layer, nn.BatchNorm)
        and _is_plain_batch_norm(layer)
        and all(len(call.arguments) == 1 for call in calls.get(path, ()))
    )
    if isinstance(module, GraphModule) and (error := module._binding.graph.training_error):
        return TrainingMode(batch_norms, error=error)

    def set_mode(target: nn.Module) -> None:
        target.train()
        for settings in batch_norms:
            target.get_submodule(settings.path).eval()

    try:
        with _guard_python_state(duplicate := copy.deepcopy(module)):
            training_graph = capture_graph(
                duplicate, *graph.input_specs, single_output=len(graph.call.results) == 1, set_mode=set_mode
            )
    except _PythonStateError as error:
        return TrainingMode(batch_norms, error=str(error))
    except Exception:  # the user's training code can raise anything, and prediction does not need it
        return TrainingMode(batch_norms, error="it has no fixed graph in training mode, or updates a custom buffer")
    if not all(op is UNIFORM or is_storable(op) for op in training_graph.ops):
        return TrainingMode(batch_norms, error="it uses a custom op in training mode")
    return TrainingMode(batch_norms, None if training_graph.equals(graph) else _rename_constants(training_graph))


def _is_plain_batch_norm(layer: nn.BatchNorm) -> bool:
    return (
        type(layer) in BATCH_NORM_CLASSES.values()
        and layer.track_running_stats
        and layer.running_mean is not None
        and not runs_user_code(layer)
    )


def _rename_constants(graph: Graph) -> Graph:
    """Prefixes the names of constants, which would collide with those of the evaluation graph."""
    names = {name: f".training{name}" if name.startswith(".") else name for name in graph.tensors}
    nodes = tuple(node if node.op else node._replace(attrs=names[node.attrs]) for node in graph.nodes)
    return replace(graph, nodes=nodes, tensors={names[name]: value for name, value in graph.tensors.items()})


class _PythonStateError(CaptureError):
    """The forward pass depends on Python state that a graph cannot store."""


@contextmanager
def _guard_python_state(module: nn.Module) -> Iterator[None]:
    """Raises if the block draws from Python's or NumPy's generators, or changes a numeric attribute of `module`."""

    def get_state() -> object:
        attributes = [item for layer in module.modules() for item in vars(layer).items()]
        if any(isinstance(value, _GENERATOR_CLASSES) for _, value in attributes):
            raise _PythonStateError("it has a Python or NumPy random generator")
        _, numpy_key, *numpy_position = np.random.get_state()
        numbers = [(name, value) for name, value in attributes if type(value) in (int, float)]
        return random.getstate(), np.asarray(numpy_key).tobytes(), numpy_position, numbers

    before = get_state()
    yield
    if get_state() != before:
        raise _PythonStateError("it draws from Python's or NumPy's random generator, or changes an attribute")


def is_training_identical(original: nn.Module, loaded: nn.Module, input_shape: Shape) -> bool:
    """Whether one training step gives both modules the same output, gradients, buffers and random state.

    A graph records no `detach`, `no_grad`, custom gradient or override of `train`, so only running it reveals them.
    """
    rng_state = default_generator.get_state()
    try:
        expected = _run_training_step(copy.deepcopy(original), input_shape)
        actual = _run_training_step(loaded, input_shape)
    except Exception:  # as in `capture_training_mode`
        return False
    finally:
        default_generator.set_state(rng_state)
    return actual.keys() == expected.keys() and all(are_outputs_close(actual[name], expected[name]) for name in actual)


def _run_training_step(module: nn.Module, input_shape: Shape) -> dict[str, Array]:
    generator, device = np.random.default_rng(0), get_module_device(module)
    default_generator.manual_seed(0)
    module.train()
    module.zero_grad()
    with enable_grad():
        output = module(tensor(generator.standard_normal((_CHECK_BATCH_SIZE, *input_shape), np.float32), device=device))
        if output.requires_grad:
            output.backward(tensor(generator.standard_normal(output.shape), dtype=output.dtype, device=device))
    values = {"output": output, "random state": default_generator.get_state()}
    state = get_persistent_tensors(module)
    values |= {f"state {name}": value for name, value in state.items() if not isinstance(value, nn.Parameter)}
    arrays = {name: np.array(value.detach().cpu()) for name, value in values.items()}
    gradients = {name: np.array(x.grad.cpu()) for name, x in module.named_parameters() if x.grad is not None}
    # Each gets the same floor, since a gradient that is zero in theory (a bias before BatchNorm) is all rounding error.
    floor = 0.1 * max((np.abs(gradient).max(initial=0) for gradient in gradients.values()), default=0)
    return arrays | {f"gradient {name}": np.append(gradient, floor) for name, gradient in gradients.items()}


def infer_training_mode(kinds: Mapping[str, str], graph: Graph) -> tuple[TrainingMode, dict[str, float]]:
    """For files of lamina 0.1, which stored only the evaluation graph. `kinds` is each module's class name by path.

    Also returns the probability of each dropout layer.
    """
    children = " ".join(path for path in kinds if path and "." not in path)
    is_zoo = kinds[""] in _CHILD_PATTERNS and re.fullmatch(_CHILD_PATTERNS[kinds[""]], children)
    dropout = _DROPOUT_PROBABILITIES.get(kinds[""], {}) if is_zoo else {}
    calls, batch_norms = graph.group_calls(), []
    for path, kind in kinds.items():
        if _MODE_INDEPENDENT_LAYERS.fullmatch(kind) or (is_zoo and (not path or kind in _BLOCKS)):
            continue
        if kind == "Dropout" and path in dropout:
            continue
        items = [item for call in calls.get(path, ()) for item in call.body]
        node = graph.nodes[items[0]] if len(items) == 1 and isinstance(items[0], int) else None
        if not (is_zoo and kind in BATCH_NORM_CLASSES and node and node.op is BATCH_NORM):
            return TrainingMode(error=f"its file is too old to record how {kind} computes in training mode"), {}
        batch_norms.append(BatchNormSettings(path, node.attrs.eps, _MOMENTUM))
    return TrainingMode(tuple(batch_norms)), {path: p for path, p in dropout.items() if kinds.get(path) == "Dropout"}
