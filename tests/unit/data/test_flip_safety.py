import numpy as np
import pytest
from image_files import make_random_pixels
from PIL import Image, ImageDraw, ImageFont

from lamina.data import Augmentation, Batches, Preprocessing, open_data
from lamina.data.flip_safety import find_flip_safe_classes
from lamina.training.defaults import resolve_config
from lamina.training.settings import Settings

BACKGROUNDS = {
    "plain": lambda seed: np.full((4, 4, 3), 60, np.uint8),
    "fixed": lambda seed: make_random_pixels(0, (4, 4, 3), high=150),
    "random": lambda seed: make_random_pixels(seed, (4, 4, 3), high=150),
}


def make_data(subjects, background="random", side=32, image_count=40):
    """A subject is a letter, a mirrored letter (`~b`), or a color for a disk."""
    random, images = np.random.default_rng(0), []
    labels = [subject for subject in subjects for _ in range(image_count)]
    for index, subject in enumerate(labels):
        image = Image.fromarray(BACKGROUNDS[background](index)).resize((side, side))
        x, y = random.integers(8, side - 8, 2).tolist()
        if len(subject) > 2:
            ImageDraw.Draw(image).circle((x, y), 7, fill=subject)
        else:
            ImageDraw.Draw(image).text((x, y), subject[-1], "white", ImageFont.load_default(18), anchor="mm")
        images.append(np.asarray(image)[:, :: -1 if subject[0] == "~" else 1])
    return open_data((np.stack(images), [f"class {label}" for label in labels])).train


def get_safe_names(samples):
    return {name for name, is_safe in zip(samples.classes, find_flip_safe_classes(samples), strict=True) if is_safe}


@pytest.mark.parametrize("side", [32, 128])
@pytest.mark.parametrize("background", BACKGROUNDS)
@pytest.mark.parametrize("subjects", [("b", "~b"), ("b", "d")])
def test_mirror_pairs_are_not_flipped(subjects, background, side):
    assert get_safe_names(make_data(subjects, background, side)) == set()


def test_single_and_blank_images_are_not_flipped():
    assert get_safe_names(make_data(("red", "blue"), image_count=1)) == set()
    assert get_safe_names(open_data((np.zeros((20, 8, 8), np.uint8), [0, 1] * 10)).train) == set()


def test_only_the_mirror_pair_is_exempt_from_the_default_flip():
    samples = make_data(("b", "~b", "red", "blue"))
    choices = resolve_config(Settings(pretrained=False), samples)
    assert choices.augmentation.flip
    assert {samples.classes[label] for label in choices.augmentation.unflipped_labels} == {"class b", "class ~b"}
    assert resolve_config(choices.settings, samples).augmentation == choices.augmentation
    forced = resolve_config(Settings(flip=True, pretrained=False), samples).augmentation
    assert forced.flip and not forced.unflipped_labels


def test_distinct_classes_are_flipped_and_a_mirror_pair_is_not():
    assert resolve_config(Settings(pretrained=False), make_data(("red", "blue"))).settings.flip is True
    assert resolve_config(Settings(pretrained=False), make_data(("b", "~b"))).settings.flip is False


def test_batches_leave_exempt_classes_unflipped():
    samples, preprocessing = open_data((make_random_pixels(0, (40, 4, 4)), [0, 1] * 20)).train, Preprocessing((4, 4), 1)
    plain, augmented = (
        Batches(samples, preprocessing, 40, augmentation=augmentation).batch(0, 0).images
        for augmentation in (None, Augmentation(flip=True, unflipped_labels=(1,)))
    )
    is_flipped = (plain != augmented).any(axis=(1, 2, 3))
    assert is_flipped[::2].any() and not is_flipped[1::2].any()
