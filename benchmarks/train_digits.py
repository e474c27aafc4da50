"""Times `lamina train` on the digits as whole processes, and scores each model on MNIST's 10,000 test digits.

python -m benchmarks.train_digits FOLDER_OF_MNIST_IDX_FILES
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def run_lamina(*arguments, cache):
    command, environment = [sys.executable, "-m", "lamina", *arguments, "--json"], os.environ | {"LAMINA_CACHE": cache}
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def main(mnist):
    runs = {"no arguments, cold cache": [], "no arguments, warm cache": []}
    runs |= {
        f"lenet on all of MNIST, seed {seed}": [mnist, "--model", "lenet", "--seed", str(seed)] for seed in range(5)
    }
    with tempfile.TemporaryDirectory() as directory:
        for title, arguments in runs.items():
            start = time.perf_counter()
            model = run_lamina("train", *arguments, "--out", Path(directory, title), cache=directory)["model"]
            seconds = time.perf_counter() - start
            print(
                f"| {title} | {seconds:.1f} | {run_lamina('eval', model, mnist, cache=directory)['accuracy']:.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
