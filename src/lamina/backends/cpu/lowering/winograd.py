"""Selects a variant of Winograd's method and plans its kernels."""

from typing import cast

from lamina.backends.cpu.compiler.registry import NativeFunction
from lamina.backends.cpu.isa import CACHE_LINE_FLOATS, LANES, TILE_VECTORS
from lamina.backends.cpu.kernels import winograd as kernels
from lamina.backends.cpu.kernels import winograd_fallback
from lamina.backends.cpu.kernels.gemm import get_microkernel_rows
from lamina.backends.cpu.kernels.input_tiles import InputDescriptor
from lamina.backends.cpu.kernels.reorder import get_panel_width
from lamina.backends.cpu.kernels.simd import ceil_div, round_up_to_lanes
from lamina.backends.cpu.kernels.winograd_fallback import FILTERS_PER_PASS, MAX_ENERGY_RATIO, Filters, RangeCheck
from lamina.backends.cpu.kernels.winograd_transforms import VARIANTS, Variant
from lamina.backends.cpu.lowering import conv_gemm, partition
from lamina.backends.cpu.lowering.builder import Builder, allocate_floats
from lamina.backends.cpu.lowering.conv_gemm import estimate_gemm_cycles, should_prefetch
from lamina.backends.cpu.lowering.epilogue import plan_epilogue
from lamina.backends.cpu.lowering.partition import count_splits, make_blocks, pad_stride, round_up
from lamina.backends.cpu.lowering.prologue import describe_input, get_row_stride, make_patch_offsets
from lamina.backends.cpu.memory_planner import ScratchAllocator
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.backends.cpu.steps import bind_floats, bind_ints
from lamina.backends.cpu.views import View
from lamina.graph import Node, Shape
from lamina.ops.im2col import ConvParams

CYCLES_PER_WEIGHT = 0.6  # to fetch one from beyond the private cache
_CYCLES_PER_POINT = 4.0  # to transform one vector of one point of a tile
_LARGE_FILTER_FLOATS = 1 << 21  # more than one core's fraction of the last-level cache
_BLOCK_TILES = 48
_BACKWARD_BLOCK_CHANNELS = 128
_MIN_PARTITION_TILES = 256


def estimate_cycles(variant: Variant, y_shape: Shape, inputs: int, is_prepacked: bool = True) -> float:
    batch, outputs, height, width = y_shape
    tile_count = batch * ceil_div(height, variant.tile_size) * ceil_div(width, variant.tile_size)
    transforms = tile_count * _CYCLES_PER_POINT * (ceil_div(inputs, LANES) + ceil_div(outputs, LANES))
    weights = inputs * outputs * CYCLES_PER_WEIGHT * (1 if is_prepacked else 3)
    return variant.size**2 * (estimate_gemm_cycles(tile_count, outputs, inputs) + transforms + weights + 100)


def select_variant(params: ConvParams, y_shape: Shape, inputs: int, m: int, is_prepacked: bool) -> Variant | None:
    """Returns the variant with the fewest estimated cycles, or None if an implicit GEMM of `m` rows has fewer."""
    rows, columns = params.kernel
    if rows != columns or params.stride != (1, 1) or params.dilation != (1, 1) or params.groups > 1:
        return None
    n, k = y_shape[1], inputs * rows * columns
    weights = k * n * CYCLES_PER_WEIGHT * (1 if is_prepacked else 3)
    costs: dict[Variant | None, float] = {None: estimate_gemm_cycles(m, n, k) + weights}
    costs |= {v: estimate_cycles(v, y_shape, inputs, is_prepacked) for v in VARIANTS if v.kernel_size == rows}
    return min(costs, key=costs.__getitem__)


def _describe_tiles(
    builder: Builder, x: Node, span: int, tiling: kernels.WinogradTiling, pad_begin: tuple[int, int], pixel_stride: int
) -> InputDescriptor:
    params = ConvParams((span, span), (tiling.tile_size, tiling.tile_size), pad_begin)
    counts = tiling.rows_per_image, tiling.tiles_per_row
    image = describe_input(builder, x, params, counts, pixel_stride=pixel_stride, allow_in_place=False)
    return image._replace(row_stride=get_row_stride(image.padded_width * pixel_stride))


def _describe_planes(
    transform: NativeFunction[...], pixels_offset: int, offset: int, plane_stride: int, tile_stride: int, rows: int
) -> kernels.Planes:
    tile_offsets = partition.bind_offsets((rows, tile_stride))
    return kernels.Planes(cast(int, transform), pixels_offset, offset, plane_stride, tile_stride, tile_offsets)


