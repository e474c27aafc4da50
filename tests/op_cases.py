"""One table of operations. It drives the tests of values, gradients and errors, with and without PyTorch.

A case is a function of a library (lamina or torch), its `nn.functional`, and tensors.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from op_runner import Case, make_booleans, make_integers, make_normal, make_positive, make_uniform

from lamina.errors import GradientError, SettingsError, ShapeError, UnsupportedError

CHANNELS = (1, 3, 4, 5, 7, 9, 15, 16, 17, 33)  # on both sides of each vector width
CASES = []


def add_case(name, function, *inputs, is_smooth=True):
    assert all(name != other.name for other in CASES), name
    CASES.append(Case(name, function, inputs, is_smooth))


def _format_label(name, arguments, options, inputs):
    settings = [*map(str, arguments), *(f"{key}={value}" for key, value in options.items())]
    return f"{name}({','.join(settings)})".replace(" ", "") + ",".join("x".join(map(str, x.shape)) for x in inputs[:2])


def add_functional(name, inputs, *arguments, is_smooth=True, **options):
    """`F.name(*inputs, *arguments, **options)`."""
    call = lambda L, F, *x: getattr(F, name)(*x, *arguments, **options)  # noqa: E731
    add_case(_format_label(name, arguments, options, inputs), call, *inputs, is_smooth=is_smooth)


def add_method(name, inputs, *arguments, is_smooth=True, **options):
    """`inputs[0].name(*inputs[1:], *arguments, **options)`."""
    call = lambda L, F, x, *others: getattr(x, name)(*others, *arguments, **options)  # noqa: E731
    add_case("x." + _format_label(name, arguments, options, inputs), call, *inputs, is_smooth=is_smooth)


def _add_convolutions():
    for c, o in zip(CHANNELS, CHANNELS[3:] + CHANNELS[:3], strict=True):
        add_functional("conv2d", [make_normal(2, c, 9, 7), make_normal(o, c, 3, 3), make_normal(o, mean=2)], padding=1)
        add_functional("conv2d", [make_normal(3, c, 8, 11), make_normal(o, c, 2, 3)], stride=2)
        add_functional("conv2d", [make_normal(2, c, 5, 7), make_normal(o, c, 1, 1)])
        add_functional(
            "conv2d", [make_normal(2, c, 7, 9), make_normal(c, 1, 3, 3), make_normal(c)], padding=1, groups=c
        )
        add_functional("conv_transpose2d", [make_normal(2, c, 4, 5), make_normal(c, o, 3, 3), make_normal(o)], 2, 1, 1)
        add_functional("linear", [make_normal(7, c), make_normal(o, c), make_normal(o, mean=2)])
    image = make_normal(2, 6, 11, 13)
    add_functional("conv2d", [image, make_normal(5, 6, 5, 5), make_normal(5)], padding=2)
    add_functional("conv2d", [image, make_normal(5, 6, 7, 7)], stride=2, padding=3)
    add_functional("conv2d", [image, make_normal(9, 2, 3, 2), make_normal(9)], (2, 1), (2, 1), (2, 3), 3)
    add_functional("conv2d", [image, make_normal(12, 1, 3, 3)], stride=2, groups=6)
    add_functional("conv2d", [image, make_normal(5, 6, 1, 1)], stride=3, padding=2)
    add_functional("conv2d", [image, make_normal(5, 6, 4, 2)], padding="same")
    add_functional("conv2d", [image, make_normal(5, 6, 3, 3)], padding="same", dilation=2)
    add_functional("conv2d", [image, make_normal(5, 6, 11, 13)], padding="valid")
    add_functional("conv2d", [make_normal(6, 11, 13), make_normal(5, 6, 3, 3), make_normal(5)])
    add_functional("conv2d", [make_normal(2, 17, 19, 23), make_normal(18, 17, 3, 3, requires_grad=False)], padding=1)
    add_functional(
        "conv1d", [make_normal(3, 5, 23), make_normal(7, 5, 4), make_normal(7)], stride=2, padding=3, dilation=2
    )
    add_functional("conv1d", [make_normal(6, 17), make_normal(4, 3, 2)], padding="same", groups=2)
    add_functional(
        "conv_transpose2d",
        [make_normal(2, 6, 5, 4), make_normal(6, 2, 4, 3), make_normal(6)],
        (2, 3),
        (1, 0),
        (1, 2),
        3,
        (1, 2),
    )
    add_functional(
        "conv_transpose2d", [make_normal(2, 3, 5, 4), make_normal(3, 5, 3, 3)], output_padding=2, dilation=3, padding=1
    )
    add_functional(
        "conv_transpose1d",
        [make_normal(2, 5, 9), make_normal(5, 3, 4), make_normal(3)],
        stride=3,
        padding=2,
        output_padding=1,
    )
    add_functional("linear", [make_normal(2, 3, 5), make_normal(9, 5)])
    add_functional("linear", [make_normal(5), make_normal(9, 5), make_normal(9)])
    add_functional("unfold", [image], (3, 2), dilation=2, padding=1, stride=(2, 1))
    add_functional("fold", [make_normal(2, 18, 24)], (7, 5), (3, 2), padding=1, stride=(2, 1))


def _add_pooling():
    image, input_1d = make_normal(2, 5, 11, 14), make_normal(3, 9, 17)
    for c in CHANNELS[1::2]:
        add_functional("max_pool2d", [make_normal(2, c, 7, 9)], 2)
        add_functional("avg_pool2d", [make_normal(2, c, 7, 9)], 2)
        add_functional("adaptive_avg_pool2d", [make_normal(2, c, 7, 9)], 1)
    for name in ("max_pool2d", "avg_pool2d"):
        add_functional(name, [image], 3, 2, 1)
        add_functional(name, [image], (3, 2), (1, 3), (0, 1), ceil_mode=True)
        add_functional(name, [image], 2, 2, 1, ceil_mode=True)
        add_functional(name, [make_normal(3, 5, 7)], 3, 2, ceil_mode=True)
    add_functional("max_pool2d", [image], 3, 1, 1, 2)
    add_functional("avg_pool2d", [image], 3, 2, 1, True, False)
    for name in ("max_pool1d", "avg_pool1d"):
        add_functional(name, [input_1d], 4, 3, 1, ceil_mode=True)
    for kind in ("avg", "max"):
        for size in ((4, 5), (None, 7), (13, 3), (11, 14), 1):
            add_functional(f"adaptive_{kind}_pool2d", [image], size)
        add_functional(f"adaptive_{kind}_pool1d", [input_1d], 5)
    add_case("max_pool2d of ties", lambda L, F, x: F.max_pool2d(x.relu(), 3, 2), make_normal(2, 5, 7, 9, mean=-1))


def _add_resizing():
    for mode, padding_mode, align_corners in product(
        ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True)
    ):
        images, grid = make_normal(2, 3, 5, 7), make_uniform(-2.5, 2.5, 2, 4, 6, 2)
        add_functional("grid_sample", [images, grid], mode, padding_mode, align_corners)
    for align_corners in False, True:
        add_functional("affine_grid", [make_normal(2, 2, 3)], (2, 3, 4, 5), align_corners)
    image, input_1d = make_normal(2, 5, 7, 9), make_normal(2, 3, 11)
    for mode in ("constant", "reflect", "replicate", "circular"):
        add_functional("pad", [image], (1, 3, 2, 0), mode)
        add_functional("pad", [input_1d], (4, 2), mode)
    add_functional("pad", [image], (2, -3, -1, 1, 0, 2), value=1.5)
    for mode in ("nearest", "bilinear", "area"):
        add_functional("interpolate", [image], scale_factor=2, mode=mode)
        add_functional("interpolate", [image], scale_factor=(1.7, 0.6), mode=mode)
        add_functional("interpolate", [image], size=(4, 20), mode=mode)
    add_functional("interpolate", [image], size=(12, 5), mode="bilinear", align_corners=True)
    add_functional("interpolate", [image], scale_factor=1.7, mode="bilinear", recompute_scale_factor=True)
    add_functional("interpolate", [input_1d], scale_factor=2.5, mode="linear")
    add_functional("interpolate", [input_1d], size=7)
    add_functional("interpolate", [image], scale_factor=(1.7, 0.6), mode="bicubic")
    add_functional("interpolate", [image], size=(12, 5), mode="bicubic", align_corners=True)
    for mode in "bilinear", "bicubic":
        add_functional("interpolate", [image], size=(3, 20), mode=mode, antialias=True)
        add_functional("interpolate", [image], scale_factor=(1.7, 0.6), mode=mode, antialias=True)
    add_functional("pixel_shuffle", [make_normal(2, 12, 3, 5)], 2)
    add_functional("pixel_unshuffle", [make_normal(2, 5, 6, 9)], 3)


def _add_normalization():
    add_case(
        "batch_norm of volumes",
        lambda L, F, x, *affine: F.batch_norm(x, None, None, *affine, training=True),
        *(make_normal(2, 5, 3, 4, 6), make_normal(5), make_normal(5)),
    )

    def make_affine(*shape):
        return [make_normal(*shape, mean=-1.5), make_normal(*shape, mean=3)]

    def make_running_stats(c):
        return [make_normal(c, mean=4, requires_grad=False), make_uniform(2, 9, c, requires_grad=False)]

    for c in CHANNELS:
        for training in (True, False):
            add_functional(
                "batch_norm",
                [make_normal(3, c, 5, 7, mean=2, std=3), *make_running_stats(c), *make_affine(c)],
                training,
                0.3,
                1e-2,
            )
    add_functional("batch_norm", [make_normal(6, 17), *make_running_stats(17), *make_affine(17)], True)
    add_functional("batch_norm", [make_normal(4, 9, 11), *make_running_stats(9)], training=True)
    for x in (make_normal(3, 6, 5, 7, mean=2, std=3), make_normal(3, 6, 11), make_normal(4, 6, 19, 23, mean=300)):
        is_smooth = x.shape[0] == 3
        add_functional("batch_norm", [x, *make_running_stats(6), *make_affine(6)], True, is_smooth=is_smooth)
        add_functional("instance_norm", [x, *make_running_stats(6), *make_affine(6)], momentum=0.4, is_smooth=is_smooth)
        add_functional("instance_norm", [x, *make_running_stats(6)], use_input_stats=False, is_smooth=is_smooth)
        add_functional("group_norm", [x], 2, is_smooth=is_smooth)
        tail = x.shape[-2:]
        add_case(
            f"group_norm {x.shape}",
            lambda L, F, x, w, b: F.group_norm(x, 3, w, b),
            x,
            *make_affine(6),
            is_smooth=is_smooth,
        )
        add_case(
            f"layer_norm {tail}",
            lambda L, F, x, w, b: F.layer_norm(x, w.shape, w, b),
            x,
            *make_affine(*tail),
            is_smooth=is_smooth,
        )
        add_method("var", [x], (0, 2), is_smooth=is_smooth)
    add_functional("group_norm", [make_normal(5, 12)], 3)
    add_functional("instance_norm", [make_normal(2, 17, 3, 5)])
    add_functional("local_response_norm", [make_normal(2, 9, 3, 5, std=3)], 5, 0.3, 0.75, 2.0)
    add_functional("local_response_norm", [make_normal(2, 5, 7, std=3)], 4, 0.3)
    add_functional("normalize", [make_normal(5, 17)])
    add_functional("normalize", [make_normal(3, 5, 7)], p=1, dim=-1)
    add_functional("cosine_similarity", [make_normal(5, 17), make_normal(1, 17)])

    def run_block(L, F, x, filters, mean, variance, weight, bias, training):
        y = F.batch_norm(F.conv2d(x, filters, padding=1), mean, variance, weight, bias, training)
        return F.max_pool2d(F.relu(y), 2), F.relu(y + x)

    for training in (True, False):
        inputs = (
            make_normal(3, 17, 9, 10),
            make_normal(17, 17, 3, 3, std=0.2),
            *make_running_stats(17),
            make_positive(17),
            make_normal(17),
        )
        add_case(f"fused block {training}", lambda L, F, *x, training=training: run_block(L, F, *x, training), *inputs)


def _add_activations():
    x = make_normal(3, 5, 7, std=3)
    names = (
        "relu relu6 leaky_relu elu selu gelu silu mish softplus logsigmoid hardtanh hardsigmoid hardswish sigmoid tanh"
    )
    for name in names.split():
        add_functional(name, [x])
    for name in ("gelu", "silu", "mish", "softplus", "logsigmoid", "elu", "sigmoid", "tanh"):
        add_functional(name, [make_normal(67, std=100)])
    add_functional("leaky_relu", [x], 0.3)
    add_functional("elu", [x], 1.7)
    add_functional("gelu", [x], approximate="tanh")
    add_functional("softplus", [x], 2.5, 4.0)
    add_functional("prelu", [x, make_normal(5)])
    add_functional("prelu", [make_normal(4, 9), make_normal(1)])
    add_functional("dropout", [x], 0.4, training=False)
    for name in ("softmax", "log_softmax"):
        add_functional(name, [x], 1)
        add_functional(name, [make_normal(4, 17, mean=200, std=3)], dim=-1)


def _add_losses():
    logits, logits_2d = make_normal(9, 17, std=3), make_normal(2, 5, 3, 7, std=3)
    for reduction in ("mean", "sum", "none"):
        for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"):
            add_functional(name, [make_normal(5, 7), make_normal(5, 7)], reduction=reduction)
        add_functional(
            "binary_cross_entropy", [make_uniform(0.02, 0.98, 5, 7), make_uniform(0, 1, 5, 7)], reduction=reduction
        )
        add_functional("cross_entropy", [logits, make_integers(0, 17, 9)], reduction=reduction)
        weighted = [logits_2d, make_integers(0, 5, 2, 3, 7), make_positive(5, requires_grad=False)]
        add_functional("cross_entropy", weighted, ignore_index=2, label_smoothing=0.2, reduction=reduction)
        add_functional("nll_loss", weighted, ignore_index=1, reduction=reduction)
        soft = [logits_2d, make_uniform(0, 0.4, 2, 5, 3, 7), make_positive(5, requires_grad=False)]
        add_functional("cross_entropy", soft, label_smoothing=0.1, reduction=reduction)
    add_functional("cross_entropy", [make_normal(7), make_integers(0, 7)])
    add_functional("cross_entropy", [make_normal(6, 3), make_integers(0, 3, 6, dtype=np.uint8)])
    add_functional("cross_entropy", [make_normal(5, 3, std=300), make_integers(0, 3, 5)])
    add_functional("cross_entropy", [logits, make_integers(0, 17, 9)], label_smoothing=0.1)
    add_functional("cross_entropy", [make_normal(3, 4), make_integers(2, 3, 3)], ignore_index=2, is_smooth=False)
    add_functional("smooth_l1_loss", [make_normal(5, 7), make_normal(5, 7)], beta=0.4)
    add_functional("binary_cross_entropy_with_logits", [make_normal(5, 7, std=30), make_uniform(0, 1, 5, 7)])
    add_functional("kl_div", [logits, make_uniform(0.01, 1, 9, 17)], reduction="batchmean")
    add_functional("kl_div", [logits, make_normal(9, 17)], reduction="sum", log_target=True)
    add_functional("one_hot", [make_integers(0, 5, 3, 4)], 7)
    add_functional("one_hot", [make_integers(0, 5, 9)])
    add_functional("nll_loss", [logits, make_integers(0, 17, 9)], size_average=False)
    add_case(
        "weighted logistic loss",
        lambda L, F, x, y, w, p: F.binary_cross_entropy_with_logits(x, y, w, pos_weight=p),
        *(
            make_normal(5, 7),
            make_uniform(0, 1, 5, 7),
            make_positive(5, 1, requires_grad=False),
            make_positive(7, requires_grad=False),
        ),
    )
    add_case(
        "cross_entropy with a masked class",
        lambda L, F, x, y: F.cross_entropy(x.masked_fill(L.arange(5) == 4, -np.inf), y),
        *(make_normal(3, 5), make_integers(0, 4, 3)),
    )


def _add_arithmetic():
    add_method("erfinv", [make_uniform(-0.999, 0.999, 5, 41)])
    x, row, column = make_normal(3, 5, 7), make_normal(7), make_positive(5, 1)
    for name in "neg abs sign square exp expm1 sin cos erf floor ceil trunc round isnan isfinite".split():  # noqa: SIM905
        add_method(name, [x])
    for name in "sqrt rsqrt reciprocal log log1p log2 log10".split():  # noqa: SIM905
        add_method(name, [make_positive(5, 7)])
    for name in "add sub mul div remainder fmod maximum minimum max min eq ne lt le gt ge".split():  # noqa: SIM905
        add_method(name, [x, column])
    for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, 1.7):
        add_method("pow", [make_positive(5, 7)], exponent)
    add_method("tan", [make_uniform(-1, 1, 9)])
    add_method("pow", [x], 3)
    add_method("pow", [column, row])
    add_method("add", [x, row], alpha=0.3)
    add_method("div", [x, column], rounding_mode="trunc")
    add_method("clamp", [x], -0.5, 0.8)
    add_method("clamp", [x, row])
    add_method("clip", [x, row, column])
    add_method("lerp", [x, row, column])
    add_method("addcmul", [x, row, column], value=0.3)
    add_method("addcdiv", [x, row, column], value=-2)
    add_method("masked_fill", [x, make_booleans(5, 1)], 2.5)
    add_method("where", [x, make_booleans(5, 7), row])
    add_case("numbers on the left", lambda L, F, x: (2 - x, 3 / x, 2**x, 0.5 * x + 1), column)
    add_case("a tensor used twice", lambda L, F, x: x * x + x.sin() / (2 + x.cos()), x)
    add_case("maximum of ties", lambda L, F, x: L.maximum(x, x * 1), x)
    add_case(
        "nan_to_num",
        lambda L, F, x: (x.log() / x.floor()).nan_to_num(1, 2, 3),
        make_normal(19, std=2, requires_grad=False),
    )
    a, b = make_integers(-9, 9, 5, 7), make_integers(1, 5, 7, dtype=np.int32)
    add_case(
        "integers", lambda L, F, a, b: (a + b, a * 2, a / b, a // b, a % b, -a, a.abs(), a**2, a * 0.5, a & b, ~a), a, b
    )
    add_case("exact floor division", lambda L, F: (L.tensor([1.0, 6]) // 0.1, L.tensor([1.0, 6]) % 0.1))
    add_case("truncated division", lambda L, F, a, b: a.div(b, rounding_mode="trunc"), a, b)
    add_case(
        "bytes",
        lambda L, F, x: (x / 255, x + 1, x.sum(), x.min(), x.argmin(), -x),
        make_integers(0, 256, 19, dtype=np.uint8),
    )
    add_case(
        "booleans",
        lambda L, F, a, b: (a & b, a | b, a ^ b, ~a, a + b, a * 2, a.sum(), a.any(0)),
        make_booleans(5, 7),
        make_booleans(7),
    )
    add_case(
        "mixed types",
        lambda L, F, x, n, m: (x * n, x * m, n * x.sum(), L.where(m, x, 0), x.long()),
        x,
        a,
        make_booleans(7),
    )
    for left, right in [((5, 17), (17, 9)), ((17,), (17,)), ((5, 7), (7,)), ((7,), (2, 7, 3)), ((2, 3, 5), (5, 4))]:
        add_method("matmul", [make_normal(*left), make_normal(*right)])
    add_method("matmul", [make_normal(2, 1, 3, 5), make_normal(4, 5, 7)])
    add_method("bmm", [make_normal(3, 5, 9), make_normal(3, 9, 7)])
    add_method("outer", [row, make_normal(5)])
    add_method("addmm", [row, make_normal(5, 9), make_normal(9, 7)], beta=0.5, alpha=2)
    add_case("a number first", lambda L, F, x: (L.pow(2, x), L.div(3, x), L.sub(1, x)), column)
    for equation, *shapes in [
        ("nchw,ndhw->ncd", (2, 3, 4, 5), (2, 7, 4, 5)),
        ("ij,jk", (3, 5), (5, 7)),
        ("abc->ca", (3, 4, 5)),
        ("bi,oij,bjx->ob", (2, 3), (4, 3, 5), (2, 5, 6)),
        ("i,i", (7,), (7,)),
    ]:
        add_case(
            equation,
            lambda L, F, *x, equation=equation: L.einsum(equation, *x),
            *[make_normal(*shape) for shape in shapes],
        )


def _add_reductions():
    x = make_normal(3, 5, 7)
    for name in ("sum", "mean", "amax", "amin", "var", "std", "logsumexp"):
        add_method(name, [x], 1)
        add_method(name, [x], dim=(0, -1), keepdim=True)
    for name in ("sum", "mean", "max", "min", "std", "norm", "prod", "argmax", "argmin", "median"):
        add_method(name, [x])
    for name in ("max", "min", "argmax", "prod", "cumsum", "sort", "median"):
        add_method(name, [x], dim=1)
    for p in (1, 2, 3, np.inf):
        add_method("norm", [x], p, dim=2)
    add_method("sum", [make_normal()])
    add_method("sum", [make_normal(0, 3)], 0)
    add_method("var", [x], 2, unbiased=False)
    add_method("max", [x], axis=0, keepdims=True)
    add_method("topk", [x], 3)
    add_method("kthvalue", [x], 2, 1)
    add_method("quantile", [x], 0.3)
    add_method("diff", [x], 2, 1)
    add_case("quantiles", lambda L, F, x: x.quantile(L.tensor([0, 0.45, 1]).to(x.dtype), 1, True), x)
    add_case(
        "distances",
        lambda L, F, a, b: (L.cdist(a, b), F.pairwise_distance(a, b, 1)),
        make_normal(3, 5, 7),
        make_normal(5, 7),
    )
    add_case("isin", lambda L, F, a, b: L.isin(a, b), make_integers(0, 9, 3, 5), make_integers(0, 9, 4))
    add_method("topk", [x], 2, 1, False)
    add_method("all", [make_booleans(9, 2)], 1)
    add_method("sort", [make_integers(0, 4, 3, 17)], descending=True, stable=True)
    add_method("unique", [make_integers(0, 9, 3, 5)], return_inverse=True, return_counts=True)
    add_method("bincount", [make_integers(0, 5, 17)], minlength=7)
    add_case("linalg", lambda L, F, x: (L.linalg.norm(x), L.linalg.norm(x, 1, 2), L.linalg.vector_norm(x, 3)), x)
    add_case("std_mean", lambda L, F, x: (*L.std_mean(x, (0, 2)), *L.var_mean(x, 1, keepdim=True, correction=0)), x)
    add_case("max of ties", lambda L, F, x: (x.relu().max(1).values, x.relu().amax(2)), make_normal(3, 5, 7, mean=-1))
    add_case("product with a zero", lambda L, F, x: (x - x[0, 0, 0].detach()).prod(1), x, is_smooth=False)
    add_case("norm and std of zeros", lambda L, F, x: ((x * 0).norm(), (x * 0).std()), x)


def _add_movement():
    x = make_normal(3, 5, 7)
    for name, *arguments in [
        *[("view", -1, 21), ("reshape", (7, 15)), ("flatten", 1), ("unflatten", 0, (1, -1)), ("unsqueeze", -2)],
        *[("permute", 2, 0, 1), ("transpose", 0, -1), ("movedim", 0, 2), ("expand", 2, -1, 5, 7), ("flip", (0, 2))],
        *[("repeat", 2, 1, 3, 2), ("tile", (2,)), ("repeat_interleave", 3, 1), ("roll", (2, -9), (1, 2)), ("roll", 4)],
        *[("rot90", 1, (1, 2)), ("rot90", 3), ("narrow", 1, 1, 3), ("split", 3, 2), ("split", [1, 4], 1)],
        *[("chunk", 2, 1), ("unbind", 1), ("unfold", 1, 3, 2), ("tril",), ("fliplr",), ("flipud",), ("triu", 1)],
    ]:
        add_method(name, [x], *arguments)
    add_method("squeeze", [make_normal(1, 3, 1)])
    add_method("diag", [make_normal(5, 7)], 1)
    add_method("diag", [make_normal(5)], -2)
    add_method("trace", [make_normal(5, 7)])
    add_method("nonzero", [make_booleans(3, 5)])
    add_case("cat", lambda L, F, a, b: L.cat([a, b, a], 1), make_normal(2, 5, 3, 7), make_normal(2, 17, 3, 7))
    add_case("stack", lambda L, F, a, b: (L.stack([a, b]), L.stack([a * 2, b], 1), L.stack([a, b], -1)), x, x)
    add_case("meshgrid", lambda L, F, a, b: L.meshgrid(a, b, indexing="xy"), make_normal(3), make_normal(5))
    add_case("gather", lambda L, F, x, i: x.gather(1, i), x, make_integers(0, 5, 2, 9, 7))
    add_case("index_select", lambda L, F, x, i: x.index_select(2, i), x, make_integers(0, 7, 11))
    add_case(
        "index_add",
        lambda L, F, x, i, y: x.index_add(1, i, y, alpha=2),
        make_normal(3, 4),
        make_integers(0, 4, 9),
        make_normal(3, 9),
    )
    add_case(
        "scatter_add",
        lambda L, F, x, i, y: x.scatter_add(1, i, y),
        make_normal(3, 4),
        make_integers(0, 4, 2, 9),
        make_normal(2, 9),
    )
    add_case("scatter", lambda L, F, x, i: x.scatter(1, i, 2.0), make_normal(5, 7), make_integers(0, 7, 5, 1))
    add_case(
        "scatter a tensor",
        lambda L, F, x, y: x.scatter(1, L.tensor([[3, 0], [1, 6]]), y),
        make_normal(5, 7),
        make_normal(2, 2),
    )


def _add_indexing():
    s, x = np.s_, make_normal(3, 5, 7)

    def assign_slice(x, key, values):
        y = x * 2
        y[key] = values[key] + 1
        y[key] *= 3
        return y

    keys = [1, s[-1, 2, 3], s[:, 1:4], s[..., ::2], s[None, :, -2, None], s[1:1], s[2:99, ..., 0], [2, 0]]
    keys += [s[:, [4, -2], [0, 6]], s[[0, 2], :, [1, 5]], s[0, :, [1, 5]], s[[[0], [2]], 1:, [1, 5, 6]]]
    for key in keys:
        add_case(f"x[{key}]", lambda L, F, x, key=key: x[key], x)
        add_case(f"x[{key}] = y", lambda L, F, x, y, key=key: assign_slice(x, key, y), x, x)
        stored = make_normal(3, 5, 7, requires_grad=False)
        add_case(f"stored x[{key}] = y", lambda L, F, x, y, key=key: assign_slice(x, key, y), stored, stored)
    add_case("x[repeated positions]", lambda L, F, x, i: x[:, i], x, make_integers(-5, 5, 4, 3))
    add_case("x[mask]", lambda L, F, x, m, n: (x[m], x[:, n], x[x > 0]), x, make_booleans(3, 5), make_booleans(5))
    add_case("x[mask] = y", lambda L, F, x, y, m: assign_slice(x, m, y), x, x, make_booleans(3, 5))

    def write_through_views(L, F, x, y):
        z = x * 1
        z[z < -1] = 0
        z.permute(2, 0, 1)[1:3].mul_(3)
        z.view(15, 7)[4].add_(y)
        F.relu(z[1], inplace=True)
        return z

    add_case("overwritten entirely", lambda L, F, x: (x * 2).fill_(3), x)
    add_case("changes through views", write_through_views, x, make_normal(7))


for _add_family in (_add_convolutions, _add_pooling, _add_resizing, _add_normalization, _add_activations, _add_losses,
                    _add_arithmetic, _add_reductions, _add_movement, _add_indexing):  # fmt: skip
    _add_family()


class ErrorCase(NamedTuple):
    """A call that must raise at once. PyTorch rejects it too, unless the error is UnsupportedError."""

    error: type
    message: str
    function: Callable


def _make_ones(L, *shapes):
    return [L.ones(shape) for shape in shapes]


ERROR_CASES = [
    ErrorCase(*row)
    for row in [
        (ShapeError, "channels seem to be last", lambda L, F: F.conv2d(*_make_ones(L, (2, 8, 8, 3), (4, 3, 3, 3)))),
        (ShapeError, "expects 3 input channels", lambda L, F: F.conv1d(*_make_ones(L, (2, 8, 9), (4, 3, 3)))),
        (ShapeError, "too small for its 5x5", lambda L, F: F.conv2d(*_make_ones(L, (1, 1, 4, 9), (1, 1, 5, 5)))),
        (ShapeError, "unsqueeze", lambda L, F: F.conv2d(*_make_ones(L, (8, 8), (1, 1, 3, 3)))),
        (ShapeError, "bias of shape", lambda L, F: F.conv2d(*_make_ones(L, (1, 1, 4, 4), (2, 1, 3, 3), (3,)))),
        (
            ShapeError,
            "positive kernel, stride",
            lambda L, F: F.conv2d(*_make_ones(L, (1, 4, 4), (1, 1, 3, 3)), stride=0),
        ),
        (ShapeError, "float64 input", lambda L, F: F.conv2d(L.ones(1, 1, 4, 4).double(), L.ones(1, 1, 3, 3))),
        (SettingsError, "'same' or 'valid'", lambda L, F: F.conv1d(*_make_ones(L, (1, 4), (1, 1, 3)), padding="full")),
        (
            ShapeError,
            "output_padding",
            lambda L, F: F.conv_transpose1d(*_make_ones(L, (1, 4), (1, 1, 3)), None, 2, 0, 2),
        ),
        (ShapeError, "expects 5 input features", lambda L, F: F.linear(*_make_ones(L, (2, 4), (3, 5)))),
        (ShapeError, "half the kernel", lambda L, F: F.max_pool2d(L.ones(1, 1, 4, 4), 2, padding=2)),
        (ShapeError, "fold expects", lambda L, F: F.fold(L.ones(1, 4, 5), 4, 2)),
        (ShapeError, "reflect mode can add", lambda L, F: F.pad(L.ones(1, 1, 3, 3), (3, 0, 0, 0), "reflect")),
        (SettingsError, "size or scale_factor", lambda L, F: F.interpolate(L.ones(1, 1, 3, 3))),
        (ShapeError, "expects 4 channels", lambda L, F: F.batch_norm(*_make_ones(L, (2, 3, 5), (4,), (4,)))),
        (ShapeError, "more than one value", lambda L, F: F.batch_norm(L.ones(1, 3), None, None, training=True)),
        (ShapeError, "equal groups", lambda L, F: F.group_norm(L.ones(2, 5, 3), 2)),
        (ShapeError, "ends in", lambda L, F: F.layer_norm(L.ones(2, 5), (4,))),
        (SettingsError, "probability", lambda L, F: F.dropout(L.ones(2), 1.5)),
        (IndexError, "label 3 but has 3", lambda L, F: F.cross_entropy(L.ones(2, 3), L.tensor([0, 3]))),
        (IndexError, "label -1", lambda L, F: F.nll_loss(L.ones(2, 3), L.tensor([0, -1]))),
        (IndexError, "one_hot got the label", lambda L, F: F.one_hot(L.tensor([4]), 4)),
        (ShapeError, "integer labels", lambda L, F: F.cross_entropy(*_make_ones(L, (2, 3), (2,)))),
        (ShapeError, "labels of shape", lambda L, F: F.cross_entropy(L.ones(2, 3), L.ones(2, 1).long())),
        (ShapeError, "input's shape", lambda L, F: F.binary_cross_entropy_with_logits(*_make_ones(L, (2, 1), (2,)))),
        (SettingsError, "reduction", lambda L, F: F.mse_loss(*_make_ones(L, (2,), (2,)), reduction="average")),
        (ShapeError, "cannot broadcast", lambda L, F: L.ones(2, 3) + L.ones(2)),
        (ShapeError, "cannot multiply", lambda L, F: L.ones(2, 3) @ L.ones(2, 3)),
        (ShapeError, "6 elements", lambda L, F: L.ones(2, 3).view(4, -1)),
        (ShapeError, "cannot join", lambda L, F: L.cat(_make_ones(L, (2, 3), (2, 4)))),
        (ShapeError, "equal shapes", lambda L, F: L.stack(_make_ones(L, (2, 3), (3, 3)))),
        (ShapeError, "equal length", lambda L, F: L.tensor([[1, 2], [3]])),
        (ShapeError, "floating-point", lambda L, F: L.arange(3).mean()),
        (ShapeError, "not one value", lambda L, F: bool(L.ones(2))),
        (ShapeError, "cannot turn int64", lambda L, F: L.arange(3).div_(2)),
        (ShapeError, "do not fit a part", lambda L, F: L.ones(2, 3).__setitem__(0, L.ones(2))),
        (ShapeError, "share memory", lambda L, F: L.ones(1).expand(3).add_(1)),
        (ShapeError, "topk cannot take", lambda L, F: L.ones(2).topk(3)),
        (IndexError, "no dim 2", lambda L, F: L.ones(2, 3).sum(2)),
        (IndexError, "Index 2 is out", lambda L, F: L.ones(2, 3)[2]),
        (IndexError, "Index -4 is out", lambda L, F: L.ones(2, 3)[:, L.tensor([0, -4])]),
        (IndexError, "Index 3 is out", lambda L, F: L.ones(2, 3).gather(1, L.tensor([[3]]))),
        (IndexError, "Too many indices", lambda L, F: L.ones(2)[0, 0]),
        (IndexError, "A mask of shape", lambda L, F: L.ones(2, 3)[L.ones(3).bool()]),
        (IndexError, "must be integers", lambda L, F: L.ones(2)[L.ones(1)]),
        (ZeroDivisionError, "divided by zero", lambda L, F: L.arange(3) // 0),
        (GradientError, "needs one value", lambda L, F: (L.ones(2, requires_grad=True) * 2).backward()),
        (GradientError, "does not depend", lambda L, F: L.ones(1).backward()),
        (GradientError, "A leaf", lambda L, F: L.ones(1, requires_grad=True).add_(1)),
        (GradientError, "A leaf", lambda L, F: L.ones(2, requires_grad=True).__setitem__(0, 1)),
        (GradientError, "Only floating-point", lambda L, F: L.tensor([1], requires_grad=True)),
        (UnsupportedError, "return_indices", lambda L, F: F.adaptive_max_pool2d(L.ones(1, 4, 4), 2, True)),
        (UnsupportedError, "lanczos", lambda L, F: F.interpolate(L.ones(1, 1, 3, 3), 5, mode="lanczos")),
        (UnsupportedError, "runs on the CPU", lambda L, F: L.ones(1).to("cuda")),
    ]
]
