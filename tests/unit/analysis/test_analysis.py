import json

import numpy as np
import pytest
from PIL import Image

import lamina
from lamina import analysis, models, nn
from lamina.analysis.activation_maximization import FourierImage
from lamina.cli import main
from lamina.data import Preprocessing
from lamina.errors import SettingsError
from lamina.nn import functional as F
from lamina.nn.hooks import get_call_hooks


def make_color_detector():
    """Class 0 is red and class 1 is green, wherever they are."""
    module = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.ReLU(inplace=True), nn.GlobalAvgPool2d(), nn.Flatten())
    weight = np.repeat(np.array([[1, -1, -1], [-1, 1, -1]], np.float32), 9).reshape(2, 3, 3, 3)
    module.load_state_dict({"0.weight": weight, "0.bias": np.full(2, -1, np.float32)})
    return lamina.Classifier(module, ["red", r"$\green$"], Preprocessing(size=(20, 24)))


def make_scene():
    pixels = np.zeros((20, 24, 3), np.uint8)
    pixels[2:7, 3:8, 0] = pixels[13:17, 17:21, 1] = 255
    return pixels


@pytest.fixture(params=["live", "frozen", "loaded"])
def model(request, tmp_path):
    classifier = make_color_detector()
    classifier.module.requires_grad_(request.param != "frozen")
    classifier.save(tmp_path / "model.safetensors")
    return tmp_path if request.param == "loaded" else classifier


@pytest.mark.parametrize("method", ["gradcam", "saliency", "occlusion"])
def test_the_heat_map_peaks_on_the_class_region(model, method):
    for label, name, (top, left) in (None, "red", (2, 3)), (1, r"$\green$", (13, 17)):
        result = lamina.explain(model, make_scene(), method=method, label=label)
        assert (result.label, result.heat.max(), result.overlay.shape) == (name, 1, (20, 24, 3))
        row, column = result.to_dict()["peak"]
        assert top <= row < top + 5 and left <= column < left + 5


def test_grad_cam_before_a_global_pool_is_the_class_activation_map():
    module, x = models.create("resnet20").eval(), lamina.randn(3, 32, 32)
    maps = analysis.activation_maps(module, x).values
    expected = np.tensordot(module.fc.weight.detach().numpy()[3] + 1, maps, 1)
    module.fc.weight.data += 1
    result = lamina.explain(module, x, label=3)
    expected = np.asarray(Image.fromarray(expected).resize((32, 32), Image.Resampling.BILINEAR))
    assert result.layer == "layer3"
    np.testing.assert_allclose(result.heat, expected / expected.max(), atol=1e-4)


class Irregular(nn.Module):
    """Functions for activations, a branch on a value, a buffer that it changes, and random numbers."""

    def __init__(self):
        self.conv, self.norm, self.head = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 3)
        self.register_buffer("calls", lamina.zeros(1))

    def forward(self, x):
        self.calls += 1
        x = F.relu(self.norm(self.conv(x)), inplace=True)
        return self.head(F.dropout(x.mean((2, 3)) if x.sum() >= 0 else x.amax((2, 3)), 0.01))


@pytest.mark.parametrize(
    "tool",
    [
        lambda module, x: lamina.explain(module, x[0]),
        lambda module, x: lamina.explain(module, x[0], method="occlusion"),
        lambda module, x: lamina.diagnose(module, x),
        lambda module, x: lamina.features(module, "conv", 1, data=x, steps=2),
        lambda module, x: analysis.activation_maps(module, x[0]),
        lambda module, x: analysis.first_filters(module, (1, 8, 8)),
    ],
)
def test_any_module_is_analyzed_without_being_modified(tool):
    module, x = Irregular(), lamina.randn(4, 1, 8, 8)
    module.head.eval().requires_grad_(False)

    def get_state():
        values = {name: value.tolist() for name, value in module.state_dict().items()}
        flags = [(m.training, len(get_call_hooks(m))) for m in module.modules()]
        return values, flags, [(p.requires_grad, p.grad) for p in module.parameters()], lamina.get_rng_state().tolist()

    before = get_state()
    with lamina.no_grad():
        assert tool(module, x)._repr_png_().startswith(b"\x89PNG")
    assert get_state() == before


