import copy
import pickle
import weakref

import numpy as np
import pytest

import lamina
from lamina import nn
from lamina.errors import ModelError, ShapeError, UnsupportedError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.gain = nn.Parameter(lamina.ones(1))
        self.register_buffer("offset", lamina.zeros(1))
        self.register_buffer("scratch", lamina.zeros(1), persistent=False)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3))) * self.gain + self.offset


def make_images():
    return lamina.tensor(np.random.default_rng(0).normal(size=(3, 2, 5, 6)).astype(np.float32))


def copy_state_to_numpy(module):
    return {key: value.numpy().copy() for key, value in module.state_dict().items()}


def test_state_lists_own_members_then_children_in_order():
    norm = [f"body.1.{key}" for key in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")]
    expected = ["gain", "offset", "body.0.weight", "body.0.bias", *norm, "head.weight", "head.bias"]
    assert list(Net().state_dict()) == expected
    assert [name for name, _ in Net().named_buffers(recurse=False)] == ["offset", "scratch"]
    assert [name for name, _ in Net().named_modules()] == ["", "body", "body.0", "body.1", "body.2", "head"]


def test_a_shared_layer_is_trained_once_and_saved_under_both_names():
    layer = nn.Linear(2, 2)
    net = nn.Sequential(layer, nn.Tanh(), layer)
    assert len(list(net.parameters())) == len(list(net.children())) == 2
    assert list(net.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]


def test_members_are_replaced_in_place_and_removed():
    net = Net()
    net.body = nn.Identity()
    net._modules["head"] = replacement = nn.Linear(4, 9)
    net.offset = lamina.ones(1)
    net.scratch = lamina.ones(1)
    del net.gain
    assert net.head is replacement and not hasattr(net, "gain")
    assert [name for name, _ in net.named_children()] == ["body", "head"]
    assert list(net.state_dict()) == ["offset", "head.weight", "head.bias"]
    assert net.state_dict()["offset"].item() == 1


@pytest.mark.parametrize(("name", "value"), [("gain", lamina.ones(1)), ("head", 3), ("offset", np.ones(1))])
def test_assigning_the_wrong_type_to_a_member_raises(name, value):
    with pytest.raises(TypeError, match=name):
        setattr(Net(), name, value)


@pytest.mark.parametrize("name", ["", "a.b", "forward", "head"])
def test_bad_member_names(name):
    with pytest.raises(KeyError):
        Net().register_buffer(name, lamina.ones(1))


def test_paths_find_and_replace_members():
    net = Net()
    assert net.get_submodule("body.1") is net.body[1]
    assert net.get_parameter("head.bias") is net.head.bias
    net.set_submodule("body.2", nn.Tanh())
    assert isinstance(net.body[2], nn.Tanh)
    with pytest.raises(AttributeError, match=r"body\.7"):
        net.get_submodule("body.7")


def test_state_aliases_the_parameters_and_a_deep_copy_does_not():
    net = Net()
    state, snapshot = net.state_dict(), copy.deepcopy(net.state_dict())
    net.gain.data.mul_(3)
    assert (state["gain"].item(), snapshot["gain"].item()) == (3, 1)
    assert not state["gain"].requires_grad


def test_loading_copies_arrays_of_any_type():
    source, net = Net(), Net()
    state = {key: value.astype(np.float64) for key, value in copy_state_to_numpy(source).items()}
    assert net.load_state_dict(state) == ([], [])
    state["gain"][:] = 7
    np.testing.assert_equal(copy_state_to_numpy(net), copy_state_to_numpy(source))
    assert net.gain.dtype == np.float32 and net.gain.requires_grad


def test_loading_can_swap_a_modules_own_tensors():
    norm = nn.LayerNorm(1)
    norm.load_state_dict({"weight": norm.bias, "bias": norm.weight})
    assert (norm.weight.item(), norm.bias.item()) == (0, 1)


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda state: state.pop("head.bias"), "Missing keys: head.bias"),
        (lambda state: state.update({"\x1b[2J": np.ones(1)}), r"Unexpected keys: \\x1b"),
        (lambda state: state.update({"head.bias": np.ones(4)}), r"head.bias has shape \(4,\) where .* \(3,\)"),
        (lambda state: state.update({"head.bias": "abc"}), "head.bias holds str"),
    ],
)
def test_a_failed_load_changes_nothing(corrupt_state, message):
    net, state = Net(), copy_state_to_numpy(Net())
    before = copy_state_to_numpy(net)
    corrupt_state(state)
    with pytest.raises(ModelError, match=message) as caught:
        net.load_state_dict(state)
    assert isinstance(caught.value, RuntimeError)
    np.testing.assert_equal(copy_state_to_numpy(net), before)


def test_a_non_strict_load_reports_incompatible_keys():
    net = Net()
    result = net.load_state_dict({"gain": np.array([5.0]), "other": np.ones(1)}, strict=False)
    assert "head.bias" in result.missing_keys and result.unexpected_keys == ["other"]
    assert net.gain.item() == 5


