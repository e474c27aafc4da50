"""The tuned PyTorch scripts that time_to_accuracy.py benchmarks: `pytorch_training.py photos|fashion|fastai DATA SEED`.

The first two decode once into memory, run channels-last, and score only at the end.
"""

import gzip
import json
import math
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F


def train_network(net, groups, epochs, batch_size, labels, get_images):
    net.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(groups, fused=True)
    steps = len(labels) // batch_size
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [group["lr"] for group in groups], epochs * steps)
    for _ in range(epochs):
        for indices in torch.randperm(len(labels)).split(batch_size)[:steps]:
            images = get_images(indices).contiguous(memory_format=torch.channels_last)
            loss = F.cross_entropy(net(images), labels[indices], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()


@torch.inference_mode()
def compute_accuracy(net, batches, labels):
    net.eval()
    logits = torch.cat([net(images.contiguous(memory_format=torch.channels_last)) for images in batches])
    return (logits.argmax(1) == labels).float().mean().item()


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        projection = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*projection)

    def forward(self, x):
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.downsample(x)).relu_()


def load_resnet18():
    net = nn.Sequential()
    net.conv1, net.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    net.relu, net.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for stage, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        net.add_module(f"layer{stage}", nn.Sequential(Block(inputs, width), Block(width, width)))
    net.pool, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")))
    return net


def train_photos(root):
    """resnet18.tv_in1k on train/ and val/: 224 pixels, 4 epochs, AdamW one-cycle, random crops and flips."""
    classes = sorted(path.name for path in (root / "train").iterdir() if path.is_dir())
    mean, std = torch.tensor([0.485, 0.456, 0.406]) * 255, torch.tensor([0.229, 0.224, 0.225]) * 255
    pool = ThreadPoolExecutor(torch.get_num_threads())

    def load(part):
        paths = sorted((root / part).glob("*/*.jpg"))
        images = list(pool.map(lambda path: ImageOps.cover(Image.open(path).convert("RGB"), (256, 256)), paths))
        return images, torch.tensor([classes.index(path.parent.name) for path in paths])

    def crop_randomly(image):
        area, aspect = random.uniform(0.5, 1) * image.width * image.height, (4 / 3) ** random.uniform(-1, 1)
        width, height = min(image.width, math.sqrt(area * aspect)), min(image.height, math.sqrt(area / aspect))
        left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
        view = image.crop((left, top, left + width, top + height)).resize((224, 224), Image.Resampling.BILINEAR)
        return ImageOps.mirror(view) if random.random() < 0.5 else view

    def as_batch(images):
        return ((torch.from_numpy(np.stack(images)) - mean) / std).permute(0, 3, 1, 2)

    (train, labels), (val, val_labels) = load("train"), load("val")
    net = load_resnet18()
    net.fc = nn.Linear(512, len(classes))
    groups = [{"params": net[:-1].parameters(), "lr": 3e-4}, {"params": net.fc.parameters(), "lr": 3e-3}]
    train_network(
        net, groups, 4, 32, labels, lambda indices: as_batch([crop_randomly(train[index]) for index in indices])
    )
    middles = list(pool.map(lambda image: ImageOps.train_network(image, (224, 224), Image.Resampling.BILINEAR), val))
    return compute_accuracy(
        net, (as_batch(middles[start : start + 32]) for start in range(0, len(val), 32)), val_labels
    )


def train_fashion(root):
    """Five conv-BatchNorm layers (32, pool, 64, 64, pool, 128, 128): 6 epochs, AdamW one-cycle, random flips."""

    def load(part):
        images, labels = (
            torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header))
            for kind, header in (("images", 16), ("labels", 8))
            for path in root.glob(f"{part}-{kind}-*.gz")
        )
        return (images.view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, labels.long()

    def layer(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)

    def flip_randomly(images):
        return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3), images)

    (train, labels), (test, test_labels) = load("train"), load("t10k")
    net = nn.Sequential(*layer(1, 32), nn.MaxPool2d(2), *layer(32, 64), *layer(64, 64), nn.MaxPool2d(2))
    net.extend([*layer(64, 128), *layer(128, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)])
    train_network(
        net, [{"params": net.parameters(), "lr": 5e-3}], 6, 128, labels, lambda indices: flip_randomly(train[indices])
    )
    return compute_accuracy(net, test.split(250), test_labels)


def train_with_fastai(root):
    """fastai's usual way to fine-tune resnet18, from the same weights."""
    from fastai.vision import all as vision

    def make_backbone(pretrained):
        return load_resnet18()

    loaders = vision.ImageDataLoaders.from_folder(
        root,
        valid="val",
        bs=32,
        item_tfms=vision.Resize(224),
        batch_tfms=vision.Normalize.from_stats(*vision.imagenet_stats),
    )
    learner = vision.vision_learner(loaders, make_backbone, cut=8, normalize=False, metrics=vision.accuracy)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(4)
    return learner.recorder.values[-1][-1]


if __name__ == "__main__":
    task, data, seed = sys.argv[1:]
    torch.manual_seed(int(seed))
    random.seed(int(seed))
    print(
        json.dumps(
            {
                "accuracy": {"photos": train_photos, "fashion": train_fashion, "fastai": train_with_fastai}[task](
                    Path(data)
                )
            }
        )
    )
