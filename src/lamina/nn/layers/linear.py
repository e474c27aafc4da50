"""The linear and embedding layers, and distances between vectors."""

from typing import Any

from lamina.core import Tensor, empty
from lamina.nn import functional as F
from lamina.nn import init
from lamina.nn.layers.base import WeightedLayer, format_attributes, layer_dataclass, validate_counts
from lamina.nn.module import Module
from lamina.nn.parameter import Parameter


class Linear(WeightedLayer):
    """`input @ weight.T + bias`, over the last dimension."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        validate_counts(self, in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        super().__init__((out_features, in_features), out_features if bias else None, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{format_attributes(self, 'in_features', 'out_features')}, bias={self.bias is not None}"


class Embedding(Module):
    """A learned vector for each index below `num_embeddings`."""

    def __init__(self, num_embeddings: int, embedding_dim: int, *, device: Any = None, dtype: Any = None) -> None:
        validate_counts(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = Parameter(empty(num_embeddings, embedding_dim, dtype=dtype, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reinitializes the parameters."""
        init.normal_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


@layer_dataclass
class CosineSimilarity(Module):
    """The cosine of the angle between vectors along `dim`."""

    dim: int = 1
    eps: float = 1e-8

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


@layer_dataclass
class PairwiseDistance(Module):
    """The distance between vectors along the last axis."""

    p: float = 2.0
    eps: float = 1e-6
    keepdim: bool = False

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.pairwise_distance(x1, x2, self.p, self.eps, self.keepdim)
