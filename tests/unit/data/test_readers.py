import gzip
import unicodedata

import numpy as np
import pytest
from image_files import encode_idx, make_random_pixels, write_cifar_set, write_file, write_idx_set, write_images

from lamina.data import find_images, open_data
from lamina.errors import DataError


def get_labels(samples):
    return [samples.classes[label] for label in samples.labels]


def get_split_sizes(data):
    return {name: len(samples) for name, samples in data.parts.items()}


def test_the_embedded_digits():
    data = open_data()
    assert data.train.counts() == dict.fromkeys("0123456789", 1000)
    assert data.test.counts() == dict.fromkeys("0123456789", 200)
    assert data.train.image(0).shape == (28, 28, 1)


@pytest.mark.parametrize("packed", [True, False])
def test_idx(tmp_path, packed):
    images, labels = write_idx_set(tmp_path / "MNIST" / "raw", packed=packed)
    data = open_data(tmp_path)
    assert get_split_sizes(data) == {"train": 30, "test": 30}
    np.testing.assert_array_equal(data.test.source[..., 0], images)
    np.testing.assert_array_equal(data.train.labels, labels)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encode_idx(make_random_pixels(0, (30, 28, 28)))[:-1], "cut off"),
        (gzip.compress(encode_idx(make_random_pixels(0, (30, 28, 28))))[:-20], "cut off"),
        (encode_idx(make_random_pixels(0, (30, 28, 28)))[:9], "cut off"),
        (encode_idx(make_random_pixels(0, (30, 28, 28))) + b"\0", "longer"),
        (encode_idx(make_random_pixels(0, (29, 28, 28))), "29 images but 30 labels"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "past the limit"),
        (b"<html>", "does not start like"),
    ],
    ids=range(7),
)
def test_damaged_idx(tmp_path, content, cause):
    write_idx_set(tmp_path, packed=False)
    write_file(tmp_path / "train-images-idx3-ubyte", content)
    with pytest.raises(DataError, match=f"train-images.*{cause}"):
        open_data(tmp_path)


def test_cifar(tmp_path):
    images, _ = write_cifar_set(tmp_path)
    data = open_data(tmp_path)
    assert get_split_sizes(data) == {"train": 50, "test": 10} and get_labels(data.test)[:2] == ["kind9", "kind8"]
    np.testing.assert_array_equal(data.train.image(13), images[3].transpose(1, 2, 0))
    original = (tmp_path / "test_batch.bin").read_bytes()
    for content, cause in (
        (original[:-1], "cut off in record 10"),
        (original[:3073] + b"\x63" + original[3074:], "Record 2"),
    ):
        write_file(tmp_path / "test_batch.bin", content)
        with pytest.raises(DataError, match=cause):
            open_data(tmp_path)


@pytest.mark.parametrize(
    "keys",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("train_images", "train_labels", "test_images", "test_labels"),
        ("trainX", "trainY", "testX", "testY"),
    ],
)
def test_npz(tmp_path, keys):
    arrays = (make_random_pixels(0, (4, 8, 8)), [[1], [0], [1], [0]], make_random_pixels(1, (1, 8, 8)), [1])
    np.savez(tmp_path / "set.npz", classes=["dog", "cat"], **dict(zip(keys, arrays, strict=True)))
    data = open_data(tmp_path / "set.npz")
    assert get_labels(data.train) == ["cat", "dog"] * 2 and get_labels(data.test) == ["cat"]


def test_npz_with_pickles_or_unknown_names_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.array([{}, {}]), labels=[0, 1])
    np.savez(tmp_path / "b.npz", foo=[1])
    for name, cause in (("a.npz", "pickle"), ("b.npz", "holds 'foo'")):
        with pytest.raises(DataError, match=cause):
            open_data(tmp_path / name)


