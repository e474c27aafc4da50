"""The PyTorch programs in `programs/` report the same losses after only their import statements are changed."""

import gzip
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import lamina

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))


def change_imports(source):
    source = re.sub(r"^from torch(vision)?\b", "from lamina", source, flags=re.MULTILINE)
    source = re.sub(r"^import torch\.", "import lamina.", source, flags=re.MULTILINE)
    return re.sub(r"^import torch$", "import lamina as torch", source, flags=re.MULTILINE)


def replace_random_sources(library, monkeypatch):
    """The libraries' generators differ, so both get their weights, noise and dropout masks from one NumPy stream."""
    rng = np.random.default_rng(0)

    def to_tensor(values):
        return library.tensor(values.astype(np.float32))

    def reset_parameters(layer):
        for parameter in layer.parameters():
            parameter.data.copy_(to_tensor(rng.uniform(-1, 1, parameter.shape) / layer.weight[0].numel() ** 0.5))

    def apply_dropout(layer, x):
        shape = x.shape if isinstance(layer, library.nn.Dropout) else (*x.shape[:2], 1, 1)
        return x * to_tensor((rng.random(shape) >= layer.p) / (1 - layer.p)) if layer.training else x

    for name in "Linear", "Conv2d", "ConvTranspose2d":
        monkeypatch.setattr(getattr(library.nn, name), "reset_parameters", reset_parameters)
    for name in "Dropout", "Dropout2d":
        monkeypatch.setattr(getattr(library.nn, name), "forward", apply_dropout)
    monkeypatch.setattr(library, "rand", lambda *shape: to_tensor(rng.random(shape)))
    monkeypatch.setattr(library, "randn", lambda *shape: to_tensor(rng.normal(size=shape)))
    monkeypatch.setattr(library, "randn_like", lambda x: library.randn(*x.shape))
    monkeypatch.setattr(
        library.nn.init, "normal_", lambda x, *args: x.data.copy_(to_tensor(rng.normal(*args, x.shape)))
    )


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """The embedded digits, in torchvision's layout."""
    root = tmp_path_factory.mktemp("data")
    (root / "MNIST/raw").mkdir(parents=True)
    for path in (Path(lamina.__file__).parent / "data/digits").glob("*.gz"):
        (root / "MNIST/raw" / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return root


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_reports_the_same_losses(path, data_directory, monkeypatch):
    def collect_losses(library, source):
        names, losses = {}, []
        exec(compile(source, path, "exec"), names)
        assert names["torch"] is library
        with monkeypatch.context() as patches:
            replace_random_sources(library, patches)
            names["run_program"](data_directory, losses.append)
        return losses

    source = path.read_text("utf-8")
    expected = collect_losses(torch, source)
    assert len(set(expected)) > 5
    np.testing.assert_allclose(collect_losses(lamina, change_imports(source)), expected, rtol=1e-3, atol=1e-5)
