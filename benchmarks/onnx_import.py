"""Times ONNX import and export against ONNX Runtime and OpenVINO, in float32, with random weights.

    python -m benchmarks.onnx_import import [NETWORK...]   # lamina and both peers on PyTorch's files, batch 8 and 1
    python -m benchmarks.onnx_import export [NETWORK...]   # ONNX Runtime on lamina's file and on PyTorch's
    python -m benchmarks.onnx_import load                  # loading and first inference of a ResNet-50 file

Exported files stay in --directory, so a second run needs no PyTorch export.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.compare import runners
from benchmarks.compare.networks import NETWORKS
from benchmarks.compare.timing import compare_runners

# None of these is in lamina's zoo.
IMPORTED_NETWORKS = {
    "mobilenet_v2": "torchvision",
    "mnasnet1_0": "torchvision",
    "shufflenet_v2_x1_0": "torchvision",
    "squeezenet1_1": "torchvision",
    "regnet_y_400mf": "torchvision",
    "inception_v3": "timm",
    "ghostnet_100": "timm",
    "repvgg_a0": "timm",
    "seresnet18": "timm",
    "dla34": "timm",
}
EXPORTED_NETWORKS = [name for name, network in NETWORKS.items() if network.shape[-1] == 224]
_SIZE, _TOLERANCE = 224, 1e-4
_LOAD_PROGRAM = """
import sys, time
start = time.perf_counter()
import lamina, numpy
lamina.freeze(lamina.onnx.load(sys.argv[1]))(numpy.zeros((1, 3, 224, 224), numpy.float32))
print(time.perf_counter() - start)
"""


def _build_foreign_network(name):
    import timm
    import torch
    import torchvision

    torch.manual_seed(0)
    module = timm.create_model(name) if IMPORTED_NETWORKS.get(name) == "timm" else torchvision.models.get_model(name)
    # As after training: no BatchNorm weight is zero, and the running statistics keep the activations in range.
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.25, 0.75)
            torch.nn.init.uniform_(layer.bias, 0.25, 0.75)
    with torch.no_grad():
        module.train()(torch.randn(4, 3, _SIZE, _SIZE))
    return module


def _export_with_pytorch(path, build, shape, options):
    """Each batch size gets a file with fixed shapes, which the peers optimize best."""
    if not path.exists():
        import torch

        with warnings.catch_warnings(action="ignore"):
            arguments = build().eval(), (torch.zeros(shape),), path
            torch.onnx.export(*arguments, dynamo=options.exporter == "dynamo", external_data=False, verbose=False)
    return path


def _prepare_foreign_file(name, batch_size, options):
    path = options.directory / f"{name}-{batch_size}-{options.exporter}.onnx"
    return _export_with_pytorch(path, lambda: _build_foreign_network(name), (batch_size, 3, _SIZE, _SIZE), options)


def run_file(runner, case):
    """`case` has the input's shape, and the file and the runtime of each runner."""
    shape, (path, runtime) = case[0], case[1][runner]
    batch = runners.make_random_array(shape)
    if runtime == "lamina":
        import lamina

        frozen = lamina.freeze(lamina.onnx.load(path))
        return lambda: frozen(batch)
    if runtime == "ONNX Runtime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = os.process_cpu_count()
        session = onnxruntime.InferenceSession(path, options)
        inputs = {session.get_inputs()[0].name: batch}
        return lambda: session.run(None, inputs)[0]
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer([batch], share_inputs=True, share_outputs=True)[0]


def _compare_cases(cases, options):
    """Prints a row for each named case, then the geometric mean and the worst of the ratios."""
    titles = list(next(iter(cases.values()))[1])
    print("| Network |", " | ".join(f"{title}, ms" for title in titles), "| Best other / lamina | Error |")
    specs, ratios = {title: (title, {}) for title in titles}, []
    errors = [_measure_error(case, titles[1]) for case in cases.values()]
    results = compare_runners(f"{__spec__.name}:run_file", cases.values(), specs, options.rounds, options.seconds)
    for name, error, (_, times, _) in zip(cases, errors, results, strict=True):
        ratios.append(min(times[title] for title in titles[1:]) / times["lamina"])
        cells = [name, *(f"{times[title]:.2f}" for title in titles), f"{ratios[-1]:.2f}", f"{error:.0e}"]
        print("|", " | ".join(cells), "|", flush=True)
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}\n")
    if not np.max(errors) <= _TOLERANCE:
        raise SystemExit(f"An output differs by more than {_TOLERANCE} of the largest.")


def _measure_error(case, reference):
    actual, expected = run_file("lamina", case)(), run_file(reference, case)()
    return np.abs(actual - expected).max() / np.abs(expected).max()


def compare_import(options):
    for batch_size in options.batch_sizes:
        cases = {}
        for name in options.networks or IMPORTED_NETWORKS:
            path = _prepare_foreign_file(name, batch_size, options)
            files = {runtime: (path, runtime) for runtime in ("lamina", "ONNX Runtime", "OpenVINO")}
            cases[f"{name}, batch {batch_size}"] = (batch_size, 3, _SIZE, _SIZE), files
        _compare_cases(cases, options)


def compare_export(options):
    """A ratio of at least 0.95 means that lamina's file is within 5% of PyTorch's."""
    import torch

    import lamina

    for batch_size in options.batch_sizes:
        cases = {}
        for name in options.networks or EXPORTED_NETWORKS:
            shape, path = (batch_size, *NETWORKS[name].shape[1:]), options.directory / f"{name}-lamina.onnx"
            lamina.onnx.export(runners.build_network(lamina, name), lamina.zeros(shape), path)
            other_path = options.directory / f"{name}-{batch_size}-{options.exporter}-reference.onnx"
            _export_with_pytorch(other_path, partial(runners.build_network, torch, name, False), shape, options)
            files = {"lamina": (path, "ONNX Runtime"), "PyTorch": (other_path, "ONNX Runtime")}
            cases[f"{name}, batch {batch_size}"] = shape, files
        _compare_cases(cases, options)


def time_loading(options):
    command = [sys.executable, "-c", _LOAD_PROGRAM, _prepare_foreign_file("resnet50", 1, options)]
    _, *seconds = [float(subprocess.check_output(command)) for _ in range(4)]  # the first fills the kernel cache
    print(f"Imports, loading and first inference of ResNet-50 in a new process: {statistics.median(seconds):.2f} s")


def main():
    commands = {"import": compare_import, "export": compare_export, "load": time_loading}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("networks", nargs="*")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 1])
    parser.add_argument("--exporter", choices=["dynamo", "torchscript"], default="dynamo")
    parser.add_argument("--directory", type=Path, default=Path(tempfile.gettempdir(), "lamina-onnx-benchmark"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each runner in each round")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    commands[options.command](options)


if __name__ == "__main__":
    main()
