"""The one image decoder: any file, bytes, Pillow image or array becomes upright, opaque pixels."""

import errno
import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from lamina.data.formats import open_image, raised_pixel_limit, repair_file
from lamina.data.image_ops import (
    DecodedImage,
    Size,
    apply_color_key,
    composite_array,
    composite_image,
    convert_channels,
    get_image_size,
    to_array,
)
from lamina.data.intensity import Window, convert_to_uint8, validate_window
from lamina.data.limits import MAX_CHANNELS, MAX_PIXELS, MAX_VALUE
from lamina.data.samples import Array, ImageLike
from lamina.data.tiff import apply_tags, decode_tiff, is_exact_in_pillow, list_pages, stack_pages
from lamina.errors import DataError, SettingsError

_TAG = ExifTags.Base
_REDUCTION_KEY = "lamina.reduction"
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WIDE_PNG_LAYOUTS = ("RGB;16B", "RGBA;16B", "LA;16B")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DECODER_BYTES_PER_PIXEL = 12
_MEMORY_FAILURE = re.compile(r"out of memory|memory allocation|insufficient memory", re.IGNORECASE)
_UNSUPPORTED_FEATURE = re.compile(r"cannot handle|not supported|unsupported|not implemented|limit", re.IGNORECASE)


def read_image(
    image: ImageLike, *, channels: int | None = 3, deep: bool = False, window: Window | None = None
) -> Array:
    """Decodes a path, bytes, open file, Pillow image or array to upright `uint8` height x width x RGB.

    `channels=1` gives gray, and `None` what the file holds, such as a TIFF stack's pages. `window` gives the values
    of a 16-bit or float image that are black and white: by default 0 and 65535, or 0 and 1. `deep=True` keeps such
    values as they are.
    """
    if deep and window is not None:
        raise SettingsError("window scales to 8 bits, and deep=True keeps the values. Pass only one of them.")
    image, name = read_if_stream(image), describe_source(image)
    decoded = decode_image(image)
    with report_memory_error(image):
        if window is not None:
            window = validate_window(window)
        elif isinstance(decoded, np.ndarray) and decoded.dtype == np.uint16:
            window = (0, 65535)
        if not deep:
            decoded = convert_to_uint8(decoded, name, window, is_file=is_encoded(image))
        pixels = to_array(convert_channels(decoded, channels, name) if channels else decoded)
        return np.array(pixels.view(pixels.dtype.str))  # The view drops the dtype's metadata.


def is_encoded(image: object) -> bool:
    """Whether `image` is a file or its contents, rather than pixels in memory."""
    return isinstance(image, str | os.PathLike | bytes | bytearray)


def read_if_stream(image: Any) -> Any:
    """Returns the contents of an open file, such as an upload, and any other `image` unchanged."""
    return image.read() if hasattr(image, "read") else image


def describe_source(image: object) -> str:
    """Returns the name of `image` in messages."""
    return os.fspath(image) if isinstance(image, str | os.PathLike) else "the image"


@contextmanager
def report_memory_error(image: object) -> Iterator[None]:
    """Turns a MemoryError into a DataError that names `image`."""
    try:
        yield
    except MemoryError as error:
        raise make_read_error(image, error) from error


def make_read_error(image: object, error: Exception) -> DataError:
    return DataError(f"Cannot read {describe_source(image)}: {_explain_failure(error)}.")


def decode_image(image: ImageLike, min_side: int | None = None) -> DecodedImage:
    """The image at its own bit depth, as a masked array if it declares no-data pixels.

    A large JPEG may be decoded at a reduced size, which is faster, but not below `min_side`.
    """
    try:
        if isinstance(image, Image.Image):
            with raised_pixel_limit:
                return _decode_pillow(image)
        if isinstance(image, bytes | bytearray):
            return _decode_or_repair(io.BytesIO(image), min_side)
        if isinstance(image, str | os.PathLike):
            with _open_file(Path(image)) as stream:
                return _decode_or_repair(stream, min_side)
        return _decode_array(image if isinstance(image, np.ndarray) and hasattr(image, "mask") else np.asarray(image))
    except Exception as error:  # Pillow's plugins raise nearly every type on damaged bytes.
        raise make_read_error(image, error) from error


