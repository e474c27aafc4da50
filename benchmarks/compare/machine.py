"""What this machine could do at best, and how long lamina's commands take to start."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

from benchmarks.compare.networks import NETWORKS


def has_avx512():
    from lamina.backends.cpu.isa import CODEGEN_ISA

    return CODEGEN_ISA.lanes == 16


def _measure_bandwidth():
    """Of a sum of two arrays far larger than the caches."""
    import lamina

    a, b = [lamina.tensor(np.ones(1 << 25, np.float32)) for _ in range(2)]

    def add():
        total = a + b
        lamina.synchronize()
        return total

    return 3 * 4 * a.numel() / min(timeit.repeat(add, number=1, repeat=10))


def measure_limits():
    """A training step's time if its arithmetic, or its memory traffic, ran at this machine's measured peak."""
    import lamina
    from benchmarks.compare import runners

    profiles = {}
    for name in NETWORKS:
        step = runners.train("lamina", name)
        step()
        with lamina.profile() as profiles[name]:
            step()
    bandwidth, peak = _measure_bandwidth(), max(profile.peak_flops for profile in profiles.values())
    rows = {
        name: {
            "direct arithmetic": 2e3 * sum(x.macs for x in profile.steps) / peak,
            "arithmetic as planned": 2e3 * sum(x.planned_macs for x in profile.steps) / peak,
            "memory traffic": 1e3 * sum(x.nbytes for x in profile.steps) / bandwidth,
        }
        for name, profile in profiles.items()
    }
    return {"GFLOP/s": peak / 1e9, "GB/s": bandwidth / 1e9, "networks": rows}


def _time_process(*arguments, repeats=7, **environment):
    samples, environment = [], environment | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, check=True)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def measure_start_up():
    from PIL import Image

    with tempfile.TemporaryDirectory() as directory:
        photo = Path(directory, "photo.jpg")
        Image.effect_mandelbrot((1024, 768), (-2, -1, 1, 1), 50).convert("RGB").save(photo)
        return {
            "`import lamina`": _time_process("-c", "import lamina"),
            "`from lamina import nn, optim, models`": _time_process("-c", "from lamina import nn, optim, models"),
            "`lamina --help`": _time_process("-m", "lamina", "--help"),
            "`lamina predict resnet18 photo.jpg`": _time_process("-m", "lamina", "predict", "resnet18", photo),
            "`lamina compile`, cold cache": _time_process("-m", "lamina", "compile", repeats=1, LAMINA_CACHE=directory),
        }
