"""Builds a network from a weights file, and adapts it to other input channels and class counts."""

import copy
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import lamina.nn as nn
from lamina.core import Tensor, safetensors_io, serialization
from lamina.errors import ModelError
from lamina.filesystem import path_exists
from lamina.models.base import Architecture, Network, StateArrays, get_end_layer
from lamina.nn.state_dict import StateDictError

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")  # where training scripts save the weights


def build_with_weights(
    architecture: Architecture, path: Path, in_channels: int | None, num_classes: int | None
) -> Network:
    """`None` keeps the file's own channels or classes. Other classes get a fresh head."""
    network = architecture.build(architecture.input_shape[0], architecture.num_classes)
    state = network._lamina_convert_state(_read_state(path))
    (stem, stem_layer), (head, _) = get_end_layer(network, "stem"), get_end_layer(network, "head")
    for layer in stem, head:
        if np.ndim(state.get(f"{layer}.weight", 0)) != network.get_parameter(f"{layer}.weight").ndim:
            raise ModelError(
                f"{path} does not hold weights for {architecture.name}: it has no {layer}.weight of the right kind. "
                "Name the architecture that they were trained with. A model that lamina trained opens with lamina.load."
            )

    columns_per_channel = stem_layer.weight.shape[1] // architecture.input_shape[0]  # The pixels, for a dense stem.
    stored_channels = max(state[f"{stem}.weight"].shape[1] // columns_per_channel, 1)
    stored_classes = len(state[f"{head}.weight"])
    requested = in_channels or stored_channels, num_classes or stored_classes
    if requested != (architecture.input_shape[0], architecture.num_classes):
        network = architecture.build(*requested)
    if requested[0] != stored_channels:
        state[f"{stem}.weight"] = _adapt_input_channels(state[f"{stem}.weight"], stored_channels, requested[0])
    fresh = (
        copy.deepcopy(network.get_submodule(head).state_dict(prefix=f"{head}."))
        if requested[1] != stored_classes
        else {}
    )
    for parameter in network.parameters():
        nn.init.zeros_(parameter)  # Loading a large file runs pending work, which would draw every random weight.
    try:
        network.load_state_dict(state | fresh)
    except StateDictError as error:
        raise ModelError(
            f"{path} does not hold weights for {architecture.name}.\n{error.problems}\n"
            "Name the architecture that they were trained with."
        ) from error
    return network


def _adapt_input_channels(weight: np.ndarray, stored: int, requested: int) -> np.ndarray:
    """Weights for `requested` channels that give the same output on an image whose channels are equal."""
    by_channel = weight.reshape(len(weight), stored, -1)
    if requested < stored:
        fitted = np.repeat(by_channel.sum(1, keepdims=True) / requested, requested, axis=1)
    else:
        sources = np.arange(requested) % stored
        fitted = by_channel[:, sources] / np.bincount(sources)[sources, None]
    return fitted.reshape(len(weight), -1, *weight.shape[2:])


def _read_state(path: Path) -> StateArrays:
    if not path_exists(path):
        raise ModelError(f"There is no weights file at {path}. Give the path of a .safetensors or .pth file.")
    if serialization.is_pytorch_file(path):
        return _extract_state_dict(path, serialization.load_state(path))
    # In a lamina model file, names that start with a dot are not in the state dict.
    state = {
        name: values for name, values in safetensors_io.read_file(path, {}).arrays.items() if not name.startswith(".")
    }
    return state


def _extract_state_dict(path: Path, saved: object) -> StateArrays:
    """Unwraps a training checkpoint, and removes the prefixes that `DataParallel` and `torch.compile` add."""
    if isinstance(saved, Mapping):
        saved = next((saved[key] for key in _CHECKPOINT_KEYS if isinstance(saved.get(key), Mapping)), saved)
    if not isinstance(saved, Mapping) or not all(
        isinstance(k, str) and isinstance(v, Tensor) for k, v in saved.items()
    ):
        raise ModelError(
            f"{path} holds no state_dict, at the top or under {', '.join(_CHECKPOINT_KEYS)}. "
            "Read it with lamina.load, and pass the right entry to load_state_dict."
        )
    state = {name: tensor.numpy() for name, tensor in saved.items()}
    for prefix in "_orig_mod.", "module.", "_orig_mod.":
        if all(name.startswith(prefix) for name in state):
            state = {name.removeprefix(prefix): values for name, values in state.items()}
    return state
