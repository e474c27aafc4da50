"""The features that lamina's layers add to PyTorch's, and their argument validation."""

import numpy as np
import pytest

import lamina
from lamina import nn
from lamina.errors import GradientError, SettingsError, ShapeError, UnsupportedError


def make_random_tensor(*shape):
    return lamina.tensor(np.random.default_rng(0).normal(1, 2, shape).astype(np.float32))


def to_numpy(tensor):
    return tensor.detach().numpy()


@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("zeros", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_same_padding_with_a_stride_puts_the_odd_pixel_last(mode, numpy_mode):
    x, layer = make_random_tensor(1, 2, 8, 7), nn.Conv2d(2, 3, (3, 4), stride=2, padding="same", padding_mode=mode)
    padded = np.pad(x.numpy(), ((0, 0), (0, 0), (0, 1), (1, 2)), numpy_mode)
    expected = nn.functional.conv2d(lamina.tensor(padded), layer.weight, layer.bias, stride=2)
    assert expected.shape == (1, 3, 4, 4)
    np.testing.assert_allclose(to_numpy(layer(x)), to_numpy(expected), atol=1e-5)


def test_coord_conv_appends_row_and_column_channels():
    layer = nn.CoordConv2d(1, 3, 1, bias=False)
    nn.init.dirac_(layer.weight)
    x = make_random_tensor(2, 1, 3, 5)
    output = to_numpy(layer(x))
    np.testing.assert_allclose(output[:, :1], x.numpy(), atol=1e-6)
    np.testing.assert_allclose(output[1, 1, :, 0], [-1, 0, 1], atol=1e-6)
    np.testing.assert_allclose(output[1, 2, 0], [-1, -0.5, 0, 0.5, 1], atol=1e-6)
    with pytest.raises(ShapeError, match="CoordConv2d expects 1 input channels"):
        layer(make_random_tensor(2, 3, 3, 5))
    with pytest.raises(UnsupportedError, match="groups"):
        nn.CoordConv2d(2, 2, 1, groups=2)


def test_weight_counts_of_convolution_and_linear_layers():
    layer = nn.Conv2d(1, 3, 3, bias=False)
    assert layer(make_random_tensor(1, 8, 8)).shape == (3, 6, 6) and layer.weight.numel() == 27
    assert (nn.Linear(81, 81).weight.numel(), nn.Conv2d(1, 1, 3, padding="same").weight.numel()) == (6561, 9)


def test_global_pools():
    x = make_random_tensor(2, 3, 4, 5)
    np.testing.assert_allclose(nn.GlobalAvgPool2d()(x).numpy(), x.numpy().mean((2, 3)), rtol=1e-5)
    np.testing.assert_array_equal(nn.GlobalMaxPool2d()(x).numpy(), x.numpy().max((2, 3)))


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.Dropout2d(0.5)])
def test_dropout_acts_only_in_training(layer):
    x = lamina.ones(8, 16, 2, 2)
    assert set(layer.train()(x).numpy().flat) == {0, 2}
    assert set(layer.eval()(x).numpy().flat) == {1}


def test_a_rejected_batch_leaves_batch_norm_unchanged():
    norm = nn.BatchNorm2d(3)
    for shape in (2, 4, 5, 5), (2, 3, 5):
        with pytest.raises(ShapeError, match=r"^BatchNorm2d "):
            norm(make_random_tensor(*shape))
    assert norm.num_batches_tracked.item() == 0 and not norm.running_mean.numpy().any()


def test_an_unreachable_output_size_names_the_range():
    with pytest.raises(ShapeError, match=r"from \[9, 9\] to \[10, 10\], not \[11, 10\]"):
        nn.ConvTranspose2d(1, 1, 3, stride=2)(make_random_tensor(1, 1, 4, 4), output_size=(11, 10))


@pytest.mark.parametrize(
    ("make_layer", "message"),
    [
        (lambda: nn.Conv2d(3, 8, 3, groups=2), "2 groups"),
        (lambda: nn.Conv2d(3, 8.0, 3), "out_channels"),
        (lambda: nn.Conv2d(3, 8, (3, 3, 3)), "kernel_size"),
        (lambda: nn.Conv2d(3, 8, 3, stride=0), "stride"),
        (lambda: nn.Conv2d(3, 8, 3, padding="full"), '"same" or "valid"'),
        (lambda: nn.Conv1d(3, 8, 3, padding_mode="mirror"), "reflect"),
        (lambda: nn.ConvTranspose2d(3, 8, 3, padding="same"), "padding"),
        (lambda: nn.ConvTranspose2d(3, 8, 3, padding_mode="reflect"), "zeros only"),
        (lambda: nn.Linear(-1, 3), "in_features"),
        (lambda: nn.GroupNorm(4, 6), "equal groups"),
        (lambda: nn.Dropout(1.5), "between 0 and 1"),
        (lambda: nn.ZeroPad2d((1, 2)), "one number or 4"),
        (lambda: nn.MSELoss(reduction="average"), "'mean'"),
        (lambda: nn.BasicBlock(8, 4, shortcut="pad"), "projection"),
        (lambda: nn.init.calculate_gain("swish"), "leaky_relu"),
    ],
)
def test_invalid_arguments_raise(make_layer, message):
    with pytest.raises(SettingsError, match=message):
        make_layer()


