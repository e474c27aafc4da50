"""The decoder and the readers on real files."""

import json
from pathlib import Path

import numpy as np
import pytest

from lamina.data import audit, open_data, read_image, survey
from lamina.data.flip_safety import find_flip_safe_classes

DATA = Path(__file__).parents[3] / "shared" / "data"


@pytest.mark.parametrize("path", sorted((DATA / "image-formats/png").glob("*.png")), ids=lambda path: path.stem)
def test_png_suite(path):
    max_value = 65535 if path.stem.endswith("16") else 255
    rgba = np.reshape(json.loads(path.with_suffix(".json").read_text()), (32, 32, 4)) / max_value
    expected = rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:]
    np.testing.assert_allclose(read_image(path), expected * 255, atol=0.51)
    np.testing.assert_allclose(read_image(path, deep=True), expected * max_value, atol=0.51)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientations(orientation):
    upright, actual = (read_image(DATA / f"image-formats/exif/Landscape_{n}.jpg") for n in (1, orientation))
    assert np.abs(actual.astype(int) - upright).mean() < 8


def test_trashnet_has_three_conflicts_and_one_leak():
    report = audit(open_data(DATA / "trashnet"))
    assert report.parts == {"train": 2010, "validation": 517}
    assert (len(report.duplicates), len(report.conflicts), len(report.leaks)) == (3, 3, 1)
    assert len(report.clean.validation) == 516 and survey(report.clean.train).symmetric
    assert not report.near_duplicates and find_flip_safe_classes(report.clean.train).all()


@pytest.mark.parametrize("name", ["mnist", "grocery"])
def test_distinct_images_are_not_near_duplicates(name):
    assert audit(open_data(DATA / name)).near_duplicates == []


def test_the_embedded_digits_come_from_the_matching_official_splits():
    official, embedded = open_data(DATA / "mnist"), open_data()
    for name, samples in embedded.parts.items():
        full_split = official.parts[name]
        labels = {image.tobytes(): label for image, label in zip(full_split.source, full_split.labels, strict=True)}
        assert [labels[image.tobytes()] for image in samples.source] == samples.labels.tolist()


def test_cifar_is_named_and_may_be_mirrored():
    data = open_data(DATA / "cifar-10-batches-bin")
    assert [data.classes[label] for label in data.train.labels[:3]] == ["frog", "truck", "truck"]
    assert survey(data.train).symmetric and find_flip_safe_classes(data.train).all()
