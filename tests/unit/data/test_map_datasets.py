"""`open_data` with map-style data sets."""

import numpy as np
import pytest
from image_files import make_random_pixels, write_idx_set, write_images
from PIL import Image

import lamina
from lamina import transforms
from lamina.data import open_data, read_image
from lamina.datasets import MNIST, ImageFolder
from lamina.errors import DataError
from lamina.utils.data import DataLoader, Subset, TensorDataset

PIXELS = make_random_pixels(0, (4, 8, 8, 3))


def get_labels(samples):
    return [samples.classes[label] for label in samples.labels]


@pytest.fixture
def image_paths(tmp_path):
    return write_images(tmp_path, "cat/1.png", "cat/2.png", "dog/1.png", "dog/2.png")


def test_an_image_folder_without_transforms_is_not_decoded(tmp_path, image_paths):
    image_paths[0].write_bytes(b"corrupt")
    dataset = ImageFolder(tmp_path)
    data = open_data({"train": Subset(dataset, [0, 1, -1]), "val": Subset(Subset(dataset, [1, 2]), [1])})
    assert data.train.source == [*image_paths[:2], image_paths[3]] and data.validation.source == [image_paths[2]]
    assert get_labels(data.train) == ["cat", "cat", "dog"] and get_labels(data.validation) == ["dog"]


def test_to_tensor_is_undone(tmp_path, image_paths):
    samples = open_data(ImageFolder(tmp_path, transforms.ToTensor())).train
    np.testing.assert_array_equal(samples.source, np.stack([read_image(path) for path in image_paths]), strict=True)
    assert get_labels(samples) == ["cat", "cat", "dog", "dog"]


def test_concatenated_data_sets_keep_their_own_class_names(tmp_path):
    write_images(tmp_path, "first/a/1.png", "first/b/1.png", "second/b/1.png", "second/c/1.png")
    data = open_data(ImageFolder(tmp_path / "first") + ImageFolder(tmp_path / "second"))
    assert data.classes == ("a", "b", "c") and get_labels(data.train) == ["a", "b", "b", "c"]


def test_remapped_labels_do_not_take_the_class_names(tmp_path, image_paths):
    class SwappedLabels(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, 1 - label

    for dataset in SwappedLabels(tmp_path), ImageFolder(tmp_path, target_transform=lambda label: 1 - label):
        assert get_labels(open_data(dataset).train) == ["1", "1", "0", "0"]


def test_mnist(tmp_path):
    images, labels = write_idx_set(tmp_path / "mnist")
    dataset = MNIST(tmp_path)
    samples = open_data(dataset).train
    np.testing.assert_array_equal(samples.source[..., 0], images)
    assert samples.labels.tolist() == labels.tolist() and list(samples.classes) == dataset.classes


def test_floats_that_are_not_8_bit_keep_their_values():
    images = np.random.default_rng(0).random((4, 3, 8, 8), np.float32)
    images[0] = 1
    samples = open_data(TensorDataset(lamina.tensor(images), lamina.tensor([0, 1, 0, 1]))).train
    np.testing.assert_array_equal(samples.source, images.transpose(0, 2, 3, 1), strict=True)


def test_floats_from_0_to_255_share_one_scale():
    images = PIXELS.astype(np.float32)
    images[0] = 1
    np.testing.assert_array_equal(open_data([(image, 0) for image in images]).train.source, images)


def test_a_list_of_pairs_with_images_of_different_sizes():
    pairs = [(Image.fromarray(PIXELS[index, index:]), name) for index, name in enumerate("abab")]
    samples = open_data(pairs).train
    assert [samples.image(index).shape[0] for index in range(4)] == [8, 7, 6, 5] and get_labels(samples) == [*"abab"]


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (transforms.Compose([transforms.ToTensor(), lambda image: image * 2 - 1]), "normalized already"),
        (lambda image: np.asarray(image).ravel(), "Sample 0 .* shape"),
    ],
)
def test_unsupported_transforms_are_refused(tmp_path, image_paths, transform, cause):
    with pytest.raises(DataError, match=cause):
        open_data(ImageFolder(tmp_path, transform))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([{"image": PIXELS[0], "label": 0}] * 3, "Return a pair"),
        ([(PIXELS[0], {"boxes": []})] * 3, "Return a pair"),
        ([(PIXELS[0], [0] * length) for length in (1, 2, 3)], "differ in shape"),
        ([], "no label+ed images"),
        (DataLoader([(PIXELS[0], 0)] * 3), "not DataLoader"),
        ((Subset([(PIXELS[0], 0)], [0]),) * 2, "dictionary"),
    ],
)
def test_other_samples_and_containers_are_refused(data, cause):
    with pytest.raises(DataError, match=cause):
        open_data(data)


def test_train_and_evaluate_take_a_data_set(tmp_path):
    pairs = [(pixels, "ab"[index % 2]) for index, pixels in enumerate(make_random_pixels(0, (16, 8, 8, 3)))]
    model = lamina.train(Subset(pairs, range(12)), width=4, epochs=1, out=tmp_path / "run", quiet=True)
    assert model.classes == ["a", "b"] and model.evaluate(Subset(pairs, range(12, 16))).images == 4


@pytest.mark.parametrize(("label", "task"), [(0.5, "regression"), (np.array([1, 0, 1]), "multilabel")])
def test_labels_for_other_tasks(label, task):
    samples = open_data([(PIXELS[0], label)] * 3).train
    assert samples.task == task and (samples.targets == label).all()


MASKS = PIXELS[..., 0] // 100


@pytest.mark.parametrize(
    "data",
    [
        list(zip(PIXELS, MASKS, strict=True)),
        TensorDataset(lamina.tensor(PIXELS.transpose(0, 3, 1, 2)) / 255, lamina.tensor(MASKS[:, None]).float()),
        (PIXELS, MASKS[:, None]),
    ],
    ids=["pairs", "tensors", "arrays"],
)
def test_masks_are_segmentation_targets(data):
    samples = open_data(data).train
    np.testing.assert_array_equal([mask.read() for mask in samples.targets], MASKS)
    with pytest.raises(DataError, match="segmentation"):
        open_data(data, task="classification")


def test_masks_may_differ_in_size():
    samples = open_data(
        [(PIXELS[index, :height], MASKS[index, :height]) for index, height in enumerate((8, 6, 7))]
    ).train
    assert [mask.size for mask in samples.targets] == [(8, 8), (6, 8), (7, 8)]


def test_masks_with_random_transforms_are_refused():
    class ShiftedMasks:
        def __len__(self):
            return len(PIXELS)

        def __getitem__(self, index):
            shift = int(lamina.randint(0, 8, (1,)).item())
            return np.roll(PIXELS[index], shift, 0), np.roll(MASKS[index], shift, 0)

    with pytest.raises(DataError, match="masks and random transforms"):
        open_data(ShiftedMasks())