def test_residual_adds_its_input_times_a_learned_scale():
    block, x = nn.Residual(nn.Tanh(), learn_scale=True), make_random_tensor(2, 3)
    block.scale.data.fill_(0.5)
    output = block(x)
    output.sum().backward()
    np.testing.assert_allclose(to_numpy(output), np.tanh(x.numpy()) + 0.5 * x.numpy(), atol=1e-6)
    assert block.scale.grad.item() == pytest.approx(x.numpy().sum(), rel=1e-5)
    with pytest.raises(ShapeError, match=r"\(2, 3\) became \(2, 1\)"):
        nn.Residual(nn.Linear(3, 1))(x)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (nn.PreActBlock(4, 4), lambda x: x),
        (nn.PreActBottleneck(4, 1), lambda x: x),
        (nn.BasicBlock(4, 4), lambda x: x.clip(0)),
        (nn.Bottleneck(4, 1), lambda x: x.clip(0)),
        (nn.BasicBlock(4, 4, shortcut="none"), np.zeros_like),
        (nn.BasicBlock(4, 8, 2, "pad"), lambda x: np.pad(x[..., ::2, ::2], ((0, 0), (2, 2), (0, 0), (0, 0))).clip(0)),
    ],
)
def test_with_zero_weights_only_the_shortcut_is_left(block, expected):
    for parameter in block.parameters():
        nn.init.zeros_(parameter)
    x = make_random_tensor(2, 4, 5, 6)
    np.testing.assert_allclose(to_numpy(block(x)), expected(x.numpy()), atol=1e-6)


def test_inception_concatenates_four_branches():
    block = nn.Inception(3, 2, 4, 5, 1, 6, 7)
    assert block(make_random_tensor(2, 3, 5, 6)).shape == (2, 2 + 5 + 6 + 7, 5, 6)
    assert block.state_dict()["branch3.1.conv.weight"].shape == (6, 1, 5, 5)


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6), (2, 4, 5, 6)),
        (nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6, eps=0.1, affine=False), (2, 4, 5, 6)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), nn.BatchNorm2d(6), (2, 4, 5, 6)),
        (nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), (2, 4, 9)),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 4)),
    ],
)
def test_folding_batch_norm_changes_no_output(layer, norm, shape):
    rng = np.random.default_rng(0)
    norm.load_state_dict({key: rng.uniform(0.2, 3, value.shape) for key, value in norm.state_dict().items()})
    folded, x = nn.utils.fold_batch_norm(layer, norm.eval()), make_random_tensor(*shape)
    np.testing.assert_allclose(to_numpy(folded(x)), to_numpy(norm(layer(x))), atol=1e-4)


def test_folding_rejects_an_incompatible_batch_norm():
    with pytest.raises(SettingsError, match="running statistics"):
        nn.utils.fold_batch_norm(nn.Linear(2, 2), nn.BatchNorm1d(2, track_running_stats=False))
    with pytest.raises(ShapeError, match="3 channels"):
        nn.utils.fold_batch_norm(nn.Linear(2, 3), nn.BatchNorm1d(2))


def test_clipping_scales_the_gradients_together():
    parameters = [nn.Parameter(lamina.zeros(1)) for _ in range(3)]
    parameters[0].grad, parameters[1].grad = lamina.tensor([3.0]), lamina.tensor([-4.0])
    assert nn.utils.clip_grad_norm_(parameters, 1).item() == pytest.approx(5)
    assert [p.grad.item() for p in parameters[:2]] == pytest.approx([0.6, -0.8])
    parameters[2].grad = lamina.tensor([np.inf])
    with pytest.raises(GradientError, match="inf"):
        nn.utils.clip_grad_norm_(parameters, 1, error_if_nonfinite=True)


def test_parameter_vector_round_trip():
    source, target = nn.Linear(3, 2), nn.Linear(3, 2)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(source.parameters()), target.parameters())
    np.testing.assert_array_equal(
        to_numpy(target(make_random_tensor(2, 3))), to_numpy(source(make_random_tensor(2, 3)))
    )


@pytest.mark.parametrize("shape", [(3, 2, 2, 2), (9, 4)])
def test_orthogonal_initialization(shape):
    matrix = nn.init.orthogonal_(lamina.empty(shape), gain=2).numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)
