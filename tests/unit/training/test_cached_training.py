"""Training on cached activations, with random weights in place of the published ones."""

import numpy as np
import pytest
from PIL import Image

import lamina
from lamina import models, nn
from lamina.data import Augmentation, Batches, Preprocessing, open_data
from lamina.errors import ModelError, SettingsError
from lamina.training import Settings, backbones, recipes, run_training
from lamina.training.activation_cache import ActivationBatches, split_network
from lamina.training.defaults import resolve_config
from lamina.training.trainer import Trainer

SMALL_RUN = {
    "model": "resnet18",
    "pretrained": True,
    "size": 32,
    "freeze": "conv1,bn1,layer1,layer2,layer3,layer4.0,layer4.1.conv1",
    "views": 2,
    "epochs": 2,
    "quiet": True,
}


@pytest.fixture(autouse=True)
def use_random_weights(tmp_path, monkeypatch):
    create = models.create
    monkeypatch.setattr(models, "create", lambda name, pretrained=False, **options: create(name, **options))
    monkeypatch.chdir(tmp_path)


def make_photos(count, side):
    """Smooth color textures, whose strongest channel is the class."""
    random, labels = np.random.default_rng(0), np.arange(count) % 2
    coarse = random.integers(0, 128, (count, 6, 6, 3), np.uint8)
    coarse[np.arange(count), :, :, labels] += 100
    images = np.stack([Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC) for image in coarse])
    return images, np.array(["red", "green"])[labels]


def select_backbone(data, **options):
    return backbones.resolve_backbone(Settings(**options), open_data(data).train, 0)


