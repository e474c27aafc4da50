import json
import math
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import lamina
from lamina.core import safetensors_io, serialization
from lamina.errors import ModelError, UnsupportedError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "état 1.pt"


def test_nested_values_round_trip(path):
    plain = {"epoch": 3, 7: [True, None, -math.inf, 2**70], (1, 2): ("é\n\udcff", 0.1), "tensor": {}}
    tensors = {
        "a.b": lamina.arange(6.0).view(2, 3).t(),
        "": lamina.tensor(True),
        "empty": lamina.zeros(0, 3, dtype=lamina.int32),
        "__metadata__": lamina.ones(2, dtype=lamina.float64, requires_grad=True),
    }
    lamina.save({**plain, **tensors, "a": {"b": np.arange(3, dtype=">i2"), "c": np.float32(0.5)}}, path)
    loaded = serialization.load_state(path)
    assert {key: loaded[key] for key in plain} == plain
    assert all(loaded[key].equal(x) and loaded[key].dtype == x.dtype for key, x in tensors.items())
    assert (type(loaded["a"]["b"]), loaded["a"]["b"].tolist(), loaded["a"]["c"]) == (np.ndarray, [0, 1, 2], 0.5)


def test_state_dicts_are_compatible_with_the_safetensors_library(path):
    layer = lamina.nn.Linear(3, 2)
    lamina.save(layer.state_dict(), path)
    arrays = safetensors.numpy.load_file(path)
    assert arrays.keys() == {"weight", "bias"}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    assert serialization.load_state(path)["weight"].equal(layer.weight)


def test_corruption_of_any_byte_is_detected(path):
    lamina.save({"step": 5, "weight": lamina.ones(3)}, path)
    contents = path.read_bytes()
    for offset in range(len(contents)):
        path.write_bytes(contents[:offset] + bytes([contents[offset] ^ 1]) + contents[offset + 1 :])
        with pytest.raises(ModelError):
            serialization.load_state(path)


@pytest.mark.parametrize("byte_count", [0, 5, 40, -1])
def test_truncated_file_raises(path, byte_count):
    lamina.save(lamina.ones(3), path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(ModelError, match="is damaged: it is cut off"):
        serialization.load_state(path)


def test_pickles_are_rejected_with_conversion_instructions(path, tmp_path):
    path.write_bytes(pickle.dumps({"weight": [1.0]}))
    with zipfile.ZipFile(tmp_path / "zipped.pt", "w") as archive:
        archive.write(path, "data.pkl")
    for file, message in (path, "pickle.*save_file"), (tmp_path / "zipped.pt", "torch.save did not write"):
        with pytest.raises(ModelError, match=message):
            serialization.load_state(file)


def test_a_failed_save_leaves_the_old_file(path):
    lamina.save({"epoch": 1}, path)
    cyclic = []
    cyclic.append(cyclic)
    for value, cause in [({"net": lamina.nn.ReLU()}, "ReLU at 'net'.*state_dict"), (cyclic, "64 levels")]:
        with pytest.raises(UnsupportedError, match=cause):
            lamina.save(value, path)
    assert serialization.load_state(path) == {"epoch": 1} and list(path.parent.iterdir()) == [path]


def test_missing_paths_raise(tmp_path):
    with pytest.raises(ModelError, match="directory exists"):
        lamina.save({}, tmp_path / "nowhere" / "x.pt")
    with pytest.raises(ModelError, match=r"Cannot read .*x\.pt"):
        serialization.load_state(tmp_path / "x.pt")


def test_a_newer_format_asks_for_an_upgrade(path):
    safetensors_io.write_file(path, serialization.KIND, serialization.VERSION + 1, {}, None)
    with pytest.raises(ModelError, match="Upgrade lamina"):
        serialization.load_state(path)


@pytest.mark.parametrize(
    "record",
    [[], {"set": []}, {"tensor": "y"}, {"list": [{"tensor": "x"}] * 2}, json.loads('{"list":[' * 99 + "]}" * 99)],
)
def test_inconsistent_record_is_rejected(path, record):
    safetensors_io.write_file(path, serialization.KIND, serialization.VERSION, {"x": np.ones(2)}, record)
    with pytest.raises(ModelError, match="does not fit"):
        serialization.load_state(path)


def test_module_versions_survive_saving_under_any_suffix(tmp_path):
    state = lamina.nn.Sequential(lamina.nn.BatchNorm2d(2)).state_dict()
    state._metadata["0"]["version"] = 7
    lamina.save({"model": state}, tmp_path / "weights.pt")
    loaded = lamina.load(tmp_path / "weights.pt")["model"]
    assert list(loaded) == list(state)
    assert loaded._metadata == state._metadata
