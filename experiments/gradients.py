"""Gradients vanish or explode under sigmoids or bad initialization; He's, BatchNorm and shortcuts mend that."""

import numpy as np
from common import load_data, parse_options, write_results

import lamina
from lamina import nn

options = parse_options(__doc__)
(x, y), _ = load_data(options)


def block(activation, gain, norm=nn.Identity):
    conv = nn.Conv2d(16, 16, 3, padding=1, bias=False)
    nn.init.normal_(conv.weight, std=gain * (2 / (16 * 9)) ** 0.5)
    return nn.Sequential(conv, norm(16), activation())


blocks = {
    "sigmoid": lambda: block(nn.Sigmoid, 1),
    "ReLU, small weights": lambda: block(nn.ReLU, 0.3),
    "ReLU, large weights": lambda: block(nn.ReLU, 3),
    "ReLU, He": lambda: block(nn.ReLU, 1),
    "small weights, BatchNorm": lambda: block(nn.ReLU, 0.3, nn.BatchNorm2d),
    "small weights, shortcuts": lambda: nn.Residual(block(nn.ReLU, 0.3)),
}
curves = {}
for name, make in blocks.items():
    body = [make() for _ in range(2 if options.quick else 24)]
    net = nn.Sequential(nn.Conv2d(1, 16, 3, 2), *body, nn.GlobalAvgPool2d(), nn.Flatten(), nn.Linear(16, 10))
    layers = lamina.diagnose(net, x[:64], y[:64], shifts=[]).layers
    sizes = {int(layer.name.split(".")[0]): layer.gradient for layer in layers}
    curves[name] = {depth: float(np.log10(sizes[depth])) for depth in range(len(body) + 1)}
axis_labels = [("block, from the input", "log10 of the gradient's norm")]
write_results(options, "gradients", {"log10 of the gradient, by block": curves}, axis_labels)
