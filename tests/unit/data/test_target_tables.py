"""Multi-label and regression targets in tables and arrays, and the inference of the task."""

from itertools import compress

import numpy as np
import pytest
from image_files import write_file, write_images

from lamina.data import open_data
from lamina.errors import DataError, SettingsError

FILES = [f"{index}.png" for index in range(48)]
TAG_LISTS = [["sea"], ["sky"], ["sand"], ["sea", "sky"], ["sand", "sea"], ["sand", "sea", "sky"], [], ["sand", "sky"]]
IMAGES = np.zeros((4, 8, 8), np.uint8)
NAN = np.nan


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    write_images(directory, *FILES)
    return directory


@pytest.fixture
def write_table(tmp_path, image_directory):
    (tmp_path / "images").symlink_to(image_directory, target_is_directory=True)

    def write_columns(columns, name="labels.csv", delimiter=",", files=FILES):
        rows = [["file", *columns], *zip(files, *columns.values(), strict=False)]
        lines = (delimiter.join(f'"{cell}"' for cell in row) + "\n" for row in rows)
        return write_file(tmp_path / name, "".join(lines).encode())

    return write_columns


def get_tags(samples):
    assert samples.task == "multilabel"
    return [list(compress(samples.target_names, row == 1)) for row in samples.targets]


def assert_targets(samples, expected, names):
    assert samples.target_names == names
    np.testing.assert_array_equal(samples.targets, np.array(expected, np.float32).reshape(-1, len(names)))


@pytest.mark.parametrize("separator", [" ", ",", ", ", ";", "; ", "|", " | "])
def test_tags_in_a_cell(write_table, separator):
    data = open_data(write_table({"label": [separator.join(tags) for tags in TAG_LISTS]}))
    assert get_tags(data.train) == TAG_LISTS
    assert "multi-label tags (rows without a tag: 1) from column 'label'" in data.sources[0]


def test_mixed_separators_and_lists(write_table):
    cells = ["rust", "scab", "healthy", "rust scab", "scab rust", "rust|scab"]
    assert open_data(write_table({"labels": cells})).train.target_names == ("healthy", "rust", "scab")
    tag_lists = [["palm tree"], ["sea, calm"], []]
    assert get_tags(open_data(write_table({"tags": map(str, tag_lists)})).train) == tag_lists


@pytest.mark.parametrize("separator", [",", ";", "|"])
def test_a_tag_may_contain_spaces(write_table, separator):
    tag_lists = [["palm tree"], ["palm tree", "tree"], ["palm", "tree"], ["no finding"], ["palm"], ["tree"]]
    assert get_tags(open_data(write_table({"label": map(separator.join, tag_lists)})).train) == tag_lists


def test_hundreds_of_rare_tags(write_table):
    random = np.random.default_rng(0)
    tag_lists = [sorted({f"t{index:03}" for index in random.integers(0, 300, 6)}) for _ in FILES]
    path = write_table({"label": map(" ".join, tag_lists)})
    with pytest.raises(DataError, match="--task multilabel"):
        open_data(path)
    assert get_tags(open_data(path, task="multilabel").train) == tag_lists
    assert get_tags(open_data(write_table({"tags": map(" ".join, tag_lists)})).train) == tag_lists


@pytest.mark.parametrize(
    "values",
    [
        ["Paris, France", "Lyon, France", "Rome, Italy", "Milan, Italy"],
        ["rust", "scab", "rust scab"],
        ["1", "2", "3", "1,2", "2,3"],
    ],
)
def test_ambiguous_lists_need_the_task(write_table, values):
    path = write_table({"label": values * 6})
    with pytest.raises(DataError, match=r"task is unclear. Pass --task multilabel"):
        open_data(path)
    assert set(open_data(path, task="classification").classes) == set(values)
    assert max(map(len, get_tags(open_data(path, task="multilabel").train))) == 2


def test_the_tag_0_after_a_comma_is_not_a_decimal_fraction(write_table):
    path = write_table({"label": ["3,0", "1.0", "0,1,3"]})
    assert get_tags(open_data(path, task="multilabel").train) == [["0", "3"], ["1"], ["0", "1", "3"]]


def test_unlabeled_rows_are_not_rows_without_tags(write_table):
    columns = {"tags": ["a|b", "", "#N/A", "", ""], "split": ["train"] * 3 + ["test"] * 2}
    data = open_data(write_table(columns))
    assert get_tags(data.train) == [["a", "b"], []] and not data.test
    assert "Row 4" in data.skipped[0][1] and "No test row" in data.skipped[1][1]


@pytest.mark.parametrize(("cell", "message"), [("Sea", "one spelling"), ("sea\nsky", "Row 3 .* line break")])
def test_a_mistyped_tag_is_refused(write_table, cell, message):
    with pytest.raises(DataError, match=message):
        open_data(write_table({"tags": ["sea|sky", cell]}))


