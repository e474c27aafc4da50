"""The installed timm's layers and model sources, with `torch` imported as lamina, compute what they do in PyTorch."""

import builtins
import importlib.util
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import lamina
from lamina.backends.reference import ReferencePlan
from lamina.core import scheduler

PACKAGE = "timm_on_lamina"
MODELS = {
    "resnet": ("test_resnet", {}),
    "regnet": ("regnety_002", {}),
    "efficientnet": ("test_efficientnet", {}),
    "convnext": ("test_convnext", {"ls_init_value": 1.0}),
    "nfnet": ("test_nfnet", {}),
    "vision_transformer": ("test_vit", {"img_size": 32}),
}


def import_on_lamina(name, importer_globals=None, importer_locals=None, fromlist=(), level=0):
    """The `__import__` of the sources. Downloads and `timm.data` stay on PyTorch."""
    name = importlib.util.resolve_name("." * level + name, importer_globals["__package__"])
    package, *path = name.split(".")
    if package == "torch" and path != ["hub"]:
        name = ".".join(["lamina", *path])
    elif package in ("timm", PACKAGE) and path[:1] in (["layers"], ["models"]):
        return load_module(*path)
    return builtins.__import__(name, fromlist=fromlist)


def load_module(*path):
    if (name := ".".join([PACKAGE, *path])) not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        location = Path(timm.__file__).parent.joinpath(*path)
        file = location / "__init__.py" if location.is_dir() else location.with_suffix(".py")
        module.__package__ = name if location.is_dir() else name.rpartition(".")[0]
        module.__builtins__ = vars(builtins) | {"__import__": import_on_lamina}
        exec(compile(file.read_text("utf-8"), file, "exec"), vars(module))
    return sys.modules[name]


@pytest.mark.parametrize("source", MODELS)
def test_a_model_source_computes_the_same_in_training_mode(source):
    name, options = MODELS[source]
    torch.manual_seed(0)
    original = timm.create_model(name, **options)
    images = np.random.default_rng(0).standard_normal((8, 3, 32, 32), np.float32)
    with scheduler.use_backend(ReferencePlan):
        model = getattr(load_module("models", source), name)(**options)
        assert isinstance(model, lamina.nn.Module)
        model.load_state_dict(original.state_dict())
        actual, expected = model(lamina.tensor(images)).numpy(), original(torch.tensor(images)).detach().numpy()
    assert np.abs(actual - expected).max() < 1e-3 * np.abs(expected).max()
