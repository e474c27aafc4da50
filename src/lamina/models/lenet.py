"""The small networks that were made for handwritten digits."""

import lamina.nn as nn
from lamina.models.base import FitTo, LayerPaths, SequentialNetwork, get_weighted_layers


def _initialize_for_sigmoids(network: nn.Module) -> None:
    """With the default weights the signal fades at each sigmoid. A gain of 4 undoes their slope of 1/4."""
    layers = get_weighted_layers(network)
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight, gain=1 if layer is layers[-1] else 4)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


class MLP(SequentialNetwork):
    """One hidden layer of sigmoids on the pixels: the baseline that convolution improves on."""

    least_size = 28
    _lamina_paths = LayerPaths("classifier", "classifier")

    def __init__(self, in_channels: int = 1, num_classes: int = 10, hidden: int = 300) -> None:
        self.features = nn.Identity()
        self.avgpool = FitTo(28)
        self.classifier = nn.Sequential(
            nn.Linear(in_channels * 28 * 28, hidden), nn.Sigmoid(), nn.Linear(hidden, num_classes)
        )
        _initialize_for_sigmoids(self)


class LeNet(SequentialNetwork):
    """Three 5x5 convolutions with sigmoids and average pooling (LeCun et al., 1998).

    With `global_pool`, the mean of each map replaces the third convolution, so position no longer matters.
    """

    def __init__(self, in_channels: int = 1, num_classes: int = 10, global_pool: bool = False) -> None:
        self.least_size = 12 if global_pool else 28
        self.features = nn.Sequential(
            nn.Conv2d(in_channels, 6, 5, padding=2),
            nn.Sigmoid(),
            nn.AvgPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.Sigmoid(),
            nn.AvgPool2d(2),
        )
        if not global_pool:
            self.features.extend([nn.Conv2d(16, 120, 5), nn.Sigmoid()])
        self.avgpool = FitTo(1)
        self.classifier = nn.Sequential(
            nn.Linear(16 if global_pool else 120, 84), nn.Sigmoid(), nn.Linear(84, num_classes)
        )
        _initialize_for_sigmoids(self)


class DanNet(SequentialNetwork):
    """1x29x29-20C4-MP2-40C5-MP3-150N-10N, with tanh (Ciresan et al., 2012)."""

    least_size = 29

    def __init__(self, in_channels: int = 1, num_classes: int = 10) -> None:
        self.features = nn.Sequential(
            nn.Conv2d(in_channels, 20, 4), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(20, 40, 5), nn.Tanh(), nn.MaxPool2d(3)
        )
        self.avgpool = FitTo(3)
        self.classifier = nn.Sequential(nn.Linear(40 * 3 * 3, 150), nn.Tanh(), nn.Linear(150, num_classes))
