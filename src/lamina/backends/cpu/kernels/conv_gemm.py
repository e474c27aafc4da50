"""Convolution of any geometry as an implicit GEMM through offset tables: forward, backward data, backward weights."""

from typing import NamedTuple

from lamina.backends.cpu.compiler.ir_values import Floats, Ints
from lamina.backends.cpu.compiler.registry import inline, kernel
from lamina.backends.cpu.isa import INTEGERS_PER_LANE, TILE_COLUMNS
from lamina.backends.cpu.kernels import input_tiles
from lamina.backends.cpu.kernels.bfloat16 import pack_bf16_spans
from lamina.backends.cpu.kernels.epilogue import Epilogue, apply_epilogue, prefetch_epilogue
from lamina.backends.cpu.kernels.gemm import (
    INTEGER_LANES,
    MatrixA,
    MatrixB,
    MatrixC,
    ScratchMatrix,
    gemm,
    get_matrix_c,
    make_packed_b,
)
from lamina.backends.cpu.kernels.input_tiles import InputDescriptor, RowTiling, Window, get_tile
from lamina.backends.cpu.kernels.integer import InputQuantizer, quantize_pixels
from lamina.backends.cpu.kernels.prefetch import Spans, clear_prefetch_queue, prefetch_share
from lamina.backends.cpu.kernels.reorder import Matrix, copy_matrix, get_panel_width
from lamina.backends.cpu.kernels.simd import ceil_div, fill_floats, to_floats, udivmod


class ChannelBlocks(NamedTuple):
    """`groups` groups of `channels` channels, each split into blocks of `size` for separate tasks."""

    groups: int
    channels: int
    size: int


@inline
def count_blocks(blocks: ChannelBlocks) -> int:
    """Per group."""
    return ceil_div(blocks.channels, blocks.size)


@inline
def _get_packed_size(k: int, n: int) -> int:
    width = get_panel_width(n)
    return ceil_div(n, width) * width * k


class ConvForwardArgs(NamedTuple):
    image: InputDescriptor
    window: Window
    tiling: RowTiling
    tiles_per_partition: int
    window_offsets: Ints
    patch_offsets: Ints
    k: int
    weights: Floats
    prefetch_weights: int
    next_weights: Ints  # for `prefetch_share`
    outputs: ChannelBlocks
    n_block: int  # output channels between two epilogues
    subgroups: int  # narrow groups of the convolution in one group of `outputs`, which share a prologue and epilogue
    result: ScratchMatrix
    lane_type: int
    quantizer: InputQuantizer


