"""Pretrained weights on real photos, through prediction, the model file and ONNX."""

from pathlib import Path

import numpy as np
import pytest
from optional_packages import import_onnxruntime

import lamina

PHOTOS = sorted((Path(__file__).parents[3] / "shared/data/trashnet/val").glob("*/*.jpg"))[::60]


@pytest.fixture(scope="module")
def pretrained():
    return lamina.load("resnet18")


def test_a_name_brings_its_class_names_and_preprocessing(pretrained):
    bottles = sorted(PHOTOS[0].parents[1].glob("plastic/*.jpg"))[:8]
    assert any("bottle" in prediction.label for prediction in pretrained.predict(bottles))
    assert pretrained.preprocessing.crop_fraction == 224 / 256


def test_the_saved_and_the_exported_model_label_photos_alike(pretrained, tmp_path):
    expected = pretrained.predict(PHOTOS)
    assert expected[-1] == pretrained.predict(PHOTOS[-1])
    pretrained.save(tmp_path / "model.safetensors")
    loaded = lamina.load(tmp_path)
    assert loaded.predict(PHOTOS) == expected

    onnxruntime = import_onnxruntime()
    loaded.export(tmp_path / "model.onnx")
    pixels = np.stack([loaded.preprocessing.pixels(photo) for photo in PHOTOS]).transpose(0, 3, 1, 2)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (probabilities,) = session.run(["probabilities"], {"images": pixels.astype(np.float32) / 255})
    assert [loaded.classes[index] for index in probabilities.argmax(1)] == [p.label for p in expected]
    np.testing.assert_allclose(probabilities.max(1), [p.probability for p in expected], rtol=1e-3)
