"""Row tiles of a batch of images: the prologue that packs a padded input tile into scratch, and the col2im buffer."""

from typing import NamedTuple

from lamina.backends.cpu.compiler.ir_values import Floats, Ints
from lamina.backends.cpu.compiler.registry import inline, routine
from lamina.backends.cpu.kernels import prefetch
from lamina.backends.cpu.kernels.bfloat16 import pack_bf16_spans
from lamina.backends.cpu.kernels.elementwise import apply_fused_expr
from lamina.backends.cpu.kernels.epilogue import Epilogue, apply_epilogue
from lamina.backends.cpu.kernels.simd import ceil_div, fill_floats, is_null, udivmod

NEGATIVE_INFINITY = float("-inf")


class InputDescriptor(NamedTuple):
    """The elements of a prologue as vertically stacked padded images, and their layout in scratch."""

    prologue: Ints
    in_place: Floats  # if not null, memory already has this layout and the images are not packed
    height: int
    width: int
    channels: int
    top: int
    left: int
    row_dilation: int  # above 1, padding is also inserted between pixels
    column_dilation: int
    padded_height: int
    padded_width: int
    pixel_stride: int
    row_stride: int
    pads_with_lowest: int  # -inf instead of 0
    use_bf16: int  # channel c is packed with channel c + C / 2


class RowTiling(NamedTuple):
    """A row tile is several whole images, or several rows of one, so all tiles use the same offset table."""

    batch_size: int
    height: int
    width: int
    images_per_tile: int
    rows_per_tile: int


class RowTile(NamedTuple):
    first_image: int
    image_count: int
    first_row: int
    row_count: int  # per image


class Window(NamedTuple):
    """The vertical stride and effective kernel size."""

    stride: int
    size: int


class BackwardInputs(NamedTuple):
    """The forward input, packed at the start of scratch, and the output gradient, packed at `grad_offset`."""

    image: InputDescriptor
    window: Window
    grad: InputDescriptor
    grad_offset: int


@inline
def count_tiles(tiling: RowTiling) -> int:
    return ceil_div(tiling.batch_size, tiling.images_per_tile) * ceil_div(tiling.height, tiling.rows_per_tile)


@inline
def get_tile(tiling: RowTiling, index: int) -> RowTile:
    batch_size, height, _, images_per_tile, rows_per_tile = tiling
    image, row = udivmod(index, ceil_div(height, rows_per_tile))
    image, row = image * images_per_tile, row * rows_per_tile
    return RowTile(image, min(images_per_tile, batch_size - image), row, min(rows_per_tile, height - row))


@inline
def get_pixel_range(tiling: RowTiling, tile: RowTile) -> tuple[int, int]:
    """Returns the index of the first pixel in the batch, and the pixel count."""
    first_row = tile.first_image * tiling.height + tile.first_row
    return first_row * tiling.width, tile.image_count * tile.row_count * tiling.width


@routine
def pack_rows(
    image: InputDescriptor, first_row: int, row_count: int, channel: int, channel_count: int, target: Floats,
    scratch: Floats,
) -> None:  # fmt: skip
    """Evaluates the prologue into `target`. `first_row` indexes the padded rows of the whole batch."""
    expr, channels, pixel_stride, width = image.prologue, image.channels, image.pixel_stride, image.width
    if image.padded_height == image.height and image.row_stride == width * pixel_stride and not image.top:
        position = first_row * width * channels + channel
        apply_fused_expr(expr, position, channel_count, row_count * width, channels, target, pixel_stride, scratch)
        return
    padding = NEGATIVE_INFINITY if image.pads_with_lowest else 0.0
    start, length = image.left * pixel_stride, image.padded_width * pixel_stride
    index, row = udivmod(first_row, image.padded_height)
    for _ in range(row_count):
        y, remainder = row - image.top, 0
        if image.row_dilation > 1 and y > 0:
            y, remainder = udivmod(y, image.row_dilation)
        if y < 0 or y >= image.height or remainder:
            fill_floats(target, length, padding)
        else:
            fill_floats(target, start if image.column_dilation == 1 else length, padding)
            position = (index * image.height + y) * width * channels + channel
            step = pixel_stride * image.column_dilation
            apply_fused_expr(expr, position, channel_count, width, channels, target + start, step, scratch)
            fill_floats(target + (start + width * step), length - start - width * step, padding)
        target += image.row_stride
        row += 1
        if row == image.padded_height:
            index, row = index + 1, 0


@inline
def get_input_rows(image: InputDescriptor, window: Window, tile: RowTile) -> tuple[int, int]:
    """Returns the first padded row that the windows of `tile` read, and the row count."""
    count = (tile.image_count - 1) * image.padded_height + (tile.row_count - 1) * window.stride + window.size
    return tile.first_image * image.padded_height + tile.first_row * window.stride, count


