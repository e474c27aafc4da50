"""Imports the files of both of PyTorch's exporters."""

import warnings

import onnx_networks
import pytest
import timm
import torch
import torchvision
from onnx_cases import assert_outputs_close, make_random

import lamina
from lamina.capture.tracer import flatten_result

NETWORKS = [onnx_networks.Classifier, onnx_networks.Segmenter, onnx_networks.Detector]
PUBLISHED_NETWORKS = {
    "shufflenet": torchvision.models.shufflenet_v2_x0_5,
    "lraspp": lambda: torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
    "nfnet": lambda: timm.create_model("test_nfnet"),
    "convnext": lambda: timm.create_model("test_convnext"),
    "same padding": lambda: timm.create_model("tf_mobilenetv3_small_minimal_100"),
}


def assert_import_matches(build, path, shape, **options):
    """The example has batch size 1, and `shape` another."""
    torch.manual_seed(0)
    module, x = build().eval(), make_random(*shape)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(1, 3, 32, 32),), path, input_names=["x"], verbose=False, **options)
    expected = [output.detach().numpy() for output in flatten_result(module(torch.tensor(x)))]
    assert_outputs_close(flatten_result(lamina.freeze(lamina.onnx.load(path))(x)), expected)


@pytest.mark.parametrize("build", NETWORKS)
@pytest.mark.parametrize("options", [{"dynamo": False, "opset_version": 11}, {"dynamo": False}, {"dynamo": True}])
def test_a_file_with_fixed_shapes_runs_at_another_batch_size(build, options, tmp_path):
    assert_import_matches(build, tmp_path / "model.onnx", (3, 3, 32, 32), **options)


@pytest.mark.parametrize("build", NETWORKS)
def test_a_file_with_free_sizes_runs_at_another_size(build, tmp_path):
    dynamic_axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    assert_import_matches(build, tmp_path / "model.onnx", (2, 3, 24, 40), dynamo=False, dynamic_axes=dynamic_axes)


@pytest.mark.parametrize("name", PUBLISHED_NETWORKS)
def test_published_architectures_import(name, tmp_path):
    assert_import_matches(PUBLISHED_NETWORKS[name], tmp_path / "model.onnx", (2, 3, 32, 32), dynamo=False)
