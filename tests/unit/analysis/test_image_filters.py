import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, signal

import lamina
from lamina import nn
from lamina.analysis import image_filters
from lamina.errors import SettingsError

RNG = np.random.default_rng(0)
PHOTO = RNG.integers(0, 256, (21, 37, 3), np.uint8)
MODES = {"reflect": "mirror", "replicate": "nearest", "circular": "wrap", "zeros": "constant"}


@pytest.mark.parametrize("padding", MODES)
@pytest.mark.parametrize("shape", [(3, 3), (2, 4), (1, 1), (5, 19), (25, 1)])
def test_agrees_with_scipy(padding, shape, monkeypatch):
    monkeypatch.setattr(image_filters, "_BAND_PIXELS", 300)
    kernel = RNG.standard_normal(shape)
    expected = ndimage.correlate(PHOTO.astype(float), kernel[..., None], mode=MODES[padding])
    np.testing.assert_allclose(lamina.filter_image(PHOTO, kernel, padding=padding), expected, atol=0.02)


def test_named_kernels():
    gray = PHOTO[..., 0].astype(float)
    blurred = ndimage.gaussian_filter(gray, 2, truncate=3, mode="mirror")
    edges = np.hypot(*[ndimage.sobel(gray, axis, mode="mirror") for axis in (0, 1)])
    np.testing.assert_allclose(lamina.filter_image(gray, sigma=2), blurred, atol=0.01)
    np.testing.assert_allclose(lamina.filter_image(gray, "unsharp", sigma=2), 2 * gray - blurred, atol=0.01)
    np.testing.assert_allclose(lamina.filter_image(gray, "sobel"), edges, atol=0.01)
    motion_blurred = lamina.filter_image(gray, "motion", angle=30, padding="valid")
    np.testing.assert_allclose(motion_blurred, signal.correlate2d(gray, motion_blurred.kernel, "valid"), atol=0.01)


@pytest.mark.parametrize("text", ["1 -2;.5 0", "[[1,-2],[1/2,0]]", "\ufeff1,\u22122\r\n5e-1,0\r\n", "1\t-2;0.5\xa00;"])
def test_kernels_are_parsed_from_text(text):
    assert lamina.filter_image(PHOTO, text).kernel.tolist() == [[1, -2], [0.5, 0]]


@pytest.mark.parametrize("text", ["", "gauss", "1 2; 3", "1/0", "nan", "0,5 0,5", "1 " * 256])
def test_invalid_kernels_raise(text):
    with pytest.raises(SettingsError):
        lamina.filter_image(PHOTO, text)


def test_sixteen_bits_are_kept(tmp_path):
    pixels = RNG.integers(0, 4096, (9, 9), np.uint16)
    Image.fromarray(pixels).save(tmp_path / "in.png")
    lamina.filter_image(tmp_path / "in.png", "1").save(tmp_path / "out.png")
    assert np.array_equal(lamina.read_image(tmp_path / "out.png", channels=1, deep=True)[..., 0], pixels)


def test_the_matrix_of_a_convolution():
    layer = nn.Conv1d(1, 1, 3, padding=1, bias=False)
    layer.load_state_dict({"weight": np.float32([[[1, 2, 3]]])})
    np.testing.assert_allclose(lamina.dense_matrix(layer, (1, 3)), [[2, 3, 0], [1, 2, 3], [0, 1, 2]], atol=1e-6)
    layer, x = nn.Conv2d(4, 2, 3, 2, 2, 2, 2, padding_mode="circular"), lamina.randn(1, 4, 9, 8)
    expected = (layer(x) - layer.bias[:, None, None]).detach().numpy().ravel()
    np.testing.assert_allclose(lamina.dense_matrix(layer, (4, 9, 8)) @ x.numpy().ravel(), expected, atol=1e-4)
    with pytest.raises(SettingsError, match="not linear"):
        lamina.dense_matrix(nn.ReLU(), (3,))
