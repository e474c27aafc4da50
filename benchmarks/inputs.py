"""Generated inputs for the benchmarks of scale and of the commands."""

import os

import numpy as np
from PIL import Image


def make_images(count, classes, side):
    """Noise over a tint for each class, and the labels."""
    random, labels = np.random.default_rng(0), np.arange(count) % classes
    tints = random.integers(0, 192, (classes, 1, 1, 3), np.uint8)
    return tints[labels] + random.integers(0, 64, (count, side, side, 3), np.uint8), labels


def write_photos(directory, count, classes, side):
    """JPEGs in a directory for each class. Every class has a `0.jpg`, as many real sets do."""
    for label in range(classes):
        (directory / f"class{label}").mkdir(parents=True)
    for index, (pixels, label) in enumerate(zip(*make_images(count, classes, side), strict=True)):
        Image.fromarray(pixels).save(directory / f"class{label}" / f"{index // classes}.jpg")


def write_labels(directory):
    """A table that names the photos of `write_photos` without their suffixes."""
    rows = [f"{path.parent.name}/{path.stem},{path.parent.name}\n" for path in directory.glob("*/*.jpg")]
    (directory / "table.csv").write_text("".join(["image,label\n", *rows]), encoding="utf-8")


def write_flat_directory(directory, count, photos):
    """One flat directory of links to the photos."""
    directory.mkdir()
    sources = list(photos.glob("*/*.jpg"))
    for index in range(count):
        os.link(sources[index % len(sources)], directory / f"{index}.jpg")
