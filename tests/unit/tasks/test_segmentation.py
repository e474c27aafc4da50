"""The U-Net, its loss, tiled prediction, and a segmentation run through every command."""

import json
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
from doc_examples import EXAMPLES
from optional_packages import import_onnxruntime
from PIL import Image

import lamina
from lamina import models, nn
from lamina.cli import main
from lamina.core.scheduler import capture_scope
from lamina.data import Preprocessing, open_data
from lamina.data.mask_batches import MaskBatches
from lamina.errors import DataError, SettingsError, ShapeError
from lamina.nn import functional as F
from lamina.tasks.segmentation.loss import compute_segmentation_loss
from lamina.tasks.segmentation.segmenter import Segmenter
from lamina.training import run_training, segmentation
from lamina.training.settings import Settings

NAMES = ["background", "<b>box</b>", "line"]
COLORS = np.array([(60, 60, 60), (200, 60, 60), (60, 60, 200), (60, 60, 60)])


def write_pair(root, name, pixels, mask):
    for directory, values in ("images", pixels), ("masks", mask):
        (root / directory).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values.astype(np.uint8)).save(root / directory / f"{name}.png")


def write_data(root, names=NAMES):
    """A box, a line one pixel wide, and a void corner, with the mask values 0 to 3."""
    random = np.random.default_rng(0)
    for index in range(20):
        mask = np.zeros((30, 28 + index % 5), np.uint8)
        top, left, row = random.integers(2, 18, 3)
        mask[top : top + 9, left : left + 9], mask[row], mask[:2, :2] = min(1, len(names) - 1), len(names) - 1, 3
        write_pair(root, f"p{index // 2}_{index}", COLORS[mask] + random.integers(-40, 40, (*mask.shape, 3)), mask)
    (root / "classes.txt").write_text("".join(f"{i} {name}\n" for i, name in [*enumerate(names), (3, "void")]))
    return root


def make_module(class_count=3):
    lamina.manual_seed(0)
    return nn.Sequential(nn.ConvBlock(3, 8, 3), nn.Conv2d(8, class_count, 1))


def make_noise(*size):
    return np.random.default_rng(1).integers(0, 256, (*size, 3), np.uint8)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    root = tmp_path_factory.mktemp("segmentation")
    return run_training(write_data(root / "data"), out=root / "run", epochs=8, group_by=r"p\d+", quiet=True)


@pytest.fixture
def run_command(capsys, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main([word.format(run=result.folder, data=result.folder.parent / "data") for word in line.split()])
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "encoder",
    [
        *("lenet", "alexnet", "vgg11-bn", "googlenet", "resnet18", "resnet20", "preact-resnet20", "densenet121"),
        *("mobilenetv3_small_100", "mobilenetv4_conv_small", "tf_efficientnetv2_b0", "convnext_atto"),
    ],
)
def test_every_family_is_an_encoder(encoder):
    with capture_scope(), lamina.no_grad():
        network = models.create("unet", encoder=encoder, num_classes=5, in_channels=2).eval()
        assert network(lamina.zeros(2, 2, 70, 99)).shape == (2, 5, 70, 99)
    assert network.stem.in_channels == 2 and network.head.out_channels == 5


@pytest.mark.parametrize("name", ["resnet20", "mobilenetv3_small_100"])
def test_the_encoder_computes_the_classifiers_maps(name):
    classifier, images, expected = models.create(name).eval(), lamina.randn(1, 3, 32, 32), []
    actual = models.UNet(classifier, 2).eval().encoder(images)
    for path in classifier.get_stage_paths():
        classifier.get_submodule(path).register_forward_hook(lambda layer, inputs, output: expected.append(output))
    classifier(images)
    for first, second in zip(actual, expected, strict=True):
        np.testing.assert_allclose(first.detach().numpy(), second.detach().numpy(), atol=1e-5)


def test_the_loss_ignores_void_and_sees_a_rare_class():
    masks = np.zeros((2, 32, 32), np.uint8)
    masks[0, 5, :4], masks[1, :8] = 1, 255
    logits = lamina.zeros(2, 2, 32, 32, requires_grad=True)
    compute_segmentation_loss(logits, lamina.tensor(masks)).backward()
    gradient = np.abs(logits.grad.numpy()[:, 1])
    assert not gradient[masks == 255].any() and gradient[masks == 1].min() > 10 * gradient[masks == 0].max()
    assert compute_segmentation_loss(logits, lamina.tensor(masks * 0 + 255)).item() == 0


