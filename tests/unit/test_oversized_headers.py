"""Small files whose headers declare huge sizes are handled within memory and CPU time limits."""

import copy
import gzip
import io
import json
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from classifier_cases import make_classifier
from image_files import encode_idx, encode_png, write_file, write_images

from lamina.core import safetensors_io

LIMITED_SCRIPT = """
import json, pathlib, resource, sys
from lamina.classifier import load
from lamina.data import open_data, read_image
from lamina.errors import LaminaError

pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 300_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for name in sys.argv[1:]:
    try:
        {".safetensors": load, ".png": read_image}.get(pathlib.Path(name).suffix, open_data)(name)
        print(json.dumps("accepted"))
    except LaminaError as error:
        print(json.dumps(str(error)))
"""


def encode_oversized_npz(**shapes):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, (kind, shape) in {"images": ("u1", (1, 1, 1)), "labels": ("u1", (1,)), **shapes}.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, {"descr": kind, "fortran_order": False, "shape": shape})
                member.write(b"\0")
    return stream.getvalue()


def encode_safetensors_header(header, length=None):
    text = json.dumps(header).encode()
    return struct.pack("<Q", length or len(text)) + text


def iter_data_cases(directory):
    write_images(directory, "a.png")
    write_file(directory / "train-labels-idx1-ubyte", encode_idx(np.arange(2)))
    for name, count, expected in ("ubyte", 2**32 - 1, "limit"), ("ubyte.gz", 10**7, "cut off"):
        content = bytes([0, 0, 8, 3]) + struct.pack(">3I", count, 28, 28)
        yield f"train-images-idx3-{name}", gzip.compress(content) if "gz" in name else content, expected
    yield "images.npz", encode_oversized_npz(images=("u1", (10**9, 999, 999))), "Cannot read"
    yield "labels.npz", encode_oversized_npz(labels=("U0", (10**12,))), "labels.npz"
    yield "classes.npz", encode_oversized_npz(classes=("U0", (10**12,))), "classes.npz"
    yield "image.png", encode_png(10**5, 10**5, 8, 0, [b"\0"]), "limit"
    yield "line.csv", b"," * 5_000_000, "limit"
    yield "columns.csv", b"file,label" + b",x" * 1000 + b"\na.png,cat", "limit"
    yield "short rows.csv", b"file,label" + b",x" * 998 + b"\n" + b"a.png,cat\n" * 50_000, "accepted"
    yield "long label.csv", b"file,label\na.png," + b"x" * 100_000 + b"\n" + b"a.png,cat\n" * 5_000, "accepted"
    yield "header.safetensors", encode_safetensors_header({}, 2**60), "damaged"
    tensor = {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}
    yield "tensor.safetensors", encode_safetensors_header({"weight": tensor}), "damaged"


def iter_model_cases(file):
    make_classifier().save(file)
    stored = safetensors_io.read_file(file, {})

    def nest_calls(record):
        for _ in range(200):
            record["network"]["call"] = {**record["network"]["call"], "body": [record["network"]["call"]]}

    def get_conv_attributes(record):
        return next(step for step in record["network"]["steps"] if step["op"] == "conv")["attrs"]

    changes = {
        "padding": lambda record: get_conv_attributes(record).update(before=[10**6, 10**6]),
        "input": lambda record: record["preprocessing"].update(size=[8192, 8192], channels=64, mean=[0], std=[1]),
        "steps": lambda record: record["network"]["steps"].extend([0] * 200_000),
        "nesting": nest_calls,
    }
    for name, change in changes.items():
        change(record := copy.deepcopy(stored.record))
        safetensors_io.write_file(file, stored.kind, stored.version, stored.arrays, record)
        yield f"{name}.safetensors", file.read_bytes(), "limit"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_under_a_memory_limit(tmp_path):
    cases = [*iter_data_cases(tmp_path), *iter_model_cases(tmp_path / "model.safetensors")]
    paths = [write_file(tmp_path / name, content) for name, content, _ in cases]
    with (sparse := tmp_path / "data_batch_1.bin").open("wb") as file:
        file.truncate(3073 * 3_000_000)
    process = subprocess.run(
        [sys.executable, "-c", LIMITED_SCRIPT, *paths, sparse], capture_output=True, text=True, timeout=300
    )
    sparse.unlink()
    assert process.returncode == 0, process.stderr
    outcomes = [json.loads(line) for line in process.stdout.splitlines()]
    for outcome, expected in zip(outcomes, [expected for *_, expected in cases] + ["limit"], strict=True):
        assert expected in outcome.replace(str(tmp_path), ""), outcome
