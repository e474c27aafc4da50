"""A model file with any record and a valid checksum either runs or gives a clear error."""

import copy
import functools

import numpy as np
import pytest
from classifier_cases import BODIES, CLASSES, make_classifier, make_images
from fuzzing import deterministic_settings
from hypothesis import given
from hypothesis import strategies as st

import lamina
from lamina import nn
from lamina.classifier import Classifier
from lamina.core import safetensors_io
from lamina.data import Preprocessing
from lamina.errors import DataError, ModelError

VALUES = st.integers(-2, 20) | st.sampled_from(
    [
        *(None, True, 10**12, -(10**12), 10**30, 0.5, 1e308, float("nan"), float("inf")),
        *("", "x", "0", "int64", "bool", "float64", "object", "add", "sum", "conv", "tensor", "number"),
        *([], {}, [0], [1, 1], [[]], {"per_image": 1, "plus": 0}, {"per_image": -1, "plus": 3}),
    ]
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed") / "model.safetensors"


@functools.cache
def read_stored_model(name, file):
    make_classifier(name).save(file)
    return safetensors_io.read_file(file, {})


def iterate_fields(record):
    """Yields the parent and the key of each item in a JSON value."""
    for key in record if isinstance(record, dict) else range(len(record)):
        yield record, key
        if isinstance(record[key], dict | list):
            yield from iterate_fields(record[key])


@deterministic_settings
@given(name=st.sampled_from(list(BODIES)), value=VALUES, random=st.randoms(use_true_random=True))
def test_any_changed_field_is_rejected_or_gives_a_model_that_runs(file, name, value, random):
    stored = read_stored_model(name, file)
    record = copy.deepcopy(stored.record)
    parent, key = random.choice(list(iterate_fields(random.choice([record, record["network"]["steps"]]))))
    if random.random() < 0.1:
        del parent[key]
    else:
        parent[key] = value
    safetensors_io.write_file(file, stored.kind, stored.version, stored.arrays, record)
    try:
        loaded = lamina.load(file)
    except ModelError as error:
        assert str(file) in str(error) and len(str(error)) < 1000
        return
    try:
        prediction = loaded.predict(make_images(1)[0], top_k=9)
    except DataError as error:
        assert "not a number" in str(error)
    except ModelError as error:
        assert len(str(error)) < 1000
    else:
        assert len(prediction.top) == len(CLASSES)


def test_every_flipped_byte_and_every_truncation_is_detected(file):
    module = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))
    Classifier(module, ["a", "é"], Preprocessing((1, 1), 1)).save(file)
    original, random = file.read_bytes(), np.random.default_rng(0)
    for index, byte in enumerate(original):
        flips = [byte ^ 0xFF, byte ^ (1 << int(random.integers(8)))]
        for content in [original[:index] + bytes([flip]) + original[index + 1 :] for flip in flips] + [
            original[:index]
        ]:
            file.write_bytes(content)
            with pytest.raises(ModelError):
                lamina.load(file)
