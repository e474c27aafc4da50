import numpy as np
import pytest
from optional_packages import import_onnxruntime
from training_cases import build_network, make_band_images, train_small_network

import lamina
from lamina import nn
from lamina.classifier import Evaluation
from lamina.data import Samples
from lamina.tasks.classification.prediction import log_softmax
from lamina.training.calibration import calibrate_network


def make_evaluation(logits, labels):
    samples = Samples((), np.arange(len(labels)), labels, tuple(map(str, range(logits.shape[1]))))
    return Evaluation.from_logits(samples, [logits])


def sample_evaluation(temperature, count=5000):
    """Labels are sampled from softmax(logits / temperature)."""
    random = np.random.default_rng(0)
    logits = 2 * random.standard_normal((count, 3))
    return make_evaluation(logits * temperature, (logits + random.gumbel(size=logits.shape)).argmax(1))


@pytest.mark.parametrize("temperature", [0.4, 1.0, 3.0])
def test_the_true_temperature_is_recovered(temperature):
    evaluation = sample_evaluation(temperature)
    fitted = evaluation.fit_temperature()
    calibrated = evaluation.with_temperature(fitted)
    assert fitted == pytest.approx(temperature, rel=0.05) and calibrated.accuracy == evaluation.accuracy
    assert calibrated.calibration_error < 0.02 and (temperature == 1 or evaluation.calibration_error > 0.1)


def test_no_errors_give_laplaces_probability_and_not_certainty():
    evaluation = make_evaluation(3 * np.eye(4)[labels := np.arange(48) % 4], labels)
    assert evaluation.with_temperature(evaluation.fit_temperature()).probability == pytest.approx(49 / 50, abs=1e-3)


def test_a_head_that_is_not_proportional_to_the_logits_is_restored():
    network = nn.Sequential(build_network(), nn.Tanh())
    expected = network[0][-1].weight.detach().numpy().copy()
    assert calibrate_network(network, (1, 8, 8), sample_evaluation(0.2)) is None
    np.testing.assert_array_equal(network[0][-1].weight.detach().numpy(), expected)


def test_too_few_images_leave_the_network_unchanged():
    assert calibrate_network(build_network(), (1, 8, 8), sample_evaluation(3, count=29)) is None


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, data = tmp_path_factory.mktemp("runs"), make_band_images(400, brightness=25)
    return data, train_small_network(data, root / "on"), train_small_network(data, root / "off", calibrate=False)


def test_the_model_file_predicts_and_evaluates_with_the_temperature(runs):
    _, calibrated, raw = runs
    temperature, samples = calibrated.summary["temperature"], calibrated.evaluation.samples
    assert raw.summary["temperature"] is None and calibrated.evaluation.loss < raw.evaluation.loss
    expected = np.exp(log_softmax(raw.evaluation.log_probabilities / temperature)).max(1)
    classifier = lamina.load(calibrated.folder)
    predictions = classifier.predict(samples.source[samples.rows])
    assert [prediction.probability for prediction in predictions] == pytest.approx(expected, abs=1e-4)
    assert classifier.evaluate(samples).loss == pytest.approx(calibrated.evaluation.loss, abs=1e-4)


def test_resuming_a_finished_run_calibrates_once(runs):
    data, calibrated, _ = runs
    resumed = train_small_network(data, calibrated.folder, resume=True)
    np.testing.assert_array_equal(*(run.classifier.module[-1].weight.detach().numpy() for run in (resumed, calibrated)))


def test_the_onnx_file_has_the_calibrated_probabilities(runs, tmp_path):
    onnxruntime, evaluation = import_onnxruntime(), runs[1].evaluation
    runs[1].classifier.export(tmp_path / "model.onnx")
    images = evaluation.samples.source[evaluation.samples.rows].transpose(0, 3, 1, 2) / np.float32(255)
    (probabilities,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], {"images": images})
    assert probabilities.max(1) == pytest.approx(evaluation.probability, abs=1e-4)
