import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from classifier_cases import (
    MULTI_INPUT_SPECS,
    SHAPE,
    Function,
    MultiInput,
    Shared,
    compute_outputs,
    make_batch,
    make_multi_inputs,
)

import lamina
from lamina import nn
from lamina.backends.reference import ReferencePlan
from lamina.capture.executable import compile_graph
from lamina.capture.graph import BATCH_SIZE, Call, SymbolicInt, TensorSpec
from lamina.capture.serialization import deserialize_module, serialize_module, serialize_training_mode
from lamina.capture.tracer import capture_graph, trace_module
from lamina.capture.training_mode import capture_training_mode
from lamina.errors import CaptureError
from lamina.graph import PLACEHOLDER, topological_sort
from lamina.nn import functional as F
from lamina.nn.hooks import get_call_hooks


def test_trace_leads_from_a_placeholder_to_the_output():
    trace = trace_module(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()), (5, *SHAPE))
    (source,), output = trace.inputs, trace.output
    assert source.op is PLACEHOLDER and source in topological_sort([output])
    assert output.shape == (5, 4 * 9 * 12)


def test_nothing_runs_and_the_weights_are_not_initialized():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    graph = capture_graph(module, SHAPE)
    assert module[0].weight._node.value is None
    assert [op.name for op in graph.ops] == ["conv", "batch_norm"]
    assert graph.tensors.keys() == module.state_dict().keys()


def test_the_batch_size_is_symbolic():
    graph = capture_graph(Function(lambda x: x.view(x.size(0) * 3, -1)), SHAPE)
    assert graph.nodes[graph.call.results[0]].attrs.shape == (SymbolicInt(3, 0), 11 * 14)
    assert graph.instantiate_outputs(1000)[0].shape == (3000, 11 * 14)


def test_calls_are_recorded_with_their_paths():
    relu = nn.ReLU()
    graph = capture_graph(nn.Sequential(relu, nn.Sequential(nn.Dropout(), relu)), SHAPE)
    dropout, again = Call("1.0", (1,), (1,), ()), Call("0", (1,), (2,), (2,))
    assert graph.call.body == (Call("0", (0,), (1,), (1,)), Call("1", (1,), (2,), (dropout, again)))


def test_a_slice_of_a_stored_parameter_keeps_its_name():
    module = Shared()
    lamina.synchronize()
    assert "gains" in {node.attrs for node in capture_graph(module, SHAPE).nodes if node.op is None}


class Stateful(nn.Module):
    def __init__(self):
        self.norm, self.frozen = nn.BatchNorm2d(3), nn.BatchNorm2d(3).eval()
        self.register_buffer("calls", lamina.zeros(()))
        self.register_buffer("total", lamina.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total = self.total + x.sum()
        return self.frozen(self.norm(x))


def test_modes_state_and_hooks_are_restored():
    module = Stateful()
    before = {name: value.numpy().copy() for name, value in module.state_dict().items()}
    capture_graph(module, SHAPE)
    assert [member.training for member in module.modules()] == [True, True, False]
    assert lamina.is_grad_enabled() and not get_call_hooks(module.norm)
    np.testing.assert_equal({name: value.numpy().copy() for name, value in module.state_dict().items()}, before)


def test_a_tensor_made_on_the_first_call_is_a_constant():
    class Lazy(nn.Module):
        grid = None

        def forward(self, x):
            if self.grid is None:
                self.grid = lamina.ones(x.shape[2:]) * 2
            return x * self.grid

    assert len(capture_graph(Lazy(), SHAPE).tensors) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a value"),
        (lambda x: x * x.max().item(), "reads a value"),
        (lambda x: lamina.stack([image.relu() for image in x]), "different ops"),
        (lambda x: x.relu() if x.size(0) < 100 else x.tanh(), "different ops"),
        (lambda x: x * x.size(0) ** 2, "not affine"),
        (lambda x: x[: x.size(0) // 2], "not affine"),
        (lambda x: x + lamina.arange(x.size(0)).view(-1, 1, 1, 1), "changes with the batch"),
        (lambda x: F.dropout(x), "random numbers"),
        (lambda x: (x, x), "not one tensor"),
        (lambda x: lamina.tensor([1.0]), "does not depend"),
    ],
)
def test_a_module_without_a_fixed_graph_is_rejected_and_still_works(function, message):
    module = nn.Sequential(nn.Conv2d(3, 3, 1), Function(function))
    with pytest.raises(CaptureError, match=message):
        capture_graph(module, SHAPE)
    assert module.training and np.isfinite(compute_outputs(module[0], make_batch(2))).all()


@pytest.mark.parametrize("backend", [None, ReferencePlan])
def test_a_graph_with_several_inputs_and_outputs_compiles(backend):
    module = MultiInput()
    executable = compile_graph(capture_graph(module, *MULTI_INPUT_SPECS, single_output=False), 5, backend)
    cases = [make_multi_inputs(5, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: executable.run(*inputs), cases))
    for inputs, outputs in zip(cases, results, strict=True):
        module.assert_outputs_match(inputs, outputs)


def test_a_graph_with_several_inputs_and_outputs_is_serialized():
    module = MultiInput()
    graph = capture_graph(module, *MULTI_INPUT_SPECS, single_output=False)
    records = serialize_module(module, graph), serialize_training_mode(capture_training_mode(module, graph))
    loaded, loaded_graph = deserialize_module(*json.loads(json.dumps(records)), graph.input_specs, graph.tensors)
    assert loaded_graph.equals(graph)
    inputs = make_multi_inputs(3)
    module.assert_outputs_match(inputs, [x.detach().numpy() for x in loaded.train()(*map(lamina.tensor, inputs))])


def test_an_output_that_is_not_a_tensor_is_rejected():
    with pytest.raises(CaptureError, match="flat collection"):
        capture_graph(Function(lambda x: (x, [x])), TensorSpec((BATCH_SIZE, 2), "int64"), single_output=False)


def test_freeze_takes_several_inputs_and_keeps_the_container_of_the_outputs():
    class Pair(nn.Module):
        def forward(self, a, b):
            return {"difference": a - b, "first": a}

    a, b = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    outputs = lamina.freeze(Pair())(a, b)
    np.testing.assert_equal(outputs, {"difference": a - b, "first": a})


def test_freeze_checks_every_output_for_dependence_on_the_batch():
    with pytest.raises(CaptureError, match="depends on the others"):
        lamina.freeze(Function(lambda x: (x.relu(), x - x.mean(0))))(make_batch(2))
