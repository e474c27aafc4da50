"""Benchmarks two MPI ranks against one process and against PyTorch's DistributedDataParallel, and prints the tables.

    python -m benchmarks.distributed

Every configuration has two cores and the same global batch. They alternate, so that drift favors nobody. Run it
on an idle machine with the `mpi` and `oracle` extras.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.compare import runners
from benchmarks.compare.networks import NETWORKS
from benchmarks.compare.timing import TUNED_ALLOCATOR

ALONE, RANKS, TORCH_ALONE, TORCH_RANKS = CONFIGURATIONS = (
    "lamina, 1 process",
    "lamina, 2 ranks",
    "PyTorch, 1 process",
    "PyTorch DDP, 2 ranks",
)
NAMES = "resnet20", "vgg-small"
MACHINES, GIGABITS = (8, 64), (1, 10, 100)
LATENCY = 50e-6  # seconds for a small message
STATUS_SYNC_COUNT = 4  # small sums in a step of `lamina train`
AGREEMENT = 1e-3


def make_step_function(library, name, wrap_module, rank, ranks):
    """A function that takes one training step on this rank's rows, and returns their loss."""
    shape = NETWORKS[name].shape
    rows = slice(rank * shape[0] // ranks, (rank + 1) * shape[0] // ranks)
    net = wrap_module(runners.build_network(library, name))
    optimizer = library.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)
    images, labels = (
        runners.make_input_factory(library, runners.make_random_array(shape)[rows]),
        (np.arange(shape[0]) % 10)[rows],
    )

    def step():
        loss = library.nn.functional.cross_entropy(net(images()), library.tensor(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def serve_requests(configuration, directory):
    """One process of a configuration. Rank 0 reads orders from standard input, and answers each with a line."""
    import lamina

    library, (rank, ranks) = runners.import_library(configuration), (0, 1)
    if configuration in (RANKS, TORCH_RANKS):
        rank, ranks = lamina.distributed.get_rank(), lamina.distributed.get_world_size()
    options = {}
    if configuration == TORCH_RANKS:
        library.distributed.init_process_group("gloo", Path(directory, "store").as_uri(), rank=rank, world_size=ranks)
        options = {"gradient_as_bucket_view": True, "static_graph": True, "forward_sync_buffers": False}  # its fastest

    def wrap_module(net):
        return library.nn.parallel.DistributedDataParallel(net, **options) if ranks > 1 else net

    steps = {name: make_step_function(library, name, wrap_module, rank, ranks) for name in NAMES}
    while True:
        order = [None if rank else json.loads(sys.stdin.readline() or "null")]
        if ranks > 1:
            library.distributed.broadcast_object_list(order)
        if order[0] is None:
            break
        name, count = order[0]
        durations = []
        for _ in range(count):
            start = time.perf_counter()
            loss = steps[name]()
            durations.append(time.perf_counter() - start)
        if not rank:
            print(json.dumps({"durations": durations, "loss": loss}), flush=True)
    if ranks > 1:
        library.distributed.destroy_process_group()


@contextlib.contextmanager
def start_configuration(configuration, directory):
    """Yields a function that has the configuration take some steps."""
    command = [sys.executable, "-m", "benchmarks.distributed", "--serve", configuration, directory]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    if configuration in (RANKS, TORCH_RANKS):
        command = [shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec", "-n", "2", *command]
        environment |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    if configuration in (TORCH_ALONE, TORCH_RANKS):
        environment |= TUNED_ALLOCATOR
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1], **pipes) as process:

        def send_request(name, count):
            time.sleep(0.06)  # for the last configuration's threads to stop spinning
            print(json.dumps([name, count]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{configuration} has failed."))

        yield send_request


def measure_steps(seconds):
    """Each configuration's median step time, by network. The warm-up steps also check the loss against PyTorch's."""
    times = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        configurations = {
            configuration: stack.enter_context(start_configuration(configuration, directory))
            for configuration in CONFIGURATIONS
        }
        for name in NAMES:
            first = {configuration: send_request(name, 3) for configuration, send_request in configurations.items()}
            if not math.isclose(first[RANKS]["loss"], first[TORCH_RANKS]["loss"], rel_tol=AGREEMENT):
                sys.exit(f"On {name}, the losses after two updates differ: {first}")
            round_times, stop = {configuration: [] for configuration in CONFIGURATIONS}, time.perf_counter() + seconds
            while not round_times[ALONE] or time.perf_counter() < stop:
                for configuration, send_request in configurations.items():
                    count = 2 + round(0.5 / first[configuration]["durations"][-1])
                    round_times[configuration].append(median(send_request(name, count)["durations"][1:]))
            times[name] = {configuration: median(samples) for configuration, samples in round_times.items()}
    return times


def count_bytes_per_step(name):
    from lamina import models
    from lamina.nn.parallel import get_running_statistics

    net = models.create(name)
    return sum(4 * value.numel() for value in (*net.parameters(), *get_running_statistics(net)))


def estimate_efficiency(compute, size, machines, gigabits):
    """A reduce-scatter and an all-gather, none of it overlapped with computing."""
    transfer = 2 * (machines - 1) / machines * size * 8 / (gigabits * 1e9)
    return compute / (compute + transfer + (STATUS_SYNC_COUNT + 2) * math.log2(machines) * LATENCY)


def print_table(header, rows):
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(row)} |")
    print()


def print_report(times):
    print("Milliseconds a step, for a global batch of 128 on two cores:\n")
    print_table(
        ["Network", *CONFIGURATIONS],
        [
            [name, *[f"{1e3 * row[configuration]:.1f}" for configuration in CONFIGURATIONS]]
            for name, row in times.items()
        ],
    )
    print(
        "A model, not a measurement: the efficiency if each machine is like this one and takes 128 images a step, "
        f"with {1e6 * LATENCY:.0f} microseconds of latency and no overlap.\n"
    )
    rows = []
    for name, row in times.items():
        size = count_bytes_per_step(name)
        for machines in MACHINES:
            efficiencies = [f"{estimate_efficiency(row[ALONE], size, machines, gigabits):.0%}" for gigabits in GIGABITS]
            rows.append([name, f"{1e3 * row[ALONE]:.1f} ms", f"{size / 1e6:.2f} MB", str(machines), *efficiencies])
    print_table(["Network", "Compute", "Summed a step", "Machines", *[f"{speed} Gbit/s" for speed in GIGABITS]], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=40, help="how long to time each network")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve_requests:
        serve_requests(*arguments.serve_requests)
    else:
        print_report(measure_steps(arguments.seconds))
