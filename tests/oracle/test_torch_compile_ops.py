"""Each rule of the `torch.compile` back end against eager PyTorch, and the calls that must stay in PyTorch."""

import operator

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_compile_checks import assert_matches_eager, assert_tensors_match, compile_model, run_step

from lamina.dynamo import op_table

F = nn.functional


@pytest.fixture(autouse=True)
def reset_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


def make_inputs():
    return torch.randn(2, 4, 6, 6, requires_grad=True), (torch.randn(4, 4, 3, 3) / 3).requires_grad_()


def convolve(x, weight):
    return F.conv2d(x, weight, padding=1)


def apply_layers(x, weight):
    signal, taps, vector = x[:, :, 0], weight[:, :, 0], weight[:, 0, 0, 0]
    return [
        F.conv1d(signal, taps, vector, 2), F.conv2d(x, weight[:, :2], None, 1, "same", 2, 2), F.linear(x, x[0, 0]),
        F.conv_transpose1d(signal, taps), F.conv_transpose2d(x, weight, vector, 2, 1, 1), x @ x.transpose(2, 3),
        torch.matmul(x, x[0, 0, 0]), torch.mm(x[0, 0], x[1, 1]), x[0].bmm(x[1]), F.group_norm(x, 2, vector, vector),
        F.batch_norm(x, None, None, vector, None, True), F.instance_norm(x), F.layer_norm(x, (6,), x[0, 0, 0]),
        F.local_response_norm(x, 2), F.normalize(x), F.avg_pool1d(signal, 2), F.avg_pool2d(x, 3, 2, 1, True, False),
        F.max_pool1d(signal, 2), F.max_pool2d(x, 3, 2, ceil_mode=True), F.adaptive_avg_pool1d(signal, 4),
        F.adaptive_avg_pool2d(x, (4, None)), F.adaptive_max_pool1d(signal, 2), F.adaptive_max_pool2d(x, 4),
        F.interpolate(x, scale_factor=1.7), F.interpolate(x, (9, 4), mode="bilinear", align_corners=True),
        F.pad(x, (1, 2, 0, -1), value=0.5), F.pad(x, (1, 1, 2, 2), mode="reflect"), F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 2), F.prelu(x, vector),
    ]  # fmt: skip


def apply_elementwise_ops(x, weight):
    y, positive = convolve(x, weight), x.abs() + 0.5
    return [
        F.elu(y, 0.5), F.gelu(y), F.gelu(y, approximate="tanh"), F.hardsigmoid(y), F.hardswish(y), F.logsigmoid(y),
        F.hardtanh(y + 1, -0.5, 2.0, True), F.leaky_relu(y + 1, 0.2, True), F.mish(y), F.relu(y), F.relu6(y), F.selu(y),
        F.silu(y + 1, inplace=True), F.softplus(y, 2), F.sigmoid(y), F.tanh(y), F.softmax(y, 1), F.log_softmax(y, -1),
        torch.add(x, y, alpha=2), y.sub(x, alpha=3), y.mul(2), y.div(positive), 1 - y, 2 / positive, -y, y**3, y.neg(),
        positive.pow(x), torch.addcmul(x, y, y, value=2), y.clamp(-1, 1), y.clip(max=0.5), y.clamp_min(0), y.cos(),
        y.clamp_max(0), y.sin(), y.erf(), x.exp(), x.floor(), positive.log(), positive.sqrt(), torch.rsqrt(positive),
        positive.reciprocal(), y.square(), torch.maximum(x, y), x.minimum(y), y.softmax(2), y.log_softmax(1),
        y.clone().add_(x).mul_(2).relu_(), torch.relu_(y + 1), operator.itruediv(y + 1, positive), y.detach() * y,
    ]  # fmt: skip


def apply_shape_ops(x, weight):
    y = convolve(x, weight)
    results = [
        y.sum((0, 2)), y.mean(dim=1, keepdim=True), y.mean(), y.amax(1), y.var(1, False), torch.std(y, (2, 3)),
        y.norm(2, (1, 2)), *y.chunk(3, 2), *torch.split(y, [1, 3], 1), *y.unbind(), y[:1].expand(3, -1, -1, -1),
        y[:1].expand_as(x), torch.flatten(y, 1), y.flip(1, 3), y.float(), y.to(torch.float32), y.type_as(x),
        y.movedim(1, 3).contiguous(), y.narrow(2, 1, 3), y.permute(3, 0, 2, 1).reshape(-1, 4), y.repeat(1, 2, 1, 1),
        y.reshape_as(x), torch.roll(y, (1, -2), (2, 3)), y.select(1, 2), y[:1].squeeze(0), y.unflatten(1, (2, 2)),
        y.unsqueeze(2), y.view(8, -1), y.view_as(x), y[..., None, 1::2], torch.cat([x, y], 1), torch.concat((x, y)),
        torch.stack([x, y], dim=2), y[0, 0].t(),
    ]  # fmt: skip
    return [result * 2 for result in results]


def mutate_views_of_unused_bases(x, weight):
    y = F.silu(convolve(x, weight).permute(0, 2, 3, 1), inplace=True)
    return y, y[:, 1], convolve(x, weight).flatten(1)[1].relu_()


SUPPORTED_CASES = [apply_layers, apply_elementwise_ops, apply_shape_ops, mutate_views_of_unused_bases]


@pytest.mark.parametrize("function", SUPPORTED_CASES)
def test_supported_ops_match_and_form_one_partition(function):
    explanation = assert_matches_eager(function, *make_inputs())
    assert (explanation.partition_count, explanation.fallbacks) == (1, [])


def test_the_cases_cover_the_op_table():
    names = {name for function in SUPPORTED_CASES for name in function.__code__.co_names}
    assert names >= (op_table._METHODS | op_table._FUNCTIONALS)


