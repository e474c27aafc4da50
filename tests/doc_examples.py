"""The Python examples and the commands in the README and the manual."""

import re
import shlex
from pathlib import Path

from optional_packages import import_onnxruntime
from PIL import Image

import lamina
from lamina import nn, optim
from lamina.data import Preprocessing

ROOT = Path(__file__).parents[1]


def _find_code_blocks(language):
    return {
        page.name: blocks
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        if (blocks := re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
    }


EXAMPLES = _find_code_blocks("python")
# The arguments of each `lamina` command, without a launcher before it, or a redirection or a comment after it.
COMMANDS = {
    page: [shlex.split(line) for line in re.findall(r"(?:^| )lamina ([^#>|\n]+)", "".join(blocks), re.M)]
    for page, blocks in _find_code_blocks("sh").items()
}


def needs_the_hub_or_torch(page):
    pattern = r"pretrained=True|safetensors\.torch|load\(\"resnet|torch\.compile\("
    return any(re.search(pattern, block) for block in EXAMPLES[page])


def run_examples(page):
    """Runs a page's examples in turn, among the files that they mention, in the current directory."""
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    classifier = lamina.Classifier(net, ["cat", "dog"], Preprocessing(size=(32, 32), mean=(0.5,), std=(0.25,)))
    for directory in ("inbox", "runs/birds"):
        Path(directory).mkdir(parents=True)
    for name in ("photo.jpg", "inbox/photo.jpg"):
        Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 20).convert("RGB").save(name)
    classifier.save("runs/birds/model.safetensors")
    names = {"optimizer": optim.SGD(net.parameters())}
    # ONNX examples come last, so that the others run where ONNX Runtime is absent.
    for block in sorted(EXAMPLES[page], key=lambda block: "onnx" in block):
        if "onnx" in block:
            import_onnxruntime()
            classifier.export("pets.onnx")
        exec(compile(block, page, "exec"), names)
    return names
