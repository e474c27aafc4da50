"""Tensors, gradients, and the pending graph behind them."""

from collections.abc import Callable
from typing import Any, cast

from lamina.core import generator, operands, tensor_base
from lamina.core.public import *  # noqa: F403
from lamina.core.tensor_base import apply as apply
from lamina.core.tensor_base import apply_update as apply_update
from lamina.core.tensors import Tensor
from lamina.graph import DType, Node, Shape

# Defined below `Tensor`, these are annotated there as returning `TensorBase`.
wrap_node = cast("Callable[[Node], Tensor]", tensor_base.wrap_node)
make_scalar = cast("Callable[..., Tensor]", tensor_base.make_scalar)
make_filled = cast("Callable[[Shape, Any, DType], Tensor]", operands.make_filled)
sample_uniform = cast("Callable[..., Tensor]", generator.sample_uniform)