def _open_file(path: Path) -> IO[bytes]:
    if path.is_file():
        return path.open("rb")
    if path.is_dir():
        os.scandir(path).close()  # Raises for an unreadable directory, which `find_images` yields.
        raise DataError("it is a directory. Name one image in it")
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        path.stat()  # Raises the errors that `is_file` swallows.
    raise DataError("there is no such file. Check the path")


def _explain_failure(error: Exception) -> str:
    if isinstance(error, DataError):
        return str(error)
    if isinstance(error, MemoryError) or _MEMORY_FAILURE.search(str(error)):
        return "there is not enough memory for its pixels. Raise the memory limit, use fewer threads, or shrink it"
    if isinstance(error, PermissionError):
        return "permission is denied. Check who owns it"
    if isinstance(error, Image.DecompressionBombError):
        return f"its size is past the limit of {MAX_PIXELS:,} pixels. Shrink it or cut it into tiles"
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # A damaged offset gives EINVAL.
        return f"the operating system reports: {error.strerror}. Check the file system and the process's limits"
    if isinstance(error, ImportError | NotImplementedError) or _UNSUPPORTED_FEATURE.search(str(error)):
        return f"the decoder does not support it ({error}). Save it again as PNG or JPEG"
    if "could not create decoder" in str(error):  # libwebp gives no cause.
        return "it is incomplete, or there is not enough memory for it. Replace it, or raise the memory limit"
    return f"it is damaged ({error}). Replace or remove it"


def get_full_size(image: DecodedImage) -> Size:
    """The upright height and width of a decoded image, before any reduced JPEG decoding."""
    reduction = image.info.get(_REDUCTION_KEY, 1) if isinstance(image, Image.Image) else 1
    height, width = get_image_size(image)
    return round(height * reduction), round(width * reduction)


def to_channels_last(images: Array) -> Array:
    """A batch as N x height x width x channels. Of the two axes that could be channels, the shorter one is."""
    if images.ndim == 3:
        return images[..., None]
    first, last = images.shape[1], images.shape[3]
    return images.transpose(0, 2, 3, 1) if first < last and last != 3 else images


def _decode_array(pixels: Array) -> Array:
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "buif":
        raise DataError(f"it is {pixels.dtype} of shape {pixels.shape}. Give numbers as height x width (x channels)")
    pixels = to_channels_last(pixels[None])[0]
    if pixels.shape[2] > MAX_CHANNELS:
        raise DataError(f"it has {pixels.shape[2]} channels, past the limit of {MAX_CHANNELS}. Give one image")
    return pixels * np.uint8(255) if pixels.dtype == bool else _validate_values(pixels)


def is_within_value_limit(pixels: Array) -> bool:
    """Returns False for NaN, and for floats so large that arithmetic on them would overflow."""
    return pixels.dtype.kind != "f" or -MAX_VALUE <= float(pixels.min()) <= float(pixels.max()) <= MAX_VALUE


def _validate_values(pixels: Array) -> Array:
    if hasattr(pixels, "mask"):
        pixels = _fill_no_data(pixels)
    if not is_within_value_limit(np.asarray(pixels)):
        raise DataError(
            f"it holds NaN, infinity or values past {MAX_VALUE:g}. Replace those values, or declare them as no-data"
        )
    return pixels if pixels.dtype.isnative else pixels.astype(pixels.dtype.newbyteorder("="))


def _fill_no_data(pixels: Any) -> Array:
    """Fills masked pixels with a finite value, for code that ignores the mask."""
    valid = pixels.compressed()
    filled: Array = pixels.filled(valid.min() if valid.size and pixels.dtype.kind != "u" else 0)
    return filled if valid.size == pixels.size else np.ma.MaskedArray(filled, pixels.mask)


def _decode_or_repair(stream: IO[bytes], min_side: int | None) -> DecodedImage:
    with raised_pixel_limit:
        try:
            return _decode_stream(stream, min_side)
        except DataError, MemoryError, Image.DecompressionBombError:
            raise
        except Exception:
            if (repaired := repair_file(stream)) is None:
                raise
        return _decode_stream(io.BytesIO(repaired), min_side)


