"""A run's files under a full disk, and its settings and checkpoint when damaged."""

import json
import shutil
from contextlib import contextmanager, suppress
from dataclasses import fields
from unittest import mock

import numpy as np
import pytest
from fuzzing import corrupt_bytes, deterministic_settings
from hypothesis import given
from hypothesis import strategies as st
from rank_scenarios import call_at_batch, train_network

import lamina
from lamina.classifier import Classifier
from lamina.errors import LaminaError, ModelError, SettingsError
from lamina.training import Settings, checkpoint

OPTIONS = {"epochs": 2, "patience": 2, "norm": True}
PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
VALUES = st.recursive(PLAIN, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner))


@contextmanager
def limit_file_size(size):
    """No file can grow past this size."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    """The directory of a run that stopped while it validated its second epoch."""
    directory = tmp_path_factory.mktemp("stopped")
    with call_at_batch(15, raise_interrupt, rank=0), pytest.raises(KeyboardInterrupt):
        train_network(directory, **OPTIONS)
    return directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*") if path.name != "metrics.csv"}


@pytest.mark.parametrize(
    ("owner", "intact_name"), [(checkpoint, "checkpoint.safetensors"), (Classifier, "settings.json")]
)
def test_a_disk_that_fills_during_a_save_loses_nothing(stopped_run, tmp_path, owner, intact_name):
    directory, failing = shutil.copytree(stopped_run, tmp_path / "run"), limit_file_size(500)(owner.save)
    before = read_files(directory)
    with mock.patch.object(owner, "save", failing), pytest.raises(LaminaError, match=r"File too large.*--resume"):
        train_network(directory, resume=True, **OPTIONS)
    assert read_files(directory).keys() == before.keys()
    assert read_files(directory)[intact_name] == before[intact_name]
    resumed, unbroken = (
        train_network(directory, resume=True, **OPTIONS),
        train_network(tmp_path / "unbroken", **OPTIONS),
    )
    np.testing.assert_equal(resumed["weights"], unbroken["weights"])


def test_a_full_disk_keeps_the_model_that_was_there(tmp_path):
    path = train_network(tmp_path, epochs=1)["model"]
    classifier, before = lamina.load(path), read_files(tmp_path)
    with pytest.raises(ModelError, match="File too large"), limit_file_size(500):
        classifier.save(path)
    assert read_files(tmp_path) == before
    assert lamina.load(path).classes == classifier.classes


@deterministic_settings
@given(data=st.data())
def test_settings_are_read_or_refused(stopped_run, tmp_path, data):
    names = st.sampled_from([option.name for option in fields(Settings)]) | st.text(max_size=4)
    documents = (st.dictionaries(names, PLAIN | VALUES, max_size=2) | VALUES).map(json.dumps).map(str.encode)
    (path := tmp_path / "settings.json").write_bytes(
        data.draw(documents | corrupt_bytes(read_files(stopped_run)["settings.json"]))
    )
    with suppress(SettingsError):
        settings = Settings.read(path)
        settings.write(path)
        assert Settings.read(path) == settings


def iterate_entries(record):
    """Yields each container with each of its keys, but only the first two of a state dict's."""
    for key in list(record)[: 2 if "0.weight" in record else None] if isinstance(record, dict) else range(len(record)):
        yield record, key
        if isinstance(record[key], dict | list) and key != "param_groups":
            yield from iterate_entries(record[key])


@deterministic_settings
@given(data=st.data())
def test_a_checkpoint_resumes_or_is_refused(stopped_run, tmp_path, data):
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    path = shutil.copytree(stopped_run, tmp_path / "run") / "checkpoint.safetensors"
    if data.draw(st.integers(0, 4)) == 4:
        path.write_bytes(data.draw(corrupt_bytes(path.read_bytes())))
    else:  # with a checksum that fits
        record = lamina.load(path)
        entries = list(iterate_entries(record))
        owner, key = entries[data.draw(st.sampled_from(range(len(entries))))]
        if data.draw(st.booleans()):
            owner[key] = data.draw(VALUES | st.builds(lambda: lamina.ones(2)))
        else:
            del owner[key]
        lamina.save(record, path)
    before = path.read_bytes()
    try:
        assert np.isfinite(train_network(path.parent, resume=True, **OPTIONS)["losses"]).all()
    except LaminaError as error:
        assert "run" in str(error) or "checkpoint" in str(error)
        assert path.read_bytes() == before
