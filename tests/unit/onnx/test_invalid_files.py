import numpy as np
import pytest
from onnx_cases import assert_outputs_close, make_random, onnx, run_in_lamina, write_model

import lamina
from lamina.errors import LaminaError, ModelError, UnsupportedError

LINEAR = "(float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }"
WEIGHT = make_random(4, 3)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "model.onnx"


def write_external(path, dims=(4, 3), **fields):
    model = onnx.load(write_model(path, LINEAR, w=WEIGHT))
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.dims[:], tensor.data_location = dims, onnx.TensorProto.EXTERNAL
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    return path


def test_one_error_lists_every_unsupported_op(path):
    body = "a = NonZero(x) b = Det(x) c = Det(x) d = com.example.Custom(x) y = Relu(x)"
    with pytest.raises(UnsupportedError, match=r"Det \(2\), NonZero \(1\), com.example::Custom \(1\)\. Export"):
        lamina.onnx.load(write_model(path, f"(float[2, 2] x) => (float[2, 2] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", 9, "opset 9"),
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", 999, "opset 999"),
        ("(float[4] x, int64[2] s) => (float[2, 2] y) { y = Reshape(x, s) }", 17, "only on constants and shapes"),
        ("(float[1, 1, 2, 2, 2] x) => (float[] y) { y = Conv(x, x) }", 17, "Conv node 'y': only 1-D and 2-D"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", 17, "STRING"),
    ],
)
def test_an_unsupported_feature_is_named(text, opset, message, path):
    with pytest.raises(UnsupportedError, match=message):
        lamina.onnx.load(write_model(path, text, opset))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(z) z = Relu(y)", "reads 'z' before it is computed"),
        ("z = Relu(x)", "no node computes its output"),
        ("y = Relu(x) y = Relu(x)", "redefines"),
        ("y = Add(x)", "wrong number of inputs"),
        ("y = Relu<slope = 2>(x)", "unknown attribute 'slope'"),
        ("y = MatMul(x, x)", "MatMul node 'y': matmul cannot multiply"),
        ("i = Constant<value_ints = [9]>() y = Gather(x, i)", "outside an axis"),
        ("s = Constant<value_ints = [99999, 99999]>() y = ConstantOfShape(s)", "exceeds the limit"),
        ("s = Constant<value_ints = [99999, 9999]>() y = Tile(x, s)", "exceeds the limit"),
        (
            "a = Constant<value_int = 1>() b = Constant<value_int = 99999999999>() y = Range(a, b, a)",
            "exceeds the limit",
        ),
    ],
)
def test_an_invalid_or_oversized_graph_is_refused(body, message, path):
    with pytest.raises(ModelError, match=message):
        lamina.onnx.load(write_model(path, f"(float[1, 4] x) => (float[] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"", "empty"), (b"PK\3\4", "another format"), (b"version https://git-lfs.github.com/spec/v1", "Git LFS")],
)
def test_another_kind_of_file_is_refused(contents, message, path):
    path.write_bytes(contents)
    with pytest.raises(ModelError, match=message):
        lamina.onnx.load(path)


def test_a_missing_file_or_a_directory_is_refused(path):
    for target in path, path.parent:
        with pytest.raises(ModelError, match="Cannot"):
            lamina.onnx.load(target)


def test_a_file_above_the_size_limit_is_not_read(path, monkeypatch):
    monkeypatch.setattr("lamina.onnx.importer.reader.MAX_FILE_BYTES", 16)
    with pytest.raises(ModelError, match="limit of 2 GiB"):
        lamina.onnx.load(write_model(path, LINEAR, w=WEIGHT))


def test_every_truncation_is_refused_and_no_changed_byte_crashes(path):
    text = """(float[1, 1, 4, 4] x) => (float[1, 4] y) <int64[2] s = {1, -1}> {
        c = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w) r = Reshape(c, s) y = Softmax<axis = 1>(r)
    }"""
    contents, rng = write_model(path, text, w=make_random(1, 1, 2, 2)).read_bytes(), np.random.default_rng(0)
    for index in range(len(contents)):
        path.write_bytes(contents[:index])
        with pytest.raises(ModelError):
            lamina.onnx.load(path)
        path.write_bytes(contents[:index] + rng.bytes(1) + contents[index + 1 :])
        try:
            assert lamina.onnx.load(path).output_names
        except LaminaError as error:
            assert str(path) in str(error)


def test_external_data_is_read_relative_to_the_model(path):
    (path.parent / "data").mkdir()
    (path.parent / "data" / "weights").write_bytes(bytes(8) + WEIGHT.tobytes())
    module, x = lamina.onnx.load(write_external(path, location="data/weights", offset=8, length=48)), make_random(2, 4)
    assert_outputs_close(run_in_lamina(module, x), [x @ WEIGHT])


@pytest.mark.parametrize("location", ["../outside", "..\\outside", "{outside}", "link"])
def test_external_data_outside_the_directory_is_refused(location, path, tmp_path):
    (outside := tmp_path / "outside").write_bytes(WEIGHT.tobytes())
    (path.parent / "link").symlink_to(outside)
    with pytest.raises(ModelError, match="outside its directory"):
        lamina.onnx.load(write_external(path, location=location.format(outside=outside)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "absent"}, "missing"),
        ({"offset": 4}, "truncated"),
        ({"offset": -4}, "truncated"),
        ({"length": 8}, "another model"),
        ({"dims": (2**20, 2**20)}, "limit of 8 GiB"),
    ],
)
def test_incomplete_external_data_is_refused(fields, message, path):
    (path.parent / "weights").write_bytes(WEIGHT.tobytes())
    with pytest.raises(ModelError, match=message):
        lamina.onnx.load(write_external(path, **{"location": "weights", **fields}))