def _decode_stream(stream: IO[bytes], min_side: int | None) -> DecodedImage:
    try:
        image = open_image(stream)
    except SyntaxError:
        stream.seek(0)
        if stream.read(4) not in _TIFF_SIGNATURES:
            raise
        return _decode_upright_tiff(stream)
    if isinstance(image, TiffImageFile) and not is_exact_in_pillow(image):
        return _decode_upright_tiff(stream)
    layout = str(image.tile[0].args) if image.format == "PNG" and image.tile else ""  # in Pillow's notation
    if layout in _WIDE_PNG_LAYOUTS:
        return _decode_wide_png(stream, layout, image.info.get("transparency"))
    if layout in ("L;2", "L;4") and "transparency" in image.info:
        # Pillow scales such pixels to 8 bits but not the transparent value.
        max_value = 2 ** int(layout[-1]) - 1
        image.info["transparency"] = (image.info["transparency"] & max_value) * (255 // max_value)
    width, height = image.size
    if min_side:
        image.draft(None, (min_side, min_side))
    image.info[_REDUCTION_KEY] = width / image.width
    try:
        return _decode_pillow(image)
    except OSError, RuntimeError:
        # Native decoders report a failed allocation as a broken stream. This raises MemoryError in that case.
        np.empty(width * height * _DECODER_BYTES_PER_PIXEL, np.uint8)
        raise


def _decode_upright_tiff(stream: IO[bytes]) -> Array:
    pixels, orientation = decode_tiff(stream)
    if not pixels.size:
        raise DataError("it has no pixels. Replace or remove it")
    return _validate_values(orient_array(pixels, orientation))


def orient_array(pixels: Array, orientation: int) -> Array:
    """Returns the upright view of `pixels` that are stored with an EXIF `orientation`."""
    if 5 <= orientation <= 8:
        pixels = pixels.swapaxes(0, 1)
    row_step, column_step = (-1 if orientation in reversing else 1 for reversing in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return pixels[::row_step, ::column_step]


def _decode_pillow(image: Image.Image) -> DecodedImage:
    if not image.width or not image.height:
        raise DataError("it has no pixels. Replace or remove it")
    if not isinstance(image, TiffImageFile) or len(indices := list_pages(image)) == 1:
        return _decode_page(image)
    current_index, pages = image.tell(), []
    for index in indices:
        image.seek(index)
        page = _decode_page(image)
        pages.append(page if isinstance(page, np.ndarray) else to_array(page))
    image.seek(current_index)
    return stack_pages(pages)


def read_orientation(image: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8."""
    try:
        orientation = image.getexif().get(_TAG.Orientation, 1)
        return int(orientation) if orientation in _EXIF_TRANSPOSES else 1
    except SyntaxError, ValueError, TypeError, LookupError, OSError, OverflowError, struct.error:
        return 1  # Malformed EXIF gives no orientation, as in image viewers.


def apply_orientation(image: Image.Image) -> Image.Image:
    image.load()  # Pillow applies a TIFF's orientation here.
    transpose = _EXIF_TRANSPOSES.get(read_orientation(image))
    return image if transpose is None else image.transpose(transpose)


def _decode_page(source: Image.Image) -> DecodedImage:
    image = apply_orientation(source)
    if image.mode[0] in "IF":
        pixels = np.asarray(image)[..., None]
        if isinstance(source, TiffImageFile):
            return _validate_values(apply_tags(pixels, source))
        pixels = _validate_values(pixels)
        if image.mode == "I" and source.format == "PPM":
            pixels = pixels.astype(np.uint16)
        key = image.info.get("transparency")
        return pixels if key is None else apply_color_key(pixels, key)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        image = composite_image(image)
    return image if image.mode == mode else image.convert(mode)


def _decode_wide_png(stream: IO[bytes], layout: str, key: object) -> Array:
    """Pillow keeps one byte of each 16-bit color sample. Decoding again in the other byte order gives the second."""

    def unpack_samples(layout: str) -> Array:
        image = open_image(stream)
        image.tile = [tile._replace(args=layout) for tile in image.tile]
        return np.asarray(apply_orientation(image))

    if layout == "LA;16B":
        pixels = unpack_samples("RGBA").view(">u2").astype(np.uint16)
    else:
        pixels = unpack_samples(layout).astype(np.uint16) << 8 | unpack_samples(layout[:-1] + "L")
    if "A" in layout:
        return composite_array(pixels)
    return pixels if key is None else apply_color_key(pixels, key)
