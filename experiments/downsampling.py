"""Max pooling, average pooling and stride as ways to downsample; what each padding mode does at the edge."""

import numpy as np
from common import accuracy, load_data, parse_options, train_network, write_results

import lamina
from lamina import nn

options = parse_options(__doc__, photos=True)
(x, y), test = load_data(options)
stages = {
    "max pool": lambda before, after: [nn.ConvBlock(before, after, 3), nn.MaxPool2d(2)],
    "average pool": lambda before, after: [nn.ConvBlock(before, after, 3), nn.AvgPool2d(2)],
    "stride": lambda before, after: [nn.ConvBlock(before, after, 3, 2)],
}
scores, costs = {}, {}
for name, stage in stages.items():
    body = [*stage(x.shape[1], 16), *stage(16, 32), *stage(32, 64)]
    net = nn.Sequential(*body, nn.GlobalAvgPool2d(), nn.Flatten(), nn.Linear(64, 10))
    train_network(net, x, y, *((1, 4) if options.quick else (1200, 64)))
    scores[name], costs[name] = accuracy(net, *test), lamina.summary(net, x.shape[1:]).macs
ramp = np.tile(np.linspace(0.5, 1, 24), (24, 1))
edges = {
    mode: dict(enumerate(lamina.filter_image(ramp, "box", size=7, padding=mode).values[12].tolist()))
    for mode in ("zeros", "replicate", "reflect", "circular")
}
axis_labels = [("fraction correct", "method"), ("multiply-accumulates", "method"), ("column", "pixel value")]
write_results(
    options, "downsampling", {"Test accuracy": scores, "MACs": costs, "A blurred ramp, by column": edges}, axis_labels
)
