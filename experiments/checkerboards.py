"""Strided transposed convolution leaves checkerboards; upsampling and then convolving does not."""

from common import parse_options, write_results

import lamina
from lamina import nn

options = parse_options(__doc__)
stages = {
    "transposed 3x3": lambda: [nn.ConvTranspose2d(8, 8, 3, 2, 1, 1, bias=False)],
    "transposed 4x4": lambda: [nn.ConvTranspose2d(8, 8, 4, 2, 1, bias=False)],
    "upsample, 3x3": lambda: [nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3, padding=1, bias=False)],
}
images, ripples = {}, {}
for name, stage in stages.items():  # untrained, on a flat input: any pattern is the layer's own
    maps = nn.Sequential(*stage(), *stage())(lamina.ones(1, 8, 8, 8)).detach().numpy()[0, :, 4:-4, 4:-4]
    images[name], ripples[name] = maps[0].round(5), float(maps.std((1, 2)).mean() / abs(maps).mean())
axis_labels = [("standard deviation / mean magnitude", "layers")]
write_results(options, "checkerboards", {"Ripple relative to the signal": ripples}, axis_labels, images)
