"""Recognizes and opens image files by content, and repairs those whose pixels are intact."""

import functools
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from PIL import Image, ImageFile

from lamina.concurrency import ForkSafeLock
from lamina.data.limits import MAX_PIXELS, check_pixel_count
from lamina.errors import DataError

# Pillow knows more formats, but some of them run other programs, and others match almost any bytes.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000")
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
}
_JPEG_SIGNATURE, _PNG_SIGNATURE = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_EXIF_ITEM = re.compile(rb"(infe.{8,10})Exif", re.DOTALL)
_START_OF_SCAN, _PROGRESSIVE_FRAME = 0xDA, 0xC2
_FRAME_MARKERS = (0xC0, 0xC1, _PROGRESSIVE_FRAME)
_TABLE_MARKERS = (0xC4, 0xDB, 0xDD)
_METADATA_MARKERS = (*range(0xE0, 0xF0), 0xFE)
# Within scan data, FF is followed by 00, or by D0 to D7 for a restart.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_END_OF_IMAGE = b"\xff\xd9"
_PADDING_BYTES = 64


def is_image_file(path: Path) -> bool:
    """True for an image's suffix, and for a JPEG, PNG or WebP under any other name."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                start = stream.read(12)
            return start.startswith((_JPEG_SIGNATURE, _PNG_SIGNATURE[:4])) or start[8:] == b"WEBP"
    return False


class _PillowLimit:
    """Pillow's pixel limit is global, and below lamina's. It is raised only while a thread is decoding."""

    def __init__(self) -> None:
        self._guard = ForkSafeLock()
        self._decoder_count = 0
        self._original: int | None = None

    def __enter__(self) -> None:
        with self._guard.lock:
            if not self._decoder_count:
                self._original = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = 2 * MAX_PIXELS  # AVIF is allowed half of this value.
            self._decoder_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._guard.lock:
            self._decoder_count -= 1
            if not self._decoder_count:
                Image.MAX_IMAGE_PIXELS = self._original


raised_pixel_limit = _PillowLimit()


def open_image(stream: IO[bytes]) -> ImageFile.ImageFile:
    """Reads the header only. Unlike `Image.open`, it keeps the cause of a failure."""
    _load_plugins()
    stream.seek(0)
    start = stream.read(16)
    for name in _FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(start) is True:
            stream.seek(0)
            try:
                image = factory(stream, "")
            except SyntaxError:
                if name in ("AVIF", "HEIF") and start[8:11] != b"avi":  # They share their first bytes.
                    continue
                raise
            check_pixel_count(image.width * image.height)
            return image
    if start[4:8] == b"ftyp" and start[8:11] in (b"hei", b"hev", b"mif", b"msf") and "HEIF" not in Image.OPEN:
        raise DataError("it is a HEIC photo. Install the reader with: pip install pillow-heif")
    problem = "it is damaged or not an image" if stream.seek(0, io.SEEK_END) else "it is empty"
    raise DataError(f"{problem}. Replace or remove it")


@functools.cache
def _load_plugins() -> None:
    from PIL import AvifImagePlugin, Jpeg2KImagePlugin, TiffImagePlugin, WebPImagePlugin  # noqa: F401

    Image.preinit()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()


def repair_file(stream: IO[bytes]) -> bytes | None:
    """A JPEG, PNG or AVIF without its metadata, or None for other formats or if pixels are missing.

    Pillow's `LOAD_TRUNCATED_IMAGES` is no substitute: it is global, and accepts files with missing pixels.
    """
    stream.seek(0)
    signature = stream.read(8)
    if signature.startswith(_JPEG_SIGNATURE):
        return _terminate_jpeg(signature + stream.read())
    if signature == _PNG_SIGNATURE:
        return signature + b"".join(_iterate_pixel_chunks(stream.read()))
    if signature[4:] == b"ftyp":
        # An item of unknown type is ignored. The container holds the orientation, so none is lost.
        content, count = _EXIF_ITEM.subn(rb"\1skip", signature + stream.read(), count=1)
        return content if count else None
    return None


def _iterate_pixel_chunks(content: bytes) -> Iterator[bytes]:
    """Leaves out profiles and text, for which Pillow has size limits."""
    offset = 0
    while len(kind := content[offset + 4 : offset + 8]) == 4 and kind != b"IEND":
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        is_exif = kind == b"eXIf" and zlib.crc32(content[offset + 4 : end - 4]).to_bytes(4) == content[end - 4 : end]
        if kind in _PNG_PIXEL_CHUNKS or is_exif:
            yield content[offset:end]
        offset = end


def _terminate_jpeg(content: bytes) -> bytes | None:
    """Puts an end marker after the last scan."""
    end = _find_last_scan_end(content)
    if end is None:
        return None
    body = content[:end].rstrip(b"\xff")
    # libjpeg pads a truncated scan silently. The scan is complete if bytes after it have no effect on the pixels.
    results = set()
    for filler in (b"\x00", b"\xa5"):
        padding = b"".join(filler * _PADDING_BYTES + bytes([0xFF, 0xD0 + index]) for index in range(8)) * 2
        results.add(hash(open_image(io.BytesIO(body + padding + _END_OF_IMAGE)).tobytes()))
    return body + _END_OF_IMAGE if len(results) == 1 else None


def _find_last_scan_end(content: bytes) -> int | None:
    """The offset after the scan that completes every coefficient of every component, if there is such a scan."""
    offset, is_progressive = 2, False
    missing: set[tuple[int, int]] = set()
    while match := _JPEG_MARKER.search(content, offset):
        marker, start = match[0][1], match.end()
        offset = start + int.from_bytes(content[start : start + 2])
        segment = content[start + 2 : offset]
        if marker in _FRAME_MARKERS:
            is_progressive = marker == _PROGRESSIVE_FRAME
            missing = {(component, index) for component in segment[6::3] for index in range(64)}
        elif marker == _START_OF_SCAN and offset <= len(content):
            first, last, precision = segment[-3:] if is_progressive else (0, 63, 0)
            if not precision & 15:
                missing -= {(component, index) for component in segment[1:-3:2] for index in range(first, last + 1)}
            if not missing:
                following = _JPEG_MARKER.search(content, offset)
                return following.start() if following else len(content)
        elif marker not in _TABLE_MARKERS and marker not in _METADATA_MARKERS:
            break
    return None
