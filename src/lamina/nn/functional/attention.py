"""Attention, composed of matrix products and a softmax. Memory grows with the product of the sequence lengths."""

import math

import numpy as np

from lamina.core import Tensor, where
from lamina.core.operands import tensor_on_same_device
from lamina.errors import SettingsError, ShapeError
from lamina.nn.functional.activations import dropout


def compute_attention_weights(query: Tensor, key: Tensor, bias: Tensor | None, scale: float | None = None) -> Tensor:
    """The softmax of the scores plus `bias`. A query whose bias is -inf for every key gets weights of zero."""
    scores = (query * (1 / math.sqrt(query.size(-1)) if scale is None else scale)) @ key.transpose(-2, -1)
    if bias is None:
        return scores.softmax(-1)
    is_masked_row = bias.detach().amax(-1, True) == -math.inf
    return (scores + bias.masked_fill(is_masked_row, 0.0)).softmax(-1).masked_fill(is_masked_row, 0.0)


def convert_mask_to_bias(mask: Tensor, query: Tensor, *, true_is_masked: bool) -> Tensor:
    """A float mask is the bias itself."""
    if mask.is_floating_point():
        return mask.type_as(query)
    if mask.dtype != np.bool_:
        raise ShapeError(f"An attention mask must be boolean or float, not {mask.dtype}. Convert it with .bool().")
    return where(mask if true_is_masked else ~mask, -math.inf, 0.0).type_as(query)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.T * scale) @ value` over the last two axes. True in `attn_mask` keeps a position."""
    if is_causal:
        if attn_mask is not None:
            raise SettingsError("scaled_dot_product_attention takes attn_mask or is_causal=True, not both.")
        attn_mask = tensor_on_same_device(query, np.tri(query.size(-2), key.size(-2), dtype=bool))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    bias = None if attn_mask is None else convert_mask_to_bias(attn_mask, query, true_is_masked=False)
    return dropout(compute_attention_weights(query, key, bias, scale), dropout_p) @ value
