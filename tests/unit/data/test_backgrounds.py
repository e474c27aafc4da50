from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from lamina import Classifier, nn
from lamina.data import Batches, Preprocessing, open_data
from lamina.errors import SettingsError


@pytest.fixture(scope="module")
def digits():
    samples = open_data().test
    return np.stack([samples.image(index) for index in range(300)]).reshape(-1, 28, 28), samples.labels[:300]


def measure_preprocessing(images, labels, **fields):
    return Preprocessing.for_samples(open_data((images, labels)).train, **fields)


@pytest.mark.parametrize("background", ["black", "white"])
def test_only_the_opposite_polarity_is_inverted(digits, background):
    images = digits[0] if background == "black" else 255 - digits[0]
    preprocessing = measure_preprocessing(images, digits[1])
    assert preprocessing.background == background and Preprocessing.from_dict(preprocessing.to_dict()) == preprocessing
    for image in images[:50]:
        assert np.array_equal(preprocessing.pixels(image)[..., 0], image)
        assert np.abs(preprocessing.pixels(255 - image)[..., 0].astype(int) - image).mean() < 8


def test_low_contrast_and_transparent_digits_are_inverted(digits):
    preprocessing, digit = measure_preprocessing(*digits), digits[0][0]
    large = np.asarray(Image.fromarray(digit).resize((280, 280), Image.Resampling.NEAREST))
    low_contrast_on_gray = (170 - 0.3 * large + np.linspace(-5, 5, 280)).astype(np.uint8)
    black_on_transparent = Image.new("RGBA", (280, 280))
    black_on_transparent.putalpha(Image.fromarray(large))
    for image in low_contrast_on_gray, black_on_transparent:
        assert np.abs(preprocessing.pixels(image)[..., 0].astype(int) - digit).mean() < 10
    assert preprocessing.pixels(np.full((28, 28), 255, np.uint8)).min() == 255


def test_evaluation_batches_invert_like_predict(digits):
    preprocessing, images = measure_preprocessing(*digits), np.concatenate([digits[0][:4], 255 - digits[0][:4]])
    (batch,) = Batches(open_data((images, digits[1][:8])).train, preprocessing, 8)
    assert np.array_equal(batch.images, [preprocessing(image) for image in images])


def test_no_background_is_assumed_where_it_varies_or_defines_a_class(digits):
    images, labels = np.tile(digits[0], (10, 1, 1)), np.tile(digits[1], 10)
    images[-1], labels[-1] = 255 - images[-1], 10
    assert measure_preprocessing(images, labels).background is None
    assert (
        measure_preprocessing(np.random.default_rng(0).integers(0, 256, (300, 28, 28), np.uint8), digits[1]).background
        is None
    )
    assert measure_preprocessing(*digits, fit="pad").background is None
    with pytest.raises(SettingsError, match="only for gray"):
        replace(measure_preprocessing(*digits), channels=3)


@pytest.mark.parametrize("background", ["black", "white"])
@pytest.mark.parametrize("frame_width", [1, 3, 8, 20])
def test_frame_in_the_opposite_color_causes_no_inversion(digits, background, frame_width):
    preprocessing = Preprocessing((28, 28), 1, background=background)
    for digit in digits[0][:30]:
        framed = np.pad(digit, frame_width, constant_values=255)
        image = framed if background == "black" else 255 - framed
        inputs, is_inverted = preprocessing.prepare_input(image)
        assert not is_inverted
        np.testing.assert_array_equal(inputs, preprocessing.with_overrides(invert=False)(image))


def test_thin_strokes_in_uneven_light_are_inverted(digits):
    preprocessing, lighting = measure_preprocessing(*digits), np.linspace(0.85, 1.12, 28)
    for digit in digits[0][:50]:
        assert preprocessing.prepare_input(((170 - 60 * (digit > 200)) * lighting).astype(np.uint8))[1]


RAMP = np.linspace(0, 1, 28)
SHADOWS = {
    "horizontal": 153 + 77 * RAMP,
    "vertical": 240 - 140 * RAMP[:, None],
    "diagonal": 130 + 55 * (RAMP + RAMP[:, None]),
    "sharp": np.where(RAMP < 0.45, 120, 230),
}


@pytest.mark.parametrize("shadow", SHADOWS)
def test_dark_digit_on_a_shadowed_background_is_inverted(digits, shadow):
    preprocessing = Preprocessing((28, 28), 1, background="black")
    for digit in digits[0][:50]:
        image = (SHADOWS[shadow] * (1 - digit / 300)).astype(np.uint8)
        assert np.abs(preprocessing.pixels(image)[..., 0].astype(int) - digit).mean() < 8


def test_shadowed_light_digits_solid_shapes_and_dark_edges_are_not_inverted(digits):
    preprocessing, shadow = Preprocessing((28, 28), 1, background="black"), SHADOWS["horizontal"]
    light_digits = [np.maximum(shadow - 30, digit) for digit in digits[0][:30]]
    dark_edges = [np.where(RAMP < 0.15, 20, shadow * (1 - digit / 300)) for digit in digits[0][:30]]
    disk = shadow * (np.hypot(RAMP - 0.5, RAMP[:, None] - 0.5) > 0.3)
    for image in *light_digits, *dark_edges, disk, np.tile(shadow, (28, 1)):
        assert not preprocessing.prepare_input(image.astype(np.uint8))[1]


def test_shaded_and_solid_objects_are_not_line_art(digits):
    rows, columns = np.mgrid[-14:14, -14:14]
    radii = np.random.default_rng(0).uniform(7, 12, (300, 1, 1))
    disks = (200 * (np.hypot(rows, columns) < radii)).astype(np.uint8)
    spots = (255 * np.exp(-((np.hypot(rows, columns) / (radii / 2)) ** 2))).astype(np.uint8)
    for images in disks, spots:
        assert measure_preprocessing(images, digits[1]).background is None
    assert not any(measure_preprocessing(*digits).prepare_input(255 - image)[1] for image in disks[:20])


def test_prediction_reports_inversion(digits):
    module = nn.Sequential(nn.Flatten(), nn.Linear(784, 2))
    classifier, images = (
        Classifier(module, ["a", "b"], measure_preprocessing(*digits)),
        [digits[0][0], 255 - digits[0][0]],
    )
    predictions = classifier.predict(images)
    assert [prediction.inverted for prediction in predictions] == [False, True]
    assert [prediction.to_dict().get("inverted") for prediction in predictions] == [None, True]
    assert not classifier.predict(images[1], invert=False).inverted