def _get_plane_stride(plane_floats: int) -> int:
    """An odd number of cache lines, so that the points of a tile map to different cache sets."""
    return (ceil_div(plane_floats, CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS


def _get_block_size(tile_count: int, max_size: int, multiple: int = 1) -> int:
    return min(tile_count, round_up(ceil_div(tile_count, ceil_div(tile_count, max_size)), multiple))


def _plan_fallback(
    scratch: ScratchAllocator, variant: Variant, image: InputDescriptor, filters: Filters, width: int, n: int, rows: int
) -> tuple[RangeCheck, winograd_fallback.Fallback]:
    """`rows` is the number of rows of tiles per task."""
    flags_offset, energy_limit = scratch.reserve(2 * rows), int(variant.energy_gain * MAX_ENERGY_RATIO)
    check = RangeCheck(variant.constant_point, energy_limit, scratch.reserve(variant.size**2), flags_offset)
    params, panel_width = ConvParams((variant.kernel_size, variant.kernel_size)), get_panel_width(filters.output_count)
    return check, winograd_fallback.Fallback(
        filters, partition.bind_offsets((variant.tile_size, image.row_stride), (width, image.pixel_stride)),
        patch_offsets=bind_ints(make_patch_offsets(image, image.channels, params, flip=bool(filters.is_backward))),
        input_offset=scratch.reserve(variant.size * image.row_stride),
        panel_offset=scratch.reserve((FILTERS_PER_PASS * variant.kernel_size**2 + 1) * panel_width),
        result=partition.reserve_matrix(scratch, variant.tile_size * width, round_up_to_lanes(n), 0),
    )  # fmt: skip


def lower_forward(
    builder: Builder, group: FusionGroup, node: Node, params: ConvParams, weight: View, variant: Variant,
    is_backward: bool = False,
) -> None:  # fmt: skip
    x, (batch, channels, height, width), is_constant = node.inputs[0], node.shape, node.has_constant_weights
    tile_size, size, k, panel_width = variant.tile_size, variant.size, x.shape[1], get_panel_width(channels)
    point_count, per_image, per_row = size * size, ceil_div(height, tile_size), ceil_div(width, tile_size)
    row_count, panel_count = batch * per_image, ceil_div(channels, panel_width)
    weight_stride = _get_plane_stride(panel_count * k * panel_width)

    def pack_filters(values: View) -> View:
        target, pass_floats = allocate_floats(point_count, weight_stride), FILTERS_PER_PASS * variant.kernel_size**2
        builder.call_kernel(
            kernels.transform_filters, panel_count, target.size, (pass_floats + 1) * panel_width,
            transform=cast(int, variant.filter_transform), size=size, target=bind_floats(target),
            filters=filters._replace(values=bind_floats(builder.make_dense(values))), plane_stride=weight_stride,
        )  # fmt: skip
        return target

    cycles, weight_count = estimate_cycles(variant, node.shape, k), point_count * k * channels
    max_tiles = _BLOCK_TILES * (2 if weight_count > 2 * _LARGE_FILTER_FLOATS else 1)
    min_rows = ceil_div(max_tiles if weight_count > _LARGE_FILTER_FLOATS else max_tiles // 2, per_row)
    count = partition.count_chunks(row_count, max_size=8 * max_tiles // per_row, min_size=min_rows, cycles=cycles)
    rows_per_task = ceil_div(row_count, count)
    n = make_blocks(1, channels, ceil_div(channels, count_splits(count, cycles))).size
    m = _get_block_size(rows_per_task * per_row, max_tiles, get_microkernel_rows(min(TILE_VECTORS, ceil_div(n, LANES))))
    tiling = kernels.WinogradTiling(tile_size, size, per_image, per_row, row_count, count, m)

    image, scratch = _describe_tiles(builder, x, size, tiling, params.pad_begin, k), ScratchAllocator()
    input_stride, output_stride = pad_stride(round_up_to_lanes(k)), round_up_to_lanes(n)
    pixel_stride, plane = n if n == channels else output_stride, _get_plane_stride(m * max(input_stride, output_stride))
    row_stride = get_row_stride(per_row * tile_size * pixel_stride)
    ring_offset, pixels_offset = scratch.reserve(size * image.row_stride), scratch.reserve(tile_size * row_stride)
    offset = scratch.reserve((point_count + 1) * plane)  # each GEMM overwrites the plane that the previous one read
    filters = Filters(bind_floats(weight), variant.kernel_size, k, channels, is_backward)
    weights = builder.pack_weights(weight, is_constant, ("winograd", tile_size, is_backward), pack_filters)
    if not weight.is_dense((0, 1, 2, 3)):
        filters = filters._replace(values=builder.pack_weights(weight, is_constant, "oihw", builder.make_dense))
    check, fallback = _plan_fallback(scratch, variant, image, filters, width, n, rows_per_task)
    args = kernels.WinogradForwardArgs(
        image, tiling, k_offsets=partition.bind_offsets((k, 1)), weights=weights, weight_plane_stride=weight_stride,
        inputs=_describe_planes(variant.input_transform, ring_offset, offset + plane, plane, input_stride, m),
        outputs=_describe_planes(variant.output_transform, pixels_offset, offset, plane, output_stride, m),
        prefetch_weights=should_prefetch(point_count * k * n), n_block=n, height=height, width=width,
        pixel_stride=pixel_stride, row_stride=row_stride, check=check, fallback=fallback,
    )  # fmt: skip
    epilogue = plan_epilogue(builder, group, count)
    step = epilogue.call_kernel(kernels.winograd_forward, count * ceil_div(channels, n), cycles, scratch.size, args)
    step.macs = row_count * per_row * weight_count


def lower_backward_weights(builder: Builder, node: Node, variant: Variant) -> None:
    (x, grad), tile_size, size, scratch = node.inputs, variant.tile_size, variant.size, ScratchAllocator()
    per_image, per_row = ceil_div(grad.shape[2], tile_size), ceil_div(grad.shape[3], tile_size)
    inputs = make_blocks(1, x.shape[1], _BACKWARD_BLOCK_CHANNELS, CACHE_LINE_FLOATS)
    outputs = make_blocks(1, grad.shape[1], _BACKWARD_BLOCK_CHANNELS)
    row_count, cycles = grad.shape[0] * per_image, estimate_cycles(variant, grad.shape, x.shape[1])
    block_count, min_rows = conv_gemm.count_weight_blocks(inputs, outputs), ceil_div(_MIN_PARTITION_TILES, per_row)
    rows_per_task = conv_gemm.get_partition_size(row_count, min_rows, block_count, cycles)
    partials = conv_gemm.PartialGrads(builder, node, ceil_div(row_count, rows_per_task))
    inputs, outputs = conv_gemm.balance_blocks(inputs, outputs, partials.count, cycles)
    k = _get_block_size(rows_per_task * per_row, _BLOCK_TILES)
    tiling = kernels.WinogradTiling(tile_size, size, per_image, per_row, row_count, partials.count, k)

    def reserve_planes(transform: NativeFunction[...], pixels_offset: int, stride: int, rows: int) -> kernels.Planes:
        plane = _get_plane_stride(rows * stride)
        return _describe_planes(transform, pixels_offset, scratch.reserve(size * size * plane), plane, stride, rows)

    image = _describe_tiles(builder, x, size, tiling, node.attrs.pad_begin, inputs.size)
    grads = _describe_tiles(builder, grad, tile_size, tiling, (0, 0), outputs.size)
    input_stride, stride = pad_stride(round_up_to_lanes(inputs.size)), pad_stride(round_up_to_lanes(outputs.size))
    ring_offset, grad_offset = scratch.reserve(size * image.row_stride), scratch.reserve(tile_size * grads.row_stride)
    input_planes = reserve_planes(variant.input_transform, ring_offset, input_stride, k)
    grad_planes = reserve_planes(variant.grad_transform, grad_offset, stride, k)
    sums = reserve_planes(variant.filter_grad_transform, 0, stride, inputs.size)
    sums = sums._replace(pixels_offset=scratch.reserve((FILTERS_PER_PASS * variant.kernel_size**2 + LANES) * stride))
    channels = partition.bind_offsets((inputs.size, 1))
    step = builder.call_kernel(
        kernels.winograd_backward_weights, partials.count * conv_gemm.count_weight_blocks(inputs, outputs), cycles,
        scratch.size, kernels.WinogradBackwardArgs(image, grads, tiling, input_planes, grad_planes, sums, channels),
        partials.describe_blocks(inputs, outputs),
    )  # fmt: skip
    step.macs = row_count * per_row * size * size * x.shape[1] * grad.shape[1]
    partials.add_finalize_step()
