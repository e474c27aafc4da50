"""One intensity scale for every image and entry point, and an error where the scale is unknown."""

import io

import numpy as np
import pytest
import tifffile
from image_files import encode_image, encode_png, make_random_pixels, write_file

import lamina
from lamina import nn, transforms
from lamina.data import Batches, Preprocessing, open_data, read_image
from lamina.data.intensity import parse_window
from lamina.datasets import ImageFolder
from lamina.errors import DataError, SettingsError
from lamina.utils.data import DataLoader

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def make_samples(images):
    return open_data((images, np.arange(len(images)) % 2)).train


def make_gaussian_noise(image_count):
    return np.random.default_rng(0).normal(1000, 30, (image_count, 16, 16)).astype(np.uint16)


def encode_with_no_data(pixels, declared, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, pixels, extratags=[(42113, "s", 0, declared)], **options)
    return stream.getvalue()


@pytest.mark.parametrize("as_files", [False, True])
def test_window_includes_a_feature_of_one_image_among_many(as_files):
    images = make_gaussian_noise(900)
    images[777, 4, 4:6] = 1500
    samples = make_samples([encode_image(image) for image in images] if as_files else images)
    assert Preprocessing.for_samples(samples).window == (images.min(), 1500)


@pytest.mark.parametrize("as_files", [False, True])
@pytest.mark.parametrize(("value", "step"), [(65535, 1000), (30_000, 1000), (0, 1000), (65535, 3), (16383, 3)])
def test_rare_or_saturated_cluster_stands_out_without_flattening_the_others(as_files, value, step):
    images = make_gaussian_noise(160) // 4 + 5000
    images[5::step, 8:10, 8:10] = value
    preprocessing = Preprocessing.for_samples(make_samples(list(map(encode_image, images)) if as_files else images))
    assert np.abs(preprocessing(images[5])).max() > 5 * np.abs(preprocessing(images[4])).max()
    assert preprocessing(images[4]).std() > 0.3


@pytest.mark.parametrize("class_size", [1, 9, 80])
def test_window_includes_the_feature_that_defines_a_class(class_size):
    images, labels = make_gaussian_noise(160), np.arange(160) < class_size
    images[labels, 4, 4:6] = 30_000
    assert Preprocessing.for_samples(open_data((images, labels.astype(int))).train).window == (images.min(), 30_000)


def test_isolated_pixel_stands_out_without_flattening_the_others():
    images = make_gaussian_noise(40).astype(np.float32)
    images[3, 4, 4] = 1e9
    preprocessing = Preprocessing.for_samples(make_samples(images))
    assert preprocessing(images[3]).max() > 5 * preprocessing(images[2]).max()
    assert preprocessing(images[2]).std() > 0.5


