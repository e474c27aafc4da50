"""Settings, and their resolution for different data."""

import numpy as np
import pytest

import lamina
from lamina import models, nn
from lamina.data import open_data
from lamina.errors import SettingsError
from lamina.models.compact import Compact
from lamina.optim.muon import Muon, orthogonalize_matrix
from lamina.training import Settings, schedule
from lamina.training.defaults import resolve_config
from lamina.training.settings import parse_duration


def make_noise_samples(count, *shape):
    images = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    return open_data((images, ["cat", "dog"] * (count // 2))).train


@pytest.fixture
def no_download(monkeypatch):
    create = models.create
    monkeypatch.setattr(models, "create", lambda name, pretrained, **options: create(name, **options))


@pytest.mark.parametrize(
    ("text", "value"), [("90", 90), ("90s", 90), ("10m", 600), (" 1H 30 min", 5400), ("1.5h", 5400)]
)
def test_durations_are_parsed(text, value):
    assert parse_duration(text) == Settings(time=text).time == value


@pytest.mark.parametrize(
    "values",
    [
        *({"time": text} for text in ("", "soon", "1.2.3m", "10ms", "-1m", "0")),
        *({"epochs": value} for value in (0, 2.5, "3", True, 10**400)),
        *({"lr": value} for value in (0, float("nan"), float("inf"), 10**400)),
        {"flip": "no"},
        {"optimizer": "lion"},
        {"model": nn.Linear},
    ],
)
def test_impossible_settings_are_refused(values):
    with pytest.raises(SettingsError):
        Settings.from_dict(values)


def test_setting_values_are_normalized():
    assert Settings(optimizer=" AdamW", epochs=4.0, lr=1).to_dict() == {"optimizer": "adamw", "epochs": 4, "lr": 1.0}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_settings_file_is_read_in_any_unicode_encoding(tmp_path, encoding):
    settings = Settings(data=tmp_path / "café", epochs=np.int64(3), lr=1e-5, flip=False)
    settings.write(path := tmp_path / "settings.json")
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert Settings.read(tmp_path) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"epochs": 3,\n}', "line"),
        ('{"epochs": 3, "epochs": 4}', "twice"),
        ('{"Epochs": 3}', "Did you mean 'epochs'"),
        ("[1]", "names and values"),
        ("[" * 50_000, "Cannot read"),
        (" " * 70_000 + "{}", "64 KiB"),
    ],
    ids=range(6),
)
def test_a_bad_settings_file_is_explained(tmp_path, text, message):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(SettingsError, match=message):
        Settings.read(tmp_path)


def test_digits_get_a_compact_network_and_are_never_mirrored():
    settings = resolve_config(Settings(), open_data(None).train).settings
    assert (settings.model, settings.pretrained, settings.flip, settings.crop) == ("compact", False, False, 1)
    assert settings.shift > 0


def test_a_resnet_is_fine_tuned_with_frozen_early_layers_and_growing_inputs(no_download):
    config = resolve_config(Settings(model="resnet18"), make_noise_samples(40, 240, 300, 3))
    settings = config.settings
    assert (settings.model, settings.pretrained) == ("resnet18", True)
    assert "layer1" in settings.freeze
    assert settings.start_size < 224 and settings.crop < 1 and settings.head_lr > settings.lr
    assert (config.preprocessing.size, config.preprocessing.mean) == ((224, 224), (0.485, 0.456, 0.406))
    assert resolve_config(settings, make_noise_samples(40, 240, 300, 3)).settings == settings


def test_a_network_with_layer_norm_is_fine_tuned_at_a_lower_rate(no_download):
    samples = make_noise_samples(8, 100, 100, 3)
    resnet, convnext = (resolve_config(Settings(model=name), samples) for name in ("resnet18", "convnext_atto"))
    assert (convnext.settings.lr, convnext.settings.head_lr) == (resnet.settings.lr / 4, resnet.settings.head_lr)


