"""Finds depth-first regions: subgraphs that treat each sample independently and have one live result.

Most of inference is such regions. A thread runs a whole region on one micro-batch while it stays in cache.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from lamina.backends.cpu.isa import CACHE_FLOATS
from lamina.backends.cpu.passes.decompose import is_native
from lamina.backends.cpu.passes.fusion import is_elementwise, is_view
from lamina.graph import SCALAR, Node, OpaqueOp, OpKind, topological_sort
from lamina.graph.rewrite import copy_node, rewrite_graph
from lamina.ops.convolution import CONV_INPUT_GRAD, Convolution
from lamina.ops.movement import CONCAT, EXPAND, PERMUTE, RESHAPE, SliceSpec, ToShape
from lamina.ops.pooling import MAX_POOL

_TARGET_VALUE_FLOATS = CACHE_FLOATS // 4  # of one value of a micro-batch, since several are live at once
_MAX_VALUE_FLOATS = CACHE_FLOATS  # still faster than a round trip through main memory
_MAX_SAMPLE_FLOATS = 1 << 20  # bounds each thread's scratch
_MIN_BATCH_FLOATS = CACHE_FLOATS  # a smaller batch stays in cache anyway
_MIN_KERNELS = 2
_MIN_PIXELS, _MIN_WINOGRAD_PIXELS = 128, 512  # per micro-batch, to amortize reloading a layer's weights
_SMALL_WEIGHT_FLOATS = CACHE_FLOATS // 32

DEPTH_FIRST_REGION = OpaqueOp("depth_first_region", is_registered=False)
type Operand = tuple[Node, bool]  # an input, and whether it is split into micro-batches too


def _get_split_flags(node: Node) -> list[bool] | None:
    """Returns which inputs are split along with `node`, or None if it cannot run on micro-batches."""
    if len(node.shape) < 2 or node.shape[0] < 2 or not is_native(node):
        return None
    op, batch = node.op, node.shape[0]
    # A transposed convolution selects its algorithm, and so its rounding, from the batch size.
    if node.kind is OpKind.SPATIAL and op is not CONV_INPUT_GRAD:
        return [index == 0 for index in range(len(node.inputs))]
    if op is EXPAND or is_elementwise(node):
        return [len(x.shape) == len(node.shape) and x.shape[0] == batch for x in node.inputs]
    keeps_batch_axis = (
        (op is CONCAT and node.attrs.axis > 0)
        or (op is PERMUTE and node.attrs.axes[0] == 0)
        or (isinstance(node.attrs, SliceSpec) and node.attrs.slices[:1] == ((0, batch, 1),))
        or op is RESHAPE
    )
    return [True] * len(node.inputs) if keeps_batch_axis and node.inputs[0].shape[:1] == (batch,) else None


def _get_operands(node: Node) -> list[Operand]:
    return list(zip(node.inputs, _get_split_flags(node) or [False] * len(node.inputs), strict=True))


def _compute_min_samples(nodes: Sequence[Node]) -> dict[Node, float]:
    """Returns each node's smallest efficient micro-batch. An elementwise node has that of the kernel it fuses into."""
    min_samples: dict[Node, float] = {}
    for node in nodes:
        if _get_split_flags(node) is None:
            min_samples[node] = math.inf
        elif is_elementwise(node):
            producers = [x for x in node.inputs if x in min_samples and x.shape == node.shape]
            min_samples[node] = min_samples[max(producers, key=lambda x: x.sequence_number)] if producers else 1
        elif isinstance(node.op, Convolution) and node.inputs[1].size > _SMALL_WEIGHT_FLOATS:
            may_use_winograd = node.attrs.stride == (1, 1) and node.attrs.kernel != (1, 1)
            min_samples[node] = (_MIN_WINOGRAD_PIXELS if may_use_winograd else _MIN_PIXELS) / math.prod(node.shape[2:])
        else:
            min_samples[node] = 1
    return min_samples


