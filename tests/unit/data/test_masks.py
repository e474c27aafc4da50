"""Masks in every format and layout decode to the same class indices, or are refused with the cause."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from lamina.data import Augmentation, Preprocessing, open_data
from lamina.data.mask_batches import make_batches
from lamina.data.masks import IGNORE_INDEX, get_encoding
from lamina.errors import DataError, SettingsError

INDICES = np.zeros((40, 56), np.uint8)
INDICES[4:20, 6:30], INDICES[24:36, 32:52] = 1, 2
BINARY = (INDICES > 0).astype(np.uint8)
COLORS = np.array([(0, 0, 0), (200, 30, 30), (20, 90, 220)], np.uint8)


def write_file(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path, **options)


def open_masks(root, *masks, suffix="png", table=None, **options):
    for index, mask in enumerate(masks):
        write_file(root / f"images/{index}.png", COLORS[INDICES] + index)
        write_file(root / f"masks/{index}.{suffix}", mask)
    if table is not None:
        (root / "classes.txt").write_bytes(table if isinstance(table, bytes) else table.encode())
    return open_data(root, **options)


def get_names(data):
    return [entry.name for entry in get_encoding(data.train).classes]


def make_palette_image(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(colors.tobytes())
    return image


@pytest.mark.parametrize(
    ("mask", "suffix", "expected"),
    [
        (INDICES, "png", INDICES),
        (INDICES + 1, "png", INDICES),
        (np.array([0, 128, 255], np.uint8)[INDICES], "png", INDICES),
        (INDICES.astype(np.uint16), "png", INDICES),
        (INDICES.astype(np.uint16) * 1000, "tif", INDICES),
        (INDICES.astype(np.float32), "tif", INDICES),
        (INDICES[..., None].repeat(3, 2), "png", INDICES),
        (make_palette_image(INDICES, COLORS[::-1]), "png", INDICES),
        (COLORS[[0, 2, 1]][INDICES], "png", INDICES),
        (BINARY * 255, "png", BINARY),
        (BINARY * 255, "gif", BINARY),
        (BINARY * 255, "jpg", BINARY),
        (BINARY.astype(bool), "png", BINARY),
        (BINARY.astype(bool), "tif", BINARY),
        (np.dstack([BINARY * 0] * 3 + [BINARY * 255]), "png", BINARY),
        (np.dstack([BINARY * 0 + 255] * 3 + [BINARY * 255]), "png", BINARY),
    ],
)
def test_formats_decode_to_class_indices(tmp_path, mask, suffix, expected):
    data = open_masks(tmp_path, mask, suffix=suffix)
    np.testing.assert_array_equal(data.train.targets[0].read(), expected)
    assert data.train.targets[0].count_pixels().tolist() == np.bincount(expected.ravel()).tolist()


@pytest.mark.parametrize(
    ("table", "mask"),
    [
        ("sky\nred car\nsea\n", INDICES),
        ("\ufeffsky\r\n\r\nred car\r\nsea", INDICES),
        ("sky\nred car\nsea".encode("utf-16"), INDICES + 1),
        ("Pixel Value, Class\n0, sky\n10, red car\n20, sea", INDICES * 10),
        ("Legend\nb;g;r;name;note\n0.0;0;0;sky;\n30;30;200;red car;x\n220;90;20;sea;", COLORS[INDICES]),
        ("sky;0\nred car;1\nsea;2", INDICES),
        ("sky 0 0 0\nred car 200 30 30\nsea 20 90 220", COLORS[INDICES]),
        ("sky 0 0 0\nred car 200 30 30\nsea 20 90 220", INDICES),
        ("0 0 0\tsky\n200 30 30\tred car\n20 90 220\tsea", make_palette_image(2 - INDICES, COLORS[::-1])),
        ('name,r,g,b\nsky,0,0,0\n"red car",200,30,30\nsea,20,90,220', COLORS[INDICES]),
        ("# label:color_rgb:parts:actions\nsky:0,0,0::\nred car:200,30,30::\nsea:20,90,220::", COLORS[INDICES]),
        ("0 sky #000000\n1 red car #C81E1E\n2 sea #145adc", COLORS[INDICES]),
    ],
)
def test_class_tables_name_the_values(tmp_path, table, mask):
    data = open_masks(tmp_path, mask, table=table)
    assert get_names(data) == ["sky", "red car", "sea"] and not data.skipped
    np.testing.assert_array_equal(data.train.targets[0].read(), INDICES)


def test_palettes_in_different_orders_are_read_by_color(tmp_path):
    data = open_masks(tmp_path, make_palette_image(INDICES, COLORS), make_palette_image(2 - INDICES, COLORS[::-1]))
    np.testing.assert_array_equal(*(mask.read() for mask in data.train.targets))


@pytest.mark.parametrize(
    ("value", "table", "option"),
    [(255, None, None), (2, "a\nb\nVoid", None), (2, None, 2), (2, "a\nb\nc", "c"), (9, "a\nb", "9")],
)
def test_ignored_pixels(tmp_path, value, table, option):
    data = open_masks(tmp_path, np.array([0, 1, value], np.uint8)[INDICES], table=table, ignore_index=option)
    np.testing.assert_array_equal(data.train.targets[0].read(), np.array([0, 1, IGNORE_INDEX])[INDICES])
    assert len(get_names(data)) == 2 and "Neither trained on nor scored" in data.sources[-1]


def test_ignore_index_none_keeps_every_class(tmp_path):
    data = open_masks(tmp_path, np.array([0, 1, 255], np.uint8)[INDICES], ignore_index="none")
    assert get_names(data) == ["0", "1", "255"]
    with pytest.raises(SettingsError, match="neither a pixel value"):
        open_data(tmp_path, ignore_index="sky")


@pytest.mark.parametrize(
    ("masks", "options", "cause"),
    [
        ([INDICES], {"suffix": "jpg"}, "lossy compression"),
        ([INDICES * 127], {"suffix": "jpg"}, "lossy compression"),
        ([COLORS[INDICES]], {"suffix": "jpg"}, "lossy compression"),
        ([BINARY, BINARY * 255], {}, "no mask has both"),
        ([INDICES], {"table": "a\nb"}, r"0\.png has the value 2"),
        ([COLORS[INDICES]], {"table": "a\nb\nc"}, "NAME R G B"),
        ([COLORS[INDICES]], {"table": "a 0 0 0\nb 200 30 30"}, "color 20 90 220"),
        ([INDICES], {"table": "a,0,0\nb,1,1\nc,2,2"}, "unexpected numbers"),
        ([INDICES], {"table": "a\nb\na"}, "repeats"),
        ([INDICES.astype(np.float32) / 4], {"suffix": "tif"}, "not all integers"),
        ([np.arange(INDICES.size, dtype=np.uint16).reshape(INDICES.shape) + 300], {}, "limit of 255"),
    ],
)
def test_unusable_masks_are_refused_with_the_cause(tmp_path, masks, options, cause):
    with pytest.raises(DataError, match=cause):
        open_masks(tmp_path, *masks, **options)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/images/{stem}.jpg", "{split}/masks/{stem}.png"),
        ("images/{split}/{stem}.jpg", "annotations/{split}/{stem}.png"),
        ("archive/{split}_images/{stem}.jpg", "archive/{split}_masks/{stem}_mask.gif"),
        ("{split}/{stem}.jpg", "{split}annot/{stem}.png"),
        ("{split}/{stem}.jpg", "{split}/{stem}_mask.png"),
    ],
)
def test_layouts_pair_images_within_their_split(tmp_path, image, mask):
    for split, pixels in ("train", BINARY), ("val", BINARY[::-1]), ("test", BINARY[:, ::-1]):
        write_file(tmp_path / image.format(split=split, stem="a"), COLORS[INDICES])
        write_file(tmp_path / mask.format(split=split, stem="a"), pixels * 255)
    data = open_data(tmp_path)
    actual = [samples.targets[0].read() for samples in data.parts.values()]
    np.testing.assert_array_equal(actual, [BINARY, BINARY[::-1], BINARY[:, ::-1]])
    assert not data.skipped


def test_missing_and_mis_sized_masks_are_named(tmp_path):
    write_file(tmp_path / "images/alone.png", INDICES)
    write_file(tmp_path / "masks/orphan.png", INDICES)
    data = open_masks(tmp_path, INDICES, INDICES[:20])
    reasons = " ".join(reason for _, reason in data.skipped)
    assert len(data.train) == 1 and len(data.skipped) == 3
    assert "alone.png has no mask" in reasons and "orphan.png has no image" in reasons and "56x20 pixels" in reasons


def test_directories_name_the_groups(tmp_path):
    for name in "p1", "p2":
        write_file(tmp_path / name / "images/1.png", INDICES)
        write_file(tmp_path / name / "masks/1.png", INDICES)
    assert open_data(tmp_path, group_by="folder").train.groups.tolist() == ["p1", "p2"]


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("drawn", ["stored", "upright", "tagged"])
def test_a_mask_is_turned_as_its_image_is(tmp_path, orientation, drawn):
    (exif := Image.Exif())[0x0112] = orientation
    write_file(tmp_path / "images/1.jpg", COLORS[INDICES], exif=exif)
    write_file(path := tmp_path / "masks/1.png", INDICES, exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(path)))
    if drawn != "tagged":
        write_file(path, INDICES if drawn == "stored" else expected)
    np.testing.assert_array_equal(open_data(tmp_path).train.targets[0].read(), expected)


@pytest.mark.parametrize("size", [(32, 32), (64, 64)])
def test_augmentation_moves_masks_with_their_images(tmp_path, size):
    samples = open_masks(tmp_path, *[INDICES] * 4).train
    augmentation = Augmentation(crop=0.5, flip=True, vertical_flip=True, quarter_turns=True, rotation=30, shift=3)
    batches = make_batches(samples, Preprocessing(size, fit="tile"), 4, shuffle=True, augmentation=augmentation)
    batch = batches.batch(1, 0)
    nearest = np.abs(batch.images[:, None] * 255 - COLORS[:, :, None, None]).sum(2).argmin(1)
    is_scored = batch.targets != IGNORE_INDEX
    assert set(np.unique(batch.targets[is_scored])) == {0, 1, 2}
    assert (nearest == batch.targets)[is_scored].mean() > 0.97
    assert is_scored.all() == (size == (32, 32))  # the padding of a small image is ignored
    np.testing.assert_array_equal(batches.batch(1, 0, rows=range(1, 3)).images, batch.images[1:3])
