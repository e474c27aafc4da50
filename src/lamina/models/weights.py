"""The published weights, with their preprocessing, revision and checksum."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any


def _read_resource_lines(name: str) -> list[str]:
    return resources.files("lamina.models").joinpath(name).read_text("utf-8").splitlines()


@cache
def imagenet_classes() -> tuple[str, ...]:
    """The names of ImageNet's 1,000 classes, in the order of a pretrained network's outputs."""
    return tuple(line for line in _read_resource_lines("imagenet_classes.txt") if not line.startswith("#"))


@dataclass(frozen=True)
class Weights:
    """One set of ImageNet weights.

    To prepare a photo: scale its shorter side to `resize` with `interpolation`, cut out the central `size` square,
    bring its RGB values to between 0 and 1, subtract `mean` and divide by `std`.
    `revision` and `sha256` pin the file on the hub. Without them, it is checked against the hash that the hub reports.
    `accuracy` is the published top-1 accuracy on ImageNet, on crops of `accuracy_size` pixels.
    """

    architecture: str
    tag: str
    resize: int
    interpolation: str
    size: int = 224
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    revision: str | None = None
    sha256: str | None = None
    accuracy: float | None = None
    accuracy_size: int | None = None

    @property
    def name(self) -> str:
        return f"{self.architecture}.{self.tag}"

    @property
    def repository(self) -> str:
        """Where the weights are on the Hugging Face hub."""
        return f"timm/{self.name}"

    @property
    def classes(self) -> tuple[str, ...]:
        return imagenet_classes()

    def fetch(self) -> Path:
        """The weights' file in the hub's cache. It is downloaded if it is absent or fails its checksum."""
        from lamina.models.hub import HubFile  # Here, so that a network with random weights does not import hashlib.

        return HubFile(self.repository, self.revision, self.sha256).fetch()


def _read_published_weights() -> Iterator[Weights]:
    """An architecture's first row is its default. The accuracies are from timm's results table and model cards."""
    for row in _read_resource_lines("published_weights.csv")[1:]:
        name, size, resize, interpolation, accuracy, accuracy_size, revision, sha256 = row.split(",")
        architecture, tag = name.split(".")
        pins: dict[str, Any] = {"revision": revision or None, "sha256": sha256 or None}
        scores: dict[str, Any] = {"accuracy": round(float(accuracy) / 100, 4), "accuracy_size": int(accuracy_size)}
        yield Weights(architecture, tag, int(resize), interpolation, int(size), **pins | scores)


PUBLISHED = tuple(_read_published_weights())
