"""Each notebook runs offline, shows what its text claims, and has its figures in the manual."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[3]
RENDERER = runpy.run_path(str(ROOT / "tools" / "render_course.py"))


def check_mlp(variables):
    curves = variables["shift_curves"]
    assert min(variables["accuracy"], *variables["pixel_order_accuracies"].values()) > 0.85
    assert curves["MLP"][3] < 0.6 and curves["MLP, augmented"][3] > 0.8 and curves["MLP, augmented"][7] < 0.5


def check_convolution(variables):
    np.testing.assert_allclose(variables["product"], variables["output"], atol=1e-5)
    np.testing.assert_allclose(variables["learned_kernel"], variables["kernel"].ravel(), atol=0.01)


def check_invariance(variables):
    curves = variables["shift_curves"]
    assert min(curves["global pool"].values()) > 0.8 and curves["flatten"][8] < 0.4
    assert [bool(difference.any()) for difference in variables["differences"].values()] == [False, True, False]


def check_depth(variables):
    sigmoid, small, he, large = (curve[1] for curve in variables["gradients"].values())
    assert max(sigmoid, small) < 1e-6 and 1e-3 < he < 10 and large > 1e3
    shallow, plain, residual = (curve[200] for curve in variables["losses"].values())
    assert plain > max(shallow, residual)


def check_features(variables):
    assert variables["accuracy"] > 0.9
    noisy_error, error = (np.square(variables[x] - variables["test_images"][:1]).mean() for x in ("noisy", "denoised"))
    assert error < noisy_error / 4


CHECKS = check_mlp, check_convolution, check_invariance, check_depth, check_features
NOTEBOOKS = dict(zip(sorted(RENDERER["COURSE_DIRECTORY"].glob("*.ipynb")), CHECKS, strict=True))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_shows_what_it_claims(path, tmp_path, capsys):
    NOTEBOOKS[path](RENDERER["run_notebook"](path, tmp_path))
    assert ": False" not in capsys.readouterr().out
    sections = (ROOT / "docs" / "course.md").read_text("utf-8").split("\n## ")
    section = next(section for section in sections if path.name in section)
    assert {figure.name for figure in tmp_path.iterdir()} == set(re.findall(r"figures/course/(.+?\.png)", section))
