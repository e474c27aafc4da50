"""An MLP collapses on shifted digits, augmentation mends it in part, and global pooling barely suffers."""

import numpy as np
from common import accuracy, load_data, parse_options, train_network, write_results

from lamina import nn

options, random = parse_options(__doc__), np.random.default_rng(0)
# A margin keeps every shifted digit whole.
(x, y), (test, answers) = [(np.pad(x, [(0, 0), (0, 0), (8, 8), (8, 8)], "minimum"), y) for x, y in load_data(options)]


def shift_randomly(images):
    return np.stack([np.roll(image, random.integers(-4, 5, 2), (1, 2)) for image in images])


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(44 * 44, 300), nn.Sigmoid(), nn.Linear(300, 10))


blocks = [nn.ConvBlock(1, 16, 5, 2), nn.ConvBlock(16, 32, 3), nn.AvgPool2d(2), nn.ConvBlock(32, 64, 3)]
pooled = nn.Sequential(*blocks, nn.GlobalAvgPool2d(), nn.Flatten(), nn.Linear(64, 10))
runs = {"MLP": (mlp(), np.asarray), "MLP, augmented": (mlp(), shift_randomly), "global pool": (pooled, np.asarray)}
curves = {}
for name, (net, augment) in runs.items():
    train_network(net, x, y, 2 if options.quick else 1500, augment=augment)
    curves[name] = {shift: accuracy(net, np.roll(test, shift, 3), answers) for shift in range(9)}
axis_labels = [("shift to the right (pixels)", "test accuracy")]
write_results(options, "shifted_digits", {"Accuracy by shift in pixels": curves}, axis_labels)
