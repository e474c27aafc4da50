import csv
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from classifier_cases import CLASSES, compute_outputs, make_classifier, make_images
from PIL import Image
from scipy import special, stats

import lamina
from lamina import nn
from lamina.classifier import Classifier, Evaluation
from lamina.data import Preprocessing, Samples
from lamina.errors import DataError, SettingsError
from lamina.tasks.classification.classifier import Classification
from lamina.tasks.predictor import BatchedExecutable


@pytest.fixture
def model():
    return make_classifier()


def test_every_kind_of_image_gives_the_module_s_probabilities(model, tmp_path):
    pixels = make_images(1)[0]
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    expected = special.softmax(compute_outputs(model.module, model.preprocessing(pixels)[None])[0])
    for image in pixels, pixels.transpose(2, 0, 1), path, str(path), path.read_bytes(), Image.fromarray(pixels):
        prediction = model.predict(image, top_k=9)
        assert prediction.label == CLASSES[expected.argmax()]
        assert dict(prediction.top) == pytest.approx(dict(zip(CLASSES, expected, strict=True)), rel=1e-4)
    assert [prediction.path for prediction in model.predict(tmp_path)] == [str(path)]


def test_three_axes_are_a_batch_for_a_gray_model():
    gray = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), [0, 1], Preprocessing((8, 8), 1))
    digits = make_images(3)[..., 0]
    assert gray.predict(digits) == [gray.predict(digit) for digit in digits]
    assert gray.predict(digits[:0]) == gray.predict([]) == []


def test_a_result_depends_on_neither_the_batch_nor_the_mode(model):
    images = make_images(70)
    model.module.train()
    state = {name: value.numpy().copy() for name, value in model.module.state_dict().items()}
    batched = model.predict(images)
    assert batched == model.predict(images[::-1])[::-1]
    assert batched[66] == model.predict(images[66]) == make_classifier().predict(images[66])
    assert model.module.training
    np.testing.assert_equal({name: value.numpy().copy() for name, value in model.module.state_dict().items()}, state)


def test_changed_weights_take_effect(model):
    model.predict(make_images(1))
    model.module[2].bias.data[3] = 1000
    assert model.predict(make_images(1)[0]).label == CLASSES[3]


def test_a_final_softmax_is_not_applied_twice(model):
    expected = model.predict(make_images(1)[0]).probability
    assert make_classifier("convolution", nn.Softmax(1)).predict(make_images(1)[0]).probability == pytest.approx(
        expected
    )


def test_it_abstains_below_the_threshold(model):
    confident = model.predict(make_images(1)[0])
    assert model.predict(make_images(1)[0], threshold=confident.probability) == confident
    abstained = model.predict(make_images(1)[0], threshold=confident.probability + 1e-6)
    assert abstained.label is None and abstained.to_dict()["top"][0]["label"] == confident.label
    with pytest.raises(SettingsError):
        model.stream(make_images(1), threshold=80)


def test_an_unreadable_image_fails_alone(model):
    first, broken, last = model.predict([make_images(1)[0], b"not an image", make_images(1)[0]])
    assert first == last and broken.label is None and "Cannot read" in broken.error
    with pytest.raises(DataError, match="no such file"):
        model.predict("missing.png")


def test_weights_that_are_not_numbers_give_no_label(model):
    model.module[2].bias.data[0] = np.nan
    assert "not a number" in model.predict(make_images(1))[0].error
    assert model.evaluate((make_images(4), CLASSES)).to_dict()["top5"] == 0


def test_read_ahead_of_an_infinite_stream_is_bounded(model):
    Image.fromarray(make_images(1)[0]).save(encoded := io.BytesIO(), "png")
    counter = itertools.count()
    assert len(list(itertools.islice(model.stream(encoded.getvalue() for _ in counter), 100))) == 100
    assert next(counter) < 400


def test_a_camera_may_reuse_its_buffer(model):
    def iterate_frames(buffer):
        for buffer[...] in make_images(5):
            yield buffer

    assert model.predict(iterate_frames(make_images(1)[0])) == model.predict(make_images(5))


