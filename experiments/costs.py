"""What small kernels, halved maps, stems, bottlenecks and global pools save; folding BatchNorm changes nothing."""

from common import parse_options, write_results

import lamina
from lamina import nn

options = parse_options(__doc__)


def make_chain(side, *layers):
    convolutions = [nn.Conv2d(*layer, padding="same", bias=False) for layer in layers]
    return lamina.summary(nn.Sequential(*convolutions), (layers[0][0], side, side))


def stack_until_28_pixels(found):
    return sum(layer.macs for layer in found.layers if layer.output_shape[-1] > 28 and layer.is_map)


kernels = {"two 3x3": make_chain(32, (64, 64, 3), (64, 64, 3)), "one 5x5": make_chain(32, (64, 64, 5))}
zoo = {name: lamina.summary(name) for name in ("vgg16", "googlenet")}
conv, norm, x = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), lamina.randn(4, 8, 16, 16)
norm(conv(x) * 3 + 1)  # gives it statistics to fold
apart = norm.eval()(conv(x))
change = (nn.utils.fold_batch_norm(conv, norm)(x) - apart).abs().max().item()
numbers = {
    "Receptive field": {name: found.layers[-1].receptive_field for name, found in kernels.items()},
    "Parameters / C^2": {name: found.parameters / 64**2 for name, found in kernels.items()},
    "MACs of a 3x3 layer": {f"{c}x{s}x{s}": make_chain(s, (c, c, 3)).macs for c, s in ((64, 56), (128, 28))},
    "MACs down to 28x28": {name: stack_until_28_pixels(found) for name, found in zoo.items()},
    "MACs of a 5x5 branch": {
        "direct": make_chain(28, (192, 32, 5)).macs,
        "bottleneck": make_chain(28, (192, 16, 1), (16, 32, 5)).macs,
    },
    "Parameters of the head": {n: sum(x.parameters for x in s.layers if x.kind == "Linear") for n, s in zoo.items()},
    "Folding BatchNorm": {"largest output": apart.abs().max().item(), "largest change": change},
}
axis_labels = [
    ("pixels", "kernels"),
    ("parameters per channel pair", "kernels"),
    ("multiply-accumulates", "input shape"),
    ("multiply-accumulates", "network"),
    ("multiply-accumulates", "branch"),
    ("parameters", "network"),
    ("absolute value", "quantity"),
]
write_results(options, "costs", numbers, axis_labels)
