"""Plans the implicit-GEMM convolution and its weight gradient, which is split by batch and by channels."""

import math

from lamina.backends.cpu.compiler.ir_values import Floats
from lamina.backends.cpu.isa import CACHE_FLOATS, CACHE_LINE_FLOATS, INTEGERS_PER_LANE, LANES, TILE_COLUMNS, TILING_ISA
from lamina.backends.cpu.kernels import conv_gemm as kernels
from lamina.backends.cpu.kernels.conv_gemm import ChannelBlocks
from lamina.backends.cpu.kernels.epilogue import SUM
from lamina.backends.cpu.kernels.gemm import BF16_LANES, FLOAT_LANES, INTEGER_LANES, K_BLOCK, ScratchMatrix
from lamina.backends.cpu.kernels.input_tiles import count_tiles
from lamina.backends.cpu.kernels.reduction import Partials
from lamina.backends.cpu.kernels.reorder import Matrix, get_panel_width, pack_panels
from lamina.backends.cpu.kernels.simd import ceil_div, round_up_to_lanes
from lamina.backends.cpu.lowering import partition, prologue
from lamina.backends.cpu.lowering.builder import Builder, allocate_floats
from lamina.backends.cpu.lowering.epilogue import add_finalize_step, plan_epilogue
from lamina.backends.cpu.lowering.partition import count_splits, make_blocks, make_tiling, pad_stride, round_up
from lamina.backends.cpu.memory_planner import ScratchAllocator
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.passes.quantized_layers import INTEGER_CONV, INTEGER_LINEAR
from lamina.backends.cpu.steps import bind_floats, bind_ints
from lamina.backends.cpu.views import CHANNELS_LAST, View
from lamina.graph import Array, Node, Shape
from lamina.ops.im2col import ConvParams
from lamina.ops.movement import SLICE, SliceSpec

_N_BLOCK = 256  # output channels between two epilogues
_MIN_TILE_PIXELS = 48  # hides the latency of the weights
_MAX_TILE_PIXELS, _MIN_TILE_FLOATS = 384, 8192  # the second takes precedence for very few channels
_BACKWARD_TILE_PIXELS = 96  # k of one GEMM of the weight gradient
_MIN_PARTITION_PIXELS = 1536
_MAX_COLD_TILES = 8  # with so few, the first load of the weights is a large part of the time
_MIN_BF16_CHANNELS = 4 * LANES
_MAX_TASK_SUMS = CACHE_FLOATS // 4  # of the weight gradient


def estimate_gemm_cycles(m: int, n: int, k: int) -> float:
    return m * (k + 4) * ceil_div(n, LANES) / 2


def should_prefetch(weight_count: int) -> bool:
    """True if the weights do not stay in the private cache from one tile to the next."""
    return weight_count > CACHE_FLOATS // 2


def should_use_bf16(params: ConvParams, input_count: int, output_count: int) -> bool:
    """With few channels the kernel is memory-bound, and the conversion would only add work."""
    is_wide = input_count % 2 == 0 and min(input_count, output_count) >= _MIN_BF16_CHANNELS
    return TILING_ISA.has_bf16 and params.compute_dtype == "bfloat16" and is_wide


def _is_integer_layer(node: Node) -> bool:
    return node.op in (INTEGER_CONV, INTEGER_LINEAR)


def add_pack_step(
    builder: Builder, source: Matrix, starts: Array, k: int, n: int, use_bf16: bool, width: int = 0
) -> View:
    """Packs the `k` x `n` matrices at offsets `starts` into GEMM panels, by default of the microkernel's width."""
    width, rows = width or get_panel_width(n), k >> use_bf16
    panel_count = len(starts) * ceil_div(n, width)
    target = allocate_floats(panel_count, rows, width)
    builder.call_kernel(
        pack_panels, panel_count, panel_count * k * width, use_bf16 * rows * width,
        source=source, starts=bind_ints(starts), target=bind_floats(target), k=rows, n=n, width=width,
        use_bf16=use_bf16,
    )  # fmt: skip
    return target