@kernel
def conv_forward(task: int, scratch: Floats, args: ConvForwardArgs, epilogue: Epilogue) -> None:
    image, window, tiling, outputs, k = args.image, args.window, args.tiling, args.outputs, args.k
    rest, block = udivmod(task, count_blocks(outputs))
    partition, group = udivmod(rest, outputs.groups)
    input_count, c = image.channels // outputs.groups, get_matrix_c(args.result, scratch)
    group_inputs, group_outputs = input_count // args.subgroups, outputs.channels // args.subgroups
    packed_size, width = _get_packed_size(k, group_outputs), get_panel_width(group_outputs)
    weights = args.weights + group * args.subgroups * packed_size
    n_start, n_stop = block * outputs.size, min(outputs.channels, (block + 1) * outputs.size)
    first, first_input, stride = partition * args.tiles_per_partition, group * input_count, args.result.row_stride
    stop = min(input_tiles.count_tiles(tiling), first + args.tiles_per_partition)
    for index in range(first, stop):
        tile = get_tile(tiling, index)
        packed = input_tiles.pack_input_tile(image, window, tile, first_input, input_count, 0, scratch)
        pixel, m = input_tiles.get_pixel_range(tiling, tile)
        if args.lane_type == INTEGER_LANES:
            padded_count = input_tiles.get_input_rows(image, window, tile)[1] * image.padded_width
            pixel_count = m if args.quantizer.is_pointwise else padded_count
            quantize_pixels(args.quantizer, packed, scratch, pixel_count, input_count // INTEGERS_PER_LANE)
            packed = scratch
        clear_prefetch_queue(scratch)
        prefetch_share(args.next_weights, task if index == first else -1, scratch)
        # This thread usually runs the next task too.
        if index + 1 < (stop if n_stop < outputs.channels or outputs.groups > 1 else input_tiles.count_tiles(tiling)):
            next_tile = get_tile(tiling, index + 1)
            input_tiles.prefetch_input_tile(image, window, next_tile, first_input, input_count, scratch)
        column = n_start
        while column < n_stop:
            n, channel = min(args.n_block, n_stop - column), group * outputs.channels + column
            is_next = column + n < (n_stop if index + 1 < stop else outputs.channels)
            next_panel = weights + (column + n if is_next else n_start) * k
            prefetch_epilogue(epilogue, pixel, m, channel, n, scratch)
            for subgroup in range(args.subgroups):
                panels = weights + (subgroup * packed_size + column * k)
                a = MatrixA(packed + subgroup * group_inputs, args.window_offsets, args.patch_offsets)
                b = make_packed_b(panels, k, width, next_panel, args.prefetch_weights, args.lane_type)
                columns = MatrixC(c.values + subgroup * group_outputs, c.row_offsets)
                gemm(a, b, columns, m, min(n, group_outputs), k, 0, scratch)
            apply_epilogue(epilogue, partition, index == first, pixel, m, channel, n, c.values, stride, scratch)
            column += n


class Col2imArgs(NamedTuple):
    """A span is a range of a patch that is contiguous in the buffer, usually one row of the kernel."""

    grad: InputDescriptor
    tiling: RowTiling
    pixel_offsets: Ints
    k_offsets: Ints
    weights: Floats
    prefetch_weights: int
    outputs: ChannelBlocks
    buffer: input_tiles.ScatterBuffer
    window_offsets: Ints
    span_offsets: Ints
    span_count: int
    span_length: int


@kernel
def conv_backward_data_col2im(task: int, scratch: Floats, args: Col2imArgs, epilogue: Epilogue) -> None:
    """The input gradient without multiplications by zero at any stride: each pixel's patch is added to the buffer."""
    grad, tiling, outputs, buffer, n = args.grad, args.tiling, args.outputs, args.buffer, args.span_length
    partition, block = udivmod(task, outputs.groups * count_blocks(outputs))
    input_count, tile = grad.channels // outputs.groups, get_tile(tiling, partition)
    k, first_input = input_count // 2 if grad.use_bf16 else input_count, block // count_blocks(outputs) * input_count
    windows, start = input_tiles.clear_scatter_buffer(buffer, tiling, tile, scratch)
    packed = input_tiles.pack_input_tile(grad, Window(1, 1), windows, first_input, input_count, 0, scratch)
    origin = scratch + (buffer.offset + (windows.first_row * buffer.window.stride - start) * buffer.row_stride)
    (pixel, pixel_count), channel = input_tiles.get_pixel_range(tiling, tile), block * outputs.size
    prefetch_epilogue(epilogue, pixel, pixel_count, channel, outputs.size, scratch)
    a, m = MatrixA(packed, args.pixel_offsets, args.k_offsets), windows.image_count * windows.row_count * grad.width
    width, packed_size = get_panel_width(n), _get_packed_size(k, n)
    for span in range(args.span_count):
        weights = args.weights + (block * args.span_count + span) * packed_size
        b = make_packed_b(weights, k, width, weights + packed_size, args.prefetch_weights, grad.use_bf16)
        gemm(a, b, MatrixC(origin + args.span_offsets[span], args.window_offsets), m, n, k, 1, scratch)
    input_tiles.flush_scatter_buffer(buffer, tiling, partition, start, epilogue, channel, outputs.size, scratch)


class WeightGrads(NamedTuple):
    """One OIHW partial weight gradient per partition of the batch, and its blocking into tasks."""

    values: Floats
    partition_stride: int
    tap_count: int
    inputs: ChannelBlocks
    outputs: ChannelBlocks


@inline
def get_weight_block(grads: WeightGrads, task: int) -> tuple[int, int, int, int, int, Floats]:
    """Returns the partition, the start and count of input channels (ic) and output channels (oc), and the target."""
    inputs, outputs = grads.inputs, grads.outputs
    rest, oc = udivmod(task, count_blocks(outputs))
    rest, ic = udivmod(rest, count_blocks(inputs))
    partition, group = udivmod(rest, inputs.groups)
    ic, oc = ic * inputs.size, oc * outputs.size
    ic_count, oc_count = min(inputs.size, inputs.channels - ic), min(outputs.size, outputs.channels - oc)
    oc += group * outputs.channels
    target = grads.values + (partition * grads.partition_stride + (oc * inputs.channels + ic) * grads.tap_count)
    return partition, group * inputs.channels + ic, ic_count, oc, oc_count, target


@inline
def store_weights(grads: WeightGrads, sums: Floats, stride: int, ic_count: int, oc_count: int, target: Floats) -> None:
    """Transposes rows of (input channel, tap) to OIHW."""
    weights = Matrix(target, grads.inputs.channels * grads.tap_count, 1)
    copy_matrix(Matrix(sums, 1, stride), weights, oc_count, ic_count * grads.tap_count, 0)


class ConvBackwardWeightsArgs(NamedTuple):
    inputs: input_tiles.BackwardInputs
    pair_offset: int  # if not 0, every second tile is packed at this offset, and each two become one bfloat16 tile
    tiling: RowTiling
    tiles_per_partition: int
    window_offsets: Ints
    patch_offsets: Ints
    sums: ScratchMatrix


@kernel
def conv_backward_weights(task: int, scratch: Floats, args: ConvBackwardWeightsArgs, grads: WeightGrads) -> None:
    """The weight gradient: im2col(input), transposed, times the output gradient."""
    (image, window, grad, grad_offset), tiling, pair_offset = args.inputs, args.tiling, args.pair_offset
    partition, ic, ic_count, oc, oc_count, target = get_weight_block(grads, task)
    c, first = get_matrix_c(args.sums, scratch), partition * args.tiles_per_partition
    stop, use_bf16 = min(input_tiles.count_tiles(tiling), first + args.tiles_per_partition), 1 if pair_offset else 0
    m = (ic_count if grads.tap_count == 1 else grads.inputs.size) * grads.tap_count
    index, patches, packed_grad = first, scratch, scratch
    while index < stop:
        next_index, k = min(stop, index + 1 + use_bf16), input_tiles.get_pixel_range(tiling, get_tile(tiling, index))[1]
        if use_bf16:
            second_k = input_tiles.get_pixel_range(tiling, get_tile(tiling, index + 1))[1] if index + 1 < stop else 0
            if second_k != k:
                fill_floats(scratch, 2 * pair_offset, 0.0)
            k = max(k, second_k)
        for half in range(next_index - index - 1, -1, -1):
            tile, offset = get_tile(tiling, index + half), half * pair_offset
            patches = input_tiles.pack_input_tile(image, window, tile, ic, ic_count, offset, scratch)
            offset += grad_offset
            packed_grad = input_tiles.pack_input_tile(grad, Window(1, 1), tile, oc, oc_count, offset, scratch)
        if use_bf16:
            pack_bf16_spans(scratch, scratch + pair_offset, scratch, Spans(pair_offset, 1, 0))
        clear_prefetch_queue(scratch)
        for ahead in range(next_index, min(stop, next_index + 1 + use_bf16)):
            input_tiles.prefetch_input_tile(image, window, get_tile(tiling, ahead), ic, ic_count, scratch)
            input_tiles.prefetch_input_tile(grad, Window(1, 1), get_tile(tiling, ahead), oc, oc_count, scratch)
        b = MatrixB(packed_grad, grad.pixel_stride, TILE_COLUMNS, to_floats(0), use_bf16)
        gemm(MatrixA(patches, args.patch_offsets, args.window_offsets), b, c, m, oc_count, k, index > first, scratch)
        index = next_index
    store_weights(grads, c.values, args.sums.row_stride, ic_count, oc_count, target)
