"""Files that users pass on hold no account name, and export starts no telemetry."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from classifier_cases import make_classifier
from image_files import encode_image, make_random_pixels, write_file
from optional_packages import import_onnxruntime

import lamina
from lamina.data import Samples
from lamina.errors import ModelError
from lamina.report.redaction import make_redactor

# Prints the variable at the moment of the import, and stops before ONNX Runtime loads.
IMPORT_PROBE = """
import os, sys

class Finder:
    def find_spec(self, name, path, target=None):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
            sys.exit()

sys.meta_path.insert(0, Finder())
import lamina.tasks.onnx_export
"""


def test_telemetry_is_disabled_before_onnxruntime_is_imported():
    import_onnxruntime()
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    result = subprocess.run([sys.executable, "-c", IMPORT_PROBE], env=environment, capture_output=True, check=True)
    assert result.stdout.strip() == b"1"


@pytest.mark.parametrize(("version", "remedy"), [((3, 14), "Install it with"), ((3, 15), "under Python 3.14")])
def test_export_without_onnxruntime_names_a_remedy_for_this_python(version, remedy, tmp_path, monkeypatch):
    model = make_classifier()
    monkeypatch.setitem(sys.modules, "lamina.tasks.onnx_export", None)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=remedy):
        patch.setattr(sys, "version_info", version)
        model.export(tmp_path / "model.onnx")


def test_the_report_and_the_model_files_hold_no_parent_directory(tmp_path):
    data = tmp_path / "Jane Account" / "photos"
    for index in range(16):
        write_file(
            data / ("train" if index < 12 else "val") / "ab"[index % 2] / f"{index}.png",
            encode_image(make_random_pixels(index), "PNG"),
        )
    write_file(data / "train/a/broken.png", b"broken")
    write_file(data / "val/a/copy.png", (data / "train/a/0.png").read_bytes())
    model = lamina.train(data, width=4, epochs=1, out=data.parent / "run", quiet=True)
    report = (data.parent / "run/report.html").read_bytes()
    assert b"broken.png" in report
    assert b"Account" not in report + (data.parent / "run/model.safetensors").read_bytes()
    import_onnxruntime()
    model.export(data.parent / "model.onnx")
    assert b"Account" not in (data.parent / "model.onnx").read_bytes()


@pytest.mark.skipif(os.name == "nt", reason="POSIX paths")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/srv/j doe/photos/val/a/1.png = /srv/j doe/photos/train/b/2.png", "val/a/1.png = train/b/2.png"),
        (
            "fine-tuned from /mnt/jdoe/weights.safetensors; 3/4 frozen",
            "fine-tuned from weights.safetensors; 3/4 frozen",
        ),
        (r"Cannot read 'C:\Users\jdoe\1.png'.", "Cannot read '1.png'."),
    ],
)
def test_paths_are_made_relative(text, expected):
    paths = [Path("/srv/j doe/photos/val/a/1.png")]
    assert make_redactor(Samples(paths, np.arange(1), np.zeros(1, int), ("a",)), "photos")(text) == expected
