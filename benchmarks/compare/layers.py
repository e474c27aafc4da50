"""Single layers and optimizers, each at a small and a large size."""

# name: (a function of `nn` that makes the layer, the small input, the large input)
LAYERS = {
    "ConvTranspose2d": (lambda nn: nn.ConvTranspose2d(32, 24, 4, 2, 1), (4, 32, 9, 11), (32, 32, 32, 32)),
    "ConvTranspose1d": (lambda nn: nn.ConvTranspose1d(32, 24, 4, 2, 1), (4, 32, 200), (32, 32, 2000)),
    "Conv1d": (lambda nn: nn.Conv1d(24, 48, 5, padding=2), (4, 24, 150), (32, 24, 2000)),
    "Conv2d, dilated": (lambda nn: nn.Conv2d(32, 32, 3, padding=2, dilation=2), (2, 32, 14, 14), (16, 32, 48, 48)),
    "Conv2d, grouped": (lambda nn: nn.Conv2d(64, 64, 3, padding=1, groups=4), (2, 64, 14, 14), (16, 64, 48, 48)),
    "Linear": (lambda nn: nn.Linear(600, 400), (32, 600), (2048, 600)),
    "BatchNorm2d": (lambda nn: nn.BatchNorm2d(40), (16, 40, 16, 16), (64, 40, 56, 56)),
    "BatchNorm1d": (lambda nn: nn.BatchNorm1d(300), (512, 300), (16384, 300)),
    "InstanceNorm2d": (lambda nn: nn.InstanceNorm2d(40, affine=True), (8, 40, 16, 16), (64, 40, 56, 56)),
    "GroupNorm": (lambda nn: nn.GroupNorm(8, 40), (16, 40, 20, 20), (64, 40, 56, 56)),
    "LayerNorm": (lambda nn: nn.LayerNorm(300), (512, 300), (16384, 300)),
    "LocalResponseNorm": (lambda nn: nn.LocalResponseNorm(5), (2, 40, 12, 12), (32, 40, 56, 56)),
    "MaxPool2d": (lambda nn: nn.MaxPool2d(3, 2, 1), (16, 40, 16, 16), (64, 40, 56, 56)),
    "MaxPool1d": (lambda nn: nn.MaxPool1d(2), (8, 24, 300), (64, 24, 4000)),
    "AvgPool2d": (lambda nn: nn.AvgPool2d(2), (16, 40, 24, 24), (64, 40, 56, 56)),
    "AdaptiveAvgPool2d": (lambda nn: nn.AdaptiveAvgPool2d(6), (16, 40, 20, 20), (64, 40, 56, 56)),
    "Upsample, nearest": (lambda nn: nn.Upsample(scale_factor=2), (8, 40, 16, 16), (32, 40, 40, 40)),
    "Upsample, bilinear": (lambda nn: nn.Upsample(scale_factor=2, mode="bilinear"), (4, 40, 16, 16), (32, 40, 40, 40)),
    "GELU": (lambda nn: nn.GELU(), (8, 40, 20, 20), (64, 40, 56, 56)),
    "Softmax": (lambda nn: nn.Softmax(1), (256, 1000), (8192, 1000)),
}

# name: (a function of `optim` and the parameters, the small parameter shapes, the large ones)
_SMALL, _LARGE = [(64, 64, 3, 3), (64,)] * 8, [(512, 256, 3, 3), (512,)] * 10
OPTIMIZERS = {
    "SGD": (lambda optim, p: optim.SGD(p, 0.01, momentum=0.9, weight_decay=1e-4), _SMALL, _LARGE),
    "Adam": (lambda optim, p: optim.Adam(p), _SMALL, _LARGE),
    "AdamW": (lambda optim, p: optim.AdamW(p), _SMALL, _LARGE),
    "RMSprop": (lambda optim, p: optim.RMSprop(p), _SMALL, _LARGE),
    "Adadelta": (lambda optim, p: optim.Adadelta(p), _SMALL, _LARGE),
}
