"""Which directories are classes, and what is reported of the others."""

import errno
import os

import pytest
from image_files import write_file, write_images

from lamina.data import find_images, open_data
from lamina.errors import DataError


def get_skipped(data, root):
    return {os.path.relpath(path, root): reason for path, reason in data.skipped}


@pytest.mark.parametrize(
    "names",
    [
        ["images/1.jpg", "masks/1.png"],
        ["train/images/1.jpg", "train/masks/1.png", "val/images/2.jpg", "val/masks/2.png"],
        ["images/train/1.jpg", "annotations/train/1.png"],
        ["ill/images/1.png", "ill/masks/1.png", "well/images/1.png"],
        ["ill/1.png", "ill/masks/1.png", "well/1.png"],
        ["JPEGImages/1.jpg", "SegmentationClass/1.png"],
        ["train_images/1.jpg", "train_masks/1_mask.gif"],
        ["scans/1.jpg", "ground_truth/1.png"],
        ["benign/a (1).png", "benign/a (1)_mask.png", "normal/b.png"],
    ],
)
def test_masks_are_never_classes(tmp_path, names):
    write_images(tmp_path, *names)
    with pytest.raises(DataError, match="this is segmentation data"):
        open_data(tmp_path, task="classification")


@pytest.mark.parametrize(
    "names",
    [
        ["mask", "no_mask"],
        ["with_mask", "without_mask"],
        ["gloves", "hats", "masks"],
        ["Ann", "Bob"],
        ["class_1", "class_2"],
        ["invalid", "valid"],
        ["A", "a"],
        ["drawings", "photos"],
        ["chart", "diagram", "image", "table"],
        ["charts", "images"],
        ["flask", "test tube", "tube"],
        ["bus", "test tube", "train station"],
    ],
)
def test_ordinary_class_directories_are_accepted(tmp_path, names):
    write_images(tmp_path, *(f"{name}/1.png" for name in names))
    data = open_data(tmp_path)
    assert list(data.classes) == names and not data.skipped and repr(names[0]) in data.sources[0]


@pytest.mark.parametrize(
    ("directories", "cause"),
    [
        (["images_part_1", "images_part_2"], "shards"),
        (["batch1/cat", "batch2/dog"], "shards"),
        (["train/images", "val/images"], "shards"),
        (["fold_a", "fold_b"], "shards"),
        (["train", "test", "extra"], "like splits"),
        (["train", "dev"], "no labels"),
        (["training_set", "testing_set"], "named like splits, and contain no class directories"),
        (["cat", "dog", "images"], ", 'images' may be shards"),
        (["trainA", "trainB", "testA", "testB"], "either classes or splits"),
        (["train_part1", "train_part2", "test_part1"], "shards"),
        (["cats", "dogs", "test_cats", "test_dogs"], "either classes or splits"),
        (["train_cats", "train_dogs", "test"], "either classes or splits"),
        (["train_cats", "train_dogs", "test/cats"], "classes or splits"),
        (["bus_train", "train_train", "bus_test", "train_test"], "either classes or splits"),
        (["learn/cat", "learn/dog", "exam/cat", "exam/dog"], "either level"),
        (["cat", "dog", "test/cat", "test/dog"], "either a split or a class"),
        (["a/train/cat", "a/test/cat", "b/train/cat"], "which level"),
        (["cat", "Cat"], "only in case"),
        (["train/hot dog", "train/pizza", "val/hotdog"], "only in case"),
    ],
)
def test_directories_that_may_not_be_classes_are_refused(tmp_path, directories, cause):
    write_images(tmp_path, *(f"{name}/1.png" for name in directories))
    with pytest.raises(DataError, match=cause):
        open_data(tmp_path)


def test_grouping_by_directory_selects_the_outer_level(tmp_path):
    write_images(tmp_path, *(f"{name}/{group}/1.png" for name in ("cat", "dog") for group in ("indoor", "outdoor")))
    assert open_data(tmp_path, group_by="folder").train.groups.tolist() == ["indoor", "outdoor"] * 2


@pytest.mark.parametrize("pattern", ["{split}/{name}", "{name}/{split}", "{split}/images/{name}"])
@pytest.mark.parametrize(("directory", "split"), [("dev", "validation"), ("holdout", "test")])
def test_splits_under_other_names_and_levels(tmp_path, pattern, directory, split):
    write_images(
        tmp_path, *(pattern.format(split=s, name=name) + "/1.png" for s in ("train", directory) for name in "ab")
    )
    counts = {name: samples.counts() for name, samples in open_data(tmp_path).parts.items()}
    assert counts == {"train": {"a": 1, "b": 1}, split: {"a": 1, "b": 1}}


