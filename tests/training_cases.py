"""Small data sets and networks for whole training runs."""

import numpy as np
from PIL import Image

import lamina
from lamina import nn
from lamina.training import run_training


def make_band_images(count=60, class_count=3, brightness=150):
    """Noise with a bright band whose row gives the class."""
    labels = np.arange(count) % class_count
    images = np.random.default_rng(count).integers(0, 90, (count, 8, 8), np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[2 * label : 2 * label + 2] += brightness
    return images, labels


def write_class_directories(root, images, labels, start=0):
    for index, (image, label) in enumerate(zip(images, labels, strict=True), start):
        (directory := root / "abcdefgh"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    return root


def build_network(output_count=3):
    lamina.manual_seed(1)
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(256, output_count)
    return nn.Sequential(*layers)


def train_small_network(data, out, **options):
    return run_training(data, **{"model": build_network(), "epochs": 3, "out": out, "quiet": True} | options)
