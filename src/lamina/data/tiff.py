"""TIFF: stacks of pages, no-data values, and the sample layouts that Pillow would truncate or garble."""

import io
import math
from collections.abc import Sequence
from itertools import islice
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from lamina.data.image_ops import composite_array
from lamina.data.intensity import FULL_RANGE_UINT16
from lamina.data.limits import MAX_CHANNELS, MAX_VALUE, check_pixel_count
from lamina.data.samples import Array
from lamina.errors import DataError

if TYPE_CHECKING:
    from tifffile import TiffPage

_TAG = ExifTags.Base
_GDAL_NODATA = 42113
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = range(3)
_UNSPECIFIED, _PREMULTIPLIED = range(2)
_UNCOMPRESSED, _LZW = 1, 5
_MAX_PAGES = 2 * MAX_CHANNELS + 1  # Each channel may have a preview.


def is_exact_in_pillow(image: TiffImageFile) -> bool:
    """Whether Pillow decodes this page's samples without loss. Otherwise `decode_tiff` does."""
    tags = image.tag_v2
    bit_count = tags.get(_TAG.BitsPerSample, (1,))[0]
    if bit_count <= 8:
        return bool(tags.get(_TAG.SampleFormat, (1,))[0] == 1)
    if tags.get(_TAG.SamplesPerPixel, 1) > 1:
        return tags.get(_TAG.PhotometricInterpretation) not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB)
    return image.mode.startswith("I;16") or (image.mode == "F" and tags.prefix == b"II")


def list_pages(image: TiffImageFile) -> list[int]:
    """The indices of the pages that are not previews. Refuses pages of which Pillow would drop or garble channels."""
    current_index, indices, pixel_count = image.tell(), [], 0
    for index in range(_MAX_PAGES):
        try:
            image.seek(index)
        except EOFError:
            break
        tags = image.tag_v2
        if tags.get(_TAG.NewSubfileType, 0) & 1:
            continue
        indices.append(index)
        check_pixel_count(pixel_count := pixel_count + image.width * image.height)
        sample_count, extras = tags.get(_TAG.SamplesPerPixel, 1), tags.get(_TAG.ExtraSamples, ())
        if _UNSPECIFIED in extras or (image.mode == "RGBA" and not extras):
            raise _make_channel_error(sample_count)
        if tags.get(_TAG.PlanarConfiguration) == 2 and sample_count > 1 and tags[_TAG.BitsPerSample][0] > 8:
            raise DataError("Pillow garbles planar TIFFs of more than 8 bits. Pass the file's path, in RGB or gray")
    _check_page_count(len(indices))
    image.seek(current_index)
    return indices or [0]


def apply_tags(pixels: Array, image: TiffImageFile) -> Array:
    """Applies the tags that Pillow ignores in a gray page of more than 8 bits."""
    tags = image.tag_v2
    mask = _find_no_data(pixels, tags.get(_GDAL_NODATA))
    if pixels.dtype.kind == "u":
        if tags.get(_TAG.BitsPerSample) == (12,):
            pixels = (pixels << 4 | pixels >> 8).view(FULL_RANGE_UINT16)
        if tags.get(_TAG.PhotometricInterpretation) == _MIN_IS_WHITE:
            pixels = ~pixels
    return pixels if mask is None else np.ma.MaskedArray(pixels, mask)


def stack_pages(pages: Sequence[Array]) -> Array:
    """Gray pages as the channels of one image."""
    if len(pages) == 1:
        return pages[0]
    if pages[0].shape[2] > 1 or len({(page.shape, page.dtype) for page in pages}) > 1:
        raise DataError(f"it is a stack of {len(pages)} color or dissimilar pages. Save each page as a file")
    is_masked = any(hasattr(page, "mask") for page in pages)
    return np.asanyarray((np.ma.concatenate if is_masked else np.concatenate)(pages, axis=2))


def _decompress_lzw(data: bytes, size: int) -> bytes:
    """Has Pillow's libtiff decode the `size` bytes of one segment, as the only row of a gray image."""
    directory = ImageFileDirectory_v2()
    directory.update({_TAG.ImageWidth: size, _TAG.ImageLength: 1, _TAG.BitsPerSample: 8, _TAG.Compression: _LZW})
    directory.update({_TAG.PhotometricInterpretation: 1, _TAG.StripOffsets: 0, _TAG.StripByteCounts: len(data)})
    stream = io.BytesIO()
    directory.save(stream)
    return TiffImageFile(io.BytesIO(stream.getvalue() + data)).tobytes()


