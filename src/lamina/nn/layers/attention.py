"""Multi-head attention, with PyTorch's parameter names."""

from typing import Any

from lamina.core import Tensor, empty, zeros
from lamina.errors import SettingsError, ShapeError
from lamina.nn import functional as F
from lamina.nn import init
from lamina.nn.functional.arguments import reject_unsupported
from lamina.nn.functional.attention import compute_attention_weights, convert_mask_to_bias
from lamina.nn.layers.base import format_attributes, validate_counts
from lamina.nn.layers.linear import Linear
from lamina.nn.module import Module
from lamina.nn.parameter import Parameter

_SEPARATE_WEIGHT_NAMES = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


class MultiheadAttention(Module):
    """Attention in `num_heads` projections of (L, N, E) sequences, or of (N, L, E) with `batch_first`."""

    in_proj_weight: Parameter | None
    in_proj_bias: Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        reject_unsupported("MultiheadAttention", add_bias_kv=add_bias_kv, add_zero_attn=add_zero_attn)
        validate_counts(self, embed_dim=embed_dim, num_heads=num_heads)
        if embed_dim % num_heads:
            raise SettingsError(f"embed_dim={embed_dim} must be a multiple of num_heads={num_heads}.")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.batch_first = dropout, batch_first

        def make_weight(*shape: int) -> Parameter:
            return init.xavier_uniform_(Parameter(empty(shape, dtype=dtype, device=device)))

        is_packed = self.kdim == self.vdim == embed_dim
        self.register_parameter("in_proj_weight", make_weight(3 * embed_dim, embed_dim) if is_packed else None)
        for name, size in zip(_SEPARATE_WEIGHT_NAMES, (embed_dim, self.kdim, self.vdim), strict=True):
            self.register_parameter(name, None if is_packed else make_weight(embed_dim, size))
        in_proj_bias = Parameter(zeros(3 * embed_dim, dtype=dtype, device=device)) if bias else None
        self.register_parameter("in_proj_bias", in_proj_bias)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def _lamina_project_to_heads(self, *sequences: Tensor) -> list[Tensor]:
        """From the (N, L, E) query, key and value to (N, heads, L, head_dim)."""
        packed = self.in_proj_weight
        weights = [getattr(self, name) for name in _SEPARATE_WEIGHT_NAMES] if packed is None else packed.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [
            F.linear(x, weight, bias).unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)
            for x, weight, bias in zip(sequences, weights, biases, strict=True)
        ]

    def _lamina_merge_masks(
        self, query: Tensor, key: Tensor, attn_mask: Tensor | None, key_padding_mask: Tensor | None
    ) -> Tensor | None:
        """Returns a bias that broadcasts to (N, heads, L, S)."""
        batch_size, lengths, bias = len(query), (query.size(1), key.size(1)), None
        if attn_mask is not None:
            if attn_mask.shape not in (shapes := (lengths, (batch_size * self.num_heads, *lengths))):
                raise ShapeError(f"attn_mask needs shape {shapes[0]} or {shapes[1]}, not {attn_mask._meta.shape}.")
            bias = convert_mask_to_bias(attn_mask, query, true_is_masked=True)
            bias = bias if bias.ndim == 2 else bias.unflatten(0, (batch_size, self.num_heads))
        if key_padding_mask is not None:
            if key_padding_mask.shape != (shape := (batch_size, lengths[1])):
                raise ShapeError(f"key_padding_mask needs shape {shape}, not {key_padding_mask._meta.shape}.")
            padding_bias = convert_mask_to_bias(key_padding_mask, query, true_is_masked=True)[:, None, None]
            bias = padding_bias if bias is None else bias + padding_bias
        return bias

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output and the attention weights. True in a mask excludes a position."""
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            shapes = [x._meta.shape for x in (query, key, value)]
            raise ShapeError(f"MultiheadAttention expects inputs that all have 2 or all have 3 axes, not {shapes}.")
        if is_causal and attn_mask is None:
            raise SettingsError("is_causal=True only describes attn_mask. Pass the causal mask as attn_mask too.")
        is_batched, batch_axis = query.ndim == 3, int(not self.batch_first)
        query, key, value = (x.movedim(batch_axis, 0) if is_batched else x[None] for x in (query, key, value))
        if len(query) != len(key) or key.shape[:2] != value.shape[:2]:
            raise ShapeError(
                "MultiheadAttention needs one batch size, and a key and a value of one length, but got (batch, length) "
                f"{[x._meta.shape[:2] for x in (query, key, value)]} with batch_first={self.batch_first}."
            )
        if key_padding_mask is not None and not is_batched:
            key_padding_mask = key_padding_mask[None]
        bias = self._lamina_merge_masks(query, key, attn_mask, key_padding_mask)
        query, key, value = self._lamina_project_to_heads(query, key, value)
        weights = F.dropout(compute_attention_weights(query, key, bias), self.dropout, self.training)
        output = self.out_proj((weights @ value).transpose(1, 2).flatten(2))
        output = output.movedim(0, batch_axis) if is_batched else output[0]
        if not need_weights:
            return output, None
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights if is_batched else weights[0]

    def extra_repr(self) -> str:
        return format_attributes(self, "embed_dim", "num_heads", dropout=0.0, batch_first=False)
