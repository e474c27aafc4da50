"""CoordConv solves a position task that plain convolution cannot: which quarter of the image holds the dot?"""

import numpy as np
from common import accuracy, parse_options, train_network, write_results

from lamina import nn

options = parse_options(__doc__)
# The dots keep away from the edges, which would betray their position.
rows, columns = np.random.default_rng(0).permutation(np.argwhere(np.ones((16, 16)))).T + 4
x, y = np.zeros((256, 1, 24, 24), np.float32), rows // 12 * 2 + columns // 12
x[np.arange(256), 0, rows, columns] = 5
scores = {}
for first in nn.Conv2d, nn.CoordConv2d:
    body = [first(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.ReLU()]
    net = nn.Sequential(*body, nn.GlobalMaxPool2d(), nn.Flatten(), nn.Linear(16, 4))
    train_network(net, x[:192], y[:192], 2 if options.quick else 1000)
    scores[first.__name__] = accuracy(net, x[192:], y[192:])
axis_labels = [("fraction correct", "first layer")]
write_results(options, "coordconv", {"Accuracy at unseen positions": scores}, axis_labels)
