import json
import shlex

import numpy as np
import pytest
from classifier_cases import CLASSES, make_classifier, make_images
from onnx_cases import assert_outputs_close, make_random, onnx, run_in_lamina, run_in_onnxruntime
from PIL import Image

import lamina
from lamina import nn
from lamina.cli import main
from lamina.data import Preprocessing
from lamina.tasks.segmentation.segmenter import Segmenter

NORMALIZATION = "--mean 0.4,0.5,0.6 --std 0.25"


@pytest.fixture
def network():
    lamina.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).eval()


@pytest.fixture
def run(network, tmp_path, monkeypatch, capsys):
    """Runs a command beside `photos/`, and the network as a model file, its export, and a bare ONNX file."""
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate(["cat", "dog"] * 2):
        (tmp_path / "photos" / name).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(0, 64 * (index + 1), (20, 24, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{name}/{index}.png")
    classifier = lamina.Classifier(network, ["cat", "dog"], Preprocessing((12, 12), mean=(0.4, 0.5, 0.6), std=(0.25,)))
    classifier.save("model.safetensors")
    classifier.export("ours.onnx")
    lamina.onnx.export(network, lamina.zeros(1, 3, 12, 12), "other.onnx")

    def run_command(line):
        with pytest.raises(SystemExit) as exit_info:
            main(shlex.split(line))
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


def read_json(run, line):
    status, out, err = run(f"{line} --json")
    assert status == 0, err
    return json.loads(out)


@pytest.mark.parametrize("model", ["ours.onnx", f"other.onnx --classes cat,dog {NORMALIZATION}"])
@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("predict {} photos/cat/0.png", ["label", "probability"]),
        ("eval {} photos", ["accuracy", "loss"]),
        ("explain {} photos/cat/0.png", ["label", "probability", "method"]),
    ],
)
def test_commands_give_the_results_of_the_model_file(run, model, command, keys):
    actual, expected = (read_json(run, command.format(name)) for name in (model, "model.safetensors"))
    for key in keys:
        assert actual[key] == (expected[key] if isinstance(expected[key], str) else pytest.approx(expected[key], 1e-4))


@pytest.mark.parametrize("model", ["ours.onnx", "other.onnx"])
def test_a_summary_needs_no_options(run, model):
    assert read_json(run, f"summary {model}")["macs"] == read_json(run, "summary model.safetensors")["macs"]


@pytest.mark.parametrize(
    ("name", "contents"),
    [("a.txt", "chat\r\n\r\nchien é\r\n".encode("utf-8-sig")), ("a.txt", "chat\nchien é".encode("utf-16")),
     ("a.json", b'["chat", "chien \\u00e9"]')],
)  # fmt: skip
def test_class_names_come_from_a_file(run, tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    line = f"explain other.onnx photos/cat/0.png --classes {name} --label 'chien é' {NORMALIZATION}"
    assert read_json(run, line)["label"] == "chien é"


def test_a_channels_last_file_with_a_free_size_takes_size(run, network):
    class ChannelsLast(nn.Module):
        def __init__(self):
            self.network = network

        def forward(self, x):
            return self.network(x.permute(0, 3, 1, 2))

    lamina.onnx.export(ChannelsLast(), lamina.zeros(1, 9, 9, 3), "last.onnx", dynamic_axes={"input": [1, 2]})
    assert "Pass --size" in run(f"predict last.onnx photos {NORMALIZATION}")[2]
    actual = read_json(run, f"predict last.onnx photos/cat/0.png --size 12 {NORMALIZATION}")
    expected = read_json(run, "predict model.safetensors photos/cat/0.png")
    assert actual["probability"] == pytest.approx(expected["probability"], rel=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("other.onnx", "does not say how its input is normalized"),
        (f"other.onnx {NORMALIZATION} --classes a,b,c", "has 2 outputs, but --classes has 3"),
        (f"other.onnx {NORMALIZATION} --classes absent.txt", "no file absent.txt"),
        (f"other.onnx {NORMALIZATION} --size 16x12", "fixes the size at 12x12"),
        ("other.onnx --mean red --std 1", "--mean takes"),
        ("ours.onnx --crop-fraction 0.9", "Leave out --crop-fraction"),
        ("model.safetensors --classes a,b", "only to an .onnx file"),
    ],
)
def test_missing_or_conflicting_options_are_usage_errors(run, line, message):
    status, _, err = run(f"predict {line} photos")
    assert status == 2 and message in " ".join(err.split())


@pytest.mark.parametrize("last_layers", [(), (nn.Softmax(1),), (nn.Sigmoid(),)])
def test_an_exported_classifier_loads_with_the_same_probabilities(last_layers, tmp_path):
    original = make_classifier("blocks", *last_layers)
    original.export(tmp_path / "model.onnx")
    loaded = lamina.load(tmp_path / "model.onnx")
    actual, expected = ([x.probability for x in model.predict(make_images(3))] for model in (loaded, original))
    assert loaded.classes == CLASSES and actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("is_free", [True, False])
def test_a_segmenter_exports_with_a_free_size_if_its_network_allows(is_free, tmp_path):
    layers = [nn.Conv2d(3, 2, 3, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear")]
    module = nn.Sequential(*layers, *([] if is_free else [nn.LayerNorm(16)]))
    original, path = Segmenter(module, ["a", "b"], Preprocessing((16, 16), fit="tile")), tmp_path / "model.onnx"
    original.export(path)
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[3].dim_param == ("width" if is_free else "")
    x = make_random(2, 3, *((10, 22) if is_free else (16, 16)))
    assert_outputs_close(run_in_onnxruntime(path, x), run_in_lamina(module, x))
    image = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    np.testing.assert_array_equal(lamina.load(path).predict(image).mask, original.predict(image).mask)


def test_quantize_keeps_the_options_of_another_tools_file(run):
    options = f"--classes cat,dog {NORMALIZATION} --max-error 10 --out int8.safetensors"
    assert read_json(run, f"quantize other.onnx photos {options}")["int8_weights"] > 0
    actual, expected = (read_json(run, f"eval {name}.safetensors photos") for name in ("int8", "model"))
    assert actual["loss"] == pytest.approx(expected["loss"], 0.01)
