"""Probabilities that a module returns are reported as they are, in every entry point."""

import numpy as np
import pytest
from classifier_cases import SHAPE, Function, compute_outputs, make_images
from optional_packages import import_onnxruntime
from scipy import special

import lamina
from lamina import nn
from lamina.classifier import Classifier
from lamina.data import Preprocessing
from lamina.errors import SettingsError


def get_complement_pair(probability):
    return np.concatenate([1 - probability, probability])


def apply_softmax(logits):
    return special.softmax(logits)


# The number of outputs and of classes, the module's last step, and the expected probabilities from the logits.
CASES = {
    "sigmoid": (3, 3, lambda x: x.sigmoid(), special.expit),
    "sigmoid formula": (3, 3, lambda x: 1 / (1 + (-x).exp()), special.expit),
    "softmax formula": (3, 3, lambda x: x.exp() / x.exp().sum(1, keepdim=True), apply_softmax),
    "log-softmax": (3, 3, lambda x: x.log_softmax(1), apply_softmax),
    "exp of log-softmax": (3, 3, lambda x: x.log_softmax(1).exp(), apply_softmax),
    "clamped softmax": (3, 3, lambda x: x.softmax(1).clamp(1e-9, 1), apply_softmax),
    "ensemble": (
        3,
        3,
        lambda x: lamina.stack([x.softmax(1), (2 * x).softmax(1)]).mean(0),
        lambda x: (apply_softmax(x) + apply_softmax(2 * x)) / 2,
    ),
    "scaled sigmoid as logits": (3, 3, lambda x: 9 * x.sigmoid(), lambda x: apply_softmax(9 * special.expit(x))),
    "single logit": (1, 2, lambda x: x, lambda x: get_complement_pair(special.expit(x))),
    "single sigmoid": (1, 2, lambda x: x.sigmoid().squeeze(1), lambda x: get_complement_pair(special.expit(x))),
    "single logit, one class": (1, 1, lambda x: x, special.expit),
    "single sigmoid, one class": (1, 1, lambda x: x.sigmoid(), special.expit),
}
IMAGE = make_images(1)[0]


def make_case(name):
    output_count, class_count, last_step, compute_expected = CASES[name]
    lamina.manual_seed(0)
    body = nn.Sequential(nn.Flatten(), nn.Linear(3 * 11 * 14, output_count))
    model = Classifier(nn.Sequential(body, Function(last_step)), list("abc"[:class_count]), Preprocessing(SHAPE[1:]))
    return model, compute_expected(compute_outputs(body, model.preprocessing(IMAGE)[None])[0])


@pytest.mark.parametrize("name", CASES)
def test_predict_explain_and_the_saved_model_give_the_same_probabilities(name, tmp_path):
    original, expected = make_case(name)
    original.save(tmp_path / "model.safetensors")
    for model in original, lamina.load(tmp_path):
        probabilities = dict(model.predict(IMAGE, top_k=3).top)
        assert [probabilities[label] for label in model.classes] == pytest.approx(expected, rel=1e-4)
        assert lamina.explain(model, IMAGE).probability == pytest.approx(expected.max(), rel=1e-4)


@pytest.mark.parametrize("name", ["sigmoid", "ensemble", "single sigmoid", "single logit, one class"])
def test_the_exported_model_gives_the_same_probabilities(name, tmp_path):
    onnxruntime = import_onnxruntime()
    model, expected = make_case(name)
    model.export(path := tmp_path / "model.onnx")
    images = model.preprocessing.pixels(IMAGE).transpose(2, 0, 1)[None] / np.float32(255)
    (actual,) = onnxruntime.InferenceSession(path).run(["probabilities"], {"images": images})
    np.testing.assert_allclose(actual[0], expected, rtol=1e-4)


def test_evaluation_does_not_normalize_sigmoid_outputs():
    model, expected = make_case("sigmoid")
    assert model.evaluate(([IMAGE], ["b"])).loss == pytest.approx(-np.log(expected[1]), rel=1e-4)


def test_one_class_gives_no_label_below_one_half_and_no_accuracy():
    model, _ = make_case("single logit, one class")
    for bias, label in (-50, None), (50, "a"):
        nn.init.constant_(model.module[0][1].bias, bias)
        assert model.predict(IMAGE).label == label
    with pytest.raises(SettingsError, match="two names"):
        model.evaluate(([IMAGE], ["a"]))
