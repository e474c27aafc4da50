"""Size limits of the readers. Input that exceeds one is refused before memory is allocated for it."""

from pathlib import Path

from lamina.errors import DataError

MAX_PIXELS = 256_000_000
"""Per image, over all pages of a stack. A 200-megapixel phone photo passes."""
MAX_CHANNELS = 64
MAX_VALUE = 1e30
"""The magnitude of a float pixel. Sums and differences of such values still fit float32."""
MAX_SIDE = 8192
"""The height or width of a network's input."""
MAX_DOWNSCALE = 64
"""The factor by which images are reduced for segmentation."""
MAX_ARRAY_BYTES = 8 << 30
"""The uncompressed size of data that is loaded into memory, such as an IDX, CIFAR, npz or pixel CSV file."""
MAX_LINE_LENGTH = 4 << 20
"""Characters in one line of a CSV file."""
MAX_COLUMNS = 1000
"""Columns in a labels table."""
MAX_DEPTH = 32
"""The nesting depth of directories."""


def check_byte_count(count: int, path: Path) -> None:
    """Raises if `count`, the uncompressed size of `path`, exceeds `MAX_ARRAY_BYTES`."""
    if count > MAX_ARRAY_BYTES:
        raise DataError(
            f"{path} unpacks to {count:,} bytes, past the limit of {MAX_ARRAY_BYTES:,}. "
            "If it is not damaged, store the images as files in class directories."
        )


def check_pixel_count(count: int) -> None:
    """Raises if `count` exceeds `MAX_PIXELS`. The decoder adds the image's name."""
    if count > MAX_PIXELS:
        raise DataError(f"it has {count:,} pixels, past the limit of {MAX_PIXELS:,}. Shrink it or cut it into tiles")