def test_a_row_for_each_tag(write_table):
    path = write_table({"label": ["palm tree", "sea"] * 4 + ["sea"]}, files=sorted(FILES[:5] * 2))
    assert get_tags(open_data(path, task="multilabel").train) == [["palm tree", "sea"]] * 4 + [["sea"]]


@pytest.mark.parametrize(("false", "true"), [(0, 1), ("no", "yes"), ("", 1), (-1, 1), ("0.0", "1.0")])
def test_a_column_for_each_tag(write_table, false, true):
    rows = [[1, 1, 0], [0, 1, 1], [0, 0, 0], [1, 0, 0]]
    columns = {
        name: [true if row[index] else false for row in rows] for index, name in enumerate(("cat", "dog", "Mass"))
    }
    data = open_data(write_table(columns | {"fold": [0, 1, 2, 3]}))
    assert_targets(data.train, rows, ("cat", "dog", "Mass"))


def test_unknown_and_invalid_tag_cells(write_table):
    data = open_data(write_table({"cat": [1, "", "", 0], "dog": [1, 0, "", 1]}))
    assert_targets(data.train, [[1, 1], [NAN, 0], [0, 1]], ("cat", "dog"))
    with pytest.raises(DataError, match=r"Row 4 .* '-1' in column 'cat', which is neither"):
        open_data(write_table({"cat": [1, 0, -1], "dog": [1, 0, 1]}), task="multilabel", label_column=["cat", "dog"])


def test_a_tag_named_train_is_not_taken_for_the_split(write_table):
    path = write_table({"cat": [1, 0, 1, 0], "dog": [1, 1, 0, 0], "train": [0, 0, 0, 1]})
    with pytest.raises(DataError, match="either a tag or marks the training rows"):
        open_data(path)
    assert open_data(path, split_column="none").train.target_names == ("cat", "dog", "train")


def test_the_training_table_decides_how_the_test_table_is_read(write_table, tmp_path):
    write_table({"label": map(" ".join, TAG_LISTS)}, "train.csv")
    write_table({"label": ["sky", "sea fog"]}, "test.csv", files=FILES[20:])
    data = open_data(tmp_path)
    assert data.train.target_names == data.test.target_names == ("sand", "sea", "sky", "fog")
    assert get_tags(data.test) == [["sky"], ["sea", "fog"]] and get_tags(data.train) == TAG_LISTS


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["0.5", "-1.25", "1e-3", "2"], ",", [0.5, -1.25, 0.001, 2]),
        (["0,5", "12,3", "12,75", "\u22123,3"], ";", [0.5, 12.3, 12.75, -3.3]),
        (["0,5", "1,234"], ",", [0.5, 1.234]),
        (["1,250", "3,125"], ";", [1.25, 3.125]),
        (["1.234,5", "2.000", "17,25"], ";", [1234.5, 2000, 17.25]),
        (["1,234.5", "2,000", "1,000,000", "3.5"], ",", [1234.5, 2000, 1e6, 3.5]),
        (["12.5%", "7 %", "0"], ",", [12.5, 7, 0]),
    ],
)
def test_numbers_as_spreadsheets_write_them(write_table, cells, delimiter, expected):
    data = open_data(write_table({"yield": cells}, delimiter=delimiter))
    assert_targets(data.train, expected, ("yield",))
    assert "regression targets from column 'yield'" in data.sources[0]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,250", "17"], "'1,250' .* either a decimal mark or a thousands separator"),
        (["0.5", "12%"], "'0.5' .* lacks the percent sign"),
        ([*np.arange(9) / 2, "3 kg"], "Row 11 .* '3 kg' .* not a number"),
        (["1.5", "1e30"], "exceeds the limit"),
        (["1.5", "2", "7", "-999"], "'-999' .* either a missing value or a measurement"),
    ],
)
def test_an_unclear_number_is_named(write_table, cells, message):
    with pytest.raises(DataError, match=message):
        open_data(write_table({"yield": cells}), task="regression")


def test_several_targets_with_missing_values(write_table):
    columns = {"patient_id": [1, 2, 3, 4], "weight": [1.5, "NA", "", 4], "girth": [0.25, 2, "?", ""]}
    data = open_data(write_table(columns))
    assert_targets(data.train, [[1.5, 0.25], [NAN, 2], [4, NAN]], ("weight", "girth"))
    assert "(missing values: 2)" in data.sources[0] and "Row 4" in data.skipped[0][1]


