"""Times feature visualization beside the same optimization on PyTorch, and a filter beside SciPy.

python -m benchmarks.analysis
"""

import time
from functools import partial

import numpy as np
import torch
from scipy import ndimage

import lamina
from benchmarks.pytorch_training import load_resnet18
from lamina.analysis.activation_maximization import maximize_activation

CHANNEL, STEPS = 7, 256


def measure_seconds(function, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def visualize_with_pytorch(stage):
    """lamina's own optimizer and regularizers, with PyTorch computing the gradient."""
    net = load_resnet18()[: 4 + stage].eval().requires_grad_(False).to(memory_format=torch.channels_last)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)

    def compute_gradient(image):
        image = torch.from_numpy(image).requires_grad_()
        net(((image - mean) / std)[None].contiguous(memory_format=torch.channels_last))[0, CHANNEL].sum().backward()
        return image.grad.numpy()

    return maximize_activation(compute_gradient, (3, 224, 224), STEPS, 0)


def main():
    for stage in (2, 4):
        ours, _ = measure_seconds(partial(lamina.features, "resnet18", f"layer{stage}", CHANNEL, steps=STEPS), 1)
        theirs, _ = measure_seconds(partial(visualize_with_pytorch, stage), 1)
        print(f"resnet18 layer{stage}: {ours:.1f} s, PyTorch {theirs:.1f} s: {ours / theirs:.0%} of its time")

    photo = np.random.default_rng(0).integers(256, size=(3000, 4000, 3), dtype=np.uint8)
    for name, options in [("sharpen", {}), ("gaussian", {"size": 7}), ("motion", {"size": 15, "angle": 30})]:
        ours, filtered = measure_seconds(partial(lamina.filter_image, photo, name, **options), 3)
        kernel = filtered.kernel[..., None]
        theirs, expected = measure_seconds(partial(ndimage.correlate, photo, kernel, np.float32, "mirror"), 2)
        np.testing.assert_allclose(filtered.values, expected, atol=1e-2)
        print(f"{name} on 12 megapixels: {ours:.2f} s, SciPy {theirs:.2f} s")


if __name__ == "__main__":
    main()
