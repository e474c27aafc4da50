"""Batch, instance, layer and group normalization as the batch shrinks; and scoring with batch statistics."""

from copy import deepcopy

import numpy as np
from common import accuracy, load_data, parse_options, train_network, write_results

from lamina import nn, optim

options = parse_options(__doc__, photos=True)
(x, y), (test, answers) = load_data(options)
norms = {
    "instance": lambda channels: nn.InstanceNorm2d(channels, affine=True),
    "layer": lambda channels: nn.GroupNorm(1, channels),
    "group": lambda channels: nn.GroupNorm(4, channels),
    "batch": nn.BatchNorm2d,
}
curves = {name: {} for name in norms}
for name, norm in norms.items():
    for batch in [8] if options.quick else [2, 8, 32]:
        net = nn.Sequential()
        for before, after in (x.shape[1], 16), (16, 32), (32, 64):
            net.extend([nn.Conv2d(before, after, 3, 2, 1, bias=False), norm(after), nn.ReLU()])
        net.extend([nn.Flatten(), nn.Linear(64 * 4 * 4, 10)])
        steps = 1 if options.quick else 12_000 // batch
        train_network(net, x, y, steps, batch, optim.Adam(net.parameters(), 5e-4 * batch**0.5))
        curves[name][batch] = accuracy(net, test, answers)
by_class = np.argsort(answers)
leak = {  # of the last network: with batch statistics, an image's label depends on its neighbors
    "running statistics": accuracy(net, test, answers),
    "mixed batches": accuracy(deepcopy(net), test, answers, 50, training=True),
    "batches of one class": accuracy(deepcopy(net), test[by_class], answers[by_class], 50, training=True),
}
axis_labels = [("batch size", "test accuracy"), ("test accuracy", "statistics")]
write_results(
    options, "normalization", {"Accuracy by batch size": curves, "BatchNorm's accuracy, scored with": leak}, axis_labels
)
