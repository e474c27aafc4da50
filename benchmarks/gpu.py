"""Verifies and times training steps, inference and a whole run on a GPU, offline. PyTorch is the peer if installed.

    python -m benchmarks.gpu
    python -m benchmarks.gpu --device xla --batch 2 --steps 1 --networks vgg-small --precisions defaults --epochs 1

The second line tries the script itself without a GPU; its times mean nothing.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.compare.networks import NETWORKS
from benchmarks.compare.runners import build_network, import_library, make_random_array

BATCHES = {"resnet18": 256, "resnet50": 128, "vgg-small": 512}
# How far the first scores, the first losses and the head's first update may be from the reference in float32.
# With "defaults", neither library's flags or memory format are set.
TOLERANCES = {"bfloat16": 2e-1, "defaults": 5e-2, "tf32": 5e-2, "float32": 2e-3}
TARGET_RATIOS = {"eager": 1.5, "compiled": 1.0}  # of the peer's step time over lamina's
WARM_UP, ROUNDS = 3, 5


class Outcome(NamedTuple):
    results: dict
    first_seconds: float  # of the warm-up, which includes compiling
    step_seconds: float = np.nan
    inference_seconds: float = np.nan
    device_name: str = ""


def _read_tensor(tensor):
    return np.array(tensor.detach().float().cpu().numpy())


def _time_calls(function, call_count):
    """Returns the median seconds per call. Reading the last result of a round waits for the device."""
    durations = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(call_count):
            result = function()
        _read_tensor(result)
        durations.append((time.perf_counter() - start) / call_count)
    return statistics.median(durations)


def _measure_network(runner, name, precision, options, is_timed=True):
    """Every call uploads its batch, in both libraries from pageable memory unless `options.pin_memory`."""
    library, is_tuned = import_library(runner), precision != "defaults"
    is_on_cpu = runner == "lamina-cpu" or (runner != "lamina" and options.device == "xla")
    device = "cpu" if is_on_cpu else options.device
    kind = device.partition(":")[0]
    if is_tuned:
        library.backends.cudnn.benchmark = True
        library.backends.cudnn.allow_tf32 = library.backends.cuda.matmul.allow_tf32 = precision != "float32"
    forward = module = build_network(library, name, channels_last=is_tuned).to(device)
    if runner == "compiled":
        forward = library.compile(module, mode=options.compile_mode)
    optimizer = library.optim.SGD(module.parameters(), lr=1e-3, momentum=0.9, fused=is_tuned or None)
    _, channels, size, _ = NETWORKS[name].shape
    batch, size = options.batch or BATCHES[name], options.size or size
    images = library.tensor(make_random_array((batch, channels, size, size)))
    images = images.to(memory_format=library.channels_last) if is_tuned else images
    labels = library.tensor(np.arange(batch) % 10)
    if options.pin_memory and kind == "cuda":
        images, labels = images.pin_memory(), labels.pin_memory()

    def compute_scores():
        with library.autocast(kind, dtype=library.bfloat16, enabled=precision == "bfloat16"):
            return forward(images.to(device, non_blocking=True))

    def run_step():
        scores = compute_scores()
        loss = library.nn.functional.cross_entropy(scores.float(), labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return scores, loss

    head = list(module.parameters())[-2]
    before, start = _read_tensor(head), time.perf_counter()
    results = {"scores": _read_tensor(run_step()[0]), "update": _read_tensor(head) - before}
    results["losses"] = np.array([_read_tensor(run_step()[1]) for _ in range(WARM_UP)])
    first_seconds = time.perf_counter() - start
    if not is_timed:
        return Outcome(results, first_seconds)
    step_seconds = _time_calls(lambda: (run_step(), head)[1], options.steps)
    module.eval()
    with library.no_grad():
        _read_tensor(compute_scores())
        # Each batch's scores are read, as a caller would, so that lazy evaluation can skip none.
        inference_seconds = _time_calls(lambda: compute_scores().cpu(), options.steps)
    device_name = library.cuda.get_device_name(device) if kind == "cuda" else "no GPU"
    return Outcome(results, first_seconds, step_seconds, inference_seconds, device_name)


def _measure_run(device, epochs):
    """Returns the seconds and the accuracy of `lamina train` on the embedded digits."""
    start = time.perf_counter()
    from lamina.training import run_training

    with tempfile.TemporaryDirectory() as directory:
        result = run_training(out=Path(directory, "run"), device=device, epochs=epochs, quiet=True)
    return time.perf_counter() - start, result.summary["accuracy"]


def _run_in_new_process(deadline, function, *arguments):
    """Neither library releases its device memory. Raises multiprocessing.TimeoutError at `deadline`."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(max(deadline - time.monotonic(), 0))


