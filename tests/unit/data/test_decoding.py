import io
import json

import numpy as np
import pytest
from image_files import encode_image, encode_interleaved_tiff, encode_png, make_random_pixels, write_file
from PIL import Image

from lamina.data import Preprocessing, read_image
from lamina.errors import DataError, SettingsError

STORED_ORIENTATIONS = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("orientation", STORED_ORIENTATIONS)
@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_undone_through_every_entry_point(tmp_path, orientation, format):
    exif, upright = Image.Exif(), make_random_pixels(0)
    exif[0x0112] = orientation
    content = encode_image(STORED_ORIENTATIONS[orientation](upright).copy(), format, exif=exif, lossless=True)
    for image in (content, write_file(tmp_path / "photo.jpg", content), Image.open(io.BytesIO(content))):
        np.testing.assert_array_equal(read_image(image), upright)
        np.testing.assert_array_equal(Preprocessing((12, 16)).pixels(image), upright)


def test_transparency_is_composited_on_white():
    rgba = np.array([[[0, 0, 0, 0], [200, 100, 0, 255], [0, 0, 0, 128]]], np.uint8)
    assert read_image(encode_image(rgba)).tolist() == [[[255] * 3, [200, 100, 0], [127] * 3]]
    assert read_image(encode_image(rgba[..., ::3].copy()), channels=None).tolist() == [[[255], [200], [127]]]
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([1, 2, 3, 4, 5, 6])
    for format in ("PNG", "GIF"):
        assert read_image(encode_image(palette, format, transparency=0)).tolist() == [[[255] * 3, [4, 5, 6]]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encode_png(2, 1, 4, 0, [b"\x12"], [1]), [255, 34]),
        (encode_png(2, 1, 8, 0, [b"\x01\x02"], [1]), [255, 2]),
        (encode_png(2, 1, 16, 0, [b"\x01\x01\x02\x02"], [257]), [255, 2]),
        (encode_png(2, 1, 16, 2, [b"\x01" * 6 + b"\x02" * 6], [257] * 3), [255, 2]),
        (encode_png(2, 1, 16, 4, [b"\x01\x01\0\0\x02\x02\xff\xff"]), [255, 2]),
        (encode_png(2, 1, 16, 6, [b"\x01" * 6 + b"\0\0" + b"\x02" * 6 + b"\xff\xff"]), [255, 2]),
    ],
)
def test_transparency_at_every_depth(content, expected):
    assert read_image(content)[0, :, 0].tolist() == expected


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_by_their_depth(format):
    content = encode_image(np.array([[0, 257, 32896, 65535]], np.uint16), format)
    assert read_image(content)[0, :, 0].tolist() == [0, 1, 128, 255]


def test_sixteen_bit_color_keeps_its_precision():
    pixels = make_random_pixels(0, high=4096, dtype=np.uint16)
    files = [encode_png(16, 12, 16, 2, [row.astype(">u2").tobytes() for row in pixels])]
    files += [
        encode_interleaved_tiff(pixels, order=order, deflate=deflate) for order in "<>" for deflate in (False, True)
    ]
    for content in files:
        np.testing.assert_array_equal(read_image(content, deep=True), pixels)


def test_a_stack_is_channels_or_refused_by_name(tmp_path):
    pixels = make_random_pixels(0, (4, 4, 5), 4096, np.uint16)
    first, *others = (Image.fromarray(pixels[..., page].copy()) for page in range(5))
    path = write_file(tmp_path / "stack.tif", encode_image(first, "TIFF", save_all=True, append_images=others))
    np.testing.assert_array_equal(read_image(path, channels=None, deep=True), pixels)
    with pytest.raises(DataError, match=r"5 channels in .*stack\.tif"):
        read_image(path)
    with pytest.raises(DataError, match="stack of 2"):
        read_image(
            encode_image(
                make_random_pixels(0), "TIFF", save_all=True, append_images=[Image.fromarray(make_random_pixels(1))]
            )
        )