@inline
def _pack_bf16_channels(image: InputDescriptor, values: Floats, target: Floats, row_count: int, half: int) -> None:
    pixel_count = image.padded_width
    if image.row_stride == pixel_count * image.pixel_stride:
        row_count, pixel_count = 1, row_count * pixel_count
    for row in range(row_count):
        offset, spans = row * image.row_stride, prefetch.Spans(half, pixel_count, image.pixel_stride)
        pack_bf16_spans(values + offset, values + (offset + half), target + offset, spans)


@inline
def pack_input_tile(
    image: InputDescriptor, window: Window, tile: RowTile, channel: int, channel_count: int, offset: int,
    scratch: Floats,
) -> Floats:  # fmt: skip
    """Returns the padded input rows of `tile`: `scratch + offset`, or the image's memory if it is read in place."""
    first_row, row_count = get_input_rows(image, window, tile)
    values = target = scratch + offset
    if is_null(image.in_place):
        pack_rows(image, first_row, row_count, channel, channel_count, target, scratch)
    else:
        values = image.in_place + (first_row * image.row_stride + channel)
    if not image.use_bf16:
        return values
    _pack_bf16_channels(image, values, target, row_count, channel_count // 2)
    return target


@routine
def prefetch_rows(
    image: InputDescriptor, first_row: int, stop_row: int, channel: int, channel_count: int, scratch: Floats
) -> None:
    """`first_row` and `stop_row` index the padded rows of the whole batch."""
    first, top = udivmod(first_row, image.padded_height)
    stop, bottom = udivmod(stop_row, image.padded_height)
    first = first * image.height + min(max(top - image.top, 0) // image.row_dilation, image.height)
    stop = stop * image.height + min(max(bottom - image.top, 0) // image.row_dilation, image.height)
    position = first * image.width * image.channels + channel
    spans = prefetch.Spans(channel_count, (stop - first) * image.width, image.channels)
    if is_null(image.in_place):
        prefetch.prefetch_operands(image.prologue, position, spans, prefetch.get_prefetch_queue(scratch))
    else:
        prefetch.enqueue_prefetch(image.in_place + position, spans, prefetch.get_prefetch_queue(scratch))


@inline
def prefetch_input_tile(
    image: InputDescriptor, window: Window, tile: RowTile, channel: int, channel_count: int, scratch: Floats
) -> None:
    first_row, row_count = get_input_rows(image, window, tile)
    prefetch_rows(image, first_row, first_row + row_count, channel, channel_count, scratch)


class ScatterBuffer(NamedTuple):
    """The col2im buffer: padded images in scratch, into which the gradients of overlapping windows are added."""

    offset: int
    top: int
    left: int
    padded_height: int
    pixel_stride: int
    row_stride: int
    window: Window
    window_rows: int  # per image


@inline
def clear_scatter_buffer(
    buffer: ScatterBuffer, tiling: RowTiling, tile: RowTile, scratch: Floats
) -> tuple[RowTile, int]:
    """Returns the windows that overlap the pixels of `tile`, and the padded row at which the buffer starts."""
    (stride, size), top, last_window = buffer.window, tile.first_row + buffer.top, buffer.window_rows - 1
    first = min(max(0, top - size + stride) // stride, last_window)
    last = max(first, min(last_window, (top + tile.row_count - 1) // stride))
    if tiling.images_per_tile > 1:
        first, last = 0, last_window
    start, stop = min(first * stride, top), max(last * stride + size, top + tile.row_count)
    row_count = (tile.image_count - 1) * buffer.padded_height + stop - start
    fill_floats(scratch + buffer.offset, row_count * buffer.row_stride, 0.0)
    return RowTile(tile.first_image, tile.image_count, first, last + 1 - first), start


@inline
def flush_scatter_buffer(
    buffer: ScatterBuffer, tiling: RowTiling, partition: int, start_row: int, epilogue: Epilogue, channel: int,
    channel_count: int, scratch: Floats,
) -> None:  # fmt: skip
    """Applies the epilogue to the unpadded pixels of the row tile with index `partition`."""
    tile, width, stride = get_tile(tiling, partition), tiling.width, buffer.pixel_stride
    for image in range(tile.image_count):
        for y in range(tile.first_row, tile.first_row + tile.row_count):
            row = image * buffer.padded_height + y + buffer.top - start_row
            values = scratch + (buffer.offset + row * buffer.row_stride + buffer.left * stride)
            pixel = ((tile.first_image + image) * tiling.height + y) * width
            is_first = image == 0 and y == tile.first_row
            apply_epilogue(epilogue, partition, is_first, pixel, width, channel, channel_count, values, stride, scratch)
