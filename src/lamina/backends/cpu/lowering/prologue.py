"""Plans a kernel's prologue: the fused expression that reads an input, and the input's padded layout in scratch."""

from collections.abc import Sequence

import numpy as np

from lamina.backends.cpu.isa import CACHE_LINE_FLOATS
from lamina.backends.cpu.kernels import input_tiles
from lamina.backends.cpu.kernels.input_tiles import InputDescriptor, RowTile, RowTiling, ScatterBuffer, get_input_rows
from lamina.backends.cpu.kernels.integer import InputQuantizer
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.lowering.fused_expr import FusedExpr
from lamina.backends.cpu.lowering.partition import make_offsets, pad_stride, round_up
from lamina.backends.cpu.memory_planner import ScratchAllocator
from lamina.backends.cpu.passes.fusion import is_elementwise
from lamina.backends.cpu.steps import bind_floats, bind_ints
from lamina.backends.cpu.views import CHANNELS_LAST, Order
from lamina.graph import Array, Node, Shape
from lamina.ops.im2col import ConvParams

_POINTWISE = ConvParams((1, 1))


def get_kernel_order(node: Node) -> Order:
    return CHANNELS_LAST if len(node.shape) == 4 else tuple(range(len(node.shape)))


def get_window(params: ConvParams) -> input_tiles.Window:
    return input_tiles.Window(params.stride[0], params.get_effective_kernel_size(0))


def get_padded_size(params: ConvParams, size: Shape, output_size: Shape) -> Shape:
    """Large enough for the whole image and for every window."""
    extents = [(output_size[i] - 1) * params.stride[i] + params.get_effective_kernel_size(i) for i in (0, 1)]
    return tuple(max(params.pad_begin[axis] + size[axis], extents[axis]) for axis in (0, 1))


def pad_for_overrun(float_count: int) -> int:
    return round_up(float_count, CACHE_LINE_FLOATS) + CACHE_LINE_FLOATS


def get_row_stride(row_floats: int) -> int:
    return pad_stride(pad_for_overrun(row_floats))


def is_in_memory(builder: Builder, node: Node) -> bool:
    """False for values that the prologue computes or broadcasts."""
    if is_elementwise(node) and node not in builder.materialized:
        return False
    view = builder.get_view(node, get_kernel_order(node))
    return view.is_dense(get_kernel_order(node)) or 0 not in view.strides


def describe_input(
    builder: Builder, node: Node, params: ConvParams = _POINTWISE, output_size: Shape | None = None, *,
    size: Shape | None = None, pixel_stride: int | None = None, allow_in_place: bool = True,
    dilation: tuple[int, int] = (1, 1), pads_with_lowest: bool = False, use_bf16: bool = False,
) -> InputDescriptor:  # fmt: skip
    """Describes `node` as images padded for `output_size` windows. `size` reinterprets its height and width.

    With `allow_in_place`, materialized images that need no padding are not packed.
    """
    height, width = size or node.shape[2:]
    channels, order = node.shape[1], get_kernel_order(node)
    padded = get_padded_size(params, (height * dilation[0], width * dilation[1]), output_size or (height, width))
    is_unpadded = padded == (height, width)
    prologue, in_place = bind_ints(None), None
    if allow_in_place and is_unpadded and is_in_memory(builder, node):
        in_place = builder.make_dense(builder.get_view(node), order)
    else:
        prologue = FusedExpr(builder, node.shape, to_tile=node).bind_operands(order, channels)
    pixel_stride = channels if in_place else pixel_stride or channels
    row_stride = width * pixel_stride if is_unpadded else get_row_stride(padded[1] * pixel_stride)
    return InputDescriptor(
        prologue, bind_floats(in_place), height, width, channels, *params.pad_begin, *dilation, padded[0], padded[1],
        pixel_stride, row_stride, pads_with_lowest, use_bf16,
    )  # fmt: skip


def _count_tile_rows(image: InputDescriptor, tiling: RowTiling, params: ConvParams) -> int:
    return get_input_rows(image, get_window(params), RowTile(0, tiling.images_per_tile, 0, tiling.rows_per_tile))[1]


def reserve_input_tile(
    scratch: ScratchAllocator, image: InputDescriptor, tiling: RowTiling, params: ConvParams = _POINTWISE,
    is_quantized: bool = False,
) -> int:  # fmt: skip
    """Kernels expect their first input tile at offset 0, so reserve it first."""
    is_packed = not image.in_place or image.use_bf16 or is_quantized
    return scratch.reserve(
        pad_for_overrun(_count_tile_rows(image, tiling, params) * image.row_stride) if is_packed else 0
    )


def describe_quantizer(
    builder: Builder, operands: Sequence[Node], image: InputDescriptor, tiling: RowTiling, params: ConvParams
) -> InputQuantizer:
    """`operands` are the inputs of `INTEGER_CONV` after the weights, or none for a layer that is not quantized."""
    if not operands:
        return InputQuantizer(bind_floats(None), bind_floats(None), bind_floats(None), bind_ints(None), False)
    inverse_scale, low, *gains = [bind_floats(builder.make_dense(builder.get_view(x))) for x in operands]
    gain = gains[0] if gains else bind_floats(np.ones(pad_for_overrun(image.channels), np.float32))
    if is_pointwise := params.kernel == (1, 1):  # with a stride, most pixels are not read
        offsets = make_window_offsets(image, tiling, params)
    else:
        rows = _count_tile_rows(image, tiling, params), image.row_stride
        offsets = make_offsets(rows, (image.padded_width, image.pixel_stride))
    return InputQuantizer(inverse_scale, low, gain, bind_ints(offsets), is_pointwise)


def reserve_backward_inputs(
    scratch: ScratchAllocator, image: InputDescriptor, grad: InputDescriptor, tiling: RowTiling, params: ConvParams
) -> input_tiles.BackwardInputs:
    reserve_input_tile(scratch, image, tiling, params)
    return input_tiles.BackwardInputs(image, get_window(params), grad, reserve_input_tile(scratch, grad, tiling))


def make_window_offsets(layout: InputDescriptor | ScatterBuffer, tiling: RowTiling, params: ConvParams) -> Array:
    """The row table of the implicit im2col: the offset of each window of a tile."""
    images = tiling.images_per_tile, layout.padded_height * layout.row_stride
    rows = tiling.rows_per_tile, params.stride[0] * layout.row_stride
    return make_offsets(images, rows, (tiling.width, params.stride[1] * layout.pixel_stride))


def make_patch_offsets(image: InputDescriptor, channels: int, params: ConvParams, flip: bool = False) -> Array:
    """The column table of the implicit im2col: the offset of each element of a window, in OIHW order."""
    rows = params.kernel[0], params.dilation[0] * image.row_stride
    offsets = make_offsets((channels, 1), rows, (params.kernel[1], params.dilation[1] * image.pixel_stride))
    return offsets.reshape(channels, -1)[:, ::-1].flatten() if flip else offsets
