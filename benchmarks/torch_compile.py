"""Times `torch.compile(backend="lamina")` against channels-last eager PyTorch and Inductor, and prints Markdown tables.

Each runner has a new process for each network, and the runners take turns. Their inference outputs must agree.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

from benchmarks.compare.timing import TUNED_ALLOCATOR

NETWORKS = {
    "resnet18": "torchvision",
    "resnet50": "timm",
    "vgg11_bn": "torchvision",
    "densenet121": "torchvision",
    "resnext50_32x4d": "timm",
    "regnety_008": "timm",
    "mobilenet_v2": "torchvision",
    "mobilenetv3_large_100": "timm",
    "efficientnet_b0": "timm",
    "convnext_atto": "timm",
    "unet": "segmentation_models_pytorch",
}
SECTIONS = ("train", "infer", "memory")
UNPAUSED = "lamina, OpenMP not paused"
_CLASS_COUNT = 10
_COOLDOWN_SECONDS = 0.1  # for the last runner's threads to stop spinning
_MAX_RELATIVE_ERROR = 1e-3
_run_step = None  # in a runner's process


def create_model(name):
    import torch

    torch.manual_seed(0)
    package = __import__(NETWORKS[name])
    if name == "unet":
        model = package.Unet("resnet34", encoder_weights=None, classes=_CLASS_COUNT)
    elif NETWORKS[name] == "timm":
        model = package.create_model(name, num_classes=_CLASS_COUNT)
    else:
        model = package.models.get_model(name, num_classes=_CLASS_COUNT)
    return model


def set_up_runner(runner, name, is_training, shape):
    """Returns the logits of the first step, and its duration in seconds."""
    global _run_step
    import torch
    import torch._dynamo  # the optimizer imports it anyway

    model, images = create_model(name).train(is_training), torch.randn(shape)
    labels = torch.randint(_CLASS_COUNT, (shape[0], *shape[2:]) if name == "unet" else shape[:1])
    if not runner.startswith("lamina"):  # lamina gets the unmodified model and batch
        model, images = model.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)
    if runner == UNPAUSED:
        mock.patch("lamina.dynamo.plans.pause_openmp_threads", lambda plan_cycles: None).start()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    start = time.perf_counter()
    forward = model if runner == "eager" else torch.compile(model, backend=runner.partition(",")[0])

    def run_step():
        with torch.set_grad_enabled(is_training):
            logits = forward(images)
        if is_training:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
        return logits.detach()

    _run_step, logits = run_step, run_step()
    return logits.numpy(), time.perf_counter() - start


def time_round(seconds):
    samples, stop = [], time.perf_counter() + seconds
    while len(samples) < 2 or time.perf_counter() < stop:
        start = time.perf_counter()
        _run_step()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def get_peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def call_runner(process, function, *args):
    time.sleep(_COOLDOWN_SECONDS)
    return process.submit(function, *args).result()


def measure_network(name, section, runners, arguments):
    """Returns {table title: {runner: value}}."""
    shape = arguments.batch_size, 3, arguments.size, arguments.size
    processes, logits, first_seconds = {}, {}, {}
    with contextlib.ExitStack() as stack:
        for runner in runners:
            cache_directory = stack.enter_context(tempfile.TemporaryDirectory())
            environment = {"TORCHINDUCTOR_CACHE_DIR": cache_directory, "TMPDIR": cache_directory}
            if arguments.cold_kernels:
                environment["LAMINA_CACHE"] = cache_directory
            if section != "memory" and not runner.startswith("lamina"):
                environment |= TUNED_ALLOCATOR
            process = processes[runner] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            stack.enter_context(process)
            with mock.patch.dict(os.environ, environment):  # the process starts at the first call
                logits[runner], first_seconds[runner] = call_runner(
                    process, set_up_runner, runner, name, section != "infer", shape
                )
        # Dropout masks depend on the memory format and, in Inductor, on another generator.
        if section == "infer":
            check_agreement(name, logits)
        rounds = [
            {runner: call_runner(process, time_round, arguments.seconds) for runner, process in processes.items()}
            for _ in range(1 if section == "memory" else arguments.rounds)
        ]
        if section == "memory":
            return {"Peak memory in training, MiB": {x: call_runner(processes[x], get_peak_mib) for x in runners}}
    label = "Training" if section == "train" else "Inference"
    tables = {f"{label} step, ms": {x: 1e3 * statistics.median(times[x] for times in rounds) for x in runners}}
    if "inductor" in runners:
        tables[f"{label}, time to the first step, s"] = {x: first_seconds[x] for x in ("lamina", "inductor")}
    return tables


def check_agreement(name, logits):
    for runner, values in logits.items():
        error = np.abs(values - logits["eager"]).max() / np.abs(logits["eager"]).max()
        if not error < _MAX_RELATIVE_ERROR:
            raise SystemExit(f"{runner} disagrees with eager PyTorch on {name}: relative difference {error:.1e}")


def compute_ratio(values):
    return min(value for runner, value in values.items() if not runner.startswith("lamina")) / values["lamina"]


def format_row(name, values):
    return f"| {name} | {' | '.join(f'{value:,.1f}' for value in values.values())} | {compute_ratio(values):.2f} |"


def print_table(title, rows):
    runners, ratios = list(next(iter(rows.values()))), list(map(compute_ratio, rows.values()))
    print(f"\n| {title} | {' | '.join(runners)} | Best peer / lamina |\n|---|{'---:|' * (len(runners) + 1)}")
    print(*[format_row(name, values) for name, values in rows.items()], sep="\n")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}.\n", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_compile", description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="default: all")
    parser.add_argument("--only", nargs="+", choices=NETWORKS, default=list(NETWORKS), metavar="NETWORK")
    parser.add_argument("--no-inductor", action="store_true", help="compare with eager PyTorch alone")
    parser.add_argument("--cold-kernels", action="store_true", help="also start with an empty lamina kernel cache")
    parser.add_argument("--unpaused", action="store_true", help="add a runner that lets OpenMP's workers spin")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=224, help="of the images, in pixels")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="minimum duration of a round")
    arguments = parser.parse_args()
    for section in arguments.sections or SECTIONS:
        runners = ["lamina", "eager"]
        if section != "memory":
            runners += [UNPAUSED] * arguments.unpaused + ["inductor"] * (not arguments.no_inductor)
        tables = {}
        for name in arguments.only:
            for title, values in measure_network(name, section, runners, arguments).items():
                tables.setdefault(title, {})[name] = values
                print(f"{title}: {format_row(name, values)}", flush=True)
        for title, rows in tables.items():
            print_table(title, rows)


if __name__ == "__main__":
    main()
