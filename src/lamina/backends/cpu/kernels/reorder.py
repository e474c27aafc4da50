"""Copies between any two layouts (oneDNN's reorder), and packs weights into GEMM panels."""

from typing import NamedTuple

from lamina.backends.cpu.compiler.ir_values import Floats, Ints, Vector, emit_if
from lamina.backends.cpu.compiler.registry import inline, kernel, routine, traced
from lamina.backends.cpu.isa import CACHE_LINE_FLOATS, LANES, TILE_COLUMNS
from lamina.backends.cpu.kernels.bfloat16 import pack_bf16_spans
from lamina.backends.cpu.kernels.prefetch import Spans
from lamina.backends.cpu.kernels.simd import ceil_div, fill_floats, load, round_up_to_lanes, splat, store, udivmod

_RGB_CHANNELS = 3


class Matrix(NamedTuple):
    values: Floats
    row_stride: int
    column_stride: int


@inline
def get_submatrix(matrix: Matrix, row: int, column: int) -> Matrix:
    start = matrix.values + (row * matrix.row_stride + column * matrix.column_stride)
    return Matrix(start, matrix.row_stride, matrix.column_stride)


@traced
def _transpose_block(source: Floats, source_stride: int, target: Floats, target_stride: int, rows: int) -> None:
    """Transposes LANES vectors and stores the first `rows` of the result."""
    lines = [Vector.load(source + line * source_stride) for line in range(LANES)]
    distance = 1
    while distance < LANES:
        low = [lane - distance + LANES if lane & distance else lane for lane in range(LANES)]
        high = [lane + LANES if lane & distance else lane + distance for lane in range(LANES)]
        for line in range(LANES):
            if not line & distance:
                first, second = lines[line], lines[line + distance]
                lines[line], lines[line + distance] = first.shuffle(second, low), first.shuffle(second, high)
        distance *= 2
    for line, values in enumerate(lines):
        with emit_if(rows > line):
            values.store(target + line * target_stride)


@traced
def _interleave_rgb(source: Floats, source_stride: int, target: Floats) -> None:
    """Converts LANES pixels from planar to interleaved."""
    red, green, blue = [Vector.load(source + plane * source_stride) for plane in range(_RGB_CHANNELS)]
    both = red.shuffle(green, range(2 * LANES))
    indices = [plane * LANES + pixel for pixel in range(LANES) for plane in range(_RGB_CHANNELS)]
    both.shuffle(blue.shuffle(blue, range(2 * LANES)), indices).store(target)


@inline
def _copy_elements(source: Matrix, target: Matrix, rows: int, columns: int, accumulate: int) -> None:
    if columns < LANES and rows > columns:  # the longer side goes in the inner loop
        source = Matrix(source.values, source.column_stride, source.row_stride)
        target = Matrix(target.values, target.column_stride, target.row_stride)
        rows, columns = columns, rows
    for row in range(rows):
        read, write = source.values + row * source.row_stride, target.values + row * target.row_stride
        for _ in range(columns):
            write[0] = write[0] + read[0] if accumulate else read[0]
            read += source.column_stride
            write += target.column_stride


