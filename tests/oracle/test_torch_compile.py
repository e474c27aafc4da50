"""The `torch.compile` back end where PyTorch and lamina meet: memory, autograd, random state and shapes."""

import copy
import ctypes
import gc
import math
import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_compile_checks import assert_matches_eager, assert_tensors_match, compile_model

import lamina
from lamina import cpu_count
from lamina.dynamo import explain, memory, plans, threads
from lamina.errors import GradientError

F = nn.functional


@pytest.fixture(autouse=True)
def reset_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


class Network(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), *layers)

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def make_images(batch_size=2, size=8):
    return torch.randn(batch_size, 3, size, size)


def make_model_pair(*layers):
    """Returns a compiled model, and an eager copy of it."""
    model = Network(*layers)
    return compile_model(model), copy.deepcopy(model)


def assert_gradients_match(compiled, reference):
    assert_tensors_match([x.grad for x in compiled.parameters()], [x.grad for x in reference.parameters()])


def test_a_partition_is_recorded_once_per_shape_and_mode(monkeypatch):
    recorded, record_partition = [], plans._record_partition
    monkeypatch.setattr(plans, "_record_partition", lambda *args: recorded.append(1) or record_partition(*args))
    compiled, _ = make_model_pair()
    for _ in range(3):
        compiled.train()(make_images()).sum().backward()
        with torch.no_grad():
            compiled.eval()(make_images())
    assert len(recorded) == 2


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_writes_that_bypass_the_version_counter_take_effect(grad_mode):
    compiled, reference = make_model_pair(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8 * 6 * 6, 4))
    images = make_images()
    for _ in range(3):
        with grad_mode():
            assert_tensors_match([compiled.eval()(images)], [reference.eval()(images)])
        for model in compiled, reference:
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data.mul_(2)
                tensor.detach().numpy().flat[0] += 1


def test_mutating_a_saved_input_raises_as_in_eager_mode():
    for model in make_model_pair():
        images = make_images()
        loss = model(images).sum()
        images.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_an_input_may_be_mutated_after_its_clone_is_used():
    def forward(x, weight):
        x += F.conv2d(x.clone(), weight)
        return x

    images, weight = make_images(), torch.randn(3, 3, 1, 1, requires_grad=True)
    assert assert_matches_eager(forward, images, weight).partition_count == 1


def test_mutating_an_output_does_not_corrupt_gradients():
    compiled, reference = make_model_pair(nn.Conv2d(8, 4, 1), nn.Sigmoid())
    images = make_images()
    reference(images).sum().backward()
    output = compiled(images)
    loss = output.sum()
    output.detach().zero_()  # the gradient of the sigmoid reads its result
    loss.backward()
    assert_gradients_match(compiled, reference)


def test_results_share_no_memory_with_each_other_or_with_later_calls():
    def forward(x, y, weight):
        product = F.linear(x + y, weight).detach()
        return product.to(x, copy=True), product.to(x, copy=True), x.to(x, copy=True), F.linear(x + y, weight)

    inputs = [torch.randn(4, 4, requires_grad=True) for _ in range(3)]
    outputs = compile_model(forward)(*inputs)
    outputs[3].sum().backward()
    tensors = [*inputs, *outputs, *[x.grad for x in inputs]]
    assert len({x.data_ptr() for x in tensors}) == len(tensors)
    snapshots = [x.detach().clone() for x in tensors]
    compile_model(forward)(*[torch.randn(4, 4, requires_grad=True) for _ in range(3)])[3].sum().backward()
    assert all(map(torch.equal, tensors, snapshots, strict=True))


def test_dropout_and_stochastic_depth_draw_eager_pytorchs_samples_in_one_partition():
    def forward(x, weight):
        x = F.dropout(F.conv2d(x, weight), 0.3)
        x = x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.8).div_(0.8)
        x = F.dropout2d(F.conv2d(x + torch.randn_like(x), weight), 0.4, inplace=True)
        return F.dropout(x.permute(0, 2, 1, 3), 0.2) + F.dropout(x, 0.5, training=False).transpose(1, 2)

    explanation = assert_matches_eager(forward, make_images(4), torch.randn(3, 3, 1, 1, requires_grad=True))
    assert explanation.partition_count == 1


