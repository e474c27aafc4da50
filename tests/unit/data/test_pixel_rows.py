"""Rows of pixels: the label's position, the channel order, and pixels in one cell."""

import numpy as np
import pytest
from image_files import make_random_pixels, write_file
from PIL import Image

from lamina.data import open_data
from lamina.errors import DataError, SettingsError

LABELS = [0, 1, 2] * 4


def write_rows(path, rows):
    return write_file(path, "".join(",".join(map(str, row)) + "\n" for row in rows).encode())


def get_labels(samples):
    return [samples.classes[label] for label in samples.labels]


def make_smooth_images(side, channel_count):
    thumbnails = np.broadcast_to(make_random_pixels(0, (12, 3, 3, channel_count)), (12, 3, 3, 3))
    return np.stack([Image.fromarray(pixels.copy()).resize((side, side)) for pixels in thumbnails])


@pytest.mark.parametrize("side", [12, 16])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(("order", "axes"), [("interleaved", (0, 1, 2, 3)), ("planar", (0, 3, 1, 2))])
def test_the_channel_order_is_inferred(tmp_path, side, channel_count, order, axes):
    images = make_smooth_images(side, channel_count)
    rows = images.transpose(axes).reshape(12, -1)
    for source in ((rows, LABELS), write_rows(tmp_path / "t.csv", np.column_stack([LABELS, rows]))):
        data = open_data(source)
        np.testing.assert_array_equal(data.train.source, images)
        assert order in data.sources[-1]


def test_a_channel_order_without_evidence_is_refused():
    with pytest.raises(DataError, match=r"interleaved .* or planar"):
        open_data((make_random_pixels(0, (12, 192)), LABELS))


@pytest.mark.parametrize("labels", [LABELS, ["cat", "dog"] * 6])
@pytest.mark.parametrize("label_index", [0, 16])
@pytest.mark.parametrize("has_blank_corners", [False, True])
def test_the_label_is_found_at_either_end(tmp_path, labels, label_index, has_blank_corners):
    pixels = make_random_pixels(0, (12, 16))
    if has_blank_corners:
        pixels[:, [0, -1]] = 0
    rows = [[*row[:label_index], label, *row[label_index:]] for row, label in zip(pixels, labels, strict=True)]
    data = open_data(write_rows(tmp_path / "t.csv", rows))
    assert get_labels(data.train) == list(map(str, labels))
    np.testing.assert_array_equal(data.train.source.reshape(12, 16), pixels)


def test_an_ambiguous_label_position_needs_the_option(tmp_path):
    path = write_rows(tmp_path / "t.csv", np.column_stack([make_random_pixels(0, (12, 16), high=2), LABELS]))
    with pytest.raises(DataError, match="--label-column 1 or --label-column 17"):
        open_data(path)
    assert get_labels(open_data(path, label_column="17").train) == list(map(str, LABELS))
    with pytest.raises(SettingsError, match="cannot apply"):
        open_data(path, image_column="1")


def test_pixel_columns_with_a_split_column_and_a_missing_label(tmp_path):
    pixels = make_random_pixels(0, (3, 16))
    header = ["label", *(f"pixel{index}" for index in range(16)), "is_test"]
    rows = [[1, *pixels[0], 0], ["NaN", *pixels[1], 0], [2, *pixels[2], 1]]
    data = open_data(write_rows(tmp_path / "t.csv", [header, *rows]))
    assert get_labels(data.train) == ["1"] and "Row 3" in data.skipped[0][1]
    np.testing.assert_array_equal(data.test.source.ravel(), pixels[2])


@pytest.mark.parametrize("format_pixels", [lambda row: " ".join(map(str, row)), lambda row: f'"{row}"'])
def test_pixels_in_one_cell(tmp_path, format_pixels):
    pixels = make_random_pixels(0, (3, 16))
    usages = ["Training", "PublicTest", "PrivateTest"]
    rows = [[index, format_pixels(pixels[index].tolist()), usages[index]] for index in range(3)]
    data = open_data(write_rows(tmp_path / "t.csv", [["emotion", "pixels", "Usage"], *rows]))
    for index, samples in enumerate([data.train, data.validation, data.test]):
        assert get_labels(samples) == [str(index)]
        np.testing.assert_array_equal(samples.source, pixels[index].reshape(1, 4, 4, 1))
    rows[2][1] = format_pixels(pixels[2, 1:].tolist())
    with pytest.raises(DataError, match=r"Row 4 .* 15 pixels where others have 16"):
        open_data(write_rows(tmp_path / "t.csv", [["emotion", "pixels", "Usage"], *rows]))


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([[1, 1], [0, 1]], "multilabel"),
        ([0.5, 1.5], "regression"),
        (np.arange(32).reshape(2, 4, 4) % 2, "segmentation"),
    ],
)
def test_array_labels_select_their_task(labels, task):
    data = make_random_pixels(0, (2, 4, 4)), labels
    assert open_data(data).train.task == task
    with pytest.raises(DataError, match=f"this is {task} data"):
        open_data(data, task="classification")


def test_an_inferred_label_position_does_not_make_fractions_classes(tmp_path):
    rows = [[0.5, *[1] * 16]] * 12
    assert open_data(write_rows(tmp_path / "t.csv", rows)).train.task == "regression"
