"""`lamina.train` on torchvision's own data set and transforms."""

import numpy as np
import torch
from torchvision import datasets, transforms
from training_cases import make_band_images, train_small_network, write_class_directories

from lamina.data import Batches, open_data


def test_an_image_folder_with_random_transforms_trains(tmp_path):
    steps = [transforms.Grayscale(), transforms.RandomCrop(8, padding=1), transforms.ToTensor()]
    steps += [transforms.Normalize([0.4], [0.2]), transforms.RandomErasing()]
    root = write_class_directories(tmp_path / "data", *make_band_images())
    dataset, state = datasets.ImageFolder(root, transforms.Compose(steps)), torch.get_rng_state()
    result = train_small_network(dataset, tmp_path / "run", epochs=8)
    assert result.classifier.classes == list("abc") and result.evaluation.accuracy > 0.9
    assert torch.equal(torch.get_rng_state(), state)

    batches = Batches(open_data(dataset).train, result.classifier.preprocessing, 60, shuffle=True)
    first, repeated, second = (batches.batch(epoch, 0) for epoch in (0, 0, 1))
    np.testing.assert_array_equal(first.images, repeated.images)
    differences = first.images[np.argsort(first.indices)] != second.images[np.argsort(second.indices)]
    assert differences.any((1, 2, 3)).mean() > 0.8
