"""The tables, figures and verdicts of the analysis tools."""

import json
import math

import numpy as np
import pytest
from PIL import Image

import lamina
from lamina import analysis, nn
from lamina.analysis.diagnosis import LayerHealth
from lamina.cli import main
from lamina.data import Preprocessing
from lamina.errors import SettingsError


class GatedBlock(nn.Module):
    """Squeeze-and-excitation whose hidden units are all dead."""

    def __init__(self):
        super().__init__()
        self.conv, self.reduce, self.expand = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 1), nn.Conv2d(2, 4, 1)
        self.reduce.bias.data.fill_(-100)

    def forward(self, x):
        return self.conv(x * self.expand(self.reduce(x.mean((2, 3), keepdim=True)).relu()).sigmoid())


def make_sigmoid_stack(block_count):
    lamina.manual_seed(0)
    return nn.Sequential(
        *[layer for _ in range(block_count) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.Sigmoid())]
    )


def make_classifier():
    module = nn.Sequential(nn.Conv2d(3, 3, 1), nn.GlobalAvgPool2d(), nn.Flatten())
    module[0].weight.data.copy_(lamina.eye(3).reshape(3, 3, 1, 1))
    module[0].bias.data.zero_()
    return lamina.Classifier(module, ["red", "green", "blue"], Preprocessing(size=(8, 8), mean=(0.5,), std=(0.25,)))


IMAGES = [np.full((8, 8, 3), color, np.uint8) for color in [(250, 0, 150), (150, 250, 0)]]


def test_a_notebook_shows_the_escaped_table_the_verdict_and_the_figure():
    module = nn.Sequential()
    module.add_module("<b>", nn.Linear(4, 4))
    for result in lamina.summary(module, (4,)), lamina.diagnose(module, lamina.randn(8, 4)):
        page = result._repr_html_()
        assert "&lt;b&gt;" in page and "<b>" not in page and 'src="data:image/png;base64,iVBOR' in page
    assert "No problems found" in page


def test_stride_1_convolutions_are_equivariant_away_from_the_border():
    result = lamina.diagnose(make_sigmoid_stack(12), lamina.randn(8, 4, 12, 20), shifts=[1, 2])
    errors = [layer.shift_error[2] for layer in result.layers[::2]]
    # Convolution n sees 2n + 1 pixels, which fit in the 18 that the shift leaves up to n = 8.
    assert np.max(errors[:8]) < 0.005 and all(map(math.isnan, errors[8:]))
    json.dumps(result.to_dict(), allow_nan=False)
    assert "20 of 24 layers" in str(result) and "The worst 8 of 12" in str(result) and "not measured" in str(result)
    figure = result.figure()
    figure.draw_without_rendering()
    assert not any(figure.legends[0].get_window_extent().overlaps(axes.bbox) for axes in figure.axes)


def test_dead_gate_units_are_recorded_but_are_no_finding():
    result = lamina.diagnose(nn.Sequential(nn.Conv2d(4, 4, 1), GatedBlock()), lamina.randn(8, 4, 8, 8))
    assert [(units.dead, units.is_gate) for units in result.units if units.kind == "relu"] == [(1, True)]
    assert result.findings == []


def test_labels_that_a_shift_changes_are_a_finding_only_if_the_output_changes_much():
    def find_problems(error):
        return analysis.Diagnosis(100, (LayerHealth("head", 1, 1, {2: error}),), (), {2: 0.8}).findings

    assert not find_problems(0.2) and "changes the label of 20%" in find_problems(0.9)[0]


@pytest.mark.parametrize("depth", [1, 2, 9])
def test_a_summary_has_the_same_totals_at_every_depth(depth):
    full, merged = lamina.summary("resnet20"), lamina.summary("resnet20", depth=depth)
    assert all(getattr(full, cost) == getattr(merged, cost) for cost in ("parameters", "macs", "activation_bytes"))
    names = [layer.name for layer in merged.layers]
    assert ("layer2" in names, "layer2.0.conv1" in names) == (depth == 1, depth == 9)
    if depth == 1:
        expected = sum(layer.macs for layer in full.layers if layer.name.startswith("layer2."))
        assert merged.layers[names.index("layer2")].macs == expected


def test_a_depth_below_1_is_refused():
    with pytest.raises(SettingsError, match="depth must be at least 1"):
        lamina.summary("lenet", depth=0)


def test_tiles_are_numbered():
    figure = analysis.first_filters(nn.Sequential(nn.Conv2d(1, 5, 3)), (1, 8, 8)).figure()
    assert [text.get_text() for text in figure.axes[0].texts] == list("01234")


def test_explain_takes_several_images_and_names_the_runner_up():
    classifier = make_classifier()
    results = lamina.explain(classifier, IMAGES)
    assert [(result.label, result.runner_up) for result in results] == [("red", "blue"), ("green", "red")]
    assert results[0].runner_up_probability == pytest.approx(
        dict(classifier.predict(IMAGES[0], top_k=2).top)["blue"], abs=1e-5
    )
    assert "Evidence" in results.figure().axes[-1].get_ylabel()
    assert lamina.explain(classifier, IMAGES[0], label="green").format_labels()[1].startswith("most probable red")
    for images in [], IMAGES * 17:
        with pytest.raises(SettingsError, match="1 to 32 images"):
            lamina.explain(classifier, images)


def test_the_explain_command_lists_each_image_and_overwrites_none(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_classifier().save("model.safetensors")
    for name, image in zip(["a.png", "b.png"], IMAGES, strict=True):
        Image.fromarray(image).save(name)
    with pytest.raises(SystemExit):
        main(["explain", "model.safetensors", "a.png", "b.png", "--json"])
    output = json.loads(capsys.readouterr().out)
    assert [(entry["path"], entry["label"]) for entry in output["explanations"]] == [
        ("a.png", "red"),
        ("b.png", "green"),
    ]
    assert (tmp_path / output["figure"]).exists()
    with pytest.raises(SystemExit):
        main(["explain", "model.safetensors", "a.png", "b.png", "--out", "b.png"])
    assert "would overwrite" in capsys.readouterr().err
