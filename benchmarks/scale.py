"""Runs each job at its usual size and at ten times that, to show that time is linear and memory bounded.

python -m benchmarks.scale [WORD ...]

Words choose the cases whose names contain them. Each case has a process of its own, whose imports are not timed. The
images and the network are tiny, so that lamina's bookkeeping is what counts, and not the arithmetic.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from benchmarks import inputs

SIDE = 8
PHOTOS, CLASSES, FILES, DEPTHS = (2_500, 25_000), (100, 1_000), (10_000, 100_000), (101, 1_001)
TINY = "--width 4 --epochs 1 --quiet"


def make_deep_classifier(depth):
    from lamina import Classifier, models
    from lamina.data import Preprocessing

    module = models.PreActResNet(depth=depth, bottleneck=True)
    return Classifier(module, range(10), Preprocessing((SIDE, SIDE)))


def prepare_training(depth):
    import lamina
    from lamina.nn import functional as F

    module = make_deep_classifier(depth).module
    optimizer = lamina.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)

    def run():
        for _ in range(3):
            loss = F.cross_entropy(module(lamina.randn(4, 3, SIDE, SIDE)), lamina.arange(4))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()

    return run


def prepare_saving(depth):
    classifier = make_deep_classifier(depth)
    return lambda: classifier.save(f"saved{depth}.safetensors")


def prepare_loading(depth):
    import lamina

    return lambda: lamina.load(f"resnet{depth}.safetensors")


# A name, the two sizes, and a command line or a function of the size that gives the work to time.
CASES = {
    "photos: check": (PHOTOS, "check photos{0}"),
    "photos: check a labels CSV": (PHOTOS, "check photos{0}/table.csv"),
    "photos: train": (PHOTOS, "train photos{0} " + TINY),
    "photos: eval": (PHOTOS, "eval classes10.safetensors photos{0} --csv scores{0}.csv"),
    "classes: train, with the report": (CLASSES, "train classes{0} " + TINY),
    "classes: eval": (CLASSES, "eval classes{0}.safetensors classes{0}"),
    "files: predict": (FILES, "predict classes10.safetensors inbox{0} --json"),
    "layers: three training steps": (DEPTHS, prepare_training),
    "layers: save": (DEPTHS, prepare_saving),
    "layers: load": (DEPTHS, prepare_loading),
    "layers: summary": (DEPTHS, "summary resnet{0}.safetensors"),
    "layers: export": (DEPTHS, "export resnet{0}.safetensors resnet{0}.onnx"),
}


def write_inputs(names):
    """Only those that the chosen cases read. It also fills the kernel cache."""
    from lamina import Classifier, nn
    from lamina.data import Preprocessing

    kinds = {name.partition(":")[0] for name in names}
    for count in (10, *CLASSES):
        module = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(36, count))
        classifier = Classifier(module, [f"class{label}" for label in range(count)], Preprocessing((SIDE, SIDE)))
        classifier.save(f"classes{count}.safetensors")
    classifier.predict(inputs.make_images(1, 1, SIDE)[0])
    for count in PHOTOS if kinds & {"photos", "files"} else ():
        inputs.write_photos(Path(f"photos{count}"), count, 10, SIDE)
        inputs.write_labels(Path(f"photos{count}"))
    for count in FILES if "files" in kinds else ():
        inputs.write_flat_directory(Path(f"inbox{count}"), count, Path(f"photos{PHOTOS[0]}"))
    for count in CLASSES if "classes" in kinds else ():
        inputs.write_photos(Path(f"classes{count}"), 5 * count, count, SIDE)
    for depth in DEPTHS if "layers" in kinds else ():
        make_deep_classifier(depth).save(f"resnet{depth}.safetensors")


def get_peak_megabytes():
    if sys.platform == "win32":
        return float("nan")  # the standard library does not tell
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def run_command(line):
    from lamina.cli import main

    with Path(os.devnull).open("w", encoding="utf-8") as nowhere, redirect_stdout(nowhere):
        try:
            main(line.split())
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"lamina {line} failed") from None


def measure_case(name, size):
    import lamina.training  # noqa: F401

    workload = CASES[name][1]
    work = partial(run_command, workload.format(size)) if isinstance(workload, str) else workload(size)
    processor, wall = time.process_time(), time.perf_counter()
    work()
    return time.process_time() - processor, time.perf_counter() - wall, get_peak_megabytes()


def run_in_new_process(directory, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.chdir, (directory,)) as pool:
        return pool.submit(function, *arguments).result()


def main():
    names = [name for name in CASES if any(word in name for word in sys.argv[1:] or [""])]
    print("| Case | Size | Processor, s | Wall, s | Peak memory, MB | Growth of processor time |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        run_in_new_process(directory, write_inputs, names)
        for name in names:
            usual = None
            for size in CASES[name][0]:
                processor, wall, memory = run_in_new_process(directory, measure_case, name, size)
                growth, usual = f"{processor / usual:.1f}x" if usual else "", usual or processor
                print(f"| {name} | {size:,} | {processor:.2f} | {wall:.2f} | {memory:.0f} | {growth} |", flush=True)


if __name__ == "__main__":
    main()