def test_arrays_in_every_layout():
    images, labels = make_random_pixels(0, (3, 8, 8, 3)), [10, 2, 10]
    for source in (images, images.transpose(0, 3, 1, 2), list(images), images.astype(float)):
        data = open_data((source, labels))
        assert data.classes == ("2", "10") and data.train.source.dtype == np.uint8
        np.testing.assert_array_equal(data.train.source, images)
    assert get_labels(open_data((images, np.eye(3)[[2, 0, 1]])).train) == ["2", "0", "1"]
    assert get_split_sizes(open_data({"train": (images, labels), "val": (images[:1], [2])})) == {
        "train": 3,
        "validation": 1,
    }


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((make_random_pixels(0, (3, 8, 8)), [0, 1]), "3 images but 2 labels"),
        ((make_random_pixels(0, (2, 8, 8)), [0, np.inf]), "Label 1"),
        ((make_random_pixels(0, (2, 8, 8)), ["a", None]), "Label 1"),
        ((np.full((2, 8, 8), np.nan), [0, 1]), "Image 0"),
        ((np.zeros((2, 7)), [0, 1]), "shape"),
        ((np.zeros((0, 8, 8)), []), "no label+ed images"),
        (make_random_pixels(0, (2, 8, 8)), "Pass the data as"),
        ("no/such/directory", "no file or directory"),
    ],
)
def test_bad_data_is_explained(data, cause):
    with pytest.raises(DataError, match=cause):
        open_data(data)


def test_system_files_are_never_a_class_or_an_image(tmp_path):
    expected = write_images(tmp_path, "cat/1.JPG", "cat/deeper/2.png", "dog/no_suffix")
    write_images(tmp_path, "cat/._1.JPG", "__MACOSX/cat/1.jpg", ".ipynb_checkpoints/1.png", "dog/.hidden/1.png")
    for name in (".DS_Store", "cat/Thumbs.db", "cat/notes.txt", "notes/readme.txt", "results.csv"):
        write_file(tmp_path / name, b"BM, text")
    data = open_data(tmp_path)
    assert data.train.counts() == {"cat": 2, "dog": 1}
    assert [path for path, _ in data.skipped] == [str(tmp_path / "notes"), str(tmp_path / "results.csv")]
    assert list(find_images([tmp_path])) == expected


@pytest.mark.parametrize("wrapper", ["", "archive/", "archive/train-and-more/"])
@pytest.mark.parametrize("held_out_directory", ["val", "Valid", "VALIDATION", "test", "seg_test/seg_test"])
def test_split_directories_are_detected(tmp_path, wrapper, held_out_directory):
    write_images(
        tmp_path, *(wrapper + name for name in ("Train/a/1.png", "Train/b/1.png", f"{held_out_directory}/b/1.png"))
    )
    data = open_data(tmp_path)
    assert get_split_sizes(data) == {"train": 2, "test" if "test" in held_out_directory else "validation": 1}
    assert get_labels(data.evaluation_split) == ["b"]


@pytest.mark.parametrize(
    "names",
    [
        ("bus/1.png", "test/1.png", "train/1.png"),
        ("bus/1.png", "train/1.png", "train/more/2.png"),
        ("steam train/1.png", "toy train/1.png"),
    ],
)
def test_a_class_may_be_called_train(tmp_path, names):
    write_images(tmp_path, *names)
    assert get_labels(open_data(tmp_path).train) == [name.split("/")[0] for name in names]


@pytest.mark.parametrize("wrapper", ["", "archive/"])
@pytest.mark.parametrize(
    ("table", "text", "classes"),
    [
        ("train.csv", b"id,label\nx,cat\ny,dog\n", ("cat", "dog")),
        ("test_predictions.csv", b"id,label\nx,cat\ny,dog\n", ("1", "2")),
        ("labels.csv", b"ClassId,Name\n1,Stop\n2,Yield\n", ("1", "2")),
    ],
)
def test_only_a_table_of_labels_takes_precedence_over_directories(tmp_path, wrapper, table, text, classes):
    write_images(tmp_path, wrapper + "1/x.png", wrapper + "2/y.png")
    write_file(tmp_path / table, text)
    assert open_data(tmp_path).classes == classes


