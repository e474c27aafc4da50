"""Plans the input gradient by col2im, which scatter-adds each pixel's patch. It is also the transposed convolution."""

import math

from lamina.backends.cpu.isa import CACHE_FLOATS, LANES, TILE_COLUMNS
from lamina.backends.cpu.kernels.conv_gemm import ChannelBlocks, Col2imArgs, conv_backward_data_col2im
from lamina.backends.cpu.kernels.input_tiles import RowTiling, ScatterBuffer, count_tiles
from lamina.backends.cpu.kernels.reorder import Matrix
from lamina.backends.cpu.kernels.simd import ceil_div
from lamina.backends.cpu.lowering import conv_gemm, prologue
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.lowering.epilogue import plan_epilogue
from lamina.backends.cpu.lowering.partition import bind_offsets, count_splits, make_offsets, make_tiling, round_up
from lamina.backends.cpu.memory_planner import ScratchAllocator
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.steps import bind_floats, bind_ints
from lamina.backends.cpu.views import View
from lamina.graph import Array, Node, Shape
from lamina.ops.im2col import ConvParams

_MAX_BLOCK_CHANNELS = 128  # in one scatter buffer


def make_scatter_tilings(
    shape: Shape, params: ConvParams, window_rows: int, row_floats: int, cycles: float
) -> tuple[RowTiling, RowTiling]:
    """Returns the tiling of the result, and a bound on the windows per tile. Windows on a border are computed twice."""
    (batch, _, height, width), (stride, size) = shape, prologue.get_window(params)
    min_rows = min(height, max(stride, 8 * (size - stride)))
    max_rows = max(min_rows, CACHE_FLOATS // 4 // row_floats)
    tiling = make_tiling(batch, height, width, max_rows=max_rows, min_rows=min_rows, cycles=cycles)
    tiling = tiling._replace(rows_per_tile=min(height, round_up(tiling.rows_per_tile, stride)))
    rows = window_rows if tiling.images_per_tile > 1 else min(window_rows, (tiling.rows_per_tile + size) // stride + 2)
    return tiling, tiling._replace(rows_per_tile=rows)


def reserve_scatter_buffer(
    scratch: ScratchAllocator, tiling: RowTiling, params: ConvParams, padded_height: int, pixel_stride: int,
    row_stride: int, window_rows: int,
) -> ScatterBuffer:  # fmt: skip
    window, images = prologue.get_window(params), tiling.images_per_tile
    rows = images * padded_height if images > 1 else tiling.rows_per_tile + 2 * (window.size + window.stride)
    offset = scratch.reserve(prologue.pad_for_overrun(rows * row_stride))
    return ScatterBuffer(offset, *params.pad_begin, padded_height, pixel_stride, row_stride, window, window_rows)


def _select_block_size(channels: int, split_count: int) -> int:
    """The size must divide `channels`, since all blocks use one offset table."""
    max_size = min(ceil_div(channels, split_count), _MAX_BLOCK_CHANNELS)
    sizes = [*[size for size in range(TILE_COLUMNS, channels, TILE_COLUMNS) if channels % size == 0], channels]
    return max([size for size in sizes if size <= max_size], default=sizes[0])


def _order_windows(windows: RowTiling, pixel_stride: int) -> Array:
    """Column by column where adjacent windows overlap by partial vectors, which would stall store forwarding."""
    images, rows, width = windows.images_per_tile, windows.rows_per_tile, windows.width
    if pixel_stride % LANES and images > 1:
        return make_offsets((images, rows * width), (width, 1), (rows, width))
    return make_offsets((images * rows * width, 1))


def lower_backward_data(builder: Builder, group: FusionGroup, node: Node) -> None:
    grad, weight, params = node.inputs[0], builder.get_view(node.inputs[1]), node.attrs
    groups, (kernel_rows, kernel_columns), tap_count = params.groups, params.kernel, math.prod(params.kernel)
    k, channels, pixel_count = grad.shape[1] // groups, node.shape[1] // groups, grad.size // grad.shape[1]
    use_bf16 = conv_gemm.should_use_bf16(params, k, channels)
    cycles = groups * kernel_rows * conv_gemm.estimate_gemm_cycles(pixel_count, kernel_columns * channels, k + 8)
    row_floats = node.shape[3] * min(channels, _MAX_BLOCK_CHANNELS)
    tiling, windows = make_scatter_tilings(node.shape, params, grad.shape[2], row_floats, cycles)
    tile_count, windows = count_tiles(tiling), windows._replace(width=grad.shape[3])
    size = _select_block_size(channels, count_splits(tile_count * groups, cycles))

    grads, scratch = prologue.describe_input(builder, grad, pixel_stride=k, use_bf16=use_bf16), ScratchAllocator()
    prologue.reserve_input_tile(scratch, grads, windows)
    height, width = prologue.get_padded_size(params, node.shape[2:], grad.shape[2:])
    row_stride, order = prologue.get_row_stride(width * size), _order_windows(windows, size)
    buffer = reserve_scatter_buffer(scratch, tiling, params, height, size, row_stride, grad.shape[2])
    span_taps = kernel_columns if params.dilation[1] == 1 else 1
    span_rows = kernel_rows, params.dilation[0] * row_stride
    spans, n = make_offsets(span_rows, (kernel_columns // span_taps, params.dilation[1] * size)), span_taps * size

    def pack_filters(filters: View) -> View:
        blocks = builder.make_dense(filters).reshape((groups, k, channels // size, size, tap_count))
        assert blocks is not None
        source = Matrix(bind_floats(builder.make_dense(blocks, (0, 2, 1, 4, 3))), tap_count * size, 1)
        starts = make_offsets((groups * channels // size, k * tap_count * size), (len(spans), n))
        return conv_gemm.add_pack_step(builder, source, starts, k, n, use_bf16)

    key = "col2im", groups, size, span_taps, use_bf16
    args = Col2imArgs(
        grads, tiling, pixel_offsets=bind_ints(order * grads.pixel_stride), k_offsets=bind_offsets((k >> use_bf16, 1)),
        weights=builder.pack_weights(weight, node.has_constant_weights, key, pack_filters),
        prefetch_weights=conv_gemm.should_prefetch(k * tap_count * size), outputs=ChannelBlocks(groups, channels, size),
        buffer=buffer, window_offsets=bind_ints(prologue.make_window_offsets(buffer, windows, params)[order]),
        span_offsets=bind_ints(spans), span_count=len(spans), span_length=n,
    )  # fmt: skip
    epilogue, task_count = plan_epilogue(builder, group, tile_count), tile_count * groups * (channels // size)
    epilogue.call_kernel(conv_backward_data_col2im, task_count, cycles, scratch.size, args)
