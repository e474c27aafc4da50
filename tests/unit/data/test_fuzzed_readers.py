"""Any file either gives a data set that can be used, or a DataError that names it."""

import gzip
import io
import math
import zipfile

import numpy as np
import pytest
from fuzzing import corrupt_bytes, deterministic_settings
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from image_files import encode_idx, encode_image, make_random_pixels, write_file, write_images

from lamina.data import Batches, Preprocessing, audit, open_data, read_image, split
from lamina.errors import DataError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

IDX_IMAGES_NAME, IDX_LABELS_NAME = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
NUMBERS = ["0", "1", "255", "256", "-1", "0.5", "1e3", "1e38", "-1e38", "1e999", "nan", "1,5", "1,234", "\u0663", ""]
WORDS = ["a.png", "b", "x/c", "..", "/", ".", "cat", "Cat", "3.0", "train", "test", "label", "file", "split", '"', ""]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("fuzzed")
    write_images(root, "a.png", "b.png", "x/c.png", "y/c.png")
    return root


def try_read_file(path, content):
    """Runs the pipeline up to one batch. Returns False if the file is refused."""
    write_file(path, content)
    try:
        data = open_data(path.with_name(IDX_IMAGES_NAME) if path.name == IDX_LABELS_NAME else path)
    except DataError as error:
        assert str(path.parent) in str(error) and len(str(error)) < 2000
        return False
    assert all(0 <= samples.labels.min() <= samples.labels.max() < len(data.classes) for samples in data.parts.values())
    samples = split(audit(data).clean).evaluation_split
    if samples:
        batch = Batches(samples, Preprocessing.for_samples(samples, size=2), 4).batch(0, 0)
        assert np.isfinite(batch.images).all()
    return True


def encode_npz(**named_arrays):
    stream = io.BytesIO()
    np.savez(stream, **named_arrays)
    return stream.getvalue()


def encode_npz_with_images(member):
    stream = io.BytesIO(encode_npz(labels=[0, 1]))
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("images.npy", member)
    return stream.getvalue()


VALID_FILES = {
    IDX_IMAGES_NAME: encode_idx(make_random_pixels(0, (2, 2, 2))),
    IDX_LABELS_NAME: gzip.compress(encode_idx(np.arange(2)), mtime=0),
    "data_batch_1.bin": bytes(3073),
    "batches.meta.txt": b"cat\ndog\n",
    "set.npz": encode_npz(images=make_random_pixels(0, (2, 4, 4)), labels=[0, 1]),
    "header.csv": b"label,pixel0,pixel1,pixel2,pixel3\n1,0,9,255,3\n2,7,7,0,1\n",
    "headerless.csv": b"1,0,9,255,3,4,5,6,7,80\n2,7,7,0,1,2,3,4,5,6\n",
    "labels.csv": b'file,label,split\na.png,"cat",train\nb,dog,test\nx/c,cat,train\n',
}


@pytest.mark.parametrize("name", [name for name in VALID_FILES if name != "batches.meta.txt"])
def test_damaged_files(data_directory, name):
    for valid_name in IDX_IMAGES_NAME, IDX_LABELS_NAME, "batches.meta.txt":
        write_file(data_directory / valid_name, VALID_FILES[valid_name])
    assert try_read_file(data_directory / name, VALID_FILES[name])
    outcomes = set()

    @deterministic_settings
    @given(corrupt_bytes(VALID_FILES[name]))
    def record_outcome(content):
        outcomes.add(try_read_file(data_directory / name, content))

    record_outcome()
    assert False in outcomes


@deterministic_settings
@given(
    kind=st.sampled_from([(8, 1), (9, 1), (11, 2), (12, 4), (13, 4), (14, 8)]),
    dimensions=st.lists(st.sampled_from([0, 1, 2, 3, 4, 65, 2**31, 2**32 - 1]), max_size=4),
    filler=st.binary(min_size=1, max_size=24),
)
@example(kind=(14, 8), dimensions=[1], filler=b"H")  # a double that float32 cannot hold
def test_idx_of_any_type_and_shape(data_directory, kind, dimensions, filler):
    (code, width), shape = kind, [2, *dimensions]
    size = min(math.prod(shape) * width, 10_000)
    write_file(data_directory / IDX_LABELS_NAME, VALID_FILES[IDX_LABELS_NAME])
    header = bytes([0, 0, code, len(shape)]) + np.array(shape, ">u4").tobytes()
    try_read_file(data_directory / IDX_IMAGES_NAME, header + (filler * size)[:size])


def make_array_strategy(max_extra_axes):
    shapes = st.lists(st.integers(0, 4), max_size=max_extra_axes).map(lambda dimensions: (2, *dimensions)) | st.just(())
    return arrays.arrays(arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes(), shapes)


@deterministic_settings
@given(
    images=st.just(make_random_pixels(0, (2, 3, 3))) | make_array_strategy(4),
    labels=st.just([0, 1]) | make_array_strategy(1),
    names=st.just({}) | st.fixed_dictionaries({"classes": make_array_strategy(1)}),
)
def test_npz_of_any_types_and_shapes(data_directory, images, labels, names):
    try_read_file(data_directory / "set.npz", encode_npz(images=images, labels=labels, **names))


@deterministic_settings
@given(corrupt_bytes(zipfile.ZipFile(io.BytesIO(VALID_FILES["set.npz"])).read("images.npy")))
def test_a_damaged_array_in_a_valid_archive(data_directory, member):
    try_read_file(data_directory / "set.npz", encode_npz_with_images(member))


@deterministic_settings
@given(
    header=st.sampled_from(["", "file,label", "label,file,split", "id,x,y", "label,pixel0,pixel1,pixel2,pixel3"]),
    rows=st.lists(st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=4), max_size=5),
    delimiter=st.sampled_from(",;\t|"),
)
def test_tables_of_any_words(data_directory, header, rows, delimiter):
    lines = [header.replace(",", delimiter), *map(delimiter.join, rows)]
    try_read_file(data_directory / "labels.csv", "\n".join(lines).encode())


@deterministic_settings
@given(
    rows=st.lists(st.lists(st.sampled_from(NUMBERS), min_size=5, max_size=5), max_size=3),
    delimiter=st.sampled_from(",;"),
)
def test_tables_of_any_numbers(data_directory, rows, delimiter):
    lines = [delimiter.join(["label", "pixel0", "pixel1", "pixel2", "pixel3"]), *map(delimiter.join, rows)]
    try_read_file(data_directory / "header.csv", "\n".join(lines).encode())


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, on damaged metadata
@deterministic_settings
@given(
    st.one_of(
        [
            corrupt_bytes(encode_image(make_random_pixels(0, (4, 4, 3)), kind))
            for kind in ("PNG", "JPEG", "TIFF", "BMP", "GIF")
        ]
    )
)
def test_damaged_images(content):
    try:
        pixels = read_image(content)
    except DataError as error:
        assert str(error).startswith(("Cannot read the image", "There are"))
    else:
        assert pixels.dtype == np.uint8 and pixels.shape[2] == 3
