"""Times `lamina train` as a whole process, beside another source tree of lamina or a peer's script.

    python benchmarks/time_to_accuracy.py ../shared/data/trashnet --baseline ../old/src --time-factor 2
    python benchmarks/time_to_accuracy.py ../shared/data/trashnet --baseline ../old/src --train-count 250
    python benchmarks/time_to_accuracy.py ../shared/data/trashnet --peer photos --fastai fastai-env/bin/python
    python benchmarks/time_to_accuracy.py /usr/share/datasets/fashion-mnist --peer fashion --seeds 0 --time 10m

Options that this script does not know go to `lamina train`. Run it on an idle machine.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

# With these, PyTorch's freed buffers stay in the process, which is its best case.
PEER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
LAMINA = [sys.executable, "-c", "from lamina.cli import main; main()"]
PEERS = str(Path(__file__).with_name("pytorch_training.py"))
SOURCE = Path(__file__).parents[1] / "src"


def time_command(command: list[str], environment: dict[str, str]) -> tuple[float, float]:
    """The seconds that a command takes, and the accuracy in the JSON that it prints."""
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment, check=True)
    return time.perf_counter() - start, json.loads(done.stdout)["accuracy"]


def time_lamina(source: Path, data: Path, options: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [*LAMINA, "train", str(data), "--out", out, "--json", "--quiet", *options]
        return time_command(command, {"PYTHONPATH": str(source)})


def copy_subset(data: Path, train_count: int, destination: Path) -> Path:
    """Copies a fixed random sample of the files in `train/CLASS`, and all files of the other splits."""
    paths = sorted(data.glob("train/*/*"))
    omitted = set(paths) - set(random.Random(0).sample(paths, train_count))
    return shutil.copytree(
        data, destination, ignore=lambda parent, names: [name for name in names if Path(parent, name) in omitted]
    )


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--baseline", type=Path, metavar="SRC", help="also time the lamina in this src directory")
    parser.add_argument("--time-factor", type=float, help="also run with --time at this multiple of the baseline's")
    parser.add_argument("--train-count", type=int, help="use only this many files of DATA/train")
    parser.add_argument("--peer", choices=["photos", "fashion"], help="also time this tuned PyTorch script")
    parser.add_argument("--fastai", metavar="PYTHON", help="also time fastai on photos, with this interpreter")
    arguments, options = parser.parse_known_args()
    if arguments.time_factor and not arguments.baseline:
        parser.error("--time-factor needs --baseline")
    return arguments, options


def run_benchmark(data: Path, arguments: argparse.Namespace, options: list[str]) -> None:
    results: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def record_result(name: str, seed: str, result: tuple[float, float]) -> None:
        results[name].append(result)
        print(f"{name:8} seed {seed}  {result[0]:6.1f} s  {result[1]:.2%}", flush=True)

    sources = {"baseline": arguments.baseline, "lamina": SOURCE} if arguments.baseline else {"lamina": SOURCE}
    peers = {"PyTorch": [sys.executable, PEERS, arguments.peer]} if arguments.peer else {}
    peers |= {"fastai": [arguments.fastai, PEERS, "fastai"]} if arguments.fastai else {}
    for source in sources.values():  # so that no run compiles the kernels
        subprocess.run(
            [*LAMINA, "compile"], stdout=sys.stderr, env=os.environ | {"PYTHONPATH": str(source)}, check=True
        )
    for seed in map(str, arguments.seeds):
        for name, source in sources.items():
            record_result(name, seed, time_lamina(source, data, [*options, "--seed", seed]))
        if arguments.time_factor:
            limit = f"{arguments.time_factor * results['baseline'][-1][0]:.0f}s"
            record_result("--time", seed, time_lamina(SOURCE, data, [*options, "--seed", seed, "--time", limit]))
        for name, command in peers.items():
            record_result(name, seed, time_command([*command, str(data), seed], PEER_ENVIRONMENT))
    means = {name: [fmean(column) for column in zip(*runs, strict=True)] for name, runs in results.items()}
    reference = next(iter(means))
    for name, (seconds, accuracy) in means.items():
        print(f"{name:8} mean    {seconds:6.1f} s  {accuracy:.2%}  {seconds / means[reference][0]:.2f} x {reference}")


def main() -> None:
    arguments, options = parse_arguments()
    with tempfile.TemporaryDirectory() as directory:
        data = arguments.data
        if arguments.train_count:
            data = copy_subset(data, arguments.train_count, Path(directory, data.name))
        run_benchmark(data, arguments, options)


if __name__ == "__main__":
    main()
