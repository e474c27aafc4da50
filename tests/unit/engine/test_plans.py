"""When work runs, what it keeps, and how many passes it takes. Steps are counted, never timed."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

import lamina
from lamina import models, nn, optim
from lamina.backends.cpu.compiler.elementwise_jit import compile_fused_expr
from lamina.backends.cpu.lowering import lower
from lamina.backends.cpu.plan import CpuPlan
from lamina.backends.storage import pool
from lamina.core import scheduler
from lamina.graph import context
from lamina.nn import functional as F

CONV_KERNELS = {"conv_forward", "winograd_forward", "conv_backward_data_col2im"}


@contextmanager
def record_plans():
    """Yields a list that collects the lowered form of every plan compiled inside."""
    plans = []

    def compile_program(program):
        plans.append(lower(program))
        return CpuPlan(program, plans[-1])

    with scheduler.use_backend(compile_program):
        yield plans


def count_kernels(plan, min_bytes=0):
    large = [step for step in plan.steps if any(buffer.nbytes >= min_bytes for buffer in step.iter_buffers())]
    return Counter(step.kernel.name if step.kernel else "numpy" for step in large)


def make_network(width=32):
    return nn.Sequential(
        *(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
        *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Dropout(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)),
    )


def make_batch(size=8, side=16, seed=0):
    random = np.random.default_rng(seed)
    return lamina.tensor(random.normal(size=(size, 3, side, side)), dtype=lamina.float32), lamina.arange(size) % 4


def train_step(net, optimizer, images, labels, read_first=False):
    loss = F.cross_entropy(net(images), labels)
    if read_first:
        loss.item()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def warm_up(net, **options):
    optimizer = optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    train_step(net, optimizer, *make_batch(**options))
    return net, optimizer


def test_a_training_step_is_one_plan_for_any_scalar_values():
    net, optimizer = warm_up(make_network())
    with record_plans() as plans:
        for step in range(4):
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            train_step(net, optimizer, *make_batch(seed=step))
    assert len(plans) == 1


def test_a_new_shape_costs_a_plan_but_no_machine_code():
    net, optimizer = warm_up(make_network())
    train_step(net, optimizer, *make_batch())
    before = compile_fused_expr.cache_info().misses
    with record_plans() as plans:
        for size, side in [(5, 18), (9, 23), (12, 30)]:
            train_step(net, optimizer, *make_batch(size, side))
    assert (len(plans), compile_fused_expr.cache_info().misses) == (3, before)


def test_plans_and_idle_memory_are_bounded():
    for length in range(2 * scheduler.MAX_CACHED_PLANS):
        (lamina.ones(100_000 + length) * 2).numpy()
    assert len(scheduler._plans) <= scheduler.MAX_CACHED_PLANS
    assert pool._idle_bytes <= pool._peak_bytes


def test_an_unreferenced_value_is_never_computed():
    x = lamina.tensor(np.ones((4, 4), np.float32))
    with record_plans() as plans:
        x @ x
        result = x + 1
    assert count_kernels(plans[0]) == {"elementwise": 1}
    assert result.sum().item() == 32


def test_batch_norm_and_relu_fuse_into_adjacent_kernels_in_training():
    net, optimizer = warm_up(make_network())
    with record_plans() as plans:
        train_step(net, optimizer, *make_batch())
    passes = count_kernels(plans[0], min_bytes=8 * 32 * 16 * 16 * 4)
    assert sum(passes[name] for name in CONV_KERNELS) == 3, "two forward, and no gradient for the images"
    assert not {"elementwise", "copy", "reduce_columns", "reduce_rows"} & passes.keys()


def test_reading_the_loss_first_runs_the_forward_once_and_keeps_only_the_convolutions():
    net, optimizer = warm_up(make_network())
    with record_plans() as plans:
        train_step(net, optimizer, *make_batch(), read_first=True)
    forward, backward = plans
    assert [sum(count_kernels(plan)[name] for name in CONV_KERNELS) for plan in (forward, backward)] == [2, 1]
    assert [view.shape for view in forward.outputs].count((8, 32, 16, 16)) == 2


@pytest.mark.parametrize(("name", "convolutions"), [("vgg-small", 6), ("resnet18", 20), ("resnet50", 53)])
def test_evaluation_takes_one_pass_per_convolution_and_one_change_of_layout(name, convolutions):
    net, (images, _) = models.create(name).eval(), make_batch(2, 64)
    with record_plans() as plans, lamina.no_grad():
        net(images).numpy()
    passes = count_kernels(plans[-1], min_bytes=20000)
    assert sum(count_kernels(plans[-1])[name] for name in CONV_KERNELS) == convolutions + 1, (
        "the linear layer is one too"
    )
    assert (passes["copy"], passes["elementwise"], passes["numpy"], passes["pack_panels"]) == (1, 0, 0, 0)


@pytest.mark.parametrize("name", ["lenet", "resnet20", "preact-resnet20"])
def test_no_step_of_training_falls_back_to_numpy(name):
    net, optimizer = warm_up(models.create(name, in_channels=3), side=32)
    with record_plans() as plans:
        train_step(net, optimizer, *make_batch(side=32))
    assert "numpy" not in count_kernels(plans[0])


def test_one_dimensional_layers_fuse_like_images():
    net = nn.Sequential(
        *(
            nn.Conv1d(3, 32, 5, bias=False),
            nn.BatchNorm1d(32),
            nn.ReLU(),
            nn.Conv1d(32, 32, 3),
            nn.ReLU(),
            nn.MaxPool1d(4),
        )
    )
    inputs = lamina.tensor(np.ones((4, 3, 100), np.float32))
    with record_plans() as plans:
        net(inputs).square().mean().backward()
    assert not {"elementwise", "copy", "reduce_columns"} & count_kernels(plans[0], min_bytes=4 * 32 * 90 * 4).keys()


def test_frozen_layers_get_no_gradient_steps():
    net = make_network()
    net[:5].requires_grad_(False)
    net, optimizer = warm_up(net)
    with record_plans() as plans:
        train_step(net, optimizer, *make_batch())
    assert (
        not {"conv_backward_weights", "winograd_backward_weights", "max_pool_backward"} & count_kernels(plans[0]).keys()
    )


def test_the_arena_is_reused_along_a_deep_network():
    def measure_arena(depth):
        net = nn.Sequential(*[nn.Conv2d(3, 3, 3, padding=1) for _ in range(depth)]).requires_grad_(False)
        with record_plans() as plans:
            net(make_batch()[0]).numpy()
        temporary = [x for step in plans[-1].steps for x in step.iter_buffers() if x.slot == 1]
        return max(buffer.offset + buffer.nbytes for buffer in temporary)

    assert measure_arena(30) == measure_arena(4)


def test_weights_change_in_place_unless_they_are_referenced():
    net, optimizer = warm_up(make_network())
    weight = net[3].weight
    address = weight._node.value.address
    train_step(net, optimizer, *make_batch())
    momentum = optimizer.state[weight]["momentum_buffer"]
    assert address in (weight._node.value.address, momentum._node.value.address)
    clone, array, before = weight.detach().clone(), np.array(weight), weight.tolist()
    train_step(net, optimizer, *make_batch())
    assert clone.tolist() == array.tolist() == before != weight.tolist()


@pytest.mark.parametrize("change", ["step", "data", "element", "statistics"])
def test_packed_weights_follow_every_change(change):
    (net, optimizer), (images, labels) = warm_up(make_network()), make_batch()

    def predict_logits(module):
        with lamina.no_grad():
            return module.eval()(images).numpy()

    before = predict_logits(net)
    if change == "step":
        train_step(net.train(), optimizer, images, labels)
    elif change == "data":
        net[3].weight.data.mul_(2)
    elif change == "element":
        net[3].weight.data[:, 0] = 1
    else:
        net[4].running_mean.add_(0.5)
    fresh = make_network()
    fresh.load_state_dict({name: tensor.numpy() for name, tensor in net.state_dict().items()})
    assert not np.array_equal(predict_logits(net), before)
    np.testing.assert_array_equal(predict_logits(net), predict_logits(fresh))


def test_a_loop_that_reads_nothing_is_flushed_where_its_plans_repeat():
    net, total = make_network().eval(), lamina.zeros(())
    with record_plans() as plans, lamina.no_grad():
        for step in range(30):
            total += net(make_batch(seed=step)[0]).sum()
            assert len(context.live_roots) < 100
    assert len(plans) <= 3


def test_a_long_chain_is_flushed_and_needs_no_deep_recursion(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PENDING_NODES", 2000)
    x = lamina.zeros(3)
    for _ in range(5000):
        x = x + 1
        assert len(context.live_roots) <= 2000
    assert x.tolist() == [5000] * 3


@pytest.mark.parametrize("read_first", [False, True])
def test_results_are_bitwise_equal_with_any_number_of_threads(read_first):
    def train_weights(threads):
        lamina.set_num_threads(threads)
        lamina.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(3, 160, 3, 2), nn.BatchNorm2d(160), nn.Conv2d(160, 3, 1), make_network(80))
        optimizer = optim.AdamW(net.parameters())
        for step in range(2):
            train_step(net, optimizer, *make_batch(6, 40, step), read_first)
        return {name: tensor.tolist() for name, tensor in net.state_dict().items()}

    before = lamina.get_num_threads()
    try:
        assert train_weights(1) == train_weights(2) == train_weights(7)
    finally:
        lamina.set_num_threads(before)


@pytest.mark.parametrize(("channels", "side"), [(96, 7), (160, 7), (224, 12)])
def test_statistics_are_bitwise_equal_when_threads_split_the_channels(channels, side):
    block = nn.Sequential(nn.Conv2d(512, channels, 1), nn.BatchNorm2d(channels))
    images, before, results = lamina.randn(1, 512, side, side), lamina.get_num_threads(), set()
    try:
        for threads in 1, 2, 3, 4:
            lamina.set_num_threads(threads)
            results.add(block(images).detach().numpy().tobytes())
    finally:
        lamina.set_num_threads(before)
    assert len(results) == 1


def test_a_tensor_too_large_for_memory_is_an_error_that_leaves_other_tensors_valid():
    small = lamina.ones(2) * 3
    with pytest.raises(MemoryError, match="smaller batch"):
        (lamina.ones(1 << 24, 1) + lamina.ones(1 << 24)).numpy()
    assert small.tolist() == [3, 3]


def test_running_out_of_scratch_does_not_affect_later_runs():
    doubled = lamina.tensor(np.ones(10_000, np.float32)) * 2
    with pytest.raises(MemoryError):
        F.conv2d(lamina.ones(1, 2, 1, 1), lamina.ones(2, 2, 1, 1), padding=4_000_000, stride=4_000_000).numpy()
    assert doubled.sum().item() == 20_000


def test_hooks_that_read_gradients_do_not_repeat_the_backward_pass():
    net = nn.Sequential(*[nn.Linear(4, 4) for _ in range(6)])
    for parameter in net.parameters():
        parameter.register_hook(lambda grad: grad * grad.norm().item())
    with record_plans() as plans:
        net(lamina.ones(2, 4)).sum().backward()
    assert sum(count_kernels(plan)["multiply_matrices"] for plan in plans) <= 3 * 6


def test_a_long_chain_of_views_follows_its_base():
    view = base = lamina.zeros(2, 3)
    for _ in range(1500):
        view = view.t()
    base += 1
    assert view.sum().item() == 6


def test_the_profiler_names_each_step_with_its_layer():
    net, optimizer = warm_up(make_network())
    with lamina.profile(net) as profile:
        for _ in range(2):
            train_step(net, optimizer, *make_batch())
    steps = [step for step in profile.steps if step.layer == "3" and step.macs]
    assert [(step.runs, step.macs) for step in steps] == [(2, 8 * 16 * 16 * 32 * 32 * 9)] * 3
    assert steps[0].ops == ("conv", "moments")
    assert "of peak" in str(profile)
