"""Activation maximization with the regularizers of Olah, Mordvintsev and Schubert (2017).

The image is parameterized by the Fourier spectrum of decorrelated colors, which favors low frequencies over noise.
Each step applies a random shift, rotation and scale, so only patterns that are robust to them grow.
"""

import math
from collections.abc import Callable

import numpy as np

from lamina.graph import Array, Shape

# The columns are RGB directions: luminance, then two opponent color axes, which vary less in photos.
_COLOR_AXES = np.array([[0.58, 0.19, 0.04], [0.58, 0.0, -0.09], [0.58, -0.19, 0.05]], np.float32)
_LEARNING_RATE, _BETAS = 0.05, (0.9, 0.999)
_MAX_SHIFT, _MAX_ROTATION, _MAX_ZOOM = 0.04, math.radians(8), 0.08  # bounds of the jitter


class FourierImage:
    """An image from 0 to 1, as a function of its spectrum, and that function's gradient."""

    def __init__(self, shape: Shape, rng: np.random.Generator) -> None:
        channels, height, width = shape
        self._size = height, width
        self._color_axes = _COLOR_AXES if channels == 3 else np.eye(channels, dtype=np.float32)
        frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
        self._scale = (0.25 / np.maximum(frequency, 1 / max(height, width))).astype(np.float32)
        # The inverse transform mirrors most columns, which therefore count twice.
        columns = np.arange(width // 2 + 1)
        self._gradient_scale = self._scale * np.where((columns == 0) | (2 * columns == width), 1, 2).astype(np.float32)
        self.spectrum = 0.01 * rng.standard_normal((channels, height, 2 * len(columns)), np.float32)

    def render_image(self) -> Array:
        planes = np.fft.irfft2(self.spectrum.view(np.complex64) * self._scale, self._size, norm="ortho")
        image: Array = 0.5 + 0.5 * np.tanh(0.5 * np.einsum("ij,jhw->ihw", self._color_axes, planes))  # the sigmoid
        return image

    def backpropagate_gradient(self, image: Array, image_grad: Array) -> Array:
        planes = np.einsum("ij,ihw->jhw", self._color_axes, image_grad * image * (1 - image))
        return np.ascontiguousarray(np.fft.rfft2(planes, norm="ortho") * self._gradient_scale).view(np.float32)


def _sample_jitter(height: int, width: int, rng: np.random.Generator) -> Array:
    """Returns the flat source index of each pixel under a random affine transform."""
    angle, zoom, down, right = rng.uniform(-1, 1, 4).tolist()
    angle *= _MAX_ROTATION if min(height, width) > 1 else 0
    cos, sin = (1 + _MAX_ZOOM * zoom) * math.cos(angle), (1 + _MAX_ZOOM * zoom) * math.sin(angle)
    y = np.arange(height, dtype=np.float32)[:, None] - (height - 1) / 2
    x = np.arange(width, dtype=np.float32) - (width - 1) / 2
    rows = (cos * y + height * (0.5 + _MAX_SHIFT * down)) - sin * x
    columns = (sin * y + width * (0.5 + _MAX_SHIFT * right)) + cos * x
    indices: Array = rows.clip(0, height - 1).astype(np.intp) * width + columns.clip(0, width - 1).astype(np.intp)
    return indices.ravel()


def maximize_activation(compute_gradient: Callable[[Array], Array], shape: Shape, steps: int, seed: int) -> Array:
    """Returns an image from 0 to 1, by gradient ascent with Adam on `compute_gradient(image)`."""
    rng = np.random.default_rng(seed)
    planes = shape[0], math.prod(shape[1:-1]), math.prod(shape[1:][-1:])
    fourier = FourierImage(planes, rng)
    mean, square = np.zeros_like(fourier.spectrum), np.zeros_like(fourier.spectrum)
    for step in range(1, steps + 1):
        image, indices = fourier.render_image(), _sample_jitter(planes[1], planes[2], rng)
        jittered = image.reshape(len(image), -1).take(indices, 1).reshape(shape)
        jittered_grad = compute_gradient(jittered).reshape(len(image), -1)
        image_grad = np.array([np.bincount(indices, plane, len(indices)) for plane in jittered_grad], np.float32)
        gradient = fourier.backpropagate_gradient(image, image_grad.reshape(planes))
        gradient /= abs(gradient).max() or 1  # layers differ in scale by orders of magnitude
        mean += (1 - _BETAS[0]) * (gradient - mean)
        square += (1 - _BETAS[1]) * (gradient * gradient - square)
        lr = _LEARNING_RATE * math.sqrt(1 - _BETAS[1] ** step) / (1 - _BETAS[0] ** step)
        fourier.spectrum += lr * mean / (np.sqrt(square) + 1e-10)
    return fourier.render_image().reshape(shape)