def test_a_backbone_under_no_grad_and_a_network_without_convolutions():
    class Frozen(nn.Module):
        def __init__(self):
            self.backbone = make_color_detector().module[:2]

        def forward(self, x):
            with lamina.no_grad():
                x = self.backbone(x)
            return x.mean((2, 3))

    assert lamina.explain(Frozen(), make_color_detector().preprocessing(make_scene())).heat[4, 5] == 1
    assert lamina.explain(models.create("mlp"), lamina.rand(1, 28, 28)).method == "saliency"
    assert analysis.first_filters(models.create("mlp"), (1, 28, 28)).values.shape == (300, 1, 28, 28)
    with pytest.raises(SettingsError, match="saliency or occlusion"):
        lamina.explain(models.create("mlp"), lamina.rand(1, 28, 28), method="gradcam")


def test_the_optimized_input_has_the_color_of_the_channel(model):
    highest, lowest = (
        lamina.features(model, channel=1, least=minimize, steps=400).optimized for minimize in (False, True)
    )
    assert highest.picture.mean((0, 1)).argmax() == lowest.picture.mean((0, 1)).argmin() == 1
    assert lowest.response < -10 < highest.response  # the ReLU is inactive at the start, and blocks neither gradient


@pytest.mark.parametrize("shape", [(3, 6, 8), (1, 5, 7), (2, 1, 8)])
def test_the_gradient_of_the_spectrum(shape):
    rng = np.random.default_rng(0)
    fourier, gradient = FourierImage(shape, rng), rng.standard_normal(shape, np.float32)
    step, image = 0.01 * rng.standard_normal(fourier.spectrum.shape, np.float32), fourier.render_image()
    predicted = (fourier.backpropagate_gradient(image, gradient) * step).sum()
    fourier.spectrum += step
    assert ((fourier.render_image() - image) * gradient).sum() == pytest.approx(predicted, rel=0.01)


def test_a_data_sets_extremes_are_cropped_to_the_receptive_field():
    images = np.stack([make_scene() // (1 + index) for index in range(5)])[[3, 1, 0, 2, 4]]
    result = lamina.features(make_color_detector(), channel=0, data=(images, [0, 1, 0, 1, 0]), count=2, steps=0)
    assert [x.name[-3:] for x in result.most] == [x.name[-3:] for x in result.least] == ["[2]", "[1]"]
    assert result.most[0].picture.tolist() == [[[255, 0, 0]] * 3] * 3
    assert result.least[0].picture.tolist() == [[[0, 255, 0]] * 3] * 3


def make_deep_mlp(activation, gain, norm=nn.Identity):
    lamina.manual_seed(0)
    module = nn.Sequential()
    for _ in range(12):
        module.extend([layer := nn.Linear(64, 64, bias=False), norm(64), activation()])
        nn.init.normal_(layer.weight, std=gain / 8)
    return module.append(nn.Linear(64, 3))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((nn.Sigmoid, 1), "Gradients vanish"),
        ((nn.ReLU, 0.3), "Activations fade"),
        ((nn.ReLU, 5), "Gradients explode"),
        ((nn.Tanh, 10), "Saturated"),
        ((nn.ReLU, 1e6), "not a number"),
    ],
)
def test_findings(arguments, expected):
    result = lamina.diagnose(make_deep_mlp(*arguments), lamina.randn(32, 64), np.arange(32) % 3)
    assert expected in str(result)
    json.dumps(result.to_dict(), allow_nan=False)


def test_untrained_batch_norm_uses_batch_statistics():
    assert lamina.diagnose(make_deep_mlp(nn.ReLU, 5, nn.BatchNorm1d), lamina.randn(32, 64)).findings == []


