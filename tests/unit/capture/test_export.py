import json

import numpy as np
import pytest
from classifier_cases import (
    BODIES,
    CLASSES,
    MULTI_INPUT_SPECS,
    MultiInput,
    compute_outputs,
    make_classifier,
    make_images,
    make_multi_inputs,
)
from optional_packages import import_onnxruntime

import lamina
from lamina import nn
from lamina.capture.graph import TensorSpec
from lamina.capture.tracer import capture_graph
from lamina.errors import ModelError
from lamina.ops import formula
from lamina.ops.matmul import LINEAR

onnxruntime = import_onnxruntime()

from lamina.onnx.exporter import builder, elementwise, export_graph  # noqa: E402


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def run_onnx(path, model, images):
    pixels = np.stack([model.preprocessing.pixels(image) for image in images]).transpose(0, 3, 1, 2)
    return onnxruntime.InferenceSession(path).run(None, {"images": pixels.astype(np.float32) / 255})


@pytest.mark.parametrize("name", BODIES)
def test_onnx_runtime_gives_the_same_logits_at_another_batch_size(name, path):
    model = make_classifier(name)
    assert model.export(path) < 1e-4
    expected = compute_outputs(model.module, np.stack([model.preprocessing(image) for image in make_images(7)]))
    np.testing.assert_allclose(run_onnx(path, model, make_images(7))[0], expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("extra_layers", [(), (nn.Softmax(1),), (nn.LogSoftmax(1),)])
def test_a_loaded_model_exports_the_probabilities_that_it_predicts(extra_layers, path):
    make_classifier("blocks", *extra_layers).save(path.with_suffix(".safetensors"))
    model = lamina.load(path.with_suffix(".safetensors"))
    model.export(path)
    predicted = [prediction.probability for prediction in model.predict(make_images(4))]
    np.testing.assert_allclose(run_onnx(path, model, make_images(4))[1].max(1), predicted, rtol=1e-4)


def test_class_names_and_resize_parameters_are_in_the_metadata(path):
    make_classifier().export(path)
    metadata = onnxruntime.InferenceSession(path).get_modelmeta()
    assert json.loads(metadata.custom_metadata_map["classes"]) == CLASSES
    preprocessing = json.loads(metadata.custom_metadata_map["preprocessing"])
    assert (preprocessing["size"], preprocessing["fit"], preprocessing["interpolation"]) == (
        [11, 14],
        "crop",
        "bilinear",
    )
    assert "central 11 x 14" in metadata.description


def test_every_scalar_function_has_an_export_rule():
    assert {
        *elementwise._ARITHMETIC,
        *elementwise._COMPARISONS,
        "where",
        "expm1",
        "log1p",
        "fmod",
    } == formula.NUMPY.keys()


def test_the_self_check_catches_an_injected_error(path, monkeypatch):
    monkeypatch.setitem(builder.RULES, LINEAR, lambda onnx, ctx: onnx("Gemm", *ctx.inputs[:2], transB=1))
    with pytest.raises(ModelError, match="Nothing was exported"):
        make_classifier().export(path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("background", ["black", "white"])
def test_the_graph_includes_the_inversion(background, path):
    preprocessing = lamina.data.Preprocessing((12, 10), 1, mean=(0.2,), std=(0.3,), background=background)
    model = lamina.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(120, 4)), CLASSES, preprocessing)
    model.export(path)
    images = np.full((3, 12, 10), 20, np.uint8)
    images[:2, 3:9, 4:6] = np.random.default_rng(0).integers(30, 200, (6, 2))
    images[1] = 255 - images[1]
    (logits,) = onnxruntime.InferenceSession(path).run(["logits"], {"images": images[:, None] / np.float32(255)})
    np.testing.assert_allclose(
        logits, compute_outputs(model.module, np.stack([preprocessing(image) for image in images])), atol=0.01
    )


def test_a_graph_with_several_inputs_and_outputs_is_exported():
    module, specs = MultiInput(), dict(zip(("x", "unused", "offsets", "mask"), MULTI_INPUT_SPECS, strict=True))
    graph, onnx = capture_graph(module, *MULTI_INPUT_SPECS, single_output=False), builder.Builder(specs)
    outputs = {
        onnx("Identity", name): TensorSpec((None,) * len(node.shape), node.dtype.name)
        for name, node in zip(export_graph(onnx, graph, list(specs)), graph.instantiate_outputs(1), strict=True)
    }
    session = onnxruntime.InferenceSession(onnx.build_model("test", outputs).SerializeToString())
    inputs = make_multi_inputs(7)
    module.assert_outputs_match(inputs, session.run(None, dict(zip(specs, inputs, strict=True))))
