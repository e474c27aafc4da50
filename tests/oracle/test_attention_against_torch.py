"""Attention, and the activations and normalization that come with it, have PyTorch's outputs and gradients."""

import numpy as np
import pytest
import torch

import lamina

RNG = np.random.default_rng(0)
CAUSAL_MASK = ~np.tri(4, 5, dtype=bool)


def sample(*shape):
    return RNG.standard_normal(shape, np.float32)


def assert_same_results(functions, arrays, options):
    results = []
    for library, function in zip((lamina, torch), functions, strict=True):
        inputs = [library.tensor(x, requires_grad=True) for x in arrays]
        arguments = {key: library.tensor(x) if isinstance(x, np.ndarray) else x for key, x in options.items()}
        result = function(*inputs, **arguments)
        outputs = [y for y in (result if isinstance(result, tuple) else [result]) if y is not None]
        sum(y.square().sum() for y in outputs).backward()
        results.append([y.detach().numpy() for y in (*outputs, *[x.grad for x in inputs])])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, equal_nan=False, strict=True)


SEQUENCES = [(2, 4, 4, 6), (2, 4, 5, 6), (2, 4, 5, 3)]


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("scaled_dot_product_attention", SEQUENCES, {"is_causal": True, "scale": 0.7}),
        ("scaled_dot_product_attention", SEQUENCES, {"attn_mask": sample(2, 1, 4, 5)}),
        ("scaled_dot_product_attention", SEQUENCES, {"attn_mask": np.tri(4, 5, -1, dtype=bool)}),  # an empty row
        ("scaled_dot_product_attention", [(2, 4, 4, 6), (2, 2, 5, 6), (2, 2, 5, 3)], {"enable_gqa": True}),
        ("celu", [(3, 8)], {"alpha": 0.4}),
        ("glu", [(4, 3)], {"dim": 0}),
        ("rms_norm", [(2, 3, 4)], {"normalized_shape": (3, 4), "weight": sample(3, 4)}),
    ],
)
def test_function(name, shapes, options):
    functions = [getattr(library.nn.functional, name) for library in (lamina, torch)]
    assert_same_results(functions, [sample(*shape) for shape in shapes], options)


@pytest.mark.parametrize(
    ("settings", "shapes", "options"),
    [
        ({}, [(4, 2, 6), (5, 2, 6), (5, 2, 6)], {"attn_mask": CAUSAL_MASK, "is_causal": True}),
        (
            {"batch_first": True, "kdim": 3, "vdim": 7},
            [(2, 4, 6), (2, 5, 3), (2, 5, 7)],
            {"attn_mask": sample(6, 4, 5), "key_padding_mask": sample(2, 5), "average_attn_weights": False},
        ),
        ({"bias": False}, [(4, 6), (5, 6), (5, 6)], {"key_padding_mask": CAUSAL_MASK[2]}),
        ({"dropout": 0.5}, [(4, 2, 6)] * 3, {"need_weights": False}),
    ],
)
def test_multihead_attention(settings, shapes, options):
    layer, original = (library.nn.MultiheadAttention(6, 3, **settings).eval() for library in (lamina, torch))
    for parameter in original.parameters():
        torch.nn.init.normal_(parameter, 0, 0.3)
    assert list(layer.state_dict()) == list(original.state_dict())
    layer.load_state_dict(original.state_dict())
    assert_same_results((layer, original), [sample(*shape) for shape in shapes], options)
