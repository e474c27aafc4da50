"""End-to-end tests on realistic image directories, from training to the exported model."""

import json
import os
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from image_files import encode_image, make_random_pixels, write_file
from optional_packages import import_onnxruntime
from PIL import Image

import lamina

CLASS_NAMES = ("café 猫", "10")


def encode_photo(seed):
    mode, kind = [("RGB", "JPEG"), ("CMYK", "JPEG"), ("P", "GIF"), ("RGBA", "PNG"), ("1", "BMP"), ("L", "WEBP")][
        seed % 6
    ]
    malformed_exif = {"exif": b"Exif\0\0II*\0\xff\xff"} if kind == "JPEG" else {}
    return encode_image(
        Image.fromarray(make_random_pixels(seed, (9 + seed % 5, 12, 3))).convert(mode), kind, **malformed_exif
    )


def encode_12_bit_tiff(seed):
    return encode_image(make_random_pixels(seed, (12, 12), 4096, np.uint16), "TIFF")


def encode_tiff_stack(seed):
    first, *others = map(Image.fromarray, make_random_pixels(seed, (5, 12, 12)).astype(np.float32) - 99)
    return encode_image(first, "TIFF", save_all=True, append_images=others)


def write_dataset(root, encode_file):
    for seed in range(16):
        split, form = ("Train", "NFC") if seed < 12 else ("VALID", "NFD")
        write_file(
            root / "unzipped" / split / unicodedata.normalize(form, CLASS_NAMES[seed // 2 % 2]) / f"{seed}.JPG",
            encode_file(seed),
        )
    for name in ".DS_Store", "10/._0.JPG", "10/Thumbs.db", "10/notes.txt", "__MACOSX/0.JPG":
        write_file(root / "unzipped/Train" / name, b"not an image")
    write_file(root / "unzipped/Train/10/cut.jpg", encode_file(0)[:100])
    return root


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize(
    ("encode_file", "channels"), [(encode_photo, 3), (encode_12_bit_tiff, 1), (encode_tiff_stack, 5)]
)
def test_all_inference_paths_agree(tmp_path, encode_file, channels):
    data = write_dataset(tmp_path / "my photos", encode_file)
    trained = lamina.train(data, width=4, epochs=1, out=tmp_path / "run", quiet=True)
    model = lamina.load(tmp_path / "run")
    assert model.classes == ["10", "café 猫"] and model.input_shape[0] == channels
    assert (model.preprocessing.window is None) == (encode_file is encode_photo)

    rows = model.predict(data)
    valid_rows = [row for row in rows if not row.error]
    assert (len(rows), len(valid_rows)) == (17, 16) and trained.predict(valid_rows[3].path) == valid_rows[3]
    evaluation = model.evaluate(data)
    assert (evaluation.images, len(evaluation.skipped)) == (4, 1)
    assert lamina.explain(model, valid_rows[0].path).probability == pytest.approx(valid_rows[0].probability, abs=1e-4)

    onnxruntime = import_onnxruntime()
    model.export(tmp_path / "model.onnx")
    pixels = np.stack([model.preprocessing.pixels(row.path) for row in valid_rows]) / model.preprocessing.white
    session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    (exported,) = session.run(["probabilities"], {"images": pixels.transpose(0, 3, 1, 2).astype(np.float32)})
    np.testing.assert_allclose(exported.max(1), [row.probability for row in valid_rows], atol=1e-4)


def test_a_terminal_with_a_narrow_encoding_loses_no_name(tmp_path):
    """Windows uses this encoding when the output is redirected."""
    command = [sys.executable, "-m", "lamina", "check", write_dataset(tmp_path, encode_photo)]
    options = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "capture_output": True, "check": True}
    process = subprocess.run(command, **options)
    assert "café \\u732b" in process.stdout.decode("cp1252") and not process.stderr
    assert json.loads(subprocess.run([*command, "--json"], **options).stdout)["classes"] == {"10": 8, "café 猫": 8}