@routine
def copy_matrix(source: Matrix, target: Matrix, rows: int, columns: int, accumulate: int) -> None:
    """Writes exactly the target's elements. Where columns do not fill a vector, the last one overlaps."""
    is_rgb = columns == _RGB_CHANNELS and target.row_stride == _RGB_CHANNELS and source.row_stride == 1
    if is_rgb and target.column_stride == 1 and rows >= LANES and not accumulate:
        for row in range(0, rows, LANES):
            offset = min(row, rows - LANES)
            _interleave_rgb(source.values + offset, source.column_stride, target.values + offset * _RGB_CHANNELS)
    elif columns < LANES or target.column_stride != 1:
        _copy_elements(source, target, rows, columns, accumulate)
    elif source.column_stride == 1 and not (accumulate and columns % LANES):
        for row in range(rows):
            read, write = source.values + row * source.row_stride, target.values + row * target.row_stride
            for column in range(0, columns, LANES):
                offset = min(column, columns - LANES)
                store(write + offset, load(write + offset) + load(read + offset) if accumulate else load(read + offset))
    elif source.column_stride == 0 and not accumulate:
        for row in range(rows):
            write = target.values + row * target.row_stride
            for column in range(0, columns, LANES):
                store(write + min(column, columns - LANES), splat(source.values[row * source.row_stride]))
    elif source.row_stride == 1 and not accumulate:
        for first in range(0, columns, CACHE_LINE_FLOATS):  # write whole cache lines, with few read streams
            for row in range(0, rows, LANES):
                for column in range(first, min(first + CACHE_LINE_FLOATS, columns), LANES):
                    offset = min(column, columns - LANES)
                    read, write = get_submatrix(source, row, offset).values, get_submatrix(target, row, offset).values
                    _transpose_block(read, source.column_stride, write, target.row_stride, rows - row)
    else:
        _copy_elements(source, target, rows, columns, accumulate)


class CopyArgs(NamedTuple):
    """A stack of matrices, split into chunks."""

    source: Matrix
    target: Matrix
    rows: int
    columns: int
    accumulate: int
    axes: Ints  # (size, source stride, target stride) of each outer axis, fastest first
    axis_count: int
    chunk_count: int
    chunks_per_task: int
    chunk_rows: int
    chunk_columns: int


@kernel
def copy(task: int, scratch: Floats, args: CopyArgs) -> None:
    source, target, axes = args.source, args.target, args.axes
    column_chunks, row_chunks = ceil_div(args.columns, args.chunk_columns), ceil_div(args.rows, args.chunk_rows)
    for chunk in range(task * args.chunks_per_task, min(args.chunk_count, (task + 1) * args.chunks_per_task)):
        index, column = udivmod(chunk, column_chunks)
        index, row = udivmod(index, row_chunks)
        row, column = row * args.chunk_rows, column * args.chunk_columns
        read, write = get_submatrix(source, row, column).values, get_submatrix(target, row, column).values
        for axis in range(args.axis_count):
            index, position = udivmod(index, axes[3 * axis])
            read += position * axes[3 * axis + 1]
            write += position * axes[3 * axis + 2]
        copy_matrix(
            Matrix(read, source.row_stride, source.column_stride),
            Matrix(write, target.row_stride, target.column_stride),
            min(args.chunk_rows, args.rows - row), min(args.chunk_columns, args.columns - column), args.accumulate,
        )  # fmt: skip


@inline
def get_panel_width(columns: int) -> int:
    return min(TILE_COLUMNS, round_up_to_lanes(columns))


@inline
def pack_panel(source: Matrix, target: Floats, k: int, columns: int, width: int) -> None:
    """Lanes past `columns` are zeroed, so that their tail overrun adds nothing."""
    if columns < width:
        fill_floats(target, k * width, 0.0)
    copy_matrix(source, Matrix(target, width, 1), k, min(columns, width), 0)


@kernel
def pack_panels(
    task: int, scratch: Floats, source: Matrix, starts: Ints, target: Floats, k: int, n: int, width: int, use_bf16: int
) -> None:
    """Packs one panel of the matrices at offsets `starts`. With `use_bf16`, row p is paired with row p + `k`."""
    index, panel = udivmod(task, ceil_div(n, width))
    matrix = Matrix(source.values + starts[index], source.row_stride, source.column_stride)
    packed = target + task * k * width
    for half in range(1 + use_bf16):
        block = get_submatrix(matrix, half * k, panel * width)
        pack_panel(block, scratch if half else packed, k, n - panel * width, width)
    if use_bf16:
        pack_bf16_spans(packed, scratch, packed, Spans(k * width, 1, 0))
