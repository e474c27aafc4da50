"""A regression task, defined here, runs through the trainer, checkpoint, predictor and report without changes."""

import csv
import signal
from dataclasses import dataclass, replace
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
from rank_scenarios import call_at_batch, copy_weights

import lamina
from lamina import nn
from lamina.data import open_data
from lamina.nn import functional as F
from lamina.tasks.base import ExportSpec, Metric, OnnxOutput, ReportSections, Task
from lamina.tasks.predictor import Predictor, capture_model
from lamina.training import run_training

TEMPLATE = """{% extends page %}
{% block summary %}<p>MAE {{ "%.3f" | format(evaluation.mae) }} on {{ split }}</p>{% endblock %}
{% block results %}<img id="worst" src="{{ describe_image(worst_index).thumbnail }}">{% endblock %}"""


@dataclass(frozen=True)
class Regression:
    output_names: tuple[str, ...] = ("brightness",)
    primary_metric = Metric("mae", is_percentage=False, higher_is_better=False)

    name = "brightness"
    default_settings = MappingProxyType({"shift": 0})

    @classmethod
    def for_samples(cls, samples):
        return cls()

    def make_ridge_targets(self, targets):
        return targets

    def tune_decoding(self, validation):
        return self, validation

    def describe_export(self):
        return ExportSpec([OnnxOutput("values")])

    def describe_targets(self):
        return "1 target"

    def stratify_data(self, data):
        is_high = data.train.targets[:, 0] > np.median(data.train.targets)
        return replace(data, train=replace(data.train, labels=is_high.astype(np.int64), classes=("low", "high")))

    def align_samples(self, samples):
        return samples

    def check_training_module(self, module, input_shape, outputs):
        capture_model(module, input_shape, self)

    def bind_output(self, output, batch_size):
        assert output.shape == (batch_size, 1)
        return self

    def wrap_module(self, module):
        return module

    def compute_loss(self, outputs, targets, label_smoothing):
        return F.mse_loss(outputs, targets)

    def sum_metric(self, outputs, batch):
        return float(np.abs(outputs - batch.targets).sum())

    def compute_image_metrics(self, samples, output_batches):
        return {"residuals": np.concatenate(list(output_batches))[:, 0] - samples.targets[:, 0]}

    def make_evaluation(self, samples, residuals, **fields):
        mae, loss = float(np.abs(residuals).mean()), float(np.square(residuals).mean())
        return SimpleNamespace(samples=samples, residuals=residuals, mae=mae, loss=loss, **fields)

    def decode_batch(self, batch):
        return [SimpleNamespace(value=row[0], error=error) for _, error, row, _ in zip(*batch, strict=True)]

    def make_predictor(self, module, preprocessing, fingerprints):
        return Regressor(module, preprocessing, fingerprints)

    def summarize_evaluation(self, evaluation):
        return {"mae": evaluation.mae}

    def format_summary(self, summary):
        return [f"MAE: {summary['mae']:.3f}"]

    def make_report_sections(self, evaluation, batch):
        worst_index = int(np.abs(evaluation.residuals).argmax())
        return ReportSections(TEMPLATE, {"worst_index": worst_index}, [f"{value:.2f}" for (value,) in batch.targets])


class Regressor(Predictor):
    task = Regression()

    def predict(self, images):
        return self._collect_predictions(images, self._stream_predictions(images, True, None))

    def save(self, path):
        lamina.save(self.module.state_dict(), path)


@pytest.fixture(autouse=True)
def use_regression(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in "data_setup", "defaults":
        monkeypatch.setattr(f"lamina.training.{module}.infer_task", lambda samples: Regression())
    monkeypatch.setattr("lamina.training.data_setup.open_data", lambda data, **options: make_data())


def make_data():
    """Noisy images whose target is their mean brightness, from -1 to 1. The reader supplies a single dummy class."""
    targets = np.linspace(-1, 1, 80, dtype=np.float32)[:, None]
    images = 128 + 80 * targets[..., None] + np.random.default_rng(0).uniform(-40, 40, (80, 8, 8))
    data = open_data((images.astype(np.uint8), np.zeros(80, int)))
    return replace(data, train=replace(data.train, target_source=targets))


def train_regressor(**options):
    lamina.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1))
    return run_training(**{"model": module, "epochs": 10, "patience": 3, "lr": 0.03, "shift": 0} | options)


def test_the_example_implements_exactly_the_protocol():
    assert {name for name in dir(Regression) if not name.startswith("_")} == Task.__protocol_attrs__


def test_a_second_task_trains_predicts_and_reports(capsys):
    result = train_regressor()
    evaluation, predictor = result.evaluation, result.classifier
    assert result.summary["mae"] == evaluation.mae < 0.1  # a constant prediction has 0.5
    assert np.bincount(evaluation.samples.labels).tolist() == [8, 8]

    rows = list(csv.DictReader((result.folder / "metrics.csv").read_text().splitlines()))
    assert result.summary["validation_mae"] == pytest.approx(min(float(row["validation_mae"]) for row in rows), 1e-4)
    assert predictor.evaluate(evaluation.samples).residuals == pytest.approx(evaluation.residuals, abs=1e-5)
    assert predictor.predict(np.full((8, 8), 168, np.uint8)).value == pytest.approx(0.5, abs=0.1)

    report = (result.folder / "report.html").read_text("utf-8")
    assert f"MAE {evaluation.mae:.3f} on validation" in report and 'id="worst" src="data:image/png' in report
    assert "accuracy" not in (report + capsys.readouterr().err + str(result) + str(result.summary)).lower()


def test_a_second_task_resumes_to_the_same_weights():
    with call_at_batch(8, lambda: signal.raise_signal(signal.SIGINT), rank=0), pytest.raises(KeyboardInterrupt):
        train_regressor(out="run")
    actual, expected = train_regressor(out="run", resume=True), train_regressor()
    np.testing.assert_equal(copy_weights(actual.classifier.module), copy_weights(expected.classifier.module))