def read_weights(result):
    return {name: values.numpy().tobytes() for name, values in result.classifier.module.state_dict().items()}


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenetv3_small_100", "mobilenetv4_conv_small", "tf_efficientnetv2_b0", "convnext_atto"]
)
def test_the_trunk_and_the_tail_compute_the_network(name):
    network, images = models.create(name, num_classes=3).eval(), lamina.randn(2, 3, 32, 32)
    trunk, tail = split_network(network, next(network.named_children())[0])
    with lamina.no_grad():
        np.testing.assert_allclose(tail(trunk(images)).numpy(), network(images).numpy(), rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("backbone", {item[:3] for item in recipes.PHOTO_BACKBONES + recipes.SMALL_PHOTO_BACKBONES})
def test_each_backbone_declares_the_cost_of_its_tail(backbone):
    name, freeze, tail_fraction = backbone
    architecture = models.describe(name)
    trunk, _ = split_network(architecture._network, freeze)
    trunk_macs = models.Architecture(name, lambda *arguments: trunk, architecture.input_shape, 1).macs
    assert 1 - trunk_macs / architecture.macs == pytest.approx(tail_fraction, abs=0.01)


@pytest.mark.parametrize(("memory_bytes", "disk_gigabytes"), [(0, "1"), (0, "0"), (20_000, "0.00002")])
def test_batches_do_not_depend_on_where_activations_are_stored(monkeypatch, tmp_path, memory_bytes, disk_gigabytes):
    samples, trunk = open_data(make_photos(37, 24)).train, lamina.freeze(nn.Conv2d(3, 4, 3, stride=2))

    def load_epochs():
        augmentation = Augmentation(crop=0.5, flip=True)
        batches = ActivationBatches(samples, Preprocessing((24, 24)), 20, shuffle=True, augmentation=augmentation)
        batches.cache_activations(trunk, 2, lambda *position: None)
        assert batches.batch(0, 0, rows=range(0)).images.shape == (0, 4, 11, 11)
        return [batches.batch(epoch, step).images for epoch in range(3) for step in range(2)]

    expected = load_epochs()
    monkeypatch.setattr("lamina.data.batches._MAX_CACHE_BYTES", memory_bytes)
    monkeypatch.setattr("lamina.data.batches.get_cache_directory", lambda: tmp_path)
    monkeypatch.setenv("LAMINA_IMAGE_CACHE_GB", disk_gigabytes)
    np.testing.assert_array_equal(load_epochs(), expected)


def test_the_trunk_runs_once_per_view():
    row_counts = []

    def count_rows(images):
        row_counts.append(len(images))
        return images

    batches = ActivationBatches(open_data(make_photos(32, 8)).train, Preprocessing((8, 8)), 8, shuffle=True)
    batches.cache_activations(count_rows, 2, lambda *position: None)
    for epoch in range(5):
        batches.batch(epoch, 1)
    assert sum(row_counts) == 64


def test_flips_alternate_between_epochs():
    samples = open_data(make_photos(16, 8)).train
    batches = Batches(samples, Preprocessing((8, 8)), 16, augmentation=Augmentation(flip=True), alternate_flips=True)
    first, second = (batches.batch(epoch, 0).images for epoch in range(2))
    np.testing.assert_array_equal(first, second[..., ::-1])
    assert 0 < (first == Batches(samples, Preprocessing((8, 8)), 16).batch(0, 0).images).all(axis=(1, 2, 3)).sum() < 16


def test_a_cached_run_resumes_and_replays_bit_for_bit_and_saves_an_ordinary_model(monkeypatch):
    data = make_photos(80, 32)
    result = run_training(data, out="whole", **SMALL_RUN)
    assert result.summary["accuracy"] > 0.9
    assert not result.classifier.module.layer4[1].bn2.running_mean.numpy().any()  # small photos keep the statistics
    evaluation = lamina.load("whole").evaluate(result.evaluation.samples)
    np.testing.assert_allclose(evaluation.losses, result.evaluation.losses, rtol=1e-3, atol=1e-5)
    assert read_weights(run_training(data, settings="whole", quiet=True)) == read_weights(result)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_validate_epoch", interrupt)
        run_training(data, out="stopped", **SMALL_RUN)
    for _ in range(2):  # the second time, it has finished
        resumed = run_training(data, out="stopped", resume=True, quiet=True)
        assert read_weights(resumed) == read_weights(result)


def test_the_head_classifies_before_any_step():
    result = run_training(make_photos(80, 32), **SMALL_RUN | {"freeze": "body", "lr": 1e-12, "epochs": 1})
    assert result.summary["accuracy"] > 0.9


def test_photos_get_a_cached_backbone_and_the_settings_replay():
    samples = open_data(make_photos(40, 200)).train
    config = resolve_config(Settings(), samples)
    assert (config.model, config.pretrained, config.preprocessing.size) == ("mobilenetv3_large_100", True, (224, 224))
    assert config.views > 1 and config.start_size is None and config.augmentation.crop < 1
    assert resolve_config(config.settings, samples).settings == config.settings


@pytest.mark.parametrize(
    "options",
    [{"freeze": "conv1,bn1"}, {"freeze": "none"}, {"mixup": 0.2}, {"start_size": 64}, {"views": 0}, {"size": 48}],
)
def test_options_that_need_images_select_end_to_end_training(options):
    config = resolve_config(Settings(**options), open_data(make_photos(8, 100)).train)
    assert (config.model, config.views, config.tail) == ("resnet18", 0, config.network)


def test_only_color_photographs_among_small_images_get_pretrained_weights():
    images, labels = make_photos(200, 32)
    assert select_backbone((images, labels)).pretrained
    assert not select_backbone((images, labels), pretrained=False).model
    noise = np.random.default_rng(0).integers(0, 256, images.shape, np.uint8)
    for other in noise, images // 128 * 255, images[..., :1], images[..., [2, 2, 2]], images[:, :16, :16]:
        assert not select_backbone((other, labels)).model


def test_more_time_selects_a_more_accurate_backbone_and_then_more_views(monkeypatch):
    monkeypatch.setattr(backbones, "measure_throughput", lambda *arguments: 2000)
    short, medium, long = (select_backbone(make_photos(40, 200), time=time) for time in ("1s", "30s", "1h"))
    assert (short.model, long.model) == ("mobilenetv3_large_100", "convnext_tiny")
    assert short.size < long.size and medium.views < long.views == recipes.MAX_VIEWS
    assert select_backbone(make_photos(40, 200), time="1s", model="convnext_tiny").model == "convnext_tiny"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"freeze": "none"}, "first layers are frozen"), ({"mixup": 0.2}, "mixup"), ({"model": "compact"}, "compact")],
)
def test_views_that_cannot_be_cached_are_refused(options, message):
    with pytest.raises(SettingsError, match=message):
        resolve_config(Settings(views=2, **options), open_data(make_photos(8, 100)).train)


def test_a_failed_download_names_the_option_that_avoids_it(monkeypatch):
    def fail(*arguments, **options):
        raise ModelError("The download failed.")

    monkeypatch.setattr(models, "create", fail)
    with pytest.raises(ModelError, match="--no-pretrained"):
        resolve_config(Settings(), open_data(make_photos(8, 100)).train)


@pytest.mark.parametrize(
    ("options", "expected_crop"), [({"views": 1}, 1), ({"views": 2}, 0.8), ({"views": 1, "crop": 0.7}, 0.7)]
)
def test_a_single_view_overrides_the_default_crop_of_a_task(options, expected_crop):
    images, labels = make_photos(8, 72)
    samples = open_data((images, [[str(label), "leaf"] for label in labels])).train
    settings = Settings(model="resnet18", pretrained=True, size=32, freeze="conv1,bn1", **options)
    assert resolve_config(settings, samples).augmentation.crop == expected_crop
