"""Each kernel against the reference, with sizes on both sides of every tile edge. CI tries each vector width."""

import os

import numpy as np
import pytest
from checked_backend import assert_matches_reference

import lamina
from lamina.backends.cpu.isa import LANES, TILE_COLUMNS
from lamina.backends.cpu.kernels.gemm import K_BLOCK
from lamina.backends.cpu.kernels.winograd_transforms import VARIANTS
from lamina.backends.cpu.lowering import winograd
from lamina.nn import functional as F

CHANNELS = sorted({1, 3, *[edge + step for edge in (LANES, 2 * LANES, TILE_COLUMNS) for step in (-1, 0, 1)], 72})
SEEDS = range(int(os.environ.get("LAMINA_TEST_SEEDS", 40)))


@pytest.fixture(autouse=True, params=[1, 3], ids=["1 thread", "3 threads"])
def thread_count(request):
    """One thread puts every task in the guarded scratch. Three partition the work differently."""
    previous_count = lamina.get_num_threads()
    lamina.set_num_threads(request.param)
    yield
    lamina.set_num_threads(previous_count)


def check_gradients(function, *shapes, channels_last=True):
    """Checks the result and all gradients, and returns the names of the kernels that ran."""

    def compute_gradients(dtype):
        random = np.random.default_rng(0)

        def sample_input(shape, **options):
            values = random.normal(size=shape).astype(np.float32)
            if channels_last and len(shape) == 4:
                return lamina.tensor(values.transpose(0, 2, 3, 1), dtype=dtype, **options), (0, 3, 1, 2)
            return lamina.tensor(values, dtype=dtype, **options), tuple(range(len(shape)))

        inputs = [sample_input(shape, requires_grad=True) for shape in shapes]
        result = function(*[x.permute(axes) for x, axes in inputs])
        output_grad, axes = sample_input(tuple(result.shape))
        result.backward(output_grad.permute(axes))
        return [result, *[x.grad for x, _ in inputs]]

    return assert_matches_reference(compute_gradients)


def normalize_batch(x):
    return F.batch_norm(x, None, None, training=True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: f"F({variant.tile_size},{variant.kernel_size})")
def test_winograd(variant, seed, monkeypatch):
    monkeypatch.setattr(winograd, "select_variant", lambda *_: variant)
    random = np.random.default_rng([seed, variant.tile_size, lamina.get_num_threads()])
    inputs, outputs = map(int, random.choice([*CHANNELS, 136] if seed % 4 == 0 else CHANNELS, 2))
    outputs += inputs == outputs == 1  # one channel to one is depthwise
    padding = tuple(random.integers(variant.kernel_size, size=2).tolist())
    shape = (int(random.integers(1, 6)), inputs, *random.integers(variant.kernel_size + 1, 20, 2).tolist())

    def apply_layer(x, weight):
        y = F.conv2d(F.relu(x) if seed % 2 else x, weight, padding=padding)
        return normalize_batch(y) if seed % 3 == 0 else y

    kernels = check_gradients(apply_layer, shape, (outputs, inputs, variant.kernel_size, variant.kernel_size))
    assert {"winograd_forward", "winograd_backward_weights"} <= kernels


@pytest.mark.parametrize("seed", [*SEEDS, *[len(SEEDS) + seed for seed in SEEDS]])
@pytest.mark.parametrize("kind", ["dense", "grouped", "narrow groups", "depthwise"])
def test_implicit_gemm_convolution(kind, seed, monkeypatch):
    monkeypatch.setattr(winograd, "select_variant", lambda *_: None)
    random = np.random.default_rng([seed, lamina.get_num_threads()])
    inputs, outputs = map(int, random.choice(CHANNELS, 2))
    groups, inputs, outputs = {
        "dense": (1, inputs, outputs),
        "grouped": (3, inputs, outputs),
        "narrow groups": (12, 1 + inputs % 9, 2 + outputs % 9),
        "depthwise": (inputs, 1, 1),
    }[kind]
    kernel, stride, padding, dilation = [
        tuple(random.choice(options, 2).tolist()) for options in ([1, 2, 3, 5], [1, 1, 2, 3], [0, 1, 3], [1, 1, 2])
    ]
    shape = (int(random.integers(2, 5)), groups * inputs, *random.integers(9, 26, 2).tolist())

    def apply_layer(x, weight, bias):
        x = F.relu(x) if seed % 2 else x
        if seed % 3 == 0 and weight[0].numel() > 1:  # normalization would cancel a single weight's gradient
            return normalize_batch(F.conv2d(x, weight, None, stride, padding, dilation, groups)) + bias.view(-1, 1, 1)
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)

    assert "numpy" not in check_gradients(apply_layer, shape, (groups * outputs, inputs, *kernel), (groups * outputs,))


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "stride"),
    [
        ((2, 264, 9, 7), 272, 3, 1),
        ((2, 256, 9, 7), 131, 3, 2),
        ((3, K_BLOCK + 9, 6, 5), 259, 1, 1),
        ((2, 256, 9, 8), 512, 1, 2),
        ((1, 3, 101, 67), 17, 7, 2),
        ((1, 20, 150, 31), 24, 3, 1),
        ((70, 16, 12, 12), 16, 3, 1),
        ((130, 16, 5, 5), 120, 5, 1),
        ((40, 1, 28, 28), 6, 5, 1),
    ],
)
def test_convolutions_with_channel_blocks_and_batch_partitions(shape, outputs, kernel, stride):
    def apply_layer(x, weight):
        return normalize_batch(
            F.conv2d(F.relu(normalize_batch(x)), weight, stride=stride, padding=kernel // 2 * (kernel != 5))
        )

    assert "numpy" not in check_gradients(apply_layer, shape, (outputs, shape[1], kernel, kernel))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding"), [(3, 7, 2, 3), (1, 7, 2, 1), (4, 5, 2, 2), (3, 11, 4, 3), (2, 6, 2, 0)]
)
def test_strided_stems_run_as_winograd_after_space_to_depth(channels, kernel, stride, padding, channels_last):
    def apply_layer(x, weight):
        return F.conv2d(x, weight, stride=stride, padding=padding)

    shapes = (5, channels, 42 * stride, 28 * stride), (64, channels, kernel, kernel)
    assert "winograd_forward" in check_gradients(apply_layer, *shapes, channels_last=channels_last)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d], ids=["max", "average"])
