import numpy as np
import pytest

import lamina
from lamina import models, nn
from lamina.core import scheduler
from lamina.data import Preprocessing
from lamina.errors import CaptureError, ModelError, SettingsError
from lamina.nn import functional as F


@pytest.mark.parametrize(("name", "macs"), [("lenet", 416_520), ("vgg16", 15_470_264_320), ("resnet18", 1_814_073_344)])
def test_totals_need_no_arithmetic(name, macs):
    with scheduler.use_backend(lambda program: pytest.fail("A plan was made.")):
        summary = lamina.summary(name)
    assert (summary.macs, summary.parameters) == (macs, models.describe(name).parameters)


@pytest.mark.parametrize(("name", "layer", "field"), [("vgg16", "features.30", 212), ("resnet18", "layer4", 435)])
def test_receptive_fields_of_the_zoo(name, layer, field):
    summary = lamina.summary(name)[layer]
    assert (summary.receptive_field, summary.stride, summary.output_shape) == (field, 32, (512, 7, 7))
    assert summary.name == layer


class Branches(nn.Module):
    def __init__(self):
        self.near, self.far = nn.Conv2d(2, 3, 1), nn.Conv2d(2, 3, (3, 5), padding=(2, 4), dilation=2)
        self.weight = nn.Parameter(lamina.ones(4, 6, 3, 3))

    def forward(self, x):
        return F.conv2d(lamina.cat([self.near(x), self.far(x)], 1), self.weight, stride=2)


@pytest.mark.parametrize(
    "make_module",
    [
        Branches,
        lambda: nn.Sequential(nn.Conv2d(2, 2, 4, 2, 1), nn.AvgPool2d(3, 2, 1), nn.Conv2d(2, 2, 3, groups=2)),
        lambda: nn.Sequential(nn.ZeroPad2d(3), nn.Conv2d(2, 2, 3, 3), nn.BatchNorm2d(2), nn.Residual(nn.Identity())),
        lambda: nn.Sequential(nn.Conv2d(2, 2, 5, padding=2, padding_mode="reflect"), nn.AdaptiveAvgPool2d(10)),
    ],
)
def test_the_receptive_field_is_the_support_of_the_gradient(make_module):
    module, x = make_module().eval(), lamina.ones(1, 2, 40, 40, requires_grad=True)
    module(x)[0, 0, 4, 4].backward()
    touched = np.nonzero(abs(x.grad.numpy()).sum((0, 1)) > 1e-7)
    axis_fields = lamina.summary(module, (2, 40, 40))["(model)"].axis_fields
    assert [field.get_input_slice(4, 40) for field in axis_fields] == [
        slice(indices.min(), indices.max() + 1) for indices in touched
    ]


def test_functions_and_shared_layers_are_counted():
    summary = lamina.summary(Branches(), (2, 9, 9))
    assert [layer.macs for layer in summary.layers] == [81 * 6, 81 * 6 * 15, 16 * 4 * 54]
    shared = nn.Conv1d(2, 2, 3)
    summary = lamina.summary(nn.Sequential(shared, shared), (2, 10))
    rows = [(x.name, x.parameters, x.macs, x.receptive_field, x.activation_bytes) for x in summary.layers]
    assert rows == [("0", 14, 96, 3, 64), ("0#2", 0, 72, 5, 48)]
    assert lamina.summary(nn.ConvTranspose2d(1, 1, 4, 2), (1, 5, 5)).layers[0].stride == 0.5


def test_a_model_file_has_the_summary_of_its_module(tmp_path):
    module = models.create("resnet20")
    lamina.Classifier(module, range(10), Preprocessing(size=(32, 32))).save(tmp_path / "model.safetensors")
    assert lamina.summary(tmp_path).to_dict() == lamina.summary(module, (3, 32, 32)).to_dict()


def test_invalid_arguments_raise():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(CaptureError):
        lamina.summary(Branching(), (3,))
    with pytest.raises(ModelError, match="Did you mean"):
        lamina.summary("resnet19")
    with pytest.raises(SettingsError, match="input_shape"):
        lamina.summary(Branches())
    with pytest.raises(SettingsError, match="without the batch"):
        lamina.summary(Branches(), (1, 2, 9, 9))


def test_unused_random_and_constant_layers_and_several_outputs_are_listed():
    class Table(nn.Module):
        def __init__(self):
            self.values = nn.Parameter(lamina.ones(1, 3))

        def forward(self):
            return self.values

    class Irregular(nn.Module):
        def __init__(self):
            self.unused, self.table, self.head = nn.Linear(4, 5), Table(), nn.Linear(4, 3)

        def forward(self, x):
            self.unused(x)
            return {"count": 1, "logits": F.dropout(self.head(x)) + self.table(), "input": x}

    summary = lamina.summary(Irregular(), (4,))
    rows = [(x.name, x.output_shape, x.parameters, x.macs, x.activation_bytes) for x in summary.layers]
    assert rows == [("unused", (5,), 25, 20, 20), ("head", (3,), 15, 12, 12), ("table", (3,), 3, 0, 0)]
    assert summary["(model)"].output_shape == (3,)
