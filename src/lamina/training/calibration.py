"""Temperature scaling (Guo et al., 2017), folded into the head so that every consumer of the weights inherits it."""

import copy
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from lamina.capture.head import find_head
from lamina.core import no_grad, tensor
from lamina.core.devices import get_module_device
from lamina.graph import Array, Shape
from lamina.nn import Module
from lamina.tasks.classification.prediction import log_softmax

MIN_IMAGE_COUNT = 30
_TOLERANCE = 1e-3  # relative to the largest log-probability


@runtime_checkable
class SupportsCalibration(Protocol):
    """An evaluation whose probabilities come from logits."""

    def fit_temperature(self) -> float | None: ...
    def with_temperature(self, temperature: float) -> Self: ...


def calibrate_network(network: Module, input_shape: Shape, evaluation: Any) -> float | None:
    """Fits a temperature to `evaluation`, of held-out images, and divides the head's parameters by it in place.

    Returns the temperature, or None if the network is unchanged: the task has no logits, there are too few images,
    or the logits are not proportional to the head's parameters.
    """
    if not isinstance(evaluation, SupportsCalibration) or len(getattr(evaluation, "samples", ())) < MIN_IMAGE_COUNT:
        return None
    temperature = evaluation.fit_temperature()
    # The check runs on the CPU, since on a device each of its passes would cost a compilation.
    probe = network if get_module_device(network).type == "cpu" else copy.deepcopy(network).to("cpu")
    if not (temperature and _divide_head(probe.eval(), input_shape, temperature)):
        return None
    if probe is not network:
        head = find_head(probe, input_shape)
        for layer, target in zip(probe.modules(), network.eval().modules(), strict=True):
            if layer in head:
                target.load_state_dict(layer.state_dict())
    return temperature


def _divide_head(network: Module, input_shape: Shape, temperature: float) -> bool:
    """Returns whether that divided the logits by `temperature`. If not, the parameters are restored."""
    images = np.random.default_rng(0).standard_normal((2, *input_shape), np.float32)
    head = find_head(network, input_shape)
    parameters = {id(parameter): parameter for layer in head for parameter in layer.parameters(recurse=False)}
    if not all(parameter.requires_grad for parameter in parameters.values()):
        return False

    def compute_logits() -> Array:
        return network(tensor(images)).numpy().copy()  # type: ignore[no-any-return]

    with no_grad():
        expected = log_softmax(compute_logits() / temperature)
        originals = [parameter.clone() for parameter in parameters.values()]
        for parameter in parameters.values():
            parameter.div_(temperature)
        if np.abs(log_softmax(compute_logits()) - expected).max() <= _TOLERANCE * np.abs(expected).max():
            return True
        for parameter, original in zip(parameters.values(), originals, strict=True):
            parameter.copy_(original)
    return False
