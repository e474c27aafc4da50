import pytest
import torch
from doc_examples import COMMANDS, EXAMPLES, needs_the_hub_or_torch, run_examples
from optional_packages import import_onnxruntime
from PIL import Image

import lamina
from lamina.cli import main


@pytest.mark.parametrize("page", [page for page in EXAMPLES if needs_the_hub_or_torch(page)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.nn.Linear(2, 3).state_dict(), "weights.pt")
    if page == "models.md":
        lamina.save(lamina.models.create("resnet50").state_dict(), "weights.safetensors")
    assert run_examples(page).keys() > {"optimizer", "__builtins__"}


def test_the_readmes_commands_run_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, count in ("photos", 6), ("test-photos", 1), ("new-photos", 1):
        for colour in "red", "blue":
            (tmp_path / directory / colour).mkdir(parents=True)
            for number in range(count):
                photo = Image.blend(
                    Image.new("RGB", (64, 64), colour), Image.effect_noise((64, 64), 60).convert("RGB"), 0.5
                )
                photo.save(f"{directory}/{colour}/{number}.jpg")
    photo.save("photo.jpg")
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name}\n" for path in tmp_path.glob("photos/*/*.jpg")]
    (tmp_path / "labels.csv").write_text("".join(["file,label\n", *rows]))
    for arguments in sorted(COMMANDS["README.md"], key=lambda arguments: arguments[0] == "export"):
        if arguments[0] == "export":  # last, so that the other commands run without ONNX Runtime
            import_onnxruntime()
        if {"--device", "cuda"}.isdisjoint(arguments):
            with pytest.raises(SystemExit) as ended:
                main(arguments)
            assert not ended.value.code, arguments
    assert (tmp_path / "photos.onnx").exists()