@pytest.mark.parametrize(("size", "downscale"), [((150, 333), 1), ((20, 70), 1), ((301, 260), 3)])
def test_tiles_give_the_mask_of_one_pass(size, downscale, monkeypatch):
    module, image = make_module().eval(), make_noise(*size)
    module[0].conv.weight.data *= 20
    preprocessing = Preprocessing((64, 64), mean=(0.5,), fit="tile", downscale=downscale)
    segmenter = Segmenter(module, NAMES, preprocessing)
    logits = module(lamina.tensor(preprocessing.normalize(preprocessing.reduce_image(image)[None])))
    expected = F.interpolate(logits, size, mode="bilinear").argmax(1).numpy()[0]
    actual = segmenter.predict(image).mask
    assert len(np.unique(expected)) == 3 and (actual != expected)[:-1].mean() < 1e-3  # the last row may be padded
    monkeypatch.setattr("lamina.data.tiles._MAX_BAND_VALUES", 1)
    monkeypatch.setattr("lamina.data.tiles._MAX_BLOCK_VALUES", 1000)
    np.testing.assert_array_equal(segmenter.predict(image).mask, actual)


def test_the_default_run_learns_a_thin_class(result):
    assert result.evaluation.per_class["line"].iou > 0.8 and result.summary["mean_iou"] > 0.85
    report = (result.folder / "report.html").read_text("utf-8")
    assert "&lt;b&gt;box" in report and "<b>box" not in report and 'id="classes"' in report
    split = json.loads((result.folder / "split.json").read_text())
    train, validation = ({Path(x).name.split("_")[0] for x in split[name]} for name in ("train", "validation"))
    assert validation and train.isdisjoint(validation)


def test_scores_are_those_of_the_predicted_masks(result):
    segmenter, samples = pickle.loads(pickle.dumps(lamina.load(result.folder))), result.evaluation.samples
    predicted = np.concatenate([segmenter.predict(samples.image(i)).mask.ravel() for i in range(len(samples))])
    truth = np.concatenate([mask.read().ravel() for mask in samples.targets])
    predicted, truth = predicted[truth != 255], truth[truth != 255]
    ious = [((predicted == c) & (truth == c)).sum() / ((predicted == c) | (truth == c)).sum() for c in range(3)]
    evaluation = segmenter.evaluate(samples)
    assert evaluation.mean_iou == pytest.approx(np.mean(ious)) == pytest.approx(result.summary["mean_iou"], abs=2e-3)
    assert evaluation.pixel_accuracy == pytest.approx((predicted == truth).mean())
    assert evaluation.per_class["line"].dice == pytest.approx(2 * ious[2] / (1 + ious[2]))


def test_masks_without_a_table_match_the_model_by_value(result, tmp_path):
    write_pair(tmp_path, "a", make_noise(8, 8), np.repeat([0, 0, 2, 3], 16).reshape(8, 8))
    assert [metrics.pixels for metrics in result.classifier.evaluate(tmp_path).per_class.values()] == [32, 0, 16]
    write_pair(tmp_path, "a", make_noise(8, 8), np.repeat([0, 1, 2, 7], 16).reshape(8, 8))
    with pytest.raises(DataError, match="the model lacks: '7'"):
        result.classifier.evaluate(tmp_path)


def test_check_eval_and_explain(run_command):
    assert list(json.loads(run_command("check {data} --json")[1])["classes"]) == NAMES
    scores = json.loads(run_command("eval {run} {data} --json --csv scores.csv")[1])
    assert scores["task"] == "segmentation" and scores["images"] == 20 and scores["per_class"]["line"]["dice"] > 0.8
    assert len(Path("scores.csv").read_text().splitlines()) == 21
    assert "Mean IoU" in run_command("eval {run} {data}")[1]
    for method in "gradcam", "saliency":
        explanation = json.loads(run_command(f"explain {{run}} {{data}}/images/p0_0.png --method {method} --json")[1])
        assert explanation["label"] == NAMES[1] and explanation["probability"] > 0.5


def test_predict_writes_masks_and_replaces_only_its_own(run_command):
    for name in "in/a/1.png", "in/b/1.png", "in/b/1.jpg":
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_noise(50, 70)).save(name)
    Path("in/broken.png").write_bytes(b"")
    for _ in range(2):
        broken, *rows = map(json.loads, run_command("predict {run} in --out in/out --json")[1].splitlines())
        assert "error" in broken
        assert [Path(row["mask"]).as_posix() for row in rows] == [f"in/out/{x}.png" for x in ("a/1", "b/1", "b/1-2")]
    mask = np.asarray(Image.open(rows[0]["mask"]))
    assert np.bincount(mask.ravel(), minlength=3).tolist() == list(rows[0]["areas"].values())
    assert mask.shape == (50, 70) and Image.open(rows[0]["overlay"]).size == (70, 50)
    original = Path("in/a/1.png").read_bytes()
    status, _, message = run_command("predict {run} in/a --out in/a")
    assert status and "not an earlier prediction" in message and Path("in/a/1.png").read_bytes() == original


