import colorsys
from dataclasses import replace

import numpy as np
import pytest
from image_files import encode_image, make_random_pixels, write_file
from PIL import Image
from scipy import ndimage

from lamina.data import Augmentation, Batches, Preprocessing, batch_ops, filter_kernels, open_data, survey
from lamina.errors import SettingsError, UnsupportedError

AUGMENTATIONS = {
    "shift": 2,
    "crop": 0.3,
    "flip": True,
    "vertical_flip": True,
    "quarter_turns": True,
    "rotation": 20,
    "color": 0.3,
    "blur": 0.5,
    "cutout": 0.4,
    "mixup": 1.0,
}


def make_samples(count, shape=(8, 8, 3), labels=None):
    return open_data((make_random_pixels(0, (count, *shape)), np.arange(count) % 3 if labels is None else labels)).train


@pytest.fixture
def files(tmp_path):
    for index in range(12):
        image = Image.fromarray(make_random_pixels(index, (20 + 3 * index, 40, 3))).convert("L" if index % 3 else "RGB")
        write_file(tmp_path / "data" / "ab"[index % 2] / f"{index}.png", encode_image(image))
    return open_data(tmp_path / "data").train


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
def test_evaluation_batches_equal_prediction_inputs(files, fit):
    for samples, size in ((files, 16), (make_samples(12), 8), (make_samples(12), 6), (make_samples(12), 20)):
        preprocessing = Preprocessing.for_samples(samples, size=size, fit=fit)
        batches = list(Batches(samples, preprocessing, 5))
        assert [len(batch.labels) for batch in batches] == [5, 5, 2]
        expected = [preprocessing(samples.image(index)) for index in range(12)]
        np.testing.assert_array_equal(np.concatenate([batch.images for batch in batches]), expected)
        assert abs(np.mean(expected)) < 1e-3 and abs(np.std(expected) - 1) < 1e-3


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
def test_a_batch_depends_only_on_seed_epoch_and_step(files, fit):
    def make_batches(seed):
        preprocessing = Preprocessing((16, 16), fit=fit)
        return Batches(files, preprocessing, 4, shuffle=True, augmentation=Augmentation(**AUGMENTATIONS), seed=seed)

    uninterrupted = make_batches(1)
    history = {(epoch, step): uninterrupted.batch(epoch, step, 12) for epoch in range(2) for step in range(3)}
    resumed = make_batches(1).batch(1, 2, 12)
    assert resumed.images.shape == (4, 3, 12, 12) and resumed.images.dtype == np.float32
    for actual, expected in zip(resumed, history[1, 2], strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert not np.array_equal(resumed.images, history[0, 2].images)
    assert not np.array_equal(resumed.images, make_batches(2).batch(1, 2, 12).images)


def test_large_batches_made_on_threads_keep_their_order():
    samples, preprocessing = make_samples(9, (300, 300, 3)), Preprocessing((300, 300))
    np.testing.assert_array_equal(
        Batches(samples, preprocessing, 9).batch(0, 0).images, preprocessing.normalize(samples.source)
    )


@pytest.mark.parametrize(("count", "size", "expected"), [(65, 64, [64]), (12, 128, [12]), (1, 8, [2]), (7, 4, [4, 4])])
def test_an_epoch_has_at_least_one_batch_of_two(count, size, expected):
    batches = list(Batches(make_samples(count), Preprocessing((8, 8)), size, shuffle=True))
    assert [len(batch.labels) for batch in batches] == expected
    assert len(set(np.concatenate([batch.indices for batch in batches]))) == min(count, sum(expected))


def test_balance_samples_every_class_equally():
    batches = Batches(
        make_samples(60, labels=np.repeat([0, 1, 2], [50, 9, 1])), Preprocessing((8, 8)), 20, balance=True
    )
    assert np.bincount(np.concatenate([batch.labels for batch in batches])).tolist() == [20, 20, 20]


@pytest.mark.parametrize("name", AUGMENTATIONS)
@pytest.mark.parametrize("shape", [(8, 8, 3), (6, 9, 1), (8, 8, 5)])
def test_each_augmentation_changes_the_batch_but_not_the_source(name, shape):
    samples, preprocessing = make_samples(16, shape), Preprocessing(shape[:2], shape[2])
    augmented = (
        Batches(samples, preprocessing, 16, augmentation=Augmentation(**{name: AUGMENTATIONS[name]})).batch(0, 0).images
    )
    assert augmented.min() >= 0 and augmented.max() <= 1.0001
    assert not np.allclose(augmented, preprocessing.normalize(samples.source))
    np.testing.assert_array_equal(samples.source, make_random_pixels(0, (16, *shape)))


def test_shifts_cover_their_range():
    dots = np.zeros((400, 9, 9), np.uint8)
    dots[:, 4, 4] = 255
    batches = Batches(open_data((dots, [0] * 400)).train, Preprocessing((9, 9), 1), 400, augmentation=Augmentation(2))
    positions = np.argwhere(batches.batch(0, 0).images[:, 0])
    assert len(positions) == 400
    assert {(y, x) for _, y, x in positions} == {(y, x) for y in range(2, 7) for x in range(2, 7)}


def transform_images_and_masks(masks, scale, **options):
    images = [(mask[..., None] * scale).astype(np.uint8) for mask in masks]
    labels, random = np.zeros(len(masks), int), np.random.default_rng(0)
    params = Augmentation(**options).sample_params(images, labels, (48, 48), random, stretch=False)
    return params.transform_images(images, 255)[:, 0], params.transform_masks(masks)


GEOMETRIC = {
    name: AUGMENTATIONS[name] for name in ("shift", "crop", "flip", "vertical_flip", "quarter_turns", "rotation")
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
@pytest.mark.parametrize("names", [[name] for name in GEOMETRIC] + [list(GEOMETRIC)], ids="+".join)
def test_masks_get_the_geometry_of_their_images_and_no_new_values(names, dtype):
    masks = (make_random_pixels(0, (16, 4, 4), 3, dtype) * 5).repeat(12, axis=1).repeat(12, axis=2)
    original = masks.copy()
    images, actual = transform_images_and_masks(masks, 20, **{name: GEOMETRIC[name] for name in names})
    assert actual.dtype == dtype and set(np.unique(actual)) == {0, 5, 10} and (actual != masks).any()
    np.testing.assert_array_equal(masks, original)
    if {"crop", "rotation"} & set(names):  # Bilinear resampling blends the image within two pixels of a boundary.
        is_interior = ndimage.maximum_filter(actual, (1, 5, 5)) == ndimage.minimum_filter(actual, (1, 5, 5))
        assert is_interior.mean() > 0.5
        # The exceptions are replicated edges, blended across a boundary just outside the crop.
        assert np.isclose(images[is_interior], 20 * actual[is_interior], atol=25).mean() > 0.999
    else:
        np.testing.assert_array_equal(images, 20 * actual)


def test_photometric_augmentations_leave_masks_unchanged():
    masks = make_random_pixels(0, (8, 48, 48), 10)
    images, actual = transform_images_and_masks(masks, 20, color=0.5, blur=1, cutout=0.5)
    np.testing.assert_array_equal(actual, masks)
    assert not np.allclose(images, masks * 20)


@pytest.mark.parametrize("mixup", [0, 2])
@pytest.mark.parametrize("target_shape", [(), (4,)])
def test_targets_follow_their_images(mixup, target_shape):
    values = np.arange(10, dtype=np.float32)
    samples = open_data((values.astype(np.uint8).repeat(16).reshape(10, 4, 4), [0, 1] * 5)).train
    assert samples.targets is samples.labels
    samples = replace(samples, target_source=np.multiply.outer(values, np.ones(target_shape, np.float32))).take(
        values > 2
    )
    batches = Batches(samples, Preprocessing((4, 4), 1), 7, shuffle=True, augmentation=Augmentation(mixup=mixup))
    batch = batches.batch(0, 0)
    assert batch.targets.shape == (7, *target_shape) and batch.labels.tolist() == samples.labels[batch.indices].tolist()
    np.testing.assert_allclose(batch.targets.T - batch.images[:, 0, 0, 0] * 255, 0, atol=1e-5)
    np.testing.assert_array_equal(batches.batch(0, 0, rows=range(2, 5)).targets, batch.targets[2:5])


def test_samples_hold_masks_but_batches_refuse_them():
    masks = make_random_pixels(0, (4, 8, 8))
    samples = replace(make_samples(4), target_source=masks).take(slice(1, 3))
    np.testing.assert_array_equal(samples.targets, masks[1:3])
    with pytest.raises(UnsupportedError, match="masks"):
        Batches(samples, Preprocessing((8, 8)), 2)


def test_mixup_blends_images_and_targets_alike():
    samples = open_data((np.arange(3, dtype=np.uint8).repeat(16).reshape(3, 4, 4), [0, 1, 2])).train
    batch = Batches(samples, Preprocessing((4, 4), 1), 3, augmentation=Augmentation(mixup=2)).batch(0, 0)
    np.testing.assert_allclose(batch.images[:, 0, 0, 0] * 255, batch.targets @ [0, 1, 2], atol=1e-5)
    np.testing.assert_allclose(batch.targets.sum(axis=1), 1, atol=1e-6)


@pytest.mark.parametrize("options", [{"shift": 1.5}, {"crop": 2}, {"rotation": -1}, {"mixup": float("nan")}])
def test_invalid_augmentation_is_refused(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        Augmentation(**options)


@pytest.mark.parametrize(("gigabytes", "deferred_decode_count"), [("1", 0), ("0.000004", 5), ("0", 10)])
def test_the_cache_is_bounded_and_decodes_once(files, tmp_path, monkeypatch, gigabytes, deferred_decode_count):
    preprocessing, calls, decode = Preprocessing((16, 16)), [], Preprocessing.picture
    expected = Batches(files, preprocessing, 12).batch(0, 0).images
    monkeypatch.setattr("lamina.data.batches._MAX_CACHE_BYTES", 2 * 16 * 16 * 3)
    monkeypatch.setattr(Preprocessing, "picture", lambda *arguments: calls.append(1) or decode(*arguments))
    monkeypatch.setenv("LAMINA_IMAGE_CACHE_GB", gigabytes)
    monkeypatch.setenv("LAMINA_CACHE", str(tmp_path / "cache"))
    batches = Batches(files, preprocessing, 12)
    assert len(calls) == 12 - deferred_decode_count
    np.testing.assert_array_equal(batches.batch(0, 0).images, expected)
    assert len(calls) == 12


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_microscope_data_keeps_its_precision(tmp_path, dtype):
    ramp = (np.arange(64 * 64).reshape(64, 64) + 100).astype(dtype)
    hot = np.where(ramp == 2000, 65535, ramp).astype(dtype)
    for name, pixels in (("a/1.tif", ramp), ("b/1.tif", hot)):
        write_file(tmp_path / name, encode_image(pixels, "TIFF"))
    samples = open_data(tmp_path).train
    preprocessing = Preprocessing.for_samples(samples)
    assert preprocessing.window == (100, 4194 + 4 * (4194 - 101)) and preprocessing.channels == 1
    for batch in (
        Batches(samples, preprocessing, 1),
        Batches(samples, replace(preprocessing, channels=3, mean=0, std=1), 1),
    ):
        assert len(np.unique(batch.batch(0, 0).images)) == 4096


def test_digits_are_not_symmetric_and_noise_is():
    digits = open_data().test
    assert not survey(digits).symmetric
    assert not survey(replace(digits, classes=tuple(f"digit {name}" for name in digits.classes))).symmetric
    assert survey(make_samples(300)).symmetric


def test_warp_agrees_with_scipy():
    images = make_random_pixels(0, (2, 3, 9, 14)).astype(np.float32)
    rotated = batch_ops.warp_affine(images, batch_ops.make_rotation_matrices(np.array([25.0, -70.0])))
    for image, actual, angle in zip(images, rotated, (25, -70), strict=True):
        expected = ndimage.rotate(image, angle, axes=(2, 1), reshape=False, order=1, mode="nearest")
        np.testing.assert_allclose(actual, expected, atol=0.01)


def test_hue_agrees_with_colorsys():
    pixels = make_random_pixels(0, (1, 3, 1, 50)) / 255
    pixels[..., 0] = 0.5
    for before, after in zip(pixels[0, :, 0].T, batch_ops.adjust_hue(pixels, np.array([-0.3]))[0, :, 0].T, strict=True):
        hue, saturation, value = colorsys.rgb_to_hsv(*before)
        np.testing.assert_allclose(after, colorsys.hsv_to_rgb((hue - 0.3) % 1, saturation, value), atol=1e-5)


def test_classical_kernels():
    image = make_random_pixels(0, (9, 11)).astype(np.float32)
    for kernel in (
        filter_kernels.make_gaussian_kernel(1.2),
        filter_kernels.make_box_kernel(5),
        filter_kernels.make_motion_kernel(7, 30),
        filter_kernels.make_lens_kernel(5),
        filter_kernels.make_sharpen_kernel(),
    ):
        assert kernel.sum() == pytest.approx(1, abs=1e-6)
        expected = ndimage.correlate(image, kernel, mode="mirror")
        np.testing.assert_allclose(filter_kernels.correlate_2d(image, kernel), expected, atol=1e-3)
    for axis, kernel in enumerate((filter_kernels.make_sobel_y_kernel(), filter_kernels.make_sobel_x_kernel())):
        np.testing.assert_allclose(
            filter_kernels.correlate_2d(image, kernel), ndimage.sobel(image, axis, mode="mirror")
        )
    np.testing.assert_allclose(
        batch_ops.apply_gaussian_blur(image, 1.0), ndimage.gaussian_filter(image, 1, mode="mirror", radius=3), atol=1e-3
    )
    np.testing.assert_allclose(filter_kernels.make_motion_kernel(3), [[0, 0, 0], [1 / 3] * 3, [0, 0, 0]])
    with pytest.raises(SettingsError, match="odd"):
        filter_kernels.make_box_kernel(4)
