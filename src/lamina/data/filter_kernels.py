"""Classical filter kernels, as float32 arrays, and filtering with them."""

import math

import numpy as np

from lamina.data.samples import Array
from lamina.errors import SettingsError

MAX_KERNEL_SIZE = 255


def make_gaussian_kernel(sigma: float = 1.0, size: int | None = None) -> Array:
    """A Gaussian with standard deviation `sigma`. The default `size` covers 3 * sigma to each side."""
    row = make_gaussian_kernel_1d(sigma, size)
    return np.outer(row, row)


def make_gaussian_kernel_1d(sigma: float, size: int | None = None) -> Array:
    """One factor of the separable kernel of `make_gaussian_kernel`."""
    if not 0 < sigma < math.inf:
        raise SettingsError(f"A Gaussian's sigma must be above 0, not {sigma}.")
    offsets = _make_offsets(2 * math.ceil(3 * sigma) + 1 if size is None else size)
    return _normalize_sum(np.exp(-0.5 * (offsets / sigma) ** 2))


def make_box_kernel(size: int = 3) -> Array:
    """The mean over `size` x `size` pixels."""
    return _normalize_sum(np.ones((len(_make_offsets(size)),) * 2))


def make_motion_kernel(size: int = 9, angle: float = 0.0) -> Array:
    """Motion blur over `size` pixels, at `angle` degrees counterclockwise from the horizontal."""
    x = _make_offsets(size)
    y, radians = -x[:, None], math.radians(angle)
    along, across = x * math.cos(radians) + y * math.sin(radians), y * math.cos(radians) - x * math.sin(radians)
    return _normalize_sum((1 - abs(across)).clip(0) * ((size + 1) / 2 - abs(along)).clip(0, 1))


def make_lens_kernel(size: int = 7) -> Array:
    """Defocus blur: a disk with diameter `size`."""
    x = _make_offsets(size)
    return _normalize_sum(((size + 1) / 2 - np.hypot(x, x[:, None])).clip(0, 1))


def make_sobel_x_kernel() -> Array:
    """Positive where the image brightens toward the right."""
    return np.outer([1, 2, 1], [-1, 0, 1]).astype(np.float32)


def make_sobel_y_kernel() -> Array:
    """Positive where the image brightens downward."""
    return make_sobel_x_kernel().T.copy()


def make_laplacian_kernel() -> Array:
    """The sum of the second differences along both axes."""
    return np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)


def make_sharpen_kernel(amount: float = 1.0) -> Array:
    """The identity minus `amount` times the Laplacian."""
    kernel = make_laplacian_kernel() * np.float32(-amount)
    kernel[1, 1] += 1
    return kernel


def correlate_2d(images: Array, kernel: Array) -> Array:
    """Cross-correlates the last two axes with `kernel`, with reflect padding. The result is float32."""
    height, width = images.shape[-2:]
    padding = [(0, 0)] * (images.ndim - 2) + [((side - 1) // 2, side // 2) for side in kernel.shape]
    padded = np.pad(images.astype(np.float32, copy=False), padding, mode="reflect")
    result = np.zeros(images.shape, np.float32)
    for row, column in np.argwhere(kernel):
        result += np.float32(kernel[row, column]) * padded[..., row : row + height, column : column + width]
    return result


def _make_offsets(size: int) -> Array:
    if not 1 <= size <= MAX_KERNEL_SIZE or size % 2 != 1:
        raise SettingsError(f"A kernel's size must be odd and from 1 to {MAX_KERNEL_SIZE}, not {size}.")
    return np.arange(size) - size // 2


def _normalize_sum(weights: Array) -> Array:
    return np.asarray(weights / weights.sum(), np.float32)
