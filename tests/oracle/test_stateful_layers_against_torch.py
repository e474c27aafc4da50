"""Layers that take several inputs or keep hidden state, against PyTorch."""

import numpy as np
import pytest
import torch

import lamina


def make_random_tensor(library, *shape, seed=0):
    return library.tensor(np.random.default_rng(seed).standard_normal(shape, np.float32), requires_grad=True)


def run_unpooling(library, dims, **window):
    x = make_random_tensor(library, 2, 3, *(7, 9)[:dims])
    pooled, indices = getattr(library.nn, f"MaxPool{dims}d")(**window, return_indices=True)(x.relu())
    unpooled = getattr(library.nn, f"MaxUnpool{dims}d")(**window)(pooled, indices, output_size=x.size())
    unpooled.square().sum().backward()
    return indices, unpooled, x.grad


def compute_max_indices(library):
    return library.nn.functional.max_pool2d(make_random_tensor(library, 3, 8, 9), 3, 2, 1, (2, 1), True, True)


def run_spectral_norm(library, kind):
    layer = library.nn.utils.spectral_norm(getattr(library.nn, kind)(3, 4, 2))
    layer.load_state_dict({key: make_random_tensor(library, *value.shape) for key, value in layer.state_dict().items()})
    x = make_random_tensor(library, 2, 3, 5, 4)
    (layer(x).square().sum() + layer(-x).sum()).backward()
    return layer.weight_orig.grad, layer.weight_u, layer.eval()(x)


def run_metric_learning(library):
    table = library.nn.DataParallel(library.nn.Embedding(5, 4))
    table.load_state_dict({"module.weight": make_random_tensor(library, 5, 4)})
    a, b, c = table(library.tensor([[0, 1, 1], [2, 3, 4], [4, 0, 2]]))
    loss = library.nn.TripletMarginLoss(2.0, swap=True)(a, b, c)
    loss.backward()
    return loss, table.module.weight.grad, library.nn.CosineSimilarity()(a, b), library.nn.PairwiseDistance()(a, c)


@pytest.mark.parametrize(
    ("run_case", "options"),
    [
        (run_unpooling, {"dims": 1, "kernel_size": 2}),
        (run_unpooling, {"dims": 2, "kernel_size": 2}),
        (run_unpooling, {"dims": 2, "kernel_size": 3, "stride": 2, "padding": 1}),
        (compute_max_indices, {}),
        (run_spectral_norm, {"kind": "Conv2d"}),
        (run_spectral_norm, {"kind": "ConvTranspose2d"}),
        (run_metric_learning, {}),
    ],
)
def test_results_equal_pytorchs(run_case, options):
    for actual, expected in zip(run_case(lamina, **options), run_case(torch, **options), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.detach().numpy(), rtol=1e-4, atol=1e-5)