@dataclass(eq=False)
class DepthFirstRegion:
    """The attributes of the `DEPTH_FIRST_REGION` node that replaces `nodes`."""

    nodes: list[Node] = field(default_factory=list)  # in reverse order
    entries: list[Operand] = field(default_factory=list)
    min_samples: float = 1  # per micro-batch
    sample_floats: int = 1  # of the largest value

    def __str__(self) -> str:
        return f"ops=[{', '.join(str(node.op) for node in reversed(self.nodes))}]"

    def try_add(self, node: Node, min_samples: float) -> bool:
        largest = node.inputs[0] if node.op is MAX_POOL else node  # so that regions end after pooling, not before
        min_samples, floats = max(self.min_samples, min_samples), max(self.sample_floats, math.prod(largest.shape[1:]))
        if floats > _MAX_SAMPLE_FLOATS or min_samples > max(1, _MAX_VALUE_FLOATS // floats):
            return False
        self.nodes.append(node)
        self.min_samples, self.sample_floats = min_samples, floats
        return True

    def is_profitable(self) -> bool:
        kernel_count = sum(not (is_elementwise(node) or is_view(node)) for node in self.nodes)
        return kernel_count >= _MIN_KERNELS and self.nodes[0].shape[0] * self.sample_floats >= _MIN_BATCH_FLOATS

    def get_micro_batch_sizes(self) -> list[int]:
        """Returns the valid sizes, best first."""
        sizes = range(math.ceil(self.min_samples), max(1, _MAX_VALUE_FLOATS // self.sample_floats) + 1)
        best = max(1, _TARGET_VALUE_FLOATS // self.sample_floats)
        return sorted(sizes, key=lambda size: abs(size - best))

    def copy_for_micro_batch(self, size: int) -> tuple[list[Node], Node]:
        """Copies the region for `size` samples. Returns a leaf for each of `entries`, and the result."""
        leaves = {
            (x, is_split): Node(None, (), None, (size, *x.shape[1:]) if is_split else x.shape, x.dtype, value=self)
            for x, is_split in self.entries
        }

        def resize_node(node: Node, inputs: tuple[Node, ...]) -> Node:
            shape, attrs = (size, *node.shape[1:]), node.attrs
            if isinstance(attrs, ToShape):
                attrs = ToShape(shape)
            elif isinstance(attrs, SliceSpec):
                attrs = SliceSpec(((0, size, 1), *attrs.slices[1:]))
            return copy_node(node, map(leaves.get, _get_operands(node), inputs, strict=True), attrs, shape)

        return list(leaves.values()), rewrite_graph(self.nodes[:1], resize_node, nodes=reversed(self.nodes))[0]


def _find_regions(outputs: Sequence[Node], nodes: Sequence[Node]) -> dict[Node, DepthFirstRegion]:
    """Grows each region backward, over the nodes that only it reads. Returns the regions by their results."""
    min_samples, regions = _compute_min_samples(nodes), []
    consumers: dict[Node, set[DepthFirstRegion | None]] = defaultdict(set, {node: {None} for node in outputs})
    for node in reversed(nodes):
        region = next(iter(consumers[node])) if len(consumers[node]) == 1 else None
        if not (region and region.try_add(node, min_samples[node])):
            region = DepthFirstRegion()
            if not is_view(node) and region.try_add(node, min_samples[node]):
                regions.append(region)
            else:
                region = None
        for x, is_split in _get_operands(node):
            consumers[x].add(region if is_split else None)
    return {region.nodes[0]: region for region in regions if region.is_profitable()}


def create_depth_first_regions(outputs: Sequence[Node]) -> Sequence[Node]:
    """Replaces each region by one node."""
    nodes = topological_sort(outputs)
    regions = _find_regions(outputs, nodes)
    replacements: dict[Node, Node] = {}

    def replace_region(node: Node, _: tuple[Node, ...]) -> Node | None:
        if (region := regions.get(node)) is None:
            return None
        internal, operands = set(region.nodes), dict.fromkeys(x for inner in region.nodes for x in _get_operands(inner))
        region.entries = [(x, is_split) for x, is_split in operands if x not in internal and x.op is not SCALAR]
        inputs = tuple([replacements.get(x, x) for x, _ in region.entries])
        return Node(DEPTH_FIRST_REGION, inputs, region, node.shape, node.dtype)

    return rewrite_graph(outputs, replace_region, nodes=nodes, replacements=replacements) if regions else outputs
