import copy
import pickle

import numpy as np
import pytest
from onnx_cases import assert_outputs_close, make_random, run_in_lamina, run_in_onnxruntime, write_model

import lamina
from lamina import nn
from lamina.capture.tracer import trace_module
from lamina.errors import ShapeError
from lamina.ops.quantization import DEQUANTIZE, FAKE_QUANTIZE

CLASSIFIER = """(float[1, 3, 8, 8] x) => (float[1, 5] y) <int64[2] flat = {1, -1}> {
    features = Conv<pads = [1, 1, 1, 1]>(x, filters)
    positive = Relu(features)
    pooled = GlobalAveragePool(positive)
    rows = Reshape(pooled, flat)
    y = Gemm(rows, matrix, bias)
}"""
SCALARS = {"one": 1, "half": 0.5, "two": 2, "three": 3, "root2": 2**0.5, "eps": 1e-5, "zero": 0, "six": 6}
SCALARS |= {"cubic": 0.044715, "gain": (2 / np.pi) ** 0.5}
DECOMPOSITIONS = {
    "silu": (nn.SiLU(), "g = Sigmoid(c) y = Mul(g, c)"),
    "mish": (nn.Mish(), "s = Softplus(c) g = Tanh(s) y = Mul(c, g)"),
    "hardswish": (nn.Hardswish(), "g = HardSigmoid<alpha = 0.16666667>(c) y = Mul(c, g)"),
    "hardswish by relu6": (nn.Hardswish(), "s = Add(c, three) g = Clip(s, zero, six) p = Mul(c, g) y = Div(p, six)"),
    "relu6": (nn.ReLU6(), "y = Clip(c, zero, six)"),
    "gelu": (nn.GELU(), "s = Div(c, root2) e = Erf(s) g = Add(e, one) p = Mul(c, g) y = Mul(p, half)"),
    "gelu by tanh": (
        nn.GELU("tanh"),
        "p = Pow(c, three) q = Mul(cubic, p) r = Add(c, q) s = Mul(gain, r) t = Tanh(s) g = Add(one, t) "
        "h = Mul(half, g) y = Mul(c, h)",
    ),
    "layer norm": (
        nn.LayerNorm(6),
        "m = ReduceMean<axes = [-1]>(c) d = Sub(c, m) s = Pow(d, two) v = ReduceMean<axes = [-1]>(s) e = Add(v, eps) "
        "r = Sqrt(e) n = Div(d, r) p = Mul(n, ones) y = Add(p, zeros)",
    ),
    "linear": (nn.Linear(6, 6), "p = MatMul(c, matrix) y = Add(zeros, p)"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def classifier_path(path):
    return write_model(path, CLASSIFIER, filters=make_random(4, 3, 3, 3), matrix=make_random(4, 5), bias=make_random(5))


def list_kernel_calls(module, x):
    """Each call's kernel and fused ops, with constant weights."""
    lamina.synchronize()
    with lamina.profile() as profile:
        run_in_lamina(module, x)
    return [(step.kernel, step.ops) for step in profile.steps]


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_a_decomposed_layer_has_the_kernel_calls_of_the_hand_written_one(name, path):
    layer, body = DECOMPOSITIONS[name]
    weights = {key: np.float32(value) for key, value in SCALARS.items()}
    weights |= {"ones": np.ones(6, np.float32), "zeros": np.zeros(6, np.float32), "matrix": make_random(6, 6)}
    text = f"(float[N, 8, 8, 8] x) => (float[N, 8, 6, 6] y) {{ c = Conv(x, filters, bias) {body} }}"
    write_model(path, text, filters=make_random(8, 8, 3, 3) / 4, bias=make_random(8), **weights)
    module, x = lamina.onnx.load(path), make_random(2, 8, 8, 8)
    assert_outputs_close([lamina.freeze(module)(x)], run_in_onnxruntime(path, x))
    expected = list_kernel_calls(nn.Sequential(nn.Conv2d(8, 8, 3), layer), x)
    assert expected and list_kernel_calls(module, x) == expected


def test_a_similar_subgraph_with_another_constant_is_not_fused(path):
    body = "s = Div(x, two) e = Erf(s) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)"
    write_model(
        path, f"(float[N, 9] x) => (float[N, 9] y) {{ {body} }}", **{k: np.float32(x) for k, x in SCALARS.items()}
    )
    x = make_random(2, 9)
    assert_outputs_close(run_in_lamina(lamina.onnx.load(path), x), run_in_onnxruntime(path, x))


def test_a_fixed_batch_size_becomes_free(classifier_path):
    module, x = lamina.onnx.load(classifier_path), make_random(5, 3, 8, 8)
    expected = np.concatenate([run_in_onnxruntime(classifier_path, image[None])[0] for image in x])
    assert module.inputs[0].shape == (None, 3, 8, 8)
    assert_outputs_close([lamina.freeze(module)(x)], [expected])


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean<axes = [0]>(x) y = Sub(x, m)",
        "y = Softmax<axis = 0>(x)",
        "t = Transpose(x) g = MatMul(t, x) y = MatMul(x, g)",
        "s = Size(x) n = Cast<to = 1>(s) y = Div(x, n)",
        "s = Constant<value_ints = [4, 2]>() r = Reshape(x, s) y = Transpose(r)",
        "i = Constant<value_ints = [1, 0]>() y = Gather(x, i)",
    ],
)
def test_the_batch_size_stays_fixed_if_samples_interact(body, path):
    write_model(path, f"(float[2, 4] x) => (float[2, 4] y) {{ {body} }}")
    module, x = lamina.onnx.load(path), make_random(2, 4)
    assert_outputs_close(run_in_lamina(module, x), run_in_onnxruntime(path, x))
    with pytest.raises(ShapeError, match=r"expects shape \(2, 4\) for its input 'x' but got \(3, 4\)"):
        module(lamina.zeros(3, 4))


