"""Whole runs on tiny data: the run directory, input validation, replay and resuming."""

import csv
import json
import os
import signal

import numpy as np
import pytest
from PIL import Image

import lamina
from lamina import nn
from lamina.data import Batches
from lamina.errors import CaptureError, DataError, LaminaError, SettingsError, ShapeError
from lamina.training import Settings, checkpoint, run_training
from lamina.utils.data import Dataset


@pytest.fixture(autouse=True)
def use_temp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_band_images(count=60, classes=3, side=8):
    """Noise with a bright band whose row tells the class."""
    labels = np.arange(count) % classes
    images = np.random.default_rng(count).integers(0, 90, (count, side, side), np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[2 * label : 2 * label + 2] += 150
    return images, labels


def write_images(root, images, labels, names=("a", "b", "c")):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index}.png")
    return root


def build_network(classes=3):
    lamina.manual_seed(1)
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, classes)),
    )


def read_weights(module):
    return {name: values.numpy().tobytes() for name, values in module.state_dict().items()}


def run_with_defaults(data=None, **options):
    return run_training(
        data or make_band_images(), **{"model": build_network(), "epochs": 3, "out": "run", "quiet": True, **options}
    )


def patch_batch(monkeypatch, number, action):
    """Calls `action(batch)` on the batch of that number, counting those for scoring too."""
    original, seen = Batches.batch, []

    def make_batch(*arguments):
        seen.append(result := original(*arguments))
        if len(seen) == number:
            action(result)
        return result

    monkeypatch.setattr(Batches, "batch", make_batch)