@pytest.mark.parametrize(
    "content",
    [
        encode_interleaved_tiff(make_random_pixels(0, (4, 4, 4)), extras=[0]),
        encode_interleaved_tiff(make_random_pixels(0, (4, 4, 4))),
        encode_interleaved_tiff(make_random_pixels(0, (4, 4, 4), dtype=np.uint16), extras=[0]),
        encode_interleaved_tiff(make_random_pixels(0, (4, 4, 2)), photometric=1, extras=[0]),
        encode_interleaved_tiff(make_random_pixels(0, (4, 4, 3)), photometric=1, extras=[0, 0]),
        make_random_pixels(0, (8, 8, 4)),
    ],
    ids=range(6),
)
def test_extra_channels_are_never_dropped(content):
    with pytest.raises(DataError, match="channels"):
        read_image(content)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "PNG"), ("1", "BMP"), ("P", "GIF"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGB", "AVIF"), ("RGB", "WEBP")],
)
def test_modes_and_formats_are_read_by_content(tmp_path, mode, format):
    path = write_file(tmp_path / "image.jpg", encode_image(Image.new("RGB", (9, 7), "white").convert(mode), format))
    pixels = read_image(path)
    assert pixels.shape == (7, 9, 3) and pixels.dtype == np.uint8 and pixels.min() > 250


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"some text", "not an image"),
        (encode_image(make_random_pixels(0, (64, 64, 3)), "JPEG")[:1500], "damaged"),
        (encode_image(make_random_pixels(0))[:200], "damaged"),
        (encode_png(60_000, 60_000, 8, 2, []), "past the limit"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", r"pillow-heif|damaged"),
        (encode_image(np.full((2, 2), np.nan, np.float32), "TIFF"), "NaN"),
    ],
    ids=range(7),
)
def test_bad_files_are_named_with_the_cause(tmp_path, content, cause):
    with pytest.raises(DataError, match=rf"bad\.jpg.*({cause})"):
        read_image(write_file(tmp_path / "bad.jpg", content))


def test_the_largest_phone_photos_pass_the_limit():
    with pytest.raises(DataError, match="damaged"):
        read_image(encode_png(16_320, 12_240, 1, 0, [])[:45])


def test_arrays_of_any_layout_and_scale_give_the_same_pixels():
    pixels = make_random_pixels(0)
    for array in (pixels.transpose(2, 0, 1), pixels / 255, pixels.astype(np.float32), pixels.tolist()):
        np.testing.assert_array_equal(Preprocessing((12, 16)).pixels(array), pixels)
    with pytest.raises(DataError, match="run from -"):
        Preprocessing((12, 16))(pixels - 100.0)


def test_crop_equals_resize_then_center_crop():
    image = Image.fromarray(make_random_pixels(0, (75, 101, 3)))
    expected = np.asarray(image.resize((43, 32), Image.Resampling.BILINEAR))[2:30, 8:36]
    actual = Preprocessing((28, 28), crop_fraction=0.875).pixels(image)
    assert np.abs(actual.astype(int) - expected).max() <= 1


def test_pad_keeps_the_whole_image_and_stretch_fills_the_input():
    wide_image = np.full((10, 40), 200, np.uint8)
    assert Preprocessing((8, 8), 1, fit="pad").pixels(wide_image)[:, 0, 0].tolist() == [0, 0, 0, 200, 200, 0, 0, 0]
    assert (Preprocessing((8, 8), 1, fit="stretch").pixels(wide_image) == 200).all()


def test_a_large_jpeg_decoded_small_is_close_to_the_full_decoding():
    content = encode_image(Image.fromarray(make_random_pixels(0)).resize((800, 600), Image.Resampling.BICUBIC), "JPEG")
    preprocessing = Preprocessing((32, 32))
    assert np.abs(preprocessing(content) - preprocessing(read_image(content))).mean() < 0.01


def test_normalization_round_trips():
    preprocessing, pixels = Preprocessing((12, 16), mean=(0.1, 0.2, 0.3), std=(0.5, 0.25, 2.0)), make_random_pixels(0)
    np.testing.assert_allclose(
        preprocessing(pixels), ((pixels / 255 - preprocessing.mean) / preprocessing.std).transpose(2, 0, 1), atol=1e-6
    )
    np.testing.assert_array_equal(preprocessing.to_picture(preprocessing(pixels)), pixels)


def test_preprocessing_round_trips_through_json():
    preprocessing = Preprocessing((8, 9), 2, (0.1, 0.2), (0.3,), "pad", window=(3, 4000))
    assert Preprocessing.from_dict(json.loads(json.dumps(preprocessing.to_dict()))) == preprocessing


@pytest.mark.parametrize("field", ["size", "channels", "mean", "std", "fit", "crop_fraction", "window", "unknown"])
@pytest.mark.parametrize("value", ["x", float("nan"), [1, 1, 1, 1], {"a": 1}, [[1], 2], 10**400], ids=range(6))
def test_malformed_preprocessing_is_refused(field, value):
    with pytest.raises(SettingsError):
        Preprocessing.from_dict({"size": [8, 8], field: value})
