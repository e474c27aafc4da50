"""Small networks that together use every layer, for the tests of capture, the model file and export."""

import numpy as np

import lamina
from lamina import nn
from lamina.capture.graph import BATCH_SIZE, TensorSpec
from lamina.classifier import Classifier
from lamina.data import Preprocessing
from lamina.nn import functional as F

SHAPE = (3, 11, 14)
CLASSES = ["cat", "dog", "émeu", "10"]


class Function(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


class Shared(nn.Module):
    """One layer under two names, tied weights, a slice of a parameter, and state that is not saved."""

    def __init__(self):
        self.first = self.again = nn.Conv2d(3, 3, 3, padding=1)
        self.tied = nn.Conv2d(3, 3, 3, padding=1)
        self.tied.weight = self.first.weight
        self.unused = nn.Linear(2, 2)
        self.gains = nn.Parameter(lamina.rand(2))
        self.register_buffer("offset", lamina.rand(3, 1, 1), persistent=False)
        self.mask = lamina.rand(11, 14)

    def forward(self, x):
        return self.tied(self.again(self.first(x) * self.gains[0] + self.offset)) * self.mask * self.gains[1]


class MultiInput(nn.Module):
    """Inputs and outputs of several dtypes. One input is unused, and the outputs are reordered and repeated."""

    def __init__(self):
        self.linear = nn.Linear(4, 3)

    def forward(self, x, unused, offsets, mask):
        logits = self.linear(x)
        masked = lamina.where(mask, logits, -logits).view(len(x) * 3)
        return masked, logits.argmax(1) + offsets, logits > 0, logits.double(), masked, offsets

    def assert_outputs_match(self, inputs, outputs):
        for actual, expected in zip(outputs, self(*map(lamina.tensor, inputs)), strict=True):
            np.testing.assert_allclose(actual, expected.detach().numpy(), atol=1e-5, strict=True)


MULTI_INPUT_SPECS = (
    TensorSpec((BATCH_SIZE, 4)),
    TensorSpec((BATCH_SIZE,), "uint8"),
    TensorSpec((BATCH_SIZE,), "int64"),
    TensorSpec((3,), "bool"),
)


def make_multi_inputs(batch_size, seed=0):
    rng = np.random.default_rng(seed)
    x, offsets = rng.standard_normal((batch_size, 4), np.float32), rng.integers(0, 100, batch_size)
    return x, np.zeros(batch_size, np.uint8), offsets, rng.random(3) < 0.5


def _assign_slices(x):
    result = lamina.zeros(x.size(0), 6, 11, 14)
    result[:, ::2] = x
    result[:, 1] += x[:, 0]
    return result


def _apply_attention(x):
    rows = x.flatten(2)
    return (rows @ rows.transpose(1, 2) / 100).softmax(-1) @ rows


class NegativeIndices(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", lamina.tensor([1, -1, 0]))
        self.register_buffer("columns", lamina.tensor([-1, 2, -3]))

    def forward(self, x):
        return x[:, :, self.rows, self.columns]


def _make_sequential_factory(*layers):
    return lambda: nn.Sequential(*[layer_class(*arguments) for layer_class, *arguments in layers])


def _make_function_factory(function):
    return lambda: Function(function)


BODIES = {
    "convolution": lambda: nn.Sequential(
        nn.Conv2d(3, 6, (3, 2), (2, 1), (1, 2), dilation=(1, 2), groups=3), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
    ),
    "same": lambda: nn.Conv2d(3, 4, 4, stride=2, padding="same", bias=False),
    "padding modes": lambda: nn.Sequential(
        *[nn.Conv2d(3, 3, 3, padding=(1, 2), padding_mode=mode) for mode in ("reflect", "replicate", "circular")]
    ),
    "transposed": lambda: nn.ConvTranspose2d(3, 6, 3, 2, 1, output_padding=1, groups=3),
    "transposed dilated": lambda: nn.ConvTranspose2d(3, 2, 3, 1, 1, output_padding=1, dilation=2),
    "one dimension": _make_sequential_factory(
        (nn.Flatten, 2), (nn.Conv1d, 3, 4, 5, 2), (nn.BatchNorm1d, 4), (nn.MaxPool1d, 2), (nn.ConvTranspose1d, 4, 2, 3)
    ),
    "coordinates": lambda: nn.CoordConv2d(3, 2, 3),
    "max pooling": lambda: nn.Sequential(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveMaxPool2d((4, 3))),
    "dilated pooling": lambda: nn.MaxPool2d(2, 3, 1, dilation=3, ceil_mode=True),
    "average pooling": lambda: nn.Sequential(
        nn.AvgPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.AvgPool2d(2, ceil_mode=True)
    ),
    "adaptive pooling": _make_sequential_factory(*[(nn.AdaptiveAvgPool2d, size) for size in ((6, 4), (3, 2), 1)]),
    "resizing": lambda: nn.Sequential(
        nn.Upsample(scale_factor=1.5),
        nn.Upsample(size=(9, 8), mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
    ),
    "norms": _make_sequential_factory(
        (nn.InstanceNorm2d, 3),
        (nn.Conv2d, 3, 6, 1),
        (nn.GroupNorm, 2, 6),
        (nn.LayerNorm, 14),
        (nn.LocalResponseNorm, 3),
    ),
    "activations": _make_sequential_factory(
        *[
            (layer_class,)
            for layer_class in (nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Hardswish, nn.Mish, nn.Tanh, nn.PReLU)
        ],
        *[(layer_class,) for layer_class in (nn.Softplus, nn.ReLU6, nn.Dropout, nn.Dropout2d, nn.Identity, nn.Sigmoid)],
    ),
    "blocks": lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.BasicBlock(4, 8, 2), nn.Residual(nn.Conv2d(8, 8, 1))),
    "shared": Shared,
    "view": _make_function_factory(lambda x: x.view(x.size(0) * 3, -1).tanh().view(x.shape[0], -1)),
    "batch as a number": _make_function_factory(lambda x: x * x.size(0) / (x.size(0) * 0.5)),
    "constant padding": _make_function_factory(lambda x: F.pad(x, (1, 2, -1, 3, 1, 0), value=0.5)),
    "patches": _make_function_factory(lambda x: F.fold(F.unfold(x, (3, 2), 2, 1, 2), (11, 14), (3, 2), 2, 1, 2)),
    "slices": _make_function_factory(lambda x: lamina.cat([x[:, 1, ::2].flip(2), x[:, -1, 1:4], x[:, [2, 0], 0]], 1)),
    "writing": _make_function_factory(_assign_slices),
    "attention": _make_function_factory(_apply_attention),
    "conditions": _make_function_factory(
        lambda x: lamina.where((x > 0) & ~(x > 1), x.clamp(max=0.5), -x) + (x != 0).float()
    ),
    "reductions": _make_function_factory(
        lambda x: lamina.stack([x.mean(1), x.max(1).values, x.std(1), x.cumsum(1).sum(1), (x > 0).sum(1).float()], 1)
    ),
    "computed indices": _make_function_factory(
        lambda x: lamina.cat([x.gather(1, x.flip(3).argmin(1, True)), x.topk(2, 1).values, x.sort(2).values], 1)
    ),
    "grid sampling": _make_function_factory(
        lambda x: F.grid_sample(x, F.affine_grid(x.mean(3)[:, :2, :3] + lamina.eye(2, 3), x.shape))
    ),
    "negative indices": NegativeIndices,
    "ranks": _make_function_factory(lambda x: x.argsort(1).float() + x.argmax(1, keepdim=True) + x.log_softmax(1)),
}


def make_batch(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, *SHAPE), np.float32)


def compute_outputs(module, images):
    with lamina.no_grad():
        return module(lamina.tensor(images)).numpy()


def make_classifier(name="convolution", *extra_layers):
    """In evaluation mode, with running statistics and scales far from their defaults."""
    lamina.manual_seed(0)
    body = BODIES[name]().eval()
    module = nn.Sequential(
        body, nn.Flatten(), nn.Linear(compute_outputs(body, make_batch(1)).size, len(CLASSES)), *extra_layers
    )
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm):
            for value in norm.running_mean, norm.running_var, norm.weight, norm.bias:
                nn.init.uniform_(value, 0.3, 1.5)
    return Classifier(
        module.eval(), CLASSES, Preprocessing(SHAPE[1:], mean=(0.41, 0.52, 0.63), std=(0.213, 0.307, 0.251))
    )


def make_images(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 20, 24, 3), np.uint8)
