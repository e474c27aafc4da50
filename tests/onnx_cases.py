"""Builds small ONNX files, and runs them in ONNX Runtime."""

import numpy as np
from optional_packages import import_onnxruntime

import lamina
from lamina.capture.tracer import flatten_result

onnxruntime = import_onnxruntime()

import onnx  # noqa: E402
from onnx import numpy_helper, parser  # noqa: E402


def make_random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def write_model(path, text, opset=17, **weights):
    """`text` is a graph in ONNX's textual syntax, without its name."""
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> test {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    onnx.save(model, path)
    return path


def run_in_onnxruntime(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(path), options)
    return session.run(None, {info.name: x for info, x in zip(session.get_inputs(), inputs, strict=True)})


def run_in_lamina(module, *inputs):
    with lamina.no_grad():
        return [output.numpy() for output in flatten_result(module.eval()(*map(lamina.tensor, inputs)))]


def assert_outputs_close(actual, expected, tolerance=1e-4):
    for first, second in zip(actual, expected, strict=True):
        np.testing.assert_allclose(first, second, 0, tolerance * np.abs(second).max(), strict=True)


def list_op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]
