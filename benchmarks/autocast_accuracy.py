"""Trains one network on Fashion-MNIST in float32 and under autocast, and compares accuracies over seeds.

    python benchmarks/autocast_accuracy.py /usr/share/datasets/fashion-mnist

NUMBA_CPU_FEATURES=+avx2,+avx512bf16 asks for the bfloat16 kernels on a CPU without their instruction. The default
network would show nothing, since its layers all stay float32, so this one is made of strided and 1x1 convolutions.
"""

import sys
import tempfile
from statistics import fmean, stdev

import lamina
from lamina import nn


def build_network():
    layers = [(1, 64, 3, 2), (64, 64, 2, 2), (64, 64, 1, 1), (64, 128, 3, 2), (128, 128, 1, 1)]
    units = [
        (nn.Conv2d(a, b, kernel, stride, (kernel - 1) // 2, bias=False), nn.BatchNorm2d(b), nn.ReLU())
        for a, b, kernel, stride in layers
    ]
    return nn.Sequential(*[layer for unit in units for layer in unit], nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


def measure_accuracy(data, precision, seed):
    lamina.manual_seed(seed)
    with tempfile.TemporaryDirectory() as out:
        options = {"epochs": 2, "optimizer": "adamw", "precision": precision, "seed": seed, "out": out, "quiet": True}
        return lamina.train(data, model=build_network(), **options).evaluate(data).accuracy


if __name__ == "__main__":
    for precision in ("fp32", "bf16"):
        scores = [measure_accuracy(sys.argv[1], precision, seed) for seed in range(3)]
        each = ", ".join(f"{score:.2%}" for score in scores)
        print(f"{precision}: {each}; mean {fmean(scores):.2%}, deviation {stdev(scores):.2%}", flush=True)