def test_a_default_run_learns_and_fills_its_directory(tmp_path, capsys):
    photos = write_images(tmp_path / "my bands", *make_band_images())
    (photos / "a" / "cut.png").write_bytes(b"")
    result = run_training(photos, epochs=6)

    assert result.folder.as_posix() == "runs/my-bands-1"
    assert {path.name for path in result.folder.iterdir()} == {
        *("model.safetensors", "checkpoint.safetensors", "settings.json", "split.json", "metrics.csv", "report.html"),
        "result.json",
    }
    summary = json.loads(json.dumps(result.summary, allow_nan=False))
    assert (summary["accuracy"], summary["scored_on"]) == (1, "validation")
    assert lamina.load(summary["model"]).predict(photos / "b" / "1.png").label == "b"
    rows = list(csv.DictReader((result.folder / "metrics.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == list("123456")
    split = json.loads((result.folder / "split.json").read_text("utf-8"))
    assert len(set(split["train"] + split["validation"])) == 60 and summary["images"] == len(split["validation"])
    captured = capsys.readouterr()
    assert not captured.out
    assert captured.err.index("cut.png") < captured.err.index("Model: compact") < captured.err.index("Epoch 6/6")


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_each_optimizer_learns(optimizer):
    assert run_with_defaults(optimizer=optimizer, epochs=5, mixup=0.2, balance=True).summary["accuracy"] == 1


def test_a_map_style_dataset_trains_like_its_arrays():
    class Pairs(Dataset):
        def __len__(self):
            return len(labels)

        def __getitem__(self, index):
            return images[index], labels[index]

    images, labels = make_band_images()
    actual, expected = (run_with_defaults(data, out=None).classifier for data in (Pairs(), (images, labels)))
    assert read_weights(actual.module) == read_weights(expected.module)


def test_a_weights_file_is_fine_tuned(tmp_path):
    lamina.save((source := lamina.models.create("lenet")).state_dict(), "lenet.safetensors")
    result = run_with_defaults(
        make_band_images(12), model="lenet", weights="lenet.safetensors", freeze="body", epochs=1
    )
    assert read_weights(result.classifier.module.features) == read_weights(source.features)
    assert result.summary["settings"]["weights"] == str((tmp_path / "lenet.safetensors").resolve())


def test_a_run_is_never_overwritten(tmp_path):
    run_with_defaults(epochs=1)
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    with pytest.raises(SettingsError, match="never overwrites"):
        run_with_defaults(epochs=1)
    assert {path: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before

    (tmp_path / "run" / "checkpoint.safetensors").unlink()
    with pytest.raises(SettingsError, match="never overwrites"):
        run_with_defaults(epochs=1, resume=True)
    assert [run_with_defaults(epochs=1, out=None).folder.name for _ in range(2)] == ["arrays-1", "arrays-2"]


def test_the_settings_file_replays_a_run_from_anywhere(tmp_path, monkeypatch):
    write_images(tmp_path / "bands", *make_band_images())
    first = run_training("bands", epochs=2, seed=5, width=4, rotation=10, quiet=True)
    monkeypatch.chdir(tmp_path / "runs")
    again = run_training(settings=tmp_path / first.folder / "settings.json", quiet=True)
    other = run_training(settings=tmp_path / first.folder, seed=6, quiet=True)
    assert (
        read_weights(first.classifier.module)
        == read_weights(again.classifier.module)
        != read_weights(other.classifier.module)
    )


def test_a_replay_requires_the_python_arguments_again():
    run_with_defaults(epochs=1)
    with pytest.raises(SettingsError, match="Pass it again as model="):
        run_training(make_band_images(), settings="run")
    with pytest.raises(SettingsError, match="Give them again"):
        run_training(model=build_network(), settings="run")


def test_the_test_split_does_not_affect_the_weights():
    images, labels = make_band_images(30)
    results = [
        run_with_defaults({"train": make_band_images(), "test": (images, (labels + offset) % 3)}, patience=1, out=None)
        for offset in (0, 1)
    ]
    assert read_weights(results[0].classifier.module) == read_weights(results[1].classifier.module)
    assert results[0].summary["accuracy"] > 0.9 > results[1].summary["accuracy"]


# An epoch here is three batches to train, three to measure BatchNorm and one to score, after one for the report.
@pytest.mark.parametrize("batch_number", [2, 3, 6, 8, 10, 17, 22])
@pytest.mark.parametrize("stop_method", ["ctrl-c", "kill"])
def test_resuming_ends_with_the_same_bits(monkeypatch, batch_number, stop_method):
    options = {"patience": 5} if batch_number % 2 else {"optimizer": "sgd", "mixup": 0.2}
    uninterrupted = run_with_defaults(out="unbroken", **options)

    def stop_run(batch):
        if stop_method == "kill":
            raise SystemExit
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(SystemExit if stop_method == "kill" else KeyboardInterrupt):
        patch_batch(patch, batch_number, stop_run)
        run_with_defaults(**options)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resumed = run_with_defaults(resume=True, epochs=None)
    assert read_weights(resumed.classifier.module) == read_weights(uninterrupted.classifier.module)
    assert resumed.summary["steps"] == 9


def test_ctrl_c_saves_the_current_step(monkeypatch, capsys):
    patch_batch(monkeypatch, 3, lambda batch: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run_with_defaults(quiet=False, out=None)
    assert "--resume" in capsys.readouterr().err
    assert run_with_defaults(quiet=False, out=None, resume=True).folder.name == "arrays-1"
    assert "Resuming at step 2." in capsys.readouterr().err


def test_a_second_ctrl_c_leaves_the_step_unfinished_and_unsaved(monkeypatch, tmp_path):
    patch_batch(monkeypatch, 3, lambda batch: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        run_with_defaults()
    assert not (tmp_path / "run" / "checkpoint.safetensors").exists()


def test_resume_starts_afresh_and_leaves_a_finished_run_as_it_is(tmp_path):
    first = run_with_defaults(resume=True)
    model = (tmp_path / "run" / "model.safetensors").stat()
    temp_path = tmp_path / "run" / ".checkpoint.safetensors.0a0b.part"
    temp_path.touch()
    assert read_weights(run_with_defaults(resume=True).classifier.module) == read_weights(first.classifier.module)
    assert (tmp_path / "run" / "model.safetensors").stat().st_mtime_ns == model.st_mtime_ns
    assert not temp_path.exists()


def test_resume_refuses_other_options_or_data():
    run_with_defaults()
    with pytest.raises(SettingsError, match="epochs is 3, not 4"):
        run_with_defaults(resume=True, epochs=4)
    images, labels = make_band_images()
    with pytest.raises(DataError, match="not those that the run"):
        run_with_defaults((255 - images, labels), resume=True)


def test_nan_stops_and_keeps_the_last_good_checkpoint(monkeypatch, tmp_path):
    patch_batch(monkeypatch, 10, lambda batch: batch.images.fill(np.nan))
    with pytest.raises(LaminaError, match=r"NaN at step 5.*checkpoint, of step 3"):
        run_with_defaults()
    saved = lamina.load(tmp_path / "run" / "checkpoint.safetensors")["network"]
    assert all(np.isfinite(values.numpy()).all() for values in saved.values())
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_non_finite_weights_from_the_last_step_are_not_saved(tmp_path):
    with pytest.raises(LaminaError, match="weights became NaN or infinite at step 1"):
        run_with_defaults(make_band_images(12), epochs=1, validation=0, optimizer="sgd", lr=1e300)
    assert not list((tmp_path / "run").glob("*.safetensors"))


def test_a_full_disk_is_reported_and_the_run_resumes(monkeypatch):
    uninterrupted, save = run_with_defaults(out="unbroken"), checkpoint.save

    def save_once(record, path):
        if path.exists():
            raise OSError(28, "No space left on device")
        save(record, path)

    with monkeypatch.context() as patch, pytest.raises(LaminaError, match=r"No space left.*--resume"):
        patch.setattr(checkpoint, "save", save_once)
        run_with_defaults()
    assert read_weights(run_with_defaults(resume=True).classifier.module) == read_weights(
        uninterrupted.classifier.module
    )


@pytest.mark.parametrize("by_name", [True, False])
def test_frozen_layers_keep_their_statistics_too(by_name):
    net = build_network()
    net[:2].requires_grad_(by_name)
    before = read_weights(net)
    run_with_defaults(model=net, freeze="0, 1" if by_name else None)
    unchanged = {name for name, values in read_weights(net).items() if values == before[name]}
    assert unchanged == {name for name in before if name[0] in "01"}
    assert net[0].weight.requires_grad == by_name


def test_freezing_the_body_trains_only_the_last_layer():
    before = read_weights(net := build_network())
    run_with_defaults(model=net, freeze="body")
    assert {name for name, values in read_weights(net).items() if values != before[name]} == {"8.weight", "8.bias"}


def test_statistics_are_right_after_one_step():
    images, labels = make_band_images(12)
    classifier = run_with_defaults((images, labels), epochs=1, validation=0, shift=0, flip=False).classifier
    net = classifier.module
    assert not any(layer.training for layer in net.modules())
    features = net[0](lamina.tensor(np.stack([classifier.preprocessing(image) for image in images]))).detach().numpy()
    np.testing.assert_allclose(net[1].running_mean.numpy(), features.mean((0, 2, 3)), atol=1e-5)
    np.testing.assert_allclose(net[1].running_var.numpy(), features.var((0, 2, 3), ddof=1), rtol=1e-4)
    assert net[1].momentum == 0.1


@pytest.mark.parametrize(
    ("count", "batch_size", "validation"), [(65, 64, 0), (12, 128, None), (4, 128, None), (3, 2, None)]
)
def test_edge_case_sizes_train(count, batch_size, validation):
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    summary = run_with_defaults(
        make_band_images(count), model=net, batch_size=batch_size, validation=validation, epochs=2
    ).summary
    assert summary["steps"] >= 2
    assert summary["scored_on"] == ("training" if count in (3, 65) else "validation")


def test_early_stopping_keeps_the_best_weights(tmp_path):
    images, labels = make_band_images(30)
    result = run_with_defaults(
        {"train": make_band_images(), "validation": (images, (labels + 1) % 3)}, epochs=30, patience=2, calibrate=False
    )
    rows = list(csv.DictReader((tmp_path / "run" / "metrics.csv").read_text().splitlines()))
    best_epoch = result.summary["kept_epoch"]
    assert len(rows) == best_epoch + 2 < 30
    assert result.evaluation.loss == pytest.approx(float(rows[best_epoch - 1]["validation_loss"]), rel=1e-4)


def test_a_time_budget_ends_the_run_with_the_rate_near_zero(monkeypatch, tmp_path):
    now = [0.0]
    original = Batches.batch
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(Batches, "batch", lambda *a: now.__setitem__(0, now[0] + 0.5) or original(*a))
    summary = run_with_defaults(epochs=None, time="1m").summary
    assert 54 <= summary["seconds"] <= 63
    *_, last = csv.DictReader((tmp_path / "run" / "metrics.csv").read_text().splitlines())
    assert float(last["lr"]) < summary["settings"]["lr"] / 8


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_only_the_steps_run_under_autocast(precision):
    net, modes = build_network(), []
    net.register_forward_hook(lambda *_: modes.append((lamina.is_grad_enabled(), lamina.is_autocast_enabled())))
    summary = run_with_defaults(model=net, precision=precision).summary
    assert summary["settings"]["precision"] == (precision or "fp32")
    assert [mode for mode in modes if mode[1]] == [(True, True)] * summary["steps"] * (precision == "bf16")


@pytest.mark.skipif(lamina.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_an_error_before_anything_is_written(tmp_path):
    with pytest.raises(LaminaError, match="cuda"):
        run_with_defaults(device="cuda")
    assert not list(tmp_path.iterdir())


def test_a_run_moves_between_devices(monkeypatch):
    """XLA's CPU target substitutes for the GPU."""
    pytest.importorskip("jax")
    options = {"epochs": 2, "optimizer": "sgd", "lr": 0.01}
    uninterrupted = run_with_defaults(out="unbroken", **options)
    for device, more in ("cpu", {}), ("xla", {"resume": True}):
        net, used = build_network(), set()
        net.register_forward_hook(lambda module, inputs, logits, used=used: used.add(logits.device.type))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch_batch(patch, 3 + 4 * (device == "xla"), lambda batch: signal.raise_signal(signal.SIGINT))
            run_with_defaults(model=net, device=device, **options, **more)
        assert ("xla" in used) == (device == "xla")
    np.testing.assert_allclose(
        run_with_defaults(resume=True, **options).evaluation.losses, uninterrupted.evaluation.losses, atol=1e-4
    )


def test_the_callers_random_state_is_left_alone():
    net = build_network()
    before = lamina.get_rng_state().tolist()
    with lamina.no_grad():
        run_training(make_band_images(), model=net, settings=Settings(epochs=1), quiet=True)
    assert lamina.get_rng_state().tolist() == before


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 3)

    def forward(self, x):
        return self.fc(x.flatten(1) if x.sum() > 0 else -x.flatten(1))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": lambda: build_network(5)}, ShapeError, "Linear layer of 3 outputs"),
        ({"size": 12}, ShapeError, r"images of shape \(1, 12, 12\)"),
        ({"model": lambda: build_network().append(nn.Softmax(1))}, SettingsError, "final softmax"),
        ({"model": Branching}, CaptureError, "fixed graph"),
        ({"model": "resnet19"}, LaminaError, "Did you mean"),
        ({"model": "lenet", "size": 8}, SettingsError, "at least 28"),
        ({"model": "lenet", "width": 8}, SettingsError, "compact"),
        ({"model": "compact", "pretrained": True}, SettingsError, "no pretrained"),
        ({"freeze": "stem"}, SettingsError, "no layer 'stem'"),
        ({"freeze": "0,1,3,4,8"}, SettingsError, "leaves no parameter"),
        ({"start_size": 9}, SettingsError, "final size"),
        ({"epoch": 1}, SettingsError, "Did you mean 'epochs'"),
        ({"patience": 1, "validation": 0}, SettingsError, "needs validation"),
        ({"data": make_band_images(9, 1)}, DataError, "two classes"),
        ({"data": {"train": make_band_images(8, 2), "test": make_band_images(9)}}, DataError, "'2'"),
        (
            {"data": {"train": make_band_images(), "val": make_band_images(9)}, "validation": 0.3},
            SettingsError,
            "own validation split",
        ),
    ],
)
def test_an_invalid_option_is_named_and_leaves_no_directory(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        run_with_defaults(**{name: value() if callable(value) else value for name, value in options.items()})
    assert not list(tmp_path.iterdir())


def test_names_stay_text_in_the_terminal(capsys):
    result = run_with_defaults(out="[red]run\x1b[2J" if os.name == "posix" else "[red]run", quiet=False)
    captured = capsys.readouterr().err + str(result)
    assert "[red]run" in captured
    assert "\x1b" not in captured
