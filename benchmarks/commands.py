"""Times every command, and the public function behind it, on a small and a large input.

python -m benchmarks.commands [COMMAND ...]

A command is timed as a whole process. A function is timed once in this process, after its libraries are imported and
its model is loaded. Everything is generated: the large model is a ResNet-18 with random weights.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import matplotlib.backends.backend_agg  # noqa: F401
import numpy as np
from PIL import Image

import lamina
import lamina.tasks.onnx_export
import lamina.training
from benchmarks import inputs
from lamina import models, nn
from lamina.backends.cpu.kernel_cache import compile_kernels
from lamina.data import Preprocessing, audit, open_data

CLASSES = 5


class Size(NamedTuple):
    """Its name is also that of its directory of photos, its model file and its one image."""

    name: str
    model: str
    side: int
    photos: int
    photo_side: int
    image_size: tuple[int, int]


SIZES = Size("small", "lenet", 28, 20, 28, (64, 48)), Size("large", "resnet18", 224, 100, 512, (4000, 3000))

# A command line, or None, and a function of the size and its classifier.
CASES = {
    "train": (
        "train {name} --model {model} --no-pretrained --epochs 1 --quiet",
        lambda s, c: lamina.train(s.name, model=s.model, pretrained=False, epochs=1, quiet=True),
    ),
    "eval": ("eval {name}.safetensors {name}", lambda s, c: c.evaluate(s.name)),
    "predict a directory": ("predict {name}.safetensors {name}", lambda s, c: c.predict(s.name)),
    "predict a image": ("predict {name}.safetensors {name}.jpg", lambda s, c: c.predict(f"{s.name}.jpg")),
    "check": ("check {name}", lambda s, c: audit(open_data(s.name))),
    "export": ("export {name}.safetensors out.onnx", lambda s, c: c.export("out.onnx")),
    "summary": ("summary {name}.safetensors", lambda s, c: lamina.summary(c)),
    "explain": ("explain {name}.safetensors {name}.jpg", lambda s, c: lamina.explain(c, f"{s.name}.jpg")),
    "features: filters": ("features {name}.safetensors", lambda s, c: lamina.analysis.first_filters(c)),
    "features: a channel": (
        "features {name}.safetensors --channel 0 --steps 32",
        lambda s, c: lamina.features(c, channel=0, steps=32),
    ),
    "diagnose": ("diagnose {name}.safetensors {name} --images 16", lambda s, c: lamina.diagnose(c, s.name, images=16)),
    "filter": ("filter {name}.jpg", lambda s, c: lamina.filter_image(f"{s.name}.jpg")),
    "load": (None, lambda s, c: lamina.load(f"{s.name}.safetensors")),
    "save": (None, lambda s, c: c.save("out.safetensors")),
    "read_image": (None, lambda s, c: lamina.read_image(f"{s.name}.jpg")),
    "dense_matrix": (None, lambda s, c: lamina.dense_matrix(nn.Conv2d(3, 4, 3), (3, s.side // 7, s.side // 7))),
}
WITHOUT_INPUT = {
    "models": ("models", lambda s, c: [entry.parameters for entry in models.architectures()]),
    "compile, when warm": ("compile", lambda s, c: compile_kernels(None)),
    "help": ("--help", None),
}


def write_inputs(size):
    inputs.write_photos(Path(size.name), size.photos, CLASSES, size.photo_side)
    detail = np.random.default_rng(0).integers(
        0, 256, (size.image_size[1] // 16, size.image_size[0] // 16, 3), np.uint8
    )
    Image.fromarray(detail).resize(size.image_size).save(f"{size.name}.jpg")
    module = models.create(size.model, num_classes=CLASSES, in_channels=3)
    names = [f"class{label}" for label in range(CLASSES)]
    lamina.Classifier(module, names, Preprocessing((size.side, size.side))).save(f"{size.name}.safetensors")


def measure_seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return f"{time.perf_counter() - start:.3f}"


def iterate_cells(line, function, size):
    words = [sys.executable, "-m", "lamina", *(line or "").format(**size._asdict()).split()]
    yield measure_seconds(subprocess.run, words, check=True, capture_output=True) if line else ""
    yield measure_seconds(function, size, lamina.load(f"{size.name}.safetensors")) if function else ""


def main():
    print("| Seconds | Command, small | Function, small | Command, large | Function, large |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        compile_kernels(None)
        for size in SIZES:
            write_inputs(size)
        for name, case in (CASES | WITHOUT_INPUT).items():
            if name.startswith(tuple(sys.argv[1:]) or ""):
                row = [cell for size in (SIZES if name in CASES else SIZES[:1]) for cell in iterate_cells(*case, size)]
                print(f"| {name} | {' | '.join([*row, '', ''][:4])} |", flush=True)
    for size in SIZES:
        print(
            f"\n{size.name.capitalize()}: {size.model} at {size.side} pixels, {size.photos} photos of "
            f"{size.photo_side} pixels a side, and a image of {size.image_size[0]} x {size.image_size[1]}."
        )


if __name__ == "__main__":
    main()
