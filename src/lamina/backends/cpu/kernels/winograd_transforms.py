"""Winograd's transforms, derived from interpolation points and unrolled into registers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lamina.backends.cpu.compiler.ir_values import Floats, Vector, allocate_stack, emit_loop, emit_select
from lamina.backends.cpu.compiler.registry import NativeFunction, traced_routine
from lamina.backends.cpu.isa import LANES

Rows = list[list[float]]


def _is_symmetric_pair(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two rows differ only in signs, as those of the points p and -p do."""
    return sum(map(bool, first)) > 1 and all(abs(abs(a) - abs(b)) < 1e-12 for a, b in zip(first, second, strict=True))


def _sum_products(terms: list[tuple[float, Vector]]) -> Vector:
    """Starts from a term with the factor 1 if there is one, so that every other term is one fused instruction."""
    total = None
    for factor, value in sorted([term for term in terms if term[0]], key=lambda term: term[0] != 1):
        if total is None:
            total = value if factor == 1 else value * factor
        else:
            total = total + value if factor == 1 else total - value if factor == -1 else total + value * factor
    assert total is not None
    return total


def _apply_matrix(matrix: Rows, values: list[Vector]) -> list[Vector]:
    """`matrix @ values`. Symmetric columns reuse a sum and a difference, symmetric rows their even and odd parts."""
    matrix, values = [list(row) for row in matrix], list(values)
    for column in range(1, len(values) - 2, 2):
        if _is_symmetric_pair([row[column] for row in matrix], [row[column + 1] for row in matrix]):
            first, second = values[column : column + 2]
            values[column : column + 2] = first + second, first - second
            for row in matrix:
                row[column : column + 2] = (row[column], 0) if row[column] * row[column + 1] > 0 else (0, row[column])
    results: list[Vector] = []
    while len(results) < len(matrix):
        row, *remaining = matrix[len(results) :]
        if remaining and _is_symmetric_pair(row, remaining[0]):
            terms = list(zip(row, remaining[0], values, strict=True))
            even = _sum_products([(a, value) for a, b, value in terms if a * b > 0])
            scale = [a for a, b, _ in terms if a * b < 0][-1]
            odd = _sum_products([(a / scale, value) for a, b, value in terms if a * b < 0])
            results += [_sum_products([(1, even), (scale, odd)]), _sum_products([(1, even), (-scale, odd)])]
        else:
            results.append(_sum_products(list(zip(row, values, strict=True))))
    return results


def _make_transform(name: str, matrix: Any) -> NativeFunction[...]:
    """`matrix @ tile @ matrix.T` for a row of tiles, a vector of channels at a time, last channels first.

    The source's rows form a ring that starts at `first_row`.
    """
    rows: Rows = np.round(matrix, 14).tolist()
    size = len(rows[0])

    def transform_row(
        source: Floats, source_row: int, source_column: int, source_tile: int, first_row: int,
        target: Floats, target_row: int, target_column: int, target_tile: int, tile_count: int, vector_count: int,
    ) -> None:  # fmt: skip
        ring: list[Any] = [first_row + row for row in range(size)]
        offsets = [emit_select(row < size, row, row - size) * source_row for row in ring]

        intermediate = allocate_stack(len(rows) * size * LANES)

        # The passes stay loops: unrolled, their many offsets would not fit in the registers.
        def emit_column_pass(column: int, read: Floats) -> list[Floats]:
            for row, value in enumerate(_apply_matrix(rows, [Vector.load(read + offset) for offset in offsets])):
                value.store(intermediate + column * LANES + row * size * LANES)
            return [read + source_column]

        def emit_row_pass(row: int, write: Floats) -> list[Floats]:
            line = [Vector.load(intermediate + row * (size * LANES) + column * LANES) for column in range(size)]
            for column, value in enumerate(_apply_matrix(rows, line)):
                value.store(write + column * target_column)
            return [write + target_row]

        def emit_tile(tile: int) -> None:
            def emit_vector(index: int) -> None:
                channel = (vector_count - 1 - index) * LANES
                emit_loop(size, emit_column_pass, source + (tile * source_tile + channel))
                emit_loop(len(rows), emit_row_pass, target + (tile * target_tile + channel))

            emit_loop(vector_count, emit_vector)

        emit_loop(tile_count, emit_tile)

    return traced_routine(transform_row, name)


class Variant(NamedTuple):
    """F(tile_size x tile_size, kernel_size x kernel_size), which takes size x size multiplications per tile."""

    tile_size: int
    kernel_size: int
    size: int
    constant_point: int  # the row of the input transform that responds most to a constant tile
    energy_gain: float  # of the nine points that the range check samples, on white noise
    input_transform: NativeFunction[...]
    filter_transform: NativeFunction[...]
    output_transform: NativeFunction[...]
    grad_transform: NativeFunction[...]  # the adjoint of `output_transform`
    filter_grad_transform: NativeFunction[...]  # the adjoint of `filter_transform`


def _make_variant(tile_size: int, kernel_size: int, *positive_points: float) -> Variant:
    """Toom-Cook through 0, each point with both signs, and infinity."""
    points = [0.0, *[sign * point for point in positive_points for sign in (1, -1)]]
    others = [points[:index] + points[index + 1 :] for index in range(len(points))]
    inputs = np.array([*[[*np.poly(roots)[::-1], 0] for roots in others], np.poly(points)[::-1]])

    def make_vandermonde(terms: int) -> Any:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    norms = [*[np.prod([point - other for other in rest]) for point, rest in zip(points, others, strict=True)], 1]
    filters, outputs = make_vandermonde(kernel_size) / np.array(norms)[:, None], make_vandermonde(tile_size).T
    matrices = {"input": inputs, "filter": filters, "output": outputs, "grad": outputs.T, "filter_grad": filters.T}
    transforms = [_make_transform(f"winograd_{tile_size}_{kernel_size}_{name}", x) for name, x in matrices.items()]
    constant_point = int(np.abs(inputs.sum(1)).argmax())
    energy_gain = float(np.square(inputs[[0, constant_point, -1]]).sum() ** 2)
    return Variant(tile_size, kernel_size, tile_size + kernel_size - 1, constant_point, energy_gain, *transforms)


_SIX_POINTS = 5 / 8, 3 / 2  # these halve the rounding error of the textbook 1 and 2
_EIGHT_POINTS = 1 / 2, 1, 2
VARIANTS = (
    _make_variant(4, 3, *_SIX_POINTS),
    _make_variant(2, 3, 1),
    _make_variant(5, 4, *_EIGHT_POINTS),
    _make_variant(4, 5, *_EIGHT_POINTS),
    _make_variant(2, 5, *_SIX_POINTS),
)