def test_unlabeled_images_are_reported(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/1.png", "train/loose.png", "test/1.png")
    assert [path for path, _ in open_data(tmp_path).skipped] == [
        str(tmp_path / "test"),
        str(tmp_path / "train/loose.png"),
    ]
    with pytest.raises(DataError, match="images but no labels"):
        open_data(tmp_path / "test")


def test_classes_are_in_natural_order_and_one_spelling(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    write_images(tmp_path, *(f"train/{name}/1.png" for name in ("10", "2", "café", "猫 x")), f"val/{decomposed}/1.png")
    data = open_data(tmp_path)
    assert data.classes == ("2", "10", "café", "猫 x") and get_labels(data.validation) == ["café"]


def test_labels_map_by_name_through_a_models_classes(tmp_path):
    write_images(tmp_path, "b/1.png", "c/1.png")
    samples = open_data(tmp_path).evaluation_split
    assert samples.with_classes(["c", "a", "b"]).labels.tolist() == [2, 0]
    with pytest.raises(DataError, match="lacks: 'c'"):
        samples.with_classes(["a", "b"])


def test_links_to_ancestors_are_not_followed_and_depth_is_limited(tmp_path):
    write_images(tmp_path, "set/a/1.png", "set/b/1.png", "deep/" + "d/" * 40 + "1.png")
    with pytest.raises(DataError, match="nested more than"):
        open_data(tmp_path / "deep")
    try:
        (tmp_path / "set/a/loop").symlink_to(tmp_path / "set", target_is_directory=True)
    except OSError:
        pytest.skip("This user cannot make links.")
    assert open_data(tmp_path / "set").train.counts() == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nimages/a.png,1\nimages/b.jpg,20\nimages/c.png,1\n",
        "id,label\na,1\nb,20\nc,1",
        "\ufeffID;Label\r\na;1\r\n\r\nb;20\r\n;\r\nc;1\r\n",
        "My labels, 2024\n\nclass\timage name\n1\ta.png\n20\tB.JPG\n1\tc.png\n",
        "sep=;\nBild;Klasse\na;1,0\nb;20,0\nc;1,0\n",
        "a.png,1\nb.jpg,20\nc.png,1\n",
        ',image_id,note,label,\n0, a ,"x, y",1.0,\n1,images\\b.jpg,,20.0,\n2,"c",,1.0,\n',
        "id,label\na,1\nid,label\nb,20\nc,1\n",
    ],
)
def test_labels_csv_formatting_variants(tmp_path, text):
    paths = write_images(tmp_path, "images/a.png", "images/b.jpg", "images/c.png")
    for source in (write_file(tmp_path / "labels.csv", text.encode()), tmp_path):
        data = open_data(source)
        assert [path.samefile(data.train.image(i)) for i, path in enumerate(paths)] == [True] * 3
        assert get_labels(data.train) == ["1", "20", "1"] and not data.skipped


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"id,label\na,\nb,\n", "no labels"),
        (b"id,label\na,cat\nb,dog, big\n", "Row 3 .* more than 2 cells"),
        (b"id,label\na,cat\nb,Cat\n", "Row 3 .* 'Cat' where others have 'cat'"),
        (b'id,label\na,"cat\nb,dog\n', "Row 2 .* line break"),
        (b"id,label\na,cat\ntwice,dog\n", "Row 3 .* could mean"),
        (b"id,label\nx,cat\n", "Row 2 .* names no image"),
        (b"id,color,shape\na,red,round\n", "which of"),
        (b"id,label\na,caf\xe9\n", "not UTF-8"),
        (b"id,label\n", "only a header"),
        (b"", "empty"),
        (b"x" * 5_000_000, "Row 1 .* limit"),
        (b"id,label" + b",note" * 1000, "Row 1 .* columns, the limit"),
    ],
    ids=range(12),
)
def test_bad_labels_csv_names_the_row(tmp_path, content, cause):
    write_images(tmp_path, "a.png", "b.png", "twice.png", "twice.jpg")
    with pytest.raises(DataError, match=cause):
        open_data(write_file(tmp_path / "labels.csv", content))


