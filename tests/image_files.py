"""Small image files and binary data sets for tests."""

import gzip
import io
import struct
import zlib

import numpy as np
from PIL import Image


def make_random_pixels(seed, shape=(12, 16, 3), high=256, dtype=np.uint8):
    return np.random.default_rng(seed).integers(high, size=shape).astype(dtype)


def encode_image(image, format="PNG", **options):
    stream = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(stream, format, **options)
    return stream.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_images(root, *names):
    """A different PNG under each name, whatever its suffix."""
    return [write_file(root / name, encode_image(make_random_pixels(zlib.crc32(name.encode())))) for name in names]


def encode_png(width, height, depth, color_type, rows, transparent=None):
    """A PNG of a kind that Pillow cannot write, from the bytes of each row."""

    def encode_chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0))
    key = b"" if transparent is None else encode_chunk(b"tRNS", np.array(transparent, ">u2").tobytes())
    body = encode_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + key + body + encode_chunk(b"IEND", b"")


def encode_interleaved_tiff(pixels, *, photometric=2, extras=(), order="<", deflate=False):
    """A TIFF with interleaved samples, of a kind that Pillow cannot write."""
    height, width, samples = pixels.shape
    body = pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    body = zlib.compress(body) if deflate else body
    tags = {256: [width], 257: [height], 258: [8 * pixels.itemsize], 259: [8 if deflate else 1], 262: [photometric]}
    tags |= {273: [8], 277: [samples], 278: [height], 279: [len(body)]} | ({338: extras} if extras else {})
    body += b"\0" * (len(body) % 2)
    entries = [struct.pack(f"{order}HHI2H", tag, 3, len(values), *[*values, 0][:2]) for tag, values in tags.items()]
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + b"\0" * 4


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


def write_idx_set(directory, count=30, packed=True):
    """Returns the images and labels, which the two splits share."""
    images, labels = make_random_pixels(0, (count, 28, 28)), np.arange(count) % 10
    pack, suffix = (gzip.compress, ".gz") if packed else (bytes, "")
    for prefix in ("train", "t10k"):
        write_file(directory / f"{prefix}-images-idx3-ubyte{suffix}", pack(encode_idx(images)))
        write_file(directory / f"{prefix}-labels-idx1-ubyte{suffix}", pack(encode_idx(labels)))
    return images, labels


def write_cifar_set(directory, count=10):
    """Returns the NCHW images and the labels, which every batch shares."""
    images, labels = make_random_pixels(0, (count, 3, 32, 32)), np.arange(count, dtype=np.uint8) % 10
    for name in [f"data_batch_{number}.bin" for number in range(1, 6)] + ["test_batch.bin"]:
        write_file(directory / name, np.column_stack([labels, images.reshape(count, -1)]).tobytes())
    write_file(directory / "batches.meta.txt", "".join(f"kind{9 - label}\n" for label in range(10)).encode() + b"\n")
    return images, labels