def test_shape_arithmetic_leaves_no_ops_and_follows_the_input(path):
    text = """(float[N, 2, H, W] x) => (float[N, 2, A] y)
    <int64[1] last = {3}, int64[1] two = {2}, int64[1] zero = {0}> {
        shape = Shape(x) height = Gather(shape, two) width = Gather(shape, last) area = Mul(height, width)
        double = Add(area, area) length = Div(double, two) target = Concat<axis = 0>(zero, two, length)
        y = Reshape(x, target)
    }"""
    module = lamina.onnx.load(write_model(path, text))
    for height, width in (3, 5), (4, 2):
        trace = trace_module(module, (7, 2, height, width))
        assert list(trace.ops) == [trace.output] and trace.output.shape == (7, 2, height * width)


def test_several_inputs_and_outputs_work_frozen(path):
    write_model(
        path, "(float[N, 4] a, float[N, 4] b) => (float[N, 4] y, float[N, 4] z) { y = Sub(a, b) z = Identity(b) }"
    )
    module, a, b = lamina.onnx.load(path), make_random(3, 4), make_random(3, 4, seed=1)
    assert module.output_names == ("y", "z")
    assert_outputs_close(lamina.freeze(module)(a, b), [a - b, b])
    with pytest.raises(ShapeError, match="2 input"):
        module(lamina.tensor(a))


def test_the_module_has_layers_and_gradients_and_can_be_copied(classifier_path):
    module, x = lamina.onnx.load(classifier_path), make_random(2, 3, 8, 8)
    assert list(module.state_dict()) == ["features.weight", "y.weight", "y.bias"]
    summary = lamina.summary(module, (3, 8, 8))
    assert (summary["features"].kind, summary.parameters, summary.macs) == ("Conv", 133, 108 * 64 + 20)
    module(lamina.tensor(x)).sum().backward()
    np.testing.assert_allclose(module.y.bias.grad.numpy(), np.full(5, 2))
    for duplicate in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert_outputs_close(run_in_lamina(duplicate, x), run_in_lamina(module, x))


def test_float16_weights_are_computed_in_float32(path):
    weight, x = make_random(4, 3).astype(np.float16), make_random(2, 4)
    write_model(path, "(float16[N, 4] x) => (float16[N, 3] y) { y = MatMul(x, w) }", w=weight)
    assert_outputs_close(run_in_lamina(lamina.onnx.load(path), x), [x @ weight.astype(np.float32)], 1e-6)


@pytest.mark.parametrize("zero_point", [np.uint8(120), np.int8(-3)])
def test_a_qdq_model_keeps_its_int8_weights(zero_point, path):
    text = """(float[1, 4, 6, 6] x) => (float[1, 3, 4, 2] y) {
        q = QuantizeLinear(x, scale, zero_point) d = DequantizeLinear(q, scale, zero_point)
        filters = DequantizeLinear<axis = 0>(levels, scales, zeros) bias = DequantizeLinear(bias_levels, scale)
        c = Conv(d, filters, bias) matrix = DequantizeLinear<axis = 1>(columns, column_scales) y = MatMul(c, matrix)
    }"""
    weights = {"levels": make_random(3, 4, 3, 3) * 30, "zeros": np.zeros(3), "columns": make_random(4, 2) * 30}
    weights = {name: values.astype(np.int8) for name, values in weights.items()}
    weights |= {"scales": np.float32([0.1, 0.2, 0.3]), "column_scales": np.float32([1, 2])}
    write_model(path, text, scale=np.float32(0.02), zero_point=zero_point, bias_levels=np.int32([9, -70, 3]), **weights)
    module, x = lamina.onnx.load(path), make_random(1, 4, 6, 6)
    ops = trace_module(module, (2, 4, 6, 6)).to_graph().ops
    assert (ops.count(FAKE_QUANTIZE), ops.count(DEQUANTIZE)) == (1, 2)
    assert_outputs_close([lamina.freeze(module)(x)], run_in_onnxruntime(path, x))