def test_pooling(pool, seed):
    random = np.random.default_rng(seed)
    kernel, stride = tuple(random.integers(2, 5, 2).tolist()), tuple(random.integers(1, 5, 2).tolist())
    shape = (int(random.integers(2, 9)), int(random.choice(CHANNELS)), *random.integers(4, 40, 2).tolist())

    def apply_layer(x):
        return pool(
            F.relu(normalize_batch(x)) if seed % 2 else x, kernel, stride, seed % 3 % 2, ceil_mode=seed % 5 == 0
        )

    assert "numpy" not in check_gradients(apply_layer, shape)


def test_col2im_with_a_single_image_tile_and_windows_entirely_in_the_padding():
    assert "conv_backward_data_col2im" in check_gradients(
        lambda x, w: F.conv2d(x, w, stride=2, padding=2), (33, 3, 8, 8), (32, 3, 2, 2)
    )


@pytest.mark.parametrize("m", [*range(1, 19), 200])
def test_matmul(m):
    random = np.random.default_rng(m)
    k, n = int(random.choice([1, 7, 130, K_BLOCK + 3])), int(random.choice([*CHANNELS, 3 * LANES, 300]))
    assert "multiply_matrices" in check_gradients(F.linear, (m, k), (n, k), (n,))
    assert "multiply_matrices" in check_gradients(lamina.matmul, (3, m, k), (3, k, n))
    assert "conv_forward" in check_gradients(
        lambda x: F.linear(x, lamina.ones(n, k, dtype=x.dtype).cumsum(0).sin()), (m, k)
    )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("axes", [(0,), (1,), (3,), (0, 1), (0, 2), (2, 3), (0, 2, 3), (1, 2, 3), (0, 1, 2, 3)])
@pytest.mark.parametrize("shape", [(3, 5, 7, 2), (2, 33, 17, 16), (5, 1030, 3, 5), (2, 1, 150, 130)])
def test_reductions(shape, axes, channels_last):
    def reduce_axes(x, y):
        return (x * y).sum(axes) + x.amax(axes) + x.var(axes)

    assert "numpy" not in check_gradients(reduce_axes, shape, (shape[1], 1, 1), channels_last=channels_last)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(37, 12, 15, 13), (200, 6, 5, 7), (1001, 4, 1, 33), (17, 40, 45, 43)])
@pytest.mark.parametrize(
    "apply_layer",
    [
        lambda x, w: F.group_norm(x, 2, w, w.exp()),
        lambda x, w: F.instance_norm(x, weight=w).relu(),
        lambda x, w: F.layer_norm(x.permute(0, 2, 3, 1), w.shape, w, w.sin()),
        lambda x, w: (x * w.view(-1, 1, 1)).softmax(1),
        lambda x, w: (x.softmax(1).flip(0) * w.sum()).softmax(1),
        lambda x, w: F.normalize(x - x.softmax(1).mean(0)) * w[0],
        lambda x, w: lamina.cat([x.softmax(1), x.log_softmax(1)[:, :2] + w[0]], 1).softmax(1),
    ],
)
def test_per_sample_passes_run_as_one_fused_loop(apply_layer, shape, channels_last):
    kernels = check_gradients(apply_layer, shape, shape[1:2], channels_last=channels_last)
    assert "run_fused_loop" in kernels or not channels_last


