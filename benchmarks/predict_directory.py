"""Times `lamina predict` on a directory of JPEG photos beside threaded Pillow and ONNX Runtime, as whole processes.

python -m benchmarks.predict_directory FOLDER
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

BATCH = 16


def run_peer(model, directory):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])

    def load_pixels(path):
        photo = Image.open(path)
        photo.draft("RGB", (256, 256))
        # The central 224 pixels of the photo with its shorter side at 256.
        scaled = np.array(photo.size) * 256 // min(photo.size)
        corner = ((scaled - 224) / 2).round()
        box = [*(corner * photo.size / scaled), *((corner + 224) * photo.size / scaled)]
        return np.asarray(photo.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR, box)).transpose(2, 0, 1)

    paths = sorted(Path(directory).rglob("*.jpg"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        images = pool.map(load_pixels, paths)
        for first in range(0, len(paths), BATCH):
            chunk = paths[first : first + BATCH]
            batch = np.stack([next(images) for _ in chunk]).astype(np.float32) / 255
            for path, logits in zip(chunk, session.run(["logits"], {"images": batch})[0], strict=True):
                print(json.dumps({"path": str(path), "label": classes[logits.argmax()]}))


def time_labeling(*arguments):
    start = time.perf_counter()
    lines = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, check=True).stdout.splitlines()
    return {row["path"]: row["label"] for row in map(json.loads, lines)}, time.perf_counter() - start


def main(directory):
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "resnet18.onnx")
        subprocess.run([sys.executable, "-m", "lamina", "export", "resnet18", model], capture_output=True, check=True)
        ours, our_seconds = time_labeling("lamina", "predict", "resnet18", directory, "--json")
        theirs, their_seconds = time_labeling("benchmarks.predict_directory", model, directory)
    same = np.mean([ours[path] == label for path, label in theirs.items()])
    print(f"{len(ours):,} photos: {our_seconds:.1f} s, the peer {their_seconds:.1f} s; {same:.1%} of the labels agree")


if __name__ == "__main__":
    (main if len(sys.argv) == 2 else run_peer)(*sys.argv[1:])
