import json

import numpy as np
import pytest
from image_files import encode_image, make_random_pixels, write_file, write_images
from PIL import Image

from lamina.data import audit, open_data, read_image, split
from lamina.errors import DataError, SettingsError


def get_names(samples):
    return {samples.name(index) for index in range(len(samples))}


def test_unreadable_files_are_named_counted_and_skipped(tmp_path):
    write_images(tmp_path, "a/1.png", "b/1.png")
    bad = [
        write_file(tmp_path / "a/cut.png", encode_image(make_random_pixels(0))[:300]),
        write_file(tmp_path / "b/empty.jpg", b""),
    ]
    report = audit(open_data(tmp_path))
    assert [entry["path"] for entry in report.skipped] == list(map(str, bad))
    assert json.loads(json.dumps(report.to_dict()))["classes"] == {"a": 1, "b": 1}
    assert len(report.clean.train) == 2 and report.format_findings()[0] == "Skipped: 2"


def test_a_stack_among_photos_is_skipped(tmp_path):
    write_images(tmp_path, "a/1.png", "b/1.png")
    page = Image.new("L", (8, 8))
    write_file(tmp_path / "b/stack.tif", encode_image(page, "TIFF", save_all=True, append_images=[page] * 4))
    assert "stack.tif has 5 channels" in audit(open_data(tmp_path)).skipped[0]["error"]


def test_leaks_and_conflicts_are_reported_and_never_scored(tmp_path):
    unique = write_images(tmp_path, "train/b/1.png", "val/a/unique.png")[1]
    original = write_file(tmp_path / "train/a/photo.jpg", encode_image(make_random_pixels(0, (200, 200, 3)), "JPEG"))
    leak = write_file(tmp_path / "val/a/copy.bmp", encode_image(read_image(original), "BMP"))
    conflict = [write_file(tmp_path / f"val/{label}/same.png", encode_image(make_random_pixels(1))) for label in "ab"]
    report = audit(open_data(tmp_path))
    assert report.leaks == [[str(original), str(leak)]] and report.conflicts == [list(map(str, conflict))]
    assert len(report.duplicates) == 2
    assert get_names(report.clean.validation) == {str(unique)} and len(report.clean.train) == 2


def test_copies_stay_in_training():
    images = make_random_pixels(0, (40, 4, 4))
    images[10:20] = images[:10]
    data = audit(open_data((images, np.arange(40) % 2))).clean
    for seed in range(5):
        validation = split(data, 0.25, seed=seed).validation
        assert len(validation) == 10 and validation.rows.min() >= 20


def test_the_split_is_seeded_stratified_and_keeps_every_class_in_training():
    data = open_data((make_random_pixels(0, (123, 4, 4)), np.repeat([0, 1, 2, 3], [100, 20, 2, 1])))
    first, repeated, other = (split(data, seed=seed) for seed in (0, 0, 1))
    assert first.validation.counts() == {"0": 20, "1": 4, "2": 1, "3": 0}
    assert sorted([*first.train.rows, *first.validation.rows]) == list(range(123))
    assert get_names(first.validation) == get_names(repeated.validation) != get_names(other.validation)
    assert split(first) is first and not split(data, 0).validation
    with pytest.raises(SettingsError):
        split(data, 1.5)


@pytest.mark.parametrize("group_by", ["folder", r"^(p\d+)_"])
def test_groups_stay_on_one_side(tmp_path, group_by):
    write_images(tmp_path, *(f"{c}/p{p}/p{p}_{n}.png" for c in "ab" for p in range(10) for n in range(2)))
    for seed in range(3):
        data = split(audit(open_data(tmp_path, group_by=group_by)).clean, seed=seed)
        assert data.validation.counts() == {"a": 4, "b": 4}
        assert not set(data.train.groups) & set(data.validation.groups)


def test_large_groups_still_give_each_class_validation(tmp_path):
    write_images(tmp_path, *(f"{c}/{c}{p}/{n}.png" for c in "ab" for p in range(2) for n in range(2)))
    assert split(open_data(tmp_path, group_by="folder")).validation.counts() == {"a": 2, "b": 2}


