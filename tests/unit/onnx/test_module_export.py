import numpy as np
import pytest
from onnx_cases import assert_outputs_close, list_op_types, make_random, onnx, run_in_lamina, run_in_onnxruntime

import lamina
from lamina import nn
from lamina.errors import CaptureError, SettingsError, UnsupportedError
from lamina.nn import functional as F
from lamina.ops.movement import Axis
from lamina.ops.quantization import DEQUANTIZE, FAKE_QUANTIZE, QuantizationParams

FREE_SIZE = {"input": {2: "height", 3: "width"}}


class Function(nn.Module):
    def __init__(self, function, *layers):
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def randomize_state(module):
    for index, value in enumerate(module.state_dict().values()):
        if value.is_floating_point() and value.ndim == 1:
            value.copy_(lamina.tensor(np.abs(make_random(*value.shape, seed=index)) + 0.5))
    return module.eval()


def pad_to_match(x, skip):
    dy, dx = skip.size(2) - x.size(2), skip.size(3) - x.size(3)
    return lamina.cat([skip, F.pad(x, (dx // 2, dx - dx // 2, dy // 2, dy - dy // 2))], 1)


def resize_if_needed(x, skip):
    return skip + (x if x.shape == skip.shape else F.interpolate(x, skip.shape[2:], mode="bilinear"))


NATIVE_LAYERS = {
    "Conv": nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6)),
    "ConvTranspose": nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), nn.BatchNorm2d(6)),
    "Reshape Gemm": nn.Sequential(nn.Flatten(), nn.Linear(192, 3), nn.BatchNorm1d(3)),
    "Gelu Gelu HardSwish Mish": nn.Sequential(nn.GELU(), nn.GELU("tanh"), nn.Hardswish(), nn.Mish()),
    "LeakyRelu Elu Clip HardSigmoid": nn.Sequential(nn.LeakyReLU(), nn.ELU(), nn.ReLU6(), nn.Hardsigmoid()),
    "LayerNormalization MatMul Add": nn.Sequential(nn.LayerNorm((6, 8)), nn.Linear(8, 3)),
    "InstanceNormalization Softmax": nn.Sequential(nn.InstanceNorm2d(4, affine=True), nn.Softmax(1)),
    "Reshape InstanceNormalization Shape Reshape Mul Add": nn.GroupNorm(2, 4),
    "Resize Resize": nn.Sequential(nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=1.5, mode="bicubic")),
    "Pad Pad": nn.Sequential(nn.ReflectionPad2d(2), nn.ZeroPad2d((1, 0, 2, 3))),
    "GlobalAveragePool": nn.AdaptiveAvgPool2d(1),
}
FREE_SIZE_MODULES = {
    "pooling": nn.Sequential(nn.Conv2d(4, 4, 3, 2, "same"), nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(2)),
    "ceil mode": nn.AvgPool2d(2, ceil_mode=True),
    "classifier": nn.Sequential(nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    "channels last": Function(lambda x, a, b: b(a(x.permute(0, 2, 3, 1))), nn.LayerNorm(4), nn.Linear(4, 3)),
    "resize to input": Function(lambda x: F.interpolate(F.max_pool2d(x, 3), x.shape[2:], None, "bilinear", True)),
    "padded skip": Function(lambda x, up: pad_to_match(up(F.max_pool2d(x, 4)), x), nn.ConvTranspose2d(4, 4, 4, 4)),
    "resized skip": Function(lambda x: resize_if_needed(F.interpolate(F.max_pool2d(x, 2), scale_factor=2), x)),
    "views": Function(lambda x: (F.pixel_shuffle(x, 2)[..., 1:-2, ::2].flip(3), x.flatten(2), x[:, 0, -1])),
    "half": Function(lambda x: x[:, :, : x.size(2) // 2] / (x.size(2) * x.size(3) * 0.5)),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def assert_file_matches(path, module, *inputs):
    expected = run_in_lamina(module, *inputs)
    assert_outputs_close(run_in_onnxruntime(path, *inputs), expected)
    assert_outputs_close(run_in_lamina(lamina.onnx.load(path), *inputs), expected)


@pytest.mark.parametrize("op_types", NATIVE_LAYERS)
def test_layers_become_native_ops_without_batch_norm(op_types, path):
    module = randomize_state(NATIVE_LAYERS[op_types])
    lamina.onnx.export(module, lamina.zeros(1, 4, 6, 8), path)
    assert list_op_types(path) == [*op_types.split(), "Identity"]
    assert_file_matches(path, module, make_random(3, 4, 6, 8))


@pytest.mark.parametrize("opset", [13, 17, onnx.defs.onnx_opset_version() - 2])
def test_other_opsets_give_the_same_result(opset, path):
    module = Function(lambda x, norm: F.gelu(F.hardswish(norm(x))).amax(1).mean(2), nn.LayerNorm(8))
    lamina.onnx.export(randomize_state(module), (make_random(1, 4, 6, 8),), path, opset_version=opset)
    assert onnx.load(path).opset_import[0].version == opset
    assert_file_matches(path, module, make_random(3, 4, 6, 8))


@pytest.mark.parametrize(("is_shared", "do_constant_folding"), [(True, True), (False, False)])
def test_batch_norm_stays_if_its_input_is_shared_or_folding_is_off(is_shared, do_constant_folding, path):
    def forward(x, conv, norm):
        y = conv(x)
        return norm(y) + (y if is_shared else 0)

    module = randomize_state(Function(forward, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)))
    lamina.onnx.export(module.train(), lamina.zeros(1, 4, 6, 8), path, do_constant_folding=do_constant_folding)
    assert module.training and list_op_types(path)[:2] == ["Conv", "BatchNormalization"]
    assert_file_matches(path, module, make_random(2, 4, 6, 8))


@pytest.mark.parametrize("name", FREE_SIZE_MODULES)
def test_height_and_width_can_be_free(name, path):
    module = randomize_state(FREE_SIZE_MODULES[name])
    lamina.onnx.export(module, lamina.zeros(1, 4, 16, 16), path, dynamic_axes=FREE_SIZE)
    for shape in (1, 4, 16, 12), (2, 4, 11, 22):
        assert_file_matches(path, module, make_random(*shape))


def test_a_network_that_needs_multiples_of_its_stride_has_free_sizes(path):
    module = Function(lambda x: x + F.interpolate(F.max_pool2d(x, 8), scale_factor=8))
    lamina.onnx.export(module, lamina.zeros(1, 2, 16, 16), path, dynamic_axes={"input": [2, 3]})
    assert_file_matches(path, module, make_random(3, 2, 8, 24))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(128, 2)), "rejects other sizes"),
        (nn.AdaptiveAvgPool2d(3), "Cannot export adaptive_avg_pool"),
        (Function(lambda x: x + lamina.arange(x.size(3))), "coordinate grid"),
        (Function(lambda x: x.relu() if x.size(2) % 2 else x.tanh().neg()), "computes differently"),
        (Function(lambda x: x * x.size(2) ** 0.5), "not a simple function"),
    ],
)
def test_a_network_without_free_sizes_is_refused(module, message, path):
    with pytest.raises(CaptureError, match=message):
        lamina.onnx.export(module, lamina.zeros(1, 2, 8, 8), path, dynamic_axes=FREE_SIZE)
    assert not path.exists()


