"""The manual's ONNX Runtime recipe gives lamina's answers for multi-label and regression models."""

import numpy as np
import pytest
from doc_examples import run_examples
from PIL import Image

import lamina
from lamina.tasks.regression.regressor import Regressor


def test_the_recipe_agrees_with_predict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, random = run_examples("tasks.md"), np.random.default_rng(0)
    tag_sets = set()
    for index in range(8):
        path = f"{index}.{'jpg' if index % 2 else 'png'}"
        pixels = random.uniform(0, 200, 3) + random.uniform(0, 55, (90, 140, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(path)
        tag_sets.add(tags := frozenset(names["tagger"].predict(path).labels))
        assert (
            set(names["predict"]("tagger.onnx", path)) == tags == set(lamina.load("tagger.onnx").predict(path).labels)
        )
        expected = pytest.approx(names["regressor"].predict(path).values, abs=0.01)
        assert names["predict"]("regressor.onnx", path) == expected
        assert lamina.load("regressor.onnx").predict(path).values == expected
    assert len(tag_sets) > 1

    regressor, bounds = names["regressor"], [(50, np.inf)]
    Regressor(regressor.module, ["red"], regressor.preprocessing, bounds=bounds).export("clipped.onnx")
    assert names["predict"]("clipped.onnx", "photo.jpg") == {"red": 50}