def _compute_error(outcome, reference):
    gaps = [np.linalg.norm(outcome.results[name] - x) / np.linalg.norm(x) for name, x in reference.results.items()]
    return float(np.max(gaps))


def _print_row(name, precision, runner, outcome, error, ours):
    ratio = outcome.step_seconds / ours.step_seconds
    target = f" (target {TARGET_RATIOS[runner]})" if runner in TARGET_RATIOS else ""
    cells = [name, precision, runner, f"{error:.1e}", f"{outcome.first_seconds:.1f}"]
    cells += [f"{1e3 * outcome.step_seconds:.2f}", f"{ratio:.2f}{target}", f"{1e3 * outcome.inference_seconds:.2f}"]
    cells += [f"{outcome.inference_seconds / ours.inference_seconds:.2f}", outcome.device_name]
    print(f"| {' | '.join(cells)} |", flush=True)


def _compare_networks(options, deadline):
    """Prints a row per measurement, and yields a description of each result that is outside its tolerance."""
    print("| Network | Precision | Runner | Error | Warm-up, s | Step, ms | Ratio | Inference, ms | Ratio | Device |")
    print("|---" * 10 + "|")
    references = {}
    for precision in options.precisions:
        for name in options.networks:
            if name not in references:
                arguments = "eager" if options.peers else "lamina-cpu", name, "float32", options, False
                references[name] = _run_in_new_process(deadline, _measure_network, *arguments)
            tolerance, outcomes = TOLERANCES[precision], {}
            for runner in ("lamina", *options.peers):
                outcomes[runner] = _run_in_new_process(deadline, _measure_network, runner, name, precision, options)
                error = _compute_error(outcomes[runner], references[name])
                _print_row(name, precision, runner, outcomes[runner], error, outcomes["lamina"])
                if runner == "eager":  # a deep untrained network magnifies rounding, so its error sets the scale too
                    tolerance = max(tolerance, 2 * error)
            for runner, outcome in outcomes.items():
                if not _compute_error(outcome, references[name]) <= tolerance:
                    yield f"{name} in {precision} ({runner})"


def _parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_peers = list(TARGET_RATIOS) if importlib.util.find_spec("torch") else []
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--networks", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--peers", nargs="*", choices=TARGET_RATIOS, default=default_peers)
    parser.add_argument("--compile-mode", default="default", help="torch.compile's mode")
    parser.add_argument("--pin-memory", action="store_true", help="call pin_memory(), which only PyTorch acts on")
    parser.add_argument("--batch", type=int, help=f"default: {BATCHES}")
    parser.add_argument("--size", type=int, help="of the images; default: each network's own")
    parser.add_argument("--steps", type=int, default=10, help=f"in each of {ROUNDS} timed rounds")
    parser.add_argument("--epochs", type=int, help="of the whole run; default: the recipe's; 0 to skip it")
    parser.add_argument(
        "--timeout", type=float, default=470, help="seconds, after which the remaining rows are skipped"
    )
    return parser.parse_args()


def main():
    options, failures = _parse_options(), []
    deadline = time.monotonic() + options.timeout
    try:
        for device in (options.device, "cpu") if options.epochs != 0 else ():
            seconds, accuracy = _run_in_new_process(deadline, _measure_run, device, options.epochs)
            print(f"lamina train --device {device}: {seconds:.1f} s, accuracy {accuracy:.2%}\n", flush=True)
        for failure in _compare_networks(options, deadline):
            failures.append(failure)
    except multiprocessing.TimeoutError:
        print(f"\nStopped at --timeout {options.timeout:g}. Select the other rows with --networks and --precisions.")
    if failures:
        sys.exit(f"Too far from the float32 reference, so their times are invalid: {', '.join(failures)}")


if __name__ == "__main__":
    main()
