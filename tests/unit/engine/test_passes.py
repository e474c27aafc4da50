"""The graph rewriter and printer, op traits, and constant folding. Steps and runs are counted, never timed."""

import gc
import weakref

import numpy as np
import pytest

import lamina
from lamina import nn
from lamina.backends.cpu.lowering import format_passes, lower
from lamina.backends.cpu.plan import CpuPlan
from lamina.graph import Op, Program
from lamina.graph.rewrite import format_graph, rewrite_graph
from lamina.nn import functional as F
from lamina.ops.elementwise import RELU, TANH

IMAGES = np.random.default_rng(0).normal(size=(2, 3, 32, 32)).astype(np.float32)


def make_stem():
    stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU()).eval()
    lamina.synchronize()
    return stem


def predict_features(stem):
    with lamina.no_grad():
        return stem(lamina.tensor(IMAGES)).numpy()


def record_program(stem):
    return Program([stem(lamina.tensor(IMAGES))._node])


@pytest.fixture
def evaluations(monkeypatch):
    """One entry per evaluation of a folded constant."""
    lamina.synchronize()  # pending work of earlier tests must not be counted
    plans, start = [], CpuPlan.start_private
    monkeypatch.setattr(CpuPlan, "start_private", lambda plan, *args: plans.append(plan) or start(plan, *args))
    return plans


def test_a_rewrite_builds_a_new_graph_and_leaves_the_old_one_unchanged():
    output = (lamina.tensor([1.0, 2]).relu() * 3)._node
    rewritten = rewrite_graph([output], lambda node, inputs: TANH(*inputs) if node.op is RELU else None)
    expected = "%0: float32[2] = leaf\n%1: float32[2] = {}(%0)\n%2: float32[2] = mul(%1, 3)\nreturn %2"
    assert [format_graph([output]), format_graph(rewritten)] == [expected.format("relu"), expected.format("tanh")]


def test_an_op_must_declare_its_kind():
    class Unclassified(Op):
        pass

    with pytest.raises(TypeError, match="'unclassified' has no kind"):
        Unclassified("unclassified")


def test_the_dump_shows_the_graph_after_each_pass():
    stem = make_stem().requires_grad_(False)
    sections = dict(section.split("\n", 1) for section in format_passes(record_program(stem)).split("\n\n"))
    assert "batch_norm(" in sections["# recorded"] and "batch_norm(" not in sections["# after decompose"]
    assert "kernel=(4, 4)" in sections["# after space_to_depth"]
    assert sections["# after view_propagation"] == "unchanged"
    assert sections["# after constant_folding"].count("folded constant") == 2
    assert sections["# after fusion and lowering"].endswith("[conv, scale_and_shift, relu]")


def test_a_frozen_stem_runs_only_its_input_reorder_and_its_convolution():
    lowered = lower(record_program(make_stem().requires_grad_(False)))
    assert (len(lowered.steps), len(lowered.folded)) == (2, 2)


def test_trainable_weights_are_not_folded():
    stem = make_stem()
    assert not lower(record_program(stem)).folded
    stem[0].requires_grad_(False)
    assert [constant.layout.shape for constant in lower(record_program(stem)).folded] == [(64, 12, 4, 4)]
    assert len(lower(record_program(stem.train().requires_grad_(False))).folded) == 1, "not the batch statistics"


def test_constants_are_computed_once_for_all_calls_and_batch_sizes(evaluations):
    stem = make_stem().requires_grad_(False)
    for batch_size in (2, 2, 1, 2):
        stem(lamina.tensor(IMAGES[:batch_size])).numpy()
    assert len(evaluations) == 2


@pytest.mark.parametrize("name", ["0.weight", "1.weight", "1.running_var"])
@pytest.mark.parametrize("change", ["mul_", "element", "numpy"])
def test_every_change_to_a_folded_weight_takes_effect(name, change):
    stem, fresh = make_stem(), make_stem()
    tensor = stem.state_dict()[name]
    array = tensor.numpy() if change == "numpy" else None
    before = predict_features(stem)
    if change == "mul_":
        tensor.mul_(2)
    else:
        (tensor if array is None else array)[:4] = 0.5
    fresh.load_state_dict({key: np.array(value) for key, value in stem.state_dict().items()})
    for _ in range(2):  # while the change is pending, and after it has run
        np.testing.assert_array_equal(predict_features(stem), predict_features(fresh))
    assert not np.array_equal(predict_features(stem), before)


def test_a_weight_that_depends_on_a_scalar_argument_or_a_frozen_input_is_recomputed():
    class DynamicFilter(nn.Module):
        def forward(self, x):
            return F.conv2d(x, x.relu())

    x = lamina.tensor(IMAGES)
    results = [F.conv2d(x, x * factor).numpy() for factor in (3.0, 6.0)]
    np.testing.assert_array_equal(2 * results[0], results[1])
    frozen = lamina.freeze(DynamicFilter())
    np.testing.assert_array_equal(4 * frozen(IMAGES[:1]), frozen(2 * IMAGES[:1]))


def test_cached_plans_and_constants_keep_no_weight_alive():
    stem = make_stem()
    predict_features(stem)
    storages = [weakref.ref(tensor._node.value) for tensor in (stem[0].weight, stem[1].weight, stem[1].running_var)]
    del stem
    gc.collect()
    assert [storage() for storage in storages] == [None] * 3


def test_an_activation_between_linear_layers_on_images_is_an_epilogue():
    mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    images = lamina.randn(2, 5, 7, 32)
    lamina.synchronize()
    with lamina.no_grad():
        steps = lower(Program([mlp(images)._node])).steps
    assert [step.kernel.name for step in steps] == ["conv_forward"] * 2


def test_a_frozen_module_cycles_through_many_batch_sizes_without_compiling_again(monkeypatch):
    frozen, batches = lamina.freeze(nn.Linear(4, 3)), [np.ones((size, 4), np.float32) for size in range(1, 31)]
    expected = list(map(frozen, batches))
    monkeypatch.setattr(CpuPlan, "__init__", lambda *_: pytest.fail("a plan was compiled again"))
    for batch, result in zip(batches * 2, expected * 2, strict=True):
        np.testing.assert_array_equal(frozen(batch), result)


def test_steps_after_the_last_fallback_still_donate_buffers():
    weight, scores = lamina.randn(256, 256), lamina.randn(8, 8)
    lamina.synchronize()
    early_update, indices, late_update = weight * 2, (scores * 2).argsort(1), weight * 3
    for update, donor_count in (early_update, 0), (late_update, 1):
        plan = CpuPlan(Program([indices._node, update._node]))
        assert plan.fallback_steps and len(plan.donors) == donor_count


def test_cross_entropy_reads_no_dense_matrix_of_labels():
    logits, labels = lamina.randn(64, 1000), lamina.randint(1000, (64,))
    lamina.synchronize()
    program = Program([F.cross_entropy(logits, labels, label_smoothing=0.1)._node])
    assert [leaf.size for leaf in program.leaves if leaf.size > 1000] == [64_000]
