import runpy
from importlib import import_module
from types import SimpleNamespace

from doc_examples import ROOT

reference = SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "reference.py")))


def test_every_public_name_has_a_docstring():
    undocumented = [
        f"{path}.{name}"
        for path in (*reference.ADDED_NAMES, *reference.OWN_MODULES)
        for name, value in reference.iterate_public_names(import_module(path))
        if not reference.get_docstring(value) and not hasattr(value, "__wrapped__")  # a Tensor method as a function
    ]
    assert undocumented == []


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text("utf-8") == reference.format_page(), "Run: python tools/reference.py"
