"""The installed torchvision's model sources, with `torch` imported as lamina, compute what they do in PyTorch."""

import builtins
import importlib
import importlib.util
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

import lamina
from lamina.backends.reference import ReferencePlan
from lamina.core import scheduler

PACKAGE = "torchvision_on_lamina"
SOURCE_DIRECTORY = Path(torchvision.__file__).parent
# The rest of torchvision, from which they take only weight metadata and logging, stays on PyTorch.
MODEL_CODE = ("models", "ops.misc", "ops.stochastic_depth")
SEGMENTATION = {"weights_backbone": None, "num_classes": 3}
SWIN = {"patch_size": [4, 4], "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": [3, 3]}


def build_vision_transformer(module):
    model = module.VisionTransformer(16, 4, 2, 2, 8, 16)
    module.nn.init.normal_(model.heads.head.weight)  # it starts as zeros
    return model


# By module and variant: the image size, and a function of the module that builds a small model.
MODELS = {
    "alexnet": (64, lambda m: m.alexnet(num_classes=5)),
    "convnext": (16, lambda m: m.ConvNeXt([m.CNBlockConfig(8, 16, 2), m.CNBlockConfig(16, None, 1)], 0.1, 1.0)),
    "densenet": (32, lambda m: m.DenseNet(4, (2, 2), 8, memory_efficient=True)),
    "efficientnet": (
        16,
        lambda m: m.EfficientNet([m.FusedMBConvConfig(2, 3, 1, 8, 8, 1), m.MBConvConfig(2, 5, 2, 8, 16, 2)], 0.2),
    ),
    "googlenet": (32, lambda m: m.GoogLeNet(5, aux_logits=False, init_weights=True)),
    "inception": (75, lambda m: m.Inception3(5, aux_logits=False, init_weights=False)),
    "maxvit": (32, lambda m: m.MaxVit((32, 32), 8, 2, [8, 16], [1, 1], 4, 0.1)),
    "mnasnet": (32, lambda m: m.mnasnet0_5()),
    "mobilenetv2": (32, lambda m: m.mobilenet_v2(width_mult=0.25)),
    "mobilenetv3": (32, lambda m: m.mobilenet_v3_small()),
    "regnet": (32, lambda m: m.regnet_y_400mf()),
    "resnet": (32, lambda m: m.ResNet(m.Bottleneck, [1, 1, 1, 1], groups=2, width_per_group=8)),
    "shufflenetv2": (32, lambda m: m.shufflenet_v2_x0_5()),
    "squeezenet": (32, lambda m: m.squeezenet1_1()),
    "swin_transformer": (32, lambda m: m.SwinTransformer(**SWIN)),
    "swin_transformer v2": (
        32,
        lambda m: m.SwinTransformer(**SWIN, block=m.SwinTransformerBlockV2, downsample_layer=m.PatchMergingV2),
    ),
    "vgg": (16, lambda m: m.make_layers([8, "M", 16, "M"], batch_norm=True)),
    "vision_transformer": (16, build_vision_transformer),
    "segmentation.deeplabv3": (32, lambda m: m.deeplabv3_mobilenet_v3_large(**SEGMENTATION)),
    "segmentation.fcn": (16, lambda m: m.fcn_resnet50(**SEGMENTATION, aux_loss=True)),
    "segmentation.lraspp": (32, lambda m: m.lraspp_mobilenet_v3_large(**SEGMENTATION)),
}


def import_on_lamina(name, importer_globals=None, importer_locals=None, fromlist=(), level=0):
    """The `__import__` of the model sources."""
    name = importlib.util.resolve_name("." * level + name, importer_globals["__package__"])
    package, _, path = name.partition(".")
    if package == "torch":
        name = name.replace("torch", "lamina", 1)
    elif package in ("torchvision", PACKAGE):
        if path.startswith(MODEL_CODE) or path == "ops":
            return load_module(path)
        name = f"torchvision.{path}"
    return builtins.__import__(name, fromlist=fromlist)


def load_module(path):
    """Executes one file of torchvision. A package's `__init__.py` is skipped, as it imports every other model."""
    if path == "ops":
        return load_module("ops.stochastic_depth")
    if (name := f"{PACKAGE}.{path}") not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__package__ = name.rpartition(".")[0]
        module.__builtins__ = vars(builtins) | {"__import__": import_on_lamina}
        file = SOURCE_DIRECTORY.joinpath(*path.split(".")).with_suffix(".py")
        exec(compile(file.read_text("utf-8"), file, "exec"), vars(module))
    return sys.modules[name]


def compute_output_and_gradient(library, model, images):
    x = library.tensor(images, requires_grad=True)
    output = model.eval().requires_grad_(False)(x)
    output = output["out"] + output.get("aux", 0) if isinstance(output, dict) else output
    output.backward(library.tensor(np.random.default_rng(1).normal(size=output.shape).astype(np.float32)))
    return output.detach().numpy(), x.grad.numpy()


@pytest.fixture(autouse=True)
def use_reference_backend():
    """The subject is the API, and compiling a plan for each model would take most of the time."""
    with scheduler.use_backend(ReferencePlan):
        yield


@pytest.mark.parametrize("name", MODELS)
def test_a_model_source_computes_the_same(name):
    path, (size, build_model) = f"models.{name.split()[0]}", MODELS[name]
    torch.manual_seed(0)
    original, model = build_model(importlib.import_module(f"torchvision.{path}")), build_model(load_module(path))
    assert isinstance(model, lamina.nn.Module)
    model.load_state_dict(original.state_dict())
    images = np.random.default_rng(0).normal(size=(1, 3, size, size)).astype(np.float32)
    results = compute_output_and_gradient(lamina, model, images), compute_output_and_gradient(torch, original, images)
    for actual, expected in zip(*results, strict=True):
        scale = np.abs(expected).max()
        assert scale > 0 and np.linalg.norm((actual - expected) / scale) <= 1e-2 * np.linalg.norm(expected / scale)
