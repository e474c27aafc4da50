"""The names that the API reference only lists must be PyTorch's or torchvision's."""

import runpy
from importlib import import_module

import pytest
from doc_examples import ROOT

REFERENCE = runpy.run_path(str(ROOT / "tools" / "reference.py"))
TORCHVISION_MODULES = {
    "lamina.datasets": "torchvision.datasets",
    "lamina.transforms": "torchvision.transforms.v2",
    "lamina.transforms.functional": "torchvision.transforms.functional",
    "lamina.tv_tensors": "torchvision.tv_tensors",
    "lamina.utils": "torchvision.utils",
}


@pytest.mark.parametrize("path", REFERENCE["ADDED_NAMES"])
def test_listed_names_exist_in_the_original(path):
    original = import_module(TORCHVISION_MODULES.get(path, path.replace("lamina", "torch")))
    assert [name for name in REFERENCE["list_mirrored_names"](path) if not hasattr(original, name)] == []