@pytest.mark.parametrize("seed", SEEDS)
def test_broadcasting_and_strides(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.choice([1, 2, 3, LANES - 1, 2 * LANES, 2 * LANES + 1], 4).tolist())
    broadcast_shapes = [tuple(size if random.random() < 0.5 else 1 for size in shape) for _ in range(2)]
    axes = random.permutation(4).tolist()

    def combine_operands(x, a, b):
        return (
            lamina.cat([(x * a + b).permute(axes), (x.flip(seed % 4) - b).permute(axes)[::1]], seed % 4)[..., ::2] * 3
        )

    assert check_gradients(combine_operands, shape, *broadcast_shapes, channels_last=seed % 2)


EDGE_VALUES = [0, 1e-30, 1e-6, 0.3, 0.41, 0.5, 1, 1.5, 2.5, 7, 30, 87, 88.5, 100, 1e4, np.inf]


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "sigmoid", "erf", "relu", "round"]
)
def test_scalar_functions_keep_their_relative_accuracy_and_special_values(name):
    values = np.array([*EDGE_VALUES, *np.negative(EDGE_VALUES), np.nan, *np.linspace(-12, 12, 2001)], np.float32)
    function = getattr(lamina, name)
    with np.errstate(over="ignore"):
        expected = function(lamina.tensor(values.astype(np.float64))).numpy().astype(np.float32)
    np.testing.assert_allclose(function(lamina.tensor(values)).numpy(), expected, rtol=2e-6, atol=3e-38)


def test_nan_and_infinity_propagate_through_maxima():
    x = lamina.tensor([[[[1, np.nan, 3, np.inf], [0, 2, -np.inf, 1]]]])
    np.testing.assert_array_equal(F.max_pool2d(x.relu(), 2).numpy(), [[[[np.nan, np.inf]]]])
    np.testing.assert_array_equal(x.amax(2).numpy(), [[[1, np.nan, 3, np.inf]]])
    np.testing.assert_array_equal(x.amax(3).numpy(), [[[np.nan, 2]]])


@pytest.mark.parametrize("channels_last", [False, True])
def test_dropout_samples_the_reference_mask_in_any_layout(channels_last):
    def apply_dropout(x):
        lamina.manual_seed(3)
        return F.dropout(x, 0.4)

    assert "uniform" in check_gradients(apply_dropout, (9, 5, 31, 17), channels_last=channels_last)


@pytest.mark.parametrize("seed", SEEDS)
def test_register_blocked_depthwise_convolution(seed):
    random = np.random.default_rng([seed, lamina.get_num_threads()])
    channels = int(random.choice([count for count in CHANNELS if count >= LANES]))
    kernel, stride = tuple(random.choice([3, 5, 7], 2).tolist()), tuple(random.choice([1, 2], 2).tolist())
    padding = tuple(int(random.integers(size)) for size in kernel)
    shape = (int(random.integers(2, 5)), channels, *random.integers(8, 40 if seed % 4 else 130, 2).tolist())

    def apply_layer(x, weight):
        y = F.conv2d(F.relu(x) if seed % 2 or kernel == (3, 3) else x, weight, None, stride, padding, 1, channels)
        return normalize_batch(y) if seed % 3 == 0 else y

    assert "depthwise_forward" in check_gradients(apply_layer, shape, (channels, 1, *kernel))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("keeps_expansion", [False, True])
def test_an_expansion_runs_inside_the_depthwise_kernel_unless_it_is_an_output(seed, keeps_expansion):
    random = np.random.default_rng([seed, lamina.get_num_threads()])
    channels = int(random.choice([count for count in CHANNELS if count >= LANES]))
    inputs, size, stride = int(random.integers(1, channels)), int(random.choice([3, 5, 7])), 1 + seed % 2
    shape = (int(random.integers(1, 4)), inputs, *random.integers(1, 30 if seed % 4 else 130, 2).tolist())
    shapes = shape, (channels, inputs, 1, 1), (channels,), (channels, 1, size, size)
    arrays = [random.normal(size=shape).astype(np.float32) for shape in shapes]

    def apply_block(dtype):
        x, expand_weight, bias, weight = [lamina.tensor(values, dtype=dtype) for values in arrays]
        wide = F.hardswish(F.conv2d(x, expand_weight, bias))
        y = F.conv2d(wide, weight, bias, stride, size // 2, 1, channels).relu()
        return [y, wide] if keeps_expansion else [y]

    lamina.synchronize()
    kernels = assert_matches_reference(apply_block)
    assert ("conv_forward" in kernels) == keeps_expansion


@pytest.mark.parametrize("name", ["silu", "gelu", "hardswish"])
def test_fast_activations_and_their_gradients_have_float32_accuracy(name):
    values = np.concatenate([np.linspace(-20, 20, 40_001), [-1e30, -200, -88, 88, 200, 1e15]]).astype(np.float32)
    results = []
    for dtype in lamina.float32, lamina.float64:
        x = lamina.tensor(values, dtype=dtype, requires_grad=True)
        y = getattr(F, name)(x)
        y.sum().backward()
        results.append(np.stack([y.detach().numpy(), x.grad.numpy()]))
    assert (np.abs(results[0] - results[1]) <= 4e-7 * np.maximum(np.abs(values), 1)).all()
