"""Plans the register-blocked depthwise convolution, and its fusion with a 1x1 convolution before it."""

import math
from typing import NamedTuple

import numpy as np

from lamina.backends.cpu.isa import CACHE_FLOATS, LANES
from lamina.backends.cpu.kernels import depthwise as kernels
from lamina.backends.cpu.kernels.conv_gemm import count_blocks
from lamina.backends.cpu.kernels.depthwise import CHANNEL_BLOCK, RowShape
from lamina.backends.cpu.kernels.simd import ceil_div, round_up_to_lanes
from lamina.backends.cpu.lowering import conv_gemm, partition, prologue
from lamina.backends.cpu.lowering.builder import Builder, allocate_floats
from lamina.backends.cpu.lowering.epilogue import plan_epilogue
from lamina.backends.cpu.lowering.fused_expr import FusedExpr
from lamina.backends.cpu.lowering.partition import bind_offsets, make_offsets, pad_stride
from lamina.backends.cpu.memory_planner import ScratchAllocator
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.steps import bind_floats, bind_ints
from lamina.backends.cpu.views import CHANNELS_LAST, View
from lamina.graph import Array, Node
from lamina.ops.im2col import ConvParams

_TILE_FLOATS = CACHE_FLOATS // 4  # of input and output, since the next tile is prefetched beside it
_PASS_PIXELS = 1792 // CHANNEL_BLOCK  # amortize the calls of a pass, and still fit in L1


class Geometry(NamedTuple):
    row_shape: RowShape
    left: int  # padding pixels
    input_rows: Array  # (output row, kernel row), or -1 for padding


def find_geometry(node: Node, params: ConvParams, upsampling: tuple[int, int] = (1, 1)) -> Geometry | None:
    """Returns None if no microkernel fits. `upsampling` is the stride of the convolution whose gradient `node` is."""
    (_, channels, height, width), left = node.shape, ceil_div(params.pad_begin[1], upsampling[1])
    pattern = params.kernel[1], params.stride[1], upsampling[1], left * upsampling[1] - params.pad_begin[1]
    shapes = [shape for shape in kernels.MICROKERNELS if shape[:4] == pattern]
    if not shapes or channels < LANES or params.dilation != (1, 1):
        return None
    positions = make_offsets((height, params.stride[0]), (params.kernel[0], 1)) - params.pad_begin[0]
    rows, remainders = np.divmod(positions.reshape(height, -1), upsampling[0])
    is_valid = (rows >= 0) & (rows < node.inputs[0].shape[2]) & (remainders == 0)
    shape = min(shapes, key=lambda shape: ceil_div(width, shape.block_width) * (shape.block_width + 2))
    return Geometry(shape, left, np.where(is_valid, rows, -1)) if is_valid.any(1).all() else None


def _make_row_table(input_rows: Array, slot_count: int, slot_stride: int, weight_stride: int) -> Array:
    kernel_rows = np.argsort(input_rows < 0, 1, stable=True)  # the valid ones first
    rows = np.take_along_axis(input_rows, kernel_rows, 1)
    pairs = np.stack([rows % slot_count * slot_stride, kernel_rows * weight_stride], 2).reshape(len(rows), -1)
    return np.column_stack([rows[:, 0], rows.max(1) + 1, pairs]).astype(np.int64)


def _plan_input(builder: Builder, x: Node, producer: FusionGroup | None) -> tuple[View | None, FusedExpr | None]:
    """Returns the memory that the kernel reads itself, and its prologue."""
    if producer and producer.anchor:
        values = builder.make_dense(builder.get_view(producer.anchor.inputs[0]), CHANNELS_LAST)
        return values, FusedExpr(builder, x.shape, producer.fused_nodes, from_tile=producer.anchor, to_tile=x)
    if prologue.is_in_memory(builder, x):
        return builder.make_dense(builder.get_view(x), CHANNELS_LAST), None
    return None, FusedExpr(builder, x.shape, to_tile=x)