def test_labels_csv_with_splits_groups_and_a_missing_image(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    path = write_file(tmp_path / "t.csv", b"file,Patient ID,split,finding\ngone,0,train,x\na,7,train,x\nb,8,test,y\n")
    data = open_data(path, group_by="patient_id")
    assert get_labels(data.test) == ["y"] and data.train.groups.tolist() == ["7"]
    assert "Row 2" in data.skipped[0][1]


def test_a_competitions_layout(tmp_path):
    paths = write_images(tmp_path, "train/1.png", "train/2.png", "test/1.png")
    write_file(tmp_path / "train.csv", b"id,label\n1,a\n2,b\n")
    write_file(tmp_path / "test.csv", b"id\n1\n")
    write_file(tmp_path / "sample_submission.csv", b"id,label\n1,a\n")
    data = open_data(tmp_path)
    assert get_split_sizes(data) == {"train": 2} and data.train.source == paths[:2]
    assert {path for path, _ in data.skipped} == {
        str(tmp_path / name) for name in ("test", "test.csv", "sample_submission.csv")
    }


PIXELS = make_random_pixels(0, (3, 16))
PIXEL_NAMES = [f"pixel{index}" for index in range(16)]
ROWS = [[str(label), *map(str, row)] for label, row in zip((7, 3, 7), PIXELS, strict=True)]


def encode_csv(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\r\n" for row in rows).encode()


@pytest.mark.parametrize(
    "content",
    [
        encode_csv([["label", *PIXEL_NAMES], *ROWS]),
        encode_csv(ROWS),
        encode_csv([row[::-1] for row in [["label", *PIXEL_NAMES], *ROWS]]),
        encode_csv([[f"{int(cell):.18e}" for cell in row] for row in ROWS]),
        encode_csv([["Digits"], [], ["label", *PIXEL_NAMES], ROWS[0], [""] * 17, *ROWS[1:]], ";"),
        encode_csv([["", *PIXEL_NAMES, "class"], *([str(n), *row[1:], row[0]] for n, row in enumerate(ROWS))]),
        encode_csv([["label", *map(str, range(16))], *ROWS]),
        encode_csv([list(map(str, range(17))), *ROWS]),
        encode_csv([[f'"{cell}.0"' for cell in row] + [""] for row in ROWS]),
    ],
    ids=range(9),
)
def test_pixel_csv_formatting_variants(tmp_path, content):
    data = open_data(write_file(tmp_path / "pixels.csv", content))
    assert get_labels(data.train) == ["7", "3", "7"]
    np.testing.assert_array_equal(data.train.source, PIXELS.reshape(3, 4, 4, 1), strict=True)


@pytest.mark.parametrize(
    ("row", "cause"),
    [(ROWS[1][:-1], "16 cells"), ([*ROWS[1], "1"], "18 cells"), ([*ROWS[1][:-1], "nan"], "'nan' in column 17")],
)
def test_a_bad_pixel_row_is_named(tmp_path, row, cause):
    with pytest.raises(DataError, match=f"Row 3 .*{cause}"):
        open_data(write_file(tmp_path / "pixels.csv", encode_csv([["label", *PIXEL_NAMES], ROWS[0], row, ROWS[2]])))


def test_pixels_that_are_not_bytes_keep_their_values(tmp_path):
    data = open_data(write_file(tmp_path / "set.csv", b"label,pixel0,pixel1,pixel2,pixel3\n1,0.5,300,-1,7\n"))
    assert data.train.image(0).ravel().tolist() == [0.5, 300, -1, 7]


def test_a_repeated_file_name_is_resolved_by_its_directory(tmp_path):
    images = write_images(tmp_path, "all/cat/1.png", "all/dog/1.png")
    data = open_data(write_file(tmp_path / "set.csv", b"file,label\nCAT/1,x\nall\\dog\\1,y\nemu/1,z\n"))
    assert list(data.train.source) == images and len(data.skipped) == 1


def test_files_come_in_natural_order(tmp_path):
    names = ["0.png", "2.png", "010.png", "10.png", "a.png", "B1.png", "b02.png", "b10.png", "b.png", "ba.png"]
    write_images(tmp_path, *names)
    assert [path.name for path in find_images([tmp_path])] == names
