"""Files in the format of `torch.save`, assembled here from opcodes. The oracle tests read PyTorch's own."""

import io
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

import lamina
from lamina.core.serialization import load_state, resolve_map_location
from lamina.errors import ModelError, UnsupportedError

VALUES = np.arange(6, dtype="<f4")


def encode_value(value):
    """The opcodes that push `value`."""
    return pickle.dumps(value, 2)[2:-1]


def encode_tensor(shape=(2, 3), strides=(3, 1), offset=0, storage_type="Float", element_count=6):
    reference = encode_value("storage") + f"ctorch\n{storage_type}Storage\n".encode()
    reference += b"".join(map(encode_value, ("0", "cuda:0", element_count)))
    arguments = b"".join(map(encode_value, (offset, shape, strides, False, {})))
    return b"ctorch._utils\n_rebuild_tensor_v2\n((" + reference + b"tQ" + arguments + b"tR"


def make_archive(opcodes, data=VALUES, compression=zipfile.ZIP_STORED, **members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, contents in {"data.pkl": b"\x80\x02" + opcodes + b".", "data/0": bytes(data), **members}.items():
            archive.writestr(f"weights/{name}", contents)
    file.seek(0)
    return file


def make_legacy_file(opcodes):
    header = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    return io.BytesIO(header + opcodes + b"." + pickle.dumps(["0"], 2) + (6).to_bytes(8, "little") + bytes(VALUES))


@pytest.mark.parametrize("make_file", [make_archive, make_legacy_file])
def test_views_of_a_storage_are_read_and_equal_views_stay_tied(make_file):
    opcodes = b"(" + encode_tensor() * 2 + encode_tensor((2, 2), (1, 3), 1) + encode_tensor((), (), 5) + b"t"
    weight, tied, transposed, scalar = load_state(make_file(opcodes))
    assert (transposed.tolist(), scalar.item()) == ([[1, 4], [2, 5]], 5)
    weight += 1
    assert tied.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_big_endian_and_compressed_archives_are_read():
    file = make_archive(encode_tensor(), VALUES.astype(">f4"), zipfile.ZIP_DEFLATED, byteorder="big")
    assert load_state(file).flatten().tolist() == VALUES.tolist()


@pytest.mark.parametrize("make_file", [make_archive, make_legacy_file])
def test_a_global_outside_the_allow_list_is_named_and_never_called(make_file, tmp_path):
    directory = tmp_path / "created"
    with pytest.raises(ModelError, match=r"needs 'os\.mkdir'.*runs no code"):
        load_state(make_file(b"cos\nmkdir\n" + encode_value((str(directory),)) + b"R"))
    assert not directory.exists()


@pytest.mark.parametrize(
    ("opcodes", "message"),
    [
        (encode_tensor(offset=1), "damaged"),
        (encode_tensor(strides=(3, -1)), "damaged"),
        (encode_tensor(strides=(1,)), "damaged"),
        (encode_tensor((10**6,), (1,), element_count=10**6), "damaged"),
        (encode_tensor(storage_type="ComplexFloat"), "ComplexFloatStorage"),
        (encode_tensor((10**6, 10**6), (0, 0)), "exceeds the limit"),
        (encode_tensor().partition(b"\n(")[2].partition(b"tQ")[0] + b"tQ", "storage without a tensor"),
        (b"ctorch\nfloat32\n)R", "damaged"),
        (b"ccollections\nOrderedDict\n}b", "object with attributes"),
        (b"ccollections\nOrderedDict\n)R" + encode_value({"items": 1}) + b"b", "object with attributes"),
        (b"ccollections\nOrderedDict\n)\x81", "opcode NEWOBJ"),
        (b"c_codecs\nencode\n" + encode_value(("text", "rot13")) + b"R", "codec"),
        (b"})" + b"\x85" * 1000 + b"Ns", "dictionary key"),
        (b"X\xff\xff\xff\x7f", "damaged"),
        (b"j\xff\xff\xff\x7f", "damaged"),
        (b"", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("make_file", [make_archive, make_legacy_file])
def test_a_malformed_file_is_refused_in_bounded_memory(make_file, opcodes, message):
    file = make_file(opcodes)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=message):
            load_state(file)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_member_that_decompresses_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("lamina.core.pytorch_format.BASE_BUDGET_BYTES", 2**16)
    with pytest.raises(ModelError, match="exceeds the limit"):
        load_state(make_archive(encode_tensor(), bytes(2**20), zipfile.ZIP_DEFLATED))


def test_load_recognizes_the_format_by_content(tmp_path):
    (tmp_path / "weights.bin").write_bytes(make_archive(encode_tensor()).getvalue())
    assert lamina.load(tmp_path / "weights.bin", weights_only=True).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_torchscript_is_named():
    with pytest.raises(ModelError, match="TorchScript"):
        load_state(make_archive(b"N", **{"constants.pkl": b""}))


@pytest.mark.parametrize("make_file", [make_archive, make_legacy_file])
def test_corruption_raises_only_model_errors(make_file):
    contents, rng, error_count = make_file(encode_tensor()).getvalue(), np.random.default_rng(0), 0
    for index in range(len(contents)):
        for variant in contents[:index], contents[:index] + rng.bytes(1) + contents[index + 1 :]:
            try:
                load_state(io.BytesIO(variant))
            except ModelError:
                error_count += 1
    assert error_count > len(contents)


def test_saving_to_a_file_object(tmp_path):
    lamina.save({"epoch": 2, "weight": lamina.ones(2)}, file := io.BytesIO())
    (tmp_path / "state.pt").write_bytes(file.getvalue())
    file.seek(0)
    for state in load_state(file), load_state(tmp_path / "state.pt"):
        assert (state["epoch"], state["weight"].tolist()) == (2, [1, 1])
    with pytest.raises(UnsupportedError, match="binary mode"):
        lamina.save({}, io.StringIO())


@pytest.mark.parametrize("map_location", [None, "cpu", {"cuda:0": "cpu"}, lambda storage, location: storage])
def test_every_form_of_map_location(map_location):
    assert resolve_map_location(map_location) == lamina.device("cpu")