def _read_planes(page: TiffPage) -> Array:
    """tifffile's own LZW decoder is in imagecodecs, which would add 85 MB to the installation."""
    from tifffile import TIFF

    has_decompressor = page.compression == _LZW or page.compression in TIFF.DECOMPRESSORS
    if not has_decompressor or page.predictor not in TIFF.UNPREDICTORS:
        raise DataError("its compression needs another package. Run `pip install imagecodecs`")
    if page.compression != _LZW:
        return page.asarray(squeeze=False, maxworkers=1)
    page.compression, planes = _UNCOMPRESSED, np.zeros(page.shaped, page.dtype)
    for data, index in page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts):
        _, (plane, _, top, left, _), (_, height, width, sample_count) = page.decode(None, index)
        if isinstance(data, bytes):  # else the segment is absent, and stays zero
            size = height * math.ceil(width * sample_count * page.bitspersample / 8)
            segment: Any = page.decode(_decompress_lzw(data, size), index)[0]
            target = planes[plane, 0, top : top + height, left : left + width]
            target[...] = segment[0, : target.shape[0], : target.shape[1]]
    return planes


def decode_tiff(stream: IO[bytes]) -> tuple[Array, int]:
    """Returns height x width x channels pixels, with no-data pixels masked, and the orientation tag."""
    import tifffile

    stream.seek(0)
    with tifffile.TiffFile(stream, name="image.tif") as file:
        pages = [page.aspage() for page in islice(file.pages, _MAX_PAGES)]
        pages = [page for page in pages if not page.is_reduced and not page.is_mask]
        if not pages:
            raise ValueError("no image directory")
        _check_page_count(len(pages))
        # tifffile stops at a broken link to the next page, which would silently drop channels.
        stream.seek(file.pages.next_page_offset or 0)
        if any(stream.read(file.tiff.offsetsize)):
            raise ValueError("the list of pages is truncated")
        check_pixel_count(sum(page.imagewidth * page.imagelength * page.imagedepth for page in pages))
        return stack_pages([_decode_page(page) for page in pages]), int(pages[0].tags.valueof(_TAG.Orientation, 1))


def _decode_page(page: TiffPage) -> Array:
    photometric, extras = page.photometric if _TAG.PhotometricInterpretation in page.tags else 1, page.extrasamples
    if page.dtype is None or page.dtype.kind not in "uif" or page.imagedepth > 1 or photometric > _RGB:
        raise DataError(
            f"it is an unsupported kind of TIFF ({page.dtype} of shape {page.shape}, photometric interpretation "
            f"{int(photometric)}). Save it as gray or RGB"
        )
    color_count = 3 if photometric == _RGB else 1
    if _UNSPECIFIED in extras or len(extras) > 1 or page.samplesperpixel != color_count + len(extras):
        raise _make_channel_error(page.samplesperpixel)
    if page.is_tiled:
        check_pixel_count(page.tilewidth * page.tilelength * page.tiledepth)
    # The axes are planes, depth, height, width and interleaved samples.
    planes = _read_planes(page)[:, 0]
    pixels: Array = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    mask = _find_no_data(pixels, page.tags.valueof(_GDAL_NODATA))
    if pixels.dtype.kind == "u" and photometric == _MIN_IS_WHITE:
        pixels[..., 0] = 2**page.bitspersample - 1 - pixels[..., 0]
    if pixels.dtype == np.uint16 and page.bitspersample < 16:
        pixels = np.rint(pixels * (65535 / (2**page.bitspersample - 1))).astype(FULL_RANGE_UINT16)
    if extras:
        return composite_array(pixels, premultiplied=extras[0] == _PREMULTIPLIED)
    return pixels if mask is None else np.ma.MaskedArray(pixels, mask)


def _find_no_data(pixels: Array, declared: str | None) -> Array | None:
    """The mask of the pixels that have the value of GDAL's no-data tag."""
    if declared is None:
        return None
    try:
        value = float(declared)
    except ValueError:
        raise DataError(f"its no-data value, {declared!r:.40}, is not a number. Correct the tag") from None
    if pixels.dtype.kind != "f":
        return np.asarray(pixels == value)
    with np.errstate(over="ignore", invalid="ignore"):
        # Some writers round the text of float32's lowest value to six digits.
        return np.isclose(pixels, value, rtol=1e-5 if abs(value) > MAX_VALUE else 0, atol=0, equal_nan=True)


def _check_page_count(page_count: int) -> None:
    if page_count > MAX_CHANNELS:
        raise DataError(f"it is a stack of more than {MAX_CHANNELS} pages, the limit. Split it")


def _make_channel_error(sample_count: int) -> DataError:
    return DataError(
        f"it has {sample_count} channels that are not plain color and alpha. "
        "Save each channel as a page, or pass the images as an array"
    )