def test_a_gradient_penalty_matches_and_updates_statistics_once():
    models, images = make_model_pair(nn.Conv2d(8, 1, 3), nn.Tanh()), make_images().requires_grad_()
    for model in models:
        (grad,) = torch.autograd.grad(model(images).sum(), images, create_graph=True)
        grad.square().sum().backward()
    assert_gradients_match(*models)
    assert_tensors_match(*[list(model.buffers()) for model in models])


def test_create_graph_raises_if_an_input_has_changed():
    x, weight, offset = torch.randn(2, 4), torch.randn(4, 4, requires_grad=True), torch.randn(4)
    output = compile_model(lambda x, weight, offset: (F.linear(x, weight) + offset).tanh())(x, weight, offset)
    offset.zero_()
    with pytest.raises(GradientError, match="create_graph=True"):
        torch.autograd.grad(output.sum(), weight, create_graph=True)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_outputs_and_gradients_have_eager_strides(memory_format):
    models = [model.to(memory_format=memory_format) for model in make_model_pair(nn.Conv2d(8, 5, 1))]
    images = make_images().contiguous(memory_format=memory_format)
    outputs = [model(images) for model in models]
    assert outputs[0].stride() == outputs[1].stride()
    for output in outputs:
        output.square().sum().backward()
    assert_gradients_match(*models)
    assert all(x.grad.stride() == x.stride() for x in models[0].parameters())