def test_threads_share_a_classifier(model):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.predict, make_images(8))) == make_classifier().predict(make_images(8))


def test_metrics_match_a_worked_example(tmp_path):
    labels, predicted = np.array([0, 0, 0, 1, 1, 2]), np.array([0, 0, 1, 1, 1, 1])
    samples = Samples(make_images(6), np.arange(6), labels, ("=a", "b", "c", "d"))
    logits = np.eye(4)[predicted] * np.arange(1, 7)[:, None]
    evaluation = Evaluation.from_logits(samples, [logits[:4], logits[4:]])
    assert (evaluation.accuracy, evaluation.top(2), evaluation.top(3)) == (4 / 6, 5 / 6, 1)
    assert evaluation.interval() == pytest.approx(tuple(stats.binomtest(4, 6).proportion_ci(method="wilson")))
    assert evaluation.loss == pytest.approx(-special.log_softmax(logits, 1)[range(6), labels].mean())
    assert evaluation.per_class == {"=a": (3, 1, 2 / 3, 0.8), "b": (2, 0.5, 1, 2 / 3), "c": (1, None, 0, 0)}
    assert evaluation.confusion[:3, :2].tolist() == [[2, 1], [0, 2], [0, 1]]
    assert evaluation.most_confused() == [("=a", "b", 1), ("c", "b", 1)]
    assert evaluation.worst_mistakes() == [5, 2]
    evaluation.write_csv(tmp_path / "rows.csv")
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text("utf-8").splitlines()))
    assert [(row["label"], row["correct"]) for row in rows[1:4]] == [("'=a", "1"), ("'=a", "0"), ("b", "1")]


def test_labels_map_by_name(model):
    images = make_images(20)
    labels = [prediction.label for prediction in model.predict(images)]
    assert model.evaluate((images, labels)).accuracy == 1
    with pytest.raises(DataError, match="zebra"):
        model.evaluate((images, [*labels[1:], "zebra"]))


def test_an_image_that_was_trained_on_is_not_counted(model):
    images, labels = make_images(8), CLASSES * 2
    data = {"train": (images[:5], labels[:5]), "test": (images[4:], labels[4:])}
    evaluation = model.evaluate(data)
    assert (evaluation.images, evaluation.excluded) == (3, 1)
    assert model.evaluate(data, audit=False).images == 4
    with pytest.raises(DataError, match="would mislead"):
        model.evaluate({"train": (images, labels), "test": (images, labels)})


def test_a_wide_network_on_small_images_gets_smaller_batches():
    def get_batch_size(scale):
        module = nn.Sequential(nn.Upsample(scale_factor=scale), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        return BatchedExecutable(module, (3, 8, 8), Classification(("a", "b", "c"))).batch_size

    assert [get_batch_size(scale) for scale in (1, 128, 1024)] == [64, 16, 1]


def test_an_open_file_is_one_image():
    pixels, upload = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(upload, "PNG")
    module = lamina.nn.Sequential(lamina.nn.Flatten(), lamina.nn.Linear(192, 2))
    model = lamina.Classifier(module, ["a", "b"], lamina.data.Preprocessing((8, 8)))
    assert model.predict(io.BytesIO(upload.getvalue())).probability == model.predict(pixels).probability
    np.testing.assert_array_equal(lamina.read_image(io.BytesIO(upload.getvalue())), pixels)


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_100", "convnext_atto"])
def test_a_single_image_runs_alone_and_gets_the_result_that_it_has_in_a_batch(name, monkeypatch):
    model = Classifier(lamina.models.create(name, num_classes=3), list("abc"), Preprocessing((96, 96), 3))
    image = make_images(1)[0]
    (expected,) = model.predict([image], top_k=3)
    monkeypatch.setattr(BatchedExecutable, "__call__", lambda *_: pytest.fail("a whole batch ran"))
    assert model.predict(image, top_k=3) == expected