def pack_filters(
    builder: Builder, node: Node, params: ConvParams, weight: View, is_backward: bool = False, panel_width: int = 0
) -> Floats:
    inputs, channels = node.inputs[0].shape[1] // params.groups, node.shape[1] // params.groups
    if _is_integer_layer(node):  # its weights are interleaved already, and are moved like floats
        inputs //= INTEGERS_PER_LANE
    use_bf16, patch_size = should_use_bf16(params, inputs, channels), inputs * math.prod(params.kernel)

    def pack(filters: View) -> View:
        order, k_stride, n_stride = (CHANNELS_LAST, channels, 1) if is_backward else (None, 1, patch_size)
        source = Matrix(bind_floats(builder.make_dense(filters, order)), k_stride, n_stride)
        starts = partition.make_offsets((params.groups, patch_size * channels))
        return add_pack_step(builder, source, starts, patch_size, channels, use_bf16, panel_width)

    key = "panels", params.groups, is_backward, use_bf16, panel_width
    return builder.pack_weights(weight, node.has_constant_weights, key, pack)


def _flatten_pointwise(x: Node, y_shape: Shape, params: ConvParams) -> tuple[Shape | None, tuple[int, int, int]]:
    """For a 1x1 kernel the batch is one column of pixels, which can be split anywhere. Returns both new sizes."""
    pixel_count = math.prod(y_shape) // y_shape[1]
    if params.kernel == params.stride == (1, 1) and x.shape[2:] == y_shape[2:]:
        return (pixel_count, 1), (1, pixel_count, 1)
    return None, (y_shape[0], y_shape[2], y_shape[3])


