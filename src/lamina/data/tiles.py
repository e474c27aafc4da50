"""Runs a network on overlapping tiles of an image, and blends its logits in bounded memory."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lamina.data.image_ops import Size, cut_tile
from lamina.data.preprocessing import Preprocessing
from lamina.data.samples import Array

ENCODER_STRIDE = 32
"""Tile sides and steps are multiples of it, so that neighboring tiles downsample on the same grid."""
_MAX_BAND_VALUES, _MAX_BLOCK_VALUES = 1 << 26, 1 << 22


class Block(NamedTuple):
    """The final logits, classes x rows x columns, of a region of an image. They are valid until the next block."""

    rows: slice
    columns: slice
    logits: Array


def compute_tile_step(side: int) -> int:
    """Tiles overlap by at least a quarter of their `side`."""
    step = max(1, side * 3 // 4)
    return step // ENCODER_STRIDE * ENCODER_STRIDE if step >= 2 * ENCODER_STRIDE else step


def list_tile_starts(length: int, side: int) -> list[int]:
    """The last tile ends at the image's edge, so only an image that is smaller than a tile needs padding."""
    return [*range(0, length - side, compute_tile_step(side)), max(length - side, 0)]


class _Axis:
    """The tiles along one axis of `length` input pixels, and the bilinear map to `output_length` pixels."""

    def __init__(self, length: int, side: int, output_length: int) -> None:
        self.length, self.side, self.starts = length, min(side, length), list_tile_starts(length, side)
        # A Hann window: a tile's weight falls smoothly to 0 at its edge, where its context is cut off.
        window, total = np.sin(np.pi * (np.arange(self.side) + 0.5) / side) ** 2, np.zeros(length)
        for start in self.starts:
            total[start : start + side] += window
        self.weights = {start: (window / total[start : start + side]).astype(np.float32) for start in self.starts}
        centers = ((np.arange(output_length) + 0.5) * length / output_length - 0.5).clip(0, length - 1)
        self.lower, self.upper = np.floor(centers).astype(np.intp), np.ceil(centers).astype(np.intp)
        self._fractions = (centers - self.lower).astype(np.float32)

    def resample(self, values: Array, axis: int, offset: int, outputs: slice) -> Array:
        """Returns the output pixels `outputs` from `values`, whose `axis` starts at the input pixel `offset`."""
        lower, upper = self.lower[outputs] - offset, self.upper[outputs] - offset
        if len(self.lower) == self.length:
            return values[(slice(None),) * axis + (slice(lower[0], lower[-1] + 1),)]
        start = values.take(lower, axis)
        fractions = self._fractions[outputs].reshape(-1, *[1] * (values.ndim - 1 - axis))
        return np.asarray(start + (values.take(upper, axis) - start) * fractions)


def iterate_blocks(
    predict: Callable[[Array], Array], preprocessing: Preprocessing, pixels: Array, size: Size, class_count: int
) -> Iterator[Block]:
    """Yields blocks that cover an image of `size` once. `predict` maps a batch of one tile to its logits.

    `pixels` is the result of `preprocessing.reduce_image`. One band of tiles is held at a time. If that is too large,
    as with hundreds of classes, the image is divided into vertical stripes, which changes no result.
    """
    rows, columns = map(_Axis, pixels.shape[:2], preprocessing.size, size, strict=True)
    stripe_width = max(columns.side, _MAX_BAND_VALUES // (class_count * rows.side)) * preprocessing.downscale
    for stripe_start in range(0, size[1], stripe_width):
        stripe = slice(stripe_start, min(stripe_start + stripe_width, size[1]))
        first, last = int(columns.lower[stripe.start]), int(columns.upper[stripe.stop - 1])
        lefts = [left for left in columns.starts if first - columns.side < left <= last]
        # Row 0 is the last final row of the previous band, which upsampling still reads.
        band = np.zeros((class_count, 1 + rows.side, lefts[-1] + columns.side - lefts[0]), np.float32)
        block_height, emitted = max(1, _MAX_BLOCK_VALUES // (class_count * (stripe.stop - stripe.start))), 0
        for top, next_top in zip(rows.starts, [*rows.starts[1:], rows.length], strict=True):
            for left in lefts:
                tile = preprocessing.normalize(cut_tile(pixels, top, left, preprocessing.size)[None])
                weights = rows.weights[top][:, None] * columns.weights[left]
                logits = predict(tile)[0, :, : rows.side, : columns.side]
                # A single channel is the log-odds of the second class.
                band[-len(logits) :, 1:, left - lefts[0] :][..., : columns.side] += logits * weights
            final_count = int(np.searchsorted(rows.upper, next_top))
            for start in range(emitted, final_count, block_height):
                span = slice(start, min(start + block_height, final_count))
                yield Block(span, stripe, columns.resample(rows.resample(band, 1, top - 1, span), 2, lefts[0], stripe))
            emitted, kept_count = final_count, 1 + rows.side - (next_top - top)
            band[:, :kept_count] = band[:, next_top - top :]
            band[:, kept_count:] = 0