def test_gray_photos_use_the_pretrained_color_stem(no_download):
    assert resolve_config(Settings(), make_noise_samples(8, 100, 100, 1)).preprocessing.channels == 3


def test_requested_settings_override_the_recipe(no_download):
    requested = Settings(
        pretrained=False, epochs=2, batch_size=500, size=96, flip=False, optimizer="sgd", crop=1, lr=0.3
    )
    config = resolve_config(requested, make_noise_samples(8, 200, 200, 3))
    assert requested.to_dict().items() <= config.settings.to_dict().items()
    assert (config.settings.freeze, config.preprocessing.size) == ("none", (96, 96))


def test_fewer_images_get_more_epochs_and_smaller_batches():
    few, many = (resolve_config(Settings(), make_noise_samples(count, 8, 8, 1)).settings for count in (100, 20_000))
    assert few.epochs > many.epochs and few.batch_size < many.batch_size


def test_a_longer_time_limit_selects_a_wider_network(monkeypatch):
    monkeypatch.setattr("lamina.training.model_selection.measure_throughput", lambda *arguments: 2000)
    short, long = (
        resolve_config(Settings(time=time), make_noise_samples(4000, 8, 8, 1)).settings for time in ("20s", "10m")
    )
    assert short.width < long.width
    assert short.epochs is long.epochs is None


@pytest.mark.parametrize("name", models.names())
@pytest.mark.parametrize("shape", [(20, 16, 1), (120, 90, 3)])
def test_every_model_gets_inputs_that_it_takes(name, shape):
    config = resolve_config(Settings(model=name, pretrained=False), make_noise_samples(4, *shape))
    preprocessing = config.preprocessing
    assert (
        min(schedule.compute_input_size(0, config.settings.start_size, preprocessing.size)) >= config.network.least_size
    )


@pytest.mark.parametrize("size", [(1, 1), (3, 9), (8, 8), (28, 28), (32, 100), (64, 64)])
def test_the_compact_network_takes_any_size(size):
    assert Compact((3, *size), 5, 4)(lamina.zeros(2, 3, *size)).shape == (2, 5)


def test_the_schedule_is_one_cycle_and_ends_at_full_size():
    lr_scales = [schedule.compute_lr_scale(step / 100, 0.2) for step in range(101)]
    assert lr_scales[:21] == sorted(lr_scales[:21]) and lr_scales[20:] == sorted(lr_scales[20:], reverse=True)
    assert (lr_scales[20], lr_scales[-1]) == (1, 0)
    sides = [schedule.compute_input_size(step / 100, 128, (224, 224))[0] for step in range(101)]
    assert sides == sorted(sides) and set(sides) == {128, 160, 192, 224}


def test_a_deadline_allows_for_slow_first_steps_and_final_scoring():
    deadline, progress, elapsed = schedule.Deadline(100, final_batch_count=40), 0.0, 5.0
    for duration in [30, 3, *[0.2] * 1000]:
        elapsed += duration
        if (progress := deadline.advance_progress(progress, elapsed, duration)) >= 1:
            break
        assert elapsed > 39 or progress < 0.1
    assert elapsed == pytest.approx(100 - 1.5 - 40 * 0.1, abs=0.3)


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalizing_evens_out_singular_values_and_keeps_directions(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    matrix = (left * np.geomspace(1e-3, 5e-5, 8) @ right).astype(np.float32)
    values = left.T @ orthogonalize_matrix(lamina.tensor(matrix)).numpy() @ right.T
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-3)
    assert 0.6 < np.diag(values).min() <= np.diag(values).max() < 1.3


def test_muon_is_adamw_for_the_other_groups():
    results = []
    for optimizer_type in Muon, lamina.optim.AdamW:
        weight = nn.Parameter(lamina.tensor([[1.0, -2.0], [0.5, 3.0]]))
        optimizer = optimizer_type([weight], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (weight**2).sum().backward()
            optimizer.step()
        results.append(weight.tolist())
    assert results[0] == results[1]
