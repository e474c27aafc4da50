"""A report of synthetic results, whose names would be executed if they were not escaped."""

import numpy as np

from lamina.classifier import Evaluation
from lamina.data import Batches, Preprocessing, Samples
from lamina.report import write_report
from lamina.tasks.classification.classifier import Classification

NAMES = (
    "<script>document.title='ran'</script>",
    '"><img src=x onerror=alert(1)>',
    "{{ 6 * 7 }} &amp;",
    "猫 café\x1b\udcff",
)


def write_sample_report(path, classes=NAMES, epochs=5, error_rate=0.3, has_validation=True):
    random, count = np.random.default_rng(0), 10 * len(classes)
    labels = np.arange(count) % len(classes)
    images = random.integers(0, 256, (count, 6, 6, 3), np.uint8)
    samples = Samples(images, np.arange(count), labels, tuple(classes), origin="<b>x</b>")
    predicted = np.where(random.random(count) < error_rate, random.integers(0, len(classes), count), labels)
    logits = (5 * np.eye(len(classes), dtype=np.float32)[chunk] for chunk in np.array_split(predicted, 10))
    evaluation, preprocessing = Evaluation.from_logits(samples, logits), Preprocessing((6, 6))
    history = [
        {"epoch": epoch, "steps": epoch, "seconds": epoch, "loss": 1 / epoch, "accuracy": 1.0}
        | {
            "validation_loss": 2 / epoch if has_validation else None,
            "validation_accuracy": 1.0 if has_validation else None,
        }
        for epoch in range(1, epochs + 1)
    ]
    write_report(
        path,
        title=NAMES[0],
        evaluation=evaluation,
        task=Classification(samples.classes),
        split="validation" if has_validation else "training",
        preprocessing=preprocessing,
        history=history,
        batch=Batches(samples, preprocessing, 8).batch(0, 0),
        description={"Data": NAMES[1]},
        findings=list(NAMES),
    )
    return evaluation
