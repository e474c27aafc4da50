"""`explain` and `features` on a device give the CPU's results."""

import json

import numpy as np
import pytest
from classifier_cases import make_classifier, make_images
from op_runner import DEVICE, reduce_compile_time
from PIL import Image

import lamina
from lamina.backends import xla
from lamina.cli import main
from lamina.data import Preprocessing
from lamina.tasks.segmentation.segmenter import Segmenter

pytest.importorskip("jax")
fast_compilation = pytest.fixture(autouse=True)(reduce_compile_time)


@pytest.mark.parametrize(
    "command",
    [
        "explain model.safetensors image.png",
        "explain model.safetensors image.png --method occlusion",
        "features model.safetensors --image image.png",
        "features model.safetensors --label cat --steps 2",
    ],
)
def test_a_command_runs_on_the_device(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_classifier("convolution").save("model.safetensors")
    Image.fromarray(make_images(1)[0]).save("image.png")
    accelerator, figures = xla.open_device(DEVICE, 0), []
    for device in "cpu", DEVICE:
        accelerator.last_result = None
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), "--device", device, "--out", "figure.png", "--json"])
        assert json.loads(capsys.readouterr().out)["figure"] == "figure.png"
        assert (accelerator.last_result is None) == (device == "cpu")
        figures.append(np.asarray(Image.open("figure.png"), np.float32))
    assert np.abs(figures[0] - figures[1]).mean() < 0.5


def test_a_mask_is_explained_on_the_device():
    lamina.manual_seed(0)
    network = lamina.nn.Sequential(lamina.nn.Conv2d(3, 4, 3, padding=1), lamina.nn.ReLU(), lamina.nn.Conv2d(4, 2, 1))
    segmenter = Segmenter(network, ["road", "car"], Preprocessing(size=(32, 32), channels=3, fit="tile"))
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    expected = lamina.explain(segmenter, image).heat
    np.testing.assert_allclose(lamina.explain(segmenter.to(DEVICE), image).heat, expected, atol=1e-4)