def test_inputs_with_gaps_overlap_or_a_lazy_sign_are_read_correctly():
    compiled, weight = compile_model(lambda x, weight: F.linear(x, weight), dynamic=False), torch.randn(3, 4)
    for x in (
        torch.randn(5, 8)[:, 1::2],
        torch.randn(4).expand(5, 4),
        torch.randn(4, 5).T,
        torch.randn(5, 4)._neg_view(),
    ):
        assert_tensors_match([compiled(x, weight)], [F.linear(x, weight)])


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_only_a_tensor_that_ends_near_an_unknown_page_is_copied():
    region = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    floats = torch.frombuffer(region, dtype=torch.float32, count=mmap.PAGESIZE // 4).normal_()
    guard_page = ctypes.c_void_p(floats.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard_page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    first, last = floats[:75].view(1, 3, 5, 5), floats[-75:].view(1, 3, 5, 5)
    storages = memory.import_tensors([first, last], [memory.select_layout(tuple(first.shape), first.stride())] * 2)
    assert storages[0].address == first.data_ptr() and storages[1].address != last.data_ptr()
    compiled, reference = make_model_pair()
    assert_tensors_match([compiled(last)], [reference(last)])


@pytest.mark.parametrize("dynamic", [None, True])
def test_symbolic_sizes_run_in_lamina(dynamic):
    def forward(x, weight):
        y = F.batch_norm(F.conv2d(x, weight), None, None, training=True, eps=1e-3)
        y = F.interpolate(y, size=(x.shape[2] // 2, x.size(3) + 1), mode="bilinear")
        return y.reshape(len(x), -1) * (1 / x.shape[2])

    compiled, weight = compile_model(forward, dynamic=dynamic), torch.randn(4, 3, 3, 3, requires_grad=True)
    for shape in (2, 8), (5, 8), (6, 10), (2, 8):
        images = make_images(*shape)
        actual, expected = compiled(images, weight), forward(images, weight)
        assert "LaminaPartition" in actual.grad_fn.name()
        assert_tensors_match([actual], [expected])
        assert_tensors_match(*[torch.autograd.grad(y.sin().sum(), weight) for y in (actual, expected)])


def test_padding_that_depends_on_symbolic_sizes():
    def forward(x, weight):
        for _ in range(2):
            padding = max((math.ceil(x.shape[3] / 2) - 1) * 2 + 3 - x.shape[3], 0)
            x = F.conv2d(F.pad(x, (padding // 2, padding - padding // 2, 1, 1)), weight, stride=2)
        return x

    compiled, weight = compile_model(forward, dynamic=True), torch.randn(3, 3, 3, 3, requires_grad=True)
    for size in 20, 22, 21:
        actual = compiled(images := make_images(2, size), weight)
        assert "LaminaPartition" in actual.grad_fn.name()
        assert_tensors_match([actual], [forward(images, weight)])


def test_a_float_argument_may_change_in_every_call():
    def forward(x, weight, scale):
        return F.linear(x, weight) * scale

    compiled, x, weight = compile_model(forward), torch.randn(2, 4), torch.randn(3, 4)
    for scale in 0.5, 1.5, 2.5, 3.5, 1.5:
        assert_tensors_match([compiled(x, weight, scale)], [forward(x, weight, scale)])


def test_retain_graph_and_interleaved_calls():
    models, batches = make_model_pair(nn.Conv2d(8, 4, 3)), [make_images(), make_images()]
    for model in models:
        first, second = [model(images).square().sum() for images in batches]
        for loss, retain_graph in (first, True), (second, False), (first, False):
            loss.backward(retain_graph=retain_graph)
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            first.backward()
    assert_gradients_match(*models)


def test_backward_frees_saved_activations_while_the_loss_is_alive(monkeypatch):
    references, export_bytes = [], memory.export_bytes
    monkeypatch.setattr(memory, "export_bytes", lambda x: references.append(weakref.ref(x)) or export_bytes(x))
    loss = make_model_pair(nn.Conv2d(8, 4, 3))[0](make_images()).sum()
    assert references and all(reference() for reference in references)
    gc.disable()
    try:
        loss.backward()
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


def test_activation_checkpointing_around_a_compiled_model():
    models, images = make_model_pair(nn.Conv2d(8, 4, 3), nn.Dropout()), make_images()
    for model in models:
        torch.manual_seed(0)
        checkpoint(model, images, use_reentrant=False).square().sum().backward()
    assert_gradients_match(*models)


def test_the_gradient_by_a_returned_feature_map_is_complete():
    def forward(x, weight):
        features = F.conv2d(x, weight).relu_()
        return features, F.conv2d(features, weight).sum()

    images, weight = make_images(), torch.randn(3, 3, 3, 3, requires_grad=True)
    results = [function(images, weight) for function in (compile_model(forward), forward)]
    assert_tensors_match(*[torch.autograd.grad(score, features) for features, score in results])


def test_an_unused_output_leaves_its_parameters_without_gradients():
    x, weights = torch.randn(2, 4), [torch.randn(3, 4, requires_grad=True) for _ in range(2)]
    compile_model(lambda x, a, b: (F.linear(x, a), F.linear(x, b)))(x, *weights)[0].sum().backward()
    assert_tensors_match([weight.grad for weight in weights], [x.sum(0).expand(3, 4), None])


def test_concurrent_calls_give_their_own_results():
    compiled, reference = (model.eval().requires_grad_(False) for model in make_model_pair(nn.Conv2d(8, 4, 3)))
    batches = [make_images() for _ in range(16)]
    compiled(batches[0])
    with ThreadPoolExecutor(4) as executor:
        assert_tensors_match(list(executor.map(compiled, batches)), list(map(reference, batches)))


def test_laminas_own_modes_do_not_apply():
    with lamina.no_grad(), lamina.autocast("cpu"):
        assert_matches_eager(Network(), make_images())


def test_the_thread_count_follows_pytorch(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name in "_thread_count", "_default_thread_count":
        monkeypatch.setattr(cpu_count, name, None)
    monkeypatch.setattr(threads, "count_usable_cores", lambda: 4)
    for torch_count, expected in (3, 3), (64, 4):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=torch_count: count)
        assert threads.match_thread_count() == expected


def test_openmp_workers_are_paused_before_long_plans_only(monkeypatch):
    pause, statuses = threads._find_pause_function(), []
    if pause is None:
        pytest.skip("needs OpenMP 5.0")
    monkeypatch.setattr(threads, "_find_pause_function", lambda: lambda kind: statuses.append(pause(kind)))
    monkeypatch.setattr(threads, "get_num_threads", lambda: 2)
    compiled, thread_count = compile_model(lambda x: x @ x, dynamic=False), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for size, expected_statuses in (8, []), (1024, [0]):
            assert compiled(torch.ones(size, size)).sum() == size**3
            assert statuses == expected_statuses and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)


def test_explain_changes_neither_buffers_nor_the_random_state():
    model, images = Network(nn.Dropout()), make_images()
    before = [*map(torch.clone, model.buffers()), torch.get_rng_state()]
    assert explain(compile_model(model), images).partition_count == 1
    assert all(map(torch.equal, before, [*model.buffers(), torch.get_rng_state()], strict=True))


@pytest.mark.parametrize("settings", [{"mode": "max-autotune"}, {"options": {"freezing": True}}], ids=str)
def test_inductors_settings_are_refused(settings):
    with pytest.raises(Exception, match=f"The lamina back end has no {next(iter(settings))}"):
        compile_model(Network(), **settings)(make_images())