def _count_subgroups(groups: int, channels: int) -> int:
    """The most groups of `channels` outputs that fit in one panel and divide `groups`."""
    return max([1, *[count for count in range(2, TILE_COLUMNS // channels + 1) if groups % count == 0]])


def lower_forward(
    builder: Builder, group: FusionGroup, node: Node, params: ConvParams, weight: View, is_backward: bool = False
) -> None:
    """`is_backward` swaps the weights' O and I axes and flips the kernel: the input gradient at stride 1."""
    x, groups, tap_count = node.inputs[0], params.groups, math.prod(params.kernel)
    inputs, channels = x.shape[1] // groups, node.shape[1] // groups
    use_bf16, is_integer = should_use_bf16(params, inputs, channels), _is_integer_layer(node)
    pixel_lanes = inputs // INTEGERS_PER_LANE if is_integer else inputs >> use_bf16  # per group
    k, (size, (batch, height, width)) = pixel_lanes * tap_count, _flatten_pointwise(x, node.shape, params)
    subgroups = _count_subgroups(groups, channels) if k <= K_BLOCK and not use_bf16 else 1
    cycles = groups * (estimate_gemm_cycles(batch * height * width, channels, k) + k * channels / 2)
    groups, inputs, channels = groups // subgroups, inputs * subgroups, channels * subgroups
    pixel_stride = inputs if tap_count == 1 else pad_stride(inputs)
    image = prologue.describe_input(
        builder, x, params, (height, width), size=size, pixel_stride=pixel_stride, use_bf16=use_bf16,
        allow_in_place=pixel_stride == inputs and (tap_count == 1 or x.shape[1] % 128 != 0),
    )  # fmt: skip

    pixel_floats = inputs * (1 if tap_count == 1 else math.prod(params.stride)) + min(channels, _N_BLOCK)
    max_pixels = min(CACHE_FLOATS // 3 // pixel_floats, max(_MAX_TILE_PIXELS, _MIN_TILE_FLOATS // pixel_floats))
    max_rows, min_rows = max(2 * _MIN_TILE_PIXELS, max_pixels) // width, ceil_div(_MIN_TILE_PIXELS, width)
    tiling = make_tiling(batch, height, width, max_rows=max_rows, min_rows=min_rows, cycles=cycles / groups)
    partition_count, tiles_per_partition = partition.partition_tiles(tiling)
    outputs = partition.split_channels(groups, channels, count_splits(partition_count * groups, cycles))
    n_block, scratch = min(_N_BLOCK, outputs.size), ScratchAllocator()
    result_stride = n_block if n_block == channels and k <= K_BLOCK else round_up_to_lanes(n_block)
    if subgroups > 1:
        result_stride = round_up_to_lanes(n_block) + LANES  # for the tail overrun of the last subgroup
    prologue.reserve_input_tile(scratch, image, tiling, params, is_integer)
    task_count = partition_count * groups * kernels.count_blocks(outputs)
    args = kernels.ConvForwardArgs(
        image, prologue.get_window(params), tiling, tiles_per_partition, k=k, outputs=outputs, n_block=n_block,
        window_offsets=bind_ints(prologue.make_window_offsets(image, tiling, params)),
        patch_offsets=bind_ints(prologue.make_patch_offsets(image, pixel_lanes, params, flip=is_backward)),
        weights=pack_filters(builder, node, params, weight, is_backward),
        prefetch_weights=should_prefetch(k * outputs.size) or count_tiles(tiling) <= _MAX_COLD_TILES,
        next_weights=builder.request_next_weights(task_count), subgroups=subgroups,
        result=partition.reserve_matrix(scratch, partition.count_tile_pixels(tiling), result_stride, CACHE_LINE_FLOATS),
        lane_type=INTEGER_LANES if is_integer else BF16_LANES if use_bf16 else FLOAT_LANES,
        quantizer=prologue.describe_quantizer(builder, node.inputs[2:] if is_integer else (), image, tiling, params),
    )  # fmt: skip
    epilogue = plan_epilogue(builder, group, partition_count)
    epilogue.call_kernel(kernels.conv_forward, task_count, cycles, scratch.size, args)


class PartialGrads:
    """One partial gradient for each partition of the batch."""

    def __init__(self, builder: Builder, node: Node, count: int) -> None:
        self._builder, self._node, self.count = builder, node, count
        self.values = bind_floats(allocate_floats(count, node.size) if count > 1 else builder.allocate(node))

    def describe_blocks(self, inputs: ChannelBlocks, outputs: ChannelBlocks) -> kernels.WeightGrads:
        return kernels.WeightGrads(self.values, self._node.size, math.prod(self._node.shape[2:]), inputs, outputs)

    def add_finalize_step(self) -> None:
        if self.count > 1:
            partials = Partials(self.values, SUM, self.count, self._node.size, 0, 1, self._node.size)
            add_finalize_step(self._builder, partials, self._builder.allocate(self._node))


def count_weight_blocks(inputs: ChannelBlocks, outputs: ChannelBlocks) -> int:
    return inputs.groups * kernels.count_blocks(inputs) * kernels.count_blocks(outputs)


def get_partition_size(total: int, min_size: int, block_count: int, cycles: float) -> int:
    """A partition must be large enough to amortize writing and adding its partial gradient."""
    max_count = int(cycles / partition.MIN_TASK_CYCLES / block_count)
    count = max(1, min(total // min_size, ceil_div(partition.TARGET_TASK_COUNT, block_count), max_count))
    return ceil_div(total, count - count % 2 if count > 1 else 1)


def balance_blocks(
    inputs: ChannelBlocks, outputs: ChannelBlocks, partition_count: int, cycles: float
) -> tuple[ChannelBlocks, ChannelBlocks]:
    """Halves the larger blocks until every thread has work."""
    while partition.count_splits(partition_count * count_weight_blocks(inputs, outputs), cycles) > 1:
        if inputs.size > max(LANES, outputs.size if outputs.size > TILE_COLUMNS else 0):
            inputs = inputs._replace(size=partition.round_up(ceil_div(inputs.size, 2), LANES))
        elif outputs.size > TILE_COLUMNS:
            outputs = outputs._replace(size=partition.round_up(ceil_div(outputs.size, 2), TILE_COLUMNS))
        else:
            break
    return inputs, outputs


def lower_backward_weights(builder: Builder, node: Node) -> None:
    (x, grad), params = node.inputs, node.attrs
    groups, tap_count = params.groups, math.prod(params.kernel)
    is_unpadded = params.pad_begin == params.pad_end == (0, 0)
    if tap_count == 1 and params.stride != (1, 1) and is_unpadded and x in builder.materialized:
        slices = zip((0, 0, 0, 0), x.shape[:2] + grad.shape[2:], (1, 1, *params.stride), strict=True)
        x, params = SLICE(x, attrs=SliceSpec(tuple(slices))), params._replace(stride=(1, 1))  # skips unread pixels
    size, (batch, height, width) = _flatten_pointwise(x, grad.shape, params)
    outputs = make_blocks(groups, grad.shape[1] // groups, _N_BLOCK)
    max_inputs = min(_N_BLOCK, _MAX_TASK_SUMS // (tap_count * outputs.size))
    inputs = make_blocks(groups, node.shape[1], max_inputs, CACHE_LINE_FLOATS)
    cycles = groups * estimate_gemm_cycles(node.shape[1] * tap_count, outputs.channels, batch * height * width)
    max_pixels = _BACKWARD_TILE_PIXELS * max(1, 2 * CACHE_LINE_FLOATS // (inputs.size + outputs.size))
    tiling = make_tiling(batch, height, width, max_rows=max_pixels // width, cycles=0)
    tile_count, min_tiles = count_tiles(tiling), ceil_div(_MIN_PARTITION_PIXELS, partition.count_tile_pixels(tiling))
    use_bf16 = tile_count > 1 and should_use_bf16(params, node.shape[1], outputs.channels)
    block_count = count_weight_blocks(inputs, outputs)
    per_partition = round_up(get_partition_size(tile_count, min_tiles, block_count, cycles), 1 + use_bf16)
    partials = PartialGrads(builder, node, ceil_div(tile_count, per_partition))
    inputs, outputs = balance_blocks(inputs, outputs, partials.count, cycles)

    # k runs across pixels, so an operand is read in place only if its pixel stride is short.
    x_in_place, grad_in_place = [operand.shape[1] < 128 and not use_bf16 for operand in (x, grad)]
    x_stride, grad_stride = pad_stride(inputs.size), pad_stride(outputs.size)
    image = prologue.describe_input(
        builder, x, params, (height, width), size=size, pixel_stride=x_stride, allow_in_place=x_in_place
    )
    grads = prologue.describe_input(builder, grad, size=size, pixel_stride=grad_stride, allow_in_place=grad_in_place)
    # Rows of A are ordered (tap, channel), so that a microkernel reads adjacent floats; rows of C, (channel, tap).
    row_order, scratch = partition.make_offsets((tap_count, 1), (inputs.size, tap_count)), ScratchAllocator()
    operands = prologue.reserve_backward_inputs(scratch, image, grads, tiling, params)
    pair_offset = scratch.reserve(scratch.size) if use_bf16 else 0  # a second copy of both input tiles
    sum_stride = pad_stride(round_up_to_lanes(outputs.size))
    sums_offset = scratch.reserve((inputs.size * tap_count + LANES) * sum_stride)
    args = kernels.ConvBackwardWeightsArgs(
        operands, pair_offset, tiling, per_partition,
        window_offsets=bind_ints(prologue.make_window_offsets(image, tiling, params)),
        patch_offsets=bind_ints(prologue.make_patch_offsets(image, inputs.size, params)[row_order]),
        sums=ScratchMatrix(sums_offset, bind_ints(row_order * sum_stride), sum_stride),
    )  # fmt: skip
    task_count = partials.count * count_weight_blocks(inputs, outputs)
    blocks = partials.describe_blocks(inputs, outputs)
    builder.call_kernel(kernels.conv_backward_weights, task_count, cycles, scratch.size, args, blocks)
    partials.add_finalize_step()