@pytest.mark.parametrize("downscale", [1, 2])
def test_the_manuals_onnx_recipe_gives_the_same_mask(result, tmp_path, downscale):
    onnxruntime, names = import_onnxruntime(), {}
    exec(next(block for block in EXAMPLES["segmentation.md"] if "onnx" in block), names)
    preprocessing = Preprocessing((32, 32), mean=(0.3,), std=(0.2,), fit="tile", downscale=downscale)
    segmenter = Segmenter(lamina.load(result.folder).module, NAMES, preprocessing)
    segmenter.export(tmp_path / "model.onnx")
    Image.fromarray(make_noise(6, 21)).resize((105, 27)).save(path := tmp_path / "image.png")
    actual = names["segment_image"](onnxruntime.InferenceSession(tmp_path / "model.onnx"), path)
    assert len(np.unique(actual)) > 1 and (actual != segmenter.predict(path).mask).mean() < 1e-3


def test_a_users_module_with_one_channel_resumes_to_the_same_weights(tmp_path, monkeypatch):
    data, options = write_data(tmp_path / "data", ["background", "shape"]), {"epochs": 8, "lr": 0.05, "quiet": True}
    expected = run_training(data, model=make_module(1), out=tmp_path / "whole", **options)
    build_batch = MaskBatches.batch

    def interrupt_batch(batches, epoch, step, *arguments):
        if (epoch, step) == (3, 1):
            signal.raise_signal(signal.SIGINT)
        return build_batch(batches, epoch, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MaskBatches, "batch", interrupt_batch)
        run_training(data, model=make_module(1), out=tmp_path / "run", **options)
    actual = run_training(data, model=make_module(1), out=tmp_path / "run", resume=True, **options)
    assert actual.evaluation.loss == expected.evaluation.loss and actual.evaluation.mean_iou > 0.7
    loaded = lamina.load(tmp_path / "run").evaluate(actual.evaluation.samples)
    assert loaded.loss == pytest.approx(actual.evaluation.loss, rel=1e-3)


def test_training_continues_with_other_classes_under_a_time_limit(result, tmp_path):
    data = write_data(tmp_path / "data", ["background", "shape"])
    write_pair(data, "new", make_noise(30, 30), np.eye(30))
    segmenter = lamina.train(data, model=result.folder, out=tmp_path / "run", time=1, validation=0, quiet=True)
    assert segmenter.classes == ["background", "shape"] and segmenter.predict(make_noise(9, 9)).mask.shape == (9, 9)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"model": nn.Conv2d(3, 3, 3)}, ShapeError, "F.interpolate"),
        ({"model": nn.Conv2d(3, 5, 1)}, ShapeError, "channel for each class"),
        ({"model": nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sigmoid())}, SettingsError, "probabilities"),
        ({"model": "mlp"}, SettingsError, "no feature maps"),
        ({"mixup": 0.2}, SettingsError, "mixup"),
        ({"fit": "pad"}, SettingsError, "fit"),
    ],
)
def test_unsuitable_requests_are_refused(result, tmp_path, options, error, cause):
    with pytest.raises(error, match=cause):
        run_training(result.folder.parent / "data", out=tmp_path / "run", quiet=True, **options)


@pytest.mark.parametrize(("thickness", "expected"), [(300, 2), (1, 1)])
def test_large_images_are_reduced_unless_a_class_is_thin(tmp_path, thickness, expected):
    mask = np.zeros((640, 700), np.uint8)
    mask[101 : 101 + thickness] = 1
    write_pair(tmp_path, "a", mask * 200, mask)
    preprocessing = segmentation.resolve_preprocessing(Settings(), open_data(tmp_path).train, None, None)
    assert (preprocessing.downscale, preprocessing.size) == (expected, (320, 352) if expected == 2 else (512, 512))


@pytest.mark.parametrize("is_sided", [False, True])
def test_left_and_right_classes_are_not_mirrored(tmp_path, is_sided):
    for index in range(8):
        mask = np.tile(np.repeat([0, 1, 0, 2], 4), (16, 1))[:, :: 1 if is_sided or index % 2 else -1]
        write_pair(tmp_path, index, mask * 100 + index, mask)
    samples, preprocessing = open_data(tmp_path).train, Preprocessing(32, fit="tile")
    assert segmentation.resolve_recipe(Settings(), samples, preprocessing, make_module(), is_new=False).flip != is_sided
