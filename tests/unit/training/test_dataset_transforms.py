"""Training on a `Dataset` with random transforms and `Normalize`."""

import random

import numpy as np
import pytest
from PIL import Image
from rank_scenarios import copy_weights
from training_cases import make_band_images, train_small_network

import lamina
from lamina import transforms
from lamina.data import Batches, Preprocessing, open_data
from lamina.errors import DataError
from lamina.utils.data import Dataset, Subset

PIXELS, LABELS = make_band_images()
NORMALIZE = [transforms.ToTensor(), transforms.Normalize([0.4], [0.2])]


class BandDataset(Dataset):
    def __init__(self, *steps):
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(PIXELS[index])), int(LABELS[index])


def flip_with_python(image):
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


def flip_with_numpy(image):
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if np.random.rand() < 0.5 else image


@pytest.mark.parametrize("flip", [transforms.RandomHorizontalFlip(), flip_with_python, flip_with_numpy])
def test_random_steps_are_sampled_anew_each_epoch_and_left_out_of_evaluation(flip):
    dataset = BandDataset(flip, lambda image: image.point(lambda value: 255 - value), *NORMALIZE)
    transform, state = dataset.transform, random.getstate()
    samples = open_data(Subset(dataset, range(60))).train
    np.testing.assert_array_equal(np.array(samples.source)[..., 0], 255 - PIXELS)
    batches = Batches(samples, Preprocessing((8, 8), 1), 60, shuffle=True)

    def find_flipped(epoch):
        batch = batches.batch(epoch, 0)
        pixels = 255 - np.rint(batch.images[np.argsort(batch.indices), 0] * 255)
        is_flipped = (pixels != PIXELS).any((1, 2))
        np.testing.assert_array_equal(pixels[is_flipped], PIXELS[is_flipped, :, ::-1])
        return is_flipped.tolist()

    assert find_flipped(0) == find_flipped(0) != find_flipped(1) and 15 < sum(find_flipped(1)) < 45
    np.testing.assert_array_equal(batches.batch(1, 0, rows=range(7, 30)).images, batches.batch(1, 0).images[7:30])
    assert dataset.transform is transform and random.getstate() == state


def test_a_random_crop_sets_the_size_of_the_evaluated_images():
    assert open_data(BandDataset(transforms.RandomResizedCrop(6))).train.image(0).shape == (6, 6, 1)


def test_randomness_outside_the_transform_gives_a_reproducible_evaluation_sample():
    class NoisyDataset(BandDataset):
        def __getitem__(self, index):
            return PIXELS[index] + np.random.randint(0, 9, (8, 8), np.uint8), LABELS[index]

    first, second = open_data(NoisyDataset()), open_data(NoisyDataset())
    np.testing.assert_array_equal(first.train.source, second.train.source)
    assert "one fixed sample" in first.sources[0]


def test_different_normalizations_are_refused():
    with pytest.raises(DataError, match="differently"):
        open_data(BandDataset(*NORMALIZE) + BandDataset(transforms.ToTensor()))


def test_a_run_keeps_the_normalization_and_resumes_exactly(tmp_path):
    def interrupt_run(metrics):
        raise KeyboardInterrupt

    dataset = BandDataset(transforms.RandomCrop(8, padding=1), flip_with_python, *NORMALIZE)
    expected = train_small_network(dataset, tmp_path / "first")
    classifier, settings = expected.classifier, expected.summary["settings"]
    assert (classifier.preprocessing.mean, classifier.preprocessing.std) == ((0.4,), (0.2,))
    assert (settings["shift"], settings["flip"]) == (0, False)
    with lamina.no_grad():
        probability = classifier.module(BandDataset(*NORMALIZE)[0][0][None]).softmax(1).max().item()
    assert classifier.predict(PIXELS[0], invert=False).probability == pytest.approx(probability, abs=1e-4)
    with pytest.raises(KeyboardInterrupt):
        train_small_network(dataset, tmp_path / "second", callback=interrupt_run)
    actual = train_small_network(dataset, tmp_path / "second", resume=True)
    np.testing.assert_equal(copy_weights(actual.classifier.module), copy_weights(classifier.module))
