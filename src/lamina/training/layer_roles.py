"""Treats layers by their role in training: optimizer groups, freezing, and the running statistics of BatchNorm."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import lamina.nn as nn
from lamina import optim
from lamina.capture.head import find_head, find_weighted_layers
from lamina.capture.tracer import freeze_parameters
from lamina.core import Tensor, no_grad, synchronize
from lamina.distributed.gradient_sync import average_gradients
from lamina.distributed.launcher import get_process_group
from lamina.errors import SettingsError
from lamina.formatting import format_names
from lamina.graph import Shape
from lamina.models.compact import Compact
from lamina.nn.parallel import DistributedDataParallel, get_running_statistics
from lamina.optim.muon import Muon
from lamina.training.recipes import BIAS_LR_SCALE

# The cost of orthogonalization grows with the square of a matrix's shorter side.
_MAX_MUON_RANK = 512


class LayerRoles(NamedTuple):
    """The weighted layers that training treats specially."""

    head: Sequence[nn.Module]
    hidden: Sequence[nn.Module]
    """Those between the stem and the head."""
    fast_biases: Sequence[Tensor] = ()
    """Those that get `BIAS_LR_SCALE` times the learning rate."""


def find_layer_roles(network: nn.Module, input_shape: Shape) -> LayerRoles:
    """Reads the roles from the forward pass, so the order in which layers were registered does not matter."""
    if is_unet_module(network):  # the whole decoder is new; on the encoder's large matrices Muon costs too much
        decoder = network.get_submodule("decoder")
        return LayerRoles([*decoder.modules(), *find_head(network, input_shape)], list(decoder.modules()))
    head = find_head(network, input_shape)
    hidden = [layer for layer in find_weighted_layers(network, input_shape)[1:] if layer not in head]
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm) and isinstance(network, Compact)]
    return LayerRoles(head, hidden, [norm.bias for norm in norms if norm.bias is not None])


def is_unet_module(network: nn.Module) -> bool:
    """By its names, since a loaded model keeps only those."""
    children = [name for name, _ in network.named_children()]
    return type(network).__name__ == "UNet" and children == ["encoder", "decoder", "classifier"]


def get_version_1_layer_roles(network: nn.Module) -> LayerRoles:
    """By registration order, on which the optimizer state in a version 1 checkpoint depends."""
    layers = list_weighted_layers(network)
    return LayerRoles(layers[-1:], layers[1:-1])


def list_weighted_layers(network: nn.Module) -> list[nn.Conv2d | nn.Linear]:
    return [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def make_optimizer(
    network: nn.Module, roles: LayerRoles, name: str, lr: float, head_lr: float, weight_decay: float
) -> optim.Optimizer:
    """Each group has a `peak_lr` for the schedule to scale. Biases and BatchNorm's parameters do not decay."""
    head = {id(parameter) for layer in roles.head for parameter in layer.parameters(recurse=False)}
    weights = [dict(layer.named_parameters(recurse=False)).get("weight") for layer in roles.hidden if name == "muon"]
    muon_ids = {id(weight) for weight in weights if weight is not None and _supports_muon(weight)}
    fast_ids = set(map(id, roles.fast_biases))
    parameters_by_key: dict[tuple[float, float, bool], list[Tensor]] = {}
    for parameter in network.parameters():
        if parameter.requires_grad:
            peak_lr = head_lr if id(parameter) in head else lr * (BIAS_LR_SCALE if id(parameter) in fast_ids else 1)
            decay = weight_decay if parameter.ndim > 1 else 0.0
            parameters_by_key.setdefault((peak_lr, decay, id(parameter) in muon_ids), []).append(parameter)
    groups = [
        {"params": parameters, "peak_lr": peak_lr, "weight_decay": decay, "orthogonal": orthogonal}
        for (peak_lr, decay, orthogonal), parameters in parameters_by_key.items()
    ]
    if name == "sgd":
        return optim.SGD(groups, lr, momentum=0.9, nesterov=True)
    return (Muon if name == "muon" else optim.AdamW)(groups, lr)


def _supports_muon(weight: Tensor) -> bool:
    """Depthwise filters have disjoint inputs, so orthogonalizing them is meaningless."""
    shape = weight.shape
    return len(shape) in (2, 4) and shape[1] > 1 and min(shape[0], weight.numel() // shape[0]) <= _MAX_MUON_RANK


def find_frozen_layers(network: nn.Module, freeze: str, head: Sequence[nn.Module]) -> set[nn.Module]:
    """Returns the layers that `freeze` names, and their submodules."""
    names = [name.strip() for name in freeze.split(",") if name.strip()]
    if names == ["none"]:
        return set()
    if names == ["body"]:
        return set(network.modules()) - set(head)
    layers = dict(network.named_modules())
    if unknown := [name for name in names if name not in layers]:
        examples = format_names((name for name, _ in network.named_children()), 12)
        raise SettingsError(
            f"The network has no layer {format_names(unknown)} to freeze. "
            f"Name layers such as {examples}, separated by commas, or use body or none."
        )
    return {layer for name in names for layer in layers[name].modules()}


@contextmanager
def freeze_scope(network: nn.Module, freeze: str, head: Sequence[nn.Module]) -> Iterator[list[nn.BatchNorm]]:
    """Clears requires_grad in the layers that `freeze` names. Yields the BatchNorm layers that remain trainable."""
    layers = find_frozen_layers(network, freeze, head)
    with freeze_parameters(parameter for layer in layers for parameter in layer.parameters(recurse=False)):
        if not _is_trainable(network):
            raise SettingsError(f"freeze={freeze!r} leaves no parameter with requires_grad=True. Unfreeze a layer.")
        norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm) and layer not in layers]
        yield [norm for norm in norms if not norm.affine or _is_trainable(norm)]


def unfreeze_layers(network: nn.Module) -> str:
    """Sets requires_grad on every fully frozen submodule, and returns the `freeze` setting that names them."""
    names = []
    for name, layer in network.named_modules():
        if name and any(True for _ in layer.parameters()) and not _is_trainable(layer):
            layer.requires_grad_(True)
            names.append(name)
    return ",".join(names) or "none"


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def set_training_mode(network: nn.Module, trainable_norms: list[nn.BatchNorm]) -> None:
    """Selects training mode, except for frozen BatchNorm layers, which use and keep their running statistics."""
    network.train()
    trainable = set(trainable_norms)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm) and layer not in trainable:
            layer.eval()


def recompute_running_statistics(
    replica: DistributedDataParallel, norms: list[nn.BatchNorm], batches: Iterable[Tensor]
) -> None:
    """Replaces running statistics, which lag behind the weights, by the plain average over all ranks' batches."""
    momenta, sample_count = [norm.momentum for norm in norms], 0
    replica.eval()
    try:
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None
            norm.train()
        with no_grad():
            for images in batches:
                replica(images)
                synchronize()
                sample_count += len(images)
            average_gradients(get_process_group(), [], get_running_statistics(replica), sample_count)
    finally:
        replica.eval()
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
