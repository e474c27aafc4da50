"""The label audit with its pretrained network, on real images."""

import numpy as np

from lamina.classifier import find_suspect_labels
from lamina.data import audit, open_data


def test_changed_labels_of_digits_are_ranked_first():
    digits = open_data().train
    digits = digits.take(np.random.default_rng(0).permutation(len(digits))[:400])
    labels = digits.labels.copy()
    labels[:20] = (labels[:20] + np.arange(20) % 9 + 1) % 10
    data = open_data((digits.source[digits.rows], labels))
    suspects = {suspect.path for suspect in find_suspect_labels(data, audit(data))[:30]}
    assert len(suspects & {f"train[{index}]" for index in range(20)}) >= 16