def test_spaces_around_a_directory_name_are_stripped_as_in_a_csv(tmp_path):
    write_images(tmp_path, "cat/1.png", "cat /1.png", " dog/1.png")
    data = open_data(tmp_path)
    assert data.train.counts() == {"cat": 2, "dog": 1} and any("'cat '" in line for line in data.sources)
    assert data.train.with_classes([" dog", "cat"]).counts() == {" dog": 1, "cat": 2}


@pytest.mark.parametrize("table_name", ["ground_truth.csv", "annotations/all.csv"])
def test_a_table_labels_the_images_of_shards(tmp_path, table_name):
    write_images(tmp_path, "part_1/a.png", "part_1/b.png", "part_2/c.png", "part_2/d.png")
    write_file(tmp_path / table_name, b"image_id,dx\na,ill\nb,well\nc,ill\n")
    data = open_data(tmp_path)
    assert data.train.counts() == {"ill": 2, "well": 1} and list(get_skipped(data, tmp_path)) == ["part_2/d.png"]


def test_a_table_that_contradicts_the_directories_is_refused(tmp_path):
    write_images(tmp_path, "north/a.png", "north/b.png", "south/c.png")
    write_file(tmp_path / "findings.csv", b"image,dx\na,ill\nb,well\nc,ill\n")
    with pytest.raises(DataError, match=r"could be its directories .* --label-column"):
        open_data(tmp_path)
    assert open_data(tmp_path, label_column="dx").classes == ("ill", "well")


def test_a_table_that_agrees_with_the_directories_gives_their_splits(tmp_path):
    write_images(tmp_path, "cat/a.png", "cat/b.png", "dog/c.png")
    write_file(tmp_path / "index.csv", b"file,class,is_valid\na,0,0\nb,0,1\nc,1,0\n")
    write_file(tmp_path / "sizes.csv", b"file,width\na,16\nb,16\nc,16\n")
    data = open_data(tmp_path)
    assert data.validation.counts() == {"cat": 1, "dog": 0} and len(data.train) == 2
    assert list(get_skipped(data, tmp_path)) == ["sizes.csv"]


def test_everything_skipped_is_reported(tmp_path):
    write_images(tmp_path, "a/1.png", "b/1.png", "unlabeled/1.png")
    write_file(tmp_path / "dicom/1.dcm", b"DICM")
    write_file(tmp_path / "b/2.dcm", b"DICM")
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling").symlink_to("missing")
    (tmp_path / "loop").symlink_to("loop")
    data = open_data(tmp_path)
    skipped = get_skipped(data, tmp_path)
    assert data.classes == ("a", "b") and set(skipped) == {"b", "dicom", "empty", "dangling", "loop", "unlabeled"}
    assert "2.dcm" in skipped["b"] and "is empty" in skipped["empty"] and "link to missing" in skipped["dangling"]


def test_an_unreadable_directory_is_named_and_the_rest_is_read(tmp_path, monkeypatch):
    paths = write_images(tmp_path, "a/1.png", "a/locked/1.png", "b/1.png", "locked/1.png")
    scandir = os.scandir

    def scan_unless_locked(path):
        if os.fspath(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_unless_locked)
        data = open_data(tmp_path)
        assert list(find_images([tmp_path])) == [paths[0], paths[1].parent, paths[2], paths[3].parent]
    assert data.train.counts() == {"a": 1, "b": 1}
    skipped = get_skipped(data, tmp_path)
    assert set(skipped) == {"a/locked", "locked"} and all("Permission denied" in text for text in skipped.values())


def test_eval_beside_test_is_the_validation_split(tmp_path):
    paths = write_images(tmp_path, "train/a/1.png", "eval/a/1.png", "test/a/1.png")
    assert [samples.image(0) for samples in open_data(tmp_path).parts.values()] == paths


@pytest.mark.parametrize("content", [b"epoch,loss\n1,0.9\n2,0.5\n3,0.4\n", b"id,species\n1,cat\n2,dog\n"])
def test_the_numbers_of_an_unrelated_table_are_not_file_names(tmp_path, content):
    write_images(tmp_path, "a/1.png", "a/2.png", "b/3.png", "b/4.png")
    write_file(tmp_path / "notes.csv", content)
    data = open_data(tmp_path)
    assert data.classes == ("a", "b") and list(get_skipped(data, tmp_path)) == ["notes.csv"]


@pytest.mark.parametrize("pattern", ["{split}_{name}", "{name}-{split}", "{split}{name}", "zip/{split} set {name}"])
def test_directories_named_by_split_and_class(tmp_path, pattern):
    pairs = [("train", "cats"), ("train", "dogs"), ("val", "dogs"), ("test", "cats"), ("test", "dogs")]
    write_images(tmp_path, *(pattern.format(split=split, name=name) + "/1.png" for split, name in pairs))
    data = open_data(tmp_path)
    assert data.train.counts() == data.test.counts() == {"cats": 1, "dogs": 1} and not data.skipped
    assert data.validation.counts() == {"cats": 0, "dogs": 1}