def test_a_group_across_the_users_own_split_is_not_scored(tmp_path):
    write_images(tmp_path, "train/a/p1_1.png", "train/b/p2_1.png", "val/a/p1_2.png", "val/b/p3_1.png")
    report = audit(open_data(tmp_path, group_by=r"p\d"))
    assert report.shared_groups == ["p1"] and report.clean.validation.groups.tolist() == ["p3"]


def test_groupings_that_cannot_work_are_refused(tmp_path):
    write_images(tmp_path, "a/x1.png", "a/x2.png", "b/x3.png")
    for group_by, cause in (("folder", "within its class"), ("patient", "neither a column"), ("x", "None of the 1")):
        with pytest.raises(DataError, match=cause):
            split(open_data(tmp_path, group_by=group_by))


def test_jpegs_that_differ_only_in_fine_detail_are_not_duplicates(tmp_path):
    stripes = np.resize(np.array([64, 192], np.uint8), (512, 512))
    for name, pixels in (("a/1.jpg", stripes), ("b/1.jpg", stripes.T.copy()), ("a/2.jpg", stripes)):
        write_file(tmp_path / name, encode_image(pixels, "JPEG"))
    report = audit(open_data(tmp_path))
    assert len(report.duplicates) == 1 and not report.conflicts


def test_many_copies_of_one_image_make_a_short_line():
    report = audit(open_data((np.zeros((500, 2, 2), np.uint8), [0] * 500)))
    assert report.format_findings()[1].endswith("train[4] and 495 more") and report.format_findings(None)[1].endswith(
        "train[499]"
    )


def make_mask(index, value=255):
    mask = np.zeros((48, 48), np.uint8)
    mask[2 : 20 + index, 8:30] = value
    return mask


def make_scan(index):
    page = np.full((48, 48), 255, np.uint8)
    page[4:44:4, 4 : 30 + index] = 0
    return page


IMAGE_KINDS = {
    "photo": lambda index: make_random_pixels(index, (48, 48, 3)),
    "wide photo": lambda index: make_random_pixels(index, (48, 64, 3)),
    "mask": make_mask,
    "index mask": lambda index: make_mask(index, 1) + make_mask(index, 2).T,
    "color mask": lambda index: np.dstack([make_mask(index), make_mask(index).T, make_mask(0)]),
    "scan": make_scan,
    "blank": lambda index: np.zeros((48, 48), np.uint8),
}


def audit_classes(directory, kinds, name_format):
    for label, kind in enumerate(kinds):
        for index in range(8):
            path = directory / f"class{'abc'[label]}" / name_format.format(index, label)
            write_file(path, encode_image(IMAGE_KINDS[kind](index), "JPEG" if path.suffix == ".jpg" else "PNG"))
    return audit(open_data(directory))


@pytest.mark.parametrize(
    ("kinds", "name_format"),
    [
        (("photo", "mask"), "{}.png"),
        (("photo", "mask"), "{}.jpg"),
        (("photo", "index mask", "color mask"), "frame{}.png"),
        (("photo", "scan"), "retina_{}907.png"),
    ],
)
def test_masks_are_refused_as_a_class(tmp_path, kinds, name_format):
    with pytest.raises(DataError, match=r"classb.* masks for .*classa.*segmentation data.*rename"):
        audit_classes(tmp_path, kinds, name_format)


@pytest.mark.parametrize(
    ("kinds", "name_format"),
    [
        (("photo", "mask"), "{}_{}.png"),
        (("wide photo", "mask"), "{}.png"),
        (("photo", "mask", "photo"), "{}.png"),
        (("mask", "index mask"), "{}.png"),
        (("photo", "scan"), "{}.png"),
        (("photo", "blank"), "{}.png"),
    ],
)
def test_unrelated_binary_images_are_a_class(tmp_path, kinds, name_format):
    assert list(audit_classes(tmp_path, kinds, name_format).classes.values()) == [8] * len(kinds)
