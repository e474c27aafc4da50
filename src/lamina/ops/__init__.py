"""The primitives, one family per file. Importing this package fills `lamina.graph.OPS`."""

from lamina.ops import (  # noqa: F401
    activations,
    arithmetic,
    composite,
    convolution,
    elementwise,
    indexing,
    losses,
    matmul,
    movement,
    normalization,
    pooling,
    quantization,
    random,
    reduction,
    resampling,
)
