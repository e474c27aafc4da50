"""Intact pixels are decoded despite malformed metadata, and only corrupt files are reported as damaged."""

import io
import struct
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from image_files import encode_image, encode_png, make_random_pixels, write_file
from PIL import Image, ImageFile, PngImagePlugin

from lamina.data import read_image
from lamina.errors import DataError

PHOTO = make_random_pixels(0, (40, 56, 3))
JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_blocks": 2}]


def encode_tiff(pixels, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, pixels, **options)
    return stream.getvalue()


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("header", [b"XXXX\0\0\0\x08", b"MM\0*\xff\xff\xff\xff", b"MM\0+\0\0\0\x08"])
def test_malformed_exif_is_ignored(format, header):
    exif = Image.Exif()
    exif[0x010F] = "camera"
    content = encode_image(PHOTO, format, exif=exif, dpi=(72, 72))
    malformed = content.replace(exif.tobytes()[6:14], header)
    assert malformed != content
    np.testing.assert_array_equal(read_image(malformed), read_image(content))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_large_icc_profile_is_ignored(format):
    np.testing.assert_array_equal(
        read_image(encode_image(PHOTO, format, icc_profile=bytes(3 << 20))), read_image(encode_image(PHOTO, format))
    )


def test_png_with_large_text_keeps_its_orientation():
    text, exif = PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("comment", "x" * (2 << 20), zip=True)
    exif[0x0112] = 3
    np.testing.assert_array_equal(read_image(encode_image(PHOTO, pnginfo=text, exif=exif)), PHOTO[::-1, ::-1])


def test_png_needs_no_end_chunk():
    np.testing.assert_array_equal(read_image(encode_image(PHOTO)[:-12]), PHOTO)


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("trailer", [b"", b"\xff", bytes(99), b"\0\0\x01\x0a\xff\x05trailer"], ids=range(4))
def test_jpeg_needs_no_end_marker(options, trailer):
    content = encode_image(PHOTO, "JPEG", **options)
    np.testing.assert_array_equal(read_image(content[:-2] + trailer), read_image(content))


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_with_missing_pixels_is_damaged(options):
    content = encode_image(PHOTO, "JPEG", **options)
    marker_offsets = [offset for offset in range(3, len(content) - 8) if content[offset] == 0xFF]
    for length in [*marker_offsets, *range(50, len(content) - 8, 53)]:
        with pytest.raises(DataError, match="damaged"):
            read_image(content[:length])


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize(
    "options", [{}, {"byteorder": ">"}, {"compression": "lzw", "predictor": True}, {"tile": (16, 16), "bigtiff": True}]
)
def test_color_tiff_keeps_its_precision(planarconfig, dtype, options):
    pixels = make_random_pixels(0, (20, 36, 3), 65536, dtype)
    stored = pixels.transpose(2, 0, 1) if planarconfig == "separate" else pixels
    content = encode_tiff(stored, photometric="rgb", planarconfig=planarconfig, **options)
    np.testing.assert_array_equal(read_image(content, deep=True), pixels)


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "uint32", "float16", "float32", "float64"])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "zlib"}])
def test_gray_tiff_stack_keeps_its_values(dtype, options):
    pages = (make_random_pixels(0, (2, 6, 7), 200, int) - 100).astype(dtype)
    content = encode_tiff(pages, photometric="minisblack", **options)
    np.testing.assert_array_equal(read_image(content, channels=None, deep=True), pages.transpose(1, 2, 0))
    with pytest.raises(DataError, match="damaged"):
        read_image(content[: len(content) // 2], channels=None, deep=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_sixteen_bit_tiff_is_upright(orientation):
    options = {"photometric": "rgb", "extratags": [(274, "H", 1, orientation)]}
    expected = read_image(encode_tiff(PHOTO, **options))
    np.testing.assert_array_equal(read_image(encode_tiff(PHOTO * np.uint16(257), **options)), expected)


@pytest.mark.parametrize("hidden_level", [0, 255])
def test_white_shape_on_transparency_is_composited_on_black(hidden_level):
    alpha = np.zeros((8, 8), np.uint8)
    alpha[2:6, 3], alpha[2:6, 4] = 255, 128
    rgba = np.stack([np.where(alpha, 255, hidden_level).astype(np.uint8)] * 3 + [alpha], axis=2)
    wide_rows = [(row * np.uint16(257)).astype(">u2").tobytes() for row in rgba]
    files = [encode_image(rgba), encode_image(rgba[..., 2:].copy()), encode_image(rgba, "WEBP", lossless=True)]
    for content in [*files, encode_png(8, 8, 16, 6, wide_rows)]:
        np.testing.assert_array_equal(read_image(content)[..., 0], alpha)


def test_white_shape_with_a_dark_mark_stays_on_white():
    rgba = np.zeros((64, 64, 4), np.uint8)
    rgba[8:40, 8:40], rgba[20, 20, :3] = 255, 0
    assert np.argwhere(read_image(encode_image(rgba))[..., 0] < 255).tolist() == [[20, 20]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "AVIF", "TIFF", "WEBP"])
def test_pillow_pixel_limit_neither_applies_nor_changes(monkeypatch, format):
    content = encode_image(PHOTO, format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image(content).shape == PHOTO.shape
    assert Image.MAX_IMAGE_PIXELS == 100


def test_oversized_jpeg_is_past_the_limit():
    content = encode_image(PHOTO, "JPEG").replace(struct.pack(">2H", 40, 56), struct.pack(">2H", 60_000, 60_000), 1)
    with pytest.raises(DataError, match="past the limit of 256,000,000"):
        read_image(content)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (MemoryError(), "not enough memory"),
        (OSError("out of memory when reading image file"), "not enough memory"),
        (OSError(5, "Input/output error"), "Input/output error"),
    ],
)
def test_resource_failure_is_not_called_damage(tmp_path, monkeypatch, error, cause):
    def raise_error(image):
        raise error

    path = write_file(tmp_path / "large.png", encode_image(PHOTO))
    monkeypatch.setattr(ImageFile.ImageFile, "load", raise_error)
    with pytest.raises(DataError, match=rf"large\.png.*{cause}") as caught:
        read_image(path)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("options", [{}, {"predictor": True}, {"rowsperstrip": 7}, {"tile": (16, 16)}])
def test_lzw_tiffs_need_no_optional_codecs(options, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 2**16, (20, 30, 3), np.uint16)
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, photometric="rgb", compression="lzw", **options)
    code = "import sys; sys.modules['imagecodecs'] = None; import lamina; "
    code += "sys.stdout.buffer.write(lamina.read_image(sys.argv[1], deep=True).tobytes())"
    assert subprocess.check_output([sys.executable, "-c", code, path]) == pixels.tobytes()