@pytest.mark.parametrize(
    ("dtype", "declared"),
    [
        ("float32", "-9999"),
        ("float32", "nan"),
        ("float32", "-3.4028234663852886e+38"),
        ("float64", "-9999"),
        ("int16", "-32768"),
        ("uint16", "65535"),
    ],
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_declared_no_data_is_black_and_outside_the_window(dtype, declared, channel_count):
    images = np.stack([100 + 63 * RAMP, 200 + 63 * RAMP]).round().astype(dtype)[..., None].repeat(channel_count, 3)
    images[:, 2:5] = float(declared)
    options = {"photometric": "rgb" if channel_count == 3 else "minisblack"}
    files = [encode_with_no_data(image.squeeze(), declared, **options) for image in images]
    preprocessing = Preprocessing.for_samples(make_samples(files))
    assert preprocessing.window == (100, 263)
    pixels = preprocessing.pixels(files[1])
    assert not pixels[2:5].any()
    np.testing.assert_allclose(pixels[5:], (images[1, 5:] - 100) / 163, atol=1e-6)


def test_transparent_color_is_outside_the_window():
    rows = [np.array([7, 7, 1000, 1200], ">u2").tobytes()] * 4
    content = encode_png(4, 4, 16, 0, rows, [7])
    preprocessing = Preprocessing.for_samples(make_samples([content] * 2))
    assert preprocessing.window == (1000, 1200)
    assert preprocessing.pixels(content)[0, :, 0].tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint16"])
@pytest.mark.parametrize("window", [(100, 500), (0, 4095)])
def test_dark_split_uses_the_window(dtype, window):
    images = (make_random_pixels(0, (4, 8, 8), 100) + 120).astype(dtype)
    preprocessing = Preprocessing((8, 8), 1, window=window)
    expected = (images[:, None] - window[0]) / (window[1] - window[0])
    samples = make_samples(images)
    np.testing.assert_allclose(Batches(samples, preprocessing, 4).batch(0, 0).images, expected, atol=1e-6)
    np.testing.assert_allclose([preprocessing(samples.image(index)) for index in range(4)], expected, atol=1e-6)


def test_low_counts_in_floats_are_not_taken_as_fractions():
    images = np.stack([make_random_pixels(0, (8, 8), 2), make_random_pixels(1, (8, 8), 200)]).astype(np.float32)
    preprocessing = Preprocessing.for_samples(make_samples(images), mean=0, std=1)
    np.testing.assert_allclose([preprocessing(image)[0] for image in images], images / 255, atol=1e-6)


@pytest.mark.parametrize("max_value", [255, 1023, 4095, 16383])
def test_few_bits_in_sixteen_need_a_window(max_value):
    content, preprocessing = encode_image((RAMP * max_value).round().astype(np.uint16)), Preprocessing((8, 8), 1)
    with pytest.raises(DataError, match=r"unknown scale.*--window"):
        preprocessing(content)
    np.testing.assert_allclose(preprocessing.with_overrides(window=(0, max_value))(content)[0], RAMP, atol=0.003)


def test_hot_pixel_and_white_label_do_not_make_twelve_bits_sixteen():
    pixels = make_random_pixels(0, (128, 128), 4096, np.uint16)
    pixels[:4, :20], pixels[50, 50] = 65535, 40_000
    with pytest.raises(DataError, match="unknown scale"):
        Preprocessing((8, 8), 1)(pixels)


def test_dark_image_widened_from_eight_bits_has_a_known_scale():
    pixels = make_random_pixels(0, (8, 8), 20)
    np.testing.assert_array_equal(Preprocessing((8, 8), 1).pixels(pixels * np.uint16(257))[..., 0], pixels)


def test_image_on_another_scale_than_the_window_gets_an_error():
    preprocessing = Preprocessing((8, 8), 1, window=(900, 1300))
    classifier = lamina.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), ["a", "b"], preprocessing)
    images = [
        (900 + 500 * RAMP).astype(np.uint16),
        (65535 * RAMP).astype(np.uint16),
        RAMP,
        make_random_pixels(0, (8, 8)),
    ]
    errors = [prediction.error for prediction in classifier.predict(images)]
    assert errors[0] is None and all("--window" in error for error in errors[1:])


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_image_folder_needs_a_window_and_applies_it_to_every_file(tmp_path, dtype):
    for name, max_value in ("bright", 3000), ("dim", 200):
        write_file(tmp_path / name / "0.tif", encode_image((RAMP * max_value).astype(dtype), "TIFF"))
    for index in range(2):
        with pytest.raises(DataError, match=r"0\.tif.*window="):
            ImageFolder(tmp_path)[index]
    dataset = ImageFolder(tmp_path, transforms.PILToTensor(), window=(0, 3000))
    assert [int(image.max()) for image, _ in dataset] == [255, 17]
    assert next(iter(DataLoader(dataset, 2)))[0].numpy().max(axis=(1, 2, 3)).tolist() == [255, 17]


def test_read_image_never_stretches():
    content = encode_image((RAMP * 300).astype(np.float32), "TIFF")
    with pytest.raises(DataError, match="unknown scale"):
        read_image(content)
    assert read_image(content, window=(0, 3000)).max() == 26


@pytest.mark.parametrize("text", ["", "5", "5,5", "9,1", "0,inf", "a,b", "1,2,3"])
def test_malformed_window_is_refused(text):
    with pytest.raises(SettingsError, match="0,4095"):
        parse_window(text)
