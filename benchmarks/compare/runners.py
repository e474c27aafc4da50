"""Sets one runner up for one job. Each gives a function that does the job once and returns something to compare."""

import contextlib
import importlib
import io
import math
import os
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks.compare.layers import LAYERS, OPTIMIZERS
from benchmarks.compare.networks import NETWORKS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import


def import_library(runner):
    return importlib.import_module("lamina" if runner.startswith("lamina") else "torch")


def make_random_array(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _fill_weights(library, module):
    """The same weights in both libraries, by position, at a scale that keeps deep networks finite."""
    values = {}
    for index, (name, tensor) in enumerate(module.state_dict().items()):
        shape = tuple(tensor.shape)
        if len(shape) > 1:
            values[name] = library.tensor(make_random_array(shape, index) / np.float32(math.sqrt(math.prod(shape[1:]))))
        elif shape:
            values[name] = library.tensor(
                0.1 * make_random_array(shape, index) + np.float32(name.endswith(("var", "weight")))
            )
        else:
            values[name] = tensor
    module.load_state_dict(values)
    return module


def build_network(library, name, channels_last=True):
    network = NETWORKS[name]
    if library.__name__ == "lamina":
        return _fill_weights(library, library.models.create(name) if network.in_zoo else network.build(library))
    module = _fill_weights(library, network.build(library))
    return module.to(memory_format=library.channels_last) if channels_last else module


def make_input_factory(library, values, channels_last=True):
    """lamina gets a fresh NCHW tensor every time. PyTorch gets one that is ready, in its fastest layout."""
    if library.__name__ == "lamina":
        return lambda: library.tensor(values)
    tensor = library.tensor(values)
    tensor = tensor.contiguous(memory_format=library.channels_last) if channels_last else tensor
    return lambda: tensor


def train(runner, name, uses_bf16=False):
    library, shape = import_library(runner), NETWORKS[name].shape
    forward = module = build_network(library, name)
    if runner == "torch.compile":
        library.compiler.reset()  # or earlier networks would count as other shapes of this one
        forward = library.compile(module)
    optimizer = library.optim.SGD(module.parameters(), lr=1e-3, momentum=0.9)
    images, labels = make_input_factory(library, make_random_array(shape)), np.arange(shape[0]) % 10

    def step():
        with library.autocast("cpu") if uses_bf16 else contextlib.nullcontext():
            loss = library.nn.functional.cross_entropy(forward(images()), library.tensor(labels))
        if runner == "lamina, loss read first":
            loss.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def train_under_autocast(runner, name):
    return train(runner, name, uses_bf16=True)


def no_grad(runner, name):
    library = import_library(runner)
    module, images = (
        build_network(library, name).eval(),
        make_input_factory(library, make_random_array(NETWORKS[name].shape)),
    )

    def forward():
        with library.no_grad():
            return module(images()).numpy()

    return forward


def _export_onnx(name, batch, module=None):
    torch, file = import_library("torch"), io.BytesIO()
    module = module or build_network(torch, name, False).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, torch.tensor(batch), file, input_names=["x"], dynamo=False)
    return file.getvalue()


def _set_up_ncnn(name, batch):
    import ncnn
    import pnnx

    torch, net = import_library("torch"), ncnn.Net()
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_bf16_storage = net.opt.use_vulkan_compute = False
    net.opt.num_threads = torch.get_num_threads()
    module = build_network(torch, name, False).eval()
    for shortcut in (x for x in module.modules() if hasattr(x, "skip_pixels")):
        shortcut.skip_pixels = lambda x: torch.nn.functional.max_pool2d(x, 1, 2)  # ncnn has no strided slice
    with tempfile.TemporaryDirectory() as directory:
        base = Path(directory, "net")
        Path(f"{base}.onnx").write_bytes(_export_onnx(name, batch, module))
        command = [pnnx.EXEC_PATH, f"{base}.onnx", f"inputshape=[{','.join(map(str, batch.shape))}]", "fp16=0"]
        subprocess.run(command, capture_output=True, check=True)
        net.load_param(f"{base}.ncnn.param")
        net.load_model(f"{base}.ncnn.bin")

    def forward():
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(batch[0]))
            return np.array(extractor.extract("out0")[1]).reshape(1, -1)

    return forward


def predict(runner, name, batch_size=None):
    shape = NETWORKS[name].shape
    batch = make_random_array((batch_size or shape[0], *shape[1:]))
    if runner == "lamina":
        lamina = import_library(runner)
        frozen = lamina.freeze(build_network(lamina, name))
        return lambda: frozen(batch)
    if runner == "ncnn":
        return _set_up_ncnn(name, batch)
    if runner == "ONNX Runtime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = import_library("torch").get_num_threads()
        session = onnxruntime.InferenceSession(_export_onnx(name, batch), options)
        return lambda: session.run(None, {"x": batch})[0]
    import openvino

    core, precision = openvino.Core(), {} if runner == "OpenVINO default" else {"INFERENCE_PRECISION_HINT": "f32"}
    model = core.compile_model(
        core.read_model(_export_onnx(name, batch)), "CPU", {"PERFORMANCE_HINT": "LATENCY", **precision}
    )
    request = model.create_infer_request()
    return lambda: request.infer([batch], share_inputs=True, share_outputs=True)[0]


def predict_one(runner, name):
    return predict(runner, name, 1)


def layer(runner, case):
    """Forward and backward. Tensors are channels-last for both libraries, as they are inside a network."""
    library, (name, size) = import_library(runner), case.rsplit(", ", 1)
    if name in OPTIMIZERS:
        return _set_up_optimizer(library, runner, name, size)
    make, small, large = LAYERS[name]
    module = _fill_weights(library, make(library.nn))

    def tensor(shape, seed):
        if len(shape) < 4 or runner == "PyTorch, other settings":
            return library.tensor(make_random_array(shape, seed))
        return library.tensor(make_random_array(shape, seed).transpose(0, 2, 3, 1).copy()).permute(0, 3, 1, 2).detach()

    x = tensor(small if size == "small" else large, 0).requires_grad_()
    grad = tensor(tuple(module(x).shape), 1)
    finish = getattr(library, "synchronize", lambda: None)

    def run_both_passes():
        x.grad = None
        module.zero_grad()
        y = module(x)
        y.backward(grad)
        finish()
        return x.grad

    return run_both_passes


def _set_up_optimizer(library, runner, name, size):
    make, small, large = OPTIMIZERS[name]
    shapes = small if size == "small" else large
    parameters = [library.nn.Parameter(library.tensor(make_random_array(shape))) for shape in shapes]
    for parameter in parameters:
        parameter.grad = library.tensor(make_random_array(tuple(parameter.shape), 1))
    optimizer = make(library.optim, parameters)
    if runner == "PyTorch, other settings":
        optimizer.param_groups[0]["fused" if "fused" in optimizer.defaults else "foreach"] = True

    def step():
        optimizer.step()
        return parameters[0]

    return step
