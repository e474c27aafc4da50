import shutil
from dataclasses import replace

import numpy as np
import pytest
from image_files import encode_image, make_random_pixels, write_file, write_images

from lamina.data import audit, open_data, split
from lamina.data.fingerprints import compute_content_digest, compute_fingerprints, match_fingerprints
from lamina.data.validation_split import restore_split
from lamina.errors import DataError
from lamina.progress import Display
from lamina.training.data_setup import prepare_data
from lamina.training.settings import Settings


def test_fingerprints_depend_on_pixels_only(tmp_path):
    images = make_random_pixels(0, (3, 12, 16, 3))
    write_file(tmp_path / "a/x.png", encode_image(images[2]))
    write_file(tmp_path / "a/y.png", encode_image(make_random_pixels(1)))
    write_file(tmp_path / "b/z.bmp", encode_image(images[0], "BMP"))
    write_file(tmp_path / "b/zz.png", b"damaged")
    stored = np.append(compute_fingerprints(open_data((images, [0, 1, 0])).train), 0)
    assert match_fingerprints(open_data(tmp_path).train, stored).tolist() == [True, False, True, False]


def test_the_audit_caches_the_same_fingerprints(tmp_path):
    write_images(tmp_path, "a/1.png")
    for name in "a/2.jpg", "b/3.jpg":
        write_file(tmp_path / name, encode_image(make_random_pixels(0, (200, 200, 3)), "JPEG"))
    data = open_data(tmp_path)
    assert audit(data).clean.train.fingerprints.tolist() == compute_fingerprints(data.train).tolist()


def test_the_digest_changes_with_one_pixel_or_label_but_not_with_the_directory(tmp_path):
    images = make_random_pixels(0, (4, 12, 16, 3))

    def compute_digests(name):
        for index, image in enumerate(images):
            write_file(tmp_path / name / f"{index // 2}/{index}.bmp", encode_image(image, "BMP"))
        return {compute_content_digest(open_data(data).train) for data in (tmp_path / name, (images, [0, 0, 1, 1]))}

    original = compute_digests("first")
    assert compute_digests("moved") == original
    samples = open_data((images, [0, 0, 1, 1])).train
    assert compute_content_digest(replace(samples, labels=np.array([0, 1, 1, 1]))) not in original
    assert compute_content_digest(replace(samples, target_source=np.zeros(4))) not in original
    images[3, 5, 5, 0] ^= 1
    assert not compute_digests("edited") & original


def test_a_parents_training_images_and_their_copies_are_never_evaluated():
    images, labels = make_random_pixels(0, (40, 12, 16)), np.arange(40) % 2
    images[30] = images[0, :, ::-1]
    trained = compute_fingerprints(open_data((images[:30], labels[:30])).train)
    data = {"train": (images[4:], labels[4:]), "test": (images[[1, 2]], labels[[1, 2]])}
    prepared, findings, _ = prepare_data(data, Settings(), Display(quiet=True), trained_fingerprints=trained)
    assert not prepared.test and findings == ["Training images of the parent model, so not scored: 2"]
    prepared, *_ = prepare_data(
        (images, labels), Settings(validation=0.4), Display(quiet=True), trained_fingerprints=trained
    )
    assert prepared.validation.rows.tolist() == list(range(31, 40))


def test_a_saved_split_is_restored_after_the_data_moved(tmp_path):
    write_images(tmp_path / "old", *(f"{label}/{index}.png" for label in "ab" for index in range(10)))
    expected = split(open_data(tmp_path / "old"), seed=5)
    names = {name: list(map(samples.name, range(len(samples)))) for name, samples in expected.parts.items()}
    moved = shutil.move(tmp_path / "old", tmp_path / "new" / "location")
    restored, *_ = prepare_data(moved, Settings(seed=0), Display(quiet=True), saved_split=names)
    assert restored.validation.rows.tolist() == expected.validation.rows.tolist()
    assert restored.train.rows.tolist() == expected.train.rows.tolist()
    (moved / "a/0.png").unlink()
    with pytest.raises(DataError, match=r"split\.json"):
        restore_split(open_data(moved), names)