def _plan_expansion(builder: Builder, conv: Node | None, image: kernels.RingInput) -> kernels.FusedExpansion:
    if conv is None:
        return kernels.FusedExpansion(bind_floats(None), 0, bind_ints(None), bind_ints(None), bind_ints(None))
    k, slot_count = conv.inputs[0].shape[1], image.slot_count
    ring_offsets = make_offsets((2, 0), (slot_count, image.slot_stride), (image.width, CHANNEL_BLOCK)) + image.left
    weights = conv_gemm.pack_filters(
        builder, conv, conv.attrs, builder.get_view(conv.inputs[1]), panel_width=CHANNEL_BLOCK
    )
    pixel_offsets = bind_offsets((slot_count * image.width, k))
    return kernels.FusedExpansion(weights, k, pixel_offsets, bind_offsets((k, 1)), bind_ints(ring_offsets))


def lower_depthwise(
    builder: Builder, group: FusionGroup, node: Node, params: ConvParams, weight: View, geometry: Geometry
) -> None:
    x, (batch, channels, height, width), (row_shape, left, input_rows) = node.inputs[0], node.shape, geometry
    expansion, scratch = group.producer.anchor if group.producer else None, ScratchAllocator()
    tap_stride, block_count = pad_stride(round_up_to_lanes(channels)), ceil_div(width, row_shape.block_width)

    def pack_filters(filters: View) -> View:
        packed = allocate_floats(*params.kernel, tap_stride)
        source = filters._replace(shape=(*params.kernel, channels), strides=(*filters.strides[2:], filters.strides[0]))
        builder.add_copy(source, packed._replace(shape=source.shape))
        return packed

    (stride, size), rows_per_pass = prologue.get_window(params), min(height, ceil_div(_PASS_PIXELS, width))
    slot_count = min(x.shape[2], (rows_per_pass - 1) * stride + size)
    read_width = block_count * row_shape.block_width * row_shape.stride // row_shape.upsampling + row_shape.kernel_width
    slot_stride = (max(left + x.shape[3], read_width) | 1) * CHANNEL_BLOCK  # odd, against cache aliasing
    scratch.reserve(slot_count * slot_stride)
    values, expr = _plan_input(builder, x, group.producer)
    operands = expr.bind_operands(CHANNELS_LAST, channels, has_short_rows=True) if expr else bind_ints(None)
    image = kernels.RingInput(
        bind_floats(values), operands, x.shape[2], x.shape[3], channels, left * CHANNEL_BLOCK, slot_count, slot_stride
    )

    cycles = node.size / LANES * (4 + math.prod(params.kernel) / 2) + x.size / LANES * 2
    cycles += (
        conv_gemm.estimate_gemm_cycles(x.size // channels, channels, expansion.inputs[0].shape[1]) if expansion else 0
    )
    traffic = node.size + (expansion.inputs[0] if expansion else x).size
    # The rows that two tiles share are packed, or computed, twice.
    min_rows = min(height, max(1, (8 if expansion else 2) * (size - stride) // stride))
    max_rows = max(min_rows, _TILE_FLOATS * batch * height // traffic)
    tiling = partition.make_tiling(batch, height, width, max_rows=max_rows, min_rows=min_rows, cycles=cycles)
    partition_count, tiles_per_partition = partition.partition_tiles(tiling)
    blocks = partition.split_channels(1, channels, partition.count_splits(partition_count, cycles), CHANNEL_BLOCK)
    task_count = partition_count * count_blocks(blocks)
    row_table = _make_row_table(input_rows, slot_count, slot_stride, params.kernel[1] * tap_stride)
    args = kernels.DepthwiseArgs(
        image, _plan_expansion(builder, expansion, image), tiling, tiles_per_partition, blocks, rows_per_pass,
        bind_ints(row_table), row_table.shape[1], kernels.MICROKERNELS[row_shape], block_count,
        prefetch_floats=(ceil_div(traffic, node.size) + 1) * row_shape.block_width * LANES,
        weights=builder.pack_weights(weight, node.has_constant_weights, "depthwise rows", pack_filters),
        next_weights=builder.request_next_weights(task_count), tap_stride=tap_stride,
        result_offset=scratch.reserve((rows_per_pass * width + row_shape.block_width + 1) * CHANNEL_BLOCK),
    )  # fmt: skip
    epilogue = plan_epilogue(builder, group, partition_count, has_short_rows=True)
    epilogue.call_kernel(kernels.depthwise_forward, task_count, cycles, scratch.size, args)
