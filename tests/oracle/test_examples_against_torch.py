"""Each example learns, and is a PyTorch script except for its imports."""

import re
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
# Bounds on the last number that each prints. The noisy inputs' error is 0.16; chance accuracy is 1/3 and 1/8.
RESULT_CHECKS = {
    "autoencoder.py": lambda error: error < 0.03,
    "signal_classifier.py": lambda accuracy: accuracy > 0.9,
    "custom_model.py": lambda accuracy: accuracy > 0.9,
}


@pytest.mark.parametrize("library", ["lamina", "torch"])
@pytest.mark.parametrize("name", RESULT_CHECKS)
def test_example_learns(name, library, monkeypatch, capsys):
    source = re.sub(r"^from lamina\b", f"from {library}", (EXAMPLES / name).read_text("utf-8"), flags=re.MULTILINE)
    monkeypatch.setattr(sys, "argv", [name, "--epochs", "3"])
    names = {"__name__": "__main__"}
    exec(compile(source, name, "exec"), names)
    assert names["nn"].__name__ == f"{library}.nn"
    assert RESULT_CHECKS[name](float(capsys.readouterr().out.split()[-1]))