def call_unknown_op(x, weight):
    return convolve(torch.special.i0e(convolve(x, weight)), weight)


def pass_unsupported_argument(x, weight):
    return F.avg_pool2d(convolve(x, weight), 2, divisor_override=3)


def pass_unsupported_mode(x, weight):
    return F.interpolate(convolve(x, weight), scale_factor=1.5, mode="nearest-exact")


def compute_in_float64(x, weight):
    return convolve(convolve(x, weight).double(), weight.double())


def compute_under_autocast(x, weight):
    with torch.autocast("cpu"):
        y = convolve(x, weight)
    return y, convolve(x, weight)


def index_with_list(x, weight):
    return convolve(x, weight)[:, [2, 0]]


def unpack_tuple(x, weight):
    values, indices = convolve(x, weight).max(1, keepdim=True)
    return convolve(values + x, weight), indices


def mutate_input(x, weight):
    y = convolve(x.detach(), weight.detach())
    x.detach().mul_(2)
    return y + convolve(x, weight)


def mutate_view(x, weight):
    y = convolve(x, weight)
    y[:, 1].mul_(2)
    return convolve(y, weight)


def mutate_base_of_live_view(x, weight):
    y = convolve(x, weight)
    view = y[:, :2]
    y.relu_()
    return view * 2


def assign_slice(x, weight):
    y = convolve(x, weight)
    view = y.transpose(2, 3)
    y[:, 0] = 1
    return convolve(view, weight)


def mutate_metadata(x, weight):
    y = convolve(x, weight)
    z = convolve(y.detach(), weight.detach())
    y.transpose_(2, 3)
    return convolve(y + z, weight)


def read_updated_statistics(x, weight):
    mean, variance = torch.zeros(4), torch.ones(4)
    return F.batch_norm(convolve(x, weight), mean, variance, training=True), mean + variance


def disable_gradients(x, weight):
    y = convolve(x, weight)
    with torch.no_grad():
        z = convolve(y, weight)
    return y * z, z


def checkpoint_block(x, weight):
    return checkpoint(convolve, convolve(x, weight), weight, use_reentrant=False)


FALLBACK_CASES = {
    call_unknown_op: ("special_i0e", "no rule"),
    pass_unsupported_argument: ("avg_pool2d", "divisor_override"),
    pass_unsupported_mode: ("interpolate", "nearest-exact"),
    compute_in_float64: ("conv2d", "torch.float64"),
    compute_under_autocast: ("conv2d", "torch.bfloat16"),
    index_with_list: ("getitem", "index"),
    unpack_tuple: ("max", "no rule"),
    mutate_input: ("mul_", "mutates"),
    mutate_view: ("mul_", "shares memory"),
    mutate_base_of_live_view: ("relu_", "shares memory"),
    assign_slice: ("setitem", "no rule"),
    mutate_metadata: ("transpose_", "no rule"),
    read_updated_statistics: ("batch_norm", "running statistics"),
    disable_gradients: ("_set_grad_enabled", "no rule"),
    checkpoint_block: ("tag_activation_checkpoint", "no rule"),
}


@pytest.mark.parametrize("function", FALLBACK_CASES)
def test_fallbacks_match_and_are_explained(function):
    explanation, (op, reason) = assert_matches_eager(function, *make_inputs()), FALLBACK_CASES[function]
    assert any(fallback.op == op and reason in fallback.reason for fallback in explanation.fallbacks), explanation
    assert explanation.partition_count or function is mutate_metadata


def test_the_summary_gives_counts_and_source_lines():
    line_number = call_unknown_op.__code__.co_firstlineno + 1
    assert str(assert_matches_eager(call_unknown_op, *make_inputs())).splitlines() == [
        "Graphs: 1. Partitions: 2. Ops in lamina: 2. Ops in PyTorch: 1.",
        f"   1 x special_i0e: The back end has no rule for this op. ({__file__}:{line_number})",
    ]


def test_a_hook_sees_the_gradient_of_earlier_uses():
    def forward(x, weight):
        hidden = convolve(x, weight)
        y = convolve(hidden, weight)
        hidden.register_hook(lambda grad: grad * 2)
        return y + convolve(hidden, weight)

    assert assert_matches_eager(forward, *make_inputs()).partition_count


def test_returned_views_alias_their_bases():
    def forward(x, weight):
        y = convolve(x, weight)
        return y, y.chunk(2, 1)[1], x.flatten(1), y.relu_()

    x, weight = (tensor.detach() for tensor in make_inputs())
    y, half, flat, same = compile_model(forward)(x, weight)
    assert same is y and half.data_ptr() == y[:, 2:].data_ptr() and flat.data_ptr() == x.data_ptr()
    assert_tensors_match([half], [convolve(x, weight).relu()[:, 2:]])


def test_a_shared_batch_norm_updates_its_statistics_at_each_call():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.instance_norm = nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True)

        def forward(self, x):
            return self.instance_norm(self.norm(self.norm(x).exp()) + x)

    assert assert_matches_eager(Network(), make_inputs()[0]).partition_count


def test_transforms_and_tensor_subclasses_keep_their_semantics():
    class Subclass(torch.Tensor):
        pass

    def compute_sample_gradients(x, weight):
        return torch.vmap(torch.func.grad(lambda weight, x: convolve(x, weight).square().sum()), (None, 0))(weight, x)

    x, weight = (tensor.detach() for tensor in make_inputs())
    for function, inputs in (compute_sample_gradients, (x, weight)), (convolve, (x.as_subclass(Subclass), weight)):
        actual, expected = (run_step(forward, inputs)["outputs"] for forward in (compile_model(function), function))
        assert type(actual[0]) is type(expected[0])
        assert_tensors_match(actual, expected)