@pytest.mark.parametrize(
    ("name", "values"), [("count", [0, 1, 2] * 4), ("n_cells", range(12)), ("target", range(0, 444, 37))]
)
def test_integers_that_may_be_class_ids_need_the_task(write_table, name, values):
    path = write_table({name: values})
    with pytest.raises(DataError, match=r"--task regression .* --task classification"):
        open_data(path)
    assert_targets(open_data(path, task="regression").train, values, (name,))
    assert len(open_data(path, task="classification").classes) == len(set(values))


def test_many_ages_are_a_quantity_and_class_ids_are_not(write_table):
    assert open_data(write_table({"age": range(20, 68)})).train.task == "regression"
    for name in "label", "age_class", "species":
        assert open_data(write_table({name: [*range(24)] * 2})).train.task == "classification"


def test_coordinates_are_targets_only_on_request(write_table):
    columns = {"x": [0.5, 1.5, 2], "y": [2.5, 3.5, 1]}
    with pytest.raises(DataError, match=r"--label-column.*--task regression"):
        open_data(write_table(columns))
    assert open_data(write_table(columns), task="regression").train.target_names == ("x", "y")
    path = write_table(columns | {"angle": [0.1, 0.2, 0.3]})
    with pytest.raises(DataError, match="which are metadata"):
        open_data(path, task="regression")
    assert open_data(path, label_column="angle").train.target_names == ("angle",)
    assert open_data(path, task="regression", target_names=["Y", "x"]).train.target_names == ("Y", "x")


@pytest.mark.parametrize(
    ("labels", "task", "shape"),
    [
        ([0.5, 1, NAN, 2], "regression", (3, 1)),
        (np.arange(8).reshape(4, 2) / 3, "regression", (4, 2)),
        ([[1, 1], [0, 1], [0, 0], [1, 0]], "multilabel", (4, 2)),
        ([["a", "b"], [], ["c"], ["a"]], "multilabel", (4, 3)),
    ],
)
def test_arrays(labels, task, shape):
    samples = open_data((IMAGES, labels)).train
    assert (samples.task, samples.targets.shape) == (task, shape)


@pytest.mark.parametrize("labels", [np.arange(8).reshape(4, 2), [[0.25, 0.75]] * 4, [[1, 0], [0, 1], [0, 0], [1, 0]]])
def test_ambiguous_arrays_need_the_task(labels):
    with pytest.raises(DataError, match="task is unclear"):
        open_data((IMAGES, labels))
    assert open_data((IMAGES, labels), task="regression").train.targets.shape == (4, 2)


def test_an_npz_file_names_its_targets(tmp_path):
    arrays = {"x_test": IMAGES, "y_test": np.eye(2)[[0, 1, 0, 1]], "x_train": IMAGES, "y_train": np.ones((4, 2))}
    np.savez(tmp_path / "data.npz", **arrays, classes=["cat", "dog"])
    assert get_tags(open_data(tmp_path / "data.npz").test) == [["cat"], ["dog"]] * 2


def test_a_task_that_the_data_lacks_is_refused(tmp_path):
    write_images(tmp_path, "1/a.png", "2/b.png")
    with pytest.raises(DataError, match="holds classification data, but the task is regression"):
        open_data(tmp_path, task="regression")
    with pytest.raises(SettingsError, match="task cannot be 'tags'"):
        open_data(tmp_path, task="tags")
    with pytest.raises(SettingsError, match="applies only to masks"):
        open_data(tmp_path, ignore_index=0)


@pytest.mark.parametrize(
    ("name", "pattern"), [("weight", "{} kg"), ("price", "{},50 €"), ("price", "${}"), ("label", "{}.5cm")]
)
def test_quantities_with_a_unit_are_not_read_as_classes(write_table, name, pattern):
    path = write_table({name: [pattern.format(index // 2) for index in range(48)]})
    with pytest.raises(DataError, match="after you remove the unit"):
        open_data(path)


def test_a_few_names_with_a_unit_are_classes(write_table):
    assert len(open_data(write_table({"label": ["5 EUR", "10 EUR", "20 EUR"] * 16})).classes) == 3


@pytest.mark.parametrize("spellings", [("FALSCH", "WAHR"), ("FAUX", "VRAI"), ("FALSO", "VERDADERO")])
def test_tag_columns_from_a_localized_spreadsheet(write_table, spellings):
    columns = {tag: [spellings[tag in tags] for tags in TAG_LISTS] for tag in ("sand", "sea", "sky")}
    assert get_tags(open_data(write_table(columns, delimiter=";")).train) == TAG_LISTS


def test_none_among_numbers_is_a_missing_value():
    data = open_data((IMAGES, [[0.5, None], [1.5, 2], [None, None], [3, 4]]))
    assert_targets(data.train, [[0.5, NAN], [1.5, 2], [3, 4]], ("0", "1"))