def test_inputs_and_outputs_have_their_names_and_shapes(path):
    module = Function(lambda x, offsets, gains: {"sum": (x + offsets[:, None]) * gains, "best": x.argmax(1)})
    examples = make_random(2, 5), np.arange(2), make_random(5)
    lamina.onnx.export(module, examples, path, input_names=["x", "offsets"], output_names=["sum"])
    graph = onnx.load(path).graph
    shapes = {
        x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim]
        for x in (*graph.input, *graph.output)
    }
    assert shapes == {
        "x": ["batch", 5],
        "offsets": ["batch"],
        "input_2": [5],
        "sum": ["batch", 5],
        "output_1": ["batch"],
    }
    assert_file_matches(path, module, make_random(3, 5), np.arange(3), make_random(5))


def test_quantization_ops_become_qdq_nodes(path):
    levels, scales = lamina.tensor((make_random(3, 4, 1, 1) * 40).astype(np.int8)), lamina.tensor([0.1, 0.2, 0.3])

    def forward(x):
        rounded = lamina.core.apply(FAKE_QUANTIZE, x, attrs=QuantizationParams(0.03125, 100))
        return F.conv2d(rounded, lamina.core.apply(DEQUANTIZE, levels, scales, attrs=Axis(0)))

    lamina.onnx.export(Function(forward), lamina.zeros(1, 4, 6, 8), path)
    assert list_op_types(path) == ["QuantizeLinear", "DequantizeLinear", "DequantizeLinear", "Conv", "Identity"]
    assert_file_matches(path, Function(forward), make_random(2, 4, 6, 8))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opset_version": 11}, UnsupportedError, "from 13"),
        ({"export_params": False}, UnsupportedError, "export_params"),
        ({"input_names": "x"}, SettingsError, "a list"),
        ({"input_names": ["x"], "output_names": ["x"]}, SettingsError, "distinct"),
        ({"dynamic_axes": {"x": [0]}}, SettingsError, "has only"),
        ({"dynamic_axes": {"input": [4]}}, SettingsError, "rank 2"),
    ],
)
def test_invalid_arguments_are_refused(options, error, message, path):
    with pytest.raises(error, match=message):
        lamina.onnx.export(nn.ReLU(), lamina.zeros(1, 2), path, **options)
