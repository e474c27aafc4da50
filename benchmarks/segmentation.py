"""Times segmentation as a whole process, for lamina with default settings or for its peer. Prints one row.

    python -m benchmarks.segmentation lamina ../shared/data/camvid
    python -m benchmarks.segmentation peer ../shared/data/camvid
    python -m benchmarks.segmentation peer ../shared/data/camvid --steps 12

The peer is segmentation_models_pytorch's U-Net on an ImageNet ResNet-18, trained for 10 epochs. It reads DATA/train and
DATA/test, each with images/ and masks/ of one size, and DATA/classes.txt. With --steps it times only that many steps,
extrapolates to 10 epochs, and has no score. Other options go to `lamina train`. Run it on an idle machine.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.time_to_accuracy import LAMINA, PEER_ENVIRONMENT

EPOCH_COUNT, BATCH_SIZE, PEAK_LR = 10, 8, 1e-3
WARMUP_STEP_COUNT = 2
IGNORE_INDEX = 255
ENCODER_WEIGHTS = "resnet18.tv_in1k"


def load_split(directory: Path, class_count: int):
    """Returns uint8 images and masks, padded to a multiple of 32. Padding and void are ignored."""
    import numpy as np
    import torch
    from PIL import Image

    paths = sorted((directory / "images").iterdir())
    images = np.stack([Image.open(path).convert("RGB") for path in paths])
    masks = np.stack([Image.open(directory / "masks" / f"{path.stem}.png") for path in paths])
    masks[masks >= class_count] = IGNORE_INDEX
    padding = [(0, 0), *((0, -side % 32) for side in masks.shape[1:])]
    images, masks = np.pad(images, [*padding, (0, 0)], "edge"), np.pad(masks, padding, constant_values=IGNORE_INDEX)
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(masks)


def train_peer(data: Path, seed: int, step_limit: int | None) -> dict[str, float]:
    """Cross-entropy plus Dice, AdamW in one cycle, and random mirroring, in channels-last layout."""
    import segmentation_models_pytorch as smp
    import timm
    import torch

    torch.manual_seed(seed)
    class_count = sum(name != "void" for name in (data / "classes.txt").read_text("utf-8").split())
    images, masks = load_split(data / "train", class_count)
    model = smp.Unet("resnet18", encoder_weights=None, classes=class_count)
    model.encoder.load_state_dict(timm.create_model(ENCODER_WEIGHTS, pretrained=True).state_dict())
    model.to(memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(x).view(3, 1, 1) for x in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    step_count = EPOCH_COUNT * math.ceil(len(images) / BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_LR, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LR, total_steps=step_count)
    dice_loss, durations = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE_INDEX), []
    for indices in (rows for _ in range(EPOCH_COUNT) for rows in torch.randperm(len(images)).split(BATCH_SIZE)):
        start, is_flipped = time.perf_counter(), torch.rand(len(indices)) < 0.5
        inputs, targets = (images[indices] - mean) / std, masks[indices].long()
        inputs[is_flipped], targets[is_flipped] = inputs[is_flipped].flip(-1), targets[is_flipped].flip(-1)
        logits = model(inputs.contiguous(memory_format=torch.channels_last)).contiguous()
        loss = torch.nn.functional.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX)
        optimizer.zero_grad()
        (loss + dice_loss(logits, targets)).backward()
        optimizer.step()
        scheduler.step()
        durations.append(time.perf_counter() - start)
        if step_limit and len(durations) == WARMUP_STEP_COUNT + step_limit:
            return {"estimated_seconds": median(durations[WARMUP_STEP_COUNT:]) * step_count}

    model.eval()
    confusion = torch.zeros(class_count**2, dtype=torch.int64)
    images, masks = load_split(data / "test", class_count)
    with torch.inference_mode():
        for inputs, targets in zip(images.split(BATCH_SIZE), masks.split(BATCH_SIZE), strict=True):
            pairs = targets.long() * class_count + model((inputs - mean) / std).argmax(1)
            confusion += pairs[targets != IGNORE_INDEX].bincount(minlength=class_count**2)
    confusion = confusion.view(class_count, class_count)
    return {"mean_iou": (confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).nanmean().item()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("runner", choices=["lamina", "peer"])
    parser.add_argument("data")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="time only this many of the peer's training steps")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments, options = parser.parse_known_args()
    if arguments.steps if arguments.runner == "lamina" else options:
        parser.error("--steps applies only to the peer, and the options of `lamina train` only to lamina")
    if arguments.child:
        print(json.dumps(train_peer(Path(arguments.data), arguments.seed, arguments.steps)))
        return
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "benchmarks.segmentation", *sys.argv[1:], "--child"]
        environment = os.environ | PEER_ENVIRONMENT
        if arguments.runner == "lamina":
            options += ["--seed", str(arguments.seed), "--out", output_directory, "--json"]
            command, environment = [*LAMINA, "train", arguments.data, *options], dict(os.environ)
        start = time.perf_counter()
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout)
        seconds = time.perf_counter() - start
    if arguments.steps:
        print(f"peer    {result['estimated_seconds']:7.0f} s of training alone, from {arguments.steps} steps")
    else:
        print(f"{arguments.runner:7} {seconds:7.0f} s  mean IoU {result['mean_iou']:.4f}")


if __name__ == "__main__":
    main()
