import numpy as np
import pytest
from optional_packages import import_onnxruntime

from lamina import Classifier, nn
from lamina.data import Preprocessing, open_data


@pytest.mark.parametrize("background", ["black", "white"])
@pytest.mark.parametrize("size", [(28, 28), (50, 37)])
def test_onnx_graph_gives_the_pixels_that_python_gives(tmp_path, background, size):
    preprocessing = Preprocessing(size, 1, fit="stretch", background=background)
    digits = open_data().test.source[:60, ..., 0]
    images = [*digits, *(170 - digit // 3 for digit in digits), *(np.pad(d, 9, constant_values=255) for d in digits)]
    images += list((np.linspace(153, 230, 28) * (1 - digits / 300)).astype(np.uint8))
    images = [image if background == "black" else 255 - image for image in images]
    # The module is the identity, so the logits are the preprocessed pixels.
    onnxruntime = import_onnxruntime()
    Classifier(nn.Flatten(), range(size[0] * size[1]), preprocessing).export(tmp_path / "model.onnx")
    resized = np.stack([preprocessing.with_overrides(invert=False)(image) for image in images])
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"images": resized})
    expected, is_inverted = zip(*map(preprocessing.prepare_input, images), strict=True)
    assert is_inverted == (False,) * 60 + (True,) * 60 + (False,) * 60 + (True,) * 60
    np.testing.assert_allclose(actual.reshape(resized.shape), expected, atol=1e-6)