@pytest.mark.parametrize("copy_module", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copies_are_independent(copy_module):
    net = Net().eval()
    clone = copy_module(net)
    np.testing.assert_array_equal(clone(make_images()).detach().numpy(), net(make_images()).detach().numpy())
    assert isinstance(clone.gain, nn.Parameter) and clone.gain is clone.get_parameter("gain") is next(
        clone.parameters()
    )
    clone.gain.data.zero_()
    clone.head = nn.Identity()
    assert net.gain.item() == 1 and isinstance(net.head, nn.Linear) and clone.head is clone._modules["head"]


def test_a_dropped_network_is_freed_without_the_garbage_collector():
    net = Net()
    weight = weakref.ref(net.body[0].weight)
    del net
    assert weight() is None


def test_modes_freezing_and_apply():
    net = Net().eval()
    assert not any(module.training for module in net.modules())
    net.body.requires_grad_(False)
    net(make_images()).sum().backward()
    assert [name for name, p in net.named_parameters() if p.grad is not None] == ["gain", "head.weight", "head.bias"]
    net.zero_grad(set_to_none=False)
    assert not net.head.weight.grad.numpy().any()
    net.zero_grad()
    assert net.head.weight.grad is None
    visited = []
    net.apply(lambda module: visited.append(type(module).__name__))
    assert visited == ["Conv2d", "BatchNorm2d", "ReLU", "Sequential", "Linear", "Net"]


def test_conversion_keeps_parameter_identity_and_integer_buffers():
    net = Net()
    gain = net.gain
    net(make_images()).sum().backward()
    assert net.double().to("cpu").cpu() is net and net.gain is gain
    assert gain.dtype == gain.grad.dtype == net.body[1].running_var.dtype == np.float64
    assert net.body[1].num_batches_tracked.dtype == np.int64
    assert net(make_images().double()).dtype == np.float64 and net.float().gain.dtype == np.float32
    with pytest.raises(UnsupportedError):
        net.cuda()


def test_forward_hooks_replace_values_until_removed():
    layer, x = nn.ReLU(), lamina.tensor([-1.0, 2.0])
    records = []
    with (
        layer.register_forward_pre_hook(lambda module, args: -args[0]),
        layer.register_forward_hook(lambda module, args, output: output * 10),
        layer.register_forward_hook(lambda module, args, output: records.append(output.tolist()), prepend=True),
    ):
        assert layer(x).tolist() == [10, 0]
    assert layer(x).tolist() == [0, 2] and records == [[1, 0]]


def test_a_backward_hook_receives_and_replaces_its_modules_gradient():
    layer, x = nn.ReLU(), lamina.tensor([-1.0, 2.0], requires_grad=True)
    records = []

    def scale_gradient(module, grad_input, grad_output):
        records.append((grad_input[0].tolist(), grad_output[0].tolist()))
        return (grad_input[0] * 10,)

    layer.register_full_backward_hook(scale_gradient)
    (3 * layer(x) + x).sum().backward()
    assert records == [([0, 3], [3, 3])] and x.grad.tolist() == [1, 31]


def test_a_backward_hook_runs_when_the_input_needs_no_gradient():
    layer, records = nn.Linear(2, 1), []
    layer.register_full_backward_hook(lambda module, inputs, outputs: records.append((inputs, outputs[0].tolist())))
    layer(lamina.ones(1, 2)).sum().backward()
    assert records == [((None,), [[1]])]


def test_a_legacy_backward_hook_raises_only_if_it_reads_an_unavailable_grad_input():
    layer, x, outputs = nn.Linear(2, 1), lamina.ones(1, 2, requires_grad=True), []
    with layer.register_backward_hook(lambda module, grad_input, grad_output: outputs.append(grad_output[0].tolist())):
        (3 * layer(x)).sum().backward()
    assert outputs == [[[3]]] and x.grad.tolist() == (3 * layer.weight).tolist()
    layer.register_backward_hook(lambda module, grad_input, grad_output: grad_input[0])
    with pytest.raises(UnsupportedError, match="register_full_backward_hook"):
        layer(x).sum().backward()


def test_hooks_can_be_removed_through_pytorchs_dictionaries():
    layer, x = nn.Identity(), lamina.tensor(1.0)
    layer.register_forward_hook(lambda module, args, output: output * 2)
    layer.register_forward_pre_hook(lambda module, args, kwargs: ((args[0] * 3,), kwargs), with_kwargs=True)
    assert layer(x).item() == 6
    layer._forward_hooks = {}
    assert layer(x).item() == 3
    layer._forward_pre_hooks.clear()
    assert layer(x).item() == 1


def test_a_shape_error_names_the_layer():
    with pytest.raises(
        ShapeError, match=r"^0\.body\.0 \(Conv2d\) expects 2 input channels but got shape \(3, 5, 6, 2\)"
    ):
        nn.Sequential(Net())(make_images().permute(0, 2, 3, 1))


def test_a_shape_error_outside_any_layer_names_the_module_and_the_op():
    net = Net()
    net.offset = lamina.zeros(7)
    with pytest.raises(ShapeError, match=r"^0 \(Net\): add "):
        nn.Sequential(net)(make_images())


def test_repr():
    assert repr(Net()).splitlines() == [
        "Net(",
        "  (body): Sequential(",
        "    (0): Conv2d(2, 4, kernel_size=(3, 3), stride=(1, 1))",
        "    (1): BatchNorm2d(4, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True)",
        "    (2): ReLU()",
        "  )",
        "  (head): Linear(in_features=4, out_features=3, bias=True)",
        ")",
    ]
    assert repr(nn.Dropout(0.2)) == "Dropout(p=0.2, inplace=False)"
    assert repr(Net().gain).startswith("Parameter containing:\n")
