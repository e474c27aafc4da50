"""Times `lamina train` with default settings on multi-label or regression data, beside a PyTorch fine-tune.

    python benchmarks/tasks.py multilabel ../shared/data/scenes
    python benchmarks/tasks.py regression ../shared/data/elpv

DATA has a labels.csv with three columns: the file, the tags or the value, and train or test. Each time is that of a
whole process. Options that this script does not know go to `lamina train`. Run it on an idle machine.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from time_to_accuracy import LAMINA, PEER_ENVIRONMENT

METRICS = {"multilabel": "mean_average_precision", "regression": "mae"}
EPOCHS, BATCH_SIZE, SIDE = 4, 32, 224


def train_peer(task: str, root: Path, seed: int) -> float:
    """resnet18.tv_in1k on all training images: decoded once, channels-last, AdamW one-cycle, horizontal flips."""
    import numpy as np
    import torch
    from PIL import Image
    from pytorch_training import load_resnet18
    from torch.nn import functional as F

    torch.manual_seed(seed)
    with (root / "labels.csv").open(newline="", encoding="utf-8") as file:
        names, cells, splits = zip(*list(csv.reader(file))[1:], strict=True)
    if task == "regression":
        targets, compute_loss = torch.tensor([[float(cell)] for cell in cells]), F.l1_loss
    else:
        tags = sorted({tag for cell in cells for tag in cell.split()})
        targets = torch.tensor([[float(tag in cell.split()) for tag in tags] for cell in cells])
        compute_loss = F.binary_cross_entropy_with_logits
    train, test = (torch.tensor([split == name for split in splits]).nonzero()[:, 0] for name in ("train", "test"))

    def load_image(name):
        return np.asarray(Image.open(root / name).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        pixels = torch.from_numpy(np.stack(list(pool.map(load_image, names))))
    mean, std = torch.tensor([0.485, 0.456, 0.406]) * 255, torch.tensor([0.229, 0.224, 0.225]) * 255

    def normalize_images(images):
        return ((images - mean) / std).permute(0, 3, 1, 2)

    network = load_resnet18()
    network.fc = torch.nn.Linear(512, targets.shape[1])
    network.to(memory_format=torch.channels_last)
    groups = [{"params": network[:-1].parameters(), "lr": 3e-4}, {"params": network.fc.parameters(), "lr": 3e-3}]
    optimizer, step_count = torch.optim.AdamW(groups, fused=True), len(train) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [group["lr"] for group in groups], EPOCHS * step_count)
    for _ in range(EPOCHS):
        for indices in train[torch.randperm(len(train))].split(BATCH_SIZE)[:step_count]:
            images = pixels[indices]
            images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(2), images)
            loss = compute_loss(network(normalize_images(images)), targets[indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    with torch.inference_mode():
        outputs = torch.cat([network.eval()(normalize_images(pixels[rows])) for rows in test.split(BATCH_SIZE)])
    if task == "regression":
        return F.l1_loss(outputs, targets[test]).item()
    hits = targets[test].gather(0, outputs.argsort(0, descending=True))
    precisions = hits.cumsum(0) / torch.arange(1, len(test) + 1)[:, None]
    return ((precisions * hits).sum(0) / hits.sum(0)).nanmean().item()


def time_command(command: list[str], metric: str, environment: dict[str, str]) -> tuple[float, float]:
    """Returns the seconds that `command` takes, and `metric` from the JSON that it prints."""
    start = time.perf_counter()
    process = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment, check=True)
    return time.perf_counter() - start, json.loads(process.stdout)[metric]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("task", choices=METRICS)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--peer-seeds", type=int, default=1, help="the peer is slow, so it can have fewer, or 0")
    parser.add_argument("--run-peer", type=int, metavar="SEED", help="train only the peer, and print its score")
    arguments, options = parser.parse_known_args()
    task, data, metric = arguments.task, arguments.data, METRICS[arguments.task]
    if arguments.run_peer is not None:
        print(json.dumps({metric: train_peer(task, Path(data), arguments.run_peer)}))
        return

    def time_lamina(*extra_options: str) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as out:
            return time_command([*LAMINA, "train", data, "--out", out, "--json", "--quiet", *extra_options], metric, {})

    def time_peer(seed: str) -> tuple[float, float]:
        return time_command([sys.executable, __file__, task, data, "--run-peer", seed], metric, PEER_ENVIRONMENT)

    print("Warming the caches of kernels, weights and files", file=sys.stderr)
    time_lamina("--epochs", "1")
    mean_seconds = []
    for name, seed_count in ("lamina", arguments.seeds), ("PyTorch", arguments.peer_seeds):
        durations = []
        for seed in map(str, range(seed_count)):
            seconds, score = time_lamina("--seed", seed, *options) if name == "lamina" else time_peer(seed)
            durations.append(seconds)
            print(f"{name:8} seed {seed}  {seconds:6.1f} s  {metric} {score:.4f}", flush=True)
        mean_seconds += [fmean(durations)] if durations else []
    if len(mean_seconds) == 2:
        print(f"lamina takes {mean_seconds[0] / mean_seconds[1]:.2f} of PyTorch's time")


if __name__ == "__main__":
    main()