def test_sizes_and_dead_units_are_exact():
    module, x = Irregular(), lamina.randn(6, 1, 8, 8)
    module.norm.bias.data[:2] = -100
    result = lamina.diagnose(module, x)
    assert [(units.name, units.dead) for units in result.units] == [("relu after norm", 0.5)]
    assert result.layers[0].activation == pytest.approx(module.conv(x).square().mean().sqrt().item(), rel=1e-4)
    head, labels = nn.Linear(64, 3), np.arange(6) % 3
    gradient = F.softmax(head(x.flatten(1)), 1).detach().numpy() - np.eye(3)[labels]
    result = lamina.diagnose(head, x.flatten(1), labels)
    assert result.layers[0].gradient == pytest.approx(np.sqrt(np.square(gradient).sum(1).mean()), rel=1e-4)


def test_a_stride_is_equivariant_only_to_its_multiples():
    module = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10))
    result = lamina.diagnose(module, lamina.randn(32, 1, 16, 16), shifts=[1, 2])
    conv, pool, _, dense = (layer.shift_error for layer in result.layers)
    assert max(conv[1], conv[2], pool[2]) < 1e-4 and min(pool[1], dense[2]) > 0.2
    assert "changes the label" in result.findings[-1]


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_color_detector().save("run/model.safetensors")
    for index, path in enumerate(["scene.png", "photos/red/a.png", "photos/blue/b.png"]):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(make_scene(), index, 0)).save(path)

    def run_command(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run_command


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("summary lenet", "macs", 416_520),
        ("summary run", "parameters", 56),
        ("explain run scene.png", "label", "red"),
        (r"explain run scene.png --label $\green$", "layer", "1"),
        ("features run", "shape", [2, 3, 3, 3]),
        ("features run --image scene.png", "shape", [2, 20, 24]),
        ("features run --label red --steps 2 --data photos", "unit", "class red"),
        ("diagnose run photos", "images", 2),
        ("diagnose lenet --images 8", "images", 8),
    ],
)
def test_commands(run_cli, line, key, value):
    status, output, _ = run_cli(f"{line} --json --out figure.png")
    assert (status, json.loads(output)[key]) == (0, value)
    with Image.open("figure.png") as figure:
        assert figure.width > 400


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain run scene.png --out scene.png", "overwrite"),
        ("filter scene.png --out scene.png", "overwrite"),
        ("explain run scene.png --label rde", "'red'"),
        ("explain run scene.png --layer conv", "no layer"),
        ("features run --channel 2", "0 to 1"),
        ("features run --least", "--channel"),
        ("summary lenet --input-shape 28", "3x224x224"),
        ("summary lenet --out table.txt", ".png"),
        ("filter scene.png --kernel box --sigma 2", "no sigma"),
    ],
)
def test_usage_errors(run_cli, line, message):
    status, _, messages = run_cli(line)
    assert status == 2 and message in messages


def test_default_names_replace_nothing(run_cli):
    assert run_cli("filter scene.png --kernel 1")[1] == "Wrote scene-filtered.png\n"
    assert run_cli("filter scene.png --kernel sobel")[1] == "Wrote scene-filtered-2.png\n"
    assert np.array_equal(lamina.read_image("scene-filtered.png"), make_scene())


def test_the_reports_mistakes_have_heat_maps(tmp_path):
    images, labels = np.random.default_rng(0).integers(0, 256, (60, 28, 28), np.uint8), np.arange(60) % 3
    lamina.train((images, labels), model="lenet", epochs=1, out=tmp_path / "run", quiet=True)
    page = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert page.count('alt="heat map"') == page.count('<span class="wrong">') > 0


@pytest.mark.parametrize("method", ["gradcam", "saliency", "occlusion"])
def test_a_final_softmax_is_not_applied_twice(method):
    plain, image = make_color_detector(), np.zeros((20, 24, 3), np.uint8)
    image[4:12, 4:12, 0] = 255
    soft = lamina.Classifier(nn.Sequential(plain.module, nn.Softmax(1)), plain.classes, plain.preprocessing)
    explanation = lamina.explain(soft, image, method=method)
    assert explanation.probability == pytest.approx(soft.predict(image).probability, abs=1e-5)
    assert explanation.heat[4:12, 4:12].mean() > 2 * explanation.heat.mean()
