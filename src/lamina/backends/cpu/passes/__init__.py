"""The graph-to-graph passes of the CPU back end. Fusion then partitions their result into kernel calls."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from lamina.backends.cpu.passes.constant_folding import fold_constants
from lamina.backends.cpu.passes.decompose import decompose_ops
from lamina.backends.cpu.passes.depth_first import create_depth_first_regions
from lamina.backends.cpu.passes.quantized_layers import CostModel, rewrite_quantized_layers
from lamina.backends.cpu.passes.space_to_depth import apply_space_to_depth
from lamina.backends.cpu.passes.view_propagation import propagate_views
from lamina.graph import Node, Program

type Pass = Callable[[Sequence[Node]], Sequence[Node]]


def get_passes(program: Program, inputs: Collection[Node], is_integer_faster: CostModel) -> dict[str, Pass]:
    """Returns the passes for `program` in order. `inputs` are its leaves that are overwritten between runs."""
    return {
        "decompose": decompose_ops,
        "quantized_layers": partial(rewrite_quantized_layers, is_integer_faster),
        "space_to_depth": apply_space_to_depth,
        "view_propagation": propagate_views,
        "constant_folding": partial(fold_constants, program, inputs),
        "depth_first": create_depth_first_regions,
    }
